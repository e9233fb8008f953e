//! Solves Laplace's equation by Jacobi sweeps, on a grid whose rows are shared out among ranks.
//!
//! A rank hands its halo exchange to a port, and updates its inner rows while the poller moves the
//! edges. At the end each rank checks its rows, bit for bit, against a serial solver.
//!
//!     cargo build --example jacobi
//!     mpirun -n 4 target/debug/examples/jacobi

use std::ops::Range;
use std::time::{Duration, Instant};

use spinwire::{Config, Engine, Error, Idle, Job, Peer, Port, Tag};

const COLUMNS: usize = 256;
const ROWS_PER_RANK: usize = 24;
const SWEEPS: usize = 200;
const HALO: Tag = Tag(1);
const PATIENCE: Duration = Duration::from_secs(60);

type Row = [f64; COLUMNS];

/// Some rows of the grid, between two halo rows. The outermost rows and columns never change.
fn initial(rows: Range<usize>) -> Vec<Row> {
    let row = |row| std::array::from_fn(|column| ((row * 31 + column * 17) % 101) as f64);
    (rows.start..rows.end + 2).map(row).collect()
}

/// Computes the next value of each row of `now` but the first and the last.
fn update(now: &[Row], next: &mut [Row]) {
    for ([above, here, below], next) in now.array_windows().zip(next) {
        for at in 1..COLUMNS - 1 {
            next[at] = (above[at] + below[at] + here[at - 1] + here[at + 1]) / 4.0;
        }
    }
}

fn solve(mut now: Vec<Row>, port: &Port, sides: [Option<Peer>; 2]) -> Result<Vec<Row>, Error> {
    let (mut next, last) = (now.clone(), now.len() - 2);
    for _ in 0..SWEEPS {
        let [top, own @ .., bottom] = &mut now[..] else {
            unreachable!("there are two halo rows")
        };
        port.scope(PATIENCE, |scope| {
            let borders = [(&own[0], top), (&own[last - 1], bottom)];
            for (neighbour, (edge, halo)) in sides.into_iter().zip(borders) {
                if let Some(neighbour) = neighbour {
                    scope.receive(neighbour, HALO, halo);
                    scope.send(neighbour, HALO, edge);
                }
            }
            // These rows need no halo, so they are computed while the messages travel.
            update(own, &mut next[2..]);
        })?;
        update(&now[..3], &mut next[1..]);
        update(&now[last - 1..], &mut next[last..]);
        std::mem::swap(&mut now, &mut next);
    }
    Ok(now)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut job = Job::from_env()?;
    let (rank, ranks) = (job.rank(), job.size());
    // A sleeping poller leaves the core to the solver. With cores to spare, set SPINWIRE_IDLE=spin.
    let engine = Engine::start(Config::default().or(Config::default().idle(Idle::Sleep)))?;
    let port = engine.port(0);
    let addresses = job.exchange(port.address())?;
    let peer = |rank: usize| addresses.get(rank).map(|it| port.peer(it)).transpose();
    let (above, below) = (peer(rank.wrapping_sub(1))?, peer(rank + 1)?);

    let rows = rank * ROWS_PER_RANK..(rank + 1) * ROWS_PER_RANK;
    let mine = solve(initial(rows.clone()), &port, [above, below])?;
    let whole = solve(initial(0..ranks * ROWS_PER_RANK), &port, [None, None])?;
    assert!(mine[1..=ROWS_PER_RANK] == whole[1..][rows], "wrong rows");

    let link = below.and_then(|peer| port.peer_stats(peer).ok()?.transport);
    job.barrier_with(|| false)?;
    if rank == 0 {
        let over = link.map(|it| format!(" over {it}")).unwrap_or_default();
        println!("a job of {ranks}{over} agrees with the serial solver");
    }
    engine.close(Instant::now() + PATIENCE)?;
    Ok(job.finish()?)
}
