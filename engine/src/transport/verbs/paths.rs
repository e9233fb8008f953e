//! The ports and addresses that an endpoint can use, and the choice of a pair of them for a lane.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use if_addrs::IfAddr;
use spinwire_rdma::{Error, Gid, GidKind, Selector};

use crate::config::Settings;

/// As many as fit in an offer.
const MOST_PATHS: usize = 11;

/// One address of one port, as a peer is told of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub gid: Gid,
    pub rate_mbps: u32,
    /// The port's place among its host's. Like hosts have the ports of one rail in one place.
    pub place: u8,
}

impl Path {
    pub const LEN: usize = 22;

    /// The rate that a pair of ports claims.
    pub fn rate_with(&self, other: &Path) -> u32 {
        self.rate_mbps.min(other.rate_mbps)
    }

    /// A port whose interface was never given an address is seldom meant for use.
    pub fn is_unconfigured_with(&self, other: &Path) -> bool {
        self.gid.is_link_local() || other.gid.is_link_local()
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let head = [self.gid.kind as u8, self.place];
        [
            &head[..],
            &self.rate_mbps.to_le_bytes(),
            &self.gid.address.octets(),
        ]
        .concat()
    }

    pub fn from_bytes(bytes: &[u8; Path::LEN]) -> Option<Path> {
        let &[kind, place, r0, r1, r2, r3, address @ ..] = bytes;
        let gid = Gid {
            index: 0,
            kind: *GidKind::ALL.get(usize::from(kind))?,
            address: address.into(),
        };
        Some(Path {
            gid,
            rate_mbps: u32::from_le_bytes([r0, r1, r2, r3]),
            place,
        })
    }
}

/// One of this endpoint's.
pub(super) struct OwnPath {
    pub path: Path,
    /// Names its port.
    pub selector: Selector,
    /// How many leading bits the addresses on its network share.
    prefix: u32,
}

impl OwnPath {
    fn is_neighbour(&self, other: &Path) -> bool {
        let difference = self.path.gid.address.to_bits() ^ other.gid.address.to_bits();
        difference.leading_zeros() >= self.prefix
    }
}

/// Those that the settings allow, best first for the calling thread.
pub(super) fn list(settings: &Settings) -> Result<Vec<OwnPath>, Error> {
    let selector = Selector {
        device: settings.rdma_device.clone(),
        port: settings.rdma_port,
        gid_index: settings.rdma_gid,
        numa_node: current_numa_node(),
    };
    let ports = spinwire_rdma::ports()?;
    let ranked = selector.rank(&ports)?;
    // With one path there is little to choose, and listing a host's interfaces takes time.
    let interfaces = (ranked.len() > 1).then(if_addrs::get_if_addrs);
    let interfaces = interfaces.and_then(Result::ok).unwrap_or_default();
    let prefix_of = |address: Ipv6Addr| {
        let ip = address.to_canonical();
        match (
            interfaces
                .iter()
                .find(|it| it.ip() == ip)
                .map(|it| &it.addr),
            ip,
        ) {
            (Some(IfAddr::V4(it)), _) => 96 + u32::from(it.prefixlen),
            (Some(IfAddr::V6(it)), _) => u32::from(it.prefixlen),
            (None, IpAddr::V4(_)) => 96 + 24,
            (None, IpAddr::V6(_)) => 64,
        }
    };
    let paths = ranked
        .into_iter()
        .take(MOST_PATHS)
        .map(|(port, gid)| OwnPath {
            path: Path {
                gid,
                rate_mbps: port.rate_mbps,
                place: ports.element_offset(port).unwrap_or(0) as u8,
            },
            selector: Selector {
                device: Some(port.device.clone()),
                port: Some(port.number),
                ..selector
            },
            prefix: prefix_of(gid.address),
        });
    Ok(paths.collect())
}

fn current_numa_node() -> Option<u32> {
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: the call writes the two integers, and ignores its third argument.
    let status = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) };
    (status == 0).then_some(node)
}

/// Every pair of one of `own` and one of `theirs` that could work, in the order in which to try them.
pub(super) fn pairs(own: &[OwnPath], theirs: &[Path]) -> Vec<(usize, usize)> {
    let all = (0..own.len()).flat_map(|near| (0..theirs.len()).map(move |far| (near, far)));
    let mut pairs = Vec::from_iter(
        all.filter(|&(near, far)| own[near].path.gid.is_compatible(&theirs[far].gid)),
    );
    let worth = |&(near, far): &(usize, usize)| {
        let (near, far) = (&own[near], &theirs[far]);
        let is_unconfigured = near.path.is_unconfigured_with(far);
        let rate = near.path.rate_with(far);
        (is_unconfigured, Reverse(rate), !near.is_neighbour(far))
    };
    pairs.sort_by_key(|pair| (worth(pair), pair.0 + pair.1));
    // If the ports that each side likes best do not meet, the rails are probably apart.
    if let Some(others) = pairs.get_mut(1..) {
        others.sort_by_key(|pair| (worth(pair), own[pair.0].path.place != theirs[pair.1].place));
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(place: u8, gbps: u32, address: &str) -> Path {
        let kind = [GidKind::RoceV2, GidKind::InfiniBand][usize::from(address.starts_with("fe"))];
        let address = address.parse().unwrap();
        Path {
            gid: Gid {
                index: 0,
                kind,
                address,
            },
            rate_mbps: 1000 * gbps,
            place,
        }
    }

    fn order(own: &[Path], theirs: &[Path]) -> Vec<(usize, usize)> {
        let own = own.iter().map(|&path| OwnPath {
            path,
            selector: Selector::default(),
            prefix: 120,
        });
        pairs(&Vec::from_iter(own), theirs)
    }

    #[test]
    fn the_slower_end_decides_and_then_the_subnet() {
        let own = [
            path(0, 400, "fe80::1"),
            path(1, 100, "::ffff:10.0.0.1"),
            path(1, 100, "::ffff:10.1.0.1"),
        ];
        let theirs = [path(1, 100, "::ffff:10.1.0.2"), path(0, 40, "fe80::2")];
        assert_eq!(order(&own, &theirs), [(2, 0), (1, 0), (0, 1)]);
        assert_eq!(order(&own[1..], &theirs[1..]), []);
    }

    #[test]
    fn after_the_favourites_come_ports_in_the_same_place() {
        let ports = |places: [u8; 3]| places.map(|place| path(place, 100, "fe80::1"));
        let order = order(&ports([0, 1, 2]), &ports([2, 1, 0]));
        assert_eq!(order[..4], [(0, 0), (0, 2), (1, 1), (2, 0)]);
    }

    #[test]
    fn a_path_survives_encoding() {
        let path = path(3, 200, "::ffff:10.0.0.1");
        assert_eq!(
            Path::from_bytes(&path.to_bytes().try_into().unwrap()),
            Some(path)
        );
        assert_eq!(Path::from_bytes(&[9; Path::LEN]), None);
    }
}
