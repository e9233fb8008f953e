//! What users hold.

mod transport;

pub use transport::{Transport, UnknownTransport};
