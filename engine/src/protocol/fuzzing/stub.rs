//! A wire that leads nowhere, and does as the script says.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::memory::{Mapping, Piece, SegmentName, Stores};
use crate::protocol::{Credit, Protocol, Setup};
use crate::wire::{
    Direction, Hold, Import, LaneId, Limits, Parting, Progress, Release, Rkey, Role, Wire,
};
use crate::{Cause, Domain, Memory, OpId, Transport};

pub const KEY: [u8; 32] = [7; 32];
pub const ROOM: Credit = Credit {
    headers: 8,
    bytes: 256,
};

pub struct Stub {
    pub now: Instant,
    /// The bits are: full, attaches, exports, imports, holds memory, congested; and two for a transfer's progress.
    pub mood: u8,
    /// What was last emitted on each slot.
    pub said: Vec<Vec<u8>>,
    pub closed: Vec<u32>,
}

impl Stub {
    pub fn start(domain: &Domain) -> (Protocol, Stub) {
        let mut wire = Stub {
            now: Instant::now(),
            mood: 0,
            said: vec![Vec::new()],
            closed: Vec::new(),
        };
        let setup = Setup {
            key: Some(KEY),
            queue_depth: 64,
            unexpected: ROOM,
            ..Setup::example(0)
        };
        (
            Protocol::new(setup, domain.regions.clone(), &mut wire),
            wire,
        )
    }

    pub fn open(&mut self) -> LaneId {
        self.said.push(Vec::new());
        LaneId {
            slot: self.said.len() as u32 - 1,
            transport: Transport::Tcp,
        }
    }

    /// Lets the protocol do all that it can.
    pub fn run(&mut self, protocol: &mut Protocol, after: Duration) {
        self.now += after;
        let settled = (0..10_000).any(|_| !protocol.advance(self));
        assert!(settled, "the protocol works for ever with no input");
    }

    fn is(&self, bit: u8) -> bool {
        self.mood >> bit & 1 == 1
    }
}

impl Wire for Stub {
    fn now(&mut self) -> Instant {
        self.now
    }

    fn dial(&mut self, _: SocketAddr) -> Result<LaneId, Cause> {
        Ok(self.open())
    }

    fn close(&mut self, link: LaneId, _: Parting) {
        self.closed.push(link.slot);
    }

    fn replace_socket(&mut self, _: LaneId, _: LaneId) {
        unreachable!("it has no lane in shared memory");
    }

    fn abilities(&self) -> Vec<u8> {
        Vec::new()
    }

    fn offer(&mut self, _: LaneId, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }

    fn answer(&mut self, link: LaneId, offer: &[u8], _: bool) -> Option<(LaneId, Vec<u8>)> {
        offer.is_empty().then_some((link, Vec::new()))
    }

    fn confirm(&mut self, link: LaneId, answer: &[u8]) -> Option<LaneId> {
        answer.is_empty().then_some(link)
    }

    fn keep_tcp(&mut self, _: LaneId) {}

    fn map_region(&mut self, _: SegmentName) -> Option<Mapping> {
        None
    }

    fn is_congested(&self) -> bool {
        self.is(5)
    }

    fn unsent(&mut self, _: LaneId) -> Option<u64> {
        self.is(5).then_some(0)
    }

    fn limits(&self, _: LaneId) -> Limits {
        Limits {
            frame: crate::MAX_ATOMIC_BYTES,
            copied: 32,
            short: 16,
            attached: if self.is(1) { 100 } else { 0 },
            pipelined: 80,
            direct: Some(32),
            chunk: 64,
            first_fragment: 48,
            attaches: self.is(1),
        }
    }

    fn emit(&mut self, link: LaneId, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        if !self.is(0) {
            let said = &mut self.said[link.slot as usize];
            said.resize(len, 0);
            fill(said, Stores::Cached);
        }
        !self.is(0)
    }

    fn attach(&mut self, _: LaneId, _: &[u8], _: OpId, _: Piece, _: Role) -> bool {
        !self.is(0)
    }

    fn export(&mut self, _: LaneId, _: OpId, _: &Memory, _: Direction) -> Option<Rkey> {
        self.is(2).then_some(Rkey([0; 4]))
    }

    fn import(&mut self, _: LaneId, import: Import<'_>) -> bool {
        let fits = import.len <= import.memory.len();
        assert!(fits, "a transfer past the end of its memory");
        self.is(3)
    }

    fn advance_import(&mut self, _: LaneId, _: OpId) -> Progress {
        use Progress::{Done, Failed, Pending, Revoked};
        [Done, Pending, Revoked, Failed][usize::from(self.mood >> 6)]
    }

    fn release(&mut self, _: LaneId, _: OpId, _: Release) -> Hold {
        if self.is(4) {
            Hold::Device
        } else {
            Hold::Nobody
        }
    }
}
