//! A queue pair's address, and the form in which it travels.

use std::net::Ipv6Addr;

use crate::{Error, Gid, GidKind};

/// Queue pair and sequence numbers have this many.
pub(crate) const LOW_24_BITS: u32 = 0xff_ffff;

/// What the other end needs in order to connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePairAddress {
    pub(crate) gid: Ipv6Addr,
    pub(crate) number: u32,
    pub(crate) first_sequence: u32,
    pub(crate) lid: u16,
    pub(crate) kind: GidKind,
    /// As verbs codes it: 1 for 256 bytes, up to 5 for 4096.
    pub(crate) mtu: u8,
    pub(crate) reads_served: u8,
    pub(crate) needs_grh: bool,
}

impl QueuePairAddress {
    /// The length of the encoded form.
    pub const LEN: usize = 30;

    /// Encodes the address, the same on every architecture.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..16].copy_from_slice(&self.gid.octets());
        bytes[16..20].copy_from_slice(&self.number.to_le_bytes());
        bytes[20..24].copy_from_slice(&self.first_sequence.to_le_bytes());
        bytes[24..26].copy_from_slice(&self.lid.to_le_bytes());
        bytes[26..29].copy_from_slice(&[self.kind as u8, self.mtu, self.reads_served]);
        bytes[29] = self.needs_grh.into();
        bytes
    }

    /// Decodes an address, or returns `None` if it is malformed.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&gid, bytes) = bytes.split_first_chunk::<16>()?;
        let (&number, bytes) = bytes.split_first_chunk()?;
        let (&first_sequence, bytes) = bytes.split_first_chunk()?;
        let (&lid, bytes) = bytes.split_first_chunk()?;
        let &[kind, mtu @ 1..=5, reads_served, needs_grh] = bytes else {
            return None;
        };
        let address = Self {
            gid: gid.into(),
            number: u32::from_le_bytes(number),
            first_sequence: u32::from_le_bytes(first_sequence),
            lid: u16::from_le_bytes(lid),
            kind: *GidKind::ALL.get(usize::from(kind))?,
            mtu,
            reads_served,
            needs_grh: needs_grh != 0,
        };
        (address.number | address.first_sequence <= LOW_24_BITS).then_some(address)
    }

    pub(crate) fn can_reach(&self, remote: &Self) -> Result<(), Error> {
        let gid = |it: &Self| Gid {
            index: 0,
            kind: it.kind,
            address: it.gid,
        };
        match gid(self).is_compatible(&gid(remote)) {
            true => Ok(()),
            false => Err(Error::Incompatible(
                "InfiniBand, RoCE v1, and RoCE v2 on IPv4 and on IPv6 do not mix",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: QueuePairAddress = QueuePairAddress {
        gid: Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0xc000, 0x201),
        number: 0x12_3456,
        first_sequence: 0xab_cdef,
        lid: 7,
        kind: GidKind::RoceV2,
        mtu: 5,
        reads_served: 16,
        needs_grh: true,
    };

    #[test]
    fn addresses_survive_encoding_and_malformed_ones_are_refused() {
        for kind in GidKind::ALL {
            let address = QueuePairAddress { kind, ..ADDRESS };
            assert_eq!(
                QueuePairAddress::from_bytes(&address.to_bytes()),
                Some(address)
            );
        }
        assert_eq!(QueuePairAddress::from_bytes(&ADDRESS.to_bytes()[1..]), None);
        for (at, value) in [(19, 1), (23, 1), (26, 3), (27, 0), (27, 6)] {
            let mut bytes = ADDRESS.to_bytes();
            bytes[at] = value;
            assert_eq!(QueuePairAddress::from_bytes(&bytes), None, "byte {at}");
        }
    }

    #[test]
    fn different_networks_are_refused() {
        assert!(ADDRESS.can_reach(&ADDRESS).is_ok());
        let infiniband = QueuePairAddress {
            kind: GidKind::InfiniBand,
            ..ADDRESS
        };
        let ipv6 = QueuePairAddress {
            gid: Ipv6Addr::LOCALHOST,
            ..ADDRESS
        };
        assert!(ADDRESS.can_reach(&infiniband).is_err() && ADDRESS.can_reach(&ipv6).is_err());
    }
}
