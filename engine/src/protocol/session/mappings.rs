//! A peer's regions that this side reaches by itself: through a mapping, or through its RDMA device.

use foldhash::HashMap;

use super::flights::Flights;
use crate::memory::{Mapping, SegmentName};

#[derive(Debug, Default)]
pub struct Mappings {
    /// `None` while asking, or if it cannot be mapped.
    by_key: HashMap<u64, Option<Mapping>>,
    /// Answers that have yet to be mapped.
    named: Vec<(u64, SegmentName)>,
    has_mapped: bool,
    pub flights: Flights,
}

impl Mappings {
    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<&Mapping> {
        self.by_key.get(&key)?.as_ref()
    }

    /// Makes the puts through any mapping visible. The fence would also wait for the lines of a ring.
    pub fn settle(&self) {
        if self.has_mapped {
            Mapping::settle();
        }
    }

    pub fn has_asked(&self, key: u64) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn note_asked(&mut self, key: u64) {
        (self.by_key).retain(|_, mapping| mapping.as_ref().is_none_or(Mapping::is_open));
        self.by_key.insert(key, None);
    }

    pub fn answered(&mut self, key: u64, name: Option<SegmentName>) {
        match name {
            Some(name) if self.has_asked(key) => self.named.push((key, name)),
            Some(_) => {}
            // The region is gone, and so keeping its key would only grow the map.
            None => drop(self.by_key.remove(&key)),
        }
    }

    pub fn map_answered(&mut self, mut map: impl FnMut(SegmentName) -> Option<Mapping>) {
        while let Some((key, name)) = self.named.pop() {
            self.has_mapped = true;
            self.by_key.entry(key).and_modify(|it| *it = map(name));
        }
    }
}

#[test]
fn only_what_was_asked_for_is_mapped() {
    let (mut mappings, name) = (Mappings::default(), SegmentName::from_words([1, 2]));
    [1, 2].into_iter().for_each(|key| mappings.note_asked(key));
    for (key, name) in [(1, Some(name)), (2, None), (3, Some(name))] {
        mappings.answered(key, name);
    }
    let mut tries = 0;
    mappings.map_answered(|_| (tries += 1, None).1);
    assert_eq!(
        (tries, [1, 2, 3].map(|key| mappings.has_asked(key))),
        (1, [true, false, false])
    );
}
