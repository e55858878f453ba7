//! `tutti tune`. What it chooses depends on the clock, so these look only at what must hold for any choice.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::explain::keys;
use crate::{TUTTI, finish, json, printed, refused, tutti};

/// The command of a user whose data folder is `home`.
fn at_home(home: &Path, words: &str) -> Command {
    let mut command = tutti(words);
    command.env_remove("TUTTI_TABLE").env("XDG_DATA_HOME", home);
    command
}

/// The JSON and the progress of a tuner that must succeed.
#[track_caller]
fn tuned(command: &mut Command) -> (Value, String) {
    let (code, out, errors) = finish(command);
    assert_eq!(code, Some(0), "{command:?}\n{out}{errors}");
    (serde_json::from_str(&out).unwrap(), errors)
}

/// Tunes on ranks that pretend to be on the hosts that the shell makes of `host`.
fn spread(home: &Path, ranks: u32, host: &str, words: &str) -> Command {
    let mut command = at_home(home, &format!("run -n {ranks} sh -c"));
    command.arg(format!("TUTTI_HOST_ID=$(({host})) exec \"$0\" {words}")).arg(TUTTI);
    command
}

#[test]
fn a_table_is_written_found_again_and_added_to() {
    let home = tempfile::tempdir().unwrap();
    let run = |words: &str| at_home(home.path(), words);
    let (first, progress) = tuned(&mut run("tune allreduce,Barrier -n 3 -e 256k --seconds 600 --json"));
    assert!(
        progress.contains("[1/4] allreduce on 1 host x 2 ranks") && progress.contains("[4/4] barrier"),
        "{progress}"
    );
    let path = Path::new(first["table"].as_str().unwrap());
    assert!(path.starts_with(home.path().join("tutti/tables")));

    let chosen_by = |words: &str| json(&mut run(&format!("explain {words}")))["chosen_by"].clone();
    assert_eq!(chosen_by("allreduce -n 3 --bytes 256k"), "tuning_table");
    assert_eq!(chosen_by("allreduce -n 3 --bytes 1M"), "cost_model");
    assert_eq!(chosen_by("allgather -n 3 --bytes 1k"), "cost_model");
    assert_eq!(json(&mut run("bench allreduce -n 3 -e 256k -f 8 --iters 2"))["wrong"], 0);

    // A reader that has the old file open keeps all of it.
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o640)).unwrap();
    let old = std::fs::File::open(path).unwrap();
    let link = home.path().join("link.toml");
    std::os::unix::fs::symlink(path, &link).unwrap();
    tuned(run("tune allgatherv -n 3 --ranks-per-host 3 -e 1k --seconds 600 --json --output").arg(&link));
    let new = path.metadata().unwrap();
    assert!(new.ino() != old.metadata().unwrap().ino() && new.mode() & 0o777 == 0o640 && link.is_symlink());
    assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
    assert_eq!([chosen_by("allgather -n 3 --bytes 1k"), chosen_by("barrier -n 3")], ["tuning_table"; 2]);
}

#[test]
fn every_collective_is_tuned_across_uneven_hosts_under_a_launcher() {
    let home = tempfile::tempdir().unwrap();
    let run = |words: &str| {
        let mut command = spread(home.path(), 5, "TUTTI_RANK % 2", words);
        command.env("TUTTI_TABLE", home.path());
        command
    };
    let (all, _) = tuned(&mut run("tune -b 96k -e 96k --host-counts 2 --seconds 600 --json"));
    let found = all["tuned"].as_array().unwrap();
    assert_eq!(found.len(), 11);
    assert!(
        found.iter().all(|it| it["hosts"] == 2 && it["ranks_per_host"] == 3 && it["untuned_from"].is_null()),
        "{all}"
    );
    assert_eq!(tuned(&mut run("explain allreduce --bytes 96k --json")).0["chosen_by"], "tuning_table");
    assert_eq!(tuned(&mut run("bench allreduce -b 96k -e 96k --iters 1 --json")).0["wrong"], 0);

    let (_, _, errors) = finish(&mut run("tune barrier --dry-run -f $((2 + TUTTI_RANK))"));
    assert_eq!(errors.matches("the ranks were given different arguments").count(), 1, "{errors}");
}

