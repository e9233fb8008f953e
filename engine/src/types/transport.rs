//! The names of the transports.

use std::fmt;
use std::str::FromStr;

/// What carries the bytes between two endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// A TCP connection.
    Tcp,
    /// Shared memory, between processes on one host.
    Shm,
    /// An RDMA queue pair.
    Verbs,
    /// A send to oneself. It is always on, and cannot be configured.
    Local,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "tcp",
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Local => "local",
        })
    }
}

/// A name that is not `tcp`, `shm` or `verbs`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a transport; use tcp, shm or verbs")]
pub struct UnknownTransport(String);

impl FromStr for Transport {
    type Err = UnknownTransport;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let name = name.trim();
        [Self::Tcp, Self::Shm, Self::Verbs]
            .into_iter()
            .find(|transport| transport.to_string().eq_ignore_ascii_case(name))
            .ok_or_else(|| UnknownTransport(name.chars().take(40).collect()))
    }
}
