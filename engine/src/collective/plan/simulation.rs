//! Runs the plans of all ranks against each other, in memory and at their least forgiving: a send ends
//! only when it is received, and a seat posts only when all have begun the round.

use std::collections::{HashMap, VecDeque};

use super::{Area, BoardStep, Hosts, LABEL, Offer, Pairs, Plan, Shape, Site, Span, Step};
use crate::collective::digest;

/// An arithmetic in which any other order of operands gives another result.
pub fn combine(left: &[u8], right: &[u8]) -> Vec<u8> {
    let words = left.as_chunks().0.iter().zip(right.as_chunks().0);
    let words = words.map(|(&left, &right)| [left, right].map(u64::from_le_bytes));
    let mut bytes = Vec::from_iter(words.flat_map(|[a, b]| digest([a, b]).to_le_bytes()));
    bytes.resize(left.len(), 0);
    bytes
}

/// The order that [`Pairs`] defines, spelled out another way.
pub fn fold(mut vectors: Vec<Vec<u8>>) -> Vec<u8> {
    let leaves = Pairs::new(vectors.len()).leaves();
    let single = vectors.split_off(2 * (vectors.len() - leaves));
    let halve = |all: &[Vec<u8>]| Vec::from_iter(all.chunks(2).map(|it| combine(&it[0], &it[1])));
    let mut level = [halve(&vectors), single].concat();
    while level.len() > 1 {
        level = halve(&level);
    }
    level.remove(0)
}

/// What a rank has learnt of by some point: the longest chain of messages, and the first 64 ranks.
#[derive(Clone, Copy, Default)]
pub struct Past {
    pub rounds: usize,
    pub ranks: u64,
}

impl Past {
    fn merge(&mut self, other: Past) {
        (self.rounds, self.ranks) = (self.rounds.max(other.rounds), self.ranks | other.ranks);
    }
}

pub struct Rank {
    shape: Shape,
    plan: Plan,
    next: usize,
    pub areas: [Vec<u8>; 3],
    /// Whether the input is the output.
    is_in_place: bool,
    flights: usize,
    arrived: Past,
    round: usize,
    draft: Vec<u8>,
    pub past: Past,
    pub algorithms: u16,
    pub bytes_sent: usize,
    pub sent_to: Vec<usize>,
}

impl Rank {
    pub fn new(shape: Shape, input: Vec<u8>, output: usize, is_in_place: bool) -> Rank {
        Rank {
            shape,
            plan: Plan {
                next: Some(0),
                ..Plan::default()
            },
            next: 0,
            areas: match is_in_place {
                true => [Vec::new(), input, Vec::new()],
                false => [input, vec![0; output], Vec::new()],
            },
            is_in_place,
            flights: 0,
            arrived: Past::default(),
            round: 0,
            draft: Vec::new(),
            past: Past::default(),
            algorithms: 0,
            bytes_sent: 0,
            sent_to: Vec::new(),
        }
    }

    fn read(&self, span: Span) -> Vec<u8> {
        let area = (span.area as usize).max(self.is_in_place.into());
        let bytes = self.areas[area].get(span.at..span.at + span.len);
        bytes.or((span.len == 0).then_some(&[])).unwrap().into()
    }

    fn write(&mut self, span: Span, bytes: &[u8]) {
        assert!(span.len == bytes.len() && (span.area != Area::Input || span.len == 0));
        if span.len > 0 {
            self.areas[span.area as usize][span.at..][..span.len].copy_from_slice(bytes);
        }
    }
}

/// The sends and the receives from one rank to another that have yet to meet.
type Channel = (VecDeque<(Span, Past)>, VecDeque<Span>);

pub struct World<'a> {
    pub ranks: Vec<Rank>,
    hosts: Option<&'a Hosts>,
    /// The width of a board's rounds, if the host of a rank has one.
    widest: &'a dyn Fn(usize) -> Option<usize>,
    channels: HashMap<(usize, usize), Channel>,
    posts: HashMap<(usize, usize), (Vec<u8>, Past)>,
    /// By rank and label.
    offers: HashMap<(usize, usize), Offer>,
}

impl<'a> World<'a> {
    /// Runs them all to their ends. `make` is given the start of each slice.
    pub fn run(
        ranks: Vec<Rank>,
        hosts: Option<&'a Hosts>,
        widest: &'a dyn Fn(usize) -> Option<usize>,
        make: impl Fn(&mut Plan, &Shape, &Site, usize),
    ) -> Vec<Rank> {
        let (size, channels, posts) = (ranks.len(), HashMap::new(), HashMap::new());
        let mut world = World {
            ranks,
            hosts,
            widest,
            channels,
            posts,
            offers: HashMap::new(),
        };
        (world.ranks.iter_mut().zip(0..64)).for_each(|(it, rank)| it.past.ranks = 1 << rank);
        let mut open = Vec::from_iter(0..size);
        while !open.is_empty() {
            let mut moved = false;
            open.retain(|&rank| {
                loop {
                    let widest = (world.widest)(rank);
                    let it = &mut world.ranks[rank];
                    match (it.plan.steps.get(it.next).copied(), it.plan.next) {
                        (Some(step), _) if world.step(rank, step) => world.ranks[rank].next += 1,
                        (Some(_), _) => return true,
                        (None, next) => {
                            let it = &mut world.ranks[rank];
                            assert_eq!(it.flights, 0, "a slice ended with messages open");
                            let Some(start) = next else { return false };
                            let site = Site {
                                rank,
                                size,
                                hosts,
                                widest,
                                is_local: false,
                            };
                            make(&mut it.plan, &it.shape, &site, start);
                            (it.next, it.areas[2]) = (0, vec![0xee; it.plan.scratch]);
                            it.algorithms |= it.plan.algorithms;
                        }
                    }
                    moved = true;
                }
            });
            assert!(moved || open.is_empty(), "ranks {open:?} wait for ever");
        }
        world.ranks
    }

