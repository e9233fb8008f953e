//! Large transfers: one side exports its memory, and the other reads or writes it by RDMA.
//!
//! An export for reading comes with a flag that holds a token for as long as the export is valid. The
//! importer reads that flag with the last fragment, so the exporter can take its memory back without
//! the peer's help. A device may fetch the flag before the data. So the exporter keeps its memory for a
//! while after lowering the flag, and an importer whose reads took longer than that reads it again.
//!
//! An export for writing ends only when the peer says so, or with the queue pair. On a rail it has a flag
//! too, since only a read shows that the writes have landed before the trunk says so.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spinwire_rdma::{Access, Registration};

use super::keys::{Keys, Local};
use super::nic::Nic;
use super::notes::Grant;
use super::send_queue::{Doorbell, SendQueue};
use super::share::Share;
use crate::config::Settings;
use crate::memory::loans::Word;
use crate::transport::faults::Faults;
use crate::wire::{self, Direction, Hold, Import, Progress, Release, Rkey};
use crate::{Memory, OpId};

const FRAGMENT: usize = 256 << 10;

/// What a lane keeps for an operation.
#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost each transfer an allocation"
)]
pub(super) enum Held {
    Exported {
        _key: Arc<Registration>,
        flag: Option<Word>,
        /// Whether the peer may be in mid-transfer when the memory is asked back.
        awaits_return: bool,
        /// When the memory was first asked back, by which time the flag was down.
        recalled: Option<Instant>,
    },
    Imported(Transfer),
}

pub(super) struct Transfer {
    local: Local,
    grant: Grant,
    direction: Direction,
    share: Share,
    /// The word that the exporter's flag is read into.
    word: Option<Word>,
    check: Check,
    /// The number of the last request, or zero.
    last: u64,
    /// The number and length of each fragment that is not known to have finished.
    flying: VecDeque<(u64, usize)>,
    failed: bool,
}

/// How the read of the exporter's flag stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    Due,
    /// It was posted behind unfinished reads, and counts only if they end before this time.
    Early(Instant),
    /// Nothing more needs to be posted.
    Final,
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
        let (Held::Exported { flag: word, .. } | Held::Imported(Transfer { word, .. })) = self;
        word.into_iter().for_each(|word| keys.give_word(word));
    }
}

/// How transfers are cut up.
pub(super) struct Pipeline {
    pub fragment: usize,
    pub window: usize,
    /// How long an export's memory is kept once its flag is down.
    pub notice: Duration,
    failed_fragments: Faults,
    failed_exports: Faults,
}

