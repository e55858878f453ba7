//! Making communicators from an id.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use tutti_core::{Communicator, Settings, UniqueId};

use crate::config::{Config, Options};
use crate::handle::{Comm, Handle};
use crate::result::{Code, Out, Progress, Result, answer, export, invalid, natural, positive, required};
use crate::setup::Setup;
use crate::{comm_id, environment, gpu, group};

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

/// Where a new communicator's handle goes.
pub type Slot = MaybeUninit<Option<Handle>>;

/// Makes one communicator for each slot, now or at the end of the group. After a failure the slots are null, and so
/// they are unless `wanted`: a rank without a colour takes part in a split, but gets no handle.
pub fn create(slots: Result<&mut [Slot]>, wanted: bool, plan: impl FnOnce() -> Result<Vec<Setup>>) -> Result<Progress> {
    let mut handles = Vec::new();
    let progress = group::submit(|group| {
        let slots = slots?;
        slots.fill(MaybeUninit::new(None));
        let setups = plan()?;
        handles.extend(slots.iter_mut().zip(setups.iter().map(|setup| Arc::clone(&setup.comm))).filter(|_| wanted));
        group.setups.extend(setups);
        Ok(())
    })?;
    for (slot, comm) in handles {
        slot.write(Handle::new(comm));
    }
    Ok(progress)
}

fn joining(comm: Arc<Comm>, id: UniqueId, rank: usize, size: usize, settings: Settings) -> Setup {
    Setup { comm, parent: None, rendezvous: Box::new(move || Communicator::join(&id, rank, size, &settings).map(Some)) }
}

pub fn init(slot: Result<&mut Slot>, nranks: c_int, id: Result<Id>, rank: c_int, config: Option<Config>) -> Code {
    let plan = || {
        let comm = Comm::new(gpu::current()?, Options::default().with(config)?);
        let size = natural(nranks, "nranks")?;
        let rank = natural(rank, "rank")?;
        if rank >= size {
            return Err(invalid(format_args!("rank is {rank}, but must be below nranks, which is {size}")));
        }
        let Id(id) = id?;
        let settings = environment::settings()?;
        Ok(vec![match comm_id::serial(&id) {
            Some(serial) => {
                let rendezvous = Box::new(move || comm_id::join(serial, rank, size, &settings).map(Some));
                Setup { comm, parent: None, rendezvous }
            }
            None => joining(comm, UniqueId::from_bytes(id)?, rank, size, settings),
        }])
    };
    export(|| create(slot.map(slice::from_mut), true, plan))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<'_, Id>) -> Code {
    answer(id, "uniqueId", || {
        let settings = environment::settings()?;
        match comm_id::address() {
            Some(_) => comm_id::generate().map(Id),
            None => Ok(Id(UniqueId::generate_for_any_program(&settings)?.to_bytes())),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(comm: Option<&mut Slot>, nranks: c_int, id: Id, rank: c_int) -> Code {
    init(required(comm, "comm"), nranks, Ok(id), rank, None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    comm: Option<&mut Slot>,
    nranks: c_int,
    id: Id,
    rank: c_int,
    config: Option<Config>,
) -> Code {
    init(required(comm, "comm"), nranks, Ok(id), rank, config)
}

/// All ranks pass the same ids, and meet at the first.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: Option<&mut Slot>,
    nranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: Option<NonNull<Id>>,
    config: Option<Config>,
) -> Code {
    let id = positive(id_count, "nId").and_then(|count| {
        // SAFETY: the C caller vouches for that many ids.
        let ids = unsafe { slice::from_raw_parts(required(ids, "commIds")?.as_ptr(), count) };
        ids[1..].iter().flat_map(|id| UniqueId::from_bytes(id.0)).for_each(|unused| unused.discard());
        Ok(ids[0])
    });
    init(required(comm, "comm"), nranks, id, rank, config)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(comms: Option<NonNull<Slot>>, ndev: c_int, devlist: *const c_int) -> Code {
    export(|| {
        let slots = positive(ndev, "ndev").and_then(|size| {
            // SAFETY: `comms` has room for `ndev` handles.
            Ok(unsafe { slice::from_raw_parts_mut(required(comms, "comms")?.as_ptr(), size) })
        });
        create(slots, true, || {
            let settings = environment::settings()?;
            let id = UniqueId::generate_local(&settings)?;
            let plan = |rank: c_int| {
                // SAFETY: `devlist`, if given, has `ndev` entries.
                let device = if devlist.is_null() { rank } else { unsafe { devlist.add(rank as usize).read() } };
                let device = natural(device, "an entry of devlist")?;
                Ok(joining(
                    Comm::new(Some(device), Options::default()),
                    id,
                    rank as usize,
                    ndev as usize,
                    settings.clone(),
                ))
            };
            (0..ndev).map(plan).collect()
        })
    })
}
