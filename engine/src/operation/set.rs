//! The account of a wait for several operations, which ends only when all of them have.

use crate::{Completion, Error, Fate};

/// The first failure is the result, and the cue to cancel the others.
pub(crate) struct Set {
    completions: Vec<Option<Completion>>,
    left: usize,
    failure: Option<Error>,
    is_late: bool,
    is_stopped: bool,
}

impl Set {
    pub fn new(len: usize) -> Set {
        Set {
            completions: (0..len).map(|_| None).collect(),
            left: len,
            failure: None,
            is_late: false,
            is_stopped: false,
        }
    }

    pub fn end(&mut self, index: usize, done: Completion) {
        self.failure = match (self.failure, done.result) {
            (None, Err(Error::Cancelled(fate))) if self.is_late => Some(Error::TimedOut(fate)),
            (earlier, result) => earlier.or(result.err()),
        };
        self.completions[index] = Some(done);
        self.left -= 1;
    }

    /// One of the operations will have no completion.
    pub fn miss(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.left -= 1;
    }

    /// Whether to cancel those that are left. It says so once.
    pub fn should_stop(&mut self, is_late: impl FnOnce() -> bool) -> bool {
        if self.is_stopped || self.is_over() {
            return false;
        }
        self.is_late = self.failure.is_none() && is_late();
        self.is_stopped = self.is_late || self.failure.is_some();
        self.is_stopped
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn is_over(&self) -> bool {
        self.left == 0
    }

    pub fn finish(self) -> Result<Vec<Completion>, Error> {
        let all = Vec::from_iter(self.completions.into_iter().flatten());
        let never_started = Err(Error::Cancelled(Fate::NeverStarted));
        match self.failure {
            None => Ok(all),
            Some(Error::TimedOut(_))
                if self.is_late && all.iter().any(|it| it.result != never_started) =>
            {
                Err(Error::TimedOut(Fate::MayHaveTakenEffect))
            }
            Some(error) => Err(error),
        }
    }
}
