//! Both queues against a list that is searched from the front.

use proptest::collection::vec;
use proptest::prelude::*;

use super::{Pattern, Posted, Unexpected};
use crate::testing::seeded;

#[derive(Clone, Copy, Debug)]
struct Step {
    action: u8,
    source: u32,
    any_source: bool,
    tag: u64,
    ignore: u64,
    choice: usize,
}

impl Step {
    fn pattern(self) -> Pattern {
        Pattern::new(
            (!self.any_source).then_some(self.source),
            self.tag,
            self.ignore,
        )
    }

    fn accepts(self, message: Step) -> bool {
        (self.any_source || self.source == message.source)
            && (self.tag ^ message.tag) & !self.ignore == 0
    }
}

/// More pushes than removals, so that the queues grow deep; and more masks than there are indexes.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = |bits: u64| Step {
        action: bits as u8 % 16,
        source: (bits >> 8) as u32 % 4,
        any_source: bits >> 12 & 3 == 0,
        tag: bits >> 16 & 63 | bits & 1 << 63,
        ignore: [0, 0, 0, 0, 0, 0, 1, 6, bits >> 24 & 63, !63][(bits >> 32) as usize % 10],
        choice: (bits >> 40) as usize,
    };
    vec(any::<u64>().prop_map(step), 0..600)
}

/// The lowest slot that the list does not use.
fn free_slot(list: &[(u32, Step)]) -> u32 {
    let mut used = vec![false; 601];
    list.iter().for_each(|entry| used[entry.0 as usize] = true);
    used.iter().position(|used| !used).unwrap() as u32
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_finds_the_oldest_receive(steps in steps()) {
        let (mut queue, mut list) = (Posted::default(), Vec::<(u32, Step)>::new());
        for step in steps {
            let chosen = step.choice.checked_rem(list.len());
            match (step.action, chosen) {
                (0..9, _) => {
                    list.push((free_slot(&list), step));
                    queue.push(list[list.len() - 1].0, step.pattern());
                }
                (9, Some(at)) => queue.remove(list.remove(at).0),
                (10, Some(at)) if !list[at].1.any_source => {
                    list[at].1.source = step.source;
                    queue.redirect(list[at].0, step.source);
                }
                _ => {
                    let oldest = list.iter().position(|entry| entry.1.accepts(step));
                    let oldest = oldest.map(|at| list.remove(at).0);
                    prop_assert_eq!(queue.find(step.source, step.tag), oldest);
                    oldest.into_iter().for_each(|slot| queue.remove(slot));
                }
            }
        }
        prop_assert!(queue.slots().eq(list.iter().map(|entry| entry.0)));
    }

    #[test]
    fn a_receive_finds_the_oldest_message(steps in steps()) {
        let (mut queue, mut list) = (Unexpected::default(), Vec::<(u32, Step)>::new());
        for step in steps {
            let oldest = list.iter().position(|entry| step.accepts(entry.1));
            match (step.action, step.choice.checked_rem(list.len())) {
                (0..9, _) => {
                    list.push((free_slot(&list), step));
                    queue.push(list[list.len() - 1].0, step.source, step.tag);
                }
                (9, Some(at)) => queue.remove(list.remove(at).0),
                (action, _) => {
                    prop_assert_eq!(queue.find(step.pattern()), oldest.map(|at| list[at].0));
                    // The others only peek.
                    if let (12.., Some(at)) = (action, oldest) {
                        queue.remove(list.remove(at).0);
                    }
                }
            }
        }
        prop_assert!(queue.slots().eq(list.iter().map(|entry| entry.0)));
    }
}
