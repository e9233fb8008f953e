//! The tags of groups that have been freed, so that what a failure still sends to them is not kept.
//!
//! A group's id may be used again, so a message for a freed group may be an early one for the next.
//! Only a notice of failure shows that no receive will come. That notice is remembered, in case it was
//! the next group's.

use std::collections::{BTreeMap, VecDeque};

/// It turns a group's tag into that of its notices of failure.
pub const NOTICE: u64 = 1;

/// How many sound groups are remembered. A rank hears of a failure long before it has freed so many more.
const MOST_FREED: usize = 1024;

#[derive(Default)]
pub struct Retired {
    /// The oldest is first.
    freed: VecDeque<u64>,
    /// Each with the side data of a notice. None is forgotten, or the next group with its tag could
    /// wait for ever for a message that has been dropped.
    failed: BTreeMap<u64, u64>,
}

impl Retired {
    pub fn add(&mut self, tag: u64, notice: Option<u64>) {
        if let Some(notice) = notice {
            self.failed.insert(tag, notice);
            return;
        }
        if self.freed.len() == MOST_FREED {
            self.freed.pop_front();
        }
        self.freed.push_back(tag);
    }

    /// Forgets a group's tag. Returns the notice of its failure.
    pub fn remove(&mut self, tag: u64) -> Option<u64> {
        self.freed.retain(|&it| it != tag);
        self.failed.remove(&tag)
    }

    /// Whether a message with this tag is the first notice for a group that was freed in good health.
    #[inline(always)]
    pub fn is_first_notice(&self, tag: u64) -> bool {
        tag & NOTICE != 0 && self.freed.contains(&(tag & !NOTICE))
    }

    /// Whether a message with this tag is for a freed group that has failed.
    #[inline(always)]
    pub fn has_failed(&self, tag: u64) -> bool {
        self.failed.contains_key(&(tag & !NOTICE))
    }
}
