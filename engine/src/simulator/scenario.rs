//! What a seed decides before the run starts.

use std::time::Duration;

use crate::protocol::{Credit, Setup};
use crate::wire::Limits;
use crate::{MAX_ATOMIC_BYTES, Transport};

/// SplitMix64, so that a seed means the same with every release of every crate.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound
    }

    pub fn percent(&mut self, rate: usize) -> bool {
        self.below(100) < rate
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        longest * self.below(101) as u32 / 100
    }
}

/// One kind of step.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Turn,
    Send,
    Receive,
    ReceiveMany,
    Peek,
    UseClaim,
    Put,
    Get,
    Atomic,
    Flush,
    Fence,
    Cancel,
    Deregister,
    ForbidDialling,
    Forget,
    Close,
    Reset,
    Kill,
    Stop,
}

/// Each action, its usual weight, and in what percentage of runs it occurs at all.
const ACTIONS: [(Action, usize, usize); 19] = [
    (Action::Turn, 400, 100),
    (Action::Send, 100, 90),
    (Action::Receive, 80, 90),
    (Action::ReceiveMany, 10, 40),
    (Action::Peek, 20, 50),
    (Action::UseClaim, 10, 70),
    (Action::Put, 40, 70),
    (Action::Get, 30, 70),
    (Action::Atomic, 20, 60),
    (Action::Flush, 15, 70),
    (Action::Fence, 10, 50),
    (Action::Cancel, 20, 60),
    (Action::Deregister, 4, 40),
    (Action::ForbidDialling, 2, 20),
    (Action::Forget, 1, 20),
    (Action::Close, 1, 25),
    (Action::Reset, 2, 25),
    (Action::Kill, 1, 20),
    (Action::Stop, 2, 40),
];

/// Rates are percentages.
#[derive(Debug)]
pub struct Scenario {
    pub sites: usize,
    pub steps: usize,
    weights: Vec<(Action, usize)>,
    /// The most that the clock moves in a step.
    pub tick: Duration,
    pub delay: Duration,
    /// How many bytes a connection holds in each direction.
    pub capacity: usize,
    pub transports: &'static [Transport],
    pub eager: usize,
    pub chunk: usize,
    pub head: usize,
    long: usize,
    pub short_reads: usize,
    pub refusals: usize,
    pub failed_dials: usize,
    /// Attachments that are read only as they are delivered.
    pub zero_copy: usize,
    pub failed_exports: usize,
    /// Handles made from `HOST:PORT`, and addresses that first lead elsewhere.
    pub names: usize,
    pub decoys: usize,
    pub deadlines: usize,
    pub no_connect: usize,
    pub bad_access: usize,
    /// Endpoints that are firewalled, never dial, or lack the key.
    pub odd_endpoints: usize,
    pub verbs: Verbs,
    /// Whether every endpoint has the default limits, and every operation the default options.
    pub is_plain: bool,
}

/// What a lane over verbs does that the others do not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verbs {
    /// It attaches no payload.
    pub only_copies: bool,
    pub lends: bool,
    /// The longest wait in the trial of a path, if there are trials.
    pub trial: Option<Duration>,
}

/// Choices that have draws of their own, so that the rare seeds keep their meaning.
pub struct Extras {
    pub random: Random,
    pub elastic: usize,
    pub packed: usize,
    /// Steps that are followed by a recall.
    pub recalls: usize,
    /// Steps in which a connection is cut.
    pub cuts: usize,
    pub replay_bytes: usize,
    /// How many networks an address lists.
    pub networks: u8,
    pub verbs: Verbs,
    /// Steps in which a sound link is moved.
    pub moves: usize,
}

impl Extras {
    pub fn new(seed: u64) -> Extras {
        let mut random = Random(!seed);
        let wanted = usize::from(!super::RARE_SEEDS.contains(&seed));
        Extras {
            elastic: wanted * random.pick(&[0, 0, 0, 50, 100]),
            packed: wanted * random.pick(&[0, 0, 50]),
            recalls: wanted * random.pick(&[0, 0, 15]),
            cuts: wanted * random.pick(&[0, 0, 2, 10]),
            replay_bytes: random.pick(&[600, 5000, 1 << 20]),
            networks: random.pick(&[1, 2]),
            verbs: Verbs {
                only_copies: random.percent(wanted * 70),
                lends: random.percent(wanted * 50),
                trial: (random.percent(wanted * 40))
                    .then(|| Duration::from_millis(random.pick(&[1, 1, 1500]))),
            },
            moves: wanted * random.pick(&[0, 0, 5]),
            random,
        }
    }
}

