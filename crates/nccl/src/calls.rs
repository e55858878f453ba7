//! Collectives, sends and receives.

use std::ffi::{c_int, c_void};

use tutti_runtime::{Call, Collective, Incoming, Outgoing, Work};

use crate::config::{CallConfig, launch_event};
use crate::group;
use crate::handle::Handle;
use crate::launch::Task;
use crate::operations::{data_type, operation};
use crate::result::{Code, Result, export, natural, required};

/// `ncclSum`, which also stands for no operation.
const SUM: c_int = 0;

/// A collective's input, output, count, type, operation and root.
type Meaning = (*const u8, *mut u8, usize, c_int, c_int, c_int);

/// Defines a collective from its parameters before `comm`, and their [`Meaning`]; and its twin that takes options.
/// Each gets its own closure, so that all up to the runtime's entry is inlined into the exported function.
macro_rules! collectives {
    ($($name:ident $twin:ident($($parameter:ident: $type:ty),+) = $collective:ident $meaning:tt;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type,)+ comm: Option<Handle>, _stream: *mut c_void) -> Code {
            // SAFETY: the C caller vouches for the buffers, and uses the communicator from one thread at a time.
            export(move || unsafe { collective(Collective::$collective, $meaning, comm) })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $twin(
            $($parameter: $type,)+ comm: Option<Handle>, _stream: *mut c_void, config: *const CallConfig,
        ) -> Code {
            // SAFETY: the C caller vouches for the options.
            let call = || unsafe { launch_event(config) }.and_then(|_| describe(Collective::$collective, $meaning, comm));
            export(|| submit(comm, call().map(Work::Collective)))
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
    _stream: *mut c_void,
) -> Code {
    // SAFETY: as for the other collectives.
    export(move || unsafe { collective(Collective::Broadcast, (buffer, buffer, count, datatype, SUM, root), comm) })
}

/// # Safety
/// As [`Handle::run`].
#[inline(always)]
unsafe fn collective(collective: Collective, meaning: Meaning, comm: Option<Handle>) -> Result<()> {
    if group::is_open() {
        return submit(comm, describe(collective, meaning, comm).map(Work::Collective));
    }
    // SAFETY: passed on to the caller.
    unsafe { required(comm, "comm")?.run(&describe(collective, meaning, comm)?) }
}

#[inline(always)]
fn describe(collective: Collective, meaning: Meaning, comm: Option<Handle>) -> Result<Call> {
    let (input, output, count, datatype, op, root) = meaning;
    let (data_type, root) = (data_type(datatype)?, natural(root, "root")?);
    let (operation, scale) = operation(op, data_type, comm)?;
    Ok(Call { collective, data_type, operation, scale, root, count, input, output, blocks: None })
}

#[inline(never)]
fn submit(comm: Option<Handle>, work: Result<Work>) -> Result<()> {
    let submitted = group::submit(|group| {
        let (comm, work) = (Handle::share(comm)?, work?);
        comm.communicator()?.check(&work)?;
        group.tasks.push(Task { comm, work });
        Ok(())
    });
    submitted.map(drop)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSend(
    data: *const u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: Option<Handle>,
    _stream: *mut c_void,
) -> Code {
    let message = || Ok(Outgoing { data, count, data_type: data_type(datatype)?, to: natural(peer, "peer")?, tag: 0 });
    export(|| submit(comm, message().map(Work::Send)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRecv(
    data: *mut u8,
    count: usize,
    datatype: c_int,
    peer: c_int,
    comm: Option<Handle>,
    _stream: *mut c_void,
) -> Code {
    let message = || {
        let from = Some(natural(peer, "peer")?);
        Ok(Incoming { data, count, data_type: data_type(datatype)?, from, tag: Some(0), exact: true })
    };
    export(|| submit(comm, message().map(Work::Receive)))
}
