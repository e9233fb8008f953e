//! Sends and receives: matching, levels, lengths and kinds of memory.

use std::thread;
use std::time::Duration;

use spinwire::{Error, Fate, Kind, Level, Memory, OpId, Operation, Peer, Tag, Transport};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(wildcards_take_the_oldest_message).roles(3),
        scenario!(oldest_fitting_receive_wins).roles(3),
        scenario!(receives_in_reverse_order),
        scenario!(bursts_of_mixed_sizes_keep_their_order),
        scenario!(untagged_is_a_second_space),
        scenario!(send_levels),
        scenario!(self_send).roles(1).unlinked(),
        scenario!(zero_length),
        scenario!(truncation),
        scenario!(inject_copies_and_never_waits),
        scenario!(vectors),
        scenario!(receive_many),
        scenario!(full_queue_gives_the_buffer_back),
        scenario!(unknown_sender_gets_a_handle),
    ]
}

/// One length for each protocol.
const SMALL_TO_LARGE: [usize; 3] = [100, 31 * KIB, 600 * KIB];

/// What a receive accepts: a role or any, a tag, and the bits to ignore.
#[derive(Clone, Copy)]
struct Wish(Option<usize>, u64, u64);

impl Wish {
    const ANY: Wish = Wish(None, 0, !0);

    fn random(random: &mut fastrand::Rng) -> Wish {
        let source = [None, Some(1), Some(2)][random.usize(..3)];
        let ignore = [0, 0, 1, 2, 1 << 63, 3, 1 << 63 | 1, 1 << 63 | 2, !0][random.usize(..9)];
        Wish(source, random_tag(random), ignore)
    }

    fn accepts(self, letter: &Letter) -> bool {
        self.0.is_none_or(|source| source == letter.source) && (self.1 ^ letter.tag) & !self.2 == 0
    }
}

#[derive(Clone, Copy)]
struct Letter {
    number: u64,
    source: usize,
    tag: u64,
    len: usize,
}

const LONGEST_LETTER: usize = 520 * KIB;

fn random_tag(random: &mut fastrand::Rng) -> u64 {
    random.u64(..4) | random.u64(..2) << 63
}

/// Roles 1 and 2 take turns of 25 letters, so that the order of arrival is known.
fn letters(random: &mut fastrand::Rng) -> Vec<Letter> {
    let letter = |number| Letter {
        number,
        source: 1 + number as usize / 25 % 2,
        tag: random_tag(random),
        len: match random.u8(..8) {
            0 => LONGEST_LETTER,
            1 => 31 * KIB,
            _ => 24,
        },
    };
    (0..150).map(letter).collect()
}

fn post_letters(me: &mut Node, peers: &[Peer], letters: &[Letter]) {
    for turn in letters.chunks(25) {
        let arrived = turn[turn.len() - 1].number + 1;
        if me.role.id == 0 {
            me.until(|endpoint| endpoint.stats().traffic.messages_received >= arrived);
        } else if me.role.id == turn[0].source {
            for letter in turn {
                let buffer = me.patterned(letter.number, letter.len);
                me.start(Operation::send(peers[0], Tag(letter.tag), buffer));
            }
        }
        me.barrier();
    }
}

fn post_wish(me: &mut Node, peers: &[Peer], wish: Wish) -> OpId {
    let (from, buffer) = (wish.0.map(|id| peers[id]), me.poisoned(LONGEST_LETTER));
    me.start(Operation::receive(from, Tag(wish.1), buffer).ignore(wish.2))
}

fn expect_letter(me: &mut Node, peers: &[Peer], op: OpId, letter: Letter) {
    let done = me.wait_pattern(op, letter.number, letter.len);
    assert_eq!(
        (done.peer, done.tag),
        (Some(peers[letter.source]), Tag(letter.tag))
    );
}

fn expect_unmatched(me: &mut Node, op: OpId) {
    assert!(
        me.cancel(op),
        "a receive took a message that it should not have"
    );
    assert_eq!(me.wait_err(op), Error::Cancelled(Fate::NeverStarted));
}

