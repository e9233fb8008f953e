//! Single-copy transfers, with both sides copying at once.
//!
//! A loan has one line in its lender's table. The borrower opens it by saying where its own memory
//! is; then either side claims the next chunk, copies it, and ends its claim, all on one state word.
//! Revoking stops new claims. A side gets its memory back once the other has no claim that could
//! write it, or could put what it reads into a region.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::process::Process;
use crate::OpId;
use crate::memory::{Piece, Segment};
use crate::protocol::wire::{Direction, Hold, Loan, Progress};

const LINE: usize = 64;
const LINES: u16 = 511;
/// The loans' lines, and one that counts how many the borrower has opened for help.
pub(super) const TABLE_BYTES: usize = (LINES as usize + 1) * LINE;
const OPENED: usize = LINES as usize * LINE;

/// The words of a line after the state: the borrower's address, the length, and where in the
/// lender's memory the copy starts.
const ADDRESS: usize = 8;
const LENGTH: usize = 16;
const START: usize = 24;

/// The state word. Its high half is the ticket, which tells one use of the line from the next.
const NEXT_CHUNK: u64 = (1 << 27) - 1;
const SHARED: u64 = 1 << 27;
const LENDER_BUSY: u64 = 1 << 28;
const BORROWER_BUSY: u64 = 1 << 29;
const REVOKED: u64 = 1 << 30;
const FAILED: u64 = 1 << 31;

/// Up to this length, a second system call costs more than it saves.
const LONGEST_UNSPLIT: usize = 64 << 10;
const LARGEST_CHUNK: usize = 512 << 10;

/// One use of one line.
#[derive(Clone, Copy, Debug)]
struct Ticket {
    offset: usize,
    number: u32,
}

impl Ticket {
    fn word(self, segment: &Segment, word: usize) -> &AtomicU64 {
        segment.word(self.offset + word)
    }

    /// Changes the state, unless the line has been lent again. Returns the old state.
    fn update(self, segment: &Segment, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let current = |state: u64| ((state >> 32) as u32 == self.number).then_some(state);
        let (Ok(old) | Err(old)) = self
            .word(segment, 0)
            .fetch_update(AcqRel, Acquire, |state| change(current(state)?));
        current(old)
    }

    fn set(self, segment: &Segment, bits: u64) -> Option<u64> {
        self.update(segment, |state| Some(state | bits))
    }

    /// Claims the next chunk of `memory`, has `copy` move it given its offset, and ends the claim.
    fn copy_chunk(
        self,
        segment: &Segment,
        busy: u64,
        memory: Piece,
        copy: impl FnOnce(u64, Piece) -> bool,
    ) -> bool {
        let size = chunk_size(memory.len);
        let offset = |state: u64| (state & NEXT_CHUNK) as usize * size;
        let claimable =
            |state: &u64| state & (REVOKED | FAILED) == 0 && offset(*state) < memory.len;
        let claim = |state| claimable(&state).then(|| (state + 1) | busy);
        let Some(offset) = self.update(segment, claim).filter(claimable).map(offset) else {
            return false;
        };
        let failed = if copy(offset as u64, memory.skip(offset).first(size)) {
            0
        } else {
            FAILED
        };
        // The copy's loads must not pass the check of the ticket, even if that changes nothing.
        fence(Acquire);
        self.update(segment, |state| Some(state & !busy | failed));
        true
    }
}

fn chunk_size(len: usize) -> usize {
    if len <= LONGEST_UNSPLIT {
        LONGEST_UNSPLIT
    } else {
        len.div_ceil(2).next_multiple_of(4096).min(LARGEST_CHUNK)
    }
}

/// This side's part in one loan.
#[derive(Debug)]
struct Part {
    op: OpId,
    ticket: Ticket,
    memory: Piece,
    direction: Direction,
    /// For a borrower, where the lender's memory is.
    address: u64,
    /// For a borrower, whether the copy has yet to end.
    copying: bool,
}

