//! Pinned threads.

use std::net::TcpListener;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use spinwire::{Endpoint, Engine, Idle, Operation, Tag, Transport, Worker};

use crate::{POLICIES, config, on_each_transport};

fn allowed_cpus() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU)
        .filter(|cpu| set.is_set(*cpu))
        .collect()
}

#[test]
fn each_poller_is_pinned_where_it_was_placed() {
    let (before, config) = (allowed_cpus(), config(Transport::Tcp, Idle::Sleep, 2));
    let placed = Vec::from_iter(config.placements().unwrap().iter().map(|it| vec![it.cpu]));
    assert_eq!(Engine::run(config, |_| allowed_cpus()).unwrap(), placed);
    assert_eq!(allowed_cpus(), before);
}

/// Passes a counter round the ring of pollers, each adding one.
fn relay(worker: &mut Worker<'_>, laps: usize, transport: Transport) {
    let (index, pollers) = (worker.index, worker.addresses.len());
    let right = worker
        .endpoint
        .peer(&worker.addresses[(index + 1) % pollers])
        .unwrap();
    for count in (index..laps * pollers).step_by(pollers) {
        if count > 0 {
            let buffer = worker.pool.take(8).unwrap();
            worker
                .endpoint
                .submit(Operation::receive(None, Tag(0), buffer))
                .unwrap();
            assert_eq!(worker.wait().bytes(), count.to_le_bytes());
        }
        if count + 1 < laps * pollers {
            let buffer = worker.pool.copy_of(&(count + 1).to_le_bytes()).unwrap();
            worker
                .endpoint
                .submit(Operation::send(right, Tag(0), buffer))
                .unwrap();
            worker.wait().result.unwrap();
            if count < pollers {
                assert_eq!(
                    worker.endpoint.peer_stats(right).unwrap().transport,
                    Some(transport)
                );
            }
        }
    }
}

#[test]
fn eight_pollers_on_two_cpus_are_never_stuck() {
    on_each_transport(|transport| {
        let mut two = CpuSet::new();
        allowed_cpus()
            .into_iter()
            .take(2)
            .for_each(|cpu| two.set(cpu));
        sched_setaffinity(None, &two).unwrap();
        for idle in POLICIES {
            // A spinning poller gives way only when its time slice ends.
            let laps = if idle == Idle::Spin { 2 } else { 10 };
            let ran = Engine::run(config(transport, idle, 8), |worker| {
                relay(worker, laps, transport)
            });
            assert_eq!(ran.unwrap().len(), 8);
        }
    });
}

#[test]
fn a_poller_that_cannot_open_stops_the_others() {
    on_each_transport(|transport| {
        let socket = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let one_port_for_two = config(transport, Idle::Sleep, 2).listen(socket);
        let error = Engine::run(one_port_for_two.clone(), |_| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("port"), "{error}");
        assert!(Engine::start(one_port_for_two).is_err());
    });
}

#[test]
#[should_panic = "from the closure"]
fn a_panic_in_the_closure_reaches_the_caller() {
    let config = config(Transport::Tcp, Idle::Sleep, 2);
    drop(Engine::run(config, |worker| {
        assert!(worker.index == 0, "from the closure")
    }));
}

#[test]
fn a_send_that_closing_drops_fails_the_run() {
    on_each_transport(|transport| {
        let config = config(transport, Idle::Sleep, 1);
        // One never answers, and the other says goodbye with no receive for a large message.
        let deaf = Endpoint::open(config.clone()).unwrap();
        let idle = Engine::start(config.clone()).unwrap();
        for (address, len) in [(deaf.address(), 8), (idle.port(0).address(), 4 << 20)] {
            let ran = Engine::run(config.clone(), |worker| {
                let peer = worker.endpoint.peer(address).unwrap();
                let buffer = worker.pool.copy_of(&vec![1; len]).unwrap();
                worker.endpoint.send(peer, Tag(1), buffer).unwrap();
            });
            let message = ran.unwrap_err().to_string();
            assert!(message.contains("poller 0 closed"), "{message}");
        }
    });
}
