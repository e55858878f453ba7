//! The collectives and messages that XLA uses.
//!
//! # Safety
//! Every exported function must get the arguments that the MPI standard gives it.

use std::ffi::c_int;
use std::ops::{Add, Mul, Sub};

use tutti_core::{
    Call, Collective, Communicator, DataType, Drive, Error, Incoming, Operation, Outgoing, Request, Result, Work,
};

use super::communicators::communicator;
use super::constants::{self, IN_PLACE};
use super::errors::code_of;
use super::pages::prepare_output;
use crate::element::{Element, Op, Reduction};

fn refuse(cause: &str) -> Error {
    Error::argument(cause.into())
}

fn natural(name: &str, value: c_int) -> Result<usize> {
    value.try_into().map_err(|_| refuse(&format!("the {name} is {value}, but must be from 0 to {}", c_int::MAX)))
}

fn element(datatype: usize) -> Result<Element> {
    constants::element(datatype).ok_or_else(|| refuse("the datatype is none that JAX uses"))
}

fn bytes(count: c_int, datatype: usize) -> Result<usize> {
    Ok(natural("count", count)? * element(datatype)?.size())
}

fn input(buffer: *const u8) -> Result<*const u8> {
    if buffer.addr() == IN_PLACE { Err(refuse("MPI_IN_PLACE is not supported")) } else { Ok(buffer) }
}

/// An allreduce, or a reduce_scatter with blocks of `count`.
unsafe fn reduce(
    comm: &Communicator,
    collective: Collective,
    send: *const u8,
    receive: *mut u8,
    count: usize,
    datatype: usize,
    op: usize,
) -> Result<()> {
    let element = element(datatype)?;
    let op = constants::op(op);
    let send = input(send)?;
    prepare_output(receive, bytes(count as c_int, datatype)?);
    // SAFETY: see the module.
    unsafe {
        match (op.and_then(|op| Reduction::of(element, op)), element, op) {
            (Some(reduction), ..) => comm.run(&reduction.call(collective, count).between(send, receive)),
            (_, Element::Complex(DataType::F32), Some(Op::Arithmetic(Operation::Product))) => {
                multiply::<f32>(comm, collective, send, receive, count)
            }
            (_, Element::Complex(DataType::F64), Some(Op::Arithmetic(Operation::Product))) => {
                multiply::<f64>(comm, collective, send, receive, count)
            }
            _ => Err(refuse("the operation is none that JAX uses on that datatype")),
        }
    }
}

