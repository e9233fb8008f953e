//! Remote procedure calls: bytes in, bytes out, on any executor.
//!
//! A [`Client`] calls numbered methods of a [`Server`]. The server [accepts](Server::accept) each
//! [`Request`], and may answer any number of them at once, from any task or thread. Bulk data stays in the
//! caller's memory, where the server [pulls](Request::pull) or [pushes](Request::push) it.
//!
//! A task that waits polls the network itself, so a call crosses no other thread. When nothing has
//! moved for a moment, it sleeps, and a [progress thread](crate::Guarded) wakes it.
//!
//! ```
//! use spinwire::calls::{Client, Server};
//! use spinwire::{Config, block_on};
//! use std::time::Duration;
//!
//! const SHOUT: u32 = 1;
//! let config = Config::default().listen("127.0.0.1:0".parse()?);
//! let (server, client) = (Server::open(config.clone())?, Client::open(config)?);
//! let peer = client.peer(server.address())?;
//! std::thread::spawn(move || {
//!     let request = block_on(server.accept());
//!     let answer = request.body().to_ascii_uppercase();
//!     request.reply(answer);
//! });
//! let call = client.call(peer, SHOUT, "hello").timeout(Duration::from_secs(5));
//! assert_eq!(block_on(call)?, "HELLO");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod calling;
mod client;
mod format;
mod hub;
mod server;
mod serving;
mod waits;

pub use bytes::Bytes;
pub use client::{Call, Client};
pub use server::{Request, Server};

use crate::Error;

/// The longest request or reply, in bytes. Memory that a call [exposes](Call::expose) has no limit.
pub const MAX_BODY: usize = 64 << 20;

/// Why a call, a pull or a push did not succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The deadline passed. The server may have acted on the call.
    #[error("the deadline passed: check the peer, or allow more time")]
    TimedOut,
    /// The server [refused](Request::refuse) the call, for this reason.
    #[error("the server refused the call: {0}")]
    Refused(String),
    /// The server dropped the request.
    #[error("the server dropped the request with no answer: see its log")]
    Unanswered,
    /// The request or the reply was longer than [`MAX_BODY`].
    #[error("a request or a reply is longer than 64 MiB: expose the data as bulk instead")]
    TooLong,
    /// The engine's error, such as [`Error::PeerDown`].
    #[error(transparent)]
    Failed(Error),
}

impl From<Error> for CallError {
    fn from(error: Error) -> CallError {
        match error {
            Error::TimedOut(_) => CallError::TimedOut,
            other => CallError::Failed(other),
        }
    }
}
