//! The store of unexpected messages.

use std::ops::{Index, IndexMut};

use crate::protocol::frame::Envelope;
use crate::protocol::matching::{Pattern, Unexpected};
use crate::protocol::session::{Credit, SessionId};
use crate::types::Space;
use crate::wire::Rkey;
use crate::{Buffer, Claim, Error, OpId};

#[derive(Debug)]
pub enum Body {
    /// Its bytes. They are fewer than all if it was put back by a receive that was too small.
    Here(Buffer),
    /// Its bytes are with its sender.
    Rendezvous { rkey: Option<Rkey>, confirm: bool },
    /// A bounce receive is taking `len` of its bytes.
    Arriving { bounce: OpId, len: usize },
    /// Its bytes will never come, and whichever receive takes it must hear of that.
    Lost(Error),
    /// It stands for messages that were lost with a lane, and every tag matches it.
    Gap,
}

#[derive(Debug)]
pub struct Message {
    pub source: SessionId,
    pub envelope: Envelope,
    pub len: usize,
    /// Its place among its source's messages. A gap has that of the message that follows it.
    pub sequence: u64,
    pub body: Body,
    /// The sender's id, while the sender waits to hear about it.
    pub id: Option<u64>,
    /// False once it has matched, even if it has been put back since.
    pub is_recallable: bool,
}

impl Message {
    /// The room that it takes.
    #[inline(always)]
    pub fn credit(&self) -> Credit {
        Credit::one(match &self.body {
            Body::Here(copy) => copy.len(),
            Body::Arriving { len, .. } => *len,
            Body::Rendezvous { .. } | Body::Lost(_) | Body::Gap => 0,
        })
    }

    #[inline(always)]
    pub fn is_gap(&self) -> bool {
        matches!(self.body, Body::Gap)
    }
}

#[derive(Debug)]
struct Slot {
    generation: u32,
    /// Whether it is hidden from matching.
    is_claimed: bool,
    message: Option<Message>,
}

#[derive(Debug, Default)]
pub struct Messages {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// The ones not claimed: by space.
    queues: [Unexpected; 3],
    /// The generation of a new slot.
    brand: u32,
}

