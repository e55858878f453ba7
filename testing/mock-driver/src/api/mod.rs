//! The driver's exported functions.
//!
//! # Safety
//!
//! Each has the contract of CUDA's function of that name. Pointers to results are taken as references.
#![allow(non_snake_case, reason = "the driver's names")]

mod capture;
mod device;
mod memory;
mod module;
mod queue;
mod status;
mod stream;
mod user_object;

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::gpu::{IS_PAUSED, PAUSE_AT};
use status::Result;

/// Where a result goes.
type Out<'a, T> = &'a mut MaybeUninit<T>;

fn export(body: impl FnOnce() -> Result<()>) -> c_int {
    body().err().unwrap_or(0)
}

fn answer<T>(out: Out<'_, T>, body: impl FnOnce() -> Result<T>) -> c_int {
    export(|| body().map(|value| _ = out.write(value)))
}

/// Makes a handle. Nothing is ever freed, since queued work may refer to it.
fn handle<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

#[unsafe(no_mangle)]
extern "C" fn mockPauseAt(address: u64) {
    PAUSE_AT.store(address, Release);
    IS_PAUSED.store(false, Release);
}

#[unsafe(no_mangle)]
extern "C" fn mockIsPaused() -> bool {
    IS_PAUSED.load(Acquire)
}

#[unsafe(no_mangle)]
extern "C" fn mockLastGraph() -> *const c_char {
    capture::LAST_GRAPH.with_borrow(|text| text.as_ptr())
}
