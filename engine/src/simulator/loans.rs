//! Direct transfers. A shared-memory loan can be revoked; an RDMA loan lasts until it is returned
//! or its link closes.

use super::bytes::{POISON, read, write};
use super::network::{EndId, Network};
use crate::memory::Piece;
use crate::protocol::wire::{Direction, Hold, Loan, Progress, Release};
use crate::{OpId, Transport};

#[derive(Clone, Copy)]
pub struct Party {
    pub host: usize,
    pub op: OpId,
    pub memory: Piece,
}

pub struct Lent {
    connection: usize,
    revocable: bool,
    direction: Direction,
    /// Each is `None` once it has its memory back.
    lender: Option<Party>,
    borrower: Option<Party>,
    moved: usize,
    /// Whether the borrower is in the middle of a chunk, which lasts until its next turn.
    claimed: bool,
    revoked: bool,
    /// Whether the borrower's first release finds a chunk still in flight.
    lags: bool,
}

impl Lent {
    pub fn parties(&self) -> impl Iterator<Item = Party> {
        self.lender.into_iter().chain(self.borrower)
    }
}

fn is(party: Option<Party>, host: usize, op: OpId) -> bool {
    party.is_some_and(|party| (party.host, party.op) == (host, op))
}

impl Network {
    fn loan_fails(&mut self) -> bool {
        self.random.percent(self.scenario.failed_loans)
    }

    pub fn lend(&mut self, end: EndId, op: OpId, memory: Piece, way: Direction) -> Option<Loan> {
        let (host, transport) = (self.end(end).host, self.end(end).link.transport);
        if !matches!(transport, Transport::Shm | Transport::Verbs) || self.loan_fails() {
            return None;
        }
        assert!(
            !self.loans.iter().any(|loan| is(loan.lender, host, op)),
            "whole: lent twice"
        );
        self.loans.push(Lent {
            connection: end.connection,
            revocable: transport == Transport::Shm,
            direction: way,
            lender: Some(Party { host, op, memory }),
            borrower: None,
            moved: 0,
            claimed: false,
            revoked: false,
            lags: self.random.percent(20),
        });
        Some(Loan([self.loans.len() as u64 - 1, memory.len as u64, 0, 0]))
    }

    pub fn borrow(
        &mut self,
        host: usize,
        op: OpId,
        loan: Loan,
        start: usize,
        memory: Piece,
        way: Direction,
    ) -> bool {
        let (Loan([number, len, ..]), works) = (loan, !self.loan_fails());
        let loan = &mut self.loans[number as usize];
        assert!(
            memory.len as u64 <= len && way == loan.direction,
            "whole: a loan was misused"
        );
        assert!(
            loan.borrower.is_none() && loan.moved == 0,
            "whole: borrowed twice"
        );
        loan.borrower = works.then_some(Party { host, op, memory });
        loan.moved = start;
        if start > 0 {
            self.count("loans behind a head start");
        }
        works
    }

    /// Ends the borrower's claim. A pull from memory that has been taken back gets poison.
    fn finish_chunk(&mut self, at: usize) {
        let loan = &mut self.loans[at];
        let Some(borrower) = loan.borrower.filter(|_| std::mem::take(&mut loan.claimed)) else {
            return;
        };
        let mine = borrower.memory.skip(loan.moved).first(self.scenario.chunk);
        let lender = loan.lender.filter(|lender| !self.hosts[lender.host].dead);
        let theirs = lender.map(|lender| lender.memory.skip(loan.moved).first(mine.len));
        match (loan.direction, theirs) {
            (Direction::Pull, Some(theirs)) => write(mine, &read(theirs)),
            (Direction::Pull, None) => write(mine, &vec![POISON; mine.len]),
            (Direction::Push, Some(theirs)) => write(theirs, &read(mine)),
            (Direction::Push, None) => {}
        }
        loan.moved += mine.len;
    }

    pub fn advance_loan(&mut self, host: usize, op: OpId) -> Progress {
        let found = self
            .loans
            .iter()
            .position(|loan| is(loan.borrower, host, op));
        let at = found.expect("a transfer that was never started");
        self.finish_chunk(at);
        self.hosts[host].woken = true;
        let (fails, loan) = (self.loan_fails(), &mut self.loans[at]);
        let orphaned = loan
            .lender
            .is_some_and(|lender| self.hosts[lender.host].dead);
        let (progress, what) = if loan.revoked && loan.revocable {
            (Progress::Revoked, "revoked loans")
        } else if fails || orphaned || loan.revoked {
            (Progress::Failed, "failed transfers")
        } else if loan
            .borrower
            .is_some_and(|borrower| loan.moved < borrower.memory.len)
        {
            loan.claimed = true;
            return Progress::Pending;
        } else if loan.direction == Direction::Pull {
            (Progress::Done, "pulled loans")
        } else {
            (Progress::Done, "pushed loans")
        };
        self.count(what);
        progress
    }

    pub fn revoke_loans(&mut self, connection: usize) {
        for loan in self
            .loans
            .iter_mut()
            .filter(|loan| loan.connection == connection)
        {
            loan.revoked = true;
            loan.claimed &= loan.revocable;
        }
    }

    pub fn release_loan(&mut self, host: usize, op: OpId, why: Release) -> Hold {
        if let Some(at) = self
            .loans
            .iter()
            .position(|loan| is(loan.borrower, host, op))
        {
            self.finish_chunk(at);
            let loan = &mut self.loans[at];
            if std::mem::take(&mut loan.lags) {
                self.hosts[host].woken = true;
                return if loan.revocable {
                    Hold::Peer
                } else {
                    Hold::Device
                };
            }
            loan.borrower = None;
        } else if let Some(loan) = self.loans.iter_mut().find(|loan| is(loan.lender, host, op)) {
            let copying = loan.claimed && loan.borrower.is_some_and(|it| !self.hosts[it.host].dead);
            assert!(
                !(why.returned && copying),
                "released: a loan was returned in mid-copy"
            );
            if !(loan.revocable || loan.revoked || why.returned) {
                return Hold::Device;
            }
            loan.revoked = true;
            if copying && loan.direction == Direction::Push {
                return Hold::Peer;
            }
            loan.lender = None;
        }
        Hold::Nobody
    }
}
