//! Zero-copy sends, from when the kernel takes their memory until it lets go.
//!
//! It says so on the socket's error queue, which any thread can read and which ends a watch. A ring
//! would tell only the thread that sent.

use std::mem;
use std::os::fd::AsRawFd;

use socket2::Socket;

use super::Tcp;
use super::driver::Token;
use crate::{OpId, ZeroCopy};

const SO_ZEROCOPY: i32 = 60;
const FROM_ZERO_COPY: u8 = 5;
const WAS_COPIED: u8 = 1;

/// A send that the kernel still holds.
#[derive(Debug)]
pub(super) struct Pinned {
    /// The kernel numbers each socket's zero-copy sends from zero.
    pub serial: u32,
    pub token: Token,
    pub op: OpId,
}

/// Without this the kernel would copy, and never say that it had let go. The option is read back,
/// since a sandbox may accept one that it lacks.
pub(super) fn enable(socket: &Socket) -> bool {
    let (fd, level) = (socket.as_raw_fd(), libc::SOL_SOCKET);
    let (on, mut now, mut len) = (1i32, 0i32, 4);
    // SAFETY: the values outlive the calls, and have that length.
    unsafe {
        libc::setsockopt(fd, level, SO_ZEROCOPY, (&raw const on).cast(), len);
        libc::getsockopt(fd, level, SO_ZEROCOPY, (&raw mut now).cast(), &mut len);
    }
    now == on
}

impl Tcp {
    /// Takes a connection's reports. Returns whether a send was let go.
    #[cold]
    pub(super) fn unpin(&mut self, slot: u32) -> bool {
        let Some(connection) = &mut self.connections[slot as usize] else {
            return false;
        };
        let before = self.pinned.len();
        let copied = take_reports(&connection.socket, connection.token, &mut self.pinned);
        connection.zero_copy &= !copied || self.zero_copy == ZeroCopy::Always;
        self.pinned.len() < before
    }

    /// The same for the sockets that were kept only to hear those. Returns whether any is left.
    pub(super) fn unpin_retired(&mut self) -> bool {
        self.retired.retain(|(token, socket)| {
            take_reports(socket, *token, &mut self.pinned);
            self.pinned.iter().any(|pinned| pinned.token == *token)
        });
        !self.retired.is_empty()
    }
}

/// Returns whether the kernel copied after all.
fn take_reports(socket: &Socket, token: Token, pinned: &mut Vec<Pinned>) -> bool {
    let mut copied = false;
    while pinned.iter().any(|send| send.token == token)
        && let Some(report) = next_report(socket)
    {
        if report.ee_origin == FROM_ZERO_COPY {
            let (first, last) = (report.ee_info, report.ee_data);
            let covers = |serial: u32| serial.wrapping_sub(first) <= last.wrapping_sub(first);
            pinned.retain(|send| send.token != token || !covers(send.serial));
            copied |= report.ee_code & WAS_COPIED != 0;
        }
    }
    copied
}

fn next_report(socket: &Socket) -> Option<libc::sock_extended_err> {
    let mut control = [0u64; 16];
    // SAFETY: all zeros is a valid `msghdr`, and the kernel writes only the control buffer. The
    // socket asks for no other control message, so the first holds the report.
    unsafe {
        let mut message: libc::msghdr = mem::zeroed();
        message.msg_control = control.as_mut_ptr().cast();
        message.msg_controllen = size_of_val(&control) as _;
        let flags = libc::MSG_ERRQUEUE | libc::MSG_DONTWAIT;
        let read = libc::recvmsg(socket.as_raw_fd(), &mut message, flags);
        let header = libc::CMSG_FIRSTHDR(&message);
        (read >= 0 && !header.is_null()).then(|| {
            libc::CMSG_DATA(header)
                .cast::<libc::sock_extended_err>()
                .read_unaligned()
        })
    }
}
