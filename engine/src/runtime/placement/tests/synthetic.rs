//! Placement on hwloc's synthetic topologies.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use hwlocality::Topology;
use proptest::prelude::*;

use super::cpus_of;
use super::lists::seeded;
use crate::Poller;
use crate::runtime::placement::cpu_list::{self, CpuSet};
use crate::runtime::placement::{Machine, hwloc, location, rankfile};

/// Two packages, four NUMA nodes, 128 cores. CPU `n + 128` is the sibling of CPU `n`.
const LARGE: &str = "pack:2 numa:2 l3:4 core:8 pu:2(indexes=2*128:1*2)";
/// Even CPUs are on package 0 and odd ones on package 1, so logical and OS numbers differ.
const INTERLEAVED: &str = "pack:2 numa:1 core:4 pu:1(indexes=0,2,4,6,1,3,5,7)";

static NODE: LazyLock<Machine> = LazyLock::new(|| synthetic(LARGE));

fn synthetic(description: &str) -> Machine {
    let topology = Topology::builder()
        .from_synthetic(description)
        .unwrap()
        .build()
        .unwrap();
    hwloc::convert(&topology, None)
}

fn from_rankfile(machine: &Machine, text: &str, rank: usize) -> Result<Vec<usize>, String> {
    rankfile::resolve(machine, "ranks".as_ref(), text, rank)
        .map(|ranks| machine.one_per_core(&ranks[&rank]))
        .map_err(|error| error.to_string())
}

#[test]
fn a_cpu_knows_its_core_package_and_node() {
    let cpu = NODE.usable(228).unwrap();
    assert_eq!((cpu.core, cpu.package, cpu.numa_node), (100, 1, 3));
}

#[test]
fn ranks_never_share_a_core_however_the_launcher_binds_them() {
    // How many masks the launcher makes: none, then one for each package, node, cache and core.
    for groups in [1, 2, 4, 16, 128] {
        for (ranks, pollers) in [(128, 1), (32, 4), (48, 2), (6, 1), (16, 3)] {
            for in_turn in [false, true] {
                let group_cores = 128 / groups;
                if usize::div_ceil(ranks, groups) * pollers > group_cores {
                    continue;
                }
                let mut cores = BTreeSet::new();
                for rank in 0..ranks {
                    let group = if in_turn {
                        rank % groups
                    } else {
                        rank / ranks.div_ceil(groups)
                    };
                    let mut bound = NODE.clone();
                    for cpu in &mut bound.cpus {
                        cpu.allowed = cpu.core / group_cores == group;
                    }
                    for cpu in cpus_of(&bound, &[Poller::auto().count(pollers)], rank).unwrap() {
                        let fresh = cores.insert(bound.usable(cpu).unwrap().core);
                        assert!(
                            fresh,
                            "rank {rank} of {ranks}, {groups} masks, in turn: {in_turn}"
                        );
                    }
                }
                assert_eq!(cores.len(), ranks * pollers);
            }
        }
    }
}

#[test]
fn locations_mean_what_they_mean_to_hwloc_calc() {
    for description in [LARGE, INTERLEAVED] {
        let machine = synthetic(description);
        for text in [
            "package:1.core:2-3",
            "socket:all.core:1.pu:0",
            "numa:1 ~core:5",
            "package:0.core:3:2",
            "core:odd xpackage:1",
            "package:1.core:2- ^core:0-6",
            "0x00000030 pu:1",
        ] {
            let reference = std::process::Command::new("hwloc-calc")
                .args(["--input", description])
                .args(text.split(' '))
                .output()
                .expect("hwloc-calc is needed; it is in the package hwloc-nox");
            let expected = cpu_list::parse_mask(&String::from_utf8_lossy(&reference.stdout));
            assert_eq!(
                location::resolve(&machine, text),
                Ok(expected.unwrap()),
                "{text}"
            );
        }
    }
}

#[test]
fn a_location_gives_one_poller_to_each_core_unless_it_names_threads() {
    let placed = |text| cpus_of(&NODE, &[Poller::hwloc(text)], 0);
    assert_eq!(placed(" Package : 1 . Core : 2 - 3 ").unwrap(), [66, 67]);
    assert_eq!(placed("core:2.pu:0-1").unwrap(), [2, 130]);
    assert!(
        placed("package:2")
            .unwrap_err()
            .contains("no package 2; the numbers there are 0-1")
    );
    assert!(placed("cpu:2").unwrap_err().contains("is not a type"));
    let one_on_node_2 = [Poller::hwloc("numa:2").count(1)];
    assert_eq!(cpus_of(&NODE, &one_on_node_2, 3).unwrap(), [67]);
}

