//! Passing a segment's descriptor over a Unix socket, to a process that /proc does not let open it.
//!
//! The sockets have abstract names, which leave no file behind and need only a common network namespace.
//! Anyone there can connect, so each end makes sure that the other is of its own user.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::{Domain, SockAddr, Socket, Type};

/// How a namespace shows every user that it has no id for.
const UNMAPPED_USER: u32 = 65534;

pub(super) fn address(kind: &str, id: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0spinwire-{kind}-{id:016x}"))
}

pub(super) fn listen(address: &SockAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, kind, None)?;
    socket.bind(address)?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket)
}

/// The id here of the process at the other end, or zero if it has none. It must be this user's.
pub(super) fn peer_process(socket: &Socket) -> io::Result<u32> {
    let (pid, uid, gid) = (0, UNMAPPED_USER, 0);
    let (mut peer, mut len) = (libc::ucred { pid, uid, gid }, size_of::<libc::ucred>() as _);
    let (fd, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `len` bytes. If it fails, the user stays unmapped.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &raw mut len) };
    match peer.uid != UNMAPPED_USER && peer.uid == rustix::process::geteuid().as_raw() {
        true => Ok(peer.pid as u32),
        false => Err(io::Error::other("it is another user's process")),
    }
}

pub(super) fn send(socket: &Socket, cookie: u64, file: &File) -> io::Result<()> {
    let (files, cookie) = ([file.as_fd()], cookie.to_le_bytes());
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &[IoSlice::new(&cookie)], &mut control, flags)?;
    Ok(())
}

/// Takes a file that has been sent already.
pub(super) fn receive(socket: &Socket, cookie: u64) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut said) = (RecvAncillaryBuffer::new(&mut space), [0; 8]);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut said)],
        &mut control,
        flags,
    )?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let file = file.filter(|_| said == cookie.to_le_bytes());
    (file.map(File::from)).ok_or_else(|| io::Error::other("its segment did not arrive"))
}

/// A place where a peer can leave a segment, without either side waiting for the other.
#[derive(Debug)]
pub(crate) struct Mailbox {
    listener: Socket,
    id: u64,
}

impl Mailbox {
    pub fn open() -> io::Result<Mailbox> {
        let id = getrandom::u64()?;
        let listener = listen(&address("mailbox", id)?, Type::STREAM.nonblocking())?;
        Ok(Mailbox { listener, id })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// Leaves a segment in a peer's mailbox, and returns that [peer's id](peer_process).
    pub fn post(id: u64, cookie: u64, file: &File) -> io::Result<u32> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.connect(&address("mailbox", id)?)?;
        let pid = peer_process(&socket)?;
        send(&socket, cookie, file).map(|()| pid)
    }

    /// The segment with that cookie, and the id of the peer that left it.
    pub fn take(self, cookie: u64) -> io::Result<(File, u32)> {
        // No more can then join the queue, so the search ends.
        let _ = self.listener.shutdown(std::net::Shutdown::Read);
        loop {
            let (socket, _) = self.listener.accept()?;
            if let Ok(left) =
                peer_process(&socket).and_then(|pid| Ok((receive(&socket, cookie)?, pid)))
            {
                return Ok(left);
            }
        }
    }
}

#[test]
fn a_mailbox_gives_only_the_segment_asked_for() {
    use super::Segment;
    let [(_, _, other), (segment, name, file)] = [0, 1].map(|_| Segment::create(4096).unwrap());
    let mailbox = Mailbox::open().unwrap();
    Mailbox::post(mailbox.id(), !name.cookie, &other).unwrap();
    Mailbox::post(mailbox.id(), name.cookie, &file).unwrap();
    let (taken, pid) = mailbox.take(name.cookie).unwrap();
    let order = std::sync::atomic::Ordering::Relaxed;
    segment.word(0).store(7, order);
    assert_eq!(Segment::map(&taken).unwrap().word(0).load(order), 7);
    assert_eq!(pid, std::process::id());
    assert!(Mailbox::open().unwrap().take(name.cookie).is_err());
}
