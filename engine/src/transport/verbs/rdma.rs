//! Large transfers: one side exports its memory, and the other reads or writes it by RDMA.
//!
//! An export for reading comes with a word that holds a token for as long as the export is valid. The
//! importer reads that word last, so the exporter can take its memory back without the peer's help.
//! An export for writing ends only when the peer says so, or with the queue pair.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use spinwire_rdma::{Access, Registration, RemoteAddress};

use super::Verbs;
use super::keys::{Keys, Word};
use super::lane::{Doorbell, Fragment, Lane};
use crate::config::Settings;
use crate::transport::faults::Faults;
use crate::wire::{Direction, Hold, Import, Progress, Release, Rkey};
use crate::{Memory, OpId};

const FRAGMENT: usize = 256 << 10;
/// Scattered memory in shorter pieces than this is cheaper to copy than to register.
const SHORTEST_PIECE: usize = 16 << 10;

/// What a lane keeps for an operation.
pub(super) enum Held {
    Exported {
        _key: Arc<Registration>,
        word: Option<Word>,
        /// Whether the peer may be in mid-transfer when the memory is asked back.
        awaits_return: bool,
    },
    Imported(Transfer),
}

pub(super) struct Transfer {
    memory: Memory,
    /// The registration that covers all of it. Without one, each fragment has its own.
    key: Option<Arc<Registration>>,
    remote: RemoteAddress,
    /// For a read: the exporter's word, its token, and the word here that it is read into.
    check: Option<(RemoteAddress, u64, Word)>,
    /// How many bytes have been posted, and the number of the last request.
    posted: usize,
    last: u64,
    failed: bool,
}

impl Held {
    fn word(&self) -> Option<Word> {
        match self {
            Held::Exported { word, .. } => *word,
            Held::Imported(transfer) => transfer.check.map(|(.., word)| word),
        }
    }

    /// Revokes an export for reading, before its owner can change the memory.
    pub fn revoke(&self, keys: &Keys) {
        if let Held::Exported {
            word: Some(word), ..
        } = self
        {
            keys.value(*word).store(0, Ordering::Relaxed);
            fence(Ordering::SeqCst);
        }
    }

    pub fn end(self, keys: &mut Keys) {
        self.revoke(keys);
        if let Some(word) = self.word() {
            keys.give_word(word);
        }
    }
}

/// How transfers are cut up.
pub(super) struct Pipeline {
    fragment: usize,
    window: usize,
    failed_fragments: Faults,
    failed_exports: Faults,
}

impl Pipeline {
    pub fn new(settings: &Settings) -> Pipeline {
        Pipeline {
            fragment: settings.chunk.unwrap_or(FRAGMENT),
            window: settings.transfer_window,
            failed_fragments: Faults::new(1),
            // Rarer, so that some exports are made whatever the period, and importers fail too.
            failed_exports: Faults::new(2),
        }
    }
}

fn encode(data: RemoteAddress, word: RemoteAddress, token: u64) -> Rkey {
    Rkey([
        data.address,
        word.address,
        u64::from(data.key) << 32 | u64::from(word.key),
        token,
    ])
}

fn decode(Rkey([data, word, keys, token]): Rkey) -> (RemoteAddress, RemoteAddress, u64) {
    let place = |address, key| RemoteAddress {
        address,
        key: key as u32,
    };
    (place(data, keys >> 32), place(word, keys), token)
}

fn local_access(reads: bool) -> Access {
    if reads {
        Access::LOCAL_WRITE
    } else {
        Access::LOCAL_READ
    }
}

fn has_short_pieces(memory: &Memory, len: usize) -> bool {
    let next = |&offset: &usize| Some(offset + memory.piece(offset).len).filter(|&next| next < len);
    let most = (len / SHORTEST_PIECE).max(1);
    std::iter::successors(Some(0), next).nth(most).is_some()
}

impl Verbs {
    pub(super) fn export_memory(
        &mut self,
        slot: u32,
        op: OpId,
        memory: &Memory,
        direction: Direction,
    ) -> Option<Rkey> {
        let (lane, keys) = (self.lanes.open(slot)?, &mut self.keys);
        let all = memory
            .contiguous()
            .filter(|_| !self.pipeline.failed_exports.strikes())?;
        let is_read = direction == Direction::Read;
        let access = if is_read {
            Access::REMOTE_READ
        } else {
            Access::REMOTE_WRITE
        };
        let key = keys
            .kept(memory, access)
            .or_else(|| keys.register(all, access))?;
        let data = key.remote(all.start, all.len)?;
        let word = if is_read {
            Some(keys.take_word()?)
        } else {
            None
        };
        let token = keys.new_token();
        word.inspect(|&word| keys.value(word).store(token, Ordering::Release));
        // A message is asked back only after the peer has had most of the grace to answer. A region
        // is asked back at once, and dropping its key under a read would cost the lane.
        let awaits_return = !is_read || memory.is_in_region();
        lane.held.insert(
            op,
            Held::Exported {
                _key: key,
                word,
                awaits_return,
            },
        );
        Some(encode(
            data,
            word.map(|word| keys.remote(word)).unwrap_or_default(),
            token,
        ))
    }

