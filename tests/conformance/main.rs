//! The conformance suite: each scenario is written once, and runs on every variant.

mod links;

use std::process::ExitCode;

fn main() -> ExitCode {
    let groups = [links::scenarios()];
    spinwire_tests::main(groups.concat())
}
