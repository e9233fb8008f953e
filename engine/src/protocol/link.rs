//! The state of one link. It exists, empty, before the link does, and holds the backlog meanwhile.

use std::collections::VecDeque;
use std::ops::{Add, Sub};
use std::time::Instant;

use foldhash::HashMap;

use super::frame::Frame;
use super::long::Unmatched;
use super::overdraft::{Plea, Starvation};
use super::recall::Numbering;
use crate::memory::Mapping;
use crate::wire::{LaneId, Limits, Rkey};
use crate::{Buffer, OpId};

/// How many gets, fetching atomics and large puts one side may have open on a link.
pub(super) const REQUEST_WINDOW: usize = 256;

/// An amount of room for unexpected messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Credit {
    pub headers: u64,
    pub bytes: u64,
}

impl Credit {
    /// What one message of `len` bytes takes.
    #[inline(always)]
    pub fn one(len: usize) -> Credit {
        Credit {
            headers: 1,
            bytes: len as u64,
        }
    }

    #[inline(always)]
    fn with(self, other: Credit, combine: impl Fn(u64, u64) -> u64) -> Credit {
        Credit {
            headers: combine(self.headers, other.headers),
            bytes: combine(self.bytes, other.bytes),
        }
    }

    /// The lesser headers and the lesser bytes.
    pub fn min(self, other: Credit) -> Credit {
        self.with(other, u64::min)
    }
}

impl Add for Credit {
    type Output = Credit;

    fn add(self, other: Credit) -> Credit {
        self.with(other, u64::saturating_add)
    }
}

impl Sub for Credit {
    type Output = Credit;

    fn sub(self, other: Credit) -> Credit {
        self.with(other, u64::sub)
    }
}

/// Where the parser stands in the inbound stream.
#[derive(Debug, Default)]
pub(super) enum Parsing {
    #[default]
    Boundary,
    /// The start of a frame. The buffer is as long as the frame is so far known to be.
    Partial {
        buffer: Buffer,
        filled: usize,
    },
    /// A payload that goes to an operation, and is skipped once that is no longer receiving.
    Payload {
        op: OpId,
        remaining: usize,
    },
    Unmatched(Unmatched),
}

/// What waits for the last byte of the payload that is coming.
#[derive(Clone, Copy, Debug)]
pub(super) enum AfterPayload {
    /// Counting its frame, even if no receive wants the bytes any more.
    Acknowledge,
    /// Pulling the rest of the message, if this receive has not been stopped.
    Borrow(OpId, Rkey),
}

/// What a transfer that the peer began has become here.
#[derive(Clone, Copy, Debug)]
pub(super) enum Inbound {
    /// An unexpected message, by its slot.
    Arrival(u32),
    Op(OpId),
}

/// Puts, atomics and some messages are numbered from one, and the peer acknowledges a count.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub sent: u64,
    /// An acknowledgement has been asked for up to here.
    pub asked: u64,
    pub acknowledged: u64,
    /// The number of the last put or atomic.
    pub last_write: u64,
    /// The operations that end when their number is acknowledged.
    pub waiting: VecDeque<(u64, OpId)>,
    /// The large puts that the target has not ended, even if they have ended here.
    pub large_puts: VecDeque<(u64, OpId)>,
    /// Each flush, with the last number that it covers.
    pub flushes: VecDeque<(u64, OpId)>,
    /// How many gets and fetching atomics are open.
    pub reads: usize,
}

impl Ledger {
    pub fn requests(&self) -> usize {
        self.reads + self.large_puts.len()
    }

    /// Whether every write numbered up to `number` is applied or refused.
    pub fn settled(&self, number: u64) -> bool {
        self.acknowledged >= number
            && self
                .large_puts
                .front()
                .is_none_or(|&(open, _)| open > number)
    }
}

#[derive(Debug, Default)]
pub(super) struct Link {
    /// The link, while a new operation may go straight onto it: no backlog, and no goodbye.
    pub express: Option<LaneId>,
    pub id: Option<LaneId>,
    pub limits: Limits,

    /// What the peer lets this side send.
    pub credit: Credit,
    /// Whether its first grant has come.
    pub granted: bool,
    /// Whether the peer would rather that sends wait for credit, and whether it knows that one does.
    pub elastic: bool,
    pub starved: bool,
    pub plea: Plea,
    /// Whether the peer has said so in its turn, and the credit that the next `Status` lends it.
    pub starvation: Option<Starvation>,
    pub overdraft: Credit,
    pub sent: Numbering,
    pub arrived: Numbering,
    /// Whether the peer's count of earlier messages has been checked.
    pub resumed: bool,
    /// What has been freed here, and not yet granted back.
    pub owed: Credit,
    /// How many of the peer's numbered frames have been applied.
    pub applied: u64,
    pub status_due: bool,

    /// Operations not yet started, in order. Cancelled ones stay until they are passed.
    pub backlog: VecDeque<OpId>,
    /// How many of those are live, and how many of the live ones will need a header credit.
    pub queued: usize,
    pub reserved: u64,
    /// Replies, which need no credit and go first.
    pub control: VecDeque<Frame>,
    /// The sources of data frames.
    pub streams: VecDeque<OpId>,
    /// Direct transfers: those that wait for a place in the window, and those in it.
    pub loans: VecDeque<(OpId, Rkey)>,
    pub moving: Vec<OpId>,
    pub ledger: Ledger,
    /// The peer's regions by key; `None` while asking, or if it cannot be mapped.
    pub windows: HashMap<u64, Option<Mapping>>,

    pub parsing: Parsing,
    pub expects_data: bool,
    pub after_payload: Option<AfterPayload>,
    /// Rises whenever some of a streamed payload is taken.
    pub data_heard: u64,
    /// A value of that, and when the peer has stalled if it is still the same.
    pub silence: Option<(u64, Instant)>,
    pub inbound: HashMap<u64, Inbound>,
    /// The ids of small offers that may be read ahead, oldest first. Some may have ended.
    pub offered: VecDeque<u64>,
    /// How many of the peer's requests are being served.
    pub serving: usize,
    /// The large ones among them that have yet to be given a loan, or refused one.
    pub to_lend: VecDeque<OpId>,

    pub goodbye_sent: bool,
    pub goodbye_heard: bool,
}
