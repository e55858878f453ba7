//! Drives the real binary.

mod bench;
mod compare;
mod explain;
mod fabric;
mod insight;
mod inspect;
mod namespaces;
mod operating;
mod run;
mod schedules;
mod sim;
mod topo;
mod tune;

use std::process::{Command, Output};

const TUTTI: &str = env!("CARGO_BIN_EXE_tutti");

/// The command with these words as arguments, and none of the tester's own settings.
fn tutti(words: &str) -> Command {
    let mut command = Command::new(TUTTI);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("TUTTI_")) {
        command.env_remove(name);
    }
    command
        .args(words.split_whitespace())
        .env("TUTTI_INTERFACES", "lo")
        .env("TUTTI_TIMEOUT", "60")
        .env("TUTTI_TABLE", "off");
    command
}

/// The exit code, standard output and standard error.
fn finish(command: &mut Command) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

/// The output of a command that must succeed with nothing to complain of.
#[track_caller]
fn printed(command: &mut Command) -> String {
    let (code, out, errors) = finish(command);
    assert_eq!((code, errors.as_str()), (Some(0), ""), "{command:?}\n{out}");
    out
}

#[track_caller]
fn json(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&printed(command.arg("--json"))).unwrap()
}

#[track_caller]
fn refused(command: &mut Command, text: &str) {
    let (code, out, errors) = finish(command);
    assert!(matches!(code, Some(1 | 2)) && out.is_empty(), "{command:?}: {code:?}\n{out}{errors}");
    assert_eq!(errors.matches(text).count(), 1, "{text:?} in {errors}");
}