impl Pipeline {
    pub fn new(settings: &Settings) -> Pipeline {
        Pipeline {
            fragment: settings.chunk.unwrap_or(FRAGMENT),
            window: settings.transfer_window,
            notice: settings.cancel_grace / 64,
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
        let flag = if is_read || lane.is_rail {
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
            recalled: None,
        };
        lane.held.insert(op, exported);
        Some(Rkey(grant.to_words()))
    }

    pub(super) fn import(&mut self, slot: u32, import: Import<'_>) -> Option<()> {
        let lane = self.lanes.open(slot)?;
        let mut local = Local::new(import.memory, import.len);
        (local.register(&mut self.keys, import.memory, import.direction)).then_some(())?;
        let word = match import.direction {
            Direction::Write if !lane.is_rail => None,
            _ => Some(self.keys.take_word()?),
        };
        let transfer = Transfer {
            local,
            grant: Grant::from_words(import.rkey.0),
            check: word.as_ref().map_or(Check::Final, |_| Check::Due),
            word,
            direction: import.direction,
            share: Share::whole(import.len),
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
        let (queue, bell) = (&mut lane.queue, &mut self.bell);
        transfer.fill_window(queue, bell, &mut self.keys, &mut self.pipeline);
        transfer.check_flag(queue, bell, lane.term);
        queue.signal(bell);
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

    /// Looks at or changes what a lane is to move of an import or an access.
    pub(super) fn with_share<R>(
        &mut self,
        slot: u32,
        op: OpId,
        change: impl FnOnce(&mut Share) -> R,
    ) -> Option<R> {
        let lane = self.lanes.open(slot)?;
        if let Some(Held::Imported(transfer)) = lane.held.get_mut(&op) {
            transfer.note_finished(&lane.queue);
            return Some(change(&mut transfer.share));
        }
        lane.enlist(&mut self.senders);
        lane.borrowings.with_share(op, change)
    }

    pub(super) fn release(&mut self, slot: u32, op: OpId, why: Release) -> Hold {
        if let Some(Held::Imported(it)) =
            (self.lanes.open(slot)).and_then(|it| it.held.get_mut(&op))
            && it.may_land_late()
        {
            it.failed = true;
            if self.advance(slot, op) == Progress::Pending {
                return Hold::Device;
            }
        }
        let hold = self.lanes.in_slot(slot).find_map(|lane| {
            let Some(held) = lane.held.get_mut(&op) else {
                return lane.borrowings.release(op);
            };
            held.revoke();
            match held {
                Held::Exported { .. } if why.returned => {}
                Held::Exported {
                    awaits_return: true,
                    ..
                } => return Some(Hold::Device),
                // This wait ends by itself, so it is no reason to reset the lane.
                Held::Exported { recalled, .. } => {
                    if recalled.get_or_insert_with(Instant::now).elapsed() < self.pipeline.notice {
                        return Some(Hold::Peer);
                    }
                }
                Held::Imported(it) if it.last > lane.queue.finished => return Some(Hold::Device),
                Held::Imported(_) => {}
            }
            lane.held.remove(&op)?.end(&mut self.keys);
            Some(Hold::Nobody)
        });
        hold.unwrap_or(Hold::Nobody)
    }
}

impl Transfer {
    fn note_finished(&mut self, queue: &SendQueue) {
        while let Some((_, len)) = self.flying.pop_front_if(|it| it.0 <= queue.finished) {
            self.share.unfinished -= len;
        }
    }

    /// A write that is acknowledged may not yet be in memory, and on a rail only a read pushes it there.
    fn may_land_late(&self) -> bool {
        self.direction == Direction::Write && self.last > 0 && self.check == Check::Due
    }

    /// Adds fragments to the chain, each under a key that is checked against its range.
    fn fill_window(
        &mut self,
        queue: &mut SendQueue,
        bell: &mut Doorbell,
        keys: &mut Keys,
        pipeline: &mut Pipeline,
    ) {
        self.note_finished(queue);
        while !self.failed
            && let Some((at, left)) = self.share.next()
            && self.flying.len() < pipeline.window
            && queue.room_for_bulk(bell) > 1
        {
            let fragment = (!pipeline.failed_fragments.strikes())
                .then(|| self.local.fragment(keys, at, left.min(pipeline.fragment)));
            let Some((segment, len)) = fragment.flatten() else {
                self.failed = true;
                return;
            };
            let remote = self.grant.data.offset(at as u64);
            // The last one's signal is left to the caller, who may add a read of the flag.
            queue.signal(bell);
            self.last = queue.next(bell);
            match self.direction {
                Direction::Read => bell.chain.read(self.last, segment, remote),
                Direction::Write => bell.chain.write(self.last, segment, remote),
            };
            self.flying.push_back((self.last, len));
            bell.stats.bytes_direct += len as u64;
            self.share.note_posted(len);
        }
    }

    /// Reads the flag behind the last fragment, and again if that has taken longer than `term`.
    fn check_flag(&mut self, queue: &mut SendQueue, bell: &mut Doorbell, term: Duration) {
        let is_idle = self.last <= queue.finished;
        let has_ended = self.share.is_all_posted() || self.failed && self.may_land_late();
        if let Check::Early(until) = self.check
            && is_idle
        {
            let is_in_time = Instant::now() < until;
            self.check = if is_in_time { Check::Final } else { Check::Due };
        }
        if let (Check::Due, Some(word)) = (self.check, &self.word)
            && has_ended
            && self.last > 0
            && queue.room_for_bulk(bell) > 0
        {
            self.check = match is_idle || self.direction == Direction::Write {
                true => Check::Final,
                false => Check::Early(Instant::now() + term),
            };
            self.last = queue.next(bell);
            bell.chain.read(self.last, word.segment(), self.grant.flag);
        }
    }

    fn progress(&self, queue: &SendQueue) -> Progress {
        let is_stale = |word: &Word| word.get() != self.grant.token;
        if self.last > queue.finished || self.may_land_late() {
            Progress::Pending
        } else if self.failed {
            Progress::Failed
        } else if !self.share.is_all_posted() {
            Progress::Pending
        } else if self.last == 0 {
            Progress::Done
        } else if self.check != Check::Final {
            Progress::Pending
        } else if self.word.as_ref().is_some_and(is_stale) {
            Progress::Revoked
        } else {
            Progress::Done
        }
    }
}
