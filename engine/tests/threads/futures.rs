//! Awaiting operations.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use spinwire::{Error, Fate, Idle, InUse, Operation, Pending, Port, Tag};

use crate::{Side, config, on_each_transport, pair};

/// The smallest executor there is: it polls again only when it is woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (
        pin!(future),
        Waker::from(Arc::new(Unpark(thread::current()))),
    );
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn threads_await_operations_on_one_port() {
    on_each_transport(|transport| {
        let [a, b] = &pair(config(transport, Idle::Sleep, 1));
        thread::scope(|scope| {
            for tag in (0..4).map(Tag) {
                scope.spawn(move || {
                    for n in 0..200 {
                        let message = a.port.pool().copy_of(&[tag.0 as u8, n]).unwrap();
                        let sent = a.port.start(Operation::send(a.peer, tag, message).silent());
                        let receive =
                            Operation::receive(b.peer, tag, b.port.pool().take(8).unwrap());
                        assert_eq!(block_on(b.port.start(receive)).bytes(), [tag.0 as u8, n]);
                        assert_eq!(block_on(sent).result, Ok(()));
                    }
                });
            }
        });
        assert_eq!(
            a.port.peer_stats(a.peer).unwrap().transport,
            Some(transport)
        );
    });
}

#[test]
fn dropping_a_future_cancels_its_operation() {
    on_each_transport(|transport| {
        let [a, mut b] = pair(config(transport, Idle::Sleep, 1));
        let buffer = |len| a.port.pool().take(len).unwrap();
        let until_nothing_is_left = || {
            let busy = |port: &Port| port.stats().unwrap().in_use != InUse::default();
            while busy(&a.port) || busy(&b.port) {
                thread::sleep(Duration::from_millis(1));
            }
        };
        for _ in 0..2000 {
            drop(b.port.start(Operation::receive(None, Tag(0), buffer(8))));
        }
        // A receive whose cancel had yet to reach the poller would take the message.
        until_nothing_is_left();
        let offered = a
            .port
            .start(Operation::send(a.peer, Tag(0), buffer(8 << 20)));
        while b.port.stats().unwrap().in_use.unexpected_messages == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        drop(offered);
        until_nothing_is_left();

        b.port
            .submit(Operation::receive(None, Tag(0), buffer(8)))
            .unwrap();
        let message = a.port.pool().copy_of(b"kept").unwrap();
        block_on(a.port.start(Operation::send(a.peer, Tag(0), message)))
            .result
            .unwrap();
        assert!(block_on(b.port.ready()));
        assert_eq!(b.port.next_completion().unwrap().bytes(), b"kept");
    });
}

#[test]
fn a_future_ends_when_cancelled_and_when_its_engine_closes() {
    on_each_transport(|transport| {
        let [a, _b] = pair(config(transport, Idle::Sleep, 1));
        let receive = || {
            a.port.start(Operation::receive(
                None,
                Tag(0),
                a.port.pool().take(8).unwrap(),
            ))
        };
        let (mut cancelled, before) = (receive(), receive());
        cancelled.cancel();
        assert_eq!(
            block_on(cancelled).result,
            Err(Error::Cancelled(Fate::NeverStarted))
        );
        drop(a.engine);
        for done in [before, receive()].map(block_on) {
            assert!(
                done.result == Err(Error::Closed) && done.buffer.is_some(),
                "{done:?}"
            );
        }
    });
}

const LENGTHS: [usize; 6] = [0, 8, 5000, 100_000, 600_000, 4 << 20];

fn message(number: u64) -> Vec<u8> {
    let mut bytes = vec![number as u8; LENGTHS[number as usize % LENGTHS.len()]];
    (bytes.iter_mut().step_by(4099).zip(0..)).for_each(|(byte, at): (_, usize)| *byte ^= at as u8);
    bytes
}

fn send(side: &Side, number: u64) -> Pending {
    let buffer = side.port.pool().copy_of(&message(number)).unwrap();
    (side.port).start(Operation::send(side.peer, Tag(number), buffer).data(number))
}

fn receive_any(port: &Port) -> Operation {
    Operation::receive(None, Tag(0), port.pool().take(4 << 20).unwrap()).ignore(!0)
}

