//! The model of regions. Each put has a range to itself, and each atomic a digit of a word, so the
//! memory shows exactly which of them have been applied, and how often.

use super::bytes::{BLANK, Watched, pattern};
use super::rules::never_started;
use super::scenario::Action;
use super::world::World;
use crate::{
    AtomicOp, Completion, Deregistration, Element, Error, Kind, Level, Operation, Region,
    RemoteRegion, Rights,
};

/// A word has this many digits of two bits.
const DIGITS: usize = 32;

enum Stage {
    Open(Region),
    Closing(Deregistration),
    /// With what it held when its deregistration ended.
    Closed(Vec<u8>),
}

pub struct Area {
    node: usize,
    stage: Stage,
    remote: RemoteRegion,
    rights: Rights,
    /// `None` if the library allocated it, so that peers can map it.
    memory: Option<Watched>,
    len: usize,
    used: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    area: usize,
    offset: usize,
    len: usize,
    /// An atomic's digit. For a get, the put whose range it reads.
    digit: usize,
    put: Option<usize>,
    refusal: Option<Error>,
    /// Whether a flush or fence has ended while this write was neither applied nor over.
    must_fail: bool,
    notified: bool,
}

impl Area {
    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        match (&self.stage, &self.memory) {
            (Stage::Closed(last), _) => bytes.copy_from_slice(&last[offset..offset + len]),
            (Stage::Open(region), _) => region.read(offset, &mut bytes).expect("it is in range"),
            (_, memory) => memory
                .iter()
                .for_each(|it| it.raw(0).read(offset, &mut bytes)),
        }
        bytes
    }

    fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }
}

fn digit_of(word: &[u8], digit: usize) -> u8 {
    word[digit / 4] >> (digit % 4 * 2) & 3
}

impl World {
    fn add_area(&mut self, node: usize) {
        let (random, scenario) = (&mut self.network.random, &self.network.scenario);
        let limited = random.percent(2 * scenario.bad_access);
        let rights = if limited {
            random.pick(&[Rights::READ, Rights::WRITE])
        } else {
            Rights::READ_WRITE
        };
        let (len, domain) = (16 * scenario.chunk, &self.nodes[node].domain);
        let memory = random
            .percent(85)
            .then(|| Watched::new(&self.pool, &vec![0; len]));
        let region = match &memory {
            Some(memory) => {
                domain.register_with_key(memory.raw(0), rights, self.areas.len() as u64)
            }
            None => domain.allocate(len, rights),
        };
        let region = region.expect("a region");
        self.areas.push(Area {
            node,
            remote: region.remote(),
            stage: Stage::Open(region),
            rights,
            memory,
            len,
            used: 0,
        });
    }

    /// A range that nothing has used, in a region that is seldom closed already.
    fn fresh_target(&mut self, handle: usize, len: usize) -> Target {
        let node = self.handles[handle]
            .token
            .unwrap_or(self.node_at(self.handles[handle].site));
        let stale = self.network.random.percent(20);
        let fits =
            |it: &Area| it.node == node && it.used + len <= it.len && (stale || it.is_open());
        let area = self.areas.iter().rposition(fits).unwrap_or_else(|| {
            self.add_area(node);
            self.areas.len() - 1
        });
        let offset = self.areas[area].used;
        self.areas[area].used += len.next_multiple_of(8);
        Target {
            area,
            offset,
            len,
            digit: 0,
            put: None,
            refusal: None,
            must_fail: false,
            notified: false,
        }
    }

    /// The numbers of the operations on a handle before `number`, latest first.
    fn earlier(&self, handle: Option<usize>, number: usize) -> impl Iterator<Item = usize> + Clone {
        (0..number)
            .rev()
            .filter(move |&other| self.records[other].handle == handle)
    }

