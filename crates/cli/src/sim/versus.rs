//! The second case of a comparison: the same command with other flags, or without its faults.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, FromArgMatches};
use serde_json::Value;
use tutti_sim::files::{self, Output};
use tutti_sim::workload::Model;

use super::heading::printable;
use super::setting::BUILT;
use crate::Result;

#[derive(Args, Clone)]
pub struct Versus {
    /// Compare with the same command and these flags, as in --versus "--nic-gbit 800" [default: without its faults]
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, help_heading = "Output")]
    versus: Option<String>,
}

/// A command that can have a second case.
pub trait Question: Args + FromArgMatches {
    /// The files that it reads.
    fn inputs(&self) -> Vec<PathBuf>;
    /// The files that it writes.
    fn outputs(&self) -> Vec<Output<'_>>;
}

/// The case that was asked about, and the one that it is compared with.
pub struct Cases<T> {
    /// With their names. Changes are given from the first to the second.
    pub all: Vec<(String, T)>,
    /// Which of them was asked about.
    pub own: usize,
}

/// The command that is running, as a shell takes it.
pub fn command_line() -> String {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| printable(&word.to_string_lossy())).collect();
    let quoted = shlex::try_join(words.iter().map(String::as_str)).expect("printable text has no null");
    format!("tutti {quoted}")
}

/// A command without some flags and their values.
fn without(words: Vec<OsString>, flags: &[&str]) -> Vec<OsString> {
    let mut kept = Vec::new();
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let name =
            text.strip_prefix("--").and_then(|flag| flag.split('=').next()).unwrap_or_default().replace('-', "_");
        if !flags.contains(&name.as_str()) {
            kept.push(word);
        } else if !text.contains('=') {
            words.next();
        }
    }
    kept
}

/// A command without what the `added` flags take the place of.
fn without_replaced(mut words: Vec<OsString>, added: &[String]) -> Vec<OsString> {
    let has = |flag: &str| added.iter().any(|word| word.split('=').next() == Some(flag));
    if has("--cluster") || has("--topology") {
        words = without(without(words, &BUILT), &["gpu", "fabric", "routing"]);
    }
    if has("--algorithm") || has("--schedule") {
        words = without(words, &["algorithm", "schedule"]);
    }
    let is_model = |word: &OsString| word.to_string_lossy().parse::<Model>().is_ok();
    if has("--config") {
        words = without(words, &["config"]);
        if let Some(at) = words.iter().position(is_model) {
            words.remove(at);
        }
    }
    words
}

/// The running question, in which `flags` overrule its own.
fn with_flags<Q: Question>(flags: &str) -> Result<Q> {
    let added = shlex::split(flags).ok_or("--versus has a quote that is not closed")?;
    if !added.first().is_some_and(|first| first.starts_with('-')) {
        return Err(
            "--versus takes flags in quotes, as in --versus \"--gpu b200\" or --versus \"--cluster b.toml\"".into()
        );
    }
    let shared = ["--html", "--trace", "--flows", "--json", "--versus", "--sizes", "--tokens"];
    if let Some(flag) = shared.iter().find(|flag| added.iter().any(|word| word.split('=').next() == Some(flag))) {
        return Err(format!("{flag} is for both cases, so give it outside --versus").into());
    }
    // After `tutti sim`, the question's name stands where a program's does.
    let mut words = without_replaced(std::env::args_os().skip(2).collect(), &added);
    words.extend(added.into_iter().map(Into::into));
    let parser = Q::augment_args(clap::Command::new("sim")).args_override_self(true).disable_help_flag(true);
    parser.try_get_matches_from(words).and_then(|matches| Q::from_arg_matches(&matches)).map_err(|cause| {
        let text = cause.to_string();
        format!("in --versus: {}", text.lines().next().unwrap_or_default().trim_start_matches("error: ")).into()
    })
}

impl Versus {
    /// Answers a question, and the one that it is compared with. `healthy` is the question without its faults.
    pub fn cases<Q: Question, T>(
        &self,
        question: &Q,
        healthy: Option<Q>,
        answer: impl Fn(&Q, bool) -> Result<T>,
    ) -> Result<Cases<T>> {
        let flags = self.versus.as_deref();
        let other = flags.map(with_flags::<Q>).transpose()?;
        let inputs = Vec::from_iter(other.iter().chain([question]).flat_map(Q::inputs));
        files::check_outputs(&question.outputs(), &inputs)?;
        let own = answer(question, true)?;
        if let Some((flags, other)) = flags.zip(other) {
            let other = answer(&other, false).map_err(|cause| format!("in --versus: {cause}"))?;
            return Ok(Cases {
                all: vec![("as given".into(), own), (format!("with {}", printable(flags)), other)],
                own: 0,
            });
        }
        Ok(match healthy {
            Some(healthy) => Cases {
                all: vec![("without faults".into(), answer(&healthy, false)?), ("with the faults".into(), own)],
                own: 1,
            },
            None => Cases { all: vec![(String::new(), own)], own: 0 },
        })
    }
}

impl<T> Cases<T> {
    pub fn own(&self) -> &T {
        &self.all[self.own].1
    }

    fn other(&self) -> Option<&(String, T)> {
        self.all.get(1 - self.own)
    }

    /// The own case's keys, with the other's under `versus`.
    pub fn json(&self, keys: impl Fn(&T) -> &Value) -> Value {
        let mut answer = keys(self.own()).clone();
        if let Some((name, other)) = self.other() {
            answer["versus"] = keys(other).clone();
            answer["versus"]["case"] = name.as_str().into();
        }
        answer
    }

    /// The own case's lines, and those in which the other differs.
    pub fn lines(&self, lines: impl Fn(&T) -> &[String]) -> Vec<String> {
        let own = lines(self.own());
        let mut all = own.to_vec();
        if let Some((name, other)) = self.other() {
            all.extend(lines(other).iter().filter(|line| !own.contains(line)).map(|line| format!("({name}) {line}")));
        }
        all
    }
}
