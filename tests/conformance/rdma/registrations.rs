//! Raw memory is registered once, or not at all, and never stands for pages that have gone.

use std::ffi::c_void;
use std::ptr::null_mut;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};
use spinwire::{Memory, Operation, Peer, Tag};
use spinwire_tests::{
    KIB, MIB, Node, Role, Scenario, pattern, refuse_system_calls, scale, scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(raw_memory_is_registered_once),
        scenario!(replaced_pages_are_registered_afresh),
        scenario!(memory_that_would_need_a_registration_each_time_is_copied),
        scenario!(with_no_userfaultfd_raw_memory_is_copied),
        scenario!(memory_that_the_kernel_will_not_watch_is_copied_with_a_warning),
    ]
}

const LEN: usize = 256 * KIB;
const PRIVATE: i32 = MAP_PRIVATE | MAP_ANONYMOUS;

/// It replaces whatever is at `start`, which must be null or a mapping of the scenario's.
fn map(start: *mut c_void, len: usize, flags: i32) -> *mut c_void {
    let fixed = if start.is_null() { 0 } else { MAP_FIXED };
    // SAFETY: no operation has the range.
    let start = unsafe { libc::mmap(start, len, PROT_READ | PROT_WRITE, flags | fixed, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start
}

/// The roles send each other a pattern in turn, from and into the range.
fn exchange(me: &mut Node, peer: Peer, start: *mut c_void, len: usize, seed: u64) {
    // SAFETY: the range is mapped, and the slice is used only while no operation has it.
    let bytes = || unsafe { std::slice::from_raw_parts_mut(start.cast::<u8>(), len) };
    // SAFETY: the range stays mapped and untouched until the operation has ended.
    let memory = || unsafe { Memory::from_raw(start.cast(), len) };
    for (sender, seed) in [(0, 2 * seed), (1, 2 * seed + 1)] {
        if me.role.id == sender {
            pattern::fill(seed, bytes());
            me.run(Operation::send(peer, Tag(seed), memory()));
        } else {
            me.run(Operation::receive(peer, Tag(seed), memory()));
            pattern::check(seed, bytes());
        }
    }
}

fn registrations(me: &Node) -> u64 {
    me.stats().verbs.registrations
}

fn raw_memory_is_registered_once(role: Role) {
    const ROUNDS: u64 = 3;
    // With this grace, no load on the machine makes a flag be read twice.
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::seconds(800)));
    let start = map(null_mut(), MIB + 4096, PRIVATE).wrapping_add(24);
    exchange(&mut me, peer, start, MIB, 0);
    // A round has an RTS and a FIN, and reads each fragment and the flag. Credits may go alone too.
    for (len, requests) in [(8 * KIB + 1, 4), (MIB, 7)] {
        let before = me.stats().verbs;
        (1..=ROUNDS).for_each(|round| exchange(&mut me, peer, start, len, round));
        let after = me.stats().verbs;
        assert_eq!(
            after.bytes_direct - before.bytes_direct,
            ROUNDS * len as u64
        );
        assert!(
            after.bytes_copied - before.bytes_copied < 128 * ROUNDS,
            "{after:?}"
        );
        let posted = after.work_requests - before.work_requests;
        assert!(posted.abs_diff(requests * ROUNDS) <= 2, "{posted} requests");
    }
    assert_eq!(registrations(&me), 1);
}

/// On a real driver a stale registration would show in the bytes too.
fn replaced_pages_are_registered_afresh(role: Role) {
    const PAGE: usize = 64 * KIB;
    // SAFETY: each changes only the scenario's own mappings, while no operation has them.
    let changes: [fn(*mut c_void); 5] = unsafe {
        [
            |start| _ = map(start, LEN, PRIVATE),
            |start| _ = map(start.wrapping_add(LEN - PAGE), PAGE, PRIVATE),
            |start| assert_eq!(libc::madvise(start, PAGE, libc::MADV_DONTNEED), 0),
            |start| {
                assert_eq!(libc::munmap(start, LEN), 0);
                map(start, LEN, PRIVATE);
            },
            // This also needs the mapping to be still in one piece.
            |start| {
                let elsewhere = map(null_mut(), 2 * LEN, PRIVATE);
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
                assert_eq!(
                    libc::mremap(start, 2 * LEN, 2 * LEN, flags, elsewhere),
                    elsewhere
                );
            },
        ]
    };
    let (mut me, peer) = role.linked_pair(role.config());
    for (case, change) in (0..).zip(changes) {
        let start = map(null_mut(), 2 * LEN, PRIVATE);
        (0..2).for_each(|round| exchange(&mut me, peer, start, LEN, round));
        change(start);
        exchange(&mut me, peer, start, LEN, 2);
        assert_eq!(registrations(&me), 2 * case + 2, "change {case}");
    }
    assert_eq!(me.traffic().direct_fallbacks, 0);
}

fn memory_that_would_need_a_registration_each_time_is_copied(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    // Another process could punch a hole in it, which the kernel would not report.
    let shared = map(null_mut(), LEN, MAP_SHARED | MAP_ANONYMOUS);
    exchange(&mut me, peer, shared, LEN, 0);
    assert_eq!(registrations(&me), 0);
    let start = map(null_mut(), LEN, PRIVATE);
    (1..6).for_each(|round| exchange(&mut me, peer, map(start, LEN, PRIVATE), LEN, round));
    assert_eq!(registrations(&me), 1);
}

fn with_no_userfaultfd_raw_memory_is_copied(role: Role) {
    refuse_system_calls(&[libc::SYS_userfaultfd]);
    let (mut me, peer) = role.linked_pair(role.config());
    let start = map(null_mut(), LEN, PRIVATE);
    (0..2).for_each(|round| exchange(&mut me, peer, start, LEN, round));
    assert_eq!(registrations(&me), 0);
    assert_eq!(role.output().matches("userfaultfd").count(), 1);
}

/// A mapping has one userfaultfd at most. A kernel that cannot write-protect refuses the same call.
fn memory_that_the_kernel_will_not_watch_is_copied_with_a_warning(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let start = map(null_mut(), LEN, PRIVATE);
    // SAFETY: each request carries the size of its words. No page is protected, so nothing ever waits.
    unsafe {
        let own = libc::syscall(libc::SYS_userfaultfd, 1) as i32;
        let (mut api, mut range) = ([0xaa_u64, 0, 0], [start as u64, LEN as u64, 2, 0]);
        assert_eq!(
            libc::ioctl(own, libc::_IOWR::<[u64; 3]>(0xaa, 0x3f), &mut api),
            0
        );
        assert_eq!(
            libc::ioctl(own, libc::_IOWR::<[u64; 4]>(0xaa, 0), &mut range),
            0
        );
    }
    (0..2).for_each(|round| exchange(&mut me, peer, start, LEN, round));
    assert_eq!(registrations(&me), 0);
    assert_eq!(role.output().matches("userfaultfd").count(), 1);
}