impl Messages {
    pub fn new(brand: u32) -> Messages {
        Messages {
            brand,
            ..Messages::default()
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Without the markers of gaps.
    pub fn count(&self) -> usize {
        self.len() - self.queues.iter().flat_map(Unexpected::gaps).count()
    }

    #[inline(always)]
    pub fn queue(&self, space: Space) -> &Unexpected {
        &self.queues[space as usize]
    }

    /// The oldest that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, space: Space, pattern: Pattern) -> Option<u32> {
        self.queues[space as usize].find(pattern)
    }

    /// Adds the newest of its source.
    #[inline(always)]
    pub fn push(&mut self, message: Message) -> u32 {
        let slot = self.free.pop().unwrap_or_else(|| self.grow());
        let Envelope { space, tag, .. } = message.envelope;
        self.queues[space as usize].push(slot, message.source, tag);
        let place = &mut self.slots[slot as usize];
        debug_assert!(place.message.is_none());
        place.is_claimed = false;
        // Forgetting that it is empty saves a look at it.
        std::mem::forget(place.message.replace(message));
        slot
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let generation = self.brand;
        self.slots.push(Slot {
            generation,
            is_claimed: false,
            message: None,
        });
        self.slots.len() as u32 - 1
    }

    /// Adds one in its place among those of its source.
    pub fn insert(&mut self, message: Message) -> u32 {
        let slot = self.push(message);
        self.claim(slot);
        self.reveal(slot);
        slot
    }

    /// Shows a claimed message to matching, right after the earlier ones from its source.
    pub fn reveal(&mut self, slot: u32) {
        debug_assert!(self.is_claimed(slot));
        self.slots[slot as usize].is_claimed = false;
        let Message {
            source,
            sequence,
            envelope,
            ..
        } = self[slot];
        let theirs = (self.queue(envelope.space).slots()).filter(|&it| self[it].source == source);
        let precedes = |it: &Message| it.sequence < sequence + u64::from(it.is_gap());
        let previous = theirs.take_while(|&it| precedes(&self[it])).last();
        let (is_gap, queue) = (
            self[slot].is_gap(),
            &mut self.queues[envelope.space as usize],
        );
        queue.insert_after(previous, slot, source, envelope.tag);
        if is_gap {
            queue.mark_gap(slot);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) -> Message {
        self.claim(slot);
        self.free.push(slot);
        let place = &mut self.slots[slot as usize];
        place.generation = place.generation.wrapping_add(1);
        place.message.take().expect("claiming found it")
    }

    /// Hides a message from matching.
    #[inline(always)]
    pub fn claim(&mut self, slot: u32) -> Claim {
        if !std::mem::replace(&mut self.slots[slot as usize].is_claimed, true) {
            self.queues[self[slot].envelope.space as usize].remove(slot);
        }
        Claim(u64::from(self.slots[slot as usize].generation) << 32 | u64::from(slot))
    }

    pub fn is_claimed(&self, slot: u32) -> bool {
        self.slots[slot as usize].is_claimed
    }

    /// The slot that a claim names, unless it has been used.
    pub fn claimed(&self, Claim(token): Claim) -> Option<u32> {
        let slot = self.slots.get(token as u32 as usize)?;
        let is_it = slot.generation == (token >> 32) as u32 && slot.message.is_some();
        (is_it && slot.is_claimed).then_some(token as u32)
    }

    /// The slots of those that are `chosen`, claimed or not.
    pub fn select(&self, chosen: impl Fn(&Message) -> bool) -> Vec<u32> {
        let slots = (0..).zip(&self.slots);
        let slots = slots.filter(|(_, slot)| slot.message.as_ref().is_some_and(&chosen));
        slots.map(|(slot, _)| slot).collect()
    }
}

impl Index<u32> for Messages {
    type Output = Message;

    #[inline(always)]
    fn index(&self, slot: u32) -> &Message {
        (self.slots[slot as usize].message.as_ref()).expect("only live slots are listed")
    }
}

impl IndexMut<u32> for Messages {
    #[inline(always)]
    fn index_mut(&mut self, slot: u32) -> &mut Message {
        (self.slots[slot as usize].message.as_mut()).expect("only live slots are listed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(sequence: u64, body: Body) -> Message {
        let envelope = Envelope {
            space: Space::Tagged,
            tag: 0,
            data: None,
        };
        Message {
            source: 1,
            envelope,
            len: 0,
            sequence,
            body,
            id: None,
            is_recallable: false,
        }
    }

    #[test]
    fn a_message_that_is_put_back_stays_behind_its_gap() {
        let (mut messages, lost) = (Messages::new(0), || Body::Lost(Error::Withdrawn));
        let slots = [(5, Body::Gap), (5, lost()), (4, lost())]
            .map(|(sequence, body)| messages.insert(message(sequence, body)));
        let order = Vec::from_iter(messages.queue(Space::Tagged).slots());
        assert_eq!(
            (order, messages.count()),
            (vec![slots[2], slots[0], slots[1]], 2)
        );
    }

    #[test]
    fn a_claim_hides_its_message_and_is_good_once() {
        let mut messages = Messages::new(9);
        let slot = messages.push(message(1, Body::Lost(Error::Withdrawn)));
        let claim = messages.claim(slot);
        assert_eq!(messages.find(Space::Tagged, Pattern::new(None, 0, 0)), None);
        assert_eq!(messages.claimed(claim), Some(slot));
        messages.remove(slot);
        let again = messages.push(message(2, Body::Lost(Error::Withdrawn)));
        messages.claim(again);
        assert_eq!((again, messages.claimed(claim)), (slot, None));
    }
}
