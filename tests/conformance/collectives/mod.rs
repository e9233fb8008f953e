//! Collectives: their answers on any ranks and hosts, and what their groups cost.

mod answers;
mod failures;

use std::fs::{self, File};
use std::os::fd::AsFd;

use answers::{every_collective, every_reduction, sum_ranks};
use rustix::thread::{
    CpuSet, LinkNameSpaceType, move_into_link_name_space, sched_getaffinity, sched_setaffinity,
};
use spinwire::Algorithm::{self, *};
use spinwire::{Collective, CollectiveError, Error, Group, Operation, Peer, Reduction, Tag};
use spinwire_tests::{Node, Role, Scenario, Variant, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let on_sockets_or_shm = |it| matches!(it, Variant::Uring | Variant::Shm);
    let shm = |it| it == Variant::Shm;
    let all = [
        scenario!(collectives_of_any_length)
            .roles(3)
            .only(Variant::is_plain),
        scenario!(collectives_of_1_to_17_ranks)
            .roles(17)
            .only(on_sockets_or_shm),
        scenario!(collectives_on_two_hosts)
            .roles(5)
            .namespaces()
            .only(shm),
        scenario!(collectives_on_three_hosts)
            .roles(17)
            .namespaces()
            .only(shm),
        scenario!(collectives_where_one_rank_cannot_share)
            .roles(4)
            .only(shm),
        scenario!(collective_sums_always_have_the_same_bits)
            .roles(6)
            .only(on_sockets_or_shm),
        scenario!(a_prepared_host_sends_no_short_block)
            .roles(4)
            .only(shm),
        scenario!(a_varied_block_must_fit_its_room).only(shm),
        scenario!(long_varied_blocks_cross_the_board_if_alike)
            .roles(3)
            .only(shm),
        scenario!(collectives_are_invisible).only(Variant::is_plain),
        scenario!(open_collectives_move_with_any_poll)
            .roles(3)
            .only(on_sockets_or_shm),
        scenario!(a_crowded_collective_awaits_answers_only_if_all_ranks_are_polled)
            .only(|it| it == Variant::Uring),
        scenario!(collectives_on_thousands_of_groups).only(shm),
    ];
    [&all[..], &failures::scenarios()].concat()
}

fn world(role: Role) -> (Node, Vec<Peer>, Group) {
    let (mut me, peers) = role.mesh(role.config());
    let group = Group::new(&mut me, 0, &peers).unwrap();
    (me, peers, group)
}

/// The algorithms that `action` uses.
fn used(me: &mut Node, action: impl FnOnce(&mut Node)) -> Vec<Algorithm> {
    let before = me.stats().collectives;
    action(me);
    let after = me.stats().collectives;
    let grown = after.used().filter(|&(it, count)| count > before.of(it));
    grown.map(|it| it.0).collect()
}

/// Uses a group so much that it gets a board if it can.
fn warm_up(me: &mut Node, group: Group) {
    (0..20).for_each(|_| group.run(me, Collective::barrier()).unwrap());
}

/// How many segments this process maps, and how many descriptors it has.
fn holdings() -> [usize; 2] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let inodes = maps.lines().filter(|it| it.contains("memfd:spinwire"));
    let inodes = inodes.filter_map(|it| it.split_whitespace().nth(4));
    let segments = std::collections::HashSet::<&str>::from_iter(inodes).len();
    [segments, fs::read_dir("/proc/self/fd").unwrap().count()]
}

fn collectives_of_any_length(role: Role) {
    let (mut me, _, group) = world(role);
    for count in [0, 1, 6, 7, 500, 9000, scale::size(7 << 20) / 8 / 3 + 1] {
        every_collective(&mut me, group, count);
    }
    every_reduction(&mut me, group);
    let shared = me.stats().collectives.of(Shared);
    assert_eq!(
        shared > 0,
        role.variant.is_shm(),
        "only shared memory may be used as such"
    );
}

