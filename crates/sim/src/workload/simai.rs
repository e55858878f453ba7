//! SimAI's workload files: a header, the number of rows, and a row for each layer of one pipeline stage.
//!
//! A row has a computation and a collective for each of the forward pass, the input's gradient and the weights'
//! gradient. The rows run forward from the first, and then backward from the last.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use super::{Action, Call, Overlap, Task, Workload};
use crate::cluster::MAX_GPUS;
use crate::error::{ensure, error};
use crate::team::MAX_BYTES;
use crate::text::{self, number, quoted, same_name, whole};
use crate::{Axis, Operation, Parallelism, Result};

const MAX_ROWS: u32 = 1 << 21;
/// The most rows around the microbatches.
const MAX_MARGIN: usize = 256;
const POLICIES: [&str; 11] = [
    "HYBRID_TRANSFORMER_FWD_IN_BCKWD",
    "HYBRID_TRANSFORMER",
    "MICRO",
    "DATA",
    "MODEL",
    "HYBRID_DATA_MODEL",
    "HYBRID_MODEL_DATA",
    "HYBRID_DLRM",
    "HYBRID_DLRM_ENHANCED",
    "HYBRID_CUSTOMIZED",
    "DISTRIBUTED_INFERENCE",
];

#[derive(Clone, Debug, PartialEq)]
struct Row {
    name: Rc<str>,
    /// Microseconds of computation and then a call: forward, for the input's gradient, and for the weights'.
    phases: [(f64, Option<Call>); 3],
    update_us: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Header {
    policy: &'static str,
    tensor: Option<u32>,
    expert: Option<u32>,
    pipeline: Option<u32>,
    interleave: Option<u32>,
    microbatches: Option<u32>,
    world: Option<u32>,
    boundary_bytes: Option<u64>,
    /// Rows whose inputs are kept, and rows before whose backward pass the forward pass is run again from those.
    checkpoints: Vec<u32>,
    recomputed: Vec<u32>,
    /// The first words that are no known key, which SimAI skips too.
    skipped: Vec<String>,
}

/// One of SimAI's workload files, which may leave the number of GPUs open.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    file: String,
    header_line: usize,
    header: Header,
    rows: Vec<Row>,
    /// Whether every microbatch runs all rows, so that weights' gradients are ready only in the last.
    is_divided: bool,
}

impl Header {
    fn parse(words: &[&str]) -> Result<Self> {
        let first = words.first().ok_or_else(|| error!("the file is empty"))?;
        let policy = POLICIES.into_iter().find(|policy| same_name(policy, first));
        let policy = policy.ok_or_else(|| {
            error!("{} is not a known policy; the choices are {}", quoted(first), POLICIES.join(", "))
        })?;
        let mut header = Self { policy, ..Self::default() };
        let mut words = words[1..].iter().flat_map(|word| word.split([':', '='])).filter(|word| !word.is_empty());
        while let Some(key) = words.next() {
            let mut value = || words.next().ok_or_else(|| error!("{} has no value", quoted(key)));
            let size = match key.to_ascii_lowercase().as_str() {
                "model_parallel_npu_group" => &mut header.tensor,
                "ep" | "expert_parallel_npu_group" => &mut header.expert,
                "pp" => &mut header.pipeline,
                "vpp" => &mut header.interleave,
                "ga" => &mut header.microbatches,
                "all_gpus" => &mut header.world,
                "pp_comm" => {
                    header.boundary_bytes = Some(number(value()?, key, 0.0..=MAX_BYTES as f64)? as u64);
                    continue;
                }
                list @ ("checkpoints" | "checkpoint_initiates") => {
                    let count = whole(value()?, key, 0..=MAX_ROWS)?;
                    let mut rows =
                        (0..count).map(|_| whole(value()?, "a row", 0..=MAX_ROWS)).collect::<Result<Vec<_>>>()?;
                    rows.sort_unstable();
                    rows.dedup();
                    *if list == "checkpoints" { &mut header.checkpoints } else { &mut header.recomputed } = rows;
                    continue;
                }
                "dlrm_last_bottom_layer" => {
                    value()?;
                    continue;
                }
                _ => {
                    header.skipped.extend((header.skipped.len() < 8).then(|| quoted(key)));
                    continue;
                }
            };
            ensure!(size.replace(whole(value()?, key, 1..=MAX_GPUS)?).is_none(), "{key} is given twice");
        }
        Ok(header)
    }
}

