//! Choosing network interfaces by name, pattern or subnet, as Open MPI, UCX and NCCL do.

use std::net::IpAddr;

use super::excerpt;

#[derive(Debug)]
enum Entry {
    /// In lower case. `*` stands for any text, and `?` for any character.
    Name(Vec<char>),
    /// An address, and how many of its first bits count.
    Subnet(IpAddr, u32),
}

/// The setting `interfaces`.
#[derive(Debug, Default)]
pub(crate) struct Interfaces {
    wanted: Vec<Entry>,
    excluded: Vec<Entry>,
}

/// An address's bits, from the top of the number, and how many there are.
fn bits(address: IpAddr) -> (u128, u32) {
    match address {
        IpAddr::V4(it) => (u128::from(it.to_bits()) << 96, 32),
        IpAddr::V6(it) => (it.to_bits(), 128),
    }
}

fn fits(pattern: &[char], name: &[char]) -> bool {
    // Which beginnings of the name the pattern so far fits.
    let mut ends = Vec::from_iter((0..=name.len()).map(|end| end == 0));
    for &wanted in pattern {
        let next = |end: usize| match wanted {
            '*' => ends[..=end].contains(&true),
            _ => end > 0 && ends[end - 1] && (wanted == '?' || wanted == name[end - 1]),
        };
        ends = (0..=name.len()).map(next).collect();
    }
    ends[name.len()]
}

impl Entry {
    fn parse(text: &str) -> Result<Entry, String> {
        let (address, length) = text.split_once('/').unzip();
        let address = address.unwrap_or(text).trim_matches(['[', ']']);
        let subnet = address.parse().ok().and_then(|address| {
            let most = bits(address).1;
            let length = length.map_or(Some(most), |it| it.parse().ok())?;
            (length <= most).then_some(Entry::Subnet(address, length))
        });
        match subnet {
            Some(subnet) => Ok(subnet),
            None if length.is_none() => Ok(Entry::Name(text.to_lowercase().chars().collect())),
            None => Err(format!(
                "{} is not a subnet such as 10.1.0.0/16 or fd00::/64",
                excerpt(text)
            )),
        }
    }

    fn matches(&self, name: &str, address: IpAddr) -> bool {
        match *self {
            // `eth0:1` labels a second address of `eth0`.
            Entry::Name(ref pattern) => [Some(name), name.split(':').next()]
                .into_iter()
                .flatten()
                .any(|name| fits(pattern, &Vec::from_iter(name.to_lowercase().chars()))),
            Entry::Subnet(subnet, length) => {
                let ((subnet, family), (address, own)) = (bits(subnet), bits(address));
                family == own && (subnet ^ address).leading_zeros() >= length
            }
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
