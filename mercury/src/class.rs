//! An NA class: one endpoint, which any thread may use.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use spinwire::{Address, Domain, Endpoint, Guarded};

use crate::abi::Status;
use crate::addresses::Addr;
use crate::libna::Libna;
use crate::memory::Handle;
use crate::settings::{Wishes, message_size};
use crate::status::{Result, explain};
use crate::traffic::Traffic;

/// The classes that have not been finalized.
static OPEN: Mutex<Vec<Weak<Class>>> = Mutex::new(Vec::new());

pub struct Class {
    pub traffic: Guarded<Traffic>,
    pub domain: Domain,
    pub myself: Arc<Addr>,
    pub max_unexpected_size: usize,
    pub max_expected_size: usize,
    /// Whether a request goes only to the context that it names.
    pub routes_by_context: bool,
    protocol: String,
}

impl Class {
    pub fn open(libna: Libna, wishes: Wishes) -> Result<Arc<Class>> {
        let mut endpoint = Endpoint::open(wishes.config()?)?;
        // Mercury's programs do not try a send again.
        endpoint.set_policy(|policy| policy.elastic = true);
        let (domain, address) = (endpoint.domain().clone(), endpoint.address().clone());
        let traffic = Guarded::new(endpoint, |attended| Traffic::new(attended, libna))?;
        let myself = traffic.lock().look_up(address)?;
        let class = Arc::new(Class {
            traffic,
            domain,
            myself,
            max_unexpected_size: message_size(wishes.max_unexpected_size),
            max_expected_size: message_size(wishes.max_expected_size),
            routes_by_context: wishes.max_contexts > 1,
            protocol: wishes.protocol,
        });
        watch_for_exit(&class);
        Ok(class)
    }

    /// Takes what `name` gives, or `PROTOCOL://HOST:PORT`, with or without the protocol.
    pub fn look_up(&self, name: &str) -> Result<Arc<Addr>> {
        let address = name.split_once("://").map_or(name, |it| it.1).parse();
        let address = address.map_err(|error| explain(Status::InvalidArgument, error))?;
        self.traffic.lock().look_up(address)
    }

    pub fn name(&self, addr: &Addr) -> Result<String> {
        Ok(format!("{}://{}", self.protocol, self.address_of(addr)?))
    }

    pub fn address_of<'a>(&self, addr: &'a Addr) -> Result<&'a Address> {
        addr.address().or_else(|_| {
            // A turn takes the introductions, and one on another thread may not have come to them.
            self.traffic.lock().turn();
            addr.address()
        })
    }

    pub fn deserialize(&self, bytes: &[u8], is_firewalled: bool) -> Result<Arc<Addr>> {
        let address = Address::from_bytes(bytes.get(..Address::LEN).ok_or(Status::Overflow)?);
        let address = address.map_err(|error| explain(Status::ProtocolError, error))?;
        let mut traffic = self.traffic.lock();
        let addr = traffic.look_up(address)?;
        if is_firewalled {
            traffic.attended.as_mut().set_no_connect(addr.peer, true)?;
        }
        Ok(addr)
    }

    pub fn are_same(&self, one: &Addr, other: &Addr) -> bool {
        let traffic = self.traffic.lock();
        let canonical = |addr: &Addr| traffic.attended.canonical(addr.peer).unwrap_or(addr.peer);
        canonical(one) == canonical(other)
    }

    /// Returns once no peer can touch the memory, since the program may free it next.
    pub fn deregister(&self, handle: &mut Handle) {
        if let Some(closing) = handle.deregister() {
            while !closing.is_done() {
                if !self.traffic.lock().turn() {
                    std::thread::sleep(Duration::from_micros(50));
                }
            }
        }
    }

    /// Whether the caller may sleep on the context's descriptor.
    pub fn prepare_to_sleep(&self, context: usize) -> bool {
        let may_sleep = self.traffic.with(|it| it.prepare_to_sleep(context));
        if may_sleep {
            self.traffic.hand_over();
        }
        may_sleep
    }

    /// Polls until the context has completions, and returns how many.
    pub fn wait(&self, context: usize, timeout: Duration) -> Result<u32> {
        let began = Instant::now();
        loop {
            if let news @ 1.. = self.traffic.with(|it| it.poll(context)) {
                return Ok(news);
            }
            let left = timeout
                .checked_sub(began.elapsed())
                .ok_or(Status::Timeout)?;
            if self.prepare_to_sleep(context) {
                let mut bell = libc::pollfd {
                    fd: self.traffic.lock().contexts.descriptor(context),
                    events: libc::POLLIN,
                    revents: 0,
                };
                let millis = (left.as_millis() + 1).try_into().unwrap_or(i32::MAX);
                // SAFETY: it is given one entry. However it ends, the loop looks again.
                unsafe { libc::poll(&mut bell, 1, millis) };
            }
        }
    }
}

/// A program may exit as soon as its last send has completed, while that is still held back.
fn watch_for_exit(class: &Arc<Class>) {
    extern "C" fn push_all() {
        if let Ok(open) = OPEN.try_lock() {
            (open.iter().filter_map(Weak::upgrade)).for_each(|it| it.traffic.push_at_exit());
        }
    }
    static WATCHING: Once = Once::new();
    // SAFETY: the handler takes no arguments, and the library is never unloaded.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(push_all) });
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|class| class.strong_count() > 0);
    open.push(Arc::downgrade(class));
}
