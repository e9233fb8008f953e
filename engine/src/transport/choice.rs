//! Agreeing on a transport inside the handshake.
//!
//! The acceptor states its abilities, the dialler offers what both might use, and the acceptor
//! takes the best offer that really works. Offers and answers are lists of entries: a transport's
//! code, a length byte, and that transport's own terms.

use super::{Transports, host};
use crate::config::Settings;
use crate::wire::{Acceptor, LaneId, Parting, Transport as _};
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
    pub fn new() -> Allowed {
        let machine = host::machine_id();
        Allowed { codes: 0, machine }
    }

    /// Allows a transport, if the settings do and it can be had. Only opening it tells that.
    pub fn admit<T>(
        &mut self,
        transport: Transport,
        settings: &Settings,
        open: impl FnOnce() -> Result<T, String>,
    ) -> Result<Option<T>, OpenError> {
        let named = (settings.transports.as_ref()).map(|named| named.contains(&transport));
        match (named != Some(false)).then(open).transpose() {
            Ok(opened) => {
                let admitted = |it: &&(Transport, u8)| it.0 == transport && opened.is_some();
                self.codes |= PREFERENCE.iter().find(admitted).map_or(0, |it| it.1);
                Ok(opened)
            }
            Err(reason) if named.is_some() => Err(OpenError::Unavailable { transport, reason }),
            Err(reason) => {
                crate::log::info!("not using {transport}: {reason}");
                Ok(None)
            }
        }
    }

    /// Those that this side allows, among the codes in `theirs`.
    pub fn usable(&self, theirs: u8) -> impl Iterator<Item = (Transport, u8)> + use<> {
        let common = self.codes & theirs;
        (PREFERENCE.into_iter()).filter(move |(_, code)| common & code != 0)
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
    pub(super) fn make_offer(&mut self, slot: u32, abilities: &[u8]) -> Vec<u8> {
        let Some((&theirs, rest)) = abilities.split_first() else {
            return Vec::new();
        };
        let machine = rest.first_chunk().map_or(0, |&id| u64::from_le_bytes(id));
        let acceptor = Acceptor {
            is_on_this_machine: machine == self.allowed.machine,
            allows_tcp: self.allowed.usable(theirs).any(|it| it.0 == Transport::Tcp),
        };
        let offers = self.allowed.usable(theirs).filter_map(|(name, code)| {
            let terms = on!((&mut) self, name, |it| it.offer(slot, acceptor))?;
            Some(entry(code, &terms))
        });
        offers.flatten().collect()
    }

    /// Only verbs holds trials, and by then the acceptor has turned shared memory down.
    pub(super) fn make_next_offer(&mut self, slot: u32, request: &[u8]) -> Option<Vec<u8>> {
        let offers = self
            .allowed
            .usable(u8::MAX)
            .filter(|it| it.0 != Transport::Shm);
        let offers = offers.map(|(name, code)| {
            let terms = on!((&mut) self, name, |it| it.offer_again(slot, request))?;
            Some(entry(code, &terms))
        });
        Some(offers.collect::<Option<Vec<_>>>()?.concat())
    }

    pub(super) fn choose(
        &mut self,
        slot: u32,
        offer: &[u8],
        resumes: bool,
    ) -> Option<(LaneId, Vec<u8>)> {
        self.allowed.usable(u8::MAX).find_map(|(name, code)| {
            let terms = terms_in(offer, code).filter(|_| !resumes || name != Transport::Shm)?;
            let Some(answer) = on!((&mut) self, name, |it| it.answer(slot, terms)) else {
                // A worse transport must wait for the outcome of a trial.
                return on!((&) self, name, |it| it.trial(slot)).map(|_| None);
            };
            let lane = LaneId::new(slot, name);
            self.tcp.establish(lane);
            Some(Some((lane, entry(code, &answer))))
        })?
    }

    pub(super) fn adopt(&mut self, slot: u32, answer: &[u8]) -> Option<LaneId> {
        let (chosen, terms) = (self.allowed.usable(u8::MAX))
            .find_map(|(name, code)| Some((name, terms_in(answer, code)?)))?;
        for (name, _) in self.allowed.usable(u8::MAX) {
            if name == chosen {
                on!((&mut) self, name, |it| it.confirm(slot, terms))?;
            } else if name != Transport::Tcp {
                on!((&mut) self, name, |it| it.close(slot, Parting::Reset));
            }
        }
        let lane = LaneId::new(slot, chosen);
        self.tcp.establish(lane);
        Some(lane)
    }
}
