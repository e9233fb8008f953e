//! A bounded ring from many threads to one.
//!
//! A producer claims positions with one compare-and-swap and then fills them. If it is descheduled
//! in between, other producers carry on, and the consumer sees their values after its own.

use std::collections::VecDeque;

use crate::slots::{self, Filler, Padded};
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, AtomicUsize};
use crate::{Consumer, PushError};

/// Makes a ring of `capacity` slots, rounded up to a power of two.
pub fn ring<T>(capacity: usize) -> (Producer<T>, Consumer<T>) {
    let (filler, consumer) = slots::ring(capacity);
    let tail = Arc::new(Padded(AtomicUsize::new(0)));
    (Producer { filler, tail }, consumer)
}

/// A pushing end. Clone it for each thread; the values of one producer keep their order.
pub struct Producer<T> {
    filler: Filler<T>,
    tail: Arc<Padded<AtomicUsize>>,
}

impl<T> Producer<T> {
    /// Appends a value, or gives it back.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<(), PushError<T>> {
        if self.is_closed() {
            return Err(PushError::Closed(value));
        }
        let Some((position, _)) = self.claim(1) else {
            return Err(PushError::Full(value));
        };
        // SAFETY: the claim made this free position ours alone.
        unsafe { self.filler.fill(position, value) };
        Ok(())
    }

    /// Moves as many values as fit from the front of `values`, and returns their number. No other
    /// producer's value comes between them.
    #[inline]
    pub fn push_batch(&mut self, values: &mut VecDeque<T>) -> usize {
        if self.is_closed() {
            return 0;
        }
        let Some((first, count)) = self.claim(values.len()) else {
            return 0;
        };
        for (index, value) in values.drain(..count).enumerate() {
            // SAFETY: the claim made these `count` free positions ours alone.
            unsafe { self.filler.fill(first.wrapping_add(index), value) };
        }
        count
    }

    /// Whether the consumer is gone.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.filler.is_closed()
    }

    /// Claims up to `wanted` positions: the first, and how many.
    #[inline]
    fn claim(&mut self, wanted: usize) -> Option<(usize, usize)> {
        let shared = &self.tail.0;
        let mut tail = shared.load(Relaxed);
        loop {
            let count = self.filler.free(tail, wanted);
            if count == 0 {
                // A tail that the consumer has since passed also looks full.
                let seen = std::mem::replace(&mut tail, shared.load(Relaxed));
                if seen == tail {
                    return None;
                }
                continue;
            }
            match shared.compare_exchange_weak(tail, tail.wrapping_add(count), Relaxed, Relaxed) {
                Ok(_) => return Some((tail, count)),
                Err(current) => tail = current,
            }
        }
    }
}

impl<T> Clone for Producer<T> {
    fn clone(&self) -> Self {
        Self {
            filler: self.filler.clone(),
            tail: self.tail.clone(),
        }
    }
}
