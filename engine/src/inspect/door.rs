//! How a process is found and asked, with nothing that could outlive it.
//!
//! Its notice is a file in memory, and its socket a file that has been unlinked. Both are reached only
//! through `/proc/PID/fd`, which the kernel opens to the same user alone, in any network namespace.
//! The notice has the key. A process of a job that may span hosts also listens on TCP.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::channel::{Connection, Key, Target, VERSION, encode};
use super::{Ask, Card, Farewell, locked};
use crate::bell::Bell;
use crate::process::{host, spawn_unsignalled};

pub const NOTICE: &str = "inspect-spinwire";
const BACKLOG: i32 = 4096;
/// How long a caller has for its question, if others wait for its place.
const GRACE: Duration = Duration::from_millis(100);
/// And if none do.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// For a lookout's `Snapshot`.
    Look(Ask),
    /// For the `Member`s of the job.
    Roster,
    /// These two are for a muster.
    Join(Box<Member>),
    Leave(Box<Farewell>),
}

/// Where a process listens for other hosts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contact {
    pub id: u64,
    pub host: String,
    pub sockets: Vec<SocketAddr>,
}

impl Contact {
    pub fn target(&self, key: Key) -> Target {
        let port = self.sockets.first().filter(|_| self.host == host());
        let loopback = port.map(|it| SocketAddr::from((Ipv4Addr::LOCALHOST, it.port())));
        let sockets = loopback.into_iter().chain(self.sockets.iter().copied());
        Target {
            id: self.id,
            key,
            addresses: sockets.map(SockAddr::from).collect(),
        }
    }
}

/// A process of a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Member {
    pub card: Card,
    pub sockets: Vec<SocketAddr>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notice {
    pub version: u8,
    pub card: Card,
    pub key: Key,
    /// The descriptor that leads to its socket.
    pub socket: i32,
    /// Who has the roster, unless it has that itself.
    pub muster: Option<Contact>,
}

pub struct Door {
    notice: Mutex<Notice>,
    file: File,
    local: Socket,
    _path: OwnedFd,
    network: OnceLock<Socket>,
    bell: Bell,
    is_shut: AtomicBool,
}

impl Door {
    pub fn new(mut notice: Notice) -> io::Result<Door> {
        let mut name = [0; 16];
        getrandom::fill(&mut name)?;
        let name = format!(".spinwire-{}", data_encoding::HEXLOWER.encode(&name));
        let local = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        let bind_in = |folder: &str| {
            let path = format!("{folder}/{name}");
            local.bind(&SockAddr::unix(&path)?)?;
            let held = rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            fs::remove_file(&path).and(held.map_err(io::Error::from))
        };
        // A container may have only one of the two.
        let path = bind_in("/dev/shm").or_else(|_| bind_in("/tmp"))?;
        local.listen(BACKLOG)?;
        (notice.version, notice.socket) = (VERSION, path.as_raw_fd());
        Ok(Door {
            notice: Mutex::new(notice),
            file: memfd_create(NOTICE, MemfdFlags::CLOEXEC)?.into(),
            local,
            _path: path,
            network: OnceLock::new(),
            bell: Bell::new()?,
            is_shut: AtomicBool::new(false),
        })
    }

    pub fn notice(&self) -> Notice {
        locked(&self.notice).clone()
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut.load(SeqCst)
    }

    /// Changes the notice, and shows it. A reader ignores what an older one has left behind its end.
    pub fn post(&self, change: impl FnOnce(&mut Notice)) {
        let mut notice = locked(&self.notice);
        change(&mut notice);
        let text = encode(&*notice);
        if let Err(error) = self.file.write_all_at(&text, 0) {
            crate::log::info!("spinwire why will not find this process: {error}");
        }
    }

