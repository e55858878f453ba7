//! The layouts of a model on a cluster.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tutti_sim::Subject;
use tutti_sim::files::Output;
use tutti_sim::report::{self, Page, Summary, Table};
use tutti_sim::workload::{self, Plan};

use super::heading::Heading;
use super::save;
use super::setting::{Setting, Sizes};
use super::shape::{self, Shape};
use super::training::conclusion;
use super::versus::{Question, Versus, command_line};
use crate::{Result, output};

/// Rank the parallel layouts of a model on a cluster
#[derive(Args, Clone)]
pub struct Sweep {
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    groups: Sizes,
    #[command(flatten)]
    setting: Setting,
    /// Write a report
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    html: Option<PathBuf>,
    #[command(flatten)]
    versus: Versus,
}

struct Answer {
    title: String,
    /// The fastest layout, as the flags of `tutti sim model`.
    best: String,
    sweep: workload::Sweep,
    /// What fewer GPUs would gain.
    advice: Option<String>,
    lines: Vec<String>,
    accuracy: Vec<String>,
    json: Value,
}

impl Question for Sweep {
    fn inputs(&self) -> Vec<PathBuf> {
        self.setting.inputs().chain(self.shape.input()).collect()
    }

    fn outputs(&self) -> Vec<Output<'_>> {
        vec![("--html", self.html.as_deref())]
    }
}

impl Sweep {
    fn search(&self) -> Result<Answer> {
        let model = self.shape.model()?;
        let (cluster, world) = self.setting.cluster(None, self.groups.product())?;
        let options = self.setting.options()?;
        let search = self.shape.search(&self.groups);
        let sweep = model.sweep(&cluster, world, &options, &search);
        let best = sweep.as_ref().ok().map(|sweep| &sweep.layouts[0]);
        let cluster_of = |gpus| self.setting.with_gpus(gpus).cluster(None, 1).ok().map(|(cluster, _)| cluster);
        let fewer = model.on_fewer_gpus(world, best, cluster_of, &options, &search);
        let advice = fewer.as_ref().map(|fewer| fewer.advice(best));
        let sweep = sweep.map_err(|cause| match &advice {
            Some(advice) => format!("{cause}. {advice}"),
            None => cause.to_string(),
        })?;
        let best = &sweep.layouts[0];
        let plan = Plan::new(&model, cluster.gpu, best.parallelism, best.training.clone())?;
        let notes = [plan.workload(&options.constants).notes, cluster.straddling_in_step(plan.groups)].concat();
        let heading = Heading::new(&self.setting, &cluster, &options, Subject::Step(&plan), &notes);
        let (lines, keys) = shape::trained(&plan, &best.forecast, best.breakdown.compute_us / best.total_us);
        let mut json = json!(sweep);
        json["model"] = keys;
        json["fewer_gpus"] = json!(fewer);
        Ok(Answer {
            title: format!("{} on {world} GPUs: {} a step", model.name, report::time(best.total_us)),
            best: plan.flags(),
            lines: [lines, heading.lines()].concat(),
            accuracy: heading.accuracy(),
            json: heading.json(json),
            sweep,
            advice,
        })
    }

    pub fn answer(&self) -> Result<()> {
        let healthy = self.setting.healthy().map(|setting| Self { setting, ..self.clone() });
        let cases = self.versus.cases(self, healthy, |question, _| question.search())?;
        let Answer { title, best, sweep, accuracy, .. } = cases.own();
        let summary = |(name, answer): &(String, Answer)| {
            let best = &answer.sweep.layouts[0];
            Summary::new(name, best.total_us, &best.breakdown, Some(best.forecast))
        };
        let summaries: Vec<_> = cases.all.iter().map(summary).collect();
        let lines = cases.lines(|answer| &answer.lines);
        let best = format!("The fastest layout is {best}");
        let advice = |(name, answer): &(String, Answer)| {
            let advice = answer.advice.as_ref()?;
            Some(if name.is_empty() { advice.clone() } else { format!("({name}) {advice}") })
        };
        let advice: Vec<_> = cases.all.iter().filter_map(advice).collect();
        if let Some(file) = &self.html {
            let remarks = [advice.as_slice(), accuracy.as_slice()].concat();
            let page =
                Page::new(title, &best).conclusion(&summaries, cases.own, &remarks).basis(&lines, &command_line());
            save(file, |out| out.write_all(page.sweep(sweep).finish().as_bytes()))?;
        }
        if self.setting.json {
            return output::print_json(&cases.json(|answer| &answer.json));
        }
        let layouts = Table::of_layouts(&sweep.layouts);
        let advice: String = advice.iter().map(|line| format!("{line}\n")).collect();
        let mut text =
            format!("{title}\n{best}\n{advice}{}\n{}\n\n{layouts}", conclusion(&summaries), lines.join("\n"));
        if !sweep.dropped.is_empty() {
            text += &format!("\n{}", Table::of_dropped(&sweep.dropped, 4));
            text += "--json lists them all. --tp, --pp, --cp and --ep keep the search to some sizes.\n";
        }
        output::print(&text).map(drop)
    }
}
