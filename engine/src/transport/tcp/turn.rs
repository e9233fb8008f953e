//! TCP's data path.
//!
//! Connections that have had traffic lately are read every turn with a receive that does not wait,
//! which is faster than being told. The others cost nothing until their watch ends.

use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};

use super::cadence::NextRead;
use super::driver::{Action, BATCH, Interest, Notice, Transfer};
use super::epoll::Load;
use super::sockets::{cause_of, has_unsent};
use super::{Connection, LISTENER, Phase, Pinned, Tcp};
use crate::memory::Piece;
use crate::wire::Sink;
use crate::wire::{Hold, Intake, LaneId, MAX_PAYLOAD, Parting, Role, Turn};
use crate::{Cause, OpId, Transport};

const READS_PER_TURN: usize = BATCH / 2;
/// The reads of a turn share it, and take at most so much each. Pages that are never needed are never
/// touched.
pub(super) const SCRATCH: usize = 1 << 20;
const READ_SIZE: usize = 128 << 10;
/// A turn plans no more reads once it has planned this many bytes.
const BYTES_PER_TURN: usize = 8 << 20;
/// A read that should end near the start of a payload; also what a stranger gets to send at once.
const SHORT_READ: usize = 2048;
/// The most quiet connections that are read every turn, and for how many turns.
const HOT: usize = 4;
/// For how many turns a long list of readers may put off the next notices.
const MOST_PUT_OFF: u32 = 16;
const HOT_TURNS: u32 = 4096;
/// A stage this full is sent without waiting for a poll, and takes no more until it has left.
/// With one more frame it fits in 512 KiB. Smaller sends cost a stream of 16 KiB messages a third.
const STAGE_LIMIT: usize = 440 << 10;
const SPARE_STAGES: usize = 16;
/// Below this, pinning pages costs more than copying them.
const ZERO_COPY_FROM: usize = 32 << 10;
/// All that a zero-copy send offers counts as locked memory, however little of it the socket takes.
const ZERO_COPY_MOST: usize = 1 << 20;
/// A send locks its socket, and BBR's timer releases no packet meanwhile. So while packets wait for
/// that timer, a send copies only about one more.
const PACED_SEND: usize = 64 << 10;

impl Tcp {
    /// Whether this turn has anything for it to do.
    #[inline(always)]
    pub(super) fn wants_turn(&mut self, turn: Turn) -> bool {
        let load = match turn {
            _ if !self.reading.is_empty() => Load::Reading,
            Turn { spins: false, .. } => Load::None,
            Turn { moved: false, .. } if self.has_carried_lane => Load::WaitingOnAll,
            _ => Load::Elsewhere,
        };
        // A caller may be waiting for what has just come, so the next turn looks in this one's place.
        self.passed = turn.spins & turn.moved & !self.passed;
        self.collect = turn.thorough | (!self.passed && self.driver.may_have_notices(load));
        // Until the connections that are known to have input are read, their notices would only come again.
        if self.is_crowded
            && self.reading.len() > HOT
            && !turn.thorough
            && self.put_off < MOST_PUT_OFF
        {
            self.put_off += u32::from(std::mem::take(&mut self.collect));
        }
        self.collect | (self.reading.len() + self.sending.len() > 0)
    }

    /// Room for one frame, if the stage has any.
    #[inline(never)]
    pub(super) fn stage(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        if self.connections[slot as usize].as_ref()?.outbox.filled() >= STAGE_LIMIT
            && self.sending.contains(&slot)
        {
            self.send_staged();
        }
        let connection = self.connections[slot as usize].as_mut()?;
        if connection.outbox.filled() >= STAGE_LIMIT || connection.broken.is_some() {
            return None;
        }
        if connection.outbox.is_empty() {
            connection.outbox.stage = self.spare_stages.pop().unwrap_or_default();
            if !std::mem::replace(&mut connection.sending, true) {
                self.sending.push_back(slot);
                self.senders += 1;
            }
        }
        Some(connection.outbox.reserve(len))
    }

