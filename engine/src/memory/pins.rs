//! RDMA registrations, kept by the chunk or region that owns the memory.
//!
//! These end with their owner, so they need no watch on the address space, as those of `cache.rs` do.

use std::sync::{Arc, Mutex, Once, Weak};

use spinwire_rdma::{Access, Device, Error, Registration};

use super::{Piece, lock};
use crate::process::Global;

/// One registration for each device that has used the memory, or `None` once its owner is closed.
type Kept = Mutex<Option<Vec<Arc<Registration>>>>;

/// Every owner that has kept a registration, since the limit on locked memory is the process's.
static OWNERS: Global<Vec<Weak<dyn Evict>>> = Global::new();

/// Keeps registrations that it can do without.
pub(super) trait Evict: Send + Sync {
    fn evict(&self);
}

impl Evict for Kept {
    fn evict(&self) {
        lock(self).iter_mut().for_each(Vec::clear);
    }
}

/// Has `owner` asked to make room, for as long as it lives.
pub(super) fn enrol(owner: &Arc<impl Evict + 'static>) {
    let (mut owners, owner) = (OWNERS.lock(), Arc::downgrade(owner) as Weak<dyn Evict>);
    if owners.len() == owners.capacity() {
        owners.retain(|owner| owner.strong_count() > 0);
    }
    owners.push(owner);
}

#[derive(Debug)]
pub(crate) struct Pins(Arc<Kept>, Once);

impl Default for Pins {
    fn default() -> Pins {
        Pins(Arc::new(Mutex::new(Some(Vec::new()))), Once::new())
    }
}

impl Pins {
    /// Keeps nothing from now on. A registration in use ends with its last operation.
    pub(super) fn close(&self) {
        *lock(&self.0) = None;
    }

    /// Lets go of every kept registration in the process, to make room for another.
    pub fn evict_all() {
        let owners = OWNERS.lock().clone();
        (owners.iter().filter_map(Weak::upgrade)).for_each(|owner| owner.evict());
    }
}

/// The chunk or region that some memory is part of.
pub(crate) struct Home<'a> {
    pub(super) pins: &'a Pins,
    pub whole: Piece,
    pub access: Access,
}

impl Home<'_> {
    /// The registration of the whole on `device`. If none is kept, `register` makes it.
    pub fn registration(
        &self,
        device: &Device,
        register: impl FnOnce() -> Result<Registration, Error>,
    ) -> Result<Arc<Registration>, Error> {
        let find =
            |kept: &[Arc<Registration>]| kept.iter().find(|kept| kept.device() == device).cloned();
        if let Some(found) = lock(&self.pins.0).as_deref().and_then(find) {
            return Ok(found);
        }
        // With no lock held: it is slow, and may evict.
        let made = Arc::new(register()?);
        if let Some(kept) = lock(&self.pins.0)
            .as_mut()
            .filter(|kept| find(kept).is_none())
        {
            kept.push(made.clone());
        }
        self.pins.1.call_once(|| enrol(&self.pins.0));
        Ok(made)
    }
}

#[test]
fn a_forked_child_makes_room_though_its_parent_holds_the_list() {
    let (_held, mut status) = (OWNERS.lock(), -1);
    // SAFETY: the child only allocates, which glibc allows, and then exits with no clean-up.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(20);
                Pins::evict_all();
                libc::_exit(0)
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
}
