//! Direct transfers by cross-memory attach (CMA): one copy, of which both sides do a part at once.
//!
//! Each export has one line in the exporter's table. The importer *opens* it for help by writing there
//! where its own memory is. Then either side claims the next chunk, copies it, and ends its claim, all on
//! the line's state word.
//!
//! Revoking stops new claims. A side gets its memory back once the other has no claim that could
//! write it, or could put what it reads into a region.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::channel::Options;
use super::layout::Table;
use super::process::Process;
use crate::OpId;
use crate::memory::{Piece, Segment};
use crate::wire::{Direction, Hold, Import, Progress, Rkey};

/// The words of a line after the state: the importer's address, and the length.
const ADDRESS: usize = 8;
const LENGTH: usize = 16;

/// The state word. Its high half is the ticket, which tells one use of the line from the next.
const NEXT_CHUNK: u64 = (1 << 27) - 1;
const SHARED: u64 = 1 << 27;
const EXPORTER_BUSY: u64 = 1 << 28;
const IMPORTER_BUSY: u64 = 1 << 29;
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

    /// Changes the state, unless the line now serves another export. Returns the old state.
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

    /// Claims the next `chunks` of `memory`, has `copy` move them given their offset, and ends the claim.
    fn copy_chunks(
        self,
        segment: &Segment,
        (busy, chunks): (u64, u64),
        memory: Piece,
        copy: impl FnOnce(u64, Piece) -> bool,
    ) -> bool {
        let size = chunk_size(memory.len);
        let offset = |state: u64| (state & NEXT_CHUNK) as usize * size;
        let claimable =
            |state: &u64| state & (REVOKED | FAILED) == 0 && offset(*state) < memory.len;
        let claim = |state| claimable(&state).then(|| (state + chunks) | busy);
        let Some(offset) = self.update(segment, claim).filter(claimable).map(offset) else {
            return false;
        };
        let part = memory.skip(offset).first(chunks as usize * size);
        let failed = if copy(offset as u64, part) { 0 } else { FAILED };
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

/// This side's part in one export.
#[derive(Debug)]
struct Part {
    op: OpId,
    line: usize,
    ticket: Ticket,
    memory: Piece,
    direction: Direction,
    /// For an importer, where the exporter's memory is.
    address: u64,
    /// For an importer, whether the copy has yet to end.
    copying: bool,
}

#[derive(Debug)]
pub(super) struct Cma {
    my_table: Table,
    their_table: Table,
    peer: Process,
    single_copy: bool,
    split_copy: bool,
    /// Oldest first, which is also the order in which they are usually opened.
    exported: VecDeque<Part>,
    imported: Vec<Part>,
    free_lines: Vec<usize>,
    tickets: u32,
    /// The count of opened exports when there was last nothing to help with.
    opened_seen: u64,
}

impl Cma {
    pub fn new(my_table: Table, their_table: Table, peer: Process, options: Options) -> Cma {
        let (exported, imported, free_lines) = Default::default();
        Cma {
            my_table,
            their_table,
            peer,
            single_copy: options.single_copy,
            split_copy: options.split_copy,
            exported,
            imported,
            free_lines,
            tickets: 0,
            opened_seen: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.exported.len() + self.imported.len()
    }

    #[inline(always)]
    pub fn is_exporting(&self) -> bool {
        !self.exported.is_empty()
    }

    pub fn is_copying(&self) -> bool {
        self.imported.iter().any(|part| part.copying)
    }

    pub fn export(
        &mut self,
        segment: &Segment,
        op: OpId,
        memory: Piece,
        direction: Direction,
    ) -> Option<Rkey> {
        // Waiting for a writer to finish needs a way to tell whether it has died.
        if !self.single_copy
            || self.exported.len() == Table::LINES
            || direction == Direction::Write && !self.peer.is_reachable()
        {
            return None;
        }
        let line = self.free_lines.pop().unwrap_or(self.exported.len());
        self.tickets = self.tickets.wrapping_add(1);
        let ticket = Ticket {
            offset: self.my_table.line(line),
            number: self.tickets,
        };
        // An exchange, so that it cannot hide the end of a late importer's claim.
        ticket
            .word(segment, 0)
            .swap(u64::from(ticket.number) << 32, AcqRel);
        self.exported.push_back(Part {
            op,
            line,
            ticket,
            memory,
            direction,
            address: 0,
            copying: false,
        });
        Some(Rkey([
            memory.start as u64,
            memory.len as u64,
            line as u64,
            ticket.number.into(),
        ]))
    }

    pub fn import(&mut self, segment: &Segment, import: Import<'_>) -> bool {
        let Some(memory) = import.memory.contiguous().map(|all| all.first(import.len)) else {
            return false;
        };
        let Rkey([address, len, line, number]) = import.rkey;
        let fits = memory.len as u64 <= len
            && line < Table::LINES as u64
            && (memory.len / LARGEST_CHUNK) as u64 + 3 < NEXT_CHUNK;
        if !(self.single_copy && fits && self.peer.is_reachable()) {
            return false;
        }
        let ticket = Ticket {
            offset: self.their_table.line(line as usize),
            number: number as u32,
        };
        // If the line now serves another export, that may be open already and must be left alone.
        let splits = self.split_copy && memory.len > LONGEST_UNSPLIT;
        if splits && ticket.update(segment, |_| None).is_some() {
            for (word, value) in [(ADDRESS, memory.start as usize), (LENGTH, memory.len)] {
                ticket.word(segment, word).store(value as u64, Relaxed);
            }
            ticket.set(segment, SHARED);
            segment
                .word(self.their_table.opened())
                .fetch_add(1, Release);
        }
        self.imported.push(Part {
            op: import.op,
            line: line as usize,
            ticket,
            memory,
            direction: import.direction,
            address,
            copying: true,
        });
        true
    }

    /// Copies a chunk or two as the importer, and sets `has_copied` if there was one left.
    pub fn advance(
        &mut self,
        segment: &Segment,
        op: OpId,
        fail: bool,
        has_copied: &mut bool,
    ) -> Progress {
        // In an exchange the peer is busy with this side's export, so nothing is left for it to help with.
        let claim = (IMPORTER_BUSY, 1 + u64::from(self.is_exporting()));
        let Some(part) = self.imported.iter_mut().find(|part| part.op == op) else {
            return Progress::Failed;
        };
        let reads = part.direction == Direction::Read;
        let copy = |offset, chunk| {
            !fail
                && copy(
                    &mut self.peer,
                    reads,
                    part.address.wrapping_add(offset),
                    chunk,
                )
        };
        *has_copied |= part.ticket.copy_chunks(segment, claim, part.memory, copy);
        let progress = match part.ticket.update(segment, |_| None) {
            Some(state) if state & REVOKED == 0 => {
                let copied =
                    (state & NEXT_CHUNK) as usize * chunk_size(part.memory.len) >= part.memory.len;
                match (state & EXPORTER_BUSY != 0, state & FAILED != 0) {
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

    /// Copies one chunk as the exporter, if an importer has opened an export. Returns whether it did.
    #[inline(never)]
    pub fn help(&mut self, segment: &Segment) -> bool {
        let opened = segment.word(self.my_table.opened()).load(Acquire);
        if opened == self.opened_seen || !self.split_copy || !self.peer.is_reachable() {
            return false;
        }
        let helped = self.exported.iter().any(|part| {
            if part.ticket.word(segment, 0).load(Acquire) & SHARED == 0 {
                return false;
            }
            let [address, len] =
                [ADDRESS, LENGTH].map(|word| part.ticket.word(segment, word).load(Relaxed));
            let reads = part.direction == Direction::Write;
            let copy =
                |offset, chunk| copy(&mut self.peer, reads, address.wrapping_add(offset), chunk);
            part.ticket.copy_chunks(
                segment,
                (EXPORTER_BUSY, 1),
                part.memory.first(len as usize),
                copy,
            )
        });
        if !helped {
            self.opened_seen = opened;
        }
        helped
    }

    pub fn revoke_all(&mut self, segment: &Segment) {
        for part in self.exported.iter().chain(&self.imported) {
            part.ticket.set(segment, REVOKED);
        }
    }

    /// `None` if `op` has neither an export nor an import here.
    pub fn release(&mut self, segment: &Segment, op: OpId) -> Option<Hold> {
        let claimed = |part: &Part, busy: u64| {
            part.ticket
                .set(segment, REVOKED)
                .is_some_and(|state| state & busy != 0)
        };
        if let Some(at) = self.imported.iter().position(|part| part.op == op) {
            self.imported[at].copying = false;
            if claimed(&self.imported[at], EXPORTER_BUSY) && !self.peer.is_gone() {
                return Some(Hold::Peer);
            }
            self.imported.swap_remove(at);
        } else {
            let at = self.exported.iter().position(|part| part.op == op)?;
            let part = &self.exported[at];
            // An importer that only reads finds the export revoked afterwards, and its operation fails.
            if claimed(part, IMPORTER_BUSY)
                && part.direction == Direction::Write
                && !self.peer.is_gone()
            {
                return Some(Hold::Peer);
            }
            self.free_lines.push(part.line);
            self.exported.remove(at);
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
