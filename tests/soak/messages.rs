//! Sends, receives, peeks and claims.
//!
//! A message's length and bytes follow from its two ends, its lane and its number, so whoever gets
//! it can check all of it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use spinwire::{Completion, Error, Fate, Kind, Level, Operation, Peer, Tag};
use spinwire_tests::pattern;

use crate::ledger::Purpose;
use crate::worker::Worker;

/// The most operations that a worker keeps open toward one peer.
const WINDOW: usize = 48;
/// How many of each lane's latest messages are remembered.
const HISTORY: usize = 512;
const LANE_BITS: u32 = 8;

/// A stream of messages with its own numbers, tags and habits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// Never cancelled at either end, so every message must arrive.
    Steady,
    /// One exact tag, with the number in the side data. The others have it in ignored tag bits.
    Exact,
    Untagged,
    Bulk,
    /// Received many to a buffer.
    Packed,
}

const LANES: [Lane; 5] = [
    Lane::Steady,
    Lane::Exact,
    Lane::Untagged,
    Lane::Bulk,
    Lane::Packed,
];

impl Lane {
    fn longest(self) -> usize {
        match self {
            Lane::Bulk => 2 << 20,
            Lane::Packed => 32 << 10,
            _ => 128 << 10,
        }
    }

    fn tag(self, number: u64) -> Tag {
        let number = if self == Lane::Exact { 0 } else { number };
        Tag(number << LANE_BITS | self as u64)
    }

    fn number(self, done: &Completion) -> u64 {
        match self {
            Lane::Exact => done.data.expect("side data"),
            _ => done.tag.0 >> LANE_BITS,
        }
    }

    fn fit(self, operation: Operation) -> Operation {
        let operation = match self == Lane::Exact || operation.kind() == Kind::Send {
            true => operation,
            false => operation.ignore(!0 << LANE_BITS),
        };
        match self {
            Lane::Untagged => operation.untagged(),
            _ => operation,
        }
    }

    /// A message's seed and length. Lengths spread evenly over the powers of two, and often lie
    /// right beside one, as thresholds do.
    fn message(self, from: u64, to: u64, number: u64) -> (u64, usize) {
        let mut hasher = DefaultHasher::new();
        (self, from, to, number).hash(&mut hasher);
        let seed = hasher.finish();
        let mut random = fastrand::Rng::with_seed(seed);
        let power = 1 << random.u32(..=self.longest().ilog2());
        let len = match random.bool() {
            true => random.usize(..power),
            false => power + random.usize(..3) - 1,
        };
        (seed, len.min(self.longest()))
    }
}

/// Where a receive stands in the order of matching: its context, then a piece's offset.
type Turn = (u64, usize);

#[derive(Clone, Copy, Debug)]
pub enum Mail {
    Send(Lane, u64),
    /// With whether it is one of those that are kept posted.
    Receive(Lane, bool),
    Pack,
    Peek(Lane),
    /// A receive or discard of this claimed message.
    Claimed(Lane, u64),
}

impl Mail {
    pub fn is_steady_send(self) -> bool {
        matches!(self, Mail::Send(Lane::Steady, _))
    }

    /// Whether nothing need ever come for it.
    pub fn may_wait(self) -> bool {
        matches!(self, Mail::Receive(..) | Mail::Pack)
    }
}

/// What has passed between this worker and one other.
#[derive(Default)]
pub struct Correspondence {
    sent: [u64; LANES.len()],
    matched: [BTreeMap<Turn, u64>; LANES.len()],
    /// The messages that a stopped receive has left for the next, which may be a later one's.
    left: BTreeSet<u64>,
    steady_received: u64,
    /// Tags of sends that "never started", to be told to the peer in steady messages' side data.
    retractions: Vec<u64>,
    /// Those that the peer has told of, and those that have arrived. No tag may be in both.
    retracted: BTreeSet<u64>,
    delivered: BTreeSet<u64>,
}

impl Correspondence {
    pub fn steady_sent(&self) -> u64 {
        self.sent[Lane::Steady as usize]
    }

    pub fn steady_received(&self) -> u64 {
        self.steady_received
    }

    /// Later receives take later messages, and none takes one twice.
    fn check_order(&mut self, lane: Lane, turn: Turn, number: u64) {
        if self.left.remove(&name_of(lane, number)) {
            return;
        }
        let matched = &mut self.matched[lane as usize];
        let (before, after) = (matched.range(..turn).last(), matched.range(turn..).next());
        assert!(
            before.is_none_or(|(_, &earlier)| earlier < number)
                && after.is_none_or(|(_, &later)| number < later),
            "ordered: {lane:?} {number} at {turn:?}, between {before:?} and {after:?}"
        );
        matched.insert(turn, number);
        if matched.len() > HISTORY {
            matched.pop_first();
        }
    }

    fn check_retractions(&mut self, name: u64, retracted: bool) {
        let (into, opposite) = match retracted {
            true => (&mut self.retracted, &self.delivered),
            false => (&mut self.delivered, &self.retracted),
        };
        assert!(
            !opposite.contains(&name),
            "cancel: message {name:#x} never started, yet it arrived"
        );
        into.insert(name);
        if into.len() > LANES.len() * HISTORY {
            into.pop_first();
        }
    }
}

