//! Finding the MPI call that a thread is in from its stack, which costs the calls themselves nothing.

use std::ffi::{CStr, c_char, c_void};

use super::Call;

const DEPTH: usize = 64;
/// `e_type` of a program that is linked at fixed addresses, and where an ELF header has that field.
const FIXED: u16 = 2;
const TYPE_AT: usize = 16;

/// The calling thread's return addresses, innermost first.
pub fn trace() -> Vec<usize> {
    let mut stack = [std::ptr::null_mut(); DEPTH];
    // SAFETY: it fills no more than it is told.
    let len = unsafe { libc::backtrace(stack.as_mut_ptr(), DEPTH as i32) };
    Vec::from_iter(stack[..len as usize].iter().map(|it| it.addr()))
}

pub fn has_mpi() -> bool {
    // SAFETY: the name is a C string.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"PMPI_Init".as_ptr()) }.is_null()
}

struct Frame {
    file: String,
    symbol: String,
    offset: usize,
}

impl Frame {
    fn at(returns_to: usize) -> Option<Frame> {
        let address = returns_to.checked_sub(1)?;
        // SAFETY: zeros are a valid value. On success each name is null or a C string, and the base
        // is that of a loaded file, which starts with its header.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as *const c_void, &mut found) != 0).then_some(())?;
            let text = |it: *const c_char| match it.is_null() {
                true => String::new(),
                false => CStr::from_ptr(it).to_string_lossy().into(),
            };
            let is_fixed = found.dli_fbase.byte_add(TYPE_AT).cast::<u16>().read() == FIXED;
            Some(Frame {
                file: text(found.dli_fname).rsplit('/').next()?.into(),
                symbol: text(found.dli_sname),
                offset: address - if is_fixed { 0 } else { found.dli_fbase.addr() },
            })
        }
    }

    fn mpi_name(&self) -> Option<&str> {
        match self.symbol.strip_prefix('P').unwrap_or(&self.symbol) {
            // Open MPI's bindings jump to these, and so leave no frame.
            "ompi_mpi_init" => Some("MPI_Init"),
            "ompi_mpi_finalize" => Some("MPI_Finalize"),
            // Fortran's names are in one case.
            name if name.starts_with("MPI_") && name.contains(char::is_lowercase) => Some(name),
            _ => None,
        }
    }
}

/// The outermost call, since MPI makes calls of its own.
pub fn find(stack: &[usize]) -> Option<Call> {
    let frames = Vec::from_iter(stack.iter().filter_map(|&it| Frame::at(it)));
    let at = frames.iter().rposition(|it| it.mpi_name().is_some())?;
    let caller = (frames[at + 1..].iter()).find(|it| !it.file.starts_with("libmpi"));
    Some(Call {
        name: frames[at].mpi_name()?.into(),
        site: caller.map(|it| format!("{}+{:#x}", it.file, it.offset)),
    })
}
