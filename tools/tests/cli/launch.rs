//! `Job` under the real launchers. They start this test binary again, to run one test as a rank.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use spinwire::Rank;
use spinwire::{Completion, Config, Endpoint, Job, RemoteRegion, Rights, Tag};

use crate::{ISOLATED, SPINWIRE, loopback, output, watched};

const OPEN_MPI: &[&str] = &["mpirun.openmpi", "--oversubscribe"];
const MPICH: &[&str] = &["mpiexec.mpich"];
/// Set for a job whose rank 1 is to fail.
const FAIL: &str = "LAUNCH_TEST_FAIL";

fn launch(launcher: &[&str], ranks: usize) -> Command {
    let mut command = watched(ISOLATED);
    command.args(launcher).args(["-n", &ranks.to_string()]);
    command
}

fn launch_ranks(launcher: &[&str], ranks: usize) -> Command {
    let mut command = launch(launcher, ranks);
    command.arg(std::env::current_exe().unwrap());
    command.args([
        "--exact",
        "launch::every_rank_reads_its_neighbour",
        "--nocapture",
    ]);
    command
}

fn wait(endpoint: &mut Endpoint) -> Completion {
    let limit = Instant::now() + Duration::from_secs(50);
    loop {
        if let Some(done) = endpoint.next_completion() {
            done.result.unwrap();
            return done;
        }
        assert!(Instant::now() < limit, "stuck:\n{}", endpoint.dump());
        if !endpoint.poll() {
            endpoint.sleep(Some(Duration::from_secs(1)));
        }
    }
}

/// Run by itself, this is the test of a job of one.
#[test]
fn every_rank_reads_its_neighbour() {
    let mut job = Job::from_env().unwrap();
    let (rank, size) = (job.rank(), job.size());
    let told = Rank::from_env();
    assert_eq!((told.global, told.local), (rank, rank));
    assert!(told.on_host.is_none_or(|ranks| ranks == size));
    assert!(
        rank != 1 || std::env::var_os(FAIL).is_none(),
        "told to fail"
    );

    let mut endpoint = Endpoint::open(loopback()).unwrap();
    let peers = job.peers(&mut endpoint);
    let peers = peers.unwrap_or_else(|error| panic!("{error}"));
    let addresses = job.exchange(&endpoint.address().clone()).unwrap();
    assert_eq!(
        peers,
        Vec::from_iter(
            addresses
                .iter()
                .map(|address| endpoint.peer(address).unwrap())
        )
    );
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);

    // Registered memory, unlike allocated memory, can be read only while its owner polls.
    let name = |rank: usize| format!("rank {rank:04}").into_bytes();
    let mine = endpoint.domain().pool().copy_of(&name(rank)).unwrap();
    let region = endpoint.domain().register(mine, Rights::READ).unwrap();
    endpoint
        .inject(peers[left], Tag(0), &region.remote().to_bytes())
        .unwrap();
    endpoint
        .receive(
            peers[right],
            Tag(0),
            endpoint.buffer(RemoteRegion::LEN).unwrap(),
        )
        .unwrap();
    let remote = RemoteRegion::from_bytes(wait(&mut endpoint).bytes().try_into().unwrap());

    // One rank reads at a time, from a neighbour that is by then inside the barrier.
    for reader in 0..size {
        job.barrier(&mut endpoint).unwrap();
        if reader == rank {
            endpoint
                .get(
                    peers[right],
                    endpoint.buffer(region.len()).unwrap(),
                    remote.at(0),
                )
                .unwrap();
            assert_eq!(wait(&mut endpoint).bytes(), name(right));
        }
        job.barrier(&mut endpoint).unwrap();
    }
    job.finish().unwrap();
    println!("rank {rank} of {size} is done");
}

fn a_job_runs(launcher: &[&str]) {
    let printed = output(&mut launch_ranks(launcher, 3));
    for rank in 0..3 {
        assert!(
            printed.contains(&format!("rank {rank} of 3 is done")),
            "{printed}"
        );
    }

    // The other ranks are waiting for this one, so only the launcher can end them.
    let failed = launch_ranks(launcher, 3).env(FAIL, "1").output().unwrap();
    // MPICH's launcher can die of telling a proxy to stop that has already gone.
    assert!(
        !matches!(failed.status.code(), Some(0 | 124 | 137) | None)
            || failed.status.signal() == Some(libc::SIGPIPE),
        "{failed:?}"
    );
}

#[test]
fn a_job_runs_under_open_mpi() {
    a_job_runs(OPEN_MPI);
}

#[test]
fn a_job_runs_under_mpich() {
    a_job_runs(MPICH);
}

/// Open MPI binds each of two ranks to a core, and MPICH leaves them unbound.
#[test]
fn two_ranks_place_their_pollers_apart() {
    let cpus = Config::default()
        .poller(spinwire::Poller::auto().count(2))
        .placements()
        .unwrap();
    let room = if cpus[0].cpu == cpus[1].cpu { 1 } else { 2 };
    for launcher in [OPEN_MPI, MPICH] {
        let printed = output(launch(launcher, 2).args([SPINWIRE, "check", "/dev/null", "--json"]));
        let ranks = printed
            .lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let mut used =
            Vec::from_iter(ranks.map(|rank| rank["pollers"][0]["cpu"].as_u64().unwrap()));
        used.dedup();
        assert_eq!(used.len(), room, "{printed}");
    }
}

#[test]
fn a_fence_that_times_out_names_the_launchers_limit() {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/impatient-pmix.c");
    let flags = [
        "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-o",
    ];
    output(
        watched("cc")
            .args(flags)
            .arg(folder.path().join("libpmix.so.2")),
    );
    let mut rank = watched(std::env::current_exe().unwrap().to_str().unwrap());
    rank.args(["--exact", "launch::every_rank_reads_its_neighbour"]);
    rank.env("PMIX_RANK", "0")
        .env("LD_LIBRARY_PATH", folder.path());
    let printed = String::from_utf8(rank.output().unwrap().stdout).unwrap();
    assert!(printed.contains("SLURM_PMIX_TIMEOUT"), "{printed}");
}

#[test]
fn two_ranks_are_the_two_ends_of_a_benchmark() {
    let bench = |launcher, more: &[&str]| {
        let mut command = launch(launcher, 2);
        command.args([
            SPINWIRE,
            "bench",
            "rate",
            "--size",
            "8",
            "--iterations",
            "9",
        ]);
        command.args(["--verify", "--json"]).args(more);
        command
    };
    for (launcher, transport, pairs) in [(OPEN_MPI, "tcp", 1), (MPICH, "shm", 2)] {
        let more = ["--transport", transport, "--pollers", &pairs.to_string()];
        // Anything but one line would not parse.
        let row: serde_json::Value = output(&mut bench(launcher, &more)).parse().unwrap();
        assert!(
            row["transport"] == transport && row["iterations"] == 9 * pairs,
            "{row}"
        );
        assert!(pairs > 1 || row["cpus"][0][0] != row["cpus"][0][1], "{row}");
    }
}

/// The first rank fails while the launcher still talks to the others, which often kills MPICH's.
#[test]
fn the_error_of_a_rank_that_fails_at_once_is_shown() {
    for _ in 0..40 {
        let crowd = launch(MPICH, 8).args([SPINWIRE, "bench"]).output().unwrap();
        let message = String::from_utf8_lossy(&crowd.stderr);
        assert!(
            crowd.status.code() == Some(1) && message.contains("start 2"),
            "{crowd:?}"
        );
    }
}
