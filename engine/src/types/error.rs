//! What can go wrong, and what to do about it.

use std::{fmt, io};

use crate::{Kind, Transport};

/// Why an operation was refused or did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The endpoint's queue is full, or the peer holds all the unmatched messages it will take.
    #[error("the queue is full: poll, reap completions and submit again")]
    QueueFull,
    /// The peer holds all the unmatched messages it will take. For two seconds it has taken none, and
    /// it waits for another, so trying again is of no use until it does.
    #[error(
        "the peer is full of messages that it does not receive: have it receive or discard them, \
         or raise its unexpected_headers"
    )]
    PeerFull,
    /// There is no link, and dialling is not allowed.
    #[error("there is no link and dialling is not allowed: have the peer connect first")]
    NotConnected,
    /// A peek found nothing. This is an outcome, not a fault.
    #[error("no message matches")]
    NoMessage,
    /// The message was longer than the buffer. The completion has both lengths.
    #[error("the message was longer than the buffer: post a larger one, or peek for the length")]
    Truncated,
    /// Bytes were taken for values of a type whose size does not divide their length.
    #[error("the bytes are not a whole number of values: use the same type at both ends")]
    PartialValue,
    /// The operation was cancelled.
    #[error("cancelled; {0}")]
    Cancelled(Fate),
    /// The operation's deadline passed.
    #[error("the deadline passed; {0}")]
    TimedOut(Fate),
    /// The peer cancelled its side of a message that had already matched.
    #[error("the peer cancelled its side of the transfer")]
    Withdrawn,
    /// A recall came too late.
    #[error("the message had already been matched, so it was not recalled")]
    Matched,
    /// The peer is dead or cannot be reached. A later operation dials again.
    #[error("the peer is down: {0}")]
    PeerDown(Cause),
    /// The peer said goodbye.
    #[error("the peer has closed its endpoint")]
    PeerClosed,
    /// The peer had given the link up, and has made a new one. Nothing is replayed on that.
    #[error("the link was reset: the operation may have taken effect; submit again to relink")]
    LinkReset,
    /// A receive or a peek has come to the place of messages that a broken link may have lost. It
    /// has taken nothing, and the next gets what the peer sent afterwards.
    #[error("a broken link may have lost messages from this peer: have it send them again")]
    MessagesLost,
    /// This endpoint is closing.
    #[error("the endpoint is closed")]
    Closed,
    /// The target has no region with this key.
    #[error("the target has no region with this key")]
    BadKey,
    /// The range does not lie inside the region.
    #[error("the range does not lie inside the region")]
    OutOfBounds,
    /// The region's rights do not allow this access.
    #[error("the region's rights do not allow this access")]
    AccessDenied,
    /// The region has been deregistered.
    #[error("the region has been deregistered")]
    RegionClosed,
    /// The word for [`Region::with_atomic`](crate::Region::with_atomic) is not aligned.
    #[error("the word must be aligned to its size")]
    Misaligned,
    /// The domain already has a region with this key.
    #[error("the domain already has a region with this key: choose another")]
    KeyInUse,
    /// The handle is another endpoint's, its peer was forgotten, or the claim was already used.
    #[error(
        "the handle names nothing here: use it on the endpoint that made it, \
         before its peer is forgotten or its claim used"
    )]
    StaleHandle,
    /// The operands do not suit the atomic operation.
    #[error("an atomic takes whole elements, 8 KiB at most, and bitwise operations take integers")]
    BadOperands,
    /// The operation was given an option that does not apply to its kind.
    #[error(
        "an option does not apply to this {0:?}: remove it; each option's documentation names its kinds"
    )]
    BadOption(Kind),
    /// The system refused memory or a descriptor.
    #[error("{}", Cause::System(*.0))]
    System(i32),
}

impl Error {
    pub(crate) fn with_fate(self, fate: Fate) -> Error {
        match self {
            Error::Cancelled(_) => Error::Cancelled(fate),
            Error::TimedOut(_) => Error::TimedOut(fate),
            other => other,
        }
    }
}

