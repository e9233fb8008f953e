//! Flow control: a sender spends credit on each message, which bounds what its receiver must keep.

mod window;

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use window::Room;
use window::Window;

use crate::Error;
use crate::protocol::frame::Violation;

/// How long sends are refused for lack of credit before a strict peer is asked for more.
const REQUEST_INTERVAL: Duration = Duration::from_secs(1);
/// A window that grows takes at least this, which lets any message that waits for credit go.
const LEAST_GROWN: u64 = 128 << 10;

/// An amount of room for unexpected messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    pub headers: u64,
    pub bytes: u64,
}

impl Credit {
    pub const NONE: Credit = Credit {
        headers: 0,
        bytes: 0,
    };

    /// What one message of `len` bytes takes.
    #[inline(always)]
    pub fn one(len: usize) -> Credit {
        Credit {
            headers: 1,
            bytes: len as u64,
        }
    }

    pub fn bytes(len: usize) -> Credit {
        Credit {
            headers: 0,
            bytes: len as u64,
        }
    }

    #[inline(always)]
    fn with(self, other: Credit, combine: impl Fn(u64, u64) -> u64) -> Credit {
        Credit {
            headers: combine(self.headers, other.headers),
            bytes: combine(self.bytes, other.bytes),
        }
    }

    fn min(self, other: Credit) -> Credit {
        self.with(other, u64::min)
    }

    #[inline(always)]
    fn covers(self, len: usize) -> bool {
        len as u64 <= self.bytes && self.headers > 0
    }
}

impl Add for Credit {
    type Output = Credit;

    #[inline(always)]
    fn add(self, other: Credit) -> Credit {
        self.with(other, u64::add)
    }
}

impl Sub for Credit {
    type Output = Credit;

    #[inline(always)]
    fn sub(self, other: Credit) -> Credit {
        self.with(other, u64::sub)
    }
}

/// How far a sender has come in asking for more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Request {
    #[default]
    None,
    DueAt(Instant),
    /// The next is timed from the answer, so that a peer that was away has time to receive.
    Sent,
    Denied,
}

/// What the peer lets this side send.
#[derive(Debug, Default)]
pub struct SendCredit {
    left: Credit,
    /// Whether the peer would rather that sends wait than fail. `None` before its first grant.
    is_elastic: Option<bool>,
    request: Request,
}

impl SendCredit {
    #[inline(always)]
    pub fn left(&self) -> Credit {
        self.left
    }

    pub fn is_granted(&self) -> bool {
        self.is_elastic.is_some()
    }

    pub fn is_elastic(&self) -> bool {
        self.is_elastic == Some(true)
    }

    pub fn request(&self) -> Request {
        self.request
    }

    #[inline(always)]
    pub fn covers(&self, len: usize) -> bool {
        self.left.covers(len)
    }

    #[inline(always)]
    pub fn spend(&mut self, credit: Credit) {
        self.left = self.left - credit;
    }

    /// An `Ack` has come.
    pub fn grant(&mut self, credit: Credit, is_elastic: bool) {
        self.left = self.left.with(credit, u64::saturating_add);
        self.is_elastic = Some(is_elastic);
        let is_answer = match is_elastic {
            true => credit != Credit::NONE,
            false => credit.headers > 0 || self.request == Request::Sent,
        };
        if is_answer {
            self.request = Request::None;
        }
    }

    /// A send waits. Returns whether to ask for credit now.
    pub fn stall(&mut self) -> bool {
        self.is_elastic() && std::mem::replace(&mut self.request, Request::Sent) != Request::Sent
    }

    /// A send is refused. Returns what to tell its user, and whether to ask for credit now.
    pub fn refuse(&mut self, now: impl FnOnce() -> Instant) -> (Error, bool) {
        match self.request {
            _ if self.is_elastic != Some(false) => return (Error::QueueFull, self.stall()),
            Request::None => self.request = Request::DueAt(now() + REQUEST_INTERVAL),
            Request::DueAt(due) if due <= now() => {
                self.request = Request::Sent;
                return (Error::QueueFull, true);
            }
            Request::DueAt(_) | Request::Sent => {}
            Request::Denied => return (Error::PeerFull, false),
        }
        (Error::QueueFull, false)
    }

