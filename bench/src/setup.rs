//! The settings, CPUs and ports that the options give to each end.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use spinwire::{Config, Idler, Placement, Poller};

use crate::Options;
use crate::end::End;

pub fn configure(options: &Options) -> Result<Config> {
    let mut config = options
        .config
        .as_ref()
        .map(Config::from_file)
        .transpose()?
        .unwrap_or_default();
    if let Some(transport) = options.transport {
        config = config.transports([transport]);
    }
    if options.meets_by_port() {
        ensure!(
            config.admits_by_port()?,
            "--listen and --connect need the same SPINWIRE_KEY at both ends, or SPINWIRE_OPEN=true to admit anyone"
        );
    } else if !options.in_job {
        config = config.listen((Ipv4Addr::LOCALHOST, 0).into());
    }
    if options.connect.is_some() {
        config = config.ports(0..=0);
    }
    // The ranks of a job keep off each other's cores by themselves.
    let ends = if options.in_job { 1 } else { 2 };
    Ok(config.or(Config::default().poller(Poller::auto().count(ends * options.pollers))))
}

/// The placements of one end of each pair: 0 leads and 1 follows.
pub fn placements(config: &Config, options: &Options, end: usize) -> Result<Vec<Placement>> {
    let (all, pairs) = (config.placements()?, options.pollers);
    if all.len() >= 2 * pairs {
        return Ok(all.into_iter().skip(end).step_by(2).take(pairs).collect());
    }
    let needed = if options.spans_hosts() {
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

pub fn ports(first: SocketAddr, count: usize) -> Result<impl Iterator<Item = SocketAddr>> {
    let last = u16::try_from(usize::from(first.port()) + count - 1).ok();
    let last =
        last.with_context(|| format!("--pollers {count} needs that many ports from {first} on"))?;
    Ok((first.port()..=last).map(move |port| {
        let mut socket = first;
        socket.set_port(port);
        socket
    }))
}

/// Pins the calling thread, then opens an endpoint, so that its memory is near its CPU.
pub fn open_pinned(config: Config, placement: Placement) -> Result<End> {
    placement.pin()?;
    End::open(config, placement.cpu, Idler::new(placement.idle))
}
