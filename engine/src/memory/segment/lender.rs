//! A thread that hands this process's segments to peers that know their names and cannot open them.
//!
//! It runs only while an endpoint has had a peer in another container. Being a thread, it answers while the
//! process computes, as /proc does.

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::process;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, SockAddr, Socket, Type};

use super::passing::{self, peer_process};
use super::{SegmentName, maker};
use crate::process::{Global, spawn_unsignalled};

/// How long either end waits for the other, which is slow only if it has been stopped.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long the thread rests when the process has no descriptor to accept with.
const REST: Duration = Duration::from_millis(10);

struct Lender {
    listener: Arc<Socket>,
    thread: JoinHandle<()>,
    users: usize,
}

static LENDER: Global<Option<Lender>> = Global::new();

/// Process ids repeat between containers, and a forked child has its parent's half of the cookie.
fn address(pid: u32, maker: u32) -> io::Result<SockAddr> {
    passing::address("lender", u64::from(pid) << 32 | u64::from(maker))
}

/// Keeps the thread running.
#[derive(Debug)]
pub(crate) struct Lending {
    process: u32,
}

impl Lending {
    pub fn begin() -> io::Result<Lending> {
        let process = process::id();
        match &mut *LENDER.lock() {
            Some(running) => running.users += 1,
            none => *none = Some(Lender::start(process)?),
        }
        Ok(Lending { process })
    }
}

impl Drop for Lending {
    fn drop(&mut self) {
        if self.process != process::id() {
            return;
        }
        let mut lender = LENDER.lock();
        lender.iter_mut().for_each(|it| it.users -= 1);
        if let Some(last) = lender.take_if(|it| it.users == 0) {
            let _ = last.listener.shutdown(Shutdown::Both);
            let _ = last.thread.join();
        }
    }
}

impl Lender {
    fn start(process: u32) -> io::Result<Lender> {
        let listener = Arc::new(passing::listen(&address(process, maker()?)?, Type::STREAM)?);
        let own = listener.clone();
        let thread = spawn_unsignalled("spinwire-lender", move || serve(&own))?;
        Ok(Lender {
            listener,
            thread,
            users: 1,
        })
    }
}

fn serve(listener: &Socket) {
    loop {
        match listener.accept() {
            Ok((borrower, _)) => drop(lend(&borrower)),
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return,
            // Without a descriptor to spare, `accept` does not get as far as seeing a shutdown.
            Err(_) if is_shut_down(listener) => return,
            Err(_) => thread::sleep(REST),
        }
    }
}

fn is_shut_down(listener: &Socket) -> bool {
    let mut watched = [PollFd::new(listener, PollFlags::RDHUP)];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}

fn await_bytes(socket: &Socket) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        match poll(&mut [PollFd::new(socket, PollFlags::IN)], left.as_ref()) {
            Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
            Err(rustix::io::Errno::INTR) => {}
            other => return Ok(other.map(drop)?),
        }
    }
}

fn lend(mut borrower: &Socket) -> io::Result<()> {
    peer_process(borrower)?;
    await_bytes(borrower)?;
    let mut words = [[0; 8]; 2];
    if borrower.read(words.as_flattened_mut())? == size_of_val(&words) {
        let name = SegmentName::from_words(words.map(u64::from_le_bytes));
        passing::send(borrower, name.cookie, &name.open_own()?)?;
    }
    Ok(())
}

/// Asks a segment's maker for it.
pub(super) fn borrow(name: SegmentName) -> io::Result<File> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&address(name.pid, (name.cookie >> 32) as u32)?)?;
    peer_process(&socket)?;
    let words = name.to_words().map(u64::to_le_bytes);
    socket.send_with_flags(words.as_flattened(), libc::MSG_NOSIGNAL)?;
    await_bytes(&socket)?;
    passing::receive(&socket, name.cookie)
}

#[test]
fn only_a_segment_with_its_right_name_is_lent() {
    let (_segment, name, _file) = super::Segment::create(8192).unwrap();
    let _lending = Lending::begin().unwrap();
    assert_eq!(borrow(name).unwrap().metadata().unwrap().len(), 8192);
    let cookie = name.cookie ^ 1;
    assert!(borrow(SegmentName { cookie, ..name }).is_err());
    assert!(borrow(SegmentName { fd: 0, ..name }).is_err());
}
