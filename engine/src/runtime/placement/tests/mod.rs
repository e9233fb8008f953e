mod forms;
mod lists;
mod ranks;
#[cfg(feature = "hwloc")]
mod synthetic;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::*;
use crate::Poller;

fn cpus_of(machine: &Machine, entries: &[Poller], rank: usize) -> Result<Vec<usize>, String> {
    assign::place(machine, entries, Idle::Yield, Rank::new(rank, rank))
        .map(|placements| placements.iter().map(|placement| placement.cpu).collect())
        .map_err(|error| error.to_string())
}

fn write(root: &Path, path: &str, text: &str) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{text}\n")).unwrap();
}

/// Two packages of four cores. CPU `n + 8` is the sibling of CPU `n`. The NIC is on package 1.
fn two_sockets(allowed: &str) -> (tempfile::TempDir, Machine) {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let packages = ["0-3,8-11", "4-7,12-15"];
    write(root, "devices/system/cpu/online", "0-15");
    write(root, "devices/system/node/online", "0-1");
    for cpu in 0..16 {
        let (core, topology) = (cpu % 8, format!("devices/system/cpu/cpu{cpu}/topology"));
        write(
            root,
            &format!("devices/system/node/node{}/cpulist", core / 4),
            packages[core / 4],
        );
        write(
            root,
            &format!("{topology}/core_siblings_list"),
            packages[core / 4],
        );
        write(
            root,
            &format!("{topology}/thread_siblings_list"),
            &format!("{core},{}", core + 8),
        );
    }
    write(root, "devices/pci1/local_cpulist", packages[1]);
    for (device, link) in [
        ("devices/pci1/virtio0/net/eth0", "class/net/eth0"),
        ("devices/pci1/infiniband/mlx5_0", "class/infiniband/mlx5_0"),
        ("devices/virtual/net/lo", "class/net/lo"),
        ("devices/virtual/net/bond0", "class/net/bond0"),
        ("class/net/eth0", "devices/virtual/net/bond0/lower_eth0"),
    ] {
        fs::create_dir_all(root.join(device)).unwrap();
        fs::create_dir_all(root.join(link).parent().unwrap()).unwrap();
        symlink(root.join(device), root.join(link)).unwrap();
    }
    let machine = sysfs::read(
        root,
        &cpu_list::parse(allowed).unwrap().into_iter().collect(),
    );
    (folder, machine)
}

