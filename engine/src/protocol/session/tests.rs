use std::net::SocketAddr;

use super::*;
use crate::{Address, Event, OpId, Transport};

const LANE: LaneId = LaneId::new(1, Transport::Tcp);

/// The sessions with oneself, with instance 7, and with whoever listens at a port.
fn three() -> (Sessions, SessionId, SessionId) {
    let mut sessions = Sessions::new(Room::new(Credit::one(10), 1000), 100, 1);
    assert_eq!(sessions.add(), SELF);
    let socket = SocketAddr::from(([192, 0, 2, 1], 9));
    let known = sessions.for_address(&Address::new(Some([7; 16]), 9, [socket]), Some(7));
    let named = sessions.for_address(&socket.into(), None);
    assert_ne!(known, named);
    assert_eq!(sessions.for_address(&socket.into(), None), named);
    (sessions, known, named)
}

#[test]
fn an_alias_hands_over_its_backlog_and_shares_the_sessions_fate() {
    let (mut sessions, known, named) = three();
    sessions[known].attach(LANE, Limits::default(), 1);
    sessions[named].backlog.push(OpId(5), true);
    sessions.make_alias(named, known);
    assert_eq!(sessions.resolve(sessions[named].handle()), Ok(known));
    assert_eq!(sessions[known].backlog.to_vec(), [OpId(5)]);

    sessions[known].backlog.remove(true, |_| false);
    sessions[known].acks.number(true);
    sessions.set_standing(known, Standing::Closed);
    sessions[known].detach(Error::PeerClosed);
    sessions.release_aliases(known);
    for id in [known, named] {
        let peer = sessions[id].handle();
        assert_eq!(sessions.next_event(), Some(Event::PeerClosed { peer }));
        assert_eq!(sessions.resolve(peer), Ok(id));
        assert_eq!(sessions[id].acks.take_unreported(), Some(Error::PeerClosed));
    }
    assert_eq!(sessions.former_aliases_of(known), [named]);
    sessions.bind(named, 8);
    assert_eq!(sessions.former_aliases_of(known), []);
}

#[test]
fn a_session_keeps_its_unexpected_messages_and_counts_across_lanes() {
    let (mut sessions, id, _) = three();
    let session = &mut sessions[id];
    session.attach(LANE, Limits::default(), 1);
    session.send_credit.grant(Credit::one(10), false);
    session.count_sent(Route::EagerCopy, 4);
    session.receive_credit.hold(3).unwrap();
    session.detach(Error::LinkReset);
    session.attach(LANE, Limits::default(), 2);
    assert_eq!(session.receive_credit.grant(), Credit::bytes(7));
    assert_eq!(
        (session.sequence.sent_before(), session.send_credit.left()),
        (1, Credit::NONE)
    );
}

#[test]
fn a_freed_handle_is_stale_though_its_entry_is_used_again() {
    let (mut sessions, id, _) = three();
    let old = sessions[id].handle();
    sessions.free(id);
    assert_eq!((sessions.add(), sessions.with_instance(7)), (id, None));
    assert_eq!(sessions.resolve(old), Err(Error::StaleHandle));
    assert!(sessions.once_had(old) && !sessions.once_had(Peer { index: 9, ..old }));
}
