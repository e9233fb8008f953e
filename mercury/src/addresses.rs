//! NA's addresses: one counted entry for each peer.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use spinwire::{Address, Attended, Peer};

use crate::abi::Status;
use crate::status::Result;

/// With fewer entries than this, none is worth freeing.
const FEWEST_SWEPT: usize = 64;

/// An `na_addr_t`. Each reference that NA holds is a count of its `Arc`.
pub struct Addr {
    pub peer: Peer,
    /// A peer that called unasked sends this ahead of its first message.
    address: OnceLock<Address>,
    /// Whether this side has done the same.
    is_introduced: AtomicBool,
}

impl Addr {
    pub fn address(&self) -> Result<&Address> {
        self.address.get().ok_or(Status::AddressNotAvailable)
    }

    pub fn learn(&self, address: Address) {
        self.address.get_or_init(|| address);
    }

    /// Whether the peer has yet to be sent this side's address. The caller then sends it.
    #[inline]
    pub fn needs_introduction(&self) -> bool {
        !self.is_introduced.load(Relaxed) && !self.is_introduced.swap(true, Relaxed)
    }
}

#[derive(Default)]
pub struct Addresses {
    entries: HashMap<Peer, Arc<Addr>>,
    /// How many were left by the last sweep.
    kept: usize,
}

impl Addresses {
    #[inline]
    pub fn of(&mut self, peer: Peer) -> Arc<Addr> {
        let new = || {
            Arc::new(Addr {
                peer,
                address: OnceLock::new(),
                is_introduced: AtomicBool::new(false),
            })
        };
        self.entries.entry(peer).or_insert_with(new).clone()
    }

    /// Whoever answers for `peer` next may not know this side.
    pub fn note_loss(&mut self, peer: Peer) {
        if let Some(entry) = self.entries.get(&peer) {
            entry.is_introduced.store(false, Relaxed);
        }
    }

    /// Frees the peers that have no reference and no link, each time that the table has doubled.
    #[inline]
    pub fn tidy(&mut self, attended: &mut Attended) {
        if self.entries.len() >= FEWEST_SWEPT.max(2 * self.kept) {
            self.sweep(attended);
        }
    }

    #[cold]
    fn sweep(&mut self, attended: &mut Attended) {
        self.entries.retain(|&peer, entry| {
            let is_kept = Arc::strong_count(entry) > 1 || attended.transport_to(peer).is_some();
            if !is_kept {
                // The engine may have freed it already.
                let _ = attended.as_mut().forget(peer);
            }
            is_kept
        });
        self.kept = self.entries.len();
    }
}
