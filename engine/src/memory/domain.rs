//! Memory that peers read and write, and the domain that holds it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::{Backing, RegionState, RegionTable, SharedPages};
use crate::{Buffer, Error, Memory, Pool, RemoteRegion, Rights};

/// What threads share: regions, and a pool of buffers. Clones are the same domain.
///
/// A peer reaches a region through any endpoint that was opened in its domain.
#[derive(Clone, Debug, Default)]
pub struct Domain {
    pub(crate) regions: Arc<RegionTable>,
    pool: Pool,
}

impl Domain {
    /// A domain with no regions.
    pub fn new() -> Domain {
        Domain::default()
    }

    /// The domain's pool of buffers.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Makes a zeroed region. Peers on this host reach it with plain loads and stores, so their
    /// puts and gets need no polling here. It takes one descriptor.
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region, Error> {
        let pages = SharedPages::create(len, rights)?;
        Ok(self.insert(Backing::Shared(pages), rights, random_key()?)?)
    }

    /// Opens existing memory to peers, under a random key. The memory must be one range.
    /// On failure it is handed back.
    pub fn register(
        &self,
        memory: impl Into<Memory>,
        rights: Rights,
    ) -> Result<Region, Unregistered> {
        let memory = memory.into();
        match random_key() {
            Ok(key) => self.register_with_key(memory, rights, key),
            Err(error) => Err(Unregistered { error, memory }),
        }
    }

    /// [Registers](Domain::register) under a key of the caller's choice.
    pub fn register_with_key(
        &self,
        memory: impl Into<Memory>,
        rights: Rights,
        key: u64,
    ) -> Result<Region, Unregistered> {
        self.insert(Backing::Given(memory.into()), rights, key)
    }

    /// Makes a region that holds only what is [attached](Region::attach) to it. An offset in it is
    /// an address in this process.
    pub fn register_dynamic(&self, rights: Rights) -> Result<Region, Error> {
        Ok(self.insert(Backing::Dynamic, rights, random_key()?)?)
    }

    fn insert(&self, backing: Backing, rights: Rights, key: u64) -> Result<Region, Unregistered> {
        let state = Arc::new(RegionState::new(key, rights, backing));
        if let Err(error) = self.regions.insert(state.clone()) {
            state.close();
            let memory = state.take_memory().unwrap_or_else(Memory::empty);
            return Err(Unregistered { error, memory });
        }
        Ok(Region {
            state,
            table: self.regions.clone(),
            is_awaited: false,
        })
    }
}

fn random_key() -> Result<u64, Error> {
    getrandom::u64().map_err(|error| Error::System(error.raw_os_error().unwrap_or(libc::EIO)))
}

/// Memory that could not be registered, handed back untouched.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Unregistered {
    /// Why it was not registered.
    pub error: Error,
    /// The memory, ready to be registered again.
    pub memory: Memory,
}

impl Unregistered {
    /// The buffer, if the memory was one.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.memory.into_buffer()
    }
}

impl From<Unregistered> for Error {
    fn from(unregistered: Unregistered) -> Error {
        unregistered.error
    }
}

/// Memory that peers can reach by its key. Dropping it deregisters it.
///
/// Peers may write it at any time, so it offers copying and atomic access, never a plain slice.
#[derive(Debug)]
pub struct Region {
    state: Arc<RegionState>,
    table: Arc<RegionTable>,
    /// Whether it has been given a [`Deregistration`].
    is_awaited: bool,
}

impl Region {
    /// What a peer needs in order to reach this region.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion {
            key: self.state.key,
            mappable: self.state.is_shared(),
        }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.state.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies bytes out of the region.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.state
            .enter(offset as u64, into.len() as u64, Rights::NONE)?
            .read(0, into);
        Ok(())
    }

    /// Copies bytes into the region.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.state
            .enter(offset as u64, bytes.len() as u64, Rights::NONE)?
            .write(0, bytes);
        Ok(())
    }

    /// Runs `access` on the word at `offset`. It is atomic with respect to peers' 64-bit atomics.
    pub fn with_atomic<R>(
        &self,
        offset: usize,
        access: impl FnOnce(&AtomicU64) -> R,
    ) -> Result<R, Error> {
        let memory = self.state.enter(offset as u64, 8, Rights::NONE)?;
        memory.as_atomic().map(access).ok_or(Error::Misaligned)
    }

    /// Opens a range to peers. It returns false, and does nothing, unless the region is
    /// [dynamic](Domain::register_dynamic).
    ///
    /// # Safety
    /// The range, and the aligned words that hold its ends, must stay valid to read and write until it
    /// has been detached and no access to it is in flight, or until deregistration is done.
    pub unsafe fn attach(&self, start: *mut u8, len: usize) -> bool {
        let attached = self.state.attached();
        attached
            .map(|mut it| it.add(start.expose_provenance(), len))
            .is_some()
    }

    /// Refuses new access to the range that was attached at `start`. False if there is none.
    pub fn detach(&self, start: *const u8) -> bool {
        (self.state.attached()).is_some_and(|mut it| it.remove(start.addr()))
    }

    /// Has the atomics on this region applied with plain vector instructions, which is many times
    /// faster for an array. Each is then atomic as a whole, with respect to the other atomics.
    ///
    /// # Safety
    /// Only one endpoint may serve the region, and nothing else may touch the elements of an atomic
    /// while it is applied.
    pub unsafe fn serialize_atomics(&self) {
        self.state.make_serial();
    }

    /// Refuses new access, and starts waiting for the access in flight.
    pub fn deregister(mut self) -> Deregistration {
        self.is_awaited = true;
        Deregistration(self.state.clone())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.table.remove(&self.state);
        self.state.close();
        if !self.is_awaited {
            self.state.abandon();
        }
    }
}

/// A region that is closed, but that a transfer may still be touching.
///
/// Such a transfer is stopped by the endpoint that serves it, so keep the domain's endpoints
/// polled until this is done. If it is dropped earlier, a buffer is freed when the transfer stops.
#[derive(Debug)]
pub struct Deregistration(Arc<RegionState>);

impl Deregistration {
    /// Whether nothing will touch the memory again.
    pub fn is_done(&self) -> bool {
        self.0.is_idle()
    }

    /// Once [done](Deregistration::is_done), gives back the buffer that was registered, if any.
    pub fn finish(self) -> Result<Option<Buffer>, Deregistration> {
        if self.is_done() {
            Ok(self.0.take_memory().and_then(Memory::into_buffer))
        } else {
            Err(self)
        }
    }
}
