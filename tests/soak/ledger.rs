//! The books on every operation: that it ends once, in time, and leaves its memory alone.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use spinwire::{
    Buffer, Completion, Counter, CounterId, Endpoint, Error, Kind, OpId, Operation, Transport,
};
use spinwire_tests::pattern;

use crate::access::Access;
use crate::messages::Mail;
use crate::worker::{Life, Worker};

/// An operation that a live peer should answer is stuck after this long.
pub const STUCK: Duration = Duration::from_secs(60);
/// The default cancel grace, and a turn to notice.
const GRACE: Duration = Duration::from_millis(1100);
/// Longer than any stop, so that a peer wakes while the buffers that it knew of are still watched.
const QUARANTINE: Duration = Duration::from_secs(3);
const QUARANTINED_BUFFERS: usize = 256;

/// What an operation is for, which says how to check it.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Mail(Mail),
    Access(Access),
}

#[derive(Debug)]
struct Entry {
    op: OpId,
    peer: Option<u64>,
    purpose: Purpose,
    born: Duration,
    may_stop: bool,
    counted: bool,
    /// When it was cancelled, or its deadline is.
    stopped: Option<Duration>,
}

pub struct Ledger {
    /// By context. Contexts rise from one, in the order of submission.
    open: BTreeMap<u64, Entry>,
    submitted: u64,
    counter: (Counter, CounterId),
    counted: [u64; 2],
    quarantine: VecDeque<(Instant, Buffer)>,
}

impl Ledger {
    pub fn new(endpoint: &mut Endpoint) -> Ledger {
        let counter = Counter::new();
        Ledger {
            open: BTreeMap::new(),
            submitted: 0,
            counter: (counter.clone(), endpoint.attach_counter(&counter)),
            counted: [0; 2],
            quarantine: VecDeque::new(),
        }
    }

    pub fn open_toward(&self, id: u64) -> usize {
        let entries = self.open.values();
        entries.filter(|entry| entry.peer == Some(id)).count()
    }

    /// Whether anything toward a dead peer is open. Nothing older than `cutoff` may be.
    pub fn awaits(&self, id: u64, cutoff: Duration) -> bool {
        let oldest = self.open.values().find(|entry| entry.peer == Some(id));
        let late = oldest.filter(|entry| entry.born < cutoff);
        assert!(late.is_none(), "prompt: {late:?} outlived its peer");
        oldest.is_some()
    }

    pub fn has_steady_sends(&self) -> bool {
        let mut entries = self.open.values();
        entries.any(|entry| matches!(entry.purpose, Purpose::Mail(mail) if mail.is_steady_send()))
    }

    /// Poisons a buffer that has been handed back, and watches it for a while.
    pub fn watch(&mut self, mut buffer: Buffer) {
        buffer.fill(pattern::POISON);
        self.quarantine.push_back((Instant::now(), buffer));
        while self.quarantine.len() > QUARANTINED_BUFFERS
            || self.quarantine[0].0.elapsed() > QUARANTINE
        {
            self.discharge();
        }
    }

    fn discharge(&mut self) {
        let (_, buffer) = self.quarantine.pop_front().unwrap();
        pattern::check_poison(&buffer);
    }

    /// The last checks, once the endpoint has closed.
    pub fn settle(&mut self) {
        assert!(self.open.is_empty(), "once: {:?} never ended", self.open);
        let counter = &self.counter.0;
        assert_eq!([counter.succeeded(), counter.failed()], self.counted);
        (0..self.quarantine.len()).for_each(|_| self.discharge());
    }
}

impl Worker {
    /// Returns whether it was accepted. With `may_stop` it may get a deadline, or be cancelled.
    pub fn submit(
        &mut self,
        peer: Option<u64>,
        purpose: Purpose,
        may_stop: bool,
        operation: Operation,
    ) -> bool {
        let context = self.ledger.submitted + 1;
        let mut operation = operation.context(context);
        let patience = (may_stop && self.random.u8(..8) == 0).then(|| {
            let longest = 1 << self.random.u8(..20);
            Duration::from_micros(self.random.u64(..longest))
        });
        if let Some(patience) = patience {
            operation = operation.deadline(Instant::now() + patience);
        }
        let counted = matches!(purpose, Purpose::Access(_)) && self.random.bool();
        if counted {
            operation = operation.counter(self.ledger.counter.1);
        }
        let op = match self.endpoint.submit(operation) {
            Ok(op) => op,
            Err(rejected) => {
                self.rejected(peer, rejected.error);
                return false;
            }
        };
        let entry = Entry {
            op,
            peer,
            purpose,
            born: self.now,
            may_stop,
            counted,
            stopped: patience.map(|patience| self.now + patience),
        };
        self.ledger.submitted = context;
        self.ledger.open.insert(context, entry);
        true
    }

