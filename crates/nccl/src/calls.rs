//! Collectives, sends and receives.

use std::ffi::{c_int, c_void};
use std::ptr;

use tutti_core::{Call, Collective, Incoming, Outgoing, Work};

use crate::config::{CallConfig, launch_event};
use crate::gpu::{self, Place};
use crate::group;
use crate::handle::Handle;
use crate::operations::{data_type, operation};
use crate::registered::Factor;
use crate::result::{Code, Result, export, natural, required};
use crate::task::{Queueing, Task};

/// `ncclSum`, which also stands for no operation.
const SUM: c_int = 0;

/// A collective's input, output, count, type, operation and root.
type Arguments = (*const u8, *mut u8, usize, c_int, c_int, c_int);

/// Defines a collective from its parameters before `comm`, and their [`Arguments`]; and its twin that takes options.
/// Each gets its own closure, so that all up to the runtime's entry is inlined into the exported function.
macro_rules! collectives {
    ($($name:ident $twin:ident($($parameter:ident: $type:ty),+) = $collective:ident $arguments:tt;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type,)+ comm: Option<Handle>, stream: *mut c_void) -> Code {
            // SAFETY: the C caller vouches for the buffers, and uses the communicator from one thread at a time.
            export(move || unsafe { collective(Collective::$collective, $arguments, comm, stream) })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $twin(
            $($parameter: $type,)+ comm: Option<Handle>, stream: *mut c_void, config: *const CallConfig,
        ) -> Code {
            // SAFETY: the C caller vouches for the options too.
            export(|| unsafe { any_collective(Collective::$collective, $arguments, comm, stream, config) })
        }
    )+};
}

collectives! {
    ncclAllReduce ncclAllReduceConfig(send: *const u8, receive: *mut u8, count: usize, datatype: c_int, op: c_int) =
        Allreduce(send, receive, count, datatype, op, 0);
    ncclReduce ncclReduceConfig(
        send: *const u8, receive: *mut u8, count: usize, datatype: c_int, op: c_int, root: c_int
    ) = Reduce(send, receive, count, datatype, op, root);
    ncclBroadcast ncclBroadcastConfig(send: *const u8, receive: *mut u8, count: usize, datatype: c_int, root: c_int) =
        Broadcast(send, receive, count, datatype, SUM, root);
    ncclAllGather ncclAllGatherConfig(send: *const u8, receive: *mut u8, count: usize, datatype: c_int) =
        Allgather(send, receive, count, datatype, SUM, 0);
    ncclReduceScatter ncclReduceScatterConfig(
        send: *const u8, receive: *mut u8, count: usize, datatype: c_int, op: c_int
    ) = ReduceScatter(send, receive, count, datatype, op, 0);
    ncclAlltoAll ncclAlltoAllConfig(send: *const u8, receive: *mut u8, count: usize, datatype: c_int) =
        Alltoall(send, receive, count, datatype, SUM, 0);
    ncclGather ncclGatherConfig(send: *const u8, receive: *mut u8, count: usize, datatype: c_int, root: c_int) =
        Gather(send, receive, count, datatype, SUM, root);
    ncclScatter ncclScatterConfig(send: *const u8, receive: *mut u8, count: usize, datatype: c_int, root: c_int) =
        Scatter(send, receive, count, datatype, SUM, root);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    buffer: *mut u8,
    count: usize,
    datatype: c_int,
    root: c_int,
    comm: Option<Handle>,
    stream: *mut c_void,
) -> Code {
    // SAFETY: as for the other collectives.
    export(move || unsafe {
        collective(Collective::Broadcast, (buffer, buffer, count, datatype, SUM, root), comm, stream)
    })
}

/// # Safety
/// As [`Handle::run`], and `stream` is one if the buffers are CUDA's.
#[inline(always)]
unsafe fn collective(
    collective: Collective,
    arguments: Arguments,
    comm: Option<Handle>,
    stream: *mut c_void,
) -> Result<()> {
    // SAFETY: passed on to the caller. Without CUDA all memory is ordinary, so a factor has been read.
    unsafe {
        if group::is_open() || gpu::is_cuda_started() {
            return any_collective(collective, arguments, comm, stream, ptr::null());
        }
        required(comm, "comm")?.run(&describe(collective, arguments, comm)?.0)
    }
}

/// # Safety
/// As [`collective`] and [`launch_event`].
#[inline(never)]
unsafe fn any_collective(
    collective: Collective,
    arguments: Arguments,
    comm: Option<Handle>,
    stream: *mut c_void,
    config: *const CallConfig,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    let task = unsafe { launch_event(config) }.and_then(|event| {
        let (call, factor) = describe(collective, arguments, comm)?;
        Task::new(comm, Work::Collective(call), Queueing { stream, event, factor })
    });
    match task {
        Ok(Task { comm, work: Work::Collective(call), place: Place::Host, .. }) if !group::is_open() => {
            // SAFETY: passed on to the caller.
            unsafe { comm.communicator()?.run(&call) }
        }
        task => submit(task),
    }
}

/// The call, and the address of its factor if that is yet to be read.
#[inline(always)]
fn describe(collective: Collective, arguments: Arguments, comm: Option<Handle>) -> Result<(Call, Option<usize>)> {
    let (input, output, count, datatype, op, root) = arguments;
    let data_type = data_type(datatype)?;
    let root = natural(root, "root")?;
    let (operation, scale, factor) = match operation(op, data_type, comm)? {
        (operation, Factor::Bits(bits)) => (operation, bits, None),
        (operation, Factor::At(address)) => (operation, 0, Some(address)),
    };
    let call = Call { scale, root, ..Call::new(collective, data_type, operation, count) };
    Ok((call.between(input, output), factor))
}

fn submit(task: Result<Task>) -> Result<()> {
    group::submit(|group| task.map(|task| group.tasks.push(task))).map(drop)
}

fn message(comm: Option<Handle>, stream: *mut c_void, work: impl FnOnce() -> Result<Work>) -> Code {
    let queueing = Queueing { stream, event: ptr::null_mut(), factor: None };
    export(|| submit(work().and_then(|work| Task::new(comm, work, queueing))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSend(
    data: *const u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: Option<Handle>,
    stream: *mut c_void,
) -> Code {
    message(comm, stream, || {
        Ok(Work::Send(Outgoing::new(data, count, data_type(datatype)?, natural(peer, "peer")?, 0)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRecv(
    data: *mut u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: Option<Handle>,
    stream: *mut c_void,
) -> Code {
    message(comm, stream, || {
        Ok(Work::Receive(Incoming::exactly(data, count, data_type(datatype)?, natural(peer, "peer")?, 0)))
    })
}
