//! Making communicators from another: split, shrink and grow.

use std::ffi::c_int;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tutti_core::{Communicator, UniqueId};

use crate::config::Config;
use crate::create::{self, Id, Slot, create};
use crate::environment;
use crate::handle::{Comm, Handle, still_in_progress};
use crate::result::{Code, Out, Result, answer, export, invalid, lock, natural, required};
use crate::setup::{Rendezvous, Setup};

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Makes a child of `comm` by the rendezvous that `plan` gives.
fn derive(
    comm: Option<Handle>,
    slot: Option<&mut Slot>,
    wanted: bool,
    config: Option<Config>,
    plan: impl FnOnce(&Arc<Comm>) -> Result<Rendezvous>,
) -> Code {
    export(|| {
        create(required(slot, "newcomm").map(slice::from_mut), wanted, || {
            let parent = Handle::share(comm)?;
            if parent.is_busy() {
                return Err(still_in_progress());
            }
            let comm = Comm::new(parent.chosen_device(), parent.options.with(config)?);
            Ok(vec![Setup { comm, rendezvous: plan(&parent)?, parent: Some(parent) }])
        })
    })
}

/// Returns a function that gives a usable communicator of all the parent's ranks. If the parent was revoked, that
/// function makes a new one by shrinking.
fn all_ranks(parent: &Comm) -> Result<impl FnOnce() -> Result<Communicator> + use<>> {
    let communicator = parent.communicator()?.clone();
    let revoked = parent.revoked.load(Ordering::Relaxed);
    Ok(move || if revoked { communicator.shrink(&[]) } else { Ok(communicator) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    comm: Option<Handle>,
    color: c_int,
    key: c_int,
    newcomm: Option<&mut Slot>,
    config: Option<Config>,
) -> Code {
    derive(comm, newcomm, color != NO_COLOR, config, |parent| {
        let color = if color == NO_COLOR { None } else { Some(natural(color, "color")? as u32) };
        let all = all_ranks(parent)?;
        Ok(Box::new(move || all()?.split(color, key.into())))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    comm: Option<Handle>,
    excluded: *const c_int,
    count: c_int,
    newcomm: Option<&mut Slot>,
    config: Option<Config>,
    flags: c_int,
) -> Code {
    derive(comm, newcomm, true, config, |parent| {
        let communicator = parent.communicator()?.clone();
        let excluded = match natural(count, "excludeRanksCount")? {
            0 => &[],
            // SAFETY: the C caller vouches for that many ranks.
            count => unsafe {
                slice::from_raw_parts(required(excluded.as_ref(), "excludeRanksList").map(|_| excluded)?, count)
            },
        };
        let others = |&rank: &c_int| match usize::try_from(rank) {
            Ok(rank) if rank < communicator.size() && rank != communicator.rank() => Ok(rank),
            _ => Err(invalid(format_args!("excludeRanksList has rank {rank}, which is not one of the other ranks"))),
        };
        let excluded = excluded.iter().map(others).collect::<Result<Vec<_>>>()?;
        match flags {
            0 => {}
            SHRINK_ABORT => parent.revoke(),
            _ => return Err(invalid(format_args!("shrinkFlags is {flags}, but must be 0 or NCCL_SHRINK_ABORT"))),
        }
        let parent = Arc::clone(parent);
        Ok(Box::new(move || {
            let rest = communicator.shrink(&excluded)?;
            // Programs ask the parent how a shrink went, and must not hear of the failure that it has dealt with.
            if parent.error().is_some() {
                parent.revoke();
            }
            Ok(Some(rest))
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetUniqueId(comm: Option<Handle>, id: Out<'_, Id>) -> Code {
    answer(id, "uniqueId", || {
        let comm = Handle::share(comm)?;
        let id = UniqueId::generate(&environment::settings()?)?;
        let unused = lock(&comm.invitation).replace(id);
        unused.iter().for_each(UniqueId::discard);
        Ok(Id(id.to_bytes()))
    })
}

/// The old ranks learn the id from the one that made it, and then all join as if for the first time.
#[unsafe(no_mangle)]
extern "C" fn ncclCommGrow(
    comm: Option<Handle>,
    nranks: c_int,
    id: Option<&Id>,
    rank: c_int,
    newcomm: Option<&mut Slot>,
    config: Option<Config>,
) -> Code {
    if comm.is_none() {
        return create::init(required(newcomm, "newcomm"), nranks, required(id.copied(), "uniqueId"), rank, config);
    }
    derive(comm, newcomm, true, config, |parent| {
        let size = natural(nranks, "nRanks")?;
        parent.communicator()?.check_growth("nRanks", size)?;
        if rank != -1 {
            return Err(invalid(format_args!("rank is {rank}, but must be -1 on the ranks that have a communicator")));
        }
        let all = all_ranks(parent)?;
        let given = id.map(|id| UniqueId::from_bytes(id.0)).transpose()?.or(lock(&parent.invitation).take());
        Ok(Box::new(move || all()?.grow(size, given).map(Some)))
    })
}
