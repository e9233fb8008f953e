//! No-connect: role 0 is a server that must never dial role 1, its client.

use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::{io, thread};

use spinwire::{
    Address, AtomicOp, Config, Element, Error, Event, Kind, Level, Operation, Peer, RemoteAddress,
    Tag,
};
use spinwire_tests::{MIB, Node, Role, Scenario, ipv4, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(no_connect_behind_a_firewall).namespaces(),
        scenario!(no_connect_after_the_client_dies),
        scenario!(no_connect_through_a_relay),
        scenario!(no_connect_with_an_address_passed_on).roles(3),
    ]
}

/// What forbids the dial.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scope {
    Operation,
    Peer,
    Endpoint,
    /// The client says so in its address.
    Declared,
}

const SCOPES: [Scope; 4] = [
    Scope::Operation,
    Scope::Peer,
    Scope::Endpoint,
    Scope::Declared,
];

fn open(role: Role, config: Config, scope: Scope) -> Node {
    let config = config.no_connect(role.id == 0 && scope == Scope::Endpoint);
    role.open(config.firewalled(role.id == 1 && scope == Scope::Declared))
}

fn every_kind(me: &Node, client: Peer, place: RemoteAddress, scope: Scope) -> Vec<Operation> {
    let or = (AtomicOp::Or, Element::U8);
    let operations = [
        Operation::send(client, Tag(1), me.patterned(1, 8)).level(Level::Applied),
        Operation::send(client, Tag(1), me.patterned(1, MIB)),
        Operation::put(client, me.patterned(2, 8), place),
        Operation::put(client, me.patterned(2, MIB), place),
        Operation::get(client, me.poisoned(MIB), place),
        Operation::atomic(client, or.0, or.1, me.patterned(2, 8), place),
        Operation::fetch_atomic(client, or.0, or.1, me.patterned(2, 8), place),
        Operation::fence(client),
        Operation::flush(client),
    ];
    let flag = |operation: Operation| match scope {
        Scope::Operation => operation.no_connect(),
        _ => operation,
    };
    operations.map(flag).into()
}

fn serve(me: &mut Node, address: &Address, scope: Scope) {
    assert_eq!(address.is_firewalled(), scope == Scope::Declared);
    let (client, place) = (me.peer(address).unwrap(), me.hear_region(1).at(0));
    me.set_no_connect(client, scope == Scope::Peer).unwrap();
    let refuses_all = |me: &mut Node| {
        for operation in every_kind(me, client, place, scope) {
            assert_eq!(
                me.submit(operation).unwrap_err().error,
                Error::NotConnected,
                "{scope:?}"
            );
        }
    };
    refuses_all(me);
    let receive = Operation::receive(client, Tag(3), me.poisoned(MIB));
    let receive = me.start(if scope == Scope::Operation {
        receive.no_connect()
    } else {
        receive
    });
    me.poll_for(scale::millis(20));

    me.role.tell_address(1, me.address());
    me.wait_pattern(receive, 3, MIB);
    for operation in every_kind(me, client, place, scope) {
        let done = me.run(operation);
        pattern::check(if done.kind == Kind::Send { 1 } else { 2 }, done.bytes());
    }
    me.role.tell(1, ());
    let (Event::PeerClosed { peer, .. } | Event::PeerDown { peer, .. }) = me.wait_event() else {
        panic!("the link should have ended")
    };
    assert_eq!(peer, client);
    refuses_all(me);
    me.poll_for(scale::millis(20));
    assert_eq!(
        (me.traffic().dials, me.traffic().links),
        (0, 1),
        "{scope:?}"
    );
    me.role.tell(1, ());
}

/// Links, is served, and then ends the link with a goodbye.
fn be_the_client(me: &mut Node) {
    let server = be_served(me);
    me.forget(server).unwrap();
    me.hear::<()>(0);
}

fn be_served(me: &mut Node) -> Peer {
    let _region = me.expose(me.poisoned(MIB));
    let address = me.hear::<String>(0).parse().unwrap();
    let server = me.peer(&address).unwrap();
    me.send_pattern(server, Tag(3), MIB);
    me.receive_pattern(server, Tag(1), 8);
    me.receive_pattern(server, Tag(1), MIB);
    me.hear::<()>(0);
    server
}

