//! The counters and the dump, between two endpoints on real links.

use std::time::{Duration, Instant};

use spinwire::{Config, Endpoint, Error, Level, Operation, Peer, Rights, Tag, Transport};

const LARGE: usize = 1 << 20;

struct Pair {
    near: Endpoint,
    far: Endpoint,
    /// How `near` names `far`.
    peer: Peer,
}

impl Pair {
    /// The ends are linked by one empty message, which `far` has not received.
    fn linked(config: Config) -> Pair {
        let open = || Endpoint::open(config.clone().listen(([127, 0, 0, 1], 0).into())).unwrap();
        let (mut near, far) = (open(), open());
        let peer = near.peer(far.address()).unwrap();
        let mut pair = Pair { near, far, peer };
        let hello = Operation::send(peer, Tag(0), pair.near.buffer(0).unwrap());
        pair.run(hello.level(Level::Received));
        pair
    }

    fn poll_until(&mut self, mut done: impl FnMut(&mut Pair) -> bool) {
        let limit = Instant::now() + Duration::from_secs(30);
        while !done(self) {
            assert!(
                Instant::now() < limit,
                "stuck:\n{}{}",
                self.near.dump(),
                self.far.dump()
            );
            self.near.poll();
            self.far.poll();
        }
    }

    fn run(&mut self, operation: Operation) {
        self.near.submit(operation).unwrap();
        self.poll_until(|pair| {
            pair.near
                .next_completion()
                .map(|done| done.result.unwrap())
                .is_some()
        });
    }

    fn send(&mut self, tag: u64, len: usize) {
        self.near
            .send(self.peer, Tag(tag), self.near.buffer(len).unwrap())
            .unwrap();
    }
}

#[test]
fn counters_show_messages_bytes_protocol_and_transport() {
    for transport in [Transport::Tcp, Transport::Shm] {
        let mut pair = Pair::linked(Config::default().transports([transport]));
        pair.send(1, 100);
        pair.send(2, LARGE);
        pair.poll_until(|pair| pair.far.stats().in_use.unexpected_messages == 3);

        let sender = pair.near.peer_stats(pair.peer).unwrap();
        let sent = sender.traffic;
        assert_eq!(sender.transport, Some(transport));
        assert_eq!(
            (sent.messages_sent, sent.bytes_sent),
            (3, 100 + LARGE as u64)
        );
        assert_eq!((sent.rendezvous_sent, sent.dials, sent.links), (1, 1, 1));
        assert_eq!(pair.near.stats().traffic, sent);

        // The large message's data stays with its sender.
        let receiver = pair
            .far
            .peer_stats(pair.far.peers().next().unwrap())
            .unwrap();
        let received = receiver.traffic;
        assert_eq!(
            (received.messages_received, received.bytes_received),
            (3, sent.bytes_sent)
        );
        assert_eq!(
            (receiver.unexpected_messages, receiver.unexpected_bytes),
            (3, 100)
        );
        assert!(pair.near.stats().longest_turn > Duration::ZERO);
    }
}

#[test]
fn small_and_large_accesses_are_counted_once() {
    for transport in [Transport::Tcp, Transport::Shm] {
        let mut pair = Pair::linked(Config::default().transports([transport]));
        let region = pair
            .far
            .domain()
            .register(pair.far.buffer(LARGE).unwrap(), Rights::READ_WRITE)
            .unwrap();
        let (peer, start) = (pair.peer, region.remote().at(0));
        pair.run(Operation::put(peer, pair.near.buffer(8).unwrap(), start));
        pair.run(Operation::put(
            peer,
            pair.near.buffer(LARGE).unwrap(),
            start,
        ));
        pair.run(Operation::get(peer, pair.near.buffer(300).unwrap(), start));
        let traffic = pair.near.stats().traffic;
        assert_eq!(
            (traffic.rma_started, traffic.rma_bytes),
            (3, 308 + LARGE as u64)
        );
    }
}

#[test]
fn a_sender_held_back_by_its_receiver_counts_a_stall() {
    let mut pair = Pair::linked(Config::default().unexpected_headers(2));
    pair.send(1, 8);
    assert_eq!(
        pair.near.inject(pair.peer, Tag(2), b""),
        Err(Error::QueueFull)
    );
    assert_eq!(
        pair.near
            .peer_stats(pair.peer)
            .unwrap()
            .traffic
            .credit_stalls,
        1
    );
}

#[test]
fn the_dump_says_what_each_end_waits_for() {
    let mut pair = Pair::linked(Config::default().transports([Transport::Tcp]));
    let region = pair.far.domain().allocate(8, Rights::WRITE).unwrap();
    pair.far
        .receive(None, Tag(0x2b), pair.far.buffer(64).unwrap())
        .unwrap();
    pair.send(0x2a, LARGE);
    pair.poll_until(|pair| pair.far.stats().in_use.unexpected_messages == 2);
    pair.near
        .put(
            pair.peer,
            pair.near.buffer(8).unwrap(),
            region.remote().at(0),
        )
        .unwrap();
    pair.near.poll();

    let port = pair.far.address().sockets()[0].port();
    let origin = spinwire::log_origin();
    let on_host = format!(" on {}", origin.split(':').next().unwrap());
    let [near, far] = [pair.near.dump(), pair.far.dump()].map(|it| it.replace(&on_host, ""));
    for (dump, line) in [
        (
            &near,
            &*format!("peer 1 at [127.0.0.1] port {port}: linked over tcp"),
        ),
        (
            &near,
            "Send, peer 1, tag 0x2a, 1048576 bytes, context 0x0: waits for a matching receive",
        ),
        (
            &near,
            "Put, peer 1, 8 bytes, context 0x0: waits for an acknowledgement",
        ),
        (
            &far,
            "posted receives: 1\n  Receive, any peer, tag 0x2b, ignoring 0x0, 64 bytes",
        ),
        (
            &far,
            "from peer 1, tag 0x2a, 1048576 bytes, data with the sender",
        ),
    ] {
        assert!(dump.contains(line), "no {line:?} in:\n{dump}");
    }
}
