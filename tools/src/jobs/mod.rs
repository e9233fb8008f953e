//! Finding the user's jobs, and looking at each of their processes twice.

mod grouping;
pub mod ssh;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use spinwire::inspect::{self, Ask, Card, EndpointSnapshot, Process, Silence, Snapshot, State};

pub use grouping::group;

use crate::text::{counted, listed};

/// How long a job has to list its processes, and a process to answer. With the time between two
/// looks, they keep `why` within two seconds.
const ROSTER_PATIENCE: Duration = Duration::from_millis(400);
pub const PATIENCE: Duration = Duration::from_millis(550);
const SPAN: Duration = Duration::from_millis(700);

pub type Answer = Result<Snapshot, Silence>;

/// One process, seen twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub card: Card,
    /// Its id for `kill` or `gdb`: on this host if it is here, and otherwise on its own.
    pub pid: u32,
    /// The id by which the user can name its job on this host: its own, or that of `spinwire exec`.
    #[serde(skip)]
    pub handle: Option<u32>,
    /// Whether the user has asked for it.
    pub is_chosen: bool,
    pub before: Answer,
    pub after: Answer,
}

impl Member {
    pub fn endpoints(&self) -> &[EndpointSnapshot] {
        self.after.as_ref().map_or(&[], |it| &it.endpoints)
    }

    /// What one of its endpoints held at the first look.
    pub fn earlier(&self, endpoint: &EndpointSnapshot) -> Option<&State> {
        let mut endpoints = self.before.as_ref().ok()?.endpoints.iter();
        endpoints.find(|it| it.id == endpoint.id)?.state.as_ref()
    }

    /// The time between the two looks, by its own clock.
    pub fn span(&self) -> Option<Duration> {
        let [before, after] = [&self.before, &self.after].map(|it| Some(it.as_ref().ok()?.uptime));
        after?.checked_sub(before?).filter(|it| !it.is_zero())
    }
}

/// Processes that a launcher has started together, or that have links to each other. It has at least one.
#[derive(Debug)]
pub struct Job {
    pub members: Vec<Member>,
}

impl Job {
    fn first_alive(&self) -> &Member {
        let mut members = self.members.iter().filter(|it| !it.card.command.is_empty());
        let alive = members.find(|it| it.after != Err(Silence::Gone));
        alive.unwrap_or(&self.members[0])
    }

    /// What `spinwire why` takes for it.
    pub fn id(&self) -> u32 {
        let handle = self.members.iter().find_map(|it| it.handle);
        handle.unwrap_or(self.first_alive().pid)
    }

    pub fn command(&self) -> String {
        self.first_alive().card.command.join(" ")
    }

    pub fn batch_job(&self) -> Option<&str> {
        self.first_alive().card.batch_job.as_deref()
    }

    /// As in `4 ranks on node1 and node2`.
    pub fn extent(&self) -> String {
        let mut hosts = Vec::from_iter(self.members.iter().map(|it| it.card.host.clone()));
        hosts.sort();
        hosts.dedup();
        let has_ranks = self.members.iter().all(|it| it.card.rank.is_some());
        let count = counted(
            self.members.len(),
            if has_ranks { "rank" } else { "process" },
        );
        match hosts.len() {
            ..=3 => format!("{count} on {}", listed(hosts, 3)),
            hosts => format!("{count} on {hosts} hosts"),
        }
    }
}

/// Processes to look at, and which of them the user has asked for.
pub struct Found {
    processes: Vec<Process>,
    chosen: HashSet<u64>,
    /// The process id of each muster here.
    launchers: HashMap<Option<u64>, u32>,
}

impl Found {
    /// The processes that `job` names, or all, and any others that may be in a job with them.
    pub fn by_name(job: Option<&str>) -> Found {
        Found::among(false, |it| job.is_none_or(|job| is_named(it, job.trim())))
    }

    /// Likewise, but also those that may be in a job with a process of another host.
    pub fn all_marking(job: Option<&str>) -> Found {
        Found::among(true, |it| job.is_none_or(|job| is_named(it, job.trim())))
    }

