//! What users hold.

mod address;
mod atomic;
mod clock;
mod closing;
mod completion;
mod counter;
mod dropping;
mod endpoint;
mod error;
mod handles;
mod immediate;
mod operation;
mod region;
mod stats;
mod transport;
mod waiting;

pub(crate) use address::Token;
pub use address::{Address, AddressError};
pub use atomic::{AtomicOp, Element, MAX_ATOMIC_BYTES};
pub use completion::{Completion, Event};
pub(crate) use counter::Counters;
pub use counter::{Counter, CounterId};
pub use endpoint::Endpoint;
pub(crate) use error::errno;
pub use error::{Cause, Error, Fate, OpenError, Rejected};
pub use handles::{Claim, MessageId, OpId, Peer, Tag};
pub use immediate::{Filter, Probed};
pub(crate) use operation::flag;
pub use operation::{Kind, Level, Operation};
pub use region::{
    Deregistration, Domain, Region, RemoteAddress, RemoteRegion, Rights, Unregistered,
};
pub use stats::{InUse, PeerStats, Stats, Traffic, VerbsStats};
pub use transport::{Transport, UnknownTransport};
pub use waiting::Waker;
