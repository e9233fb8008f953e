//! One region: its bounds and rights, and the count of accesses that keeps its memory alive.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::attached::Attached;
use super::racy::Cells;
use super::{Memory, SegmentName, SharedPages, lock};
use crate::{Error, Rights};

/// Set in `RegionState::accesses` once the region is closed.
const CLOSED: usize = 1 << (usize::BITS - 1);

#[derive(Debug)]
pub(crate) enum Backing {
    Given(Memory),
    Shared(SharedPages),
    /// Whatever is attached, anywhere in the address space.
    Dynamic,
}

#[derive(Debug)]
pub(crate) struct RegionState {
    pub key: u64,
    rights: Rights,
    /// All of the backing. It is followed only while `accesses` counts the follower.
    view: Memory,
    /// How many accesses are in flight, and [`CLOSED`].
    accesses: AtomicUsize,
    name: Option<SegmentName>,
    /// Only these parts of the view may be entered, if it is dynamic.
    attached: Option<Mutex<Attached>>,
    /// Whether its owner has promised that nothing races with an atomic.
    serial: AtomicBool,
    #[cfg(feature = "verbs")]
    pins: super::Pins,
    #[cfg(feature = "verbs")]
    pub(super) loans: super::loans::Loans,
    backing: Mutex<Option<Backing>>,
}

/// Keeps a region's memory alive, and its deregistration waiting.
pub(super) struct Access(Arc<RegionState>);

impl RegionState {
    pub fn new(key: u64, rights: Rights, backing: Backing) -> RegionState {
        let (view, name) = match &backing {
            Backing::Given(memory) => (memory.part(0, memory.len()), None),
            Backing::Shared(pages) => (pages.view(), Some(pages.name())),
            // SAFETY: it only gives the bounds, and `enter` never follows it.
            Backing::Dynamic => (
                unsafe { Memory::from_raw(std::ptr::null_mut(), usize::MAX) },
                None,
            ),
        };
        RegionState {
            key,
            rights,
            view,
            accesses: AtomicUsize::new(0),
            name,
            attached: matches!(backing, Backing::Dynamic).then(Mutex::default),
            serial: AtomicBool::new(false),
            #[cfg(feature = "verbs")]
            pins: super::Pins::default(),
            #[cfg(feature = "verbs")]
            loans: Default::default(),
            backing: Mutex::new(Some(backing)),
        }
    }

    pub fn len(&self) -> usize {
        self.view.len()
    }

    pub fn is_shared(&self) -> bool {
        self.name.is_some()
    }

    pub fn is_contiguous(&self) -> bool {
        self.view.contiguous().is_some()
    }

    /// How a peer on this host maps it.
    pub fn name(&self) -> Option<SegmentName> {
        self.name
    }

    pub(super) fn attached(&self) -> Option<MutexGuard<'_, Attached>> {
        self.attached.as_ref().map(lock)
    }

    pub(super) fn make_serial(&self) {
        self.serial.store(true, Ordering::Relaxed);
    }

    #[inline(never)]
    fn is_attached(&self, offset: u64, len: u64) -> bool {
        (self.attached()).is_some_and(|it| it.covers(offset as usize, (offset + len) as usize))
    }

    /// A range of the region, once its bounds and rights are checked.
    #[inline]
    pub fn enter(self: &Arc<Self>, offset: u64, len: u64, wanted: Rights) -> Result<Memory, Error> {
        if !self.rights.allow(wanted) {
            return Err(Error::AccessDenied);
        }
        if offset
            .checked_add(len)
            .is_none_or(|end| end > self.len() as u64)
            || self.attached.is_some() && !self.is_attached(offset, len)
        {
            return Err(Error::OutOfBounds);
        }
        let join = |count| (count & CLOSED == 0).then_some(count + 1);
        self.accesses
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, join)
            .map_err(|_| Error::RegionClosed)?;
        let (offset, len, access) = (offset as usize, len as usize, Access(self.clone()));
        if self.attached.is_some() {
            // SAFETY: the range is attached, which exposed its provenance.
            let part =
                unsafe { Memory::from_raw(std::ptr::with_exposed_provenance_mut(offset), len) };
            return Ok(part.part_kept_by(0, len, access));
        }
        Ok(self.view.part_kept_by(offset, len, access))
    }

    pub fn close(&self) {
        self.accesses.fetch_or(CLOSED, Ordering::AcqRel);
        #[cfg(feature = "verbs")]
        {
            self.pins.close();
            self.loans.recall();
        }
        if let Some(Backing::Shared(pages)) = &*lock(&self.backing) {
            pages.close();
        }
        self.free_idle_pages();
    }

    /// The table drops its reference only epochs later, too late for a descriptor.
    pub(super) fn free_idle_pages(&self) {
        lock(&self.backing).take_if(|it| matches!(it, Backing::Shared(_)) && self.is_idle());
    }

    /// Nobody will wait for this closed region, so raw memory may be freed at any moment.
    pub(super) fn abandon(&self) {
        #[cfg(feature = "verbs")]
        if matches!(&*lock(&self.backing), Some(Backing::Given(memory)) if memory.is_raw()) {
            self.loans.cut();
        }
    }

    /// Whether it is closed and no access is in flight. Once true it stays true.
    pub fn is_idle(&self) -> bool {
        let is_idle = self.accesses.load(Ordering::Acquire) == CLOSED;
        #[cfg(feature = "verbs")]
        let is_idle = is_idle && self.loans.have_ended();
        is_idle
    }

    pub fn take_memory(&self) -> Option<Memory> {
        match lock(&self.backing).take_if(|_| self.is_idle())? {
            Backing::Given(memory) => Some(memory),
            Backing::Shared(_) | Backing::Dynamic => None,
        }
    }
}

impl Access {
    #[inline(always)]
    pub fn cells(&self) -> Cells {
        Cells(self.0.view.whole())
    }

    #[cfg(feature = "verbs")]
    pub fn home(&self) -> Option<super::pins::Home<'_>> {
        use spinwire_rdma::Access;
        let grant = |right, access| {
            if self.0.rights.allow(right) {
                access
            } else {
                Access::LOCAL_READ
            }
        };
        Some(super::pins::Home {
            pins: &self.0.pins,
            // Nothing can pin the whole address space, so each transfer pins its own part.
            whole: (self.0.view.contiguous()).filter(|all| isize::try_from(all.len).is_ok())?,
            access: grant(Rights::READ, Access::REMOTE_READ)
                | grant(Rights::WRITE, Access::REMOTE_WRITE),
        })
    }

    #[cfg(feature = "verbs")]
    pub fn lend(&self, terms: super::loans::Terms) -> Option<super::loans::Loan> {
        super::loans::Loan::new(&self.0, terms)
    }

    pub fn can_be_leaked(&self) -> bool {
        match &*lock(&self.0.backing) {
            Some(Backing::Given(memory)) => !memory.is_raw(),
            Some(Backing::Dynamic) => false,
            Some(Backing::Shared(_)) | None => true,
        }
    }

    #[inline(always)]
    pub fn is_serial(&self) -> bool {
        self.0.serial.load(Ordering::Relaxed)
    }

    pub fn is_revoked(&self) -> bool {
        self.0.accesses.load(Ordering::Relaxed) & CLOSED != 0
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        self.0.accesses.fetch_sub(1, Ordering::Release);
    }
}
