//! Ports.

use std::thread;
use std::time::{Duration, Instant};

use spinwire::{
    Engine, Error, Event, Fate, Idle, Kind, Memory, OpId, Operation, Peer, Port, Rights, Tag,
};

use crate::{PATIENCE, POLICIES, config, next, on_each_transport, pair, success};

fn send(port: &mut Port, peer: Peer, tag: u64, bytes: &[u8]) -> OpId {
    port.submit(Operation::send(
        peer,
        Tag(tag),
        port.pool().copy_of(bytes).unwrap(),
    ))
    .unwrap()
}

fn receive(port: &mut Port, peer: Peer, tag: u64, len: usize) -> OpId {
    port.submit(Operation::receive(
        peer,
        Tag(tag),
        port.pool().take(len).unwrap(),
    ))
    .unwrap()
}

#[test]
fn threads_share_a_poller_and_each_reaps_its_own_in_order() {
    // More than the rings hold, so that both directions overflow.
    const COUNT: u64 = 3000;
    on_each_transport(|transport| {
        for idle in POLICIES {
            let [a, b] = pair(config(transport, idle, 1));
            thread::scope(|scope| {
                for tag in 0..3 {
                    let (mut from, mut to) = (a.engine.port(0), b.engine.port(0));
                    scope.spawn(move || {
                        let ids = Vec::from_iter(
                            (0..COUNT).map(|n| send(&mut from, a.peer, tag, &n.to_le_bytes())),
                        );
                        ids.into_iter()
                            .for_each(|id| assert_eq!(success(&mut from).op, id));
                    });
                    scope.spawn(move || {
                        for n in 0..COUNT {
                            let buffer = to.pool().take(8).unwrap();
                            to.submit(Operation::receive(b.peer, Tag(tag), buffer).context(n))
                                .unwrap();
                        }
                        for n in 0..COUNT {
                            let done = success(&mut to);
                            assert_eq!(
                                (done.context, done.tag, done.bytes()),
                                (n, Tag(tag), &n.to_le_bytes()[..])
                            );
                        }
                    });
                }
            });
            assert_eq!(
                a.port.peer_stats(a.peer).unwrap().transport,
                Some(transport)
            );
        }
    });
}

#[test]
fn no_wake_up_is_lost_around_the_moment_of_falling_asleep() {
    on_each_transport(|transport| {
        let [mut a, mut b] = pair(config(transport, Idle::Sleep, 1));
        for round in 0..1500_u64 {
            receive(&mut b.port, b.peer, 0, 8);
            let pause = Instant::now() + Duration::from_micros(round % 150);
            while Instant::now() < pause {}
            send(&mut a.port, a.peer, 0, &round.to_le_bytes());
            assert_eq!(success(&mut b.port).bytes(), round.to_le_bytes());
            success(&mut a.port);
        }
    });
}

#[test]
fn operations_wait_in_order_at_the_header_cap_and_receives_pass_them() {
    on_each_transport(|transport| {
        let [mut a, mut b] = pair(config(transport, Idle::Sleep, 1).unexpected_headers(4));
        for side in [&mut a, &mut b] {
            for n in 0..100 {
                let buffer = side.port.pool().copy_of(&[n]).unwrap();
                side.port
                    .submit(Operation::send(side.peer, Tag(0), buffer).silent())
                    .unwrap();
            }
        }
        let cancelled = send(&mut a.port, a.peer, 0, b"cancelled");
        let late = Operation::send(a.peer, Tag(0), a.port.pool().copy_of(b"late").unwrap());
        a.port
            .submit(late.deadline(Instant::now() + Duration::from_millis(20)))
            .unwrap();
        a.port.cancel(cancelled);
        let mut ends = [(); 2].map(|()| next(&mut a.port));
        ends.sort_by_key(|done| done.op);
        assert_eq!(ends[0].result, Err(Error::Cancelled(Fate::NeverStarted)));
        assert_eq!(ends[1].result, Err(Error::TimedOut(Fate::NeverStarted)));
        assert_eq!(ends[0].buffer.as_deref(), Some(&b"cancelled"[..]));

        for n in 0..100 {
            for side in [&mut a, &mut b] {
                receive(&mut side.port, side.peer, 0, 8);
                assert_eq!(success(&mut side.port).bytes(), [n]);
            }
        }
    });
}

#[test]
fn a_full_port_gives_the_buffer_back_and_silent_successes_make_room() {
    on_each_transport(|transport| {
        let [mut a, mut b] = pair(config(transport, Idle::Sleep, 1).queue_depth(4));
        let posted = Vec::from_iter((0..4).map(|_| receive(&mut a.port, a.peer, 0, 8)));
        let extra = Operation::send(a.peer, Tag(0), a.port.pool().copy_of(b"mine").unwrap());
        let rejected = a.port.submit(extra).unwrap_err();
        assert_eq!(rejected.error, Error::QueueFull);
        assert_eq!(&rejected.into_buffer().unwrap()[..], b"mine");
        for op in posted {
            a.port.cancel(op);
            assert_eq!(
                next(&mut a.port).result,
                Err(Error::Cancelled(Fate::NeverStarted))
            );
        }
        for n in 0..20 {
            let buffer = a.port.pool().copy_of(&[n]).unwrap();
            a.port
                .submit(Operation::send(a.peer, Tag(0), buffer).silent())
                .unwrap();
            receive(&mut b.port, b.peer, 0, 8);
            assert_eq!(success(&mut b.port).bytes(), [n]);
        }
        assert!(a.port.next_completion().is_none());
    });
}

