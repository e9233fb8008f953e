//! The protocol's side of each lane: whose it is, and where it stands in its stream of bytes.

use std::mem;
use std::ops::{Index, IndexMut};

use super::frame::{Envelope, Lead, Rts, Violation, WORD};
use crate::memory::{Piece, Spare, copy_slice};
use crate::wire::LaneId;
use crate::{Buffer, Memory, OpId};

/// What stands for `Wire::unsent` while a link is interrupted.
pub const INTERRUPTED: u64 = u64::MAX;
/// How many receipts in an interval may travel with other frames.
const EARLY_RECEIPTS: u64 = 64;

#[derive(Debug, Default)]
enum Position {
    #[default]
    Boundary,
    /// The start of a frame. The buffer is as long as the frame is so far known to be.
    Frame { buffer: Buffer, filled: usize },
    /// A payload that goes to an operation, and is skipped once that is no longer receiving.
    Payload {
        op: OpId,
        offset: usize,
        remaining: usize,
    },
    /// A payload of `len` bytes that no receive was waiting for. Matching sees its message once the copy
    /// is full, or once a receive waits for it.
    Message {
        heading: Heading,
        len: usize,
        copy: Memory,
        filled: usize,
    },
    /// The peer has broken the protocol, so its bytes are ignored until the lane is closed.
    Broken,
}

/// The header of a payload that is being gathered.
#[derive(Clone, Copy, Debug)]
pub enum Heading {
    Eager(Envelope),
    /// The payload is its first fragment.
    Rts(Rts),
}

/// What some bytes of a lane turned out to be.
#[derive(Debug)]
pub enum Parsed<'a> {
    /// A header, with its payload unless that is one that streams.
    Frame(&'a [u8]),
    /// The same, joined from several reads.
    Joined(Buffer),
    /// `len` more bytes for an operation, at `offset`. They are in place already if `bytes` is empty.
    Payload {
        op: OpId,
        offset: usize,
        len: usize,
        bytes: &'a [u8],
    },
    /// More of a payload that is being gathered. If that has filled its copy, the gathering must stop.
    Message {
        is_full: bool,
    },
    Nothing,
}

/// What the last byte of a payload calls for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Answer {
    #[default]
    None,
    /// Its frame is numbered, and counts now.
    Count,
    Receipt,
}

/// Where the next bytes belong.
pub enum Expected {
    Frames,
    Header,
    Payload {
        op: OpId,
        offset: usize,
        remaining: usize,
    },
    Copy(Piece),
}

#[derive(Debug)]
pub struct Lane {
    session: u32,
    position: Position,
    answer: Answer,
    /// Whether the next frame is likely to have a payload that streams.
    expects_payload: bool,
    /// The operations whose frames the wire has yet to send, and what `Wire::unsent` said then.
    staged: (Vec<OpId>, u64),
    /// How many bytes of its link's stream have been taken, and at how many a receipt is due. They are
    /// counted only where bytes can be lost.
    received: u64,
    receipt_due: u64,
    /// At how many one is worth sending beside another frame.
    receipt_welcome: u64,
}

impl Lane {
    pub fn new(session: u32) -> Lane {
        Lane {
            session,
            position: Position::Boundary,
            answer: Answer::None,
            expects_payload: false,
            staged: Default::default(),
            received: 0,
            receipt_due: 0,
            receipt_welcome: 0,
        }
    }

    #[inline(always)]
    pub fn session(&self) -> u32 {
        self.session
    }

    #[inline(always)]
    pub fn is_at_boundary(&self) -> bool {
        matches!(self.position, Position::Boundary)
    }

