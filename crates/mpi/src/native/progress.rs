//! Keeps the MPI's own messages moving while a rank waits in Tutti.
//!
//! A peer may have to receive a long message from this rank before it reaches the collective. Testing a request that
//! never completes makes every MPI poll all its transports, and needs no communicator.

use std::ffi::c_int;

use super::abi::Word;
use super::{Code, Mpi, call};

pub struct Progress<'a> {
    mpi: &'a Mpi,
    request: Word,
}

extern "C" fn do_nothing() -> c_int {
    0
}

impl<'a> Progress<'a> {
    pub fn new(mpi: &'a Mpi) -> Result<Self, Code> {
        let mut request = 0;
        // SAFETY: it writes one handle.
        unsafe { call!(mpi, Grequest_start(do_nothing, do_nothing, do_nothing, 0, &mut request)) }?;
        Ok(Self { mpi, request })
    }

    pub fn make(&mut self) {
        // SAFETY: the request is active. An error belongs to another request, whose own wait reports it.
        _ = unsafe { call!(self.mpi, Test(&mut self.request, &mut 0, self.mpi.abi.status_ignore())) };
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        // SAFETY: the request is active, and is not used again.
        unsafe {
            _ = call!(self.mpi, Grequest_complete(self.request));
            _ = call!(self.mpi, Request_free(&mut self.request));
        }
    }
}
