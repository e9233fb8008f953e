//! From what a program asks NA for, `spinwire+PROTOCOL://[DEVICE/][HOST][:PORT]`, to a `Config`.

use std::ffi::{CStr, CString};
use std::net::{IpAddr, ToSocketAddrs};

use spinwire::{Config, Transport};

use crate::abi::Status;
use crate::status::{Result, explain};

/// Each protocol, and the one transport that it allows.
pub const PROTOCOLS: &[(&CStr, Option<Transport>)] = &[
    (c"auto", None),
    (c"tcp", Some(Transport::Tcp)),
    (c"shm", Some(Transport::Shm)),
    #[cfg(feature = "verbs")]
    (c"verbs", Some(Transport::Verbs)),
];

/// The longest message, unless the program asks for another size. Mercury moves longer ones as bulk.
const MESSAGE_SIZE: usize = 4096;

/// What a program has asked for. Text that it left out is empty, and such a number is zero.
pub struct Wishes {
    pub protocol: String,
    pub place: String,
    pub key: String,
    pub max_unexpected_size: usize,
    pub max_expected_size: usize,
    pub max_contexts: u8,
}

pub fn message_size(asked: usize) -> usize {
    if asked == 0 { MESSAGE_SIZE } else { asked }
}

pub fn protocol(name: &str) -> Option<Option<Transport>> {
    let mut named = PROTOCOLS.iter();
    let found = named.find(|(known, _)| known.to_bytes() == name.as_bytes());
    found.map(|&(_, transport)| transport)
}

impl Wishes {
    pub fn config(&self) -> Result<Config> {
        // A peer that is stopped while it copies this side's memory would hold up a cancel, or a
        // deregistration. Through the rings, each side touches only its own.
        let mut config = Config::default().or(Config::default().single_copy(false));
        if let Some(only) = protocol(&self.protocol).ok_or(Status::ProtocolNotSupported)? {
            config = config.transports([only]);
        }
        if !self.key.is_empty() {
            config = config.key(&self.key);
        }
        let (device, place) = self.place.split_once('/').unwrap_or(("", &self.place));
        if !device.is_empty() {
            config = config.rdma_device(device);
        }
        let (host, port) = split_port(place);
        if let Some(port) = port {
            let port = port.parse().map_err(|error| self.refusal(error))?;
            config = config.ports(port..=port);
        }
        Ok(match host {
            "" => config,
            name if is_interface(name) => config.interfaces([name]),
            name => config.bind(self.resolve(name)?),
        })
    }

    fn resolve(&self, host: &str) -> Result<IpAddr> {
        let found = (host, 0).to_socket_addrs();
        let ips = found
            .map_err(|error| self.refusal(error))?
            .map(|it| it.ip());
        (ips.min_by_key(IpAddr::is_ipv6)).ok_or_else(|| self.refusal("no such host"))
    }

    fn refusal(&self, reason: impl std::fmt::Display) -> Status {
        explain(
            Status::AddressNotAvailable,
            format_args!(
                "cannot listen at {:?} ({reason}): give HOST, HOST:PORT, :PORT or an interface",
                self.place
            ),
        )
    }
}

/// An IPv6 address has a port only after its brackets.
fn split_port(place: &str) -> (&str, Option<&str>) {
    let (host, port) = match place.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
        _ => (place, None),
    };
    (host.trim_matches(['[', ']']), port)
}

fn is_interface(name: &str) -> bool {
    // SAFETY: the name ends in a zero.
    CString::new(name).is_ok_and(|name| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0)
}
