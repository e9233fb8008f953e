//! Having this command look on other hosts, for processes that no launcher has introduced to this one.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, anyhow};

use super::Member;

/// For logging in, and for the look.
const PATIENCE: Duration = Duration::from_secs(10);

/// A look on another host that has begun.
pub struct Errand {
    pub host: String,
    child: Child,
    output: mpsc::Receiver<Vec<u8>>,
    began: Instant,
}

fn quoted(word: &OsStr) -> OsString {
    let parts = Vec::from_iter(word.as_bytes().split(|&it| it == b'\''));
    OsString::from_vec([b"'", &parts.join(&b"'\\''"[..])[..], b"'"].concat())
}

impl Errand {
    /// `ssh` is a program and its options. This command must have the same path there.
    pub fn start(ssh: &str, host: &str, job: Option<&str>) -> anyhow::Result<Errand> {
        let is_a_name = !host.is_empty() && !host.starts_with('-');
        anyhow::ensure!(is_a_name, "{host:?} is not the name of a host");
        let mut words = ssh.split_whitespace();
        let mut command = Command::new(words.next().context("--ssh needs a program")?);
        command.args(words).arg(host);
        command.arg(quoted(env::current_exe()?.as_os_str()));
        command.args(["why", "--members", "--"]);
        command.args(job.map(|it| quoted(it.as_ref())));
        let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut child =
            started.with_context(|| format!("cannot run {ssh}: name another with --ssh"))?;
        let (mut pipe, (sender, output)) =
            (child.stdout.take().context("no pipe")?, mpsc::channel());
        thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = pipe.read_to_end(&mut bytes);
            sender.send(bytes)
        });
        Ok(Errand {
            host: host.into(),
            child,
            output,
            began: Instant::now(),
        })
    }

    pub fn finish(&mut self) -> anyhow::Result<Vec<Member>> {
        let output = (self.output).recv_timeout(PATIENCE.saturating_sub(self.began.elapsed()));
        let output = output.map_err(|_| anyhow!("no answer in {} s", PATIENCE.as_secs()))?;
        // A login script may have printed something first.
        let last = output.trim_ascii_end().rsplit(|&it| it == b'\n').next();
        serde_json::from_slice(last.unwrap_or_default())
            .map_err(|_| anyhow!("it must let you log in, and have this spinwire at the same path"))
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
