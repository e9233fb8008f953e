//! Many links on one endpoint.

use std::time::Instant;

use spinwire::{Driver, Endpoint, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, pattern, scale, scenario};

use super::stand_in::{calls, pinned, plug_in};

/// They all need the stand-in.
pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(idle_links_take_no_buffers_from_a_busy_one),
        scenario!(links_outnumber_the_queues_of_a_small_device),
    ]
}

const CLIENTS: usize = 150;
/// Too long to go inline.
const LEN: usize = 2 * KIB;

/// Role 1's endpoints, each of which has greeted role 0.
fn open_clients(role: Role) -> Vec<(Endpoint, Peer)> {
    plug_in("client,infiniband=1,populates=0");
    let address = role.hear_address(0);
    let open = |_| {
        let mut me = role.open(role.config().driver(Driver::Epoll));
        let server = me.peer(&address).unwrap();
        me.greet(server, true);
        (me.into_endpoint(), server)
    };
    (0..CLIENTS).map(open).collect()
}

/// Role 0's endpoint. It calls `linked` with the number of its links, after each.
fn open_server(role: Role, device: &str, mut linked: impl FnMut(usize)) -> (Node, Vec<Peer>) {
    plug_in(device);
    let mut me = role.open(role.config());
    role.tell_address(1, me.address());
    let welcome = |count| {
        let hello = me.run(Operation::receive(None, Tag(0), me.poisoned(8)).ignore(!0));
        me.send_pattern(hello.peer.unwrap(), hello.tag, 8);
        linked(count);
        hello.peer.unwrap()
    };
    let clients = (1..=CLIENTS).map(welcome).collect();
    (me, clients)
}

fn close_all(clients: Vec<(Endpoint, Peer)>) {
    for (mut client, _) in clients {
        client.close(Instant::now() + scale::seconds(30)).unwrap();
    }
}

fn idle_links_take_no_buffers_from_a_busy_one(role: Role) {
    const SENDS: usize = 300;
    if role.id == 1 {
        let mut clients = open_clients(role);
        let (last, server) = clients.pop().unwrap();
        let mut me = Node::new(role, last);
        let send = |me: &mut Node| me.start_send(server, Tag(1), 5 * KIB);
        (0..SENDS).for_each(|_| _ = send(&mut me));
        me.until(|me| me.stats().in_use.operations == 0);
        me.barrier();
        // With its receiver not polling, it posts what is left of its window.
        role.hear::<()>(0);
        let before = me.stats().verbs.work_requests;
        let sends = Vec::from_iter((0..SENDS).map(|_| send(&mut me)));
        me.poll_for(scale::millis(50));
        let posted = me.stats().verbs.work_requests - before;
        assert!(posted >= 24, "only {posted} sends are in flight");
        role.tell(0, ());
        me.wait_all(sends);
        return close_all(clients);
    }
    let mut pins = Vec::new();
    let (mut me, _) = open_server(role, "hub,infiniband=1", |_| pins.push(pinned()));
    // That is the device's send queue, and nothing else. The last link may be busy already.
    let each = (pins[CLIENTS - 2] - pins[CLIENTS - 102]) / 100;
    assert!(each <= 16 * KIB, "an idle link pins {each} bytes");
    (0..SENDS).for_each(|_| me.receive_pattern(None, Tag(1), 5 * KIB));
    me.barrier();
    role.tell(1, ());
    role.hear::<()>(1);
    (0..SENDS).for_each(|_| me.receive_pattern(None, Tag(1), 5 * KIB));
    assert!(me.stats().verbs.buffer_bytes < 4 * MIB as u64);
}

/// All of them send at once, and then all are sent to at once. The stand-in's queues break if they
/// overflow.
fn links_outnumber_the_queues_of_a_small_device(role: Role) {
    const EACH: usize = 3;
    if role.id == 1 {
        let mut clients = open_clients(role);
        role.hear::<()>(0);
        for (client, server) in &mut clients {
            (0..EACH).for_each(|_| {
                client
                    .inject(*server, Tag(1), &pattern::bytes(1, LEN))
                    .unwrap()
            });
        }
        role.tell(0, ());
        let receive = |(client, server)| {
            let mut me = Node::new(role, client);
            (0..EACH).for_each(|_| me.receive_pattern(server, Tag(2), 3 * LEN));
            (me.into_endpoint(), server)
        };
        return close_all(clients.into_iter().map(receive).collect());
    }
    let device = "small,infiniband=1,completions=255,receives=32,resizes=0";
    let (mut me, clients) = open_server(role, device, |_| ());
    role.tell(1, ());
    role.hear::<()>(1);
    (0..EACH * CLIENTS).for_each(|_| me.receive_pattern(None, Tag(1), LEN));
    let peers = clients.iter().cycle().take(EACH * CLIENTS);
    let sends = Vec::from_iter(peers.map(|&peer| me.start_send(peer, Tag(2), 3 * LEN)));
    me.wait_all(sends);
    (0..CLIENTS).for_each(|_| _ = me.wait_goodbye());
    assert_eq!(calls(role, "create_qp").len(), CLIENTS);
}
