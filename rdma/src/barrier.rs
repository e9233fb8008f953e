//! Barriers between the processor and a device. The language's fences order memory only among
//! processors, which on aarch64 and RISC-V is a smaller domain than the one that a device is in.

use std::sync::atomic::{Ordering, fence};

/// The device sees every earlier store before any later load or store is made.
#[inline]
pub fn order_stores_for_device() {
    // SAFETY: a barrier changes no register or memory.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "riscv64")]
    unsafe {
        std::arch::asm!("fence iorw,iorw", options(nostack, preserves_flags));
    }
    fence(Ordering::SeqCst);
}

/// Later loads see all that the device wrote before whatever an earlier load has seen.
#[inline]
pub fn order_loads_from_device() {
    // SAFETY: a barrier changes no register or memory.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "riscv64")]
    unsafe {
        std::arch::asm!("fence ir,ir", options(nostack, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("lfence", options(nostack, preserves_flags));
    }
    fence(Ordering::Acquire);
}
