//! Engines, ports, futures and idle policies, on real threads and transports.

mod calls;
mod engine;
mod futures;
mod guarded;
mod logging;
mod port;
mod stats;
mod traits;
mod values;
mod waiting;

use std::net::Ipv4Addr;
use std::sync::mpsc;
use std::time::Duration;

use spinwire::{Completion, Config, Engine, Idle, Peer, Poller, Port, Transport};

const PATIENCE: Duration = Duration::from_secs(60);
const POLICIES: [Idle; 3] = [Idle::Spin, Idle::Yield, Idle::Sleep];

fn config(transport: Transport, idle: Idle, pollers: usize) -> Config {
    let pollers = Poller::auto().count(pollers).idle(idle);
    Config::default()
        .bind(Ipv4Addr::LOCALHOST.into())
        .transports([transport])
        .poller(pollers)
}

/// Runs `test` on each transport, and fails if it hangs.
fn on_each_transport(test: fn(Transport)) {
    for transport in [Transport::Tcp, Transport::Shm] {
        let (running, ended) = mpsc::channel::<()>();
        let thread = std::thread::spawn(move || {
            let _running = running;
            test(transport);
        });
        assert_ne!(
            ended.recv_timeout(PATIENCE),
            Err(mpsc::RecvTimeoutError::Timeout),
            "stuck on {transport}"
        );
        assert!(thread.join().is_ok(), "failed on {transport}");
    }
}

/// An engine of one poller, and a port that knows the other engine.
struct Side {
    engine: Engine,
    port: Port,
    peer: Peer,
}

fn pair(config: Config) -> [Side; 2] {
    let engines = [(); 2].map(|()| Engine::start(config.clone()).unwrap());
    let mut addresses = Vec::from_iter(
        engines
            .iter()
            .map(|engine| engine.port(0).address().clone()),
    );
    engines.map(|engine| {
        let port = engine.port(0);
        let peer = port.peer(&addresses.pop().unwrap()).unwrap();
        Side { engine, port, peer }
    })
}

fn next(port: &mut Port) -> Completion {
    loop {
        assert!(port.wait(PATIENCE));
        match port.next_completion() {
            Some(done) => return done,
            None => drop(port.next_event()),
        }
    }
}

fn success(port: &mut Port) -> Completion {
    let done = next(port);
    assert_eq!(done.result, Ok(()), "{done:?}");
    done
}
