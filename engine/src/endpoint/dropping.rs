//! Dropping an endpoint, which loses nothing that its program takes to be sent.
//!
//! Waiting in place could last for ever, since the receiver may belong to the dropping thread. So
//! another thread delivers what is left, and the process waits for it as it exits.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{process, thread};

use crate::Endpoint;

/// How long dropping an endpoint waits for its peers.
const PATIENCE: Duration = Duration::from_millis(100);
/// After this long, an exit says what it is waiting for.
const SILENT_WAIT: Duration = Duration::from_secs(5);

/// A process id, above the number of its threads that are delivering. A forked child, which has
/// none of them, finds neither its own id nor a lock.
static DELIVERING: AtomicU64 = AtomicU64::new(0);

/// Closes with a deadline of a tenth of a second. If live peers have yet to take sends that count as
/// complete, a thread goes on delivering those, and the process does not exit before it has.
///
/// With raw memory in flight, the drop waits for that itself. To give up at a deadline instead, call
/// [`close`](Endpoint::close).
impl Drop for Endpoint {
    fn drop(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        let mut heir = None;
        if thread::panicking() && self.wire.holds_frames() {
            // The panic may be a packer's, in the middle of a frame.
            self.abort();
        } else if self.deliver_until(deadline) || thread::panicking() {
            // A program that has failed must not be kept from ending.
            let _ = self.close(deadline);
        } else {
            heir = self
                .protocol
                .can_leak_held_memory()
                .then(start_heir)
                .flatten();
            if heir.is_none() {
                let _ = self.close_when_delivered(PATIENCE);
            }
        }
        // SAFETY: this is the only place that takes them, and `successor` uses neither field.
        let (protocol, wire) = unsafe {
            (
                ManuallyDrop::take(&mut self.protocol),
                ManuallyDrop::take(&mut self.wire),
            )
        };
        match heir {
            Some(heir) => drop(heir.send(self.successor(protocol, wire))),
            None => drop((protocol, wire)),
        }
    }
}

/// Starts a thread that closes the endpoint that it is sent.
fn start_heir() -> Option<mpsc::Sender<Endpoint>> {
    let (sender, receiver) = mpsc::channel::<Endpoint>();
    let delivery = Delivery::begin()?;
    let deliver = move || {
        if let Ok(mut endpoint) = receiver.recv()
            && let Err(error) = endpoint.close_when_delivered(PATIENCE)
        {
            crate::log::info!("a dropped endpoint closed without every peer's goodbye: {error}");
        }
        drop(delivery);
    };
    let named = thread::Builder::new().name("spinwire-closer".into());
    named.spawn(deliver).ok().map(|_| sender)
}

/// Holds up the process's exit for as long as it lives.
struct Delivery;

impl Delivery {
    fn begin() -> Option<Delivery> {
        let none = none_delivering();
        let is_first = DELIVERING.load(SeqCst) >> 32 != none >> 32;
        // SAFETY: the handler takes no arguments, and may run at any time.
        if is_first && unsafe { libc::atexit(await_deliveries) } != 0 {
            return None;
        }
        let one_more = |now| {
            Some(if now >> 32 == none >> 32 {
                now + 1
            } else {
                none + 1
            })
        };
        DELIVERING
            .fetch_update(SeqCst, SeqCst, one_more)
            .ok()
            .map(|_| Delivery)
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        DELIVERING.fetch_sub(1, SeqCst);
    }
}

fn none_delivering() -> u64 {
    u64::from(process::id()) << 32
}

extern "C" fn await_deliveries() {
    let (none, mut began) = (none_delivering(), Some(Instant::now()));
    while (none + 1..none + (1 << 32)).contains(&DELIVERING.load(SeqCst)) {
        if began
            .take_if(|began| began.elapsed() > SILENT_WAIT)
            .is_some()
        {
            // This thread's local state is gone, and a subscriber may need it.
            let _ = thread::Builder::new().spawn(|| {
                crate::log::error!(
                    "the exit waits for a peer to receive what a dropped endpoint sent: \
                     have it receive or close, or give up with Endpoint::close"
                )
            });
        }
        thread::sleep(Duration::from_millis(1));
    }
}