    pub(super) fn start_transfer(&mut self, slot: u32, import: Import<'_>) -> bool {
        let Import {
            op, memory, len, ..
        } = import;
        let Some(lane) = self
            .lanes
            .open(slot)
            .filter(|_| !has_short_pieces(memory, len))
        else {
            return false;
        };
        let (remote, their_word, token) = decode(import.rkey);
        let reads = import.direction == Direction::Read;
        let check = match reads.then(|| self.keys.take_word()) {
            Some(None) => return false,
            word => word.flatten().map(|word| (their_word, token, word)),
        };
        let transfer = Transfer {
            memory: memory.part(0, len),
            key: self.keys.kept(memory, local_access(reads)),
            remote,
            check,
            posted: 0,
            last: 0,
            failed: false,
        };
        lane.held.insert(op, Held::Imported(transfer));
        true
    }

    pub(super) fn advance_transfer(&mut self, slot: u32, op: OpId) -> Progress {
        // The protocol has been told of a lost lane, and will end the operation.
        let Some(lane) = self.lanes.open(slot) else {
            return Progress::Pending;
        };
        let Some(Held::Imported(mut transfer)) = lane.held.remove(&op) else {
            return Progress::Failed;
        };
        transfer.fill_window(op, lane, &mut self.bell, &mut self.keys, &mut self.pipeline);
        let progress = transfer.progress(lane, &self.keys);
        match progress {
            Progress::Pending => drop(lane.held.insert(op, Held::Imported(transfer))),
            _ => Held::Imported(transfer).end(&mut self.keys),
        }
        if let Err(error) = lane.ring(&mut self.bell) {
            self.refused(slot, &error);
        }
        progress
    }

    pub(super) fn release_memory(&mut self, slot: u32, op: OpId, why: Release) -> Hold {
        let Some(lane) = self
            .lanes
            .in_slot(slot)
            .find(|lane| lane.held.contains_key(&op))
        else {
            return Hold::Nobody;
        };
        let held = &lane.held[&op];
        held.revoke(&self.keys);
        let busy = match held {
            Held::Exported { awaits_return, .. } => *awaits_return && !why.returned,
            Held::Imported(transfer) => transfer.last > lane.finished,
        };
        if busy {
            return Hold::Device;
        }
        if let Some(held) = lane.held.remove(&op) {
            held.end(&mut self.keys);
        }
        Hold::Nobody
    }
}

impl Transfer {
    /// Adds fragments to the chain, each under a key that is checked against its range.
    fn fill_window(
        &mut self,
        op: OpId,
        lane: &mut Lane,
        bell: &mut Doorbell,
        keys: &mut Keys,
        pipeline: &mut Pipeline,
    ) {
        let mut flying = lane
            .fragments
            .iter()
            .filter(|fragment| fragment.op == op)
            .count();
        while !self.failed
            && self.posted < self.memory.len()
            && flying < pipeline.window
            && lane.takes_fragment()
        {
            let piece = self
                .memory
                .piece(self.posted)
                .first(pipeline.fragment.min(keys.largest_message()));
            let access = local_access(self.check.is_some());
            let key = (!pipeline.failed_fragments.strikes())
                .then(|| self.key.clone().or_else(|| keys.register(piece, access)))
                .flatten();
            let Some((segment, key)) =
                key.and_then(|key| Some((key.segment(piece.start, piece.len)?, key)))
            else {
                self.failed = true;
                return;
            };
            let remote = self.remote.offset(self.posted as u64);
            self.last = lane.next_signalled(bell);
            match self.check {
                Some(_) => bell.chain.read(self.last, segment, remote).signalled(),
                None => bell.chain.write(self.last, segment, remote).signalled(),
            };
            lane.fragments.push_back(Fragment {
                number: self.last,
                op,
                _key: key,
            });
            bell.stats.bytes_direct += piece.len as u64;
            self.posted += piece.len;
            flying += 1;
            if let Some((theirs, _, ours)) = self.check.filter(|_| self.posted == self.memory.len())
            {
                // Unfenced, the peer's device could fetch the word before the data.
                self.last = lane.next_signalled(bell);
                bell.chain
                    .read(self.last, keys.segment(ours), theirs)
                    .fenced()
                    .signalled();
            }
        }
    }

    fn progress(&self, lane: &Lane, keys: &Keys) -> Progress {
        let is_stale = |(_, token, word)| keys.value(word).load(Ordering::Acquire) != token;
        if self.last > lane.finished {
            Progress::Pending
        } else if self.failed {
            Progress::Failed
        } else if self.posted < self.memory.len() {
            Progress::Pending
        } else if self.posted > 0 && self.check.is_some_and(is_stale) {
            Progress::Revoked
        } else {
            Progress::Done
        }
    }
}