    fn choose_target(&mut self, handle: usize, action: Action) -> Target {
        let latest = |kinds: &[Kind]| {
            let mut earlier = self.earlier(Some(handle), self.records.len());
            let number = earlier.find(|&it| kinds.contains(&self.records[it].kind))?;
            Some((
                number,
                self.records[number]
                    .target
                    .filter(|it| it.refusal.is_none())?,
            ))
        };
        let (put, atomic) = (
            latest(&[Kind::Put]),
            latest(&[Kind::Atomic, Kind::FetchAtomic]),
        );
        let len = self.network.scenario.length(&mut self.network.random);
        let target = match (action, put, atomic) {
            (Action::Get, Some((put, target)), _) if self.network.random.percent(50) => Target {
                put: Some(put),
                ..target
            },
            (Action::Atomic, _, Some((_, target)))
                if target.digit + 1 < DIGITS && self.areas[target.area].is_open() =>
            {
                Target {
                    digit: target.digit + 1,
                    ..target
                }
            }
            (Action::Atomic, ..) => self.fresh_target(handle, 8),
            _ => self.fresh_target(handle, len),
        };
        Target {
            must_fail: false,
            notified: false,
            ..target
        }
    }

    pub fn access(&mut self, node: usize, handle: usize, action: Action) {
        let (mut target, number) = (self.choose_target(handle, action), self.records.len());
        let (random, area) = (&mut self.network.random, &self.areas[target.area]);
        let (peer, fetches) = (self.handles[handle].peer, random.percent(50));
        let (contents, needs) = match action {
            Action::Put => (pattern(number, target.len), Rights::WRITE),
            Action::Get => (vec![BLANK; target.len], Rights::READ),
            _ => (
                (1u64 << (2 * target.digit)).to_le_bytes().into(),
                if fetches {
                    Rights::READ_WRITE
                } else {
                    Rights::WRITE
                },
            ),
        };
        let mut at = area.remote.at(target.offset as u64);
        if !area.rights.allow(needs) {
            target.refusal = Some(Error::AccessDenied);
        } else if random.percent(self.network.scenario.bad_access) {
            let past = (area.len - target.len + 1) as u64;
            (at, target.refusal) = match (random.below(4), action) {
                (0, _) => (RemoteRegion::from_key(u64::MAX).at(0), Some(Error::BadKey)),
                (1, Action::Atomic) => (area.remote.at(1), Some(Error::Misaligned)),
                (2, _) => (area.remote.at(u64::MAX), Some(Error::OutOfBounds)),
                _ => (area.remote.at(past), Some(Error::OutOfBounds)),
            };
        }
        let fill = |world: &World, bytes: &[u8]| {
            if let (Action::Get, None, Stage::Open(region)) =
                (action, target.put, &world.areas[target.area].stage)
            {
                region.write(target.offset, bytes).expect("it is in range");
            }
        };
        fill(self, &pattern(target.offset, target.len));
        let accepted =
            self.submit(
                node,
                Some(handle),
                &contents,
                Some(target),
                |memory| match action {
                    Action::Put => Operation::put(peer, memory, at),
                    Action::Get => Operation::get(peer, memory, at),
                    _ if fetches => {
                        Operation::fetch_atomic(peer, AtomicOp::Sum, Element::U64, memory, at)
                    }
                    _ => Operation::atomic(peer, AtomicOp::Sum, Element::U64, memory, at),
                },
            );
        if !accepted {
            fill(self, &vec![0; target.len]);
        }
    }

    pub fn deregister(&mut self, node: usize) {
        let ours = |it: &Area| it.node == node && it.is_open() && it.memory.is_some();
        if let Some(at) = self.areas.iter().rposition(ours) {
            trace!(self.network, "{node} deregisters region {at}");
            let stage = &mut self.areas[at].stage;
            if let Stage::Open(region) = std::mem::replace(stage, Stage::Closed(Vec::new())) {
                *stage = Stage::Closing(region.deregister());
            }
            self.finish_deregistrations(node);
        }
    }

    pub fn is_deregistering(&self, node: usize) -> bool {
        self.areas
            .iter()
            .any(|it| it.node == node && matches!(it.stage, Stage::Closing(_)))
    }

    pub fn finish_deregistrations(&mut self, node: usize) {
        for area in self.areas.iter_mut().filter(|area| area.node == node) {
            if let (Stage::Closing(closing), Some(memory)) = (&area.stage, &mut area.memory)
                && closing.is_done()
            {
                assert!(
                    !self.network.holds(memory.piece),
                    "released: a region is still held"
                );
                area.stage = Stage::Closed(memory.contents());
                memory.poison();
            }
        }
    }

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