    pub(super) fn stage_payload(
        &mut self,
        slot: u32,
        header: &[u8],
        op: OpId,
        payload: Piece,
        role: Role,
    ) -> bool {
        // Were it refused, a message this short would be copied to the stage, and again by its link.
        let is_full = |it: &Connection| !it.outbox.takes_payload(false);
        if role == Role::Eager
            && payload.len <= MAX_PAYLOAD
            && self.connections[slot as usize]
                .as_ref()
                .is_some_and(is_full)
            && self.sending.contains(&slot)
        {
            self.send_staged();
        }
        let Some(connection) = &self.connections[slot as usize] else {
            return false;
        };
        // Cancelling a send that has not matched must not take a reset.
        let pins = role == Role::Requested && connection.zero_copy && payload.len >= ZERO_COPY_FROM;
        let takes = (connection.outbox).takes_payload(pins || role == Role::FirstFragment);
        let Some(room) = takes.then(|| self.stage(slot, header.len())).flatten() else {
            return false;
        };
        room.copy_from_slice(header);
        if let Some(connection) = &mut self.connections[slot as usize] {
            connection.outbox.attach(op, payload, pins);
        }
        true
    }

    pub(super) fn release_payload(&mut self, slot: u32, op: OpId, hurry: bool) -> Hold {
        if let Some(Connection { outbox, .. }) = &mut self.connections[slot as usize] {
            if hurry {
                outbox.detach(|attached| attached == op);
            } else if outbox.attached().any(|attached| attached == op) {
                return Hold::Device;
            }
        }
        self.unpin_retired();
        let Some(pinned) = self.pinned.iter().find(|pinned| pinned.op == op) else {
            return Hold::Nobody;
        };
        let lingers = |connection: &Connection| {
            connection.token == pinned.token && matches!(connection.phase, Phase::Lingering(_))
        };
        if hurry
            && self.connections[slot as usize]
                .as_ref()
                .is_some_and(lingers)
        {
            self.remove(slot, Parting::Reset);
        }
        Hold::Device
    }

    /// Returns whether anything moved.
    #[inline(never)]
    pub(super) fn turn(&mut self, sink: &mut impl Sink) -> bool {
        if self.collect {
            self.driver.collect(&mut self.notices);
            self.put_off = 0;
            if !self.notices.is_empty() {
                self.is_crowded = self.notices.len() > HOT;
            }
        }
        let mut moved = !self.notices.is_empty();
        while let Some(notice) = self.notices.pop() {
            self.heed(notice, sink);
        }
        self.plan_sends(BATCH - READS_PER_TURN);
        let sends = self.transfers.len();
        let share = self.plan_reads(sink);
        self.exchange();
        for at in 0..self.transfers.len() {
            moved |= if at < sends {
                self.sent(at)
            } else {
                // A report of a zero-copy send ends a watch as input does.
                let unpinned = !self.pinned.is_empty() && self.unpin(self.transfers[at].slot);
                self.read(at, (at - sends) * share, sink) | unpinned
            };
        }
        if (self.transfers[..sends].iter()).any(|it| it.action == Action::Send { more: true }) {
            self.send_staged();
        }
        moved
    }

    /// Offers the kernel everything that is staged.
    #[inline(never)]
    pub(super) fn send_staged(&mut self) {
        // A connection leaves the list once it has no more bytes, or the kernel has no room.
        while !self.sending.is_empty() {
            self.plan_sends(BATCH);
            self.exchange();
            for at in 0..self.transfers.len() {
                self.sent(at);
            }
        }
    }

    /// Gives every connection a watch. False if there is something to do already.
    pub(super) fn watch_all(&mut self) -> bool {
        while let Some(slot) = self.reading.pop_front() {
            self.stop_reading(slot, false);
        }
        self.driver.collect(&mut self.notices);
        self.notices.is_empty() && self.sending.is_empty() && self.losses.is_empty()
    }

    fn exchange(&mut self) {
        // SAFETY: the transfers were planned just now, from open sockets, the stages, the scratch
        // space and memory that the protocol keeps valid until `release` has let go of it.
        unsafe { self.driver.exchange(&mut self.transfers) };
    }

    /// Leaves a connection that is off the list of readers to its watch.
    fn stop_reading(&mut self, slot: u32, lasts: bool) {
        if let Some(connection) = &mut self.connections[slot as usize] {
            (connection.reading, connection.next_read) = (false, NextRead::Usual);
            let (token, fd) = (connection.token, connection.socket.as_fd());
            match lasts {
                true => self.driver.keep_watching(token, fd),
                false => self.driver.watch(token, fd, Interest::Read),
            }
        }
    }

