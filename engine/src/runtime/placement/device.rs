//! Which CPUs are close to a network interface or an RDMA device.

use std::fs;
use std::path::{Path, PathBuf};

use super::Machine;
use super::cpu_list::{self, CpuSet};
use crate::config::excerpt;

/// A device with no place of its own, such as loopback, is close to every CPU.
pub(super) fn cpus_near(machine: &Machine, name: &str) -> Result<CpuSet, String> {
    let classes = ["class/net", "class/infiniband"].map(|class| machine.sysfs.join(class));
    let devices = Vec::from_iter(classes.iter().flat_map(|class| children(class)));
    let name = name.trim();
    let (_, path) = (devices.iter().find(|(known, _)| known == name))
        .or_else(|| {
            devices
                .iter()
                .find(|(known, _)| known.eq_ignore_ascii_case(name))
        })
        .ok_or_else(|| {
            let known = Vec::from_iter(devices.iter().map(|(known, _)| known.as_str()));
            format!(
                "there is no device {}; this machine has {}",
                excerpt(name),
                known.join(", ")
            )
        })?;
    Ok(Some(local_cpus(path))
        .filter(|cpus| !cpus.is_empty())
        .unwrap_or_else(|| machine.present.clone()))
}

fn local_cpus(device: &Path) -> CpuSet {
    // The PCI function that knows its CPUs may be some levels up, as it is for virtio.
    let real = device.canonicalize().unwrap_or_default();
    let mut lists = real.ancestors().map(|folder| folder.join("local_cpulist"));
    if let Some(list) = lists.find_map(|list| fs::read_to_string(list).ok()) {
        return cpu_list::parse(&list).into_iter().flatten().collect();
    }
    // A bond or a VLAN is where the interfaces under it are.
    let lower = children(device)
        .into_iter()
        .filter(|(name, _)| name.starts_with("lower_"));
    lower.flat_map(|(_, path)| local_cpus(&path)).collect()
}

fn children(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut children = Vec::from_iter(entries.map(|entry| {
        (
            entry.file_name().to_string_lossy().into_owned(),
            entry.path(),
        )
    }));
    children.sort();
    children
}
