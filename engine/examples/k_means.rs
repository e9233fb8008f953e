//! Finds the centres of clusters of points that are shared out among ranks, by Lloyd's algorithm.
//!
//! Each step adds up the ranks' partial sums with an allreduce. All ranks get the same bits, so all
//! stop at the same step with no further word between them.
//!
//!     cargo build --example k_means
//!     mpirun -n 4 target/debug/examples/k_means

use std::error::Error;
use std::time::{Duration, Instant};

use spinwire::{Collective, Config, Endpoint, Job, Reduction};

const TRUE_CENTRES: [f64; 3] = [-40.0, 5.0, 70.0];
const POINTS_PER_RANK: usize = 30_000;
const PATIENCE: Duration = Duration::from_secs(60);

/// The points lie evenly within 10 of each true centre.
fn point(index: usize) -> f64 {
    TRUE_CENTRES[index % 3] + 20.0 * ((index as f64 * 0.618_033_988_749_895).fract() - 0.5)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut job = Job::from_env()?;
    let mut endpoint = Endpoint::open(Config::default())?;
    let world = job.group(&mut endpoint)?;
    let first = world.rank() * POINTS_PER_RANK;
    let points = Vec::from_iter((first..first + POINTS_PER_RANK).map(point));

    // The first rank makes the first guess.
    let mut centres = [points[0], points[1], points[2]];
    world.run(&mut endpoint, Collective::broadcast(0, &mut centres))?;
    loop {
        // For each centre, the sum of its points and their number.
        let mut sums = [[0.0; 2]; 3];
        for point in &points {
            let distance = |&at: &usize| (point - centres[at]).abs();
            let nearest = (0..3).min_by(|a, b| distance(a).total_cmp(&distance(b)));
            let [sum, count] = &mut sums[nearest.ok_or("no centre")?];
            (*sum, *count) = (*sum + point, *count + 1.0);
        }
        let allreduce = Collective::allreduce_in_place(sums.as_flattened_mut(), Reduction::Sum);
        world.run(&mut endpoint, allreduce.deadline(Instant::now() + PATIENCE))?;
        let moved = sums.map(|[sum, count]| sum / count);
        if std::mem::replace(&mut centres, moved) == moved {
            break;
        }
    }

    // This one does not block, so it owns its buffers until it has ended.
    let buffers = (centres, vec![0.0; 3 * world.size()]);
    let request = world.start(&mut endpoint, buffers, |(own, all)| {
        Collective::allgather(own, all)
    });
    let is_near = |(found, true_one): (&f64, f64)| (found - true_one).abs() < 0.1;
    assert!(centres.iter().zip(TRUE_CENTRES).all(is_near));
    let (outcome, (_, all)) = request.wait(&mut endpoint);
    outcome?;
    assert!(all.chunks(3).all(|theirs| theirs == centres));

    if world.rank() == 0 {
        println!(
            "a job of {} agrees on the centres {centres:.2?}",
            world.size()
        );
    }
    endpoint.close(Instant::now() + PATIENCE)?;
    Ok(job.finish()?)
}
