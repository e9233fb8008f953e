//! The functions of `c/spinwire.h`, which says what each does and what its caller promises.

mod collectives;
mod windows;

use std::error::Error;
use std::ffi::{c_char, c_int};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::OnceLock;
use std::{ptr, slice};

use spinwire::{Backoff, Config, Endpoint, Guarded, Memory, MessageId, Transport};

use crate::host::{Communicator, Host, Name};
use crate::neighbours::Card;
use crate::rank::{Outcome, Rank};
use crate::tag::Context;
use crate::transfer::{Envelope, Status, Token, Transfer};

/// `spinwire_t`.
type Engine = Guarded<Rank>;

const BATCH: usize = 64;

fn config() -> Config {
    // MPI has no answer to a full queue but an error.
    Config::default().or(Config::default().queue_depth(1 << 31).patient())
}

/// What the rank's own threads do while they wait, if the user has said.
static BACKOFF: OnceLock<Backoff> = OnceLock::new();

fn open(host: &Host, card: &mut MaybeUninit<Card>) -> Result<Engine, Box<dyn Error>> {
    let config = config();
    let poller = match config.rank_pollers()?[..] {
        [] => None,
        [one] => Some(one),
        ref more => Err(format!(
            "the settings give this rank {} pollers, and Open MPI's one endpoint can use only one: \
             give the entry `count = 1`, or a `local_rank`",
            more.len()
        ))?,
    };
    if config.named_idle()?.is_some() {
        let _ = BACKOFF.set(Backoff::new(&config)?);
    }
    let endpoint = Endpoint::open(config)?;
    let own = *card.write(Card::own(endpoint.address(), poller));
    Ok(Guarded::with_poller(endpoint, poller, |engine| {
        Rank::new(engine, *host, own)
    })?)
}

/// # Safety
/// `start` holds `len` elements, unless there are none.
unsafe fn array<'a, T>(start: *const T, len: usize) -> &'a [T] {
    match len {
        0 => &[],
        // SAFETY: the caller's promise.
        _ => unsafe { slice::from_raw_parts(start, len) },
    }
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_may_share_memory() -> bool {
    config().allows(Transport::Shm).unwrap_or(true)
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_open(host: &Host, card: &mut MaybeUninit<Card>) -> Option<Box<Engine>> {
    spinwire::log_to_stderr();
    let engine = open(host, card).inspect_err(|error| tracing::error!("{error}"));
    spinwire::bear_witness(&std::process::id().to_string());
    tracing::info!("Open MPI runs on the spinwire pml");
    engine.ok().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_has_idle_policy() -> bool {
    BACKOFF.get().is_some()
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_note_poll(moved: bool) {
    BACKOFF.get().inspect(|backoff| backoff.note(moved));
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_close(engine: Box<Engine>) {
    engine.stop_progress_thread();
    engine.lock().close();
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_exit(engine: &Engine) {
    engine.push_at_exit();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_meet_neighbours(
    engine: &Engine,
    own: Name,
    names: *const Name,
    count: usize,
) -> bool {
    // SAFETY: the caller's promise.
    (engine.lock()).meet_neighbours(own, unsafe { array(names, count) })
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_add_communicator(
    engine: &Engine,
    comm: u16,
    extended_id: Option<&[u64; 2]>,
    which: Communicator,
    own_rank: u32,
    size: c_int,
) -> bool {
    let context = match extended_id {
        Some(&id) => Context::of_extended_id(id, own_rank),
        None => Context::of_index(comm, own_rank),
    };
    engine
        .lock()
        .add_communicator(comm, context, which, own_rank, size)
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_remove_communicator(engine: &Engine, comm: u16) {
    engine.lock().remove_communicator(comm);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_try_send(
    engine: &Engine,
    comm: u16,
    rank: c_int,
    tag: c_int,
    start: *const u8,
    len: usize,
) -> Option<MessageId> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { array(start, len) };
    engine.with(
        #[inline(always)]
        move |it| it.try_send(comm, rank, tag, bytes),
    )
}

// A transfer is borrowed only under the guard, since another thread may be ending it until then.

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_send(engine: &Engine, send: *mut Transfer) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { engine.lock().send(&mut *send) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_receive(engine: &Engine, receive: *mut Transfer) -> Outcome {
    // SAFETY: the caller's promise.
    engine.with(
        #[inline(always)]
        move |it| unsafe { it.receive(&mut *receive) },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_try_receive(
    engine: &Engine,
    comm: u16,
    rank: c_int,
    tag: c_int,
    start: *mut u8,
    status: &mut Status,
) -> bool {
    // SAFETY: the caller's promise. Raw memory has nothing to drop.
    let mut raw = ManuallyDrop::new(unsafe { Memory::from_raw(start, status.len) });
    engine.with(
        #[inline(always)]
        move |it| {
            let found = it.try_in_place(Envelope { comm, rank, tag }, Some(&mut raw), true);
            found.map(|found| *status = found).is_some()
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_try_probe(
    engine: &Engine,
    comm: u16,
    rank: c_int,
    tag: c_int,
    blocks: bool,
    status: &mut MaybeUninit<Status>,
) -> bool {
    engine.with(
        #[inline(always)]
        move |it| {
            let found = it.try_in_place(Envelope { comm, rank, tag }, None, blocks);
            found.map(|found| status.write(found)).is_some()
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_probe(engine: &Engine, probe: *mut Transfer) -> Outcome {
    // SAFETY: the caller's promise.
    engine.with(
        #[inline(always)]
        move |it| it.probe(unsafe { &mut *probe }),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_cancel_send(engine: &Engine, send: *mut Transfer) -> Outcome {
    // SAFETY: the caller's promise.
    engine.lock().cancel_send(unsafe { &mut *send })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_cancel_receive(engine: &Engine, receive: *mut Transfer) -> Outcome {
    // SAFETY: the caller's promise.
    engine.lock().cancel_receive(unsafe { &mut *receive })
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_push(engine: &Engine) {
    engine.with(
        #[inline(always)]
        |it| it.engine.push(),
    );
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_is_quiet(engine: &Engine) -> bool {
    engine.with(
        #[inline(always)]
        |it| it.engine.is_quiet(),
    )
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_poll(
    engine: &Engine,
    looks: u32,
    ended: &mut [MaybeUninit<Token>; BATCH],
) -> c_int {
    match engine.with(
        #[inline(always)]
        move |it| it.poll(looks, ended),
    ) {
        (0, false) => -1,
        (count, _) => count as c_int,
    }
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_loss_in(engine: &Engine, comm: u16) -> c_int {
    engine.lock().loss_in(comm)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_describe(
    engine: &Engine,
    failure: c_int,
    to: *mut c_char,
    room: usize,
) {
    let text = format!(
        "spinwire[{}]: {}",
        spinwire::log_origin(),
        engine.lock().failure(failure)
    );
    let len = text.floor_char_boundary(room.saturating_sub(1));
    // SAFETY: the caller has `room` bytes there, which is at least one.
    unsafe {
        ptr::copy_nonoverlapping(text.as_ptr().cast(), to, len);
        to.add(len).write(0);
    }
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_dump(engine: &Engine) {
    crate::say_for_all(&format!(
        "{}\n{}",
        spinwire::log_origin(),
        engine.lock().engine.dump().trim_end()
    ));
}
