//! Declares what NVIDIA's headers declare, in a form that a test compares with those headers.

/// A context, stream, event, module, function, graph or node.
pub(crate) type Handle = usize;
/// An address in the space that the host and all GPUs share.
pub(crate) type Address = usize;

/// Declares a table of a library's functions, all of which return a status.
macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*);)+ }) => {
        #[allow(non_snake_case, reason = "the library's names")]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)+
        }

        impl $table {
            /// Looks the functions up, and keeps the library loaded for ever.
            fn new(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of the library's header, and it is never unloaded.
                let table = unsafe { Self { $($name: *library.get(stringify!($name))?,)+ } };
                std::mem::forget(library);
                Ok(table)
            }

            #[cfg(test)]
            pub fn assertions() -> Vec<String> {
                use $crate::shape::{Shape, signature};
                vec![$(signature(stringify!($name), &[$(<$argument>::shape()),*])),+]
            }
        }
    };
}
pub(crate) use functions;

/// Declares constants under the names that they have in a header.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)+) => {
        $(pub(crate) const $name: $type = $value;)+

        #[cfg(test)]
        pub(crate) fn constant_assertions() -> Vec<String> {
            vec![$(format!("(long long)({}) == {}", stringify!($name), $name)),+]
        }
    };
}
pub(crate) use constants;

/// Declares a struct whose fields each name their counterpart in a header's.
macro_rules! structure {
    ($(#[$attribute:meta])* $name:ident = $theirs:literal { $($field:ident: $type:ty = $their_field:literal,)+ }) => {
        $(#[$attribute])*
        #[repr(C)]
        pub(crate) struct $name {
            $(pub $field: $type,)+
        }

        #[cfg(test)]
        impl $name {
            pub fn assertions() -> Vec<String> {
                let mut all = vec![format!("sizeof({}) == {}", $theirs, size_of::<Self>())];
                $(
                    all.push(format!("offsetof({}, {}) == {}", $theirs, $their_field, std::mem::offset_of!(Self, $field)));
                    all.push(format!("sizeof((({}*)0)->{}) == {}", $theirs, $their_field, size_of::<$type>()));
                )+
                all
            }
        }
    };
}
pub(crate) use structure;
