//! Waiting for a future on a plain thread.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use crossbeam_utils::sync::{Parker, Unparker};

use crate::{Idle, Idler};

/// Waits for a future, in a program that has no executor. It spins briefly, and then sleeps.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let mut future = pin!(future.into_future());
    block_until(None, |context| future.as_mut().poll(context))
}

/// Calls `poll` until it is ready. It is also called when `alarm` has come.
pub(super) fn block_until<R>(
    mut alarm: Option<Instant>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<R>,
) -> R {
    let parker = Parker::new();
    let (waker, mut idler) = (waker_of(&parker), Idler::new(Idle::Sleep));
    loop {
        let is_last_look = idler.should_sleep(false);
        let is_late = is_last_look && alarm.take_if(|at| *at <= Instant::now()).is_some();
        if let Poll::Ready(result) = poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        match alarm {
            _ if !is_last_look || is_late => std::hint::spin_loop(),
            Some(at) => parker.park_deadline(at),
            None => parker.park(),
        }
    }
}

pub(super) fn waker_of(parker: &Parker) -> Waker {
    Arc::new(Unpark(parker.unparker().clone())).into()
}

struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}
