//! The MPI functions that this library exports.
//!
//! Each is also exported with the prefix `PMPI_`, since Open MPI's Fortran bindings call that. The bindings have by then
//! converted handles and `MPI_IN_PLACE`, so Fortran needs no functions of its own.

use std::ffi::c_int;
use std::sync::atomic::AtomicU16;

use super::arguments::{Role, Width};
use super::forward::{Next, is_forwarding};
use super::taken::{Outcome, Stop, Taken};
use super::translations::Arguments;
use super::{communicators, moving, reducing, report};
use crate::native::Mpi;
use crate::native::abi::Word;

/// Has `take` run a collective on `comm`. Returns its error code, or nothing if the call is for the MPI.
///
/// # Safety
/// `arguments` and `comm` must be those of a call that the program is making.
#[inline(always)]
unsafe fn intercept<const N: usize>(
    function: &'static str,
    arguments: Arguments<N>,
    comm: Word,
    take: impl FnOnce(&Taken) -> Outcome,
) -> Option<c_int> {
    let mpi = Mpi::get()?;
    // SAFETY: a program may not free a communicator that is in a blocking call.
    let outcome = match unsafe { communicators::find(mpi, mpi.abi.handle(comm)) } {
        // SAFETY: passed on from the caller.
        Ok(taken) => match unsafe { taken.repeat_or(arguments, take) } {
            Ok(()) => Ok(0),
            Err(Stop::Fail(error)) => Ok(taken.fail(function, error)),
            Err(stop) => Err(stop),
        },
        Err(stop) => Err(stop),
    };
    let (code, reason) = match outcome {
        Ok(code) => (Some(code), None),
        Err(Stop::Pass(reason)) => (None, Some(reason)),
        Err(Stop::Mpi(code)) => (Some(code.0), None),
        Err(Stop::Fail(_)) => (Some(mpi.abi.other_error()), None),
    };
    report::count(function, reason);
    code
}

/// Declares a collective: its arguments before the communicator, in the groups in which its handler takes them.
macro_rules! collective {
    ($name:ident($($argument:ident: $role:ident),*) => $handler:path[$($group:expr),*]) => {
        const _: () = {
            #[allow(clippy::too_many_arguments, reason = "they are the MPI function's")]
            unsafe fn take(width: Width, $($argument: Word,)* comm: Word) -> Option<c_int> {
                // Its address names the function. It has two bytes, since the width is added to that.
                static FUNCTION: AtomicU16 = AtomicU16::new(0);
                let function = (&raw const FUNCTION).addr();
                let arguments = Arguments { function, width, values: [$($argument),*], roles: [$(Role::$role),*] };
                // SAFETY: these are the arguments of the function that the handler is named after.
                unsafe { intercept(stringify!($name), arguments, comm, |taken| $handler(taken, width, $($group),*)) }
            }
            collective!(@forms "MPI_", true, $name($($argument: $role),*));
            collective!(@forms "PMPI_", !is_forwarding(), $name($($argument: $role),*));
        };
    };
    (@forms $prefix:literal, $may_take:expr, $name:ident($($argument:ident: $role:ident),*)) => {
        const _: () = {
            static PLAIN: Next = Next::new(concat!($prefix, stringify!($name)));
            static LARGE: Next = Next::new(concat!($prefix, stringify!($name), "_c"));

            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            unsafe extern "C" fn plain($($argument: Word,)* comm: Word) -> c_int {
                // SAFETY: the program has called this function with its arguments.
                unsafe {
                    let taken = ($may_take && !PLAIN.is_profiler()).then(|| take(Width::Int, $($argument,)* comm)).flatten();
                    taken.unwrap_or_else(|| PLAIN.call(&[$($argument,)* comm]))
                }
            }

            #[unsafe(export_name = concat!($prefix, stringify!($name), "_c"))]
            unsafe extern "C" fn large($($argument: Word,)* comm: Word) -> c_int {
                // SAFETY: as above.
                unsafe {
                    let taken = ($may_take && !LARGE.is_profiler()).then(|| take(Width::Large, $($argument,)* comm)).flatten();
                    let roles = [$(Role::$role,)* Role::Handle];
                    taken.unwrap_or_else(|| LARGE.call_large(&PLAIN, &[$($argument,)* comm], &roles))
                }
            }
        };
    };
}

collective!(Barrier() => moving::barrier[]);
collective!(Bcast(buffer: Receive, count: Count, datatype: Handle, root: Root)
    => moving::bcast[[buffer, count, datatype], root]);
