//! `Send` and `Sync` follow from private fields, so a change to one could break users unnoticed.

use spinwire::*;

fn sent<T: Send>() {}
fn shared<T: Send + Sync>() {}
fn boxed<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn public_types_cross_threads() {
    sent::<(Endpoint, Job, Pending)>();
    shared::<(Engine, Port, Guarded, Waker, Counter, Idler)>();
    shared::<(Domain, Region, Deregistration, Pool, Buffer, Memory)>();
    shared::<(Config, Address, Operation, Completion, Event, Stats)>();
    shared::<(calls::Client, calls::Server, calls::Request, calls::Call)>();
    boxed::<calls::CallError>();
    boxed::<Error>();
    boxed::<Rejected>();
    boxed::<OpenError>();
    boxed::<ConfigError>();
    boxed::<AddressError>();
    boxed::<JobError>();
    boxed::<UnknownTransport>();
}
