//! Putting one frame on a lane, and keeping it for the next lane. Each function returns false if
//! there is no room.

use super::frame::Frame;
use super::link::Replay;
use super::operations::{Op, State};
use crate::wire::{LaneId, MAX_HEADER, Role, Wire};
use crate::{Memory, OpId, Transport};

/// With no payload.
#[inline(always)]
pub fn header(wire: &mut impl Wire, lane: LaneId, replay: &mut Replay, frame: Frame) -> bool {
    let len = frame.header_len();
    if lane.transport == Transport::Shm {
        return wire.emit(lane, len, |out, _| _ = frame.write(0, out));
    }
    replay.has_room_for_header()
        && wire.emit(lane, len, |out, _| {
            frame.write(0, out);
            replay.keep(out);
        })
}

/// With a copy of `len` bytes of `memory`.
#[inline(always)]
pub fn copied(
    wire: &mut impl Wire,
    lane: LaneId,
    replay: &mut Replay,
    frame: Frame,
    memory: &Memory,
    offset: usize,
    len: usize,
) -> bool {
    let all = frame.header_len() + len;
    // The wire makes the same test, so shared memory pays for none of this.
    if lane.transport == Transport::Shm {
        return wire.emit(
            lane,
            all,
            #[inline(always)]
            move |out, stores| memory.read_for_peer(offset, frame.write(len, out), stores),
        );
    }
    replay.has_room()
        && wire.emit(
            lane,
            all,
            #[inline(always)]
            move |out, stores| {
                memory.read_for_peer(offset, frame.write(len, out), stores);
                replay.keep(out);
            },
        )
}

/// With a copy of the first `len` bytes, where the peer should not wait for the last of them.
pub fn pipelined(
    wire: &mut impl Wire,
    lane: LaneId,
    replay: &mut Replay,
    frame: Frame,
    memory: &Memory,
    len: usize,
) -> bool {
    // No other transport shows its peer a part of a frame.
    if lane.transport != Transport::Shm {
        return copied(wire, lane, replay, frame, memory, 0, len);
    }
    let mut header = [0; MAX_HEADER];
    frame.write(len, &mut header);
    let header = &header[..frame.header_len()];
    let fill = |offset, out: &mut [u8], stores| memory.read_for_peer(offset, out, stores);
    wire.emit_pipelined(lane, header, len, fill)
}

/// With a payload that stays in the operation's memory: up to `most` bytes from `offset` on. Returns
/// how many.
pub fn attached(
    wire: &mut impl Wire,
    lane: LaneId,
    replay: &mut Replay,
    frame: Frame,
    (id, op): (OpId, &mut Op),
    part: (usize, usize),
) -> Option<usize> {
    let role = match frame {
        Frame::Rts(_) => Role::FirstFragment,
        Frame::EagerLong { .. } => Role::Eager,
        _ if op.state() == State::Waiting => Role::FirstFragment,
        _ => Role::Requested,
    };
    attach(wire, lane, replay, (frame, role), (id, op), part).inspect(|_| op.attach_to(lane))
}

/// Likewise on a rail, which has the memory for only as long as it has borrowed it.
pub fn on_rail(
    wire: &mut impl Wire,
    lane: LaneId,
    replay: &mut Replay,
    frame: Frame,
    (id, op): (OpId, &mut Op),
    part: (usize, usize),
) -> Option<usize> {
    attach(wire, lane, replay, (frame, Role::Eager), (id, op), part).inspect(|_| op.lend())
}

fn attach(
    wire: &mut impl Wire,
    lane: LaneId,
    replay: &mut Replay,
    (frame, role): (Frame, Role),
    (id, op): (OpId, &Op),
    (offset, most): (usize, usize),
) -> Option<usize> {
    let payload = op.request().memory.piece(offset).first(most);
    let header = frame.padded(payload.len);
    (replay.has_room() && wire.attach(lane, &header, id, payload, role)).then(|| {
        replay.keep(&header);
        replay.borrow(id, offset, payload.len);
        payload.len
    })
}

/// With a payload of zeros.
pub fn zeros(
    wire: &mut impl Wire,
    lane: LaneId,
    replay: &mut Replay,
    frame: Frame,
    len: usize,
) -> bool {
    replay.has_room()
        && wire.emit(lane, frame.header_len() + len, |out, _| {
            frame.write(len, out).fill(0);
            replay.keep(out);
        })
}
