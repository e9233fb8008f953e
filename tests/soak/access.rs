//! Puts, gets, atomics, fences, flushes and deregistration.
//!
//! A worker is the only writer of its slice of each peer's regions, and keeps a shadow of it.

use std::ops::{Range, RangeInclusive};

use spinwire::{
    AtomicOp, Completion, Deregistration, Domain, Element, Error, Fate, Level, Operation, Region,
    RemoteAddress, RemoteRegion, Rights,
};
use spinwire_tests::pattern;

use crate::ledger::Purpose;
use crate::orders::{Introduction, SLICES};
use crate::worker::Worker;

const SLOT: usize = 512 << 10;
/// A slot, then a page that starts with the word for atomics.
const SLICE: usize = SLOT + 4096;
/// The key of the read-only region that keeps being deregistered, and the seed of its bytes.
const FLEETING: u64 = 7;

/// This worker's own regions.
pub struct Regions {
    /// One that peers on shared memory map, and one that they cannot.
    lasting: [Region; 2],
    fleeting: Option<Result<Region, Deregistration>>,
}

impl Regions {
    pub fn new(domain: &Domain) -> Regions {
        let buffer = domain.pool().take(SLICES * SLICE).unwrap();
        let allocated = domain.allocate(SLICES * SLICE, Rights::READ_WRITE);
        Regions {
            lasting: [
                allocated.unwrap(),
                domain.register(buffer, Rights::READ_WRITE).unwrap(),
            ],
            fleeting: None,
        }
    }

    pub fn remotes(&self) -> [[u8; RemoteRegion::LEN]; 2] {
        (self.lasting.each_ref()).map(|region| region.remote().to_bytes())
    }
}

/// Each names one of the peer's two lasting regions, but for the last three.
#[derive(Clone, Copy, Debug)]
pub enum Access {
    Put(usize, Level),
    Fence(usize),
    Flush(usize),
    Get(usize),
    Fetch(usize),
    Add,
    Fleeting,
    Forbidden(Error),
}

#[derive(Debug)]
struct Write {
    range: Range<usize>,
    seed: u64,
    /// Whether all of it must be there. Otherwise each byte may be the old one or the new.
    certain: bool,
    /// Whether it has been ordered before the next get.
    settled: bool,
}

/// This worker's slice of one region of one peer.
struct Slice {
    region: RemoteRegion,
    start: usize,
    /// Empty until the slot has been read once.
    shadow: Vec<u8>,
    write: Option<Write>,
    /// How many operations on the slot are open.
    busy: usize,
    /// What the word may hold, once it is known.
    word: Option<RangeInclusive<u64>>,
    fetching: bool,
}

impl Slice {
    fn at(&self, offset: usize) -> RemoteAddress {
        self.region.at((self.start + offset) as u64)
    }

    fn range_to_read(&self) -> Range<usize> {
        let written = self.write.as_ref().map(|write| write.range.clone());
        written.unwrap_or(0..SLOT)
    }

    fn check_read(&mut self, found: &[u8]) {
        let Some(write) = self.write.take() else {
            let expected = self.shadow.is_empty() || self.shadow == found;
            assert!(expected, "a slot changed where nobody wrote");
            self.shadow = found.to_vec();
            return;
        };
        let old = &mut self.shadow[write.range.clone()];
        if write.certain {
            pattern::check(write.seed, found);
        } else {
            let mut new = vec![0; found.len()];
            pattern::fill(write.seed, &mut new);
            let stray = (0..found.len()).find(|&at| found[at] != old[at] && found[at] != new[at]);
            assert_eq!(stray, None, "released: a stray byte in {write:?}");
        }
        old.copy_from_slice(found);
    }
}

pub struct Target([Slice; 2]);

impl Target {
    pub fn new(introduction: &Introduction, slice: usize) -> Target {
        Target(introduction.regions.map(|region| Slice {
            region: RemoteRegion::from_bytes(region),
            start: slice * SLICE,
            shadow: Vec::new(),
            write: None,
            busy: 0,
            word: None,
            fetching: false,
        }))
    }
}

/// The side data of a put, which its target can check.
fn seal(offset: usize, len: usize) -> u64 {
    (offset as u64) << 32 | len as u64
}

impl Worker {
    fn slice(&mut self, id: u64, which: usize) -> &mut Slice {
        &mut self.other(id).target.0[which]
    }

