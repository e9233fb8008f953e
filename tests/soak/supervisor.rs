//! Starts the workers, and stops, kills, closes and replaces them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::orders::{Card, Introduction, Order, Report, SEATS, SLICES, Tally};

type Outcome<T = ()> = Result<T, String>;

/// Longer than any wait that a worker allows itself, so that it gets to say what is wrong.
const PATIENCE: Duration = Duration::from_secs(180);
/// A run in which any of these never happened has not done its job.
const REQUIRED: [&str; 16] = [
    "done: Send",
    "done: Receive",
    "done: Piece",
    "done: Peek",
    "done: Discard",
    "done: Put",
    "done: Get",
    "done: Atomic",
    "done: FetchAtomic",
    "done: Fence",
    "done: Flush",
    "failed: Cancelled",
    "failed: TimedOut",
    "failed: PeerDown",
    "over: tcp",
    "over: shm",
];

struct Seat {
    process: Child,
    introduction: Introduction,
}

impl Seat {
    fn id(&self) -> u64 {
        self.introduction.card.id
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).expect("it has not been reaped");
    }

    /// A worker that cannot be told has died, which its reader reports.
    fn tell(&self, order: &Order) {
        let line = serde_json::to_string(order).unwrap() + "\n";
        let _ = (self.process.stdin.as_ref().unwrap()).write_all(line.as_bytes());
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

struct Supervisor {
    random: fastrand::Rng,
    seats: [Option<Seat>; SEATS],
    generations: [usize; SEATS],
    started: u64,
    /// Workers whose output may end, because they were killed or have closed.
    excused: Vec<u64>,
    /// A worker's id, and its next report or the end of its output.
    reports: Receiver<(u64, Option<Report>)>,
    reporter: Sender<(u64, Option<Report>)>,
    cpu: Option<f64>,
    tally: Tally,
}

pub fn run(seed: u64, duration: Duration, cpu_percent: Option<u16>) -> Outcome {
    let (reporter, reports) = mpsc::channel();
    let mut supervisor = Supervisor {
        random: fastrand::Rng::with_seed(seed),
        seats: Default::default(),
        generations: [0; SEATS],
        started: 0,
        excused: Vec::new(),
        reports,
        reporter,
        cpu: cpu_percent.map(|percent| f64::from(percent) / 100.0 / SEATS as f64),
        tally: Tally::new(),
    };
    let start = Instant::now();
    let outcome = supervisor.soak(start + duration);
    for (what, count) in &supervisor.tally {
        println!("{count:>16}  {what}");
    }
    println!("soak: ran for {:.0?}", start.elapsed());
    outcome?;
    match supervisor.missing() {
        Some(what) => Err(format!("nothing was counted as {what:?}")),
        None => Ok(()),
    }
}

impl Supervisor {
    fn soak(&mut self, end: Instant) -> Outcome {
        (0..SEATS).try_for_each(|seat| self.fill(seat))?;
        // A short run on a busy machine goes on until it has seen everything.
        while Instant::now() < end || self.missing().is_some() && Instant::now() < end + PATIENCE {
            let mut faults = [Self::stop, Self::stop, Self::kill, Self::close];
            self.random.shuffle(&mut faults);
            for fault in faults {
                self.pause(1000)?;
                let seat = self.random.usize(..SEATS);
                fault(self, seat)?;
                self.fill(seat)?;
            }
        }
        (0..SEATS).try_for_each(|seat| self.close(seat))
    }

    fn missing(&self) -> Option<&'static str> {
        REQUIRED
            .into_iter()
            .find(|&what| !self.tally.contains_key(what))
    }

    fn count(&mut self, what: &str, count: u64) {
        *self.tally.entry(what.into()).or_default() += count;
    }

    fn workers(&self) -> impl Iterator<Item = &Seat> {
        self.seats.iter().flatten()
    }

    /// Starts a worker in a seat, if it is empty.
    fn fill(&mut self, seat: usize) -> Outcome {
        if self.seats[seat].is_some() {
            return Ok(());
        }
        self.started += 1;
        self.generations[seat] += 1;
        let card = Card {
            id: self.started,
            seed: self.random.u64(..),
            slice: (self.generations[seat] * SEATS + seat) % SLICES,
            shm: seat < 3,
            split_copy: self.random.bool(),
            zero_copy: seat == SEATS - 1 && self.random.bool(),
            cpu: self.cpu,
        };
        let mut process = Command::new("/proc/self/exe")
            .args(["--worker", &serde_json::to_string(&card).unwrap()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| format!("cannot start a worker: {error}"))?;
        let (output, reporter) = (process.stdout.take().unwrap(), self.reporter.clone());
        thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            let reports = lines.map_while(|line| serde_json::from_str(&line).ok());
            for report in reports.map(Some).chain([None]) {
                let _ = reporter.send((card.id, report));
            }
        });
        let Some(Report::Ready(introduction)) = self.listen(PATIENCE)? else {
            return Err(format!("worker {} did not start", card.id));
        };
        self.seats[seat] = Some(Seat {
            process,
            introduction,
        });
        let new = self.seats[seat].as_ref().unwrap();
        for other in self.workers() {
            other.tell(&Order::Meet(new.introduction.clone()));
            if other.id() != new.id() {
                new.tell(&Order::Meet(other.introduction.clone()));
            }
        }
        new.tell(&Order::Start);
        Ok(())
    }

    /// Some stops outlast the cancel grace, and some end in death.
    fn stop(&mut self, seat: usize) -> Outcome {
        self.count("workers stopped", 1);
        self.seats[seat].as_ref().unwrap().signal(Signal::STOP);
        let longest = if self.random.bool() { 100 } else { 2500 };
        self.pause(longest)?;
        if self.random.u8(..4) == 0 {
            return self.kill(seat);
        }
        self.seats[seat].as_ref().unwrap().signal(Signal::CONT);
        Ok(())
    }

    fn doom(&mut self, seat: usize, closes: bool) -> Seat {
        let doomed = self.seats[seat].take().unwrap();
        let id = doomed.id();
        self.workers()
            .for_each(|other| other.tell(&Order::Doomed { id, closes }));
        doomed
    }

    fn kill(&mut self, seat: usize) -> Outcome {
        self.count("workers killed", 1);
        let mut doomed = self.doom(seat, false);
        let id = doomed.id();
        doomed.signal(Signal::KILL);
        if let Ok(Some(code)) = doomed.process.wait().map(|status| status.code()) {
            return Err(format!("worker {id} had already exited with {code}"));
        }
        self.excused.push(id);
        self.workers()
            .for_each(|other| other.tell(&Order::Gone { id, sent: None }));
        Ok(())
    }

    fn close(&mut self, seat: usize) -> Outcome {
        self.count("workers closed", 1);
        let doomed = self.doom(seat, true);
        let id = doomed.id();
        doomed.tell(&Order::Close);
        let Some(Report::Closed(sent)) = self.listen(PATIENCE)? else {
            return Err(format!("worker {id} did not close"));
        };
        self.excused.push(id);
        drop(doomed);
        for other in self.workers() {
            let sent = sent.iter().find(|(to, _)| *to == other.id());
            let sent = sent.map(|&(_, count)| count);
            other.tell(&Order::Gone { id, sent });
        }
        Ok(())
    }

    fn pause(&mut self, longest_ms: u64) -> Outcome {
        let time = Duration::from_millis(self.random.u64(..longest_ms));
        self.listen(time).map(drop)
    }

    /// Adds up progress until some other report comes, or `time` has passed.
    fn listen(&mut self, time: Duration) -> Outcome<Option<Report>> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now())
            && let Ok((id, report)) = self.reports.recv_timeout(left)
        {
            match report {
                Some(Report::Progress(tally)) => tally
                    .iter()
                    .for_each(|(what, &count)| self.count(what, count)),
                Some(report) => return Ok(Some(report)),
                None if self.excused.contains(&id) => self.excused.retain(|&other| other != id),
                None => return Err(format!("worker {id} ended")),
            }
        }
        Ok(None)
    }
}
