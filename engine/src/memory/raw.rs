//! The caller's own memory, in half the room that a [`Memory`] takes.

use super::Memory;
use super::copy::copy;
use super::span::Piece;

/// One range that was given to a receive with [`Memory::from_raw`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawSink(Piece);

impl RawSink {
    /// Gives any other memory back.
    #[inline(always)]
    pub fn new(memory: Memory) -> Result<RawSink, Memory> {
        match memory.contiguous() {
            Some(piece) if memory.is_callers() => {
                // It has nothing to drop, which the compiler does not see.
                std::mem::forget(memory);
                Ok(RawSink(piece))
            }
            _ => Err(memory),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Copies a message in and cuts the range to it, if it fits. Returns whether it does.
    #[inline(always)]
    pub fn fill(&mut self, message: &[u8]) -> bool {
        let fits = message.len() <= self.0.len;
        if fits {
            self.0.len = message.len();
            // SAFETY: it fits, and the range is valid to write until its receive has been reaped.
            unsafe { copy(message.as_ptr(), self.0.start, message.len()) };
        }
        fits
    }

    pub fn into_memory(self) -> Memory {
        // SAFETY: the range came from such memory, for the same receive.
        unsafe { Memory::from_raw(self.0.start, self.0.len) }
    }
}