/// Tutti has no kernel for the product of complex numbers, so each rank collects its factors and multiplies in rank order.
unsafe fn multiply<T>(
    comm: &Communicator,
    collective: Collective,
    send: *const u8,
    receive: *mut u8,
    count: usize,
) -> Result<()>
where
    T: Copy + Default + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    let mut factors = vec![[T::default(); 2]; count * comm.size()];
    let collect = if collective == Collective::Allreduce { Collective::Allgather } else { Collective::Alltoall };
    let call = Call::new(collect, DataType::U8, Operation::Sum, count * size_of::<[T; 2]>());
    // SAFETY: see the module; the vector has a block for each rank.
    unsafe { comm.run(&call.between(send, factors.as_mut_ptr().cast())) }?;
    for index in 0..count {
        let others = factors[index..].iter().step_by(count).skip(1);
        let product = others.fold(factors[index], |[a, b], &[c, d]| [a * c - b * d, a * d + b * c]);
        // SAFETY: the output has `count` elements.
        unsafe { receive.cast::<[T; 2]>().add(index).write_unaligned(product) };
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Allreduce(
    send: *const u8,
    receive: *mut u8,
    count: c_int,
    datatype: usize,
    op: usize,
    comm: usize,
) -> c_int {
    // SAFETY: see the module.
    code_of("Allreduce", || unsafe {
        reduce(&communicator(comm)?, Collective::Allreduce, send, receive, natural("count", count)?, datatype, op)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Reduce_scatter(
    send: *const u8,
    receive: *mut u8,
    counts: *const c_int,
    datatype: usize,
    op: usize,
    comm: usize,
) -> c_int {
    // SAFETY: see the module.
    code_of("Reduce_scatter", || unsafe {
        let comm = communicator(comm)?;
        let counts = std::slice::from_raw_parts(counts, comm.size());
        if counts.iter().any(|&count| count != counts[0]) {
            return Err(refuse("counts that differ are not supported"));
        }
        reduce(&comm, Collective::ReduceScatter, send, receive, natural("count", counts[0])?, datatype, op)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Allgather(
    send: *const u8,
    sent: c_int,
    send_type: usize,
    receive: *mut u8,
    count: c_int,
    datatype: usize,
    comm: usize,
) -> c_int {
    code_of("Allgather", || {
        let send = input(send)?;
        let block = bytes(sent, send_type)?;
        if block != bytes(count, datatype)? {
            return Err(refuse("the blocks that are sent and received differ in length"));
        }
        let call = Call::new(Collective::Allgather, DataType::U8, Operation::Sum, block);
        // SAFETY: see the module.
        let comm = unsafe { communicator(comm) }?;
        prepare_output(receive, block * comm.size());
        // SAFETY: as above.
        unsafe { comm.run(&call.between(send, receive)) }
    })
}

fn send_of(buffer: *const u8, count: c_int, datatype: usize, to: c_int, tag: c_int) -> Result<Work> {
    let (to, tag) = (natural("destination", to)?, natural("tag", tag)? as u32);
    Ok(Work::Send(Outgoing::new(buffer, bytes(count, datatype)?, DataType::U8, to, tag)))
}

/// XLA always knows a message's length, so any other is a mismatch.
fn receive_of(buffer: *mut u8, count: c_int, datatype: usize, from: c_int, tag: c_int) -> Result<Work> {
    let (from, tag) = (natural("source", from)?, natural("tag", tag)? as u32);
    let bytes = bytes(count, datatype)?;
    prepare_output(buffer, bytes);
    Ok(Work::Receive(Incoming::exactly(buffer, bytes, DataType::U8, from, tag)))
}

/// XLA frees its buffers after an error, so no other message may then be left under way.
fn failing_all<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| comm.fail(error))
}

fn no_status(status: usize) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(refuse("only MPI_STATUS_IGNORE is supported")) }
}

/// What a request's handle points to.
struct Started(Communicator, Request);

unsafe fn start(comm: usize, work: Result<Work>, request: *mut *mut Started) -> Result<()> {
    // SAFETY: see the module.
    unsafe {
        let comm = communicator(comm)?;
        let started = failing_all(&comm, work.and_then(|work| comm.start(work, Drive::Caller)))?;
        request.write(Box::into_raw(Box::new(Started(comm, started))));
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Isend(
    buffer: *const u8,
    count: c_int,
    datatype: usize,
    to: c_int,
    tag: c_int,
    comm: usize,
    request: *mut *mut Started,
) -> c_int {
    // SAFETY: see the module.
    code_of("Isend", || unsafe { start(comm, send_of(buffer, count, datatype, to, tag), request) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Irecv(
    buffer: *mut u8,
    count: c_int,
    datatype: usize,
    from: c_int,
    tag: c_int,
    comm: usize,
    request: *mut *mut Started,
) -> c_int {
    // SAFETY: see the module.
    code_of("Irecv", || unsafe { start(comm, receive_of(buffer, count, datatype, from, tag), request) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Wait(request: *mut *mut Started, status: usize) -> c_int {
    code_of("Wait", || {
        no_status(status)?;
        // SAFETY: the caller gives a handle, which is null or a box from `start`.
        let started = unsafe {
            std::ptr::NonNull::new(request.replace(std::ptr::null_mut())).map(|it| Box::from_raw(it.as_ptr()))
        };
        started.map_or(Ok(()), |started| failing_all(&started.0, started.1.wait().map(drop)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Sendrecv(
    send: *const u8,
    sent: c_int,
    send_type: usize,
    to: c_int,
    send_tag: c_int,
    receive: *mut u8,
    count: c_int,
    datatype: usize,
    from: c_int,
    tag: c_int,
    comm: usize,
    status: usize,
) -> c_int {
    // SAFETY: see the module.
    code_of("Sendrecv", || unsafe {
        no_status(status)?;
        let comm = communicator(comm)?;
        let both = [receive_of(receive, count, datatype, from, tag)?, send_of(send, sent, send_type, to, send_tag)?];
        let requests = both.map(|work| comm.start(work, Drive::Caller));
        failing_all(&comm, requests.into_iter().try_for_each(|request| request?.wait().map(drop)))
    })
}
