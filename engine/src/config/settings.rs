//! The one table from which the builder, the file keys and the variables are all made.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::key::KeySource;
use super::value::{self, at_least, choice, list, number, size, switch, timeout, word};
use super::{Config, ConfigError, Driver, Idle, Interfaces, Origin, Poller, ZeroCopy};
use crate::Transport;

/// Each entry reads `name(builder argument => field value): field type = default, parser, check;`.
macro_rules! settings {
    ($(
        $(#[$doc:meta])*
        $name:ident($argument:ident: $given:ty => $convert:expr): $field:ty = $default:expr,
            $parse:expr $(, $check:expr)?;
    )*) => {
        /// A [`Config`] with every source merged, every default filled in and every value checked.
        #[derive(Clone)]
        pub(crate) struct Settings {
            pub key: Option<[u8; 32]>,
            $(pub $name: $field,)*
        }

        impl fmt::Debug for Settings {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("Settings")
                    .field("key", &self.key.map(|_| "hidden"))
                    $(.field(stringify!($name), &self.$name))*
                    .finish()
            }
        }

        /// What one source gives.
        #[derive(Clone, Debug, Default)]
        pub(super) struct Layer {
            pub key: Option<(KeySource, Origin)>,
            $(pub $name: Option<$field>,)*
        }

        impl Config {$(
            $(#[$doc])*
            pub fn $name(mut self, $argument: $given) -> Self {
                self.built.$name = Some($convert);
                self
            }
        )*}

        impl Layer {
            const TABLE: &[&str] = &[$(stringify!($name)),*];

            pub(super) fn or(self, lower: Self) -> Self {
                Self { key: self.key.or(lower.key), $($name: self.$name.or(lower.$name),)* }
            }

            fn parse(&mut self, name: &str, text: &str) -> Result<(), String> {
                match name {
                    $(stringify!($name) => {
                        let value: $field = $parse(text)?.into();
                        $($check(&value)?;)?
                        self.$name = Some(value);
                    })*
                    _ => return Err("no such setting".into()),
                }
                Ok(())
            }

            pub(super) fn finish(self) -> Result<Settings, ConfigError> {
                let settings = Settings {
                    key: self.key.map(|(key, origin)| key.derive(&origin)).transpose()?,
                    $($name: self.$name.unwrap_or($default),)*
                };
                // Text was checked as it was read, so what fails here came from the builder.
                $($($check(&settings.$name)
                    .map_err(|reason| Origin::Builder.invalid(stringify!($name), reason))?;)?)*
                Ok(settings)
            }
        }
    };
}

settings! {
    /// The transports that may be used. One that is named and cannot be had is an error.
    /// By default, whichever can be had.
    transports(names: impl IntoIterator<Item = Transport> => Some(Vec::from_iter(names))):
        Option<Vec<Transport>> = None, list::<Transport>, value::configurable;
    /// How TCP sockets are driven.
    driver(driver: Driver => driver): Driver = Driver::default(), |text| choice(Driver::ALL, text);
    /// The address to listen on. By default, all of them.
    bind(address: IpAddr => Some(address)): Option<IpAddr> = None, value::address;
    /// The ports to listen on: the first free one is taken. By default the kernel picks one.
    ports(range: RangeInclusive<u16> => range):
        RangeInclusive<u16> = 0..=0, value::ports, value::ascending;
    /// The network interfaces whose addresses peers are told, best first. By default, any.
    ///
    /// An entry is a name, a pattern such as `ib*`, or a subnet such as `10.1.0.0/16`. One that
    /// matches nothing on this host is passed over. `^` excludes its entry and all that follow.
    interfaces(names: impl IntoIterator<Item: Into<String>> => value::strings(names)):
        Vec<String> = Vec::new(), list::<String>, Interfaces::parse;
    /// The addresses that peers are told in place of this host's own, as behind NAT.
    advertise(addresses: impl IntoIterator<Item = IpAddr> => Vec::from_iter(addresses)):
        Vec<IpAddr> = Vec::new(), value::addresses;
    /// The port that peers are told in place of the one listened on.
    advertise_port(port: u16 => Some(port)): Option<u16> = None, number::<u16>;
    /// Admits anyone who knows `HOST:PORT`, with no key. Off by default.
    open(on: bool => on): bool = false, switch;
    /// This endpoint never dials: it uses only the links that peers make. Off by default.
    no_connect(on: bool => on): bool = false, switch;
    /// Peers must never dial this endpoint. Off by default.
    firewalled(on: bool => on): bool = false, switch;
    /// The most operations that may be outstanding on an endpoint. 262144 by default.
    queue_depth(operations: usize => operations): usize = 262_144, number::<usize>, at_least(1);
    /// The most bytes held for one peer's messages that have no receive yet. 4 MiB by default.
    unexpected_bytes(bytes: usize => bytes): usize = 4 << 20, size;
    /// The most bytes held for such messages of all peers together. By default 256 MiB, or 64 times
    /// `unexpected_bytes` if that is more.
    unexpected_total(bytes: usize => Some(bytes)): Option<usize> = None, size;
    /// The most messages held for one peer that have no receive yet. 65536 by default.
    unexpected_headers(messages: u32 => messages): u32 = 65_536, number::<u32>, at_least(1);
    /// The largest message sent before its receive is known. By default each transport chooses.
    eager_limit(bytes: usize => Some(bytes)): Option<usize> = None, size;
    /// The size of a large transfer's fragments, 64 or more. By default each transport chooses.
    chunk(bytes: usize => Some(bytes)): Option<usize> = None, size, value::chunk;
    /// How many single copies or RDMA transfers a link runs at once, and how many fragments each
    /// RDMA transfer has in flight. 4 by default.
    transfer_window(fragments: usize => fragments): usize = 4, number::<usize>, at_least(1);
    /// How long making a link may take. 4 s by default.
    connect_timeout(limit: Duration => limit):
        Duration = Duration::from_secs(4), value::duration, timeout;
    /// How long a link waits for some path to reach its peer's host. 15 s by default.
    peer_timeout(limit: Duration => limit):
        Duration = Duration::from_secs(15), value::duration, timeout;
    /// How long a cancel may wait before it resets the link's connection. 1 s by default.
    cancel_grace(limit: Duration => limit):
        Duration = Duration::from_secs(1), value::duration, timeout;
    /// When TCP sends go from the user's pages without a copy.
    zero_copy(when: ZeroCopy => when): ZeroCopy = ZeroCopy::default(), |text| choice(ZeroCopy::ALL, text);
    /// The TCP congestion control algorithm, such as `cubic`.
    congestion(name: impl Into<String> => Some(name.into())):
        Option<String> = None, |text| word(text).map(|name| name.to_ascii_lowercase());
    /// Large messages on one host are copied straight between the processes. On by default.
    single_copy(on: bool => on): bool = true, switch;
    /// Sender and receiver share the work of a single copy. On by default.
    split_copy(on: bool => on): bool = true, switch;
    /// Shared memory writes streams and long messages past the sender's cache. By default, only on
    /// AMD processors.
    bypass_cache(on: bool => Some(on)): Option<bool> = None, switch;
    /// The RDMA device, such as `mlx5_0`. By default, one with an active port.
    rdma_device(name: impl Into<String> => Some(name.into())): Option<String> = None, word;
    /// The RDMA device's port. By default, an active one.
    rdma_port(port: u8 => Some(port)): Option<u8> = None, number::<u8>;
    /// The index of the RDMA port's GID. By default one is chosen.
    rdma_gid(index: u8 => Some(index)): Option<u8> = None, number::<u8>;
    /// The RDMA partition key, such as `0x8001`. By default the port's first with full membership.
    rdma_pkey(key: u16 => Some(key)): Option<u16> = None, value::partition_key;
    /// The RDMA service level, up to 15. By default 0, or on RoCE the traffic class's priority.
    rdma_service_level(level: u8 => Some(level)):
        Option<u8> = None, number::<u8>, value::service_level;
    /// The traffic class of RDMA packets: on RoCE, four times the DSCP. By default the port's.
    rdma_traffic_class(class: u8 => Some(class)): Option<u8> = None, number::<u8>;
    /// How long an RDMA packet waits for its acknowledgement before it is sent again. 67 ms by default.
    rdma_timeout(limit: Duration => limit):
        Duration = Duration::from_millis(67), value::duration, timeout;
    /// A file to which each endpoint appends a line with its counters, as it closes. By default none.
    counters_file(path: impl Into<PathBuf> => Some(path.into())):
        Option<PathBuf> = None, |text| Ok::<_, String>(PathBuf::from(text));
    /// The same user can look at this endpoint with `spinwire why` and `spinwire top`. On by default.
    inspect(on: bool => on): bool = true, switch;
    /// What a poller does when it has no work, unless its own entry says otherwise.
    idle(policy: Idle => policy): Idle = Idle::default(), |text| choice(Idle::ALL, text);
    /// Where an engine's pollers run. By default there is one, placed automatically.
    pollers(entries: impl IntoIterator<Item = Poller> => Vec::from_iter(entries)):
        Vec<Poller> = Vec::new(), |text| Poller::from_text(text).map(|entry| vec![entry]);
}

impl Settings {
    /// `unexpected_total`, with its default. It is low enough that sums of credit cannot overflow.
    pub(crate) fn total_unexpected(&self) -> u64 {
        let default = self.unexpected_bytes.saturating_mul(64).max(256 << 20);
        (self.unexpected_total.unwrap_or(default) as u64).min(1 << 62)
    }
}

impl Layer {
    /// The names that users are told about.
    pub(super) fn names() -> Vec<&'static str> {
        let table = Self::TABLE.iter().copied();
        table.chain(["key", "key_file"]).collect()
    }

    pub(super) fn knows(name: &str) -> bool {
        Self::TABLE.contains(&name) || matches!(name, "key" | "key_file")
    }

    /// Gives a setting the value that `text` spells.
    pub(super) fn set(
        &mut self,
        name: &str,
        text: &str,
        origin: &Origin,
    ) -> Result<(), ConfigError> {
        let key = match name {
            "key" => KeySource::Text(text.to_owned()),
            "key_file" => KeySource::File(origin.locate(text)),
            _ => {
                self.parse(name, text.trim())
                    .map_err(|reason| origin.invalid(name, reason))?;
                if name == "counters_file" {
                    self.counters_file = Some(Some(origin.locate(text.trim())));
                } else if name == "pollers" {
                    for entry in self.pollers.iter_mut().flatten() {
                        entry.origin = origin.clone();
                    }
                }
                return Ok(());
            }
        };
        match self.key.replace((key, origin.clone())) {
            Some(_) => Err(origin.invalid(name, "give either key or key_file, not both")),
            None => Ok(()),
        }
    }
}
