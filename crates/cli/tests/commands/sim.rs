//! `tutti sim`.

use serde_json::json;

use crate::{json, printed, refused, tutti};

#[test]
fn a_collective_is_timed_in_the_order_asked() {
    let words = "sim collective allreduce --gpu h100 --nodes 2 --gpus-per-node 8 --fabric efa --nics-per-node 32 --nic-gbit 100";
    let answer = json(&mut tutti(&format!("{words} --sizes 1G,1024 --as nccl --algorithm ring")));
    let [large, small] = [0, 1].map(|at| &answer["results"][at]);
    assert_eq!((&large["bytes"], &small["bytes"], &small["protocol"]), (&(1 << 30).into(), &1024.into(), &"ll".into()));
    assert!(large["time_us"].as_f64() > small["time_us"].as_f64());
    refused(&mut tutti(&format!("{words} --algorithm nvls")), "add --as nccl");
    refused(&mut tutti(&format!("{words} --group tensor --tp 3")), "does not divide");
    let groups = json(&mut tutti("sim groups --gpu h100 --gpus 32 --tp 8 --rank 9"));
    assert_eq!(groups["groups"]["data"]["channels"]["rings"][0], json!([1, 9, 17, 25]));
}

#[test]
fn answers_are_written_to_files() {
    let folder = tempfile::tempdir().unwrap();
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let ring = "sim collective allgather --gpu a100 --gpus 4 --algorithm ring --sizes 4M --flows f.csv --trace t.json";
    printed(tutti(ring).current_dir(&folder));
    assert_eq!(read("f.csv").lines().filter(|row| row.contains(",nvlink,1048576.0,")).count(), 12);
    assert_eq!(read("t.json").matches("\"ph\":\"X\"").count(), 12);

    std::fs::write(folder.path().join("w.txt"), "MICRO\n1\nrow -1 1000 NONE 0 0 NONE 0 0 ALLREDUCE 0 0").unwrap();
    let step = json(tutti("sim workload w.txt --gpu h100 --html r.html").current_dir(&folder));
    assert_eq!((&step["total_us"], &step["parallelism"]["world"]), (&1.0.into(), &8.into()));
    assert!(read("r.html").contains("<h1>w.txt: 1.00 µs a step</h1>"));
    std::fs::rename(folder.path().join("w.txt"), folder.path().join("w\x1b[2J")).unwrap();
    assert!(printed(tutti("sim workload w\x1b[2J --gpu h100").current_dir(&folder)).starts_with("w[2J: "));
}

#[test]
fn flags_that_could_have_no_effect_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("c.toml"), "version = 1\nnodes = 4\nhost.gpu = 'h100'").unwrap();
    for (flags, cause) in [
        ("--gpus 16 --slow-rank 16:2", "no rank 16 among 16"),
        ("--gpus 16 --fail nic16", "host 2, which has none"),
        ("--gpus 16 --degrade GPU31:0.5", "host 3, which has none"),
        ("--slow-rank 0:2 --slow-rank 0:2", "named twice"),
        ("--collnet", "need --as nccl"),
        ("--no-pxn", "need --as nccl"),
        ("--gpu b200", "the cluster file has h100"),
    ] {
        refused(tutti(&format!("sim collective allreduce --topology c.toml {flags}")).current_dir(&folder), cause);
    }
}

#[test]
fn an_answer_says_what_was_simulated_and_how_far_to_trust_it() {
    let words = "sim model llama3-8b --layers 2 --gpu h100 --nodes 2 --tp 8 --micro-batch 2 --fabric-shape fat_tree \
                 --leaf-ports 8 --oversubscription 4 --slow-rank 3:1.5 --degrade nic1:0.5 --fail nic2";
    let answer = json(&mut tutti(words));
    let cluster = json!({
        "name": null, "gpu": "h100", "nodes": 2, "gpus_per_node": 8, "nvlink_gbyte": 450.0, "pci_gbyte": 63.0,
        "nics_per_node": 8, "nic_gbit": 400.0, "fabric": "infiniband", "fabric_shape": "fat_tree", "leaf_ports": 8,
        "pod_leaves": 64, "oversubscription": 4.0, "core_oversubscription": 1.0, "routing": "adaptive", "pxn": true,
        "collnet": false, "nvlink_nodes": 1,
    });
    let links = json!([{ "link": "nic1", "share": 0.5 }, { "link": "nic2", "share": 0.0 }]);
    assert_eq!(answer["cluster"], cluster);
    assert_eq!(answer["faults"], json!({ "slow_ranks": [{ "rank": 3, "factor": 1.5 }], "links": links }));
    assert_eq!(answer["accuracy"]["unchecked"], json!(["tutti_on_gpus", "congestion", "faults"]));
    assert_eq!([&answer["name"], &answer["model"]["global_batch"]], [&json!("modified llama3-8b"), &json!(32)]);
    let [rate, total_us] = ["tokens_per_s", "total_us"].map(|key| answer[key].as_f64().unwrap());
    assert!((rate * total_us / 1e6 - 32.0 * 8192.0).abs() < 1e-3);
    let text = printed(&mut tutti(&format!("{words} --as nccl")));
    for part in ["leaves 4:1", "32 samples of 8192 tokens", "measurements: congestion, faults"] {
        assert!(text.contains(part), "{part:?} in {text}");
    }
    assert!(printed(&mut tutti("sim groups --gpu h100 --tp 8")).contains("nvls 3: head 3\n"));
}

