//! `tutti sim`.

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
    assert_eq!(groups["groups"]["data"]["channels"]["rings"][0], serde_json::json!([1, 9, 17, 25]));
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
}
