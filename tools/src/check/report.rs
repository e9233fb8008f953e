//! Shows what `check` found, as tables and a drawing or as JSON.

use std::io::{self, Write};

use serde_json::{Value, json};
use spinwire::{Cpu, Machine, Placement};

use super::{Findings, Process};

/// The width at which the drawing wraps.
const COLUMNS: usize = 96;

pub fn to_json(findings: &Findings) -> Value {
    let rank = |process: &Process| {
        json!({
            "rank": process.rank.global,
            "local_rank": process.rank.local,
            "binding": process.binding,
            "pollers": pollers_to_json(std::slice::from_ref(process)),
        })
    };
    json!({
        "pollers": findings.engines.as_deref().ok().map(pollers_to_json),
        "ranks": findings.ranks.as_ref().map(|ranks| Vec::from_iter(ranks.iter().map(rank))),
        "clashes": findings.clashes,
        "notes": findings.notes,
    })
}

fn pollers_to_json(processes: &[Process]) -> Value {
    let row = |(process, poller, place): (&Process, usize, &Placement)| {
        json!({
            "rank": process.rank.global,
            "local_rank": process.rank.local,
            "poller": poller,
            "cpu": place.cpu,
            "core": place.core,
            "numa_node": place.numa_node,
            "idle": place.idle.to_string(),
        })
    };
    rows(processes).map(row).collect()
}

/// Every poller, with its process and its number there.
fn rows(processes: &[Process]) -> impl Iterator<Item = (&Process, usize, &Placement)> {
    processes.iter().flat_map(|process| {
        let pollers = process.pollers.iter().enumerate();
        pollers.map(move |(poller, place)| (process, poller, place))
    })
}

pub fn write(out: &mut impl Write, machine: &Machine, findings: &Findings) -> io::Result<()> {
    if let Some(ranks) = &findings.ranks {
        tabulate(out, ranks, true)?;
        draw(out, &machine.bound_to(&machine.cpuset()), ranks, true)?;
        let differ = |(engine, rank): (&Process, &Process)| engine.pollers != rank.pollers;
        let others = "A program that starts an Engine in place of MPI";
        match &findings.engines {
            Ok(engines) if engines.iter().zip(ranks).any(differ) => {
                writeln!(out, "\n{others} gets these pollers:")?;
                tabulate(out, engines, false)?;
            }
            Ok(_) => {}
            Err(error) => writeln!(out, "\n{others} would be refused: {error}")?,
        }
    } else if let Ok(engines) = &findings.engines {
        tabulate(out, engines, false)?;
        draw(out, machine, engines, false)?;
    }
    let clashes = findings.clashes.iter().map(|it| format!("clash: {it}"));
    let mut lines = Vec::from_iter(findings.notes.iter().cloned().chain(clashes));
    if findings.clashes.is_empty() {
        lines.push(
            "The settings are well formed, and no poller shown here is in another thread's way."
                .into(),
        );
    }
    writeln!(out, "\n{}", lines.join("\n"))
}

fn tabulate(out: &mut impl Write, processes: &[Process], computing: bool) -> io::Result<()> {
    let mut line = |start: String, last: &str| {
        let last = if computing { last } else { "" };
        writeln!(out, "{}", format!("{start:<42}  {last}").trim_end())
    };
    line(
        "rank  poller   CPU  core  NUMA node  idle".into(),
        "computes on",
    )?;
    for process in processes {
        let (rank, binding) = (process.rank.global, Machine::list(&process.binding));
        if process.pollers.is_empty() {
            line(format!("{rank:>4}    none"), &binding)?;
        }
        for (poller, place) in process.pollers.iter().enumerate() {
            let Placement {
                cpu,
                core,
                numa_node,
                idle,
                ..
            } = place;
            line(
                format!("{rank:>4}  {poller:>6}  {cpu:>4}  {core:>4}  {numa_node:>9}  {idle}"),
                &binding,
            )?;
        }
    }
    Ok(())
}

fn draw(
    out: &mut impl Write,
    machine: &Machine,
    processes: &[Process],
    computing: bool,
) -> io::Result<()> {
    let allowed = machine.cpus().iter().filter(|cpu| cpu.allowed).count();
    let bound = |cpu: &Cpu| {
        let holds = |it: &Process| it.binding.len() < allowed && it.binding.contains(&cpu.id);
        computing && processes.iter().any(holds)
    };
    let highest = machine.cpus().iter().map(|cpu| cpu.id).max().unwrap_or(0);
    let width = highest.to_string().len() + 1;
    let label = |cpu: &Cpu| {
        let mark = match rows(processes)
            .filter(|(.., place)| place.cpu == cpu.id)
            .count()
        {
            0 if bound(cpu) => "r",
            0 if cpu.allowed => "",
            0 => "-",
            1 => "*",
            _ => "!",
        };
        format!("{:>width$}", format!("{mark}{}", cpu.id))
    };
    let same_node = |a: &Cpu, b: &Cpu| (a.package, a.numa_node) == (b.package, b.numa_node);
    for node in machine.cpus().chunk_by(same_node) {
        writeln!(
            out,
            "\npackage {}, NUMA node {}",
            node[0].package, node[0].numa_node
        )?;
        let cores = node.chunk_by(|a, b| a.core == b.core);
        let cores = Vec::from_iter(
            cores.map(|core| format!("[{}]", Vec::from_iter(core.iter().map(label)).join(" "))),
        );
        for line in cores.chunks((COLUMNS / (cores[0].len() + 1)).max(1)) {
            writeln!(out, "  {}", line.join(" "))?;
        }
    }
    let ranks = if computing { "r a rank   " } else { "" };
    writeln!(
        out,
        "\n[ ] a core's CPUs   {ranks}* a poller   ! several pollers   - outside the cpuset"
    )
}