collective!(Allgather(send: Send, sent: Count, send_type: Handle, receive: Receive, count: Count, datatype: Handle)
    => moving::allgather[[send, sent, send_type], [receive, count, datatype]]);
collective!(Alltoall(send: Send, sent: Count, send_type: Handle, receive: Receive, count: Count, datatype: Handle)
    => moving::alltoall[[send, sent, send_type], [receive, count, datatype]]);
collective!(Gather(send: Send, sent: Count, send_type: Handle, receive: Receive, count: Count, datatype: Handle, root: Root)
    => moving::gather[[send, sent, send_type], [receive, count, datatype], root]);
collective!(Scatter(
    send: Send, sent: Count, send_type: Handle, receive: Receive, count: Count, datatype: Handle, root: Root
) => moving::scatter[[send, sent, send_type], [receive, count, datatype], root]);
collective!(Allgatherv(
    send: Send, sent: Count, send_type: Handle, receive: Receive, counts: Array, starts: Array, datatype: Handle
) => moving::allgatherv[[send, sent, send_type], [receive, counts, starts, datatype]]);
collective!(Gatherv(
    send: Send, sent: Count, send_type: Handle,
    receive: Receive, counts: RootArray, starts: RootArray, datatype: Handle, root: Root
) => moving::gatherv[[send, sent, send_type], [receive, counts, starts, datatype], root]);
collective!(Scatterv(
    send: Send, counts: RootArray, starts: RootArray, send_type: Handle,
    receive: Receive, count: Count, datatype: Handle, root: Root
) => moving::scatterv[[send, counts, starts, send_type], [receive, count, datatype], root]);
collective!(Alltoallv(
    send: Send, sent: SendArray, send_starts: SendArray, send_type: Handle,
    receive: Receive, counts: Array, starts: Array, datatype: Handle
) => moving::alltoallv[[send, sent, send_starts, send_type], [receive, counts, starts, datatype]]);
collective!(Alltoallw(
    send: Send, sent: SendArray, send_starts: SendArray, send_types: Handles,
    receive: Receive, counts: Array, starts: Array, datatypes: Handles
) => moving::alltoallw[[send, sent, send_starts, send_types], [receive, counts, starts, datatypes]]);
collective!(Allreduce(send: Send, receive: Receive, count: Count, datatype: Handle, op: Handle)
    => reducing::allreduce[[send, receive], count, [datatype, op]]);
collective!(Reduce(send: Send, receive: Receive, count: Count, datatype: Handle, op: Handle, root: Root)
    => reducing::reduce[[send, receive], count, [datatype, op], root]);
collective!(Scan(send: Send, receive: Receive, count: Count, datatype: Handle, op: Handle)
    => reducing::scan[[send, receive], count, [datatype, op]]);
collective!(Exscan(send: Send, receive: Receive, count: Count, datatype: Handle, op: Handle)
    => reducing::exscan[[send, receive], count, [datatype, op]]);
collective!(Reduce_scatter_block(send: Send, receive: Receive, count: Count, datatype: Handle, op: Handle)
    => reducing::reduce_scatter_block[[send, receive], count, [datatype, op]]);
collective!(Reduce_scatter(send: Send, receive: Receive, counts: LocalArray, datatype: Handle, op: Handle)
    => reducing::reduce_scatter[[send, receive], counts, [datatype, op]]);

/// Declares a function that the MPI runs. If that succeeds, `$afterwards` gets the MPI.
macro_rules! followed {
    ($name:ident($($argument:ident),*) => $afterwards:expr) => {
        followed!("MPI_", $name($($argument),*) => $afterwards);
        followed!("PMPI_", $name($($argument),*) => $afterwards);
    };
    ($prefix:literal, $name:ident($($argument:ident),*) => $afterwards:expr) => {
        const _: () = {
            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            unsafe extern "C" fn function($($argument: Word),*) -> c_int {
                static NEXT: Next = Next::new(concat!($prefix, stringify!($name)));
                // SAFETY: the program has called this function with its arguments.
                let code = unsafe { NEXT.call(&[$($argument),*]) };
                if code == 0 && !is_forwarding() && !NEXT.is_profiler() {
                    Mpi::get().map($afterwards);
                }
                code
            }
        };
    };
}

followed!(Init(argument_count, arguments) => communicators::after_init);
followed!(Init_thread(argument_count, arguments, required, provided) => communicators::after_init);
// Callbacks that run in `MPI_Finalize` may still call collectives.
followed!(Finalize() => |_| communicators::after_finalize());