fn name_of(lane: Lane, number: u64) -> u64 {
    number << LANE_BITS | lane as u64
}

/// The receives from any peer.
#[derive(Default)]
pub struct Receives {
    posted: [usize; LANES.len()],
    /// For how many turns none are posted, so that messages pile up and credit runs out.
    deaf_for: u32,
    /// The pieces of each open buffer: where each is, and the seed and length of what it must hold.
    pieces: BTreeMap<u64, Vec<(usize, u64, usize)>>,
}

impl Worker {
    fn any_lane_but_steady(&mut self) -> Lane {
        LANES[self.random.usize(1..LANES.len())]
    }

    pub fn send_some(&mut self, id: u64) {
        if self.ledger.open_toward(id) >= WINDOW {
            return;
        }
        match self.random.u8(..16) {
            0 => (0..self.random.u8(..32)).for_each(|_| self.inject_steady(id)),
            1..5 => self.send(id, Lane::Steady),
            _ => {
                let lane = self.any_lane_but_steady();
                self.send(id, lane);
            }
        }
    }

    pub fn inject_steady(&mut self, id: u64) {
        let (peer, number) = (self.other(id).handle, self.other(id).mail.steady_sent());
        let stats = self.endpoint.stats();
        // An inject is copied if it must wait, and only the peer's credit would limit the copies.
        if stats.in_use.copies > 4 * WINDOW && !self.closing {
            return;
        }
        let (seed, len) = Lane::Steady.message(self.card.id, id, number);
        let mut bytes = vec![0; len];
        pattern::fill(seed, &mut bytes);
        match self.endpoint.inject(peer, Lane::Steady.tag(number), &bytes) {
            Ok(()) => self.other(id).mail.sent[Lane::Steady as usize] += 1,
            Err(error) => self.rejected(Some(id), error),
        }
    }

    fn send(&mut self, id: u64, lane: Lane) {
        let other = self.other(id);
        let (peer, number) = (other.handle, other.mail.sent[lane as usize]);
        let data = match lane {
            Lane::Steady => other.mail.retractions.pop(),
            Lane::Exact => Some(number),
            _ => None,
        };
        let (seed, len) = lane.message(self.card.id, id, number);
        let mut buffer = self.endpoint.buffer(len).unwrap();
        pattern::fill(seed, &mut buffer);
        let levels = [Level::Reusable, Level::Received, Level::Applied];
        let level = levels[self.random.usize(..5) % 3];
        let mut send = lane.fit(Operation::send(peer, lane.tag(number), buffer).level(level));
        if let Some(data) = data {
            send = send.data(data);
        }
        let no_connect = self.random.u8(..8) == 0;
        if no_connect {
            send = send.no_connect();
        }
        let before = self.endpoint.peer_stats(peer).unwrap();
        let purpose = Purpose::Mail(Mail::Send(lane, number));
        let accepted = self.submit(Some(id), purpose, lane != Lane::Steady, send);
        self.other(id).mail.sent[lane as usize] += u64::from(accepted);
        if no_connect {
            let dials = self.endpoint.peer_stats(peer).unwrap().traffic.dials;
            assert_eq!(dials, before.traffic.dials, "no-connect: it dialled");
            assert!(!accepted || before.transport.is_some(), "no-connect");
        }
    }

    fn receive(&mut self, from: Option<(u64, Peer)>, lane: Lane) -> bool {
        let short = lane != Lane::Steady && self.random.u8(..16) == 0;
        let len = lane.longest() >> if short { self.random.u8(1..22) } else { 0 };
        let (id, peer) = from.unzip();
        let receive = Operation::receive(peer, lane.tag(0), self.endpoint.buffer(len).unwrap());
        let purpose = Purpose::Mail(Mail::Receive(lane, from.is_none()));
        self.submit(id, purpose, lane != Lane::Steady, lane.fit(receive))
    }

    pub fn receive_from(&mut self, id: u64) {
        if self.ledger.open_toward(id) < WINDOW / 4 {
            let (lane, peer) = (self.any_lane_but_steady(), self.other(id).handle);
            self.receive(Some((id, peer)), lane);
        }
    }

    pub fn keep_receives_posted(&mut self) {
        if self.receives.deaf_for > 0 {
            self.receives.deaf_for -= 1;
            return;
        }
        if self.random.u8(..64) == 0 {
            self.receives.deaf_for = self.random.u32(..40);
        }
        for lane in LANES {
            while self.receives.posted[lane as usize] < if lane == Lane::Steady { 32 } else { 4 } {
                self.receives.posted[lane as usize] += 1;
                assert!(match lane {
                    Lane::Packed => self.post_pack(),
                    _ => self.receive(None, lane),
                });
            }
        }
    }

    fn post_pack(&mut self) -> bool {
        let lane = Lane::Packed;
        let buffer = self.endpoint.buffer(2 * lane.longest()).unwrap();
        let least_room = self.random.usize(..2 * lane.longest());
        let pack = Operation::receive_many(None, lane.tag(0), buffer, least_room);
        self.submit(None, Purpose::Mail(Mail::Pack), true, lane.fit(pack))
    }

