//! Where an embedder's programs expect something else than the library's own.

/// How an endpoint behaves, for [`Endpoint::set_policy`](crate::Endpoint::set_policy). Unlike a
/// setting, it is the embedder's to choose and not the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// Makes the caps on unexpected messages elastic, for programs that cannot answer
    /// [`Error::QueueFull`](crate::Error::QueueFull). Off by default.
    ///
    /// A send that has no credit then waits for some, so a slow receiver slows its sender. A cap gives
    /// way only while [callers here poll](crate::Endpoint::relieve_starving) and take none of that peer's
    /// messages, since what they wait for may lie behind the backlog. It then grows by its own size:
    /// after a millisecond if a posted receive or a probe could be met by that peer, and otherwise after
    /// a tenth of a second. A match is also final, so no receive gives way to another message.
    pub elastic: bool,
    /// Dials a peer again after it was down or closed. On by default. Without it, operations toward such
    /// a peer are rejected with the same error.
    pub redials: bool,
    /// Keeps receives from a `HOST:PORT` peer posted when it closes, for whoever listens there next.
    /// Off by default.
    pub awaits_successors: bool,
    /// Logs each lost link as an error. On by default. An embedder that reports the loss in its own
    /// terms turns it off.
    pub logs_losses: bool,
    /// Promises that the endpoint is polled every few milliseconds, as a [`Guarded`](crate::Guarded)
    /// is. Off by default. A send may then complete before it has left, and waking a peer on this host
    /// takes no fence.
    pub always_polled: bool,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            elastic: false,
            redials: true,
            awaits_successors: false,
            logs_losses: true,
            always_polled: false,
        }
    }
}
