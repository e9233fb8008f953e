//! Request and reply from tokio tasks, while pinned pollers do the I/O.
//!
//!     cargo run --example tokio

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use spinwire::{Config, Engine, Error, Idle, Operation, Peer, Port, Tag};

const REQUEST: Tag = Tag(u64::MAX);
const CLIENTS: u64 = 32;

/// Answers each request with its bytes reversed, under the tag that its side data names.
async fn serve(port: Port) -> Result<(), Error> {
    loop {
        let receive = Operation::receive(None, REQUEST, port.pool().take(256)?);
        let request = port.run(receive).await?;
        if let (Some(client), Some(tag), Some(mut buffer)) =
            (request.peer, request.data, request.buffer)
        {
            buffer.reverse();
            port.run(Operation::send(client, Tag(tag), buffer)).await?;
        }
    }
}

async fn call(port: Arc<Port>, server: Peer, id: u64, text: String) -> Result<Vec<u8>, Error> {
    // An operation starts at the call, so this receive is posted before the request leaves.
    let reply = port.run(Operation::receive(server, Tag(id), port.pool().take(256)?));
    let request = Operation::send(server, REQUEST, port.pool().copy_of(text.as_bytes())?);
    port.run(request.data(id)).await?;
    reply.await?.into_vec()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let defaults = Config::default()
        .bind(Ipv4Addr::LOCALHOST.into())
        .idle(Idle::Sleep);
    let config = Config::default().or(defaults);
    let (near, far) = (Engine::start(config.clone())?, Engine::start(config)?);
    let (port, server_port) = (Arc::new(near.port(0)), far.port(0));
    let server = port.peer(server_port.address())?;
    tokio::spawn(serve(server_port));

    // Nothing answers this. The timeout drops the future, which cancels the receive; otherwise it
    // would take the reply to call 0 below.
    let unanswered = port.start(Operation::receive(server, Tag(0), port.pool().take(256)?));
    assert!(
        tokio::time::timeout(Duration::from_millis(10), unanswered)
            .await
            .is_err()
    );

    let text = |id| format!("call {id}");
    let calls = Vec::from_iter(
        (0..CLIENTS).map(|id| tokio::spawn(call(port.clone(), server, id, text(id)))),
    );
    for (id, call) in (0..).zip(calls) {
        assert_eq!(call.await??, Vec::from_iter(text(id).bytes().rev()));
    }
    println!("{CLIENTS} calls were answered correctly");
    Ok(())
}
