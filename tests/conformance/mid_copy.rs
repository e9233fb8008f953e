//! A peer on the same host that has claimed a chunk of this side's memory, and has yet to write it.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io, mem, process};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use spinwire::{Deregistration, Error, Fate, Memory, OpId, Operation, Peer, Rights, Tag};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{
    KIB, MIB, Node, Role, Scenario, Variant, refuse_system_calls, scale, scenario,
};

/// Many chunks, so that the writer finds one to claim.
const LEN: usize = 4 * MIB;
const GRACE: Duration = Duration::from_millis(40);
/// For how long memory must be seen to stay held.
const PAST_THE_GRACE: Duration = GRACE.saturating_mul(8);
const NAP: Duration = Duration::from_millis(1);

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(close_waits_for_a_copy_into_a_raw_receive),
        scenario!(close_waits_for_a_copy_into_a_raw_region),
        scenario!(a_copy_outlives_the_peers_first_thread),
        scenario!(death_ends_the_copy_of_a_peer_that_cannot_be_read),
    ];
    Vec::from(all.map(|each| each.only(|variant| variant == Variant::Shm)))
}

/// Makes each `process_vm_writev` of this thread wait for an answer on the returned descriptor.
fn intercept_writes() -> OwnedFd {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(
            BPF_LD | BPF_W | BPF_ABS,
            mem::offset_of!(libc::seccomp_data, nr) as u32,
            0,
        ),
        step(BPF_JMP | BPF_JEQ, libc::SYS_process_vm_writev as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: the kernel only reads the program, and returns a descriptor that nobody else owns.
    unsafe {
        let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        assert!(listener >= 0, "seccomp: {}", io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

/// A thread that polls for one operation, and is held at its first write to the peer's memory.
struct Writer {
    listener: OwnedFd,
    thread: JoinHandle<(Node, Result<(), Error>)>,
}

impl Writer {
    /// Returns once the write is held.
    fn hold(mut me: Node, op: OpId) -> Writer {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::spawn(move || {
            sender.send(intercept_writes()).unwrap();
            // The node's own waits would take the other thread's words from the side channel.
            while me.is_pending(op) {
                if !me.turn() {
                    thread::sleep(NAP);
                }
            }
            let result = me.wait(op).result;
            (me, result)
        });
        let listener = receiver.recv().unwrap();
        let writer = Writer { listener, thread };
        assert!(writer.is_held(), "the operation ended without a write");
        writer
    }

    /// Waits until a write is held, or the thread has finished.
    fn is_held(&self) -> bool {
        while !self.thread.is_finished() {
            let mut listener = [PollFd::new(&self.listener, PollFlags::IN)];
            _ = poll(&mut listener, Some(&Timespec::try_from(NAP).unwrap()));
            if listener[0].revents().contains(PollFlags::IN) {
                return true;
            }
        }
        false
    }

    /// Lets the writes happen, and returns the operation's result.
    fn go_on(self) -> (Node, Result<(), Error>) {
        let listener = self.listener.as_raw_fd();
        while self.is_held() {
            // SAFETY: zeroes are valid for both values, and each call gets the type that it names.
            // Either fails if a signal has interrupted the write, which then asks again.
            unsafe {
                let mut call: libc::seccomp_notif = mem::zeroed();
                let mut answer: libc::seccomp_notif_resp = mem::zeroed();
                libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call);
                (answer.id, answer.flags) =
                    (call.id, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
                libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer);
            }
        }
        self.thread.join().unwrap()
    }
}

fn pair(role: Role) -> (Node, Peer) {
    role.linked_pair(role.config().cancel_grace(GRACE))
}

/// Role 1 holds a write for `op`, and tells role 0 its process id.
fn hold_and_tell(me: Node, op: OpId) -> Writer {
    let role = me.role;
    let writer = Writer::hold(me, op);
    role.tell(0, process::id());
    writer
}

fn hold_a_put(mut me: Node, peer: Peer) -> Writer {
    let place = me.hear_region(0).at(0);
    let put = me.start(Operation::put(peer, me.patterned(1, LEN), place));
    hold_and_tell(me, put)
}

/// Role 0 polls only until the transfer has begun, or it might copy every chunk itself.
fn await_the_writer(me: &mut Node) -> u32 {
    me.until(|endpoint| endpoint.stats().in_use.fragments > 0);
    me.role.hear(1)
}

/// Raw memory full of poison. It is never freed, so even a write that comes too late is harmless.
fn raw_memory() -> (Memory, *mut [u8]) {
    let bytes = Box::into_raw(vec![POISON; LEN].into_boxed_slice());
    // SAFETY: it stays valid for good, and is touched only once its endpoint has closed.
    (unsafe { Memory::from_raw(bytes.cast(), LEN) }, bytes)
}

/// Role 0 closes while the writer is stopped, and then reuses the memory.
fn close_and_reuse(me: &mut Node, bytes: *mut [u8]) {
    let (role, resumed) = (me.role, AtomicBool::new(false));
    await_the_writer(me);
    role.stop(1);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(PAST_THE_GRACE);
            resumed.store(true, SeqCst);
            role.resume(1);
            role.tell(1, ());
        });
        let result = me.close(Instant::now());
        assert!(
            resumed.load(SeqCst),
            "close returned while the peer could still write"
        );
        assert_eq!(result, Err(Error::TimedOut(Fate::MayHaveTakenEffect)));
        // SAFETY: close has returned, so the memory is this thread's alone.
        unsafe { &mut *bytes }.fill(POISON);
    });
    role.barrier();
    // SAFETY: as above.
    pattern::check_poison(unsafe { &*bytes });
}

