//! One worker: its loop, and what it knows of its peers' lives.

use std::collections::BTreeMap;
use std::io::{self, BufRead, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::time::{ClockId, clock_gettime};
use spinwire::{Endpoint, Error, Event, InUse, Peer, Transport};

use crate::access::{Regions, Target};
use crate::ledger::{Ledger, STUCK};
use crate::messages::{Correspondence, Receives};
use crate::orders::{Card, Introduction, Order, Report, Tally};

/// How soon after a death everything toward that peer must have ended.
const PROMPT: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Running,
    Doomed,
    /// Since when, and how many steady messages it is known to have sent.
    Gone(Duration, Option<u64>),
}

pub struct Other {
    pub card: Card,
    pub handle: Peer,
    pub life: Life,
    closes: bool,
    farewells: u32,
    pub transport: Transport,
    pub mail: Correspondence,
    pub target: Target,
}

pub struct Worker {
    pub card: Card,
    pub endpoint: Endpoint,
    pub random: fastrand::Rng,
    pub others: BTreeMap<u64, Other>,
    pub ledger: Ledger,
    pub receives: Receives,
    pub regions: Regions,
    /// The time that it has been running for. Time spent stopped or descheduled counts for little.
    pub now: Duration,
    last_turn: Instant,
    tally: Tally,
    cpu_reported: Duration,
    order: Vec<u8>,
    started: bool,
    pub closing: bool,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

pub fn run(card: Card) {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    rustix::io::ioctl_fionbio(io::stdin(), true).unwrap();
    spinwire::log_to_stderr();
    let mut random = fastrand::Rng::with_seed(card.seed);
    let config = card.config(&mut random);
    let mut endpoint = Endpoint::open(config.clone()).unwrap();
    let mut worker = Worker {
        card,
        random,
        others: BTreeMap::new(),
        ledger: Ledger::new(&mut endpoint),
        receives: Receives::default(),
        regions: Regions::new(endpoint.domain()),
        endpoint,
        now: Duration::ZERO,
        last_turn: Instant::now(),
        tally: Tally::new(),
        cpu_reported: Duration::ZERO,
        order: Vec::new(),
        started: false,
        closing: false,
    };
    if catch_unwind(AssertUnwindSafe(|| worker.live())).is_err() {
        eprintln!("{card:?}\n{config:?}\n{}", worker.endpoint.dump());
        for other in worker.others.values() {
            eprintln!("{} is {:?}: {:?}", other.handle, other.life, other.card);
        }
        std::process::exit(1);
    }
}

impl Worker {
    fn live(&mut self) {
        Report::Ready(Introduction {
            card: self.card,
            address: self.endpoint.address().to_string(),
            regions: self.regions.remotes(),
        })
        .send();
        while !self.started {
            std::thread::sleep(Duration::from_millis(1));
            self.take_orders();
        }
        let (born, mut audited) = (Instant::now(), Duration::ZERO);
        while !self.closing {
            let allowed = self.card.cpu.map(|share| born.elapsed().mul_f64(share));
            let working = allowed.is_none_or(|allowed| cpu_time() < allowed);
            if working {
                (0..self.random.u8(..8)).for_each(|_| self.act());
            }
            let hurry = working && self.random.u8(..16) > 0;
            self.turn(hurry);
            if self.now > audited + Duration::from_millis(100) {
                audited = self.now;
                self.audit();
            }
        }
        self.close();
    }

    fn act(&mut self) {
        let chosen = self.random.usize(..self.others.len());
        let (&id, other) = self.others.iter().nth(chosen).unwrap();
        if other.life != Life::Running && self.random.u8(..32) > 0 {
            return;
        }
        match self.random.u8(..16) {
            0..7 => self.send_some(id),
            7 => self.receive_from(id),
            8 => self.peek(id),
            9..13 => self.step_slot(id),
            13 => self.step_atomics(id),
            14 => self.read_elsewhere(id),
            _ => self.cancel_any(),
        }
    }

    /// Polls, checks what has ended, and sleeps if there is nothing to do.
    fn turn(&mut self, hurry: bool) {
        let moved = self.endpoint.poll();
        let last = std::mem::replace(&mut self.last_turn, Instant::now());
        self.now += (self.last_turn - last).min(2 * NAP);
        self.reap();
        self.keep_receives_posted();
        self.renew_region();
        if !moved && !hurry {
            self.endpoint.sleep(Some(NAP));
        }
    }

    pub fn count(&mut self, what: impl Into<String>, count: usize) {
        *self.tally.entry(what.into()).or_default() += count as u64;
    }

    pub fn other(&mut self, id: u64) -> &mut Other {
        self.others.get_mut(&id).unwrap()
    }

    pub fn identify(&mut self, peer: Peer) -> u64 {
        let find = |worker: &Worker| {
            let mut others = worker.others.values();
            Some(others.find(|other| other.handle == peer)?.card.id)
        };
        find(self).unwrap_or_else(|| {
            self.take_orders();
            find(self).expect("a peer that nobody introduced")
        })
    }

