//! The exporter thread. It writes the metrics, and adds each rank's delays and its last calls to the trace.
//!
//! It runs only if a setting asks for one of these. The rank's own threads could not do it, since they may be stuck.

mod prometheus;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use prometheus::{Series, Totals};
use tutti_settings::{Level, Settings};
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::fork::Singleton;
use tutti_sys::thread::{spawn, unpoisoned};

use crate::group::Group;
use crate::health::call_kind::CallKind;
use crate::health::call_log::Side;
use crate::meter::Meter;
use crate::{inspector, trace};

const INTERVAL: Duration = Duration::from_secs(1);
/// How many series of communicators that have been destroyed stay in a file.
const MOST_CLOSED: usize = 4096;

static CURRENT: Singleton<Exporter> = Singleton::new();

/// One communicator.
struct Source {
    settings: Arc<Settings>,
    group: Option<Arc<Group>>,
    metrics: Option<(PathBuf, Arc<Meter>)>,
}

/// One rank's metrics.
#[derive(Default)]
struct MetricsFile {
    rank: u32,
    /// How many open communicators it is for.
    sources: usize,
    closed: Series,
    has_failed: bool,
}

#[derive(Default)]
struct State {
    sources: BTreeMap<u64, Source>,
    added: u64,
    files: HashMap<PathBuf, MetricsFile>,
    is_stopped: bool,
}

/// The thread, which ends when this is dropped.
struct Exporter {
    shared: Arc<(Mutex<State>, Condvar)>,
    thread: Option<JoinHandle<()>>,
}

/// Keeps a communicator in the exports. Dropping it exports its last figures.
pub struct Export {
    exporter: Arc<Exporter>,
    number: u64,
    /// Present if there are metrics.
    pub meter: Option<Arc<Meter>>,
}

/// Makes the metrics' path absolute, so that it holds if the program changes directory.
pub fn prepare(settings: &mut Settings) -> Result<()> {
    let Some(name) = &mut settings.metrics else { return Ok(()) };
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Setting, format!("cannot write to {name:?}, the TUTTI_METRICS: {cause}"))
    };
    let path = std::path::absolute(&*name).map_err(|error| refuse(&error))?;
    if path.is_dir() || name.ends_with('/') {
        return Err(refuse(&"it is a folder, but must name a file, such as tutti.prom"));
    }
    let folder = path.parent().unwrap_or(&path);
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).map_err(|error| refuse(&std::io::Error::from(error)))?;
    if let Some(absolute) = path.to_str() {
        *name = absolute.into();
    }
    Ok(())
}

/// Exports everything at once, for a process that is about to end.
pub fn flush() {
    // A signal handler may have called `exit` while its thread held the lock.
    if let Some(exporter) = CURRENT.get().try_lock().ok().and_then(|exporter| exporter.upgrade()) {
        unpoisoned(exporter.shared.0.lock()).export();
    }
}

impl Export {
    /// Nothing if the `settings` ask for no export.
    pub fn start(settings: &Arc<Settings>, group: Option<&Arc<Group>>) -> Result<Option<Self>> {
        if settings.metrics.is_none() && settings.trace.is_none() {
            return Ok(None);
        }
        let exporter = CURRENT.get_or_create(Exporter::start)?;
        let rank = group.map_or(0, |group| group.origin.lineage.rank);
        let path = settings.metrics.as_ref().map(|path| prometheus::path_of(path.as_ref(), rank));
        let mut state = unpoisoned(exporter.shared.0.lock());
        if let Some(path) = &path {
            let refuse = |error| format!("cannot write to {path:?}, for TUTTI_METRICS: {error}");
            prometheus::check_unused(path).map_err(|error| Error::new(ErrorKind::Setting, refuse(error)))?;
            group.map(|group| group.count_delays_by_kind()).transpose()?;
            state
                .files
                .entry(path.clone())
                .or_insert_with(|| MetricsFile { rank, ..MetricsFile::default() })
                .sources += 1;
        }
        let metrics = path.map(|path| (path, Arc::<Meter>::default()));
        let meter = metrics.as_ref().map(|(_, meter)| meter.clone());
        state.added += 1;
        let number = state.added;
        state.sources.insert(number, Source { settings: settings.clone(), group: group.cloned(), metrics });
        drop(state);
        Ok(Some(Self { exporter, number, meter }))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let mut state = unpoisoned(self.exporter.shared.0.lock());
        let Some(source) = state.sources.remove(&self.number) else { return };
        source.add_to_trace();
        let Some((path, file)) = source.metrics.as_ref().and_then(|(path, _)| Some((path, state.files.get_mut(path)?)))
        else {
            return;
        };
        source.add_to(&mut file.closed);
        file.sources -= 1;
        if file.sources == 0 {
            file.write(path, &file.closed.clone(), &source.settings);
        }
        while file.closed.0.len() > MOST_CLOSED {
            file.closed.0.pop_first();
        }
    }
}

impl Source {
    fn add_to(&self, series: &mut Series) {
        let Some((_, meter)) = &self.metrics else { return };
        let group = self.group.as_deref();
        let name = group.map_or("world".into(), Group::label);
        for kind in CallKind::all() {
            let calls = [Side::Host, Side::Device].map(|side| meter.totals(side, kind));
            let totals = Totals { calls, delay: group.map_or(0, |group| group.delay_of_kind(kind)) };
            if totals != Totals::default() {
                series.add((name.clone(), group.map_or(0, |group| group.rank), kind), totals);
            }
        }
    }

    fn add_to_trace(&self) {
        if let (Some(path), Some(group)) = (&self.settings.trace, &self.group) {
            trace::add_delay(path.as_ref(), group, &inspector::identity(&self.settings));
        }
    }
}

impl MetricsFile {
    /// The job goes on after a failure, and the next write tries again.
    fn write(&mut self, path: &std::path::Path, series: &Series, settings: &Settings) {
        let written = prometheus::write(path, &series.text(self.rank));
        if let (false, Err(error)) = (std::mem::replace(&mut self.has_failed, written.is_err()), written) {
            settings.log(Level::Warn, format_args!("cannot write the metrics to {path:?}: {error}"));
        }
    }
}

impl State {
    fn export(&mut self) {
        trace::flush_all();
        let mut open = HashMap::new();
        for source in self.sources.values() {
            source.add_to_trace();
            if let Some((path, _)) = &source.metrics {
                source.add_to(&mut open.entry(path).or_insert_with(|| (self.files[path].closed.clone(), source)).0);
            }
        }
        for (path, (series, source)) in open {
            self.files.get_mut(path).into_iter().for_each(|file| file.write(path, &series, &source.settings));
        }
    }
}

impl Exporter {
    fn start() -> Result<Self> {
        let shared = Arc::<(Mutex<State>, Condvar)>::default();
        let served = shared.clone();
        let serve = move || {
            let (state, changed) = &*served;
            let mut state = unpoisoned(state.lock());
            while !state.is_stopped {
                state = unpoisoned(changed.wait_timeout_while(state, INTERVAL, |state| !state.is_stopped)).0;
                state.export();
            }
        };
        Ok(Self { shared, thread: Some(spawn("tutti-exporter", serve)?) })
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        unpoisoned(self.shared.0.lock()).is_stopped = true;
        self.shared.1.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}
