//! Outgoing connections, until the kernel at the other end has answered.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::driver::{Interest, Token};
use super::sockets::{self, cause_of};
use super::{Phase, Tcp};
use crate::api::errno;
use crate::protocol::Core;
use crate::protocol::wire::LinkId;
use crate::{Cause, Transport};

/// How long a first call waits for an answer. Each later one waits half as long again.
const FIRST_WAIT: Duration = Duration::from_millis(150);

#[derive(Debug)]
pub(super) struct Connecting {
    token: Token,
    to: SocketAddr,
    since: Instant,
    wait: Duration,
}

impl Tcp {
    pub fn dial(&mut self, to: SocketAddr) -> Result<LinkId, Cause> {
        let socket =
            sockets::connect(to, &self.options).map_err(|error| cause_of(errno(&error), true))?;
        let link = self.add(socket, to, Phase::Connecting);
        let added = self.connections[link.slot as usize].iter();
        self.connecting.extend(added.map(|connection| Connecting {
            token: connection.token,
            to,
            since: Instant::now(),
            wait: FIRST_WAIT,
        }));
        self.start_timer();
        self.submit_watches();
        Ok(link)
    }

    /// A connecting socket's watch has ended.
    pub(super) fn finish_connecting(&mut self, slot: u32, core: &mut Core) {
        let Some(connection) = &mut self.connections[slot as usize] else {
            return;
        };
        let socket = &connection.socket;
        match (socket.take_error().unwrap_or_else(Some), socket.peer_addr()) {
            (Some(error), _) => self.lose(slot, cause_of(errno(&error), true)),
            (None, Err(_)) => {
                (self.driver).watch(connection.token, socket.as_fd(), Interest::Write)
            }
            // A call to a free local port can be given that very port, and then answers itself.
            (None, Ok(peer)) if socket.local_addr().is_ok_and(|own| own == peer) => {
                self.lose(slot, Cause::Refused)
            }
            (None, Ok(_)) => {
                connection.phase = Phase::Handshake;
                self.reading.push_back(slot);
                self.sending.push_back(slot);
                core.connected(LinkId {
                    slot,
                    transport: Transport::Tcp,
                });
            }
        }
    }

    /// Replaces the calls that have gone unanswered, and returns whether any is left.
    ///
    /// A full backlog drops calls. The kernel would repeat them all in step, a second apart, and so
    /// let in only one backlog's worth each time.
    pub(super) fn redial(&mut self, now: Instant) -> bool {
        self.connecting.retain_mut(|call| {
            let connection = self.connections[call.token.slot as usize].as_mut();
            let Some(connection) = connection
                .filter(|found| found.token == call.token && found.phase == Phase::Connecting)
            else {
                return false;
            };
            if now >= call.since + call.wait
                && sockets::is_calling(&connection.socket)
                && let Ok(socket) = sockets::connect(call.to, &self.options)
            {
                self.driver.forget(call.token, connection.socket.as_fd());
                sockets::reset(&connection.socket);
                call.token.generation = call.token.generation.wrapping_add(1);
                (call.since, call.wait) = (now, call.wait * 3 / 2);
                (connection.socket, connection.token) = (socket, call.token);
                (self.driver).watch(call.token, connection.socket.as_fd(), Interest::Write);
            }
            true
        });
        !self.connecting.is_empty()
    }
}
