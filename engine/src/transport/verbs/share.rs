//! The bytes of an operation that one lane is to move: all of them, unless they are spread over rails.

use std::collections::VecDeque;
use std::ops::Range;

/// By default it is empty, and open to more.
#[derive(Default)]
pub(super) struct Share {
    /// What has yet to be posted. The first is empty only if there is nothing else.
    first: Range<usize>,
    later: VecDeque<Range<usize>>,
    /// How many of its bytes are not known to have moved.
    pub unfinished: usize,
    /// Whether nothing more will be added.
    pub is_sealed: bool,
}

impl Share {
    pub fn whole(len: usize) -> Share {
        Share {
            first: 0..len,
            later: VecDeque::new(),
            unfinished: len,
            is_sealed: true,
        }
    }

    pub fn add(&mut self, stripe: Range<usize>) {
        self.unfinished += stripe.len();
        match self.first.is_empty() {
            true => self.first = stripe,
            false => self.later.push_back(stripe),
        }
    }

    /// The offset and length of the next run to post.
    pub fn next(&self) -> Option<(usize, usize)> {
        (!self.first.is_empty()).then(|| (self.first.start, self.first.len()))
    }

    /// The first `len` bytes of that run have been posted.
    pub fn note_posted(&mut self, len: usize) {
        self.first.start += len;
        if self.first.is_empty() {
            self.first = self.later.pop_front().unwrap_or_default();
        }
    }

    pub fn is_all_posted(&self) -> bool {
        self.is_sealed && self.first.is_empty()
    }
}
