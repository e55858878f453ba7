//! The job, and the communicators that XLA splits from it.

use std::ffi::{c_char, c_int};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Mutex;

use tutti_core::{Call, Collective, Communicator, DataType, Error, ErrorKind, Operation, Result};
use tutti_sys::thread::unpoisoned;

use super::constants::{COMM_WORLD, THREAD_MULTIPLE};
use super::errors::code_of;

/// Room for an address and a port as text.
const ADDRESS_BYTES: usize = 64;

static WORLD: Mutex<Option<Result<Communicator>>> = Mutex::new(None);

/// What any other handle points to. XLA ignores the code of `MPI_Comm_split`, so the first collective reports its error.
type Split = Result<Communicator>;

fn join() -> Result<Communicator> {
    let mut world = unpoisoned(WORLD.lock());
    world.get_or_insert_with(|| Communicator::from_env(&crate::load_settings()?)).clone()
}

/// # Safety
/// The handle must be null, the world's, or one from a split that has not been freed.
pub unsafe fn communicator(handle: usize) -> Result<Communicator> {
    match handle {
        0 => Err(Error::argument("the communicator is null".into())),
        COMM_WORLD => unpoisoned(WORLD.lock()).clone().unwrap_or_else(|| Err(Error::closed())),
        // SAFETY: passed on from the caller.
        _ => unsafe { &*(handle as *const Split) }.clone(),
    }
}

/// XLA's key is a device's rank in its group. So the keys show whether JAX's job is the one that Tutti has joined.
fn split(parent: &Communicator, color: c_int, key: c_int) -> Split {
    let refuse = |cause: &str| Err(Error::new(ErrorKind::Usage, cause));
    if parent.size() == 1 && crate::load_settings()?.world_size != Some(1) {
        return refuse("Tutti finds no other process; start JAX's with `tutti run`, `mpirun` or `srun`");
    }
    let Some(comm) = parent.split(color.try_into().ok(), key.into())? else { return refuse("the group is empty") };
    let mut is_misplaced = [u8::from(comm.rank() != key as usize)];
    // SAFETY: the buffer has the call's size.
    unsafe { comm.run(&Call::allreduce(DataType::U8, Operation::Max, &mut is_misplaced)) }?;
    if is_misplaced != [0] {
        return refuse(
            "XLA's group is not one of Tutti's ranks; each of the launcher's processes needs one CPU device",
        );
    }
    Ok(comm)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Init_thread(_: usize, _: usize, _required: c_int, provided: *mut c_int) -> c_int {
    // SAFETY: the caller gives room for the answer.
    unsafe { provided.write(THREAD_MULTIPLE) };
    code_of("Init_thread", || join().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Finalize() -> c_int {
    unpoisoned(WORLD.lock()).take();
    0
}

/// XLA makes communicators only on the main thread, and any thread may make Tutti's.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Is_thread_main(is_main: *mut c_int) -> c_int {
    // SAFETY: the caller gives room for the answer.
    unsafe { is_main.write(1) };
    0
}

/// XLA ignores the code, so a communicator that has failed answers as if it had one rank.
///
/// # Safety
/// As for [`communicator`], and `answer` must be valid.
unsafe fn ask(comm: usize, answer: *mut c_int, question: fn(&Communicator) -> usize, alone: usize) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe { answer.write(communicator(comm).as_ref().map_or(alone, question) as c_int) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Comm_rank(comm: usize, rank: *mut c_int) -> c_int {
    // SAFETY: these are the function's arguments.
    unsafe { ask(comm, rank, Communicator::rank, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Comm_size(comm: usize, size: *mut c_int) -> c_int {
    // SAFETY: these are the function's arguments.
    unsafe { ask(comm, size, Communicator::size, 1) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Comm_split(comm: usize, color: c_int, key: c_int, new: *mut *mut Split) -> c_int {
    // SAFETY: these are the function's arguments.
    let made = unsafe { communicator(comm) }.and_then(|parent| split(&parent, color, key));
    let code = code_of("Comm_split", || made.clone().map(drop));
    // SAFETY: the caller gives room for the handle.
    unsafe { new.write(Box::into_raw(Box::new(made))) };
    code
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Comm_free(comm: *mut usize) -> c_int {
    // SAFETY: the caller gives a handle, and any but the first two is a box from a split.
    unsafe {
        if let handle @ 2.. = comm.replace(0) {
            drop(Box::from_raw(handle as *mut Split));
        }
    }
    0
}

/// A free port on rank 0, at an address that all ranks reach. It is loopback's if they share a host.
fn coordinator_address(world: &Communicator) -> Result<[u8; ADDRESS_BYTES]> {
    let mut text = String::new();
    if world.rank() == 0 {
        let host = world.address_of(0).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let free = TcpListener::bind((host, 0)).and_then(|listener| listener.local_addr());
        let refused = |cause| Error::new(ErrorKind::System, format!("rank 0 has no port for JAX at {host}: {cause}"));
        text = free.map_err(|cause| world.fail(refused(cause)))?.to_string();
    }
    let mut bytes = std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0));
    let data = bytes.as_mut_ptr();
    // SAFETY: the buffer has the call's size.
    unsafe {
        world.run(&Call::new(Collective::Broadcast, DataType::U8, Operation::Sum, ADDRESS_BYTES).between(data, data))
    }?;
    Ok(bytes)
}

/// For `tutti_ccl.jax`: joins the job, and gives the arguments of `jax.distributed.initialize`.
#[unsafe(no_mangle)]
unsafe extern "C" fn tutti_jax_join(rank: *mut c_int, size: *mut c_int, address: *mut c_char) -> c_int {
    code_of("Init_thread", || {
        let world = join()?;
        let text = coordinator_address(&world)?;
        // SAFETY: the caller gives room for two integers and an address.
        unsafe {
            rank.write(world.rank() as c_int);
            size.write(world.size() as c_int);
            address.copy_from(text.as_ptr().cast(), ADDRESS_BYTES);
        }
        Ok(())
    })
}
