//! Counting a session's messages, which gives each a number that never travels with it.
//!
//! The counts keep a message in its place when it is put back, name it in a recall, and show
//! whether any was lost with a lane.

#[derive(Debug, Default)]
pub struct Sequence {
    /// The ids of this lane's messages are those past `first_id`, up to `last_id`.
    first_id: u64,
    last_id: u64,
    /// How many went to this incarnation before, with those that were lost before they could leave.
    sent_before: u64,
    /// How many have ever arrived, and how many had when this lane began.
    arrived: u64,
    arrived_before: u64,
    /// Added to those counts, it gives what the peer's own count should be.
    correction: u64,
    is_checked: bool,
}

impl Sequence {
    /// Each endpoint counts its lanes from a random `serial`. The factor spreads their ids evenly over
    /// 63 bits, so that no two messages share one.
    pub fn begin_lane(&mut self, serial: u64) {
        self.first_id = serial.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1;
        (self.last_id, self.arrived_before, self.is_checked) = (self.first_id, self.arrived, false);
    }

    pub fn end_lane(&mut self) {
        self.sent_before += self.last_id - self.first_id;
        (self.first_id, self.last_id) = (0, 0);
    }

    /// After a goodbye, or with another incarnation, both sides start afresh.
    pub fn forget_history(&mut self) {
        (self.sent_before, self.correction) = (0, self.arrived.wrapping_neg());
    }

    /// Returns the message's id.
    #[inline(always)]
    pub fn count_sent(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn next_id(&self) -> u64 {
        self.last_id + 1
    }

    pub fn count_unsent(&mut self, messages: u64) {
        self.sent_before += messages;
    }

    pub fn sent_before(&self) -> u64 {
        self.sent_before
    }

    /// A message's place among this lane's, from 1, which is how a recall names it.
    pub fn place_of(&self, id: u64) -> Option<u64> {
        (self.first_id + 1..=self.last_id)
            .contains(&id)
            .then(|| id - self.first_id)
    }

    /// The number of the last message to arrive.
    #[inline(always)]
    pub fn arrived(&self) -> u64 {
        self.arrived
    }

    #[inline(always)]
    pub fn count_arrivals(&mut self, messages: u64) {
        self.arrived += messages;
    }

    /// A message that was counted will never be received.
    pub fn uncount_arrival(&mut self) {
        self.correction = self.correction.wrapping_sub(1);
    }

    /// The number of the message that has this place on the lane.
    pub fn arrival_at(&self, place: u64) -> u64 {
        self.arrived_before.saturating_add(place)
    }

    /// Takes the peer's count of what it sent before this lane. Returns whether any is missing.
    pub fn check(&mut self, sent: u64) -> bool {
        let correction = sent.wrapping_sub(self.arrived_before);
        !std::mem::replace(&mut self.is_checked, true)
            && std::mem::replace(&mut self.correction, correction) != correction
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_new_lane_shows_a_gap_exactly_if_the_last_one_lost_something(
            lanes in vec((0..4u64, 0..2u64, 0..2u64, any::<bool>()), 1..12),
        ) {
            let (mut sender, mut receiver) = (Sequence::default(), Sequence::default());
            let (mut has_lost, mut old_id) = (false, 0);
            for (serial, (delivered, lost, unfinished, goodbye)) in (1..).zip(lanes) {
                sender.begin_lane(serial);
                receiver.begin_lane(!serial);
                prop_assert_eq!(receiver.check(sender.sent_before()), has_lost);
                prop_assert!(!receiver.check(0), "only the first frame counts");
                for _ in 0..delivered + unfinished {
                    let id = sender.count_sent();
                    receiver.count_arrivals(1);
                    prop_assert_eq!(receiver.arrival_at(sender.place_of(id).unwrap()), receiver.arrived());
                }
                prop_assert_eq!(sender.place_of(old_id), None);
                (0..unfinished).for_each(|_| receiver.uncount_arrival());
                (0..lost).for_each(|_| old_id = sender.count_sent());
                for side in [&mut sender, &mut receiver] {
                    side.end_lane();
                    if goodbye {
                        side.forget_history();
                    }
                }
                has_lost = lost + unfinished > 0 && !goodbye;
            }
        }
    }
}
