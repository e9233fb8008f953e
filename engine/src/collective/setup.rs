//! Finding which of a group's ranks share a host, and giving those a board.
//!
//! It is done by three collectives of its own, just before one of the program's. All ranks decide
//! alike when, from the calls so far. A group that is little used never pays for it.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use rustix::thread::{CpuSet, sched_getaffinity};

use super::board::Board;
use super::call::Call;
use super::digest;
use super::fold::MOST_FOLDED;
use super::link::{Link, Members};
use super::plan::{Hosts, Shape};
use super::runner::Setting;
use crate::memory::SegmentName;
use crate::transport::{loopback_id, machine_id};
use crate::{CollectiveKind, Element, Reduction};

/// An endpoint has at most so many boards. Further groups use messages until one is freed.
const MOST_BOARDS: usize = 32;
/// A group earns a board with this many bytes, where each collective counts for some besides its own.
const EARNED: u64 = 512 << 10;
const EACH_CALL: u64 = 32 << 10;
/// The setup makes all ranks wait for each other, which a program may not expect of a collective with
/// a root, or with blocks that may be empty. So it comes before one of those only this much later.
const RELUCTANCE: u64 = 16;
/// A host that got no board tries again after this many more.
const RETRY: u64 = 256 * EARNED;

/// The bit of a survey's second word that says that the rank's endpoint is always polled.
const POLLED: u64 = 1 << 15;

/// What a rank tells in a survey.
#[derive(Clone, Copy, Debug)]
pub struct Whereabouts([u64; 2]);

impl Whereabouts {
    /// The first word is equal where memory can be shared, and zero where it may not be. The second is
    /// equal on the same CPUs, and ends in their number.
    pub fn find(may_share_memory: bool) -> Whereabouts {
        let machine = machine_id();
        let host = digest([machine, loopback_id().into()]) | 1;
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let cpus = digest(cpus.map(|it| it as u64).chain([machine]));
        Whereabouts([
            if may_share_memory { host } else { 0 },
            cpus << 16 | u64::from(allowed.count()),
        ])
    }

    pub fn polled(self, is_always: bool) -> Whereabouts {
        Whereabouts([self.0[0], self.0[1] | (u64::from(is_always) * POLLED)])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// All ranks tell all where they are.
    Survey,
    /// The first seat tells the others the name of a new board, or zeros.
    Offer,
    /// The seats find out whether all have it.
    Agreement,
}

#[derive(Debug)]
struct Attempt {
    stage: Stage,
    wants_board: bool,
    /// The memory of the stage's collective.
    words: Vec<u64>,
    board: Option<Board>,
    file: Option<File>,
}

/// What a group knows of its hosts.
#[derive(Debug, Default)]
pub struct Setup {
    hosts: Option<Hosts>,
    /// Whether long messages wait for an answer that spares a copy. That is worth it on a crowded host,
    /// and safe if no rank can end a collective and stop polling before its answers have left.
    is_thrifty: bool,
    board: Option<Board>,
    /// Whether there is nothing left to find or to make.
    is_final: bool,
    /// Whether the program would rather pay for everything at once, and now.
    is_hastened: bool,
    used: u64,
    next_try: u64,
    attempt: Option<Box<Attempt>>,
}

impl Setup {
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.hosts.as_ref().is_some_and(Hosts::is_crowded)
    }

    /// It changes whenever plans must.
    #[inline(always)]
    pub fn epoch(&self) -> u64 {
        u64::from(self.hosts.is_some()) + u64::from(self.board.is_some())
    }

    #[inline(always)]
    pub fn setting<'a>(&'a mut self, members: &'a Members) -> Setting<'a> {
        Setting {
            members,
            hosts: self.hosts.as_ref(),
            is_thrifty: self.is_thrifty,
            board: self.board.as_mut(),
            is_local: self
                .attempt
                .as_ref()
                .is_some_and(|it| it.stage != Stage::Survey),
        }
    }

    /// The board, if it is all of the group's, and whether its ranks are crowded.
    #[inline(always)]
    pub fn whole_board(&mut self, members: &Members) -> Option<(&mut Board, bool)> {
        let is_crowded = self.is_crowded();
        let board = self
            .board
            .as_mut()
            .filter(|it| it.seats() == members.peers().len());
        board.map(|it| (it, is_crowded))
    }

    #[inline(always)]
    pub fn is_final(&self) -> bool {
        self.is_final
    }

    pub fn hasten(&mut self) {
        (self.is_hastened, self.used) = (true, self.used.max(RELUCTANCE * EARNED));
    }

