//! The forms that numactl and Slurm take, on two packages of four cores.

use super::*;

#[test]
fn lists_mean_what_they_mean_to_numactl() {
    let (_folder, machine) = two_sockets("2-5,14");
    for (list, expected) in [
        ("All", &[2, 3, 4, 5, 14][..]),
        ("!0-13", &[14]),
        ("+0-2", &[2, 3, 4]),
        ("+4,0", &[14, 2]),
        (" ! +1-3", &[2, 14]),
        ("2 4\t14", &[2, 4, 14]),
        ("2 - 4 : 2 5, 14", &[2, 4, 5, 14]),
    ] {
        assert_eq!(
            cpus_of(&machine, &[Poller::cpus(list)], 0).unwrap(),
            expected,
            "{list}"
        );
    }
}

#[test]
fn slurm_takes_hexadecimal_numbers_and_numa_nodes() {
    let (_folder, machine) = two_sockets("0-15");
    for (list, expected) in [
        ("map_cpu:0x2,0xA*2", [2, 10, 10, 2]),
        ("--cpu-bind=v,mapcpu=1,3", [1, 3, 1, 3]),
        ("map_ldom:0,0x1", [3, 7, 2, 6]),
        ("map_ldom:1*3,0", [7, 6, 5, 3]),
        ("mask_ldom:0x2,0x1", [7, 3, 6, 2]),
    ] {
        let placed = [0, 1, 2, 3].map(|rank| cpus_of(&machine, &[Poller::slurm(list)], rank));
        assert_eq!(placed, expected.map(|cpu| Ok(vec![cpu])), "{list}");
    }
    let two = [Poller::slurm("map_ldom:1").count(2)];
    assert_eq!(cpus_of(&machine, &two, 1).unwrap(), [5, 4]);
}

#[test]
fn a_form_that_does_not_fit_is_explained() {
    let (_folder, machine) = two_sockets("0-3");
    for (entry, expected) in [
        (Poller::cpus("+4"), "no CPU +4; + counts from 0"),
        (Poller::cpus("!all"), "! leaves no CPU"),
        (Poller::cpus("0xf0"), "write it under mask ="),
        (Poller::mask("0-3"), "write it under cpus ="),
        (Poller::mask("mask_cpu:0x1,0x2"), "write it under slurm ="),
        (Poller::mask("0x1,0x2"), "write slurm = \"mask_cpu:"),
        (Poller::mask("0x1*2"), "write slurm = \"mask_cpu:"),
        (Poller::slurm("map_cpu:0x2000"), "number below 0x2000"),
        (
            Poller::slurm("map_ldom:2"),
            "NUMA node 2; the nodes are 0-1",
        ),
        (Poller::slurm("map_ldom:1"), "outside this process's cpuset"),
    ] {
        let message = cpus_of(&machine, &[entry], 0).unwrap_err();
        assert!(message.contains(expected), "{expected:?}: {message}");
    }
    let words = Poller::mask("0x00000001,0x00000002");
    assert_eq!(syntax::mistaken_format(&words), None);
}

#[test]
fn syntax_is_judged_without_a_machine() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "good", "rank 0=a slot=S9:C99");
    write(folder.path(), "bad", "rank 0=a slot=0\nrank 1=b slot=x");
    write(folder.path(), "empty", "# nothing");
    let rankfile = |name| Poller::rankfile(folder.path().join(name));
    let check = |entry| Config::default().poller(entry).check_syntax();
    for entry in [
        Poller::cpus("!+900"),
        Poller::hwloc("package:9.core:99 ~os=hsn7"),
        Poller::near("hsn7"),
        Poller::slurm("map_ldom:15"),
        rankfile("good"),
    ] {
        assert_eq!(check(entry).map_err(|error| error.to_string()), Ok(()));
    }
    for (entry, expected) in [
        (Poller::cpus("3-1"), "runs backwards"),
        (Poller::mask("0xg"), "not a hexadecimal mask"),
        (Poller::hwloc("package:9.cpu:1"), "is not a type"),
        (Poller::hwloc("core:a"), "not a whole number"),
        (Poller::hwloc(""), "the location is empty"),
        (Poller::near(" "), "name a device"),
        (Poller::auto().count(0), "not between 1 and 1024"),
        (rankfile("bad"), "line 2: rankfile: \"x\" is not"),
        (rankfile("empty"), "no line for any rank"),
    ] {
        let message = check(entry).unwrap_err().to_string();
        assert!(message.contains(expected), "{expected:?}: {message}");
    }
}
