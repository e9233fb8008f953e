//! Puts and gets that a device carries out in a lent region, with no word to the target.

use super::bytes::{read, write};
use super::direct::Party;
use super::network::{EndId, Network, Phase};
use crate::memory::Piece;
use crate::wire::{Access, Direction, Progress};
use crate::{OpId, Rights};

pub struct Flight {
    pub origin: Party,
    end: EndId,
    /// The target's host and the region's key, and the part of it that is accessed.
    loan: (usize, u64),
    remote: Piece,
    direction: Direction,
    moved: usize,
    /// Whether the first release finds a fragment still in flight.
    lags: bool,
}

impl Network {
    pub fn access(&mut self, end: EndId, access: Access) -> bool {
        let loan = (self.end(self.far(end)).host, access.key);
        let lent = self.loans.get(&loan).filter(|_| self.scenario.verbs.lends);
        let Some((&(region, rights), memory)) = lent.zip(access.memory.contiguous()) else {
            return false;
        };
        let needs = match access.direction {
            Direction::Read => Rights::READ,
            Direction::Write => Rights::WRITE,
        };
        let fits = access.offset.saturating_add(memory.len as u64) <= region.len as u64;
        if !fits || !rights.allow(needs) || self.random.percent(20) {
            return false;
        }
        let (host, op) = (self.end(end).host, access.op);
        self.flights.push(Flight {
            origin: Party { host, op, memory },
            end,
            loan,
            remote: region.skip(access.offset as usize).first(memory.len),
            direction: access.direction,
            moved: 0,
            lags: self.random.percent(20),
        });
        true
    }

    fn flight_of(&self, host: usize, op: OpId) -> Option<usize> {
        (self.flights.iter()).position(|it| (it.origin.host, it.origin.op) == (host, op))
    }

    /// `None` unless the operation is a one-sided access.
    pub fn advance_access(&mut self, end: EndId, op: OpId) -> Option<Progress> {
        let host = self.end(end).host;
        let at = self.flight_of(host, op)?;
        assert_eq!(
            self.flights[at].end, end,
            "released: a lease outlived its lane"
        );
        if self.is_reset(end) || self.end(self.far(end)).phase == Phase::Closed {
            return Some(Progress::Pending);
        }
        self.hosts[host].woken = true;
        let (fails, flight) = (
            self.random.percent(self.scenario.failed_exports),
            &mut self.flights[at],
        );
        let [ours, theirs] = [flight.origin.memory, flight.remote]
            .map(|all| all.skip(flight.moved).first(self.scenario.chunk));
        let progress = if fails || !self.loans.contains_key(&flight.loan) {
            Progress::Failed
        } else if ours.len == 0 {
            self.count("one-sided accesses");
            Progress::Done
        } else {
            match flight.direction {
                Direction::Read => write(ours, &read(theirs)),
                Direction::Write => write(theirs, &read(ours)),
            }
            flight.moved += ours.len;
            return Some(Progress::Pending);
        };
        self.flights.remove(at);
        Some(progress)
    }

    /// Stops the operation, if it is a one-sided access. Returns whether the device still has its memory.
    pub fn holds_access(&mut self, host: usize, op: OpId) -> bool {
        let Some(at) = self.flight_of(host, op) else {
            return false;
        };
        if std::mem::take(&mut self.flights[at].lags) {
            self.hosts[host].woken = true;
            return true;
        }
        let end = self.flights.remove(at).end;
        if self.end(end).phase == Phase::Closed {
            self.count("one-sided accesses that lost their lane");
        }
        false
    }
}
