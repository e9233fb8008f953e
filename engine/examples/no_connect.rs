//! No-connect: a server never dials a firewalled client, and uses the link that the client makes.
//!
//!     cargo run --example no_connect

mod common;

use common::{Result, open, run};
use spinwire::{Config, Error, Operation, Rights, Tag};

fn main() -> Result {
    let mut server = open(Config::default())?;
    let mut client = open(Config::default().firewalled(true))?;
    let secret = client.domain().pool().copy_of(b"behind the firewall")?;
    let region = client.domain().register(secret, Rights::READ)?;

    // The client's address says that it is firewalled, so with no link the get fails at once.
    let to_client = server.peer(client.address())?;
    let rejected = server
        .get(
            to_client,
            server.buffer(region.len())?,
            region.remote().at(0),
        )
        .unwrap_err();
    assert_eq!(rejected.error, Error::NotConnected);
    println!("before the client calls: {rejected}");

    let to_server = client.peer(server.address())?;
    client.inject(to_server, Tag(1), b"hello")?;
    let hello = Operation::receive(to_client, Tag(1), server.buffer(5)?);
    run(&mut server, hello, &mut client)?.result?;

    // The same operation now goes back along the client's link.
    let got = run(&mut server, rejected.operation, &mut client)?;
    got.result?;
    assert_eq!(got.bytes(), b"behind the firewall");
    assert_eq!(server.stats().traffic.dials, 0);
    println!("after: read {} bytes, with no dial", got.len);
    Ok(())
}