#[test]
fn rankfile_numbers_are_logical() {
    let machine = synthetic(INTERLEAVED);
    let text = "rank 0=aa slot=1:0-2\nrank 1=bb slot=0:0,1\nrank 2=+n2 slot=3-4\n\
                rank 3=dd slot=0:*\nrank 4=ee slot=0:3;1:3";
    let ranks = [0, 1, 2, 3, 4].map(|rank| from_rankfile(&machine, text, rank).unwrap());
    assert_eq!(
        ranks,
        [
            vec![1, 3, 5],
            vec![0, 2],
            vec![6, 1],
            vec![0, 2, 4, 6],
            vec![6, 7]
        ]
    );
}

#[test]
fn a_slot_may_have_open_mpi_s_letters() {
    let machine = synthetic(INTERLEAVED);
    for (slot, expected) in [
        ("S0:C1", &[2][..]),
        ("s1:c0-1", &[1, 3]),
        ("S1:C*", &[1, 3, 5, 7]),
        ("S0:C1,S1:C0", &[2, 1]),
    ] {
        let text = format!("rank 0=a slot={slot}");
        assert_eq!(
            from_rankfile(&machine, &text, 0).unwrap(),
            expected,
            "{slot}"
        );
    }
}

#[test]
fn rankfile_errors_give_the_line() {
    for (text, expected) in [
        (
            "rank 0=a slot=0\nrank 1=a slot=0:0",
            "line 2: rankfile: CPU 0 is used twice, by ranks 0 and 1",
        ),
        (
            "\nrank 0=a slot=0:64",
            "line 2: rankfile: there is no core 64; the numbers there are 0-63",
        ),
        (
            "rank 0=a slot=0\nrank 0=b slot=1",
            "line 2: rankfile: rank 0 was already placed on line 1",
        ),
        (
            "rank 0=a slot=0\nnode7 slots=4",
            "line 2: rankfile: \"node7 slots=4\" is not rank N=HOST",
        ),
        ("rank 1=a slot=0", "no line for rank 0"),
        (
            &format!("rank 0=a slot={}", "0;".repeat(3000)),
            "longer than 4096 characters",
        ),
    ] {
        let message = from_rankfile(&NODE, text, 0).unwrap_err();
        assert!(message.contains(expected), "{text:?} gave: {message}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_rank_gets_the_cores_of_its_line(
        cores in Just(Vec::from_iter(0..128usize)).prop_shuffle(),
        ranks in 1..9usize,
        each in 1..5usize,
        by_package: bool,
        untidy: bool,
    ) {
        let shares = Vec::from_iter(cores.chunks(each).take(ranks));
        let mut text = String::from("# made by hand\n");
        for (rank, share) in shares.iter().enumerate().rev() {
            let slots = Vec::from_iter(share.iter().map(|core| match by_package {
                true => format!("{}:{}", core / 64, core % 64),
                false => core.to_string(),
            }));
            let slots = slots.join(if by_package { ";" } else { "," });
            text += &format!("rank {rank}=node7 slot={slots}\n");
        }
        if untidy {
            text = text.to_uppercase().replace('=', " = ").replace('\n', " # note\r\n\r\n\t");
        }
        for (rank, share) in shares.iter().enumerate() {
            let expected = Vec::from_iter(CpuSet::from_iter(share.iter().copied()));
            prop_assert_eq!(from_rankfile(&NODE, &text, rank), Ok(expected));
        }
    }

    #[test]
    fn a_damaged_rankfile_gives_cores_or_names_a_line(at in 0..44usize, stray: char) {
        let mut text = String::from("rank 0=aa slot=1:0-2\nrank 1=aa slot=0:0,1;7\n");
        text.replace_range(at..=at, stray.encode_utf8(&mut [0; 4]));
        match from_rankfile(&NODE, &text, 0) {
            Ok(cpus) => prop_assert!(!cpus.is_empty()),
            Err(message) => prop_assert!(message.starts_with("ranks, line ")),
        }
    }
}
