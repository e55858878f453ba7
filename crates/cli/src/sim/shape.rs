//! The flags that describe a model and how it is trained.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tutti_sim::units;
use tutti_sim::workload::{Forecast, Model, Plan, Precision, Recompute, Search, Sharding, Training};

use super::setting::Sizes;
use crate::Result;

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct Shape {
    /// gpt3-13b, gpt3-175b, llama3-8b, llama3-70b, llama3-405b, mixtral-8x7b, mixtral-8x22b, qwen3-30b-a3b,
    /// qwen3-235b-a22b or deepseek-v3; flags overrule it
    model: Option<Model>,
    /// A Hugging Face config.json, or its folder; flags overrule it
    #[arg(long, value_name = "FILE", conflicts_with = "model")]
    config: Option<PathBuf>,
    /// How many layers
    #[arg(long, value_parser = units::count)]
    layers: Option<u32>,
    /// The width of the activations
    #[arg(long, value_parser = units::count)]
    hidden: Option<u32>,
    /// The heads of attention [default: hidden / 128]
    #[arg(long, value_parser = units::count)]
    heads: Option<u32>,
    /// The width of the keys [default: hidden]
    #[arg(long, value_parser = units::count)]
    key_value: Option<u32>,
    /// The width of a feed-forward block or an expert [default: 4 x hidden]
    #[arg(long, alias = "ffn", value_parser = units::count)]
    feed_forward: Option<u32>,
    /// Such a block has three matrices
    #[arg(long)]
    gated: bool,
    /// The experts of a layer [default: 1]
    #[arg(long, value_parser = units::count)]
    experts: Option<u32>,
    /// The experts that a token goes to [default: 1]
    #[arg(long, value_parser = units::count)]
    top_k: Option<u32>,
    /// The tokens that it knows [default: 50257]
    #[arg(long, value_parser = units::count)]
    vocabulary: Option<u32>,
    /// The tokens of a sample, as in 8192 or 128k [default: the model's up to 8k, else 2048]
    #[arg(long, value_parser = units::count)]
    sequence: Option<u32>,
    /// The samples of a step [default: a microbatch for each GPU]
    #[arg(long, help_heading = "Training", value_parser = units::count)]
    global_batch: Option<u32>,
    /// The samples of a microbatch [default: 1, and a sweep searches it]
    #[arg(long, value_parser = units::count, help_heading = "Training")]
    micro_batch: Option<u32>,
    /// The parts of the model on each stage [default: 1, and a sweep searches it]
    #[arg(long, alias = "vpp", value_parser = units::count, help_heading = "Training")]
    interleave: Option<u32>,
    /// bf16 or fp8
    #[arg(long, default_value = "bf16", help_heading = "Training")]
    precision: Precision,
    /// What the backward pass computes again: none, selective, or full if alone [default: none, and a sweep searches it]
    #[arg(long, num_args = 0..=1, default_missing_value = "full", help_heading = "Training")]
    recompute: Option<Recompute>,
    /// What data groups share out: none, optimizer, or full as in FSDP [default: optimizer, and a sweep searches it]
    #[arg(long, help_heading = "Training")]
    sharding: Option<Sharding>,
    /// Every rank of a tensor group has all tokens between the matrices
    #[arg(long, help_heading = "Training")]
    no_sequence_parallel: bool,
    /// Take all computation at this share of the GPU's peak, as in 55% [default: a model of the kernels]
    #[arg(long, value_parser = units::share, help_heading = "Training")]
    efficiency: Option<f64>,
    /// The tokens of the whole run, for its days and GPU-hours
    #[arg(long, value_parser = units::tokens, default_value = "1T", help_heading = "Training")]
    pub tokens: f64,
}

impl Shape {
    /// The file that it reads.
    pub fn input(&self) -> Option<PathBuf> {
        self.config.as_deref().map(Model::file)
    }

    pub fn model(&self) -> Result<Model> {
        let known = self.config.as_deref().map(Model::read).transpose()?.or(self.model.clone());
        let custom = self.layers.zip(self.hidden).map(|(layers, hidden)| Model::new(layers, hidden));
        let mut model = known.clone().or(custom).ok_or("name a model, or give --config, or --layers and --hidden")?;
        model.set_hidden(self.hidden.unwrap_or(model.hidden));
        let flags = [
            (&mut model.layers, self.layers),
            (&mut model.heads, self.heads),
            (&mut model.key_value, self.key_value),
            (&mut model.feed_forward, self.feed_forward),
            (&mut model.experts, self.experts),
            (&mut model.top_k, self.top_k),
            (&mut model.vocabulary, self.vocabulary),
        ];
        flags.into_iter().for_each(|(size, given)| *size = given.unwrap_or(*size));
        model.is_gated |= self.gated;
        if known.is_some_and(|known| known != model) {
            model.name.insert_str(0, "modified ");
        }
        model.sequence = self.sequence.unwrap_or(model.sequence);
        Ok(model)
    }

    pub fn training(&self) -> Training {
        let usual = Training::default();
        Training {
            global_batch: self.global_batch,
            micro_batch: self.micro_batch.unwrap_or(usual.micro_batch),
            interleave: self.interleave.unwrap_or(usual.interleave),
            stage_layers: None,
            precision: self.precision,
            recompute: self.recompute.unwrap_or(usual.recompute),
            sharding: self.sharding.unwrap_or(usual.sharding),
            is_sequence_parallel: !self.no_sequence_parallel,
            efficiency: self.efficiency,
        }
    }

    pub fn search(&self, groups: &Sizes) -> Search {
        let Self { micro_batch, interleave, recompute, sharding, tokens, .. } = *self;
        let training = self.training();
        Search {
            training,
            sizes: groups.given(),
            expert_tensor: groups.etp,
            micro_batch,
            interleave,
            recompute,
            sharding,
            tokens,
        }
    }
}

/// Lines, and JSON's `model`, that say what a step trains. It computes for the share `computing` of its time.
pub fn trained(plan: &Plan, forecast: &Forecast, computing: f64) -> (Vec<String>, Value) {
    let Plan { model, groups, training, .. } = plan;
    let weights = model.parameters();
    let samples = training.samples(groups.world());
    let efficiency = training.efficiency.unwrap_or(forecast.utilization / computing);
    let mut keys = json!(model);
    merge(&mut keys, json!(training));
    let recompute = training.recompute != Recompute::None;
    merge(&mut keys, json!({ "weights": weights as u64, "global_batch": samples, "efficiency": efficiency }));
    merge(&mut keys, json!({ "recompute": recompute, "stage_layers": plan.stage_layers() }));
    let lines = vec![
        format!("{:.1} B weights; a step has {samples} samples of {} tokens", weights / 1e9, model.sequence),
        format!("{} ranks: {groups}; {training}", groups.world()),
        format!(
            "While it computes, a GPU reaches {:.0} % of its peak of {} TFLOP/s",
            100.0 * efficiency,
            plan.peak_teraflops()
        ),
    ];
    (lines, keys)
}

/// Adds the keys of one object to another.
pub fn merge(object: &mut Value, more: Value) {
    if let Value::Object(object) = object
        && let Value::Object(more) = more
    {
        object.extend(more);
    }
}
