//! A storage server that pulls bulk data from firewalled clients, with deadlines.
//!
//! A client sends a short request that names its memory. The server reads that memory when it is
//! ready, over the link that the client made, and replies with a checksum. One client hangs after
//! its request: the server gives up on it at the deadline, and the others are not held up.
//!
//!     cargo run --example storage

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use spinwire::{Address, Completion, Config, Endpoint, Error, Event, Kind, Operation, Peer};
use spinwire::{RemoteRegion, Rights, Tag};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A request holds the client's region, with the object's length as side data.
const WRITE: Tag = Tag(1);
/// A reply holds the checksum of what was stored, or nothing if the write failed.
const REPLY: Tag = Tag(2);
const LARGEST_OBJECT: u64 = 64 << 20;
const PULL_LIMIT: Duration = Duration::from_secs(2);
const CLIENTS: usize = 4;

struct Server {
    endpoint: Endpoint,
    objects: Vec<Vec<u8>>,
    /// Told of each pull that times out, so that the hung client can come back.
    timeouts: mpsc::Sender<()>,
}

impl Server {
    /// Runs until this many clients have come and gone.
    fn serve(&mut self, mut clients: usize) -> Result {
        self.endpoint
            .receive(None, WRITE, self.endpoint.buffer(RemoteRegion::LEN)?)?;
        while clients > 0 {
            if !self.endpoint.poll() {
                self.endpoint.sleep(None);
            }
            while let Some(done) = self.endpoint.next_completion() {
                match done.kind {
                    Kind::Receive => self.start_pull(done)?,
                    Kind::Get => self.end_pull(done),
                    _ => {}
                }
            }
            while let Some(Event::PeerClosed { peer, .. } | Event::PeerDown { peer, .. }) =
                self.endpoint.next_event()
            {
                self.endpoint.forget(peer)?;
                clients -= 1;
            }
        }
        Ok(())
    }

    fn start_pull(&mut self, request: Completion) -> Result {
        self.endpoint
            .receive(None, WRITE, self.endpoint.buffer(RemoteRegion::LEN)?)?;
        let Some(client) = request.peer else {
            return Ok(());
        };
        let (Ok(()), Ok(region), Some(len @ ..=LARGEST_OBJECT)) =
            (request.result, request.bytes().try_into(), request.data)
        else {
            self.reply(client, &[]);
            return Ok(());
        };
        let from = RemoteRegion::from_bytes(region).at(0);
        let pull = Operation::get(client, self.endpoint.buffer(len as usize)?, from);
        if self
            .endpoint
            .submit(pull.deadline(Instant::now() + PULL_LIMIT))
            .is_err()
        {
            self.reply(client, &[]);
        }
        Ok(())
    }

    fn end_pull(&mut self, pull: Completion) {
        let Some(client) = pull.peer else { return };
        match pull.result {
            Ok(()) => {
                println!("{client}: stored {} bytes", pull.len);
                self.objects.push(pull.bytes().to_vec());
                self.reply(client, blake3::hash(pull.bytes()).as_bytes());
            }
            Err(error) => {
                println!("{client}: {error}");
                self.reply(client, &[]);
                if matches!(error, Error::TimedOut(_)) {
                    let _ = self.timeouts.send(());
                }
            }
        }
    }

    /// A client that has gone cannot be dialled, and must not stop the server.
    fn reply(&mut self, client: Peer, checksum: &[u8]) {
        if let Err(error) = self.endpoint.inject(client, REPLY, checksum) {
            println!("{client}: no reply: {error}");
        }
    }
}

fn wait(endpoint: &mut Endpoint) -> Result<Completion> {
    loop {
        if let Some(done) = endpoint.next_completion() {
            done.result?;
            return Ok(done);
        }
        if !endpoint.poll() {
            endpoint.sleep(None);
        }
    }
}

/// Returns whether the server stored the object. `meanwhile` runs once the request has left.
fn write(server: &Address, object: &[u8], meanwhile: impl FnOnce()) -> Result<bool> {
    let mut endpoint = Endpoint::open(loopback()?.firewalled(true))?;
    let server = endpoint.peer(server)?;
    let pool = endpoint.domain().pool().clone();
    let region = endpoint
        .domain()
        .register(pool.copy_of(object)?, Rights::READ)?;

    let request = Operation::send(server, WRITE, pool.copy_of(&region.remote().to_bytes())?);
    endpoint.submit(request.data(object.len() as u64))?;
    wait(&mut endpoint)?;
    meanwhile();

    endpoint.receive(server, REPLY, pool.take(blake3::OUT_LEN)?)?;
    let stored = wait(&mut endpoint)?.bytes() == blake3::hash(object).as_bytes();
    endpoint.close(Instant::now() + PULL_LIMIT)?;
    Ok(stored)
}

fn loopback() -> Result<Config> {
    Ok(Config::default().listen("127.0.0.1:0".parse()?))
}

fn object(client: usize) -> Vec<u8> {
    (0..(client + 1) << 20)
        .map(|offset| ((offset + client) % 251) as u8)
        .collect()
}

fn main() -> Result {
    let (timeouts, timed_out) = mpsc::channel();
    let mut server = Server {
        endpoint: Endpoint::open(loopback()?)?,
        objects: Vec::new(),
        timeouts,
    };

    let address = server.endpoint.address().clone();
    let healthy = Vec::from_iter((1..CLIENTS).map(|client| {
        let address = address.clone();
        thread::spawn(move || write(&address, &object(client), || {}))
    }));
    let hung =
        thread::spawn(move || write(&address, &object(0), || timed_out.recv().unwrap_or(())));
    server.serve(CLIENTS)?;

    assert!(!hung.join().expect("the client panicked")?);
    for client in healthy {
        assert!(client.join().expect("the client panicked")?);
    }
    server.objects.sort_by_key(Vec::len);
    assert!(server.objects.iter().cloned().eq((1..CLIENTS).map(object)));
    assert_eq!(server.endpoint.stats().traffic.dials, 0);
    println!(
        "{} objects stored, one client timed out, and the server never dialled",
        server.objects.len()
    );
    Ok(())
}
