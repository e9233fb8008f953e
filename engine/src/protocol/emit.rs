//! Putting one frame on a lane. Each function returns false if the lane has no room.

use super::frame::Frame;
use super::operations::Op;
use crate::memory::Piece;
use crate::wire::{LaneId, MAX_HEADER, Role, Wire};
use crate::{Memory, OpId};

/// With no payload.
#[inline(always)]
pub fn header(wire: &mut impl Wire, lane: LaneId, frame: Frame) -> bool {
    wire.emit(lane, frame.header_len(), |out, _| {
        frame.write(0, out);
    })
}

/// With a copy of `len` bytes of `memory`.
#[inline(always)]
pub fn copied(
    wire: &mut impl Wire,
    lane: LaneId,
    frame: Frame,
    memory: &Memory,
    offset: usize,
    len: usize,
) -> bool {
    wire.emit(
        lane,
        frame.header_len() + len,
        #[inline(always)]
        move |out, stores| memory.read_for_peer(offset, frame.write(len, out), stores),
    )
}

/// With a copy of the first `len` bytes, where the peer should not wait for the last of them.
pub fn pipelined(
    wire: &mut impl Wire,
    lane: LaneId,
    frame: Frame,
    memory: &Memory,
    len: usize,
) -> bool {
    let mut header = [0; MAX_HEADER];
    frame.write(len, &mut header);
    let header = &header[..frame.header_len()];
    let fill = |offset, out: &mut [u8], stores| memory.read_for_peer(offset, out, stores);
    wire.emit_pipelined(lane, header, len, fill)
}

/// With a payload that stays in the operation's memory until it is sent.
pub fn attached(
    wire: &mut impl Wire,
    lane: LaneId,
    frame: Frame,
    (id, op): (OpId, &mut Op),
    payload: Piece,
) -> bool {
    let role = match frame {
        Frame::Rts(_) => Role::FirstFragment,
        Frame::EagerLong { .. } => Role::Eager,
        _ => Role::Requested,
    };
    let attached = wire.attach(lane, &frame.padded(payload.len), id, payload, role);
    if attached {
        op.attach_to(lane);
    }
    attached
}
