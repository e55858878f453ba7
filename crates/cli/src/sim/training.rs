//! Training steps: from one of SimAI's files, and from a model.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tutti_sim::files::Output;
use tutti_sim::report::{self, Curve, Page, Summary, Table};
use tutti_sim::workload::{Forecast, Plan, Rows, Step, Training, Workload};
use tutti_sim::{Cluster, Fidelity, Options, Simulator, Subject, units};

use super::heading::{Heading, printable};
use super::save;
use super::setting::{Setting, Sizes};
use super::shape::{self, Shape};
use super::versus::{Cases, Question, Versus, command_line};
use crate::{Result, output};

#[derive(Args, Clone)]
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
#[derive(Args, Clone)]
pub struct File {
    /// The workload
    file: PathBuf,
    #[command(flatten)]
    setting: Setting,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    versus: Versus,
}

/// Time a transformer's training step, from its config.json or its shape
#[derive(Args, Clone)]
pub struct Generated {
    #[command(flatten)]
    shape: Shape,
    /// The layers of each stage, or of each part if they interleave, as in 7,9,9,7 [default: as even as can be]
    #[arg(long, value_name = "LAYERS", value_delimiter = ',', value_parser = units::count, help_heading = "Training")]
    #[arg(action = clap::ArgAction::Set)]
    stage_layers: Option<Vec<u32>>,
    #[command(flatten)]
    groups: Sizes,
    #[command(flatten)]
    setting: Setting,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    versus: Versus,
}

/// One step on one cluster.
struct Answer {
    name: String,
    cluster: String,
    step: Step,
    forecast: Option<Forecast>,
    curves: Vec<Curve>,
    lines: Vec<String>,
    accuracy: Vec<String>,
    json: Value,
}

impl Files {
    fn outputs(&self) -> Vec<Output<'_>> {
        vec![("--html", self.html.as_deref()), ("--trace", self.trace.as_deref())]
    }
}

impl Question for File {
    fn inputs(&self) -> Vec<PathBuf> {
        self.setting.inputs().chain([self.file.clone()]).collect()
    }

    fn outputs(&self) -> Vec<Output<'_>> {
        self.files.outputs()
    }
}

impl Question for Generated {
    fn inputs(&self) -> Vec<PathBuf> {
        self.setting.inputs().chain(self.shape.input()).collect()
    }

    fn outputs(&self) -> Vec<Output<'_>> {
        self.files.outputs()
    }
}

impl File {
    pub fn answer(&self) -> Result<()> {
        let healthy = self.setting.healthy().map(|setting| Self { setting, ..self.clone() });
        present(&self.versus.cases(self, healthy, Self::simulate)?, &self.setting, &self.files)
    }

    fn simulate(&self, is_own: bool) -> Result<Answer> {
        let rows = Rows::read(&self.file)?;
        let (cluster, world) = self.setting.cluster(rows.gpus(), rows.least_gpus())?;
        let mut workload = rows.workload(world)?;
        if rows.gpus().is_none() && !self.setting.has_size() {
            let note = format!("the header has no all_gpus, so there are {world}; --gpus sets another number");
            workload.notes.push(note);
        }
        simulate(&workload, None, &cluster, &self.setting, Some(&self.files).filter(|_| is_own))
    }
}

impl Generated {
    pub fn answer(&self) -> Result<()> {
        let healthy = self.setting.healthy().map(|setting| Self { setting, ..self.clone() });
        present(&self.versus.cases(self, healthy, Self::simulate)?, &self.setting, &self.files)
    }

    fn simulate(&self, is_own: bool) -> Result<Answer> {
        let model = self.shape.model()?;
        let (cluster, world) = self.setting.cluster(None, self.groups.product())?;
        let training = Training { stage_layers: self.stage_layers.clone(), ..self.shape.training() };
        let plan = Plan::new(&model, cluster.gpu, self.groups.of(world)?, training)?;
        let workload = plan.workload(&self.setting.options()?.constants);
        simulate(
            &workload,
            Some((&plan, self.shape.tokens)),
            &cluster,
            &self.setting,
            Some(&self.files).filter(|_| is_own),
        )
    }
}

