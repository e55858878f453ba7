//! Looks at this host, and at the jobs on it, from outside.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tutti_ofi::Offer;
use tutti_settings::Settings;
use tutti_sys::error::{Context, Result};
pub use tutti_sys::limits::ARENA_BYTES;
use tutti_transport::connect::rail::Rail;
pub use tutti_transport::connect::rail::interfaces;
use tutti_transport::ofi::choice;
pub use tutti_transport::ofi::choice::has_device as has_fabric_device;
use tutti_transport::shm::arena::{Arena, LAYOUT};

use crate::health::call_log::Side;
use crate::health::snapshot::StatusSnapshot;
use crate::health::status_block::StatusBlock;
pub use crate::locality::{allowed_cpus, cpu_quota};

/// A waiting rank renews its word ten times in this span.
const FRESH: Duration = Duration::from_secs(1);

/// A process that has ranks.
#[non_exhaustive]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its program's name, which may hold any character.
    pub name: String,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
    /// Absent if it runs a version of Tutti that cannot be read.
    pub ranks: Option<Vec<Rank>>,
}

/// One rank of one communicator.
#[non_exhaustive]
pub struct Rank {
    /// Names the communicator that was made at start-up, from which this one descends.
    pub job: u64,
    /// Names the communicator, on all hosts alike.
    pub communicator: u64,
    /// Its place there.
    pub rank: u32,
    /// How many ranks there are on all hosts.
    pub size: u32,
    /// Why it has given up, if it has.
    pub error: Option<String>,
    /// Whether it is agreeing with the other survivors on a smaller communicator.
    pub is_shrinking: bool,
    /// Its calls on host memory.
    pub host: Activity,
    /// Its calls on device memory.
    pub device: Activity,
}

/// What a rank is doing on one kind of memory.
#[non_exhaustive]
pub struct Activity {
    /// Its latest collective, with the number.
    pub call: Option<(u64, String)>,
    /// Whether that is under way.
    pub is_running: bool,
    /// For how long nothing has moved, if it is waiting.
    pub waited: Option<Duration>,
    /// The first few things that it waits for: the rank, unless any will do, and the same in words.
    pub awaited: Vec<(Option<u32>, String)>,
}

fn activity(status_block: &StatusBlock, snapshot: &StatusSnapshot, side: Side) -> Activity {
    let log = snapshot.log(side);
    let waited =
        status_block.call_log(side).stalled.age().filter(|_| log.is_waiting(FRESH) && snapshot.cause.is_none());
    Activity {
        call: log.calls.last().map(|(number, call)| (*number, call.to_string())),
        is_running: log.begun > log.finished && snapshot.cause.is_none(),
        waited,
        awaited: log.awaited.iter().filter(|_| waited.is_some()).map(|it| (it.peer(), it.to_string())).collect(),
    }
}

fn ranks(file: &File) -> Option<Vec<Rank>> {
    if file.metadata().ok()?.len() != ARENA_BYTES as u64 {
        return None;
    }
    let arena =
        Arena::map_to_read(file).ok().filter(|arena| arena.header().layout.load(Ordering::Relaxed) == LAYOUT)?;
    let rank = |status_block: &StatusBlock| {
        let id = status_block.presence.id.load(Ordering::Acquire);
        let size = status_block.size.load(Ordering::Acquire);
        let snapshot = StatusSnapshot::read(&arena, status_block);
        let rank = Rank {
            job: status_block.job.load(Ordering::Relaxed),
            communicator: status_block.context_id.load(Ordering::Relaxed),
            rank: status_block.rank.load(Ordering::Relaxed),
            size,
            is_shrinking: status_block.shrinking.age().is_some_and(|age| age < FRESH)
                && status_block.ballot(&arena).is_calling(),
            host: activity(status_block, &snapshot, Side::Host),
            device: activity(status_block, &snapshot, Side::Device),
            error: snapshot.cause.map(|cause| cause.message),
        };
        // Last, in case the status block was reused meanwhile.
        (size != 0 && !status_block.presence.has_left(id)).then_some(rank)
    };
    Some(arena.status_blocks().filter_map(rank).collect())
}

/// The process whose folder in `/proc` that is, if it has an arena that has not been `seen`.
fn process(folder: &Path, seen: &mut HashSet<u64>) -> Option<Process> {
    let pid = folder.file_name()?.to_str()?.parse().ok()?;
    if folder.metadata().ok()?.uid() != rustix::process::geteuid().as_raw() {
        return None;
    }
    // Its files are read rather than its control thread asked, since a stopped process would not answer.
    let mut files = folder.join("fd").read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    let arena = files.find(|path| path.read_link().is_ok_and(|name| name.as_os_str() == "/memfd:tutti (deleted)"))?;
    let arena = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(arena).ok()?;
    if !seen.insert(arena.metadata().ok()?.ino()) {
        return None;
    }
    let read = |name| std::fs::read(folder.join(name)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).ok();
    let is_stopped = read("stat")?.rsplit_once(") ")?.1.starts_with(['T', 't']);
    Some(Process { pid, name: read("comm")?.trim_end().into(), is_stopped, ranks: ranks(&arena) })
}

/// This user's processes that are in a communicator of several ranks. They are not disturbed.
pub fn processes() -> Result<Vec<Process>> {
    let folders = std::fs::read_dir("/proc").to("list the processes in /proc")?;
    let mut seen = HashSet::new();
    Ok(folders.filter_map(|folder| process(&folder.ok()?.path(), &mut seen)).collect())
}

/// The addresses on which a rank with these `interfaces` would listen.
pub fn rails(interfaces: &[String]) -> Result<Vec<std::net::IpAddr>> {
    Ok(Rail::named(interfaces, false)?.iter().map(|rail| rail.ip).collect())
}

/// What libfabric can do on this host.
#[non_exhaustive]
pub struct Libfabric {
    /// Such as `1.17`.
    pub version: String,
    /// The providers that can carry a link, each with its NICs.
    pub providers: Vec<(String, Vec<String>)>,
}

/// Loads the libfabric that `settings` name, and asks it.
pub fn libfabric(settings: &Settings) -> Result<Libfabric> {
    let library = choice::library(settings)?;
    Ok(Libfabric { version: library.version(), providers: choice::providers(library)? })
}

/// Opens what a rank with these `settings` would open on a fabric, and names the provider and the NICs.
pub fn fabric_choice(settings: &Settings) -> Result<Option<String>> {
    let offers = choice::provider(settings)?;
    let mut rails = if offers.is_empty() { Vec::new() } else { Rail::named(&settings.interfaces, false)? };
    rails.extend(rails.is_empty().then(|| Rail::at(std::net::Ipv4Addr::LOCALHOST.into())));
    let offers = choice::nics(offers, settings, &rails, 0)?;
    choice::open(&offers, settings)?;
    // Without `interfaces`, the rail of software over IP is known only when ranks meet.
    let is_known = |first: &Offer| !first.is_over_ip || !settings.interfaces.is_empty();
    Ok(offers.first().map(|first| if is_known(first) { choice::name(&offers) } else { first.provider.clone() }))
}
