//! The conformance suite: each scenario is written once, and runs on every variant.

mod atomics;
mod buffers;
mod cancelling;
mod claims;
mod collectives;
mod faults;
mod firewalls;
mod gaps;
mod immediate;
mod interruptions;
mod large_rings;
mod lifetime;
mod links;
mod long_messages;
mod messages;
mod mid_copy;
mod misuse;
mod names;
mod one_host;
mod packing;
mod paths;
mod promises;
mod rails;
mod rdma;
mod recalls;
mod reconnects;
mod remote_memory;
mod routes;
mod servers;
mod staging;
mod store_buffer;
mod transfers;

use std::process::ExitCode;

fn main() -> ExitCode {
    let groups = [
        atomics::scenarios(),
        buffers::scenarios(),
        cancelling::scenarios(),
        claims::scenarios(),
        collectives::scenarios(),
        faults::scenarios(),
        firewalls::scenarios(),
        gaps::scenarios(),
        immediate::scenarios(),
        interruptions::scenarios(),
        lifetime::scenarios(),
        links::scenarios(),
        long_messages::scenarios(),
        messages::scenarios(),
        misuse::scenarios(),
        names::scenarios(),
        one_host::scenarios(),
        packing::scenarios(),
        paths::scenarios(),
        promises::scenarios(),
        rails::scenarios(),
        rdma::scenarios(),
        recalls::scenarios(),
        reconnects::scenarios(),
        remote_memory::scenarios(),
        routes::scenarios(),
        servers::scenarios(),
        staging::scenarios(),
        transfers::scenarios(),
        large_rings::scenarios(),
    ];
    spinwire_tests::main(groups.concat())
}
