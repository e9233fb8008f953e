//! How one endpoint names another.

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::str::FromStr;

use data_encoding::BASE64URL_NOPAD;

const VERSION: u8 = 1;
const PREFIX: &str = "spinwire:";
const HAS_TOKEN: u8 = 1;
const FIREWALLED: u8 = 2;
/// Where the list of IP addresses starts: after version, flags, port, host and token.
const LIST: usize = 24;
/// How each entry of that list starts. A zero ends the list.
const V4: u8 = 4;
const V6: u8 = 6;
const V6_ZONED: u8 = 7;

pub(crate) type Token = [u8; 16];

pub(crate) fn instance_of(token: &Token) -> u64 {
    let hash = blake3::derive_key("spinwire 1 instance id", token);
    u64::from_le_bytes(std::array::from_fn(|at| hash[at]))
}

/// Where an endpoint listens, and what admits a caller.
///
/// The address from [`Endpoint::address`](crate::Endpoint::address) holds a secret token and names
/// one incarnation; its text form starts with `spinwire:`. An address parsed from `HOST:PORT` names
/// whoever listens there, survives a restart, and needs the job key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) token: Option<Token>,
    /// Tells a caller with the same loopback interface to use it. Zero if that would not work.
    pub(crate) host: u32,
    pub(crate) port: u16,
    pub(crate) firewalled: bool,
    pub(crate) sockets: Vec<SocketAddr>,
}

/// Text or bytes that are not an address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// A token address that was cut short or changed.
    #[error("the address is damaged: copy it whole from the endpoint that printed it")]
    Damaged,
    /// A token address in another format.
    #[error("the address has format version {0}: run the same release at both ends")]
    Version(u8),
    /// Text that does not resolve as `HOST:PORT`.
    #[error("bad address {text:?} ({reason}): give HOST:PORT, [IPV6]:PORT or a spinwire: address")]
    #[non_exhaustive]
    Unresolved {
        /// The start of the text.
        text: String,
        /// What the resolver said.
        reason: String,
    },
}

impl Address {
    /// The length of [`Address::to_bytes`].
    pub const LEN: usize = 64;

    /// Keeps as many of `sockets` as fit, in order. They share one port.
    pub(crate) fn new(
        token: Option<Token>,
        port: u16,
        sockets: impl IntoIterator<Item = SocketAddr>,
    ) -> Address {
        let mut room = Address::LEN - LIST;
        let fits = |socket: &SocketAddr| {
            room.checked_sub(entry(socket).len())
                .map(|left| room = left)
                .is_some()
        };
        let sockets = sockets.into_iter().filter(fits).collect();
        Address {
            token,
            host: 0,
            port,
            firewalled: false,
            sockets,
        }
    }

    /// The places that a caller tries.
    pub fn sockets(&self) -> &[SocketAddr] {
        &self.sockets
    }

    /// A number that names the endpoint and admits nobody. A `HOST:PORT` address has none.
    pub fn id(&self) -> Option<u64> {
        self.token.as_ref().map(instance_of)
    }

    /// Whether the endpoint has declared that it must never be dialled.
    pub fn is_firewalled(&self) -> bool {
        self.firewalled
    }

    /// The binary form, which has the same length for every address.
    pub fn to_bytes(&self) -> [u8; Address::LEN] {
        let flags =
            (u8::from(self.token.is_some()) * HAS_TOKEN) | (u8::from(self.firewalled) * FIREWALLED);
        let mut bytes = vec![VERSION, flags];
        bytes.extend(self.port.to_le_bytes());
        bytes.extend(self.host.to_le_bytes());
        bytes.extend(self.token.unwrap_or_default());
        bytes.extend(self.sockets.iter().flat_map(entry));
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    /// Reads what [`Address::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Address, AddressError> {
        let bytes: &[u8; Address::LEN] = bytes.try_into().map_err(|_| AddressError::Damaged)?;
        match bytes[0] {
            VERSION => Address::decode(bytes).ok_or(AddressError::Damaged),
            other => Err(AddressError::Version(other)),
        }
    }

    fn decode(bytes: &[u8; Address::LEN]) -> Option<Address> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            rest.split_off(..N)?.try_into().ok()
        }
        let rest = &mut &bytes[1..];
        let [flags] = take(rest)?;
        let port = u16::from_le_bytes(take(rest)?);
        let host = u32::from_le_bytes(take(rest)?);
        let token = Some(take(rest)?).filter(|_| flags & HAS_TOKEN != 0);
        let mut sockets = Vec::new();
        while let Some([kind @ 1..=u8::MAX]) = take(rest) {
            sockets.push(match kind {
                V4 => SocketAddr::from((take::<4>(rest)?, port)),
                V6 => SocketAddr::from((take::<16>(rest)?, port)),
                V6_ZONED => {
                    let ip = take::<16>(rest)?.into();
                    SocketAddrV6::new(ip, port, 0, u32::from_le_bytes(take(rest)?)).into()
                }
                _ => return None,
            });
        }
        let firewalled = flags & FIREWALLED != 0;
        (!sockets.is_empty()).then_some(Address {
            token,
            host,
            port,
            firewalled,
            sockets,
        })
    }
}

fn entry(socket: &SocketAddr) -> Vec<u8> {
    match socket {
        SocketAddr::V4(v4) => [&[V4][..], &v4.ip().octets()].concat(),
        SocketAddr::V6(v6) if v6.scope_id() == 0 => [&[V6][..], &v6.ip().octets()].concat(),
        SocketAddr::V6(v6) => [
            &[V6_ZONED][..],
            &v6.ip().octets(),
            &v6.scope_id().to_le_bytes(),
        ]
        .concat(),
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Address {
        Address::new(None, socket.port(), [socket])
    }
}

impl FromStr for Address {
    type Err = AddressError;

    /// Parses a token address, or resolves `HOST:PORT`, which may block on a name server.
    fn from_str(text: &str) -> Result<Address, AddressError> {
        let text = text.trim();
        if let Some(code) = text
            .strip_prefix(PREFIX)
            .filter(|code| code.parse::<u16>().is_err())
        {
            let bytes = BASE64URL_NOPAD
                .decode(code.as_bytes())
                .map_err(|_| AddressError::Damaged)?;
            return Address::from_bytes(&bytes);
        }
        let unresolved = |reason: String| AddressError::Unresolved {
            text: text.chars().take(80).collect(),
            reason,
        };
        // The resolver knows an interface's name as a zone, but not the brackets around it.
        let sockets: Vec<_> = (text.strip_prefix('['))
            .map_or_else(|| text.to_owned(), |rest| rest.replacen("]:", ":", 1))
            .to_socket_addrs()
            .map_err(|error| unresolved(error.to_string()))?
            .collect();
        let port = sockets
            .first()
            .ok_or_else(|| unresolved("no such host".into()))?
            .port();
        Ok(Address::new(None, port, sockets))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.token, &self.sockets[..]) {
            (None, [only]) if self.host == 0 && !self.firewalled => only.fmt(f),
            _ => write!(f, "{PREFIX}{}", BASE64URL_NOPAD.encode(&self.to_bytes())),
        }
    }
}

/// Leaves out the token, so that logs do not hold the secret.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ips: Vec<IpAddr> = self.sockets.iter().map(SocketAddr::ip).collect();
        write!(f, "{ips:?} port {}", self.port)
    }
}