fn wildcards_take_the_oldest_message(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    let mut random = fastrand::Rng::with_seed(3);
    let mut waiting = letters(&mut random);
    post_letters(&mut me, &peers, &waiting);
    while role.id == 0 && !waiting.is_empty() {
        let wish = Wish::random(&mut random);
        let op = post_wish(&mut me, &peers, wish);
        match waiting.iter().position(|letter| wish.accepts(letter)) {
            Some(at) => expect_letter(&mut me, &peers, op, waiting.remove(at)),
            None => expect_unmatched(&mut me, op),
        }
    }
}

fn oldest_fitting_receive_wins(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    let mut random = fastrand::Rng::with_seed(4);
    let letters = letters(&mut random);
    let mut posted = Vec::new();
    if role.id == 0 {
        let wishes = letters.iter().map(|_| Wish::random(&mut random));
        for wish in wishes.chain(letters.iter().map(|_| Wish::ANY)) {
            posted.push((wish, post_wish(&mut me, &peers, wish)));
        }
    }
    me.barrier();
    post_letters(&mut me, &peers, &letters);
    for letter in letters.into_iter().filter(|_| role.id == 0) {
        let at = posted
            .iter()
            .position(|(wish, _)| wish.accepts(&letter))
            .unwrap();
        expect_letter(&mut me, &peers, posted.remove(at).1, letter);
    }
    posted
        .into_iter()
        .for_each(|(_, op)| expect_unmatched(&mut me, op));
}

/// Unmatched data must not sit in the way of the message that is wanted.
fn receives_in_reverse_order(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    for len in [31 * KIB, 64 * KIB + 1, 512 * KIB + 1] {
        let sends = Vec::from_iter((1..=16).map(|tag| me.start_send(peer, Tag(tag), len)));
        (1..=16)
            .rev()
            .for_each(|tag| me.receive_pattern(peer, Tag(tag), len));
        me.wait_all(sends);
    }
}

/// A transport packs, copies or attaches each by its size and by what came just before it.
fn bursts_of_mixed_sizes_keep_their_order(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let mut random = fastrand::Rng::with_seed(7);
    for longest in [100, KIB, 4 * KIB, 40 * KIB].repeat(8) {
        let lens = Vec::from_iter((0..random.usize(1..80)).map(|_| random.usize(..longest)));
        let numbered = lens.iter().zip(1..);
        if role.id == 0 {
            let sends = numbered.map(|(&len, tag)| me.start_send(peer, Tag(tag), len));
            let sends = Vec::from_iter(sends);
            me.wait_all(sends);
        } else {
            for (&len, tag) in numbered {
                let any = me.start(Operation::receive(peer, Tag(0), me.poisoned(len)).ignore(!0));
                assert_eq!(me.wait_pattern(any, tag, len).tag, Tag(tag));
            }
        }
        me.barrier();
    }
}

fn untagged_is_a_second_space(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for len in SMALL_TO_LARGE {
        if role.id == 0 {
            me.barrier();
            let untagged = me.start(Operation::send(peer, Tag(0), me.patterned(1, len)).untagged());
            me.send_pattern(peer, Tag(0), len);
            me.barrier();
            let tagged = me.start_send(peer, Tag(0), len);
            me.run(Operation::send(peer, Tag(0), me.patterned(2, len)).untagged());
            me.wait_all([untagged, tagged]);
        } else {
            let any_tag = me.start(Operation::receive(None, Tag(0), me.poisoned(len)).ignore(!0));
            me.barrier();
            me.wait_pattern(any_tag, 0, len);
            assert_eq!(
                me.outcome(Operation::peek(peer, Tag(0))),
                Err(Error::NoMessage)
            );
            assert_eq!(
                me.run(Operation::peek(peer, Tag(0)).untagged()).message_len,
                len
            );
            let untagged = [(); 2]
                .map(|()| me.start(Operation::receive(peer, Tag(0), me.poisoned(len)).untagged()));
            me.barrier();
            me.wait_pattern(untagged[0], 1, len);
            me.wait_pattern(untagged[1], 2, len);
            me.receive_pattern(peer, Tag(0), len);
        }
    }
}

