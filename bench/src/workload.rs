//! The rounds that are timed. Each message is an operation of its own, in memory of its own.

use anyhow::{Context, Result, bail, ensure};
use spinwire::{
    AtomicOp, Buffer, Element, Kind, Level, Operation, Peer, Region, RemoteRegion, Rights, Tag,
};

use crate::case::{Case, Test};
use crate::collective::Rounds;
use crate::link::Link;
use crate::pattern;

const DATA: Tag = Tag(0);
const REPLY: Tag = Tag(1);
const REPLY_BYTES: usize = 8;

/// One end's state for one case.
pub struct Workload {
    case: Case,
    /// The buffers that are not in flight.
    payloads: Vec<Buffer>,
    reply: Option<Buffer>,
    collective: Option<Rounds>,
    /// The number of the next message, which both ends count alike.
    sequence: u64,
    /// The follower's region for one-sided operations.
    pub region: Option<Region>,
    /// That region, as the leader names it.
    pub remote: RemoteRegion,
}

impl Workload {
    pub fn for_leader(link: &mut Link, case: Case) -> Result<Workload> {
        Workload::for_rank(link, case, 0)
    }

    fn for_rank(link: &mut Link, case: Case, rank: usize) -> Result<Workload> {
        let count = match case.test {
            Test::Latency => 2,
            Test::BiBandwidth => 2 * case.window,
            test if test.is_collective() => 0,
            _ => case.window,
        };
        Ok(Workload {
            collective: Rounds::new(link, case, rank)?,
            ..Workload::new(link, case, count)?
        })
    }

    pub fn for_follower(link: &mut Link, case: Case) -> Result<Workload> {
        if !case.test.is_one_sided() {
            return Workload::for_rank(link, case, 1);
        }
        let mut workload = Workload::new(link, case, 1)?;
        let (domain, len) = (link.end.endpoint.domain(), (case.size * case.window).max(1));
        let region = if case.registered {
            domain.register(link.end.pool.take(len)?, Rights::READ_WRITE)?
        } else {
            domain.allocate(len, Rights::READ_WRITE)?
        };
        let initial = &mut workload.payloads[0];
        match case.test {
            Test::GetLatency => pattern::fill(initial, 0),
            _ => initial.fill(0),
        }
        for slot in 0..case.window {
            region.write(slot * case.size, initial)?;
        }
        workload.region = Some(region);
        Ok(workload)
    }

    fn new(link: &Link, case: Case, payloads: usize) -> Result<Workload> {
        Ok(Workload {
            case,
            payloads: link.end.buffers(payloads, case.size)?,
            reply: Some(link.end.pool.take(REPLY_BYTES)?),
            collective: None,
            sequence: 0,
            region: None,
            remote: RemoteRegion::from_key(0),
        })
    }

    pub fn lead(&mut self, link: &mut Link, rounds: u64) -> Result<()> {
        if let Some(collective) = &mut self.collective {
            collective.run(link, rounds)
        } else if self.case.verify {
            Round::<true> { state: self, link }.lead(rounds)
        } else {
            Round::<false> { state: self, link }.lead(rounds)
        }
    }

    pub fn follow(&mut self, link: &mut Link, rounds: u64) -> Result<()> {
        if let Some(collective) = &mut self.collective {
            collective.run(link, rounds)
        } else if self.case.verify {
            Round::<true> { state: self, link }.follow(rounds)
        } else {
            Round::<false> { state: self, link }.follow(rounds)
        }
    }
}

/// `VERIFY` is a constant so that the timed loops carry no trace of it. Each loop is a function of its
/// own, as in a program, since all of them in one would run out of registers.
struct Round<'a, const VERIFY: bool> {
    state: &'a mut Workload,
    link: &'a mut Link,
}

