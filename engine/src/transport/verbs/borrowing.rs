//! Puts and gets that go from this side's device to a region that the peer has lent.
//!
//! They are posted in *rounds*. A round reads the loan's flag, moves some fragments, and if it wrote
//! any, ends with a read that makes them land. It counts only if the flag was up. A lease that no round
//! has renewed within its term gets an empty round first, so a key is never used after its end.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;

use super::buffers::SendBuffer;
use super::keys::{Keys, Local};
use super::notes::{Lease, Note};
use super::send_queue::{Doorbell, SendQueue};
use super::share::Share;
use super::transfer::Pipeline;
use super::{FRAME, SLOT};
use crate::memory::loans::Word;
use crate::wire::{Access, Direction, Hold, Progress};
use crate::{OpId, Rights};

const MOST_ROUNDS: usize = 8;
const MOST_PARTS: usize = 16;
/// After so many empty rounds that each came back too late, an access goes through the target.
const MOST_RENEWALS: u32 = 4;
/// After a refusal, so many accesses go by before the peer is asked again.
const REFUSED_ACCESSES: u32 = 1024;
const MOST_REFUSALS: usize = 1024;

enum Standing {
    Asked,
    Refused(u32),
    Lent(Borrowed),
}

struct Borrowed {
    lease: Lease,
    /// When the last round that found the flag up was begun.
    renewed: Option<Instant>,
    renewals: u32,
    rounds: usize,
    /// Whether it is to be returned once its rounds have ended.
    is_recalled: bool,
}

struct Open {
    key: u64,
    token: u64,
    offset: u64,
    direction: Direction,
    local: Local,
    /// Whether it goes through send buffers, for being short or not registered.
    is_copied: bool,
    share: Share,
    /// How many of its parts are in rounds.
    flying: usize,
    has_failed: bool,
}

struct Part {
    op: OpId,
    len: usize,
    /// The buffer that it goes through, and the offset of its bytes.
    copy: Option<(SendBuffer, usize)>,
}

struct Round {
    /// The number of its last request.
    last: u64,
    key: u64,
    began: Instant,
    /// Where the flag is read to.
    word: Word,
    is_renewal: bool,
    parts: Vec<Part>,
}

#[derive(Default)]
pub(super) struct Borrowings {
    regions: HashMap<u64, Standing>,
    refusals: usize,
    open: HashMap<OpId, Open>,
    /// Those that have bytes to post. Some may have ended.
    waiting: VecDeque<OpId>,
    rounds: VecDeque<Round>,
}

fn borrowed(regions: &mut HashMap<u64, Standing>, key: u64) -> Option<&mut Borrowed> {
    match regions.get_mut(&key)? {
        Standing::Lent(borrowed) => Some(borrowed),
        Standing::Asked | Standing::Refused(_) => None,
    }
}

/// What the protocol asks.
impl Borrowings {
    /// False unless a lease allows the access. The target then checks it, and gives any refusal.
    pub fn start(&mut self, access: Access, keys: &mut Keys, notes: &mut VecDeque<Note>) -> bool {
        let (key, len) = (access.key, access.memory.len());
        let lease = match self.regions.get_mut(&key) {
            Some(Standing::Lent(it)) if !it.is_recalled => it.lease,
            Some(Standing::Lent(_) | Standing::Asked) => return false,
            Some(Standing::Refused(left @ 1..)) => {
                *left -= 1;
                return false;
            }
            Some(Standing::Refused(0)) | None => {
                self.regions.insert(key, Standing::Asked);
                notes.push_back(Note::Ask(key));
                return false;
            }
        };
        let right = match access.direction {
            Direction::Read => Rights::READ,
            Direction::Write => Rights::WRITE,
        };
        let fits = (access.offset.checked_add(len as u64)).is_some_and(|end| end <= lease.len);
        if !(fits && lease.rights.allow(right)) {
            return false;
        }
        let mut local = Local::new(access.memory, len);
        let open = Open {
            key,
            token: lease.grant.token,
            offset: access.offset,
            direction: access.direction,
            is_copied: len <= FRAME || !local.register(keys, access.memory, access.direction),
            local,
            share: Share::whole(len),
            flying: 0,
            has_failed: false,
        };
        self.open.insert(access.op, open);
        self.waiting.push_back(access.op);
        true
    }

