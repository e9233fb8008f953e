//! Sharing out an endpoint's room for unexpected data, so that all its peers' credit stays within one cap.
//!
//! A peer's share is its *window*. Credit that has been granted cannot be called back, so a window shrinks only
//! as its peer sends. Half of the room therefore goes in *bases*, which each peer gets as it links, and which
//! are smaller the more peers there are. The other half is lent to peers that use their windows, and none
//! gets more than a fraction of what the others have left of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Credit;

/// The nth peer's base is the room divided by n times this. Those of 4,000 peers fit in half of it.
const BASE_DIVISOR: u64 = 16;
const LOAN_DIVISOR: u64 = 8;

/// What an endpoint's windows have in common. One thread at a time uses it.
#[derive(Debug)]
pub struct Room {
    /// The caps for one peer.
    each: Credit,
    total: u64,
    linked: AtomicU64,
    bases: AtomicU64,
    loans: AtomicU64,
}

impl Room {
    pub fn new(each: Credit, total: u64) -> Arc<Room> {
        let [linked, bases, loans] = Default::default();
        Arc::new(Room {
            each,
            total,
            linked,
            bases,
            loans,
        })
    }

    pub fn headers(&self) -> u64 {
        self.each.headers
    }
}

#[derive(Debug)]
pub struct Window {
    room: Arc<Room>,
    is_open: bool,
    base: u64,
    loan: u64,
}

impl Window {
    pub fn new(room: &Arc<Room>) -> Window {
        Window {
            room: room.clone(),
            is_open: false,
            base: 0,
            loan: 0,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.base + self.loan
    }

    /// The cap for one peer.
    pub fn most(&self) -> u64 {
        self.room.each.bytes
    }

    /// Its peer has linked. Returns by how much it has grown.
    pub fn open(&mut self) -> u64 {
        self.close();
        self.is_open = true;
        let room = &self.room;
        let place = room.linked.fetch_add(1, Relaxed) + 1;
        let base = (room.total / (BASE_DIVISOR * place)).min(room.each.bytes - self.loan);
        let more = (base.saturating_sub(self.base)).min(room.total / 2 - room.bases.load(Relaxed));
        room.bases.fetch_add(more, Relaxed);
        self.base += more;
        more
    }

    pub fn close(&mut self) {
        if std::mem::take(&mut self.is_open) {
            self.room.linked.fetch_sub(1, Relaxed);
        }
    }

    /// The most that it should have now.
    pub fn ceiling(&self) -> u64 {
        let room = &self.room;
        let left = room.total / 2 - (room.loans.load(Relaxed) - self.loan);
        match self.is_open {
            true => room.each.bytes.min(self.base + left / LOAN_DIVISOR),
            false => 0,
        }
    }

    /// It must stay within its ceiling.
    pub fn grow(&mut self, bytes: u64) {
        self.loan += bytes;
        self.room.loans.fetch_add(bytes, Relaxed);
    }

    pub fn shrink(&mut self, bytes: u64) {
        let loan = bytes.min(self.loan);
        (self.loan, self.base) = (self.loan - loan, self.base - (bytes - loan));
        self.room.loans.fetch_sub(loan, Relaxed);
        self.room.bases.fetch_sub(bytes - loan, Relaxed);
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.close();
        self.shrink(self.bytes());
    }
}
