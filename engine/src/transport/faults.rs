//! Direct transfers that fail on purpose, so that tests reach the fall back to data frames.
//!
//! `SPINWIRE_TEST_FAIL_EVERY=N` fails one step in N. A release build has none of this.

#[derive(Debug, Default)]
pub(super) struct Faults {
    #[cfg(debug_assertions)]
    period: u64,
    #[cfg(debug_assertions)]
    steps: u64,
}

#[cfg(debug_assertions)]
impl Faults {
    /// It strikes `rarity` times as seldom as the variable says.
    pub fn new(rarity: u64) -> Faults {
        let period = std::env::var("SPINWIRE_TEST_FAIL_EVERY").ok();
        let period = rarity * period.and_then(|text| text.parse().ok()).unwrap_or(0);
        Faults { period, steps: 0 }
    }

    /// Whether this step fails.
    pub fn strikes(&mut self) -> bool {
        self.steps += 1;
        self.steps.is_multiple_of(self.period)
    }
}

#[cfg(not(debug_assertions))]
impl Faults {
    pub fn new(_: u64) -> Faults {
        Faults {}
    }

    pub fn strikes(&mut self) -> bool {
        false
    }
}
