//! One question and its answer on one connection, between ends that share a key.
//!
//! The server greets with a version, its id and a nonce. The client and then the server each send a
//! proof of the key over that greeting, a length, and that much CBOR. The key itself never travels,
//! and a proof is good for one connection to one process.

use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket, Type};

pub type Key = [u8; 32];

const NAME: &[u8; 7] = b"spinspy";
pub const VERSION: u8 = 1;
type Greeting = [u8; 32];
const PROOF: usize = 32;
const HEADER: usize = PROOF + 4;
const LONGEST_BODY: usize = 256 << 20;
/// A client tries a process's next address after so long, and has so many connections at most.
const STAGGER: Duration = Duration::from_millis(60);
const MOST_CALLS: usize = 4096;
/// How long a server gives a client to take its answer.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);

/// Why a process gave no snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Silence {
    /// A signal or a debugger has stopped it.
    Stopped,
    /// Its host took the call, and it did not answer in time. A stopped process on another host does so.
    Mute,
    /// Its host did not answer.
    Unreachable,
    /// It has exited, or has closed its last endpoint.
    Gone,
    /// It runs another release of spinwire.
    OtherRelease,
}

pub fn encode(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("plain data, written to memory");
    bytes
}

/// It ignores what follows the value.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    ciborium::from_reader(bytes).map_err(|_| ErrorKind::InvalidData.into())
}

#[derive(Clone, Copy)]
enum Side {
    Client,
    Server,
}

fn proof(key: &Key, greeting: &Greeting, side: Side) -> blake3::Hash {
    blake3::keyed_hash(key, &[&greeting[..], &[side as u8]].concat())
}

fn frame(proof: blake3::Hash, body: &[u8]) -> Vec<u8> {
    [
        proof.as_bytes(),
        &(body.len() as u32).to_le_bytes()[..],
        body,
    ]
    .concat()
}

/// A connection that does not block, and what has come on it.
pub struct Connection {
    pub socket: Socket,
    input: Vec<u8>,
    /// What has yet to leave.
    output: Vec<u8>,
    greeting: Option<Greeting>,
}

impl Connection {
    fn new(socket: Socket) -> Connection {
        Connection {
            socket,
            input: Vec::new(),
            output: Vec::new(),
            greeting: None,
        }
    }

    /// Whether `len` bytes have come. It never reads past them.
    fn fill(&mut self, len: usize) -> io::Result<bool> {
        let missing = len.saturating_sub(self.input.len()) as u64;
        match (&self.socket).take(missing).read_to_end(&mut self.input) {
            Ok(_) if self.input.len() < len => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match (self.socket).send_with_flags(&self.output, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.output.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The body that `side` has sent, once it is whole. Nothing is read behind a wrong proof.
    fn read<T: DeserializeOwned>(&mut self, key: &Key, side: Side) -> io::Result<Option<T>> {
        let (Some(greeting), true) = (self.greeting, self.fill(HEADER)?) else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(std::array::from_fn(|at| self.input[PROOF + at])) as usize;
        if proof(key, &greeting, side) != self.input[..PROOF] || len > LONGEST_BODY {
            return Err(ErrorKind::PermissionDenied.into());
        }
        match self.fill(HEADER + len)? {
            true => Ok(Some(decode(&self.input[HEADER..])?)),
            false => Ok(None),
        }
    }

    pub fn events(&self) -> PollFd<'_> {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, !self.output.is_empty());
        PollFd::new(&self.socket, flags)
    }
}

/// The server's end.
impl Connection {
    pub fn greet(socket: Socket, id: u64) -> io::Result<Connection> {
        let mut greeting = [0; 32];
        getrandom::fill(&mut greeting)?;
        greeting[..16].copy_from_slice(&[&NAME[..], &[VERSION], &id.to_le_bytes()].concat());
        socket.set_nonblocking(true)?;
        let mut connection = Connection::new(socket);
        (connection.output, connection.greeting) = (greeting.into(), Some(greeting));
        connection.flush().map(|()| connection)
    }

    /// Answers the question if it has come. Returns whether it has.
    pub fn serve<Q: DeserializeOwned>(
        &mut self,
        key: &Key,
        answer: impl FnOnce(Q) -> Vec<u8>,
    ) -> io::Result<bool> {
        let Some((question, greeting)) = self.read(key, Side::Client)?.zip(self.greeting) else {
            return Ok(false);
        };
        self.output = frame(proof(key, &greeting, Side::Server), &answer(question));
        self.socket.set_nonblocking(false)?;
        self.socket.set_write_timeout(Some(WRITE_PATIENCE))?;
        self.flush().map(|()| true)
    }
}

/// A process to ask, and its addresses in the order to try them.
pub struct Target {
    pub id: u64,
    pub key: Key,
    pub addresses: Vec<SockAddr>,
}

struct Call<'a, A> {
    target: &'a Target,
    tried: usize,
    next_try: Instant,
    connections: Vec<Connection>,
    /// What the connections that have failed say.
    failure: Silence,
    answer: Option<A>,
}

impl<A: DeserializeOwned> Call<'_, A> {
    fn is_over(&self) -> bool {
        self.answer.is_some() || self.connections.is_empty() && !self.has_more()
    }

