//! The frames of a link. `docs/protocol.md` has the same in tables.
//!
//! A frame is one lead word (kind, flags, code, count of words, payload length), that many more
//! little-endian words, and the payload.

use super::wire::Loan;
use crate::memory::SegmentName;
use crate::{AtomicOp, Element, Error};

pub const WORD: usize = 8;
const MAX_WORDS: usize = 8;
/// The longest frame header.
pub const MAX_HEADER: usize = WORD + MAX_WORDS * WORD;
/// The longest payload of any frame but a data frame.
pub const MAX_PAYLOAD: usize = 64 << 10;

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
}

/// Optional words follow a frame's fixed ones, in the order of their flags.
mod flag {
    pub const UNTAGGED: u8 = 1;
    pub const SIDE_DATA: u8 = 2;
    pub const ID: u8 = 4;
    pub const LOAN: u8 = 8;
    pub const ACK: u8 = 16;
    pub const TO_ORIGIN: u8 = 32;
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
}

/// Each outcome, at the position of its code, and what it means to the side that hears it.
const OUTCOMES: [(Outcome, Result<(), Error>); 10] = [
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
    /// The header of a message whose data stays with the sender until it is matched.
    /// With `confirm`, an `End` follows its last byte.
    Offer {
        envelope: Envelope,
        id: u64,
        len: u64,
        loan: Option<Loan>,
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
    /// Asks for the first `len` bytes as `Data` frames.
    Ask {
        transfer: Transfer,
        len: u64,
    },
    /// Answers a `PutOffer` or `Get`: the origin may move the bytes itself.
    Lend {
        id: u64,
        loan: Loan,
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
    Status {
        applied: u64,
        headers: u64,
        bytes: u64,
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

impl Envelope {
    #[inline(always)]
    fn flags(&self) -> u8 {
        when(self.untagged, flag::UNTAGGED)
    }
}

#[inline(always)]
fn when(condition: bool, flag: u8) -> u8 {
    if condition { flag } else { 0 }
}

/// Passes on each word of a header, and collects the flags of the optional ones.
struct Words<F> {
    emit: F,
    flags: u8,
}

impl<F: FnMut(u64)> Words<F> {
    #[inline(always)]
    fn fixed<const N: usize>(&mut self, words: [u64; N], flags: u8) -> &mut Self {
        for word in &words {
            (self.emit)(*word);
        }
        self.flags |= flags;
        self
    }

    #[inline(always)]
    fn optional<const N: usize>(&mut self, words: Option<[u64; N]>, flag: u8) -> &mut Self {
        match words {
            Some(words) => self.fixed(words, flag),
            None => self,
        }
    }

    #[inline(always)]
    fn one(&mut self, word: Option<u64>, flag: u8) -> &mut Self {
        self.optional(word.map(|word| [word]), flag)
    }
}

impl Frame {
    /// Gives `emit` each word after the lead, and returns the kind, flags and code.
    #[inline(always)]
    fn visit(&self, emit: impl FnMut(u64)) -> [u8; 3] {
        use flag::{ACK, ID, LOAN, SIDE_DATA, TO_ORIGIN};
        let mut words = Words { emit, flags: 0 };
        let (w, mut code) = (&mut words, 0);
        let (kind, w) = match *self {
            Frame::Message {
                envelope: e,
                id,
                ack,
            } => (
                kind::MESSAGE,
                w.fixed([e.tag], e.flags() | when(ack, ACK))
                    .one(e.data, SIDE_DATA)
                    .one(id, ID),
            ),
            Frame::Offer {
                envelope: e,
                id,
                len,
                loan,
                confirm,
            } => {
                w.fixed([e.tag, id, len], e.flags() | when(confirm, ACK))
                    .one(e.data, SIDE_DATA);
                (kind::OFFER, w.optional(loan.map(|loan| loan.0), LOAN))
            }
            Frame::Put { place, data, ack } => (
                kind::PUT,
                w.fixed([place.key, place.offset], when(ack, ACK))
                    .one(data, SIDE_DATA),
            ),
            Frame::PutOffer {
                place,
                id,
                len,
                data,
            } => (
                kind::PUT_OFFER,
                w.fixed([place.key, place.offset, id, len], 0)
                    .one(data, SIDE_DATA),
            ),
            Frame::Get {
                place,
                id,
                len,
                direct,
            } => (
                kind::GET,
                w.fixed([place.key, place.offset, id, len], when(direct, LOAN)),
            ),
            Frame::Atomic {
                place,
                arithmetic: (op, element),
                fetch,
                ack,
            } => {
                code = (op as u8) << 4 | element as u8;
                (
                    kind::ATOMIC,
                    w.fixed([place.key, place.offset], when(ack, ACK))
                        .one(fetch, ID),
                )
            }
            Frame::Ask { transfer: t, len } => (
                kind::ASK,
                w.fixed([t.id, len], when(t.to_origin, TO_ORIGIN)),
            ),
            Frame::Lend { id, loan } => (kind::LEND, w.fixed([id], 0).fixed(loan.0, 0)),
            Frame::Data {
                transfer: t,
                offset,
            } => (
                kind::DATA,
                w.fixed([t.id, offset], when(t.to_origin, TO_ORIGIN)),
            ),
            Frame::End {
                transfer: t,
                outcome,
            } => {
                code = outcome as u8;
                (kind::END, w.fixed([t.id], when(t.to_origin, TO_ORIGIN)))
            }
            Frame::Refuse { number, outcome } => {
                code = outcome as u8;
                (kind::REFUSE, w.fixed([number], 0))
            }
            Frame::Sync => (kind::SYNC, w),
            Frame::Status {
                applied,
                headers,
                bytes,
            } => (kind::STATUS, w.fixed([applied, headers, bytes], 0)),
            Frame::Resolve { key } => (kind::RESOLVE, w.fixed([key], 0)),
            Frame::Window { key, name } => (
                kind::WINDOW,
                w.fixed([key], 0)
                    .optional(name.map(SegmentName::to_words), LOAN),
            ),
            Frame::Goodbye => (kind::GOODBYE, w),
        };
        [kind, w.flags, code]
    }

    #[inline(always)]
    pub fn header_len(&self) -> usize {
        let mut len = WORD;
        self.visit(
            #[inline(always)]
            |_| len += WORD,
        );
        len
    }

    /// Writes the header for a payload of `payload` bytes, and returns what is left of `out`.
    #[inline(always)]
    pub fn write<'a>(&self, payload: usize, out: &'a mut [u8]) -> &'a mut [u8] {
        let mut at = WORD;
        let [kind, flags, code] = self.visit(
            #[inline(always)]
            |word| {
                out[at..at + WORD].copy_from_slice(&word.to_le_bytes());
                at += WORD;
            },
        );
        let head = u32::from_le_bytes([kind, flags, code, (at / WORD - 1) as u8]);
        out[..WORD].copy_from_slice(&(u64::from(head) | (payload as u64) << 32).to_le_bytes());
        &mut out[at..]
    }

    /// Reads a header, given as the lead and the words that follow it.
    pub fn read(lead: Lead, words: &[u8]) -> Result<Frame, Violation> {
        let mut reader = Reader {
            words,
            flags: lead.flags,
        };
        let frame = reader
            .frame(lead)
            .ok_or(Violation("a frame of unknown kind or shape"))?;
        let carries = matches!(
            frame,
            Frame::Message { .. } | Frame::Put { .. } | Frame::Atomic { .. } | Frame::Data { .. }
        );
        match reader.words.is_empty() && (carries || lead.payload == 0) {
            true => Ok(frame),
            false => Err(Violation("a frame longer than its kind allows")),
        }
    }
}

/// A frame's first word.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lead {
    kind: u8,
    flags: u8,
    code: u8,
    /// The header's length, this word included.
    pub header: usize,
    pub payload: usize,
}

impl Lead {
    #[inline]
    pub fn read(word: [u8; WORD]) -> Result<Lead, Violation> {
        let [kind, flags, code, words, payload @ ..] = word;
        let payload = u32::from_le_bytes(payload) as usize;
        if !(kind::MESSAGE..=kind::GOODBYE).contains(&kind) {
            return Err(Violation("a frame of unknown kind"));
        }
        if usize::from(words) > MAX_WORDS || (payload > MAX_PAYLOAD && kind != kind::DATA) {
            return Err(Violation("a frame past the size limit"));
        }
        Ok(Lead {
            kind,
            flags,
            code,
            header: WORD + usize::from(words) * WORD,
            payload,
        })
    }

    /// How much must have arrived before the frame is acted on. A data frame's payload streams.
    #[inline]
    pub fn extent(&self) -> usize {
        self.header
            + if self.kind == kind::DATA {
                0
            } else {
                self.payload
            }
    }
}

/// The short path: a whole tagged message that asks for no reply, its payload, and what follows.
#[inline(always)]
pub fn plain_message(bytes: &[u8]) -> Option<(Envelope, &[u8], &[u8])> {
    const BARE: u32 = u32::from_le_bytes([kind::MESSAGE, 0, 0, 1]);
    const WITH_DATA: u32 = u32::from_le_bytes([kind::MESSAGE, flag::SIDE_DATA, 0, 2]);
    let mut reader = Reader {
        words: bytes,
        flags: 0,
    };
    let (lead, tag) = (reader.word()?, reader.word()?);
    let data = match lead as u32 {
        BARE => None,
        WITH_DATA => Some(reader.word()?),
        _ => return None,
    };
    let (payload, rest) = reader.words.split_at_checked((lead >> 32) as usize)?;
    (payload.len() <= MAX_PAYLOAD).then_some((
        Envelope {
            untagged: false,
            tag,
            data,
        },
        payload,
        rest,
    ))
}

struct Reader<'a> {
    words: &'a [u8],
    flags: u8,
}

