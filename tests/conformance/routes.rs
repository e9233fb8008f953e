//! Each operation takes the route that the table gives it, and no other.

use spinwire::{AtomicOp, Element, Level, Operation, Peer, Rights, Route, Tag, Transport};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, pattern, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(size_and_level_give_a_messages_route),
        scenario!(size_and_region_give_an_accesss_route),
    ]
}

/// Runs an operation, and returns the one route whose counter that raised.
fn route_of(me: &mut Node, operation: Operation) -> Route {
    let before = me.traffic().routes;
    me.run(operation);
    let after = me.traffic().routes;
    let raised = Vec::from_iter(
        after
            .taken()
            .filter(|&(route, count)| count > before[route]),
    );
    assert!(
        matches!(raised[..], [(route, count)] if count == before[route] + 1),
        "{raised:?}"
    );
    raised[0].0
}

fn is_listed(me: &Node, peer: Peer, route: Route, len: usize) -> bool {
    let transport = me.peer_stats(peer).unwrap().transport;
    let mut rows = me
        .routes()
        .into_iter()
        .filter(|row| Some(row.transport) == transport);
    rows.any(|row| row.route == route && row.sizes.contains(&len))
}

fn size_and_level_give_a_messages_route(role: Role) {
    use Level::{Applied, Reusable};
    use Route::{EagerAttached as Attached, EagerCopy as Copy, EagerPipelined as Pipelined};
    use Route::{RendezvousDirect as Direct, RendezvousStream as Stream};
    // Over TCP, over a new link in shared memory, and over verbs.
    let cases = [
        (8 * KIB, Reusable, [Copy, Copy, Copy]),
        (16 * KIB, Reusable, [Copy, Copy, Direct]),
        (16 * KIB + 1, Reusable, [Attached, Copy, Direct]),
        (30 * KIB, Applied, [Copy, Copy, Direct]),
        (30 * KIB + 1, Reusable, [Attached, Pipelined, Direct]),
        (64 * KIB, Reusable, [Attached, Stream, Direct]),
        (200 * KIB, Reusable, [Attached, Direct, Direct]),
        (200 * KIB, Applied, [Stream, Direct, Direct]),
        (512 * KIB + 1, Reusable, [Stream, Direct, Direct]),
    ];
    let (mut me, peer) = role.linked_pair(role.config());
    for (len, level, [tcp, shm, verbs]) in cases {
        if role.id == 1 {
            me.receive_pattern(peer, Tag(1), len);
            continue;
        }
        let expected = match me.peer_stats(peer).unwrap().transport {
            Some(Transport::Shm) => shm,
            Some(Transport::Verbs) => verbs,
            _ => tcp,
        };
        let send = Operation::send(peer, Tag(1), me.patterned(1, len)).level(level);
        assert_eq!(
            route_of(&mut me, send),
            expected,
            "{len} bytes at {level:?}"
        );
        assert!(is_listed(&me, peer, expected, len));
    }
    me.barrier();
}

fn size_and_region_give_an_accesss_route(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let registered = me.expose(me.poisoned(MIB));
        let allocated = me.domain().allocate(8, Rights::READ_WRITE).unwrap();
        me.announce(&allocated);
        me.barrier();
        return pattern::check(1, &me.deregister(registered));
    }
    let (registered, allocated) = (me.hear_region(1).at(0), me.hear_region(1).at(0));
    let is_direct = me.peer_stats(peer).unwrap().transport != Some(Transport::Tcp);
    let large = match is_direct {
        true => [Route::PutDirect, Route::GetDirect],
        false => [Route::PutStream, Route::GetStream],
    };
    // Over verbs, the first access borrows the region.
    let (get, large) = match role.variant {
        Variant::Verbs => (Route::OneSided, [Route::OneSided; 2]),
        _ => (Route::GetStream, large),
    };
    for (len, [put, get]) in [(8, [Route::PutEager, get]), (MIB, large)] {
        let operations = [
            (Operation::put(peer, me.patterned(1, len), registered), put),
            (Operation::get(peer, me.poisoned(len), registered), get),
        ];
        for (operation, expected) in operations {
            assert_eq!(route_of(&mut me, operation), expected, "{len} bytes");
            assert!(is_listed(&me, peer, expected, len));
        }
    }
    // A direct route that cannot be carried out says so.
    let is_refused = role.variant == Variant::ShmRing;
    let traffic = me.traffic();
    let ways = (traffic.direct_transfers, traffic.direct_fallbacks);
    assert_eq!(
        ways,
        if is_refused {
            (0, 2)
        } else {
            (2 * u64::from(is_direct), 0)
        }
    );

    let add = Operation::atomic(
        peer,
        AtomicOp::Sum,
        Element::U64,
        me.patterned(1, 8),
        allocated,
    );
    assert_eq!(route_of(&mut me, add), Route::Atomic);
    // The first access asks how to map the region.
    let routes = [(); 2].map(|()| {
        let put = Operation::put(peer, me.patterned(1, 8), allocated);
        route_of(&mut me, put)
    });
    let second = if role.variant.is_shm() {
        Route::Mapped
    } else if role.variant == Variant::Verbs {
        Route::OneSided
    } else {
        Route::PutEager
    };
    assert_eq!(routes, [Route::PutEager, second]);
    me.barrier();
}
