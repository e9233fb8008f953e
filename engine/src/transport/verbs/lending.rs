//! Lending regions to peers, and taking them back. `borrowing.rs` is the other side.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spinwire_rdma::Access;

use super::nic::Nic;
use super::notes::{Grant, Lease, Note};
use crate::Rights;
use crate::bell::Bell;
use crate::memory::RegionTable;
use crate::memory::loans::{Loan, LoanId, Recalls, Terms};

pub(super) struct Lender {
    regions: Arc<RegionTable>,
    pub recalls: Arc<Recalls>,
    /// How long a closed region waits for a peer that does not answer.
    notice: Duration,
    /// The loans that have been recalled, and when each runs out.
    recalled: VecDeque<(Instant, LoanId)>,
}

impl Lender {
    pub fn new(regions: Arc<RegionTable>, bell: Arc<Bell>, cancel_grace: Duration) -> Lender {
        Lender {
            regions,
            recalls: Arc::new(Recalls::new(bell)),
            notice: cancel_grace / 8,
            recalled: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        self.recalled.front().map(|it| it.0)
    }
}

impl Nic {
    pub(super) fn on_note(&mut self, slot: u32, note: Note) {
        let Some(lane) = self.lanes.open(slot) else {
            return;
        };
        match note {
            Note::Rail(note) => return self.rail_notes.push_back((slot, note)),
            Note::Ask(key) => return self.on_ask(slot, key),
            Note::Return(key, token) => return self.end_loan(LoanId { slot, key, token }),
            Note::Answer(key, lease) => lane.borrowings.on_answer(key, lease),
            Note::Recall(key, token) => lane.borrowings.on_recall(key, token, &mut lane.notes),
        }
        lane.enlist(&mut self.senders);
    }

    fn on_ask(&mut self, slot: u32, key: u64) {
        let (loan, lease) = self.lend(slot, key).unzip();
        let lane = self.lanes.open(slot).expect("it has just asked");
        if let Some(old) = loan.and_then(|loan| lane.loans.insert(key, loan)) {
            self.keys.end_loan(old);
        }
        lane.notes.push_back(Note::Answer(key, lease));
        lane.enlist(&mut self.senders);
    }

    /// A dynamic region cannot be lent, nor one that cannot be pinned whole.
    fn lend(&mut self, slot: u32, key: u64) -> Option<(Loan, Lease)> {
        let memory = self.lender.regions.enter_whole(key, Rights::NONE)?;
        let home = memory.home().filter(|home| home.whole.len > 0)?;
        let registration = self.keys.kept(&memory, Access::LOCAL_READ)?;
        let ((flag, mark), token) = (self.keys.take_loan_words()?, self.keys.new_token());
        let right = |access, right: Rights| right.0 * u8::from(home.access.contains(access));
        let lease = Lease {
            grant: Grant {
                data: registration.remote(home.whole.start, home.whole.len)?,
                flag: flag.remote(),
                token,
            },
            mark: mark.remote(),
            len: home.whole.len as u64,
            rights: Rights(
                right(Access::REMOTE_READ, Rights::READ)
                    | right(Access::REMOTE_WRITE, Rights::WRITE),
            ),
            // The rest of the notice is for the accesses that start within the term to arrive.
            term: self.lender.notice / 4,
        };
        let loan = memory.lend(Terms {
            id: LoanId { slot, key, token },
            _registration: registration,
            flag: flag.clone(),
            mark: mark.clone(),
            notice: self.lender.notice,
            recalls: self.lender.recalls.clone(),
        });
        if loan.is_none() {
            self.keys.give_loan_words(flag, mark);
        }
        Some((loan?, lease))
    }

    fn end_loan(&mut self, LoanId { slot, key, token }: LoanId) {
        if let Some(lane) = self.lanes.get(slot)
            && lane.loans.get(&key).is_some_and(|loan| loan.token == token)
            && let Some(loan) = lane.loans.remove(&key)
        {
            self.keys.end_loan(loan);
        }
    }

    /// Tells the borrowers of regions that have been closed, and ends the loans that have run out.
    #[cold]
    pub(super) fn recall_loans(&mut self) {
        let now = Instant::now();
        for id in self.lender.recalls.take() {
            if let Some(lane) = self.lanes.open(id.slot) {
                lane.notes.push_back(Note::Recall(id.key, id.token));
                lane.enlist(&mut self.senders);
            }
            (self.lender.recalled).push_back((now + self.lender.notice, id));
        }
        while let Some((_, id)) = self.lender.recalled.pop_front_if(|it| it.0 <= now) {
            self.end_loan(id);
        }
    }
}
