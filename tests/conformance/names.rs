//! A `HOST:PORT` handle that turns out to name an endpoint which has a handle already.

use std::net::SocketAddr;

use spinwire::{Cause, Error, Peer, Tag};
use spinwire_tests::{Node, Role, Scenario, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_name_that_finds_a_known_endpoint_stays_usable),
        scenario!(a_name_that_may_not_dial_shares_the_next_link),
        scenario!(forbidding_either_handle_ends_the_dial_they_share),
        scenario!(a_receive_by_a_second_name_waits_for_the_successor),
        scenario!(a_refused_name_does_not_spoil_the_address),
    ]
}

fn open(role: Role) -> Node {
    role.open(role.config().key("the key of this job"))
}

/// Role 1 calls role 0 and says goodbye, which leaves it a handle with no address.
fn call_and_leave(me: &mut Node) {
    let address = me.role.hear_address(0);
    let client = me.peer(&address).unwrap();
    me.greet(client, true);
    me.forget(client).unwrap();
    me.role.tell(0, me.address().sockets()[0]);
}

/// Role 0's side of that. Returns the handle, and a name for the same endpoint.
fn be_called(me: &mut Node) -> (Peer, Peer) {
    me.role.tell_address(1, me.address());
    me.until(|me| me.peers().count() == 1);
    let old = me.peers().next().unwrap();
    me.greet(old, false);
    assert_eq!(me.wait_goodbye(), old);
    let place: SocketAddr = me.hear(1);
    (old, me.peer(&place.into()).unwrap())
}

fn until_dial_is_shared(me: &mut Node, old: Peer, named: Peer) {
    me.until(|me| me.canonical(named) == Ok(old));
    assert_eq!(me.peer_stats(named).unwrap().transport, None);
}

fn receive_from_anyone(me: &mut Node, tag: u64) -> Peer {
    let receive = me.start_receive(None, Tag(tag), 8);
    me.wait_pattern(receive, tag, 8).peer.unwrap()
}

fn a_name_that_finds_a_known_endpoint_stays_usable(role: Role) {
    let mut me = open(role);
    if role.id == 1 {
        call_and_leave(&mut me);
        let client = receive_from_anyone(&mut me, 1);
        me.receive_pattern(client, Tag(2), 8);
        return me.send_pattern(client, Tag(3), 8);
    }
    let (old, named) = be_called(&mut me);
    let first = me.start_send(named, Tag(1), 8);
    until_dial_is_shared(&mut me, old, named);
    let second = me.start_send(named, Tag(2), 8);
    me.receive_pattern(named, Tag(3), 8);
    me.wait_all([first, second]);
}

fn a_name_that_may_not_dial_shares_the_next_link(role: Role) {
    let mut me = open(role);
    if role.id == 1 {
        call_and_leave(&mut me);
        let client = receive_from_anyone(&mut me, 1);
        me.barrier();
        me.forget(client).unwrap();
        me.barrier();
        let client = me.peer(&role.hear_address(0)).unwrap();
        me.send_pattern(client, Tag(2), 8);
        return me.receive_pattern(client, Tag(3), 8);
    }
    let (old, named) = be_called(&mut me);
    me.send_pattern(named, Tag(1), 8);
    me.set_no_connect(named, true).unwrap();
    me.barrier();
    assert_eq!([me.wait_goodbye(), me.wait_goodbye()], [old, named]);
    assert_eq!(me.canonical(named), Ok(named));
    me.barrier();
    role.tell_address(1, me.address());
    assert_eq!(receive_from_anyone(&mut me, 2), old);
    me.send_pattern(named, Tag(3), 8);
}

fn forbidding_either_handle_ends_the_dial_they_share(role: Role) {
    for forbid_the_name in [false, true] {
        let mut me = open(role);
        if role.id == 1 {
            call_and_leave(&mut me);
        } else {
            let (old, named) = be_called(&mut me);
            let waiting = [
                me.start_send(named, Tag(1), 8),
                me.start_receive(named, Tag(2), 8),
            ];
            until_dial_is_shared(&mut me, old, named);
            let forbidden = if forbid_the_name { named } else { old };
            me.set_no_connect(forbidden, true).unwrap();
            for op in waiting {
                assert_eq!(me.wait_err(op), Error::NotConnected);
            }
        }
        me.barrier();
    }
}

/// The address is given after the refusal, during the dial, and before it.
fn a_refused_name_does_not_spoil_the_address(role: Role) {
    for when in ["after", "during", "before"] {
        let mut me = role.open(role.config());
        if role.id == 0 {
            role.tell_address(1, me.address());
            me.receive_pattern(None, Tag(2), 100);
            me.barrier();
            continue;
        }
        let address = role.hear_address(0);
        if when == "before" {
            me.peer(&address).unwrap();
        }
        let named = me.peer(&address.sockets()[0].into()).unwrap();
        let keyless = me.start_send(named, Tag(2), 100);
        if when == "during" {
            me.turn();
        }
        let early = (when != "after").then(|| me.peer(&address).unwrap());
        // The name shares the link of an address that is known in time.
        if let Err(error) = me.wait(keyless).result {
            assert_eq!((error, when), (Error::PeerDown(Cause::Denied), "after"));
            let peer = early.unwrap_or_else(|| me.peer(&address).unwrap());
            me.send_pattern(peer, Tag(2), 100);
        }
        me.barrier();
    }
}

/// The receive is posted before the name is known to be an alias, and after.
fn a_receive_by_a_second_name_waits_for_the_successor(role: Role) {
    let mut me = open(role);
    if role.id == 1 {
        let socket = me.address().sockets()[0];
        role.tell_address(0, me.address());
        receive_from_anyone(&mut me, 1);
        me.barrier();
        drop(me.into_endpoint());
        let mut me = role.open(role.config().key("the key of this job").listen(socket));
        role.barrier();
        let client = receive_from_anyone(&mut me, 1);
        [2, 3]
            .into_iter()
            .for_each(|tag| me.send_pattern(client, Tag(tag), 8));
        return me.barrier();
    }
    me.set_policy(|policy| policy.awaits_successors = true);
    let address = role.hear_address(1);
    let known = me.peer(&address).unwrap();
    let named = me.peer(&address.sockets()[0].into()).unwrap();
    let before = me.start_receive(named, Tag(2), 8);
    me.send_pattern(named, Tag(1), 8);
    assert_eq!(me.canonical(named), Ok(known));
    let (after, own) = (
        me.start_receive(named, Tag(3), 8),
        me.start_receive(known, Tag(4), 8),
    );
    me.barrier();
    assert_eq!([me.wait_goodbye(), me.wait_goodbye()], [known, named]);
    assert_eq!(me.wait_err(own), Error::PeerClosed);
    role.barrier();
    me.send_pattern(named, Tag(1), 8);
    me.wait_pattern(before, 2, 8);
    me.wait_pattern(after, 3, 8);
    me.barrier();
}
