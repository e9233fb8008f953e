//! Callers that have no business on the listener.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use spinwire::{Address, Cause, Config, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, pattern, scale, scenario};

use super::descriptors::allow_descriptors;
use super::{
    KEY, assert_within, cause_of_failure, each_driver, each_path, peak_memory, private_place,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(strangers_are_dropped_while_traffic_goes_on)
            .roles(3)
            .only(each_path),
        scenario!(private_without_the_token_or_the_key).only(each_path),
        scenario!(replayed_handshake_gets_no_link).only(each_path),
        scenario!(listener_that_is_not_this_spinwire_is_named)
            .roles(1)
            .unlinked()
            .only(each_driver),
    ]
}

/// How long a caller has for each of its messages.
const PATIENCE: Duration = Duration::from_secs(5);
/// The magic, the version and the length of the body.
const PREFIX: usize = 12;

fn prefix(version: u16, len: u16) -> Vec<u8> {
    [&b"SPINWIRE"[..], &version.to_le_bytes(), &len.to_le_bytes()].concat()
}

fn read_message(mut socket: &TcpStream) -> Vec<u8> {
    let mut message = vec![0; PREFIX];
    socket.read_exact(&mut message).unwrap();
    let len = u16::from_le_bytes([message[PREFIX - 2], message[PREFIX - 1]]);
    message.resize(PREFIX + usize::from(len), 0);
    socket.read_exact(&mut message[PREFIX..]).unwrap();
    message
}

/// The listener may hang up before it has read everything.
fn call(place: SocketAddr, words: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(place).unwrap();
    let _ = socket.write_all(words);
    socket
}

/// All that the listener says before it hangs up.
fn last_words(mut socket: &TcpStream) -> Vec<u8> {
    let mut words = Vec::new();
    if let Err(error) = socket.read_to_end(&mut words) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    words
}

/// The hello that an endpoint really sends, caught on a listener of the test's own.
fn real_hello(role: Role) -> Vec<u8> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut me = role.open(role.config());
    let peer = me.peer(&listener.local_addr().unwrap().into()).unwrap();
    let catcher = thread::spawn(move || read_message(&listener.accept().unwrap().0));
    cause_of_failure(&mut me, peer);
    catcher.join().unwrap()
}

/// Role 2 is every kind of stranger. Role 1 links while they are there, and talks throughout.
fn strangers_are_dropped_while_traffic_goes_on(role: Role) {
    let crowd = scale::count(600);
    allow_descriptors(4 * crowd);
    if role.id == 2 {
        return be_strangers(role, role.hear_address(0).sockets()[0], crowd);
    }
    let mut me = role.open(role.config().key(KEY));
    if role.id == 1 {
        let server = me.peer(&role.hear_address(0)).unwrap();
        role.hear::<()>(2);
        while role.try_hear::<()>(2).is_none() {
            let start = Instant::now();
            role.tell(0, true);
            me.send_pattern(server, Tag(1), 64 * KIB);
            me.receive_pattern(server, Tag(2), 8);
            assert_within(start, scale::seconds(2));
            me.poll_for(Duration::from_millis(20));
        }
        return role.tell(0, false);
    }
    let before = peak_memory();
    (role.others()).for_each(|id| role.tell_address(id, me.address()));
    while me.hear(1) {
        let request = me.start_receive(None, Tag(1), 64 * KIB);
        let client = me.wait_pattern(request, 1, 64 * KIB).peer.unwrap();
        me.send_pattern(client, Tag(2), 8);
    }
    assert_eq!(me.stats().strangers, me.hear::<u64>(2));
    assert_eq!((me.peers().count(), me.next_event()), (1, None));
    let (grown, log) = (peak_memory() - before, role.output());
    assert!(grown < 8 * MIB, "the strangers cost {grown} bytes");
    assert!((1..=16).contains(&log.lines().count()), "{log}");
    assert!(log.contains("does not speak spinwire"), "{log}");
}

fn be_strangers(role: Role, place: SocketAddr, crowd: usize) {
    let hello = real_hello(role);
    let version = u16::from_le_bytes([hello[8], hello[9]]);
    let start = Instant::now();
    let gibberish = [
        b"GET / HTTP/1.1\r\nHost: cluster\r\n\r\n".to_vec(),
        pattern::bytes(1, 4 * MIB),
        prefix(version, u16::MAX),
        [prefix(version, 3), vec![0; 3]].concat(),
    ];
    for words in &gibberish {
        assert_eq!(last_words(&call(place, words)), b"");
    }
    let newer = [prefix(version + 1, 4), vec![0; 4]].concat();
    assert_eq!(last_words(&call(place, &newer)), prefix(version, 0));
    last_words(&call(
        place,
        &[&hello[..], &pattern::bytes(2, MIB)].concat(),
    ));
    assert_within(start, scale::seconds(2));

    let halves = [&hello[..0], &hello[..5], &hello[..hello.len() / 2], &hello];
    let idlers = (0..crowd).map(|idler| call(place, halves[idler % halves.len()]));
    let idlers: Vec<_> = idlers.collect();
    let (mut dripper, start) = (call(place, &prefix(version, 1000)), Instant::now());
    role.tell(1, ());
    // Saying a little now and then buys no time.
    while dripper.write_all(&[0]).is_ok() {
        assert_within(start, PATIENCE + scale::seconds(1));
        thread::sleep(Duration::from_millis(100));
    }
    idlers.iter().for_each(|idler| _ = last_words(idler));
    assert_within(start, PATIENCE + scale::seconds(1));
    role.tell(0, gibberish.len() + 2 + crowd + 1);
    role.tell(1, ());
}

