//! The tags of groups that have been freed, so that what a failure still sends to them is not kept.
//!
//! A group's id may be used again, so a message for a freed group may be an early one for the next.
//! Only a notice of failure shows that no receive will come. That notice is remembered, in case it was
//! the next group's.

use std::collections::VecDeque;

/// It turns a group's tag into that of its notices of failure.
pub const NOTICE: u64 = 1;

/// How many groups are remembered. A rank hears of a failure long before it has freed so many more.
const MOST_FREED: usize = 1024;
/// Every unexpected message of a collective is looked for among these.
const MOST_FAILED: usize = 128;

/// Each list has its oldest first.
#[derive(Default)]
pub struct Retired {
    freed: VecDeque<u64>,
    /// Each with the side data of a notice.
    failed: VecDeque<(u64, u64)>,
}

fn push<T>(list: &mut VecDeque<T>, most: usize, item: T) {
    if list.len() == most {
        list.pop_front();
    }
    list.push_back(item);
}

impl Retired {
    pub fn add(&mut self, tag: u64, notice: Option<u64>) {
        match notice {
            Some(notice) => push(&mut self.failed, MOST_FAILED, (tag, notice)),
            None => push(&mut self.freed, MOST_FREED, tag),
        }
    }

    /// Forgets a group's tag. Returns the notice of its failure.
    pub fn remove(&mut self, tag: u64) -> Option<u64> {
        self.freed.retain(|&it| it != tag);
        let place = self.failed.iter().position(|it| it.0 == tag)?;
        self.failed.remove(place).map(|it| it.1)
    }

    /// Whether a message with this tag is the first notice for a group that was freed in good health.
    #[inline(always)]
    pub fn is_first_notice(&self, tag: u64) -> bool {
        tag & NOTICE != 0 && self.freed.contains(&(tag & !NOTICE))
    }

    /// Whether a message with this tag is for a freed group that has failed.
    #[inline(always)]
    pub fn has_failed(&self, tag: u64) -> bool {
        self.failed.iter().any(|it| it.0 == tag & !NOTICE)
    }
}
