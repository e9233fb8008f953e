//! The listening socket, and what it does when the process has no descriptor for a caller.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

use super::sockets::{self, Options};
use crate::config::Settings;
use crate::types::errno;
use crate::wire::TURNED_AWAY;
use crate::{Cause, OpenError};

pub(super) enum Call {
    Caller(Socket, SocketAddr),
    /// That one came to nothing, and there may be more.
    Dropped,
    Nobody,
    /// Somebody waits, and there is no descriptor or memory to accept with.
    Starved,
}

pub(super) struct Listener {
    socket: Socket,
    pub address: SocketAddr,
    /// Given up for a moment to tell a caller that there is no room.
    reserve: Option<Socket>,
    /// Since when callers have been waiting for a descriptor, and how long they are left to.
    starved_since: Option<Instant>,
    patience: Duration,
    /// Whether it has no watch, and waits for the timer.
    paused: bool,
    shortages: u64,
}

impl Listener {
    pub fn open(settings: &Settings, options: &Options) -> Result<Listener, OpenError> {
        let (socket, address) = sockets::listen(settings, options)?;
        const ACTION: &str = "set up the listener";
        Ok(Listener {
            reserve: Some(socket.try_clone().map_err(OpenError::system(ACTION))?),
            socket,
            address,
            starved_since: None,
            patience: settings.connect_timeout,
            paused: false,
            shortages: 0,
        })
    }

    /// Readable when somebody calls.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Whether it has answered [`Call::Starved`] since this was last asked.
    pub fn take_pause(&mut self) -> bool {
        std::mem::take(&mut self.paused)
    }

    pub fn is_out_of_descriptors(&self) -> bool {
        self.socket.try_clone().is_err()
    }

    /// Frees the port, even where a forked child holds a copy of the socket.
    pub fn shut_down(&mut self) {
        self.paused = false;
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn accept(&self) -> Result<(Socket, SocketAddr), i32> {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let (socket, from) = self.socket.accept4(flags).map_err(|error| errno(&error))?;
        let mut from = from.as_socket().unwrap_or(self.address);
        from.set_ip(from.ip().to_canonical());
        Ok((socket, from))
    }

    pub fn next_call(&mut self) -> Call {
        let call = match self.accept() {
            Ok((socket, from)) => Call::Caller(socket, from),
            // The kernel looks for a descriptor before it looks for a caller.
            Err(errno @ (libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)) => {
                let mut waiting = [PollFd::new(&self.socket, PollFlags::IN)];
                if poll(&mut waiting, Some(&Timespec::default())) != Ok(0) {
                    let call = self.starve(errno);
                    self.paused = matches!(call, Call::Starved);
                    return call;
                }
                Call::Nobody
            }
            Err(libc::EAGAIN) => Call::Nobody,
            // Any other error belongs to that one caller.
            Err(_) => Call::Dropped,
        };
        self.starved_since = None;
        if self.reserve.is_none() {
            self.reserve = self.socket.try_clone().ok();
        }
        call
    }

    /// A caller that the kernel has answered waits for ever, so a lasting shortage must be told.
    fn starve(&mut self, errno: i32) -> Call {
        let since = *self.starved_since.get_or_insert_with(|| {
            self.shortages += 1;
            if self.shortages.is_power_of_two() {
                crate::log::warn!("callers must wait: {}", Cause::System(errno));
            }
            Instant::now()
        });
        if since.elapsed() < self.patience {
            return Call::Starved;
        }
        self.reserve = None;
        let told = self.accept().map(|(caller, _)| {
            // Unread input would turn the close into a reset.
            let _ = rustix::io::read(&caller, &mut [0; 2048]);
            let _ = caller.send_with_flags(&TURNED_AWAY, libc::MSG_NOSIGNAL);
        });
        self.reserve = self.socket.try_clone().ok();
        told.map_or(Call::Starved, |()| Call::Dropped)
    }
}
