//! Solves Laplace's equation by Jacobi sweeps, on a grid whose rows are shared out among ranks.
//!
//! A rank hands its halo exchange to a port, and updates its inner rows while the poller moves the
//! edges. At the end each rank checks its rows, bit for bit, against a serial solver.
//!
//!     cargo build --example jacobi
//!     mpirun -n 4 target/debug/examples/jacobi

use std::error::Error;
use std::ops::Range;
use std::time::{Duration, Instant};

use spinwire::{Buffer, Config, Engine, Idle, Job, Kind, Operation, Peer, Port, Tag};

const COLUMNS: usize = 256;
const ROWS_PER_RANK: usize = 24;
const SWEEPS: u64 = 200;
const PATIENCE: Duration = Duration::from_secs(60);

type Row = [f64; COLUMNS];

/// Some rows of the grid, between two halo rows. The outermost rows and columns never change.
struct Slab {
    now: Vec<Row>,
    next: Vec<Row>,
}

impl Slab {
    fn new(rows: Range<usize>) -> Slab {
        let start = |row| std::array::from_fn(|column| ((row * 31 + column * 17) % 101) as f64);
        let now = Vec::from_iter((rows.start..rows.end + 2).map(start));
        Slab {
            next: now.clone(),
            now,
        }
    }

    fn update(&mut self, rows: impl IntoIterator<Item = usize>) {
        for row in rows {
            let [above, here, below] = [row - 1, row, row + 1].map(|row| &self.now[row]);
            for at in 1..COLUMNS - 1 {
                self.next[row][at] = (above[at] + below[at] + here[at - 1] + here[at + 1]) / 4.0;
            }
        }
    }

    fn advance(&mut self) {
        std::mem::swap(&mut self.now, &mut self.next);
    }
}

/// The rank on one side: it gets our `edge` row, and its own becomes our `halo` row.
struct Neighbour {
    peer: Peer,
    edge: usize,
    halo: usize,
}

fn sweep(
    number: u64,
    slab: &mut Slab,
    port: &mut Port,
    neighbours: &[Neighbour],
    buffers: &mut Vec<Buffer>,
) -> Result<(), Box<dyn Error>> {
    for &Neighbour { peer, edge, halo } in neighbours {
        let (incoming, mut outgoing) = buffers.pop().zip(buffers.pop()).ok_or("out of buffers")?;
        for (bytes, value) in outgoing.as_chunks_mut().0.iter_mut().zip(slab.now[edge]) {
            *bytes = value.to_le_bytes();
        }
        port.submit(Operation::receive(peer, Tag(number), incoming).context(halo as u64))?;
        port.submit(Operation::send(peer, Tag(number), outgoing))?;
    }

    // These rows need no halo, so they are computed while the messages travel.
    slab.update(2..ROWS_PER_RANK);

    while buffers.len() < 2 * neighbours.len() {
        if !port.wait(PATIENCE) {
            return Err(format!("a neighbour is stuck:\n{}", port.dump()?).into());
        }
        // A neighbour's death also fails the operations toward it, so events add nothing here.
        port.next_event();
        let Some(done) = port.next_completion() else {
            continue;
        };
        done.result?;
        if done.kind == Kind::Receive {
            let halo = &mut slab.now[done.context as usize];
            for (value, bytes) in halo.iter_mut().zip(done.bytes().as_chunks().0) {
                *value = f64::from_le_bytes(*bytes);
            }
        }
        buffers.extend(done.buffer);
    }
    slab.update([1, ROWS_PER_RANK]);
    slab.advance();
    Ok(())
}

fn solve_alone(rows: usize) -> Vec<Row> {
    let mut grid = Slab::new(0..rows);
    for _ in 0..SWEEPS {
        grid.update(1..=rows);
        grid.advance();
    }
    grid.now
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut job = Job::from_env()?;
    let (rank, ranks) = (job.rank(), job.size());
    // A sleeping poller leaves the core to the solver. With cores to spare, set SPINWIRE_IDLE=spin.
    let engine = Engine::start(Config::default().or(Config::default().idle(Idle::Sleep)))?;
    let mut port = engine.port(0);
    let addresses = job.exchange(port.address())?;

    let mut neighbours = Vec::new();
    let sides = [
        (rank.wrapping_sub(1), 1, 0),
        (rank + 1, ROWS_PER_RANK, ROWS_PER_RANK + 1),
    ];
    for (other, edge, halo) in sides {
        if let Some(address) = addresses.get(other) {
            neighbours.push(Neighbour {
                peer: port.peer(address)?,
                edge,
                halo,
            });
        }
    }
    let rows = (0..2 * neighbours.len()).map(|_| port.pool().take(size_of::<Row>()));
    let mut buffers = rows.collect::<Result<Vec<_>, _>>()?;
    let first = rank * ROWS_PER_RANK;
    let mut slab = Slab::new(first..first + ROWS_PER_RANK);
    for number in 0..SWEEPS {
        sweep(number, &mut slab, &mut port, &neighbours, &mut buffers)?;
    }

    let expected = solve_alone(ranks * ROWS_PER_RANK);
    if slab.now[1..=ROWS_PER_RANK] != expected[first + 1..=first + ROWS_PER_RANK] {
        return Err(format!("rank {rank} differs from the serial solver").into());
    }
    let link = neighbours
        .first()
        .map(|it| port.peer_stats(it.peer))
        .transpose()?;
    job.barrier_with(|| false)?;
    if rank == 0 {
        let over = link
            .and_then(|link| link.transport)
            .map(|it| format!(" over {it}"));
        println!(
            "a job of {ranks}{} agrees with the serial solver",
            over.unwrap_or_default()
        );
    }
    engine.close(Instant::now() + PATIENCE)?;
    Ok(job.finish()?)
}
