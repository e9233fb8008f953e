//! Agreeing on a transport inside the handshake.
//!
//! The acceptor states its abilities, the dialler offers what both might use, and the acceptor
//! takes the best offer that really works. Offers and answers are lists of entries: a transport's
//! code, a length byte, and that transport's own terms.

use super::{Transports, Verbs, host};
use crate::protocol::wire::{LinkId, Parting};
use crate::runtime::config::Settings;
use crate::{OpenError, Transport};

/// Best first, each with its code, which is also its bit in the abilities.
const PREFERENCE: [(Transport, u8); 3] = [
    (Transport::Shm, 2),
    (Transport::Verbs, 4),
    (Transport::Tcp, 1),
];

#[derive(Debug)]
pub(super) struct Allowed {
    codes: u8,
    machine: u64,
}

impl Allowed {
    /// Also returns the RDMA device, since opening it is the only way to know that it can be had.
    pub fn new(settings: &Settings) -> Result<(Allowed, Option<Verbs>), OpenError> {
        let (mut codes, mut verbs) = (0, None);
        for (transport, code) in PREFERENCE {
            let named = settings
                .transports
                .as_ref()
                .map(|named| named.contains(&transport));
            let lacking = match transport {
                Transport::Shm if named != Some(false) => super::shm::check().err(),
                Transport::Verbs if named != Some(false) => Verbs::open(settings)
                    .map(|opened| verbs = Some(opened))
                    .err(),
                _ => None,
            };
            match (named, lacking) {
                (Some(true), Some(reason)) => {
                    return Err(OpenError::Unavailable { transport, reason });
                }
                (Some(true) | None, None) => codes |= code,
                (None, Some(reason)) => crate::log::info!("not using {transport}: {reason}"),
                _ => {}
            }
        }
        let machine = host::machine_id();
        Ok((Allowed { codes, machine }, verbs))
    }

    pub fn abilities(&self) -> Vec<u8> {
        [&[self.codes][..], &self.machine.to_le_bytes()].concat()
    }
}

fn entry(code: u8, terms: &[u8]) -> Vec<u8> {
    [&[code, terms.len() as u8][..], terms].concat()
}

fn terms_in(mut entries: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        let (&[code, len], rest) = entries.split_first_chunk()?;
        let terms;
        (terms, entries) = rest.split_at_checked(len.into())?;
        if code == wanted {
            return Some(terms);
        }
    }
}

impl Transports {
    fn usable(&self, theirs: u8) -> impl Iterator<Item = (Transport, u8)> + use<> {
        let common = self.allowed.codes & theirs;
        PREFERENCE
            .into_iter()
            .filter(move |(_, code)| common & code != 0)
    }

    pub(super) fn make_offer(&mut self, slot: u32, abilities: &[u8]) -> Vec<u8> {
        let Some((&theirs, rest)) = abilities.split_first() else {
            return Vec::new();
        };
        let machine = rest.first_chunk().map_or(0, |&id| u64::from_le_bytes(id));
        let same_machine = machine == self.allowed.machine;
        let has_tcp = self
            .usable(theirs)
            .any(|(transport, _)| transport == Transport::Tcp);
        let offers = self.usable(theirs).filter_map(|(transport, code)| {
            let terms = match transport {
                Transport::Shm if same_machine => self.shm.offer(slot)?,
                Transport::Verbs => self
                    .verbs
                    .as_mut()
                    .filter(|verbs| !(has_tcp && verbs.cannot_reach(machine)))?
                    .offer(slot, machine)?,
                Transport::Tcp => Vec::new(),
                _ => return None,
            };
            Some(entry(code, &terms))
        });
        offers.flatten().collect()
    }

    pub(super) fn choose(&mut self, slot: u32, offer: &[u8]) -> Option<(LinkId, Vec<u8>)> {
        self.usable(u8::MAX).find_map(|(transport, code)| {
            let terms = terms_in(offer, code)?;
            let answer = match transport {
                Transport::Shm => self.shm.answer(slot, terms)?,
                Transport::Verbs => self.verbs.as_mut()?.answer(slot, terms)?,
                Transport::Tcp => Vec::new(),
                _ => return None,
            };
            Some((self.tcp.establish(slot, transport), entry(code, &answer)))
        })
    }

    pub(super) fn adopt(&mut self, slot: u32, answer: &[u8]) -> Option<LinkId> {
        let (transport, terms) = self
            .usable(u8::MAX)
            .find_map(|(transport, code)| Some((transport, terms_in(answer, code)?)))?;
        match transport {
            Transport::Shm => self.shm.confirm(slot, terms)?,
            _ => self.shm.close(slot),
        }
        match (transport, &mut self.verbs) {
            (Transport::Verbs, verbs) => verbs.as_mut()?.confirm(slot, terms)?,
            (_, Some(verbs)) => drop(verbs.close(slot, Parting::Reset)),
            (_, None) => {}
        }
        Some(self.tcp.establish(slot, transport))
    }
}
