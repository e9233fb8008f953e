//! The model of regions. Each put has a range to itself, and each atomic a digit of a word, so the
//! memory shows exactly which of them have been applied, and how often.

use super::bytes::{BLANK, Watched, pattern};
use super::scenario::Action;
use super::world::World;
use crate::{
    AtomicOp, Deregistration, Element, Error, Kind, Operation, Region, RemoteRegion, Rights,
};

/// A word has this many digits of two bits.
pub const DIGITS: usize = 32;

pub enum Stage {
    Open(Region),
    Closing(Deregistration),
    /// With what it held when its deregistration ended.
    Closed(Vec<u8>),
}

pub struct Area {
    pub node: usize,
    pub stage: Stage,
    pub remote: RemoteRegion,
    rights: Rights,
    /// `None` if the library allocated it, so that peers can map it.
    pub memory: Option<Watched>,
    pub len: usize,
    used: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub area: usize,
    pub offset: usize,
    pub len: usize,
    /// An atomic's digit. For a get, the put whose range it reads.
    pub digit: usize,
    pub put: Option<usize>,
    pub refusal: Option<Error>,
    /// Whether a flush or fence has ended while this write was neither applied nor over.
    pub must_fail: bool,
    pub notified: bool,
}

impl Area {
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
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

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }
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
            Some(memory) => domain
                .register_with_key(memory.raw(0), rights, self.areas.len() as u64)
                .map_err(Error::from),
            None => domain.allocate(len, rights),
        };
        let region = region.expect("a region");
        if let Some(memory) = &memory {
            let key = region.remote().key();
            (self.network.loans).insert((node, key), (memory.piece, rights));
        }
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
    pub fn earlier(
        &self,
        handle: Option<usize>,
        number: usize,
    ) -> impl Iterator<Item = usize> + Clone {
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
            (at, target.refusal) = match random.below(4) {
                0 => (RemoteRegion::from_key(u64::MAX).at(0), Some(Error::BadKey)),
                2 => (area.remote.at(u64::MAX), Some(Error::OutOfBounds)),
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
            (self.network.loans).remove(&(node, self.areas[at].remote.key()));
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
}
