//! Models from their files, their memory, and what each choice of training does to a step.

use serde_json::{Value, json};
use tutti_sim::Operation::{Allgather, Allreduce, Alltoall, ReduceScatter};
use tutti_sim::workload::{Memory, Model, Plan, Precision, Recompute, Sharding, Step, Training};
use tutti_sim::{Axis, Blueprint, Constants, Gpu, Operation, Parallelism, Simulator};

use crate::{nccl, near, refused};

fn parsed(config: &Value) -> tutti_sim::Result<Model> {
    Model::parse("c.json", &config.to_string())
}

fn with(mut config: Value, more: &Value) -> Value {
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config
}

/// The keys of a model like Llama: layers, hidden, heads, heads of keys, feed-forward and vocabulary.
fn decoder(kind: &str, [layers, hidden, heads, key_heads, inner, words]: [u32; 6]) -> Value {
    json!({
        "model_type": kind, "num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads,
        "num_key_value_heads": key_heads, "intermediate_size": inner, "vocab_size": words,
    })
}

fn llama() -> Value {
    decoder("llama", [32, 4096, 32, 8, 14336, 128_256])
}

#[test]
fn each_kind_of_config_has_the_weights_that_its_makers_state() {
    let gpt = json!({
        "model_type": "gpt2", "n_layer": 48, "n_embd": 1600, "n_head": 25, "n_inner": null, "vocab_size": 50257,
    });
    let mixtral = json!({ "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": null });
    let qwen = json!({
        "head_dim": 128, "moe_intermediate_size": 1536, "num_experts": 128, "num_experts_per_tok": 8,
        "mlp_only_layers": [],
    });
    let deepseek = json!({
        "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128,
    });
    for (config, billions, preset) in [
        (gpt, 1.558, None),
        (llama(), 8.03, Some("llama3-8b")),
        (decoder("mistral", [32, 4096, 32, 8, 14336, 32000]), 7.24, None),
        (with(decoder("mixtral", [32, 4096, 32, 8, 14336, 32000]), &mixtral), 46.7, Some("mixtral-8x7b")),
        (decoder("qwen3", [64, 5120, 64, 8, 25600, 151_936]), 32.8, None),
        (with(decoder("qwen3", [36, 2560, 32, 8, 9728, 151_936]), &json!({ "tie_word_embeddings": true })), 4.02, None),
        (with(decoder("qwen3_moe", [94, 4096, 64, 4, 12288, 151_936]), &qwen), 235.1, Some("qwen3-235b-a22b")),
        (with(decoder("deepseek_v3", [61, 7168, 128, 128, 18432, 129_280]), &deepseek), 671.0, Some("deepseek-v3")),
    ] {
        let model = parsed(&config).unwrap();
        near(model.parameters(), billions * 1e9, 0.003);
        if let Some(preset) = preset.map(|name| name.parse::<Model>().unwrap()) {
            assert_eq!(Model { name: preset.name.clone(), sequence: preset.sequence, ..model }, preset);
        }
    }
    for (name, billions) in
        [("gpt3-175b", 175.0), ("llama3-70b", 70.6), ("llama3-405b", 405.8), ("qwen3-30b-a3b", 30.5)]
    {
        near(name.parse::<Model>().unwrap().parameters(), billions * 1e9, 0.005);
    }
}