/// `Reusable` needs nothing of the peer, `Received` needs it to poll, and `Applied` needs a match.
fn send_levels(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        me.barrier();
        (0..3).for_each(|_| me.receive_pattern(peer, Tag(1), 100));
        return me.receive_pattern(peer, Tag(1), MIB);
    }
    role.stop(1);
    let sends = [
        (Level::Reusable, 100),
        (Level::Applied, 100),
        (Level::Applied, MIB),
    ];
    let mut send =
        |(level, len)| me.start(Operation::send(peer, Tag(1), me.patterned(1, len)).level(level));
    let (reusable, synchronous) = (send(sends[0]), send(sends[1]));
    let (received, large) = (send((Level::Received, 100)), send(sends[2]));
    me.wait_ok(reusable);
    me.poll_for(scale::millis(50));
    assert_eq!(me.pending(), 3);
    role.resume(1);
    me.wait_ok(received);
    me.poll_for(scale::millis(50));
    assert_eq!(me.pending(), 2, "a synchronous send ended with no receive");
    me.barrier();
    me.wait_all([synchronous, large]);
}

fn self_send(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    let myself = peers[0];
    for len in [0, 8, 64 * KIB, 64 * KIB + 1, scale::size(16 * MIB)] {
        let receive = me.start_receive(myself, Tag(1), len);
        me.send_pattern(myself, Tag(1), len);
        me.wait_pattern(receive, 1, len);

        let send =
            me.start(Operation::send(myself, Tag(2), me.patterned(2, len)).level(Level::Applied));
        me.until(|endpoint| endpoint.stats().in_use.unexpected_messages == 1);
        assert!(me.is_pending(send));
        let receive = me.start_receive(None, Tag(2), len);
        assert_eq!(me.wait_pattern(receive, 2, len).peer, Some(myself));
        me.wait_ok(send);

        let region = me.expose(me.poisoned(len));
        me.run(Operation::put(
            myself,
            me.patterned(3, len),
            region.remote().at(0),
        ));
        let get = me.start(Operation::get(
            myself,
            me.poisoned(len),
            region.remote().at(0),
        ));
        me.wait_pattern(get, 3, len);
    }
    assert_eq!(
        me.peer_stats(myself).unwrap().transport,
        Some(Transport::Local)
    );
    assert_eq!(me.traffic().dials, 0);
}

fn zero_length(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    let region = me.expose(me.poisoned(16));
    let remote = me.hear_region(role.other());
    for level in [Level::Reusable, Level::Received, Level::Applied] {
        let send = me.start(
            Operation::send(peer, Tag(1), Memory::empty())
                .level(level)
                .data(9),
        );
        let done = me.run(Operation::receive(peer, Tag(1), Memory::empty()));
        assert_eq!((done.len, done.message_len, done.data), (0, 0, Some(9)));
        me.wait_ok(send);
        for offset in [0, 16] {
            me.run(Operation::put(peer, Memory::empty(), remote.at(offset)).level(level));
            me.run(Operation::get(peer, Memory::empty(), remote.at(offset)));
        }
    }
    me.inject(peer, Tag(2), &[]).unwrap();
    let done = me.run(Operation::receive(peer, Tag(2), me.poisoned(8)));
    assert_eq!(done.len, 0);
    pattern::check_poison(pattern::past_the_end(&done.buffer.unwrap(), 8));
    me.run(Operation::flush(peer));
    me.barrier();
    pattern::check_poison(&me.deregister(region));
}

fn truncation(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let cases = [
        (8, 4),
        (8, 0),
        (5000, 4999),
        (31 * KIB, 0),
        (31 * KIB, 5000),
        (300 * KIB, 300 * KIB - 1),
        (MIB, 0),
        (MIB, 5),
        (MIB, 100_001),
        (MIB, MIB - 1),
    ];
    for ((len, room), posted_first) in cases
        .into_iter()
        .flat_map(|case| [(case, true), (case, false)])
    {
        if role.id == 0 {
            me.barrier();
            me.run(Operation::send(peer, Tag(7), me.patterned(1, len)).data(9));
            me.send_pattern(peer, Tag(2), 1000);
            continue;
        }
        let mut buffer = me.poisoned(room + 64);
        let guard = buffer.split_off(room);
        if !posted_first {
            me.barrier();
            me.until(|endpoint| endpoint.stats().in_use.unexpected_messages > 0);
        }
        let receive = me.start(Operation::receive(peer, Tag(4), buffer).ignore(3));
        if posted_first {
            me.barrier();
        }
        let done = me.wait(receive);
        assert_eq!(
            (done.result, done.tag, done.data),
            (Err(Error::Truncated), Tag(7), Some(9))
        );
        assert_eq!((done.len, done.message_len), (room, len));
        pattern::check(1, done.bytes());
        pattern::check_poison(&guard);
        me.receive_pattern(peer, Tag(2), 1000);
    }
    assert_eq!(me.traffic().links, 1);
}

