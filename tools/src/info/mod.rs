//! `spinwire info`: what this machine offers, and how to mend what it lacks.

mod host;
mod open_mpi;
mod provider;
mod rdma;
mod routes;

use std::io::{self, Write};

use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// What was found about one thing.
struct Finding {
    detail: String,
    /// What to do, if it is lacking.
    remedy: Option<String>,
}

impl Finding {
    fn good(detail: impl Into<String>) -> Self {
        Self {
            detail: detail.into(),
            remedy: None,
        }
    }

    fn lacking(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            detail: detail.into(),
            remedy: Some(remedy.into()),
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let findings = [
        ("host", host::name()),
        ("topology", host::topology()),
        ("io_uring", host::io_uring()),
        ("single_copy", host::single_copy()),
        ("rdma", rdma::rdma()),
        ("memlock", host::memlock()),
        ("descriptors", host::descriptors()),
        ("configuration", host::configuration()),
        ("provider", provider::finding()),
        ("open_mpi", open_mpi::finding()),
    ];
    let rules = routes::rules();
    if args.json {
        let mut object =
            serde_json::Map::from_iter(findings.map(|(name, Finding { detail, remedy })| {
                (
                    name.into(),
                    json!({ "ok": remedy.is_none(), "detail": detail, "remedy": remedy }),
                )
            }));
        object.insert("routes".into(), routes::to_json(&rules));
        return Ok(writeln!(
            io::stdout(),
            "{}",
            serde_json::Value::Object(object)
        )?);
    }
    // One write, so that the output of several hosts does not interleave.
    let mut out = Vec::new();
    for (name, Finding { detail, remedy }) in findings {
        let state = if remedy.is_none() { "ok" } else { "LACKING" };
        writeln!(out, "{name:<14} {state:<8} {detail}")?;
        if let Some(remedy) = remedy {
            writeln!(out, "{:<14} {:<8} {remedy}", "", "remedy:")?;
        }
    }
    routes::print(&mut out, &rules)?;
    Ok(io::stdout().write_all(&out)?)
}