#[test]
fn a_config_that_cannot_be_used_is_refused_with_its_cause() {
    for (change, cause) in [
        (
            json!({ "model_type": "mamba" }),
            "c.json: the model_type `mamba` is not known; the known ones are gpt2, llama",
        ),
        (json!({ "model_type": null }), "`model_type` is missing"),
        (json!({ "hidden_size": null }), "the key `hidden_size` is missing"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` must not be 0"),
        (json!({ "num_hidden_layers": 1.5 }), "`num_hidden_layers` must be a whole number"),
        (json!({ "num_hidden_layers": 4_000_000_000_u32 }), "layers must be from 1 to 4096"),
        (
            json!({ "model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3 }),
            "top_k must be from 1 to 2",
        ),
    ] {
        refused(parsed(&with(llama(), &change)), cause);
    }
    refused(Model::parse("c.json", "{\n\"a\": 1,\n}"), "c.json:3: this is not a config.json: it stops being JSON");
    refused(Model::parse("c.json", "{\"a\": "), "it is cut short");
}

/// A model's step on one of its GPU's usual clusters.
struct Trial {
    model: Model,
    gpu: Gpu,
    groups: Parallelism,
    training: Training,
}

impl Trial {
    /// `sizes` are those of the tensor, pipeline, context and expert groups.
    fn new(name: &str, world: u32, sizes: [u32; 4]) -> Self {
        let groups = Parallelism::folded(world, sizes, None).unwrap();
        let training = Training { global_batch: Some(32), ..Training::default() };
        Self { model: name.parse().unwrap(), gpu: Gpu::H100, groups, training }
    }

    fn with(mut self, change: impl FnOnce(&mut Training)) -> Self {
        change(&mut self.training);
        self
    }

    fn plan(&self) -> tutti_sim::Result<Plan<'_>> {
        Plan::new(&self.model, self.gpu, self.groups, self.training.clone())
    }

    fn memory(&self) -> Memory {
        self.plan().unwrap().memory()
    }

    fn notes(&self) -> Vec<String> {
        self.plan().unwrap().workload(&Constants::default()).notes
    }

    fn step(&self) -> Step {
        let cluster = Blueprint { nodes: self.groups.world() / 8, ..Blueprint::of(self.gpu) }.build().unwrap();
        let workload = self.plan().unwrap().workload(&Constants::default());
        workload.run(&Simulator::new(&cluster, nccl("")).unwrap(), false).unwrap()
    }

    fn compute_us(&self) -> f64 {
        self.step().stages.iter().map(|stage| stage.compute_us).sum()
    }
}

/// The bytes of all such calls of the busiest stage.
fn bytes(step: &Step, axis: Axis, operation: Operation) -> f64 {
    let calls = step.calls.iter().filter(|call| (call.group, call.collective) == (axis, operation));
    calls.map(|call| (call.count * call.alone.bytes) as f64).sum()
}

const GIB: f64 = (1 << 30) as f64;

#[test]
fn a_given_efficiency_is_that_of_all_the_models_operations() {
    let trial = Trial::new("llama3-8b", 8, [1; 4]).with(|it| it.efficiency = Some(0.5));
    let operations = 6.0 * (8.03e9 - 128_256.0 * 4096.0) + 6.0 * 32.0 * 4096.0 * 8192.0;
    near(trial.model.operations(), operations, 0.001);
    near(trial.compute_us(), 4.0 * 8192.0 * operations / (0.5 * 989e6), 0.01);
    let slow = Trial { gpu: Gpu::H20, ..Trial::new("llama3-8b", 8, [1; 4]).with(|it| it.efficiency = Some(0.5)) };
    near(slow.compute_us() / trial.compute_us(), 989.0 / 148.0, 0.02);
}

#[test]
fn a_forecast_counts_the_whole_run() {
    let trial = Trial::new("llama3-8b", 8, [1; 4]);
    let forecast = trial.plan().unwrap().forecast(2e6, 86_400.0 * 32.0 * 8192.0);
    assert_eq!([forecast.tokens_per_s, forecast.days, forecast.gpu_hours], [16.0 * 8192.0, 2.0, 8.0 * 48.0]);
    near(forecast.utilization, 16.0 * 8192.0 * trial.model.operations() / (8.0 * 989e12), 1e-9);
}

#[test]
fn fp8_speeds_up_only_the_matrices() {
    let trial = |precision| Trial::new("llama3-70b", 8, [8, 1, 1, 1]).with(|it| it.precision = precision);
    let gain = trial(Precision::Bf16).compute_us() / trial(Precision::Fp8).compute_us();
    assert!((1.2..1.7).contains(&gain), "{gain}");
    refused(Trial { gpu: Gpu::A100, ..trial(Precision::Fp8) }.plan(), "cannot compute in fp8");
}

#[test]
fn recomputation_trades_time_for_memory() {
    let trials = [Recompute::None, Recompute::Selective, Recompute::Full]
        .map(|recompute| Trial::new("gpt3-175b", 64, [8, 8, 1, 1]).with(|it| it.recompute = recompute));
    let [none_us, selective_us, full_us] = trials.each_ref().map(Trial::compute_us);
    assert!((1.005..1.08).contains(&(selective_us / none_us)), "{selective_us} {none_us}");
    near(full_us / none_us, 4.0 / 3.0, 0.02);
    // The first stage holds 96 layers' activations. Without dropout's masks, each has 32 bytes for an element of its input.
    let input_gib = 2048.0 * 12288.0 / 8.0 / GIB;
    let [none, selective, full] = trials.map(|trial| trial.memory().activations_gib / input_gib);
    near(none, 97.0 * 32.0, 1e-9);
    near(selective, 96.0 * 20.0 + 64.0, 1e-9);
    near(full, 96.0 * 2.0 + 64.0, 1e-9);
}

#[test]
fn sharding_shares_out_the_state_and_changes_the_calls() {
    let trials = [Sharding::None, Sharding::Optimizer, Sharding::Full]
        .map(|sharding| Trial::new("llama3-8b", 16, [1; 4]).with(|it| it.sharding = sharding));
    let weights = trials[0].model.parameters();
    let state = |it: Memory| (it.weights_gib + it.gradients_gib + it.optimizer_gib) * GIB / weights;
    let [none, optimizer, full] = trials.each_ref().map(|trial| state(trial.memory()));
    near(none, 18.0, 1e-9);
    near(optimizer, 6.0 + 12.0 / 16.0, 1e-9);
    assert!((18.0 / 16.0..1.8).contains(&full), "{full}");

    let calls =
        |step: Step| [Allreduce, ReduceScatter, Allgather].map(|it| (bytes(&step, Axis::Data, it) / weights).round());
    // FSDP gathers for both passes of each of the two microbatches.
    assert_eq!(trials.map(|trial| calls(trial.step())), [[4.0, 0.0, 0.0], [0.0, 4.0, 2.0], [0.0, 8.0, 8.0]]);
}

#[test]
fn without_sequence_parallelism_a_tensor_group_makes_allreduces() {
    let [with, without] =
        [true, false].map(|is_on| Trial::new("llama3-8b", 8, [8, 1, 1, 1]).with(|it| it.is_sequence_parallel = is_on));
    assert!(without.memory().activations_gib > 2.0 * with.memory().activations_gib);
    let activations = 32.0 * 2.0 * 8192.0 * 4096.0;
    assert_eq!(bytes(&without.step(), Axis::Tensor, Allreduce), (32.0 * 4.0 + 1.0) * activations);
    assert_eq!(bytes(&with.step(), Axis::Tensor, Allreduce), 0.0);
}

#[test]
fn a_context_group_shares_out_the_tokens_and_passes_keys_round() {
    let [whole, shared] = [1, 4].map(|context| Trial::new("llama3-8b", 8, [1, 1, context, 1]));
    near(shared.memory().activations_gib, whole.memory().activations_gib / 4.0, 1e-9);
    let step = shared.step();
    assert_eq!(step.microbatches, 16);
    let keys_and_values = 16.0 * 32.0 * 2.0 * 8192.0 * 2048.0;
    assert_eq!([Allgather, ReduceScatter].map(|it| bytes(&step, Axis::Context, it) / keys_and_values), [2.0, 1.0]);
    refused(Trial::new("llama3-8b", 24, [1, 1, 3, 1]).plan(), "context 3 does not divide the sequence");
}

#[test]
fn experts_are_folded_over_the_ranks_of_a_stage() {
    let trial = Trial::new("qwen3-235b-a22b", 256, [2, 8, 1, 32]);
    let sizes = [Axis::Data, Axis::Expert, Axis::ExpertTensor, Axis::ExpertData].map(|axis| trial.groups.size(axis));
    assert_eq!(sizes, [16, 32, 1, 1]);
    assert_eq!(Vec::from_iter(trial.groups.group(Axis::Expert, 37)), Vec::from_iter(32..64));

    let step = Trial::new("mixtral-8x7b", 64, [2, 2, 1, 4]).step();
    // Two microbatches, 16 layers, there and back in both passes, and two copies of a rank's 2,048 tokens.
    assert_eq!(bytes(&step, Axis::Expert, Alltoall), 2.0 * 16.0 * 4.0 * (2.0 * 2048.0 * 2.0 * 4096.0));
    assert!(Axis::ALL.iter().all(|&axis| (axis == Axis::Context) != step.calls.iter().any(|call| call.group == axis)));
    refused(Trial::new("mixtral-8x7b", 32, [1, 1, 1, 16]).plan(), "the 8 experts");
}

#[test]
fn stages_may_have_unequal_layers() {
    let trial = |layers: Option<Vec<u32>>| Trial::new("llama3-8b", 8, [2, 4, 1, 1]).with(|it| it.stage_layers = layers);
    // The last stage has the output layer too, so the step is shorter if it has fewer layers.
    let [even, shifted] = [None, Some(vec![9, 8, 8, 7])].map(|layers| trial(layers).step());
    near(shifted.stages[0].compute_us / even.stages[0].compute_us, 9.0 / 8.0, 0.01);
    assert!(shifted.total_us < even.total_us);
    refused(trial(Some(vec![8, 8, 8, 9])).plan(), "adds up to 33, but the model has 32 layers");
    refused(trial(Some(vec![16, 16])).plan(), "has 2 numbers");

    let parts =
        Trial::new("llama3-405b", 16, [1, 16, 1, 1]).with(|it| it.interleave = 8).plan().unwrap().stage_layers();
    assert_eq!(parts, [vec![0], vec![1; 126], vec![0]].concat());
}

#[test]
fn interleaved_steps_need_a_microbatch_for_each_stage_and_then_complete() {
    for (stages, interleave) in [(2, 2), (4, 3), (8, 4)] {
        for samples in 1..=2 * stages + 1 {
            let trial = Trial::new("llama3-8b", 8, [8 / stages, stages, 1, 1]);
            let trial = trial.with(|it| (it.interleave, it.global_batch) = (interleave, Some(samples)));
            if samples < stages {
                refused(trial.plan(), "interleaving needs a microbatch for each of the");
                continue;
            }
            let step = trial.step();
            assert!(step.passes.iter().all(|passes| passes.len() as u32 == 2 * samples * interleave));
        }
    }
}

#[test]
fn more_ranks_than_heads_of_keys_are_noted() {
    let [fitting, over] = [8, 16].map(|tensor| Trial::new("llama3-8b", tensor, [tensor, 1, 1, 1]).notes());
    assert!(fitting.is_empty() && over[0].contains("less than one head"), "{fitting:?} {over:?}");
}

#[test]
fn heads_of_keys_divide_the_heads() {
    refused(parsed(&decoder("llama", [32, 4096, 32, 5, 14336, 32000])), "the 5 heads of keys do not divide the 32");
    refused(parsed(&decoder("llama", [32, 4096, 32, 64, 14336, 32000])), "the 64 heads of keys");
    for (name, hidden, key_value) in [("llama3-8b", 128, 128), ("llama3-8b", 6144, 1024), ("gpt3-13b", 4096, 4096)] {
        let mut model: Model = name.parse().unwrap();
        model.set_hidden(hidden);
        assert_eq!(model.key_value, key_value);
    }
}

#[test]
fn a_language_model_is_found_inside_another_model() {
    let nested = |inner: Value| parsed(&json!({ "model_type": "llava", "text_config": inner }));
    let model = nested(llama()).unwrap();
    assert!(model.notes[0].contains("only the language model"));
    assert_eq!(Model { notes: Vec::new(), ..model }, parsed(&llama()).unwrap());
    refused(nested(json!({ "model_type": "llama" })), "in `text_config`, the key `num_hidden_layers` is missing");
}

#[test]
fn pythons_infinity_matters_only_in_a_key_that_is_used() {
    let text = llama().to_string();
    let unused = text.replacen('{', r#"{"x": [Infinity, -Infinity, NaN], "y": "\" NaN \\", "#, 1);
    assert_eq!(Model::parse("c.json", &unused), parsed(&llama()));
    refused(Model::parse("c.json", &text.replace("14336", "Infinity")), "`intermediate_size` must be a whole number");
}