#[test]
fn an_error_is_stated_only_for_what_was_checked() {
    let accuracy = |words: &str| json(&mut tutti(&format!("sim {words} --as nccl")))["accuracy"].take();
    assert!(accuracy("collective allreduce --gpu h100 --nodes 2 --sizes 1M")["error_percent"].is_f64());
    assert!(accuracy("model llama3-8b --gpu h100 --gpus 8")["step_error_percent"].is_f64());
    for (words, unchecked) in [
        ("collective allreduce --gpu b200 --gpus-per-node 72 --sizes 1M", "links"),
        ("collective broadcast --gpu h100 --sizes 1M", "collective"),
        ("collective alltoall --gpu gb200 --nodes 32 --sizes 1M", "collective"),
        ("model llama3-8b --gpu h100 --gpus 16 --sharding full", "sharding"),
        ("model llama3-8b --gpu gb200 --gpus 8", "steps"),
        ("model llama3-8b --gpu h100 --gpus 8 --cp 8 --sequence 128k", "sequence"),
        ("model llama3-8b --gpu h100 --gpus 8 --efficiency 55%", "efficiency"),
    ] {
        let accuracy = accuracy(words);
        assert_eq!(accuracy["unchecked"], json!([unchecked]), "{words}");
        assert!(accuracy["error_percent"].is_null() && accuracy["step_error_percent"].is_null(), "{words}");
    }
}

#[test]
fn a_config_and_a_cluster_give_a_layout_whose_flags_give_its_time() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32,
        "intermediate_size": 11008, "vocab_size": 32000, "max_position_embeddings": 4096,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let job = "--config . --gpu h100 --gpus 16 --nic-gbit 400G --as nccl";
    let sweep = || {
        let mut command = tutti(&format!("sim sweep {job} --global-batch 0.25k"));
        command.current_dir(&folder);
        command
    };
    let text = printed(&mut sweep());
    let flags = text.lines().find_map(|line| line.strip_prefix("The fastest layout is ")).unwrap();
    let step = json(tutti(&format!("sim model {job} {flags}")).current_dir(&folder));
    assert_eq!(step["total_us"], json(&mut sweep())["layouts"][0]["total_us"]);
    refused(&mut tutti("sim model llama3-8b --gpu h100 --nic-gbit fast"), "is not a rate such as 400");
}

#[test]
fn a_report_opens_with_its_conclusion_and_compares_two_cases() {
    let folder = tempfile::tempdir().unwrap();
    let model = || {
        let mut command = tutti("sim model llama3-8b --gpu h100 --gpus 16 --tp 2 --tokens 15T --as nccl --html r.html");
        command.current_dir(&folder);
        command
    };
    let page = || std::fs::read_to_string(folder.path().join("r.html")).unwrap();
    let healthy = json(&mut model());
    let faulty = json(model().args(["--slow-rank", "3:2"]));
    assert_eq!(faulty["versus"]["total_us"], healthy["total_us"]);
    let parts = [
        "step time",
        "share of peak",
        "memory of a GPU",
        "days for 15 trillion tokens",
        "GPU-hours",
        "Not checked",
        "With the faults, the run takes",
        "tutti sim model llama3-8b --gpu h100",
        "time of a step (",
    ];
    let places = parts.map(|part| page().rfind("</style>").map(|start| page()[start..].find(part).expect(part)));
    assert!(places[..8].is_sorted(), "{places:?}");

    let other = json(model().args(["--versus", "--gpu b200"]));
    assert_eq!((&other["total_us"], &other["versus"]["cluster"]["gpu"]), (&healthy["total_us"], &json!("b200")));
    std::fs::write(folder.path().join("c.toml"), "version = 1\nnodes = 2\nhost.gpu = 'b200'").unwrap();
    let filed = json(model().args(["--nic-gbit=100", "--versus", "--cluster c.toml"]));
    assert_eq!(filed["versus"]["total_us"], other["versus"]["total_us"]);
    refused(model().args(["--versus", "--gpu z80"]), "in --versus");
}
