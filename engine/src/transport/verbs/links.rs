//! An endpoint's queue pairs, found by the protocol's slot or by the device's number.

use foldhash::HashMap;

use super::link::{Link, Phase};

#[derive(Default)]
pub(super) struct Links {
    by_slot: Vec<Option<Box<Link>>>,
    /// The slots of those, by queue pair number.
    slots: HashMap<u32, u32>,
    /// Links that have given up their slot, and are in the error state.
    pub draining: Vec<Link>,
}

impl Links {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.draining.is_empty()
    }

    pub fn insert(&mut self, link: Link) {
        let slot = link.slot as usize;
        self.slots.insert(link.pair.number(), link.slot);
        self.by_slot
            .resize_with(self.by_slot.len().max(slot + 1), || None);
        self.by_slot[slot] = Some(Box::new(link));
    }

    pub fn remove(&mut self, slot: u32) -> Option<Link> {
        let link = self.by_slot.get_mut(slot as usize)?.take()?;
        self.slots.remove(&link.pair.number());
        Some(*link)
    }

    #[inline(always)]
    pub fn get(&mut self, slot: u32) -> Option<&mut Link> {
        self.by_slot.get_mut(slot as usize)?.as_deref_mut()
    }

    /// The link in `slot`, if the protocol may use it.
    #[inline(always)]
    pub fn open(&mut self, slot: u32) -> Option<&mut Link> {
        self.get(slot)
            .filter(|link| matches!(link.phase, Phase::Open))
    }

    #[inline]
    pub fn numbered(&mut self, number: u32) -> Option<&mut Link> {
        match self.slots.get(&number) {
            Some(&slot) => self.get(slot),
            None => self
                .draining
                .iter_mut()
                .find(|link| link.pair.number() == number),
        }
    }

    /// The link in `slot`, and those that were there before it.
    pub fn in_slot(&mut self, slot: u32) -> impl Iterator<Item = &mut Link> {
        let present = self
            .by_slot
            .get_mut(slot as usize)
            .and_then(|link| link.as_deref_mut());
        present.into_iter().chain(
            self.draining
                .iter_mut()
                .filter(move |link| link.slot == slot),
        )
    }

    pub fn slots(&self) -> Vec<u32> {
        self.slots.values().copied().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.by_slot
            .iter()
            .flatten()
            .map(|link| &**link)
            .chain(&self.draining)
    }
}
