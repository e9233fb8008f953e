//! Outgoing connections, until the kernel at the other end has taken their hello.
//!
//! A full backlog drops a call either at once, or after answering it, when it already looks
//! connected from here. The kernel would repeat all such calls in step, and so let in only one
//! backlog's worth each time. They are made anew instead, at random times.

use std::mem;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::driver::{Interest, Token};
use super::sockets::{self, Health, cause_of};
use super::{Phase, Tcp};
use crate::types::errno;
use crate::wire::LaneId;
use crate::wire::Sink;
use crate::{Cause, Transport};

/// How long a first call waits for an answer. Each later one waits half as long again.
const FIRST_WAIT: Duration = Duration::from_millis(150);
const LONGEST_WAIT: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub(super) struct Connecting {
    token: Token,
    to: SocketAddr,
    since: Instant,
    wait: Duration,
    answered: Option<Answered>,
}

/// What a call keeps from its first answer on. The protocol no longer times it then.
#[derive(Debug)]
struct Answered {
    hello: Vec<u8>,
    at: Instant,
}

impl Tcp {
    pub fn dial(&mut self, to: SocketAddr) -> Result<LaneId, Cause> {
        let socket =
            sockets::connect(to, &self.options).map_err(|error| cause_of(errno(&error), true))?;
        let lane = self.add(socket, Phase::Connecting);
        let added = self.connections[lane.slot as usize].iter();
        self.connecting.extend(added.map(|connection| Connecting {
            token: connection.token,
            to,
            since: Instant::now(),
            wait: FIRST_WAIT,
            answered: None,
        }));
        self.start_timer();
        Ok(lane)
    }

    /// A connecting socket's watch has ended.
    pub(super) fn finish_connecting(&mut self, slot: u32, sink: &mut impl Sink) {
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
                let mut calls = self.connecting.iter_mut();
                if let Some(call) = calls.find(|call| call.token == connection.token) {
                    call.answered.get_or_insert_with(|| Answered {
                        hello: connection.outbox.stage[..connection.outbox.filled()].to_vec(),
                        at: Instant::now(),
                    });
                }
                connection.reading = true;
                self.reading.push_back(slot);
                self.sending.push_back(slot);
                sink.connected(LaneId::new(slot, Transport::Tcp));
            }
        }
    }

    /// Replaces the calls that were dropped, and returns whether any is left to look after.
    pub(super) fn redial(&mut self, now: Instant) -> bool {
        let mut calls = mem::take(&mut self.connecting);
        calls.retain_mut(|call| self.look_after(call, now));
        self.connecting = calls;
        !self.connecting.is_empty()
    }

    /// Returns whether the call has yet to get through.
    fn look_after(&mut self, call: &mut Connecting, now: Instant) -> bool {
        let connection = self.connections[call.token.slot as usize].as_ref();
        let Some(connection) = connection
            .filter(|found| found.token == call.token && !found.heard && found.broken.is_none())
        else {
            return false;
        };
        let dropped = match connection.phase {
            Phase::Connecting if sockets::is_calling(&connection.socket) => {
                now >= call.since + call.wait
            }
            // Its answer has yet to be noticed, or its hello to leave.
            _ if connection.sending => return true,
            // The kernel's timeout allows for the path's round trip.
            _ => match sockets::health(&connection.socket, Duration::ZERO) {
                Health::Quiet => return false,
                Health::Sending => return true,
                Health::Stalled | Health::Silent => true,
            },
        };
        if (call.answered.as_ref())
            .is_some_and(|answered| now - answered.at >= self.connect_timeout)
        {
            self.lose(call.token.slot, Cause::Unreachable);
            return false;
        }
        if dropped {
            self.replace(call, now);
        }
        true
    }

    /// Moves a call to a new socket. If there is none to be had, the old one goes on trying.
    fn replace(&mut self, call: &mut Connecting, now: Instant) {
        let slot = call.token.slot;
        let (Some(connection), Ok(socket)) = (
            &mut self.connections[slot as usize],
            sockets::connect(call.to, &self.options),
        ) else {
            return;
        };
        self.driver.forget(call.token, connection.socket.as_fd());
        sockets::reset(&connection.socket);
        call.token.generation = call.token.generation.wrapping_add(1);
        (call.since, call.wait) = (now, LONGEST_WAIT.min(call.wait * 3 / 2));
        (connection.socket, connection.token) = (socket, call.token);
        (self.driver).watch(call.token, connection.socket.as_fd(), Interest::Write);
        if let (Phase::Handshake, Some(Answered { hello, .. })) = (connection.phase, &call.answered)
        {
            (connection.phase, connection.sending) = (Phase::Connecting, true);
            connection
                .outbox
                .reserve(hello.len())
                .copy_from_slice(hello);
            self.senders += 1;
            connection.reading = false;
            self.reading.retain(|&other| other != slot);
        }
    }
}
