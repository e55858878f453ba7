//! A rank's metrics, as a file in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::health::call_kind::CallKind;
use crate::health::call_log::Side;

/// The first line, with the version of the names and labels.
const HEAD: &str = "# Tutti's metrics, version 1\n";

/// What one group has done in one kind of call.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Totals {
    /// On each kind of memory: the calls, their bytes and their nanoseconds.
    pub calls: [[u64; 3]; 2],
    /// The nanoseconds for which the rank has kept others waiting.
    pub delay: u64,
}

/// By group's name, rank in the group and kind of call.
#[derive(Clone, Default)]
pub struct Series(pub BTreeMap<(String, u32, CallKind), Totals>);

/// The file of `rank`, for the setting's `path`. The rank comes before the extension, by which collectors find files.
pub fn path_of(path: &Path, rank: u32) -> PathBuf {
    let extension = path.extension().map_or(String::new(), |it| format!(".{}", it.to_string_lossy()));
    path.with_extension(format!("{rank}{extension}"))
}

fn escaped(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

impl Series {
    pub fn add(&mut self, key: (String, u32, CallKind), totals: Totals) {
        let sum = self.0.entry(key).or_default();
        sum.calls.as_flattened_mut().iter_mut().zip(totals.calls.as_flattened()).for_each(|(sum, it)| *sum += it);
        sum.delay += totals.delay;
    }

    /// The file's text, for `rank` of the job.
    pub fn text(&self, rank: u32) -> String {
        const HOST: usize = Side::Host as usize;
        let seconds = |nanoseconds: u64| (nanoseconds as f64 / 1e9).to_string();
        let on_each_memory = |totals: &Totals, at: usize| {
            let used =
                [",memory=\"host\"", ",memory=\"device\""].into_iter().zip(totals.calls).filter(|(_, it)| it[0] > 0);
            Vec::from_iter(used.map(|(label, it)| (label, it[at].to_string())))
        };
        let mut text = String::from(HEAD);
        let mut counter = |name: &str, help: &str, samples: &dyn Fn(&Totals) -> Vec<(&'static str, String)>| {
            let _ = writeln!(text, "# HELP tutti_{name}_total {help}\n# TYPE tutti_{name}_total counter");
            for ((group, group_rank, kind), totals) in &self.0 {
                let (group, kind) = (escaped(group), kind.name());
                let labels =
                    format!("rank=\"{rank}\",group=\"{group}\",group_rank=\"{group_rank}\",collective=\"{kind}\"");
                for (memory, value) in samples(totals) {
                    let _ = writeln!(text, "tutti_{name}_total{{{labels}{memory}}} {value}");
                }
            }
        };
        counter("calls", "Calls that have succeeded in host memory, or were queued on a GPU.", &|it| {
            on_each_memory(it, 0)
        });
        counter("bytes", "The larger of each call's input and output on this rank.", &|it| on_each_memory(it, 1));
        counter("call_seconds", "Time from the start to the end of each call in host memory.", &|it| {
            Vec::from_iter((it.calls[HOST][0] > 0).then(|| (",memory=\"host\"", seconds(it.calls[HOST][2]))))
        });
        counter("delayed_others_seconds", "Time for which this rank kept others waiting in such a call.", &|it| {
            vec![("", seconds(it.delay))]
        });
        text
    }
}

/// Refuses a file that holds anything but metrics.
pub fn check_unused(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        metadata if !metadata.as_ref().is_ok_and(|it| it.is_file()) => {
            return Err(metadata.err().unwrap_or_else(|| io::Error::other("it is not a regular file")));
        }
        _ => {}
    }
    let mut head = Vec::new();
    std::fs::File::open(path)?.take(HEAD.len() as u64).read_to_end(&mut head)?;
    if head.is_empty() || head == HEAD.as_bytes() {
        return Ok(());
    }
    Err(io::Error::other("it holds something other than Tutti's metrics"))
}

/// Replaces the file at once, so that a collector never reads half of it.
pub fn write(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = std::fs::File::create_new(&draft)?;
    let written = io::Write::write_all(&mut file, text.as_bytes()).and_then(|()| std::fs::rename(&draft, path));
    written.inspect_err(|_| _ = std::fs::remove_file(&draft))
}