    pub fn is_broken(&self) -> bool {
        matches!(self.position, Position::Broken)
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Counts bytes that are being taken. Returns whether a receipt is welcome.
    #[inline(always)]
    pub fn count(&mut self, len: usize) -> bool {
        self.received += len as u64;
        self.is_receipt_welcome()
    }

    /// Likewise for a payload. Its sender has mostly kept no copy, so it brings a receipt less soon.
    pub fn count_payload(&mut self, len: usize) -> bool {
        self.receipt_due += len as u64 * 3 / 4;
        self.count(len)
    }

    /// A receipt has left, and the next is due after `interval` bytes.
    pub fn note_receipt(&mut self, interval: u64) {
        self.receipt_due = self.received + interval;
        self.receipt_welcome = self.received + interval.div_ceil(EARLY_RECEIPTS);
    }

    /// Whether one should leave with the next operation. In an exchange the peer then reuses a little
    /// memory for its copies, where it would otherwise touch a megabyte of new pages for each link.
    #[inline(always)]
    pub fn is_receipt_welcome(&self) -> bool {
        self.received >= self.receipt_welcome
    }

    /// Whether one must leave even alone.
    pub fn is_receipt_due(&self) -> bool {
        self.received >= self.receipt_due
    }

    #[inline(always)]
    pub fn is_in_payload(&self) -> bool {
        matches!(self.position, Position::Payload { .. })
    }

    #[inline(always)]
    pub fn expect_payload(&mut self, expects: bool) {
        self.expects_payload = expects;
    }

    #[inline]
    pub fn expected(&self) -> Expected {
        match self.position {
            Position::Payload {
                op,
                offset,
                remaining,
            } => Expected::Payload {
                op,
                offset,
                remaining,
            },
            Position::Message {
                ref copy, filled, ..
            } => Expected::Copy(copy.piece(filled)),
            Position::Boundary if self.expects_payload => Expected::Header,
            _ => Expected::Frames,
        }
    }

    /// The header just parsed has `len` bytes of payload, which go to `op` or else nowhere.
    pub fn begin_payload(&mut self, op: Option<OpId>, offset: usize, len: usize, answer: Answer) {
        debug_assert!(self.is_at_boundary());
        self.answer = answer;
        if len > 0 {
            let op = op.unwrap_or(OpId::OVER);
            self.position = Position::Payload {
                op,
                offset,
                remaining: len,
            };
        }
    }

    /// Likewise, but as many as fit go to `copy`.
    pub fn begin_message(&mut self, heading: Heading, len: usize, copy: Buffer, answer: Answer) {
        debug_assert!(self.is_at_boundary() && (1..=len).contains(&copy.len()));
        self.answer = answer;
        self.position = Position::Message {
            heading,
            len,
            copy: copy.into(),
            filled: 0,
        };
    }

    /// The header and the length of the payload that is being gathered.
    #[inline(always)]
    pub fn gathering(&self) -> Option<(Heading, usize)> {
        match &self.position {
            Position::Message { heading, len, .. } => Some((*heading, *len)),
            _ => None,
        }
    }

    /// Has the rest of that payload go to `op`, or else nowhere. Returns the copy, and how much of it
    /// is filled.
    pub fn stop_gathering(&mut self, op: Option<OpId>) -> (Buffer, usize) {
        let Position::Message { len, filled, .. } = self.position else {
            unreachable!("it is gathering")
        };
        let copy = self.take_buffer().expect("it has a copy");
        self.begin_payload(op, filled, len - filled, self.answer);
        (copy, filled)
    }

    /// What a payload that has just ended calls for.
    pub fn take_answer(&mut self) -> Answer {
        match self.is_at_boundary() {
            true => mem::take(&mut self.answer),
            false => Answer::None,
        }
    }

    /// Has the rest of a payload go to another operation.
    pub fn replace(&mut self, old: OpId, new: OpId) {
        if let Position::Payload { op, .. } = &mut self.position
            && *op == old
        {
            *op = new;
        }
    }

    /// Takes some bytes off the front.
    #[inline]
    pub fn parse<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        spare: &mut Spare,
    ) -> Result<Parsed<'a>, Violation> {
        let all = *bytes;
        let mut take = |most: usize| bytes.split_off(..most.min(all.len())).unwrap_or_default();
        Ok(match &mut self.position {
            Position::Boundary => match extent_of(all)? {
                extent if extent <= all.len() => Parsed::Frame(take(extent)),
                extent => self.keep_start(take(extent), extent, spare),
            },
            Position::Frame { buffer, filled } => {
                let taken = take(buffer.len() - *filled);
                copy_slice(taken, &mut buffer[*filled..][..taken.len()]);
                *filled += taken.len();
                if *filled < buffer.len() {
                    return Ok(Parsed::Nothing);
                }
                let extent = extent_of(buffer)?;
                let buffer = self.take_buffer().expect("it was just filled");
                if extent <= buffer.len() {
                    return Ok(Parsed::Joined(buffer));
                }
                let nothing = self.keep_start(&buffer, extent, spare);
                spare.give(buffer);
                nothing
            }
            Position::Payload { remaining, .. } => {
                let taken = take(*remaining);
                self.advance(taken.len(), taken)
            }
            Position::Message { copy, filled, .. } => {
                let taken = take(copy.len() - *filled);
                copy.write(*filled, taken);
                self.advance(taken.len(), &[])
            }
            Position::Broken => (take(usize::MAX), Parsed::Nothing).1,
        })
    }

    /// Moves `len` bytes on in a payload.
    pub fn advance<'a>(&mut self, len: usize, bytes: &'a [u8]) -> Parsed<'a> {
        match &mut self.position {
            Position::Payload {
                op,
                offset,
                remaining,
            } => {
                let (op, offset) = (*op, mem::replace(offset, *offset + len));
                *remaining -= len;
                if *remaining == 0 {
                    self.position = Position::Boundary;
                }
                Parsed::Payload {
                    op,
                    offset,
                    len,
                    bytes,
                }
            }
            Position::Message { copy, filled, .. } => {
                *filled += len;
                Parsed::Message {
                    is_full: *filled == copy.len(),
                }
            }
            _ => Parsed::Nothing,
        }
    }

    fn keep_start(&mut self, start: &[u8], extent: usize, spare: &mut Spare) -> Parsed<'static> {
        let mut buffer = spare.take(extent);
        copy_slice(start, &mut buffer[..start.len()]);
        self.position = Position::Frame {
            buffer,
            filled: start.len(),
        };
        Parsed::Nothing
    }

    fn take_buffer(&mut self) -> Option<Buffer> {
        match mem::take(&mut self.position) {
            Position::Frame { buffer, .. } => Some(buffer),
            Position::Message { copy, .. } => copy.into_buffer(),
            _ => None,
        }
    }

    /// Ignores all later bytes.
    pub fn break_off(&mut self, spare: &mut Spare) {
        self.take_buffer().into_iter().for_each(|it| spare.give(it));
        self.position = Position::Broken;
    }

    /// Keeps an operation until `Wire::unsent` says something else than `unsent`.
    pub fn keep_staged(&mut self, op: OpId, unsent: u64) {
        debug_assert!(self.staged.0.is_empty() || self.staged.1 == unsent);
        self.staged.0.push(op);
        self.staged.1 = unsent;
    }

    #[inline]
    pub fn has_staged(&self) -> bool {
        !self.staged.0.is_empty()
    }

    /// The operations whose frames have left, given what `Wire::unsent` says now.
    pub fn take_sent(&mut self, unsent: Option<u64>) -> Vec<OpId> {
        if self.staged.1 == INTERRUPTED {
            // What was sent again may still be staged on the new lane.
            self.staged.1 = unsent.unwrap_or(INTERRUPTED);
        }
        match unsent == Some(self.staged.1) {
            true => Vec::new(),
            false => mem::take(&mut self.staged.0),
        }
    }
}

