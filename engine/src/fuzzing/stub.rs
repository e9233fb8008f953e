//! A wire that leads nowhere, and does as the script says.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::memory::{Piece, Stores};
use crate::protocol::wire::{
    Direction, Hold, Limits, LinkId, Loan, Parting, Progress, Release, Role, Wire,
};
use crate::protocol::{Core, Credit, Setup};
use crate::{Cause, Domain, Memory, OpId, Transport};

pub const KEY: [u8; 32] = [7; 32];
pub const ROOM: Credit = Credit {
    headers: 8,
    bytes: 256,
};

pub struct Stub {
    pub now: Instant,
    /// The bits are: full, attaches, lends, borrows, holds memory; and two for a transfer's progress.
    pub mood: u8,
    /// What was last emitted on each slot.
    pub said: Vec<Vec<u8>>,
    pub closed: Vec<u32>,
}

impl Stub {
    pub fn start(domain: &Domain) -> (Core, Stub) {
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
        (Core::new(setup, domain.regions.clone(), &mut wire), wire)
    }

    pub fn open(&mut self) -> LinkId {
        self.said.push(Vec::new());
        LinkId {
            slot: self.said.len() as u32 - 1,
            transport: Transport::Tcp,
        }
    }

    /// Lets the core do all that it can.
    pub fn run(&mut self, core: &mut Core, after: Duration) {
        self.now += after;
        let settled = (0..10_000).any(|_| !core.advance(self));
        assert!(settled, "the core works for ever with no input");
    }

    fn is(&self, bit: u8) -> bool {
        self.mood >> bit & 1 == 1
    }
}

impl Wire for Stub {
    fn now(&mut self) -> Instant {
        self.now
    }

    fn dial(&mut self, _: SocketAddr) -> Result<LinkId, Cause> {
        Ok(self.open())
    }

    fn close(&mut self, link: LinkId, _: Parting) {
        self.closed.push(link.slot);
    }

    fn abilities(&self) -> Vec<u8> {
        Vec::new()
    }

    fn offer(&mut self, _: LinkId, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }

    fn answer(&mut self, link: LinkId, offer: &[u8]) -> Option<(LinkId, Vec<u8>)> {
        offer.is_empty().then_some((link, Vec::new()))
    }

    fn confirm(&mut self, link: LinkId, answer: &[u8]) -> Option<LinkId> {
        answer.is_empty().then_some(link)
    }

    fn limits(&self, _: LinkId) -> Limits {
        Limits {
            frame: crate::MAX_ATOMIC_BYTES,
            eager: 32,
            short: 16,
            long: 100,
            chunk: 64,
            head: 48,
            attaches: self.is(1),
        }
    }

    fn emit(&mut self, link: LinkId, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        if !self.is(0) {
            let said = &mut self.said[link.slot as usize];
            said.resize(len, 0);
            fill(said, Stores::Cached);
        }
        !self.is(0)
    }

    fn attach(&mut self, _: LinkId, _: &[u8], _: OpId, _: Piece, _: Role) -> bool {
        !self.is(0)
    }

    fn lend(&mut self, _: LinkId, _: OpId, _: &Memory, _: Direction) -> Option<Loan> {
        self.is(2).then_some(Loan([0; 4]))
    }

    fn start_transfer(
        &mut self,
        _: LinkId,
        _: OpId,
        _: Loan,
        memory: &Memory,
        range: Range<usize>,
        _: Direction,
    ) -> bool {
        let fits = range.start <= range.end && range.end <= memory.len();
        assert!(fits, "a transfer past the end of its memory");
        self.is(3)
    }

    fn advance_transfer(&mut self, _: LinkId, _: OpId) -> Progress {
        use Progress::{Done, Failed, Pending, Revoked};
        [Done, Pending, Revoked, Failed][usize::from(self.mood >> 6)]
    }

    fn release(&mut self, _: LinkId, _: OpId, _: Release) -> Hold {
        if self.is(4) {
            Hold::Device
        } else {
            Hold::Nobody
        }
    }
}