/// Role 1 listens on a known port with no key, then with one, then open to all.
fn private_without_the_token_or_the_key(role: Role) {
    let plain = role.config();
    let keyed = |key| plain.clone().key(key);
    if role.id == 1 {
        for (config, admitted) in [
            (plain.clone(), 1),
            (keyed(KEY), 2),
            (plain.clone().open(true), 2),
        ] {
            let mut me = role.open(config.listen(private_place()));
            role.tell_address(0, me.address());
            (0..admitted).for_each(|_| me.receive_pattern(None, Tag(1), 8));
            me.barrier();
            assert_eq!(me.peers().count(), admitted);
            drop(me.into_endpoint());
        }
        return;
    }
    let attempt = |config: Config, address: &Address, refusal: Option<Cause>| {
        let mut me = role.open(config);
        let peer = me.peer(address).unwrap();
        match refusal {
            Some(cause) => assert_eq!(cause_of_failure(&mut me, peer), cause),
            None => me.send_pattern(peer, Tag(1), 8),
        }
    };
    let denied = Some(Cause::Denied);
    for (with_key, with_none) in [(denied, denied), (None, denied), (denied, None)] {
        let token = role.hear_address(1);
        let place = Address::from(token.sockets()[0]);
        let mut guess = token.to_bytes();
        guess[10] ^= 1;
        let guess = Address::from_bytes(&guess).unwrap();
        attempt(plain.clone(), &guess, Some(Cause::WrongEndpoint));
        attempt(keyed("the key of another job"), &place, denied);
        attempt(keyed(KEY), &place, with_key);
        attempt(plain.clone(), &place, with_none);
        attempt(plain.clone(), &token, None);
        role.barrier();
    }
}

/// Relays one connection, and returns what its caller said in the handshake.
fn record(listener: &TcpListener, server: SocketAddr) -> [Vec<u8>; 2] {
    let (caller, _) = listener.accept().unwrap();
    let server = TcpStream::connect(server).unwrap();
    let said = [(); 2].map(|()| {
        let message = read_message(&caller);
        (&server).write_all(&message).unwrap();
        (&caller).write_all(&read_message(&server)).unwrap();
        message
    });
    for (from, to) in [(&caller, &server), (&server, &caller)] {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        to.set_nodelay(true).unwrap();
        thread::spawn(move || std::io::copy(&mut from, &mut to));
    }
    said
}

/// A replay neither gets a link of its own nor unseats the one that it copies.
fn replayed_handshake_gets_no_link(role: Role) {
    let mut me = role.open(role.config().key(KEY));
    if role.id == 1 {
        role.tell_address(0, me.address());
        (0..2).for_each(|_| me.receive_pattern(None, Tag(1), MIB));
        assert_eq!((me.stats().strangers, me.traffic().links), (1, 1));
        return assert_eq!(me.next_event(), None);
    }
    let server = role.hear_address(1).sockets()[0];
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = me.peer(&relay.local_addr().unwrap().into()).unwrap();
    let recorder = thread::spawn(move || record(&relay, server));
    me.send_pattern(peer, Tag(1), MIB);
    let [hello, proof] = recorder.join().unwrap();
    let mut replay = call(server, &hello);
    read_message(&replay);
    replay.write_all(&proof).unwrap();
    last_words(&replay);
    me.send_pattern(peer, Tag(1), MIB);
}

fn listener_that_is_not_this_spinwire_is_named(role: Role) {
    let mut me: Node = role.open(role.config().key(KEY));
    for (answer, cause) in [
        (
            b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(),
            Cause::NotSpinwire,
        ),
        (prefix(999, 0), Cause::Version(999)),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = me.peer(&listener.local_addr().unwrap().into()).unwrap();
        let server = thread::spawn(move || {
            let (mut caller, _) = listener.accept().unwrap();
            read_message(&caller);
            caller.write_all(&answer).unwrap();
        });
        assert_eq!(cause_of_failure(&mut me, peer), cause);
        server.join().unwrap();
    }
}
