//! `spinwire check`: validates a configuration, and shows where its pollers would run.

mod bindings;
mod clashes;
mod meeting;
mod report;

use std::io::{self, Write};
use std::path::PathBuf;

use spinwire::{Config, ConfigError, Machine, Placement, Rank};

use bindings::BindTo;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML configuration file or an Open MPI rankfile [default: what SPINWIRE_CONFIG names]
    file: Option<PathBuf>,
    /// Show N MPI ranks sharing this host [default: those that a launcher started, or rank 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    /// What the launcher would bind each of those ranks to
    #[arg(long, value_name = "UNIT", default_value = "core", requires = "ranks")]
    bind_to: BindTo,
    /// The job-wide rank of the first of them, by which a rankfile is looked up
    #[arg(long, value_name = "RANK")]
    first_rank: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// A process on this host.
struct Process {
    rank: Rank,
    /// The CPUs of its affinity mask, in ascending order.
    binding: Vec<usize>,
    pollers: Vec<Placement>,
}

/// What is to be shown.
struct Findings {
    /// The processes as MPI ranks, if a launcher or `--ranks` says how they are bound.
    ranks: Option<Vec<Process>>,
    /// The processes as programs that start an `Engine`. This may fail where ranks have room.
    engines: Result<Vec<Process>, ConfigError>,
    clashes: Vec<String>,
    notes: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = args
        .file
        .as_ref()
        .map(Config::from_file)
        .transpose()?
        .unwrap_or_default();
    config.check_syntax()?;
    let machine = Machine::detect()?;
    let Some(findings) = examine(&args, &config, &machine)? else {
        return Ok(());
    };
    // One write, so that the output of several hosts does not interleave.
    let mut out = Vec::new();
    if args.json {
        writeln!(out, "{}", report::to_json(&findings))?;
    } else {
        report::write(&mut out, &machine, &findings)?;
    }
    Ok(io::stdout().write_all(&out)?)
}

/// `None` if another rank of this host reports for this one.
fn examine(args: &Args, config: &Config, machine: &Machine) -> anyhow::Result<Option<Findings>> {
    let (told, mask) = (Rank::from_env(), bindings::mask(machine));
    let first = args.first_rank.unwrap_or(0) as usize;
    let unbound = |ranks: &[Rank]| Vec::from_iter(ranks.iter().map(|rank| (*rank, mask.clone())));
    let mut notes = Vec::new();
    let launched = args.first_rank.is_none() && told.is_launched();
    let (as_ranks, as_engines) = if let Some(count) = args.ranks.map(usize::from) {
        let ranks = Vec::from_iter((0..count).map(|at| Rank::new(first + at, at).among(count)));
        notes.push(args.bind_to.assumption());
        (Some(args.bind_to.deal(machine, &ranks)), unbound(&ranks))
    } else if launched {
        let met = meeting::gather(told, &mask);
        if met
            .as_ref()
            .is_some_and(|met| told.on_host != Some(met.len()))
        {
            notes.push(
                "Not every rank of this host was heard from, so a clash may be missed.".into(),
            );
        }
        // In JSON every rank prints an object, with its own pollers.
        let engines = match &met {
            _ if args.json => unbound(&[told]),
            Some(met) => met.clone(),
            None => return Ok(None),
        };
        (met, engines)
    } else {
        let ranks = config.listed_ranks(first)?;
        (None, unbound(&ranks.unwrap_or(vec![Rank::new(first, 0)])))
    };

    let place = |bound: Vec<(Rank, Vec<usize>)>, how: fn(&Machine, &Config, Rank) -> _| {
        let one = |(rank, binding): (Rank, Vec<usize>)| {
            let placed: Result<_, ConfigError> = how(&machine.bound_to(&binding), config, rank);
            placed.map(|pollers| Process {
                rank,
                binding,
                pollers,
            })
        };
        bound.into_iter().map(one).collect::<Result<Vec<_>, _>>()
    };
    let ranks = as_ranks
        .map(|bound| place(bound, Machine::rank_pollers))
        .transpose()?;
    let (engines, clashes) = match &ranks {
        Some(ranks) => {
            if ranks.iter().any(|rank| rank.pollers.len() > 1) {
                notes.push("Open MPI takes one poller for each rank: add count = 1.".into());
            }
            (
                place(as_engines, Machine::place),
                clashes::of_ranks(ranks, &machine.cpuset()),
            )
        }
        None if launched => (place(as_engines, Machine::place), Vec::new()),
        None => {
            let engines = place(as_engines, Machine::place)?;
            let clashes = clashes::shared_cpus(&engines);
            (Ok(engines), clashes)
        }
    };
    Ok(Some(Findings {
        ranks,
        engines,
        clashes,
        notes,
    }))
}
