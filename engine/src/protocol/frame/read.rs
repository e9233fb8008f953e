//! Turning a peer's bytes into a frame.

use super::{
    Access, Envelope, Frame, MAX_WORDS, OUTCOMES, Place, Rts, Transfer, Violation, WORD, flag, kind,
};
use crate::memory::SegmentName;
use crate::types::Space;
use crate::wire::{MAX_PAYLOAD, Rkey};
use crate::{AtomicOp, Element};

impl Frame {
    /// Reads a frame that is whole as far as [`Lead::extent`] goes. Also returns the length of its
    /// payload, and as much of that as is there.
    pub fn parse(bytes: &[u8]) -> Result<(Frame, usize, &[u8]), Violation> {
        let lead = Lead::read(
            *bytes
                .first_chunk()
                .ok_or(Violation("a frame with no header"))?,
        )?;
        let (header, payload) = bytes.split_at(lead.header);
        Ok((Frame::read(lead, &header[WORD..])?, lead.payload, payload))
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
            Frame::Eager { .. }
                | Frame::EagerLong { .. }
                | Frame::Rts(_)
                | Frame::Put { .. }
                | Frame::Atomic { .. }
                | Frame::Data { .. }
        );
        match (reader.words.is_empty() || reader.has(flag::PADDED))
            && (carries || lead.payload == 0)
        {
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
        if !(kind::EAGER..=kind::DROPPED).contains(&kind) {
            return Err(Violation("a frame of unknown kind"));
        }
        if usize::from(words) > MAX_WORDS || (payload > MAX_PAYLOAD && !streams(kind)) {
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

    /// How much must have arrived before the frame is acted on.
    #[inline]
    pub fn extent(&self) -> usize {
        self.header + if streams(self.kind) { 0 } else { self.payload }
    }
}

/// Whether a frame's payload goes to its place as it comes.
#[inline]
fn streams(kind: u8) -> bool {
    matches!(kind, kind::DATA | kind::RTS | kind::EAGER_LONG)
}

/// The short path: a whole tagged message that asks for no reply, its payload, and what follows.
#[inline(always)]
pub fn plain_message(bytes: &[u8]) -> Option<(Envelope, &[u8], &[u8])> {
    const BARE: u32 = u32::from_le_bytes([kind::EAGER, 0, 0, 1]);
    const WITH_DATA: u32 = u32::from_le_bytes([kind::EAGER, flag::SIDE_DATA, 0, 2]);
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
            space: Space::Tagged,
            tag,
            data,
        },
        payload,
        rest,
    ))
}

/// A put with no side data, or an atomic that fetches nothing.
pub struct Write {
    pub place: Place,
    pub arithmetic: Option<(AtomicOp, Element)>,
    pub ack: bool,
}

/// Likewise a whole write, its payload, and what follows.
#[inline(always)]
pub fn plain_write(bytes: &[u8]) -> Option<(Write, &[u8], &[u8])> {
    const ACK: u32 = u32::from_le_bytes([0, flag::ACK, 0, 0]);
    const CODE: u32 = u32::from_le_bytes([0, 0, u8::MAX, 0]);
    const PUT: u32 = u32::from_le_bytes([kind::PUT, 0, 0, 2]);
    const ATOMIC: u32 = u32::from_le_bytes([kind::ATOMIC, 0, 0, 2]);
    let mut reader = Reader {
        words: bytes,
        flags: 0,
    };
    let lead = reader.word()?;
    let arithmetic = match lead as u32 & !ACK {
        PUT => None,
        head if head & !CODE == ATOMIC => Some(arithmetic((head >> 16) as u8)?),
        _ => return None,
    };
    let (key, offset) = (reader.word()?, reader.word()?);
    let (payload, rest) = reader.words.split_at_checked((lead >> 32) as usize)?;
    let write = Write {
        place: Place { key, offset },
        arithmetic,
        ack: lead as u32 & ACK != 0,
    };
    (payload.len() <= MAX_PAYLOAD).then_some((write, payload, rest))
}

/// Likewise a request for an `Ack`, and what follows.
#[inline(always)]
pub fn ack_request(bytes: &[u8]) -> Option<&[u8]> {
    bytes.strip_prefix(&[kind::ACK_REQUEST, 0, 0, 0, 0, 0, 0, 0])
}

