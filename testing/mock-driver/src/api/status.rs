//! The driver's statuses.

use std::ffi::{CStr, c_char, c_int};

pub type Result<T> = std::result::Result<T, c_int>;

macro_rules! statuses {
    ($($name:ident = $value:literal,)+) => {
        $(#[allow(dead_code, reason = "kernels give some by number")] pub const $name: c_int = $value;)+

        pub fn name(status: c_int) -> Result<*const c_char> {
            let text = match status {
                $($value => concat!("CUDA_ERROR_", stringify!($name), "\0"),)+
                _ => return Err(INVALID_VALUE),
            };
            Ok(CStr::from_bytes_with_nul(text.as_bytes()).expect("it ends in a zero").as_ptr())
        }
    };
}

statuses! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    ILLEGAL_INSTRUCTION = 715,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_MERGE = 902,
    STREAM_CAPTURE_UNMATCHED = 903,
    STREAM_CAPTURE_UNJOINED = 904,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
}

pub fn ensure(holds: bool, status: c_int) -> Result<()> {
    if holds { Ok(()) } else { Err(status) }
}