    /// Counts a collective of the program's, and begins the setup if that should come first.
    pub fn consider(&mut self, call: &Call, members: &Members, own: Whereabouts, boards: &Arc<()>) {
        let (shape, size) = (&call.shape, members.peers().len());
        self.is_final |= size == 1;
        if self.is_final {
            return;
        }
        let blocks = if shape.kind.has_blocks() { size } else { 1 };
        let bytes = shape.longest().saturating_mul(blocks) as u64;
        self.used = self.used.saturating_add(bytes).saturating_add(EACH_CALL);
        let is_loose = shape.kind.has_root() || shape.is_private();
        let price = if is_loose {
            RELUCTANCE * EARNED
        } else {
            EARNED
        };
        let wants_board = self.used >= price.max(self.next_try);
        // Hosts decide the order of a reduction, which must be the same from the first to the last.
        let wants_survey = wants_board || call.is_sensitive_to_order() && size > 2;
        if self.hosts.is_none() && wants_survey {
            let mut words = vec![0; 2 * size];
            words[2 * members.rank()..][..2].copy_from_slice(&own.0);
            self.begin(Stage::Survey, wants_board, words, None);
        } else if wants_board {
            self.offer(members, boards);
        }
    }

    fn begin(
        &mut self,
        stage: Stage,
        wants_board: bool,
        words: Vec<u64>,
        made: Option<(Board, File)>,
    ) {
        let (board, file) = made.unzip();
        self.attempt = Some(Box::new(Attempt {
            stage,
            wants_board,
            words,
            board,
            file,
        }));
    }

    /// This rank's seat, and how many its host has.
    fn seats(&self, members: &Members) -> (usize, usize) {
        let (hosts, rank) = (self.hosts.as_ref().expect("a survey"), members.rank());
        (hosts.seat(rank), hosts.members(hosts.of(rank)).len())
    }

    fn offer(&mut self, members: &Members, boards: &Arc<()>) {
        let (seat, seats) = self.seats(members);
        let create = |permit| Board::create(seats, permit).inspect_err(explain).ok();
        let made = permit(boards).filter(|_| seat == 0).and_then(create);
        let name = made.as_ref().map_or([0; 2], |it| it.1.to_words());
        self.begin(Stage::Offer, true, name.into(), made.map(|it| (it.0, it.2)));
    }

    /// The collective that the setup needs next. Its memory stays until [`Setup::step`].
    pub fn call(&mut self, members: &Members) -> Option<Call> {
        let attempt = self.attempt.as_mut()?;
        let words = attempt.words.as_mut_ptr().cast::<u8>();
        let call = |kind, input: usize, len| {
            Call::new(Shape::new(kind, 0, len), words.wrapping_add(input), words)
        };
        Some(match attempt.stage {
            Stage::Survey => call(CollectiveKind::Allgather, 16 * members.rank(), 16),
            Stage::Offer => call(CollectiveKind::Broadcast, 0, 16),
            Stage::Agreement => Call {
                reduction: (Reduction::And, Element::U8),
                ..call(CollectiveKind::Allreduce, 0, 8)
            },
        })
    }

    /// That collective has ended.
    pub fn step(&mut self, link: &mut Link, members: &Members, boards: &Arc<()>) {
        let mut attempt = self.attempt.take().expect("it was asked for");
        match attempt.stage {
            Stage::Survey => {
                let survey = attempt.words.as_chunks().0;
                self.hosts = Some(hosts_of(survey));
                self.is_thrifty = self.is_crowded() && survey.iter().all(|it| it[1] & POLLED != 0);
                self.is_final = !(2..=MOST_FOLDED).contains(&self.seats(members).1);
                if attempt.wants_board && !self.is_final {
                    self.offer(members, boards);
                }
            }
            Stage::Offer => {
                let (seat, seats) = self.seats(members);
                let name = SegmentName::from_words([attempt.words[0], attempt.words[1]]);
                if let Some(permit) = permit(boards).filter(|_| seat != 0 && name.pid != 0) {
                    attempt.board = Board::open(name, seats, seat, permit)
                        .inspect_err(explain)
                        .ok();
                }
                (attempt.stage, attempt.words[0]) =
                    (Stage::Agreement, attempt.board.is_some().into());
                self.attempt = Some(attempt);
            }
            Stage::Agreement => {
                drop(attempt.file);
                if link.may_bypass_cache() {
                    attempt.board.iter_mut().for_each(Board::allow_bypass);
                }
                self.board = attempt.board.filter(|_| attempt.words[0] == 1);
                if self.is_hastened {
                    self.board.iter_mut().for_each(Board::take_pages);
                }
                (self.is_final, self.next_try) =
                    (self.board.is_some(), self.used.saturating_add(RETRY));
            }
        }
    }

    /// Gives up what a group that has failed no longer needs. No message may be using its memory.
    pub fn abandon(&mut self) {
        (self.attempt, self.board) = (None, None);
    }
}

fn permit(boards: &Arc<()>) -> Option<Arc<()>> {
    (Arc::strong_count(boards) <= MOST_BOARDS).then(|| boards.clone())
}

fn explain(error: &std::io::Error) {
    crate::log::info!("no shared memory for a group's collectives ({error}), so they use messages");
}

fn hosts_of(survey: &[[u64; 2]]) -> Hosts {
    let mut sharing = HashMap::<u64, u64>::new();
    survey
        .iter()
        .for_each(|it| *sharing.entry(it[1] & !POLLED).or_default() += 1);
    let is_crowded = (sharing.iter()).any(|(cpus, &ranks)| (1..ranks).contains(&(cpus & 0xffff)));
    Hosts::new(
        survey.iter().map(|it| Some(it[0]).filter(|&key| key != 0)),
        is_crowded,
    )
}