/// `usual` makes the call unless the name ends in a group.
fn call(name: &str, bytes: &str, usual: Axis) -> Result<Option<Call>> {
    let bytes = number(bytes, "a size in bytes", 0.0..=MAX_BYTES as f64)?;
    let upper = name.to_ascii_uppercase();
    let groups = [("_DP_EP", Axis::ExpertData), ("_EP", Axis::Expert)];
    let (kind, axis) =
        groups.into_iter().find_map(|(end, axis)| Some((upper.strip_suffix(end)?, axis))).unwrap_or((&upper, usual));
    let operation = kind.parse::<Operation>().map_err(|_| {
        let known = "NONE, ALLREDUCE, ALLGATHER, REDUCESCATTER, ALLTOALL and BROADCAST, which may end in _EP or _DP_EP";
        error!("{} is not a known collective; the choices include {known}", quoted(name))
    });
    Ok(if kind == "NONE" { None } else { Some(Call { axis, operation: operation?, bytes: bytes.ceil() as u64 }) })
}

fn blocking(call: Call) -> Action {
    Action::Block(call, Overlap::default())
}

impl Row {
    fn parse(words: &[&str], policy: &str) -> Result<Self> {
        let columns = if policy == "HYBRID_CUSTOMIZED" { 13 } else { 12 };
        ensure!(
            words.len() == columns,
            "a row has {columns} columns with spaces or tabs between them, not {}",
            words.len()
        );
        let time_us = |word| number(word, "a time in nanoseconds", 0.0..=1e15).map(|time| time / 1000.0);
        let phase = |at: usize, usual| Ok((time_us(words[at])?, call(words[at + 1], words[at + 2], usual)?));
        let phases = [phase(2, Axis::Tensor)?, phase(5, Axis::Tensor)?, phase(8, Axis::Data)?];
        Ok(Self { name: words[0].into(), phases, update_us: time_us(words[11])? })
    }

    fn calls(&self) -> [Option<Call>; 3] {
        self.phases.map(|(_, call)| call)
    }

    fn tasks(&self, phase: usize, make: fn(Call) -> Action) -> impl Iterator<Item = Task> {
        let (time_us, call) = self.phases[phase];
        [Some(Action::Compute(time_us)), call.map(make)]
            .into_iter()
            .flatten()
            .map(|action| Task { name: self.name.clone(), action })
    }
}

impl Rows {
    /// # Errors
    ///
    /// With the file, the line and the cause.
    pub fn read(path: &Path) -> Result<Self> {
        let (file, text) = text::read(path)?;
        Self::parse(&file, &text)
    }