/// How long the frame at the start of `bytes` is, as far as can be told yet.
fn extent_of(bytes: &[u8]) -> Result<usize, Violation> {
    (bytes.first_chunk()).map_or(Ok(WORD), |&lead| Ok(Lead::read(lead)?.extent()))
}

/// The lanes that have finished their handshakes, by slot.
#[derive(Debug, Default)]
pub struct Lanes {
    slots: Vec<Option<Lane>>,
    open: usize,
}

impl Lanes {
    pub fn open(&mut self, id: LaneId, session: u32) {
        self.unpark(id, Lane::new(session));
    }

    /// Takes a lane's state out, for the next lane of its link.
    pub fn park(&mut self, id: LaneId) -> Lane {
        let mut lane = self.slots[id.slot as usize]
            .take()
            .expect("the lane is open");
        lane.staged.1 = INTERRUPTED;
        self.open -= 1;
        lane
    }

    pub fn unpark(&mut self, id: LaneId, lane: Lane) {
        let slot = id.slot as usize;
        self.slots
            .resize_with(self.slots.len().max(slot + 1), || None);
        let old = self.slots[slot].replace(lane);
        debug_assert!(old.is_none());
        self.open += 1;
    }

    pub fn len(&self) -> usize {
        self.open
    }

    #[inline(always)]
    pub fn get(&self, id: LaneId) -> Option<&Lane> {
        self.slots.get(id.slot as usize)?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.slots.get_mut(id.slot as usize)?.as_mut()
    }
}

