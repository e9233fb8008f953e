//! The values that settings take, and how they are spelled.

use std::fmt::Display;
use std::net::IpAddr;
use std::num::{IntErrorKind, ParseIntError};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::excerpt;
use crate::Transport;
use crate::types::named;

named! {
    /// How TCP sockets are driven.
    ///
    /// With io_uring, each thread that opens or polls an endpoint keeps one ring until it exits.
    #[derive(Default)]
    Driver {
        /// io_uring where the kernel allows it, else epoll. The default.
        #[default]
        Auto = "auto",
        /// io_uring, or an error.
        IoUring = "io_uring",
        /// epoll.
        Epoll = "epoll",
    }
}

named! {
    /// When TCP sends go from the user's pages without a copy.
    #[derive(Default)]
    ZeroCopy {
        /// For large sends, until the kernel reports that it copied them anyway. The default.
        #[default]
        Auto = "auto",
        /// For large sends, whatever the kernel reports.
        Always = "always",
        /// Never.
        Never = "never",
    }
}

named! {
    /// What a poller does when it has no work.
    #[derive(Default)]
    Idle {
        /// Keeps polling: the lowest latency, for a core of its own.
        Spin = "spin",
        /// Spins briefly, then offers the core to other threads between polls. The default.
        #[default]
        Yield = "yield",
        /// Spins briefly, then sleeps until there is work.
        Sleep = "sleep",
    }
}

/// The one of `all` that `text` names.
pub(super) fn choice<T: Copy + Display>(all: &[T], text: &str) -> Result<T, String> {
    let names = Vec::from_iter(all.iter().map(T::to_string));
    let typed = text.trim().to_ascii_lowercase().replace('-', "_");
    let found = names
        .iter()
        .position(|name| *name == typed)
        .map(|at| all[at]);
    found.ok_or_else(|| format!("{} is not one of {}", excerpt(text), names.join(", ")))
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{} is not true or false", excerpt(text))),
    }
}

pub(super) fn number<T: FromStr<Err = ParseIntError>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: ParseIntError| {
        if *error.kind() == IntErrorKind::PosOverflow {
            let most = u128::MAX >> (128 - 8 * size_of::<T>());
            format!("{} is too large; the most is {most}", excerpt(text))
        } else {
            format!("{} is not a whole number of 0 or more", excerpt(text))
        }
    })
}

pub(super) fn partition_key(text: &str) -> Result<u16, String> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
    .ok_or_else(|| format!("{} is not a partition key such as 0x8001", excerpt(text)))
}

pub(super) fn service_level(level: &Option<u8>) -> Result<(), String> {
    match level {
        Some(level @ 16..) => Err(format!("{level} is too large; the most is 15")),
        _ => Ok(()),
    }
}

pub(super) fn size(text: &str) -> Result<usize, String> {
    let units = parse_size::Config::new().with_binary();
    let bytes = units.parse_size(text.replace(char::is_whitespace, ""));
    bytes
        .ok()
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or_else(|| format!("{} is not a size such as 8192 or \"4 MiB\"", excerpt(text)))
}

pub(super) fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.to_ascii_lowercase()).map_err(|_| {
        let text = excerpt(text);
        format!("{text} is not a time with a unit, such as \"500ms\" or \"15s\"")
    })
}

pub(super) fn word(text: &str) -> Result<String, String> {
    if text.is_empty() || text.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(format!("{} is not a name", excerpt(text)));
    }
    Ok(text.to_owned())
}

pub(super) fn address(text: &str) -> Result<IpAddr, String> {
    text.trim_matches(['[', ']']).parse().map_err(|_| {
        let text = excerpt(text);
        format!("{text} is not an IP address such as 192.0.2.7 or 2001:db8::7, with no port")
    })
}

pub(super) fn addresses(text: &str) -> Result<Vec<IpAddr>, String> {
    items(text).map(address).collect()
}

pub(super) fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (number(first), number(last)) {
        (Ok(first), Ok(last)) => Ok(first..=last),
        _ => Err(format!(
            "{} is not a port up to 65535, or a range such as \"7000-7099\"",
            excerpt(text)
        )),
    }
}

pub(super) fn list<T: FromStr<Err: Display>>(text: &str) -> Result<Vec<T>, String> {
    items(text)
        .map(|item| item.parse().map_err(|error: T::Err| error.to_string()))
        .collect()
}

pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace())
        .filter(|item| !item.is_empty())
}

pub(super) fn strings(items: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

pub(super) fn at_least<T: PartialOrd + Display>(least: T) -> impl Fn(&T) -> Result<(), String> {
    move |value| {
        if *value < least {
            return Err(format!("{value} is too small; the least is {least}"));
        }
        Ok(())
    }
}

pub(super) fn chunk(bytes: &Option<usize>) -> Result<(), String> {
    bytes.as_ref().map_or(Ok(()), at_least(64))
}

/// The upper bound keeps the sum of a clock reading and a timeout from overflowing.
pub(super) fn timeout(limit: &Duration) -> Result<(), String> {
    if !(Duration::from_millis(1)..=Duration::from_hours(24 * 7)).contains(limit) {
        return Err(format!("{limit:?} is not between 1 ms and 7 days"));
    }
    Ok(())
}

pub(super) fn ascending(ports: &RangeInclusive<u16>) -> Result<(), String> {
    if ports.is_empty() {
        let (first, last) = (ports.start(), ports.end());
        return Err(format!(
            "{first}-{last} runs backwards; write {last}-{first}"
        ));
    }
    Ok(())
}

pub(super) fn configurable(transports: &Option<Vec<Transport>>) -> Result<(), String> {
    match transports {
        Some(named) if named.is_empty() || named.contains(&Transport::Local) => {
            Err("name one or more of tcp, shm and verbs".into())
        }
        _ => Ok(()),
    }
}
