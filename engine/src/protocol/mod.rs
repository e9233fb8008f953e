//! The protocol. It does no I/O and reads no clock but the [`Wire`]'s, so a simulator can step it.
//!
//! [`Protocol`] only passes events between its parts. From the bottom up, those are:
//!
//! | Part | Holds or does |
//! |---|---|
//! | `frame`, `matching`, `route` | the frames' format, the queues of tags, and the route table |
//! | `operations`, `session`, `link`, `lane` | each operation, each peer, its stream of bytes, and each connection |
//! | `context`, `loans` | those tables together, how an operation ends, and when its link lets it |
//! | `emit`, `rails`, `rendezvous`, `resume` | putting a frame on a lane, moving bulk over its paths, and changing lanes |
//! | `tagged`, `rma`, `connect`, `flow` | messages, remote memory, handshakes, and requests for credit |
//!
//! Its driver
//!
//! 1. passes on operations (`submit.rs`, `cancel.rs`);
//! 2. has the transports report to it as their [`Sink`](crate::wire::Sink) (`dispatch.rs`);
//! 3. calls [`Protocol::advance`] while it has work, and when it is due (`turn.rs`);
//! 4. reaps completions and events.

#![forbid(unsafe_code)]

mod cancel;
mod closing;
mod collective;
mod connect;
mod context;
mod dispatch;
mod drain;
mod emit;
mod flow;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
pub(crate) mod inspect;
mod lane;
mod link;
mod loans;
mod matching;
mod operations;
mod peers;
mod probe;
mod rails;
mod rendezvous;
mod report;
mod resume;
mod rma;
mod route;
mod session;
mod snapshot;
mod submit;
mod tagged;
mod turn;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use connect::{Connector, hello};
use context::Context;
pub(crate) use context::Setup;
use flow::FlowControl;
pub(crate) use operations::Aside;
pub(crate) use route::table as route_table;
pub(crate) use session::Credit;
use session::SessionId;
pub(crate) use tagged::NOTICE;
use tagged::Tagged;

use crate::memory::RegionTable;
use crate::wire::{LaneId, Wire};
use crate::{Completion, Counter, CounterId, Error, Event, Kind, OpId, Policy, Probed};

pub(crate) struct Protocol {
    cx: Context,
    tagged: Tagged,
    target: rma::Target,
    connector: Connector,
    flow: FlowControl,
    /// How many lanes there have been, by transport.
    lanes_made: [u64; 4],
    /// The sessions with a goodbye to send or to wait for.
    parting: Vec<SessionId>,
    /// Why closing could not confirm delivery.
    unconfirmed: Option<Error>,
    /// The latest probe that has missed since the last look.
    last_probe: Option<crate::Filter>,
}

impl Protocol {
    pub fn new(setup: Setup, regions: Arc<RegionTable>, wire: &mut impl Wire) -> Protocol {
        let instance = hello::instance_of(&setup.token);
        let mut protocol = Protocol {
            cx: Context::new(setup, instance as u32),
            tagged: Tagged::new(instance as u32),
            target: rma::Target::new(regions),
            connector: Connector::new(instance),
            flow: FlowControl::default(),
            lanes_made: [0; 4],
            parting: Vec::new(),
            unconfirmed: None,
            last_probe: None,
        };
        let own = protocol.cx.sessions.add();
        protocol.cx.sessions.bind(own, instance);
        protocol.link(wire, own, LaneId::LOCAL);
        protocol
    }

    pub fn policy(&mut self) -> &mut Policy {
        &mut self.cx.setup.policy
    }

    pub fn attach_counter(&mut self, counter: &Counter) -> CounterId {
        self.cx.counters.attach(counter)
    }

    /// Whether the wire may still hold back a frame of the operation that is reaped next.
    #[inline(always)]
    pub fn is_next_unflushed(&self) -> bool {
        self.cx.ops.is_next_unflushed()
    }

    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        // Nothing may drop it on the way, or it would have to be built in memory.
        let done = ManuallyDrop::new(self.cx.ops.pop_done()?);
        if done.kind == Kind::RemotePut {
            self.cx.sessions.free_notification(done.peer);
        }
        Some(ManuallyDrop::into_inner(done))
    }

    /// As [`Protocol::next_completion`], for a caller that will not flush first.
    #[inline(always)]
    pub fn take_completion(&mut self) -> Option<Completion> {
        self.cx.ops.pass_unflushed_on();
        self.next_completion()
    }

    #[inline(always)]
    pub fn next_received(&mut self) -> Option<(u64, Probed)> {
        self.cx.ops.pop_received()
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.cx.sessions.next_event()
    }
}

/// Waiting for certain completions.
impl Protocol {
    pub fn next_done(&self) -> Option<OpId> {
        self.cx.ops.next_done()
    }

    pub fn set_aside(&mut self, aside: &mut Aside) {
        self.cx.ops.set_aside(aside);
    }

    pub fn put_back(&mut self, aside: Aside) {
        self.cx.ops.put_back(aside);
    }
}
