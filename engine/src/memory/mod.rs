//! Memory behind safe types, so that the protocol moves bytes with no `unsafe` of its own.

mod adopted;
mod arithmetic;
#[cfg(test)]
mod arithmetic_tests;
mod attached;
mod buffer;
#[cfg(feature = "verbs")]
mod cache;
mod copy;
mod domain;
mod kernel;
#[cfg(feature = "verbs")]
pub(crate) mod loans;
mod mapping;
mod numa;
mod packer;
#[cfg(feature = "verbs")]
mod pins;
mod pool;
mod racy;
mod raw;
mod region;
mod segment;
mod source;
mod span;
mod spare;
mod table;
mod trial;
pub(crate) mod uncached;
#[cfg(feature = "verbs")]
mod unmaps;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use buffer::Buffer;
#[cfg(feature = "verbs")]
pub(crate) use cache::{Cache, Uncached};
pub(crate) use copy::{SHORT_COPY, copy, copy_slice};
pub use domain::{Deregistration, Domain, Region, Unregistered};
pub(crate) use kernel::Kernel;
pub(crate) use mapping::{Mapping, SharedPages};
pub use packer::Packer;
#[cfg(feature = "verbs")]
pub(crate) use pins::Pins;
pub use pool::Pool;
pub(crate) use raw::RawSink;
pub(crate) use region::{Backing, RegionState};
pub(crate) use segment::{Lending, Mailbox, Segment, SegmentName};
pub use source::Source;
pub use span::Memory;
pub(crate) use span::Piece;
pub(crate) use spare::Spare;
pub(crate) use table::RegionTable;
pub(crate) use trial::Trial;
pub(crate) use uncached::Stores;

/// Ignores poison, because buffers and regions take these locks as they drop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
