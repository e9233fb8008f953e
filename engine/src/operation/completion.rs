//! What an endpoint reports.

use crate::types::Space;
use crate::{Buffer, Cause, Claim, Error, Kind, MessageId, OpId, Operation, Peer, Tag};

/// The end of one operation. Nothing touches its memory afterwards.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The id that submission returned.
    pub op: OpId,
    /// What kind of operation it was.
    pub kind: Kind,
    /// The value given to [`Operation::context`](crate::Operation::context).
    pub context: u64,
    /// How it ended.
    pub result: Result<(), Error>,
    /// The buffer that was moved into the operation, with success and failure alike. A receive
    /// that took a message has cut it to `len`, and left its [room](Buffer::room).
    pub buffer: Option<Buffer>,
    /// The destination, or the source; `None` if a receive from any peer matched nothing.
    pub peer: Option<Peer>,
    /// The message's tag.
    pub tag: Tag,
    /// The message's side data, if it had any.
    pub data: Option<u64>,
    /// How many bytes were sent, or placed in the buffer.
    pub len: usize,
    /// The whole length of a message that was received or peeked at.
    pub message_len: usize,
    /// Where a [`Kind::Piece`] lies in its buffer, or a [`Kind::RemotePut`] in its region.
    pub offset: usize,
    /// The token from a claiming peek that found a message.
    pub claim: Option<Claim>,
    /// For a send of which anything has left, what a recall names it by.
    pub message: Option<MessageId>,
    /// Where a received message goes if it is given back.
    pub(crate) sequence: u64,
    pub(crate) space: Space,
}

impl Completion {
    /// The bytes that were placed in the buffer; empty if there is no buffer.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer
            .as_ref()
            .and_then(|buffer| buffer.get(..self.len))
            .unwrap_or_default()
    }

    /// The completion if the operation succeeded, and otherwise its error, for use with `?`.
    #[inline]
    pub fn into_result(self) -> Result<Completion, Error> {
        self.result.map(|()| self)
    }

    /// The operation's error, or else its buffer [as values](Buffer::into_vec). With no buffer there
    /// are none.
    pub fn into_vec<T: bytemuck::Pod>(self) -> Result<Vec<T>, Error> {
        self.result?;
        self.buffer.map_or(Ok(Vec::new()), Buffer::into_vec)
    }
}

/// News of a peer, apart from any operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The peer is dead or unreachable. It is reported once, and again only after a new link.
    #[non_exhaustive]
    PeerDown {
        /// Which peer.
        peer: Peer,
        /// The evidence.
        cause: Cause,
    },
    /// The peer said goodbye, which is not a failure.
    #[non_exhaustive]
    PeerClosed {
        /// Which peer.
        peer: Peer,
    },
}

/// An operation that was not accepted, handed back with its buffer. It has no completion.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why it was not accepted.
    pub error: Error,
    /// The operation, ready to be submitted again.
    pub operation: Operation,
}

impl Rejected {
    /// The operation's buffer, if it had one.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.operation.memory.into_buffer()
    }
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Error {
        rejected.error
    }
}
