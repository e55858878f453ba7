//! What a program may ask about the library and a communicator.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use crate::VERSION;
use crate::config::Head;
use crate::handle::Handle;
use crate::result::{Code, Out, Result, answer, export, invalid, report, required};

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<'_, c_int>) -> Code {
    answer(version, "version", || Ok(VERSION))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: Option<Handle>, count: Out<'_, c_int>) -> Code {
    answer(count, "count", || Ok(world(comm)?.ranks))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: Option<Handle>, rank: Out<'_, c_int>) -> Code {
    answer(rank, "rank", || Ok(world(comm)?.rank))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: Option<Handle>, device: Out<'_, c_int>) -> Code {
    answer(device, "device", || Ok(Handle::share(comm)?.device() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommMemStats(comm: Option<Handle>, stat: c_int, value: Out<'_, u64>) -> Code {
    answer(value, "value", || match (Handle::share(comm)?, stat) {
        (comm, 1) => Ok(comm.suspended.load(Ordering::Relaxed).into()),
        (_, 0) => Ok(0),
        (comm, 2 | 3) => Ok(comm.with_gpu().map_or(0, |it| it.gpu_memory() as u64)),
        _ => Err(invalid(format_args!("stat is {stat}, which is no ncclCommMemStat_t"))),
    })
}

/// The start of `ncclCommProperties_t`. The rest describes the device-side API, for which zeros mean that it is absent.
#[repr(C)]
struct Properties {
    head: Head,
    rank: c_int,
    ranks: c_int,
    cuda_device: c_int,
    nvml_device: c_int,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommQueryProperties(comm: Option<Handle>, properties: Option<NonNull<Properties>>) -> Code {
    export(|| {
        let Team { ranks, rank, .. } = world(comm)?;
        let properties = required(properties, "props")?;
        // SAFETY: the C caller vouches for as many bytes as the head says, which are at least those of `Properties`.
        unsafe {
            let head = properties.cast::<Head>().read();
            head.check::<Properties>("NCCL_COMM_PROPERTIES_INITIALIZER")?;
            properties.cast::<u8>().write_bytes(0, head.size);
            properties.write(Properties {
                head,
                rank,
                ranks,
                cuda_device: Handle::share(comm)?.device() as c_int,
                nvml_device: -1,
            });
        }
        Ok(())
    })
}

/// `ncclTeam_t`: evenly spaced ranks, and the caller's place among them.
#[derive(Default)]
#[repr(C)]
struct Team {
    ranks: c_int,
    rank: c_int,
    stride: c_int,
}

fn world(comm: Option<Handle>) -> Result<Team> {
    let comm = Handle::share(comm)?;
    comm.communicator().map(|it| Team { ranks: it.size() as c_int, rank: it.rank() as c_int, stride: 1 })
}

/// The ranks whose memory a program's kernels can reach, which is only their own.
fn alone(comm: Option<Handle>) -> Result<Team> {
    world(comm).map(|_| Team { ranks: 1, rank: 0, stride: 1 })
}

/// These have no result code, so a failure gives an empty team.
macro_rules! teams {
    ($($name:ident = $team:ident;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(comm: Option<Handle>) -> Team {
            $team(comm).inspect_err(|error| _ = report(error)).unwrap_or_default()
        }
    )+};
}

teams! {
    ncclTeamWorld = world;
    ncclTeamRail = world;
    ncclTeamLsa = alone;
    ncclTeamCft = alone;
    ncclTeamCftMultimem = alone;
}

/// The number in `wanted` of the one that has `rank` in `team`.
fn translate(wanted: Team, team: Team, rank: c_int) -> c_int {
    if wanted.ranks == 0 {
        -1
    } else {
        wanted.rank.wrapping_add(rank.wrapping_sub(team.rank).wrapping_mul(team.stride))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToWorld(comm: Option<Handle>, team: Team, rank: c_int) -> c_int {
    translate(ncclTeamWorld(comm), team, rank)
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToLsa(comm: Option<Handle>, team: Team, rank: c_int) -> c_int {
    translate(ncclTeamLsa(comm), team, rank)
}
