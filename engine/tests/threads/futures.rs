//! Awaiting operations.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use spinwire::{Error, Fate, Idle, InUse, Operation, Port, Tag};

use crate::{config, on_each_transport, pair};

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
