//! What a short script cannot show: floods, and damage to a proof.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::protocol::Protocol;
use crate::protocol::connect::hello::{Terms, is_proven, unwrap, wrap};
use crate::protocol::frame::{Access, Envelope, Frame, Outcome, Place, Rts, Transfer};
use crate::protocol::fuzzing::stub::Stub;
use crate::testing::seeded;
use crate::types::Space;
use crate::wire::{LaneId, Sink};
use crate::{Cause, Domain, Event, Rights};

fn linked(domain: &Domain) -> (Protocol, Stub, LaneId, u32) {
    let (mut protocol, mut wire) = Stub::start(domain);
    let (link, index) = (wire.open(), protocol.cx.sessions.add());
    protocol.link(&mut wire, index, link);
    (protocol, wire, link, index)
}

fn encoded(frame: Frame) -> Vec<u8> {
    let mut bytes = vec![0; frame.header_len()];
    frame.write(0, &mut bytes);
    bytes
}

fn offer(id: u64, len: u64) -> Frame {
    Frame::Rts(Rts {
        envelope: Envelope {
            space: Space::Tagged,
            tag: 0,
            data: None,
        },
        id,
        len,
        rkey: None,
        confirm: false,
    })
}

fn get(id: u64) -> Frame {
    Frame::Get(Access {
        place: Place { key: 1, offset: 0 },
        id,
        len: 8,
        direct: false,
    })
}

#[test]
fn a_flood_that_reads_no_replies_closes_its_link() {
    let domain = Domain::new();
    let _region = domain.register_with_key(domain.pool().take(8).unwrap(), Rights::READ, 1);
    let floods: [fn(u64) -> Frame; 3] = [|id| offer(id, 1), get, |key| Frame::MapRequest { key }];
    for flood in floods {
        let (mut protocol, mut wire, link, _) = linked(&domain);
        wire.mood = 1;
        for id in 0..1 << 21 {
            protocol.received(link, &encoded(flood(id)));
            if protocol.connector.has_work() {
                break;
            }
        }
        wire.run(&mut protocol, Duration::ZERO);
        assert_eq!(wire.closed, [link.slot]);
        let cause = Cause::Malformed;
        assert!(
            matches!(protocol.next_event(), Some(Event::PeerDown { cause: it, .. }) if it == cause)
        );
        assert_eq!(protocol.stats().in_use, Default::default());
    }
}

#[test]
fn requests_that_are_withdrawn_at_once_leave_nothing_behind() {
    let domain = Domain::new();
    let _region = domain.register_with_key(domain.pool().take(8).unwrap(), Rights::READ, 1);
    let (mut protocol, mut wire, link, index) = linked(&domain);
    let withdrawal = Frame::Fin {
        transfer: Transfer {
            id: 0,
            to_origin: false,
        },
        outcome: Outcome::Withdrawn,
    };
    protocol.received(
        link,
        &[get(0), withdrawal].map(encoded).concat().repeat(1000),
    );
    protocol.advance(&mut wire);
    assert!(!protocol.cx.sessions[index].transfers.is_streaming());
}

#[test]
fn lengths_that_peers_make_up_overflow_no_counter() {
    let (mut protocol, mut wire, link, _) = linked(&Domain::new());
    let (other, index) = (wire.open(), protocol.cx.sessions.add());
    protocol.link(&mut wire, index, other);
    for link in [link, other] {
        protocol.received(link, &encoded(offer(0, u64::MAX)));
    }
    assert_eq!(protocol.stats().traffic.messages_received, 2);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_proof_covers_every_bit_and_survives_any_cut(
        (secret, code, port, [dials, link, received, receipt_interval]) in any::<([u8; 32], u8, u16, [u64; 4])>(),
        transports in vec(any::<u8>(), 0..40),
        greetings in vec(any::<u8>(), 48..60),
        (at, bit) in (any::<prop::sample::Index>(), 0..8u8),
    ) {
        let address = std::net::SocketAddr::from(([192, 0, 2, 1], port)).into();
        let label = crate::types::Label { rank: Some(port.into()), host: "node7".into() };
        let terms = Terms { code, address, dials, link, received, receipt_interval, label, transports: &transports };
        let body = terms.encode(&secret, &greetings);
        let message = wrap(&body);
        let (first, second) = message.split_at(at.index(message.len()));
        let mut inbox = first.to_vec();
        prop_assert_eq!(unwrap(&mut inbox), Ok(None));
        inbox.extend(second);
        prop_assert_eq!(unwrap(&mut inbox), Ok(Some(body.clone())));
        prop_assert_eq!(Terms::decode(&body).unwrap().encode(&secret, &greetings), &body[..]);
        prop_assert!(is_proven(&secret, &greetings, &body));

        let flipped = |bytes: &[u8]| {
            let mut bytes = bytes.to_vec();
            *at.get_mut(&mut bytes) ^= 1 << bit;
            bytes
        };
        prop_assert!(!is_proven(&secret, &greetings, &flipped(&body)));
        prop_assert!(!is_proven(&secret, &flipped(&greetings), &body));
        prop_assert!(!is_proven(&flipped(&secret).try_into().unwrap(), &greetings, &body));
    }
}
