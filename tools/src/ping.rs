//! `spinwire ping`: reaches an endpoint, and says which step failed.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use spinwire::{Address, Cause, Config, Endpoint, Error, Operation, Peer, RemoteRegion};

/// How much longer than the dial a probe may take, so that a failed dial reports itself first.
const SLACK: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// A spinwire: address, or HOST:PORT with SPINWIRE_KEY set
    address: String,
    /// How long to wait for each answer
    #[arg(long, value_name = "DURATION", default_value = "4s", value_parser = crate::duration)]
    timeout: Duration,
    /// How many round trips to time
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: u32,
}

/// The steps to a link, in order, and what passing each one shows.
const STEPS: [(&str, &str); 4] = [
    ("connect", "its host accepted the connection"),
    ("hello", "the endpoint answered, in this protocol version"),
    ("key", "it admitted this caller"),
    ("transport", "a link was made"),
];

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    let mut passed = |step: &str, detail: &str| writeln!(out, "{step:<11} ok  {detail}");

    let address: Address = args
        .address
        .parse()
        .map_err(|error| anyhow!("address failed: {error}"))?;
    if address.is_firewalled() {
        bail!("address failed: that endpoint is firewalled, so it must make the connection itself");
    }
    passed(
        "address",
        &Vec::from_iter(address.sockets().iter().map(ToString::to_string)).join(", "),
    )?;

    // The job's own file may be in force, whose port and dialling rules are not for this probe.
    let config = Config::default()
        .ports(0..=0)
        .no_connect(false)
        .firewalled(true);
    let mut endpoint = Endpoint::open(config.connect_timeout(args.timeout))?;
    let peer = endpoint.peer(&address)?;
    let first = probe(&mut endpoint, peer, args.timeout + SLACK);
    let stats = endpoint.peer_stats(peer)?;
    let failure = first
        .err()
        .filter(|_| stats.traffic.links == 0)
        .map(diagnose);
    for (step, detail) in STEPS {
        match (&failure, stats.transport) {
            (Some((failed, reason)), _) if *failed == step => bail!("{step} failed: {reason}"),
            (_, Some(transport)) if step == "transport" => passed(step, &transport.to_string())?,
            _ => passed(step, detail)?,
        }
    }

    let probes = (0..args.count).map(|_| probe(&mut endpoint, peer, args.timeout));
    let mut times = first
        .and_then(|_| probes.collect::<Result<Vec<_>, _>>())
        .map_err(|error| anyhow!("round trip failed: {error}"))?;
    times.sort();
    let (least, median, most) = (times[0], times[times.len() / 2], times[times.len() - 1]);
    Ok(passed(
        "round trip",
        &format!("least {least:.1?}, median {median:.1?}, most {most:.1?}"),
    )?)
}

/// Times a get of no bytes from no region. The far engine answers it with a refusal, so its
/// application receives no message.
fn probe(endpoint: &mut Endpoint, peer: Peer, limit: Duration) -> Result<Duration, Error> {
    let get = Operation::get(
        peer,
        endpoint.buffer(0)?,
        RemoteRegion::from_key(u64::MAX).at(0),
    );
    let start = Instant::now();
    let get = endpoint.submit(get)?;
    match endpoint.wait_for(get, limit) {
        Ok(_) | Err(Error::BadKey | Error::AccessDenied) => Ok(start.elapsed()),
        Err(error) => Err(error),
    }
}

/// The step at which making a link stopped, and why.
fn diagnose(error: Error) -> (&'static str, String) {
    match error {
        Error::PeerDown(cause) => {
            let step = match cause {
                Cause::Refused | Cause::Unreachable | Cause::System(_) => "connect",
                Cause::Denied => "key",
                Cause::NoTransport => "transport",
                _ => "hello",
            };
            (step, cause.to_string())
        }
        Error::TimedOut(_) => {
            let reason = "no answer: the process is stopped, is not polling its endpoint, or is not spinwire";
            ("hello", reason.into())
        }
        other => ("connect", other.to_string()),
    }
}
