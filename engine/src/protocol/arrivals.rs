//! Unexpected messages, and the credit that they hold.

use std::ops::{Index, IndexMut};

use super::Core;
use super::frame::{Envelope, Frame, Outcome, Transfer, Violation};
use super::link::{Credit, Inbound};
use super::matching::Unexpected;
use crate::wire::Rkey;
use crate::{Buffer, Error, OpId, Peer};

#[derive(Debug)]
pub(super) enum Body {
    Eager(Buffer),
    Offer {
        loan: Option<Rkey>,
        confirm: bool,
    },
    /// A keeper is taking `len` of its bytes.
    Arriving {
        keeper: OpId,
        len: usize,
    },
    /// What a keeper or a receive took, which is less than all if the receive was too small.
    Kept(Buffer),
    /// Its data will never come, and whichever receive takes it must hear of that.
    Lost(Error),
    /// It stands for messages that were lost with a link.
    Gap,
}

#[derive(Debug)]
pub(super) struct Arrival {
    pub source: u32,
    pub envelope: Envelope,
    pub len: usize,
    pub body: Body,
    /// The sender's id, while the sender waits to hear about it.
    pub id: Option<u64>,
    pub claimed: bool,
    /// What a recall names it by.
    pub number: u64,
    /// How many messages had come from its source, with it.
    pub place: u64,
}

impl Arrival {
    /// The room that it takes.
    #[inline(always)]
    pub fn credit(&self) -> Credit {
        Credit::one(match &self.body {
            Body::Eager(copy) | Body::Kept(copy) => copy.len(),
            Body::Arriving { len, .. } => *len,
            Body::Offer { .. } | Body::Lost(_) | Body::Gap => 0,
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Arrivals {
    /// Each with its generation.
    slots: Vec<(u32, Option<Arrival>)>,
    free: Vec<u32>,
    /// The ones not claimed: tagged, then untagged.
    pub queues: [Unexpected; 2],
    /// The generation of a new slot.
    brand: u32,
}

impl Arrivals {
    pub fn new(brand: u32) -> Arrivals {
        Arrivals {
            brand,
            ..Arrivals::default()
        }
    }

    #[inline(always)]
    fn insert(&mut self, arrival: Arrival) -> u32 {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push((self.brand, None));
            self.slots.len() as u32 - 1
        });
        let envelope = arrival.envelope;
        self.queues[usize::from(envelope.untagged)].push(slot, arrival.source, envelope.tag);
        // The slot is empty, and forgetting that saves a look at it.
        std::mem::forget(self.slots[slot as usize].1.replace(arrival));
        slot
    }

    pub fn insert_claimed(&mut self, arrival: Arrival) -> u32 {
        let slot = self.insert(arrival);
        self.claim(slot);
        slot
    }

    /// Shows a claimed message to matching, right after the earlier ones from its source.
    pub fn reveal(&mut self, slot: u32) {
        self[slot].claimed = false;
        let (source, place, envelope) = (self[slot].source, self[slot].place, self[slot].envelope);
        let space = usize::from(envelope.untagged);
        let theirs = (self.queues[space].slots()).filter(|&other| self[other].source == source);
        // A gap has the place of the message that follows it.
        let precedes = |it: &Arrival| it.place < place + u64::from(matches!(it.body, Body::Gap));
        let previous = theirs.take_while(|&other| precedes(&self[other])).last();
        self.queues[space].insert_after(previous, slot, source, envelope.tag);
    }

    #[inline(always)]
    fn remove(&mut self, slot: u32) -> Arrival {
        self.claim(slot);
        self.free.push(slot);
        let (generation, arrival) = &mut self.slots[slot as usize];
        *generation = generation.wrapping_add(1);
        arrival.take().expect("claiming found it")
    }

    /// Hides a message from matching, and returns its token.
    #[inline(always)]
    pub fn claim(&mut self, slot: u32) -> u64 {
        if !std::mem::replace(&mut self[slot].claimed, true) {
            self.queues[usize::from(self[slot].envelope.untagged)].remove(slot);
        }
        u64::from(self.slots[slot as usize].0) << 32 | u64::from(slot)
    }

    /// The slot that a token names, unless it has been used.
    pub fn claimed(&self, token: u64) -> Option<u32> {
        let (generation, arrival) = self.slots.get(token as u32 as usize)?;
        (*generation == (token >> 32) as u32 && arrival.as_ref()?.claimed).then_some(token as u32)
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &Arrival)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(slot, (_, arrival))| Some((slot, arrival.as_ref()?)))
    }
}

