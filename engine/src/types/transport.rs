//! The names of the transports.

use std::str::FromStr;

use super::named;

named! {
    /// What carries the bytes between two endpoints.
    Transport {
        /// A TCP connection.
        Tcp = "tcp",
        /// Shared memory, between processes on one host.
        Shm = "shm",
        /// An RDMA queue pair.
        Verbs = "verbs",
        /// A send to oneself. It is always on, and cannot be configured.
        Local = "local",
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
        (Self::ALL.iter().copied())
            .find(|&it| it != Self::Local && it.to_string().eq_ignore_ascii_case(name))
            .ok_or_else(|| UnknownTransport(name.chars().take(40).collect()))
    }
}