impl Index<LaneId> for Lanes {
    type Output = Lane;

    #[inline(always)]
    fn index(&self, id: LaneId) -> &Lane {
        self.get(id).expect("the lane is open")
    }
}

impl IndexMut<LaneId> for Lanes {
    #[inline(always)]
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        self.get_mut(id).expect("the lane is open")
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::frame::Frame;

    const ENVELOPE: Envelope = Envelope {
        space: crate::types::Space::Tagged,
        tag: 1,
        data: None,
    };

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// Each message is one frame, a payload for an operation, or a payload that is gathered.
        #[test]
        fn a_stream_gives_the_same_messages_however_it_is_cut(
            messages in vec((0..3u8, vec(any::<u8>(), 1..40)), 0..12),
            cuts in vec(1..50usize, 1..8),
        ) {
            let mut stream = Vec::new();
            for (way, payload) in &messages {
                let frame = match way {
                    0 => Frame::Eager { envelope: ENVELOPE, id: None, ack: false },
                    _ => Frame::EagerLong { envelope: ENVELOPE, ack: *way == 2 },
                };
                let mut header = vec![0; frame.header_len()];
                frame.write(payload.len(), &mut header);
                stream.extend(header.iter().chain(payload));
            }
            let (mut lanes, mut spare) = (Lanes::default(), Spare::default());
            lanes.open(LaneId::LOCAL, 0);
            let lane = &mut lanes[LaneId::LOCAL];
            let (mut rest, mut cuts, mut seen) = (&stream[..], cuts.iter().cycle(), Vec::new());
            while let Some(mut bytes) = rest.split_off(..rest.len().min(*cuts.next().unwrap())).filter(|it| !it.is_empty()) {
                while !bytes.is_empty() {
                    let frame = match lane.parse(&mut bytes, &mut spare).unwrap() {
                        Parsed::Frame(frame) => frame.to_vec(),
                        Parsed::Joined(buffer) => (buffer.to_vec(), spare.give(buffer)).0,
                        Parsed::Payload { bytes, .. } => {
                            let (_, payload): &mut (u8, Vec<u8>) = seen.last_mut().unwrap();
                            payload.extend(bytes);
                            continue;
                        }
                        Parsed::Message { is_full: true } => {
                            let (copy, _) = lane.stop_gathering(None);
                            prop_assert_eq!(lane.take_answer(), Answer::Count);
                            seen.push((2, copy.to_vec()));
                            spare.give(copy);
                            continue;
                        }
                        Parsed::Message { is_full: false } | Parsed::Nothing => continue,
                    };
                    match Frame::parse(&frame).unwrap() {
                        (Frame::EagerLong { ack: true, .. }, len, _) => lane.begin_message(Heading::Eager(ENVELOPE), len, spare.take(len), Answer::Count),
                        (Frame::EagerLong { .. }, len, _) => {
                            lane.begin_payload(Some(OpId(1)), 0, len, Answer::None);
                            seen.push((1, Vec::new()));
                        }
                        (_, _, payload) => seen.push((0, payload.to_vec())),
                    }
                }
            }
            prop_assert_eq!((seen, lane.is_at_boundary(), spare.in_use()), (messages, true, 0));
        }
    }
}