/// How far an operation had come when it was stopped. One that had finished reports success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It had no effect anywhere.
    NeverStarted,
    /// Part or all of it may have happened.
    MayHaveTakenEffect,
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Fate::NeverStarted => "it never started",
            Fate::MayHaveTakenEffect => "it may have taken effect",
        })
    }
}

/// The evidence that a peer is down, or the step at which a dial failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// Nothing listens at its address.
    #[error("the connection was refused: check that it is running, and its address")]
    Refused,
    /// The dial got no answer, or there is no route.
    #[error("the dial got no answer: check routes and firewalls, or raise connect_timeout")]
    Unreachable,
    /// The connection ended with no goodbye.
    #[error("the connection ended with no goodbye: its process died or reset the link")]
    Reset,
    /// Its host stopped answering the kernel's or the NIC's retries.
    #[error("its host stopped answering: check the network, or raise peer_timeout")]
    Silent,
    /// This side's RDMA port went down, or its device failed.
    #[error("the RDMA port here went down or failed: see `spinwire info` and `rdma link`")]
    PortDown,
    /// Another endpoint listens at its address.
    #[error("another endpoint listens there: get its current address")]
    WrongEndpoint,
    /// What listens at its address does not speak this protocol.
    #[error("what listens there is not spinwire: check the address")]
    NotSpinwire,
    /// It speaks another version of the protocol.
    #[error("it speaks protocol version {0}: run the same release at both ends")]
    Version(u16),
    /// The proof of the token or key failed.
    #[error("the key was refused: set the same SPINWIRE_KEY at both ends")]
    Denied,
    /// No transport that both ends allow works between them.
    #[error("no allowed transport reaches it: check SPINWIRE_TRANSPORTS at both ends")]
    NoTransport,
    /// It has no descriptor left for another link.
    #[error("it has no descriptor left for another link: raise its limit (ulimit -n)")]
    Full,
    /// It broke the protocol. The log has the detail.
    #[error("it sent a malformed frame: the log has the detail")]
    Malformed,
    /// A system call failed with this error number.
    #[error("{}{}", io::Error::from_raw_os_error(*.0), remedy(*.0))]
    System(i32),
}

impl Cause {
    pub(crate) const NO_DESCRIPTORS: Cause = Cause::System(libc::EMFILE);
}

fn remedy(errno: i32) -> &'static str {
    match errno {
        libc::EMFILE | libc::ENFILE => ": raise the descriptor limit (ulimit -n)",
        libc::ENOMEM => ": ask for less, or raise the memory limit (ulimit -v, ulimit -l)",
        libc::EADDRINUSE => ": choose another port, or give a range",
        libc::EADDRNOTAVAIL => ": use an address of this machine",
        _ => "",
    }
}

pub(crate) fn errno(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}

/// A configuration that cannot be used. Its text gives the place, the cause and what is allowed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

/// Why an endpoint could not be opened, or could not get a descriptor or a thread that it needs.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// A setting is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A transport was asked for by name and cannot be had.
    #[error("the {transport} transport cannot be had: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The transport that was asked for.
        transport: Transport,
        /// Why not, and the remedy.
        reason: String,
    },
    /// [`Engine::run`](crate::Engine::run) closed an endpoint whose data may not all have arrived.
    #[error(
        "poller {poller} closed before all that it sent was known to have arrived ({error}): \
         wait for its operations, or close its endpoint in the closure with a longer deadline"
    )]
    #[non_exhaustive]
    Undelivered {
        /// The poller's index.
        poller: usize,
        /// How closing, or the first such operation, ended.
        error: Error,
    },
    /// A system call failed.
    #[error("cannot {action}: {error}{}", remedy(errno(error)))]
    #[non_exhaustive]
    System {
        /// What was being attempted.
        action: String,
        /// What the system said.
        error: io::Error,
    },
}

impl OpenError {
    pub(crate) fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        |error| OpenError::System {
            action: action.into(),
            error: error.into(),
        }
    }
}