fn collectives_of_1_to_17_ranks(role: Role) {
    let (mut me, _, all) = world(role);
    // Each rank is in one of two groups, in which the ranks run backwards.
    for size in 0..=8 {
        let group = (all.split(&mut me, (role.id < size).into(), !role.id as u64)).unwrap();
        let last = if role.id < size { size } else { 17 };
        assert_eq!(group.rank(), last - 1 - role.id);
        [1, 700]
            .into_iter()
            .for_each(|count| every_collective(&mut me, group, count));
        let sent = me.traffic().messages_sent;
        let algorithms = used(&mut me, |me| sum_ranks(me, group, 20_000));
        let expected = match (group.size(), role.variant.is_shm()) {
            (1, _) => &[][..],
            (2, true) => &[Shared],
            (_, true) => &[SharedSplit],
            (_, false) => &[Halving],
        };
        assert_eq!(algorithms, expected, "with {} ranks", group.size());
        let is_silent = me.traffic().messages_sent == sent;
        assert_eq!(is_silent, role.variant.is_shm() || group.size() == 1);
        group.free(&mut me);
    }
}

/// Moves each role to the network namespace of the first on its host.
fn on_hosts(role: Role, host_of: fn(usize) -> usize) {
    let first = (0..role.count)
        .find(|&id| host_of(id) == host_of(role.id))
        .unwrap();
    if first == role.id {
        let guests = role.others().filter(|&id| host_of(id) == host_of(first));
        guests.for_each(|id| role.tell(id, std::process::id()));
    } else {
        let namespace = File::open(format!("/proc/{}/ns/net", role.hear::<u32>(first))).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }
    let (mut me, peers, group) = world(role);
    for count in [1, 0, 7, 400, 9000] {
        every_collective(&mut me, group, count);
    }

    let sent = |me: &Node| {
        Vec::from_iter(
            peers
                .iter()
                .map(|&it| me.peer_stats(it).unwrap().traffic.messages_sent),
        )
    };
    let before = sent(&me);
    assert!(used(&mut me, |me| sum_ranks(me, group, 600_000)).contains(&TwoLevel));
    let (input, mut output) = (vec![role.id as u8; role.count], vec![0; role.count]);
    (group.run(&mut me, Collective::all_to_all(&input, &mut output))).unwrap();
    assert!(output.iter().copied().eq(0..role.count as u8));
    let told = Vec::from_iter((0..role.count).filter(|&id| sent(&me)[id] > before[id]));
    assert_eq!(
        !told.is_empty(),
        role.id == first,
        "only one rank of a host sends"
    );
    assert!(told.iter().all(|&id| host_of(id) != host_of(first)));
}

fn collectives_on_two_hosts(role: Role) {
    on_hosts(role, |id| usize::from(id == 2));
}

fn collectives_on_three_hosts(role: Role) {
    on_hosts(role, |id| id * id % 7 % 3);
}

/// Its links are in shared memory, and it finds out only when it is offered a board.
fn collectives_where_one_rank_cannot_share(role: Role) {
    let (mut me, peers, group) = world(role);
    group
        .run(&mut me, Collective::all_to_all(&[0u8; 4], &mut [0; 4]))
        .unwrap();
    assert!(
        peers
            .iter()
            .all(|&it| me.peer_stats(it).unwrap().transport.is_some())
    );
    let segments = holdings()[0];
    if role.id == 2 {
        spinwire_tests::refuse_system_calls(&[libc::SYS_readlink, libc::SYS_readlinkat]);
    }
    [9000, 1]
        .into_iter()
        .for_each(|count| every_collective(&mut me, group, count));
    assert_eq!(
        (me.stats().collectives.of(Shared), holdings()[0]),
        (0, segments)
    );
}

/// The first reductions use messages, and later ones a board. The terms are of such different sizes
/// that their order shows.
fn collective_sums_always_have_the_same_bits(role: Role) {
    let (mut me, _, group) = world(role);
    let term = |rank: usize, at: usize| {
        ((rank * 7 + at % 50 * 3) % 11) as f32 * 10f32.powi((rank + at % 50) as i32 % 5) / 3.0
    };
    let expected = |at| {
        let [a, b, c, d, e, f] = std::array::from_fn(|rank| term(rank, at));
        (((a + b) + (c + d)) + (e + f)).to_bits()
    };
    assert!(
        (0..50).any(|at| (0..6).map(|rank| term(rank, at)).sum::<f32>().to_bits() != expected(at))
    );
    for count in [50, 9000, 200_000, 9000, 50, 5] {
        let input = Vec::from_iter((0..count).map(|at| term(role.id, at)));
        let (mut all, mut at_root) = (vec![0.0; count], vec![0.0; count]);
        group
            .run(
                &mut me,
                Collective::allreduce(&input, &mut all, Reduction::Sum),
            )
            .unwrap();
        group
            .run(
                &mut me,
                Collective::reduce(3, &input, &mut at_root, Reduction::Sum),
            )
            .unwrap();
        assert!(
            all.iter()
                .map(|it| it.to_bits())
                .eq((0..count).map(expected))
        );
        assert!(role.id != 3 || at_root == all);
    }
}

