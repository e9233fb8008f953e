//! This machine, as peers should see it.

mod reach;

use std::collections::HashSet;
use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::OpenError;
use crate::config::Settings;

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
    let spelled = |name: &String| {
        let known = || interfaces.iter().map(|interface| &interface.name);
        let found = known()
            .find(|known| *known == name)
            .or_else(|| known().find(|known| known.eq_ignore_ascii_case(name)));
        found.unwrap_or(name).clone()
    };
    let names = Vec::from_iter(names.iter().map(spelled));
    if let Some(absent) = names
        .iter()
        .find(|&name| interfaces.iter().all(|interface| interface.name != *name))
    {
        return Err(io::Error::other(format!(
            "the interface {absent:?} has no address; `ip address` lists those that do"
        )));
    }
    if !names.is_empty() {
        interfaces.retain(|interface| names.contains(&interface.name));
    } else if interfaces.iter().any(|interface| !interface.is_loopback()) {
        interfaces.retain(|interface| !interface.is_loopback());
    }
    // An address has room for eight IPv4 addresses, or two IPv6 and one IPv4.
    let mut with_one = HashSet::new();
    interfaces.sort_by_cached_key(|interface| {
        let is_ipv6 = interface.ip().is_ipv6();
        let is_spare = is_ipv6 && !with_one.insert(interface.name.clone());
        let reach = reach::of(interface);
        (
            names.iter().position(|name| *name == interface.name),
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
}
