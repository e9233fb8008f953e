//! Waiting for one operation, for a set, and for an event.

use std::time::{Duration, Instant};

use spinwire::{Endpoint, Error, Event, Fate, Idle, Operation, Pending, Tag, block_on};

use super::{PATIENCE, config, on_each_transport, pair};

#[test]
fn an_endpoint_keeps_the_completions_that_a_wait_passes_over() {
    on_each_transport(|transport| {
        let [near, _] = pair(config(transport, Idle::Sleep, 1));
        let mut far = Endpoint::open(config(transport, Idle::Sleep, 1)).unwrap();
        let peer = near.port.peer(far.address()).unwrap();
        let receive = |tag| Operation::receive(None, Tag(tag), vec![0u64]);
        let ops = [0, 1, 2, 3, 4, 5].map(|tag| far.submit(receive(tag)).unwrap());
        let send = |tag| near.port.start(Operation::send(peer, Tag(tag), vec![tag]));
        let sends = [0, 1, 2, 3, 4].map(send);

        let done = far.wait_all([ops[4], ops[2]], PATIENCE).unwrap();
        let got = done.into_iter().map(|it| it.into_vec::<u64>().unwrap()[0]);
        assert!(got.eq([4, 2]));
        assert_eq!(far.wait_for(ops[1], PATIENCE).unwrap().tag, Tag(1));
        let brief = Duration::from_millis(5);
        assert_eq!(far.wait_for(ops[1], brief).err(), Some(Error::StaleHandle));
        let late = far.wait_for(ops[5], brief).err();
        assert_eq!(late, Some(Error::TimedOut(Fate::NeverStarted)));

        assert!(!far.prepare_to_sleep());
        let rest = std::iter::from_fn(|| far.next_completion());
        assert!(rest.map(|it| it.op).eq([ops[0], ops[3]]));
        assert_eq!(far.stats().in_use.operations, 0);
        block_on(Pending::all(sends)).unwrap();
    });
}

#[test]
fn one_failure_ends_a_set() {
    on_each_transport(|transport| {
        let [near, far] = pair(config(transport, Idle::Sleep, 1));
        let receive = |tag| Operation::receive(near.peer, Tag(tag), vec![0u8; 1]);
        let set = Pending::all([1, 2].map(|tag| near.port.start(receive(tag))));
        let too_long = || Operation::send(far.peer, Tag(2), vec![0u8; 2]);
        block_on(far.port.run(too_long())).unwrap();
        assert_eq!(block_on(set).err(), Some(Error::Truncated));
        assert_eq!(near.port.stats().unwrap().in_use.operations, 0);

        block_on(far.port.run(too_long())).unwrap();
        let failure = block_on(near.port.run(receive(2))).err();
        assert_eq!(failure, Some(Error::Truncated));
    });
}

#[test]
fn threads_that_share_a_port_wait_for_its_events() {
    on_each_transport(|transport| {
        let [near, far] = pair(config(transport, Idle::Sleep, 1));
        let hello = Operation::send(near.peer, Tag(1), vec![1u8]);
        block_on(near.port.run(hello)).unwrap();
        let (port, (tell, heard)) = (&near.port, std::sync::mpsc::channel());
        std::thread::scope(|threads| {
            for tell in [tell.clone(), tell] {
                threads.spawn(move || tell.send(block_on(port.event())));
            }
            far.engine.close(Instant::now() + PATIENCE).unwrap();
            let first = heard.recv().unwrap();
            assert!(matches!(first, Some(Event::PeerClosed { peer, .. }) if peer == near.peer));
            near.engine.close(Instant::now() + PATIENCE).unwrap();
            assert_eq!(heard.recv(), Ok(None));
        });
    });
}
