//! A region's loans: the peers that reach it through the RDMA device, with no word to this side.
//!
//! Each borrower reads a flag here with every access, and starts none unless it has lately seen the
//! flag up. Closing the region lowers the flags and recalls the loans. One that is not returned runs
//! out, and the end of its registration then stops the device for certain.
//!
//! Many regions serve one transfer. So a borrower sets a mark here before its first read of the flag,
//! and a loan that is unmarked once its flag is down ends at once.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use spinwire_rdma::{PinnedMemory, Registration, RemoteAddress, Segment};

use super::{RegionState, lock};
use crate::bell::Bell;

/// One registered word, which a device may read or write at any time.
#[derive(Clone, Debug)]
pub(crate) struct Word {
    page: Arc<PinnedMemory>,
    offset: usize,
}

impl Word {
    /// The words in the first `len` bytes of `page`.
    pub fn all_in(page: PinnedMemory, len: usize) -> impl Iterator<Item = Word> {
        let page = Arc::new(page);
        // It panics unless the page is that long.
        page.segment(0, len);
        (0..len / 8).map(move |at| Word {
            page: page.clone(),
            offset: 8 * at,
        })
    }

    fn value(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned and inside the page, and this process uses it only atomically.
        unsafe { AtomicU64::from_ptr(self.page.as_ptr().add(self.offset).cast()) }
    }

    /// The device sees it before this thread stores or loads anything more.
    pub fn set(&self, value: u64) {
        self.value().store(value, Ordering::Relaxed);
        spinwire_rdma::order_stores_for_device();
    }

    /// What the device has left in it.
    pub fn get(&self) -> u64 {
        spinwire_rdma::order_loads_from_device();
        self.value().load(Ordering::Relaxed)
    }

    pub fn segment(&self) -> Segment {
        self.page.segment(self.offset, 8)
    }

    pub fn remote(&self) -> RemoteAddress {
        self.page.remote(self.offset, 8)
    }
}

/// Names a loan to the endpoint that made it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoanId {
    pub slot: u32,
    pub key: u64,
    /// What its flag holds while it is up. No two loans have the same.
    pub token: u64,
}

/// Where any thread that closes a region leaves word for an endpoint.
#[derive(Debug)]
pub(crate) struct Recalls {
    loans: Mutex<Vec<LoanId>>,
    has_any: AtomicBool,
    bell: Arc<Bell>,
}

impl Recalls {
    pub fn new(bell: Arc<Bell>) -> Recalls {
        Recalls {
            loans: Mutex::default(),
            has_any: AtomicBool::new(false),
            bell,
        }
    }

    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    pub fn take(&self) -> Vec<LoanId> {
        let mut loans = lock(&self.loans);
        self.has_any.store(false, Ordering::Relaxed);
        std::mem::take(&mut loans)
    }

    fn add(&self, id: LoanId) {
        let mut loans = lock(&self.loans);
        loans.push(id);
        self.has_any.store(true, Ordering::Release);
        self.bell.ring();
    }
}

/// What a region keeps of a loan.
#[derive(Debug)]
pub(crate) struct Terms {
    pub id: LoanId,
    pub _registration: Arc<Registration>,
    pub flag: Word,
    pub mark: Word,
    /// How long it may last once the region is closed.
    pub notice: Duration,
    pub recalls: Arc<Recalls>,
}

#[derive(Debug, Default)]
pub(super) struct Loans(Mutex<Book>);

#[derive(Debug, Default)]
struct Book {
    by_token: HashMap<u64, Terms>,
    /// Once the region is closed, when the last loan runs out.
    ends_at: Option<Instant>,
    is_closed: bool,
}

impl Loans {
    pub fn recall(&self) {
        let mut book = lock(&self.0);
        if std::mem::replace(&mut book.is_closed, true) {
            return;
        }
        book.by_token.retain(|_, terms| {
            terms.flag.set(0);
            terms.recalls.add(terms.id);
            terms.mark.get() != 0
        });
        let notice = book.by_token.values().map(|terms| terms.notice).max();
        book.ends_at = notice.map(|notice| Instant::now() + notice);
    }

    /// Ends them with no notice. An access that is on its way then breaks its link.
    pub fn cut(&self) {
        lock(&self.0).by_token.clear();
    }

    /// Whether no device can reach the region through a loan.
    pub fn have_ended(&self) -> bool {
        let mut book = lock(&self.0);
        if book.ends_at.is_some_and(|end| end <= Instant::now()) {
            book.by_token.clear();
        }
        book.by_token.is_empty()
    }
}

/// What the lending endpoint keeps. It holds the memory, and dropping it ends the loan.
pub(crate) struct Loan {
    region: Arc<RegionState>,
    pub token: u64,
    pub flag: Word,
    pub mark: Word,
}

impl Loan {
    /// `None` if the region has been closed.
    pub(super) fn new(region: &Arc<RegionState>, terms: Terms) -> Option<Loan> {
        let mut book = Some(lock(&region.loans.0)).filter(|book| !book.is_closed)?;
        let (token, flag, mark) = (terms.id.token, terms.flag.clone(), terms.mark.clone());
        mark.set(0);
        flag.set(token);
        book.by_token.insert(token, terms);
        Some(Loan {
            region: region.clone(),
            token,
            flag,
            mark,
        })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.flag.set(0);
        lock(&self.region.loans.0).by_token.remove(&self.token);
        self.region.free_idle_pages();
    }
}
