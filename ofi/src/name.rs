//! Endpoint addresses in libfabric's formats.

use std::ffi::c_void;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use socket2::SockAddr;
use spinwire::Address;

use crate::sys;

/// How a domain's addresses are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The engine's 64 bytes, which hold the token that admits a caller.
    Native,
    /// `sockaddr_in`. It has no room for a token, so callers need the job key.
    Ipv4,
    /// `sockaddr_in6`, likewise.
    Ipv6,
}

impl Format {
    pub fn from_code(code: u32) -> Option<Format> {
        match code {
            sys::FI_FORMAT_UNSPEC => Some(Format::Native),
            sys::FI_SOCKADDR | sys::SOCKADDR_IP | sys::FI_SOCKADDR_IN => Some(Format::Ipv4),
            sys::FI_SOCKADDR_IN6 => Some(Format::Ipv6),
            _ => None,
        }
    }

    pub fn code(self) -> u32 {
        match self {
            Format::Native => sys::FI_FORMAT_UNSPEC,
            Format::Ipv4 => sys::FI_SOCKADDR_IN,
            Format::Ipv6 => sys::FI_SOCKADDR_IN6,
        }
    }

    pub fn len(self) -> usize {
        match self {
            Format::Native => Address::LEN,
            Format::Ipv4 => size_of::<libc::sockaddr_in>(),
            Format::Ipv6 => size_of::<libc::sockaddr_in6>(),
        }
    }

    fn holds(self, socket: &SocketAddr) -> bool {
        self == Format::Native || socket.is_ipv6() == (self == Format::Ipv6)
    }

    /// `None` if the address has no socket of this format's family.
    pub fn encode(self, address: &Address) -> Option<Vec<u8>> {
        if self == Format::Native {
            return Some(address.to_bytes().to_vec());
        }
        let socket = SockAddr::from(*address.sockets().iter().find(|socket| self.holds(socket))?);
        // SAFETY: a socket address has as many bytes as it says.
        let bytes =
            unsafe { std::slice::from_raw_parts(socket.as_ptr().cast(), socket.len() as usize) };
        Some(bytes.to_vec())
    }

    /// # Safety
    /// `start` must be null or hold [`Format::len`] bytes.
    pub unsafe fn decode(self, start: *const c_void) -> Option<Address> {
        // SAFETY: the contract is the same.
        let bytes = unsafe { crate::boundary::array(start.cast::<u8>(), self.len()) }.ok()?;
        if self == Format::Native {
            return Address::from_bytes(bytes).ok();
        }
        // SAFETY: the storage holds any socket address, and is zeroed beyond what is copied.
        let ((), socket) = unsafe {
            SockAddr::try_init(|storage, _| {
                storage.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
                Ok(())
            })
        }
        .ok()?;
        let socket = socket.as_socket().filter(|socket| self.holds(socket))?;
        Some(socket.into())
    }

    /// As [`Format::decode`], for an address that comes with its length.
    ///
    /// # Safety
    /// `start` must be null or hold `len` bytes.
    pub unsafe fn decode_sized(self, start: *const c_void, len: usize) -> Option<Address> {
        // SAFETY: the length has been checked.
        (len >= self.len()).then(|| unsafe { self.decode(start) })?
    }

    /// Any local address and any port.
    pub fn wildcard(self) -> SocketAddr {
        match self {
            Format::Ipv6 => (Ipv6Addr::UNSPECIFIED, 0).into(),
            _ => (Ipv4Addr::UNSPECIFIED, 0).into(),
        }
    }

    /// Reads libfabric's node and service. With no service, the node may also be the text of a
    /// whole address. With no node, a source is any local address and a destination is loopback.
    pub fn resolve(
        self,
        node: Option<&str>,
        service: Option<&str>,
        flags: u64,
    ) -> Result<Address, String> {
        let whole = node.filter(|node| node.contains(':') && node.parse::<IpAddr>().is_err());
        if let (Some(text), None) = (whole, service) {
            let text = text.split_once("://").map_or(text, |(_, rest)| rest);
            return text.parse().map_err(|error| format!("{error}"));
        }
        let port = service.map_or(Ok(0), |service| {
            let port = service.trim().parse::<u16>();
            port.map_err(|_| format!("the service {service:?} is not a port number"))
        })?;
        let host = match (node, flags & sys::FI_SOURCE != 0) {
            (None, true) => return Ok(SocketAddr::new(self.wildcard().ip(), port).into()),
            (None, false) if self == Format::Ipv6 => "::1",
            (None, false) => "127.0.0.1",
            (Some(node), _) => node.trim(),
        };
        if flags & sys::FI_NUMERICHOST != 0 && host.parse::<IpAddr>().is_err() {
            return Err(format!("the node {host:?} is not a numeric address"));
        }
        let found = (host, port).to_socket_addrs();
        let found = found.map_err(|error| format!("cannot resolve the node {host:?}: {error}"))?;
        found
            .filter(|socket| self.holds(socket))
            .min_by_key(SocketAddr::is_ipv6)
            .map(Address::from)
            .ok_or_else(|| format!("the node {host:?} has no address in the format asked for"))
    }

    /// The form that `fi_av_straddr` gives.
    pub fn describe(self, address: &Address) -> String {
        match self {
            Format::Native => address.to_string(),
            Format::Ipv4 => format!("fi_sockaddr_in://{address}"),
            Format::Ipv6 => format!("fi_sockaddr_in6://{address}"),
        }
    }
}

/// The `HOST:PORT` that an address is, if it has no token.
pub fn bare_socket(address: &Address) -> Option<SocketAddr> {
    let socket = *address.sockets().first()?;
    (*address == socket.into()).then_some(socket)
}
