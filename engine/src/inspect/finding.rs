//! Finding this user's processes, and asking them.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use socket2::SockAddr;

use super::card::realm;
use super::channel::{Key, Silence, Target, VERSION, ask_all, decode};
use super::door::{Contact, Member, NOTICE, Notice, Question};
use super::{Ask, Card, Snapshot};

#[derive(Clone)]
enum Way {
    /// Its process id in this `/proc`, and its notice.
    Here(u32, Box<Notice>),
    Network(Vec<SocketAddr>, Key),
    Gone,
}

/// A process that can be looked at.
#[derive(Clone)]
pub struct Process {
    card: Card,
    way: Way,
}

impl Process {
    /// This user's processes on this host that have an open endpoint, or are a [muster](super::Muster).
    pub fn here() -> Vec<Process> {
        let folders = fs::read_dir("/proc").into_iter().flatten();
        let pids = folders.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        pids.filter_map(Process::at).collect()
    }

    fn at(pid: u32) -> Option<Process> {
        let status = Status::of(pid)?;
        let user = rustix::process::geteuid().as_raw().to_string();
        // It has a lookout, so it has two threads.
        if status.field("Uid:").nth(1)? != user || status.field("Threads:").next()? == "1" {
            return None;
        }
        let own_pid = status.field("NSpid:").last().and_then(|it| it.parse().ok());
        let name = format!("/memfd:{NOTICE} (deleted)");
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
        let mut paths = descriptors.filter_map(|it| Some(it.ok()?.path()));
        let notice = paths.find_map(|path| {
            (fs::read_link(&path).ok()? == Path::new(&name)).then_some(())?;
            let notice = decode::<Notice>(&fs::read(path).ok()?).ok();
            // A forked child has its parent's too.
            notice.filter(|it| it.card.pid == own_pid.unwrap_or(pid))
        })?;
        Some(Process {
            card: notice.card.clone(),
            way: Way::Here(pid, Box::new(notice)),
        })
    }

    /// Adds the other processes of these ones' jobs, on any host, and leaves out the musters. Pass all
    /// that a job has [`here`](Process::here).
    pub fn with_their_jobs(mut processes: Vec<Process>, patience: Duration) -> Vec<Process> {
        let mut keepers = BTreeMap::new();
        for process in &processes {
            let (Some(muster), Way::Here(_, notice)) = (process.card.muster, &process.way) else {
                continue;
            };
            match &notice.muster {
                Some(contact) => _ = keepers.entry(muster).or_insert(contact.target(notice.key)),
                None => keepers.extend(process.target().ok().map(|it| (muster, it))),
            }
        }
        let keepers = Vec::from_iter(keepers.into_values());
        let rosters = ask_all::<Vec<Member>>(&keepers, &Question::Roster, || patience);
        processes.retain(|it| !it.card.is_muster);
        // A process that has closed its endpoints and opened others has a new card.
        let place = |card: &Card| (card.host.clone(), card.pid, card.rank);
        let known = HashSet::<_>::from_iter(processes.iter().map(|it| place(&it.card)));
        let realm = realm();
        for (keeper, roster) in keepers.iter().zip(rosters) {
            for Member { card, sockets } in roster.into_iter().flatten() {
                let is_dead = || Status::of(card.pid).is_none_or(|it| it.is("Z"));
                let way = match card.realm == realm && is_dead() {
                    true => Way::Gone,
                    false => Way::Network(sockets, keeper.key),
                };
                if !known.contains(&place(&card)) {
                    processes.push(Process { card, way });
                }
            }
        }
        processes
    }

    /// Who it is.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Its process id as the caller sees it, if it was found on this host.
    pub fn local_pid(&self) -> Option<u32> {
        match self.way {
            Way::Here(pid, _) => Some(pid),
            _ => None,
        }
    }

    fn is_in(&self, states: &str) -> bool {
        (self.local_pid().and_then(Status::of)).is_some_and(|it| it.is(states))
    }

    fn target(&self) -> Result<Target, Silence> {
        let (id, host) = (self.card.id, self.card.host.clone());
        match self.way.clone() {
            Way::Gone => Err(Silence::Gone),
            Way::Network(sockets, key) => Ok(Contact { id, host, sockets }.target(key)),
            Way::Here(..) if self.is_in("T") => Err(Silence::Stopped),
            Way::Here(_, notice) if notice.version != VERSION => Err(Silence::OtherRelease),
            Way::Here(pid, notice) => Ok(Target {
                id,
                key: notice.key,
                addresses: Vec::from_iter(SockAddr::unix(format!(
                    "/proc/{pid}/fd/{}",
                    notice.socket
                ))),
            }),
        }
    }
}

impl std::fmt::Debug for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Process").field(&self.card).finish()
    }
}

/// Asks all the processes at once, and waits no longer than `patience`. The answers are in their order.
pub fn look(processes: &[Process], ask: Ask, patience: Duration) -> Vec<Result<Snapshot, Silence>> {
    let mut targets = Vec::new();
    let asked = processes
        .iter()
        .map(|it| it.target().map(|it| targets.push(it)));
    let asked = Vec::from_iter(asked);
    let mut answers = ask_all(&targets, &Question::Look(ask), || patience).into_iter();
    let answers = asked.into_iter().zip(processes).map(|(asked, process)| {
        match asked.and_then(|()| answers.next().expect("one for each target")) {
            // A tracer such as strace stops it only for moments, so it was asked all the same.
            Err(_) if process.is_in("Tt") => Err(Silence::Stopped),
            Err(Silence::Unreachable) if process.local_pid().is_some() => Err(Silence::Gone),
            answer => answer,
        }
    });
    answers.collect()
}

/// `/proc/PID/status`.
struct Status(String);

impl Status {
    fn of(pid: u32) -> Option<Status> {
        let bytes = fs::read(format!("/proc/{pid}/status")).ok()?;
        Some(Status(String::from_utf8_lossy(&bytes).into()))
    }

    fn field(&self, name: &str) -> impl Iterator<Item = &str> {
        let line = self.0.lines().find_map(|line| line.strip_prefix(name));
        line.unwrap_or_default().split_whitespace()
    }

    /// Whether its state is one of these letters.
    fn is(&self, states: &str) -> bool {
        (self.field("State:").next()).is_some_and(|it| states.contains(it))
    }
}
