//! Describing scenarios, and turning them into tests.

use std::collections::BTreeSet;
use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::{Role, Variant, director, network, role};

/// The first argument of a re-executed test binary. The variant and the scenario follow.
pub(crate) const AS_ROLE: &str = "--as-role";
pub(crate) const AS_DIRECTOR: &str = "--as-director";

/// A [`Scenario`] that has the name of its function.
#[macro_export]
macro_rules! scenario {
    ($script:ident) => {
        $crate::Scenario::new(stringify!($script), $script)
    };
}

/// A function that several processes run together, and what they need.
#[derive(Clone, Copy)]
#[must_use]
pub struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) script: fn(Role),
    pub(crate) roles: usize,
    pub(crate) seconds: u64,
    pub(crate) namespaces: bool,
    pub(crate) links: bool,
    pub(crate) launcher: fn(usize) -> &'static [&'static str],
    runs_on: fn(Variant) -> bool,
    lack: fn() -> Option<&'static str>,
}

impl Scenario {
    /// Two roles on loopback, on every variant, with a minute to finish.
    pub fn new(name: &'static str, script: fn(Role)) -> Scenario {
        Scenario {
            name,
            script,
            roles: 2,
            seconds: 60,
            namespaces: false,
            links: true,
            launcher: |_| &[],
            runs_on: |_| true,
            lack: || None,
        }
    }

    /// Sets the number of processes.
    pub fn roles(self, roles: usize) -> Scenario {
        Scenario { roles, ..self }
    }

    /// Sets the watchdog's limit, before scaling.
    pub fn seconds(self, seconds: u64) -> Scenario {
        Scenario { seconds, ..self }
    }

    /// Limits the variants.
    pub fn only(self, runs_on: fn(Variant) -> bool) -> Scenario {
        Scenario { runs_on, ..self }
    }

    /// Leaves it out, loudly, where `lack` names something that the machine does not have.
    pub fn unless(self, lack: fn() -> Option<&'static str>) -> Scenario {
        Scenario { lack, ..self }
    }

    /// Gives each role a network namespace, in which it is root. Its `eth0` has the addresses
    /// [`ipv4`](crate::ipv4) and [`ipv6`](crate::ipv6), and leads to `to<id>` on a router.
    /// The verbs variant is left out, since its device belongs to the machine's namespace.
    pub fn namespaces(self) -> Scenario {
        Scenario {
            namespaces: true,
            ..self
        }
    }

    /// Says that no surviving role need see a link, so none has to prove its transport.
    pub fn unlinked(self) -> Scenario {
        Scenario {
            links: false,
            ..self
        }
    }

    /// Starts each role through the command given for its id, such as `unshare --pid --fork`.
    pub fn launcher(self, launcher: fn(usize) -> &'static [&'static str]) -> Scenario {
        Scenario { launcher, ..self }
    }

    fn applies_to(&self, variant: Variant) -> bool {
        (self.runs_on)(variant) && !(self.namespaces && variant == Variant::Verbs)
    }
}

/// The `main` of a test binary. Its tests are named `variant::scenario`.
pub fn main(scenarios: Vec<Scenario>) -> ExitCode {
    let words: Vec<String> = env::args().skip(1).collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let find = |name| {
        scenarios
            .iter()
            .find(|each| each.name == name)
            .expect("a known scenario")
    };
    match words[..] {
        [AS_ROLE, variant, name, id, life] => {
            let number = |text: &str| text.parse().expect("a number");
            role::play(
                find(name),
                Variant::named(variant),
                number(id),
                number(life),
            );
            ExitCode::SUCCESS
        }
        [AS_DIRECTOR, variant, name] => {
            let outcome = director::direct(find(name), Variant::named(variant));
            outcome
                .map_err(|report| eprint!("{report}"))
                .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        _ => run_tests(&scenarios),
    }
}

fn run_tests(scenarios: &[Scenario]) -> ExitCode {
    let names: BTreeSet<_> = scenarios.iter().map(|each| each.name).collect();
    assert_eq!(names.len(), scenarios.len(), "two scenarios share a name");
    let arguments = Arguments::from_args();
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    let (mut trials, mut lacks) = (Vec::new(), BTreeSet::new());
    for variant in Variant::selected() {
        for &scenario in scenarios.iter().filter(|each| each.applies_to(variant)) {
            let lack = variant
                .lack()
                .or_else(scenario.lack)
                .or_else(|| scenario.namespaces.then(network::lack)?);
            let trial = Trial::test(
                format!("{}::{}", variant.name(), scenario.name),
                move || {
                    Ok(match lack {
                        Some(lack) => Err(format!("this machine lacks {lack}")),
                        None if scenario.namespaces => network::direct_inside(&scenario, variant),
                        None => director::direct(&scenario, variant),
                    }?)
                },
            );
            if !arguments.is_filtered_out(&trial) {
                lacks.extend(lack);
            }
            trials.push(trial.with_ignored_flag(lack.is_some() && !in_ci));
        }
    }
    for lack in lacks.iter().filter(|_| !arguments.list) {
        eprintln!("WARNING: SOME TESTS CANNOT RUN. This machine lacks {lack}");
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
