//! A small layer over RDMA verbs: devices, registered memory, reliable queue pairs and
//! completions.
//!
//! This crate is a part of `spinwire`. Any release may change its API.
//!
//! libibverbs is loaded on first use, so a program that links this crate starts on machines
//! without it. Every object keeps alive the objects it was made from, so they may be dropped in
//! any order. Two things stay `unsafe`, because the device goes on using memory after the call
//! returns: registering memory that the caller owns, and posting work.
//!
//! ```no_run
//! use spinwire_rdma::*;
//! # fn swap_with_peer(address: QueuePairAddress) -> QueuePairAddress { address }
//! # fn example(service: Service) -> Result<(), Error> {
//! let device = Device::open(&Selector::default())?;
//! let completions = CompletionQueue::new(&device, 256)?;
//! let receives = SharedReceiveQueue::new(&completions, 128)?;
//! let mut pair = QueuePair::new(&receives, 64, Routing::new(&device, &service)?)?;
//! pair.connect(&swap_with_peer(pair.address()))?;
//!
//! let memory = PinnedMemory::new(&device, 4096, Access::LOCAL_WRITE)?;
//! let mut chain = SendChain::default();
//! chain.send(1, memory.segment(0, 64), 0).signalled();
//! // SAFETY: `memory` is left alone until the completion arrives.
//! unsafe { pair.post(&mut chain)? };
//! let mut done = Completions::with_capacity(16);
//! while completions.poll(&mut done)? == 0 {}
//! # Ok(())
//! # }
//! ```

mod address;
mod barrier;
mod completion;
mod device;
mod discovery;
mod error;
mod event;
mod library;
mod memory;
mod port;
mod queue_pair;
mod receive;
mod routing;
mod select;
mod send;

pub use address::QueuePairAddress;
pub use barrier::{order_loads_from_device, order_stores_for_device};
pub use completion::{Completion, CompletionQueue, Completions, WorkError};
pub use device::Device;
pub use discovery::ports;
pub use error::{Error, locked_memory_limit};
pub use event::{Event, Events};
pub use memory::{Access, PinnedMemory, Registration, RemoteAddress, Segment};
pub use port::{Gid, GidKind, Limits, Port};
pub use queue_pair::QueuePair;
pub use receive::{ReceiveChain, SharedReceiveQueue};
pub use routing::{Routing, Service};
pub use select::Selector;
pub use send::{Request, SendChain};
