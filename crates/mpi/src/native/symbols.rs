//! Finds the MPI's symbols. Python loads its MPI late and privately, so they need not be in the global scope.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

/// The file names of the shared objects that are loaded.
pub fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid record, and `names` is the vector below.
        unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
        0
    }
    let mut names = Vec::<CString>::new();
    // SAFETY: the callback runs only during this call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names
}

fn look_up(scope: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the scope is a pseudo-handle, or one that `dlopen` gave.
    NonNull::new(unsafe { libc::dlsym(scope, name.as_ptr()) }).map(|address| address.as_ptr() as usize)
}

/// The address of a symbol in the first privately loaded MPI. An MPI is told by a function that Tutti does not export.
fn in_private_mpi(name: &CStr) -> Option<usize> {
    let files = loaded_objects().into_iter().filter(|file| !file.is_empty());
    // SAFETY: this loads nothing. An MPI stays open, since its addresses are kept.
    let objects = files
        .filter_map(|file| NonNull::new(unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }));
    for object in objects.map(NonNull::as_ptr) {
        if look_up(object, c"MPI_Comm_rank").is_some() {
            return look_up(object, name);
        }
        // SAFETY: it was opened above, and nothing of it is kept.
        unsafe { libc::dlclose(object) };
    }
    None
}

/// Looks in the global `scope` if an MPI is there.
fn find(scope: *mut c_void, name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    match look_up(libc::RTLD_DEFAULT, c"MPI_Comm_rank") {
        // An MPI that comes before this library in the search order is not found by `RTLD_NEXT`, but it is not in use.
        Some(_) => look_up(scope, &name),
        None => in_private_mpi(&name),
    }
}

/// The function that a program would have called without this library.
pub fn function(name: &str) -> Option<usize> {
    find(libc::RTLD_NEXT, name)
}

/// Whether two addresses lie in the same shared object.
pub fn are_in_one_object(addresses: [usize; 2]) -> bool {
    let [first, second] = addresses.map(|address| {
        let mut found = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: it only looks the address up, and all zeros is a valid record.
        unsafe {
            libc::dladdr(address as *const c_void, found.as_mut_ptr());
            found.assume_init().dli_fbase
        }
    });
    first == second
}

/// A variable of the MPI. The program may hold a copy of it, which is then the one in use.
pub fn variable(name: &str) -> Option<usize> {
    find(libc::RTLD_DEFAULT, name)
}
