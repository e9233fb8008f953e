//! What becomes of a claimed message.

use spinwire::{Claim, Error, Fate, Level, Operation, Peer, Tag};
use spinwire_tests::{MIB, Node, Role, Scenario, pattern, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(claims_are_received_in_any_order),
        scenario!(discard_lets_the_sender_complete),
        scenario!(claim_outlives_its_sender),
        scenario!(claim_of_a_withdrawn_send),
    ]
}

const LENGTHS: [usize; 3] = [0, 100, MIB];

/// Sends one message of each length, with its length as its tag.
fn send_each(me: &mut Node, peer: Peer) -> [spinwire::OpId; 3] {
    LENGTHS.map(|len| {
        let send = Operation::send(peer, Tag(len as u64), me.patterned(1, len));
        me.start(send.level(Level::Applied))
    })
}

fn claim_each(me: &mut Node) -> [Claim; 3] {
    me.until(|endpoint| endpoint.stats().in_use.unexpected_messages == LENGTHS.len());
    LENGTHS.map(|len| {
        let found = me.run(Operation::claim(None, Tag(0)).ignore(!0));
        assert_eq!((found.tag, found.message_len), (Tag(len as u64), len));
        found.claim.unwrap()
    })
}

fn claims_are_received_in_any_order(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 0 {
        let sends = send_each(&mut me, peer);
        return me.wait_all(sends);
    }
    for (claim, len) in claim_each(&mut me).into_iter().zip(LENGTHS).rev() {
        let receive = me.start(Operation::receive_claimed(claim, me.poisoned(len + 1)));
        let again = me.outcome(Operation::receive_claimed(claim, me.poisoned(len)));
        assert_eq!(again, Err(Error::StaleHandle));
        me.wait_pattern(receive, 1, len);
    }
}

fn discard_lets_the_sender_complete(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 0 {
        let sends = send_each(&mut me, peer);
        me.barrier();
        assert_eq!(me.pending(), sends.len(), "a claim is not a match");
        me.barrier();
        me.wait_all(sends);
        return me.send_pattern(peer, Tag(100), 100);
    }
    let claims = claim_each(&mut me);
    me.barrier();
    me.barrier();
    for claim in claims {
        me.run(Operation::discard(claim));
        assert_eq!(
            me.outcome(Operation::discard(claim)),
            Err(Error::StaleHandle)
        );
    }
    me.receive_pattern(peer, Tag(100), 100);
}

/// Once just after the death, and once after it has been noticed.
fn claim_outlives_its_sender(role: Role) {
    if role.id == 1 {
        let mut me = role.open(role.config());
        let peer = me.peer(&role.hear_address(0)).unwrap();
        send_each(&mut me, peer);
        return me.barrier();
    }
    for noticed in [false, true] {
        if noticed {
            role.restart(1);
        }
        let mut me = role.open(role.config());
        role.tell_address(1, me.address());
        let claims = claim_each(&mut me);
        role.kill(1);
        if noticed {
            me.wait_event();
        }
        let receives =
            claims.map(|claim| me.start(Operation::receive_claimed(claim, me.poisoned(MIB))));
        me.wait_pattern(receives[0], 1, 0);
        me.wait_pattern(receives[1], 1, 100);
        assert!(matches!(me.wait_err(receives[2]), Error::PeerDown(_)));
    }
}

fn claim_of_a_withdrawn_send(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 0 {
        let sends = send_each(&mut me, peer);
        me.barrier();
        for send in sends {
            assert!(me.cancel(send));
            assert_eq!(
                me.wait_err(send),
                Error::Cancelled(Fate::MayHaveTakenEffect)
            );
        }
        return me.barrier();
    }
    let [empty, small, large] = claim_each(&mut me);
    me.barrier();
    me.barrier();
    me.run(Operation::discard(empty));
    pattern::check(
        1,
        me.run(Operation::receive_claimed(small, me.poisoned(100)))
            .bytes(),
    );
    let lost = me.outcome(Operation::receive_claimed(large, me.poisoned(MIB)));
    assert_eq!(lost, Err(Error::Withdrawn));
}
