//! Large transfers: one side lends its memory, and the other reads or writes it by RDMA.
//!
//! A loan to read comes with a word that holds a token for as long as the loan is valid. The
//! borrower reads that word last, so the lender can take its memory back without the peer's help.
//! A loan to write ends only when the peer says so, or with the queue pair.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use spinwire_rdma::{Access, Registration, RemoteAddress};

use super::Verbs;
use super::keys::{Keys, Word};
use super::link::{Doorbell, Fragment, Link};
use crate::protocol::wire::{Direction, Hold, Loan, Progress, Release};
use crate::runtime::config::Settings;
use crate::{Memory, OpId};

const FRAGMENT: usize = 256 << 10;
/// Scattered memory in shorter pieces than this is cheaper to copy than to register.
const SHORTEST_PIECE: usize = 16 << 10;

/// What a link keeps for an operation.
pub(super) enum Held {
    Lent {
        _key: Arc<Registration>,
        word: Option<Word>,
        /// Whether the peer may be in mid-transfer when the memory is asked back.
        awaits_return: bool,
    },
    Borrowed(Transfer),
}

pub(super) struct Transfer {
    memory: Memory,
    /// The registration that covers all of it. Without one, each fragment has its own.
    key: Option<Arc<Registration>>,
    remote: RemoteAddress,
    /// For a pull: the lender's word, its token, and the word here that it is read into.
    check: Option<(RemoteAddress, u64, Word)>,
    /// How many bytes have been posted, and the number of the last request.
    posted: usize,
    last: u64,
    failed: bool,
}

impl Held {
    fn word(&self) -> Option<Word> {
        match self {
            Held::Lent { word, .. } => *word,
            Held::Borrowed(transfer) => transfer.check.map(|(.., word)| word),
        }
    }