    pub fn peek(&mut self, id: u64) {
        let lane = self.any_lane_but_steady();
        let from = Some((id, self.other(id).handle)).filter(|_| self.random.bool());
        let (id, peer) = from.unzip();
        let peek = match self.random.u8(..4) {
            0 => Operation::peek(peer, lane.tag(0)),
            _ => Operation::claim(peer, lane.tag(0)),
        };
        self.submit(id, Purpose::Mail(Mail::Peek(lane)), false, lane.fit(peek));
    }

    pub fn mail_ended(&mut self, source: Option<u64>, mail: Mail, done: &Completion) {
        let arrived = matches!(done.result, Ok(()) | Err(Error::Truncated));
        if let Mail::Receive(lane, _) | Mail::Claimed(lane, _) = mail {
            self.note_if_left(source, lane, done);
        }
        if let Mail::Send(Lane::Steady, _) | Mail::Receive(Lane::Steady, _) = mail {
            assert_ne!(done.result, Err(Error::Withdrawn), "nobody cancelled it");
        }
        match mail {
            Mail::Send(lane, number) => {
                if let Err(
                    Error::Cancelled(Fate::NeverStarted) | Error::TimedOut(Fate::NeverStarted),
                ) = done.result
                {
                    let mail = &mut self.other(source.unwrap()).mail;
                    mail.retractions.push(name_of(lane, number));
                }
            }
            Mail::Receive(lane, kept) => {
                self.receives.posted[lane as usize] -= usize::from(kept);
                if arrived {
                    let seed = self.check_match(source.unwrap(), lane, done);
                    self.check_bytes(seed, done);
                }
            }
            Mail::Pack => {
                self.receives.posted[Lane::Packed as usize] -= 1;
                let pieces = self.receives.pieces.remove(&done.context);
                for (offset, seed, len) in pieces.unwrap_or_default() {
                    pattern::check(seed, &done.buffer.as_ref().unwrap()[offset..][..len]);
                    self.count("bytes checked", len);
                }
            }
            Mail::Peek(lane) if arrived => self.peeked(source.unwrap(), lane, done),
            Mail::Claimed(lane, number) if arrived && done.buffer.is_some() => {
                assert_eq!(lane.number(done), number, "peek: another message");
                let seed = self.check_header(source.unwrap(), lane, done);
                self.check_bytes(seed, done);
            }
            Mail::Peek(_) | Mail::Claimed(..) => {}
        }
    }

    fn note_if_left(&mut self, source: Option<u64>, lane: Lane, done: &Completion) {
        let stopped = matches!(done.result, Err(Error::Cancelled(_) | Error::TimedOut(_)));
        if let Some(source) = source.filter(|_| stopped && done.message_len > 0) {
            (self.other(source).mail.left).insert(name_of(lane, lane.number(done)));
        }
    }

    pub fn piece_arrived(&mut self, source: u64, done: &Completion) {
        self.note_if_left(Some(source), Lane::Packed, done);
        if done.result.is_ok() {
            let seed = self.check_match(source, Lane::Packed, done);
            let pieces = self.receives.pieces.entry(done.context).or_default();
            pieces.push((done.offset, seed, done.message_len));
        }
    }

    fn peeked(&mut self, source: u64, lane: Lane, done: &Completion) {
        self.check_header(source, lane, done);
        let Some(claim) = done.claim else { return };
        let number = lane.number(done);
        (self.other(source).mail).check_order(lane, (done.context, 0), number);
        let operation = match self.random.u8(..3) {
            0 => Operation::discard(claim),
            _ => Operation::receive_claimed(claim, self.endpoint.buffer(done.message_len).unwrap()),
        };
        let purpose = Purpose::Mail(Mail::Claimed(lane, number));
        self.submit(Some(source), purpose, true, operation);
    }

    /// Returns the seed of the message's bytes.
    fn check_header(&self, source: u64, lane: Lane, done: &Completion) -> u64 {
        let (seed, len) = lane.message(source, self.card.id, lane.number(done));
        assert_eq!((done.tag.0 as u8, done.message_len), (lane as u8, len));
        seed
    }

    fn check_match(&mut self, source: u64, lane: Lane, done: &Completion) -> u64 {
        let number = lane.number(done);
        let mail = &mut self.other(source).mail;
        mail.check_order(lane, (done.context, done.offset), number);
        mail.check_retractions(name_of(lane, number), false);
        if lane == Lane::Steady {
            mail.steady_received += 1;
            (done.data.iter()).for_each(|&name| mail.check_retractions(name, true));
        }
        self.check_header(source, lane, done)
    }

    fn check_bytes(&mut self, seed: u64, done: &Completion) {
        // A message that was left by a short receive stays short.
        assert!(done.len <= done.buffer.as_ref().unwrap().room());
        assert_eq!(done.result.is_ok(), done.len == done.message_len);
        pattern::check(seed, done.bytes());
        self.count("bytes checked", done.len);
    }
}
