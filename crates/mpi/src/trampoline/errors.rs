//! Error codes, each of which stands for one message.

use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::sync::Mutex;

use tutti_core::Result;
use tutti_settings::Level;
use tutti_sys::thread::unpoisoned;

/// MPItrampoline's `MPI_MAX_ERROR_STRING`.
const LONGEST_MESSAGE: usize = 1024;

/// The message of code 1 comes first.
static MESSAGES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The code for a failure of `function`. A new message is also printed, since XLA ignores some codes.
pub fn report(function: &str, cause: impl Display) -> c_int {
    let message = format!("MPI_{function} failed: {cause}");
    let mut messages = unpoisoned(MESSAGES.lock());
    let index = messages.iter().position(|known| *known == message).unwrap_or_else(|| {
        Level::Error.write(format_args!("{message}"));
        messages.push(message);
        messages.len() - 1
    });
    index as c_int + 1
}

pub fn code_of(function: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    body().map_or_else(|error| report(function, error), |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Error_string(code: c_int, text: *mut c_char, length: *mut c_int) -> c_int {
    let messages = unpoisoned(MESSAGES.lock());
    let message = messages.get((code as usize).wrapping_sub(1)).map_or("no error of Tutti's", String::as_str);
    let message = &message[..message.floor_char_boundary(LONGEST_MESSAGE - 1)];
    // SAFETY: the caller gives room for the longest message, and for its length.
    unsafe {
        text.copy_from(message.as_ptr().cast(), message.len());
        text.add(message.len()).write(0);
        length.write(message.len() as c_int);
    }
    0
}
