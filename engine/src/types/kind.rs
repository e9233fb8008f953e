//! The kinds of operation, and when they complete.

/// Which operation a completion belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// [`Operation::send`](crate::Operation::send)
    Send,
    /// [`Operation::receive`](crate::Operation::receive) or [`Operation::receive_claimed`](crate::Operation::receive_claimed)
    Receive,
    /// [`Operation::receive_many`](crate::Operation::receive_many): its buffer is released, after all its pieces.
    ReceiveMany,
    /// One message placed in the buffer of a [`Kind::ReceiveMany`], whose context it has.
    Piece,
    /// [`Operation::peek`](crate::Operation::peek)
    Peek,
    /// [`Operation::discard`](crate::Operation::discard)
    Discard,
    /// [`Operation::put`](crate::Operation::put)
    Put,
    /// [`Operation::get`](crate::Operation::get)
    Get,
    /// [`Operation::atomic`](crate::Operation::atomic)
    Atomic,
    /// [`Operation::fetch_atomic`](crate::Operation::fetch_atomic)
    FetchAtomic,
    /// [`Operation::fence`](crate::Operation::fence)
    Fence,
    /// [`Operation::flush`](crate::Operation::flush)
    Flush,
    /// A peer's put with side data has been applied here. The tag is the region's key.
    RemotePut,
    /// [`Operation::recall`](crate::Operation::recall)
    Recall,
}

impl Kind {
    /// Whether operations of this kind take messages, and so may wait on a peer without end.
    #[inline(always)]
    pub(crate) fn is_incoming(self) -> bool {
        use Kind::{Discard, Peek, Receive, ReceiveMany};
        matches!(self, Receive | ReceiveMany | Peek | Discard)
    }
}

/// When a send, put or atomic completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// The buffer may be reused. The default for sends. If the target refuses a put or atomic
    /// after this, the next flush reports it.
    Reusable,
    /// The peer's endpoint has all the data.
    Received,
    /// A message has been matched and placed, which makes a synchronous send; a put or atomic is
    /// visible at the target. The default for puts and atomics.
    Applied,
}
