//! What one socket has yet to send: staged frames, and among them payloads where their users left
//! them.

use std::collections::VecDeque;

use crate::memory::Piece;
use crate::{Memory, OpId};

/// Payloads that leave in one call share their packets.
const MOST_ATTACHMENTS: usize = 8;
pub(super) const MOST_PARTS: usize = 2 * MOST_ATTACHMENTS + 1;
/// No payload joins this much, so that a frame staged later does not wait long.
const ENOUGH_ATTACHED: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
struct Attachment {
    op: OpId,
    payload: Piece,
    /// Its place in the stage.
    at: usize,
    /// Whether it is to go by a zero-copy send. Then it is the only one.
    pins: bool,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Always as long as its capacity, so that reserving clears nothing. An idle socket has none.
    pub stage: Vec<u8>,
    sent: usize,
    filled: usize,
    attachments: VecDeque<Attachment>,
    /// How often it has become empty.
    drains: u64,
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.filled == 0
    }

    /// How much of the stage is used. It falls only when everything has been sent.
    #[inline]
    pub fn filled(&self) -> usize {
        self.filled
    }

    /// Unless it is empty, a number that changes once it has been.
    pub fn unsent(&self) -> Option<u64> {
        (!self.is_empty()).then_some(self.drains)
    }

    /// The operations whose memory is attached, once for each payload.
    pub fn attached(&self) -> impl ExactSizeIterator<Item = OpId> {
        self.attachments.iter().map(|attachment| attachment.op)
    }

    /// Whether its payload is to go by a zero-copy send.
    #[inline]
    pub fn pins(&self) -> bool {
        (self.attachments.front()).is_some_and(|attachment| attachment.pins)
    }

    /// Whether it takes a payload, which may want to be the only one.
    pub fn takes_payload(&self, alone: bool) -> bool {
        let attached: usize = self.attachments.iter().map(|it| it.payload.len).sum();
        let joins = self.attachments.len() < MOST_ATTACHMENTS && attached < ENOUGH_ATTACHED;
        self.attachments.is_empty() || joins && !alone && !self.pins()
    }

    #[inline]
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        let (start, end) = (self.filled, self.filled + len);
        if end > self.stage.len() {
            self.stage.resize(end.next_power_of_two().max(1024), 0);
        }
        self.filled = end;
        &mut self.stage[start..end]
    }

    /// Puts `payload` after what is staged, which includes its header.
    pub fn attach(&mut self, op: OpId, payload: Piece, pins: bool) {
        self.attachments.push_back(Attachment {
            op,
            payload,
            at: self.filled,
            pins,
        });
    }

    /// Finishes the chosen operations' payloads from a private copy, so that their memory is free
    /// and the lane lives.
    pub fn detach(&mut self, chosen: impl Fn(OpId) -> bool) {
        while let Some(index) = self.attachments.iter().position(|it| chosen(it.op))
            && let Some(Attachment { payload, at, .. }) = self.attachments.remove(index)
        {
            let end = self.filled;
            self.reserve(payload.len);
            self.stage.copy_within(at..end, at + payload.len);
            // SAFETY: the protocol keeps attached memory valid until it is released.
            unsafe { Memory::from_raw(payload.start, payload.len) }
                .read(0, &mut self.stage[at..at + payload.len]);
            for later in self.attachments.range_mut(index..) {
                later.at += payload.len;
            }
        }
    }

    /// What comes before the first payload, that payload, what comes after it, and so on.
    #[inline]
    pub fn parts(&mut self) -> impl Iterator<Item = Piece> {
        let staged = Piece {
            start: self.stage.as_mut_ptr(),
            len: self.filled,
        };
        let mut from = self.sent;
        let last = staged.skip(self.attachments.back().map_or(from, |last| last.at));
        let pairs = self.attachments.iter().flat_map(move |it| {
            let before = staged
                .first(it.at)
                .skip(std::mem::replace(&mut from, it.at));
            [before, it.payload]
        });
        pairs.chain([last])
    }

    #[inline]
    pub fn consume(&mut self, mut len: usize) {
        while let Some(first) = self.attachments.front_mut()
            && let Some(past_stage) = len.checked_sub(first.at - self.sent)
        {
            let of_payload = past_stage.min(first.payload.len);
            (self.sent, len) = (first.at, past_stage - of_payload);
            first.payload = first.payload.skip(of_payload);
            if first.payload.len > 0 {
                return;
            }
            self.attachments.pop_front();
        }
        self.sent += len;
        if self.sent == self.filled && self.attachments.is_empty() {
            (self.sent, self.filled, self.drains) = (0, 0, self.drains + 1);
        }
    }
}
