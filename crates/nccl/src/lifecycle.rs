//! Making, asking about and ending communicators.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use tutti_runtime::{Communicator, Settings, UniqueId};

use crate::group::{self, Item, Meeting};
use crate::handle::{Comm, Handle};
use crate::result::{Code, Result, SUCCESS, export, invalid, natural, report, required};

/// The first release of NCCL with every collective that is offered here.
const VERSION: c_int = 22800;
const NO_COLOR: c_int = -1;

/// A pointer through which a result is returned.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

/// The fields that every version of `ncclConfig_t` starts with. The later ones tune GPUs and networks.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

fn check(config: Option<&Config>) -> Result<()> {
    match config {
        Some(config) if config.magic != 0xcafe_beef || config.size < size_of::<Config>() => {
            Err(invalid(format_args!("config was not initialised with NCCL_CONFIG_INITIALIZER")))
        }
        Some(Config { blocking, .. }) if ![0, 1, c_int::MIN].contains(blocking) => {
            Err(invalid(format_args!("config.blocking is {blocking}, but must be 0 or 1")))
        }
        _ => Ok(()),
    }
}

/// Returns what `value` gives through the argument called `name`.
pub fn answer<T>(out: Out<'_, T>, name: &str, value: impl FnOnce() -> Result<T>) -> Code {
    export(|| {
        required(out, name)?.write(value()?);
        Ok(())
    })
}

/// A communicator about to be made.
struct Planned {
    device: c_int,
    /// Whether the caller gets a handle: a rank without a colour takes part in a split, but gets none.
    wanted: bool,
    meeting: Meeting,
    parent: Option<Arc<Comm>>,
}

fn joining(id: UniqueId, rank: usize, size: usize, device: c_int, settings: Settings) -> Planned {
    Planned {
        device,
        wanted: true,
        parent: None,
        meeting: Box::new(move || Communicator::join(&id, rank, size, &settings).map(Some)),
    }
}

/// Makes one communicator for each slot, now or at the end of the group. After a failure the slots are null.
fn create(
    slots: Result<&mut [MaybeUninit<Option<Handle>>]>,
    plan: impl FnOnce() -> Result<Vec<Planned>>,
) -> Result<()> {
    let slots = match slots {
        Ok(slots) => slots,
        Err(error) => return group::submit(Err::<[Item; 0], _>(error)),
    };
    slots.fill(MaybeUninit::new(None));
    let mut handles = Vec::new();
    let item = |Planned { device, wanted, meeting, parent }| {
        let comm = Comm::new(device);
        handles.push(wanted.then(|| Arc::clone(&comm)));
        Item::Setup(comm, meeting, parent)
    };
    group::submit(plan().map(|planned| planned.into_iter().map(item).collect::<Vec<_>>()))?;
    for (slot, comm) in slots.iter_mut().zip(handles) {
        slot.write(comm.and_then(Handle::new));
    }
    Ok(())
}

