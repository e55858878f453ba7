//! Events that wait to be written. The exporter thread writes them too, since the rank that made them may be stuck.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tutti_settings::{Level, Settings};
use tutti_sys::clock::Moment;
use tutti_sys::fork::PerProcess;
use tutti_sys::thread::unpoisoned;

use super::file;

/// Events are written when there are this many bytes of them, or when the last were written this long ago.
const BATCH_BYTES: usize = 64 << 10;
const BATCH_TIME: Duration = Duration::from_millis(100);

static ALL: PerProcess<Mutex<Vec<Weak<Mutex<Batch>>>>> = PerProcess::new();

pub struct Batch {
    /// Absent once it could not be written.
    path: Option<PathBuf>,
    settings: Arc<Settings>,
    pub lines: String,
    written: Moment,
}

impl Batch {
    pub fn new(path: PathBuf, settings: Arc<Settings>) -> Arc<Mutex<Self>> {
        let this = Self { path: Some(path), settings, lines: String::new(), written: Moment::default() };
        let this = Arc::new(Mutex::new(this));
        let mut all = unpoisoned(ALL.get().lock());
        if all.len() == all.capacity() {
            all.retain(|batch| batch.strong_count() > 0);
        }
        all.push(Arc::downgrade(&this));
        this
    }

    pub fn flush_if_due(&mut self) {
        if self.lines.len() >= BATCH_BYTES || self.written.age().is_none_or(|age| age >= BATCH_TIME) {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        let Some(path) = self.path.as_ref().filter(|_| !lines.is_empty()) else { return };
        self.written.mark();
        if let Err(error) = file::append(path, &lines) {
            self.settings.log(Level::Warn, format_args!("the trace ends here: cannot add to {path:?}: {error}"));
            self.path = None;
        }
    }
}

/// Writes the events of all this process's traces, but for those that a thread is adding to.
pub fn flush_all() {
    let Ok(all) = ALL.get().try_lock().map(|all| Vec::from_iter(all.iter().filter_map(Weak::upgrade))) else { return };
    all.iter().filter_map(|batch| batch.try_lock().ok()).for_each(|mut batch| batch.flush());
}
