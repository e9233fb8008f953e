//! Mistakes that the types allow. Each is refused, and has no effect.

use spinwire::{AtomicOp, Counter, Element, Error, Filter, Level, Operation, Tag};
use spinwire_tests::{Role, Scenario, pattern, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(handles_of_another_endpoint_are_refused),
        scenario!(options_of_another_kind_are_refused),
    ]
}

/// Each role has two endpoints with the same history, so that their tables look alike.
fn handles_of_another_endpoint_are_refused(role: Role) {
    let mut twins = [(); 2].map(|()| role.linked_pair(role.config()));
    let handles = twins.each_mut().map(|(me, peer)| {
        let (peer, counter) = (*peer, Counter::new());
        let posted = me.start_receive(peer, Tag(1), 8);
        let send = me.start_send(peer, Tag(2), 8);
        let message = me.wait_ok(send).message.unwrap();
        me.send_pattern(peer, Tag(3), 8);
        me.until(|it| it.stats().in_use.unexpected_messages == 2);
        let claim = me.run(Operation::claim(peer, Tag(3))).claim.unwrap();
        let counted = me.attach_counter(&counter);
        (peer, posted, message, claim, counted, counter)
    });
    for ((me, peer), theirs) in twins.iter_mut().zip(handles.iter().rev()) {
        let &(stranger, posted, message, claim, counted, _) = theirs;
        for operation in [
            Operation::send(stranger, Tag(4), me.poisoned(8)),
            Operation::receive(stranger, Tag(2), me.poisoned(8)),
            Operation::flush(stranger),
            Operation::receive_claimed(claim, me.poisoned(8)),
            Operation::discard(claim),
            Operation::recall(*peer, Tag(2), message),
            Operation::send(*peer, Tag(4), me.poisoned(8)).counter(counted),
            Operation::receive(*peer, Tag(2), me.poisoned(8)).counter(counted),
        ] {
            let kind = operation.kind();
            assert_eq!(me.outcome(operation), Err(Error::StaleHandle), "{kind:?}");
        }
        let filter = Filter {
            from: Some(stranger),
            tag: Tag(2),
            ignore: 0,
        };
        assert_eq!(me.probe(filter), Err(Error::StaleHandle));
        let mut memory = me.poisoned(8).into();
        assert_eq!(me.try_receive(filter, &mut memory), None);
        assert_eq!(me.try_send(stranger, Tag(4), None, b"astray"), None);
        assert_eq!(me.forget(stranger), Err(Error::StaleHandle));
        assert!(!me.cancel(posted) && !me.cancel_unstarted(posted));
        me.barrier();
    }
    for ((me, _), (peer, posted, _, claim, _, counter)) in twins.iter_mut().zip(handles) {
        me.send_pattern(peer, Tag(1), 8);
        me.wait_pattern(posted, 1, 8);
        me.receive_pattern(peer, Tag(2), 8);
        let claimed = me.start(Operation::receive_claimed(claim, me.poisoned(8)));
        me.wait_pattern(claimed, 3, 8);
        assert_eq!(counter.succeeded() + counter.failed(), 0);
    }
}

fn options_of_another_kind_are_refused(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let region = me.expose(me.poisoned(8));
    let at = me.hear_region(role.other()).at(0);
    me.send_pattern(peer, Tag(1), 8);
    me.send_pattern(peer, Tag(2), 8);
    me.until(|it| it.stats().in_use.unexpected_messages == 2);
    let claim = me.run(Operation::claim(peer, Tag(2))).claim.unwrap();
    let bytes = || me.patterned(9, 8);
    let receive = || Operation::receive(peer, Tag(1), bytes());
    let fetch = || Operation::fetch_atomic(peer, AtomicOp::Sum, Element::U64, bytes(), at);
    let operations = [
        Operation::send(peer, Tag(3), bytes()).ignore(1),
        Operation::put(peer, bytes(), at).ignore(0),
        Operation::put(peer, bytes(), at).untagged(),
        Operation::put(peer, bytes(), at).linger(),
        Operation::get(peer, bytes(), at).level(Level::Reusable),
        Operation::atomic(peer, AtomicOp::Sum, Element::U64, bytes(), at).data(1),
        Operation::receive_claimed(claim, bytes()).ignore(1),
        Operation::discard(claim).untagged(),
        Operation::claim(peer, Tag(1)).silent(),
        Operation::flush(peer).level(Level::Received),
        receive().data(1),
        receive().level(Level::Applied),
        receive().inject(),
        receive().linger(),
        fetch().inject(),
        fetch().level(Level::Reusable),
    ];
    for operation in operations {
        let refusal = Err(Error::BadOption(operation.kind()));
        assert_eq!(me.outcome(operation), refusal);
    }
    me.receive_pattern(peer, Tag(1), 8);
    let claimed = me.start(Operation::receive_claimed(claim, me.poisoned(8)));
    me.wait_pattern(claimed, 2, 8);
    me.run(Operation::flush(peer));
    me.barrier();
    pattern::check_poison(&me.deregister(region));
}
