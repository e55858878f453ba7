//! Passes a call on to the MPI.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;

use tutti_settings::Level;

use super::arguments::{Role, Width};
use crate::native::abi::Word;
use crate::native::{Mpi, Place, symbols};

/// No collective has more. A C function ignores arguments past its own.
const MOST_ARGUMENTS: usize = 9;

thread_local! {
    static IS_FORWARDING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in a call that was passed on. The MPI may then call the `PMPI_` form.
#[inline]
pub fn is_forwarding() -> bool {
    IS_FORWARDING.get()
}

/// One of the MPI's functions that this library exports too.
pub struct Next {
    name: &'static str,
    address: OnceLock<Option<usize>>,
    is_profiler: OnceLock<bool>,
}

impl Next {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: OnceLock::new(), is_profiler: OnceLock::new() }
    }

    fn address(&self) -> Option<usize> {
        *self.address.get_or_init(|| symbols::function(self.name))
    }

    /// Whether it is the wrapper of a profiler that the program has linked. That must see the call first, and Tutti then
    /// takes the wrapper's call of the `PMPI_` form.
    #[inline(always)]
    pub fn is_profiler(&self) -> bool {
        *self.is_profiler.get_or_init(|| {
            let wrapper = self.address().zip(symbols::function(&format!("P{}", self.name)));
            wrapper.is_some_and(|addresses| !symbols::are_in_one_object(addresses.into()))
        })
    }

    /// # Safety
    /// The arguments must be the function's.
    pub unsafe fn call(&self, arguments: &[Word]) -> c_int {
        type Function = unsafe extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word) -> c_int;
        let Some(address) = self.address() else {
            Level::Error.write(format_args!("{} was called, but no MPI that has it is loaded", self.name));
            return crate::native::abi::Abi::Standard.other_error();
        };
        let [a, b, c, d, e, f, g, h, i]: [Word; MOST_ARGUMENTS] =
            std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
        let was_forwarding = IS_FORWARDING.replace(is_forwarding() || !self.is_profiler());
        // SAFETY: passed on from the caller.
        let code = unsafe { std::mem::transmute::<usize, Function>(address)(a, b, c, d, e, f, g, h, i) };
        IS_FORWARDING.set(was_forwarding);
        code
    }

    /// Calls a form with large counts, whose last argument is the communicator.
    ///
    /// mpi4py calls such a form if any library has it, as this one does. If the MPI has not, the `plain` one is called.
    ///
    /// # Safety
    /// The arguments must be the function's.
    pub unsafe fn call_large(&self, plain: &Self, arguments: &[Word], roles: &[Role]) -> c_int {
        let (None, Some(mpi), Some(&comm)) = (self.address(), Mpi::get(), arguments.last()) else {
            // SAFETY: passed on from the caller.
            return unsafe { self.call(arguments) };
        };
        let place = match mpi.place(comm) {
            Ok(place) => place,
            Err(code) => return code.0,
        };
        // SAFETY: passed on from the caller.
        let Some(arrays) = (unsafe { narrow(mpi, place, arguments, roles) }) else {
            let text = format!("Tutti: this MPI has no {}, and a count is too large for {}", self.name, plain.name);
            return mpi.raise(comm, mpi.new_error_code(&text));
        };
        let replace =
            |(&argument, array): (&Word, &Vec<c_int>)| if array.is_empty() { argument } else { array.as_ptr() as Word };
        // SAFETY: a count that fits an `int` is one in its lower half, and the arrays have been converted.
        unsafe { plain.call(&Vec::from_iter(arguments.iter().zip(&arrays).map(replace))) }
    }
}

/// For each argument that is a significant array, its entries as `int`. Nothing if a number does not fit one.
///
/// # Safety
/// The arguments must be those of a collective with large counts.
unsafe fn narrow(mpi: &Mpi, place: Place, arguments: &[Word], roles: &[Role]) -> Option<Vec<Vec<c_int>>> {
    let given = |wanted| roles.iter().position(|&role| role == wanted).map(|at| arguments[at]);
    let root = if place.remote_size.is_some() { mpi.abi.root() } else { place.rank as c_int };
    let is_root = given(Role::Root).is_some_and(|given| given as c_int == root);
    let is_in_place = given(Role::Send) == Some(mpi.abi.in_place());
    let peers = place.remote_size.unwrap_or(place.size);
    let convert = |(&argument, &role): (&Word, &Role)| {
        let length = match role {
            Role::Count => return c_int::try_from(argument as isize).ok().map(|_| Vec::new()),
            _ if argument == 0 => 0,
            Role::Array => peers,
            Role::SendArray if !is_in_place => peers,
            Role::RootArray if is_root => peers,
            Role::LocalArray => place.size,
            _ => 0,
        };
        // SAFETY: the array is significant on this rank, and so has that length.
        (0..length).map(|at| unsafe { Width::Large.entry(argument, at) }.ok()?.try_into().ok()).collect()
    };
    arguments.iter().zip(roles).map(convert).collect()
}
