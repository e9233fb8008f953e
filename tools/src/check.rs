//! `spinwire check`: validates a configuration, and shows where its pollers would run.

use std::io::{self, Write};
use std::path::PathBuf;

use serde_json::json;
use spinwire::{Config, Placement};
use spinwire::{Cpu, Machine, Rank};

/// The width at which the drawing wraps.
const COLUMNS: usize = 96;

#[derive(clap::Args)]
pub struct Args {
    /// The TOML configuration file
    file: PathBuf,
    /// Show N ranks sharing this host [default: the rank that a launcher gave, or rank 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    /// The job-wide rank of the first of them, by which a rankfile is looked up
    #[arg(long, value_name = "RANK")]
    first_rank: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

struct Row {
    rank: Rank,
    poller: usize,
    place: Placement,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = Config::from_file(&args.file)?;
    let machine = Machine::detect()?;
    let ranks = match (args.ranks, args.first_rank) {
        (None, None) => vec![Rank::from_env()],
        (ranks, first) => (0..usize::from(ranks.unwrap_or(1)))
            .map(|local| Rank::new(first.unwrap_or(0) as usize + local, local))
            .collect(),
    };
    let mut rows = Vec::new();
    for rank in ranks {
        let places = machine.place(&config, rank)?.into_iter().enumerate();
        rows.extend(places.map(|(poller, place)| Row {
            rank,
            poller,
            place,
        }));
    }
    // One write, so that the output of several ranks does not interleave.
    let mut out = Vec::new();
    if args.json {
        writeln!(
            out,
            "{}",
            json!({ "pollers": Vec::from_iter(rows.iter().map(to_json)) })
        )?;
    } else {
        tabulate(&mut out, &rows)?;
        draw(&mut out, &machine, &rows)?;
    }
    Ok(io::stdout().write_all(&out)?)
}

fn to_json(
    Row {
        rank,
        poller,
        place,
    }: &Row,
) -> serde_json::Value {
    json!({
        "rank": rank.global,
        "local_rank": rank.local,
        "poller": poller,
        "cpu": place.cpu,
        "core": place.core,
        "numa_node": place.numa_node,
        "idle": place.idle.to_string(),
    })
}

fn tabulate(out: &mut impl Write, rows: &[Row]) -> io::Result<()> {
    writeln!(out, "rank  poller   CPU  core  NUMA node  idle")?;
    for Row {
        rank,
        poller,
        place,
    } in rows
    {
        let Placement {
            cpu,
            core,
            numa_node,
            idle,
            ..
        } = place;
        writeln!(
            out,
            "{:>4}  {poller:>6}  {cpu:>4}  {core:>4}  {numa_node:>9}  {idle}",
            rank.global
        )?;
    }
    Ok(())
}

fn draw(out: &mut impl Write, machine: &Machine, rows: &[Row]) -> io::Result<()> {
    let highest = machine.cpus().iter().map(|cpu| cpu.id).max().unwrap_or(0);
    let width = highest.to_string().len() + 1;
    let label = |cpu: &Cpu| {
        let mark = match rows.iter().filter(|row| row.place.cpu == cpu.id).count() {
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
    writeln!(
        out,
        "\n[ ] a core's CPUs   * a poller   ! several pollers   - outside the cpuset"
    )
}