    /// How an access stands, if it is one. Once it has ended it is forgotten.
    pub fn progress(&mut self, op: OpId) -> Option<Progress> {
        let open = self.open.get(&op)?;
        let progress = match open.flying {
            0 if open.has_failed => Progress::Failed,
            0 if open.share.is_all_posted() => Progress::Done,
            _ => return Some(Progress::Pending),
        };
        self.open.remove(&op);
        Some(progress)
    }

    pub fn with_share<R>(&mut self, op: OpId, change: impl FnOnce(&mut Share) -> R) -> Option<R> {
        let share = &mut self.open.get_mut(&op)?.share;
        let (was_idle, result) = (share.next().is_none(), change(share));
        if was_idle && share.next().is_some() {
            self.waiting.push_back(op);
        }
        Some(result)
    }

    /// Posts no more of an access, if it is one.
    pub fn release(&mut self, op: OpId) -> Option<Hold> {
        self.open.get_mut(&op)?.has_failed = true;
        self.progress(op).map(|progress| match progress {
            Progress::Pending => Hold::Device,
            _ => Hold::Nobody,
        })
    }

    pub fn accesses(&self) -> usize {
        self.open.len()
    }
}

/// What the peer says.
impl Borrowings {
    pub fn on_answer(&mut self, key: u64, lease: Option<Lease>) {
        if !matches!(self.regions.get(&key), Some(Standing::Asked)) {
            return;
        }
        self.refusals += usize::from(lease.is_none());
        if self.refusals > MOST_REFUSALS {
            (self.regions).retain(|_, it| !matches!(it, Standing::Refused(_)));
            self.refusals = 0;
        }
        let lent = |lease| {
            Standing::Lent(Borrowed {
                lease,
                renewed: None,
                renewals: 0,
                rounds: 0,
                is_recalled: false,
            })
        };
        let standing = lease.map_or(Standing::Refused(REFUSED_ACCESSES), lent);
        self.regions.insert(key, standing);
    }

    pub fn on_recall(&mut self, key: u64, token: u64, notes: &mut VecDeque<Note>) {
        if let Some(it) = borrowed(&mut self.regions, key)
            && it.lease.grant.token == token
        {
            it.is_recalled = true;
            if it.rounds == 0 {
                self.regions.remove(&key);
                notes.push_back(Note::Return(key, token));
            }
        }
    }
}

/// Rounds.
impl Borrowings {
    #[inline]
    pub fn can_post(&self) -> bool {
        !self.waiting.is_empty()
            && self.rounds.len() < MOST_ROUNDS
            && self.rounds.back().is_none_or(|round| !round.is_renewal)
    }

    /// Adds rounds to the chain.
    pub fn post(
        &mut self,
        queue: &mut SendQueue,
        bell: &mut Doorbell,
        keys: &mut Keys,
        pipeline: &Pipeline,
    ) {
        while self.can_post() && queue.room_for_bulk(bell) > 2 {
            let open = self.open.get_mut(&self.waiting[0]);
            let Some(open) = open.filter(|it| !it.has_failed && it.share.next().is_some()) else {
                self.waiting.pop_front();
                continue;
            };
            if open.is_copied && bell.buffers.is_empty() && !self.rounds.is_empty() {
                return;
            }
            let it = borrowed(&mut self.regions, open.key)
                .filter(|it| !it.is_recalled && it.lease.grant.token == open.token);
            let Some((it, word)) = it.and_then(|it| Some((it, keys.take_word()?))) else {
                open.has_failed = true;
                continue;
            };
            let (began, lease) = (Instant::now(), it.lease);
            let is_renewal = it.renewed.is_none_or(|at| began - at >= lease.term);
            it.renewals = if is_renewal { it.renewals + 1 } else { 0 };
            if it.renewals > MOST_RENEWALS {
                (open.has_failed, it.renewals) = (true, 0);
                keys.give_word(word);
                continue;
            }
            it.rounds += 1;
            if it.renewed.is_none() {
                word.set(lease.grant.token);
                let number = queue.next(bell);
                bell.chain.write(number, word.segment(), lease.mark);
            }
            let (key, number) = (open.key, queue.next(bell));
            // It comes first: a target that sees a put land may close the region at once.
            bell.chain.read(number, word.segment(), lease.grant.flag);
            let parts = match is_renewal {
                true => Vec::new(),
                false => self.add_parts(&lease, queue, bell, keys, pipeline),
            };
            queue.signal(bell);
            self.rounds.push_back(Round {
                last: queue.posted,
                key,
                began,
                word,
                is_renewal,
                parts,
            });
        }
    }

