//! A port's queue pairs, found by the protocol's slot or by the device's number.

use foldhash::HashMap;

use super::lane::{Lane, Phase};

#[derive(Default)]
pub(super) struct Lanes {
    by_slot: Vec<Option<Box<Lane>>>,
    /// The slots of those, by queue pair number.
    slots: HashMap<u32, u32>,
    /// Lanes that have given up their slot and are in the error state, by queue pair number.
    pub draining: HashMap<u32, Lane>,
}

impl Lanes {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.draining.is_empty()
    }

    pub fn insert(&mut self, lane: Lane) {
        let slot = lane.slot as usize;
        self.slots.insert(lane.queue.pair.number(), lane.slot);
        self.by_slot
            .resize_with(self.by_slot.len().max(slot + 1), || None);
        self.by_slot[slot] = Some(Box::new(lane));
    }

    pub fn remove(&mut self, slot: u32) -> Option<Lane> {
        let lane = self.by_slot.get_mut(slot as usize)?.take()?;
        self.slots.remove(&lane.queue.pair.number());
        Some(*lane)
    }

    #[inline(always)]
    pub fn has_trunk(&self, slot: u32) -> bool {
        matches!(self.by_slot.get(slot as usize), Some(Some(lane)) if !lane.is_rail)
    }

    #[inline(always)]
    pub fn get(&mut self, slot: u32) -> Option<&mut Lane> {
        self.by_slot.get_mut(slot as usize)?.as_deref_mut()
    }

    /// The lane in `slot`, if the protocol may use it.
    #[inline(always)]
    pub fn open(&mut self, slot: u32) -> Option<&mut Lane> {
        self.get(slot)
            .filter(|lane| matches!(lane.phase, Phase::Open))
    }

    #[inline]
    pub fn numbered(&mut self, number: u32) -> Option<&mut Lane> {
        match self.slots.get(&number) {
            Some(&slot) => self.get(slot),
            None => self.draining.get_mut(&number),
        }
    }

    /// The lane in `slot`, and those that were there before it.
    pub fn in_slot(&mut self, slot: u32) -> impl Iterator<Item = &mut Lane> {
        let present = self
            .by_slot
            .get_mut(slot as usize)
            .and_then(|lane| lane.as_deref_mut());
        present.into_iter().chain(
            self.draining
                .values_mut()
                .filter(move |lane| lane.slot == slot),
        )
    }

    pub fn slots(&self) -> Vec<u32> {
        self.slots.values().copied().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.by_slot
            .iter()
            .flatten()
            .map(|lane| &**lane)
            .chain(self.draining.values())
    }
}
