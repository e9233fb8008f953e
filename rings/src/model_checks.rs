//! Each ring under loom, which tries the interleavings and the stale reads that C11 allows.

use std::collections::VecDeque;

use loom::sync::{Arc, Notify};
use loom::thread::{spawn, yield_now};

use crate::record::{Reader, Writer};
use crate::sync::ModelMemory;
use crate::{Bell, Consumer, PushError, mpsc, spsc};

fn check(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(scenario);
}

fn pop_until_finished<T>(mut consumer: Consumer<T>) -> Vec<T> {
    let mut values = Vec::new();
    while !consumer.is_finished() {
        values.extend(consumer.pop_batch(2));
        yield_now();
    }
    values
}

#[test]
fn spsc_reuses_slots_and_loses_nothing_at_the_end() {
    check(3, || {
        let (mut producer, consumer) = spsc::ring(2);
        spawn(move || {
            producer.push(0).unwrap();
            let mut rest = VecDeque::from([1, 2, 3]);
            while !rest.is_empty() {
                producer.push_batch(&mut rest);
                yield_now();
            }
        });
        assert_eq!(pop_until_finished(consumer), [0, 1, 2, 3]);
    });
}

#[test]
fn mpsc_keeps_batches_whole() {
    check(2, || {
        let (mut first, mut consumer) = mpsc::ring(4);
        let mut second = first.clone();
        let threads = [
            spawn(move || assert_eq!(first.push_batch(&mut VecDeque::from([1, 2])), 2)),
            spawn(move || second.push(9).unwrap()),
        ];
        let mut values: Vec<_> = consumer.pop_batch(3).collect();
        threads.into_iter().for_each(|it| it.join().unwrap());
        values.extend(pop_until_finished(consumer));
        assert!(values == [1, 2, 9] || values == [9, 1, 2], "{values:?}");
    });
}

#[test]
fn mpsc_producers_race_for_a_slot_that_is_being_freed() {
    check(3, || {
        let (mut producer, mut consumer) = mpsc::ring(1);
        producer.push(0).unwrap();
        let threads = [(producer.clone(), 1), (producer, 2)]
            .map(|(mut producer, value)| spawn(move || producer.push(value).map(|()| value)));
        assert_eq!(consumer.pop(), Some(0));
        let pushed: Vec<_> = threads
            .into_iter()
            .flat_map(|it| it.join().unwrap())
            .collect();
        assert_eq!(pop_until_finished(consumer), pushed);
    });
}

#[test]
fn a_value_pushed_while_the_consumer_leaves_is_dropped_once() {
    check(4, || {
        let value = Arc::new(());
        let (mut producer, consumer) = spsc::ring(1);
        let leaver = spawn(move || drop(consumer));
        assert!(!matches!(
            producer.push(value.clone()),
            Err(PushError::Full(_))
        ));
        leaver.join().unwrap();
        assert!(producer.is_closed());
        drop(producer);
        assert_eq!(Arc::strong_count(&value), 1);
    });
}

/// Sends records of these lengths through eight lines; the first `settled` before the race starts.
fn check_records(settled: usize, lengths: &'static [usize]) {
    const CAPACITY: usize = 512;
    // Every word is what the second lap's header would be in the ring's second line.
    let payload = |len: usize| -> Vec<u8> {
        let forged = (CAPACITY as u64 + 64 + 1).to_ne_bytes();
        forged.into_iter().cycle().take(len).collect()
    };
    let write = move |writer: &mut Writer, len: usize| {
        while !writer.write(len, |bytes| bytes.copy_from_slice(&payload(len))) {
            yield_now();
        }
    };
    let read = move |reader: &mut Reader, len: usize| {
        while !reader.is_ready() {
            yield_now();
        }
        assert_eq!(reader.read(<[u8]>::to_vec), Ok(Some(payload(len))));
    };
    check(2, move || {
        let memory = ModelMemory::zeroed(CAPACITY);
        let start = (&raw const memory).cast_mut().cast();
        // SAFETY: the memory is fresh, and outlives the thread, which is joined.
        let mut writer = unsafe { Writer::from_raw(start, CAPACITY) };
        // SAFETY: as above.
        let mut reader = unsafe { Reader::from_raw(start, CAPACITY) };
        let (before, racing) = lengths.split_at(settled);
        for &len in before {
            write(&mut writer, len);
            read(&mut reader, len);
        }
        let thread = spawn(move || racing.iter().for_each(|&len| write(&mut writer, len)));
        racing.iter().for_each(|&len| read(&mut reader, len));
        assert!(!reader.is_ready());
        thread.join().unwrap();
    });
}

#[test]
fn records_wait_for_the_reader_and_follow_a_skip() {
    check_records(0, &[128, 128, 128, 128]);
}

#[test]
fn old_payload_is_never_seen_as_a_header() {
    check_records(3, &[128, 128, 120, 8, 16]);
}

/// loom reports a sleep that nothing ends as a deadlock.
#[test]
fn a_sleeping_consumer_misses_no_push() {
    check(2, || {
        let (producer, mut consumer) = mpsc::ring(2);
        let (bell, wakes) = (Arc::new(Bell::default()), Arc::new(Notify::new()));
        for mut producer in [producer.clone(), producer] {
            let (bell, wakes) = (bell.clone(), wakes.clone());
            spawn(move || {
                producer.push(()).unwrap();
                bell.ring(|| wakes.notify());
            });
        }
        for _ in 0..2 {
            while consumer.pop().is_none() {
                bell.sleep_unless(|| consumer.is_ready(), || wakes.wait());
            }
        }
    });
}
