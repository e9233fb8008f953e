//! Collectives that fail: on every rank that needs the one at fault, with no hang and no leak.

use std::time::{Duration, Instant};

use spinwire::CollectiveError::{self, *};
use spinwire::{Collective, Error, Filter, Group, Operation, Peer, Reduction, Tag};
use spinwire_tests::{Node, Role, Scenario, Variant, scale, scenario};

use super::answers::sum_ranks;
use super::{warm_up, world};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(a_killed_rank_fails_the_collective_everywhere)
            .roles(7)
            .only(|it| it != Variant::Verbs && it.is_plain()),
        scenario!(a_collective_names_a_rank_that_has_left)
            .roles(3)
            .only(Variant::is_plain),
        scenario!(a_cancelled_collective_hangs_nobody)
            .roles(4)
            .only(Variant::is_plain),
        scenario!(a_collectives_deadline_hangs_nobody)
            .roles(3)
            .only(Variant::is_plain),
        scenario!(a_collective_with_no_credit_or_no_slot_fails).only(Variant::is_plain),
        scenario!(a_freed_group_keeps_nothing_of_a_later_failure).only(Variant::is_plain),
        scenario!(a_failed_part_does_not_spoil_its_parents_id).only(Variant::is_plain),
        scenario!(collectives_that_differ_are_an_error).only(Variant::is_plain),
    ];
    all.into()
}

/// One that is new and uses messages, and one that has a board if it can.
fn cold_and_warm(me: &mut Node, peers: &[Peer], first_id: u64) -> [Group; 2] {
    let groups = [0, 1].map(|it| Group::new(me, first_id + it, peers).unwrap());
    warm_up(me, groups[1]);
    groups
}

fn sum(me: &mut Node, group: Group, count: usize) -> Result<(), CollectiveError> {
    group.run(
        me,
        Collective::allreduce_in_place(&mut vec![1u32; count], Reduction::Sum),
    )
}

fn free_all(me: &mut Node, groups: &[Group]) {
    groups.iter().for_each(|group| group.free(me));
}

fn a_killed_rank_fails_the_collective_everywhere(role: Role) {
    const VICTIM: usize = 5;
    let (mut me, mut peers, busy) = world(role);
    let [cold, warm] = cold_and_warm(&mut me, &peers, 1);
    let waiting = (role.id != VICTIM)
        .then(|| [cold, warm].map(|it| it.start(&mut me, (), |()| Collective::barrier())));
    // It dies in the middle of a stream of long ones.
    let error = (0..1000).find_map(|round| {
        let request = busy.start(&mut me, vec![1u32; 300_000], |it| {
            Collective::allreduce_in_place(it, Reduction::Sum)
        });
        if role.id == 0 && round == 2 {
            role.kill(VICTIM);
        }
        let (outcome, vector) = request.wait(&mut me);
        assert!(outcome.is_err() || vector.iter().all(|&it| it == 7));
        outcome.err()
    });
    let names_the_dead = |outcome| matches!(outcome, Err(Down { rank: VICTIM, .. }));
    assert!(names_the_dead(Err(error.unwrap())), "{error:?}");
    assert!(names_the_dead(sum(&mut me, busy, 1)));
    for request in waiting.unwrap() {
        assert!(names_the_dead(request.wait(&mut me).0));
    }
    peers.remove(VICTIM);
    let survivors = Group::new(&mut me, 3, &peers).unwrap();
    sum_ranks(&mut me, survivors, 100_000);
    free_all(&mut me, &[busy, cold, warm]);
}

fn a_collective_names_a_rank_that_has_left(role: Role) {
    let (mut me, peers, first) = world(role);
    first
        .run(&mut me, Collective::all_to_all(&[0u8; 3], &mut [0; 3]))
        .unwrap();
    let groups = cold_and_warm(&mut me, &peers, 1);
    // What it did before it left still counts.
    let mut word = [role.id as u64];
    if role.id == 2 {
        groups[1]
            .run(&mut me, Collective::broadcast(2, &mut word))
            .unwrap();
        return me.close(Instant::now() + scale::seconds(20)).unwrap();
    }
    assert_eq!(me.wait_goodbye(), peers[2]);
    groups[1]
        .run(&mut me, Collective::broadcast(2, &mut word))
        .unwrap();
    assert_eq!(word, [2]);
    for group in groups {
        assert!(matches!(sum(&mut me, group, 1), Err(Left { rank: 2, .. })));
    }
    free_all(&mut me, &groups);
}

