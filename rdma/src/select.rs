//! Choosing a port and an address from those that the machine has.

use std::cmp::Reverse;

use crate::{Error, Gid, GidKind, Port};

/// A port with more addresses than this offers only its best.
const GIDS_PER_PORT: usize = 4;

/// Which port to use. Whatever is left open is chosen: an active port with a routable address,
/// then the fastest, then the one on the given NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// The device's name.
    pub device: Option<String>,
    /// The port's number.
    pub port: Option<u8>,
    /// The index of the source address.
    pub gid_index: Option<u8>,
    /// The NUMA node to be near: a preference, where the others are requirements.
    pub numa_node: Option<u32>,
}

impl Selector {
    /// The ports and addresses that may be used, best first, or what is wrong with each port.
    pub fn rank<'a>(&self, ports: &'a [Port]) -> Result<Vec<(&'a Port, Gid)>, Error> {
        let (mut usable, mut refusals) = (Vec::new(), Vec::new());
        for port in ports {
            match self.gids_of(port) {
                Ok(gids) => usable.extend(gids.into_iter().map(|gid| (port, gid))),
                Err(why) => refusals.push(format!("{port} ({why})")),
            }
        }
        usable.sort_by_key(|(port, gid)| {
            let far = self.numa_node.is_some() && port.numa_node != self.numa_node;
            // A port whose interface was never given an address is seldom meant for use.
            (gid.is_link_local(), Reverse(port.rate_mbps), far, rank(gid))
        });
        match usable.is_empty() {
            true => Err(Error::NoUsablePort(refusals.join(", "))),
            false => Ok(usable),
        }
    }

    pub(crate) fn choose<'a>(&self, ports: &'a [Port]) -> Result<(&'a Port, Gid), Error> {
        Ok(self.rank(ports)?[0])
    }

    /// Its best address, and any others that it was given, since each may lead to another network.
    fn gids_of(&self, port: &Port) -> Result<Vec<Gid>, String> {
        if let Some(name) = self.device.as_ref().filter(|&name| *name != port.device) {
            return Err(format!("device {name} was asked for"));
        }
        if let Some(number) = self.port.filter(|&number| number != port.number) {
            return Err(format!("port {number} was asked for"));
        }
        if let Some(problem) = &port.problem {
            return Err(problem.clone());
        }
        let mut gids = port.gids.clone();
        gids.retain(|gid| self.gid_index.is_none_or(|index| gid.index == index));
        gids.sort_by_key(rank);
        let is_given = |gid: &&Gid| gid.kind == GidKind::RoceV2 && !gid.is_link_local();
        gids.truncate(gids.iter().filter(is_given).count().clamp(1, GIDS_PER_PORT));
        match self.gid_index {
            _ if !gids.is_empty() => Ok(gids),
            Some(index) => Err(format!("it has no GID at index {index}")),
            None => Err("it has no GID; give its interface an IP address".into()),
        }
    }
}

/// Lower is better. Hosts that choose by the same rule end up in the same address family.
fn rank(gid: &Gid) -> u8 {
    match gid.kind {
        GidKind::InfiniBand => 0,
        GidKind::RoceV2 if gid.is_link_local() => 3,
        GidKind::RoceV2 if gid.address.to_ipv4_mapped().is_some() => 1,
        GidKind::RoceV2 => 2,
        GidKind::RoceV1 => 4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A RoCE port with the table that the kernel makes: v1 and v2 for each address.
    fn roce(device: &str, numa_node: u32, addresses: &[&str]) -> Port {
        let entries = addresses
            .iter()
            .flat_map(|address| [(GidKind::RoceV1, address), (GidKind::RoceV2, address)]);
        let gids = (0..).zip(entries).map(|(index, (kind, address))| Gid {
            index,
            kind,
            address: address.parse().unwrap(),
        });
        Port {
            device: device.into(),
            number: 1,
            numa_node: Some(numa_node),
            gids: gids.collect(),
            ..Port::default()
        }
    }

    const CONFIGURED: &[&str] = &["fe80::1", "2001:db8::1", "::ffff:192.0.2.1"];

    fn near(node: u32) -> Selector {
        Selector {
            numa_node: Some(node),
            ..Selector::default()
        }
    }

    fn named(device: Option<&str>, port: Option<u8>, gid_index: Option<u8>) -> Selector {
        let device = device.map(String::from);
        Selector {
            device,
            port,
            gid_index,
            ..near(0)
        }
    }

    fn choice(selector: Selector, ports: &[Port]) -> String {
        match selector.choose(ports) {
            Ok((port, gid)) => format!("{port}:{}", gid.index),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn prefers_routable_roce_v2() {
        for (addresses, expected) in [(3, "a:1:5"), (2, "a:1:3"), (1, "a:1:1")] {
            assert_eq!(
                choice(
                    Selector::default(),
                    &[roce("a", 0, &CONFIGURED[..addresses])]
                ),
                expected
            );
        }
    }

    #[test]
    fn prefers_fast_then_near_but_never_unconfigured_or_down() {
        let mut ports = [roce("a", 0, CONFIGURED), roce("b", 1, CONFIGURED)];
        assert_eq!(choice(Selector::default(), &ports), "a:1:5");
        assert_eq!(choice(near(1), &ports), "b:1:5");
        ports[0].rate_mbps = 100_000;
        assert_eq!(choice(near(1), &ports), "a:1:5");
        ports[0].problem = Some("down".into());
        assert_eq!(choice(near(0), &ports), "b:1:5");
        ports[0] = roce("a", 0, &["fe80::1", "::ffff:169.254.0.1"]);
        ports[0].rate_mbps = 100_000;
        assert_eq!(choice(near(0), &ports), "b:1:5");
    }

    #[test]
    fn a_named_port_is_used_or_refused_with_reasons() {
        let ports = [roce("a", 0, CONFIGURED), roce("b", 1, CONFIGURED)];
        assert_eq!(choice(named(Some("b"), Some(1), Some(2)), &ports), "b:1:2");
        let by_index = Selector {
            gid_index: Some(3),
            ..near(1)
        };
        assert_eq!(choice(by_index, &ports), "b:1:3");
        assert_eq!(
            choice(named(Some("b"), None, Some(9)), &ports),
            "no usable RDMA port: a:1 (device b was asked for), b:1 (it has no GID at index 9)"
        );
        assert!(choice(named(Some("a"), Some(2), None), &ports).contains("port 2 was asked for"));
    }
}