/// Likewise an `Ack` that has no receipt, as in shared memory.
#[inline(always)]
pub fn plain_ack(bytes: &[u8]) -> Option<(u64, [u64; 2], bool, &[u8])> {
    const ELASTIC: u64 = u64::from_le_bytes([0, flag::ACK, 0, 0, 0, 0, 0, 0]);
    const ACK: u64 = u64::from_le_bytes([kind::ACK, 0, 0, 3, 0, 0, 0, 0]);
    let mut reader = Reader {
        words: bytes,
        flags: 0,
    };
    let lead = reader.word().filter(|lead| lead & !ELASTIC == ACK)?;
    let (applied, credit) = (reader.word()?, [reader.word()?, reader.word()?]);
    Some((applied, credit, lead & ELASTIC != 0, reader.words))
}

#[inline(always)]
fn arithmetic(code: u8) -> Option<(AtomicOp, Element)> {
    AtomicOp::from_code(code >> 4).zip(Element::from_code(code & 15))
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
            space: Space::of(self.has(flag::UNTAGGED), self.has(flag::COLLECTIVE)),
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

    fn access(&mut self) -> Option<Access> {
        Some(Access {
            place: self.place()?,
            id: self.word()?,
            len: self.word()?,
            direct: self.has(flag::RKEY),
        })
    }

    fn transfer(&mut self) -> Option<Transfer> {
        Some(Transfer {
            id: self.word()?,
            to_origin: self.has(flag::TO_ORIGIN),
        })
    }

    fn rkey(&mut self) -> Option<Rkey> {
        Some(Rkey([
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
            kind::EAGER => {
                let tag = self.word()?;
                Frame::Eager {
                    envelope: self.envelope(tag)?,
                    id: self.optional(flag::ID, Self::word)?,
                    ack,
                }
            }
            kind::EAGER_LONG => {
                let tag = self.word()?;
                Frame::EagerLong {
                    envelope: self.envelope(tag)?,
                    ack,
                }
            }
            kind::RTS => {
                let (tag, id, len) = (self.word()?, self.word()?, self.word()?);
                let envelope = self.envelope(tag)?;
                Frame::Rts(Rts {
                    envelope,
                    id,
                    len,
                    rkey: self.optional(flag::RKEY, Self::rkey)?,
                    confirm: ack,
                })
            }
            kind::PUT => Frame::Put {
                place: self.place()?,
                data: self.side_data()?,
                ack,
            },
            kind::PUT_RTS => Frame::PutRts {
                access: self.access()?,
                data: self.side_data()?,
            },
            kind::GET => Frame::Get(self.access()?),
            kind::ATOMIC => Frame::Atomic {
                place: self.place()?,
                arithmetic: arithmetic(lead.code)?,
                fetch: self.optional(flag::ID, Self::word)?,
                ack,
            },
            kind::CTS => Frame::Cts {
                transfer: self.transfer()?,
                from: self.word()?,
                len: self.word()?,
                any_order: ack,
            },
            kind::RKEY => Frame::Rkey {
                id: self.word()?,
                rkey: self.rkey()?,
            },
            kind::DATA => Frame::Data {
                transfer: self.transfer()?,
                offset: self.word()?,
                is_stripe: ack,
            },
            kind::DROPPED => Frame::Dropped { id: self.word()? },
            kind::FIN => Frame::Fin {
                transfer: self.transfer()?,
                outcome: outcome()?,
            },
            kind::NACK => Frame::Nack {
                number: self.word()?,
                outcome: outcome()?,
            },
            kind::ACK_REQUEST => Frame::AckRequest,
            kind::ACK => Frame::Ack {
                applied: self.word()?,
                headers: self.word()?,
                bytes: self.word()?,
                elastic: ack,
                receipt: self.optional(flag::ID, Self::word)?,
            },
            kind::NEW_LANE => Frame::NewLane { mark: self.word()? },
            kind::PAUSE => Frame::Pause,
            kind::PROCEED => Frame::Proceed,
            kind::RESUME => Frame::Resume { sent: self.word()? },
            kind::NO_CREDIT => Frame::NoCredit,
            kind::CREDIT_REQUEST => Frame::CreditRequest,
            kind::RECALL => {
                let (tag, id, place) = (self.word()?, self.word()?, self.word()?);
                Frame::Recall {
                    envelope: self.envelope(tag)?,
                    id,
                    place,
                }
            }
            kind::MAP_REQUEST => Frame::MapRequest { key: self.word()? },
            kind::MAP_REPLY => Frame::MapReply {
                key: self.word()?,
                name: self.optional(flag::RKEY, |r| {
                    Some(SegmentName::from_words([r.word()?, r.word()?]))
                })?,
            },
            kind::GOODBYE => Frame::Goodbye,
            _ => return None,
        })
    }
}