    /// The peer has said that no more is to be expected.
    pub fn deny(&mut self) {
        if self.left.headers == 0 {
            self.request = Request::Denied;
        }
    }
}

/// A peer has asked for credit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Starvation {
    /// When a poll first saw it since a message was last taken, and when one last considered it.
    pub seen: Option<(Instant, Instant)>,
    /// Whether it has asked since a message was last taken.
    pub repeated: bool,
}

/// The room for a peer's unexpected messages, which outlast a lane.
///
/// What they hold is always `cap + debt - room`.
#[derive(Debug)]
pub struct ReceiveCredit {
    headers: u64,
    /// The cap on bytes.
    window: Window,
    /// Whether that has grown since the last grant.
    has_grown: bool,
    room: Credit,
    /// What has been freed here, and not yet granted back.
    owed: Credit,
    /// Room beyond the cap. Credit that is freed later repays it, before any goes back to the peer.
    debt: Credit,
    /// What the next grant adds to that.
    extension: Credit,
    starvation: Option<Starvation>,
}

impl ReceiveCredit {
    pub fn new(shared: &Arc<Room>) -> ReceiveCredit {
        let headers = shared.headers();
        ReceiveCredit {
            headers,
            window: Window::new(shared),
            has_grown: false,
            room: Credit { headers, bytes: 0 },
            owed: Credit::NONE,
            debt: Credit::NONE,
            extension: Credit::NONE,
            starvation: None,
        }
    }

    fn cap(&self) -> Credit {
        Credit {
            headers: self.headers,
            bytes: self.window.bytes(),
        }
    }

    /// A lane has begun, on which the peer starts with no credit.
    pub fn restart(&mut self) {
        self.room.bytes += self.window.open();
        self.recall();
    }

    /// The lane has ended. What no message holds goes back to the other peers.
    pub fn stop(&mut self) {
        self.window.close();
        self.recall();
        self.resize();
    }

    fn recall(&mut self) {
        (self.owed, self.extension, self.starvation) = (self.room, Credit::NONE, None);
        self.has_grown = false;
    }

    /// Fits the window to its use and to the endpoint's room. Call it when a grant becomes due.
    pub fn resize(&mut self) {
        let Some(excess @ 1..) = self.window.bytes().checked_sub(self.window.ceiling()) else {
            if self.starvation.is_some() || self.owed.bytes * 4 > self.room.bytes {
                self.grow();
            }
            return;
        };
        let repaid = self.repayable().bytes;
        let cut = excess.min(self.owed.bytes.min(self.room.bytes) - repaid);
        self.window.shrink(cut);
        self.debt.bytes -= repaid;
        self.owed.bytes -= repaid + cut;
        self.room.bytes -= repaid + cut;
    }

    /// A message that could have been eager has come by rendezvous. Returns whether a grant is due.
    pub fn note_rendezvous(&mut self, len: usize) -> bool {
        self.owed.bytes + 2 * len as u64 > self.room.bytes && self.grow()
    }

    fn grow(&mut self) -> bool {
        let bytes = self.window.bytes();
        let wanted = (2 * bytes).max(LEAST_GROWN).min(self.window.ceiling());
        let grows = wanted > bytes && !std::mem::replace(&mut self.has_grown, true);
        if grows {
            self.window.grow(wanted - bytes);
            self.room.bytes += wanted - bytes;
            self.owed.bytes += wanted - bytes;
        }
        grows
    }

    pub fn held(&self) -> Credit {
        self.cap() + self.debt - self.room
    }

    #[cfg(test)]
    pub fn debt(&self) -> Credit {
        self.debt
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.room.covers(len)
    }

