//! Finds this user's processes on this host, and through them the rest of their jobs.
//!
//! All goes through the processes' arenas, which only their own user can open.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tutti_sys::error::{Context, Result};
use tutti_sys::limits::ARENA_BYTES;
use tutti_transport::shm::arena::{Arena, LAYOUT};

use crate::health::process_block::{ProcessBlock, Request};
use crate::health::report::ProcessReport;
use crate::inspector::Survey;

/// How long a process gets for a survey, and how much longer for each rank that is missing here.
const SURVEY_TIME: Duration = Duration::from_secs(4);
const SURVEY_TIME_A_RANK: Duration = Duration::from_millis(1);
/// How long the processes get to take their stacks, and how often that is waited for.
const STACKS_TIME: Duration = Duration::from_millis(300);
const STACKS_ROUNDS: usize = 5;

/// This user's processes on this host that are in a communicator of several ranks.
pub struct LocalProcesses {
    /// Their reports, with the process ids by which this process knows them.
    pub reports: Vec<ProcessReport>,
    /// The ids of those that run another version of Tutti, and so have no report.
    pub unreadable: Vec<u32>,
}

/// The arena of the process `pid`, if it is this user's and has one.
fn arena_file(pid: u32) -> Option<File> {
    let folder = Path::new("/proc").join(pid.to_string());
    if folder.metadata().ok()?.uid() != rustix::process::geteuid().as_raw() {
        return None;
    }
    let mut files = folder.join("fd").read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    let arena = files.find(|path| path.read_link().is_ok_and(|name| name.as_os_str() == "/memfd:tutti (deleted)"))?;
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(arena).ok()
}

/// Nothing if the arena is of another version.
fn map(file: &File) -> Option<Arena> {
    file.metadata().ok().filter(|metadata| metadata.len() == ARENA_BYTES as u64)?;
    Arena::map(file).ok().filter(|arena| arena.header().layout.load(Ordering::Relaxed) == LAYOUT)
}

fn read(arena: &Arena, pid: u32, with_stacks: bool) -> ProcessReport {
    let mut report = ProcessReport::read(arena, pid, with_stacks);
    report.identity.pid = pid;
    report
}

/// Reads the processes' memory, so they are not disturbed, and stopped ones are seen too.
pub fn local_processes() -> Result<LocalProcesses> {
    let folders = std::fs::read_dir("/proc").to("list the processes in /proc")?;
    let pids = folders.filter_map(|folder| folder.ok()?.file_name().to_str()?.parse().ok());
    let mut found = LocalProcesses { reports: Vec::new(), unreadable: Vec::new() };
    let mut seen = HashSet::new();
    for (pid, file) in pids.filter_map(|pid| Some((pid, arena_file(pid)?))) {
        if file.metadata().is_ok_and(|metadata| seen.insert(metadata.ino())) {
            match map(&file) {
                Some(arena) => found.reports.push(read(&arena, pid, false)),
                None => found.unreadable.push(pid),
            }
        }
    }
    Ok(found)
}

/// The reports of all processes in the jobs of these `local` ones, on any host. Those that do not answer are left out.
pub fn whole_jobs(local: Vec<ProcessReport>, with_stacks: bool) -> Vec<ProcessReport> {
    if !with_stacks {
        return with_other_hosts(local, false);
    }
    let pids = Vec::from_iter(local.iter().map(|it| it.identity.pid));
    let look = || {
        let local = pids.iter().filter_map(|&pid| Some(read(&map(&arena_file(pid)?)?, pid, true)));
        with_other_hosts(local.collect(), true)
    };
    // The first look asks for the stacks.
    let mut reports = look();
    let lacks_stacks =
        |it: &ProcessReport| it.identity.has_stacks && it.stacks.is_none() && !it.is_stopped && !it.has_died;
    for _ in 0..STACKS_ROUNDS {
        if !reports.iter().any(lacks_stacks) {
            break;
        }
        std::thread::sleep(STACKS_TIME);
        reports = look();
    }
    reports
}

fn with_other_hosts(mut reports: Vec<ProcessReport>, with_stacks: bool) -> Vec<ProcessReport> {
    let mut known = HashSet::<u64>::from_iter(reports.iter().map(|it| it.id));
    let surveys = Vec::from_iter(surveyors(&reports).into_iter().filter_map(|(pid, missing)| {
        let arena = map(&arena_file(pid)?)?;
        let process_block = ProcessBlock::of(&arena);
        let number = process_block.surveys_asked.fetch_add(1, Ordering::AcqRel) + 1;
        process_block.request(if with_stacks { Request::SurveyWithStacks } else { Request::Survey });
        Some((pid, arena, number, Instant::now() + SURVEY_TIME + SURVEY_TIME_A_RANK * missing))
    }));
    for (pid, arena, number, deadline) in surveys {
        reports.extend(await_survey(pid, &arena, number, deadline).into_iter().filter(|it| known.insert(it.id)));
    }
    reports
}

/// A running process for each job that has ranks which are not among the `reports`, and how many those are.
fn surveyors(reports: &[ProcessReport]) -> BTreeMap<u32, u32> {
    let mut missing = BTreeMap::new();
    for rank in reports.iter().flat_map(|it| &it.ranks) {
        let left = missing.entry((rank.job, rank.communicator)).or_insert(rank.size);
        *left = left.saturating_sub(1);
    }
    let mut by_job = BTreeMap::new();
    for ((job, _), left) in missing.into_iter().filter(|&(_, left)| left > 0) {
        by_job.entry(job).and_modify(|most: &mut u32| *most = left.max(*most)).or_insert(left);
    }
    let surveyor = |job| reports.iter().find(|it| !it.is_stopped && it.ranks.iter().any(|rank| rank.job == job));
    by_job.into_iter().filter_map(|(job, missing)| Some((surveyor(job)?.identity.pid, missing))).collect()
}

fn await_survey(pid: u32, arena: &Arena, number: u32, deadline: Instant) -> Vec<ProcessReport> {
    let mailbox = &ProcessBlock::of(arena).survey;
    while Instant::now() < deadline && arena_file(pid).is_some() {
        // This reads only the first field.
        let is_answered = mailbox.read(arena).is_some_and(|answered: u32| answered >= number);
        if let Some((_, reports)) = is_answered.then(|| mailbox.read::<Survey>(arena)).flatten() {
            return reports;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Vec::new()
}
