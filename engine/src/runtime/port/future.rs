//! Awaiting one operation.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use atomic_waker::AtomicWaker;
use crossbeam_queue::ArrayQueue;

use super::Shared;
use super::gate::{Request, Sender, Ticket};
use crate::{Completion, Operation};

/// How many futures a port can have in flight before starting one allocates.
const KEPT_REPLIES: usize = 1024;

/// Where the poller leaves one future's completion.
pub(super) struct Reply {
    completion: ArrayQueue<Completion>,
    waker: AtomicWaker,
}

impl Reply {
    pub fn deliver(&self, done: Completion) {
        let earlier = self.completion.force_push(done);
        debug_assert!(earlier.is_none(), "a reply was reused before it was read");
        self.waker.wake();
    }

    pub fn take(&self) -> Option<Completion> {
        self.completion.pop()
    }
}

/// Replies that are empty, and that the poller will not fill.
pub(super) struct Replies(ArrayQueue<Arc<Reply>>);

impl Default for Replies {
    fn default() -> Replies {
        Replies(ArrayQueue::new(KEPT_REPLIES))
    }
}

/// An operation in flight, from [`Port::start`](crate::Port::start). It resolves to the completion.
///
/// Dropping it cancels the operation. The poller keeps the buffer until nothing can touch it, then
/// returns it to its pool. Receiving into a buffer is cancel-safe: a message that the receive had
/// taken goes back to its place, for the next. The buffer of a
/// [`receive_many`](Operation::receive_many) goes to the port instead, where its pieces are.
#[must_use = "dropping this future cancels its operation"]
pub struct Pending {
    ticket: Ticket,
    /// `None` once the completion has been returned.
    reply: Option<Arc<Reply>>,
    sender: Sender,
    shared: Arc<Shared>,
}

impl Pending {
    pub(super) fn start(
        operation: Operation,
        ticket: Ticket,
        mut sender: Sender,
        shared: Arc<Shared>,
    ) -> Pending {
        let fresh = || {
            Arc::new(Reply {
                completion: ArrayQueue::new(1),
                waker: AtomicWaker::new(),
            })
        };
        let reply = Some(shared.replies.0.pop().unwrap_or_else(fresh));
        sender.send(Request::Submit {
            operation,
            ticket,
            reply: reply.clone(),
        });
        Pending {
            ticket,
            reply,
            sender,
            shared,
        }
    }

    /// Asks for the operation to be stopped. The completion says how far it came.
    pub fn cancel(&mut self) {
        if self.reply.is_some() {
            self.sender.send(Request::Cancel(self.ticket));
        }
    }
}

impl Future for Pending {
    type Output = Completion;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion> {
        let reply = self
            .reply
            .take()
            .expect("a finished operation was polled again");
        reply.waker.register(context.waker());
        let Some(done) = reply.completion.pop() else {
            self.reply = Some(reply);
            return Poll::Pending;
        };
        // A kept reply must not keep the task alive.
        reply.waker.take();
        drop(self.shared.replies.0.push(reply));
        Poll::Ready(done)
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Pending({} of port {})",
            self.ticket.number, self.ticket.port
        )
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(reply) = self.reply.take() {
            self.sender.send(Request::Abandon(self.ticket, reply));
        }
    }
}
