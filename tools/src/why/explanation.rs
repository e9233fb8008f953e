//! The explanation of one job, as text and as JSON.

use std::fmt;

use serde::Serialize;
use spinwire::inspect::Silence;

use super::findings::{Analysis, Kind};
use super::fold::fold;
use super::scene::{Doing, Scene};
use super::waits::Waits;
use crate::jobs::Job;
use crate::text::{clipped, plain};

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Some wait cannot end unless somebody steps in.
    Stuck,
    /// Nothing moves, and the waits may yet end.
    Waiting,
    /// Nothing moves, and nothing waits.
    Idle,
    Progressing,
}

#[derive(Debug, Serialize)]
pub struct Cause {
    pub kind: Kind,
    pub text: String,
    pub details: Vec<String>,
    /// These two are places in [`Explanation::processes`].
    pub waiting: Vec<usize>,
    pub blamed: Vec<usize>,
}

#[derive(Debug, Serialize)]
pub struct Process {
    pub name: String,
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub pid: Option<u32>,
    pub state: &'static str,
    pub call: Option<String>,
    pub text: String,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub job: u32,
    pub batch_job: Option<String>,
    pub command: String,
    pub verdict: Verdict,
    /// The first cause, or what is to be said if there is none.
    pub summary: String,
    pub causes: Vec<Cause>,
    pub processes: Vec<Process>,
    #[serde(skip)]
    extent: String,
    #[serde(skip)]
    folded: Vec<String>,
}

fn state(doing: &Doing, waits: bool) -> &'static str {
    match doing {
        Doing::Moving => "moving",
        Doing::Computing => "computing",
        Doing::Blocked(_) => "blocked",
        Doing::Polling if waits => "waiting",
        Doing::Polling => "idle",
        Doing::Silent(Silence::Stopped) => "stopped",
        Doing::Silent(Silence::Gone) => "gone",
        Doing::Silent(_) => "silent",
        Doing::Unseen => "unseen",
    }
}

impl Explanation {
    pub fn of(job: &Job) -> Explanation {
        let scene = Scene::of(job);
        let waits = Waits::of(&scene);
        let mut findings = Analysis::new(&scene, &waits).findings();
        let [moving, computing, gone] = [
            Doing::Moving,
            Doing::Computing,
            Doing::Silent(Silence::Gone),
        ]
        .map(|doing| scene.select(|it| it.doing == doing));
        let any_waits = waits.of.iter().any(|it| !it.is_empty());
        if !moving.is_empty() {
            // In a job that moves, every rank waits now and then.
            findings.retain(|it| {
                it.is_stuck
                    || it.kind == Kind::Link
                    || it.kind == Kind::Silent
                        && scene.nodes[it.blamed[0]].doing != Doing::Silent(Silence::Gone)
            });
        }
        let is_stuck = findings.iter().any(|it| it.is_stuck);
        let (verdict, summary) = match findings.first() {
            Some(first) if is_stuck => (Verdict::Stuck, first.text.clone()),
            _ if !moving.is_empty() => (Verdict::Progressing, "messages are moving".into()),
            Some(first) => (Verdict::Waiting, first.text.clone()),
            None if !computing.is_empty() => {
                let rest = "computing, and nobody waits for that";
                (
                    Verdict::Progressing,
                    scene.sentence(&computing, super::words::IS, rest),
                )
            }
            // The others may well be waiting for them in the launcher.
            None if !gone.is_empty() => {
                let gone = scene.sentence(&gone, super::words::IS, "gone");
                (Verdict::Idle, format!("nothing moves, and {gone}"))
            }
            None if any_waits => (
                Verdict::Idle,
                "nothing moves, and the only waits are for any caller".into(),
            ),
            None => (
                Verdict::Idle,
                "nothing moves, and nothing waits in spinwire".into(),
            ),
        };
        let lines = Vec::from_iter(
            waits
                .of
                .iter()
                .enumerate()
                .map(|(at, it)| scene.line(at, it)),
        );
        let processes = scene.nodes.iter().zip(&lines).map(|(node, line)| Process {
            name: node.name(),
            rank: node.rank,
            host: node.member.map(|it| it.card.host.clone()),
            pid: node.member.map(|it| it.pid),
            state: state(&node.doing, !waits.of[line.node].is_empty()),
            call: node.call().map(Into::into),
            text: format!("{} {}", line.verb[0], line.rest()),
        });
        let causes = findings.into_iter().map(|it| Cause {
            kind: it.kind,
            text: it.text,
            details: it.details,
            waiting: it.waiting,
            blamed: it.blamed,
        });
        Explanation {
            job: job.id(),
            batch_job: job.batch_job().map(Into::into),
            command: job.command(),
            verdict,
            summary,
            causes: causes.collect(),
            processes: processes.collect(),
            extent: job.extent(),
            folded: fold(&scene, &lines),
        }
    }

    /// How many processes gave no answer.
    pub fn silent(&self) -> usize {
        let is_silent = |it: &&Process| matches!(it.state, "gone" | "silent");
        self.processes.iter().filter(is_silent).count()
    }
}

impl Verdict {
    pub fn heading(self) -> &'static str {
        match self {
            Verdict::Stuck => "Stuck",
            Verdict::Waiting => "Waiting",
            Verdict::Idle => "Idle",
            Verdict::Progressing => "Making progress",
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![format!("{}: {}.", self.verdict.heading(), self.summary)];
        for cause in &self.causes {
            if cause.text != self.summary {
                lines.extend([String::new(), format!("Also: {}.", cause.text)]);
            }
            lines.extend(cause.details.iter().map(|it| format!("  {it}")));
        }
        let batch_job = self.batch_job.as_ref().map(|it| format!(" (Slurm {it})"));
        let (batch_job, command) = (batch_job.unwrap_or_default(), clipped(&self.command, 60));
        lines.extend([
            String::new(),
            format!("Job {}{batch_job}, {}: {command}", self.job, self.extent),
        ]);
        lines.extend(self.folded.iter().map(|it| format!("  {it}")));
        lines
            .iter()
            .try_for_each(|line| writeln!(f, "{}", plain(line)))
    }
}
