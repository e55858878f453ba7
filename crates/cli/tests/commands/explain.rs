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
    let ranges = json(&mut explain("--hosts 1x3"))["ranges"].clone();
    assert_eq!((&ranges[0]["algorithm"], &ranges[1]["bytes"]), (&"knomial_tree".into(), &65536.into()));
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
fn it_says_which_link_each_peer_got_and_whether_the_call_uses_it() {
    let links = |transports| {
        let mut command = tutti("explain broadcast -n 3 --rank 2 --bytes 1k");
        let all = json(command.env("TUTTI_TRANSPORTS", transports).env("TUTTI_ALGORITHM", "chain"));
        let word = |link: &serde_json::Value| format!("{} {} {}", link["rank"], link["transport"], link["used"]);
        all["links"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(links("shm"), r#"0 "shm" false, 1 "shm" true"#);
    assert_eq!(links("tcp"), r#"0 "tcp" false, 1 "tcp" true"#);
    refused(&mut tutti("explain barrier -n 2 --rank 2"), "the ranks are 0 to 1");
    refused(tutti("explain barrier -n 2").env("TUTTI_TABLE", "/no/such/table"), "does not exist");
}
