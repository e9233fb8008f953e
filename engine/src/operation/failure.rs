//! An operation's error, with the name of its peer.

use std::fmt;

use crate::{Completion, Error, Kind, Peer};

/// How an operation failed, and with whom, from [`Completion::check`].
///
/// It prints as in `a receive from rank 3 on node7 failed: the peer is down: ...`, even when `main`
/// returns it, and after the endpoint has gone.
#[derive(Clone, thiserror::Error)]
#[error("{what} failed: {error}")]
pub struct Failure {
    /// The completion's error.
    pub error: Error,
    /// The completion's peer.
    pub peer: Option<Peer>,
    what: Box<str>,
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        failure.error
    }
}

impl Completion {
    /// Its [`result`](Completion::result), with an error that names the peer's rank and host.
    #[inline]
    pub fn check(&self) -> Result<(), Failure> {
        (self.result).map_err(|error| failure(self.kind, self.peer, error))
    }
}

#[cold]
fn failure(kind: Kind, peer: Option<Peer>, error: Error) -> Failure {
    let what = match kind {
        Kind::Send => "a send to",
        Kind::Receive | Kind::ReceiveMany | Kind::Piece => "a receive from",
        Kind::Peek => "a peek for a message from",
        Kind::Discard => "the discarding of a message from",
        Kind::Recall => "the recall of a message to",
        Kind::Put => "a put to",
        Kind::RemotePut => "a put from",
        Kind::Get => "a get from",
        Kind::Atomic | Kind::FetchAtomic => "an atomic on",
        Kind::Flush => "a flush to",
        Kind::Fence => "a fence to",
    };
    let whom = peer.map_or("any peer".into(), |it| it.to_string());
    let what = format!("{what} {whom}").into();
    Failure { error, peer, what }
}