    fn heed(&mut self, Notice(token, interest): Notice, sink: &mut impl Sink) {
        if token == LISTENER {
            return self.accept(sink);
        }
        let Some(connection) = self.connections[token.slot as usize]
            .as_mut()
            .filter(|found| found.token == token)
        else {
            return;
        };
        match (connection.phase, interest) {
            (Phase::Lost, _) => {}
            (Phase::Connecting, _) => self.finish_connecting(token.slot, sink),
            (_, Interest::Write) => self.sending.push_back(token.slot),
            (_, Interest::Read) if connection.reading => {}
            (_, Interest::Read) => {
                connection.reading = true;
                self.reading.push_back(token.slot);
            }
        }
    }

    fn plan_sends(&mut self, most: usize) {
        self.transfers.clear();
        for slot in self.sending.drain(..self.sending.len().min(most)) {
            let Some(connection) = &mut self.connections[slot as usize] else {
                continue;
            };
            let zero_copy = connection.zero_copy && connection.outbox.pins();
            let (fd, mut parts) = (connection.socket.as_raw_fd(), connection.outbox.parts());
            self.transfers.push(if !zero_copy {
                let mut send = Transfer::new(slot, fd, Action::Send { more: false }, parts);
                if connection.is_paced
                    && send.len() > PACED_SEND * 3 / 2
                    && has_unsent(&connection.socket)
                {
                    send.cut(PACED_SEND);
                }
                send
            } else if let Some(header) = parts.next().filter(|header| header.len > 0) {
                Transfer::new(slot, fd, Action::Send { more: true }, [header])
            } else {
                self.zero_copy_sends += 1;
                let payload = parts.next().map(|it| it.first(ZERO_COPY_MOST));
                Transfer::new(slot, fd, Action::SendZeroCopy, payload)
            });
        }
    }

    /// Returns whether any bytes left.
    fn sent(&mut self, at: usize) -> bool {
        let transfer = &self.transfers[at];
        let slot = transfer.slot;
        let Some(connection) = &mut self.connections[slot as usize] else {
            return false;
        };
        let zero_copy = transfer.action == Action::SendZeroCopy;
        if zero_copy
            && matches!(transfer.result, Ok(1..))
            && let Some(op) = connection.outbox.attached().next()
        {
            let serial = connection.next_serial;
            connection.next_serial = serial.wrapping_add(1);
            self.pinned.push(Pinned {
                serial,
                token: connection.token,
                op,
            });
        }
        let (len, kernel_has_room) = match transfer.result {
            Ok(len) => (len, len == transfer.len()),
            // The locked-memory limit, or memory that cannot be pinned.
            Err(libc::ENOMEM | libc::ENOBUFS | libc::EFAULT) if zero_copy => {
                connection.zero_copy = false;
                (0, true)
            }
            Err(libc::EAGAIN | libc::EINTR | libc::ENOMEM | libc::ENOBUFS) => (0, false),
            Err(errno) => {
                // A socket that has read the end of its stream takes a reset for a broken pipe.
                connection.has_ended |= errno == libc::EPIPE && connection.broken.is_none();
                connection.broken.get_or_insert(cause_of(errno, false));
                self.senders -= usize::from(std::mem::take(&mut connection.sending));
                // Makes the reading side come to an end too, after what has arrived.
                let _ = connection.socket.shutdown(Shutdown::Both);
                return true;
            }
        };
        connection.outbox.consume(len);
        (connection.unchecked, connection.capacity) = (true, None);
        if connection.outbox.is_empty() {
            self.senders -= usize::from(std::mem::take(&mut connection.sending));
            let stage = std::mem::take(&mut connection.outbox.stage);
            if self.spare_stages.len() < SPARE_STAGES && stage.len() <= 2 * STAGE_LIMIT {
                self.spare_stages.push(stage);
            }
            if let Phase::Lingering(_) = connection.phase {
                let _ = connection.socket.shutdown(Shutdown::Write);
            }
        } else if kernel_has_room {
            self.sending.push_back(slot);
        } else {
            (self.driver).watch(connection.token, connection.socket.as_fd(), Interest::Write);
        }
        self.start_timer();
        len > 0
    }

