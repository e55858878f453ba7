//! Training steps and their reports.

use tutti_sim::report::{self, Page, Summary};
use tutti_sim::workload::{Rows, Step};
use tutti_sim::{Axis, Cluster, Operation, Options, Simulator};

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
fn the_gathers_of_zero_3_are_the_data_groups() {
    let row = "layer -1 1000000 ALLGATHER 268435456 1000000 ALLGATHER 268435456 0 NONE 0 0";
    let step = run(&h100(2), "model_parallel_NPU_group: 1", &[row; 4]);
    let gathers = &step.calls[0];
    assert_eq!((gathers.group, gathers.collective, gathers.count), (Axis::Data, Operation::Allgather, 8));
    near(step.total_us, 8.0 * (1000.0 + gathers.alone.time_us), 1e-9);
    // With sequence parallelism, gathers come with reduce-scatters and stay the tensor group's.
    let split = run(&h100(2), "model_parallel_NPU_group: 1", &[row, &row.replace("ALLGATHER", "REDUCESCATTER")]);
    near(split.total_us, 4000.0, 1e-9);
}

#[test]
fn checkpoints_run_rows_again() {
    near(run(&h100(1), "checkpoints: 1 1 checkpoint_initiates: 1 3", &[LAYER; 4]).total_us, 150_000.0, 1e-9);
}

#[test]
fn names_stay_text() {
    let name = "<script>\"&'</script>";
    let step = run(&h100(1), "", &[&LAYER.replace("layer", name)]);
    let summaries = [(); 2].map(|()| Summary::new(name, step.total_us, &step.stages[0], None));
    let page = Page::new(name, name)
        .conclusion(&summaries, 0, &[name.into()])
        .basis(&[name.into()], name)
        .step(&step)
        .finish();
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
    let unlike = |at| format!("layer -1 10000000 ALLTOALL {at} 20000000 NONE 0 0 ALLREDUCE 8 0");
    for (rows, syncs) in [(Vec::from_iter((0..8).map(numbered)), 0), (Vec::from_iter((0..8).map(unlike)), 8)] {
        let step = run(&h100(1), "pp: 4 ga: 8", &Vec::from_iter(rows.iter().map(String::as_str)));
        near(step.total_us, 30_000.0 * (8.0 + 3.0), 0.002);
        assert_eq!(step.calls.iter().filter(|it| it.group == Axis::Data).map(|it| it.count).sum::<u64>(), syncs);
    }
}

#[test]
fn a_step_with_a_call_too_large_for_flows_is_refused_before_any_is_timed() {
    let text = "DATA model_parallel_NPU_group: 2\n1\nrow -1 1 ALLREDUCE 1024 1 NONE 0 1 ALLTOALL 1073741824 1";
    let options = Options { progress: |task, _| panic!("{task} began"), ..by_flows(crate::nccl("")) };
    let workload = Rows::parse("w", text).unwrap().workload(4096).unwrap();
    refused(workload.run(&Simulator::new(&h100(512), options).unwrap(), false), "analytical");
}