    /// How much of a message of `len` bytes there is room for.
    pub fn room_for(&self, len: usize) -> usize {
        match self.room.headers {
            0 => 0,
            _ => self.room.bytes.min(len as u64) as usize,
        }
    }

    /// Takes room for a message that waits for its receive.
    #[inline(always)]
    pub fn hold(&mut self, len: usize) -> Result<(), Violation> {
        if !self.room.covers(len) {
            return Err(Violation("a message past its credit"));
        }
        self.room = self.room - Credit::one(len);
        Ok(())
    }

    /// Takes room that the peer has not paid for.
    pub fn hold_unpaid(&mut self, credit: Credit) {
        self.debt = self.debt + credit;
    }

    /// Whether so many more unpaid bytes would keep the debt within the cap.
    pub fn may_owe(&self, len: usize) -> bool {
        self.debt.bytes.saturating_sub(self.owed.bytes) + len as u64 <= self.window.bytes()
    }

    /// What a message held is free again.
    #[inline(always)]
    pub fn free(&mut self, credit: Credit) {
        self.room = self.room + credit;
        self.pass(credit);
        if let Some(starvation) = self.starvation.as_mut().filter(|_| credit.headers > 0) {
            *starvation = Starvation::default();
        }
    }

    /// Messages went straight to their receives, and so held nothing.
    #[inline(always)]
    pub fn pass(&mut self, credit: Credit) {
        self.owed = self.owed + credit;
    }

