//! The pollers of MPI ranks, on two packages of four cores.

use super::*;

/// Each rank's pollers, when the ranks have these bindings.
fn beside(cpuset: &str, bindings: &[&str], entries: &[Poller]) -> Result<Vec<Vec<usize>>, String> {
    let (_folder, mut machine) = two_sockets(cpuset);
    machine.cpuset = machine.binding().into();
    let place = |(local, binding): (usize, &&str)| {
        let bound = machine.bound_to(&cpu_list::parse(binding).unwrap());
        let rank = Rank::new(local, local).among(bindings.len());
        let placed = beside::place(&bound, entries, Idle::Spin, rank);
        Ok(Vec::from_iter(
            placed
                .map_err(|error| error.to_string())?
                .iter()
                .map(|it| it.cpu),
        ))
    };
    bindings.iter().enumerate().map(place).collect()
}

#[test]
fn automatic_pollers_keep_off_the_cores_that_compute() {
    let every_core = ["0,8", "1,9", "2,10", "3,11", "4,12", "5,13", "6,14", "7,15"];
    let (first, second) = ("0-3,8-11", "4-7,12-15");
    for (cpuset, bindings, expected) in [
        ("0-15", &every_core[..4], &[7, 6, 5, 4][..]),
        ("0-15", &["0,8", "4,12", "1,9", "5,13"], &[7, 6, 3, 2]),
        ("0-15", &every_core[..6], &[7, 6, 10, 11, 12, 13]),
        ("0-15", &every_core, &[8, 9, 10, 11, 12, 13, 14, 15]),
        ("0-15", &["0-1,8-9", "2-3,10-11", "4-5,12-13"], &[1, 3, 5]),
        ("0-15", &[first, second], &[3, 7]),
        ("0-15", &[first, first], &[3, 2]),
        ("0-15", &[first, second, first, second], &[3, 6, 1, 15]),
        ("0-15", &["0-15"; 3], &[7, 6, 5]),
        ("0-15", &["6", "7"], &[5, 4]),
        ("0-1", &["0"], &[1]),
        ("0-1", &["1"], &[0]),
        ("0-1", &["0", "1"], &[0, 1]),
    ] {
        let placed = beside(cpuset, bindings, &[Poller::auto()]).unwrap();
        assert_eq!(placed.concat(), expected, "{bindings:?}");
    }
}

#[test]
fn a_pool_or_a_device_gives_each_rank_another_core() {
    let pool = [Poller::cpus("2-5").count(1)];
    assert_eq!(
        beside("0-15", &["0", "1", "2"], &pool).unwrap(),
        [[5], [4], [3]]
    );
    let shared = ["0-3", "4-7", "0-3"];
    assert_eq!(beside("0-7", &shared, &pool).unwrap(), [[5], [4], [3]]);
    let near = [Poller::near("eth0")];
    assert_eq!(beside("0-15", &["0", "4"], &near).unwrap(), [[7], [6]]);
}

#[test]
fn a_named_cpu_may_lie_outside_the_binding_but_not_the_cpuset() {
    let entries = [Poller::cpu(5).local_rank(1)];
    assert_eq!(
        beside("0-7", &["0", "1"], &entries).unwrap(),
        [vec![], vec![5]]
    );
    let message = beside("0-3", &["0", "1"], &entries).unwrap_err();
    assert!(message.contains("CPU 5 is outside this process's cpuset; the allowed CPUs are 0-3"));
}

#[test]
fn a_pinned_thread_still_finds_the_whole_cpuset() {
    let whole = Machine::detect().unwrap().cpuset();
    let pinned = std::thread::spawn(|| {
        Config::default().placements().unwrap()[0].pin().unwrap();
        let machine = Machine::detect().unwrap();
        (machine.cpuset(), Machine::detect().unwrap().binding().len())
    });
    assert_eq!(pinned.join().unwrap(), (whole, 1));
    assert_eq!(Config::default().rank_pollers().unwrap(), []);
}

#[test]
fn slurm_tells_how_many_ranks_each_host_has() {
    let on_host = |node: &str| {
        let told = Rank::from_variables(|name| match name {
            "SLURM_PROCID" | "SLURM_LOCALID" => Some("1".into()),
            "SLURM_STEP_TASKS_PER_NODE" => Some("4(x2),3".into()),
            "SLURM_NODEID" => Some(node.into()),
            _ => None,
        });
        told.on_host
    };
    assert_eq!(
        ["0", "1", "2", "3"].map(on_host),
        [Some(4), Some(4), Some(3), None]
    );
}
