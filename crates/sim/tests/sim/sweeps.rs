//! The search for layouts.

use tutti_sim::workload::{Model, Plan, Recompute, Search, Sharding, Sweep, Training};
use tutti_sim::{Axis, Constants, Simulator};

use crate::{h100, nccl, refused};

fn batch(samples: u32) -> Search {
    Search {
        training: Training { global_batch: Some(samples), ..Training::default() },
        tokens: 1e12,
        ..Search::default()
    }
}

fn sweep(model: &Model, gpus: u32, search: &Search) -> tutti_sim::Result<Sweep> {
    model.sweep(&h100(gpus / 8), gpus, &nccl(""), search)
}

#[test]
fn a_sweep_ranks_the_layouts_that_fit_and_says_why_it_drops_the_others() {
    let model = "llama3-70b".parse().unwrap();
    let Sweep { layouts, dropped, too_large, .. } = sweep(&model, 64, &batch(32)).unwrap();
    assert!(layouts.len() > 1 && layouts.is_sorted_by_key(|it| it.total_us));
    assert!(layouts.iter().all(|it| it.forecast.memory.fits()));
    let why = |cause| dropped.iter().find(|set| set.cause == cause).map_or("", |set| &set.why);
    assert!(why("slower").contains("is estimated at") && why("shape").contains("does not divide the global batch"));
    assert_eq!(too_large, dropped.iter().filter(|set| set.cause == "memory").count());

    let cluster = h100(8);
    let simulator = Simulator::new(&cluster, nccl("")).unwrap();
    let plan = Plan::new(&model, cluster.gpu, layouts[0].parallelism, layouts[0].training.clone()).unwrap();
    assert_eq!(plan.workload(&Constants::default()).run(&simulator, false).unwrap().total_us, layouts[0].total_us);
    refused(sweep(&model, 8, &batch(32)), "no layout fits 8 GPUs");
}

#[test]
fn a_sweep_turns_to_each_choice_where_it_is_needed() {
    let best = |model: &Model, gpus, search: &Search| sweep(model, gpus, search).unwrap().layouts.remove(0);
    let large: Model = "llama3-70b".parse().unwrap();
    let unsplit = best(&large, 64, &Search { sizes: [Some(1); 4], ..batch(64) }).training;
    assert_eq!((unsplit.sharding, unsplit.recompute), (Sharding::Full, Recompute::Full));
    assert!(
        best(&large, 64, &Search { sizes: [Some(8), Some(8), Some(1), None], ..batch(16) }).training.interleave > 1
    );
    let long = Model { sequence: 131_072, ..large };
    assert!(best(&long, 128, &batch(8)).parallelism.size(Axis::Context) > 1);
    assert!(best(&Model { sequence: 512, ..Model::new(12, 1024) }, 8, &batch(512)).training.micro_batch > 1);
}

#[test]
fn a_context_group_leaves_a_rank_few_tokens_only_for_a_clear_gain() {
    let model: Model = "llama3-8b".parse().unwrap();
    let roomy = sweep(&model, 64, &batch(256)).unwrap();
    assert!(roomy.layouts.iter().all(|it| it.parallelism.size(Axis::Context) <= 2));
    assert!(roomy.dropped.iter().any(|set| set.cause == "context" && set.why.contains("only 2048 tokens")));
    // One sample cannot fill a pipeline.
    let narrow = sweep(&"llama3-70b".parse().unwrap(), 128, &batch(1)).unwrap();
    assert!(narrow.layouts[0].parallelism.size(Axis::Context) > 2);
}

#[test]
fn a_sweep_keeps_to_what_is_given() {
    let search = Search { sizes: [None, Some(2), None, None], recompute: Some(Recompute::Selective), ..batch(64) };
    let layouts = sweep(&"mixtral-8x7b".parse().unwrap(), 32, &search).unwrap().layouts;
    assert!(
        layouts
            .iter()
            .all(|it| it.parallelism.size(Axis::Pipeline) == 2 && it.training.recompute == Recompute::Selective)
    );
    assert!(layouts.iter().any(|it| it.parallelism.size(Axis::Expert) > 1));
}
