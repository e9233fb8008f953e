//! Sizes, counts and time limits, scaled for a slow machine such as an emulated guest.

use std::env;
use std::time::Duration;

use crate::MIB;

fn factor(variable: &str) -> u32 {
    env::var(variable).map_or(1, |text| match text.trim().parse() {
        Ok(factor @ 1..) => factor,
        _ => panic!("{variable} must be a whole number above zero, not {text:?}"),
    })
}

fn shrink(full: usize, floor: usize) -> usize {
    (full / factor("SPINWIRE_TEST_SHRINK") as usize).max(full.min(floor))
}

/// A size in bytes. It never shrinks below 1 MiB, so a large message stays a large message.
pub fn size(bytes: usize) -> usize {
    shrink(bytes, MIB)
}

/// A number of rounds or messages. It never shrinks below 4.
pub fn count(rounds: usize) -> usize {
    shrink(rounds, 4)
}

/// A time limit.
pub fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis) * factor("SPINWIRE_TEST_PATIENCE")
}

/// A time limit.
pub fn seconds(seconds: u64) -> Duration {
    millis(seconds * 1000)
}