impl Scenario {
    pub fn new(random: &mut Random) -> Scenario {
        use Transport::{Shm, Tcp, Verbs};
        // A draw more would change what every seed means, the rare ones too.
        let long = [0, 60, 400][(random.0 % 3) as usize];
        let weights = ACTIONS.map(|(action, weight, runs)| {
            let occurs = usize::from(random.percent(runs));
            (action, occurs * weight * random.pick(&[1, 1, 3]))
        });
        Scenario {
            sites: random.pick(&[2, 2, 3, 4]),
            steps: random.pick(&[60, 250, 1000]),
            weights: weights.into(),
            tick: Duration::from_micros(random.pick(&[10, 1000, 20_000])),
            delay: Duration::from_micros(random.pick(&[0, 0, 100, 30_000])),
            capacity: random.pick(&[1, 200, 4000, 1 << 20]),
            transports: random.pick(&[&[Tcp][..], &[Shm], &[Verbs], &[Tcp, Shm, Verbs]]),
            eager: random.pick(&[0, 16, 100]),
            chunk: random.pick(&[64, 100, 1000]),
            head: random.pick(&[0, 20, 1000]),
            long,
            short_reads: random.pick(&[0, 20, 80]),
            refusals: random.pick(&[0, 0, 30]),
            failed_dials: random.pick(&[0, 0, 0, 30]),
            zero_copy: random.pick(&[0, 50, 100]),
            failed_exports: random.pick(&[0, 5, 30]),
            names: random.pick(&[0, 0, 50, 100]),
            decoys: random.pick(&[0, 0, 50]),
            deadlines: random.pick(&[0, 0, 15]),
            no_connect: random.pick(&[0, 0, 20]),
            bad_access: random.pick(&[0, 10]),
            odd_endpoints: random.pick(&[0, 0, 0, 25]),
            verbs: Default::default(),
            is_plain: false,
        }
    }

    /// A short run of every kind of operation between two endpoints, in which nothing goes wrong.
    pub fn calm(random: &mut Random, transports: &'static [Transport]) -> Scenario {
        use Action::{Atomic, Flush, Get, Put, Receive, Send, Turn};
        Scenario {
            sites: 2,
            steps: 40,
            weights: vec![
                (Turn, 6),
                (Send, 4),
                (Receive, 3),
                (Put, 2),
                (Get, 2),
                (Atomic, 2),
                (Flush, 1),
            ],
            tick: Duration::from_micros(10),
            transports,
            eager: 16,
            chunk: 64,
            head: 20,
            long: 60,
            failed_dials: 0,
            names: 0,
            decoys: 0,
            deadlines: 0,
            no_connect: 0,
            odd_endpoints: 0,
            ..Scenario::new(random)
        }
    }

    pub fn action(&self, random: &mut Random) -> Action {
        let mut left = random.below(self.weights.iter().map(|choice| choice.1).sum());
        let mut passes = |weight| left.checked_sub(weight).map(|rest| left = rest).is_some();
        let chosen = self.weights.iter().find(|choice| !passes(choice.1));
        chosen.expect("the draw is below the sum").0
    }

    /// A length, often one byte either side of a threshold.
    pub fn length(&self, random: &mut Random) -> usize {
        let near = random.pick(&[1, 9, self.eager, self.chunk, 3 * self.chunk]);
        match random.below(4) {
            0 => random.below(4 * self.chunk),
            step => (near + step).saturating_sub(2),
        }
    }

    pub fn limits(&self, transport: Transport) -> Limits {
        let attaches =
            transport == Transport::Tcp || transport == Transport::Verbs && !self.verbs.only_copies;
        let is_direct = matches!(transport, Transport::Shm | Transport::Verbs);
        Limits {
            frame: MAX_ATOMIC_BYTES,
            copied: self.eager,
            short: self.eager.min(self.long.div_ceil(4)),
            attached: if attaches { self.long } else { 0 },
            pipelined: if attaches { self.long / 2 } else { self.long },
            direct: is_direct.then_some(self.eager),
            chunk: self.chunk,
            first_fragment: self.head.min(self.chunk),
            attaches,
        }
    }

    /// Each endpoint has limits of its own.
    pub fn setup(&self, number: usize, random: &mut Random) -> Setup {
        if self.is_plain {
            return Setup::example(number as u8);
        }
        let mut odd = || random.percent(self.odd_endpoints);
        Setup {
            key: (!odd()).then(|| [u8::from(odd()); 32]),
            open: odd(),
            no_connect: odd(),
            firewalled: odd(),
            queue_depth: random.pick(&[8, 1000, 1000, 1000]),
            unexpected: Credit {
                headers: random.pick(&[1, 2, 7, 1000]),
                bytes: random.pick(&[0, 30, 250, 1 << 20]),
            },
            unexpected_total: random.pick(&[0, 1000, 1 << 30, 1 << 30]),
            transfer_window: random.pick(&[1, 4]),
            ..Setup::example(number as u8)
        }
    }
}
