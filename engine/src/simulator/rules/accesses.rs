//! What must hold of puts, gets, atomics, flushes and fences, judged by the regions' memory.

use super::never_started;
use crate::simulator::access::{DIGITS, Stage, Target};
use crate::simulator::bytes::pattern;
use crate::simulator::world::World;
use crate::{Completion, Error, Kind, Level};

fn digit_of(word: &[u8], digit: usize) -> u8 {
    word[digit / 4] >> (digit % 4 * 2) & 3
}

impl World {
    /// The write's target, if `number` is a write.
    fn write_of(&self, number: usize) -> Option<Target> {
        self.records[number]
            .target
            .filter(|_| self.records[number].kind != Kind::Get)
    }

    fn is_applied(&self, number: usize, target: Target) -> bool {
        let bytes = self.areas[target.area].read(target.offset, target.len);
        target.refusal.is_none()
            && match self.records[number].kind {
                Kind::Put => bytes == pattern(number, target.len),
                _ => digit_of(&bytes, target.digit) == 1,
            }
    }

    fn may_refuse(&self, number: usize, error: Error) -> bool {
        let record = &self.records[number];
        let (Some(target), Some(handle)) = (record.target, record.handle) else {
            return false;
        };
        let calm = self.is_calm(self.pair_of(handle));
        match error {
            Error::RegionClosed => !self.areas[target.area].is_open() || !calm,
            // The endpoint that had the region may have been replaced.
            Error::BadKey if !calm => true,
            _ => target.refusal == Some(error),
        }
    }

    /// Returns whether the model accounts for how a put, get, atomic, flush or fence has ended.
    pub fn check_access(&mut self, number: usize, result: Result<(), Error>) -> bool {
        let record = &self.records[number];
        match (record.target, result) {
            (None, Ok(())) => self.check_barrier(number),
            (None, Err(error)) => {
                // The handles of one endpoint share its link, and so its refusals, in no set order.
                let covered = |&it: &usize| {
                    let other = &self.records[it];
                    other.node == record.node && (it < number || other.handle != record.handle)
                };
                let mut writes = (0..self.records.len()).filter(covered);
                return record.kind == Kind::Flush && writes.any(|it| self.may_refuse(it, error));
            }
            (Some(_), Err(error)) => return self.may_refuse(number, error),
            (Some(target), Ok(())) if record.kind == Kind::Get => self.check_get(number, target),
            (Some(target), Ok(())) => {
                let waits = record.level > Level::Reusable;
                assert!(
                    !waits || self.is_applied(number, target),
                    "delivered: {number} is not applied"
                );
                assert!(
                    !target.must_fail,
                    "delivered: a flush or fence passed {number}"
                );
                if record.kind == Kind::FetchAtomic {
                    self.check_fetch(number, target);
                }
            }
        }
        true
    }

    fn check_get(&mut self, number: usize, target: Target) {
        assert_eq!(target.refusal, None, "private: {number} was allowed");
        let (record, len) = (&self.records[number], target.len);
        let got = record.memory.contents();
        let good = match target.put {
            None => got == pattern(target.offset, len),
            Some(put) => {
                let succeeded = |it: usize| self.records[it].result == Some(Ok(()));
                let mut between = self
                    .earlier(record.handle, number)
                    .take_while(|&it| it > put);
                let fenced =
                    between.any(|it| self.records[it].kind == Kind::Fence && succeeded(it));
                let calm = record
                    .handle
                    .is_some_and(|it| self.is_calm(self.pair_of(it)));
                let sure = fenced && calm && succeeded(put) && self.areas[target.area].is_open();
                got.iter()
                    .zip(pattern(put, len))
                    .all(|(&got, new)| got == new || got == 0 && !sure)
            }
        };
        assert!(good, "released: get {number} has wrong bytes");
        self.network.count("checked gets");
    }

    /// The old word has each earlier atomic that was ever applied, and no later one.
    fn check_fetch(&mut self, number: usize, target: Target) {
        let (record, now) = (
            &self.records[number],
            self.areas[target.area].read(target.offset, 8),
        );
        if record
            .handle
            .is_some_and(|handle| self.is_calm(self.pair_of(handle)))
        {
            let old = record.memory.contents();
            for digit in 0..DIGITS {
                let expected = if digit < target.digit {
                    digit_of(&now, digit)
                } else {
                    0
                };
                assert_eq!(digit_of(&old, digit), expected, "ordered: atomic {number}");
            }
            self.network.count("fetched atomics");
        }
    }

