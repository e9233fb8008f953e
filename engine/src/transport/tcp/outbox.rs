//! What one socket has yet to send: staged frames, and at most one payload where its user left it.

use crate::memory::Piece;
use crate::{Memory, OpId};

#[derive(Clone, Copy, Debug)]
struct Attachment {
    op: OpId,
    payload: Piece,
    /// Its place in the stage.
    at: usize,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Always as long as its capacity, so that reserving clears nothing. An idle socket has none.
    pub stage: Vec<u8>,
    sent: usize,
    filled: usize,
    attachment: Option<Attachment>,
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

    /// The operation whose memory is attached, and how much of it is left.
    pub fn attached(&self) -> Option<(OpId, usize)> {
        self.attachment
            .map(|attachment| (attachment.op, attachment.payload.len))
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
    pub fn attach(&mut self, op: OpId, payload: Piece) {
        self.attachment = Some(Attachment {
            op,
            payload,
            at: self.filled,
        });
    }

    /// Finishes the attachment from a private copy, so that its memory is free and the link lives.
    pub fn detach(&mut self) {
        let Some(Attachment { payload, at, .. }) = self.attachment.take() else {
            return;
        };
        let end = self.filled;
        self.reserve(payload.len);
        self.stage.copy_within(at..end, at + payload.len);
        // SAFETY: the protocol keeps attached memory valid until it is released.
        unsafe { Memory::from_raw(payload.start, payload.len) }
            .read(0, &mut self.stage[at..at + payload.len]);
    }

    /// What comes before the attachment, the attachment, and what comes after.
    #[inline]
    pub fn parts(&mut self) -> [Piece; 3] {
        let unsent = Piece {
            start: self.stage.as_mut_ptr(),
            len: self.filled,
        }
        .skip(self.sent);
        match self.attachment {
            Some(Attachment { payload, at, .. }) => [
                unsent.first(at - self.sent),
                payload,
                unsent.skip(at - self.sent),
            ],
            None => [unsent, unsent.first(0), unsent.first(0)],
        }
    }

    #[inline]
    pub fn consume(&mut self, mut len: usize) {
        if let Some(attachment) = &mut self.attachment {
            let of_payload = len
                .saturating_sub(attachment.at - self.sent)
                .min(attachment.payload.len);
            attachment.payload = attachment.payload.skip(of_payload);
            len -= of_payload;
            self.attachment
                .take_if(|attachment| attachment.payload.len == 0);
        }
        self.sent += len;
        if self.sent == self.filled && self.attachment.is_none() {
            (self.sent, self.filled) = (0, 0);
        }
    }
}
