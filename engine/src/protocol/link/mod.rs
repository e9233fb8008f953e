//! A link: one stream of bytes each way, which outlives the lanes that carry it.
//!
//! Each side counts the bytes that it has taken, and keeps those that it has sent until a *receipt*
//! covers them. When a lane breaks, the handshake of the next exchanges the counts, and each side goes
//! on from the other's, even in the middle of a frame. So the rest of the protocol sees only a pause.
//!
//! A ring in shared memory loses nothing. Such a link keeps no bytes, and only replaces its socket.

#[cfg(test)]
mod for_tests;
mod replay;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub use replay::Replay;

use crate::OpId;
use crate::protocol::lane::Lane;
use crate::wire::{Gauge, Rkey};

/// Stands for an rkey that was made for an earlier lane. Its bytes are streamed instead.
pub const STALE_RKEY: Rkey = Rkey([u64::MAX; 4]);

/// What a link's first handshake settles for all its lanes.
#[derive(Clone, Debug, Default)]
pub struct Charter {
    /// Random. It is zero if there has been no handshake.
    pub id: u64,
    pub secret: [u8; 32],
    /// Whether this side dialled.
    pub is_dialler: bool,
    /// After how many bytes the peer wants a receipt.
    pub receipt_interval: u64,
    /// Where the peer may be reached.
    pub sockets: Vec<SocketAddr>,
    /// The one of those where it is known to listen, so that a refusal there shows its end.
    pub witness: Option<SocketAddr>,
}

/// A run of lanes that have each carried nothing in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Barren {
    lanes: u32,
    since: Instant,
    /// From the end of the first to the start of the last. A wait for a busy peer since then says
    /// nothing of the path, until the lane that ends it is barren too.
    pub lasted: Duration,
    next_began: Instant,
}

impl Barren {
    /// One more has ended, and its successor begins `now`.
    pub fn after(run: Option<Barren>, now: Instant) -> Barren {
        let since = run.map_or(now, |it| it.since);
        Barren {
            lanes: run.map_or(0, |it| it.lanes) + 1,
            since,
            lasted: run.map_or(Duration::ZERO, |it| it.next_began - since),
            next_began: now,
        }
    }

    /// Whether there were so many that the path counts as silent, as one that drops long packets does.
    pub fn is_silence(self) -> bool {
        self.lanes >= 5
    }
}

impl Charter {
    /// Rails are numbered from 1, and no number is used twice.
    pub fn id_of_rail(&self, number: u16) -> u64 {
        self.id.wrapping_add(2 * u64::from(number))
    }

    /// Zero stands for the link itself.
    pub fn number_of_rail(&self, id: u64) -> Option<u16> {
        let number = u16::try_from(id.wrapping_sub(self.id) / 2).ok()?;
        (self.id != 0 && self.id_of_rail(number) == id).then_some(number)
    }
}

/// What has happened in one pass over the operations that have lent their payloads.
#[derive(Debug, Default)]
pub struct Lenders {
    pub now: Option<Instant>,
    /// When one of them stops waiting for a receipt.
    pub due: Option<Instant>,
    /// How many bytes of eager messages have been copied.
    pub copied: usize,
}

/// When a link's paths were last looked at, in bytes carried, and when they may be next.
#[derive(Debug, Default)]
pub struct Review {
    pub carried: u64,
    pub due: Option<Instant>,
    pub pause: Duration,
}

/// Who keeps a link from starting operations and sending data, while it is about to move. Replies still leave.
#[derive(Debug, Default)]
pub struct Pause {
    /// If this side does: where its latest `Pause` frame ends, or zero before the first.
    pub own: Option<u64>,
    pub is_peers: bool,
}

impl Pause {
    pub fn is_on(&self) -> bool {
        self.own.is_some() || self.is_peers
    }

    pub fn is_own(&self) -> bool {
        self.own.is_some()
    }
}

#[derive(Debug, Default)]
pub struct Link {
    /// It stays when the link ends, so that a peer who missed that can be told.
    pub charter: Charter,
    /// Whether it has no lane, or one that has yet to catch up. No frame may be emitted meanwhile.
    pub is_interrupted: bool,
    pub pause: Pause,
    /// Its place in the peer's stream, while it has no lane.
    pub parked: Option<Lane>,
    /// The operations whose memory an earlier lane may still hold.
    pub held: Vec<OpId>,
    /// The mark of its lane, until the peer's `NewLane` has shown where the older frames end.
    pub awaited_mark: Option<u64>,
    /// The rkeys of the peer's messages up to this one are stale.
    pub stale_messages: u64,
    /// The position up to which a receipt has been asked for.
    pub asked: u64,
    /// The last receipt that a lender has seen, and when its patience ends if no other comes.
    pub wait: Option<(u64, Instant)>,
    pub barren: Option<Barren>,
    /// How many bytes this side and the peer had taken when its lane began.
    pub began_at: [u64; 2],
    /// Once it has lost a lane on verbs: when its dialler next looks for a better one, after what pause.
    pub comeback: Option<(Instant, Duration)>,

    /// Whether it may have rails, or is one.
    pub has_paths: bool,
    /// The hidden sessions of its rails, and the number of the latest.
    pub rails: Vec<u32>,
    pub last_rail: u16,
    pub review: Review,
    /// For a rail, the session that it serves.
    pub trunk: Option<u32>,
    /// Where its last stripe ends. A rail that ends short of that has lost data.
    pub owed: u64,
    pub gauge: Gauge,
}

impl Link {
    /// Whether an rkey that comes now was made for its present lane.
    pub fn trusts_rkeys(&self) -> bool {
        self.stale_messages != u64::MAX
    }

    pub fn end(&mut self) {
        *self = Link {
            charter: std::mem::take(&mut self.charter),
            ..Link::default()
        };
    }
}