#[derive(Debug)]
pub(super) struct Loans {
    my_table: usize,
    their_table: usize,
    peer: Process,
    single_copy: bool,
    split_copy: bool,
    /// Oldest first, which is also the order in which they are usually opened.
    lent: VecDeque<Part>,
    borrowed: Vec<Part>,
    free_lines: Vec<usize>,
    tickets: u32,
    /// The count of opened loans when there was last nothing to help with.
    opened_seen: u64,
}

impl Loans {
    pub fn new(my_table: usize, their_table: usize, peer: Process) -> Loans {
        let (lent, borrowed, free_lines) = Default::default();
        Loans {
            my_table,
            their_table,
            peer,
            single_copy: false,
            split_copy: false,
            lent,
            borrowed,
            free_lines,
            tickets: 0,
            opened_seen: 0,
        }
    }

    pub fn allow(&mut self, single_copy: bool, split_copy: bool) {
        (self.single_copy, self.split_copy) = (single_copy, split_copy);
    }

    pub fn len(&self) -> usize {
        self.lent.len() + self.borrowed.len()
    }

    #[inline(always)]
    pub fn is_lending(&self) -> bool {
        !self.lent.is_empty()
    }

    pub fn is_copying(&self) -> bool {
        self.borrowed.iter().any(|part| part.copying)
    }

    pub fn lend(
        &mut self,
        segment: &Segment,
        op: OpId,
        memory: Piece,
        direction: Direction,
    ) -> Option<Loan> {
        // Waiting for a writer to finish needs a way to tell whether it has died.
        if !self.single_copy
            || self.lent.len() == usize::from(LINES)
            || direction == Direction::Push && !self.peer.is_reachable()
        {
            return None;
        }
        let line = self.free_lines.pop().unwrap_or(self.lent.len());
        self.tickets = self.tickets.wrapping_add(1);
        let ticket = Ticket {
            offset: self.my_table + line * LINE,
            number: self.tickets,
        };
        // An exchange, so that it cannot hide the end of a late borrower's claim.
        ticket
            .word(segment, 0)
            .swap(u64::from(ticket.number) << 32, AcqRel);
        self.lent.push_back(Part {
            op,
            ticket,
            memory,
            direction,
            address: 0,
            copying: false,
        });
        Some(Loan([
            memory.start as u64,
            memory.len as u64,
            line as u64,
            ticket.number.into(),
        ]))
    }

    /// `memory` corresponds to the lender's from `start` on.
    pub fn borrow(
        &mut self,
        segment: &Segment,
        op: OpId,
        loan: Loan,
        start: usize,
        memory: Piece,
        direction: Direction,
    ) -> bool {
        let Loan([address, len, line, number]) = loan;
        let fits = (start + memory.len) as u64 <= len
            && line < LINES.into()
            && (memory.len / LARGEST_CHUNK) as u64 + 2 < NEXT_CHUNK;
        if !(self.single_copy && fits && self.peer.is_reachable()) {
            return false;
        }
        let ticket = Ticket {
            offset: self.their_table + line as usize * LINE,
            number: number as u32,
        };
        // If the line has been lent again, its new loan may be open already and must be left alone.
        let splits = self.split_copy && memory.len > LONGEST_UNSPLIT;
        if splits && ticket.update(segment, |_| None).is_some() {
            let terms = [
                (ADDRESS, memory.start as usize),
                (LENGTH, memory.len),
                (START, start),
            ];
            for (word, value) in terms {
                ticket.word(segment, word).store(value as u64, Relaxed);
            }
            ticket.set(segment, SHARED);
            segment
                .word(self.their_table + OPENED)
                .fetch_add(1, Release);
        }
        self.borrowed.push(Part {
            op,
            ticket,
            memory,
            direction,
            address: address.wrapping_add(start as u64),
            copying: true,
        });
        true
    }

