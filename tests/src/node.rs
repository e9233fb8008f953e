//! An endpoint under test: how it is waited on, and what is checked when the scenario ends.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use spinwire::{
    Completion, Driver, Endpoint, Error, Event, InUse, OpId, Operation, Peer, Rejected, Tag,
    Transport,
};

use crate::channel::{Request, Stage};
use crate::ledger::Ledger;
use crate::{Role, role, scale};

/// How many turns may find nothing before a wait sleeps.
const IDLE_TURNS: u32 = 16;
/// A busy wait reads the side channel once in so many turns.
const BUSY_TURNS: u32 = 256;
/// How long a wait sleeps if nothing would wake it when its condition comes true.
const NAP: Duration = Duration::from_millis(1);

/// Nodes that the scenario has dropped. They stay open, and are checked at the end.
static RETIRED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

struct Watched {
    endpoint: Endpoint,
    ledger: Ledger,
    transports: Vec<Transport>,
    driver: Option<Driver>,
    linked: bool,
}

impl Watched {
    fn turn(&mut self) -> bool {
        let moved = self.endpoint.poll();
        self.reap() | moved
    }

    fn reap(&mut self) -> bool {
        let mut any = false;
        while let Some(done) = self.endpoint.next_completion() {
            done.peer
                .into_iter()
                .for_each(|peer| self.check_transport(peer));
            self.ledger.end(done);
            any = true;
        }
        any
    }

    fn check_transport(&mut self, peer: Peer) {
        let stats = self.endpoint.peer_stats(peer).unwrap_or_default();
        if let Some(used) = stats.transport.filter(|&used| used != Transport::Local) {
            assert!(
                self.transports.contains(&used),
                "{peer} is linked over {used}"
            );
            if !mem::replace(&mut self.linked, true) {
                role::ask(&Request::Linked);
            }
        }
    }

    fn is_settled(&self) -> bool {
        self.ledger.open() == 0 && self.endpoint.stats().in_use == InUse::default()
    }

    fn check(&mut self) {
        let (stats, open) = (self.endpoint.stats(), self.ledger.open());
        assert_eq!(open, 0, "accepted operations never ended");
        assert_eq!(stats.in_use, InUse::default(), "the pools are not whole");
        if let Some(failure) = self.ledger.unseen_failure() {
            panic!("the scenario overlooked a failure: {failure:?}");
        }
        assert_eq!(
            stats.driver,
            self.driver.unwrap_or(stats.driver),
            "the wrong driver ran"
        );
        let peers: Vec<Peer> = self.endpoint.peers().collect();
        peers
            .into_iter()
            .for_each(|peer| self.check_transport(peer));
    }
}

/// Polls until `ready` gives a value. It sleeps on the endpoints' descriptors, for `nap` at most;
/// with no `nap`, a lost wake-up is a hang that the watchdog reports.
#[track_caller]
fn drive<T>(
    all: &mut [Watched],
    nap: Option<Duration>,
    mut ready: impl FnMut(&mut [Watched]) -> Option<T>,
) -> T {
    let (mut turns, mut idle) = (0u32, 0);
    loop {
        if let Some(value) = ready(all) {
            return value;
        }
        let moved = all
            .iter_mut()
            .fold(false, |moved, each| each.turn() | moved);
        (turns, idle) = (turns.wrapping_add(1), if moved { 0 } else { idle + 1 });
        if idle > IDLE_TURNS && all.iter_mut().all(|each| each.endpoint.prepare_to_sleep()) {
            let descriptors = all
                .iter_mut()
                .map(|each| each.endpoint.descriptor().unwrap());
            if role::doze(&descriptors.collect::<Vec<_>>(), nap) {
                role::read_notices();
            }
        } else if turns.is_multiple_of(BUSY_TURNS) {
            role::read_notices();
        }
    }
}

#[track_caller]
fn meet(all: &mut [Watched], stage: Stage) {
    role::ask(&Request::Barrier(stage));
    drive(all, None, |_| role::take_done());
}

fn settle(all: &mut [Watched]) {
    let deadline = Instant::now() + scale::seconds(10);
    drive(all, Some(NAP), |all| {
        all.iter_mut().for_each(|each| _ = each.turn());
        (all.iter().all(Watched::is_settled) || Instant::now() > deadline).then_some(())
    });
    all.iter_mut().for_each(Watched::check);
}

/// Serves the other roles until all have finished, and then makes the closing checks.
pub(crate) fn check_all() {
    let mut all = RETIRED.lock().unwrap();
    meet(&mut all, Stage::ScriptOver);
    settle(&mut all);
    meet(&mut all, Stage::Checked);
    all.clear();
}

pub(crate) fn dump_all() {
    for each in RETIRED
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .iter()
    {
        let endpoint = &each.endpoint;
        eprintln!(
            "{endpoint:?}: {:?}\n{}",
            endpoint.stats(),
            endpoint.dump().trim_end()
        );
    }
}

/// An [`Endpoint`] whose operations are entered in a ledger. Submit and reap through the node.
///
/// Dropping it does not close the endpoint, which serves its peers again once the role's function
/// has returned, and is checked when every role's has.
pub struct Node {
    /// The role that opened it.
    pub role: Role,
    /// Empty only once it has been handed on.
    watched: Vec<Watched>,
}

