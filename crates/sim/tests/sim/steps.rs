//! Training steps and their reports.

use tutti_sim::report::{self, Page};
use tutti_sim::workload::{Model, Rows, Step, Training};
use tutti_sim::{Axis, Blueprint, Cluster, Gpu, Options, Parallelism, Simulator};

use crate::{by_flows, h100, near, refused};

fn run(cluster: &Cluster, header: &str, rows: &[&str]) -> Step {
    let text = format!("HYBRID_TRANSFORMER {header}\n{}\n{}", rows.len(), rows.join("\n"));
    let workload = Rows::parse("test", &text).unwrap().workload(cluster.gpus()).unwrap();
    let step = workload.run(&Simulator::new(cluster, Options::default()).unwrap(), true).unwrap();
    for stage in &step.stages {
        near(stage.compute_us + stage.exposed_us.values().sum::<f64>(), step.total_us, 1e-9);
    }
    step
}

const LAYER: &str = "layer -1 10000000 NONE 0 20000000 NONE 0 0 NONE 0 0";

#[test]
fn the_bubble_is_that_of_1f1b() {
    for (stages, microbatches, interleave) in [(4, 8, 1), (4, 3, 1), (4, 8, 2), (2, 2, 4), (8, 16, 4)] {
        let header = format!("pp: {stages} ga: {microbatches} vpp: {interleave} pp_comm: 1024");
        let step = run(&h100(1), &header, &vec![LAYER; 4 * microbatches]);
        near(step.total_us, 120_000.0 * (microbatches as f64 + f64::from(stages - 1) / f64::from(interleave)), 0.002);
        let sends = step.spans.iter().filter(|span| span.call.is_some()).count();
        assert_eq!(sends, 2 * microbatches * (stages * interleave - 1) as usize);
    }
}

#[test]
fn a_slow_rank_holds_up_its_stage() {
    let mut cluster = h100(1);
    cluster.slow_down(5, 2.0).unwrap();
    let step = run(&cluster, "pp: 2 ga: 8", &[LAYER; 8]);
    assert_eq!(step.busiest_stage, 1);
    near(step.total_us, 30_000.0 * (2.0 * 8.0 + 1.0), 0.002);
}

#[test]
fn gradients_hide_behind_computation_and_contend_with_other_calls() {
    let sync = "sync -1 0 NONE 0 0 NONE 0 0 ALLREDUCE 1073741824 0";
    let (hidden, exposed) = (run(&h100(1), "", &[LAYER, sync]), run(&h100(1), "", &[sync, LAYER]));
    near(hidden.total_us, 30_000.0, 1e-9);
    near(exposed.total_us, 30_000.0 + exposed.calls[0].alone.time_us, 1e-9);
    near(exposed.stages[0].exposed_us[&Axis::Data], exposed.calls[0].alone.time_us, 1e-9);

    let both =
        run(&h100(1), "model_parallel_NPU_group: 2", &["split -1 0 NONE 0 0 ALLREDUCE 1073741824 0 NONE 0 0", sync]);
    near(both.total_us, both.calls.iter().map(|call| call.alone.time_us).sum(), 0.02);
}

#[test]
fn checkpoints_run_rows_again() {
    near(run(&h100(1), "checkpoints: 1 1 checkpoint_initiates: 1 3", &[LAYER; 4]).total_us, 150_000.0, 1e-9);
}

#[test]
fn a_models_step_has_its_computation_and_its_calls() {
    for (name, billions) in [("gpt3-175b", 175.0), ("llama3-70b", 70.6), ("llama3-405b", 405.8), ("mixtral-8x7b", 46.7)]
    {
        near(name.parse::<Model>().unwrap().parameters(), billions * 1e9, 0.005);
    }
    let (model, cluster, training): (Model, _, _) = ("mixtral-8x7b".parse().unwrap(), h100(8), Training::default());
    let workload = model.workload(Gpu::H100, Parallelism::new(64, 2, 2, 4).unwrap(), &training).unwrap();
    let step = workload.run(&Simulator::new(&cluster, Options::default()).unwrap(), false).unwrap();
    // Six operations for each token and active weight, and a tenth more for attention's scores.
    let compute_us = 6.0 * 12.9e9 * 64.0 * 4096.0 / (64.0 * 989e6 * 0.55);
    near(step.stages.iter().map(|stage| stage.compute_us).sum::<f64>() / 2.0, 1.05 * compute_us, 0.05);
    assert!(Axis::ALL.iter().all(|&axis| step.calls.iter().any(|call| call.group == axis)));
    assert_eq!(step.calls.iter().find(|call| call.group == Axis::Expert).unwrap().count, 16 * 4 * 4);
    refused(model.workload(Gpu::H100, Parallelism::new(64, 1, 1, 16).unwrap(), &training), "the 8 experts");
}

