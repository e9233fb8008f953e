//! RDMA. The verdict is that of an endpoint opened on verbs, so it follows the user's settings.

use std::net::Ipv4Addr;

use spinwire::{Config, Endpoint, OpenError, Transport};

use super::Finding;

pub(super) fn rdma() -> Finding {
    let config = Config::default().transports([Transport::Verbs]);
    let opened = Endpoint::open(config.listen((Ipv4Addr::LOCALHOST, 0).into()));
    let (ports, otherwise) = (ports().join("; "), "other hosts are reached over TCP");
    match opened {
        Ok(endpoint) => {
            let chosen = endpoint.rdma_port().unwrap_or_default();
            Finding::good(format!("using {chosen}; {ports}"))
        }
        Err(OpenError::Unavailable { reason, .. }) => match reason.split_once("; ") {
            Some((cause, remedy)) if ports.is_empty() => {
                Finding::lacking(format!("{cause}; {otherwise}"), remedy)
            }
            _ => Finding::lacking(format!("{ports}; {otherwise}"), reason),
        },
        Err(other) => Finding::lacking("not tried, since no endpoint opens", other.to_string()),
    }
}

#[cfg(feature = "verbs")]
fn ports() -> Vec<String> {
    let describe = |port: &spinwire_rdma::Port| {
        if let Some(problem) = &port.problem {
            return format!("{port} cannot be used ({problem})");
        }
        let node = port.numa_node.map(|node| format!(", NUMA node {node}"));
        let gids = port.gids.iter().map(|gid| {
            format!(
                ", GID {} {} {}",
                gid.index,
                gid.kind,
                gid.address.to_canonical()
            )
        });
        format!(
            "{port} is active ({} Gb/s, MTU {}{}{})",
            f64::from(port.rate_mbps) / 1e3,
            port.mtu,
            node.unwrap_or_default(),
            String::from_iter(gids)
        )
    };
    spinwire_rdma::ports()
        .iter()
        .flatten()
        .map(describe)
        .collect()
}

#[cfg(not(feature = "verbs"))]
fn ports() -> Vec<String> {
    Vec::new()
}
