//! `tutti explain`.

use std::process::Command;

use crate::{json, printed, refused, tutti};

const TABLE: &str = "\
version = 1
machine = 'any'
rules = [
  ['allreduce', 1, 3, 'any', 'shm', 0, 'auto', 'knomial_tree'],
  ['allreduce', 1, 3, 'any', 'shm', '64k', '16k', 'ring'],
  ['allreduce', 8, 4, 'any', 'tcp', 0, 'auto', 'leaders(chain,ring,auto)'],
]
";

/// An object's keys, in alphabetical order.
pub fn keys(object: &serde_json::Value) -> String {
    let mut keys = Vec::from_iter(object.as_object().unwrap().keys().cloned());
    keys.sort();
    keys.join(" ")
}

#[test]
fn it_names_the_rule_the_setting_or_the_model_that_chose() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, TABLE).unwrap();
    let explain = |words: &str| -> Command {
        let mut command = tutti(&format!("explain allreduce {words}"));
        command.env("TUTTI_TABLE", file.path());
        command
    };
    let tuned = json(&mut explain("-n 3 --bytes 64k"));
    assert_eq!((&tuned["algorithm"], &tuned["line"], &tuned["segments"]), (&"ring".into(), &5.into(), &5.into()));
    let documented = "algorithm bytes candidates chosen_by collective cpus hosts line links peers ranks \
                      ranks_per_host segment segments table version why";
    assert_eq!(keys(&tuned), documented);
    let ranges = json(&mut explain("--hosts 1x3"))["ranges"].clone();
    assert_eq!((&ranges[0]["algorithm"], &ranges[1]["from"]), (&"knomial_tree".into(), &65536.into()));
    assert!(printed(&mut explain("--hosts 8x4 --bytes 1M")).contains("allreduce between hosts by ring"));

    let why = |words: &str, variables: &[(&str, &str)]| {
        json(explain(&format!("--bytes 1M {words}")).envs(variables.iter().copied()))["why"].to_string()
    };
    for (words, variables, cause) in [
        ("--hosts 1x3", &[("TUTTI_ALGORITHM", "One-Shot")][..], "`algorithm` setting forces"),
        ("--hosts 1x3", &[("TUTTI_REPRODUCIBLE", "1")], "does not fold in rank order"),
        ("--hosts 1x3 -d i32", &[("TUTTI_REPRODUCIBLE", "1")], "line 5 of the tuning table"),
        ("--hosts 1x3", &[("TUTTI_TABLE", "off")], "the `table` setting is off"),
        ("--hosts 1x5", &[], "has no rule for it on 1 host x 5 ranks"),
    ] {
        assert!(why(words, variables).contains(cause), "{}", why(words, variables));
    }
}

#[test]
fn the_rule_that_names_most_holds_until_it_falls_silent() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let table = "version = 1\nmachine = 'any'\nrules = [
        ['allreduce', 4, 1, 'any', 'any', 0, 'auto', 'ring'],
        ['allreduce', 4, 1, 'any', 'any', '1M', 'auto', 'auto'],
        ['allreduce', 4, 1, 1, 'ofi', 0, 'auto', 'knomial_tree'],
        ['allreduce', 4, 1, 1, 'ofi', '8k', 'auto', 'auto'],
        ['allreduce', 4, 1, 1, 'ofi:verbs', 0, 'auto', 'two_shot'],
        ['allreduce', 4, 1, 1, 'ofi:verbs', '1k', 'auto', 'auto'],
        ['reproducible allreduce', 4, 1, 'any', 'any', 64, 'auto', 'ordered_chain'],
    ]";
    std::fs::write(&file, table).unwrap();
    let lines = |variables: &[(&str, &str)]| {
        let mut explain = tutti("explain allreduce --hosts 4x1");
        let all = json(explain.env("TUTTI_TABLE", file.path()).envs(variables.iter().copied()));
        let tuned = all["ranges"].as_array().unwrap().iter().filter(|range| range["from"].as_u64() <= Some(1 << 20));
        let ranges = Vec::from_iter(tuned.map(|range| format!("{}:{}", range["from"], range["line"])));
        format!("{} {}", all["links"].as_str().unwrap(), ranges.join(" "))
    };
    let (verbs, efa) = (("TUTTI_OFI_PROVIDER", "Verbs;ofi_rxm"), ("TUTTI_OFI_PROVIDER", "efa"));
    assert_eq!(lines(&[("TUTTI_TRANSPORTS", "shm,tcp")]), "tcp 0:4 1048576:null");
    assert_eq!(lines(&[efa]), "ofi:efa 0:6 8192:4 1048576:null");
    assert_eq!(lines(&[verbs]), "ofi:verbs 0:8 1024:6 8192:4 1048576:null");
    assert_eq!(lines(&[verbs, ("TUTTI_REPRODUCIBLE", "on")]), "ofi:verbs 0:8 64:10");
}

#[test]
fn it_says_which_link_each_peer_got_and_whether_the_call_uses_it() {
    let links = |transports| {
        let mut command = tutti("explain broadcast -n 3 --rank 2 --bytes 1k");
        let all = json(command.env("TUTTI_TRANSPORTS", transports).env("TUTTI_ALGORITHM", "chain"));
        let word = |link: &serde_json::Value| format!("{} {} {}", link["rank"], link["transport"], link["used"]);
        all["peers"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(links("shm"), r#"0 "shm" false, 1 "shm" true"#);
    assert_eq!(links("tcp"), r#"0 "tcp" false, 1 "tcp" true"#);
    refused(&mut tutti("explain barrier -n 2 --rank 2"), "the ranks are 0 to 1");
    refused(tutti("explain barrier -n 2").env("TUTTI_TABLE", "/no/such/table"), "does not exist");
}