fn play(role: Role, config: Config, scope: Scope) {
    let mut me = open(role, config, scope);
    if role.id == 0 {
        serve(&mut me, &role.hear_address(1), scope);
    } else {
        role.tell_address(0, me.address());
        be_the_client(&mut me);
    }
}

/// A listener whose port an endpoint advertises in place of its own.
fn decoy() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// Runs `client` with a configuration that advertises a decoy, which must see no dial.
fn never_dialled(role: Role, client: impl FnOnce(Config)) {
    let (listener, port) = decoy();
    client(role.config().advertise_port(port));
    listener.set_nonblocking(true).unwrap();
    assert_eq!(
        listener.accept().unwrap_err().kind(),
        io::ErrorKind::WouldBlock
    );
}

pub fn every_scope_on_loopback(role: Role) {
    for scope in SCOPES {
        match role.id {
            0 => play(role, role.config(), scope),
            _ => never_dialled(role, |config| play(role, config, scope)),
        }
    }
}

fn no_connect_behind_a_firewall(role: Role) {
    if role.id == 1 {
        role.nft(
            "table inet wall {
                 counter dials {}
                 chain input {
                     type filter hook input priority 0
                     tcp flags & (syn | ack) == syn counter name dials drop
                 }
             }",
        );
    }
    let no_dials = || {
        role.shell("nft list counter inet wall dials")
            .contains("packets 0 ")
    };
    SCOPES
        .into_iter()
        .for_each(|scope| play(role, role.config(), scope));
    assert!(role.id == 0 || no_dials());
    role.barrier();
    // The wall does stop a dial, and does count it.
    if role.id == 0 {
        let dial = TcpStream::connect_timeout(&SocketAddr::new(ipv4(1), 9), scale::millis(50));
        assert_eq!(dial.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
    role.barrier();
    assert!(role.id == 0 || !no_dials());
}

fn no_connect_after_the_client_dies(role: Role) {
    if role.id == 1 {
        let mut me = open(role, role.config(), SCOPES[role.life]);
        role.tell_address(0, me.address());
        be_served(&mut me);
        return role.kill(1);
    }
    for scope in SCOPES {
        if scope != SCOPES[0] {
            role.restart(1);
        }
        play(role, role.config(), scope);
    }
}

/// The server sees its client come from the relay's address.
fn no_connect_through_a_relay(role: Role) {
    if role.id == 1 {
        return never_dialled(role, |config| play(role, config, Scope::Peer));
    }
    let (listener, port) = decoy();
    // An address of its own, where the relay's port is free too.
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let behind = SocketAddr::from(([127, high + 1, middle, low], port));
    let config = role
        .config()
        .listen(behind)
        .advertise([Ipv4Addr::LOCALHOST.into()]);
    let relay = thread::spawn(move || {
        let (front, back) = (
            listener.accept().unwrap().0,
            TcpStream::connect(behind).unwrap(),
        );
        let pump = |mut from: &TcpStream, mut to: &TcpStream| {
            to.set_nodelay(true).unwrap();
            // A reset ends the copy just as a close does.
            io::copy(&mut from, &mut to).ok();
            to.shutdown(Shutdown::Both).ok();
        };
        thread::scope(|scope| {
            scope.spawn(|| pump(&front, &back));
            pump(&back, &front);
        });
    });
    play(role, config, Scope::Peer);
    relay.join().unwrap();
}

/// The client's declaration survives in the address's binary form, sent on by a third peer.
fn no_connect_with_an_address_passed_on(role: Role) {
    match role.id {
        0 => {
            let mut me = role.open(role.config());
            let mut mailbox = role.open(role.config());
            role.tell_address(2, mailbox.address());
            let letter = mailbox.run(Operation::receive(None, Tag(1), me.poisoned(Address::LEN)));
            serve(
                &mut me,
                &Address::from_bytes(letter.bytes()).unwrap(),
                Scope::Declared,
            );
        }
        1 => never_dialled(role, |config| {
            let mut me = open(role, config, Scope::Declared);
            role.tell_address(2, me.address());
            be_the_client(&mut me);
        }),
        _ => {
            let mut me = role.open(role.config());
            let mailbox = me.peer(&role.hear_address(0)).unwrap();
            me.inject(mailbox, Tag(1), &role.hear_address(1).to_bytes())
                .unwrap();
        }
    }
}
