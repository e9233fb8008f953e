//! Doing the steps of a collective's plans, for as long as none has to wait.
//!
//! Steps are read in place, and calls are not moved. A copy of either would load what was just stored
//! in other widths, and such a load waits for every earlier store, that of a post included.

use super::areas::Areas;
use super::board::{Board, Mismatch, SHORTEST_BULK};
use super::call::{Call, Likeness};
use super::flights::{Flights, Terms};
use super::link::{Link, Members};
use super::patience::Patience;
use super::plan::{BoardStep, Hosts, Lists, Offer, Plan, Site, Span, Step};
use crate::{CollectiveError, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// It has ended a slice, and lets the endpoint have a turn.
    Paused,
    /// It waits for this rank, perhaps among others.
    Waits(usize),
}

/// What a runner works with.
pub struct Setting<'a> {
    pub members: &'a Members,
    pub hosts: Option<&'a Hosts>,
    pub is_thrifty: bool,
    pub board: Option<&'a mut Board>,
    /// Whether only this host's ranks take part.
    pub is_local: bool,
}

impl Setting<'_> {
    fn site(&self) -> Site<'_> {
        Site {
            hosts: self.hosts,
            widest: self.board.as_ref().map(|it| it.widest()),
            is_local: self.is_local,
            ..self.members.site()
        }
    }

    #[cold]
    fn rank_at(&self, seat: usize) -> usize {
        let hosts = self.hosts.expect("a board follows a survey");
        hosts.members(hosts.of(self.members.rank()))[seat] as usize
    }
}

/// It serves one collective at a time, of any group, and keeps its last plan for the next like it.
#[derive(Default)]
pub struct Runner {
    plan: Plan,
    /// The setting and the call that the plan is the first slice of, and that call's lists.
    planned_for: Option<(u64, Likeness)>,
    lists: Lists,
    areas: Areas,
    flights: Flights,
    terms: Terms,
    next: usize,
    /// Whether the next step has begun its round, or for a fold how many seats it has seen.
    seen: usize,
}

impl Runner {
    /// Takes on the collective of this number, and returns the bits of its algorithms. `stamp` differs
    /// for any two settings that may need other plans. Without one, the plan is not kept.
    #[inline(always)]
    pub fn load(
        &mut self,
        call: &Call,
        setting: &Setting,
        (stamp, number): (Option<u64>, u64),
    ) -> Result<u16, CollectiveError> {
        debug_assert_eq!(self.flights.len(), 0);
        let likeness = call.likeness();
        let key = stamp.map(|it| (it, likeness));
        let has_other_lists = (call.shape.lists.as_ref()).is_some_and(|it| *it != self.lists);
        if key.is_none() || key != self.planned_for || has_other_lists {
            self.plan_anew(call, setting)?;
            self.planned_for = key;
        }
        self.areas.point_at(call.input, call.output);
        self.terms = Terms {
            signature: call.signature(number),
            may_be_short: call.shape.is_private(),
            is_thrifty: setting.is_thrifty,
        };
        (self.next, self.seen) = (0, 0);
        Ok(self.plan.algorithms)
    }

    #[inline(never)]
    fn plan_anew(&mut self, call: &Call, setting: &Setting) -> Result<(), CollectiveError> {
        let site = setting.site();
        let (rank, size) = site.place();
        let (extents, kernel) = call.check(rank, size).map_err(CollectiveError::Arguments)?;
        let board = setting.board.as_ref().filter(|it| it.may_bypass());
        let seats = board.map_or(0, |it| it.seats());
        self.areas.describe(extents, kernel, seats);
        if let Some(lists) = &call.shape.lists {
            self.lists.copy_from(lists);
        }
        self.plan.agreed = None;
        self.plan_slice(call, &site, 0)
    }

    #[inline(never)]
    fn plan_slice(
        &mut self,
        call: &Call,
        site: &Site,
        start: usize,
    ) -> Result<(), CollectiveError> {
        (self.planned_for, self.next) = (None, 0);
        self.plan.make(&call.shape, site, start);
        let (rank, error) = (site.rank, Error::System(libc::ENOMEM));
        (self.areas.set_scratch(self.plan.scratch))
            .or(Err(CollectiveError::Message { rank, error }))
    }