    fn on_slot(&mut self, id: u64, access: Access, may_stop: bool, operation: Operation) -> bool {
        let accepted = self.submit(Some(id), Purpose::Access(access), may_stop, operation);
        if let Access::Put(which, _)
        | Access::Fence(which)
        | Access::Flush(which)
        | Access::Get(which) = access
        {
            self.slice(id, which).busy += usize::from(accepted);
        }
        accepted
    }

    /// Takes a slot one step around its cycle: put, make sure that it is applied, get.
    pub fn step_slot(&mut self, id: u64) {
        let (which, peer) = (self.random.usize(..2), self.other(id).handle);
        let reread = self.random.u8(..32) == 0;
        let slice = self.slice(id, which);
        match &slice.write {
            _ if slice.busy > 0 => {}
            Some(write) if !write.settled => {
                self.on_slot(id, Access::Flush(which), true, Operation::flush(peer));
            }
            None if !slice.shadow.is_empty() && !reread => self.put(id, which),
            _ => self.get(id, which),
        }
    }

    fn get(&mut self, id: u64, which: usize) {
        let (peer, range) = (self.other(id).handle, self.slice(id, which).range_to_read());
        let buffer = self.endpoint.buffer(range.len()).unwrap();
        let get = Operation::get(peer, buffer, self.slice(id, which).at(range.start));
        self.on_slot(id, Access::Get(which), true, get);
    }

    fn put(&mut self, id: u64, which: usize) {
        let longest = 1 << self.random.u32(..=SLOT.ilog2());
        let (len, seed) = (self.random.usize(..=longest), self.random.u64(..));
        let offset = self.random.usize(..=SLOT - len);
        let mut buffer = self.endpoint.buffer(len).unwrap();
        pattern::fill(seed, &mut buffer);
        let level = [Level::Reusable, Level::Applied][self.random.usize(..2)];
        let peer = self.other(id).handle;
        let mut put = Operation::put(peer, buffer, self.slice(id, which).at(offset)).level(level);
        if self.random.u8(..4) == 0 {
            put = put.data(seal(self.slice(id, which).start + offset, len));
        }
        let fenced = self.random.u8(..4) == 0;
        if !self.on_slot(id, Access::Put(which, level), !fenced, put) {
            return;
        }
        self.slice(id, which).write = Some(Write {
            range: offset..offset + len,
            seed,
            certain: true,
            settled: false,
        });
        if fenced && self.on_slot(id, Access::Fence(which), false, Operation::fence(peer)) {
            self.get(id, which);
        }
    }

    /// Adds one to the word a few times, and fetches it with no wait between, so order matters.
    pub fn step_atomics(&mut self, id: u64) {
        let (which, peer) = (self.random.usize(..2), self.other(id).handle);
        if self.slice(id, which).fetching {
            return;
        }
        let (at, pool) = (
            self.slice(id, which).at(SLOT),
            self.endpoint.domain().pool(),
        );
        let pool = pool.clone();
        let one = || pool.copy_of(&1u64.to_le_bytes()).unwrap();
        for _ in 0..self.random.u8(..4) {
            let add = Operation::atomic(peer, AtomicOp::Sum, Element::U64, one(), at);
            if self.on_slot(id, Access::Add, false, add.level(Level::Reusable))
                && let Some(word) = &mut self.slice(id, which).word
            {
                *word = word.start() + 1..=word.end() + 1;
            }
        }
        let fetch = Operation::fetch_atomic(peer, AtomicOp::Sum, Element::U64, one(), at);
        self.slice(id, which).fetching = self.on_slot(id, Access::Fetch(which), true, fetch);
    }

    /// Reads the region that may be closing, or tries what must be refused.
    pub fn read_elsewhere(&mut self, id: u64) {
        if self.ledger.open_toward(id) > 32 {
            return;
        }
        let len = 1 << self.random.u32(..=SLOT.ilog2());
        let (access, at) = match self.random.u8(..8) {
            0 => (
                Access::Forbidden(Error::BadKey),
                RemoteRegion::from_key(8).at(0),
            ),
            1 => {
                let past_the_end = (SLICES * SLICE - len + 1) as u64;
                let at = self.slice(id, 0).region.at(past_the_end);
                (Access::Forbidden(Error::OutOfBounds), at)
            }
            _ => (Access::Fleeting, RemoteRegion::from_key(FLEETING).at(0)),
        };
        let (peer, buffer) = (self.other(id).handle, self.endpoint.buffer(len).unwrap());
        self.on_slot(id, access, true, Operation::get(peer, buffer, at));
    }

