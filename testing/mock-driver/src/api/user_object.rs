//! Objects of the program's that graphs keep alive.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use super::status::*;
use super::{Out, answer};

/// A `CUuserObject`. Its references are those of an `Arc`.
pub struct UserObject {
    destroy: extern "C" fn(*mut c_void),
    argument: usize,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        (self.destroy)(std::ptr::with_exposed_provenance_mut(self.argument));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(
    out: Out<'_, *const UserObject>,
    argument: usize,
    destroy: extern "C" fn(*mut c_void),
    references: c_uint,
    flags: c_uint,
) -> c_int {
    const NO_DESTRUCTOR_SYNC: c_uint = 1;
    answer(out, || {
        ensure(flags == NO_DESTRUCTOR_SYNC, INVALID_VALUE)?;
        assert_eq!(references, 1, "the mock makes one reference at a time");
        Ok(Arc::into_raw(Arc::new(UserObject { destroy, argument })))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuUserObjectRelease(object: *const UserObject, references: c_uint) -> c_int {
    // SAFETY: the caller has these references.
    (0..references).for_each(|_| unsafe { Arc::decrement_strong_count(object) });
    0
}