impl Index<u32> for Arrivals {
    type Output = Arrival;

    #[inline(always)]
    fn index(&self, slot: u32) -> &Arrival {
        self.slots[slot as usize]
            .1
            .as_ref()
            .expect("only live slots are listed")
    }
}

impl IndexMut<u32> for Arrivals {
    #[inline(always)]
    fn index_mut(&mut self, slot: u32) -> &mut Arrival {
        self.slots[slot as usize]
            .1
            .as_mut()
            .expect("only live slots are listed")
    }
}

impl Core {
    /// Takes room for one header and `bytes` from a peer.
    #[inline(always)]
    pub(super) fn hold_credit(&mut self, index: u32, bytes: usize) -> Result<(), Violation> {
        let room = &mut self.peers[index].room;
        if room.headers == 0 || room.bytes < bytes as u64 {
            return Err(Violation("a message past its credit"));
        }
        room.headers -= 1;
        room.bytes -= bytes as u64;
        if self.peers[index].owes_credit() {
            self.status_due(index);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn free_credit(&mut self, index: u32, bytes: usize) {
        self.peers[index].note_message_taken();
        let room = &mut self.peers[index].room;
        room.headers += 1;
        room.bytes += bytes as u64;
        self.owe_credit(index, bytes);
    }

    pub(super) fn owe_credit(&mut self, index: u32, bytes: usize) {
        if self.peers[index].owe_credit(Credit::one(bytes)) {
            self.status_due(index);
        }
    }

    #[inline(never)]
    pub(super) fn status_due(&mut self, index: u32) {
        self.peers[index].link.status_due = true;
        self.peers.mark_dirty(index);
    }

    /// A put's notification holds a header credit until it is reaped.
    #[cold]
    pub(super) fn notification_reaped(&mut self, peer: Option<Peer>) {
        if let Some(peer) = peer.filter(|&peer| self.peers.get(peer).is_some()) {
            self.free_credit(peer.index, 0);
        }
    }

    /// Keeps a message that no receive waits for. An offer comes with an empty payload.
    #[inline(always)]
    pub(super) fn keep(&mut self, arrival: Arrival) -> Result<(), Violation> {
        let (source, id) = (arrival.source, arrival.id);
        let bytes = arrival.credit().bytes as usize;
        if let Err(violation) = self.hold_credit(source, bytes) {
            self.drop_body(arrival.body);
            return Err(violation);
        }
        let slot = self.arrivals.insert(arrival);
        if let Some(id) = id {
            let inbound = &mut self.peers[source].link.inbound;
            inbound.insert(id, Inbound::Arrival(slot));
        }
        // A receive may give way to it.
        self.parked |= !self.watched.is_empty();
        Ok(())
    }

    /// Takes a message out of the queue, and frees its credit.
    #[inline(always)]
    pub(super) fn take_arrival(&mut self, slot: u32) -> Arrival {
        let arrival = self.arrivals.remove(slot);
        self.note_taken(arrival.source, arrival.envelope);
        self.free_credit(arrival.source, arrival.credit().bytes as usize);
        if let Some(id) = arrival.id {
            self.peers[arrival.source].link.inbound.remove(&id);
        }
        self.new_replies |= arrival.id.is_some() | self.peers[arrival.source].link.status_due;
        arrival
    }

    #[inline(always)]
    pub(super) fn drop_body(&mut self, body: Body) {
        match body {
            Body::Eager(copy) | Body::Kept(copy) => self.spare.give(copy),
            Body::Arriving { keeper, .. } => _ = self.heirs.remove(&keeper),
            Body::Offer { .. } | Body::Lost(_) | Body::Gap => {}
        }
    }

    /// Drops the chosen messages. With `lost`, a claimed one stays, to fail with that error.
    pub(super) fn drop_arrivals(&mut self, chosen: impl Fn(&Arrival) -> bool, lost: Option<Error>) {
        let slots: Vec<u32> = self
            .arrivals
            .iter()
            .filter(|(_, arrival)| chosen(arrival))
            .map(|(slot, _)| slot)
            .collect();
        slots
            .into_iter()
            .for_each(|slot| self.drop_arrival(slot, lost));
    }

    pub(super) fn drop_arrival(&mut self, slot: u32, lost: Option<Error>) {
        match lost.filter(|_| self.arrivals[slot].claimed) {
            Some(error) => self.disown(slot, error),
            None => {
                let arrival = self.take_arrival(slot);
                self.drop_body(arrival.body);
            }
        }
    }

    /// The sender no longer waits for this message: data that it still had is lost.
    pub(super) fn disown(&mut self, slot: u32, error: Error) {
        let arrival = &mut self.arrivals[slot];
        if let Some(id) = arrival.id.take() {
            self.peers[arrival.source].link.inbound.remove(&id);
        }
        if let Body::Offer { .. } | Body::Arriving { .. } = arrival.body {
            let freed = Credit {
                headers: 0,
                ..arrival.credit()
            };
            arrival.body = Body::Lost(error);
            let (index, peer) = (arrival.source, &mut self.peers[arrival.source]);
            peer.room = peer.room + freed;
            if peer.owe_credit(freed) {
                self.status_due(index);
            }
        }
    }

    /// Gives up the messages whose sender waits on this link. Whole ones can still be received.
    pub(super) fn disown_arrivals(&mut self, index: u32, error: Error, tell: Option<Outcome>) {
        let waiting = self.peers[index]
            .link
            .inbound
            .iter()
            .filter_map(|(&id, inbound)| match *inbound {
                Inbound::Arrival(slot) => Some((id, slot)),
                Inbound::Op(_) => None,
            });
        let mut waiting: Vec<(u64, u32)> = waiting.collect();
        // The map's order is random, and a simulation must repeat.
        waiting.sort_unstable();
        for (id, slot) in waiting {
            match self.arrivals[slot].body {
                Body::Eager(_) => self.disown(slot, error),
                _ if self.arrivals[slot].claimed => self.disown(slot, error),
                _ => {
                    self.peers[index].uncount_arrival();
                    self.drop_arrival(slot, None)
                }
            }
            if let Some(outcome) = tell {
                self.answer(index, id, outcome);
            }
        }
    }

    /// The sender has cancelled a message that has not matched.
    pub(super) fn withdraw_arrival(&mut self, index: u32, id: u64, slot: u32) {
        let outcome = if self.arrivals[slot].claimed {
            Outcome::Withdrawn
        } else {
            Outcome::Unmatched
        };
        self.drop_arrival(slot, Some(Error::Withdrawn));
        self.answer(index, id, outcome);
    }

    /// Ends a transfer that the peer began, and that has no operation here.
    pub(super) fn answer(&mut self, index: u32, id: u64, outcome: Outcome) {
        self.peers.reply(
            index,
            Frame::End {
                transfer: Transfer {
                    id,
                    to_origin: true,
                },
                outcome,
            },
        );
    }
}

#[test]
fn a_message_that_is_put_back_stays_behind_its_gap() {
    let envelope = Envelope {
        untagged: false,
        tag: 0,
        data: None,
    };
    let mut arrivals = Arrivals::new(0);
    let whole = || Body::Lost(Error::Withdrawn);
    let slots = [(5, Body::Gap), (5, whole()), (4, whole())].map(|(place, body)| {
        let slot = arrivals.insert_claimed(Arrival::put_back(1, envelope, 0, place, body));
        arrivals.reveal(slot);
        slot
    });
    let order = Vec::from_iter(arrivals.queues[0].slots());
    assert_eq!(order, [slots[2], slots[0], slots[1]]);
}