/// The last rank joins none of them until all the others have given up.
fn a_cancelled_collective_hangs_nobody(role: Role) {
    let (mut me, peers, _) = world(role);
    for (count, id) in [(1, 1), (100_000, 3)] {
        let groups = cold_and_warm(&mut me, &peers, id);
        for group in groups {
            let start = |me: &mut Node| {
                group.start(me, vec![1u32; count], |it| {
                    Collective::allreduce_in_place(it, Reduction::Sum)
                })
            };
            if role.id == 3 {
                me.barrier();
                let error = (0..3).find_map(|_| sum(&mut me, group, count).err());
                assert!(
                    matches!(error, Some(Abandoned { rank: 1, .. })),
                    "{error:?}"
                );
                continue;
            }
            let requests = [start(&mut me), start(&mut me)];
            me.poll_for(Duration::from_millis(5));
            assert!(role.id != 1 || !requests[0].test(&mut me) && requests[0].cancel(&mut me));
            for request in requests {
                let (outcome, vector) = request.wait(&mut me);
                assert_eq!(vector.len(), count);
                match role.id {
                    1 => assert_eq!(outcome, Err(Cancelled)),
                    _ => assert!(
                        matches!(outcome, Err(Abandoned { rank: 1, .. })),
                        "{outcome:?}"
                    ),
                }
            }
            me.barrier();
        }
        free_all(&mut me, &groups);
    }
}

/// Only the last of three has a deadline. The others still succeed after it, although the second rank
/// hears of it while it waits in the first.
fn a_collectives_deadline_hangs_nobody(role: Role) {
    let (mut me, peers, _) = world(role);
    let groups = cold_and_warm(&mut me, &peers, 1);
    for group in groups {
        if role.id == 0 {
            let earlier = [(); 2].map(|()| {
                group.start(&mut me, [1u32], |it| {
                    Collective::allreduce_in_place(it, Reduction::Sum)
                })
            });
            let late = Collective::barrier().deadline(Instant::now() + Duration::from_millis(20));
            assert_eq!(group.run(&mut me, late), Err(TimedOut));
            me.poll_for(scale::millis(50));
            role.tell(2, ());
            assert_eq!(earlier.map(|it| it.wait(&mut me)), [(Ok(()), [3]); 2]);
            continue;
        }
        if role.id == 2 {
            me.hear::<()>(0);
        }
        for _ in 0..2 {
            let mut word = [1u32];
            let outcome = group.run(
                &mut me,
                Collective::allreduce_in_place(&mut word, Reduction::Sum),
            );
            assert_eq!((outcome, word), (Ok(()), [3]));
        }
        let last = group.run(&mut me, Collective::barrier());
        assert!(matches!(last, Err(Abandoned { rank: 0, .. })), "{last:?}");
    }
    free_all(&mut me, &groups);
}

