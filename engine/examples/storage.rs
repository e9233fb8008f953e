//! A storage server that pulls bulk data from firewalled clients, with deadlines.
//!
//! A client's call names an object, and exposes the memory that holds it. The server reads that memory
//! when it is ready, over the link that the client made, and replies with a checksum. One client runs out
//! of time while the server is slow: the server drops that work, and the others are not held up.
//!
//!     cargo run --example storage

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spinwire::calls::{Bytes, CallError, Client, Request, Server};
use spinwire::{Address, Config, Rights};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Objects = Arc<Mutex<HashMap<Bytes, Bytes>>>;

/// The request is the object's name, and the reply is the checksum of what was stored.
const WRITE: u32 = 1;
/// The same, but for a disk that never becomes ready.
const WRITE_TO_STUCK_DISK: u32 = 2;
const LARGEST_OBJECT: usize = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

async fn serve(server: Server, objects: Objects) {
    loop {
        tokio::spawn(handle(server.accept().await, objects.clone()));
    }
}

async fn handle(mut request: Request, objects: Objects) {
    match (request.method(), request.exposed_len()) {
        (WRITE, len @ ..=LARGEST_OBJECT) => match request.pull(0..len, PATIENCE).await {
            Ok(object) => {
                let (name, checksum) = (request.body().clone(), checksum(&object));
                objects.lock().unwrap().insert(name, object);
                request.reply(checksum);
            }
            Err(error) => request.refuse(error),
        },
        (WRITE, _) => request.refuse("the object is too large"),
        (WRITE_TO_STUCK_DISK, _) => request.cancelled().await,
        _ => request.refuse("there is no such method"),
    }
}

/// One client, which comes, writes its object and goes.
async fn write(server: Address, method: u32, number: usize, timeout: Duration) -> Result {
    let client = Client::open(loopback().firewalled(true))?;
    let region = client.domain().register(object(number), Rights::READ)?;
    let call = client.call(client.peer(&server)?, method, name(number));
    let stored = call.expose(&region).timeout(timeout).await?;
    assert_eq!(stored, checksum(&object(number)));
    Ok(())
}

fn loopback() -> Config {
    Config::default().listen(([127, 0, 0, 1], 0).into())
}

fn name(number: usize) -> Bytes {
    format!("object {number}").into()
}

fn object(number: usize) -> Vec<u8> {
    Vec::from_iter((0..number << 20).map(|offset| ((offset + number) % 251) as u8))
}

fn checksum(object: &[u8]) -> Vec<u8> {
    blake3::hash(object).as_bytes().to_vec()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let (server, objects) = (Server::open(loopback())?, Objects::default());
    tokio::spawn(serve(server.clone(), objects.clone()));

    let start = |method, number, timeout| {
        tokio::spawn(write(server.address().clone(), method, number, timeout))
    };
    let unlucky = start(WRITE_TO_STUCK_DISK, 4, Duration::from_millis(500));
    for client in [1, 2, 3].map(|number| start(WRITE, number, PATIENCE)) {
        client.await??;
    }
    let failure = unlucky.await?.expect_err("the disk is stuck");
    assert_eq!(failure.downcast_ref(), Some(&CallError::TimedOut));

    let expected = [1, 2, 3].map(|number| (name(number), object(number).into()));
    assert!(*objects.lock().unwrap() == HashMap::from(expected));
    assert_eq!(server.stats().traffic.dials, 0);
    println!("3 objects stored, one client timed out, and the server never dialled");
    Ok(())
}
