//! An endpoint with a helper thread.

use std::thread;
use std::time::Duration;

use spinwire::{Endpoint, Idle, Kind, Peer, SharedEndpoint, Tag, Transport};

use crate::{PATIENCE, config, on_each_transport};

/// Two endpoints, and the second as the first knows it.
fn pair(transport: Transport) -> (SharedEndpoint, SharedEndpoint, Peer) {
    let open = |()| Endpoint::open(config(transport, Idle::Sleep, 1)).unwrap();
    let [a, b] = [(); 2].map(open).map(|it| SharedEndpoint::new(it).unwrap());
    let peer = a.lock().peer(b.lock().address()).unwrap();
    (a, b, peer)
}

fn post_receive(shared: &SharedEndpoint, len: usize) {
    let mut endpoint = shared.lock();
    let buffer = endpoint.buffer(len).unwrap();
    endpoint.receive(None, Tag(0), buffer).unwrap();
}

#[test]
fn messages_arrive_though_neither_application_polls() {
    on_each_transport(|transport| {
        let (a, b, peer) = pair(transport);
        // The pauses find the helper looking, about to sleep, and asleep.
        for (round, len) in (0..24).zip([8, 8, 1 << 20].into_iter().cycle()) {
            post_receive(&b, len);
            thread::sleep(Duration::from_millis(u64::from(round) % 12));
            a.lock().inject(peer, Tag(0), &vec![round; len]).unwrap();
            assert!(b.wait(PATIENCE));
            assert!(b.lock().next_completion().unwrap().bytes() == vec![round; len]);
        }
        assert_eq!(
            a.lock().peer_stats(peer).unwrap().transport,
            Some(transport)
        );
        assert!(!b.wait(Duration::from_millis(1)));
    });
}

#[test]
fn a_waiting_thread_hears_of_what_another_thread_completed() {
    on_each_transport(|transport| {
        let (a, _b, _) = pair(transport);
        let mut endpoint = a.lock();
        let buffer = endpoint.buffer(8).unwrap();
        let posted = endpoint.receive(None, Tag(0), buffer).unwrap();
        drop(endpoint);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| a.wait(2 * PATIENCE));
            thread::sleep(Duration::from_millis(20));
            assert!(a.lock().cancel(posted));
            assert!(waiter.join().unwrap());
        });
        assert_eq!(a.lock().next_completion().unwrap().kind, Kind::Receive);
    });
}
