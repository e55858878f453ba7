//! Schedule files in `tutti plan`, in a job and in `tutti tune`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{finish, json, printed, refused, tutti};

fn within(folder: &Path, words: &str) -> Command {
    let mut command = tutti(words);
    command.current_dir(folder);
    command
}

/// An allgather in which both ranks send before they receive.
const XML: &str = "<algo coll='allgather' ngpus='2' nchunksperloop='4' inplace='1'>
<gpu id='0'><tb id='0' send='1' recv='1' chan='0'>
<step s='0' type='s' srcbuf='i' srcoff='0' cnt='2'/><step s='1' type='r' dstbuf='o' dstoff='2' cnt='2'/></tb></gpu>
<gpu id='1'><tb id='0' send='0' recv='0' chan='0'>
<step s='0' type='s' srcbuf='i' srcoff='0' cnt='2'/><step s='1' type='r' dstbuf='o' dstoff='0' cnt='2'/></tb></gpu>
</algo>";

#[test]
fn plan_writes_converts_and_proves_files() {
    let folder = tempfile::tempdir().unwrap();
    let run = |words: &str| within(folder.path(), words);
    let written = json(&mut run("plan reduce --hosts 2x3 --root 4 --output tree.txt"));
    let read = json(&mut run("plan --schedule tree.txt"));
    assert!(read["algorithm"] == "file:tree.txt" && read["ranks"] == 6 && read["root"] == 4, "{read}");
    assert_eq!(read["proof"], written["proof"]);
    refused(&mut run("plan --schedule tree.txt -n 5"), "file:tree.txt is for 6 ranks, not 5");
    refused(&mut run("plan scan --schedule tree.txt"), "is for reduce, not scan");
    refused(&mut run("plan alltoallv -n 2 --output v.txt"), "alltoallv takes no file");
    refused(&mut run("plan barrier -n 2 --output no/such.txt"), "cannot write the schedule file no/such.txt");

    fs::write(folder.path().join("pair.xml"), XML).unwrap();
    printed(&mut run("plan --schedule pair.xml --output pair.txt"));
    let converted = fs::read_to_string(folder.path().join("pair.txt")).unwrap();
    assert!(converted.contains("rank 1\n  round 0\n    chunks 2-3: input -> rank 0\n"), "{converted}");
    fs::write(folder.path().join("pair.xml"), XML.replace("dstoff='0'", "dstoff='1'")).unwrap();
    refused(&mut run("plan --schedule pair.xml"), "schedule file pair.xml: rank 1 never writes chunk 0 of its output");
}

#[test]
fn a_job_runs_a_file_and_says_when_it_cannot() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("my pair.xml"), XML).unwrap();
    let run = |words: &str| {
        let mut command = within(folder.path(), words);
        command.env("TUTTI_SCHEDULES", "my pair.xml");
        command
    };
    assert_eq!(json(&mut run("explain allgather -n 2 --bytes 1k"))["chosen_by"], "schedules_setting");
    assert_eq!(json(&mut run("bench allgather -n 2 -e 1M -f 9 --iters 2"))["wrong"], 0);
    let (code, _, errors) = finish(&mut run("bench allgather -n 3 -e 64 --iters 2"));
    assert_eq!(
        (code, errors.matches("since file:my pair.xml is for 2 ranks, not 3").count()),
        (Some(0), 1),
        "{errors}"
    );
}

#[test]
fn tune_races_files() {
    let folder = tempfile::tempdir().unwrap();
    let run = |words: &str| within(folder.path(), words);
    fs::write(folder.path().join("pair.xml"), XML).unwrap();
    let (code, out, errors) = finish(&mut run("tune allgather -n 2 -e 512 --schedule pair.xml --dry-run --json"));
    assert_eq!(code, Some(0), "{errors}");
    let all: Value = serde_json::from_str(&out).unwrap();
    let races = all["tuned"][0]["races"].as_array().unwrap();
    assert_eq!(Vec::from_iter(races.iter().map(|race| &race["bytes"])), [8, 64, 512]);
    let name = races[0]["file"]["algorithm"].as_str().unwrap();
    assert!(name.starts_with("file:/") && name.ends_with("/pair.xml"), "{name}");
    refused(&mut run("tune scan -n 2 --schedule pair.xml --dry-run"), "not among the collectives to tune");
    refused(&mut run("tune -n 3 --ranks-per-host 3 --schedule pair.xml --dry-run"), "is for 2 ranks");
}

#[test]
fn the_simulator_gives_a_file_the_time_of_its_algorithm() {
    let folder = tempfile::tempdir().unwrap();
    let run = |words: &str| within(folder.path(), words);
    printed(&mut run("plan allreduce -n 4 --algorithm rabenseifner --output a.txt"));
    let sim = |words: &str| run(&format!("sim collective allreduce --gpu none --nodes 2 --sizes 64M {words}"));
    let [from_file, built_in] = ["--schedule a.txt", "--algorithm rabenseifner"]
        .map(|flag| json(&mut sim(&format!("--gpus-per-node 2 {flag}")))["results"][0]["time_us"].as_f64().unwrap());
    assert_eq!(from_file, built_in);
    refused(&mut sim("--gpus-per-node 3 --schedule a.txt"), "file:a.txt is for 4 ranks, not 6");
}
