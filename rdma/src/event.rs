//! Asynchronous events. A device has one queue of them, so whichever thread reads it passes each
//! event on to every subscriber.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ibverbs_sys::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::{CompletionQueue, Device, Error};

/// Something that happened outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The port lost its link.
    PortDown,
    /// The queue pair with this number went to the error state.
    QueuePairFailed(u32),
    /// The queue pair with this number, in the error state, will take no more shared receives.
    LastReceiveTaken(u32),
    /// The completion queue, a shared receive queue that feeds it or the whole device is broken.
    Fatal,
}

/// The events that concern one completion queue and its queue pairs.
#[derive(Debug)]
pub struct Events {
    device: Device,
    mailbox: Arc<Mailbox>,
}

#[derive(Debug)]
struct Mailbox {
    /// The address of the subscriber's completion queue.
    queue: usize,
    events: Mutex<VecDeque<Event>>,
    /// Readable while `events` has any.
    bell: OwnedFd,
}

#[derive(Default)]
pub(crate) struct Subscribers {
    mailboxes: Mutex<Vec<Weak<Mailbox>>>,
    device_failed: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Events {
    /// Subscribes to the events of `queue`, of its queue pairs and of its port.
    pub fn new(queue: &CompletionQueue) -> Result<Self, Error> {
        let device = queue.device().clone();
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let mailbox = Arc::new(Mailbox {
            queue: queue.as_ptr().addr(),
            events: Mutex::default(),
            bell: bell.map_err(|error| Error::call("eventfd", error))?,
        });
        // What happened before now is news only to earlier subscribers.
        distribute(&device);
        let mut mailboxes = lock(&device.subscribers().mailboxes);
        mailboxes.retain(|mailbox| mailbox.strong_count() > 0);
        mailboxes.push(Arc::downgrade(&mailbox));
        drop(mailboxes);
        Ok(Self { device, mailbox })
    }

    /// Takes the next event without waiting. Costs a system call.
    pub fn take(&self) -> Option<Event> {
        distribute(&self.device);
        let mut events = lock(&self.mailbox.events);
        let event = events.pop_front()?;
        if events.is_empty() {
            // Fails only when the bell is already silent.
            let _ = rustix::io::read(&self.mailbox.bell, &mut [0; 8]);
        }
        Some(event)
    }

    /// One of these is readable whenever [`take`](Self::take) has something to return.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.device.event_descriptor(), self.mailbox.bell.as_fd()]
    }
}

impl Subscribers {
    pub fn device_failed(&self) -> bool {
        self.device_failed.load(Ordering::Relaxed)
    }
}

/// Moves the device's pending events to the mailboxes that they concern.
fn distribute(device: &Device) {
    let verbs = device.verbs();
    // Held throughout, so that two readers cannot change the order of events.
    let mailboxes = lock(&device.subscribers().mailboxes);
    let mut raw = ibv_async_event::default();
    // SAFETY: the context is open, and its descriptor does not block.
    while unsafe { (verbs.ibv_get_async_event)(device.context(), &mut raw) } == 0 {
        // SAFETY: the event is fresh, and is acknowledged once, after its last use.
        let decoded = unsafe {
            let decoded = decode(&raw, device.port().number);
            (verbs.ibv_ack_async_event)(&mut raw);
            decoded
        };
        if raw.event_type == IBV_EVENT_DEVICE_FATAL {
            device
                .subscribers()
                .device_failed
                .store(true, Ordering::Relaxed);
        }
        let Some((event, queue)) = decoded else {
            continue;
        };
        for mailbox in mailboxes.iter().filter_map(Weak::upgrade) {
            if queue.is_none_or(|queue| queue == mailbox.queue) {
                let mut events = lock(&mailbox.events);
                events.push_back(event);
                // Fails only when the bell has been rung 2^64 times.
                let _ = rustix::io::write(&mailbox.bell, &1u64.to_ne_bytes());
            }
        }
    }
}

/// The event, and the address of the completion queue that it concerns unless it concerns all.
///
/// # Safety
/// `raw` came from the device and is not yet acknowledged, which keeps its object alive.
unsafe fn decode(raw: &ibv_async_event, port: u8) -> Option<(Event, Option<usize>)> {
    // SAFETY: the event's type says which member of the union is set.
    unsafe {
        let of_pair = |event: fn(u32) -> Event| {
            let pair = raw.element.qp;
            Some((event((*pair).qp_num), Some((*pair).send_cq.addr())))
        };
        let of_port = |event| (raw.element.port_num == port.into()).then_some((event, None));
        match raw.event_type {
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                of_pair(Event::QueuePairFailed)
            }
            IBV_EVENT_QP_LAST_WQE_REACHED => of_pair(Event::LastReceiveTaken),
            IBV_EVENT_PORT_ERR => of_port(Event::PortDown),
            IBV_EVENT_CQ_ERR => Some((Event::Fatal, Some(raw.element.cq.addr()))),
            IBV_EVENT_SRQ_ERR => Some((Event::Fatal, Some((*raw.element.srq).srq_context.addr()))),
            IBV_EVENT_DEVICE_FATAL => Some((Event::Fatal, None)),
            _ => None,
        }
    }
}
