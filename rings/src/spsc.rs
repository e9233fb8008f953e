//! A bounded ring from one thread to another. Both ends are wait-free.

use std::collections::VecDeque;

use crate::slots::{self, Filler};
use crate::{Consumer, PushError};

/// Makes a ring of `capacity` slots, rounded up to a power of two.
pub fn ring<T>(capacity: usize) -> (Producer<T>, Consumer<T>) {
    let (filler, consumer) = slots::ring(capacity);
    (Producer { filler, tail: 0 }, consumer)
}

/// The pushing end.
pub struct Producer<T> {
    filler: Filler<T>,
    tail: usize,
}

impl<T> Producer<T> {
    /// Appends a value, or gives it back.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<(), PushError<T>> {
        if self.is_closed() {
            return Err(PushError::Closed(value));
        }
        if self.filler.free(self.tail, 1) == 0 {
            return Err(PushError::Full(value));
        }
        // SAFETY: the slot is free, and this is the only producer.
        unsafe { self.filler.fill(self.tail, value) };
        self.tail = self.tail.wrapping_add(1);
        Ok(())
    }

    /// Moves as many values as fit from the front of `values`, and returns their number.
    #[inline]
    pub fn push_batch(&mut self, values: &mut VecDeque<T>) -> usize {
        if self.is_closed() {
            return 0;
        }
        let count = self.filler.free(self.tail, values.len());
        for value in values.drain(..count) {
            // SAFETY: `count` slots are free, and this is the only producer.
            unsafe { self.filler.fill(self.tail, value) };
            self.tail = self.tail.wrapping_add(1);
        }
        count
    }

    /// Whether the consumer is gone.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.filler.is_closed()
    }
}