#[test]
fn injected_memory_is_free_when_submit_returns() {
    on_each_transport(|transport| {
        let [mut a, mut b] = pair(config(transport, Idle::Sleep, 1));
        let mut bytes = *b"before";
        // SAFETY: an injected operation needs its memory only until submission returns.
        let memory = unsafe { Memory::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        a.port
            .submit(Operation::send(a.peer, Tag(0), memory).inject())
            .unwrap();
        std::hint::black_box(&mut bytes).fill(0);
        receive(&mut b.port, b.peer, 0, 8);
        assert_eq!(success(&mut b.port).bytes(), b"before");
    });
}

#[test]
fn pieces_and_remote_puts_reach_a_port_through_any_poller() {
    on_each_transport(|transport| {
        let engine = Engine::start(config(transport, Idle::Sleep, 2)).unwrap();
        let (mut from, mut to) = (engine.port(0), engine.port(1));
        let peer = from.peer(to.address()).unwrap();
        let region = engine.domain().allocate(64, Rights::READ_WRITE).unwrap();
        let put = Operation::put(
            peer,
            from.pool().copy_of(b"put").unwrap(),
            region.remote().at(8),
        );
        from.submit(put.data(5)).unwrap();
        let (arrived, mut bytes) = (success(&mut to), [0; 3]);
        region.read(8, &mut bytes).unwrap();
        assert_eq!(
            (arrived.kind, arrived.data, &bytes),
            (Kind::RemotePut, Some(5), b"put")
        );

        let many = Operation::receive_many(None, Tag(0), to.pool().take(16).unwrap(), 8);
        let op = to.submit(many.context(77)).unwrap();
        send(&mut from, peer, 0, b"01234567");
        send(&mut from, peer, 0, b"89abcdef");
        let ends = [(); 3].map(|()| success(&mut to));
        assert!(
            ends.iter().all(|done| done.context == 77 && done.op == op),
            "{ends:?}"
        );
        assert_eq!(
            ends.each_ref().map(|done| done.kind),
            [Kind::Piece, Kind::Piece, Kind::ReceiveMany]
        );
        assert_eq!(ends[2].buffer.as_deref(), Some(&b"0123456789abcdef"[..]));
    });
}

#[test]
fn a_dropped_port_takes_no_message_and_its_sends_go_on() {
    on_each_transport(|transport| {
        let [a, mut b] = pair(config(transport, Idle::Sleep, 1));
        receive(&mut b.engine.port(0), b.peer, 0, 1 << 20);
        b.port.stats().unwrap();
        send(&mut a.engine.port(0), a.peer, 0, &[7; 1 << 20]);
        receive(&mut b.port, b.peer, 0, 1 << 20);
        assert!(success(&mut b.port).bytes() == [7; 1 << 20]);
    });
}

#[test]
fn close_delivers_what_was_accepted_and_ends_the_rest() {
    on_each_transport(|transport| {
        let [mut a, mut b] = pair(config(transport, Idle::Sleep, 1));
        let lengths = [8, 1 << 20, 8];
        for len in lengths {
            b.port
                .submit(Operation::receive(
                    None,
                    Tag(0),
                    b.port.pool().take(len).unwrap(),
                ))
                .unwrap();
            send(&mut a.port, a.peer, 0, &vec![9; len]);
        }
        let unmatched = receive(&mut a.port, a.peer, 1, 8);
        a.engine.close(Instant::now() + PATIENCE).unwrap();

        let mut arrived = lengths.map(|_| success(&mut b.port));
        arrived.sort_by_key(|done| done.op);
        assert!(
            arrived
                .iter()
                .zip(lengths)
                .all(|(done, len)| done.bytes() == vec![9; len])
        );
        assert!(b.port.wait(PATIENCE));
        let event = b.port.next_event();
        assert!(matches!(event, Some(Event::PeerClosed { peer, .. }) if peer == b.peer));

        for _ in 0..4 {
            let done = next(&mut a.port);
            assert_eq!(
                done.result,
                if done.op == unmatched {
                    Err(Error::Closed)
                } else {
                    Ok(())
                }
            );
            assert!(done.buffer.is_some());
        }
        while a.port.wait(2 * PATIENCE) {
            assert!(a.port.next_event().is_some());
        }
        assert_eq!(
            a.port.submit(Operation::flush(a.peer)).unwrap_err().error,
            Error::Closed
        );
        assert_eq!(a.port.stats().unwrap_err(), Error::Closed);
    });
}

#[test]
fn events_that_nobody_takes_hold_nothing_back() {
    on_each_transport(|transport| {
        let config = config(transport, Idle::Sleep, 1);
        let engine = Engine::start(config.clone().queue_depth(8)).unwrap();
        let (_deaf, mut port) = (engine.port(0), engine.port(0));
        for client in 0..100_u8 {
            let mut endpoint = spinwire::Endpoint::open(config.clone()).unwrap();
            let server = endpoint.peer(port.address()).unwrap();
            endpoint.inject(server, Tag(1), &[client]).unwrap();
            endpoint.close(Instant::now() + PATIENCE).unwrap();
            let receive = Operation::receive(None, Tag(1), port.pool().take(1).unwrap());
            port.submit(receive).unwrap();
            assert_eq!(success(&mut port).bytes(), [client]);
        }
    });
}

#[test]
fn an_event_that_is_left_does_not_end_every_wait() {
    on_each_transport(|transport| {
        let mut server = Engine::start(config(transport, Idle::Sleep, 1))
            .map(|it| (it.port(0), it))
            .unwrap();
        let port = &mut server.0;
        let address = port.address().clone();
        let visit = || {
            let client = Engine::start(config(transport, Idle::Sleep, 1)).unwrap();
            let mut port = client.port(0);
            let peer = port.peer(&address).unwrap();
            send(&mut port, peer, 1, b"hello");
            success(&mut port);
            client.close(Instant::now() + PATIENCE).unwrap();
        };
        for _ in 0..2 {
            visit();
            assert!(port.wait(PATIENCE), "a new event is news");
            assert!(!port.wait(Duration::from_millis(20)));
        }
        assert!(port.next_event().is_some());
        assert!(
            port.wait(Duration::ZERO),
            "one that takes events hears of the rest"
        );
        assert!(port.next_event().is_some());
        assert!(!port.wait(Duration::ZERO));
    });
}

#[test]
fn a_large_inject_completes_with_no_receive() {
    const LEN: usize = 1 << 20;
    on_each_transport(|transport| {
        let [mut a, mut b] = pair(config(transport, Idle::Sleep, 1));
        let mut bytes = vec![7; LEN];
        // SAFETY: an inject reads its memory only until its submission returns.
        let memory = unsafe { Memory::from_raw(bytes.as_mut_ptr(), LEN) };
        a.port
            .submit(Operation::send(a.peer, Tag(1), memory).inject())
            .unwrap();
        bytes.fill(0);
        assert!(success(&mut a.port).buffer.is_none());
        receive(&mut b.port, b.peer, 1, LEN);
        assert!(success(&mut b.port).bytes() == vec![7; LEN]);
    });
}

#[test]
fn handles_of_another_port_name_nothing() {
    on_each_transport(|transport| {
        let engine = Engine::start(config(transport, Idle::Sleep, 2)).unwrap();
        let [mut first, mut second] = [0, 1].map(|poller| engine.port(poller));
        let to_second = first.peer(second.address()).unwrap();
        let to_first = second.peer(first.address()).unwrap();
        let foreign = receive(&mut first, to_second, 1, 8);
        receive(&mut second, to_first, 1, 8);
        second.cancel(foreign);
        send(&mut second, to_second, 1, b"astray");
        assert_eq!(next(&mut second).result, Err(Error::StaleHandle));
        send(&mut first, to_second, 1, b"right");
        assert_eq!(success(&mut second).bytes(), b"right");
    });
}

#[test]
fn a_dropped_engine_delivers_an_inject_that_has_completed() {
    on_each_transport(|transport| {
        let [mut a, mut b] = pair(config(transport, Idle::Sleep, 1));
        let mut bytes = Vec::from_iter((0..1 << 20).map(|at| (at % 251) as u8));
        // SAFETY: an inject reads it only during the submission.
        let memory = unsafe { Memory::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        a.port
            .submit(Operation::send(a.peer, Tag(1), memory).inject())
            .unwrap();
        success(&mut a.port);
        drop(a);
        receive(&mut b.port, b.peer, 1, bytes.len());
        assert!(success(&mut b.port).bytes() == bytes);
    });
}

#[test]
fn news_of_a_put_waits_for_a_port() {
    on_each_transport(|transport| {
        let [mut a, b] = pair(config(transport, Idle::Sleep, 1));
        let region = (b.engine.domain().allocate(64, Rights::READ_WRITE)).unwrap();
        let mut put = |data| {
            let bytes = a.port.pool().copy_of(b"put").unwrap();
            let put = Operation::put(a.peer, bytes, region.remote().at(0));
            a.port.submit(put.data(data)).unwrap();
            success(&mut a.port);
        };
        put(1);
        drop(b.port);
        put(2);
        let mut next = b.engine.port(0);
        assert_eq!(
            [(); 2].map(|()| success(&mut next).data),
            [Some(1), Some(2)]
        );
    });
}