    fn has_more(&self) -> bool {
        self.tried < self.target.addresses.len()
    }

    fn wants_to_dial(&self) -> bool {
        let is_greeted = self.connections.iter().any(|it| it.greeting.is_some());
        self.answer.is_none() && self.has_more() && !is_greeted
    }

    fn dial(&mut self, now: Instant) {
        let address = &self.target.addresses[self.tried];
        (self.tried, self.next_try) = (self.tried + 1, now + STAGGER);
        let dialled = Socket::new(address.domain(), Type::STREAM.nonblocking(), None);
        match dialled.map(|socket| (socket.connect(address), socket)) {
            Ok((Err(error), _)) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                self.note(&error)
            }
            Ok((_, socket)) => self.connections.push(Connection::new(socket)),
            Err(error) => self.note(&error),
        }
    }

    fn note(&mut self, error: &io::Error) {
        use ErrorKind::*;
        self.failure = match error.kind() {
            _ if self.failure == Silence::OtherRelease => return,
            Unsupported => Silence::OtherRelease,
            ConnectionRefused | NotFound => Silence::Gone,
            // The listener's queue is full, or the process gave up on this caller.
            WouldBlock | UnexpectedEof | ConnectionReset | BrokenPipe => Silence::Mute,
            _ => return,
        };
    }

    fn advance(&mut self, at: usize, question: &[u8]) {
        let (connection, target) = (&mut self.connections[at], self.target);
        let mut step = || {
            if connection.greeting.is_none() {
                if !connection.fill(size_of::<Greeting>())? {
                    return Ok(None);
                }
                let greeting: Greeting = std::array::from_fn(|at| connection.input[at]);
                if !greeting.starts_with(NAME) || greeting[8..16] != target.id.to_le_bytes() {
                    return Err(ErrorKind::NotFound.into());
                } else if greeting[NAME.len()] != VERSION {
                    return Err(ErrorKind::Unsupported.into());
                }
                connection.input.clear();
                connection.greeting = Some(greeting);
                connection.output = frame(proof(&target.key, &greeting, Side::Client), question);
            }
            connection.flush()?;
            connection.read(&target.key, Side::Server)
        };
        match step() {
            Ok(None) => {}
            Ok(answer) => (self.answer, self.connections) = (answer, Vec::new()),
            Err(error) => {
                self.connections.remove(at);
                self.note(&error);
            }
        }
    }

    fn outcome(self) -> Result<A, Silence> {
        let was_taken = |it: &Connection| it.socket.peer_addr().is_ok();
        self.answer
            .ok_or(match self.connections.iter().any(was_taken) {
                true => Silence::Mute,
                false => self.failure,
            })
    }
}

/// Asks all the targets at once, so that none holds up another. Its patience may shrink meanwhile.
pub fn ask_all<A: DeserializeOwned>(
    targets: &[Target],
    question: &impl Serialize,
    patience: impl Fn() -> Duration,
) -> Vec<Result<A, Silence>> {
    let (question, began) = (encode(question), Instant::now());
    let mut calls = Vec::from_iter(targets.iter().map(|target| Call {
        target,
        tried: 0,
        next_try: began,
        connections: Vec::new(),
        failure: Silence::Unreachable,
        answer: None,
    }));
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let most = descriptors.map_or(MOST_CALLS, |it| (it as usize * 3 / 4).min(MOST_CALLS));
    loop {
        let (now, mut open) = (Instant::now(), 0);
        for call in &mut calls {
            while open < most
                && call.wants_to_dial()
                && (call.connections.is_empty() || call.next_try <= now)
            {
                call.dial(now);
            }
            open += call.connections.len();
        }
        let left = patience().saturating_sub(now - began);
        if calls.iter().all(Call::is_over) {
            break;
        }
        let places = calls.iter().enumerate();
        let places =
            places.flat_map(|(call, it)| (0..it.connections.len()).map(move |at| (call, at)));
        let places = Vec::from_iter(places);
        let events = places
            .iter()
            .map(|&(call, at)| calls[call].connections[at].events());
        let mut events = Vec::from_iter(events);
        let _ = poll(
            &mut events,
            Timespec::try_from(left.min(STAGGER)).ok().as_ref(),
        );
        let ready = places
            .iter()
            .zip(events)
            .filter(|it| !it.1.revents().is_empty());
        // Backwards, since a connection that fails is removed.
        for (call, at) in Vec::from_iter(ready.map(|it| *it.0)).into_iter().rev() {
            if calls[call].answer.is_none() {
                calls[call].advance(at, &question);
            }
        }
        // What had come by the deadline has now been read, however late this thread ran.
        if left.is_zero() {
            break;
        }
    }
    calls.into_iter().map(Call::outcome).collect()
}