    /// The short path has made the plan's first post.
    pub fn skip_post(&mut self) {
        let post = (self.plan.steps.iter()).position(|&it| it == Step::Board(BoardStep::Publish));
        self.next = post.expect("the table agrees with the short path") + 1;
    }

    /// It differs once anything has moved.
    pub fn mark(&self) -> [usize; 3] {
        [self.next, self.seen, self.flights.len()]
    }

    /// After an error, [`Runner::drain`] gets the memory back. When it is done, its last sends may
    /// still be staged.
    ///
    /// # Safety
    /// `call` is the one that was loaded, and its memory stays valid until it is done or drained.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        link: &mut Link,
        call: &Call,
        setting: &mut Setting,
        is_patient: bool,
    ) -> Result<Progress, CollectiveError> {
        let is_crowded = setting.hosts.is_some_and(Hosts::is_crowded);
        while let Some(step) = self.plan.steps.get(self.next) {
            match (step, setting.board.as_deref_mut()) {
                (Step::Board(step), board) => {
                    let board = board.expect("it was planned with a board");
                    let (areas, signature) = (&self.areas, self.terms.signature);
                    let patience = Patience::new(link, is_patient && !is_crowded);
                    let noted = (&mut self.seen, &mut self.plan.offers);
                    // SAFETY: the caller's promise.
                    match unsafe { on_board(step, board, areas, signature, noted, patience) } {
                        Ok(Turn::Takes(steps)) => (self.next, self.seen) = (self.next + steps, 0),
                        Ok(Turn::Waits(seat)) => return Ok(Progress::Waits(setting.rank_at(seat))),
                        Err(Mismatch(seat)) => {
                            let rank = setting.rank_at(seat);
                            return Err(CollectiveError::Mismatch { rank });
                        }
                    }
                }
                (Step::Copy { from, to }, _) if from.len < SHORTEST_BULK => {
                    // SAFETY: likewise.
                    unsafe { self.areas.copy(from, to) };
                    self.next += 1;
                }
                (Step::Wait, _)
                    if self.flights.len() == 0 && self.next + 1 == self.plan.steps.len() =>
                {
                    self.next += 1
                }
                // SAFETY: likewise.
                _ => match unsafe { self.run_off_board(link, setting.members) }? {
                    Some(rank) => return Ok(Progress::Waits(rank)),
                    None => continue,
                },
            }
        }
        match self.plan.next {
            Some(start) => {
                self.push(link);
                (self.plan_slice(call, &setting.site(), start)).map(|()| Progress::Paused)
            }
            None => Ok(Progress::Done),
        }
    }

    /// Does the steps up to the next that is on the board or takes no time. Returns the rank that it waits for.
    ///
    /// # Safety
    /// The areas are valid until the flights have ended.
    #[inline(never)]
    unsafe fn run_off_board(
        &mut self,
        link: &mut Link,
        members: &Members,
    ) -> Result<Option<usize>, CollectiveError> {
        let (areas, flights, terms) = (&self.areas, &mut self.flights, self.terms);
        for step in &self.plan.steps[self.next..] {
            // SAFETY: the caller's promise, and a plan leaves a message's span alone until it has waited.
            let awaited = unsafe {
                match *step {
                    Step::Send { to, ref from } => {
                        let has_begun =
                            flights.send(link, members, terms, to, areas.memory(from))?;
                        (!has_begun).then_some(to)
                    }
                    Step::Receive { from, ref to } => {
                        let has_begun =
                            flights.receive(link, members, terms, from, areas.memory(to))?;
                        (!has_begun).then_some(from)
                    }
                    Step::Wait if flights.len() == 0 && self.next + 1 == self.plan.steps.len() => {
                        break;
                    }
                    Step::Wait => match flights.land(link, members, terms)? {
                        None => None,
                        rank => return Ok(rank),
                    },
                    Step::Copy { ref from, ref to } => {
                        if from.len < SHORTEST_BULK {
                            break;
                        }
                        flights.push(link);
                        areas.copy(from, to);
                        None
                    }
                    Step::Transpose {
                        ref from,
                        ref to,
                        rows,
                        block,
                    } => {
                        areas.transpose(from, to, rows as usize, block as usize);
                        None
                    }
                    Step::Combine {
                        ref left,
                        ref right,
                        ref to,
                    } => {
                        areas.combine(left, right, to);
                        None
                    }
                    Step::Agree { longest } => {
                        self.plan.agree(longest);
                        self.next = self.plan.steps.len();
                        break;
                    }
                    Step::Board(_) => break,
                }
            };
            if awaited.is_some() {
                // Those that have ended may be what fills the queue.
                return flights.land(link, members, terms).map(|_| awaited);
            }
            self.next += 1;
        }
        Ok(None)
    }

    /// Sends what it has staged.
    #[inline(always)]
    pub fn push(&mut self, link: &mut Link) {
        self.flights.push(link);
    }

    /// Stops its messages. Returns whether all have ended, so that nothing touches the memory any more.
    pub fn drain(&mut self, link: &mut Link) -> bool {
        self.flights.drain(link)
    }
}