    /// Makes a loan to read invalid, before its owner can change the memory.
    pub fn revoke(&self, keys: &Keys) {
        if let Held::Lent {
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

/// How transfers are cut up, and which of their registrations a test wants to fail.
pub(super) struct Pipeline {
    fragment: usize,
    window: usize,
    fail_every: u64,
    fragments: u64,
    loans: u64,
}

impl Pipeline {
    pub fn new(settings: &Settings) -> Pipeline {
        Pipeline {
            fragment: settings.chunk.unwrap_or(FRAGMENT),
            window: settings.transfer_window,
            fail_every: settings.fail_registration_every.into(),
            fragments: 0,
            loans: 0,
        }
    }

    fn fails_fragment(&mut self) -> bool {
        self.fragments += 1;
        self.fragments.is_multiple_of(self.fail_every)
    }

    /// Half as often, so that some loans are made whatever the period, and borrowers fail too.
    fn fails_loan(&mut self) -> bool {
        self.loans += 1;
        self.loans.is_multiple_of(2 * self.fail_every)
    }
}

fn encode(data: RemoteAddress, word: RemoteAddress, token: u64) -> Loan {
    Loan([
        data.address,
        word.address,
        u64::from(data.key) << 32 | u64::from(word.key),
        token,
    ])
}

fn decode(Loan([data, word, keys, token]): Loan) -> (RemoteAddress, RemoteAddress, u64) {
    let place = |address, key| RemoteAddress {
        address,
        key: key as u32,
    };
    (place(data, keys >> 32), place(word, keys), token)
}

fn local_access(pulls: bool) -> Access {
    if pulls {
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
    pub fn lend(
        &mut self,
        slot: u32,
        op: OpId,
        memory: &Memory,
        direction: Direction,
    ) -> Option<Loan> {
        let (link, keys) = (self.links.open(slot)?, &mut self.keys);
        let all = memory
            .contiguous()
            .filter(|_| !self.pipeline.fails_loan())?;
        let pulled = direction == Direction::Pull;
        let access = if pulled {
            Access::REMOTE_READ
        } else {
            Access::REMOTE_WRITE
        };
        let key = keys
            .kept(memory, access)
            .or_else(|| keys.register(all, access))?;
        let data = key.remote(all.start, all.len)?;
        let word = if pulled {
            Some(keys.take_word()?)
        } else {
            None
        };
        let token = keys.new_token();
        word.inspect(|&word| keys.value(word).store(token, Ordering::Release));
        // A message is asked back only after the peer has had most of the grace to answer. A region
        // is asked back at once, and dropping its key under a read would cost the link.
        let awaits_return = !pulled || memory.is_in_region();
        link.held.insert(
            op,
            Held::Lent {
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

    pub fn borrow(
        &mut self,
        slot: u32,
        op: OpId,
        loan: Loan,
        memory: &Memory,
        len: usize,
        direction: Direction,
    ) -> bool {
        let Some(link) = self
            .links
            .open(slot)
            .filter(|_| !has_short_pieces(memory, len))
        else {
            return false;
        };
        let (remote, their_word, token) = decode(loan);
        let pulls = direction == Direction::Pull;
        let check = match pulls.then(|| self.keys.take_word()) {
            Some(None) => return false,
            word => word.flatten().map(|word| (their_word, token, word)),
        };
        let transfer = Transfer {
            memory: memory.part(0, len),
            key: self.keys.kept(memory, local_access(pulls)),
            remote,
            check,
            posted: 0,
            last: 0,
            failed: false,
        };
        link.held.insert(op, Held::Borrowed(transfer));
        true
    }

    pub fn advance(&mut self, slot: u32, op: OpId) -> Progress {
        // The protocol has been told of a lost link, and will end the operation.
        let Some(link) = self.links.open(slot) else {
            return Progress::Pending;
        };
        let Some(Held::Borrowed(mut transfer)) = link.held.remove(&op) else {
            return Progress::Failed;
        };
        transfer.fill_window(op, link, &mut self.bell, &mut self.keys, &mut self.pipeline);
        let progress = transfer.progress(link, &self.keys);
        match progress {
            Progress::Pending => drop(link.held.insert(op, Held::Borrowed(transfer))),
            _ => Held::Borrowed(transfer).end(&mut self.keys),
        }
        if let Err(error) = link.ring(&mut self.bell) {
            self.refused(slot, &error);
        }
        progress
    }

    pub fn release(&mut self, slot: u32, op: OpId, why: Release) -> Hold {
        let Some(link) = self
            .links
            .in_slot(slot)
            .find(|link| link.held.contains_key(&op))
        else {
            return Hold::Nobody;
        };
        let held = &link.held[&op];
        held.revoke(&self.keys);
        let busy = match held {
            Held::Lent { awaits_return, .. } => *awaits_return && !why.returned,
            Held::Borrowed(transfer) => transfer.last > link.finished,
        };
        if busy {
            return Hold::Device;
        }
        if let Some(held) = link.held.remove(&op) {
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
        link: &mut Link,
        bell: &mut Doorbell,
        keys: &mut Keys,
        pipeline: &mut Pipeline,
    ) {
        let mut flying = link
            .fragments
            .iter()
            .filter(|fragment| fragment.op == op)
            .count();
        while !self.failed
            && self.posted < self.memory.len()
            && flying < pipeline.window
            && link.takes_fragment()
        {
            let piece = self
                .memory
                .piece(self.posted)
                .first(pipeline.fragment.min(keys.largest_message()));
            let access = local_access(self.check.is_some());
            let key = (!pipeline.fails_fragment())
                .then(|| self.key.clone().or_else(|| keys.register(piece, access)))
                .flatten();
            let Some((segment, key)) =
                key.and_then(|key| Some((key.segment(piece.start, piece.len)?, key)))
            else {
                self.failed = true;
                return;
            };
            let remote = self.remote.offset(self.posted as u64);
            self.last = link.next_signalled(bell);
            match self.check {
                Some(_) => bell.chain.read(self.last, segment, remote).signalled(),
                None => bell.chain.write(self.last, segment, remote).signalled(),
            };
            link.fragments.push_back(Fragment {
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
                self.last = link.next_signalled(bell);
                bell.chain
                    .read(self.last, keys.segment(ours), theirs)
                    .fenced()
                    .signalled();
            }
        }
    }

    fn progress(&self, link: &Link, keys: &Keys) -> Progress {
        let is_stale = |(_, token, word)| keys.value(word).load(Ordering::Acquire) != token;
        if self.last > link.finished {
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
