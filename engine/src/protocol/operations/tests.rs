use std::collections::VecDeque;
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::Peer;
use crate::protocol::frame::Outcome;
use crate::testing::seeded;
use crate::wire::LaneId;

fn send() -> Operation {
    Operation::send(Peer::EXAMPLE, Tag(0), Memory::empty())
}

proptest! {
    #![proptest_config(seeded())]

    /// The model is a list in the order posted. No receive has room for a message with any bytes.
    #[test]
    fn a_message_takes_the_oldest_unnamed_receive_or_none(steps in vec((0..9u8, 0..4u64), 0..400)) {
        let mut ops = Operations::new(usize::MAX, 0);
        let (mut posted, mut matched) = (Vec::<(Filter, u64)>::new(), VecDeque::new());
        for ((step, tag), context) in steps.into_iter().zip(0..) {
            let envelope = Envelope { space: crate::types::Space::Tagged, tag, data: Some(context) };
            let place = posted.iter().position(|(it, _)| (it.tag.0 ^ tag) & !it.ignore == 0);
            match step {
                0..4 => {
                    let from = (step < 2).then_some(Peer::EXAMPLE);
                    let filter = Filter { from, tag: Tag(tag), ignore: u64::from(step % 2) };
                    ops.insert_unnamed(filter, RawSink::new(Memory::empty()).unwrap(), context);
                    posted.push((filter, context));
                }
                4..7 if ops.deliver_unnamed(Peer::EXAMPLE, envelope, &[]) => {
                    matched.push_back((posted.remove(place.unwrap()).1, Tag(tag), envelope.data));
                }
                4..7 => prop_assert!(place.is_none_or(|place| place >= 32)),
                7 => prop_assert!(!ops.deliver_unnamed(Peer::EXAMPLE, envelope, &[1])),
                _ => {
                    let reaped = ops.pop_received().map(|(context, it)| (context, it.tag, it.data));
                    prop_assert_eq!(reaped, matched.pop_front());
                }
            }
            prop_assert_eq!(ops.live(), posted.len() + matched.len());
            prop_assert_eq!(ops.has_done(), !matched.is_empty());
        }
        ops.name_receives();
        prop_assert!(ops.fresh().map(|op| op.request().context).eq(posted.iter().map(|it| it.1)));
        prop_assert_eq!(ops.live(), posted.len() + matched.len());
    }

    /// The model is three plain lists.
    #[test]
    fn each_operation_is_reaped_once_in_the_order_that_they_ended(steps in vec(any::<(u8, u8)>(), 0..200)) {
        let mut ops = Operations::new(usize::MAX, 7);
        let (mut pending, mut fresh, mut done) = (Vec::new(), VecDeque::new(), VecDeque::new());
        let mut unflushed = Vec::new();
        for (step, choice) in steps {
            match step % 7 {
                0 => pending.push(ops.insert(send(), State::Queued)),
                1 => fresh.push_back(ops.insert_fresh(send())),
                2 if !pending.is_empty() => {
                    let id = pending.swap_remove(usize::from(choice) % pending.len());
                    ops.push_done(id.slot());
                    done.push_back(id);
                    unflushed.push(id);
                }
                3 => {
                    let mut left = usize::from(choice % 4).min(fresh.len());
                    let filled = Vec::from_iter(fresh.drain(..left));
                    ops.complete_fresh(|_| left.checked_sub(1).map(|less| left = less).is_some());
                    done.extend(&filled);
                    if !unflushed.is_empty() {
                        unflushed.extend(filled);
                    }
                }
                4 => {
                    let is_staged = |generation: u32| generation % 2 == u32::from(choice % 2);
                    unflushed.retain(|id| is_staged(id.generation()));
                    prop_assert_eq!(&ops.reopen(|op| is_staged(op.generation)), &unflushed);
                    ops.note_flushed();
                    done.retain(|id| !unflushed.contains(id));
                    pending.append(&mut unflushed);
                }
                _ if ops.is_next_unflushed() => prop_assert_eq!(done.front(), unflushed.first()),
                _ => {
                    let reaped = ops.pop_done().map(|it| it.op);
                    prop_assert_eq!(reaped, done.pop_front());
                    prop_assert!(reaped.is_none_or(|id| ops.unreaped(id).is_none()));
                }
            }
            prop_assert_eq!(ops.live(), pending.len() + fresh.len() + done.len());
            prop_assert_eq!(ops.all_pending().count(), pending.len() + fresh.len());
        }
    }
}

#[test]
#[should_panic(expected = "the wire holds its memory")]
fn memory_that_the_wire_holds_is_never_handed_back() {
    let mut ops = Operations::new(1, 0);
    let id = ops.insert(send(), State::Queued);
    ops[id].hold(LaneId::LOCAL);
    ops.push_done(id.slot());
}

#[test]
fn an_operation_sends_one_fin_at_most() {
    let mut ops = Operations::new(1, 0);
    let id = ops.insert(send(), State::Queued);
    ops[id].originate(id, State::Waiting);
    let sent = [Outcome::Done, Outcome::Withdrawn].map(|outcome| {
        ops[id].owe_fin(Some(outcome));
        ops[id].take_fin().is_some()
    });
    assert_eq!(sent, [true, false]);
}

#[test]
fn the_alarms_of_ended_operations_neither_wake_nor_pile_up() {
    let (mut ops, mut timers) = (Operations::new(2, 0), Timers::default());
    let (soon, late) = (Instant::now(), Instant::now() + Duration::from_secs(9));
    let lasting = ops.insert(send(), State::Queued);
    timers.set(lasting, soon, Alarm::Deadline);
    for _ in 0..1000 {
        let id = ops.insert(send(), State::Queued);
        timers.set(id, late, Alarm::Deadline);
        ops.remove(id.slot());
        timers.prune(&ops);
    }
    assert_eq!(timers.pop(soon), Some((lasting, Alarm::Deadline)));
    assert!(std::iter::from_fn(|| timers.pop(late)).count() < 70);
    assert_eq!(timers.due(), None);
}