    /// A flush has succeeded: each write since the last flush that gave a verdict is applied, or
    /// has a failure of its own. A fence says as much of the writes that could not fail.
    fn check_barrier(&mut self, number: usize) {
        let Some(handle) = self.records[number].handle else {
            return;
        };
        let flush = self.records[number].kind == Kind::Flush;
        let gave_verdict = |it: usize| {
            let stopped = matches!(
                self.records[it].result,
                Some(Err(Error::Cancelled(_) | Error::TimedOut(_)))
            );
            self.records[it].kind == Kind::Flush && !stopped
        };
        // The handles of one endpoint share its link, so a flush on another may have the verdict.
        let shared = self.records.iter().any(|it| {
            let twin = it
                .handle
                .is_some_and(|it| it != handle && self.pair_of(it) == self.pair_of(handle));
            twin && it.kind == Kind::Flush && it.result != Some(Ok(()))
        });
        let strict = flush && !shared;
        let covered = Vec::from_iter(
            self.earlier(Some(handle), number)
                .take_while(|&it| !gave_verdict(it)),
        );
        for write in covered {
            let Some(target) = self
                .write_of(write)
                .filter(|&it| !self.is_applied(write, it))
            else {
                continue;
            };
            let safe = target.refusal.is_none() && self.areas[target.area].is_open();
            if strict || safe && self.is_calm(self.pair_of(handle)) {
                let record = &mut self.records[write];
                assert_ne!(
                    record.result,
                    Some(Ok(())),
                    "delivered: {number} passed {write}"
                );
                record.target = Some(Target {
                    must_fail: true,
                    ..target
                });
            }
        }
        self.network.count(if flush {
            "checked flushes"
        } else {
            "checked fences"
        });
    }

    pub fn check_notification(&mut self, node: usize, done: &Completion) {
        let number = done.data.expect("only side data notifies") as usize;
        let target = self.records[number].target.expect("a put has one");
        let area = &self.areas[target.area];
        let seen = (node, done.tag.0, done.offset, done.len, done.result);
        assert_eq!(
            seen,
            (
                area.node,
                area.remote.key(),
                target.offset,
                target.len,
                Ok(())
            )
        );
        assert!(
            self.is_applied(number, target),
            "delivered: {number} was announced early"
        );
        assert!(!target.notified, "once: {number} was announced twice");
        self.records[number].target = Some(Target {
            notified: true,
            ..target
        });
    }

    /// The regions hold what the writes account for, and nothing else.
    pub fn check_regions(&self) {
        let mut left = Vec::from_iter(self.areas.iter().map(|area| area.read(0, area.len)));
        for (number, record) in self.records.iter().enumerate() {
            let Some(target) = record.target else {
                continue;
            };
            let bytes = &mut left[target.area][target.offset..target.offset + target.len];
            let started = target.refusal.is_none() && !never_started(record.result);
            let own = match (record.kind, target.put) {
                (Kind::Put, _) if started => pattern(number, target.len),
                (Kind::Get, None) => pattern(target.offset, target.len),
                (Kind::Atomic | Kind::FetchAtomic, _) if started => {
                    bytes[target.digit / 4] &= !(1 << (target.digit % 4 * 2));
                    Vec::new()
                }
                _ => continue,
            };
            bytes
                .iter_mut()
                .zip(own)
                .filter(|(byte, own)| **byte == *own)
                .for_each(|(byte, _)| *byte = 0);
            let calm = record
                .handle
                .is_some_and(|it| self.is_calm(self.pair_of(it)));
            if record.kind != Kind::Get
                && record.result == Some(Ok(()))
                && calm
                && self.areas[target.area].is_open()
            {
                assert!(
                    self.is_applied(number, target),
                    "delivered: {number} was never applied"
                );
                assert_eq!(
                    target.notified,
                    record.data.is_some(),
                    "once: {number}'s notification"
                );
            }
        }
        for (number, (area, mut bytes)) in self.areas.iter().zip(left).enumerate() {
            bytes.retain(|&byte| byte != 0);
            assert_eq!(bytes, [], "private: region {number} has stray bytes");
            if let (Stage::Closed(_), Some(memory)) = (&area.stage, &area.memory) {
                assert!(
                    memory.is_poisoned(),
                    "released: region {number} was written late"
                );
            }
        }
    }
}