    pub fn of_muster(muster: u64) -> Found {
        Found::among(false, |it| it.card().muster == Some(muster))
    }

    fn among(keeps_all: bool, is_chosen: impl Fn(&Process) -> bool) -> Found {
        // Each process that is asked takes a descriptor.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        );

        let mut processes = Process::here();
        let cards = processes
            .iter()
            .filter(|it| is_chosen(it))
            .map(Process::card);
        let cards = Vec::from_iter(cards.cloned());
        let is_kin = |card: &Card| {
            let are_alike =
                |it: &Card| it.muster == card.muster && (it.muster.is_some() || it.job == card.job);
            keeps_all || cards.iter().any(are_alike)
        };
        processes.retain(|it| is_kin(it.card()));
        let launchers = processes.iter().filter(|it| it.card().is_muster);
        let launchers = launchers
            .filter_map(|it| Some((it.card().muster, it.local_pid()?)))
            .collect();
        let processes = Process::with_their_jobs(processes, ROSTER_PATIENCE);
        let mut chosen = HashSet::from_iter(cards.iter().map(|it| it.id));
        let musters =
            HashSet::<_>::from_iter(cards.iter().filter(|it| it.is_muster).map(|it| Some(it.id)));
        let mustered = processes
            .iter()
            .map(Process::card)
            .filter(|it| musters.contains(&it.muster));
        chosen.extend(mustered.map(|it| it.id));
        Found {
            processes,
            chosen,
            launchers,
        }
    }

    /// Looks once. `earlier` gives what a process answered before.
    pub fn look(&self, ask: Ask, mut earlier: impl FnMut(&Card) -> Option<Answer>) -> Vec<Member> {
        let answers = inspect::look(&self.processes, ask, PATIENCE);
        let members = self
            .processes
            .iter()
            .zip(answers)
            .map(|(process, after)| Member {
                card: process.card().clone(),
                pid: process.local_pid().unwrap_or(process.card().pid),
                handle: (process.local_pid())
                    .or(self.launchers.get(&process.card().muster).copied()),
                is_chosen: self.chosen.contains(&process.card().id),
                before: earlier(process.card()).unwrap_or(Err(Silence::Mute)),
                after,
            });
        members.collect()
    }

    /// Looks twice, as `why` needs.
    pub fn watch(&self) -> Vec<Member> {
        /// Enough to find which processes are linked into a job.
        const PEERS: usize = 16;
        if self.processes.is_empty() {
            return Vec::new();
        }
        let (mut ask, began) = (Ask::default(), Instant::now());
        (ask.peers, ask.watch, ask.calls) = (PEERS, SPAN + PATIENCE, true);
        let mut first = self.look(ask, |_| None).into_iter();
        thread::sleep(SPAN.saturating_sub(began.elapsed()));
        ask.watch = Duration::ZERO;
        self.look(ask, |_| Some(first.next()?.after))
    }
}

/// Whether `name` is the id of the process or of an ancestor, its batch job, or its program.
fn is_named(process: &Process, name: &str) -> bool {
    let parent = |pid: &u32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
    };
    let card = process.card();
    let program = card.command.first().filter(|_| !card.is_muster);
    let file = |path: &'_ str| path.rsplit('/').next().map(str::to_owned);
    let batch_job = card.batch_job.as_deref();
    std::iter::successors(process.local_pid(), parent).any(|pid| name.parse() == Ok(pid))
        || batch_job.is_some_and(|it| it == name || it.split('.').next() == Some(name))
        || program.is_some_and(|it| file(it) == file(name))
}

/// What to say when there is no such job.
pub fn none_found(job: Option<&str>) -> String {
    match job {
        None => "you have no job on this host that uses spinwire: run this where a rank or \
                 `spinwire exec` runs, or name such a host with --host"
            .into(),
        Some(job) => format!(
            "none of your jobs on this host is {:?}: give a process id, a Slurm job id or a \
             program's name, as `spinwire top` lists them",
            crate::text::clipped(job, 80)
        ),
    }
}
