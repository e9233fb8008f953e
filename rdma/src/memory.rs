//! Registered memory, and the references to it that work requests carry.

use std::ops::BitOr;

use ibverbs_sys::{ibv_access_flags, ibv_mr, ibv_sge};
use memmap2::{MmapOptions, MmapRaw};

use crate::library::Owned;
use crate::{Device, Error};

/// What a registration allows. The local device may always read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(u32);

impl Access {
    /// Only the source of sends and writes. Works on read-only pages.
    pub const LOCAL_READ: Self = Self(0);
    /// The destination of receives and reads.
    pub const LOCAL_WRITE: Self = Self(ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0);
    /// Peers that hold the key may read. Works on read-only pages.
    pub const REMOTE_READ: Self = Self(ibv_access_flags::IBV_ACCESS_REMOTE_READ.0);
    /// Peers that hold the key may write. Includes `LOCAL_WRITE`, as verbs requires.
    pub const REMOTE_WRITE: Self =
        Self(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0 | Self::LOCAL_WRITE.0);

    /// The device may place writes in any order, which some hosts need for full speed. A completion,
    /// or the answer to a later read, still shows that all have landed.
    pub const RELAXED: Self = Self(ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0);

    /// Whether this allows all that `other` does.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A range of registered local memory, under a key that is valid for all of it.
#[derive(Clone, Copy, Debug)]
pub struct Segment(pub(crate) ibv_sge);

impl Segment {
    /// No bytes, and so no registration.
    pub const EMPTY: Self = Self(ibv_sge {
        addr: 0,
        length: 0,
        lkey: 0,
    });
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The virtual address in the peer.
    pub address: u64,
    /// The key of the registration that covers it.
    pub key: u32,
}

impl RemoteAddress {
    /// The place `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self {
            address: self.address.wrapping_add(bytes),
            ..self
        }
    }
}

/// Pinned pages that the device may reach. Dropping it revokes the keys: once that returns,
/// neither the device nor a peer touches the memory through them.
#[derive(Debug)]
pub struct Registration {
    _region: Owned<ibv_mr>,
    device: Device,
    start: usize,
    len: usize,
    local_key: u32,
    remote_key: u32,
}

impl Registration {
    /// Registers `len` bytes at `start`.
    ///
    /// # Safety
    /// With `REMOTE_WRITE`, a peer that was given a [`RemoteAddress`] may change the bytes at any
    /// time, so no reference to those bytes may exist then. The range must not be put to another
    /// use until the registration is dropped.
    pub unsafe fn new(
        device: &Device,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self, Error> {
        let verbs = device.verbs();
        // SAFETY: the kernel checks the range, and the device outlives the region.
        let region = unsafe {
            let region = (verbs.ibv_reg_mr)(device.domain(), start.cast(), len, access.0 as i32);
            Owned::new("ibv_reg_mr", region, verbs.ibv_dereg_mr)
        };
        let region = region.map_err(|error| error.while_pinning("an RDMA buffer"))?;
        // SAFETY: the region is alive.
        let (local_key, remote_key) = unsafe { ((*region.as_ptr()).lkey, (*region.as_ptr()).rkey) };
        Ok(Self {
            _region: region,
            device: device.clone(),
            start: start.addr(),
            len,
            local_key,
            remote_key,
        })
    }

    /// The device that the keys belong to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether `len` bytes at `start` are all inside the registration.
    #[inline]
    pub fn covers(&self, start: *const u8, len: usize) -> bool {
        let offset = start.addr().wrapping_sub(self.start);
        offset <= self.len && len <= self.len - offset
    }

    /// Names a range for a local work request, if the registration covers it and it is under 4 GiB.
    #[inline]
    pub fn segment(&self, start: *const u8, len: usize) -> Option<Segment> {
        let length = u32::try_from(len).ok()?;
        let entry = ibv_sge {
            addr: start.expose_provenance() as u64,
            length,
            lkey: self.local_key,
        };
        self.covers(start, len).then_some(Segment(entry))
    }

    /// Names a range for a peer, if the registration covers it.
    pub fn remote(&self, start: *const u8, len: usize) -> Option<RemoteAddress> {
        let remote = RemoteAddress {
            address: start.addr() as u64,
            key: self.remote_key,
        };
        self.covers(start, len).then_some(remote)
    }
}

/// Zeroed pages of its own, with their registration.
#[derive(Debug)]
pub struct PinnedMemory {
    registration: Registration,
    pages: MmapRaw,
}

impl PinnedMemory {
    /// Maps and registers `len` bytes.
    pub fn new(device: &Device, len: usize, access: Access) -> Result<Self, Error> {
        let pages = MmapOptions::new().len(len).map_anon();
        let pages = MmapRaw::from(pages.map_err(|error| Error::call("mmap", error))?);
        // SAFETY: the pages outlive the registration, and are reached only through raw pointers.
        let registration = unsafe { Registration::new(device, pages.as_mut_ptr(), len, access)? };
        Ok(Self {
            registration,
            pages,
        })
    }

    /// The first byte. A range may be used while no posted request or peer can change it.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.pages.as_mut_ptr()
    }

    /// Names a range for a local work request.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[inline]
    pub fn segment(&self, offset: usize, len: usize) -> Segment {
        let segment = self
            .registration
            .segment(self.as_ptr().wrapping_add(offset), len);
        segment.expect("the segment lies inside the memory")
    }

    /// Names a range for a peer.
    ///
    /// # Panics
    /// If the range is out of bounds.
    pub fn remote(&self, offset: usize, len: usize) -> RemoteAddress {
        let remote = self
            .registration
            .remote(self.as_ptr().wrapping_add(offset), len);
        remote.expect("the range lies inside the memory")
    }
}