impl Node {
    /// Takes charge of an endpoint that has nothing in flight.
    pub fn new(role: Role, endpoint: Endpoint) -> Node {
        let watched = Watched {
            endpoint,
            ledger: Ledger::default(),
            transports: vec![role.variant.transport()],
            driver: role.variant.driver(),
            linked: false,
        };
        Node {
            role,
            watched: vec![watched],
        }
    }

    fn ledger(&mut self) -> &mut Ledger {
        &mut self.watched[0].ledger
    }

    /// Replaces the variant's transport as what this endpoint's links must use.
    pub fn expect_transports(&mut self, transports: &[Transport]) {
        self.watched[0].transports = transports.to_vec();
    }

    /// Replaces the variant's driver as what this endpoint must report.
    pub fn expect_driver(&mut self, driver: Driver) {
        self.watched[0].driver = Some(driver);
    }

    /// Waits until nothing is in flight, and makes the closing checks now.
    pub fn settle(&mut self) {
        settle(&mut self.watched);
    }

    /// [Settles](Node::settle), and gives up the endpoint so that it can really be dropped.
    pub fn into_endpoint(mut self) -> Endpoint {
        self.settle();
        self.watched.remove(0).endpoint
    }

    /// As [`Endpoint::submit`], for an operation that is not silent.
    pub fn submit(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        let op = self.watched[0].endpoint.submit(operation)?;
        self.ledger().accept(op);
        Ok(op)
    }

    /// Makes an operation silent, and submits it.
    pub fn submit_silent(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        let op = self.watched[0].endpoint.submit(operation.silent())?;
        self.ledger().accept_silent();
        Ok(op)
    }

    /// As [`Endpoint::inject`].
    pub fn inject(&mut self, peer: Peer, tag: Tag, bytes: &[u8]) -> Result<(), Error> {
        self.watched[0].endpoint.inject(peer, tag, bytes)?;
        self.ledger().accept_silent();
        Ok(())
    }

    /// Submits an operation, and polls for as long as the queue is full.
    #[track_caller]
    pub fn start(&mut self, mut operation: Operation) -> OpId {
        loop {
            match self.submit(operation) {
                Ok(op) => return op,
                Err(full) if full.error == Error::QueueFull => operation = full.operation,
                Err(rejected) => panic!("{rejected:?}"),
            }
            if !self.turn() {
                self.poll_for(NAP);
            }
        }
    }

    /// Polls once, and keeps the completions. Returns whether anything moved.
    pub fn turn(&mut self) -> bool {
        self.watched[0].turn()
    }

    /// Whether the operation has yet to end. It does not poll.
    pub fn is_pending(&mut self, op: OpId) -> bool {
        self.watched[0].reap();
        self.ledger().is_open(op)
    }

    /// How many operations have yet to end. It does not poll.
    pub fn pending(&mut self) -> usize {
        self.watched[0].reap();
        self.ledger().open()
    }

    /// The oldest completion that has not been taken. It does not poll.
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.watched[0].reap();
        self.ledger().take_oldest()
    }

    /// Waits for the oldest completion that has not been taken.
    #[track_caller]
    pub fn wait_any(&mut self) -> Completion {
        drive(&mut self.watched, None, |all| all[0].ledger.take_oldest())
    }

    /// Waits for one operation's completion. Those of others are kept.
    #[track_caller]
    pub fn wait(&mut self, op: OpId) -> Completion {
        drive(&mut self.watched, None, |all| all[0].ledger.take(op))
    }

    /// Waits for the next event.
    #[track_caller]
    pub fn wait_event(&mut self) -> Event {
        drive(&mut self.watched, None, |all| all[0].endpoint.next_event())
    }

    /// Waits for the next event, which must be a goodbye, and returns whose.
    #[track_caller]
    pub fn wait_goodbye(&mut self) -> Peer {
        match self.wait_event() {
            Event::PeerClosed { peer, .. } => peer,
            other => panic!("{other:?} is no goodbye"),
        }
    }

    /// Polls until `condition` holds. It may depend on anything, such as a region or a clock.
    #[track_caller]
    pub fn until(&mut self, mut condition: impl FnMut(&mut Endpoint) -> bool) {
        drive(&mut self.watched, Some(NAP), |all| {
            condition(&mut all[0].endpoint).then_some(())
        });
    }

    /// Polls for a while.
    #[track_caller]
    pub fn poll_for(&mut self, time: Duration) {
        let end = Instant::now() + time;
        self.turn();
        self.until(|_| Instant::now() >= end);
    }

    /// As [`Role::barrier`], while polling.
    #[track_caller]
    pub fn barrier(&mut self) {
        meet(&mut self.watched, Stage::Script);
    }

    /// As [`Role::hear`], while polling.
    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&mut self, from: usize) -> T {
        let role = self.role;
        drive(&mut self.watched, None, |_| role.heard(from))
    }
}

impl Deref for Node {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.watched[0].endpoint
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.watched[0].endpoint
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        RETIRED
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .append(&mut self.watched);
    }
}
