//! Unexpected receives that are held back from the engine until they are needed.
//!
//! Mercury posts 512, each with a handle and buffers of its own. The engine would fill them in turn, so
//! every request would meet cold memory. From here it gets the one that was used last.

/// How many the engine has before any burst has asked for more.
const FIRST_OFFER: usize = 4;

pub struct Reserve {
    /// The keys of those held back, newest last.
    held: Vec<usize>,
    /// How many more the engine should have.
    lacking: usize,
}

impl Reserve {
    pub fn new() -> Reserve {
        Reserve {
            held: Vec::new(),
            lacking: FIRST_OFFER,
        }
    }

    #[inline]
    pub fn hold(&mut self, key: usize) {
        self.held.push(key);
    }

    /// Takes out one that is cancelled. False if it is not here.
    pub fn withdraw(&mut self, key: usize) -> bool {
        let place = self.held.iter().rposition(|&held| held == key);
        place.map(|place| self.held.remove(place)).is_some()
    }

    /// One that the engine had has ended.
    #[inline]
    pub fn note_used(&mut self) {
        self.lacking += 1;
    }

    /// The next to give the engine, if it lacks one. If a request waits, it always does.
    #[inline]
    pub fn offer(&mut self, is_awaited: bool) -> Option<usize> {
        let key = self.held.pop_if(|_| self.lacking > 0 || is_awaited)?;
        self.lacking = self.lacking.saturating_sub(1);
        Some(key)
    }
}