/// `model` is the plan and the tokens of its run. Only the case that was asked about has `files`.
fn simulate(
    workload: &Workload,
    model: Option<(&Plan, f64)>,
    cluster: &Cluster,
    setting: &Setting,
    files: Option<&Files>,
) -> Result<Answer> {
    let options = setting.options()?;
    let groups = workload.parallelism;
    let step = workload.run(&Simulator::new(cluster, options.clone())?, files.is_some_and(|it| it.trace.is_some()))?;
    let mut curves = Vec::new();
    if files.is_some_and(|it| it.html.is_some()) {
        let quick = Simulator::new(cluster, Options { fidelity: Fidelity::Analytical, ..options.clone() })?;
        curves = Curve::of_step(workload, &step, &quick)?;
    }
    let mut json = json!(step);
    json["name"] = json!(workload.name);
    json["parallelism"] = json!(groups);
    let mut lines = vec![format!("{} ranks: {groups}", groups.world())];
    let forecast = model.map(|(plan, tokens)| plan.forecast(step.total_us, tokens));
    if let Some(((plan, _), forecast)) = model.zip(forecast) {
        let compute_us = step.stages.iter().map(|stage| stage.compute_us).sum::<f64>() / step.stages.len() as f64;
        (lines, json["model"]) = shape::trained(plan, &forecast, compute_us / step.total_us);
        shape::merge(&mut json, json!(forecast));
    }
    let subject = model.map_or(Subject::File, |(plan, _)| Subject::Step(plan));
    let notes = [workload.notes.clone(), cluster.straddling_in_step(groups), report::step_notes(&step)].concat();
    let heading = Heading::new(setting, cluster, &options, subject, &notes);
    lines.extend(heading.lines());
    let mut json = heading.json(json);
    let warning = Summary::new("", step.total_us, &step.stages[0], forecast).warning();
    json["notes"].as_array_mut().into_iter().for_each(|notes| notes.extend(warning.clone().map(Value::from)));
    let name = printable(&workload.name);
    Ok(Answer { name, cluster: heading.cluster(), accuracy: heading.accuracy(), step, forecast, curves, lines, json })
}

/// The conclusion as text: what cannot run, the figures, and how two cases compare.
pub fn conclusion(summaries: &[Summary]) -> String {
    let warning =
        |it: &Summary| Some(format!("{}: {}\n", format!("Does not fit {}", it.name).trim_end(), it.warning()?));
    let mut text: String = summaries.iter().filter_map(warning).collect();
    text += &Table::of_summaries(summaries).to_string();
    if let [first, second] = summaries {
        text += &format!("{}\n", second.against(first));
    }
    text
}

fn present(cases: &Cases<Answer>, setting: &Setting, files: &Files) -> Result<()> {
    let Answer { name, cluster, step, forecast, curves, accuracy, .. } = cases.own();
    let title = format!("{name}: {} a step", report::time(step.total_us));
    let summary = |(name, Answer { step, forecast, .. }): &(String, Answer)| {
        Summary::new(name, step.total_us, &step.stages[step.busiest_stage], *forecast)
    };
    let summaries: Vec<_> = cases.all.iter().map(summary).collect();
    let lines = cases.lines(|answer| &answer.lines);
    if let Some(file) = &files.trace {
        save(file, |out| report::step_trace(step, out))?;
    }
    if let Some(file) = &files.html {
        let page =
            Page::new(&title, cluster).conclusion(&summaries, cases.own, accuracy).basis(&lines, &command_line());
        let page = forecast.iter().fold(page.step(step), |page, forecast| page.memory(&forecast.memory));
        save(file, |out| out.write_all(page.curves(curves, None).links("the step", &step.links).finish().as_bytes()))?;
    }
    if setting.json {
        return output::print_json(&cases.json(|answer| &answer.json));
    }
    let stage =
        if step.stages.len() > 1 { format!("Stage {}, the busiest:\n", step.busiest_stage) } else { String::new() };
    let mut text =
        format!("{title}\n{}\n{}\n\n{stage}{}", conclusion(&summaries), lines.join("\n"), Table::of_breakdown(step));
    text.extend(forecast.map(|forecast| format!("\n{}", Table::of_memory(&forecast.memory))));
    if !step.calls.is_empty() {
        text += &format!("\n{}\n{}", Table::of_calls(step), Table::of_links(&step.links[..step.links.len().min(4)]));
    }
    output::print(&text).map(drop)
}
