//! Large transfers: one side exports its memory, and the other reads or writes it by RDMA.
//!
//! An export for reading comes with a flag that holds a token for as long as the export is valid. The
//! importer reads that flag last, so the exporter can take its memory back without the peer's help.
//! An export for writing ends only when the peer says so, or with the queue pair.

use std::collections::VecDeque;
use std::sync::Arc;

use spinwire_rdma::{Access, Registration};

use super::keys::{Keys, Local};
use super::nic::Nic;
use super::notes::Grant;
use super::send_queue::{Doorbell, SendQueue};
use crate::config::Settings;
use crate::memory::loans::Word;
use crate::transport::faults::Faults;
use crate::wire::{self, Direction, Hold, Import, Progress, Release, Rkey};
use crate::{Memory, OpId};

const FRAGMENT: usize = 256 << 10;

/// What a lane keeps for an operation.
pub(super) enum Held {
    Exported {
        _key: Arc<Registration>,
        flag: Option<Word>,
        /// Whether the peer may be in mid-transfer when the memory is asked back.
        awaits_return: bool,
    },
    Imported(Transfer),
}

pub(super) struct Transfer {
    local: Local,
    grant: Grant,
    /// For a read, the word that the exporter's flag is read into.
    check: Option<Word>,
    /// How many bytes have been posted, and the number of the last request.
    posted: usize,
    last: u64,
    /// The numbers of the fragments that are not known to have finished.
    flying: VecDeque<u64>,
    failed: bool,
}

impl Held {
    /// Revokes an export for reading, before its owner can change the memory.
    pub fn revoke(&self) {
        if let Held::Exported {
            flag: Some(flag), ..
        } = self
        {
            flag.set(0);
        }
    }

    pub fn end(self, keys: &mut Keys) {
        self.revoke();
        let (Held::Exported { flag: word, .. } | Held::Imported(Transfer { check: word, .. })) =
            self;
        word.into_iter().for_each(|word| keys.give_word(word));
    }
}

/// How transfers are cut up.
pub(super) struct Pipeline {
    pub fragment: usize,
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

impl Nic {
    pub(super) fn export(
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
            .or_else(|| keys.cached(all, access))?;
        let data = key.remote(all.start, all.len)?;
        let flag = if is_read {
            Some(keys.take_word()?)
        } else {
            None
        };
        let token = keys.new_token();
        flag.iter().for_each(|flag| flag.set(token));
        let grant = Grant {
            data,
            flag: flag.as_ref().map(Word::remote).unwrap_or_default(),
            token,
        };
        // A message is asked back only after the peer has had most of the grace to answer. A region
        // is asked back at once, and dropping its key under a read would cost the lane.
        let awaits_return = !is_read || memory.is_in_region();
        let exported = Held::Exported {
            _key: key,
            flag,
            awaits_return,
        };
        lane.held.insert(op, exported);
        Some(Rkey(grant.to_words()))
    }

    pub(super) fn import(&mut self, slot: u32, import: Import<'_>) -> Option<()> {
        let lane = self.lanes.open(slot)?;
        let mut local = Local::new(import.memory, import.len);
        (local.register(&mut self.keys, import.memory, import.direction)).then_some(())?;
        let transfer = Transfer {
            local,
            grant: Grant::from_words(import.rkey.0),
            check: match import.direction {
                Direction::Read => Some(self.keys.take_word()?),
                Direction::Write => None,
            },
            posted: 0,
            last: 0,
            flying: VecDeque::new(),
            failed: false,
        };
        lane.held.insert(import.op, Held::Imported(transfer));
        Some(())
    }

    pub(super) fn access(&mut self, slot: u32, access: wire::Access<'_>) -> bool {
        self.lanes.open(slot).is_some_and(|lane| {
            lane.enlist(&mut self.senders);
            (lane.borrowings).start(access, &mut self.keys, &mut lane.notes)
        })
    }

    pub(super) fn advance(&mut self, slot: u32, op: OpId) -> Progress {
        // The protocol has been told of a lost lane, and will end the operation.
        let Some(lane) = self.lanes.open(slot) else {
            return Progress::Pending;
        };
        let Some(Held::Imported(transfer)) = lane.held.get_mut(&op) else {
            return lane.borrowings.progress(op).unwrap_or(Progress::Failed);
        };
        let queue = &mut lane.queue;
        transfer.fill_window(queue, &mut self.bell, &mut self.keys, &mut self.pipeline);
        let progress = transfer.progress(queue);
        if progress != Progress::Pending
            && let Some(held) = lane.held.remove(&op)
        {
            held.end(&mut self.keys);
        }
        if let Err(error) = queue.ring(&mut self.bell) {
            self.refused(slot, &error);
        }
        progress
    }

    /// `None` if it has nothing of that operation.
    pub(super) fn release(&mut self, slot: u32, op: OpId, why: Release) -> Option<Hold> {
        self.lanes.in_slot(slot).find_map(|lane| {
            let Some(held) = lane.held.get(&op) else {
                return lane.borrowings.release(op);
            };
            held.revoke();
            let busy = match held {
                Held::Exported { awaits_return, .. } => *awaits_return && !why.returned,
                Held::Imported(transfer) => transfer.last > lane.queue.finished,
            };
            if busy {
                return Some(Hold::Device);
            }
            lane.held.remove(&op)?.end(&mut self.keys);
            Some(Hold::Nobody)
        })
    }
}

impl Transfer {
    /// Adds fragments to the chain, each under a key that is checked against its range.
    fn fill_window(
        &mut self,
        queue: &mut SendQueue,
        bell: &mut Doorbell,
        keys: &mut Keys,
        pipeline: &mut Pipeline,
    ) {
        self.flying.retain(|&number| number > queue.finished);
        while !self.failed
            && self.posted < self.local.memory.len()
            && self.flying.len() < pipeline.window
            && queue.room_for_bulk(bell) > 1
        {
            let fragment = (!pipeline.failed_fragments.strikes())
                .then(|| self.local.fragment(keys, self.posted, pipeline.fragment));
            let Some((segment, len)) = fragment.flatten() else {
                self.failed = true;
                return;
            };
            let remote = self.grant.data.offset(self.posted as u64);
            self.last = queue.next(bell);
            match self.check {
                Some(_) => bell.chain.read(self.last, segment, remote),
                None => bell.chain.write(self.last, segment, remote),
            };
            self.flying.push_back(self.last);
            bell.stats.bytes_direct += len as u64;
            self.posted += len;
            if let Some(word) = &self.check
                && self.posted == self.local.memory.len()
            {
                // Unfenced, the peer's device could fetch the flag before the data.
                self.last = queue.next(bell);
                (bell.chain.read(self.last, word.segment(), self.grant.flag)).fenced();
            }
            queue.signal(bell);
        }
    }

    fn progress(&self, queue: &SendQueue) -> Progress {
        let is_stale = |word: &Word| word.get() != self.grant.token;
        if self.last > queue.finished {
            Progress::Pending
        } else if self.failed {
            Progress::Failed
        } else if self.posted < self.local.memory.len() {
            Progress::Pending
        } else if self.posted > 0 && self.check.as_ref().is_some_and(is_stale) {
            Progress::Revoked
        } else {
            Progress::Done
        }
    }
}
