//! Has Python's `faulthandler` write all threads' stacks, with or without the GIL, and without a signal.
//!
//! Its only public way to work without the GIL at a chosen moment is as a signal's handler. So it is registered for a
//! signal that nothing uses, and the signal's old action is put back at once. The handler is then called as a function.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::ctrl_c::action;
use crate::error::exception;

const STACK_BYTES: usize = 256 << 10;

pub struct Dumper {
    handler: extern "C" fn(c_int),
    signal: c_int,
    file: File,
}

impl Dumper {
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        let signal = libc::SIGRTMAX() - 7;
        let previous = action(signal);
        if previous.sa_sigaction != libc::SIG_DFL {
            return Err(PyOSError::new_err("the program uses the signal"));
        }
        let file = File::from(tutti_sys::mapping::create_file("stacks").map_err(exception)?);
        let faulthandler = py.import("faulthandler")?;
        // A forked child has its parent's registration.
        faulthandler.call_method1("unregister", (signal,))?;
        faulthandler.call_method("register", (signal,), Some(&[("file", file.as_raw_fd())].into_py_dict(py)?))?;
        let registered = action(signal).sa_sigaction;
        // SAFETY: this action was in force a moment ago.
        unsafe { libc::sigaction(signal, &raw const previous, std::ptr::null_mut()) };
        if [libc::SIG_DFL, libc::SIG_IGN].contains(&registered) {
            return Err(PyOSError::new_err("faulthandler has installed no handler"));
        }
        // SAFETY: it is the address of a handler, and `faulthandler` installs those that take one argument.
        Ok(Self { handler: unsafe { std::mem::transmute::<usize, extern "C" fn(c_int)>(registered) }, signal, file })
    }

    /// Only one thread at a time may call it.
    ///
    /// The handler may follow a pointer to a frame that has just been freed. So it runs in a child process that shares
    /// this one's memory, as that of `posix_spawn` does, and a crash ends only the child.
    pub fn dump(&self) -> Option<String> {
        let mut file = &self.file;
        file.set_len(0).and_then(|()| file.rewind()).ok()?;
        let mut stack = vec![0u128; STACK_BYTES / size_of::<u128>()];
        let mut status = 0;
        // Without an exit signal among the flags, the program's `wait` and its handler of SIGCHLD do not see the child.
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES;
        // SAFETY: this thread is suspended until the child has ended, so `stack` and `self` outlive it.
        let has_succeeded = unsafe {
            let top = stack.as_mut_ptr_range().end.cast();
            let child = libc::clone(run_handler, top, flags, std::ptr::from_ref(self).cast_mut().cast());
            child > 0 && libc::waitpid(child, &raw mut status, libc::__WALL) == child && status == 0
        };
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).ok()?;
        Some(text).filter(|text| has_succeeded && !text.is_empty())
    }
}

extern "C" fn run_handler(dumper: *mut c_void) -> c_int {
    extern "C" fn give_up(_: c_int) {
        // SAFETY: it ends only the child.
        unsafe { libc::_exit(1) }
    }
    // SAFETY: the argument is the waiting parent's `Dumper`. The child has its own actions and mask, and calls only
    // what a signal's handler may.
    unsafe {
        let mut faults = std::mem::zeroed();
        for fault in [libc::SIGSEGV, libc::SIGBUS] {
            libc::signal(fault, give_up as extern "C" fn(c_int) as usize);
            libc::sigaddset(&raw mut faults, fault);
        }
        libc::sigprocmask(libc::SIG_UNBLOCK, &raw const faults, std::ptr::null_mut());
        let dumper = &*dumper.cast::<Dumper>();
        (dumper.handler)(dumper.signal);
    }
    0
}
