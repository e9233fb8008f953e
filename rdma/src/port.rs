//! What an RDMA port is, and what it can do.

use std::fmt;
use std::net::Ipv6Addr;

/// One port of one device, as it was when listed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// The active MTU in bytes.
    pub mtu: u32,
    /// The signalling rate in Mb/s.
    pub rate_mbps: u32,
    /// The InfiniBand local identifier; 0 on Ethernet.
    pub lid: u16,
    /// Whether every packet needs a global route header, as on some virtual functions.
    pub needs_grh: bool,
    /// The length of its table of partition keys.
    pub partitions: u16,
    /// The NUMA node that the device is attached to, where the kernel knows it.
    pub numa_node: Option<u32>,
    /// The port's addresses.
    pub gids: Vec<Gid>,
    /// The device's limits.
    pub limits: Limits,
    /// Why the port cannot be used, and how to mend that.
    pub problem: Option<String>,
}

/// An address of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the port's table.
    pub index: u8,
    /// The protocol that it selects.
    pub kind: GidKind,
    /// The 128 bits. On RoCE v2 they are an IP address.
    pub address: Ipv6Addr,
}

/// The protocol that a [`Gid`] selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which routers do not forward.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

/// What a device and port allow.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes in one work request.
    pub message_bytes: u32,
    /// Work requests in one send queue.
    pub send_depth: u32,
    /// Work requests in one shared receive queue.
    pub receive_depth: u32,
    /// Entries in one completion queue.
    pub completion_depth: u32,
    /// RDMA reads that a queue pair may have in flight.
    pub reads_started: u32,
    /// RDMA reads that a queue pair may be serving.
    pub reads_served: u32,
}

impl Gid {
    /// Whether it is an address that its interface has without being given one.
    pub fn is_link_local(&self) -> bool {
        let is_automatic = self
            .address
            .to_ipv4_mapped()
            .is_some_and(|it| it.is_link_local());
        self.kind != GidKind::InfiniBand && (self.address.is_unicast_link_local() || is_automatic)
    }

    /// Whether the two are of one protocol and address family.
    pub fn is_compatible(&self, other: &Gid) -> bool {
        let is_v4 = |gid: &Gid| gid.address.to_ipv4_mapped().is_some();
        self.kind == other.kind && (self.kind != GidKind::RoceV2 || is_v4(self) == is_v4(other))
    }
}

impl GidKind {
    /// Each kind, at the place of its value as a number.
    pub const ALL: [GidKind; 3] = [Self::InfiniBand, Self::RoceV1, Self::RoceV2];
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.device, self.number)
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}
