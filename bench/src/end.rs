//! An endpoint on its pinned thread.

use std::time::{Duration, Instant};

use anyhow::Result;
use spinwire::{Buffer, Completion, Config, Endpoint, Error, Idler, Operation, Pool, Rejected};

pub struct End {
    pub endpoint: Endpoint,
    pub config: Config,
    pub cpu: usize,
    pub pool: Pool,
    idler: Idler,
}

impl End {
    pub fn open(config: Config, cpu: usize, idler: Idler) -> Result<End> {
        let mut endpoint = Endpoint::open(config.clone())?;
        endpoint.set_policy(|policy| policy.logs_losses = false);
        Ok(End {
            endpoint,
            config,
            cpu,
            pool: Pool::new(),
            idler,
        })
    }

    /// Another endpoint on the same thread, with the same settings.
    pub fn sibling(&self) -> Result<End> {
        End::open(self.config.clone(), self.cpu, self.idler.clone())
    }

    /// Buffers whose pages have been touched, so that no timed round pays for that.
    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>, Error> {
        let touched = |_| {
            let mut buffer = self.pool.take(len)?;
            buffer.fill(1);
            Ok(buffer)
        };
        (0..count).map(touched).collect()
    }

    #[inline(always)]
    pub fn post(&mut self, operation: Operation) -> Result<(), Error> {
        match self.endpoint.submit(operation) {
            Ok(_) => Ok(()),
            Err(rejected) => self.post_again(rejected),
        }
    }

    /// Waits out a peer that holds all the unmatched messages it will take.
    #[cold]
    fn post_again(&mut self, mut rejected: Rejected) -> Result<(), Error> {
        let deadline = Instant::now() + Duration::from_secs(5);
        while rejected.error == Error::QueueFull && Instant::now() < deadline {
            self.endpoint.poll();
            std::thread::yield_now();
            match self.endpoint.submit(rejected.operation) {
                Ok(_) => return Ok(()),
                Err(again) => rejected = again,
            }
        }
        Err(rejected.error)
    }

    /// Polls until an operation ends.
    #[inline(always)]
    pub fn next(&mut self) -> Completion {
        self.idler.wait(&mut self.endpoint)
    }

    /// Polls until an operation ends, which must be with success.
    #[inline(always)]
    pub fn next_success(&mut self) -> Result<Completion, Error> {
        self.next().into_result()
    }

    pub fn close(mut self) {
        // The figures are in by now, so a goodbye that goes unanswered changes nothing.
        let _ = self.endpoint.close(Instant::now() + Duration::from_secs(2));
    }
}
