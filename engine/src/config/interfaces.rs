//! Choosing network interfaces by name, pattern or subnet, as Open MPI, UCX and NCCL do.

use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::excerpt;

#[derive(Debug)]
enum Entry {
    /// `*` stands for any text, and `?` for any character.
    Name(WildMatch),
    Subnet(IpNet),
}

/// The setting `interfaces`.
#[derive(Debug, Default)]
pub(crate) struct Interfaces {
    wanted: Vec<Entry>,
    excluded: Vec<Entry>,
}

impl Entry {
    fn parse(text: &str) -> Result<Entry, String> {
        let (address, length) = text.split_once('/').unzip();
        let address = address.unwrap_or(text).trim_matches(['[', ']']);
        let subnet = address
            .parse()
            .ok()
            .and_then(|address: IpAddr| match length {
                Some(length) => IpNet::new(address, length.parse().ok()?).ok(),
                None => Some(address.into()),
            });
        match subnet {
            Some(subnet) => Ok(Entry::Subnet(subnet)),
            None if length.is_none() => Ok(Entry::Name(WildMatch::new_case_insensitive(text))),
            None => Err(format!(
                "{} is not a subnet such as 10.1.0.0/16 or fd00::/64",
                excerpt(text)
            )),
        }
    }

    fn matches(&self, name: &str, address: IpAddr) -> bool {
        // `eth0:1` labels a second address of `eth0`.
        let device = name.split(':').next().unwrap_or(name);
        match self {
            Entry::Name(pattern) => pattern.matches(name) || pattern.matches(device),
            Entry::Subnet(subnet) => subnet.contains(&address),
        }
    }
}

impl Interfaces {
    /// A `^` excludes its own entry and all that follow it.
    pub fn parse(entries: &[String]) -> Result<Interfaces, String> {
        let (mut all, mut excludes) = (Interfaces::default(), false);
        for text in entries.iter().flat_map(|it| super::value::items(it)) {
            excludes |= text.starts_with('^');
            match (text.trim_start_matches('^'), excludes) {
                ("", _) => {}
                (text, true) => all.excluded.push(Entry::parse(text)?),
                (text, false) => all.wanted.push(Entry::parse(text)?),
            }
        }
        match excludes && all.excluded.is_empty() {
            true => Err("nothing follows the ^; write it as in ^docker0".into()),
            false => Ok(all),
        }
    }

    pub fn names_any(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// The place of the first entry that asks for an interface's address, if that may be used.
    pub fn rank(&self, name: &str, address: IpAddr) -> Option<usize> {
        let matches = |entry: &Entry| entry.matches(name, address);
        match self.wanted.iter().position(matches) {
            _ if self.excluded.iter().any(matches) => None,
            None if !self.names_any() => Some(0),
            place => place,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(setting: &str) -> Result<String, String> {
        let host = [
            ("eth0", "192.0.2.7"),
            ("eth0:1", "10.2.0.7"),
            ("ib0", "10.1.0.7"),
            ("ibP1s0", "fd00::7"),
            ("docker0", "172.17.0.1"),
        ];
        let interfaces = Interfaces::parse(&[setting.into()])?;
        let rank =
            |(name, ip): (_, &str)| Some((interfaces.rank(name, ip.parse().unwrap())?, name));
        let mut ranked = Vec::from_iter(host.into_iter().filter_map(rank));
        ranked.sort_by_key(|it| it.0);
        Ok(Vec::from_iter(ranked.iter().map(|it| it.1)).join(" "))
    }

    #[test]
    fn names_patterns_subnets_and_exclusions_choose_in_order() {
        for (setting, expected) in [
            ("ib*", "ib0 ibP1s0"),
            ("IB?, absent0, eth0:1", "ib0 eth0:1"),
            ("*p*0,eth0", "ibP1s0 eth0 eth0:1"),
            ("10.1.0.0/16", "ib0"),
            ("10.9.9.9/8", "eth0:1 ib0"),
            ("fd00::/64,192.0.2.7", "ibP1s0 eth0"),
            ("::/0", "ibP1s0"),
            ("^docker0", "eth0 eth0:1 ib0 ibP1s0"),
            ("^ docker0,eth0", "ib0 ibP1s0"),
            ("^docker*,^10.0.0.0/8", "eth0 ibP1s0"),
            ("ib*,^ib0", "ibP1s0"),
            ("ib", ""),
        ] {
            assert_eq!(chosen(setting).as_deref(), Ok(expected), "{setting}");
        }
    }

    #[test]
    fn a_bad_subnet_is_refused() {
        for setting in ["10.1.0.0/33", "10.1/16", "eth0/24", "10.1.0.0/", "^"] {
            assert!(chosen(setting).is_err(), "{setting}");
        }
    }
}
