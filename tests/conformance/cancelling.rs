//! Cancels and deadlines, for every kind of operation in every state, with the peer stopped.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use spinwire::{
    AtomicOp, Completion, Config, Element, Error, Fate, Kind, Level, OpId, Operation, Peer, Tag,
};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(cancel_while_connecting),
        scenario!(cancel_while_queued),
        scenario!(deadline_on_the_wire),
        scenario!(cancel_midway),
        scenario!(deadline_midway),
        scenario!(cancel_withdraws_an_unmatched_send),
        scenario!(cancelled_sends_race_their_completion),
        scenario!(a_stopped_receive_leaves_its_message_in_its_place),
        scenario!(cancelled_receives_race_their_completion),
    ]
}

#[derive(Clone, Copy, Debug)]
pub enum Means {
    Cancel,
    Deadline,
}

fn grace() -> Duration {
    scale::millis(200)
}

fn config(role: Role) -> Config {
    role.config()
        .cancel_grace(grace())
        .connect_timeout(scale::seconds(60))
}

/// Operations that are to be stopped together.
struct Doomed {
    means: Means,
    /// When they are stopped, which leaves them time to go as far as they can.
    at: Instant,
    ops: Vec<OpId>,
}

impl Doomed {
    fn start(me: &mut Node, means: Means, after: Duration, operations: Vec<Operation>) -> Doomed {
        let at = Instant::now() + after;
        let ops = operations.into_iter().map(|operation| match means {
            Means::Cancel => me.start(operation),
            Means::Deadline => me.start(operation.deadline(at)),
        });
        Doomed {
            means,
            at,
            ops: ops.collect(),
        }
    }

    /// Stops them, and poisons their buffers.
    fn end(self, me: &mut Node) -> Vec<Completion> {
        let began = self.at.max(Instant::now());
        if let Means::Cancel = self.means {
            me.poll_for(self.at.saturating_duration_since(Instant::now()));
            self.ops.iter().for_each(|&op| _ = me.cancel(op));
        }
        let ended = Vec::from_iter(self.ops.iter().map(|&op| me.wait(op)));
        // The margin is for a loaded machine. The peer stays stopped however long it takes.
        assert!(
            began.elapsed() < grace() + scale::seconds(3),
            "it took {:?}",
            began.elapsed()
        );
        let end = |mut done: Completion| {
            match (self.means, done.result) {
                (Means::Cancel, Err(Error::Cancelled(_))) | (_, Ok(())) => {}
                (Means::Deadline, Err(Error::TimedOut(_))) => assert!(Instant::now() >= self.at),
                _ => panic!("{done:?}"),
            }
            if done.result.is_ok() && matches!(done.kind, Kind::Get | Kind::Receive) {
                pattern::check(REGION, done.bytes());
            }
            done.buffer
                .iter_mut()
                .for_each(|buffer| buffer.fill(POISON));
            done
        };
        ended.into_iter().map(end).collect()
    }
}

fn never_started(done: &Completion) -> bool {
    matches!(
        done.result,
        Err(Error::Cancelled(Fate::NeverStarted) | Error::TimedOut(Fate::NeverStarted))
    )
}

/// The seeds of what the target's memory holds at first, and of what is sent to it.
const REGION: u64 = 1;
const SENT: u64 = 2;
/// The target's region is as long as the large operations. Small writes go to a second, where each
/// has the word that its context numbers.
const WORDS: usize = 16;

fn every_kind(me: &mut Node, peer: Peer, large: usize) -> Vec<Operation> {
    let (bulk, words) = (me.hear_region(1), me.hear_region(1));
    let (data, blank) = (|len| me.patterned(SENT, len), |len| me.poisoned(len));
    let swap = (AtomicOp::Swap, Element::U64);
    let operations = [
        Operation::send(peer, Tag(0), data(100)).level(Level::Received),
        Operation::send(peer, Tag(1), data(100)).level(Level::Applied),
        Operation::send(peer, Tag(2), data(large)),
        Operation::put(peer, data(8), words.at(3 * 8)),
        Operation::atomic(peer, swap.0, swap.1, data(8), words.at(4 * 8)),
        Operation::fetch_atomic(peer, swap.0, swap.1, data(8), words.at(5 * 8)),
        Operation::get(peer, blank(8), bulk.at(0)),
        Operation::get(peer, blank(large), bulk.at(0)),
        // The same bytes as are there, so that any other byte in the region is a fault.
        Operation::put(peer, me.patterned(REGION, large), bulk.at(0)),
        Operation::receive(peer, Tag(9), blank(100)),
        Operation::receive_many(None, Tag(10), blank(KIB), 8),
        Operation::flush(peer),
        Operation::fence(peer),
    ];
    (0..)
        .zip(operations)
        .map(|(index, operation)| operation.context(index))
        .collect()
}

