//! What must hold for any input to our own parsers. Each function panics if it does not.
//!
//! The targets in `fuzz/` call these, and so do the seeded property tests.

use crate::Address;
pub use crate::protocol::fuzzing::{frames, hello};
pub use crate::runtime::placement::fuzzing::{cpu_list, rankfile};

/// An address that is accepted survives both of its forms.
pub fn address(input: &[u8]) {
    let mut padded = input.to_vec();
    padded.resize(input.len().max(Address::LEN), 0);
    // Only a token address is parsed as text: any other text would be given to a name server.
    let text = format!("spinwire:A{}", String::from_utf8_lossy(input));
    let parsed = [
        Address::from_bytes(input),
        Address::from_bytes(&padded),
        text.parse(),
    ];
    for address in parsed.into_iter().flatten() {
        assert!(!address.sockets().is_empty());
        assert_eq!(
            Address::from_bytes(&address.to_bytes()),
            Ok(address.clone())
        );
        assert_eq!(address.to_string().parse(), Ok(address));
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, SocketAddr};

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn texts(words: &'static [&'static str]) -> impl Strategy<Value = String> {
        vec(prop::sample::select(words), 0..12).prop_map(|words| words.concat())
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_frames_harm_only_their_link(scripts in vec(vec(any::<u8>(), 0..300), 8)) {
            scripts.iter().for_each(|script| frames(script));
        }

        #[test]
        fn only_a_proof_gets_a_link(script in vec(any::<u8>(), 0..300)) {
            hello(&script);
        }

        #[test]
        fn an_address_survives_its_forms_and_any_damage(
            (token, host, port, firewalled) in any::<(Option<[u8; 16]>, u32, u16, bool)>(),
            ips in vec(any::<IpAddr>(), 1..9),
            (at, change) in (0..Address::LEN, any::<u8>()),
        ) {
            let sockets = ips.iter().map(|&ip| SocketAddr::new(ip, port));
            let whole = Address { host, firewalled, ..Address::new(token, port, sockets) };
            prop_assert_eq!(whole.sockets()[0].ip(), ips[0]);
            let mut bytes = whole.to_bytes();
            prop_assert_eq!(Address::from_bytes(&bytes), Ok(whole));
            address(&bytes);
            bytes[at] ^= change;
            address(&bytes);
            address(&bytes[..at]);
        }

        #[test]
        fn any_cpu_list_is_refused_or_real(text in texts(&[
            "0", "7", "8191", "-", ",", ":", ".", " ", "0x", "f", "é", "core:", "all", "map_cpu:",
        ])) {
            cpu_list(text.as_bytes());
        }

        #[test]
        fn any_rankfile_is_refused_or_sound(text in texts(&[
            "0", "1", "7", "-", ",", ":", ";", "*", "s", "#", "é", "\nrank 1=a slot=",
        ])) {
            rankfile(format!("rank 0=a slot={text}").as_bytes());
        }
    }
}