    /// Now and then deregisters the fleeting region, poisons its memory and registers another.
    pub fn renew_region(&mut self) {
        self.regions.fleeting = match self.regions.fleeting.take() {
            Some(Ok(region)) if self.random.u8(..) == 0 => Some(Err(region.deregister())),
            Some(Err(closing)) if closing.is_done() => {
                self.ledger.watch(closing.finish().unwrap().unwrap());
                self.count("regions deregistered", 1);
                None
            }
            None => {
                let mut buffer = self.endpoint.buffer(SLOT).unwrap();
                pattern::fill(FLEETING, &mut buffer);
                let domain = self.endpoint.domain();
                Some(Ok((domain.register_with_key(
                    buffer,
                    Rights::READ,
                    FLEETING,
                ))
                .unwrap()))
            }
            unchanged => unchanged,
        };
    }

    pub fn check_notification(&mut self, source: u64, done: &Completion) {
        assert_eq!(done.data, Some(seal(done.offset, done.len)), "{done:?}");
        assert_eq!(done.offset / SLICE, self.other(source).card.slice);
    }

    pub fn access_ended(&mut self, id: u64, access: Access, done: &Completion) {
        let refusal = done.result.err().filter(|error| {
            use Error::{Cancelled, Closed, LinkReset, PeerClosed, PeerDown, TimedOut};
            let outside = matches!(error, Closed | LinkReset | PeerClosed | PeerDown(_));
            !outside && !matches!(error, Cancelled(_) | TimedOut(_))
        });
        let right = match access {
            Access::Forbidden(error) => done.result.is_err() && refusal.is_none_or(|e| e == error),
            Access::Fleeting => matches!(refusal, None | Some(Error::BadKey | Error::RegionClosed)),
            _ => refusal.is_none(),
        };
        assert!(right, "{access:?} at worker {id} ended as {done:?}");
        match access {
            Access::Fleeting if done.result.is_ok() => pattern::check(FLEETING, done.bytes()),
            Access::Fetch(which) => self.fetched(id, which, done),
            Access::Put(which, _)
            | Access::Fence(which)
            | Access::Flush(which)
            | Access::Get(which) => self.slot_step_ended(id, which, access, done),
            _ => {}
        }
        if matches!(access, Access::Fleeting | Access::Get(_)) && done.result.is_ok() {
            self.count("bytes checked", done.len);
        }
    }

    fn slot_step_ended(&mut self, id: u64, which: usize, access: Access, done: &Completion) {
        let slice = self.slice(id, which);
        slice.busy -= 1;
        match (access, done.result, &mut slice.write) {
            (Access::Get(_), Ok(()), _) => slice.check_read(done.bytes()),
            (Access::Put(..), Err(error), _) if never_started(error) => slice.write = None,
            (Access::Put(..), Err(_), Some(write)) => write.certain = false,
            (Access::Put(_, level), Ok(()), Some(write)) => {
                write.settled = level == Level::Applied;
            }
            (Access::Fence(_) | Access::Flush(_), Ok(()), Some(write)) => write.settled = true,
            _ => {}
        }
    }

    fn fetched(&mut self, id: u64, which: usize, done: &Completion) {
        let slice = self.slice(id, which);
        slice.fetching = false;
        slice.word = match (done.result, slice.word.take()) {
            (Ok(()), expected) => {
                let old = u64::from_le_bytes(done.bytes().try_into().unwrap());
                let right = expected.as_ref().is_none_or(|range| range.contains(&old));
                assert!(right, "ordered: fetched {old}, not {expected:?}");
                Some(old + 1..=old + 1)
            }
            (Err(error), word) if never_started(error) => word,
            (Err(_), word) => word.map(|word| *word.start()..=word.end() + 1),
        };
    }
}

pub fn never_started(error: Error) -> bool {
    matches!(
        error,
        Error::Cancelled(Fate::NeverStarted) | Error::TimedOut(Fate::NeverStarted)
    )
}
