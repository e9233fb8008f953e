//! This machine, as peers should see it.

mod reach;

use std::collections::HashSet;
use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Once;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::OpenError;
use crate::config::{Interfaces, Settings};

/// Some programs close every descriptor up to the limit, and some containers allow a thousand million.
const MOST_DESCRIPTORS: u64 = 1 << 20;

fn digest(text: &[u8]) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|at| blake3::hash(text).as_bytes()[at]))
}

fn boot_id() -> Option<Vec<u8>> {
    fs::read("/proc/sys/kernel/random/boot_id").ok()
}

/// Equal wherever the same kernel runs. It only saves trying shared memory where it cannot work.
pub(crate) fn machine_id() -> u64 {
    digest(&boot_id().unwrap_or_default())
}

/// Equal for threads that share a loopback interface, and zero if that cannot be told.
pub(crate) fn loopback_id() -> u32 {
    let namespace = fs::read_link("/proc/thread-self/ns/net").ok();
    let both = boot_id()
        .zip(namespace)
        .map(|(boot, namespace)| [&boot, namespace.as_os_str().as_encoded_bytes()].concat());
    both.map_or(0, |both| digest(&both) as u32 | 1)
}

/// Raises the soft limit on descriptors to the hard one, since each link takes one or two. It does so
/// only once, so that a program can lower it again.
pub(super) fn allow_descriptors() {
    static RAISED: Once = Once::new();
    RAISED.call_once(|| {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted = maximum.unwrap_or(u64::MAX).min(MOST_DESCRIPTORS);
        let current = current.map(|current| current.max(wanted));
        // A refusal shows later, if at all, as an error that names the limit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    });
}

/// The port and addresses that peers should dial, best first.
pub(super) fn advertised(
    bound: SocketAddr,
    settings: &Settings,
) -> Result<(u16, Vec<SocketAddr>), OpenError> {
    let port = settings.advertise_port.unwrap_or(bound.port());
    let ips = if !settings.advertise.is_empty() {
        settings.advertise.clone()
    } else if !bound.ip().is_unspecified() {
        vec![bound.ip()]
    } else {
        interface_addresses(bound.is_ipv6(), &settings.interfaces)
            .map_err(OpenError::system("find an address to advertise"))?
    };
    Ok((
        port,
        ips.into_iter()
            .map(|ip| SocketAddr::new(ip, port))
            .collect(),
    ))
}

/// Link-local IPv6 is left out: its zone would mean nothing on another host.
fn interface_addresses(with_ipv6: bool, names: &[String]) -> io::Result<Vec<IpAddr>> {
    let mut interfaces = if_addrs::get_if_addrs()?;
    interfaces
        .retain(|interface| interface.ip().is_ipv4() || with_ipv6 && !interface.is_link_local());
    let chosen = Interfaces::parse(names).map_err(io::Error::other)?;
    let rank = |interface: &if_addrs::Interface| chosen.rank(&interface.name, interface.ip());
    let others = Vec::from_iter(interfaces.extract_if(.., |interface| rank(interface).is_none()));
    if interfaces.is_empty() && !others.is_empty() {
        let others = others.iter().map(|it| format!("{} ({})", it.name, it.ip()));
        return Err(io::Error::other(format!(
            "the setting interfaces = {names:?} leaves none of this host's, which are {}",
            Vec::from_iter(others).join(", ")
        )));
    }
    if !chosen.names_any() && interfaces.iter().any(|interface| !interface.is_loopback()) {
        interfaces.retain(|interface| !interface.is_loopback());
    }
    // An address has room for eight IPv4 addresses, or two IPv6 and one IPv4.
    let mut with_one = HashSet::new();
    interfaces.sort_by_cached_key(|interface| {
        let is_ipv6 = interface.ip().is_ipv6();
        let is_spare = is_ipv6 && !with_one.insert(interface.name.clone());
        let reach = reach::of(interface);
        (
            rank(interface),
            !interface.is_oper_up(),
            is_spare,
            reach == reach::Reach::Guests,
            is_ipv6,
            reach,
        )
    });
    let mut listed = HashSet::new();
    interfaces.retain(|interface| listed.insert(interface.ip()));
    match interfaces.is_empty() {
        true => Err(io::Error::other(
            "no interface is up; try `ip link set lo up`",
        )),
        false => Ok(interfaces.iter().map(if_addrs::Interface::ip).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_found_in_any_letter_case() {
        let found = interface_addresses(false, &["LO".into()]).unwrap();
        assert!(found.contains(&IpAddr::from([127, 0, 0, 1])));
    }

    #[test]
    fn a_setting_that_leaves_nothing_lists_what_there_is() {
        let error = interface_addresses(false, &["absent*".into()]).unwrap_err();
        assert!(error.to_string().contains("lo (127.0.0.1)"), "{error}");
    }
}
