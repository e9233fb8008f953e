//! Setting up the two ends: in two processes here, or on two hosts.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{self, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use spinwire::{Address, Config, Error, Placement, Poller, Transport};

use crate::crew::{Crew, open_pinned};
use crate::link::Link;
use crate::{Options, follower};

/// The leader's side of a run over one transport.
pub struct Session {
    pub crew: Crew,
    /// What the engine says that the links run over.
    pub transport: Transport,
    pub driver: &'static str,
    /// Each pair's leading and following CPU.
    pub cpus: Vec<[usize; 2]>,
    child: Option<Child>,
}

impl Session {
    pub fn start(options: &Options, preferred: Option<Transport>) -> Result<Session> {
        let mut config = configure(options)?;
        if let Some(transport) = preferred {
            config = config.or(Config::default().transports([transport]));
        }
        let placements = placements(&config, options, 0)?;
        let (child, addresses) = match options.connect {
            Some(first) => (
                None,
                ports(first, options.pollers)?.map(Address::from).collect(),
            ),
            None => {
                let mut child = Child::spawn(options)?;
                let addresses = (0..options.pollers).map(|_| child.address());
                let addresses = addresses.collect::<Result<Vec<_>>>()?;
                (Some(child), addresses)
            }
        };
        let crew = Crew::start(&config, placements.into_iter().zip(addresses))?;
        let links = crew.each(|link| {
            let driver = link.end.endpoint.stats().driver;
            Ok((link.transport()?, driver, [link.end.cpu, link.peer_cpu]))
        })?;
        let (transport, driver, _) = links[0];
        if let Some(asked) = options.transport {
            ensure!(
                transport == asked,
                "the link runs over {transport}, not {asked}"
            );
        }
        let cpus = links.iter().map(|(.., cpus)| *cpus).collect();
        Ok(Session {
            crew,
            transport,
            driver,
            cpus,
            child,
        })
    }

    /// Ends the session. If the other end left first, its reason replaces `outcome`.
    pub fn finish(self, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.and_then(|()| self.crew.finish());
        let Some(child) = self.child else {
            return outcome;
        };
        match outcome.as_ref().map_err(|error| error.downcast_ref()) {
            Ok(()) | Err(Some(Error::PeerDown(_) | Error::PeerClosed)) => {
                child.outcome().and(outcome)
            }
            Err(_) => outcome,
        }
    }
}

/// Runs the following end, for `--listen` or as a child.
pub fn follow(options: &Options) -> Result<()> {
    if !options.child {
        return serve(options);
    }
    // If the parent has died already, printing the addresses fails and ends this process.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if let Err(error) = serve(options) {
        // The parent reports it, so that one failure makes one message.
        drop(writeln!(std::io::stdout(), "{error:#}"));
        process::exit(1);
    }
    Ok(())
}

fn serve(options: &Options) -> Result<()> {
    let config = configure(options)?;
    let (pairs, is_child) = (options.pollers, options.child);
    let mut sockets = options
        .listen
        .map(|first| ports(first, pairs))
        .transpose()?;
    let (finished, outcomes) = mpsc::channel();
    for placement in placements(&config, options, 1)? {
        let config = match sockets.as_mut().and_then(Iterator::next) {
            Some(socket) => config.clone().listen(socket),
            None => config.clone(),
        };
        let (finished, (opened, address)) = (finished.clone(), mpsc::channel());
        thread::Builder::new().spawn(move || match open_pinned(config, placement) {
            Err(error) => drop(opened.send(Err(error))),
            Ok(end) => {
                drop(opened.send(Ok(end.endpoint.address().to_string())));
                let served =
                    Link::follow(end).and_then(|link| follower::serve(link, pairs, is_child));
                drop(finished.send(served));
            }
        })?;
        let address = address.recv()??;
        if is_child {
            writeln!(std::io::stdout(), "{address}")?;
        }
    }
    if let Some(socket) = options.listen {
        eprintln!("Listening on {socket}. Run spinwire bench --connect at the other end.");
    }
    drop(finished);
    (0..pairs).try_for_each(|_| outcomes.recv().context("a measuring thread has panicked")?)
}

fn configure(options: &Options) -> Result<Config> {
    let mut config = options
        .config
        .as_ref()
        .map(Config::from_file)
        .transpose()?
        .unwrap_or_default();
    if let Some(transport) = options.transport {
        config = config.transports([transport]);
    }
    if options.listen.or(options.connect).is_some() {
        ensure!(
            config.admits_by_port()?,
            "--listen and --connect need the same SPINWIRE_KEY at both ends, or SPINWIRE_OPEN=true to admit anyone"
        );
    } else {
        config = config.listen((Ipv4Addr::LOCALHOST, 0).into());
    }
    if options.connect.is_some() {
        config = config.ports(0..=0);
    }
    Ok(config.or(Config::default().poller(Poller::auto().count(2 * options.pollers))))
}

/// The placements of one end of each pair: 0 leads and 1 follows.
fn placements(config: &Config, options: &Options, end: usize) -> Result<Vec<Placement>> {
    let (all, pairs) = (config.placements()?, options.pollers);
    if all.len() >= 2 * pairs {
        return Ok(all.into_iter().skip(end).step_by(2).take(pairs).collect());
    }
    let needed = if options.listen.or(options.connect).is_some() {
        pairs
    } else {
        2 * pairs
    };
    let given = all.len();
    ensure!(
        given >= needed,
        "this run needs {needed} pollers, and the configuration gives {given}"
    );
    Ok(all[..pairs].to_vec())
}

fn ports(first: SocketAddr, count: usize) -> Result<impl Iterator<Item = SocketAddr>> {
    let last = u16::try_from(usize::from(first.port()) + count - 1).ok();
    let last =
        last.with_context(|| format!("--pollers {count} needs that many ports from {first} on"))?;
    Ok((first.port()..=last).map(move |port| {
        let mut socket = first;
        socket.set_port(port);
        socket
    }))
}

/// The following process. It prints its addresses, then its error if it has one.
struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    fn spawn(options: &Options) -> Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "bench",
            "--child",
            "--pollers",
            &options.pollers.to_string(),
        ]);
        if let Some(transport) = options.transport {
            command.args(["--transport", &transport.to_string()]);
        }
        if let Some(path) = &options.config {
            command.arg("--config").arg(std::path::absolute(path)?);
        }
        let command = command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut process = command.spawn().context("cannot start the other end")?;
        let output = BufReader::new(process.stdout.take().context("the pipe is missing")?);
        Ok(Child { process, output })
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        Ok(line.trim().to_owned())
    }

    fn address(&mut self) -> Result<Address> {
        match self.line()? {
            line if line.starts_with("spinwire:") => Ok(line.parse()?),
            line => Err(self.failure(line)),
        }
    }

    fn failure(&mut self, reason: String) -> anyhow::Error {
        match self.process.wait() {
            Ok(status) if reason.is_empty() => anyhow!("the other end died: {status}"),
            _ => anyhow!(reason),
        }
    }

    /// Gives the process a moment to exit, and says why it did if that was a failure.
    fn outcome(mut self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(3);
        while Instant::now() < deadline {
            match self.process.try_wait()? {
                None => thread::sleep(Duration::from_millis(1)),
                Some(status) if status.success() => break,
                Some(_) => return Err(self.line().map(|reason| self.failure(reason))?),
            }
        }
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        drop(self.process.kill());
        drop(self.process.wait());
    }
}