    fn take_orders(&mut self) {
        loop {
            let read = io::stdin().lock().read_until(b'\n', &mut self.order);
            match read {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                read => assert!(read.unwrap() > 0, "the supervisor has gone"),
            }
            match serde_json::from_slice(&std::mem::take(&mut self.order)).unwrap() {
                Order::Meet(introduction) => self.meet(&introduction),
                Order::Start => self.started = true,
                Order::Doomed { id, closes } => {
                    let other = self.other(id);
                    (other.life, other.closes) = (Life::Doomed, closes);
                }
                Order::Gone { id, sent } => self.other(id).life = Life::Gone(self.now, sent),
                Order::Close => self.closing = true,
            }
        }
    }

    fn meet(&mut self, introduction: &Introduction) {
        let (card, address) = (introduction.card, introduction.address.parse().unwrap());
        let other = Other {
            card,
            handle: self.endpoint.peer(&address).unwrap(),
            life: Life::Running,
            closes: false,
            farewells: 0,
            transport: match card.shm && self.card.shm {
                _ if card.id == self.card.id => Transport::Local,
                true => Transport::Shm,
                false => Transport::Tcp,
            },
            mail: Correspondence::default(),
            target: Target::new(introduction, self.card.slice),
        };
        self.others.insert(card.id, other);
    }

    /// Whether `error` is something that this peer's life explains. The supervisor speaks before it
    /// acts, so a peer that has not been announced as doomed is alive, if perhaps stopped.
    pub fn is_excused(&mut self, id: u64, error: Error) -> bool {
        self.take_orders();
        let closing = self.closing;
        let other = self.other(id);
        match error {
            Error::PeerDown(_) => other.life != Life::Running,
            Error::PeerClosed => other.closes || closing && other.transport == Transport::Local,
            _ => false,
        }
    }

    pub fn heed(&mut self, event: Event) {
        let (peer, error) = match event {
            Event::PeerDown { peer, cause, .. } => (peer, Error::PeerDown(cause)),
            Event::PeerClosed { peer, .. } => (peer, Error::PeerClosed),
            _ => return,
        };
        let id = self.identify(peer);
        let goodbye = error == Error::PeerClosed;
        assert!(
            self.is_excused(id, error) || goodbye && self.closing,
            "prompt: {event:?}, but worker {id} is alive"
        );
        let other = self.other(id);
        other.farewells += 1;
        assert_eq!(other.farewells, 1, "prompt: {event:?} again");
        let had_link = other.mail.steady_received() > 0;
        let failed_goodbye = other.closes && had_link && !goodbye;
        assert!(!failed_goodbye, "closed: {event:?} from worker {id}");
    }

    /// The checks that are about what has not happened.
    fn audit(&mut self) {
        self.take_orders();
        self.audit_operations();
        for id in self.others.keys().copied().collect::<Vec<_>>() {
            self.audit_peer(id);
        }
        let cpu = cpu_time();
        let used = cpu - std::mem::replace(&mut self.cpu_reported, cpu);
        self.count("processor time, us", used.as_micros() as usize);
        Report::Progress(std::mem::take(&mut self.tally)).send();
    }

    fn audit_peer(&mut self, id: u64) {
        let other = &self.others[&id];
        let transport = self.endpoint.peer_stats(other.handle).unwrap().transport;
        assert!(transport.is_none_or(|transport| transport == other.transport));
        let Life::Gone(since, sent) = other.life else {
            return;
        };
        if self.now < since + PROMPT {
            return;
        }
        assert_eq!(transport, None, "prompt: worker {id} is still linked");
        let received = other.mail.steady_received();
        if let Some(sent) = sent {
            assert_eq!(received, sent, "closed: messages from worker {id}");
        }
        let unreported = received > 0 && other.farewells == 0;
        assert!(!unreported, "prompt: no event for worker {id}");
        // Its messages would outlast it.
        let stats = self.endpoint.peer_stats(other.handle).unwrap();
        if stats.unexpected_messages == 0
            && !self.ledger.awaits(id, self.now.saturating_sub(PROMPT))
        {
            self.endpoint.forget(other.handle).unwrap();
            self.others.remove(&id);
        }
    }

    /// Closes straight after a burst of sends, which the peers then check that they got.
    fn close(&mut self) {
        while self.ledger.has_steady_sends() {
            self.turn(false);
            self.audit();
        }
        for id in self.others.keys().copied().collect::<Vec<_>>() {
            if id != self.card.id && self.others[&id].life == Life::Running {
                (0..16).for_each(|_| self.inject_steady(id));
            }
        }
        match self.endpoint.close(Instant::now() + STUCK) {
            Ok(()) => {}
            Err(error) => {
                let ids: Vec<u64> = self.others.keys().copied().collect();
                let excused = ids.into_iter().any(|id| self.is_excused(id, error));
                assert!(excused, "closed: {error:?}");
            }
        }
        self.reap();
        self.ledger.settle();
        assert_eq!(self.endpoint.stats().in_use, InUse::default(), "whole");
        Report::Progress(std::mem::take(&mut self.tally)).send();
        let others = self.others.iter();
        let sent = others.map(|(&id, other)| (id, other.mail.steady_sent()));
        Report::Closed(sent.collect()).send();
    }
}
