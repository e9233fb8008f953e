//! Tagged messages: where they meet their receives.
//!
//! | File | Job |
//! |---|---|
//! | `send.rs` | starting a send, by its route |
//! | `arrive.rs` | a message comes from a lane |
//! | `receive.rs` | a receive or a probe comes from the user |
//! | `unexpected.rs` | keeping a message that has no receive, and dropping it |
//! | `retired.rs` | the groups that have been freed, whose messages may have to be dropped |
//! | `bounce.rs` | taking a message's bytes with no receive, so that stopping one loses nothing |
//! | `stalls.rs` | freeing a receive whose sender has stalled |
//! | `gaps.rs` | telling a receiver of messages that were lost |

mod arrive;
mod bounce;
mod gaps;
mod messages;
mod receive;
mod retired;
mod send;
mod stalls;
mod unexpected;

use std::collections::BTreeSet;

pub use arrive::Fragment;
use bounce::Heir;
use foldhash::HashMap;
pub use messages::Body;
use messages::Messages;
pub use retired::NOTICE;
use retired::Retired;
pub use send::{admit_recall, send_at_once, start_recall, start_send};
use stalls::Watchlist;

use super::context::Context;
use super::frame::Envelope;
use super::inspect::note;
use super::matching::{Pattern, Posted};
use super::operations::State;
use super::session::SessionId;
use crate::types::Space;
use crate::{Error, Kind, OpId, Operation, Peer};

pub struct Tagged {
    /// By space. The newest plain receives are not here yet, but *fresh* or *unnamed*.
    posted: [Posted; 3],
    messages: Messages,
    /// What each bounce receive's bytes are for, unless nothing wants them any more.
    heirs: HashMap<OpId, Heir>,
    /// The messages that have been put back, and that no posted receive has been offered yet.
    put_back: Vec<u32>,
    watchlist: Watchlist,
    /// The messages that were dropped unmatched, which a recall may yet ask for.
    dropped: BTreeSet<(u64, Peer)>,
    retired: Retired,
}

impl Operation {
    #[inline(always)]
    fn pattern(&self) -> Pattern {
        Pattern::new(self.peer.map(|peer| peer.index), self.tag, self.mask)
    }
}

/// The queue of posted receives.
impl Tagged {
    pub fn new(brand: u32) -> Tagged {
        Tagged {
            posted: Default::default(),
            messages: Messages::new(brand),
            heirs: HashMap::default(),
            put_back: Vec::new(),
            watchlist: Watchlist::default(),
            dropped: BTreeSet::new(),
            retired: Retired::default(),
        }
    }

    #[inline(always)]
    pub fn messages(&self) -> &Messages {
        &self.messages
    }

    /// Those that are not fresh, oldest first.
    pub fn posted(&self) -> impl Iterator<Item = u32> {
        self.posted.iter().flat_map(Posted::slots)
    }

    /// Gives each of the users' posted receives an id, and lists them, newest first.
    pub fn name_posted(&mut self, cx: &mut Context) -> impl Iterator<Item = u32> + use<'_> {
        self.queue_fresh(cx);
        let users = &self.posted[..Space::USERS.len()];
        users.iter().flat_map(Posted::newest_first)
    }

    /// Whether any receive waits for a tagged message.
    #[inline(always)]
    pub fn has_posted(&self, cx: &Context) -> bool {
        cx.ops.has_fresh() || cx.ops.unnamed().has_waiting() || !self.posted[0].is_empty()
    }

    fn queue_of(&mut self, receive: &Operation) -> &mut Posted {
        &mut self.posted[receive.space() as usize]
    }

    /// Moves the fresh and unnamed receives to the matching queue. Returns whether there were any.
    fn queue_fresh(&mut self, cx: &mut Context) -> bool {
        cx.ops.name_receives();
        let any = cx.ops.has_fresh();
        while let Some(slot) = cx.ops.pop_fresh() {
            self.posted[0].push(slot, cx.ops[slot].request().pattern());
        }
        any
    }

    /// The receive that takes a message of `len` bytes, out of the queue.
    #[inline(always)]
    fn find_receive(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        envelope: Envelope,
        len: usize,
    ) -> Option<OpId> {
        loop {
            let queue = &mut self.posted[envelope.space as usize];
            if let Some(slot) = queue.find(source, envelope.tag) {
                if let Some(id) = self.take_posted(cx, cx.ops.id(slot), len) {
                    self.watchlist.note_taken(&cx.ops, source, envelope);
                    return Some(id);
                }
            } else if envelope.space != Space::Tagged || !self.queue_fresh(cx) {
                return None;
            }
        }
    }

    /// `None` if it was a buffer for many messages, too full for this one.
    #[inline(always)]
    fn take_posted(&mut self, cx: &mut Context, id: OpId, len: usize) -> Option<OpId> {
        if cx.ops[id].kind() == Kind::ReceiveMany {
            return self.cut_piece(cx, id, len);
        }
        self.queue_of(cx.ops[id].request()).remove(id.slot());
        Some(id)
    }

    #[cold]
    fn cut_piece(&mut self, cx: &mut Context, buffer: OpId, len: usize) -> Option<OpId> {
        let piece = cx.ops[buffer].cut_piece(len);
        if piece.is_none() || cx.ops[buffer].is_too_full() {
            self.exhaust(cx, buffer);
        }
        Some(cx.ops.insert_piece(piece?, buffer))
    }

    /// Stops a buffer from taking messages.
    fn exhaust(&mut self, cx: &mut Context, buffer: OpId) {
        self.queue_of(cx.ops[buffer].request())
            .remove(buffer.slot());
        cx.ops[buffer].enter(State::Exhausted);
        cx.complete_if_last_piece(buffer);
    }

    /// Ends a receive that is still posted. A buffer for many messages first waits for its pieces.
    pub fn unpost(&mut self, cx: &mut Context, id: OpId, error: Error) {
        debug_assert_eq!(cx.ops[id].state(), State::Posted);
        self.queue_fresh(cx);
        note!(cx, Unposted(cx.ops[id].request().context));
        let op = &mut cx.ops[id];
        if op.kind() == Kind::ReceiveMany {
            op.set_error(Some(error));
            return self.exhaust(cx, id);
        }
        op.forget_lengths();
        self.queue_of(op.request()).remove(id.slot());
        cx.finish(id, Err(error), None);
    }

    /// Makes a posted receive wait for another handle of its peer, in its old place in the queue.
    pub fn redirect(&mut self, cx: &mut Context, id: OpId, to: Peer) {
        self.queue_fresh(cx);
        cx.ops[id].redirect(to);
        self.queue_of(cx.ops[id].request())
            .redirect(id.slot(), to.index);
        self.match_posted(cx, id);
    }

    /// Likewise every receive from `from`, oldest first.
    pub fn redirect_all(&mut self, cx: &mut Context, from: SessionId, to: Peer) {
        self.queue_fresh(cx);
        let theirs = self.posted().filter(|&slot| cx.ops[slot].session() == from);
        for id in Vec::from_iter(theirs.map(|slot| cx.ops.id(slot))) {
            self.redirect(cx, id, to);
        }
    }
}
