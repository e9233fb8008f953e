use std::io::Write;
use std::net::TcpListener;
use std::process::Command;
use std::thread;
use std::time::Duration;

use spinwire::{Endpoint, InUse, Transport};

use crate::{SPINWIRE, complaint, loopback, output, watched};

fn ping(address: impl ToString) -> Command {
    let mut command = watched(SPINWIRE);
    command
        .args(["ping", &address.to_string(), "--timeout", "30s"])
        .env("SPINWIRE_BIND", "127.0.0.1");
    command
}

/// Polls `endpoint` while `client` runs.
fn serving<T: Send>(endpoint: &mut Endpoint, client: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let client = scope.spawn(client);
        while !client.is_finished() {
            if !endpoint.poll() {
                endpoint.sleep(Some(Duration::from_millis(5)));
            }
        }
        client.join().unwrap()
    })
}

#[test]
fn a_live_endpoint_is_reached_and_its_application_sees_nothing() {
    let mut endpoint = Endpoint::open(loopback().key("sesame")).unwrap();
    let address = endpoint.address().clone();
    let by_token = serving(&mut endpoint, || output(&mut ping(&address)));
    assert!(
        by_token.contains("transport   ok  shm\nround trip  ok"),
        "{by_token}"
    );

    let mut by_key = ping(address.sockets()[0]);
    by_key
        .env("SPINWIRE_KEY", "sesame")
        .env("SPINWIRE_TRANSPORTS", "tcp");
    let by_key = serving(&mut endpoint, || output(&mut by_key));
    assert!(
        by_key.contains("transport   ok  tcp\nround trip  ok"),
        "{by_key}"
    );

    assert!(endpoint.next_completion().is_none());
    assert_eq!(endpoint.stats().in_use, InUse::default());
}

#[test]
fn the_log_names_the_transport_and_sums_up_at_close() {
    let mut endpoint = Endpoint::open(loopback()).unwrap();
    let mut command = ping(endpoint.address());
    command
        .env("SPINWIRE_LOG", "INFO")
        .env("SPINWIRE_TRANSPORTS", "tcp");
    let log =
        String::from_utf8(serving(&mut endpoint, || command.output().unwrap()).stderr).unwrap();
    assert!(
        log.contains("linked over tcp") && log.contains("rma_started=6 "),
        "{log}"
    );
    assert!(
        !log.contains(&endpoint.address().to_string()),
        "the token is in the log"
    );
}

#[test]
fn a_refusal_by_the_endpoint_names_its_step() {
    let mut endpoint =
        Endpoint::open(loopback().key("sesame").transports([Transport::Tcp])).unwrap();
    let address = endpoint.address().clone();
    let mut wrong_key = ping(address.sockets()[0]);
    let message = serving(&mut endpoint, || {
        complaint(wrong_key.env("SPINWIRE_KEY", "barley"))
    });
    assert!(message.contains("key failed"), "{message}");

    let message = serving(&mut endpoint, || {
        complaint(ping(&address).env("SPINWIRE_TRANSPORTS", "shm"))
    });
    assert!(message.contains("transport failed"), "{message}");
}

#[test]
fn an_address_that_leads_nowhere_names_its_step() {
    assert!(complaint(&mut ping("spinwire:cut")).contains("address failed"));
    let firewalled = Endpoint::open(loopback().firewalled(true)).unwrap();
    assert!(complaint(&mut ping(firewalled.address())).contains("address failed"));

    // Nothing listens in a new network namespace.
    let refused = complaint(watched(crate::ISOLATED).args([SPINWIRE, "ping", "127.0.0.1:7000"]));
    assert!(
        refused.contains("connect failed: the connection was refused"),
        "{refused}"
    );
}

#[test]
fn a_listener_that_does_not_say_hello_names_its_step() {
    let unpolled = Endpoint::open(loopback()).unwrap();
    let mut command = watched(SPINWIRE);
    command.args(["ping", "--timeout", "1s", &unpolled.address().to_string()]);
    let message = complaint(command.env("SPINWIRE_BIND", "127.0.0.1"));
    assert!(message.contains("hello failed: no answer"), "{message}");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let web_server = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket
            .write_all(&b"HTTP/1.1 400 Bad Request\r\n".repeat(8))
            .unwrap();
        socket
    });
    let message = complaint(&mut ping(address));
    assert!(
        message.contains("hello failed: what listens there is not spinwire"),
        "{message}"
    );
    web_server.join().unwrap();
}
