//! Training steps: from a file, from a model's shape, and over all layouts.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tutti_sim::report::{self, Curve, Page, Table};
use tutti_sim::workload::{Model, Rows, Training, Workload};
use tutti_sim::{Axis, Cluster, Fidelity, Options, Simulator};

use super::heading::{Heading, printable};
use super::save;
use super::setting::{Setting, Sizes};
use crate::{Result, output};

#[derive(Args)]
#[command(next_help_heading = "Output")]
struct Files {
    /// Write a report
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// Time the training step in one of SimAI's workload files
#[derive(Args)]
pub struct File {
    /// The workload
    file: PathBuf,
    #[command(flatten)]
    setting: Setting,
    #[command(flatten)]
    files: Files,
}

/// Time a transformer's training step, from its shape
#[derive(Args)]
pub struct Generated {
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    groups: Sizes,
    #[command(flatten)]
    setting: Setting,
    #[command(flatten)]
    files: Files,
}

/// Rank the parallel layouts of a model on a cluster
#[derive(Args)]
pub struct Sweep {
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    setting: Setting,
    /// Write a report
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    html: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
struct Shape {
    /// gpt3-13b, gpt3-175b, llama3-8b, llama3-70b, llama3-405b, mixtral-8x7b or mixtral-8x22b; flags overrule it
    #[arg(required_unless_present_all = ["layers", "hidden"])]
    model: Option<Model>,
    /// How many layers
    #[arg(long)]
    layers: Option<u32>,
    /// The width of the activations
    #[arg(long)]
    hidden: Option<u32>,
    /// The width of the keys [default: hidden]
    #[arg(long)]
    key_value: Option<u32>,
    /// The width of a feed-forward block or an expert [default: 4 x hidden]
    #[arg(long, alias = "ffn")]
    feed_forward: Option<u32>,
    /// Such a block has three matrices
    #[arg(long)]
    gated: bool,
    /// The experts of a layer [default: 1]
    #[arg(long)]
    experts: Option<u32>,
    /// The experts that a token goes to [default: 1]
    #[arg(long)]
    top_k: Option<u32>,
    /// [default: 50257]
    #[arg(long)]
    vocabulary: Option<u32>,
    /// The tokens of a sample [default: 2048]
    #[arg(long)]
    sequence: Option<u32>,
    /// The samples of a step [default: a microbatch for each GPU]
    #[arg(long)]
    global_batch: Option<u32>,
    /// The samples of a microbatch
    #[arg(long, default_value_t = Training::default().micro_batch)]
    micro_batch: u32,
    /// The parts of the model on each stage
    #[arg(long, alias = "vpp", default_value_t = Training::default().interleave)]
    interleave: u32,
    /// The share of a GPU's peak rate that computation reaches
    #[arg(long, default_value_t = Training::default().efficiency)]
    efficiency: f64,
    /// Compute activations again in the backward pass
    #[arg(long)]
    recompute: bool,
}

impl Shape {
    fn model(&self) -> Result<(Model, Training)> {
        let mut model = match (&self.model, self.hidden) {
            (None, Some(hidden)) => Model {
                key_value: hidden,
                feed_forward: hidden.saturating_mul(4),
                ..Model { name: "custom".into(), .."gpt3-13b".parse()? }
            },
            (known, _) => known.clone().ok_or("name a model, or give --layers and --hidden")?,
        };
        let flags = [
            (&mut model.layers, self.layers),
            (&mut model.hidden, self.hidden),
            (&mut model.key_value, self.key_value),
            (&mut model.feed_forward, self.feed_forward),
            (&mut model.experts, self.experts),
            (&mut model.top_k, self.top_k),
            (&mut model.vocabulary, self.vocabulary),
            (&mut model.sequence, self.sequence),
        ];
        flags.into_iter().for_each(|(size, given)| *size = given.unwrap_or(*size));
        model.is_gated |= self.gated;
        if self.model.as_ref().is_some_and(|known| *known != model) {
            model.name.insert_str(0, "modified ");
        }
        let Self { global_batch, micro_batch, interleave, efficiency, recompute, .. } = *self;
        Ok((model, Training { global_batch, micro_batch, interleave, efficiency, recompute }))
    }
}

/// A line, and JSON's `model`, that say what a step trains.
fn trained(model: &Model, training: &Training, world: u32) -> (String, Value) {
    let weights = model.parameters();
    let samples = training.samples(world);
    let mut keys = json!(model);
    (keys["weights"], keys["global_batch"]) = (json!(weights as u64), json!(samples));
    (keys["micro_batch"], keys["interleave"]) = (json!(training.micro_batch), json!(training.interleave));
    (keys["efficiency"], keys["recompute"]) = (json!(training.efficiency), json!(training.recompute));
    (format!("{:.1} B weights; a step has {samples} samples of {} tokens", weights / 1e9, model.sequence), keys)
}

impl File {
    pub fn answer(&self) -> Result<()> {
        let rows = Rows::read(&self.file)?;
        let (cluster, world) = self.setting.cluster(rows.gpus(), rows.least_gpus())?;
        let mut workload = rows.workload(world)?;
        if rows.gpus().is_none() && !self.setting.has_size() {
            workload
                .notes
                .push(format!("the header has no all_gpus, so there are {world}; --gpus sets another number"));
        }
        step(&workload, None, &cluster, &self.setting, &self.files)
    }
}

impl Generated {
    pub fn answer(&self) -> Result<()> {
        let (model, training) = self.shape.model()?;
        let (cluster, world) = self.setting.cluster(None, self.groups.product())?;
        let workload = model.workload(cluster.gpu, self.groups.of(world)?, &training)?;
        step(&workload, Some((&model, &training)), &cluster, &self.setting, &self.files)
    }
}

fn step(
    workload: &Workload,
    model: Option<(&Model, &Training)>,
    cluster: &Cluster,
    setting: &Setting,
    files: &Files,
) -> Result<()> {
    let simulator = Simulator::new(cluster, setting.options()?)?;
    let groups = workload.parallelism;
    let step = workload.run(&simulator, files.trace.is_some())?;
    let title = format!("{}: {} a step", printable(&workload.name), report::time(step.total_us));
    let sizes =
        [Axis::Tensor, Axis::Pipeline, Axis::Data, Axis::Expert].map(|axis| format!("{axis} {}", groups.size(axis)));
    let mut lines = vec![format!("{} ranks: {}", groups.world(), sizes.join(", "))];
    let mut answer = json!(step);
    if let Some((model, training)) = model {
        let (line, keys) = trained(model, training, groups.world());
        let tokens_per_s = model.tokens_per_s(training, groups.world(), step.total_us);
        lines.push(format!("{line}; {tokens_per_s:.0} tokens a second"));
        (answer["model"], answer["tokens_per_s"]) = (keys, json!(tokens_per_s));
    }
    let heading = Heading { setting, cluster, notes: &workload.notes, is_step: true };
    lines.extend(heading.lines());
    if let Some(file) = &files.trace {
        save(file, |out| report::step_trace(&step, out))?;
    }
    if let Some(file) = &files.html {
        let quick = Simulator::new(cluster, Options { fidelity: Fidelity::Analytical, ..setting.options()? })?;
        let page = Page::new(&title, &lines).step(&step).curves(&Curve::of_step(workload, &step, &quick)?);
        save(file, |out| out.write_all(page.links("the step", &step.links).finish().as_bytes()))?;
    }
    if setting.json {
        (answer["name"], answer["parallelism"]) = (json!(workload.name), json!(groups));
        return heading.print_json(answer);
    }
    let stage =
        if step.stages.len() > 1 { format!("Stage {}, the busiest:\n", step.busiest_stage) } else { String::new() };
    let mut text = format!("{title}\n{}\n\n{stage}{}", lines.join("\n"), Table::of_breakdown(&step));
    if !step.calls.is_empty() {
        text += &format!("\n{}\n{}", Table::of_calls(&step), Table::of_links(&step.links[..step.links.len().min(4)]));
    }
    output::print(&text).map(drop)
}

impl Sweep {
    pub fn answer(&self) -> Result<()> {
        let (model, training) = self.shape.model()?;
        let (cluster, world) = self.setting.cluster(None, 1)?;
        let sweep = model.sweep(&cluster, world, &self.setting.options()?, &training)?;
        let heading = Heading { setting: &self.setting, cluster: &cluster, notes: &[], is_step: true };
        let title = format!("{} on {world} GPUs", model.name);
        let (line, keys) = trained(&model, &training, world);
        let mut lines = [vec![line], heading.lines()].concat();
        lines.extend(
            (sweep.too_large > 0)
                .then(|| format!("Layouts left out as too large for the GPUs' memory: {}", sweep.too_large)),
        );
        if let Some(file) = &self.html {
            save(file, |out| out.write_all(Page::new(&title, &lines).sweep(&sweep).finish().as_bytes()))?;
        }
        if self.setting.json {
            return heading
                .print_json(json!({ "model": keys, "layouts": sweep.layouts, "too_large": sweep.too_large }));
        }
        output::print(&format!("{title}\n{}\n\n{}", lines.join("\n"), Table::of_sweep(&sweep))).map(drop)
    }
}
