//! The calls that do all of their job at once, or nothing.

use std::time::Instant;

use spinwire::{Error, Event, Fate, Filter, Level, Memory, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(try_send_keeps_the_order_and_the_caps),
        scenario!(try_receive_takes_only_what_is_whole),
        scenario!(try_post_never_passes_a_message),
        scenario!(probe_and_claim_see_what_a_receive_would),
        scenario!(connect_links_ahead_of_any_message),
        scenario!(cancel_unstarted_leaves_the_started_alone),
    ]
}

const NEVER_STARTED: Error = Error::Cancelled(Fate::NeverStarted);

fn filter(from: impl Into<Option<Peer>>, tag: u64, ignore: u64) -> Filter {
    Filter {
        from: from.into(),
        tag: Tag(tag),
        ignore,
    }
}

fn await_unexpected(me: &mut Node, count: usize) {
    me.until(|it| it.stats().in_use.unexpected_messages == count);
}

fn try_send_keeps_the_order_and_the_caps(role: Role) {
    const CAP: u64 = 16;
    let len_of = |number| [0, 100, MIB, 4 * KIB][number as usize % 4];
    let (mut me, peer) = role.pair(role.config().unexpected_headers(CAP as u32));
    assert_eq!(me.try_send(peer, Tag(0), None, b"no link"), None);
    role.barrier();
    me.greet(peer, role.id == 0);
    if role.id == 1 {
        let count: u64 = me.hear(0);
        for number in 0..count {
            let receive = Operation::receive(peer, Tag(0), me.poisoned(MIB)).ignore(!0);
            let receive = me.start(receive);
            let done = me.wait_pattern(receive, number, len_of(number));
            assert_eq!((done.tag, done.data), (Tag(number), Some(!number)));
        }
        me.barrier();
        return assert_eq!(me.probe(filter(peer, 0, !0)), Err(Error::NoMessage));
    }
    let (mut sends, mut count) = (Vec::new(), 0);
    loop {
        let bytes = pattern::bytes(count, len_of(count));
        if me
            .try_send(peer, Tag(count), Some(!count), &bytes)
            .is_none()
        {
            match me.submit(Operation::send(peer, Tag(count), me.copy_of(&bytes)).data(!count)) {
                Ok(send) => sends.push(send),
                Err(full) => break assert_eq!(full.error, Error::QueueFull),
            }
        }
        count += 1;
    }
    assert!((CAP - 1..=CAP).contains(&count), "{count} were sent");
    assert!(
        (4..count as usize).contains(&sends.len()),
        "{} were submitted",
        sends.len()
    );
    role.tell(1, count);
    me.wait_all(sends);
    me.barrier();
}

fn try_receive_takes_only_what_is_whole(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        let sends = [
            Operation::send(peer, Tag(1), me.patterned(1, 100)).data(9),
            Operation::send(peer, Tag(2), me.patterned(2, MIB)),
            Operation::send(peer, Tag(2), me.patterned(2, 8)),
            Operation::send(peer, Tag(3), me.patterned(3, 8)).level(Level::Applied),
            Operation::send(peer, Tag(4), me.patterned(4, 8)).untagged(),
        ];
        let sends = sends.map(|send| me.start(send));
        me.wait_all(sends);
        return me.receive_pattern(peer, Tag(1), 100);
    }
    await_unexpected(&mut me, 5);
    let (mut short, mut long) = (
        Memory::from(me.poisoned(99)),
        Memory::from(me.poisoned(MIB)),
    );
    assert_eq!(me.try_receive(filter(peer, 1, 0), &mut short), None);
    for tag in 2..=5 {
        assert_eq!(
            me.try_receive(filter(None, tag, 0), &mut long),
            None,
            "tag {tag}"
        );
    }
    let found = me.try_receive(filter(None, 0, !0), &mut long).unwrap();
    assert_eq!(
        (found.peer, found.tag, found.data, found.len),
        (peer, Tag(1), Some(9), 100)
    );
    me.run(Operation::send(peer, Tag(1), long));
    for (tag, len) in [(2, MIB), (2, 8), (3, 8)] {
        me.receive_pattern(peer, Tag(tag), len);
    }
    let untagged = me.start(Operation::receive(peer, Tag(4), short).untagged());
    me.wait_pattern(untagged, 4, 8);
}

