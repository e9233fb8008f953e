//! The frames of a link. `docs/protocol.md` has the same in tables.
//!
//! A frame is one lead word (kind, flags, code, count of words, payload length), that many more
//! little-endian words, and the payload.

mod read;
mod write;

pub(super) use read::{Lead, plain_message, plain_put};

use crate::memory::SegmentName;
use crate::wire::Rkey;
use crate::{AtomicOp, Element, Error};

pub const WORD: usize = 8;
const MAX_WORDS: usize = 8;
pub use crate::wire::{MAX_EAGER, MAX_HEADER, MAX_PAYLOAD};

mod kind {
    pub const MESSAGE: u8 = 1;
    pub const OFFER: u8 = 2;
    pub const PUT: u8 = 3;
    pub const PUT_OFFER: u8 = 4;
    pub const GET: u8 = 5;
    pub const ATOMIC: u8 = 6;
    pub const ASK: u8 = 7;
    pub const LEND: u8 = 8;
    pub const DATA: u8 = 9;
    pub const END: u8 = 10;
    pub const REFUSE: u8 = 11;
    pub const SYNC: u8 = 12;
    pub const STATUS: u8 = 13;
    pub const RESOLVE: u8 = 14;
    pub const WINDOW: u8 = 15;
    pub const GOODBYE: u8 = 16;
    pub const LONG: u8 = 17;
    pub const RECALL: u8 = 18;
    pub const STARVED: u8 = 19;
    pub const RESUME: u8 = 20;
    pub const FULL: u8 = 21;
}

/// Optional words follow a frame's fixed ones, in the order of their flags.
mod flag {
    pub const UNTAGGED: u8 = 1;
    pub const SIDE_DATA: u8 = 2;
    pub const ID: u8 = 4;
    pub const LOAN: u8 = 8;
    pub const ACK: u8 = 16;
    pub const TO_ORIGIN: u8 = 32;
    /// Words that mean nothing follow all the others.
    pub const PADDED: u8 = 64;
}

/// How a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

/// What a message is matched by, and its side data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub untagged: bool,
    pub tag: u64,
    pub data: Option<u64>,
}

/// A place in the receiver's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub key: u64,
    pub offset: u64,
}

/// An exchange of several frames, named by the id of the operation that began it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub id: u64,
    /// Whether the frame travels to the side that began it.
    pub to_origin: bool,
}

/// How one side's part in a transfer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Done,
    /// The message was withdrawn before any receive saw it.
    Unmatched,
    Withdrawn,
    Closed,
    BadKey,
    OutOfBounds,
    AccessDenied,
    RegionClosed,
    Misaligned,
    BadOperands,
    /// A receive or a claim had taken the message that a recall names.
    Matched,
}

/// Each outcome, at the position of its code, and what it means to the side that hears it.
const OUTCOMES: [(Outcome, Result<(), Error>); 11] = [
    (Outcome::Done, Ok(())),
    (Outcome::Unmatched, Err(Error::Withdrawn)),
    (Outcome::Withdrawn, Err(Error::Withdrawn)),
    (Outcome::Closed, Err(Error::PeerClosed)),
    (Outcome::BadKey, Err(Error::BadKey)),
    (Outcome::OutOfBounds, Err(Error::OutOfBounds)),
    (Outcome::AccessDenied, Err(Error::AccessDenied)),
    (Outcome::RegionClosed, Err(Error::RegionClosed)),
    (Outcome::Misaligned, Err(Error::Misaligned)),
    (Outcome::BadOperands, Err(Error::BadOperands)),
    (Outcome::Matched, Err(Error::Matched)),
];

impl Outcome {
    pub fn result(self) -> Result<(), Error> {
        OUTCOMES[self as usize].1
    }

    /// What to tell the peer about an operation that failed here with `error`.
    pub fn of(error: Error) -> Outcome {
        let known = OUTCOMES
            .iter()
            .rev()
            .find(|(_, result)| *result == Err(error));
        known.map_or(Outcome::Withdrawn, |(outcome, _)| *outcome)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// A whole message. With `id`, an `End` follows its match; with `ack`, it is numbered.
    Message {
        envelope: Envelope,
        id: Option<u64>,
        ack: bool,
    },
    /// A whole message whose payload goes to its place as it comes. With `ack`, it is numbered,
    /// and counts once its last byte has come.
    Long {
        envelope: Envelope,
        ack: bool,
    },
    /// The header of a message whose data stays with the sender until it is matched.
    /// With `confirm`, an `End` follows its last byte. A payload is a head start: the message's
    /// first bytes, which are dropped unless a receive is waiting.
    Offer {
        envelope: Envelope,
        id: u64,
        len: u64,
        loan: Option<Rkey>,
        confirm: bool,
    },
    /// A whole put. It is numbered.
    Put {
        place: Place,
        data: Option<u64>,
        ack: bool,
    },
    /// The header of a large put. It is numbered, and always answered by an `End`.
    PutOffer {
        place: Place,
        id: u64,
        len: u64,
        data: Option<u64>,
    },
    /// Asks for a region's bytes; with `direct`, a loan will do.
    Get {
        place: Place,
        id: u64,
        len: u64,
        direct: bool,
    },
    /// An atomic and its operands. It is numbered. With `fetch`, a `Data` frame answers it.
    Atomic {
        place: Place,
        arithmetic: (AtomicOp, Element),
        fetch: Option<u64>,
        ack: bool,
    },
    /// Asks for the first `len` bytes as `Data` frames, but for those before `from`.
    Ask {
        transfer: Transfer,
        from: u64,
        len: u64,
    },
    /// Answers a `PutOffer` or `Get`: the origin may move the bytes itself.
    Lend {
        id: u64,
        loan: Rkey,
    },
    Data {
        transfer: Transfer,
        offset: u64,
    },
    /// The sender of this frame is done with the transfer, and with the other side's memory.
    End {
        transfer: Transfer,
        outcome: Outcome,
    },
    /// A numbered frame was refused. It comes before the `Status` that covers that number.
    Refuse {
        number: u64,
        outcome: Outcome,
    },
    /// Asks for a `Status`.
    Sync,
    /// How many numbered frames have been applied, and more credit. It is a link's first frame.
    /// With `elastic`, sends should wait for credit, and say so.
    Status {
        applied: u64,
        headers: u64,
        bytes: u64,
        elastic: bool,
    },
    /// How many messages the sender has sent before this link, if any. It precedes even `Status`.
    Resume {
        sent: u64,
    },
    /// A send waits for credit.
    Starved,
    /// No credit is to be expected: a receive waits, and none takes the messages that hold it all.
    Full,
    /// Takes back the link's message at `place`, unless it has matched. An `End` answers it.
    Recall {
        envelope: Envelope,
        id: u64,
        place: u64,
    },
    /// Asks how to map a region.
    Resolve {
        key: u64,
    },
    Window {
        key: u64,
        name: Option<SegmentName>,
    },
    /// The sender starts nothing more.
    Goodbye,
}
