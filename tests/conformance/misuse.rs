//! Mistakes that the types allow. Each is refused, and has no effect.

use spinwire::{Counter, Error, Filter, Operation, Tag};
use spinwire_tests::{Role, Scenario, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(handles_of_another_endpoint_are_refused)]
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