    /// Listens for other hosts, which know this one by `ips`. Returns where.
    pub fn listen(&self, bind: Option<IpAddr>, ips: &[IpAddr]) -> io::Result<Vec<SocketAddr>> {
        let ip = bind.unwrap_or(match ips.iter().any(IpAddr::is_ipv6) {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        });
        let address = SockAddr::from(SocketAddr::new(ip, 0));
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        if ip.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address)?;
        socket.listen(BACKLOG)?;
        let bound = self.network.get_or_init(|| socket).local_addr()?;
        self.bell.ring();
        let port = bound.as_socket().map_or(0, |it| it.port());
        Ok(ips.iter().map(|&ip| SocketAddr::new(ip, port)).collect())
    }

    /// Starts the thread that does `first`, and then answers up to `most` callers at a time.
    pub fn staff(
        self: &Arc<Door>,
        most: usize,
        first: impl FnOnce() + Send + 'static,
        answer: impl FnMut(Question) -> Vec<u8> + Send + 'static,
    ) -> io::Result<Staff> {
        let door = self.clone();
        let run = move || {
            first();
            door.serve(most, answer);
        };
        Ok(Staff {
            thread: Some(spawn_unsignalled("spinwire-look", run)?),
            door: self.clone(),
        })
    }

    /// Each listener has `most` places, so that strangers on the network cannot keep out the user here.
    fn serve(&self, most: usize, mut answer: impl FnMut(Question) -> Vec<u8>) {
        let mut queues: [Vec<(Connection, Instant)>; 2] = Default::default();
        while !self.is_shut() {
            let listeners = [Some(&self.local), self.network.get()];
            let mut events = vec![PollFd::new(&self.bell, PollFlags::IN)];
            for (listener, callers) in listeners.iter().zip(&queues) {
                let open = listener.filter(|_| callers.len() < most);
                events.extend(open.map(|it| PollFd::new(it, PollFlags::IN)));
                events.extend(callers.iter().map(|it| it.0.events()));
            }
            let has_callers = queues.iter().any(|it| !it.is_empty());
            let timeout = Timespec::try_from(GRACE).ok().filter(|_| has_callers);
            if poll(&mut events, timeout.as_ref()).is_err() {
                thread::sleep(GRACE);
            }
            self.bell.silence();
            let (id, key) = {
                let notice = locked(&self.notice);
                (notice.card.id, notice.key)
            };
            for (listener, callers) in listeners.into_iter().zip(&mut queues) {
                let patience = if callers.len() < most {
                    PATIENCE
                } else {
                    GRACE
                };
                callers.retain_mut(|(caller, since)| {
                    matches!(caller.serve(&key, &mut answer), Ok(false))
                        && since.elapsed() < patience
                });
                while let Some(listener) = listener.filter(|_| callers.len() < most) {
                    match listener.accept() {
                        Ok((socket, _)) => {
                            let greeted = Connection::greet(socket, id);
                            callers.extend(greeted.map(|it| (it, Instant::now())));
                        }
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                        // With no descriptor to spare, the listener stays readable.
                        Err(_) => {
                            thread::sleep(GRACE);
                            break;
                        }
                    }
                }
            }
        }
    }
}

/// A door's thread, which ends when this is dropped.
pub struct Staff {
    pub door: Arc<Door>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Drop for Staff {
    fn drop(&mut self) {
        self.door.is_shut.store(true, SeqCst);
        self.door.bell.ring();
        let _ = self.thread.take().map(thread::JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpStream;

    use super::super::channel::{Silence, ask_all};
    use super::*;

    #[test]
    fn only_a_caller_with_the_key_is_answered_and_bad_callers_hold_up_nobody() {
        let (key, loopback) = ([7; 32], IpAddr::from(Ipv4Addr::LOCALHOST));
        let door = Arc::new(
            Door::new(Notice {
                key,
                ..Notice::default()
            })
            .unwrap(),
        );
        let sockets = door.listen(Some(loopback), &[loopback]).unwrap();
        let staff = door.staff(2, || {}, |_| encode("the roster"));
        let ask = |id, key| {
            let (host, sockets) = (String::new(), sockets.clone());
            let targets = [Contact { id, host, sockets }.target(key)];
            ask_all::<String>(&targets, &Question::Roster, || Duration::from_secs(60)).remove(0)
        };
        let mut idlers = [(); 5].map(|()| TcpStream::connect(sockets[0]).unwrap());
        idlers[0].write_all(&[0xff; 100]).unwrap();
        assert_eq!(ask(0, key).as_deref(), Ok("the roster"));
        assert_eq!(ask(0, [8; 32]), Err(Silence::Mute));
        assert_eq!(
            ask(1, key),
            Err(Silence::Gone),
            "another process has its port"
        );
        drop((staff, door));
        assert_eq!(ask(0, key), Err(Silence::Gone));
    }
}
