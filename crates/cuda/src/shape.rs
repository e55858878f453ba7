//! Describes a function's arguments in the terms that the test of the headers compares.

use std::ffi::c_void;

/// What the calling convention needs to agree on about an argument.
pub trait Shape: Sized {
    /// Its size, and the size of what it points to, or zero if that does not matter.
    fn shape() -> [usize; 2] {
        [size_of::<Self>(), 0]
    }
}

impl<T> Shape for *const T {
    fn shape() -> [usize; 2] {
        <*mut T>::shape()
    }
}

impl<T> Shape for *mut T {
    fn shape() -> [usize; 2] {
        // A pointer to bytes stands for one to anything.
        [size_of::<Self>(), if size_of::<T>() <= size_of::<c_void>() { 0 } else { size_of::<T>() }]
    }
}

impl Shape for extern "C" fn(*mut c_void) {}
impl Shape for u8 {}
impl Shape for i32 {}
impl Shape for u32 {}
impl Shape for u64 {}
impl Shape for usize {}

pub fn signature(name: &str, arguments: &[[usize; 2]]) -> String {
    let shapes = Vec::from_iter(arguments.iter().map(|[size, target]| format!(", Shape<{size}, {target}>{{}}")));
    format!("takes({name}{})", shapes.concat())
}
