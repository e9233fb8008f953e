//! What a transport reports, and to whom.

use std::net::SocketAddr;

use super::LaneId;
use crate::Cause;
use crate::memory::Piece;

/// Where the next bytes of a stream should be read to.
#[derive(Clone, Copy, Debug)]
pub enum Intake {
    /// Anywhere, for [`Sink::received`].
    Frames,
    /// Read little. A payload is likely next, and should go straight to its place; or a reply is urgent.
    Header,
    /// Here; then report how many with [`Sink::absorbed`], before anything else about this lane.
    Payload(Piece),
}

/// Takes what the transports see. It only changes its own state, and never calls them back.
pub trait Sink {
    /// Somebody has connected to the listener.
    fn accepted(&mut self, lane: LaneId, from: SocketAddr);

    /// A dial has reached something.
    fn connected(&mut self, lane: LaneId);

    /// Takes the next bytes of a lane, cut anywhere.
    fn received(&mut self, lane: LaneId, bytes: &[u8]);

    /// Asked just before each read of a stream.
    fn intake(&mut self, lane: LaneId) -> Intake;

    /// `len` bytes were read to where [`Sink::intake`] said.
    fn absorbed(&mut self, lane: LaneId, len: usize);

    /// In the middle of a transfer's payload, about how many more bytes have been asked for. Otherwise 0.
    fn awaited(&self, lane: LaneId) -> usize;

    /// What a lane has sent goes unanswered. This is repeated several times a second while it lasts.
    fn stalled(&mut self, lane: LaneId);

    /// A lane has failed or ended. Everything that it received has been passed on.
    fn lost(&mut self, lane: LaneId, cause: Cause);

    /// Whether a receive may be waiting for a lane's next bytes.
    fn awaits(&self, lane: LaneId) -> bool;

    /// Whether its user has something to reap.
    fn has_completion(&self) -> bool;
}