    /// As [`Self::read`], for a text that errors call `file`.
    ///
    /// # Errors
    ///
    /// With the file, the line and the cause.
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let mut lines = text::lines(text);
        let (header_line, words) = lines.next().unwrap_or((1, Vec::new()));
        let header = Header::parse(&words).map_err(|cause| cause.at(file, header_line))?;
        let (line, words) =
            lines.next().ok_or_else(|| error!("the number of rows is missing").at(file, header_line + 1))?;
        let declared =
            whole(&words.join(" "), "the number of rows", 1..=MAX_ROWS).map_err(|cause| cause.at(file, line))?;
        let row =
            |(line, words): (usize, Vec<&str>)| Row::parse(&words, header.policy).map_err(|cause| cause.at(file, line));
        let rows = lines.by_ref().take(declared as usize).map(row).collect::<Result<Vec<_>>>()?;
        let found = rows.len() + lines.count();
        if found != declared as usize {
            return Err(error!("the file declares {declared} rows, but has {found}").at(file, line));
        }
        if let Some(row) = header.checkpoints.iter().chain(&header.recomputed).find(|&&row| row >= declared) {
            return Err(
                error!("a checkpoint names row {row}, but the rows are 0 to {}", declared - 1).at(file, header_line)
            );
        }
        Ok(Self { file: file.into(), header_line, header, rows, is_divided: false })
    }

    /// The number of GPUs, if the header gives it.
    pub fn gpus(&self) -> Option<u32> {
        self.header.world
    }

    /// The fewest GPUs that its groups need.
    pub fn least_gpus(&self) -> u32 {
        [self.header.tensor, self.header.pipeline, self.header.expert]
            .into_iter()
            .flatten()
            .fold(1, u32::saturating_mul)
    }

    /// The step on `world` GPUs.
    ///
    /// # Errors
    ///
    /// If the header's sizes do not divide that.
    pub fn workload(&self, world: u32) -> Result<Workload> {
        let Some(sharded) = self.with_gathers_in_data_groups() else { return self.step(world) };
        let mut workload = sharded.step(world)?;
        let note =
            "with a tensor size of 1, the allgathers are ZeRO-3's: the data group makes them, without prefetching";
        workload.notes.push(note.into());
        Ok(workload)
    }

    /// DeepSpeed's ZeRO-3 files have their gathers of weights where others have the tensor group's calls. A file with
    /// sequence parallelism has gathers there too, but also reduce-scatters.
    fn with_gathers_in_data_groups(&self) -> Option<Self> {
        let has = |operation: Operation| {
            let mut calls = self.rows.iter().flat_map(Row::calls).flatten();
            calls.any(|call| call.axis == Axis::Tensor && call.operation == operation && call.bytes > 0)
        };
        let is_unsplit = self.header.tensor.map_or(self.header.policy != "MODEL", |tensor| tensor == 1);
        if !is_unsplit || !has(Operation::Allgather) || has(Operation::ReduceScatter) {
            return None;
        }
        let mut sharded = self.clone();
        for call in sharded.rows.iter_mut().flat_map(|row| &mut row.phases).filter_map(|(_, call)| call.as_mut()) {
            if call.axis == Axis::Tensor && call.operation == Operation::Allgather {
                call.axis = Axis::Data;
            }
        }
        Some(sharded)
    }

    fn step(&self, world: u32) -> Result<Workload> {
        let header = &self.header;
        let all = 0..self.rows.len();
        let mut notes = Vec::new();
        let tensor = header.tensor.unwrap_or(if header.policy == "MODEL" { world } else { 1 });
        let [stages, expert, microbatches, mut interleave] =
            [header.pipeline, header.expert, header.microbatches, header.interleave].map(|size| size.unwrap_or(1));
        let blame = |cause: crate::Error| cause.at(&self.file, self.header_line);
        let parallelism = Parallelism::new(world, tensor, stages, expert).map_err(blame)?;
        if header.recomputed.len() > 1
            && header.recomputed.iter().map(|&row| self.again(row as usize).len()).sum::<usize>() > MAX_ROWS as usize
        {
            return Err(blame(error!("the checkpoints run over {MAX_ROWS} rows again")));
        }
        let mut calls = self.rows.iter().flat_map(|row| row.phases).filter_map(|(_, call)| call);
        if let Some(call) = calls.find(|call| call.bytes > 0 && parallelism.size(call.axis) == 1) {
            notes.push(format!("{} groups have one rank, so their collectives take no time", call.axis));
        }
        if !header.skipped.is_empty() {
            notes.push(format!(
                "these words of the header are not known, and are skipped: {}",
                header.skipped.join(" ")
            ));
        }

        // Without a pipeline the order of the microbatches changes nothing, and the rows run as they stand.
        let microbatches = if stages > 1 { microbatches } else { 1 };
        // Names tell a microbatch from its margins where calls do not, but some files number them.
        let by_name = self.microbatch(microbatches as usize, 0, |row| (&row.name, row.calls()));
        let found = by_name.or_else(|| self.microbatch(microbatches as usize, all.end - all.end / 2, Row::calls));
        let (typical, body, end) = match found {
            Some(first) => {
                let end = first.start + first.len() * microbatches as usize;
                (self.averaged(first.clone(), microbatches), first, end)
            }
            None => (self.divided(microbatches), all.clone(), all.end),
        };
        if typical.is_divided {
            notes.push(format!(
                "the rows do not repeat {microbatches} times, so each microbatch does an equal part of every row"
            ));
        }
        if stages > 1 && interleave > 1 && (microbatches % stages != 0 || interleave as usize > body.len()) {
            notes.push(format!("vpp {interleave} needs as many rows, and a multiple of {stages} microbatches, so stages do not interleave"));
            interleave = 1;
        }
        if stages > 1 && header.boundary_bytes.is_none() {
            notes.push("the header has no pp_comm, so stages send each other no data".into());
        }
        let interleave = if stages == 1 { 1 } else { interleave };
        if u64::from(stages) * u64::from(interleave) > u64::from(MAX_ROWS) {
            return Err(blame(error!("pp x vpp is over the limit of {MAX_ROWS}")));
        }
        let part =
            |rows: Range<usize>| Rc::new([typical.forward(rows.clone()).collect(), typical.backward(rows).collect()]);
        let parts = typical.cut(body.clone(), interleave).into_iter().map(part);
        let head = 0..body.start;
        let tail = end..all.end;
        let update_us = self.rows.iter().map(|row| row.update_us).sum();
        let update =
            [Action::Join, Action::Compute(update_us)].map(|action| Task { name: "weight update".into(), action });
        Ok(Workload {
            name: text::file_name(&self.file),
            parallelism,
            notes,
            microbatches,
            parts: parts.flat_map(|part| std::iter::repeat_n(part, stages as usize)).collect(),
            boundary_bytes: header.boundary_bytes.unwrap_or(0),
            before: self.forward(head.clone()).collect(),
            after: self
                .forward(tail.clone())
                .chain(self.backward(tail))
                .chain(self.backward(head))
                .chain(update)
                .collect(),
        })
    }

    fn forward(&self, rows: Range<usize>) -> impl Iterator<Item = Task> {
        self.rows[rows].iter().flat_map(|row| row.tasks(0, blocking))
    }

    fn backward(&self, rows: Range<usize>) -> impl Iterator<Item = Task> {
        rows.rev().filter(|_| self.header.policy != "DISTRIBUTED_INFERENCE").flat_map(|at| {
            self.forward(self.again(at))
                .chain(self.rows[at].tasks(1, blocking))
                .chain(self.rows[at].tasks(2, if self.is_divided { Action::StartLast } else { Action::Start }))
        })
    }

    /// The rows that run forward again before a row's backward pass.
    fn again(&self, row: usize) -> Range<usize> {
        let Header { checkpoints, recomputed, .. } = &self.header;
        let earlier = &checkpoints[..checkpoints.partition_point(|&kept| kept as usize <= row)];
        let from = earlier.last().map_or(0, |&kept| kept as usize);
        if recomputed.binary_search(&(row as u32)).is_ok() { from..row + 1 } else { 0..0 }
    }

    /// The first of `count` like runs of rows in a row. Files spell out every microbatch, between rows that run once.
    /// The runs have at least `least` rows in all.
    fn microbatch<'a, K: PartialEq>(
        &'a self,
        count: usize,
        least: usize,
        key: impl Fn(&'a Row) -> K,
    ) -> Option<Range<usize>> {
        let rows = &self.rows;
        let longest = self.rows.len() / count;
        let shortest = (rows.len() - MAX_MARGIN.min(rows.len() - least)).div_ceil(count).max(1);
        (shortest..=longest).rev().filter(|_| count > 1).find_map(|length| {
            let mut start = 0;
            for at in 0..rows.len() - length {
                if key(&rows[at]) != key(&rows[at + length]) {
                    start = at + 1;
                } else if at + 1 - start == length * (count - 1) {
                    return Some(start..start + length);
                }
                if start > MAX_MARGIN {
                    break;
                }
            }
            None
        })
    }

    /// The same, where the first microbatch's rows have the mean times of all `count`.
    fn averaged(&self, first: Range<usize>, count: u32) -> Self {
        let mut typical = self.clone();
        for (at, phase) in first.clone().flat_map(|at| [0, 1, 2].map(|phase| (at, phase))) {
            let like = self.rows[at..].iter().step_by(first.len()).take(count as usize);
            typical.rows[at].phases[phase].0 = like.map(|row| row.phases[phase].0).sum::<f64>() / f64::from(count);
        }
        typical
    }

    /// The same, with one of `count` parts of each row's computation and of the calls that it waits for.
    fn divided(&self, count: u32) -> Self {
        let mut part = Self { is_divided: count > 1, ..self.clone() };
        for (phase, (time_us, call)) in part.rows.iter_mut().flat_map(|row| row.phases.iter_mut().enumerate()) {
            *time_us /= f64::from(count);
            if let Some(call) = call.as_mut().filter(|_| phase < 2) {
                call.bytes = call.bytes.div_ceil(count.into());
            }
        }
        part
    }

    /// Cuts rows into parts with about the same computation.
    fn cut(&self, rows: Range<usize>, parts: u32) -> Vec<Range<usize>> {
        let weight = |at: usize| 1e-6 + self.rows[at].phases.iter().map(|&(time_us, _)| time_us).sum::<f64>();
        let total = rows.clone().map(weight).sum::<f64>();
        let mut end = rows.start;
        let mut sum = 0.0;
        let next = |part: u32| {
            let start = end;
            let goal = total * f64::from(part) / f64::from(parts);
            while end < rows.end && (part == parts || sum + weight(end) / 2.0 < goal) {
                sum += weight(end);
                end += 1;
            }
            start..end
        };
        (1..=parts).map(next).collect()
    }
}
