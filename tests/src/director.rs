//! Starts a scenario's roles, serves their side channel, and is their watchdog.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;
use std::{env, io, thread};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, set_parent_process_death_signal, waitid,
};
use rustix::thread::move_into_link_name_space;

use crate::channel::{self, Notice, Request, Stage};
use crate::scenario::AS_ROLE;
use crate::{Scenario, Variant, network, scale};

/// How much of the end of each role's output a report shows.
const REPORT_LINES: usize = 120;

/// A role's id and life, and what it asked; or `None` once its process has ended.
type Heard = (usize, usize, Option<Request>);

struct Actor {
    child: Child,
    socket: UnixStream,
    life: usize,
    alive: bool,
    waits_at: Option<Stage>,
    checked: bool,
}

impl Actor {
    /// The child is signalled only until it is reaped, so its id cannot be another process's.
    fn signal(&self, signal: Signal) {
        if self.alive {
            kill_process(Pid::from_child(&self.child), signal).expect("a child takes a signal");
        }
    }

    fn stop(&self) {
        assert!(self.alive, "a dead role cannot be stopped");
        self.signal(Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).expect("a child stops");
    }

    fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.child.wait().expect("a child is reaped");
        self.alive = false;
    }

    fn notify(&self, notice: &Notice) {
        // A role that has died is reported by its reader.
        let _ = channel::write(&self.socket, notice);
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        self.kill();
    }
}

struct Director<'a> {
    scenario: &'a Scenario,
    variant: Variant,
    namespaces: Vec<File>,
    outputs: Vec<File>,
    actors: Vec<Actor>,
    heard: (Sender<Heard>, Receiver<Heard>),
    linked: bool,
}

/// Runs one scenario on one variant. An error is a report with every role's output.
pub(crate) fn direct(scenario: &Scenario, variant: Variant) -> Result<(), String> {
    let hosts = scenario.namespaces.then(|| network::build(scenario.roles));
    let mut director = Director {
        scenario,
        variant,
        namespaces: hosts.transpose()?.unwrap_or_default(),
        outputs: (0..scenario.roles).map(|_| output_file()).collect(),
        actors: Vec::new(),
        heard: mpsc::channel(),
        linked: false,
    };
    for id in 0..scenario.roles {
        let actor = director.start(id, 0)?;
        director.actors.push(actor);
    }
    if let Err(failure) = director.serve() {
        director.abort();
        return Err(format!("{failure}\n{}", director.output()));
    }
    if env::var_os("SPINWIRE_TEST_OUTPUT").is_some() {
        print!("{}", director.output());
    }
    Ok(())
}

fn output_file() -> File {
    let file = memfd_create("output", MemfdFlags::CLOEXEC).expect("a file in memory");
    fcntl_setfl(&file, OFlags::APPEND).expect("a file that appends");
    file.into()
}

