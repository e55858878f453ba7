//! Asks an MPI library in this process whether it has started.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fs;

use libloading::os::unix::{Library, RTLD_LAZY};

/// Whether `MPI_Init` has been called. The libraries are taken from the memory map, since Python loads them where a
/// global search for the symbol does not look.
pub fn has_started() -> bool {
    let map = fs::read("/proc/self/maps").unwrap_or_default();
    let map = String::from_utf8_lossy(&map);
    let paths = map.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    let libraries: BTreeSet<_> = paths.filter(|path| path.contains("/libmpi")).collect();
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    let open = |path| unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    libraries.into_iter().filter_map(open).chain([Library::this()]).any(|library| {
        let mut started = 0;
        // SAFETY: this is the function's signature in every MPI, and any thread may call it at any time.
        unsafe {
            let function = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(c"MPI_Initialized");
            function.is_ok_and(|initialized| initialized(&mut started) == 0) && started != 0
        }
    })
}