/// Role 1's part in [`close_and_reuse`].
fn write_to_a_closer(role: Role, writer: Writer) {
    role.hear::<()>(0);
    let (_me, result) = writer.go_on();
    assert!(result.is_err(), "part of a transfer passed for success");
    role.barrier();
}

fn close_waits_for_a_copy_into_a_raw_receive(role: Role) {
    let (mut me, peer) = pair(role);
    if role.id == 1 {
        let send = me.start_send(peer, Tag(1), LEN);
        return write_to_a_closer(role, hold_and_tell(me, send));
    }
    let (memory, bytes) = raw_memory();
    let receive = me.start(Operation::receive(peer, Tag(1), memory));
    close_and_reuse(&mut me, bytes);
    assert_eq!(me.wait_err(receive), Error::Closed);
}

fn close_waits_for_a_copy_into_a_raw_region(role: Role) {
    let (mut me, peer) = pair(role);
    if role.id == 1 {
        return write_to_a_closer(role, hold_a_put(me, peer));
    }
    let (memory, bytes) = raw_memory();
    let region = me.domain().register(memory, Rights::READ_WRITE).unwrap();
    me.announce(&region);
    close_and_reuse(&mut me, bytes);
    assert!(region.deregister().is_done());
}

#[track_caller]
fn assert_still_held(me: &mut Node, closing: &Deregistration) {
    me.poll_for(PAST_THE_GRACE);
    assert!(
        !closing.is_done(),
        "the region came back while the peer could still write"
    );
}

/// Once a process's first thread has exited, reading its memory fails as if it were dead.
fn a_copy_outlives_the_peers_first_thread(role: Role) {
    let (mut me, peer) = pair(role);
    if role.id == 1 {
        let writer = hold_a_put(me, peer);
        thread::spawn(move || {
            role.hear::<()>(0);
            let (_me, result) = writer.go_on();
            role.tell(0, result == Err(Error::RegionClosed));
            // The function cannot return, so role 0 ends this process.
            role.hear::<()>(0);
        });
        // SAFETY: it ends this thread alone and frees nothing, and the others borrow nothing of it.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
        unreachable!();
    }
    let region = me.expose(me.poisoned(LEN));
    let status = format!("/proc/{}/status", await_the_writer(&mut me));
    while !fs::read_to_string(&status).unwrap().contains("(zombie)") {
        thread::sleep(NAP);
    }
    let closing = region.deregister();
    assert_still_held(&mut me, &closing);
    role.tell(1, ());
    me.until(|_| closing.is_done());
    let mut buffer = closing.finish().unwrap().unwrap();
    pattern::check(1, &buffer[..64 * KIB]);
    buffer.fill(POISON);
    assert!(me.hear::<bool>(1), "the put did not end with RegionClosed");
    pattern::check_poison(&buffer);
    role.kill(1);
}

/// The refusal is the same before and after the peer's death, as it is when the peer's process id
/// has gone to another user.
fn death_ends_the_copy_of_a_peer_that_cannot_be_read(role: Role) {
    let (mut me, peer) = pair(role);
    if role.id == 1 {
        let _writer = hold_a_put(me, peer);
        return role.hear(0);
    }
    let region = me.expose(me.poisoned(LEN));
    await_the_writer(&mut me);
    refuse_system_calls(&[libc::SYS_process_vm_readv]);
    let closing = region.deregister();
    assert_still_held(&mut me, &closing);
    role.kill(1);
    let deadline = Instant::now() + scale::seconds(5);
    me.until(|_| closing.is_done() || Instant::now() > deadline);
    let buffer = closing
        .finish()
        .expect("a dead peer still holds the region");
    pattern::check_poison(&buffer.unwrap());
}