#[test]
fn a_sweep_ranks_the_layouts_that_fit() {
    let (model, training): (Model, _) = ("llama3-70b".parse().unwrap(), Training::default());
    let sweep = model.sweep(&h100(8), 64, &Options::default(), &training).unwrap();
    assert!(sweep.too_large > 0 && sweep.layouts.len() > 1 && sweep.layouts.is_sorted_by_key(|it| it.total_us));
    assert!(sweep.layouts.iter().all(|it| it.memory_gib <= 80.0 && it.utilization < training.efficiency));
    refused(
        model.sweep(&Blueprint::of(Gpu::A100).build().unwrap(), 8, &Options::default(), &training),
        "no layout fits",
    );
}

#[test]
fn names_stay_text() {
    let name = "<script>\"&'</script>";
    let step = run(&h100(1), "", &[&LAYER.replace("layer", name)]);
    let page = Page::new(name, &[name.into()]).step(&step).finish();
    assert!(!page.contains("<script") && page.contains("&lt;script&gt;&quot;&amp;"));
    let mut trace = Vec::new();
    report::step_trace(&step, &mut trace).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    assert!(
        trace["traceEvents"].as_array().unwrap().iter().any(|event| event["name"] == name && event["dur"] == 20_000.0)
    );
}

#[test]
fn rows_that_do_not_repeat_exactly_still_fill_the_pipeline() {
    let numbered = |at| LAYER.replace("layer", &format!("layer{at}"));
    let unlike = |at| format!("layer -1 10000000 ALLGATHER {at} 20000000 NONE 0 0 ALLREDUCE 8 0");
    for (rows, syncs) in [(Vec::from_iter((0..8).map(numbered)), 0), (Vec::from_iter((0..8).map(unlike)), 8)] {
        let step = run(&h100(1), "pp: 4 ga: 8", &Vec::from_iter(rows.iter().map(String::as_str)));
        near(step.total_us, 30_000.0 * (8.0 + 3.0), 0.002);
        assert_eq!(step.calls.iter().filter(|it| it.group == Axis::Data).map(|it| it.count).sum::<u64>(), syncs);
    }
}

fn generated(name: &str, gpu: Gpu, [tensor, stages, interleave]: [u32; 3]) -> (Step, Vec<String>) {
    let (world, training) = (tensor * stages, Training { interleave, global_batch: Some(16), ..Training::default() });
    let groups = Parallelism::new(world, tensor, stages, 1).unwrap();
    let workload = name.parse::<Model>().unwrap().workload(gpu, groups, &training).unwrap();
    let cluster = Blueprint { nodes: world / 8, ..Blueprint::of(gpu) }.build().unwrap();
    (workload.run(&Simulator::new(&cluster, Options::default()).unwrap(), false).unwrap(), workload.notes)
}

#[test]
fn an_h20_computes_at_its_own_rate() {
    let [slow, fast] = [Gpu::H20, Gpu::H100].map(|gpu| generated("llama3-8b", gpu, [8, 1, 1]).0.stages[0].compute_us);
    near(slow / fast, 989.0 / 148.0, 0.02);
}

#[test]
fn the_embedding_and_the_output_can_be_parts_of_their_own() {
    let [whole, parted] = [1, 8].map(|parts| generated("llama3-405b", Gpu::H100, [1, 16, parts]).0.stages);
    let [before, after] = [&whole, &parted].map(|stages| stages.iter().map(|stage| stage.compute_us).sum());
    near(after, before, 1e-6);
    near(parted[0].compute_us / parted[1].compute_us, 7.0 / 8.0, 0.01);
}

#[test]
fn more_ranks_than_heads_of_keys_are_noted() {
    let [fitting, over] = [8, 16].map(|tensor| generated("llama3-8b", Gpu::H100, [tensor, 1, 1]).1);
    assert!(fitting.is_empty() && over[0].contains("less than one head"), "{fitting:?} {over:?}");
}

#[test]
fn a_step_with_a_call_too_large_for_flows_is_refused_before_any_is_timed() {
    let text = "DATA model_parallel_NPU_group: 2\n1\nrow -1 1 ALLREDUCE 1024 1 NONE 0 1 ALLTOALL 1073741824 1";
    let options = Options { progress: |task, _| panic!("{task} began"), ..by_flows(crate::nccl("")) };
    let workload = Rows::parse("w", text).unwrap().workload(4096).unwrap();
    refused(workload.run(&Simulator::new(&h100(512), options).unwrap(), false), "analytical");
}
