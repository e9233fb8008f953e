//! A look at this rank, in MPI's terms.
//!
//! It runs on the lookout's thread and takes no guard, since a rank that is stuck may hold that.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use spinwire::inspect::{self, Front, Matching, State, Terms, WindowLock};

use crate::host::{Communicator, Host, LockState, text_of};
use crate::tag;

struct Known {
    which: Communicator,
    about: inspect::Communicator,
    /// The ids of its groups for blocking collectives, and for the others.
    groups: [Option<u64>; 2],
}

pub struct Mpi {
    host: Host,
    /// By index. Open MPI frees none while it is here.
    communicators: Mutex<BTreeMap<u16, Known>>,
}

impl Mpi {
    pub fn new(host: Host) -> Mpi {
        Mpi {
            host,
            communicators: Mutex::default(),
        }
    }

    fn communicators(&self) -> MutexGuard<'_, BTreeMap<u16, Known>> {
        (self.communicators.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, comm: u16, which: Communicator, id: u64, rank: u32, size: u32) {
        let (mut about, groups) = (inspect::Communicator::default(), [None; 2]);
        (about.id, about.rank, about.size) = (id, rank, size);
        let known = Known {
            which,
            about,
            groups,
        };
        self.communicators().insert(comm, known);
    }

    pub fn add_group(&self, comm: u16, lane: u32, id: Option<u64>) {
        if let Some(known) = self.communicators().get_mut(&comm) {
            known.groups[usize::from(lane != 0)] = id;
        }
    }

    pub fn remove(&self, comm: u16) {
        self.communicators().remove(&comm);
    }

    pub fn clear(&self) {
        self.communicators().clear();
    }
}

impl Front for Mpi {
    fn terms(&self) -> Terms {
        Terms::Mpi
    }

    fn awaited(&self) -> Option<u64> {
        self.host.awaited()
    }

    fn translate(&self, state: &mut State) {
        let pending = state.operations.iter_mut().map(|it| &mut it.envelope);
        for it in pending.chain(&mut state.messages) {
            if it.space == Some(Matching::Tagged) {
                it.communicator = Some(tag::context_id(it.tag));
                (it.tag, it.ignore) = (u64::from(it.tag as u32), u64::from(it.ignore as u32));
            }
        }
        let windows = self.host.windows();
        let mut communicators = self.communicators();
        for known in communicators.values_mut() {
            (known.about.name, known.about.leader) = self.host.describe(known.which);
        }
        for window in windows {
            let Some(Known { about, .. }) = communicators.get_mut(&window.comm) else {
                continue;
            };
            (about.name, about.is_window) = (text_of(&window.name), true);
            if window.state == LockState::None {
                state.steps = state.steps.wrapping_add(window.waits.into());
                continue;
            }
            let mut lock = WindowLock::default();
            (lock.window, lock.target) = (about.id, u32::try_from(window.target).ok());
            (lock.is_exclusive, lock.is_held) =
                (window.is_exclusive, window.state == LockState::Held);
            state.locks.push(lock);
        }
        let owners = communicators.values().flat_map(|known| {
            let lanes = known.groups.iter().zip([true, false]);
            lanes.filter_map(|(&id, blocks)| Some((id?, (Some(known.about.id), blocks))))
        });
        let owners = BTreeMap::from_iter(owners);
        for group in &mut state.groups {
            (group.communicator, group.blocks) = owners.get(&group.id).copied().unwrap_or_default();
        }
        state.communicators = communicators.values().map(|it| it.about.clone()).collect();
    }
}
