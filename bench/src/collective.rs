//! The rounds of a collective, in which both ends do the same.

use anyhow::{Result, ensure};
use spinwire::{Collective, Group, Reduction};

use crate::case::{Case, Test};
use crate::link::Link;

/// One end's state for one case.
pub struct Rounds {
    case: Case,
    group: Group,
    input: Vec<f64>,
    output: Vec<f64>,
    /// The number of the next round, which both ends count alike.
    sequence: u32,
}

impl Rounds {
    /// `None` for a case of any other test.
    pub fn new(link: &mut Link, case: Case, rank: usize) -> Result<Option<Rounds>> {
        if !case.test.is_collective() {
            return Ok(None);
        }
        let blocks = if case.test == Test::Alltoall { 2 } else { 1 };
        let input = vec![1.0; blocks * case.size / size_of::<f64>()];
        Ok(Some(Rounds {
            case,
            group: link.group(rank)?,
            output: input.clone(),
            input,
            sequence: 0,
        }))
    }

    pub fn run(&mut self, link: &mut Link, rounds: u64) -> Result<()> {
        for _ in 0..rounds {
            if self.case.verify {
                self.fill();
            }
            let (input, output) = (&self.input, &mut self.output);
            let (group, endpoint) = (self.group, &mut link.end.endpoint);
            match self.case.test {
                Test::Allreduce => group.run(
                    endpoint,
                    Collective::allreduce(input, output, Reduction::Sum),
                ),
                Test::Alltoall => group.run(endpoint, Collective::all_to_all(input, output)),
                _ => group.run(endpoint, Collective::barrier()),
            }?;
            ensure!(
                !self.case.verify || self.is_right(),
                "{} gave a wrong answer",
                self.case
            );
        }
        Ok(())
    }

    /// An element of a rank's input. Each is a whole number, so sums are exact.
    fn element(&self, rank: usize, at: usize) -> f64 {
        f64::from(self.sequence) + (2 * at + rank) as f64
    }

    fn fill(&mut self) {
        self.sequence = self.sequence.wrapping_add(1);
        for at in 0..self.input.len() {
            self.input[at] = self.element(self.group.rank(), at);
        }
    }

    fn is_right(&self) -> bool {
        let block = self.output.len() / 2;
        let expected = |at| match self.case.test {
            Test::Alltoall => self.element(at / block, self.group.rank() * block + at % block),
            _ => self.element(0, at) + self.element(1, at),
        };
        (self.output.iter().copied()).eq((0..self.output.len()).map(expected))
    }
}