/// Resumes the peer, shows that it can be reached, and checks that no buffer was touched.
fn resume(me: &mut Node, peer: Peer, ended: &[Completion]) {
    me.role.resume(1);
    me.run(Operation::send(peer, Tag(99), me.patterned(99, 100 * KIB)).level(Level::Applied));
    let unstarted = ended.iter().filter(|done| never_started(done));
    me.role
        .tell(1, Vec::from_iter(unstarted.map(|done| done.context)));
    part(me);
    ended
        .iter()
        .flat_map(|done| &done.buffer)
        .for_each(|buffer| pattern::check_poison(buffer));
}

/// The target's part in [`resume`]. Returns the contexts of the operations that never started.
fn be_resumed(me: &mut Node) -> HashSet<u64> {
    me.receive_pattern(None, Tag(99), 100 * KIB);
    me.hear(0)
}

/// Lets all that is still on its way arrive.
fn part(me: &mut Node) {
    me.barrier();
    me.settle();
    me.barrier();
}

/// Is stopped and resumed, and then finds only good data, and none from what never started.
fn be_the_target(me: &mut Node, large: usize) {
    let bulk = me.expose(me.patterned(REGION, large));
    let words = me.expose(me.copy_of(&[0; WORDS * 8]));
    let unstarted = be_resumed(me);
    loop {
        let claim = me.start(Operation::claim(None, Tag(0)).ignore(!0));
        let found = me.wait(claim);
        let Some(claim) = found.claim else { break };
        assert!(!unstarted.contains(&found.tag.0), "{found:?}");
        let receive = me.start(Operation::receive_claimed(
            claim,
            me.poisoned(found.message_len),
        ));
        me.wait_pattern(receive, SENT, 100);
    }
    part(me);
    pattern::check(REGION, &me.deregister(bulk));
    for (context, word) in (0..).zip(me.deregister(words).chunks(8)) {
        let written = pattern::mismatch(SENT, word).is_none() && !unstarted.contains(&context);
        assert!(written || word == [0; 8], "word {context} is {word:02x?}");
    }
}

fn cancel_while_connecting(role: Role) {
    for means in [Means::Cancel, Means::Deadline] {
        let (mut me, peer) = role.pair(config(role));
        if role.id == 1 {
            be_the_target(&mut me, MIB);
            continue;
        }
        let operations = every_kind(&mut me, peer, MIB);
        role.stop(1);
        let ended = Doomed::start(&mut me, means, scale::millis(30), operations).end(&mut me);
        ended
            .iter()
            .for_each(|done| assert!(never_started(done), "{done:?}"));
        assert_eq!((me.traffic().dials, me.traffic().links), (1, 0));
        resume(&mut me, peer, &ended);
    }
}

/// They wait behind a fence, which waits for the stopped peer.
fn cancel_while_queued(role: Role) {
    for means in [Means::Cancel, Means::Deadline] {
        let (mut me, peer) = role.linked_pair(config(role));
        if role.id == 1 {
            let _word = me.expose(me.poisoned(8));
            be_the_target(&mut me, MIB);
            continue;
        }
        let word = me.hear_region(1).at(0);
        let operations = every_kind(&mut me, peer, MIB);
        role.stop(1);
        let slow = Operation::atomic(peer, AtomicOp::Sum, Element::U8, me.poisoned(8), word);
        let blockers = [me.start(slow), me.start(Operation::fence(peer))];
        let ended = Doomed::start(&mut me, means, scale::millis(30), operations).end(&mut me);
        ended
            .iter()
            .for_each(|done| assert!(never_started(done), "{done:?}"));
        resume(&mut me, peer, &ended);
        me.wait_all(blockers);
    }
}

/// Each has left, and waits for a match, a reply or an acknowledgement.
pub fn on_the_wire(role: Role, means: Means, large: usize) {
    let (mut me, peer) = role.linked_pair(config(role));
    if role.id == 1 {
        return be_the_target(&mut me, large);
    }
    let operations = every_kind(&mut me, peer, large);
    role.stop(1);
    let ended = Doomed::start(&mut me, means, scale::millis(50), operations).end(&mut me);
    // Only a NIC can finish anything for a stopped peer, and only puts and gets.
    for done in ended.iter().filter(|done| done.result.is_ok()) {
        assert!(
            role.variant == Variant::Verbs && matches!(done.kind, Kind::Put | Kind::Get),
            "{done:?}"
        );
    }
    resume(&mut me, peer, &ended);
}