    pub fn rejected(&mut self, peer: Option<u64>, error: Error) {
        self.count(format!("refused: {}", name(error)), 1);
        let excused = matches!(error, Error::QueueFull | Error::NotConnected)
            || error == Error::Closed && self.closing
            || peer.is_some_and(|id| self.is_excused(id, error));
        assert!(excused, "worker {peer:?} refused with {error:?}");
    }

    /// Cancels a recent operation, which may be in mid-transfer, or an old one that is waiting.
    pub fn cancel_any(&mut self) {
        let age = 1 << self.random.u8(..10);
        let from = self.ledger.submitted.saturating_sub(self.random.u64(..age));
        let mut entries = self.ledger.open.range_mut(from..).map(|(_, entry)| entry);
        if let Some(entry) = entries.find(|entry| entry.may_stop) {
            self.endpoint.cancel(entry.op);
            entry.stopped = entry.stopped.into_iter().chain([self.now]).min();
        }
    }

    pub fn reap(&mut self) {
        while let Some(mut done) = self.endpoint.next_completion() {
            let source = done.peer.map(|peer| self.identify(peer));
            self.check(source, &done);
            match (done.result, source) {
                (Ok(()), Some(id)) => {
                    self.count(format!("over: {}", self.others[&id].transport), 1)
                }
                (Ok(()), None) => {}
                (Err(error), _) => self.count(format!("failed: {}", name(error)), 1),
            }
            if done.result.is_ok() {
                self.count(format!("done: {:?}", done.kind), 1);
            }
            let suspect = done.result.is_err() && done.peer.is_some() || self.random.u8(..32) == 0;
            if let Some(buffer) = done.buffer.take().filter(|_| suspect) {
                self.ledger.watch(buffer);
            }
        }
        while let Some(event) = self.endpoint.next_event() {
            self.heed(event);
        }
    }

    fn check(&mut self, source: Option<u64>, done: &Completion) {
        let entry = match done.kind {
            Kind::RemotePut => return self.check_notification(source.unwrap(), done),
            Kind::Piece => {
                let buffer = self.ledger.open.get(&done.context);
                let stopped = buffer.expect("a piece after its buffer").stopped.is_some();
                self.check_error(source, stopped, done);
                return self.piece_arrived(source.unwrap(), done);
            }
            // A plain inject is heard of only if it fails.
            Kind::Send if done.context == 0 => {
                assert!(done.result.is_err(), "once: a silent send completed");
                return self.check_error(source, false, done);
            }
            _ => self.ledger.open.remove(&done.context),
        };
        let entry = entry.unwrap_or_else(|| panic!("once: {done:?} had already ended"));
        assert_eq!(entry.op, done.op);
        assert!(entry.peer.is_none() || entry.peer == source, "{done:?}");
        self.ledger.counted[usize::from(done.result.is_err())] += u64::from(entry.counted);
        self.check_error(source, entry.stopped.is_some(), done);
        match entry.purpose {
            Purpose::Mail(mail) => self.mail_ended(source, mail, done),
            Purpose::Access(access) => self.access_ended(source.unwrap(), access, done),
        }
    }

    fn check_error(&mut self, source: Option<u64>, stopped: bool, done: &Completion) {
        let Err(error) = done.result else { return };
        let excused = match error {
            Error::Cancelled(_) | Error::TimedOut(_) => stopped,
            Error::Closed => self.closing,
            Error::MessagesLost => source
                .is_some_and(|id| self.is_excused(id, Error::PeerDown(spinwire::Cause::Reset))),
            Error::PeerDown(_) | Error::PeerClosed | Error::LinkReset => {
                source.is_some_and(|id| self.is_excused(id, error))
            }
            // Each purpose knows which of these it may meet.
            Error::Withdrawn | Error::Truncated | Error::NoMessage => true,
            Error::BadKey | Error::OutOfBounds | Error::AccessDenied | Error::RegionClosed => true,
            _ => false,
        };
        assert!(excused, "with worker {source:?}, nothing explains {done:?}");
    }

    pub fn audit_operations(&self) {
        for entry in self.ledger.open.values() {
            let other = entry.peer.map(|id| &self.others[&id]);
            // The one exception to the grace: a peer that is stopped in the middle of a split copy.
            let splits = self.card.shm
                && self.card.split_copy
                && other.is_none_or(|other| other.transport == Transport::Shm);
            let grace = if splits { STUCK } else { GRACE };
            let overdue = entry.stopped.is_some_and(|at| self.now > at + grace);
            assert!(!overdue, "cancel: {entry:?} is open at {:?}", self.now);
            let waits = matches!(entry.purpose, Purpose::Mail(mail) if mail.may_wait());
            let alive = other.is_some_and(|other| other.life == Life::Running);
            let stuck = alive && !waits && self.now > entry.born + STUCK;
            assert!(!stuck, "once: {entry:?} is stuck");
        }
    }
}

/// The variant, without its details.
fn name(error: Error) -> String {
    let mut name = format!("{error:?}");
    name.truncate(name.find('(').unwrap_or(name.len()));
    name
}
