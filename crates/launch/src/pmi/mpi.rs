//! What can be learnt about an MPI library in this process.

use std::ffi::c_int;
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::libraries::loaded;

/// Whether the process has Slurm's client library for PMI-2.
pub fn uses_pmi_2() -> bool {
    !loaded("libpmi2.so").is_empty()
}

/// Whether `MPI_Init` has been called. The libraries are searched one by one, since Python loads them where a global
/// search for the symbol does not look.
pub fn has_started() -> bool {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    let open = |path: PathBuf| unsafe { Library::open(Some(&path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    loaded("libmpi").into_iter().filter_map(open).chain([Library::this()]).any(|library| {
        let mut started = 0;
        // SAFETY: this is the function's signature in every MPI, and any thread may call it at any time.
        unsafe {
            let function = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(c"MPI_Initialized");
            function.is_ok_and(|initialized| initialized(&mut started) == 0) && started != 0
        }
    })
}
