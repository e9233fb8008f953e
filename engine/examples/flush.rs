//! Acknowledged RMA: "my buffer is free" and "the target has it" are separate events.
//!
//!     cargo run --example flush

mod common;

use common::{Result, next, open, run};
use spinwire::{Config, Error, Kind, Level, Operation, Rights, Transport};

const PUTS: u64 = 500;

fn main() -> Result {
    // Over TCP the target must poll to apply a put, which lets this example hold it back.
    let tcp = Config::default().transports([Transport::Tcp]);
    let (mut writer, mut target) = (open(tcp.clone())?, open(tcp)?);
    let region = target
        .domain()
        .allocate(8 * PUTS as usize, Rights::READ_WRITE)?;
    let (peer, remote) = (writer.peer(target.address())?, region.remote());

    // A refused put fails alone, and leaves the link usable.
    let stray = Operation::put(peer, writer.buffer(8)?, remote.at(8 * PUTS));
    assert_eq!(
        run(&mut writer, stray, &mut target)?.result,
        Err(Error::OutOfBounds)
    );
    assert_eq!(
        run(&mut writer, Operation::flush(peer), &mut target)?.result,
        Err(Error::OutOfBounds)
    );

    let acks_before = writer.stats().traffic.acks_received;
    for index in 0..PUTS {
        let word = writer.domain().pool().copy_of(&index.to_le_bytes())?;
        writer.submit(Operation::put(peer, word, remote.at(8 * index)).level(Level::Reusable))?;
    }
    writer.flush(peer)?;

    // Every buffer comes back while the target does nothing. The flush does not end.
    let mut returned = 0;
    while returned < PUTS {
        writer.poll();
        while let Some(done) = writer.next_completion() {
            assert_eq!((done.kind, done.result), (Kind::Put, Ok(())));
            returned += 1;
        }
    }

    let flushed = next(&mut writer, &mut target);
    assert_eq!((flushed.kind, flushed.result), (Kind::Flush, Ok(())));
    for index in 0..PUTS {
        let mut word = [0; 8];
        region.read(8 * index as usize, &mut word)?;
        assert_eq!(u64::from_le_bytes(word), index);
    }
    let acks = writer.stats().traffic.acks_received - acks_before;
    println!("{PUTS} puts are visible at the target; acknowledgements: {acks}");
    Ok(())
}
