//! How time and memory grow with the number of posted receives.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use spinwire::{Buffer, Operation, Tag};

use super::{figure, median, resident_bytes};
use crate::link::{Link, Request};
use crate::report::{Figure, Progress};

pub const SIZE: usize = 8;
const COUNTS: [usize; 4] = [5_000, 10_000, 50_000, 100_000];
const REPEATS: usize = 7;
/// The sender's messages in flight.
const WINDOW: usize = 256;

pub fn survey(link: &mut Link, progress: &Progress) -> Result<Vec<Figure>> {
    let mut buffers = link.end.buffers(COUNTS[COUNTS.len() - 1], SIZE)?;
    let before = resident_bytes()?;
    let (mut figures, mut times) = (Vec::new(), Vec::new());
    // The endpoint keeps its tables, so the counts must ascend for the memory to be theirs.
    for (step, count) in COUNTS.into_iter().enumerate() {
        let runs = (0..REPEATS).map(|_| post_and_match(link, &mut buffers, count));
        let time = median(runs.collect::<Result<_>>()?);
        let bytes = (resident_bytes()? - before) / count as f64;
        let label = format!("{count} receives posted, then matched in reverse");
        figures.push(figure(format!("time-{count}"), label, time, "ms"));
        figures.push(figure(
            format!("memory-{count}"),
            "  memory for each receive",
            bytes,
            "B",
        ));
        times.push(time);
        progress.set((step + 1) as f64 / COUNTS.len() as f64);
    }
    for (few, many) in [(0, 2), (1, 3)] {
        let label = format!("time for {} against {}", COUNTS[many], COUNTS[few]);
        let name = format!("growth-{}", COUNTS[many]);
        figures.push(figure(name, label, times[many] / times[few], "x"));
    }
    Ok(figures)
}

/// The milliseconds from the first receive's posting to the last one's completion.
fn post_and_match(link: &mut Link, buffers: &mut Vec<Buffer>, count: usize) -> Result<f64> {
    let start = Instant::now();
    for (tag, buffer) in (0..).zip(buffers.drain(buffers.len() - count..)) {
        link.end
            .post(Operation::receive(link.peer, Tag(tag), buffer).context(tag))?;
    }
    link.ask::<()>(Request::Countdown(count as u64))?;
    for _ in 0..count {
        let done = link.end.next_success()?;
        ensure!(
            done.bytes() == done.context.to_le_bytes(),
            "a receive matched the wrong message"
        );
        buffers.extend(done.buffer);
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The follower's part: sends each tag below `count`, highest first, with itself as the payload.
pub fn count_down(link: &mut Link, count: u64) -> Result<()> {
    let mut buffers = link.end.buffers(WINDOW, SIZE)?;
    link.tell(())?;
    for tag in (0..count).rev() {
        if buffers.is_empty() {
            buffers.extend(link.end.next_success()?.buffer);
        }
        let mut buffer = buffers.pop().context("a buffer was not handed back")?;
        buffer.copy_from_slice(&tag.to_le_bytes());
        link.end
            .post(Operation::send(link.peer, Tag(tag), buffer))?;
    }
    for _ in buffers.len()..WINDOW {
        link.end.next_success()?;
    }
    Ok(())
}
