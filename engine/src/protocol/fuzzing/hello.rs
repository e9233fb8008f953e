//! Any handshake from callers, and from whatever a dial reaches.

use std::net::SocketAddr;
use std::time::Duration;

use super::Script;
use crate::protocol::Protocol;
use crate::protocol::connect::hello::{Greeting, Terms, wrap};
use crate::protocol::fuzzing::stub::{KEY, Stub};
use crate::wire::{LaneId, Sink};
use crate::{Address, Cause, Domain, InUse, Operation, Tag, Transport};

/// No handshake makes this side panic or keep a connection for ever, and only one that proves the
/// key gets a link.
pub fn hello(input: &[u8]) {
    let script = &mut Script(input);
    let domain = Domain::new();
    let (mut protocol, mut wire) = Stub::start(&domain);
    let (mut proven, mut unended) = (false, 0);
    while let Some(command) = script.next() {
        let choice = script.byte();
        let place = SocketAddr::from(([192, 0, 2, 1], u16::from(choice % 2)));
        let open = |slot: &u32| !wire.closed.contains(slot);
        let slots = (1..wire.said.len() as u32).rev().filter(open);
        let link = slots
            .take(usize::from(choice % 4) + 1)
            .last()
            .map(|slot| LaneId {
                slot,
                transport: Transport::Tcp,
            });
        match (command % 16, link) {
            (0, _) => protocol.accepted(wire.open(), place),
            (1, _) => {
                let send =
                    Operation::send(protocol.peer(&place.into()), Tag(0), crate::Memory::empty());
                unended += i32::from(protocol.submit(&mut wire, send).is_ok());
            }
            (2, _) => wire.now += Duration::from_millis(40) * choice.into(),
            (3, Some(link)) => protocol.lost(link, Cause::Reset),
            (4, Some(link)) => protocol.received(link, script.bytes()),
            (5, Some(link)) => protocol.received(link, &wrap(script.bytes())),
            (6, Some(link)) => protocol.connected(link),
            (7..=11, Some(link)) => protocol.received(link, &greeting(&protocol, script)),
            (command, Some(link)) => {
                proven |= command != 15;
                let secret = if command == 15 { [0; 32] } else { KEY };
                let terms = terms(&mut protocol, link, &secret, script);
                protocol.received(link, &terms);
            }
            (_, None) => {}
        }
        wire.run(&mut protocol, Duration::ZERO);
        assert!(proven || protocol.stats().traffic.links == 0);
    }
    wire.run(&mut protocol, Duration::from_secs(6));
    assert!(!protocol.connector.has_callers());
    protocol.begin_close(&mut wire);
    _ = protocol.finish_close(&mut wire);
    while protocol.next_completion().is_some() {
        unended -= 1;
    }
    assert_eq!((unended, protocol.stats().in_use), (0, InUse::default()));
    wire.closed.sort_unstable();
    assert_eq!(wire.closed, Vec::from_iter(0..wire.said.len() as u32));
}

fn greeting(protocol: &Protocol, script: &mut Script) -> Vec<u8> {
    let greeting = Greeting {
        instance: [0, 1, u64::MAX, protocol.connector.instance()][usize::from(script.byte() % 4)],
        nonce: [0; 16],
        abilities: &[],
    };
    wrap(&greeting.encode())
}

fn terms(protocol: &mut Protocol, link: LaneId, secret: &[u8; 32], script: &mut Script) -> Vec<u8> {
    let (code, choice) = (script.byte() % 11, script.byte());
    let terms = Terms {
        code,
        address: Address {
            firewalled: choice & 2 != 0,
            ..SocketAddr::from(([192, 0, 2, 1], u16::from(choice % 2))).into()
        },
        link: (choice >> 2 & 1).into(),
        received: (choice >> 7).into(),
        receipt_interval: u64::MAX << (choice % 64),
        label: Default::default(),
        dials: (choice >> 3).into(),
        transports: if choice == u8::MAX { &[1] } else { &[] },
    };
    wrap(&terms.encode(secret, protocol.connector.greetings_in(link.slot)))
}