/// Rank 0 has freed each group when rank 1 uses its id. Only the first of those uses succeeds.
fn a_freed_group_keeps_nothing_of_a_later_failure(role: Role) {
    let (mut me, peers, _) = world(role);
    // However many fail after the second, its failure is remembered.
    let ids: [u64; 200] = std::array::from_fn(|nth| nth as u64 + 1);
    let make = |me: &mut Node, id| Group::new(me, id, &peers).unwrap();
    let mut word = [role.id as u64];
    if role.id == 1 {
        me.hear::<()>(0);
        let groups = ids.map(|id| make(&mut me, id));
        (groups[0].run(&mut me, Collective::broadcast(1, &mut word))).unwrap();
        for group in &groups[1..] {
            let request = group.start(&mut me, [1u32], |it| {
                Collective::allreduce_in_place(it, Reduction::Sum)
            });
            assert!(request.cancel(&mut me));
            assert_eq!(request.wait(&mut me).0, Err(Cancelled));
        }
        me.send_pattern(peers[0], Tag(1), 8);
        return free_all(&mut me, &groups);
    }
    for id in ids {
        make(&mut me, id).free(&mut me);
    }
    role.tell(1, ());
    me.receive_pattern(peers[1], Tag(1), 8);
    let [sound, failed] = [1, 2].map(|id| make(&mut me, id));
    (sound.run(&mut me, Collective::broadcast(1, &mut word))).unwrap();
    assert_eq!(word, [1]);
    let outcome = sum(&mut me, failed, 1);
    assert!(
        matches!(outcome, Err(Abandoned { rank: 1, .. })),
        "{outcome:?}"
    );
    free_all(&mut me, &[sound, failed]);
}

fn a_failed_part_does_not_spoil_its_parents_id(role: Role) {
    let (mut me, peers, _) = world(role);
    for _ in 0..2 {
        let parent = Group::new(&mut me, 1, &peers).unwrap();
        let part = parent.split(&mut me, 0, 0).unwrap();
        sum_ranks(&mut me, part, 1);
        assert!(sum(&mut me, part, 1 + role.id).is_err());
        free_all(&mut me, &[part, parent]);
    }
}

fn collectives_that_differ_are_an_error(role: Role) {
    let (mut me, peers, freed) = world(role);
    let [lengths, kinds, wrong] = [1, 3, 5].map(|id| cold_and_warm(&mut me, &peers, id));
    for group in lengths {
        assert!(matches!(
            sum(&mut me, group, 1 + role.id),
            Err(Mismatch { .. })
        ));
    }
    for group in kinds {
        let (mut word, by) = ([1u32], [Reduction::Sum, Reduction::Max][role.id]);
        let outcome = group.run(&mut me, Collective::allreduce_in_place(&mut word, by));
        assert!(matches!(outcome, Err(Mismatch { .. })));
    }
    for group in wrong {
        match group.run(
            &mut me,
            Collective::allgather(&[1u8], &mut [0; 2][role.id..]),
        ) {
            Err(Arguments(why)) => assert!(role.id == 1 && why.contains("output")),
            other => assert!(matches!(other, Err(Abandoned { rank: 1, .. })), "{other:?}"),
        }
    }
    assert!(matches!(Group::new(&mut me, 0, &peers), Err(Arguments(_))));
    assert!(matches!(
        Group::new(&mut me, 9, &[peers[role.other()]]),
        Err(Arguments(_))
    ));
    freed.free(&mut me);
    assert_eq!(sum(&mut me, freed, 1), Err(Stale));
    free_all(&mut me, &[lengths, kinds, wrong].concat());
}

/// Rank 1 never receives the messages that use up rank 0's credit, nor reaps those that fill its table.
fn a_collective_with_no_credit_or_no_slot_fails(role: Role) {
    let (mut me, peers) = role.mesh(role.config().unexpected_headers(16).queue_depth(64));
    me.greet(peers[role.other()], role.id == 0);
    let groups = [1, 2].map(|id| Group::new(&mut me, id, &peers).unwrap());
    (0..16)
        .filter(|_| role.id == 0)
        .for_each(|_| me.send_pattern(peers[1], Tag(1), 8));
    me.barrier();
    assert!(sum(&mut me, groups[0], 1).is_err());
    me.barrier();
    let receive = |me: &mut Node| {
        me.submit(Operation::receive(None, Tag(2), me.poisoned(8)))
            .ok()
    };
    let receives = Vec::from_iter(std::iter::from_fn(|| receive(&mut me)));
    assert!(matches!(
        sum(&mut me, groups[1], 1),
        Err(Message {
            error: Error::QueueFull,
            ..
        })
    ));
    for receive in receives {
        me.cancel(receive);
        me.wait_err(receive);
    }
    me.drop_unmatched(Filter {
        from: None,
        tag: Tag(1),
        ignore: 0,
    });
    free_all(&mut me, &groups);
}
