//! The leader's side of a run over one transport.

use anyhow::{Result, ensure};
use spinwire::{Address, Config, Driver, Error, Job, Transport};

use crate::Options;
use crate::child::Child;
use crate::crew::Crew;
use crate::ranks;
use crate::setup::{configure, placements, ports};
use crate::watchdog::PATIENCE;

pub struct Session {
    pub crew: Crew,
    /// What the engine says that the links run over.
    pub transport: Transport,
    pub driver: Driver,
    /// Each pair's leading and following CPU.
    pub cpus: Vec<[usize; 2]>,
    child: Option<Child>,
}

impl Session {
    pub fn start(
        options: &Options,
        preferred: Option<Transport>,
        job: &mut Option<Job>,
    ) -> Result<Session> {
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
            None if let Some(job) = job => (None, ranks::followers(job, options.pollers)?),
            None => {
                let mut child = Child::spawn(options, &[])?;
                let addresses = (0..options.pollers).map(|_| child.address());
                let addresses = addresses.collect::<Result<Vec<_>>>()?;
                (Some(child), addresses)
            }
        };
        let crew = Crew::start(&config, placements.into_iter().zip(addresses))?;
        let links = crew.each(PATIENCE, |link| {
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