impl Director<'_> {
    fn start(&self, id: usize, life: usize) -> Result<Actor, String> {
        self.spawn(id, life)
            .map_err(|error| format!("cannot start role {id}: {error}"))
    }

    fn spawn(&self, id: usize, life: usize) -> io::Result<Actor> {
        let binary = env::current_exe()?;
        let launcher = (self.scenario.launcher)(id).iter().map(AsRef::as_ref);
        let words: Vec<_> = launcher.chain([binary.as_os_str()]).collect();
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .args([AS_ROLE, self.variant.name(), self.scenario.name])
            .args([id.to_string(), life.to_string()])
            .stdin(OwnedFd::from(theirs))
            .stdout(self.outputs[id].try_clone()?)
            .stderr(self.outputs[id].try_clone()?);
        let namespace = self.namespaces.get(id).map(File::try_clone).transpose()?;
        let prepare = move || {
            if let Some(namespace) = &namespace {
                move_into_link_name_space(namespace.as_fd(), None)?;
            }
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let (lines, heard) = (
            BufReader::new(socket.try_clone()?).lines(),
            self.heard.0.clone(),
        );
        thread::spawn(move || {
            let requests = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            let mut all = requests.map(Some).chain([None]);
            all.try_for_each(|request| heard.send((id, life, request)).ok())
        });
        Ok(Actor {
            child,
            socket,
            life,
            alive: true,
            waits_at: None,
            checked: false,
        })
    }

    /// The next word from a living role; `None` at the deadline.
    fn listen(&self, deadline: Instant) -> Option<(usize, Option<Request>)> {
        loop {
            let left = deadline.checked_duration_since(Instant::now())?;
            let (id, life, request) = self.heard.1.recv_timeout(left).ok()?;
            if self.actors[id].alive && self.actors[id].life == life {
                return Some((id, request));
            }
        }
    }

    fn anyone_lives(&self) -> bool {
        self.actors.iter().any(|actor| actor.alive)
    }

    fn serve(&mut self) -> Result<(), String> {
        let limit = scale::seconds(self.scenario.seconds);
        let deadline = Instant::now() + limit;
        while self.anyone_lives() {
            match self.listen(deadline) {
                Some((id, Some(request))) => self.answer(id, request)?,
                Some((id, None)) => self.reap(id)?,
                None => return Err(format!("the watchdog fired after {limit:?}")),
            }
            self.release_barrier();
        }
        if self.scenario.links && !self.linked {
            return Err(format!(
                "no role saw a link over {}",
                self.variant.transport()
            ));
        }
        Ok(())
    }

    fn reap(&mut self, id: usize) -> Result<(), String> {
        let actor = &mut self.actors[id];
        let status = actor.child.wait().expect("a child is reaped");
        actor.alive = false;
        match status.success() && actor.checked {
            true => Ok(()),
            false => Err(format!("role {id} failed ({status})")),
        }
    }

    fn answer(&mut self, id: usize, request: Request) -> Result<(), String> {
        let at_once = !matches!(
            request,
            Request::Tell(..) | Request::Linked | Request::Barrier(_)
        );
        match request {
            Request::Tell(to, value) => self.actors[to].notify(&Notice::Told(id, value)),
            Request::Linked => self.linked = true,
            Request::Barrier(stage) => self.actors[id].waits_at = Some(stage),
            Request::Stop(other) => self.actors[other].stop(),
            Request::Resume(other) => self.actors[other].signal(Signal::CONT),
            Request::Kill(other) => self.actors[other].kill(),
            Request::Restart(other) => {
                self.actors[other].kill();
                self.actors[other] = self.start(other, self.actors[other].life + 1)?;
            }
            Request::OnRouter(script) => {
                assert!(self.scenario.namespaces, "this scenario has no router");
                network::shell(&script)?;
            }
        }
        if at_once {
            self.actors[id].notify(&Notice::Done);
        }
        Ok(())
    }

    fn release_barrier(&mut self) {
        let living = self.actors.iter().filter(|actor| actor.alive);
        // `None` is the least, so one role that is still running holds everyone.
        let Some(Some(stage)) = living.map(|actor| actor.waits_at).min() else {
            return;
        };
        for actor in self
            .actors
            .iter_mut()
            .filter(|actor| actor.waits_at == Some(stage))
        {
            (actor.waits_at, actor.checked) = (None, stage == Stage::Checked);
            actor.notify(&Notice::Done);
        }
    }

    /// Gives each role a moment to print its endpoints' state.
    fn abort(&mut self) {
        for actor in &self.actors {
            actor.notify(&Notice::Abort);
            actor.signal(Signal::CONT);
        }
        let deadline = Instant::now() + scale::seconds(3);
        while self.anyone_lives()
            && let Some((id, request)) = self.listen(deadline)
        {
            if request.is_none() {
                self.actors[id].kill();
            }
        }
    }

    fn output(&self) -> String {
        let mut report = String::new();
        for (id, file) in self.outputs.iter().enumerate() {
            let bytes = fs::read(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            for line in text
                .lines()
                .skip(text.lines().count().saturating_sub(REPORT_LINES))
            {
                report += &format!("[role {id}] {line}\n");
            }
        }
        report
    }
}
