//! `tutti run`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{finish, printed, refused, tutti};

fn script(options: &str, script: &str) -> Command {
    let mut command = tutti(&format!("run {options} sh -c"));
    command.arg(script);
    command
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// A job of two ranks that have each printed `ready`.
struct Running(Child, BufReader<ChildStdout>);

impl Running {
    fn start(options: &str, text: &str) -> Self {
        let mut command = script(&format!("-n 2 {options}"), text);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut running = Self { 1: BufReader::new(child.stdout.take().unwrap()), 0: child };
        running.both_say("ready");
        running
    }

    fn both_say(&mut self, word: &str) {
        assert_eq!((&mut self.1).lines().take(2).map(Result::unwrap).collect::<Vec<_>>(), [word; 2]);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// The output ends only when every process that inherited it has ended, so one left behind gets to speak.
    fn finish(mut self) -> (Option<i32>, String, String) {
        let mut out = String::new();
        self.1.read_to_string(&mut out).unwrap();
        let output = self.0.wait_with_output().unwrap();
        (output.status.code(), out, String::from_utf8(output.stderr).unwrap())
    }
}

/// Starts a grandchild of the launcher.
const LINGER: &str = "(sleep 60; echo orphan) & echo ready";

/// Leaves the job's process group.
const DESERT: &str = "exec setsid sh -c 'echo ready; for turn in $(seq 600); do sleep 0.1; done; echo orphan'";

#[test]
fn ranks_get_their_place_and_one_fresh_secret() {
    let places = printed(&mut script("-n 3", "echo $TUTTI_RANK/$TUTTI_WORLD_SIZE"));
    assert_eq!(sorted(&places), ["0/3", "1/3", "2/3"]);
    let secrets = || printed(script("-n 2", "echo $TUTTI_SECRET").env("TUTTI_SECRET", "old"));
    let (first, second) = (secrets(), secrets());
    assert!(sorted(&first)[0] == sorted(&first)[1] && sorted(&first)[0].len() == 64 && first != second);
}

#[test]
fn flags_after_the_program_are_its_own() {
    assert_eq!(printed(&mut tutti("run -n 1 printf %s, -n 2 --keep-going --help")), "-n,2,--keep-going,--help,");
}

#[test]
fn only_rank_zero_reads_the_input() {
    let mut job = Running::start("", "echo ready; sed s/^/$TUTTI_RANK:/");
    job.0.stdin.take().unwrap().write_all(b"typed\n").unwrap();
    assert_eq!(job.finish(), (Some(0), "0:typed\n".into(), String::new()));
}

#[test]
fn a_failure_ends_the_rest_and_gives_the_status() {
    for (failure, code, text) in [("exit 7", 7, "exit status: 7"), ("kill -KILL $$", 137, "signal: 9 (SIGKILL)")] {
        let outcome =
            finish(&mut script("-n 3", &format!("[ $TUTTI_RANK = 1 ] && {failure}; sleep 60; echo survived")));
        assert_eq!(outcome, (Some(code), String::new(), format!("tutti: rank 1 failed with {text}\n")));
    }
}

#[test]
fn a_rank_that_ignores_the_request_to_end_is_killed() {
    let text = "trap '' TERM; echo ready; [ $TUTTI_RANK = 0 ] && { read line; exit 3; }; sleep 60; echo survived";
    let mut job = Running::start("--grace 1", text);
    drop(job.0.stdin.take());
    let (code, out, errors) = job.finish();
    assert_eq!((code, out.as_str()), (Some(3), ""));
    assert!(errors.contains("rank 1 is still running 1 s after SIGTERM"), "{errors}");
}

#[test]
fn keep_going_lets_the_rest_finish() {
    let mut job = Running::start("--keep-going", "echo ready; [ $TUTTI_RANK = 1 ] && exit 5; cat");
    let mut report = String::new();
    BufReader::new(job.0.stderr.as_mut().unwrap()).read_line(&mut report).unwrap();
    assert!(report.contains("rank 1 failed"));
    job.0.stdin.take().unwrap().write_all(b"survived").unwrap();
    assert_eq!(job.finish(), (Some(5), "survived".into(), String::new()));
}

#[test]
fn signals_reach_every_rank() {
    let text = "trap 'echo poked' USR1; trap 'echo ended; exit' TERM; echo ready; while :; do sleep 0.05; done";
    let mut job = Running::start("", text);
    job.signal(Signal::USR1);
    job.both_say("poked");
    job.signal(Signal::TERM);
    job.both_say("ended");
    assert_eq!(job.finish().1, "");
}

#[test]
fn nothing_outlives_the_launcher() {
    assert_eq!(Running::start("", LINGER).finish(), (Some(0), String::new(), String::new()));
    for (signal, code) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        for text in [format!("{LINGER}; wait"), DESERT.into()] {
            let job = Running::start("", &text);
            job.signal(signal);
            let (status, out, _) = job.finish();
            assert_eq!((status, out.as_str()), (code, ""));
        }
    }
}

#[test]
fn a_program_that_cannot_start_is_named() {
    for (program, status) in [("/no/such/program", 127), ("/", 126)] {
        let (code, _, errors) = finish(tutti("run -n 4").arg(program));
        assert_eq!((code, errors.matches(&format!("cannot start {program:?}")).count()), (Some(status), 1), "{errors}");
    }
    refused(&mut tutti("run -n 0 true"), "from 1 to");
}

#[test]
fn the_rust_examples_run() {
    let example = |ranks, name| {
        printed(tutti(&format!("run -n {ranks}")).arg(tutti_test_support::built().join("examples").join(name)))
    };
    let rod: Vec<_> = (1..20).map(|cell| 100 - 5 * cell).collect();
    for (ranks, mean) in [(1, "0.000"), (4, "1.500")] {
        assert_eq!(example(ranks, "pi"), "pi is 3.141592654; rank 0 had the largest share\n");
        assert_eq!(example(ranks, "heat"), format!("{rod:?}\n"));
        assert_eq!(example(ranks, "training"), format!("the weights settled on {mean}\n"));
    }
}