fn a_prepared_host_sends_no_short_block(role: Role) {
    let (mut me, _, group) = world(role);
    group.prepare(&mut me).unwrap();
    let sent = me.traffic().messages_sent;
    for count in [1, 2, 0, 100] {
        every_collective(&mut me, group, count);
    }
    assert_eq!(me.traffic().messages_sent, sent);
    // Some of these blocks fit in a post, and some do not.
    for count in [700, 3000] {
        every_collective(&mut me, group, count);
    }
    assert!(me.traffic().messages_sent > sent);
}

fn a_varied_block_must_fit_its_room(role: Role) {
    let (mut me, _, group) = world(role);
    group.prepare(&mut me).unwrap();
    let mut gather = |len: usize, room: usize| {
        let (input, mut output) = (vec![7u8; len * role.id], vec![0; room]);
        let counts = [0, room];
        let gather = Collective::gather_varied(0, &input, &mut output, &counts);
        group.run(&mut me, gather).map(|()| output)
    };
    let outcomes = [gather(2, 3), gather(2, 100_000), gather(3, 2)];
    if role.id == 0 {
        for output in &outcomes[..2] {
            assert_eq!(output.as_ref().unwrap()[..3], [7, 7, 0]);
        }
        assert!(matches!(
            outcomes[2],
            Err(CollectiveError::Mismatch { rank: 1, .. })
        ));
    } else {
        // It is told, although its own part succeeded.
        me.until(|it| it.stats().in_use.unexpected_messages > 0);
    }
    group.free(&mut me);
}

fn long_varied_blocks_cross_the_board_if_alike(role: Role) {
    let (mut me, _, group) = world(role);
    group.prepare(&mut me).unwrap();
    // Returns whether this rank sent any message. Each block has `more` bytes of room than it needs.
    let mut exchange = |len: &dyn Fn(usize, usize) -> usize, more: isize| {
        let block = |from: usize, to| pattern::bytes((3 * from + to) as u64, len(from, to));
        let input = [0, 1, 2].map(|to| block(role.id, to)).concat();
        let sent = [0, 1, 2].map(|to| len(role.id, to));
        let spare = |from| if from == role.id { 0 } else { more };
        let rooms = [0, 1, 2].map(|from| len(from, role.id).saturating_add_signed(spare(from)));
        let mut output = vec![0; rooms.iter().sum()];
        let before = me.traffic().messages_sent;
        let call = Collective::all_to_all_varied(&input, &sent, &mut output, &rooms);
        group.run(&mut me, call)?;
        let mut expected = [0, 1, 2].map(|from| block(from, role.id));
        (expected.iter_mut().zip(rooms)).for_each(|(block, room)| block.resize(room, 0));
        assert!(output == expected.concat());
        Ok(me.traffic().messages_sent > before)
    };
    let alike = |from: usize, to: usize| 700_001 * (1 + (from + 2 * to) % 3);
    let one_short = |from, to| {
        if (from, to) == (1, 2) {
            9
        } else {
            alike(from, to)
        }
    };
    // The second of two like calls may reuse the plan of the first.
    for more in [0, 0, 5] {
        assert_eq!(exchange(&alike, more), Ok(false));
    }
    for _ in 0..2 {
        assert_eq!(exchange(&one_short, 0), Ok(true));
    }
    let outcome: Result<_, CollectiveError> = exchange(&alike, -isize::from(role.id == 0));
    // The others need rank 0 for the rounds, and so hear of it.
    assert!(
        matches!(outcome, Err(CollectiveError::Mismatch { .. })),
        "{outcome:?}"
    );
    group.free(&mut me);
    // The others pass the news on, which reaches rank 0 only now. It must not be kept.
    me.barrier();
    me.poll_for(scale::millis(50));
    assert_eq!(me.stats().in_use.unexpected_messages, 0);
}

