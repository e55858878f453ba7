//! The schedule files that race beside the built-in algorithms. Rank 0 reads them, and the others get their text.

use std::collections::BTreeMap;

use tutti_plan::{Algorithm, Collective, Task};
use tutti_runtime::{Call, Communicator, DataType, Operation};
use tutti_settings::ScheduleFiles;

use crate::Result;
use crate::grid::Point;
use crate::stopwatch::greatest;

/// Reads and proves the files, and checks that each would be timed.
pub fn read_files(
    paths: &[String],
    points: &[Point],
    collectives: &[Collective],
    is_reproducible: bool,
) -> Result<ScheduleFiles> {
    let mut files = ScheduleFiles::default();
    let ranks_of = |point: &Point| point.groups.iter().filter(|&&group| group == point.groups[0]).count();
    for path in paths {
        // Jobs that use the table may start in any folder.
        let whole = std::path::absolute(path)?;
        let algorithm = files.load(whole.to_str().ok_or_else(|| format!("{} is not UTF-8", whole.display()))?)?;
        let Task { collective, ranks, root, .. } = algorithm.proved().expect("a file is proved").task();
        let obstacle = if !collectives.contains(&collective) {
            format!("is for {collective}, which is not among the collectives to tune")
        } else if !points.iter().any(|point| ranks_of(point) == ranks as usize) {
            format!("is for {ranks} ranks, and no communicator of that size is tuned; see -n and --ranks-per-host")
        } else if root != 0 {
            format!("is for root {root}, but the tuner times root 0")
        } else if is_reproducible && !algorithm.keeps_rank_order(collective) {
            "does not fold in rank order, which `reproducible` needs".into()
        } else {
            continue;
        };
        return Err(format!("the schedule file {path} {obstacle}").into());
    }
    Ok(files)
}

/// The algorithms of rank 0's `files`. All ranks of `world` must call it, the others with no files.
pub fn share_files(world: &Communicator, files: ScheduleFiles) -> Result<Vec<Algorithm>> {
    let mut own = files.into_sources().into_iter();
    let [count] = greatest(world, [own.len() as u64])?;
    let mut sources = BTreeMap::new();
    for _ in 0..count {
        let (path, source) = own.next().unwrap_or_default();
        sources.insert(broadcast(world, path)?, broadcast(world, source)?);
    }
    let paths = Vec::from_iter(sources.keys().cloned());
    let mut files = ScheduleFiles::received(sources);
    Ok(paths.iter().map(|path| files.load(path)).collect::<Result<_, _>>()?)
}

fn broadcast(world: &Communicator, text: String) -> Result<String> {
    let mut bytes = text.into_bytes();
    let [len] = greatest(world, [bytes.len() as u64])?;
    bytes.resize(len as usize, 0);
    let data = bytes.as_mut_ptr();
    let call = Call::new(Collective::Broadcast, DataType::U8, Operation::Sum, bytes.len()).between(data, data);
    // SAFETY: the buffer has that many bytes, and outlives the call.
    unsafe { world.run(&call) }?;
    Ok(String::from_utf8(bytes)?)
}
