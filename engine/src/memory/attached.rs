//! The ranges that a dynamic region holds.

use std::collections::BTreeMap;

/// They may touch, overlap or repeat, so each start and end has a count.
#[derive(Debug, Default)]
pub(super) struct Attached(BTreeMap<(usize, usize), usize>);

impl Attached {
    pub fn add(&mut self, start: usize, len: usize) {
        *(self.0.entry((start, start.saturating_add(len)))).or_default() += 1;
    }

    /// Takes out the shortest range that begins at `start`. False if there is none.
    pub fn remove(&mut self, start: usize) -> bool {
        let Some((&range, count)) = self.0.range_mut((start, 0)..=(start, usize::MAX)).next()
        else {
            return false;
        };
        *count -= 1;
        if *count == 0 {
            self.0.remove(&range);
        }
        true
    }

    /// Whether every byte from `start` up to `end` lies in some range.
    pub fn covers(&self, mut start: usize, end: usize) -> bool {
        while start < end {
            let mut earlier = self.0.range(..=(start, usize::MAX)).rev();
            match earlier.find(|(range, _)| range.1 > start) {
                Some((range, _)) => start = range.1,
                None => return false,
            }
        }
        true
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn it_covers_exactly_the_bytes_of_a_plain_list(
        steps in proptest::collection::vec((0..3u8, 0..24usize, 0..8usize), 0..80),
    ) {
        let (mut attached, mut list) = (Attached::default(), Vec::new());
        for (step, start, len) in steps {
            list.sort();
            match step {
                0 => (attached.add(start, len), list.push((start, len))).0,
                1 => {
                    let removed = list.iter().position(|it| it.0 == start).map(|at| list.remove(at));
                    proptest::prop_assert_eq!(attached.remove(start), removed.is_some());
                }
                _ => {
                    let is_held = |byte| list.iter().any(|it| (it.0..it.0 + it.1).contains(&byte));
                    proptest::prop_assert_eq!(attached.covers(start, start + len), (start..start + len).all(is_held));
                }
            }
        }
    }
}