fn init(
    comm: Out<'_, Option<Handle>>,
    nranks: c_int,
    id: Result<Id>,
    rank: c_int,
    config: Option<&Config>,
) -> Result<()> {
    create(required(comm, "comm").map(slice::from_mut), || {
        check(config)?;
        let (size, rank) = (natural(nranks, "nranks")?, natural(rank, "rank")?);
        if rank >= size {
            return Err(invalid(format_args!("rank is {rank}, but must be below nranks, which is {size}")));
        }
        Ok(vec![joining(UniqueId::from_bytes(id?.0)?, rank, size, 0, Settings::load()?)])
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<'_, c_int>) -> Code {
    answer(version, "version", || Ok(VERSION))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<'_, Id>) -> Code {
    answer(id, "uniqueId", || Ok(Id(UniqueId::generate(&Settings::load()?)?.to_bytes())))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(comm: Out<'_, Option<Handle>>, nranks: c_int, id: Id, rank: c_int) -> Code {
    export(|| init(comm, nranks, Ok(id), rank, None))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    comm: Out<'_, Option<Handle>>,
    nranks: c_int,
    id: Id,
    rank: c_int,
    config: Option<&Config>,
) -> Code {
    export(|| init(comm, nranks, Ok(id), rank, config))
}

/// All ranks pass the same ids, and meet at the first.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: Out<'_, Option<Handle>>,
    nranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: Option<NonNull<Id>>,
    config: Option<&Config>,
) -> Code {
    export(|| {
        let id = positive(id_count, "nId").and_then(|count| {
            // SAFETY: the C caller vouches for that many ids.
            let ids = unsafe { slice::from_raw_parts(required(ids, "commIds")?.as_ptr(), count) };
            ids[1..].iter().flat_map(|id| UniqueId::from_bytes(id.0)).for_each(|unused| unused.discard());
            Ok(ids[0])
        });
        init(comm, nranks, id, rank, config)
    })
}

fn positive(value: c_int, name: &str) -> Result<usize> {
    if value < 1 {
        return Err(invalid(format_args!("{name} is {value}, but must be at least 1")));
    }
    natural(value, name)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    comms: *mut MaybeUninit<Option<Handle>>,
    ndev: c_int,
    devlist: *const c_int,
) -> Code {
    export(|| {
        let slots = positive(ndev, "ndev").and_then(|size| {
            let first = required(std::ptr::NonNull::new(comms), "comms")?;
            // SAFETY: `comms` has room for `ndev` handles.
            Ok(unsafe { slice::from_raw_parts_mut(first.as_ptr(), size) })
        });
        create(slots, || {
            let (id, settings) = (UniqueId::generate_local()?, Settings::load()?);
            let plan = |rank: c_int| {
                // SAFETY: `devlist`, if given, has `ndev` entries.
                let device = if devlist.is_null() { rank } else { unsafe { devlist.add(rank as usize).read() } };
                natural(device, "an entry of devlist")?;
                Ok(joining(id, rank as usize, ndev as usize, device, settings.clone()))
            };
            (0..ndev).map(plan).collect()
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    comm: Option<Handle>,
    color: c_int,
    key: c_int,
    newcomm: Out<'_, Option<Handle>>,
    config: Option<&Config>,
) -> Code {
    export(|| {
        create(required(newcomm, "newcomm").map(slice::from_mut), || {
            check(config)?;
            let comm = Handle::share(comm)?;
            let parent = comm.communicator()?.clone();
            let color = if color == NO_COLOR { None } else { Some(natural(color, "color")? as u32) };
            let meeting = Box::new(move || parent.split(color, key.into()));
            Ok(vec![Planned { device: comm.device, wanted: color.is_some(), meeting, parent: Some(comm) }])
        })
    })
}

/// Every call was complete when it returned, so there is nothing to flush.
#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: Option<Handle>) -> Code {
    export(|| Handle::share(comm)?.communicator().map(drop))
}

/// As in NCCL, and like `free`, it accepts null: a split can return that.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Option<Handle>) -> Code {
    export(|| {
        if let Some(handle) = comm {
            // SAFETY: the caller is done with the handle.
            unsafe { handle.release() };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Option<Handle>) -> Code {
    export(|| {
        let Some(handle) = comm else { return Ok(()) };
        if let Ok(communicator) = Handle::share(comm)?.communicator() {
            communicator.abort();
        }
        // SAFETY: the caller is done with the handle.
        unsafe { handle.release() };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: Option<Handle>, count: Out<'_, c_int>) -> Code {
    answer(count, "count", || Ok(Handle::share(comm)?.communicator()?.size() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: Option<Handle>, rank: Out<'_, c_int>) -> Code {
    answer(rank, "rank", || Ok(Handle::share(comm)?.communicator()?.rank() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: Option<Handle>, device: Out<'_, c_int>) -> Code {
    answer(device, "device", || Ok(Handle::share(comm)?.device))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Option<Handle>, error: Out<'_, Code>) -> Code {
    answer(error, "asyncError", || Ok(Handle::share(comm)?.error().as_ref().map_or(SUCCESS, report)))
}