#[test]
fn automatic_pollers_take_whole_cores_before_siblings() {
    let (_folder, machine) = two_sockets("0-15");
    let ten = cpus_of(&machine, &[Poller::auto().count(10)], 0).unwrap();
    assert_eq!(ten, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
    let beside_named = [Poller::auto().count(2), Poller::cpus("8")];
    assert_eq!(cpus_of(&machine, &beside_named, 0).unwrap(), [1, 2, 8]);
}

#[test]
fn automatic_pollers_stay_inside_a_sparse_mask() {
    let (_folder, machine) = two_sockets("3,9,11,14");
    assert_eq!(
        cpus_of(&machine, &[Poller::auto().count(3)], 0).unwrap(),
        [9, 3, 14]
    );
}

#[test]
fn a_rank_bound_to_one_core_uses_that_core() {
    let (_folder, machine) = two_sockets("5");
    for rank in [0, 1, 5, usize::MAX] {
        assert_eq!(cpus_of(&machine, &[], rank).unwrap(), [5]);
        assert_eq!(
            cpus_of(&machine, &[Poller::near("eth0").count(2)], rank).unwrap(),
            [5, 5]
        );
    }
}

#[test]
fn near_follows_the_device_to_its_numa_node() {
    let (_folder, machine) = two_sockets("0-15");
    for name in ["eth0", " ETH0 ", "mlx5_0", "bond0"] {
        let placed = assign::place(&machine, &[Poller::near(name)], Idle::Spin, Rank::new(0, 0));
        let expected = Placement {
            cpu: 4,
            core: 4,
            numa_node: 1,
            idle: Idle::Spin,
        };
        assert_eq!(placed.unwrap(), [expected], "{name}");
    }
    assert_eq!(cpus_of(&machine, &[Poller::near("lo")], 0).unwrap(), [0]);
    let mixed = [Poller::auto(), Poller::near("eth0")];
    assert_eq!(cpus_of(&machine, &mixed, 2).unwrap(), [2, 6]);
    assert_eq!(cpus_of(&machine, &[Poller::near("eth0")], 4).unwrap(), [0]);
}

#[test]
fn placement_differs_by_local_rank() {
    let (_folder, machine) = two_sockets("0-15");
    let named = [
        Poller::cpus("0,2").local_rank(1),
        Poller::auto().count(3).local_rank(0),
    ];
    let ranks = [0, 1, 2].map(|rank| cpus_of(&machine, &named, rank).unwrap());
    assert_eq!(ranks, [vec![1, 3, 4], vec![0, 2], vec![5]]);
    let pool = [Poller::cpus("4-7").count(2)];
    assert_eq!(
        [0, 1].map(|rank| cpus_of(&machine, &pool, rank).unwrap()),
        [[4, 5], [6, 7]]
    );
}

#[test]
fn slurm_lists_repeat_and_wrap() {
    let (_folder, machine) = two_sockets("0-15");
    let map = [Poller::slurm("--cpu-bind=verbose,MAP_CPU: 2, 6,10*2")];
    let ranks = [0, 1, 2, 3, 4].map(|rank| cpus_of(&machine, &map, rank).unwrap()[0]);
    assert_eq!(ranks, [2, 6, 10, 10, 2]);
    let masks = [Poller::slurm("mask_cpu:0x0303,f0")];
    assert_eq!(cpus_of(&machine, &masks, 0).unwrap(), [0, 1]);
    assert_eq!(cpus_of(&machine, &masks, 1).unwrap(), [4, 5, 6, 7]);
}

#[test]
fn errors_name_the_cause_and_what_is_allowed() {
    let (_folder, machine) = two_sockets("0-3,6");
    for (entry, expected) in [
        (Poller::cpu(16), "no CPU 16; the allowed CPUs are 0-3,6"),
        (Poller::cpu(16).local_rank(3), "no CPU 16"),
        (
            Poller::mask("0x10"),
            "CPU 4 is outside this process's cpuset; the allowed CPUs are 0-3,6",
        ),
        (
            Poller::cpus("4-5").count(1),
            "all outside this process's cpuset",
        ),
        (Poller::cpus("0-2,1"), "CPU 1 is used twice"),
        (Poller::cpus("0-99999999999999999999999"), "too large"),
        (Poller::cpus("0-1").count(3), "has room for 2"),
        (Poller::auto().count(0), "not between 1 and 1024"),
        (
            Poller::near("eth1"),
            "this machine has bond0, eth0, lo, mlx5_0",
        ),
        (Poller::slurm("cores"), "does not start with map_cpu:"),
        (
            Poller::slurm("map_cpu:0*8000,1*8000"),
            "more than 8192 tasks",
        ),
        (Poller::hwloc("core:0"), "the hwloc feature"),
    ] {
        let message = cpus_of(&machine, &[entry], 0).unwrap_err();
        assert!(
            message.contains(expected),
            "wanted {expected:?} in: {message}"
        );
    }
}

#[test]
fn a_pinned_thread_has_exactly_its_cpu() {
    let machine = Machine::detect().unwrap();
    let everywhere = Poller::auto().count(machine.allowed().count());
    for placement in assign::place(&machine, &[everywhere], Idle::Spin, Rank::new(0, 0)).unwrap() {
        let pinned = std::thread::spawn(move || {
            placement.pin().unwrap();
            fs::read_to_string("/proc/thread-self/status").unwrap()
        });
        let line = format!("Cpus_allowed_list:\t{}\n", placement.cpu);
        assert!(pinned.join().unwrap().contains(&line));
    }
}