fn inject_copies_and_never_waits(role: Role) {
    const LENGTHS: [usize; 4] = [1, 4 * KIB, 64 * KIB + 1, MIB];
    let (mut me, peer) = role.pair(role.config());
    // The first round is submitted before there is a link.
    for _ in 0..2 {
        for len in LENGTHS.into_iter().filter(|_| role.id == 0) {
            let mut bytes = pattern::bytes(1, len);
            me.inject(peer, Tag(1), &bytes).unwrap();
            // SAFETY: an injected send reads its memory only until `submit` returns.
            let memory = unsafe { Memory::from_raw(bytes.as_mut_ptr(), len) };
            let reported = me.start(Operation::send(peer, Tag(1), memory).inject());
            bytes.fill(POISON);
            me.wait_ok(reported);
        }
        me.barrier();
        for len in LENGTHS.into_iter().filter(|_| role.id == 1) {
            (0..2).for_each(|_| me.receive_pattern(peer, Tag(1), len));
        }
        assert!(me.next_completion().is_none());
    }
}

/// Pieces of uneven lengths, some empty, with a poisoned gap after each.
struct Scattered {
    bytes: Vec<u8>,
    pieces: Vec<(usize, usize)>,
}

impl Scattered {
    fn new(seed: u64, content: &[u8]) -> Scattered {
        let (mut random, mut rest) = (fastrand::Rng::with_seed(seed), content);
        let (mut bytes, mut pieces) = (Vec::new(), Vec::new());
        while !rest.is_empty() {
            let len = [0, 1, 7, 1 + content.len() / 5][random.usize(..4)].min(rest.len());
            pieces.push((bytes.len(), len));
            bytes.extend(rest.split_off(..len).unwrap());
            bytes.extend([POISON; 3]);
        }
        Scattered { bytes, pieces }
    }

    /// Runs an operation on the pieces.
    fn run(&mut self, me: &mut Node, operation: impl FnOnce(Memory) -> Operation) {
        let start = self.bytes.as_mut_ptr();
        let parts = self
            .pieces
            .iter()
            .map(|&(at, len)| (start.wrapping_add(at), len));
        // SAFETY: the pieces lie in `bytes`, which stays borrowed until the operation has ended.
        me.run(operation(unsafe { Memory::from_raw_ranges(parts) }));
    }
}

fn vectors(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for len in [50, 20_000, 100_000, MIB + 3] {
        let (content, blank) = (pattern::bytes(1, len), vec![POISON; len]);
        let filled = Scattered::new(2, &content).bytes;
        let (mut source, mut sink) = (Scattered::new(1, &content), Scattered::new(2, &blank));
        if role.id == 0 {
            let place = me.hear_region(1).at(0);
            (0..2)
                .for_each(|_| source.run(&mut me, |memory| Operation::send(peer, Tag(1), memory)));
            me.send_pattern(peer, Tag(1), len);
            source.run(&mut me, |memory| Operation::put(peer, memory, place));
            sink.run(&mut me, |memory| Operation::get(peer, memory, place));
            assert!(sink.bytes == filled);
            me.barrier();
        } else {
            let region = me.expose(me.poisoned(len));
            me.receive_pattern(peer, Tag(1), len);
            for _ in 0..2 {
                sink.bytes.fill(POISON);
                sink.run(&mut me, |memory| Operation::receive(peer, Tag(1), memory));
                assert!(sink.bytes == filled);
            }
            me.barrier();
            pattern::check(1, &me.deregister(region));
        }
    }
}