    /// Returns how much of the scratch space each has.
    fn plan_reads(&mut self, sink: &mut impl Sink) -> usize {
        let scratch = Piece {
            start: self.scratch.as_mut_ptr(),
            len: SCRATCH,
        };
        let count = self.reading.len().min(READS_PER_TURN);
        let (share, mut planned) = (
            READ_SIZE.min(SCRATCH >> count.next_power_of_two().ilog2()),
            0,
        );
        let sends = self.transfers.len();
        for _ in 0..count {
            let Some(slot) = self.reading.pop_front_if(|_| planned < BYTES_PER_TURN) else {
                break;
            };
            let connection = self.connections[slot as usize]
                .as_mut()
                .expect("a removed connection is on no list");
            let Some(next) = connection.next_read.take() else {
                self.reading.push_back(slot);
                continue;
            };
            let part = self.transfers.len() - sends;
            let (fd, room) = (connection.socket.as_raw_fd(), scratch.skip(part * share));
            let intake = match connection.phase {
                _ if next == NextRead::Short => Intake::Header,
                Phase::Linked(Transport::Tcp) => sink.intake(LaneId::new(slot, Transport::Tcp)),
                Phase::Lingering(_) => Intake::Frames,
                _ => Intake::Header,
            };
            self.transfers.push(match intake {
                Intake::Frames => Transfer::new(slot, fd, Action::Receive, [room.first(share)]),
                Intake::Header => {
                    Transfer::new(slot, fd, Action::Receive, [room.first(SHORT_READ)])
                }
                Intake::Payload(payload) => {
                    planned += payload.len;
                    Transfer::new(slot, fd, Action::Receive, [payload, room.first(SHORT_READ)])
                }
            });
        }
        share
    }

    /// Returns whether anything came.
    fn read(&mut self, at: usize, place: usize, sink: &mut impl Sink) -> bool {
        let transfer = &self.transfers[at];
        let (slot, lane) = (transfer.slot, LaneId::new(transfer.slot, Transport::Tcp));
        let Some(connection) = self.connections[slot as usize]
            .as_mut()
            .filter(|found| found.phase != Phase::Lost)
        else {
            return false;
        };
        match transfer.result {
            Ok(0) => {
                connection.has_ended |= connection.broken.is_none();
                self.lose(slot, Cause::Reset)
            }
            Ok(len) => {
                let direct = if let [payload, _] = transfer.parts() {
                    len.min(payload.iov_len)
                } else {
                    0
                };
                if direct > 0 {
                    sink.absorbed(lane, direct);
                }
                if len > direct
                    && matches!(
                        connection.phase,
                        Phase::Handshake | Phase::Linked(Transport::Tcp)
                    )
                {
                    sink.received(lane, &self.scratch[place..][..len - direct]);
                }
                (connection.idle, connection.heard) = (0, true);
                if direct > 0 && !self.is_crowded {
                    if connection.is_paced {
                        connection.next_read = NextRead::paced(direct);
                    } else if len < transfer.len() {
                        connection.next_read = NextRead::unpaced(sink.awaited(lane));
                    }
                }
                // Among many, another read would mostly find nothing.
                if self.is_crowded
                    && len < transfer.len()
                    && connection.phase == Phase::Linked(Transport::Tcp)
                {
                    self.stop_reading(slot, true);
                    return true;
                }
                if self.driver.keeps_watching(slot) && !self.is_crowded {
                    self.driver
                        .forget(connection.token, connection.socket.as_fd());
                }
                self.reading.push_back(slot);
            }
            Err(libc::EAGAIN | libc::EINTR) => {
                connection.idle = connection.idle.saturating_add(1);
                if connection.phase == Phase::Linked(Transport::Tcp)
                    && connection.idle < HOT_TURNS
                    && self.reading.len() < HOT
                    && !self.driver.keeps_watching(slot)
                {
                    self.reading.push_back(slot);
                } else {
                    self.stop_reading(slot, false);
                }
                return false;
            }
            Err(errno) => self.lose(slot, cause_of(errno, false)),
        }
        true
    }
}