#[test]
fn hosts_that_are_one_machine_do_not_write_the_table_of_real_ones() {
    let home = tempfile::tempdir().unwrap();
    refused(at_home(home.path(), "tune barrier -n 2").env("TUTTI_TRANSPORTS", "tcp"), "hosts are one machine");
    let (code, _, errors) = finish(&mut spread(home.path(), 3, "TUTTI_RANK / 2", "tune barrier"));
    assert_eq!((code, errors.matches("hosts are one machine").count()), (Some(1), 1), "{errors}");
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_reproducible_mode_gets_rules_of_its_own() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let ordinary = "version = 1\nmachine = 'any'\nrules = [['allreduce', 1, 2, 2, 'shm', 0, 'auto', 'ring'],\n\
                    ['allreduce', 1, 2, 1, 'shm', 0, 'auto', 'ring']]";
    std::fs::write(&file, ordinary).unwrap();
    let run = |words: &str, mode: &str| {
        let mut command = tutti(words);
        command.env("TUTTI_TABLE", file.path()).env("TUTTI_REPRODUCIBLE", mode);
        command
    };
    let (all, _) = tuned(&mut run("tune allreduce barrier -n 2 -e 64 --seconds 600 --json", "on"));
    let marks =
        all["tuned"].as_array().unwrap().iter().map(|it| format!("{} {}", it["collective"], it["reproducible"]));
    assert_eq!(Vec::from_iter(marks), [r#""allreduce" true"#, r#""barrier" false"#]);
    assert_eq!(keys(&all), "comparison machine rules seconds table tuned version");
    assert_eq!(
        keys(&all["rules"][0]),
        "algorithm collective cpus from hosts links ranks_per_host reproducible segment"
    );

    for (data_type, mode, is_ordinary) in [("f32", "off", true), ("i32", "on", true), ("f32", "on", false)] {
        let call = json(&mut run(&format!("explain allreduce -n 2 --bytes 64 -d {data_type}"), mode));
        assert!(call["chosen_by"] == "tuning_table" && (call["algorithm"] == "ring") == is_ordinary, "{call}");
    }
}

#[test]
fn a_comparison_times_every_combination_and_prints_a_table() {
    let (all, _) = tuned(&mut tutti("tune reduce -n 2 -b 1k -e 2k --compare --dry-run --seconds 600 --json"));
    let (comparison, sizes) = (&all["comparison"], &all["tuned"][0]["comparison"]["sizes"]);
    assert!(all["table"].is_null() && comparison["combinations"].as_u64() > Some(2), "{all}");
    assert!(comparison["tuned"]["mean"].as_f64() >= Some(1.0) && sizes[1]["default"]["algorithm"] == "one_shot");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, finish(&mut tutti("tune barrier -n 2 --compare --dry-run --seconds 600")).1).unwrap();
    assert!(printed(tutti("explain barrier -n 2").env("TUTTI_TABLE", file.path())).contains("of the tuning table"));
}

#[test]
fn mistakes_are_reported_before_anything_is_timed_and_lose_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in [
        ("version = 1\nmachine = 'any'\nrules = [\n['scan', 1,", "line 4: the file seems to be cut short"),
        ("version = 1\nmachine = 'another'\nrules = []", "line 2: it is for the machine \"another\""),
    ] {
        std::fs::write(&file, text).unwrap();
        refused(tutti("tune -n 2 --output").arg(file.path()), cause);
        refused(tutti("bench barrier -n 2").env("TUTTI_TABLE", file.path()), cause);
        assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
    }
    tuned(tutti("tune barrier -n 2 --replace --seconds 600 --json --output").arg(file.path()));
    printed(tutti("explain barrier -n 2").env("TUTTI_TABLE", file.path()));

    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
    refused(tutti("tune -n 2 --replace --output").arg(socket), "not a regular file");
    refused(tutti("tune -n 2 --output").arg(file.path().join("below")), "cannot write the tuning table");
    refused(&mut tutti("tune -n 2"), "the `table` setting is off");
    refused(&mut tutti("tune -n 1 --dry-run"), "nothing to tune");
    refused(&mut tutti("tune -n 2 --host-counts 2 --dry-run"), "cannot tune for 2 x 2 ranks");
    refused(&mut tutti("tune allreduce -o max"), "unexpected argument '-o'");
    refused(&mut tutti("tune alltoallv"), "always runs pairwise");
    refused(&mut tutti("tune -b 2k -e 1k"), "more than the 1024 of -e");
}
