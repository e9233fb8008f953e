//! Lets an example play both ends of a link from one thread.

use spinwire::{Completion, Config, Endpoint, Operation};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Opens an endpoint that only this machine can reach.
pub fn open(config: Config) -> Result<Endpoint> {
    Ok(Endpoint::open(config.listen("127.0.0.1:0".parse()?))?)
}

/// Polls both ends until `endpoint` has a completion.
pub fn next(endpoint: &mut Endpoint, other: &mut Endpoint) -> Completion {
    loop {
        if let Some(done) = endpoint.next_completion() {
            return done;
        }
        endpoint.poll();
        other.poll();
    }
}

/// Submits an operation on `endpoint`, and returns its next completion.
pub fn run(
    endpoint: &mut Endpoint,
    operation: Operation,
    other: &mut Endpoint,
) -> Result<Completion> {
    endpoint
        .submit(operation)
        .map_err(|rejected| rejected.error)?;
    Ok(next(endpoint, other))
}
