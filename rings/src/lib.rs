//! Bounded lock-free rings.
//!
//! This crate is a part of `spinwire`. Any release may change its API.
//!
//! | Module | Carries | Between |
//! |---|---|---|
//! | [`spsc`] | values of one type | two threads |
//! | [`mpsc`] | values of one type | many threads and one |
//! | [`record`] | byte records of any length | two processes, through shared memory |
//!
//! A [`Bell`] lets a consumer sleep.
//!
//! No call blocks, and none allocates once a ring exists. In every ring the reader polls the next
//! entry itself rather than an index, so handing over a small entry moves one cache line.
//!
//! The unit tests of this crate run under loom, which replaces the `sync` module. The tests in
//! `tests/` use real threads and processes.

pub mod mpsc;
pub mod record;
pub mod spsc;

mod bell;
#[cfg(test)]
mod model_checks;
mod slots;
#[cfg_attr(test, path = "sync/model.rs")]
#[cfg_attr(not(test), path = "sync/real.rs")]
mod sync;

pub use bell::Bell;
pub use slots::{Batch, Consumer, PushError};