impl<const VERIFY: bool> Round<'_, VERIFY> {
    fn lead(mut self, rounds: u64) -> Result<()> {
        let mut rounds = 0..rounds;
        match self.state.case.test {
            Test::Latency => self.pings(rounds.end),
            Test::Rate | Test::Bandwidth => rounds.try_for_each(|_| self.send_window()),
            Test::BiBandwidth => rounds.try_for_each(|_| self.swap_windows()),
            Test::PutRate => rounds.try_for_each(|_| self.put_window()),
            Test::PutLatency => rounds.try_for_each(|_| self.put()),
            Test::GetLatency => rounds.try_for_each(|_| self.get()),
            Test::AtomicLatency => rounds.try_for_each(|_| self.fetch_add()),
            survey => bail!("{survey} has no rounds"),
        }
    }

    fn follow(mut self, rounds: u64) -> Result<()> {
        match self.state.case.test {
            Test::Latency => self.pongs(rounds),
            Test::Rate | Test::Bandwidth => (0..rounds).try_for_each(|_| self.receive_window()),
            Test::BiBandwidth => (0..rounds).try_for_each(|_| self.swap_windows()),
            Test::PutRate | Test::PutLatency if VERIFY => {
                (0..rounds).try_for_each(|_| self.inspect_region())
            }
            // Waiting for the next request is all the polling that a target has to do.
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn pings(&mut self, rounds: u64) -> Result<()> {
        for _ in 0..rounds {
            self.send()?;
            self.link.end.endpoint.push();
            self.receive()?;
            self.reap(2)?;
        }
        Ok(())
    }

    /// Each pong's completion is reaped together with the next ping.
    #[inline(never)]
    fn pongs(&mut self, rounds: u64) -> Result<()> {
        let mut pongs_in_flight = 0;
        for _ in 0..rounds {
            self.receive()?;
            self.reap(1 + pongs_in_flight)?;
            self.send()?;
            self.link.end.endpoint.push();
            pongs_in_flight = 1;
        }
        self.reap(pongs_in_flight)
    }

    #[inline(never)]
    fn send_window(&mut self) -> Result<()> {
        let window = self.state.case.window;
        (0..window).try_for_each(|_| self.send())?;
        self.link.end.endpoint.push();
        self.reap(window)?;
        self.await_reply()
    }

    #[inline(never)]
    fn receive_window(&mut self) -> Result<()> {
        let window = self.state.case.window;
        (0..window).try_for_each(|_| self.receive())?;
        self.reap(window)?;
        self.reply()
    }

    /// It needs no reply, since neither end can get more than a round ahead.
    #[inline(never)]
    fn swap_windows(&mut self) -> Result<()> {
        let (window, first) = (self.state.case.window, self.state.sequence);
        (0..window).try_for_each(|_| self.receive())?;
        // Each direction numbers its own messages.
        self.state.sequence = first;
        (0..window).try_for_each(|_| self.send())?;
        self.link.end.endpoint.push();
        self.reap(2 * window)
    }

    #[inline(never)]
    fn put_window(&mut self) -> Result<()> {
        let Case { size, window, .. } = self.state.case;
        let (peer, remote) = (self.link.peer, self.state.remote);
        for slot in 0..window {
            let put = Operation::put(peer, self.outgoing()?, remote.at((slot * size) as u64));
            self.link.end.post(put.level(Level::Reusable))?;
        }
        self.link.end.post(Operation::flush(peer))?;
        self.link.end.endpoint.push();
        self.reap(window + 1)?;
        self.have_region_inspected()
    }

    fn put(&mut self) -> Result<()> {
        let put = Operation::put(self.link.peer, self.outgoing()?, self.state.remote.at(0));
        self.link.end.post(put)?;
        self.reap(1)?;
        self.have_region_inspected()
    }

    fn get(&mut self) -> Result<()> {
        // Fills the buffer with something else than the region holds, which is message 0.
        self.state.sequence = 1;
        let get = Operation::get(self.link.peer, self.outgoing()?, self.state.remote.at(0));
        self.link.end.post(get)?;
        self.reap(1)?;
        if VERIFY {
            pattern::check(&self.state.payloads[0], self.state.case.size, 0)?;
        }
        Ok(())
    }

    fn fetch_add(&mut self) -> Result<()> {
        let (mut one, at) = (self.spare()?, self.state.remote.at(0));
        one.copy_from_slice(&1_u64.to_le_bytes());
        let add = Operation::fetch_atomic(self.link.peer, AtomicOp::Sum, Element::U64, one, at);
        self.link.end.post(add)?;
        self.reap(1)?;
        if VERIFY {
            let count = self.next_number();
            let right = self.state.payloads[0][..] == count.to_le_bytes();
            ensure!(
                right,
                "verification failed: addition {count} fetched another count"
            );
        }
        Ok(())
    }

    fn have_region_inspected(&mut self) -> Result<()> {
        if VERIFY {
            self.reply()?;
            self.await_reply()?;
        }
        Ok(())
    }

    fn inspect_region(&mut self) -> Result<()> {
        let Case { size, window, .. } = self.state.case;
        self.await_reply()?;
        for slot in 0..window {
            let number = self.next_number();
            let Workload {
                region, payloads, ..
            } = &mut *self.state;
            region
                .as_ref()
                .context("there is no region")?
                .read(slot * size, &mut payloads[0])?;
            pattern::check(&payloads[0], size, number)?;
        }
        self.reply()
    }

    #[inline(always)]
    fn send(&mut self) -> Result<()> {
        let send = Operation::send(self.link.peer, DATA, self.outgoing()?);
        Ok(self.link.end.post(send)?)
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<()> {
        let number = if VERIFY { self.next_number() } else { 0 };
        let receive = Operation::receive(self.link.peer, DATA, self.spare()?);
        Ok(self.link.end.post(receive.context(number))?)
    }

    /// Waits for `count` operations, and takes their buffers back.
    #[inline(always)]
    fn reap(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let done = self.link.end.next();
            done.result?;
            if VERIFY && done.kind == Kind::Receive {
                pattern::check(done.bytes(), self.state.case.size, done.context)?;
            }
            if let Some(buffer) = done.buffer {
                self.state.payloads.push(buffer);
            }
        }
        Ok(())
    }

    fn reply(&mut self) -> Result<()> {
        self.pass_reply(|peer, buffer| Operation::send(peer, REPLY, buffer))
    }

    fn await_reply(&mut self) -> Result<()> {
        self.pass_reply(|peer, buffer| Operation::receive(peer, REPLY, buffer))
    }

    fn pass_reply(&mut self, operation: impl FnOnce(Peer, Buffer) -> Operation) -> Result<()> {
        let buffer = self
            .state
            .reply
            .take()
            .context("the reply's buffer was not handed back")?;
        self.link.end.post(operation(self.link.peer, buffer))?;
        self.state.reply = self.link.end.next_success()?.buffer;
        Ok(())
    }

    #[inline(always)]
    fn outgoing(&mut self) -> Result<Buffer> {
        let mut buffer = self.spare()?;
        if VERIFY {
            pattern::fill(&mut buffer, self.next_number());
        }
        Ok(buffer)
    }

    #[inline(always)]
    fn spare(&mut self) -> Result<Buffer> {
        self.state
            .payloads
            .pop()
            .context("a buffer was not handed back")
    }

    fn next_number(&mut self) -> u64 {
        self.state.sequence += 1;
        self.state.sequence - 1
    }
}
