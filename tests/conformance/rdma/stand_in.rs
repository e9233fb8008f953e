//! The controls of the stand-in libibverbs, which `tests/stand-in-verbs/README.md` describes.

use std::ffi::{CStr, c_int, c_void};
use std::{env, mem};

use spinwire_tests::Role;

pub fn is_in_use() -> bool {
    env::var_os("STAND_IN_VERBS").is_some()
}

/// Gives this process's next endpoints these devices, and has their calls recorded.
pub fn plug_in(devices: &str) {
    // SAFETY: no other thread of a role reads the environment while it has no endpoint at work.
    unsafe {
        env::set_var("STAND_IN_VERBS_DEVICES", devices);
        env::set_var("STAND_IN_VERBS_TRACE", "1");
    }
}

/// The arguments of each recorded call of that name.
pub fn calls(role: Role, name: &str) -> Vec<String> {
    let (output, start) = (role.output(), format!("stand-in: {name} "));
    let lines = output.lines().filter_map(|line| line.strip_prefix(&start));
    lines.map(String::from).collect()
}

fn function(name: &CStr) -> *mut c_void {
    // SAFETY: it only looks into a library that is loaded already.
    let found = unsafe {
        let library = libc::dlopen(
            c"libibverbs.so.1".as_ptr(),
            libc::RTLD_NOW | libc::RTLD_NOLOAD,
        );
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!found.is_null(), "no endpoint has loaded the stand-in");
    found
}

pub fn set_port(device: c_int, is_up: bool) {
    // SAFETY: that is the function's type.
    let set: extern "C" fn(c_int, bool) = unsafe { mem::transmute(function(c"stand_in_set_port")) };
    set(device, is_up);
}

/// A port whose cable is cut stays active, and raises no event.
pub fn set_cable(device: c_int, is_whole: bool) {
    // SAFETY: that is the function's type.
    let set: extern "C" fn(c_int, bool) =
        unsafe { mem::transmute(function(c"stand_in_set_cable")) };
    set(device, is_whole);
}

/// The bytes that this process has posted on a port, in sends or else in reads and writes.
pub fn posted(device: c_int, in_sends: bool) -> usize {
    // SAFETY: that is the function's type.
    let posted: extern "C" fn(c_int, bool) -> i64 =
        unsafe { mem::transmute(function(c"stand_in_posted")) };
    posted(device, in_sends) as usize
}

/// The bytes that this process has pinned.
pub fn pinned() -> usize {
    // SAFETY: that is the function's type.
    let pinned: extern "C" fn() -> i64 = unsafe { mem::transmute(function(c"stand_in_pinned")) };
    pinned() as usize
}
