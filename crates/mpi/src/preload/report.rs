//! Counts the collectives that Tutti takes, and those that it passes to the MPI.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use tutti_core::Settings;
use tutti_settings::Level;
use tutti_sys::thread::unpoisoned;

/// Why a call goes to the MPI.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Warmup,
    OneRank,
    Intercommunicator,
    Reduction,
    /// The MPI reports it in its own way.
    BadArgument,
    NotStarted,
}

impl Reason {
    fn key(self) -> &'static str {
        match self {
            Self::Warmup => "warmup",
            Self::OneRank => "one_rank",
            Self::Intercommunicator => "intercommunicator",
            Self::Reduction => "operation_or_datatype",
            Self::BadArgument => "bad_argument",
            Self::NotStarted => "not_started",
        }
    }
}

/// Counting takes a lock, so only a rank that will report does it.
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
/// By function, and by the reason if the calls were passed.
static COUNTS: Mutex<BTreeMap<(&str, Option<Reason>), u64>> = Mutex::new(BTreeMap::new());

pub fn begin(settings: &Settings) {
    IS_COUNTING.store(settings.mpi_report.is_some() || settings.log >= Level::Info, Ordering::Relaxed);
}

#[inline]
pub fn count(function: &'static str, passed_for: Option<Reason>) {
    #[cold]
    fn add(key: (&'static str, Option<Reason>)) {
        *unpoisoned(COUNTS.lock()).entry(key).or_default() += 1;
    }
    if IS_COUNTING.load(Ordering::Relaxed) {
        add((function, passed_for));
    }
}

pub fn write(settings: &Settings) {
    if !IS_COUNTING.swap(false, Ordering::Relaxed) {
        return;
    }
    let mut reasons = BTreeMap::<_, u64>::new();
    let mut functions = BTreeMap::<_, [u64; 2]>::new();
    for (&(function, reason), &calls) in unpoisoned(COUNTS.lock()).iter() {
        functions.entry(format!("MPI_{function}")).or_default()[usize::from(reason.is_some())] += calls;
        if let Some(reason) = reason {
            *reasons.entry(reason.key()).or_default() += calls;
        }
    }
    let [taken, passed] = [0, 1].map(|side| functions.values().map(|calls| calls[side]).sum::<u64>());
    settings.log(
        Level::Info,
        format_args!("Tutti took {taken} of rank 0's collectives, and passed on {passed}: {reasons:?}"),
    );
    let functions =
        functions.into_iter().map(|(name, [taken, passed])| (name, json!({"taken": taken, "passed": passed})));
    let functions = serde_json::Map::from_iter(functions);
    let report = json!({"version": 1, "taken": taken, "passed": passed, "reasons": reasons, "functions": functions});
    if let Some(path) = &settings.mpi_report
        && let Err(cause) = std::fs::write(path, format!("{report:#}\n"))
    {
        Level::Error.write(format_args!("cannot write {path:?}, the `mpi_report`: {cause}"));
    }
}
