//! Refusing system calls, as a container's profile does.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Makes these calls fail with `EPERM` in every thread of this process, for good.
pub fn refuse_system_calls(numbers: &[libc::c_long]) {
    let filter = SeccompFilter::new(
        numbers.iter().map(|&number| (number, Vec::new())).collect(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH
            .try_into()
            .expect("an architecture with seccomp"),
    );
    let program = filter
        .and_then(BpfProgram::try_from)
        .expect("a valid filter");
    seccompiler::apply_filter_all_threads(&program).expect("the kernel takes a seccomp filter");
}
