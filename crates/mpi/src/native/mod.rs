//! The MPI that the program was built for. It is found at run time, so that this library builds without one.

pub mod abi;
mod datatype;
mod functions;
mod packing;
mod progress;
pub mod symbols;

use std::ffi::{CString, c_int};
use std::sync::OnceLock;

use abi::{Abi, Name, Word};
pub use datatype::Datatype;
use functions::Functions;
pub use packing::{Direction, Elements};
pub use progress::Progress;
use rustc_hash::FxHashMap;
use tutti_settings::Level;

use crate::element::{Element, Op};

/// An error code of the MPI's. It has already called the error handler.
#[derive(Clone, Copy)]
pub struct Code(pub c_int);

/// Calls a function of the MPI.
macro_rules! call {
    ($mpi:expr, $name:ident($($argument:expr),*)) => {
        match ($mpi.functions.$name)($($argument),*) {
            0 => Ok(()),
            code => Err($crate::native::Code(code)),
        }
    };
}
pub(crate) use call;

pub struct Mpi {
    pub abi: Abi,
    pub functions: Functions,
    pub world: Word,
    pub comm_null: Word,
    comm_self: Word,
    datatype_null: Word,
    pub byte: Word,
    int64: Word,
    max: Word,
    /// Each is described at its first use, since an MPI without Fortran refuses questions about Fortran's types.
    predefined: FxHashMap<Word, (Element, OnceLock<Datatype>)>,
    operations: FxHashMap<Word, Op>,
}

/// A rank's place in a communicator.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
    /// The size of the other group, for an intercommunicator.
    pub remote_size: Option<usize>,
}

fn detect() -> Option<Abi> {
    // MPICH's own library has this function too, and answers -1.
    let standard_version = symbols::function("MPI_Abi_get_version").map(|function| {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the standard's signature, and it may be called at any time.
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>(function)(
                &mut major, &mut minor,
            )
        };
        major
    });
    match standard_version {
        Some(1) => Some(Abi::Standard),
        Some(2..) => None,
        _ if symbols::variable("ompi_mpi_comm_self").is_some() => Some(Abi::OpenMpi),
        // `MPI_DUP_FN` in every MPI with MPICH's ABI.
        _ => symbols::function("MPIR_Dup_fn").map(|_| Abi::Mpich),
    }
}

impl Mpi {
    /// The MPI, unless it is of an unknown kind. The program must have loaded it.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        static MPI: OnceLock<Option<Mpi>> = OnceLock::new();
        let warn = |cause: &String| Level::Warn.write(format_args!("all collectives are left to the MPI: {cause}"));
        MPI.get_or_init(|| Self::load().inspect_err(warn).ok()).as_ref()
    }

    fn load() -> Result<Self, String> {
        let abi = detect().ok_or("it has neither Open MPI's binary interface, nor MPICH's, nor the standard's")?;
        let find = |Name(open_mpi, mpich, standard)| match abi {
            Abi::OpenMpi => symbols::variable(&format!("ompi_mpi_{open_mpi}")),
            Abi::Mpich => Some(mpich),
            Abi::Standard => Some(standard),
        };
        let require = |name: Name| find(name).ok_or_else(|| format!("it has no ompi_mpi_{}", name.0));
        let predefined = abi::DATATYPES.iter().filter_map(|&(name, it)| Some((find(name)?, (it, OnceLock::new()))));
        Ok(Self {
            abi,
            functions: Functions::load().map_err(|name| format!("it has no {name}"))?,
            world: require(abi::COMM_WORLD)?,
            comm_null: require(abi::COMM_NULL)?,
            comm_self: require(abi::COMM_SELF)?,
            datatype_null: require(abi::DATATYPE_NULL)?,
            byte: require(abi::BYTE)?,
            int64: require(abi::INT64)?,
            max: require(abi::MAX)?,
            predefined: predefined.collect(),
            operations: abi::OPERATIONS.iter().filter_map(|&(name, op)| Some((find(name)?, op))).collect(),
        })
    }

    /// The predefined operation that an argument names, if it names one.
    #[inline]
    pub fn op(&self, argument: Word) -> Option<Op> {
        self.operations.get(&self.abi.handle(argument)).copied()
    }

    pub fn place(&self, comm: Word) -> Result<Place, Code> {
        let [mut rank, mut size, mut is_inter, mut remote_size] = [0; 4];
        // SAFETY: each writes one integer, and the MPI checks the handle.
        unsafe {
            call!(self, Comm_rank(comm, &mut rank))?;
            call!(self, Comm_size(comm, &mut size))?;
            call!(self, Comm_test_inter(comm, &mut is_inter))?;
            if is_inter != 0 {
                call!(self, Comm_remote_size(comm, &mut remote_size))?;
            }
        }
        Ok(Place {
            rank: rank as usize,
            size: size as usize,
            remote_size: (is_inter != 0).then_some(remote_size as usize),
        })
    }

    /// The largest of each value over the ranks of `comm`, by the MPI's own allreduce.
    pub fn largest<const N: usize>(&self, comm: Word, mut values: [i64; N]) -> Result<[i64; N], Code> {
        let data = values.as_mut_ptr().cast();
        // SAFETY: the buffer has that many elements of that type.
        unsafe { call!(self, Allreduce(self.abi.in_place(), data, N as c_int, self.int64, self.max, comm)) }?;
        Ok(values)
    }

    /// The `bytes` of rank `root`, by the MPI's own broadcast.
    pub fn broadcast<const N: usize>(&self, comm: Word, root: usize, mut bytes: [u8; N]) -> Result<[u8; N], Code> {
        // SAFETY: the buffer has that many bytes.
        unsafe { call!(self, Bcast(bytes.as_mut_ptr().cast(), N as c_int, self.byte, root as c_int, comm)) }?;
        Ok(bytes)
    }

    /// A new code of the class `MPI_ERR_OTHER`, with as much of `text` as the MPI keeps.
    pub fn new_error_code(&self, text: &str) -> c_int {
        let text = &text[..text.floor_char_boundary(self.abi.longest_error_string() - 2)];
        let text = CString::new(text).unwrap_or_default();
        let mut code = 0;
        // SAFETY: the first writes one integer, and the second copies the string.
        let added = unsafe {
            call!(self, Add_error_code(self.abi.other_error(), &mut code))
                .and_then(|()| call!(self, Add_error_string(code, text.as_ptr())))
        };
        added.map_or(self.abi.other_error(), |()| code)
    }

    /// Calls the error handler of `comm`, and returns `code` if that returns.
    pub fn raise(&self, comm: Word, code: c_int) -> c_int {
        // SAFETY: the MPI checks both arguments.
        _ = unsafe { call!(self, Comm_call_errhandler(comm, code)) };
        code
    }
}
