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
    assert_eq!(answer["accuracy"]["unchecked"], json!(["tutti_on_gpus", "congestion", "faults", "weights", "shape"]));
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
        ("model llama3-8b --gpu h100 --gpus 1", "scale"),
        ("model llama3-8b --gpu h100 --gpus 8 --sequence 16", "sequence"),
        ("model --layers 24 --hidden 2048 --gpu h100 --gpus 8", "weights"),
        ("model llama3-70b --gpu h100 --gpus 8 --layers 8", "shape"),
        ("model llama3-8b --gpu h100 --gpus 8 --pp 4 --stage-layers 32,0,0,0", "stage_layers"),
        ("model llama3-8b --gpu h100 --gpus 8 --pp 8 --global-batch 2", "microbatches"),
        ("model llama3-8b --gpu h100 --gpus 8 --cp 8", "context"),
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

#[test]
fn a_sweep_says_when_fewer_gpus_are_faster_or_fit() {
    let sweep = |gpus: u32| tutti(&format!("sim sweep llama3-8b --gpu h100 --global-batch 64 --as nccl --gpus {gpus}"));
    let round = json(&mut sweep(32));
    let fewer = json(sweep(40).args(["--tp", "8"]))["fewer_gpus"].take();
    assert!(round["fewer_gpus"].is_null() && fewer["gpus"] == 32, "{fewer}");
    assert_eq!(fewer["layout"], json(sweep(32).args(["--tp", "8"]))["layouts"][0]);
    assert!(printed(sweep(40).args(["--tp", "8"])).contains("Fewer GPUs are faster: --gpus 32 takes"));
    refused(sweep(40).args(["--pp", "1"]), "Fewer GPUs fit: --gpus 32 takes");
}

#[test]
fn groups_that_straddle_racks_are_noted_and_no_link_is_busier_than_it_can_be() {
    let words = "sim model qwen3-235b-a22b --ep 32 --sharding full --recompute --gpu gb200 --as nccl";
    let step = |flags: &str| json(&mut tutti(&format!("{words} {flags}")));
    let split = step("--gpus 288");
    assert!(split["notes"].to_string().contains("3 of the 9 expert groups straddle two racks of 72 GPUs"));
    assert!(split["links"][0]["utilization"].as_f64().unwrap() <= 1.0, "{}", split["links"]);
    assert!(!step("--gpus 256")["notes"].to_string().contains("straddle"));
}

#[test]
fn a_fit_to_steps_states_its_error_only_for_such_steps() {
    let folder = tempfile::tempdir().unwrap();
    let run = |words: &str| json(tutti(&format!("sim {words}")).current_dir(&folder));
    let model = "model --layers 24 --hidden 4096 --gpus 8 --as nccl";
    let step_s = run(&format!("{model} --gpu h100"))["total_us"].as_f64().unwrap() / 1e6;
    let steps = format!("model,layers,hidden,gpu,gpus,global_batch,seq,step_s\nm,24,4096,h100,8,8,2048,{step_s}\n");
    std::fs::write(folder.path().join("steps.csv"), steps).unwrap();
    run("fit steps.csv -o s.toml");
    let accuracy = |flags: &str| run(&format!("{model} --constants s.toml {flags}"))["accuracy"].take();
    assert!(accuracy("--gpu h100")["fit_error_percent"].is_f64());
    for other in ["--gpu b200", "--gpu h100 --precision fp8"].map(accuracy) {
        assert!(other["fit_error_percent"].is_null() && other["unchecked"] == json!(["fit"]), "{other}");
    }
}

#[test]
fn flags_overrule_a_cluster_file_and_a_second_case_replaces_what_it_conflicts_with() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("c.toml", "version = 1\nname = 'B'\nnodes = 2\nhost.gpu = 'h100'\nfabric.routing = 'hashed'");
    write("m.json", GPT);
    let versus = |flags| {
        let mut command = tutti("sim model llama3-8b --cluster c.toml --tp 2 --as nccl --versus");
        json(command.arg(flags).current_dir(&folder))
    };
    let mut both = versus("--nic-gbit 800");
    both["cluster"]["nic_gbit"] = json!(800.0);
    assert_eq!(both["versus"]["cluster"], both["cluster"]);
    assert_eq!(versus("--config m.json")["versus"]["model"]["layers"], 2);
}

const GPT: &str = r#"{"model_type": "gpt2", "n_layer": 2, "n_embd": 256, "n_head": 2, "vocab_size": 1024}"#;

#[test]
fn no_output_overwrites_an_input() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("config.json", GPT),
        ("c.toml", "version = 1\nnodes = 2\nhost.topo = 'host.json'"),
        ("host.json", "host"),
        ("other", "other"),
        ("index.csv", "name,collective,gpu,nodes,gpus_per_node\na,allreduce,h100,1,8"),
        ("a.csv", "bytes,time_us\n1024,20"),
    ];
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    std::os::unix::fs::symlink("config.json", folder.path().join("link")).unwrap();
    for words in [
        "model --config config.json --gpu h100 --html ./config.json",
        "model --config . --gpu h100 --trace link",
        "model llama3-8b --gpu h100 --versus=--cluster=c.toml --html c.toml",
        "sweep llama3-8b --cluster c.toml --html host.json",
        "workload other --gpu h100 --trace other",
        "collective allreduce --host host.json --flows host.json",
        "collective allreduce --gpu h100 --schedule other --trace other",
        "collective allreduce --gpu h100 --constants other --html other",
        "fit . -o a.csv",
        "fit . -o index.csv",
        "fit . --constants other -o other",
    ] {
        refused(tutti(&format!("sim {words}")).current_dir(&folder), "would overwrite the input");
    }
    refused(tutti("sim model llama3-8b --gpu h100 --html new --trace ./new").current_dir(&folder), "would both write");
    for (name, text) in files {
        assert_eq!(std::fs::read_to_string(folder.path().join(name)).unwrap(), text);
    }
}