    /// False if it must wait.
    fn step(&mut self, rank: usize, step: Step) -> bool {
        let it = &mut self.ranks[rank];
        match step {
            Step::Send { to, from } => {
                (it.flights, it.bytes_sent) = (it.flights + 1, it.bytes_sent + from.len);
                it.sent_to.push(to);
                self.channels
                    .entry((rank, to))
                    .or_default()
                    .0
                    .push_back((from, it.past));
                self.deliver(rank, to);
            }
            Step::Receive { from, to } => {
                it.flights += 1;
                self.channels
                    .entry((from, rank))
                    .or_default()
                    .1
                    .push_back(to);
                self.deliver(from, rank);
            }
            Step::Wait if it.flights > 0 => return false,
            Step::Wait => it.past.merge(it.arrived),
            Step::Copy { from, to } => it.write(to, &it.read(from)),
            Step::Combine { left, right, to } => {
                it.write(to, &combine(&it.read(left), &it.read(right)))
            }
            Step::Transpose {
                from,
                to,
                rows,
                block,
            } => {
                let bytes = it.read(from);
                let blocks = Vec::from_iter(bytes.chunks(block as usize));
                let columns = blocks.len() / rows as usize;
                let turned = (0..columns).flat_map(|it| blocks[it..].iter().step_by(columns));
                it.write(to, &Vec::from_iter(turned.copied()).concat());
            }
            Step::Agree { longest } => {
                it.plan.agree(longest);
                it.next = it.plan.steps.len();
            }
            Step::Board(step) => return self.step_on_board(rank, step).is_some(),
        }
        true
    }

    fn deliver(&mut self, from: usize, to: usize) {
        let (sends, receives) = self.channels.get_mut(&(from, to)).unwrap();
        if !sends.is_empty() && !receives.is_empty() {
            let ((source, mut past), target) =
                (sends.pop_front().unwrap(), receives.pop_front().unwrap());
            let [sender, receiver] = self.ranks.get_disjoint_mut([from, to]).unwrap();
            receiver.write(target, &sender.read(source));
            past.rounds += 1;
            receiver.arrived.merge(past);
            (sender.flights, receiver.flights) = (sender.flights - 1, receiver.flights - 1);
        }
    }

    fn step_on_board(&mut self, rank: usize, step: BoardStep) -> Option<()> {
        let hosts = self.hosts.unwrap();
        let seats = Vec::from_iter(hosts.members(hosts.of(rank)).iter().map(|&it| it as usize));
        let it = &mut self.ranks[rank];
        let read = |it: &mut Rank, from: usize, at: usize, len: usize| {
            let (bytes, past) = self.posts.get(&(from, it.round))?;
            it.past.merge(*past);
            Some(bytes[at..at + len].to_vec())
        };
        match step {
            BoardStep::Round { width, .. } => {
                assert!(width <= (self.widest)(rank).unwrap());
                (it.round, it.draft) = (it.round + 1, vec![0xee; width]);
            }
            BoardStep::Put { from, at } => {
                let bytes = it.read(from);
                it.draft[at..at + from.len].copy_from_slice(&bytes);
            }
            BoardStep::Open { len } => it.draft.truncate(len),
            BoardStep::Label { nth, from, at } => {
                let (bytes, label) = (it.read(from), at.unwrap_or(0) as u64);
                it.draft[nth * LABEL..][..LABEL].copy_from_slice(&label.to_le_bytes());
                at.inspect(|&at| it.draft[at..at + from.len].copy_from_slice(&bytes));
            }
            BoardStep::Pick { seat, nth, to } => {
                let label = read(it, seats[seat], nth * LABEL, LABEL)?;
                if let at @ 1.. = u64::from_le_bytes(label.try_into().unwrap()) {
                    let bytes = read(it, seats[seat], at as usize, to.len)?;
                    it.write(to, &bytes);
                    it.next += 1;
                }
            }
            BoardStep::Offer { nth, offer } => {
                it.draft[nth * LABEL..][..LABEL].fill(0);
                self.offers.insert((rank, nth), offer);
            }
            BoardStep::Tally { seat, nth, .. } => {
                read(it, seats[seat], 0, 0)?;
                match self.offers.get(&(seats[seat], nth)) {
                    Some(&offer) => it.plan.offers[nth] = offer,
                    None => it.next += it.plan.offers.len() - nth,
                }
            }
            BoardStep::Publish => {
                let (round, post) = (it.round, (it.draft.clone(), it.past));
                seats
                    .iter()
                    .all(|&it| self.ranks[it].round >= round)
                    .then_some(())?;
                self.posts.insert((rank, round), post);
            }
            BoardStep::Take { seat, at, to } => {
                let bytes = read(it, seats[seat], at, to.len)?;
                it.write(to, &bytes);
            }
            BoardStep::Fold { at, own, to } => {
                let vector = |&from: &usize| match from == rank {
                    true => Some(it.read(own)),
                    false => read(it, from, at, to.len),
                };
                let vectors = seats.iter().map(vector).collect::<Option<_>>()?;
                it.write(to, &fold(vectors));
            }
        }
        Some(())
    }
}
