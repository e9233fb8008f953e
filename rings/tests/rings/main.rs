//! The rings with real atomics, threads and processes.

mod processes;
mod records;
mod values;

use std::time::{Duration, Instant};

/// Retries until `attempt` gives a value, and fails the test if that takes a minute.
fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut deadline = None;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        let deadline = *deadline.get_or_insert_with(|| Instant::now() + Duration::from_secs(60));
        assert!(Instant::now() < deadline, "the ring is stuck");
        std::thread::yield_now();
    }
}

/// The payload of record `index`: mostly short, at times up to `longest` bytes.
fn payload(index: u64, longest: usize) -> Vec<u8> {
    let hash = (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let limit = if hash >> 60 == 0 { longest } else { 120 };
    let len = (hash >> 24) as usize % (limit + 1);
    (0..len).map(|at| (hash >> (at % 57)) as u8).collect()
}