fn receive_many(role: Role) {
    // The fifth leaves too little room in the first buffer; the last does not fit in the second.
    const LENGTHS: [usize; 7] = [5, 0, 100_001, 16, 99_000, 150_000, 60_000];
    const BUFFERS: [&[usize]; 2] = [&[0, 8, 16, 100_024, 100_040], &[0]];
    let (mut me, peer) = role.linked_pair(role.config());
    for posted_first in [true, false] {
        if role.id == 0 {
            me.barrier();
            let sends = Vec::from_iter(
                (0..)
                    .zip(LENGTHS)
                    .map(|(tag, len)| me.start_send(peer, Tag(tag), len)),
            );
            me.wait_all(sends);
            continue;
        }
        if !posted_first {
            me.barrier();
            me.until(|endpoint| endpoint.stats().in_use.unexpected_messages == LENGTHS.len());
        }
        let buffers = [0, 1].map(|context| {
            let many = Operation::receive_many(None, Tag(0), me.poisoned(200_000), 1000);
            me.start(many.ignore(!0).context(context))
        });
        if posted_first {
            me.barrier();
        }
        let (mut pieces, mut ended) = ([Vec::new(), Vec::new()], 0);
        while ended < 2 {
            let done = me.wait_any();
            let which = done.context as usize;
            assert_eq!(done.result, Ok(()));
            if done.kind == Kind::Piece {
                assert_eq!(
                    (done.peer, done.len),
                    (Some(peer), LENGTHS[done.tag.0 as usize])
                );
                pieces[which].push((done.tag.0, done.offset, done.len));
                continue;
            }
            assert_eq!((done.kind, done.op), (Kind::ReceiveMany, buffers[which]));
            pieces[which].sort_unstable();
            assert_eq!(
                Vec::from_iter(pieces[which].iter().map(|piece| piece.1)),
                BUFFERS[which]
            );
            for &(tag, offset, len) in &pieces[which] {
                pattern::check(tag, &done.buffer.as_ref().unwrap()[offset..offset + len]);
            }
            ended += 1;
        }
        me.receive_pattern(peer, Tag(6), LENGTHS[6]);
    }
}

fn full_queue_gives_the_buffer_back(role: Role) {
    const DEPTH: u64 = 8;
    let (mut me, peer) = role.linked_pair(role.config().queue_depth(DEPTH as usize));
    if role.id == 1 {
        me.barrier();
        return (0..=DEPTH).for_each(|tag| me.receive_pattern(peer, Tag(tag), 100 * KIB));
    }
    let sends = Vec::from_iter((0..DEPTH).map(|tag| me.start_send(peer, Tag(tag), 100 * KIB)));
    let buffer = me.patterned(DEPTH, 100 * KIB);
    let place = buffer.as_ptr();
    let refused = me
        .submit(Operation::receive(peer, Tag(0), buffer))
        .unwrap_err();
    assert_eq!(refused.error, Error::QueueFull);
    let buffer = refused.into_buffer().unwrap();
    assert_eq!(buffer.as_ptr(), place);
    let refused = me
        .submit(Operation::send(peer, Tag(DEPTH), buffer))
        .unwrap_err();
    assert_eq!(refused.error, Error::QueueFull);
    assert_eq!(me.inject(peer, Tag(0), b"no room"), Err(Error::QueueFull));
    me.barrier();
    me.wait_all(sends);
    me.run(refused.operation);
}

fn unknown_sender_gets_a_handle(role: Role) {
    let mut me = role.open(role.config());
    if role.id == 0 {
        let server = me.peer(&role.hear_address(1)).unwrap();
        me.send_pattern(server, Tag(1), 8);
        me.receive_pattern(server, Tag(2), MIB);
        return role.tell_address(1, me.address());
    }
    role.tell_address(0, me.address());
    // Nothing here sleeps on the endpoint, so plain polls must find the caller too.
    let request = me.start_receive(None, Tag(1), 8);
    while me.is_pending(request) {
        me.turn();
        thread::sleep(Duration::from_micros(100));
    }
    let client = me.wait_pattern(request, 1, 8).peer.unwrap();
    me.send_pattern(client, Tag(2), MIB);
    let address = me.hear::<String>(0).parse().unwrap();
    assert_eq!((me.peer(&address), me.traffic().dials), (Ok(client), 0));
}