impl Reader<'_> {
    #[inline(always)]
    fn word(&mut self) -> Option<u64> {
        let (word, rest) = self.words.split_first_chunk()?;
        self.words = rest;
        Some(u64::from_le_bytes(*word))
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The outer `None` is a header that is too short.
    fn optional<T>(
        &mut self,
        flag: u8,
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<Option<T>> {
        if self.has(flag) {
            read(self).map(Some)
        } else {
            Some(None)
        }
    }

    fn envelope(&mut self, tag: u64) -> Option<Envelope> {
        Some(Envelope {
            untagged: self.has(flag::UNTAGGED),
            tag,
            data: self.side_data()?,
        })
    }

    fn side_data(&mut self) -> Option<Option<u64>> {
        self.optional(flag::SIDE_DATA, Self::word)
    }

    fn place(&mut self) -> Option<Place> {
        Some(Place {
            key: self.word()?,
            offset: self.word()?,
        })
    }

    fn transfer(&mut self) -> Option<Transfer> {
        Some(Transfer {
            id: self.word()?,
            to_origin: self.has(flag::TO_ORIGIN),
        })
    }

    fn loan(&mut self) -> Option<Loan> {
        Some(Loan([
            self.word()?,
            self.word()?,
            self.word()?,
            self.word()?,
        ]))
    }

    fn frame(&mut self, lead: Lead) -> Option<Frame> {
        let ack = self.has(flag::ACK);
        let outcome = || Some(OUTCOMES.get(usize::from(lead.code))?.0);
        Some(match lead.kind {
            kind::MESSAGE => {
                let tag = self.word()?;
                Frame::Message {
                    envelope: self.envelope(tag)?,
                    id: self.optional(flag::ID, Self::word)?,
                    ack,
                }
            }
            kind::OFFER => {
                let (tag, id, len) = (self.word()?, self.word()?, self.word()?);
                let envelope = self.envelope(tag)?;
                Frame::Offer {
                    envelope,
                    id,
                    len,
                    loan: self.optional(flag::LOAN, Self::loan)?,
                    confirm: ack,
                }
            }
            kind::PUT => Frame::Put {
                place: self.place()?,
                data: self.side_data()?,
                ack,
            },
            kind::PUT_OFFER => Frame::PutOffer {
                place: self.place()?,
                id: self.word()?,
                len: self.word()?,
                data: self.side_data()?,
            },
            kind::GET => Frame::Get {
                place: self.place()?,
                id: self.word()?,
                len: self.word()?,
                direct: self.has(flag::LOAN),
            },
            kind::ATOMIC => Frame::Atomic {
                place: self.place()?,
                arithmetic: (
                    AtomicOp::from_code(lead.code >> 4)?,
                    Element::from_code(lead.code & 15)?,
                ),
                fetch: self.optional(flag::ID, Self::word)?,
                ack,
            },
            kind::ASK => Frame::Ask {
                transfer: self.transfer()?,
                len: self.word()?,
            },
            kind::LEND => Frame::Lend {
                id: self.word()?,
                loan: self.loan()?,
            },
            kind::DATA => Frame::Data {
                transfer: self.transfer()?,
                offset: self.word()?,
            },
            kind::END => Frame::End {
                transfer: self.transfer()?,
                outcome: outcome()?,
            },
            kind::REFUSE => Frame::Refuse {
                number: self.word()?,
                outcome: outcome()?,
            },
            kind::SYNC => Frame::Sync,
            kind::STATUS => Frame::Status {
                applied: self.word()?,
                headers: self.word()?,
                bytes: self.word()?,
            },
            kind::RESOLVE => Frame::Resolve { key: self.word()? },
            kind::WINDOW => Frame::Window {
                key: self.word()?,
                name: self.optional(flag::LOAN, |r| {
                    Some(SegmentName::from_words([r.word()?, r.word()?]))
                })?,
            },
            kind::GOODBYE => Frame::Goodbye,
            _ => return None,
        })
    }
}
