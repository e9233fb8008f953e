//! The frames of a lane. `docs/protocol.md` has the same in tables.
//!
//! A frame is one lead word (kind, flags, code, count of words, payload length), that many more
//! little-endian words, and the payload.

mod read;
mod write;

pub(super) use read::{Lead, ack_request, plain_ack, plain_message, plain_write};

use crate::memory::SegmentName;
use crate::types::Space;
use crate::wire::Rkey;
use crate::{AtomicOp, Element, Error};

pub const WORD: usize = 8;
const MAX_WORDS: usize = 8;
const _: () = assert!(WORD + MAX_WORDS * WORD == crate::wire::MAX_HEADER);

mod kind {
    pub const EAGER: u8 = 1;
    pub const RTS: u8 = 2;
    pub const PUT: u8 = 3;
    pub const PUT_RTS: u8 = 4;
    pub const GET: u8 = 5;
    pub const ATOMIC: u8 = 6;
    pub const CTS: u8 = 7;
    pub const RKEY: u8 = 8;
    pub const DATA: u8 = 9;
    pub const FIN: u8 = 10;
    pub const NACK: u8 = 11;
    pub const ACK_REQUEST: u8 = 12;
    pub const ACK: u8 = 13;
    pub const MAP_REQUEST: u8 = 14;
    pub const MAP_REPLY: u8 = 15;
    pub const GOODBYE: u8 = 16;
    pub const EAGER_LONG: u8 = 17;
    pub const RECALL: u8 = 18;
    pub const CREDIT_REQUEST: u8 = 19;
    pub const RESUME: u8 = 20;
    pub const NO_CREDIT: u8 = 21;
    pub const NEW_LANE: u8 = 22;
    pub const PAUSE: u8 = 23;
    pub const PROCEED: u8 = 24;
    pub const DROPPED: u8 = 25;
}

/// Optional words follow a frame's fixed ones, in the order of their flags.
mod flag {
    pub const UNTAGGED: u8 = 1;
    pub const SIDE_DATA: u8 = 2;
    pub const ID: u8 = 4;
    pub const RKEY: u8 = 8;
    pub const ACK: u8 = 16;
    pub const TO_ORIGIN: u8 = 32;
    /// Words that mean nothing follow all the others.
    pub const PADDED: u8 = 64;
    pub const COLLECTIVE: u8 = 128;
}

/// How a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

/// What a message is matched by, and its side data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub space: Space,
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

/// Request to send: the header of a message whose bytes stay with the sender until it has matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rts {
    pub envelope: Envelope,
    pub id: u64,
    pub len: u64,
    pub rkey: Option<Rkey>,
    /// Whether a FIN must follow the last byte.
    pub confirm: bool,
}

/// A get or a large put, which the target must check before any byte moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub place: Place,
    pub id: u64,
    pub len: u64,
    /// Whether the origin would like an rkey.
    pub direct: bool,
}

/// A *numbered* frame is one that an `Ack` counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// A whole message. With `id`, a FIN follows its match; with `ack`, it is numbered.
    Eager {
        envelope: Envelope,
        id: Option<u64>,
        ack: bool,
    },
    /// A whole message whose payload goes to its place as it comes. With `ack`, it is numbered,
    /// and counts once its last byte has come.
    EagerLong {
        envelope: Envelope,
        ack: bool,
    },
    /// Any payload is the message's first fragment, which is dropped unless a receive comes in time.
    Rts(Rts),
    /// Takes back the lane's message at `place`, unless it has matched. A FIN answers it.
    Recall {
        envelope: Envelope,
        id: u64,
        place: u64,
    },

    /// A whole put. It is numbered.
    Put {
        place: Place,
        data: Option<u64>,
        ack: bool,
    },
    /// The header of a large put. It is numbered, and always answered by a FIN.
    PutRts {
        access: Access,
        data: Option<u64>,
    },
    Get(Access),
    /// An atomic and its operands. It is numbered. With `fetch`, a `Data` frame answers it.
    Atomic {
        place: Place,
        arithmetic: (AtomicOp, Element),
        fetch: Option<u64>,
        ack: bool,
    },
    /// Asks how to map a region.
    MapRequest {
        key: u64,
    },
    MapReply {
        key: u64,
        name: Option<SegmentName>,
    },

    /// Clear to send: asks for the first `len` bytes as `Data` frames, but for those before `from`.
    Cts {
        transfer: Transfer,
        from: u64,
        len: u64,
        /// Whether they may come as stripes.
        any_order: bool,
    },
    /// Answers a `PutRts` or a `Get`: the origin may move the bytes itself.
    Rkey {
        id: u64,
        rkey: Rkey,
    },
    Data {
        transfer: Transfer,
        offset: u64,
        /// A stripe may be out of order, and wants a receipt.
        is_stripe: bool,
    },
    /// A deferred first fragment found no receive. It comes before any CTS for that message.
    Dropped {
        id: u64,
    },
    /// The sender of this frame is done with the transfer, and with the other side's memory.
    Fin {
        transfer: Transfer,
        outcome: Outcome,
    },

    /// How many messages the sender has sent before this link. It comes first, unless that is none.
    Resume {
        sent: u64,
    },
    /// The frames that follow were made for the lane whose handshake gave this mark.
    NewLane {
        mark: u64,
    },
    /// The link is about to move. It asks for an `Ack`, after which only replies leave until `Proceed`.
    Pause,
    Proceed,
    /// How many numbered frames have been applied, and more credit. Every link starts with one.
    /// With `elastic`, sends should wait for credit, and ask for it.
    Ack {
        applied: u64,
        headers: u64,
        bytes: u64,
        elastic: bool,
        /// How many bytes of the link's stream have been taken.
        receipt: Option<u64>,
    },
    /// A numbered frame was refused. It comes before the `Ack` that covers that number.
    Nack {
        number: u64,
        outcome: Outcome,
    },
    AckRequest,
    /// A send waits for credit.
    CreditRequest,
    /// None is to be expected: a receive waits, and none takes the messages that hold it all.
    NoCredit,
    /// The sender starts nothing more.
    Goodbye,
}