fn deadline_on_the_wire(role: Role) {
    on_the_wire(role, Means::Deadline, MIB);
}

fn cancel_midway(role: Role) {
    midway(role, Means::Cancel);
}

fn deadline_midway(role: Role) {
    midway(role, Means::Deadline);
}

/// The peer takes a few turns, so that data has started to move, and is then stopped between polls.
fn midway(role: Role, means: Means) {
    let len = scale::size(24 * MIB).max(8 * MIB);
    for kind in [Kind::Send, Kind::Receive, Kind::Put, Kind::Get] {
        let (mut me, peer) = role.linked_pair(config(role));
        if role.id == 1 {
            be_stopped_midway(&mut me, peer, kind, len);
            continue;
        }
        let place = me.hear_region(1).at(0);
        let operation = match kind {
            Kind::Send => Operation::send(peer, Tag(1), me.patterned(REGION, len)),
            Kind::Receive => Operation::receive(peer, Tag(1), me.poisoned(len)),
            Kind::Put => Operation::put(peer, me.patterned(REGION, len), place),
            _ => Operation::get(peer, me.poisoned(len), place),
        };
        role.barrier();
        let doomed = Doomed::start(&mut me, means, scale::millis(60), vec![operation]);
        take_turns(&mut me);
        role.stop(1);
        role.tell(1, ());
        let ended = doomed.end(&mut me);
        eprintln!("{kind:?}: {:?}", ended[0].result);
        if kind == Kind::Receive && ended[0].result.is_err() {
            role.resume(1);
            me.receive_pattern(peer, Tag(REGION), len);
        }
        resume(&mut me, peer, &ended);
    }
}

/// The two roles poll in turn, three times each.
pub fn take_turns(me: &mut Node) {
    let role = me.role;
    for _ in 0..3 {
        if role.id == 1 {
            role.hear::<()>(0);
        }
        // A sleep that ends at once makes the next turn look at everything.
        me.sleep(Some(Duration::ZERO));
        me.turn();
        me.push();
        role.tell(role.other(), ());
        if role.id == 0 {
            role.hear::<()>(1);
        }
    }
}

fn be_stopped_midway(me: &mut Node, peer: Peer, kind: Kind, len: usize) {
    let counterpart = match kind {
        Kind::Send => Some(me.start_receive(peer, Tag(1), len)),
        Kind::Receive => Some(me.start_send(peer, Tag(REGION), len)),
        _ => None,
    };
    let region = me.expose(me.patterned(REGION, len));
    me.role.barrier();
    take_turns(me);
    me.role.hear::<()>(0);
    let unstarted = be_resumed(me);
    if let Some(op) = counterpart {
        if !unstarted.is_empty() && kind == Kind::Send {
            me.cancel(op);
        }
        let done = me.wait(op);
        if done.result.is_ok() {
            assert_eq!(done.len, len);
            pattern::check(REGION, done.bytes());
        }
    }
    part(me);
    pattern::check(REGION, &me.deregister(region));
}

fn cancel_withdraws_an_unmatched_send(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::seconds(30)));
    for len in [0, 100, MIB] {
        if role.id == 0 {
            let send =
                me.start(Operation::send(peer, Tag(1), me.poisoned(len)).level(Level::Applied));
            me.barrier();
            assert!(me.cancel(send));
            assert_eq!(me.wait_err(send), Error::Cancelled(Fate::NeverStarted));
            me.barrier();
            me.barrier();
            me.send_pattern(peer, Tag(1), len);
        } else {
            me.until(|endpoint| endpoint.stats().in_use.unexpected_messages == 1);
            me.barrier();
            me.barrier();
            assert_eq!(
                me.outcome(Operation::peek(peer, Tag(1))),
                Err(Error::NoMessage)
            );
            me.barrier();
            me.receive_pattern(peer, Tag(1), len);
            assert_eq!(me.traffic().links, 1);
        }
        me.barrier();
    }
}