    /// Copies one chunk as the borrower.
    pub fn advance(&mut self, segment: &Segment, op: OpId, fail: bool) -> Progress {
        let Some(part) = self.borrowed.iter_mut().find(|part| part.op == op) else {
            return Progress::Failed;
        };
        let reads = part.direction == Direction::Pull;
        let copy = |offset, chunk| {
            !fail
                && copy(
                    &mut self.peer,
                    reads,
                    part.address.wrapping_add(offset),
                    chunk,
                )
        };
        part.ticket
            .copy_chunk(segment, BORROWER_BUSY, part.memory, copy);
        let progress = match part.ticket.update(segment, |_| None) {
            Some(state) if state & REVOKED == 0 => {
                let copied =
                    (state & NEXT_CHUNK) as usize * chunk_size(part.memory.len) >= part.memory.len;
                match (state & LENDER_BUSY != 0, state & FAILED != 0) {
                    (false, true) => Progress::Failed,
                    (false, false) if copied => Progress::Done,
                    _ => Progress::Pending,
                }
            }
            _ => Progress::Revoked,
        };
        part.copying = progress == Progress::Pending;
        progress
    }

    /// Copies one chunk as the lender, if a borrower has opened a loan. Returns whether it did.
    #[inline(never)]
    pub fn help(&mut self, segment: &Segment) -> bool {
        let opened = segment.word(self.my_table + OPENED).load(Acquire);
        // In an exchange each side has its own to copy, and reading is faster than writing.
        let is_free = self.split_copy && !self.is_copying();
        if opened == self.opened_seen || !is_free || !self.peer.is_reachable() {
            return false;
        }
        let helped = self.lent.iter().any(|part| {
            if part.ticket.word(segment, 0).load(Acquire) & SHARED == 0 {
                return false;
            }
            let [address, len, start] =
                [ADDRESS, LENGTH, START].map(|word| part.ticket.word(segment, word).load(Relaxed));
            let rest = part.memory.skip(part.memory.len.min(start as usize));
            let reads = part.direction == Direction::Push;
            let copy =
                |offset, chunk| copy(&mut self.peer, reads, address.wrapping_add(offset), chunk);
            part.ticket
                .copy_chunk(segment, LENDER_BUSY, rest.first(len as usize), copy)
        });
        if !helped {
            self.opened_seen = opened;
        }
        helped
    }

    pub fn revoke_all(&mut self, segment: &Segment) {
        for part in self.lent.iter().chain(&self.borrowed) {
            part.ticket.set(segment, REVOKED);
        }
    }

    /// `None` if `op` has no loan here.
    pub fn release(&mut self, segment: &Segment, op: OpId) -> Option<Hold> {
        let claimed = |part: &Part, busy: u64| {
            part.ticket
                .set(segment, REVOKED)
                .is_some_and(|state| state & busy != 0)
        };
        if let Some(at) = self.borrowed.iter().position(|part| part.op == op) {
            self.borrowed[at].copying = false;
            if claimed(&self.borrowed[at], LENDER_BUSY) && !self.peer.is_gone() {
                return Some(Hold::Peer);
            }
            self.borrowed.swap_remove(at);
        } else {
            let at = self.lent.iter().position(|part| part.op == op)?;
            let part = &self.lent[at];
            // A borrower that only reads finds the loan revoked afterwards, and reports nothing good.
            if claimed(part, BORROWER_BUSY)
                && part.direction == Direction::Push
                && !self.peer.is_gone()
            {
                return Some(Hold::Peer);
            }
            self.free_lines
                .push((part.ticket.offset - self.my_table) / LINE);
            self.lent.remove(at);
        }
        Some(Hold::Nobody)
    }
}

/// Copies a chunk of an operation's memory from the peer if it `reads`, and else to the peer.
fn copy(peer: &mut Process, reads: bool, address: u64, chunk: Piece) -> bool {
    let result = if reads {
        // SAFETY: the protocol keeps the memory valid until it is released, and gives only memory that
        // is to be filled to the side that reads.
        unsafe { peer.read(address, chunk) }
    } else {
        peer.write(address, chunk)
    };
    result
        .inspect_err(|&errno| peer.note_failure(errno))
        .is_ok()
}
