//! The endpoint: binding, enabling and closing. Its submodules are the data path.

mod atomic;
mod cancel;
mod completions;
mod members;
mod messages;
mod options;
mod peers;
mod post;
mod requests;
mod rma;
mod state;

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

pub use atomic::query_atomic;
pub use members::Members;
use spinwire::{Address, Guarded};
pub use state::State;
use state::{COUNTED, Options, RX, TX};

use crate::av::AddressVector;
use crate::boundary::{Class, Object, locked, required, status, table};
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::domain::Domain;
use crate::eq::EventQueue;
use crate::error::{Errno, Result};
use crate::info::FREE_ORDERS;
use crate::name::{Format, bare_socket};
use crate::settings;
use crate::sys::*;

/// How long closing waits for peers to say goodbye.
const GOODBYE: Duration = Duration::from_secs(2);

/// An enabled endpoint: the engine's, and all that goes with it under one guard.
pub type Enabled = Guarded<State>;

/// Every endpoint that has been enabled.
static ENABLED: Mutex<Vec<Weak<Enabled>>> = Mutex::new(Vec::new());

pub struct Endpoint {
    enabled: OnceLock<Arc<Enabled>>,
    setup: Mutex<Setup>,
    domain: Arc<Object<Domain>>,
}

/// What is gathered before the endpoint is enabled.
struct Setup {
    source: Option<SocketAddr>,
    has_destination: bool,
    /// Opened when its address is first needed.
    engine: Option<spinwire::Endpoint>,
    options: Options,
    vector: Option<Arc<Object<AddressVector>>>,
    /// For transmit, then receive.
    queues: [Option<Arc<Object<CompletionQueue>>>; 2],
    /// In the order of [`COUNTED`].
    counters: [Option<Arc<Object<Counter>>>; 4],
    events: Option<Arc<Object<EventQueue>>>,
}

impl Setup {
    fn engine(&mut self, domain: &Domain) -> Result<&mut spinwire::Endpoint> {
        Ok(match &mut self.engine {
            Some(engine) => engine,
            none => {
                let has_port = self.source.is_some_and(|source| source.port() != 0);
                let by_name = has_port || self.has_destination || domain.format != Format::Native;
                let config = settings::config(self.source, by_name)?;
                none.insert(spinwire::Endpoint::open_in(&domain.engine, config)?)
            }
        })
    }

    /// The outlets of the transmit and receive entries: one for each distinct queue.
    fn outlets(&self) -> [Option<usize>; 2] {
        match &self.queues {
            [Some(tx), Some(rx)] if Arc::ptr_eq(tx, rx) => [Some(TX); 2],
            queues => [TX, RX].map(|side| queues[side].as_ref().map(|_| side)),
        }
    }
}

/// Fills each slot that `wanted` picks. None may be taken already.
fn bind_slots<T>(slots: &mut [Option<Arc<T>>], wanted: &[bool], object: &Arc<T>) -> Result {
    let taken = |(slot, &wanted): (&Option<Arc<T>>, _)| wanted && slot.is_some();
    Errno::INVALID.unless(!slots.iter().zip(wanted).any(taken))?;
    for (slot, _) in slots.iter_mut().zip(wanted).filter(|(_, wanted)| **wanted) {
        *slot = Some(object.clone());
    }
    Ok(())
}

impl Class for Endpoint {
    type Handle = fid_ep;
    const CLASS: u32 = FI_CLASS_EP;

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result {
        let setup = &mut *locked(&self.setup);
        Errno::BAD_STATE.unless(self.enabled.get().is_none())?;
        let only = |allowed: u64| Errno::BAD_FLAGS.unless(flags & !allowed == 0);
        // SAFETY: the contract is the same.
        unsafe {
            match required(other)?.fclass as u32 {
                FI_CLASS_AV => {
                    let slot = std::slice::from_mut(&mut setup.vector);
                    bind_slots(slot, &[true], &Object::share(other)?)
                }
                FI_CLASS_EQ => Object::share(other).map(|events| setup.events = Some(events)),
                FI_CLASS_CQ => {
                    only(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)?;
                    let sides = [FI_TRANSMIT, FI_RECV].map(|side| flags & side != 0);
                    bind_slots(&mut setup.queues, &sides, &Object::share(other)?)?;
                    for side in [TX, RX].into_iter().filter(|&side| sides[side]) {
                        let selective = flags & FI_SELECTIVE_COMPLETION != 0;
                        setup.options.always[side] = if selective { 0 } else { FI_COMPLETION };
                    }
                    Ok(())
                }
                FI_CLASS_CNTR => {
                    // Counting peers' accesses would need FI_RMA_EVENT.
                    only(FI_SEND | FI_RECV | FI_READ | FI_WRITE)?;
                    let kinds = COUNTED.map(|kind| flags & kind != 0);
                    bind_slots(&mut setup.counters, &kinds, &Object::share(other)?)
                }
                _ => Err(Errno::INVALID),
            }
        }
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result {
        match command {
            FI_ENABLE => self.enable(),
            // SAFETY: the contract is the same.
            FI_GETOPSFLAG | FI_SETOPSFLAG => unsafe {
                self.default_flags(command, argument.cast())
            },
            _ => Err(Errno::NOT_IMPLEMENTED),
        }
    }

    /// Closes the child's copies of the descriptors, unless the fork left the state half changed.
    fn abandon(&self) {
        if let Some(mut state) = self.enabled.get().and_then(|enabled| enabled.try_lock()) {
            // SAFETY: the guard is never released and the endpoint never dropped, so nothing
            // reaches the state again.
            unsafe { std::ptr::drop_in_place(&raw mut *state) };
            std::mem::forget(state);
        }
    }

    fn close(&self) {
        let Some(enabled) = self.enabled.get() else {
            return;
        };
        let setup = locked(&self.setup);
        let queues = setup.queues.iter().flatten().map(|queue| &queue.endpoints);
        let counters = setup
            .counters
            .iter()
            .flatten()
            .map(|counter| &counter.endpoints);
        let vector = setup.vector.iter().map(|vector| &vector.endpoints);
        for members in queues.chain(counters).chain(vector) {
            members.remove(enabled);
        }
        enabled.stop_progress_thread();
        enabled.lock().close(GOODBYE);
        self.domain.endpoints.remove(enabled);
        let mut all = locked(&ENABLED);
        all.retain(|other| other.as_ptr() != Arc::as_ptr(enabled));
        if all.is_empty() {
            crate::settings::report_unused_pollers();
        }
    }
}

impl Endpoint {
    /// # Safety
    /// `handle` must be an open endpoint of this provider.
    #[inline(always)]
    unsafe fn enabled<'a, H>(handle: *mut H) -> Result<&'a Enabled> {
        // SAFETY: the contract is the same.
        let enabled = unsafe { Object::<Endpoint>::of(handle) }.enabled.get();
        Ok(enabled.ok_or(Errno::BAD_STATE)?)
    }

