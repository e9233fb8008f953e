//! The calls that do all of their job at once, or nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use spinwire::{Endpoint, Error, Event, Fate, Filter, Level, Memory, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(try_send_keeps_the_order_and_the_caps),
        scenario!(try_receive_takes_only_what_is_whole),
        scenario!(try_post_never_passes_a_message),
        scenario!(a_receive_with_no_id_ends_with_its_peer_or_its_endpoint),
        scenario!(a_dropped_endpoint_leaves_a_raw_receive_alone),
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

/// Posts a receive into memory that is never freed, and gives that.
fn try_post(me: &mut Endpoint, filter: Filter, len: usize, context: u64) -> Option<*mut [u8]> {
    let room = Box::into_raw(vec![0xee; len].into_boxed_slice());
    // SAFETY: it is read only after the receive has ended.
    let memory = unsafe { Memory::from_raw(room.cast(), len) };
    me.try_post(filter, memory, context).ok().map(|()| room)
}

/// Waits for that many receives, and gives the tag and the length of each by its context.
fn ends(me: &mut Endpoint, count: usize) -> BTreeMap<u64, Result<(Tag, usize), Error>> {
    let mut ends = BTreeMap::new();
    while ends.len() < count {
        me.poll();
        let (context, end) = match me.take_received() {
            Some((context, message)) => (context, Ok((message.tag, message.len))),
            None if let Some(done) = me.next_completion() => {
                (done.context, done.result.map(|()| (done.tag, done.len)))
            }
            None => continue,
        };
        assert_eq!(ends.insert(context, end), None, "it ended twice");
    }
    ends
}

fn try_post_never_passes_a_message(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    assert_eq!(try_post(&mut me, filter(peer, 1, 0), 8, 0), None, "no link");
    role.barrier();
    me.greet(peer, role.id == 0);
    // The first passes the other receives, and the third has them all named.
    let messages = [(5, 16), (3, 0), (3, MIB), (3, 100), (3, 40 * KIB)];
    if role.id == 0 {
        me.send_pattern(peer, Tag(1), 8);
        me.barrier();
        return (messages.into_iter()).for_each(|(tag, len)| me.send_pattern(peer, Tag(tag), len));
    }
    await_unexpected(&mut me, 1);
    assert_eq!(try_post(&mut me, filter(None, 0, 1), 8, 0), None);
    me.receive_pattern(peer, Tag(1), 8);
    let buffer = me.poisoned(8).into();
    assert!(me.try_post(filter(peer, 1, 0), buffer, 0).is_err());

    let mut me = me.into_endpoint();
    let mut rooms = [1, 2, 3, 4]
        .map(|it| try_post(&mut me, filter(peer, 2, 1), MIB, it))
        .to_vec();
    rooms.insert(0, try_post(&mut me, filter(None, 5, 0), MIB, 0));
    try_post(&mut me, filter(None, 3, 0), 8, 5).unwrap();
    assert!(me.dump().contains("posted receives: 6"));
    role.barrier();
    let ended = ends(&mut me, 5);
    for (context, (room, (tag, len))) in rooms.into_iter().zip(messages).enumerate() {
        assert_eq!(ended[&(context as u64)], Ok((Tag(tag), len)));
        // SAFETY: the receive has ended.
        let room = unsafe { &*room.unwrap() };
        assert_eq!(
            (&room[..len], room.get(len)),
            (&pattern::bytes(tag, len)[..], (len < MIB).then_some(&0xee))
        );
    }
    try_post(&mut me, filter(None, 3, 0), 8, 6).unwrap();
    let posted = Vec::from_iter(me.posted_receives());
    assert_eq!(Vec::from_iter(posted.iter().map(|it| it.1)), [6, 5]);
    assert!(posted.into_iter().all(|(id, _)| me.cancel(id)));
    assert!(
        ends(&mut me, 2)
            .values()
            .all(|end| *end == Err(NEVER_STARTED))
    );
    assert_eq!(me.stats().in_use.operations, 0);
}

fn a_receive_with_no_id_ends_with_its_peer_or_its_endpoint(role: Role) {
    let (me, peer) = role.linked_pair(role.config());
    let mut me = me.into_endpoint();
    if role.id == 1 {
        try_post(&mut me, filter(peer, 1, 0), 8, 0).unwrap();
    }
    role.barrier();
    if role.id == 1 {
        assert_eq!(ends(&mut me, 1)[&0], Err(Error::PeerClosed));
    }
    try_post(&mut me, filter(None, 1, 0), 8, 1).unwrap();
    me.close(Instant::now() + scale::seconds(30)).unwrap();
    assert_eq!(ends(&mut me, 1)[&1], Err(Error::Closed));
}

/// The inject keeps the endpoint delivering, and so open to messages, for longer than a drop would wait.
fn a_dropped_endpoint_leaves_a_raw_receive_alone(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        me.hear::<()>(0);
        me.poll_for(Duration::from_millis(400));
        me.send_pattern(peer, Tag(1), 8);
        me.receive_pattern(peer, Tag(2), MIB);
        me.wait_goodbye();
        return role.tell(0, ());
    }
    let mut me = me.into_endpoint();
    me.inject(peer, Tag(2), &pattern::bytes(2, MIB)).unwrap();
    let room = try_post(&mut me, filter(peer, 1, 0), 8, 0).unwrap();
    role.tell(1, ());
    drop(me);
    // SAFETY: a dropped endpoint touches no raw memory.
    let look = || unsafe { (*room).to_vec() };
    let after_the_drop = look();
    role.hear::<()>(1);
    assert_eq!(look(), after_the_drop);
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
