//! Counting completions instead of, or as well as, reaping them.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts the operations that name it as they end. Clones share the counts, across threads.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    succeeded: AtomicU64,
    failed: AtomicU64,
}

impl Counter {
    /// A counter at zero.
    pub fn new() -> Counter {
        Counter::default()
    }

    /// How many operations have succeeded.
    pub fn succeeded(&self) -> u64 {
        self.0.succeeded.load(Ordering::Acquire)
    }

    /// How many operations have failed.
    pub fn failed(&self) -> u64 {
        self.0.failed.load(Ordering::Acquire)
    }

    pub(crate) fn bump(&self, success: bool) {
        let count = if success {
            &self.0.succeeded
        } else {
            &self.0.failed
        };
        count.fetch_add(1, Ordering::Release);
    }
}

/// A [`Counter`] that has been attached to an endpoint, as that endpoint's operations name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CounterId(NonZeroU32);

/// The counters that are attached to one endpoint.
pub(crate) struct Counters {
    /// The id of the first. It is at most 2^31, which leaves room for the others.
    first: NonZeroU32,
    attached: Vec<Counter>,
}

impl Counters {
    pub fn new(brand: u32) -> Counters {
        Counters {
            first: NonZeroU32::MIN.saturating_add(brand >> 1),
            attached: Vec::new(),
        }
    }

    pub fn attach(&mut self, counter: &Counter) -> CounterId {
        self.attached.push(counter.clone());
        CounterId(self.first.saturating_add(self.attached.len() as u32 - 1))
    }

    #[inline]
    pub fn get(&self, id: CounterId) -> Option<&Counter> {
        let index = id.0.get().wrapping_sub(self.first.get());
        self.attached.get(index as usize)
    }
}