fn collectives_are_invisible(role: Role) {
    let (mut me, peers, group) = world(role);
    let anything = |operation: Operation, untagged| match untagged {
        true => operation.ignore(!0).untagged(),
        false => operation.ignore(!0),
    };
    let receives = [false, true].map(|it| {
        me.start(anything(
            Operation::receive(None, Tag(0), me.poisoned(8)),
            it,
        ))
    });
    every_collective(&mut me, group, 3);

    // The second rank has a broadcast's message here before it asks for it.
    let (group, mut word) = (
        Group::new(&mut me, 1, &peers).unwrap(),
        [role.id as u64 + 7],
    );
    if role.id == 1 {
        me.until(|it| it.stats().in_use.unexpected_messages > 0);
        for untagged in [false, true] {
            let peek = anything(Operation::peek(None, Tag(0)), untagged);
            assert_eq!(me.outcome(peek), Err(Error::NoMessage));
        }
    }
    group
        .run(&mut me, Collective::broadcast(0, &mut word))
        .unwrap();
    assert!(word == [7] && me.next_completion().is_none());
    for receive in receives {
        assert!(me.cancel(receive));
        me.wait_err(receive);
    }
}

/// The ranks start two groups' collectives in different orders. The first then sleeps on a receive,
/// whose message comes only after they have all ended.
fn open_collectives_move_with_any_poll(role: Role) {
    let (mut me, peers, first) = world(role);
    let mut groups = [(0, first), (1, Group::new(&mut me, 1, &peers).unwrap())];
    groups.rotate_left(role.id % 2);
    let mut requests = Vec::new();
    for (id, group) in groups {
        for nth in 0..30 {
            let (value, len) = (id * 100 + nth, [1, 30_000, 100][nth as usize % 3]);
            let request = group.start(&mut me, vec![value; len], |it| {
                Collective::allreduce_in_place(it, Reduction::Sum)
            });
            // Those that are dropped still do their part.
            requests.extend((nth % 5 != role.id as u32).then_some((request, vec![3 * value; len])));
        }
    }
    if role.id == 0 {
        me.receive_pattern(peers[1], Tag(1), 8);
    }
    for (request, expected) in requests.into_iter().rev() {
        assert!(request.wait(&mut me) == (Ok(()), expected));
    }
    if role.id == 1 {
        me.send_pattern(peers[0], Tag(1), 8);
    }
}

fn a_crowded_collective_awaits_answers_only_if_all_ranks_are_polled(role: Role) {
    let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set((0..).find(|&cpu| allowed.is_set(cpu)).unwrap());
    sched_setaffinity(None, &one).unwrap();
    let (mut me, peers) = role.mesh(role.config());
    for (id, are_all_polled) in [(0, false), (1, true)] {
        me.set_policy(|it| it.always_polled = role.id == 0 || are_all_polled);
        let group = Group::new(&mut me, id, &peers).unwrap();
        group.prepare(&mut me).unwrap();
        let (before, mut bytes) = (me.traffic().acks_received, vec![role.id as u8; 100_000]);
        (group.run(&mut me, Collective::broadcast(0, &mut bytes))).unwrap();
        assert!(bytes.iter().all(|&it| it == 0));
        me.barrier();
        let answers = me.traffic().acks_received - before;
        assert_eq!(answers, u64::from(are_all_polled && role.id == 0));
    }
}

fn collectives_on_thousands_of_groups(role: Role) {
    let (mut me, peers, first) = world(role);
    sum_ranks(&mut me, first, 1);
    let [segments, descriptors] = holdings();
    let groups = Vec::from_iter((1..3000).map(|id| Group::new(&mut me, id, &peers).unwrap()));
    groups
        .iter()
        .for_each(|&group| sum_ranks(&mut me, group, 1));
    assert_eq!(
        holdings(),
        [segments, descriptors],
        "a group that is little used holds nothing"
    );
    groups[..100]
        .iter()
        .for_each(|&group| warm_up(&mut me, group));
    groups
        .iter()
        .for_each(|&group| sum_ranks(&mut me, group, 1));
    assert_eq!(holdings(), [segments + 32, descriptors]);
    groups.into_iter().for_each(|group| group.free(&mut me));
    assert_eq!(holdings(), [segments, descriptors]);
    warm_up(&mut me, first);
    assert_eq!(used(&mut me, |me| sum_ranks(me, first, 1)), [Shared]);
}
