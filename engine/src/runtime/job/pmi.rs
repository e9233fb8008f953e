//! A PMI-1 client. Requests and replies are lines of `name=value` words on an inherited socket.
//! MPICH's Hydra and Slurm's pmi2 plugin both speak it.

use std::env;
use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::{Job, JobError, Launcher};
use crate::process::Global;

/// Replies hold at most a 1 KiB value.
const MAX_LINE: u64 = 4096;
/// How the name of a job's table begins under Hydra.
const HYDRAS_TABLES: &str = "kvs_";

unsafe extern "C" {
    /// As `atexit`, but the handler learns the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// A second handle on the launcher, which outlives a job that is dropped unfinished.
static UNFINISHED: Global<Option<Pmi>> = Global::new();

struct Pmi {
    socket: BufReader<UnixStream>,
    rank: usize,
    /// The name of the job's table.
    table: String,
}

pub(super) fn join() -> Result<Job, JobError> {
    let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
    if rank >= size {
        return Err(failed("init", "PMI_RANK is not below PMI_SIZE"));
    }
    let open = || {
        let socket = duplicate(number("PMI_FD")?).map_err(|error| failed("PMI_FD", error))?;
        Ok::<_, JobError>(Pmi {
            socket: BufReader::new(socket),
            rank,
            table: String::new(),
        })
    };
    let mut pmi = open()?;
    pmi.call(
        "init",
        " pmi_version=1 pmi_subversion=1",
        "response_to_init",
    )?;
    let reply = pmi.call("get_my_kvsname", "", "my_kvsname")?;
    pmi.table = required("get_my_kvsname", &reply, "kvsname")?;
    if pmi.table.starts_with(HYDRAS_TABLES) {
        *UNFINISHED.lock() = Some(open()?);
        // SAFETY: the function ignores the pointer, does not unwind, and uses nothing that exit destroys.
        unsafe { on_exit(abort_if_unfinished, std::ptr::null_mut()) };
    }
    Ok(Job::new(rank, size, Some(Box::new(pmi))))
}

/// When a rank just exits unfinished, Hydra may crash before it has shown that rank's error. If two do so
/// together, it may report success. An abort has neither fault.
extern "C" fn abort_if_unfinished(status: c_int, _: *mut c_void) {
    const PATIENCE: Duration = Duration::from_secs(3);
    if let Some(mut pmi) = UNFINISHED.lock().take().filter(|_| status != 0)
        && (pmi.socket.get_ref().set_read_timeout(Some(PATIENCE))).is_ok()
    {
        // Hydra's proxy passes on the output as it answers this, and so ahead of the abort.
        drop(pmi.call("get_maxes", "", "maxes"));
        // The launcher kills this rank in place of a reply.
        drop(pmi.call("abort", &format!(" exitcode={status}"), ""));
    }
}

/// The inherited descriptor stays open until exit. The launcher takes its closing as the rank's
/// death and kills the job, perhaps before the rank has printed its error.
fn duplicate(inherited: RawFd) -> std::io::Result<UnixStream> {
    // SAFETY: the call takes no pointer, and fails cleanly if the number is not open.
    let copy = unsafe { libc::fcntl(inherited, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return Err(std::io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    let socket = unsafe { UnixStream::from_raw_fd(copy) };
    // This also fails if the variable is stale and the number now belongs to a file.
    rustix::net::sockopt::socket_type(&socket)?;
    Ok(socket)
}

impl Pmi {
    fn send(&mut self, command: &'static str, arguments: &str) -> Result<(), JobError> {
        let line = format!("cmd={command}{arguments}\n");
        self.socket
            .get_mut()
            .write_all(line.as_bytes())
            .map_err(|error| failed(command, error))
    }

    fn receive(&mut self, command: &'static str, expected: &str) -> Result<String, JobError> {
        let mut reply = String::new();
        let read = (&mut self.socket).take(MAX_LINE).read_line(&mut reply);
        if read.map_err(|error| failed(command, error))? == 0 {
            return Err(failed(command, "it closed the connection"));
        }
        if field(&reply, "cmd") != Some(expected) || field(&reply, "rc").is_some_and(|rc| rc != "0")
        {
            return Err(failed(command, reply.trim().escape_debug()));
        }
        Ok(reply)
    }

    fn call(
        &mut self,
        command: &'static str,
        arguments: &str,
        expected: &str,
    ) -> Result<String, JobError> {
        self.send(command, arguments)?;
        self.receive(command, expected)
    }
}

impl Launcher for Pmi {
    fn put(&mut self, key: &str, value: &str) -> Result<(), JobError> {
        let arguments = format!(
            " kvsname={} key={key}.{} value={value}",
            self.table, self.rank
        );
        self.call("put", &arguments, "put_result").map(drop)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String, JobError> {
        let arguments = format!(" kvsname={} key={key}.{rank}", self.table);
        required("get", &self.call("get", &arguments, "get_result")?, "value")
    }

    fn start_fence(&mut self) -> Result<(), JobError> {
        self.send("barrier_in", "")
    }

    fn fence_is_over(&mut self) -> Result<bool, JobError> {
        let mut socket = [PollFd::new(self.socket.get_ref(), PollFlags::IN)];
        match rustix::event::poll(&mut socket, Some(&Timespec::default())) {
            Ok(0) | Err(Errno::INTR) => Ok(false),
            Ok(_) => self.receive("barrier_in", "barrier_out").map(|_| true),
            Err(error) => Err(failed("barrier_in", error)),
        }
    }

    fn finish(&mut self) -> Result<(), JobError> {
        *UNFINISHED.lock() = None;
        self.call("finalize", "", "finalize_ack").map(drop)
    }
}

fn field<'a>(reply: &'a str, name: &str) -> Option<&'a str> {
    reply
        .split_whitespace()
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn required(step: &'static str, reply: &str, name: &str) -> Result<String, JobError> {
    let value = field(reply, name).map(str::to_owned);
    value.ok_or_else(|| failed(step, format!("the reply has no {name}")))
}

fn number<T: FromStr>(variable: &str) -> Result<T, JobError> {
    let value = env::var(variable).ok().and_then(|text| text.parse().ok());
    value.ok_or_else(|| failed("init", format!("{variable} is not a number")))
}

fn failed(step: &'static str, reason: impl Display) -> JobError {
    JobError::Launcher {
        step,
        reason: reason.to_string(),
    }
}
