//! The shared memory of a host whose ranks all talk to each other. Each rank is a process.
//!
//! A rank prints its address, and reads a line with its number and all addresses. Each later line is a
//! length: it exchanges a message of that length with every other rank, and prints an empty line.

use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, TryRecvError};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use spinwire::{Endpoint, Kind, Operation, Peer, Tag, Transport};

use super::{MIB, PEERS, figure, tenth_and_whole};
use crate::case::Case;
use crate::child::Child;
use crate::report::{Figure, Progress};
use crate::setup::configure;
use crate::{Options, pattern};

pub const LARGE: usize = 128 << 10;
/// Together they would fill a ring of 64 KiB.
const SMALL: [usize; 6] = [1 << 10, 4 << 10, 16 << 10, 16 << 10, 16 << 10, 16 << 10];
/// A rank sends to so many ranks at once, or to fewer if that would take more bytes than this.
const RANKS_AT_ONCE: usize = 32;
const BYTES_AT_ONCE: usize = 1 << 20;

pub fn survey(options: &Options, case: Case, progress: &Progress) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for count in tenth_and_whole(options.count.unwrap_or(PEERS), 2) {
        let mut ranks = start(options, count)?;
        let linking = exchange(&mut ranks, 8)?;
        let (mut seconds, mut most) = (0.0, 0.0f64);
        for (done, len) in SMALL.into_iter().chain([case.size]).enumerate() {
            progress.set(done as f64 / SMALL.len() as f64);
            seconds += exchange(&mut ranks, len)?;
            most = most.max(ranks.iter().map(shared_bytes).sum::<Result<f64>>()?);
        }
        let pairs = (count * (count - 1) / 2) as f64;
        let all = format!("{count} ranks that all talk: shared memory in all");
        figures.extend([
            figure(format!("rings-{count}"), all, most / MIB, "MiB"),
            figure(
                format!("pair-{count}"),
                "  for each pair",
                most / pairs / 1024.0,
                "KiB",
            ),
            figure(
                format!("linking-{count}"),
                "  time to link, for each pair",
                linking / pairs * 1e6,
                "us",
            ),
            figure(
                format!("talking-{count}"),
                "  time for its messages",
                seconds / pairs * 1e6,
                "us",
            ),
        ]);
    }
    Ok(figures)
}

fn start(options: &Options, count: usize) -> Result<Vec<Child>> {
    let verify = options.verify.then_some("--verify");
    let arguments = Vec::from_iter(["crowd"].into_iter().chain(verify));
    let ranks = (0..count).map(|_| Child::spawn(options, &arguments));
    let mut ranks = ranks.collect::<Result<Vec<_>>>()?;
    let addresses = ranks.iter_mut().map(|rank| Ok(rank.address()?.to_string()));
    let addresses = addresses.collect::<Result<Vec<_>>>()?.join(" ");
    for (number, rank) in ranks.iter_mut().enumerate() {
        rank.tell(format_args!("{number} {addresses}"))?;
    }
    Ok(ranks)
}

/// Returns the seconds that it took.
fn exchange(ranks: &mut [Child], len: usize) -> Result<f64> {
    let start = Instant::now();
    ranks.iter_mut().try_for_each(|rank| rank.tell(len))?;
    ranks.iter_mut().try_for_each(Child::done)?;
    Ok(start.elapsed().as_secs_f64())
}

/// A rank's part of the pages of all segments. Over all ranks, each page counts once.
fn shared_bytes(rank: &Child) -> Result<f64> {
    let maps = fs::read_to_string(format!("/proc/{}/smaps", rank.id()))?;
    let kib = |mapping: &str| -> Option<f64> {
        let mut lines = mapping.lines();
        let text = lines.find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"));
        text?.trim().parse().ok()
    };
    let all: Option<f64> = maps.split("/memfd:spinwire-").skip(1).map(kib).sum();
    Ok(1024.0 * all.context("smaps has no Pss")?)
}

/// The life of one rank. It sleeps when it can, since the ranks may far outnumber the CPUs.
pub fn be_a_rank(options: &Options) -> Result<()> {
    let mut endpoint = Endpoint::open(configure(options)?.transports([Transport::Shm]))?;
    endpoint.set_policy(|policy| policy.logs_losses = false);
    writeln!(io::stdout(), "{}", endpoint.address())?;
    let ((sender, lines), waker) = (mpsc::channel(), endpoint.waker()?);
    thread::Builder::new().spawn(move || {
        for line in io::stdin().lock().lines().map_while(Result::ok) {
            drop(sender.send(line));
            waker.wake();
        }
    })?;
    let first = lines.recv()?;
    let mut words = first.split(' ');
    let own: usize = words.next().unwrap_or_default().parse()?;
    let peers = words.map(|address| Ok(endpoint.peer(&address.parse()?)?));
    let mut peers = peers.collect::<Result<Vec<_>>>()?;
    peers.rotate_left(own);
    for round in 0.. {
        let len = loop {
            match lines.try_recv() {
                Ok(line) => break line.parse()?,
                Err(TryRecvError::Empty) => poll_or_sleep(&mut endpoint),
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
        };
        talk(&mut endpoint, &peers[1..], round, len, options.verify)?;
        writeln!(io::stdout())?;
    }
    Ok(())
}

fn poll_or_sleep(endpoint: &mut Endpoint) {
    if !endpoint.poll() {
        endpoint.sleep(None);
    }
}

/// It sends to the ranks so far ahead of it while it receives from those as far behind.
fn talk(
    endpoint: &mut Endpoint,
    others: &[Peer],
    round: u64,
    len: usize,
    verify: bool,
) -> Result<()> {
    let at_once = (BYTES_AT_ONCE / len.max(1)).clamp(1, RANKS_AT_ONCE);
    for first in (0..others.len()).step_by(at_once) {
        let distances = first..others.len().min(first + at_once);
        for distance in distances.clone() {
            let (ahead, behind) = (others[distance], others[others.len() - 1 - distance]);
            let (tag, mut message) = (Tag(round << 32 | distance as u64), endpoint.buffer(len)?);
            if verify {
                pattern::fill(&mut message, tag.0);
            }
            let receive = Operation::receive(behind, tag, endpoint.buffer(len)?);
            for operation in [receive, Operation::send(ahead, tag, message)] {
                endpoint.submit(operation).map_err(spinwire::Error::from)?;
            }
        }
        for _ in 0..2 * distances.len() {
            let done = loop {
                match endpoint.next_completion() {
                    Some(done) => break done,
                    None => poll_or_sleep(endpoint),
                }
            };
            done.result?;
            ensure!(
                done.kind != Kind::Receive || done.len == len,
                "a message is short"
            );
            if verify && done.kind == Kind::Receive {
                pattern::check(done.bytes(), len, done.tag.0)?;
            }
        }
    }
    Ok(())
}