/// Three receives in a row are stopped on each message, while its sender is.
fn a_stopped_receive_leaves_its_message_in_its_place(role: Role) {
    let (mut me, peer) = role.linked_pair(config(role));
    let lengths = [100, 4 * MIB, 600 * KIB, 0];
    let any = |me: &Node| Operation::receive(None, Tag(0), me.poisoned(4 * MIB)).ignore(!0);
    for means in [Means::Cancel, Means::Deadline] {
        if role.id == 1 {
            let sends = (0..)
                .zip(lengths)
                .map(|(tag, len)| me.start_send(peer, Tag(tag), len));
            let sends = Vec::from_iter(sends);
            me.wait_all(sends);
            me.barrier();
            continue;
        }
        me.until(|me| me.stats().in_use.unexpected_messages == lengths.len());
        role.stop(1);
        let mut left = Vec::from_iter(0..lengths.len() as u64);
        for tag in [2, 1, 2, 1, 1, 2] {
            let receive = Operation::receive(peer, Tag(tag), me.poisoned(4 * MIB));
            let op = match means {
                Means::Cancel => me.start(receive),
                Means::Deadline => me.start(receive.deadline(Instant::now())),
            };
            me.turn();
            if let Means::Cancel = means {
                me.cancel(op);
            }
            let done = me.wait(op);
            if !never_started(&done) {
                assert_eq!((done.result, done.len), (Ok(()), lengths[tag as usize]));
                pattern::check(tag, done.bytes());
                left.retain(|&other| other != tag);
            }
        }
        role.resume(1);
        for tag in left {
            let receive = me.start(any(&me));
            me.wait_pattern(receive, tag, lengths[tag as usize]);
        }
        me.barrier();
    }
}

const RACE_LENGTHS: [usize; 5] = [8, 5000, 32_000, 70_000, LONGEST];
const LONGEST: usize = 600_000;
const LAST: Tag = Tag(u64::MAX);

fn race_len(tag: Tag) -> usize {
    RACE_LENGTHS[tag.0 as usize % RACE_LENGTHS.len()]
}

/// Cancels after a random number of turns.
fn race(me: &mut Node, random: &mut fastrand::Rng, op: OpId) -> Completion {
    (0..random.u32(..6)).for_each(|_| _ = me.turn());
    if random.u8(..4) == 0 {
        me.sleep(Some(Duration::from_millis(1)));
        me.turn();
    }
    me.cancel(op);
    me.wait(op)
}

fn receive_any(me: &mut Node) -> OpId {
    let buffer = me.buffer(LONGEST).unwrap();
    me.start(Operation::receive(None, Tag(0), buffer).ignore(!0))
}

/// Returns the tag of a message that was received, having checked it.
fn whole_or_nothing(done: &Completion) -> Option<Tag> {
    done.result.ok()?;
    assert_eq!(done.len, race_len(done.tag));
    pattern::check(done.tag.0, done.bytes());
    Some(done.tag)
}

fn cancelled_sends_race_their_completion(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::seconds(30)));
    if role.id == 1 {
        let mut received = Vec::new();
        while received.last() != Some(&LAST.0) {
            let op = receive_any(&mut me);
            let done = me.wait(op);
            assert!(
                matches!(done.result, Ok(()) | Err(Error::Withdrawn)),
                "{done:?}"
            );
            received.extend(whole_or_nothing(&done).map(|tag| tag.0));
        }
        assert!(received.is_sorted_by(|earlier, later| earlier < later));
        return role.tell(0, received);
    }
    let (mut random, mut results) = (fastrand::Rng::with_seed(5), Vec::new());
    for tag in (0..scale::count(1000) as u64).map(Tag) {
        let level = [Level::Reusable, Level::Received, Level::Applied][random.usize(..3)];
        let send =
            me.start(Operation::send(peer, tag, me.patterned(tag.0, race_len(tag))).level(level));
        let done = race(&mut me, &mut random, send);
        results.push((tag, done.result));
        done.buffer.unwrap().fill(POISON);
    }
    me.send_pattern(peer, LAST, race_len(LAST));
    let received: HashSet<u64> = me.hear(1);
    for (tag, result) in results {
        match (result, received.contains(&tag.0)) {
            (Ok(()), true) | (Err(Error::Cancelled(_)), false) => {}
            (Err(Error::Cancelled(Fate::MayHaveTakenEffect)), true) => {}
            (_, received) => panic!("{tag:?} ended as {result:?}; received: {received}"),
        }
    }
}

fn cancelled_receives_race_their_completion(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::seconds(30)));
    let count = scale::count(500) as u64;
    if role.id == 0 {
        (0..count).for_each(|tag| me.send_pattern(peer, Tag(tag), race_len(Tag(tag))));
        return;
    }
    let (mut random, mut next) = (fastrand::Rng::with_seed(6), 0);
    let mut resting = me.poisoned(LONGEST);
    while next < count {
        let op = receive_any(&mut me);
        let done = race(&mut me, &mut random, op);
        // A receive that never started takes no message. Any other takes exactly the next.
        if !never_started(&done) {
            assert_eq!(whole_or_nothing(&done), Some(Tag(next)), "{done:?}");
            next += 1;
        }
        pattern::check_poison(&resting);
        resting = done.buffer.unwrap();
        resting.fill(POISON);
    }
}