fn expect(port: &Port, number: u64) {
    let done = block_on(port.start(receive_any(port)));
    assert_eq!((done.result, done.data), (Ok(()), Some(number)));
    assert!(done.bytes() == message(number), "message {number}");
}

#[test]
fn a_dropped_future_leaves_its_message_for_the_next() {
    on_each_transport(|transport| {
        let [a, b] = pair(config(transport, Idle::Sleep, 1));
        let sends = Vec::from_iter((0..60).map(|number| send(&a, number)));
        for number in 0..60 {
            // They are dropped before, during and after the transfer.
            for micros in [0, 50, 300, 5000].into_iter().take(1 + number as usize % 5) {
                let _receive = b.port.start(receive_any(&b.port));
                thread::sleep(Duration::from_micros(micros));
            }
            drop(b.port.start(Operation::claim(None, Tag(0)).ignore(!0)));
            expect(&b.port, number);
        }
        for send in sends {
            assert_eq!(block_on(send).result, Ok(()));
        }
        assert_eq!(b.port.stats().unwrap().in_use, InUse::default());
    });
}

#[test]
fn a_dropped_port_leaves_its_messages_for_another() {
    on_each_transport(|transport| {
        let [a, b] = pair(config(transport, Idle::Sleep, 1));
        for waits in [true, false] {
            let mut doomed = b.engine.port(0);
            let buffer = doomed.pool().take(5100).unwrap();
            let many = Operation::receive_many(None, Tag(0), buffer, 100).ignore(!0);
            doomed.submit(many).unwrap();
            for _ in 0..12 {
                doomed.submit(receive_any(&doomed)).unwrap();
            }
            let mut sends = Vec::from_iter((0..12).map(|number| send(&a, number)));
            assert!(doomed.wait(crate::PATIENCE));
            if waits {
                sends.drain(..).for_each(|it| block_on(it).result.unwrap());
            }
            drop(doomed);
            (0..12).for_each(|number| expect(&b.port, number));
            sends.drain(..).for_each(|it| block_on(it).result.unwrap());
        }
    });
}

#[test]
fn a_send_that_can_never_reach_its_receive_says_so() {
    const CAP: u64 = 50;
    on_each_transport(|transport| {
        let [a, b] = pair(config(transport, Idle::Sleep, 1).unexpected_headers(CAP as u32));
        let send = |tag: u64| {
            let message = a.port.pool().copy_of(&tag.to_le_bytes()).unwrap();
            a.port.start(Operation::send(a.peer, Tag(tag), message))
        };
        let receive = |tag| {
            let buffer = b.port.pool().take(8).unwrap();
            b.port.start(Operation::receive(b.peer, Tag(tag), buffer))
        };
        (0..CAP).for_each(|tag| block_on(send(tag)).result.unwrap());
        // A receiver that is only slow is waited for.
        let patient = send(CAP);
        thread::sleep(Duration::from_millis(2500));
        assert!(a.port.dump().unwrap().contains("sends wait until"));
        assert_eq!(block_on(receive(0)).bytes(), 0_u64.to_le_bytes());
        assert_eq!(block_on(patient).result, Ok(()));

        let awaited = receive(99);
        assert_eq!(block_on(send(99)).result, Err(Error::PeerFull));
        assert_eq!(block_on(receive(1)).bytes(), 1_u64.to_le_bytes());
        while block_on(send(99)).result == Err(Error::PeerFull) {}
        assert_eq!(block_on(awaited).bytes(), 99_u64.to_le_bytes());
    });
}

#[test]
fn a_dropped_future_for_many_messages_leaves_its_buffer_with_the_pieces() {
    on_each_transport(|transport| {
        let [a, mut b] = pair(config(transport, Idle::Sleep, 1));
        let buffer = b.port.pool().take(1000).unwrap();
        let many = (b.port).start(Operation::receive_many(None, Tag(0), buffer, 100));
        let message = a.port.pool().copy_of(b"kept").unwrap();
        let send = a.port.start(Operation::send(a.peer, Tag(0), message));
        block_on(send).result.unwrap();
        let piece = crate::success(&mut b.port);
        drop(many);
        let buffer = crate::next(&mut b.port).buffer.unwrap();
        assert_eq!(&buffer[piece.offset..][..piece.len], b"kept");
    });
}
