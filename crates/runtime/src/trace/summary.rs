//! Reads traces back, and sums up their calls and delays.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use tutti_sys::error::{Context, Result};

use super::file::HEAD;
use crate::health::process_block::Identity;
use crate::stragglers::Delays;

/// The name of the events that say how long a rank has kept others waiting.
pub const DELAY: &str = "delayed others";
/// Far above the longest error.
const MOST_LINE_BYTES: u64 = 1 << 20;

/// What a trace says of one job. Traces from 0.1.0 do not tell jobs apart, and have no delays.
#[derive(Default)]
#[non_exhaustive]
pub struct JobSummary {
    /// The Unix times of its first and last calls, in seconds.
    pub span: Option<(f64, f64)>,
    /// By group and by collective, send or receive.
    pub calls: BTreeMap<(String, String), CallTotals>,
    /// By the ranks of the job.
    pub delays: Delays,
    /// The same ranks' hosts and process ids.
    pub identities: BTreeMap<usize, Identity>,
    /// Each error, and the ranks that had it.
    pub errors: BTreeMap<String, Vec<usize>>,
}

/// Sums over all ranks.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct CallTotals {
    /// The calls that have ended.
    pub ended: u64,
    /// Their time.
    pub seconds: f64,
    /// The calls that have not.
    pub unfinished: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    ph: String,
    name: String,
    ts: f64,
    pid: usize,
    tid: u32,
    id: String,
    id2: MessageId,
    job: String,
    group: Option<String>,
    host: String,
    process: u32,
    recent: Vec<f32>,
    args: Arguments,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MessageId {
    local: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    seconds: f64,
    error: Option<String>,
}

/// One rank's calls in one communicator, on one kind of memory.
#[derive(Default)]
struct Track {
    job: String,
    communicator: String,
    /// The calls that have begun, and when. A collective has the empty key.
    open: HashMap<String, (String, f64)>,
    calls: BTreeMap<String, CallTotals>,
    span: Option<(f64, f64)>,
    error: Option<String>,
}

#[derive(Default)]
struct Reader {
    tracks: BTreeMap<(usize, u32), Track>,
    /// The latest sample of each communicator of each rank.
    samples: BTreeMap<(String, usize, String), Event>,
}

fn widen(span: &mut Option<(f64, f64)>, (start, end): (f64, f64)) {
    *span = Some(span.map_or((start, end), |known| (known.0.min(start), known.1.max(end))));
}

impl Reader {
    fn read(&mut self, path: &Path) -> io::Result<()> {
        let mut file = BufReader::new(File::open(path)?);
        let mut line = Vec::new();
        for number in 1.. {
            line.clear();
            let length = (&mut file).take(MOST_LINE_BYTES).read_until(b'\n', &mut line)?;
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let is_head = text == HEAD.trim_end().as_bytes();
            if number == 1 && !is_head {
                return Err(io::Error::other("it is not a trace that this version of Tutti can read"));
            }
            if length == 0 {
                break;
            }
            let text = text.strip_suffix(b",").or(text.strip_suffix(b"]")).unwrap_or(text);
            match serde_json::from_slice(text) {
                Ok(event) => self.add(event),
                _ if is_head || text.is_empty() => {}
                // A rank is writing it, or was killed while it did.
                _ if !line.ends_with(b"\n") && (length as u64) < MOST_LINE_BYTES => break,
                Err(_) => return Err(io::Error::other(format!("line {number} is not an event"))),
            }
        }
        Ok(())
    }

    fn add(&mut self, event: Event) {
        let rank = event.pid.saturating_sub(1);
        if event.ph == "C" && event.name == DELAY {
            let key = (event.job.clone(), rank, event.id.clone());
            if self.samples.get(&key).is_none_or(|known| known.args.seconds <= event.args.seconds) {
                self.samples.insert(key, event);
            }
            return;
        }
        let track = self.tracks.entry((rank, event.tid)).or_default();
        let time = event.ts / 1e6;
        match event.ph.as_str() {
            "M" if event.name == "thread_name" => (track.job, track.communicator) = (event.job, event.id),
            "B" | "b" => _ = track.open.insert(event.id2.local, (event.name, time)),
            "E" | "e" => {
                if let Some((name, begun)) = track.open.remove(&event.id2.local) {
                    let totals = track.calls.entry(name).or_default();
                    totals.ended += 1;
                    totals.seconds += (time - begun).max(0.0);
                }
            }
            "i" => track.error = track.error.take().or(event.args.error),
            _ => {}
        }
        if event.ph != "M" {
            widen(&mut track.span, (time, time));
        }
    }

    fn finish(self) -> BTreeMap<String, JobSummary> {
        let mut jobs = BTreeMap::<String, JobSummary>::new();
        let mut names = HashMap::new();
        let mut samples = Vec::from_iter(self.samples);
        // A rank is judged by the latest of its samples.
        samples.sort_by(|(_, one), (_, other)| one.ts.total_cmp(&other.ts));
        for ((job, rank, communicator), sample) in samples {
            let summary = jobs.entry(job).or_default();
            let delay = Duration::try_from_secs_f64(sample.args.seconds).unwrap_or_default();
            summary.delays.add(rank, delay, &sample.recent);
            summary.identities.insert(rank, Identity { host: sample.host, pid: sample.process, ..Identity::default() });
            names.extend(sample.group.map(|name| (communicator, name)));
        }
        for ((rank, _), mut track) in self.tracks {
            let Some(span) = track.span else { continue };
            let unnamed = if track.communicator == track.job { "world" } else { &track.communicator };
            let group = names.get(&track.communicator).map_or(unnamed, String::as_str);
            let summary = jobs.entry(track.job.clone()).or_default();
            widen(&mut summary.span, span);
            track.open.into_values().for_each(|(name, _)| track.calls.entry(name).or_default().unfinished += 1);
            for (name, totals) in track.calls {
                let sum = summary.calls.entry((group.into(), name)).or_default();
                sum.ended += totals.ended;
                sum.seconds += totals.seconds;
                sum.unfinished += totals.unfinished;
            }
            track.error.into_iter().for_each(|error| summary.errors.entry(error).or_default().push(rank));
        }
        jobs
    }
}

/// The jobs in these files, by their names.
pub fn summarise(paths: &[PathBuf]) -> Result<BTreeMap<String, JobSummary>> {
    let mut reader = Reader::default();
    for path in paths {
        reader.read(path).to(&format!("read {path:?}"))?;
    }
    Ok(reader.finish())
}
