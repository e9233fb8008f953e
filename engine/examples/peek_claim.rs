//! Peek and claim: receive a message of unknown length, which no other receive can take meanwhile.
//!
//!     cargo run --example peek_claim

mod common;

use common::{Result, open, run};
use spinwire::{Config, Error, Operation, Tag};

const TAG: Tag = Tag(7);

fn main() -> Result {
    let mut sender = open(Config::default())?;
    let mut receiver = open(Config::default())?;

    // A miss is a completion like any other.
    let miss = run(&mut receiver, Operation::peek(None, TAG), &mut sender)?;
    assert_eq!(miss.result, Err(Error::NoMessage));

    let large = b"spinwire".repeat(1 << 17);
    let peer = sender.peer(receiver.address())?;
    sender.send(peer, TAG, sender.domain().pool().copy_of(&large)?)?;
    sender.inject(peer, TAG, b"second")?;

    let found = loop {
        let outcome = run(&mut receiver, Operation::claim(None, TAG), &mut sender)?;
        if outcome.result != Err(Error::NoMessage) {
            break outcome;
        }
        sender.poll();
    };
    let claim = found.claim.ok_or("the peek failed")?;
    println!("claimed a message of {} bytes", found.message_len);

    // The claimed message is hidden, so an ordinary receive gets the one behind it.
    let receive = Operation::receive(None, TAG, receiver.buffer(64)?);
    assert_eq!(run(&mut receiver, receive, &mut sender)?.bytes(), b"second");

    let receive = Operation::receive_claimed(claim, receiver.buffer(found.message_len)?);
    assert!(run(&mut receiver, receive, &mut sender)?.bytes() == large);
    println!("received it whole, after the message sent behind it");
    Ok(())
}
