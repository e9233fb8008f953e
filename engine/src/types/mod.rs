//! The plain values that every layer shares.

mod address;
mod atomic;
mod collective;
mod counter;
mod error;
mod handles;
mod kind;
mod label;
mod named;
mod policy;
mod remote;
mod route;
mod space;
mod transport;

pub use address::{Address, AddressError};
pub(crate) use address::{Token, instance_of};
pub use atomic::{AtomicOp, Element, MAX_ATOMIC_BYTES};
pub use collective::{
    Algorithm, AlgorithmCounts, CollectiveError, CollectiveKind, Reduction, Scalar,
};
pub(crate) use counter::Counters;
pub use counter::{Counter, CounterId};
pub(crate) use error::errno;
pub use error::{Cause, ConfigError, Error, Fate, OpenError};
pub use handles::{Claim, MessageId, OpId, Peer, Tag};
pub use kind::{Kind, Level};
pub(crate) use label::{Label, Listing};
pub(crate) use named::named;
pub use policy::Policy;
pub use remote::{RemoteAddress, RemoteRegion, Rights};
pub use route::{Route, RouteCounts, RouteRule};
pub(crate) use space::Space;
pub use transport::{Transport, UnknownTransport};
