//! The storage and the consuming end that `spsc` and `mpsc` share.
//!
//! Positions only grow. The value at position `p` is ready once its slot's stamp is `p + 1`, and
//! its slot is free again once the consumer has published a head past `p`.

use std::fmt;
use std::mem::MaybeUninit;

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Arc, AtomicBool, AtomicUsize, UnsafeCell};

/// Why a push failed. It holds the value that was not pushed.
#[derive(PartialEq, Eq, thiserror::Error)]
pub enum PushError<T> {
    /// The ring has no free slot.
    #[error("the ring is full; push again once the consumer has popped")]
    Full(T),
    /// The consumer was dropped.
    #[error("the ring's consumer is gone")]
    Closed(T),
}

impl<T> fmt::Debug for PushError<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Full(_) => "Full(..)",
            Self::Closed(_) => "Closed(..)",
        })
    }
}

/// Two lines to itself, because processors fetch lines in pairs.
#[repr(align(128))]
pub(crate) struct Padded<T>(pub T);

struct Slot<T> {
    stamp: AtomicUsize,
    value: UnsafeCell<MaybeUninit<T>>,
}

struct Ring<T> {
    slots: Box<[Slot<T>]>,
    producers: AtomicUsize,
    consumer_gone: AtomicBool,
    head: Padded<AtomicUsize>,
}

// SAFETY: stamps and the head give each value to one thread at a time, so values are only moved
// between threads, never shared.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    #[inline]
    fn slot(&self, position: usize) -> &Slot<T> {
        &self.slots[position & (self.slots.len() - 1)]
    }

    #[inline]
    fn is_ready(&self, position: usize) -> bool {
        self.slot(position).stamp.load(Acquire) == position.wrapping_add(1)
    }

    /// Moves out the value at `head`, if it is ready, and steps past it.
    ///
    /// # Safety
    /// `head` is the ring's only cursor: no value from it onward has been taken.
    #[inline]
    unsafe fn take(&self, head: &mut usize) -> Option<T> {
        if !self.is_ready(*head) {
            return None;
        }
        let cell = &self.slot(*head).value;
        *head = head.wrapping_add(1);
        // SAFETY: the stamp says that the value is written, and the cursor that it is still here.
        Some(cell.with_mut(|value| unsafe { (*value).assume_init_read() }))
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        let mut head = self.head.0.load(Relaxed);
        // SAFETY: the consumer published its cursor when it was dropped.
        while unsafe { self.take(&mut head) }.is_some() {}
    }
}

pub(crate) fn ring<T>(capacity: usize) -> (Filler<T>, Consumer<T>) {
    let slot = |_| Slot {
        stamp: AtomicUsize::new(0),
        value: UnsafeCell::new(MaybeUninit::uninit()),
    };
    let ring = Arc::new(Ring {
        slots: (0..capacity.next_power_of_two()).map(slot).collect(),
        producers: AtomicUsize::new(1),
        consumer_gone: AtomicBool::new(false),
        head: Padded(AtomicUsize::new(0)),
    });
    let filler = Filler {
        ring: ring.clone(),
        known_head: 0,
    };
    (filler, Consumer { ring, head: 0 })
}

/// What both kinds of producer do alike. They differ in how they come to own a position.
pub(crate) struct Filler<T> {
    ring: Arc<Ring<T>>,
    known_head: usize,
}

impl<T> Filler<T> {
    fn capacity(&self) -> usize {
        self.ring.slots.len()
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.ring.consumer_gone.load(Acquire)
    }

    /// How many of `wanted` slots are free from `tail` on. Reads the consumer's line only when
    /// the head last seen leaves too few.
    #[inline]
    pub fn free(&mut self, tail: usize, wanted: usize) -> usize {
        let capacity = self.capacity();
        let free_after = |head| capacity.saturating_sub(tail.wrapping_sub(head));
        if free_after(self.known_head) < wanted {
            self.known_head = self.ring.head.0.load(Acquire);
        }
        free_after(self.known_head).min(wanted)
    }

    /// # Safety
    /// `free` has counted `position`, and nobody else fills it.
    #[inline]
    pub unsafe fn fill(&self, position: usize, value: T) {
        let slot = self.ring.slot(position);
        slot.value.with_mut(|place| {
            // SAFETY: the consumer has left this slot, and stays out until the stamp changes.
            unsafe { place.write(MaybeUninit::new(value)) }
        });
        slot.stamp.store(position.wrapping_add(1), Release);
    }
}

impl<T> Clone for Filler<T> {
    fn clone(&self) -> Self {
        self.ring.producers.fetch_add(1, Relaxed);
        Self {
            ring: self.ring.clone(),
            known_head: self.known_head,
        }
    }
}

impl<T> Drop for Filler<T> {
    fn drop(&mut self) {
        self.ring.producers.fetch_sub(1, Release);
    }
}

/// The popping end of a ring. Values left in the ring are dropped with its last end.
pub struct Consumer<T> {
    ring: Arc<Ring<T>>,
    head: usize,
}

impl<T> Consumer<T> {
    /// Takes the oldest value, if there is one.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.pop_batch(1).next()
    }

    /// Takes up to `most` values, oldest first. Their slots are freed together, when the iterator
    /// is dropped; values that it did not yield stay in the ring.
    #[inline]
    pub fn pop_batch(&mut self, most: usize) -> Batch<'_, T> {
        Batch {
            start: self.head,
            most,
            consumer: self,
        }
    }

    /// Whether `pop` would return a value.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.ring.is_ready(self.head)
    }

    /// Whether every producer is gone and every value has been popped.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.ring.producers.load(Acquire) == 0 && !self.is_ready()
    }

    #[inline]
    fn publish(&self) {
        self.ring.head.0.store(self.head, Release);
    }
}

impl<T> Drop for Consumer<T> {
    fn drop(&mut self) {
        // A leaked `Batch` has not published, and the ring must not drop its values again.
        self.publish();
        self.ring.consumer_gone.store(true, Release);
    }
}

/// The iterator of [`Consumer::pop_batch`].
pub struct Batch<'a, T> {
    consumer: &'a mut Consumer<T>,
    start: usize,
    most: usize,
}

impl<T> Iterator for Batch<'_, T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        let Consumer { ring, head } = &mut *self.consumer;
        if head.wrapping_sub(self.start) == self.most {
            return None;
        }
        // SAFETY: a ring has one consumer, and this is its cursor.
        unsafe { ring.take(head) }
    }
}

impl<T> Drop for Batch<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.consumer.head != self.start {
            self.consumer.publish();
        }
    }
}
