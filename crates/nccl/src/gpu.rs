//! Which calls go to the GPU: those whose buffers are CUDA's.

use tutti_core::Work;
use tutti_core::cuda_error;
use tutti_cuda::{Current, MemoryKind};
use tutti_plan::{BufferExtent, Task};

use crate::handle::Comm;
use crate::result::{Result, invalid};

/// The calling thread's GPU, if it has chosen one.
pub fn current() -> Result<Option<usize>> {
    Current::get().map(Current::ordinal).map_err(cuda_error)
}

/// Whether any memory could be other than ordinary host memory. If CUDA fails to say, it could.
#[inline(always)]
pub fn is_cuda_started() -> bool {
    !matches!(Current::get(), Ok(Current::Unused))
}

pub fn memory_kind(pointer: *const u8) -> Result<MemoryKind> {
    MemoryKind::of(pointer).map_err(cuda_error)
}

/// Where a call's buffers are.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// It has no elements, and so goes wherever the communicator's other ranks would take theirs.
    Nowhere,
    Host,
    /// Memory that streams order, with its GPU if it belongs to one.
    Cuda(Option<usize>),
}

/// Looks at the buffers that this rank uses; the others may be anything.
pub fn place(comm: &Comm, work: &Work) -> Result<Place> {
    let (count, buffers) = match work {
        Work::Send(message) => (message.count, [Some(message.data), None]),
        Work::Receive(message) => (message.count, [Some(message.data.cast_const()), None]),
        Work::Collective(call) => {
            let communicator = comm.communicator()?;
            let ranks = communicator.size() as u32;
            let rank = communicator.rank() as u32;
            let task = Task { collective: call.collective, ranks, rank, root: call.root as u32 };
            let used = |holding, buffer| (holding != BufferExtent::Nothing).then_some(buffer);
            (call.count, [used(task.input(), call.input), used(task.output(), call.output.cast_const())])
        }
    };
    let mut place = Place::Nowhere;
    for buffer in buffers.into_iter().flatten().filter(|buffer| count > 0 && !buffer.is_null()) {
        place = match (place, memory_kind(buffer)?) {
            (Place::Nowhere | Place::Host, MemoryKind::Pageable) => Place::Host,
            (Place::Host, _) | (Place::Cuda(_), MemoryKind::Pageable) => {
                return Err(invalid(format_args!(
                    "one of sendbuff and recvbuff is ordinary host memory, but the other is CUDA's"
                )));
            }
            (_, MemoryKind::Device(ordinal)) => match comm.chosen_device() {
                Some(own) if own != ordinal => {
                    return Err(invalid(format_args!("a buffer is on GPU {ordinal}, but comm is on GPU {own}")));
                }
                _ => Place::Cuda(Some(ordinal)),
            },
            (Place::Nowhere, _) => Place::Cuda(None),
            (known, _) => known,
        };
    }
    Ok(place)
}