    /// Credit goes back in batches, which shrink with the room so that the peer never starves.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.owed.headers * 4 > self.room.headers || self.owed.bytes * 4 > self.room.bytes
    }

    /// Has the next grant raise the cap by its own size, and by room for a message of `len` at least. A
    /// small window gives way faster each time, so that a long backlog is passed in few steps.
    pub fn extend(&mut self, len: usize) {
        let bytes = (len as u64).max(self.debt.bytes.min(self.window.most()));
        self.extension = self.cap().with(Credit { headers: 1, bytes }, u64::max);
    }

    /// A peer that has sent past its credit may have taken the room that would repay its debt.
    fn repayable(&self) -> Credit {
        self.owed.min(self.debt).min(self.room)
    }

    /// What the next `Ack` grants.
    pub fn grant(&self) -> Credit {
        self.owed - self.repayable() + self.extension
    }

    /// That `Ack` has left.
    pub fn granted(&mut self) {
        if self.grant() != Credit::NONE {
            self.starvation = None;
        }
        let (repaid, extension) = (self.repayable(), std::mem::take(&mut self.extension));
        (self.owed, self.has_grown) = (Credit::NONE, false);
        self.debt = self.debt - repaid + extension;
        self.room = self.room - repaid + extension;
    }

    pub fn note_request(&mut self) -> &mut Starvation {
        self.starvation.get_or_insert_default()
    }

    /// `None` once the peer has been given credit.
    pub fn starvation(&mut self) -> Option<&mut Starvation> {
        self.starvation.as_mut()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// The model is the list of messages that wait.
        #[test]
        fn an_honest_sender_is_never_refused_and_gets_all_its_credit_back(
            (headers, bytes) in (1..6u64, 0..100u64),
            steps in vec((0..6u8, 0..40usize), 0..200),
        ) {
            let cap = Credit { headers, bytes };
            let (mut sender, mut receiver) = (SendCredit::default(), ReceiveCredit::new(&Room::new(cap, 1 << 20)));
            receiver.restart();
            let mut waiting = VecDeque::new();
            for (step, len) in steps {
                match step {
                    0 | 1 if sender.covers(len) => {
                        sender.spend(Credit::one(len));
                        if step == 0 {
                            receiver.pass(Credit::one(len));
                        } else {
                            prop_assert_eq!(receiver.hold(len), Ok(()));
                            waiting.push_back(Credit::one(len));
                        }
                    }
                    2 => waiting.pop_front().into_iter().for_each(|it| receiver.free(it)),
                    3 if len < 4 => {
                        receiver.hold_unpaid(Credit::one(len));
                        waiting.push_back(Credit::one(len));
                    }
                    4 if len < 4 => receiver.extend(len),
                    _ => {
                        sender.grant(receiver.grant(), true);
                        receiver.granted();
                    }
                }
                prop_assert_eq!(receiver.held(), waiting.iter().fold(Credit::NONE, |a, &b| a + b));
            }
            waiting.into_iter().for_each(|it| receiver.free(it));
            sender.grant(receiver.grant(), true);
            receiver.granted();
            prop_assert_eq!(sender.left(), cap + receiver.debt());
        }

        #[test]
        fn all_that_peers_hold_and_may_send_stays_within_the_total(
            total in 0..4000u64,
            steps in vec((0..12usize, 0..12u8, 0..60usize), 0..600),
        ) {
            let room = Room::new(Credit { headers: 1000, bytes: 300 }, total);
            let new = |_| (SendCredit::default(), ReceiveCredit::new(&room), VecDeque::new());
            let mut peers: [_; 12] = std::array::from_fn(new);
            for (peer, step, len) in steps {
                let (sender, receiver, waiting) = &mut peers[peer];
                match step {
                    0 => {
                        receiver.stop();
                        *sender = SendCredit::default();
                    }
                    _ if !sender.is_granted() && step < 9 => {
                        receiver.restart();
                        sender.grant(receiver.grant(), false);
                        receiver.granted();
                    }
                    1..6 if sender.covers(len) => {
                        sender.spend(Credit::one(len));
                        prop_assert_eq!(receiver.hold(len), Ok(()));
                        waiting.push_back(Credit::one(len));
                    }
                    1..6 => _ = receiver.note_rendezvous(len),
                    6..9 => {
                        receiver.resize();
                        sender.grant(receiver.grant(), false);
                        receiver.granted();
                    }
                    _ => waiting.pop_front().into_iter().for_each(|it| receiver.free(it)),
                }
                let claims = peers.iter().map(|it| it.0.left().bytes + it.1.held().bytes);
                prop_assert!(claims.clone().all(|it| it <= 300) && claims.sum::<u64>() <= total);
            }
            // Peers that have gone keep nothing once their messages have been received.
            for (_, receiver, waiting) in &mut peers {
                receiver.stop();
                waiting.drain(..).for_each(|it| receiver.free(it));
                receiver.resize();
                prop_assert_eq!(receiver.cap().bytes, 0);
            }
        }
    }

    #[test]
    fn one_busy_peer_among_ten_thousand_gets_its_whole_cap() {
        let room = Room::new(Credit::one(4 << 20), 256 << 20);
        let mut peers = Vec::from_iter((0..10_000).map(|_| ReceiveCredit::new(&room)));
        peers.iter_mut().for_each(ReceiveCredit::restart);
        let last = &mut peers[9999];
        for _ in 0..8 {
            last.granted();
            last.pass(Credit::bytes(last.cap().bytes as usize));
            last.note_rendezvous(8);
            last.resize();
        }
        assert_eq!(last.cap().bytes, 4 << 20);
    }

    #[test]
    fn a_strict_peer_is_asked_after_a_second_and_its_denial_fails_sends() {
        let (mut credit, start) = (SendCredit::default(), Instant::now());
        credit.grant(Credit::NONE, false);
        let mut refuse = |millis| credit.refuse(|| start + Duration::from_millis(millis));
        let asked = [0, 999, 1000, 5000].map(|millis| refuse(millis).1);
        assert_eq!(asked, [false, false, true, false]);
        credit.deny();
        assert_eq!(credit.refuse(|| start).0, Error::PeerFull);
        credit.grant(Credit::one(0), false);
        assert_eq!(credit.request(), Request::None);
    }
}
