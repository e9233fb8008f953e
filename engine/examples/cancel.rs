//! Cancel and deadlines: take a buffer back from a peer that has stopped answering.
//!
//!     cargo run --example cancel

mod common;

use std::time::{Duration, Instant};

use common::{Result, open, run};
use spinwire::{Config, Error, Level, Operation, Tag};

const BULK: Tag = Tag(1);
const NOTE: Tag = Tag(2);

fn main() -> Result {
    let mut sender = open(Config::default())?;
    let mut receiver = open(Config::default())?;
    let peer = sender.peer(receiver.address())?;
    let hello = Operation::send(peer, Tag(0), sender.buffer(0)?).level(Level::Received);
    run(&mut sender, hello, &mut receiver)?.result?;

    // From here the receiver is not polled, as if its process had been stopped.
    let send = sender.send(peer, BULK, sender.buffer(16 << 20)?)?;
    sender.poll();
    sender.cancel(send);
    let cancelled = loop {
        sender.poll();
        if let Some(done) = sender.next_completion() {
            break done;
        }
    };
    assert!(matches!(cancelled.result, Err(Error::Cancelled(_))));
    println!("the send: {}", cancelled.result.unwrap_err());

    // The buffer is ours again, so overwriting it can do no harm.
    cancelled.buffer.ok_or("no buffer")?.fill(0xEE);

    // The receiver wakes up. The link still works, and the cancelled message is gone.
    sender.inject(peer, NOTE, b"still linked")?;
    let note = Operation::receive(None, NOTE, receiver.buffer(64)?);
    assert_eq!(
        run(&mut receiver, note, &mut sender)?.bytes(),
        b"still linked"
    );

    let soon = Instant::now() + Duration::from_millis(50);
    let bulk = Operation::receive(None, BULK, receiver.buffer(16 << 20)?).deadline(soon);
    let outcome = run(&mut receiver, bulk, &mut sender)?.result;
    assert!(matches!(outcome, Err(Error::TimedOut(_))));
    println!("a receive for it: {}", outcome.unwrap_err());
    Ok(())
}