fn try_post_never_passes_a_message(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    let try_post = |me: &mut Node, filter, len| me.try_post(filter, me.poisoned(len).into(), 7);
    assert!(
        try_post(&mut me, filter(peer, 1, 0), 8).is_err(),
        "there is no link"
    );
    role.barrier();
    me.greet(peer, role.id == 0);
    let lengths = [0, 100, 40 * KIB, MIB];
    if role.id == 0 {
        me.send_pattern(peer, Tag(1), 8);
        me.barrier();
        return lengths
            .into_iter()
            .for_each(|len| me.send_pattern(peer, Tag(3), len));
    }
    await_unexpected(&mut me, 1);
    let memory = try_post(&mut me, filter(None, 0, 1), 8).unwrap_err();
    let posted = lengths.map(|_| try_post(&mut me, filter(peer, 2, 1), MIB).unwrap());
    let spare = try_post(&mut me, filter(None, 3, 0), 8).unwrap();
    me.barrier();
    for (op, len) in posted.into_iter().zip(lengths) {
        let done = me.wait_pattern(op, 3, len);
        assert_eq!((done.context, done.tag), (7, Tag(3)));
    }
    assert!(me.cancel(spare));
    assert_eq!(me.wait_err(spare), NEVER_STARTED);
    let receive = me.start(Operation::receive(peer, Tag(1), memory));
    me.wait_pattern(receive, 1, 8);
}

fn probe_and_claim_see_what_a_receive_would(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let lengths = [MIB, 0, 100, 40 * KIB];
    if role.id == 0 {
        let sends = lengths.map(|len| {
            me.start(Operation::send(peer, Tag(len as u64), me.patterned(1, len)).data(9))
        });
        me.wait_all(sends);
        me.barrier();
        return me.close(Instant::now() + scale::seconds(30)).unwrap();
    }
    await_unexpected(&mut me, lengths.len());
    assert_eq!(me.probe(filter(peer, 1, 0)), Err(Error::NoMessage));
    let claims = lengths.map(|len| {
        let found = me.probe(filter(None, 0, !0)).unwrap();
        assert_eq!(
            (found.peer, found.tag, found.data, found.len),
            (peer, Tag(len as u64), Some(9), len)
        );
        let (claimed, claim) = me.claim(filter(peer, len as u64, 0)).unwrap();
        assert_eq!(claimed, found);
        claim
    });
    assert_eq!(me.claim(filter(peer, 0, !0)), Err(Error::NoMessage));
    for (claim, len) in claims.into_iter().zip(lengths).rev() {
        let receive = me.start(Operation::receive_claimed(claim, me.poisoned(len)));
        me.wait_pattern(receive, 1, len);
    }
    me.barrier();
    me.wait_goodbye();
    assert_eq!(me.probe(filter(peer, 0, !0)), Err(Error::PeerClosed));
    assert_eq!(me.probe(filter(None, 0, !0)), Err(Error::NoMessage));
}

fn connect_links_ahead_of_any_message(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    let peer = peers[role.other()];
    me.set_no_connect(peer, true).unwrap();
    assert_eq!(me.connect(peer), Err(Error::NotConnected));
    me.set_no_connect(peer, false).unwrap();
    role.barrier();
    // Both dial, and twice.
    for each in [peer, peer, peers[role.id]] {
        me.connect(each).unwrap();
    }
    me.until(|it| it.peer_stats(peer).unwrap().transport.is_some());
    me.connect(peer).unwrap();
    me.greet(peer, role.id == 0);
    assert_eq!(me.traffic().links, 1);

    let address = role.open(role.config()).into_endpoint().address().clone();
    let gone = me.peer(&address).unwrap();
    me.connect(gone).unwrap();
    assert!(matches!(me.wait_event(), Event::PeerDown { peer, .. } if peer == gone));
    me.barrier();
    me.close(Instant::now() + scale::seconds(30)).unwrap();
    assert_eq!(me.connect(peer), Err(Error::Closed));
}

fn cancel_unstarted_leaves_the_started_alone(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 0 {
        // There is no link yet, so nothing of it has left.
        let queued = me.start_send(peer, Tag(1), 8);
        assert_eq!(me.message_id(queued), None);
        assert!(me.cancel_unstarted(queued));
        let done = me.wait(queued);
        assert_eq!((done.result, done.message), (Err(NEVER_STARTED), None));
        let offered = me.start_send(peer, Tag(1), MIB);
        me.hear::<()>(1);
        assert!(!me.cancel_unstarted(offered));
        role.barrier();
        role.barrier();
        me.wait_ok(offered);
        return assert!(!me.cancel_unstarted(offered));
    }
    let posted = me.start_receive(None, Tag(2), 8);
    assert!(me.cancel_unstarted(posted));
    assert_eq!(me.wait_err(posted), NEVER_STARTED);
    await_unexpected(&mut me, 1);
    role.tell(0, ());
    role.barrier();
    let matched = me.start_receive(peer, Tag(1), MIB);
    assert!(!me.cancel_unstarted(matched));
    role.barrier();
    me.wait_pattern(matched, 1, MIB);
}
