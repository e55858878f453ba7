//! The MPI's functions that Tutti calls.
//!
//! A handle that is returned through a pointer goes into a [`Word`] that is zero, which suits both sizes of handle.

use std::ffi::{c_char, c_int, c_void};

use super::abi::Word;
use super::symbols;

pub type CopyAttribute = unsafe extern "C" fn(Word, c_int, Word, Word, *mut Word, *mut c_int) -> c_int;
pub type DeleteAttribute = extern "C" fn(Word, c_int, Word, Word) -> c_int;
/// Each callback of a generalised request. It ignores its arguments.
pub type RequestCallback = extern "C" fn() -> c_int;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            /// Since MPI 4. Where it exists, the plain form refuses a type that was made with large counts.
            pub Type_get_envelope_c: Option<unsafe extern "C" fn(Word, *mut i64, *mut i64, *mut i64, *mut i64, *mut c_int) -> c_int>,
        }

        impl Functions {
            /// The error is the name of one that is missing.
            #[allow(clippy::missing_transmute_annotations)]
            pub fn load() -> Result<Self, &'static str> {
                let find = |name| symbols::function(name).ok_or(name);
                // SAFETY: these are the standard's signatures.
                unsafe {
                    Ok(Self {
                        $($name: std::mem::transmute(find(concat!("PMPI_", stringify!($name)))?),)*
                        Type_get_envelope_c: std::mem::transmute(find("PMPI_Type_get_envelope_c").unwrap_or(0)),
                    })
                }
            }
        }
    };
}

functions! {
    Add_error_code(c_int, *mut c_int);
    Add_error_string(c_int, *const c_char);
    Allreduce(Word, *mut c_void, c_int, Word, Word, Word);
    Bcast(*mut c_void, c_int, Word, c_int, Word);
    Comm_call_errhandler(Word, c_int);
    Comm_create_keyval(CopyAttribute, DeleteAttribute, *mut c_int, Word);
    Comm_rank(Word, *mut c_int);
    Comm_remote_size(Word, *mut c_int);
    Comm_set_attr(Word, c_int, Word);
    Comm_size(Word, *mut c_int);
    Comm_split(Word, c_int, c_int, *mut Word);
    Comm_test_inter(Word, *mut c_int);
    Grequest_complete(Word);
    Grequest_start(RequestCallback, RequestCallback, RequestCallback, Word, *mut Word);
    Pack(*const u8, c_int, Word, *mut u8, c_int, *mut c_int, Word);
    Request_free(*mut Word);
    Sendrecv(*const u8, c_int, Word, c_int, c_int, *mut u8, c_int, Word, c_int, c_int, Word, Word);
    Test(*mut Word, *mut c_int, Word);
    Type_commit(*mut Word);
    Type_contiguous(c_int, Word, *mut Word);
    Type_create_struct(c_int, *const c_int, *const isize, *const c_void, *mut Word);
    Type_free(*mut Word);
    Type_get_contents(Word, c_int, c_int, c_int, *mut c_int, *mut isize, *mut Word);
    Type_get_envelope(Word, *mut c_int, *mut c_int, *mut c_int, *mut c_int);
    Type_get_extent_x(Word, *mut i64, *mut i64);
    Type_get_true_extent_x(Word, *mut i64, *mut i64);
    Type_size_x(Word, *mut i64);
    Unpack(*const u8, c_int, *mut c_int, *mut u8, c_int, Word, Word);
}
