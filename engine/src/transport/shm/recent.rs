//! Telling bulk that keeps to a few links from bulk that is spread over many.
//!
//! Two copies through a ring beat the kernel's one only while the ring is in a cache and its reader
//! is waiting. Neither holds in an all-to-all, where the rings would also take much memory.

/// How many links count as few.
pub(super) const FEW: usize = 4;

/// The slots of the links that carried bulk last, the latest first. No channel has slot zero.
#[derive(Debug, Default)]
pub(super) struct Recent([u32; FEW]);

impl Recent {
    /// Notes bulk on a link. Returns whether it was among the last few to have any.
    pub fn note(&mut self, slot: u32) -> bool {
        let place = self.0.iter().position(|&other| other == slot);
        self.0.copy_within(..place.unwrap_or(FEW - 1), 1);
        self.0[0] = slot;
        place.is_some()
    }
}

#[test]
fn a_few_links_in_turn_are_recent_and_more_are_not() {
    for (links, recent) in [(1, true), (FEW as u32, true), (FEW as u32 + 1, false)] {
        let mut last = Recent::default();
        assert!((1..=links).all(|slot| !last.note(slot)));
        for _ in 0..3 {
            assert!((1..=links).all(|slot| last.note(slot) == recent));
        }
    }
}