    /// Adds the next fragment of each access that waits for this lease, in turn.
    fn add_parts(
        &mut self,
        lease: &Lease,
        queue: &mut SendQueue,
        bell: &mut Doorbell,
        keys: &mut Keys,
        pipeline: &Pipeline,
    ) -> Vec<Part> {
        let (mut parts, mut bytes, mut has_written) = (Vec::new(), 0, false);
        while parts.len() < MOST_PARTS
            && bytes < pipeline.fragment
            && queue.room_for_bulk(bell) > 1
            && let Some(&op) = self.waiting.front()
            && let Some(open) = self.open.get_mut(&op)
            && open.token == lease.grant.token
            && !open.has_failed
            && let Some((at, left)) = open.share.next()
        {
            let writes = open.direction == Direction::Write;
            let direct = (!open.is_copied)
                .then(|| open.local.fragment(keys, at, left.min(pipeline.fragment)))
                .flatten();
            let (segment, len, copy) = if let Some((segment, len)) = direct {
                bell.stats.bytes_direct += len as u64;
                (segment, len, None)
            } else if let Some(buffer) = bell.buffers.take(0) {
                let len = SLOT.min(left);
                if writes {
                    (open.local.memory).read(at, &mut bell.buffers.bytes(&buffer)[..len]);
                }
                bell.stats.bytes_copied += len as u64;
                (bell.buffers.segment(&buffer, len), len, Some((buffer, at)))
            } else {
                break;
            };
            let remote = lease.grant.data.offset(open.offset + at as u64);
            let number = queue.next(bell);
            match writes {
                true if len <= queue.pair.inline_limit() => {
                    bell.chain.write(number, segment, remote).inline()
                }
                true => bell.chain.write(number, segment, remote),
                false => bell.chain.read(number, segment, remote),
            };
            open.is_copied |= copy.is_some();
            open.share.note_posted(len);
            open.flying += 1;
            (bytes, has_written) = (bytes + len, has_written | writes);
            parts.push(Part { op, len, copy });
            self.waiting.pop_front();
            if open.share.next().is_some() {
                self.waiting.push_back(op);
            }
        }
        if has_written {
            // A write is acknowledged before it has landed, but no read passes it.
            let number = queue.next(bell);
            (bell.chain).read(number, keys.scratch.segment(0, 8), lease.grant.flag);
        }
        parts
    }

    #[inline]
    pub fn has_rounds(&self) -> bool {
        !self.rounds.is_empty()
    }

    /// Ends the rounds whose requests have all `finished`.
    pub fn end_rounds(
        &mut self,
        finished: u64,
        bell: &mut Doorbell,
        keys: &mut Keys,
        notes: &mut VecDeque<Note>,
    ) {
        while let Some(round) = self.rounds.pop_front_if(|round| round.last <= finished) {
            let it = borrowed(&mut self.regions, round.key).expect("its rounds keep a lease");
            let token = it.lease.grant.token;
            let was_open = round.word.get() == token;
            (it.rounds, it.renewed) = (it.rounds - 1, Some(round.began));
            if it.is_recalled || !was_open {
                self.on_recall(round.key, token, notes);
            }
            self.end_round(round, was_open, bell, keys);
        }
    }

    fn end_round(&mut self, round: Round, counts: bool, bell: &mut Doorbell, keys: &mut Keys) {
        keys.give_word(round.word);
        for Part { op, len, copy } in round.parts {
            let open = self.open.get_mut(&op).expect("its parts keep an access");
            open.flying -= 1;
            open.share.unfinished -= len;
            open.has_failed |= !counts;
            let Some((buffer, at)) = copy else {
                continue;
            };
            if open.direction == Direction::Read && !open.has_failed {
                (open.local.memory).write(at, &bell.buffers.bytes(&buffer)[..len]);
            }
            bell.buffers.give(buffer);
        }
    }

    /// The queue pair has gone.
    pub fn destroy(mut self, bell: &mut Doorbell, keys: &mut Keys) {
        while let Some(round) = self.rounds.pop_front() {
            self.end_round(round, false, bell, keys);
        }
    }
}
