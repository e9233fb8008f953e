//! The leader's pinned threads, one for each pair.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use spinwire::{Address, Config, Placement};

use crate::link::{Link, Request};
use crate::setup::open_pinned;
use crate::watchdog::{PATIENCE, Watchdog};

type Job = Box<dyn FnOnce(&mut Link) + Send>;

pub struct Crew {
    jobs: Vec<mpsc::Sender<Job>>,
    threads: Vec<thread::JoinHandle<()>>,
    watchdog: Watchdog,
}

impl Crew {
    /// Starts a thread at each placement, and links it to the follower at its address.
    pub fn start(
        config: &Config,
        pairs: impl Iterator<Item = (Placement, Address)>,
    ) -> Result<Crew> {
        let mut crew = Crew {
            jobs: Vec::new(),
            threads: Vec::new(),
            watchdog: Watchdog::default(),
        };
        for (placement, address) in pairs {
            let (sender, jobs) = mpsc::channel::<Job>();
            let (linked, outcome) = mpsc::channel();
            let (config, watchdog) = (config.clone(), crew.watchdog.clone());
            let work = move || {
                let failure = || format!("cannot reach the other end at {:?}", address.sockets());
                let lead = |end| Link::lead(end, &address, watchdog).with_context(failure);
                match open_pinned(config, placement).and_then(lead) {
                    Err(error) => drop(linked.send(Err(error))),
                    Ok(mut link) => {
                        drop(linked.send(Ok(())));
                        jobs.iter().for_each(|job| job(&mut link));
                        link.end.close();
                    }
                }
            };
            crew.threads.push(thread::Builder::new().spawn(work)?);
            crew.jobs.push(sender);
            crew.watchdog.wait(&outcome, PATIENCE)?;
        }
        Ok(crew)
    }

    /// Runs `job` on every thread at once. Returns at the first failure, or when the other end has been
    /// silent for as long as `patience`.
    pub fn each<R: Send + 'static>(
        &self,
        patience: Duration,
        job: impl Fn(&mut Link) -> Result<R> + Send + Sync + 'static,
    ) -> Result<Vec<R>> {
        let (job, (sender, results)) = (Arc::new(job), mpsc::channel());
        for (index, thread) in self.jobs.iter().enumerate() {
            let (job, sender) = (job.clone(), sender.clone());
            let job = move |link: &mut Link| {
                let result = job(link).map(|result| (index, result));
                // The job holds the progress bar, which must be cleared before results are printed.
                drop(job);
                drop(sender.send(result));
            };
            thread
                .send(Box::new(job))
                .ok()
                .context("a measuring thread has panicked")?;
        }
        drop(sender);
        let next = |_| self.watchdog.wait(&results, patience);
        let mut results = self.jobs.iter().map(next).collect::<Result<Vec<_>>>()?;
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// Dismisses the followers, and closes the endpoints.
    pub fn finish(self) -> Result<()> {
        self.each(PATIENCE, |link| link.ask::<()>(Request::Finish))?;
        drop(self.jobs);
        let join = |thread: thread::JoinHandle<()>| thread.join().ok();
        self.threads
            .into_iter()
            .try_for_each(join)
            .context("a measuring thread has panicked")
    }
}
