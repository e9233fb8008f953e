//! How a peer names a region, and what it may do there.

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rights(pub(crate) u8);

impl Rights {
    /// What the owner needs for its own accesses.
    pub(crate) const NONE: Rights = Rights(0);
    /// Get, and atomic read.
    pub const READ: Rights = Rights(1);
    /// Put, and atomics that fetch nothing.
    pub const WRITE: Rights = Rights(2);
    /// Everything.
    pub const READ_WRITE: Rights = Rights(3);

    #[inline]
    pub(crate) fn allow(self, wanted: Rights) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// A peer's region, as sent to this side in a message or by other means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    pub(crate) key: u64,
    pub(crate) mappable: bool,
}

impl RemoteRegion {
    /// The length of [`RemoteRegion::to_bytes`].
    pub const LEN: usize = 9;

    /// The region that has this key.
    #[inline]
    pub fn from_key(key: u64) -> RemoteRegion {
        RemoteRegion {
            key,
            mappable: false,
        }
    }

    /// The region's key.
    pub fn key(self) -> u64 {
        self.key
    }

    /// A place in the region.
    #[inline]
    pub fn at(self, offset: u64) -> RemoteAddress {
        RemoteAddress {
            key: self.key,
            offset,
            mappable: self.mappable,
        }
    }

    /// The form in which to send it.
    pub fn to_bytes(self) -> [u8; RemoteRegion::LEN] {
        let mut bytes = [u8::from(self.mappable); RemoteRegion::LEN];
        bytes[..8].copy_from_slice(&self.key.to_le_bytes());
        bytes
    }

    /// Reads what [`RemoteRegion::to_bytes`] wrote.
    pub fn from_bytes(bytes: [u8; RemoteRegion::LEN]) -> RemoteRegion {
        let [key @ .., flags] = bytes;
        RemoteRegion {
            key: u64::from_le_bytes(key),
            mappable: flags & 1 != 0,
        }
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    pub(crate) key: u64,
    pub(crate) offset: u64,
    pub(crate) mappable: bool,
}
