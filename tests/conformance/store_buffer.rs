//! A put into a mapped region is a plain store, which other CPUs see only once it has left this
//! one's store buffer.
//!
//! A race between two processes seldom shows a missing barrier, since the stores that follow the
//! put push it out. So this steps through the instructions and looks for the barrier itself.
#![cfg(target_arch = "x86_64")]

use std::arch::asm;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::{fs, mem, ptr};

use spinwire::{Endpoint, Level, Memory, Operation, Rights};
use spinwire_tests::{KIB, Role, Scenario, Variant, scenario};

/// Whole pages, so that the region's last word is the last of its mapping.
const LEN: usize = 12 * KIB;
/// The bit of the flags register that raises `SIGTRAP` after each instruction.
const TRAP_FLAG: u32 = 8;

/// The word that is put to, as this process maps it, and the value that is put.
static WORD: AtomicPtr<u64> = AtomicPtr::new(ptr::null_mut());
static VALUE: AtomicU64 = AtomicU64::new(0);
static DRAINED: AtomicBool = AtomicBool::new(false);

pub fn scenario() -> Scenario {
    scenario!(mapped_puts_leave_the_store_buffer).only(|variant| variant == Variant::Shm)
}

extern "C" fn on_step(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel gives a valid context, only bytes of the next instruction are read, and
    // the word stays mapped while the link lives.
    unsafe {
        let next = (*context).uc_mcontext.gregs[libc::REG_RIP as usize] as *const u8;
        let is = |code: &[u8]| (0..code.len()).all(|at| *next.add(at) == code[at]);
        let (lock, mfence) = (is(&[0xf0]), is(&[0x0f, 0xae, 0xf0]));
        let stored = WORD.load(Relaxed).read_volatile() == VALUE.load(Relaxed);
        DRAINED.fetch_or(stored && (lock || mfence), Relaxed);
    }
}

/// Whether `work` runs a barrier after it has stored [`VALUE`] in [`WORD`].
fn drains(work: impl FnOnce()) -> bool {
    // SAFETY: the handler has the type that the flag asks for, and is safe at any instruction.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_step as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGTRAP, &action, ptr::null_mut()), 0);
        asm!("pushfq", "bts qword ptr [rsp], {}", "popfq", const TRAP_FLAG);
    }
    work();
    // SAFETY: it only ends the stepping.
    unsafe { asm!("pushfq", "btr qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    DRAINED.swap(false, Relaxed)
}

/// Where each of this process's shared segments ends.
fn ends_of_segments() -> Vec<usize> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let segments = maps.lines().filter(|line| line.contains("/memfd:"));
    let ends = segments.map(|line| line.split(['-', ' ']).nth(1).unwrap());
    Vec::from_iter(ends.map(|end| usize::from_str_radix(end, 16).unwrap()))
}

fn mapped_puts_leave_the_store_buffer(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let region = me.domain().allocate(LEN, Rights::READ_WRITE).unwrap();
        me.announce(&region);
        let last: u64 = me.hear(0);
        return assert_eq!(
            region.with_atomic(LEN - 8, |word| word.load(Relaxed)),
            Ok(last)
        );
    }
    let place = me.hear_region(1).at(LEN as u64 - 8);
    let before = ends_of_segments();
    // The first access maps the region.
    me.run(Operation::get(peer, me.poisoned(8), place));
    let end = ends_of_segments()
        .into_iter()
        .find(|end| !before.contains(end));
    WORD.store((end.unwrap() - 8) as *mut u64, Relaxed);

    // Raw memory and the bare endpoint, since the pool and the ledger may have barriers of their own.
    let endpoint: &mut Endpoint = &mut me;
    let mut put_drains = |level, then: Option<Operation>| {
        VALUE.fetch_add(1, Relaxed);
        // SAFETY: a put only reads it, and it changes only after the put has ended.
        let value = unsafe { Memory::from_raw(VALUE.as_ptr().cast(), 8) };
        let put = Operation::put(peer, value, place).level(level);
        let operations = 1 + usize::from(then.is_some());
        let drained = drains(|| {
            for operation in [put].into_iter().chain(then) {
                endpoint.submit(operation).unwrap();
            }
        });
        for _ in 0..operations {
            assert_eq!(endpoint.next_completion().unwrap().result, Ok(()));
        }
        drained
    };
    let mut each_way = || {
        [
            put_drains(Level::Received, None),
            put_drains(Level::Applied, None),
            put_drains(Level::Reusable, Some(Operation::flush(peer))),
            put_drains(Level::Reusable, Some(Operation::fence(peer))),
            // It promises nothing, and shows that no barrier comes by chance.
            put_drains(Level::Reusable, None),
        ]
    };
    // The first round may allocate, which can take a lock.
    each_way();
    assert_eq!(each_way(), [true, true, true, true, false]);
    assert_eq!(me.traffic().rma_mapped, VALUE.load(Relaxed));
    role.tell(1, VALUE.load(Relaxed));
}
