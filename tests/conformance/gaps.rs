//! A link that ends between two live endpoints, each of which takes the other for dead.

use spinwire::{Engine, Error, Event, Idle, Operation, Peer, Tag};
use spinwire_tests::{MIB, Node, Role, Scenario, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_loss_is_an_error_before_any_later_message).namespaces(),
        scenario!(a_lost_message_keeps_its_place_before_a_whole_one).namespaces(),
        scenario!(an_unseen_failure_in_mid_message_goes_to_the_next_receive).namespaces(),
        scenario!(a_break_that_loses_nothing_is_no_error).namespaces(),
    ]
}

/// Resets the connection, and has the router refuse new ones as the host of a dead process does.
fn reset_in_place(role: Role) {
    role.nft_on_router(
        "table inet refuse { chain c {
            type filter hook forward priority 0; tcp flags == syn reject with tcp reset;
        }; }",
    );
    role.shell("ss -HK -t state established >/dev/null");
}

/// Ends the link, and waits until both know.
fn reset(me: &mut Node) {
    if me.role.id == 0 {
        reset_in_place(me.role);
    }
    assert!(matches!(me.wait_event(), Event::PeerDown { .. }));
    me.barrier();
    if me.role.id == 0 {
        me.role.shell_on_router("nft delete table inet refuse");
    }
}

fn any(me: &Node) -> Operation {
    Operation::receive(None, Tag(0), me.poisoned(MIB)).ignore(!0)
}

fn expect(me: &mut Node, tag: u64) {
    let receive = me.start(any(me));
    me.wait_pattern(receive, tag, 100);
}

/// Sends message 1, loses message 2, and sends message 3.
fn send_across_a_break(me: &mut Node, peer: Peer) {
    me.send_pattern(peer, Tag(1), 100);
    me.inject(peer, Tag(2), &vec![0; MIB]).unwrap();
    me.barrier();
    reset(me);
    me.barrier();
    me.send_pattern(peer, Tag(3), 100);
    // The inject has failed.
    assert!(me.wait_any().result.is_err());
}

fn a_loss_is_an_error_before_any_later_message(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for way in ["posted", "late", "directed", "peek"] {
        if role.id == 0 {
            send_across_a_break(&mut me, peer);
            me.barrier();
            continue;
        }
        me.until(|me| me.stats().in_use.unexpected_messages == 2);
        me.barrier();
        reset(&mut me);
        let posted = (way == "posted").then(|| {
            expect(&mut me, 1);
            me.start(any(&me))
        });
        let before = me.traffic().messages_received;
        me.barrier();
        let told = posted.unwrap_or_else(|| {
            me.until(|me| me.stats().traffic.messages_received > before);
            expect(&mut me, 1);
            me.start(match way {
                "late" => any(&me),
                "directed" => Operation::receive(peer, Tag(3), me.poisoned(100)),
                _ => Operation::peek(None, Tag(3)),
            })
        });
        let told = me.wait(told);
        assert_eq!(
            (told.result, told.peer),
            (Err(Error::MessagesLost), Some(peer))
        );
        expect(&mut me, 3);
        me.barrier();
    }
    assert!(role.output().contains("lost the link to peer"));
}

/// No new link is made, so only the receiver's own queue can tell.
fn a_lost_message_keeps_its_place_before_a_whole_one(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        me.send_pattern(peer, Tag(1), 100);
        me.inject(peer, Tag(2), &vec![0; MIB]).unwrap();
        me.send_pattern(peer, Tag(3), 100);
        me.barrier();
        reset(&mut me);
        return assert!(me.wait_any().result.is_err());
    }
    me.until(|me| me.stats().in_use.unexpected_messages == 3);
    me.barrier();
    reset(&mut me);
    expect(&mut me, 1);
    let lost = me.start(any(&me));
    let lost = me.wait(lost);
    assert_eq!((lost.result, lost.tag), (Err(Error::MessagesLost), Tag(2)));
    expect(&mut me, 3);
}

/// The sender is not polled after its offer, and lends no memory, so the match cannot finish.
fn an_unseen_failure_in_mid_message_goes_to_the_next_receive(role: Role) {
    if role.id == 0 {
        let mut me = role.open(role.config().single_copy(false));
        let peer = me.peer(&role.hear_address(1)).unwrap();
        me.send_pattern(peer, Tag(1), 100);
        me.inject(peer, Tag(2), &vec![0; MIB]).unwrap();
        role.hear::<()>(1);
        reset_in_place(role);
        role.barrier();
        return assert!(me.wait_any().result.is_err());
    }
    let engine = Engine::start(role.config().idle(Idle::Sleep)).unwrap();
    let (mut doomed, mut port) = (engine.port(0), engine.port(0));
    role.tell_address(0, port.address());
    while port.stats().unwrap().in_use.unexpected_messages < 2 {}
    let receive =
        |tag| Operation::receive(None, Tag(tag), engine.port(0).pool().take(MIB).unwrap());
    doomed.submit(receive(2)).unwrap();
    while port.stats().unwrap().in_use.unexpected_messages > 1 {}
    role.tell(0, ());
    while port.next_event().is_none() {}
    role.barrier();
    drop(doomed);
    port.submit(receive(2)).unwrap();
    assert!(port.wait(scale::seconds(10)));
    let done = port.next_completion().unwrap();
    assert_eq!(done.result, Err(Error::MessagesLost));
}

fn a_break_that_loses_nothing_is_no_error(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for _ in 0..3 {
        me.barrier();
        reset(&mut me);
        me.greet(peer, role.id == 0);
    }
    assert_eq!(me.traffic().links, 4);
}
