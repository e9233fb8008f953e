//! Large transfers arrive whole, and leave nothing behind in the engine's pools.
//!
//!     cargo run --example large_transfer

mod common;

use common::{Result, next, open, run};
use spinwire::{Config, InUse, Operation, Tag};

const CHUNK: usize = 64 << 10;

fn main() -> Result {
    // Small fragments and a narrow window make every transfer a long pipeline.
    let config = Config::default().chunk(CHUNK).transfer_window(2);
    let (mut sender, mut receiver) = (open(config.clone())?, open(config)?);
    let peer = sender.peer(receiver.address())?;

    for len in [100 * CHUNK - 1, 100 * CHUNK, 100 * CHUNK + 1] {
        // The period is prime, so a fragment in the wrong place would show.
        let message = Vec::from_iter((0..len).map(|offset| ((len + offset) % 251) as u8));
        sender.send(peer, Tag(1), sender.domain().pool().copy_of(&message)?)?;
        let receive = Operation::receive(None, Tag(1), receiver.buffer(len)?);
        let received = run(&mut receiver, receive, &mut sender)?;
        received.result?;
        next(&mut sender, &mut receiver).result?;
        assert!(received.bytes() == message);
        println!("{len} bytes arrived whole");
    }

    assert_eq!(sender.stats().in_use, InUse::default());
    assert_eq!(receiver.stats().in_use, InUse::default());
    println!("every slot, copy and fragment is back in its pool");
    Ok(())
}
