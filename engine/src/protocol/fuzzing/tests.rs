//! What a short script cannot show: floods, and damage to a proof.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::protocol::Core;
use crate::protocol::frame::{Envelope, Frame, Outcome, Place, Transfer};
use crate::protocol::fuzzing::stub::Stub;
use crate::protocol::hello::{Terms, is_proven, unwrap, wrap};
use crate::testing::seeded;
use crate::wire::LaneId;
use crate::{Cause, Domain, Event, Rights};

fn linked(domain: &Domain) -> (Core, Stub, LaneId, u32) {
    let (mut core, mut wire) = Stub::start(domain);
    let (link, index) = (wire.open(), core.peers.add());
    core.establish(&mut wire, index, link);
    (core, wire, link, index)
}

fn encoded(frame: Frame) -> Vec<u8> {
    let mut bytes = vec![0; frame.header_len()];
    frame.write(0, &mut bytes);
    bytes
}

fn offer(id: u64, len: u64) -> Frame {
    Frame::Offer {
        envelope: Envelope {
            untagged: false,
            tag: 0,
            data: None,
        },
        id,
        len,
        loan: None,
        confirm: false,
    }
}

fn get(id: u64) -> Frame {
    Frame::Get {
        place: Place { key: 1, offset: 0 },
        id,
        len: 8,
        direct: false,
    }
}

#[test]
fn a_flood_that_reads_no_replies_closes_its_link() {
    let domain = Domain::new();
    let _region = domain.register_with_key(domain.pool().take(8).unwrap(), Rights::READ, 1);
    let floods: [fn(u64) -> Frame; 3] = [|id| offer(id, 1), get, |key| Frame::Resolve { key }];
    for flood in floods {
        let (mut core, mut wire, link, _) = linked(&domain);
        wire.mood = 1;
        for id in 0..1 << 21 {
            core.received(link, &encoded(flood(id)));
            if core.connections.is_dirty() {
                break;
            }
        }
        wire.run(&mut core, Duration::ZERO);
        assert_eq!(wire.closed, [link.slot]);
        let cause = Cause::Malformed;
        assert!(
            matches!(core.next_event(), Some(Event::PeerDown { cause: it, .. }) if it == cause)
        );
        assert_eq!(core.stats().in_use, Default::default());
    }
}

#[test]
fn requests_that_are_withdrawn_at_once_leave_nothing_behind() {
    let domain = Domain::new();
    let _region = domain.register_with_key(domain.pool().take(8).unwrap(), Rights::READ, 1);
    let (mut core, mut wire, link, index) = linked(&domain);
    let withdrawal = Frame::End {
        transfer: Transfer {
            id: 0,
            to_origin: false,
        },
        outcome: Outcome::Withdrawn,
    };
    core.received(
        link,
        &[get(0), withdrawal].map(encoded).concat().repeat(1000),
    );
    core.advance(&mut wire);
    assert_eq!(core.peers[index].link.streams.len(), 0);
}

#[test]
fn lengths_that_peers_make_up_overflow_no_counter() {
    let (mut core, mut wire, link, _) = linked(&Domain::new());
    let (other, index) = (wire.open(), core.peers.add());
    core.establish(&mut wire, index, other);
    for link in [link, other] {
        core.received(link, &encoded(offer(0, u64::MAX)));
    }
    assert_eq!(core.stats().traffic.messages_received, 2);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_proof_covers_every_bit_and_survives_any_cut(
        (secret, code, firewalled, port, dials) in any::<([u8; 32], u8, bool, u16, u64)>(),
        transports in vec(any::<u8>(), 0..40),
        greetings in vec(any::<u8>(), 48..60),
        (at, bit) in (any::<prop::sample::Index>(), 0..8u8),
    ) {
        let terms = Terms { code, firewalled, port, dials, transports: &transports };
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
