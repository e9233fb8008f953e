//! An endpoint's use of io_uring: one system call a turn does every socket's sends and receives, and
//! its epoll set is known to be quiet with none.
//!
//! It borrows the ring of whichever thread polls it, and leaves only a bell there between turns.

use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::driver::Transfer;
use super::ring::{Bell, Ring};

thread_local! {
    /// An error is kept, so that a thread which cannot have a ring does not ask in every turn.
    static RING: RefCell<Option<io::Result<Ring>>> = const { RefCell::new(None) };
}

/// On a thread that can have no ring, each method does nothing and says so.
#[derive(Default)]
pub(super) struct Uring {
    /// The id of the ring that it used last, and its bell there.
    current: (u64, Arc<Bell>),
    /// The same for other threads' rings.
    others: Vec<(u64, Arc<Bell>)>,
}

impl Uring {
    pub fn new() -> io::Result<Uring> {
        let probe = |slot: &RefCell<_>| {
            let slot: &mut Option<io::Result<Ring>> = &mut slot.borrow_mut();
            slot.take_if(|made| made.is_err());
            match own_ring(slot) {
                Ok(ring) => ring.check(),
                Err(error) => Err(io::Error::from_raw_os_error(crate::types::errno(error))),
            }
        };
        RING.try_with(probe).map_err(io::Error::other)??;
        Ok(Uring::default())
    }

    /// Whether the epoll set may have become readable since the last [`Uring::reset`].
    #[inline(always)]
    pub fn may_have_rung(&mut self) -> Option<bool> {
        // Every turn asks, so the usual case is kept small enough to be inlined.
        let (id, bell) = &self.current;
        let look =
            |slot: &RefCell<Option<io::Result<Ring>>>| match slot.try_borrow_mut().as_deref_mut() {
                Ok(Some(Ok(ring))) if ring.id == *id => Some(ring.may_have_rung(bell)),
                _ => None,
            };
        (RING.try_with(look).ok()?).or_else(|| self.may_have_rung_elsewhere())
    }

    #[cold]
    fn may_have_rung_elsewhere(&mut self) -> Option<bool> {
        self.with_ring(|ring, bell| ring.may_have_rung(bell))
    }

    /// Returns whether it made a system call.
    pub fn reset(&mut self, set: BorrowedFd<'_>) -> bool {
        self.with_ring(|ring, bell| ring.reset(bell, set)) == Some(true)
    }

    /// # Safety
    /// As for [`Driver::exchange`](super::driver::Driver::exchange).
    #[inline]
    pub unsafe fn exchange(&mut self, transfers: &mut [Transfer]) -> bool {
        // SAFETY: the contract is the same.
        self.with_ring(|ring, _| unsafe { ring.exchange(transfers) })
            .is_some()
    }

    #[inline(always)]
    fn with_ring<R>(&mut self, action: impl FnOnce(&mut Ring, &Arc<Bell>) -> R) -> Option<R> {
        let borrow = |slot: &RefCell<_>| {
            let slot = &mut *slot.borrow_mut();
            let ring = match slot {
                Some(io::Result::<Ring>::Ok(ring)) if ring.id == self.current.0 => ring,
                _ => self.change_rings(slot)?,
            };
            Some(action(ring, &self.current.1))
        };
        RING.try_with(borrow).ok()?
    }

    #[cold]
    fn change_rings<'a>(&mut self, slot: &'a mut Option<io::Result<Ring>>) -> Option<&'a mut Ring> {
        let ring = own_ring(slot).as_mut().ok()?;
        let known = self.others.iter().position(|(id, _)| *id == ring.id);
        let next = known.map_or_else(
            || (ring.id, Arc::default()),
            |at| self.others.swap_remove(at),
        );
        self.others.push(std::mem::replace(&mut self.current, next));
        // A ring that has let go of its bell may have ended with its thread.
        self.others.retain(|(_, bell)| Arc::strong_count(bell) > 1);
        Some(ring)
    }
}

fn own_ring(slot: &mut Option<io::Result<Ring>>) -> &mut io::Result<Ring> {
    slot.take_if(|made| {
        made.as_ref()
            .is_ok_and(|ring| ring.process != std::process::id())
    });
    slot.get_or_insert_with(Ring::new)
}