enum Turn {
    /// So many steps are done.
    Takes(usize),
    /// The step waits for this seat.
    Waits(usize),
}

/// # Safety
/// The areas are valid.
#[inline(always)]
unsafe fn on_board(
    step: &BoardStep,
    board: &mut Board,
    areas: &Areas,
    signature: u64,
    (seen, offers): (&mut usize, &mut Vec<Offer>),
    mut patience: Patience,
) -> Result<Turn, Mismatch> {
    match *step {
        BoardStep::Round { width, posts } => {
            if std::mem::replace(seen, 1) == 0 {
                board.begin_round(width, posts);
            }
            if let Some(seat) = posts.then(|| board.laggard(patience)).flatten() {
                return Ok(Turn::Waits(seat));
            }
        }
        // SAFETY: the span is checked, and the round has waited until the place was free.
        BoardStep::Put { ref from, at } => unsafe { board.put(areas.address(from), at, from.len) },
        BoardStep::Publish => board.publish(signature),
        BoardStep::Take { seat, at, ref to } => {
            if !board.has_posted(seat, signature, &mut patience)? {
                return Ok(Turn::Waits(seat));
            }
            // SAFETY: both are checked, and the post stays until this seat ends the round.
            unsafe { areas.fill(board.post(seat, at, to.len), to) };
        }
        BoardStep::Fold {
            at,
            ref own,
            ref to,
        } => {
            let (me, len) = (board.seat(), to.len);
            for seat in *seen..board.seats() {
                if seat != me && !board.has_posted(seat, signature, &mut patience)? {
                    *seen = seat;
                    return Ok(Turn::Waits(seat));
                }
            }
            assert!(own.len == len);
            let own = areas.address(own).cast_const();
            let vector = |seat| {
                if seat == me {
                    own
                } else {
                    board.post(seat, at, len)
                }
            };
            // SAFETY: likewise. The input is the output, or is apart from it.
            unsafe { (areas.kernel()).fold(board.seats(), vector, areas.address(to), len) };
        }
        BoardStep::Open { len } => board.open_post(len),
        BoardStep::Label { nth, ref from, at } => {
            // SAFETY: as for a put.
            unsafe { board.label(nth, areas.address(from), at, from.len) }
        }
        BoardStep::Pick { seat, nth, ref to } => {
            if !board.has_posted(seat, signature, &mut patience)? {
                return Ok(Turn::Waits(seat));
            }
            match board.block(seat, nth)? {
                Some((_, len)) if len > to.len => return Err(Mismatch(seat)),
                // SAFETY: as for a take.
                Some((from, len)) => unsafe { areas.fill(from, &Span { len, ..*to }) },
                None => return Ok(Turn::Takes(1)),
            }
            return Ok(Turn::Takes(2));
        }
        BoardStep::Offer { nth, offer } => board.offer(nth, offer),
        BoardStep::Tally { seat, nth, room } => {
            if !board.has_posted(seat, signature, &mut patience)? {
                return Ok(Turn::Waits(seat));
            }
            match board.offered(seat, nth)? {
                Some(offer) if offer.len > room => return Err(Mismatch(seat)),
                Some(offer) => offers[nth] = offer,
                None => return Ok(Turn::Takes(offers.len() - nth + 1)),
            }
        }
    }
    Ok(Turn::Takes(1))
}
