//! `spsc` and `mpsc`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;

use spinwire_rings::{PushError, mpsc, spsc};

use crate::wait_for;

#[test]
fn a_failed_push_returns_the_value() {
    let (mut single, mut consumer) = spsc::ring(3);
    let mut values: VecDeque<_> = (0..6).collect();
    assert_eq!(single.push_batch(&mut values), 4);
    assert_eq!(values, [4, 5]);
    assert_eq!(single.push(7), Err(PushError::Full(7)));
    assert_eq!(consumer.pop_batch(3).take(2).collect::<Vec<_>>(), [0, 1]);
    assert_eq!(consumer.pop(), Some(2));
    drop(consumer);
    assert_eq!(single.push(8), Err(PushError::Closed(8)));
    assert_eq!(single.push_batch(&mut values), 0);

    let (mut multi, consumer) = mpsc::ring(1);
    assert_eq!(multi.push_batch(&mut values), 1);
    assert_eq!(multi.push(7), Err(PushError::Full(7)));
    drop(consumer);
    assert_eq!(multi.push(8), Err(PushError::Closed(8)));
}

#[test]
fn a_leaked_batch_drops_nothing_twice() {
    let value = Arc::new(());
    let (mut producer, mut consumer) = spsc::ring(4);
    (0..3).for_each(|_| producer.push(value.clone()).unwrap());
    let mut batch = consumer.pop_batch(2);
    let taken = batch.next();
    std::mem::forget(batch);
    drop((producer, consumer));
    assert_eq!(Arc::strong_count(&value), 2);
    drop(taken);
}

#[test]
fn spsc_keeps_order_between_threads() {
    const COUNT: u64 = 200_000;
    let (mut producer, mut consumer) = spsc::ring(1024);
    let thread = thread::spawn(move || {
        for value in 0..COUNT {
            wait_for(|| producer.push(Box::new(value)).ok());
        }
    });
    for expected in 0..COUNT {
        assert_eq!(*wait_for(|| consumer.pop()), expected);
    }
    thread.join().unwrap();
    assert!(consumer.is_finished());
}

#[test]
fn mpsc_keeps_each_producers_order() {
    const COUNT: usize = 50_000;
    let (producer, mut consumer) = mpsc::ring(1024);
    let mut next = [0; 4];
    for id in 0..next.len() {
        let mut producer = producer.clone();
        thread::spawn(move || {
            let mut batch = VecDeque::new();
            for first in (0..COUNT).step_by(5) {
                wait_for(|| producer.push((id, first)).ok());
                batch.extend((first + 1..first + 5).map(|value| (id, value)));
                wait_for(|| {
                    (producer.push_batch(&mut batch) > 0 && batch.is_empty()).then_some(())
                });
            }
        });
    }
    drop(producer);
    while !consumer.is_finished() {
        wait_for(|| (consumer.is_ready() || consumer.is_finished()).then_some(()));
        for (id, value) in consumer.pop_batch(100) {
            assert_eq!(value, next[id]);
            next[id] += 1;
        }
    }
    assert_eq!(next, [COUNT; 4]);
}
