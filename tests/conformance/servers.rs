//! What one client must not be able to do to a server, or to the other clients.

use std::time::Instant;

use spinwire::{Endpoint, Error, Operation, Tag};
use spinwire_tests::{KIB, MIB, Role, Scenario, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(messages_outlast_a_client_that_is_forgotten),
        // An emulated machine is too slow for its thousand clients.
        scenario!(clients_that_have_gone_are_freed_unasked)
            .seconds(240)
            .only(|_| std::env::var_os("RDMA_GUEST").is_none()),
        scenario!(a_stalled_client_does_not_hold_a_receive_from_any_peer).roles(3),
        scenario!(a_backlog_is_received_without_a_round_trip_for_each_message),
    ]
}

fn messages_outlast_a_client_that_is_forgotten(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        for tag in 0..100 {
            me.inject(peer, Tag(tag), &pattern::bytes(tag, 50)).unwrap();
        }
        return me.close(Instant::now() + scale::seconds(30)).unwrap();
    }
    assert_eq!(me.wait_goodbye(), peer);
    assert_eq!([me.forget(peer), me.forget(peer)], [Ok(()); 2]);
    assert_eq!(me.peer_stats(peer).err(), Some(Error::StaleHandle));
    for tag in 0..100 {
        let receive = me.start(Operation::receive(None, Tag(0), me.poisoned(50)).ignore(!0));
        assert_eq!(me.wait_pattern(receive, tag, 50).peer, Some(peer));
    }
}

fn clients_that_have_gone_are_freed_unasked(role: Role) {
    const CLIENTS: u64 = 1060;
    let (mut me, _) = role.linked_pair(role.config());
    if role.id == 1 {
        let server = role.hear_address(0);
        for tag in 0..CLIENTS {
            let mut client = Endpoint::open(role.config()).unwrap();
            let peer = client.peer(&server).unwrap();
            client
                .inject(peer, Tag(tag), &pattern::bytes(tag, 8))
                .unwrap();
            client.close(Instant::now() + scale::seconds(30)).unwrap();
        }
        return;
    }
    role.tell_address(1, me.address());
    (1..CLIENTS).for_each(|tag| me.receive_pattern(None, Tag(tag), 8));
    (0..CLIENTS).for_each(|_| _ = me.wait_goodbye());
    assert!(me.peers().count() <= 1026, "{}", me.peers().count());
    me.receive_pattern(None, Tag(0), 8);
}

fn a_stalled_client_does_not_hold_a_receive_from_any_peer(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    if role.id != 0 {
        me.greet(peers[0], false);
        me.barrier();
        if role.id == 1 {
            me.send_pattern(peers[0], Tag(1), 8 * MIB);
            return me.send_pattern(peers[0], Tag(2), 100);
        }
        me.hear::<()>(0);
        return (3..40).for_each(|tag| me.send_pattern(peers[0], Tag(tag), 20_000 * tag as usize));
    }
    (1..3).for_each(|id| me.greet(peers[id], true));
    me.barrier();
    me.until(|me| me.stats().in_use.unexpected_messages == 1);
    role.stop(1);
    role.tell(2, ());
    let mut seen = [Vec::new(), Vec::new()];
    while seen[0].len() < 2 {
        let done = me.run(Operation::receive(None, Tag(0), me.poisoned(8 * MIB)).ignore(!0));
        assert_eq!(done.len, done.message_len);
        pattern::check(done.tag.0, done.bytes());
        seen[usize::from(done.peer == Some(peers[2]))].push(done.tag.0);
        if done.tag == Tag(39) {
            role.resume(1);
        }
    }
    assert_eq!(seen, [vec![1, 2], Vec::from_iter(3..40)]);
}

/// The sender is stopped for all but one round trip in each 64 messages.
fn a_backlog_is_received_without_a_round_trip_for_each_message(role: Role) {
    const CAP: usize = 64 * KIB;
    const COUNT: u64 = 640;
    let (mut me, peer) = role.linked_pair(role.config().unexpected_bytes(CAP));
    if role.id == 1 {
        let sends = Vec::from_iter((0..COUNT).map(|tag| me.start_send(peer, Tag(tag), KIB)));
        me.wait_all(sends);
        return me.barrier();
    }
    me.until(|me| me.stats().in_use.unexpected_messages == COUNT as usize);
    for first in (0..COUNT).step_by(64) {
        me.receive_pattern(peer, Tag(first), KIB);
        me.until(|me| me.stats().in_use.operations == 0);
        assert!(me.stats().in_use.unexpected_bytes <= 2 * CAP);
        role.stop(1);
        (first + 1..first + 64).for_each(|tag| me.receive_pattern(peer, Tag(tag), KIB));
        role.resume(1);
    }
    me.barrier();
}