    fn enable(&self) -> Result {
        let setup = &mut *locked(&self.setup);
        if self.enabled.get().is_some() {
            return Ok(());
        }
        let vector = setup.vector.clone().ok_or(Errno(FI_ENOAV as c_int))?;
        let outlets = setup.outlets();
        let counters =
            (setup.counters.each_ref()).map(|bound| Some(bound.as_ref()?.counts.clone()));
        let reports = outlets.iter().any(Option::is_some) || counters.iter().any(Option::is_some);
        Errno(FI_ENOCQ as c_int).unless(reports)?;
        setup.engine(&self.domain)?;
        let others = locked(&ENABLED).len();
        let poller = crate::settings::poller(others)?;
        let engine = setup.engine.take().ok_or(Errno::BAD_STATE)?;
        let enabled = Guarded::with_poller(engine, poller, |engine| {
            State::new(engine, setup.options, outlets, counters)
        })?;
        let enabled = self.enabled.get_or_init(|| Arc::new(enabled));

        vector.attach(enabled);
        for (queue, outlet) in setup.queues.iter().zip(outlets) {
            if let Some((queue, outlet)) = queue.as_ref().zip(outlet) {
                queue.endpoints.add(enabled, outlet);
                // Whoever sleeps on it has yet to ask this endpoint for news.
                queue.bell.ring();
            }
        }
        for counter in setup.counters.iter().flatten() {
            counter.endpoints.add(enabled, 0);
            counter.bell.ring();
        }
        self.domain.endpoints.add(enabled, 0);
        locked(&ENABLED).push(Arc::downgrade(enabled));
        spinwire::bear_witness(&std::process::id().to_string());
        Ok(())
    }

    fn address(&self) -> Result<Address> {
        let mut setup = locked(&self.setup);
        Ok(match self.enabled.get() {
            Some(enabled) => enabled.lock().engine.address().clone(),
            None => setup.engine(&self.domain)?.address().clone(),
        })
    }

    fn with_options<R>(&self, access: impl FnOnce(&mut Options) -> R) -> R {
        let mut setup = locked(&self.setup);
        match self.enabled.get() {
            Some(enabled) => access(&mut enabled.lock().options),
            None => access(&mut setup.options),
        }
    }
}

/// Where to listen. The address of another endpoint gives only its host.
fn listening_place(address: &Address) -> Option<SocketAddr> {
    bare_socket(address).or_else(|| Some(SocketAddr::new(address.sockets().first()?.ip(), 0)))
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let (info, domain) = (required(info)?, Object::<Domain>::share(domain)?);
        let kind = info.ep_attr.as_ref().map_or(FI_EP_RDM, |given| given.type_);
        Errno::INVALID.unless(matches!(kind, FI_EP_RDM | FI_EP_UNSPEC))?;
        let tx = info.tx_attr.as_ref().copied().unwrap_or_default();
        let rx = info.rx_attr.as_ref().copied().unwrap_or_default();
        let source = domain.format.decode_sized(info.src_addr, info.src_addrlen);
        let setup = Setup {
            source: source.as_ref().and_then(listening_place),
            has_destination: !info.dest_addr.is_null(),
            engine: None,
            options: Options {
                defaults: [tx.op_flags, rx.op_flags],
                always: [0; 2],
                directed: (info.caps | rx.caps) & FI_DIRECTED_RECV != 0,
                ordered: (tx.msg_order | rx.msg_order) & !FREE_ORDERS != 0,
                least_room: options::LEAST_ROOM,
            },
            vector: None,
            queues: Default::default(),
            counters: Default::default(),
            events: None,
        };
        let endpoint = Endpoint {
            enabled: OnceLock::new(),
            setup: Mutex::new(setup),
            domain,
        };
        Object::publish(endpoint, context, out, |fid| fid_ep {
            fid,
            ops: table(&options::OPS),
            cm: table(&options::CONNECTIONS),
            msg: table(&messages::UNTAGGED),
            tagged: table(&messages::TAGGED),
            rma: table(&rma::OPS),
            atomic: table(&atomic::OPS),
            collective: table(&options::COLLECTIVES),
        })
    })
}

/// Runs as the process exits, and sends what endpoints that were never closed have staged.
pub extern "C" fn send_last_words() {
    status(|| {
        for enabled in locked(&ENABLED).iter().filter_map(Weak::upgrade) {
            enabled.push_at_exit();
        }
        Ok(())
    });
}
