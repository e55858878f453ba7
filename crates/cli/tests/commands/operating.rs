//! A whole job as an operator sees it: `status` across hosts, metrics, and the summary of a trace.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tutti_runtime::{Call, Collective, Communicator, DataType, Operation, Settings, UniqueId};

use crate::{TUTTI, finish, json, printed, refused, tutti};

/// Ends its ranks however the test does.
pub struct Job(pub Vec<Child>);

impl Drop for Job {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|rank| _ = rank.kill().and_then(|()| rank.wait()));
    }
}

/// What `command` says of the job's first communicator, once that `is_ready`.
fn world_when(command: impl Fn() -> Command, is_ready: impl Fn(&Value) -> bool) -> Value {
    let look = |_| {
        std::thread::sleep(Duration::from_millis(20));
        let status: Value = serde_json::from_str(&finish(command().arg("--json")).1).ok()?;
        Some(status["communicators"][0].clone()).filter(&is_ready)
    };
    (0..1500).find_map(look).expect("status never showed it")
}

#[test]
fn status_shows_all_hosts_from_one_and_only_to_the_jobs_user() {
    let start = |rank: usize| {
        let mut command = tutti("bench allreduce -b 64 -e 64 --iters 1000000000 -w 1");
        command.env("TUTTI_RANK", rank.to_string()).env("TUTTI_WORLD_SIZE", "12");
        command
            .env("TUTTI_HOST_ID", format!("h{}", rank / 4))
            .env("TUTTI_SECRET", format!("hosts {}", std::process::id()));
        command.stdout(Stdio::null()).spawn().unwrap()
    };
    let job = Job((0..12).map(start).collect());
    let pid = job.0[1].id();
    let status = || tutti(&format!("status {pid}"));
    world_when(status, |it| it["ranks"][11]["host"]["number"].as_u64() > Some(20));
    // It is the first that its host is asked through.
    kill_process(Pid::from_child(&job.0[8]), Signal::STOP).unwrap();
    let is_settled =
        |it: &Value| it["held_up_by"] == json!([8]) && it["ranks"][8]["delayed_others_s"].as_f64() > Some(1.0);
    let world = world_when(status, is_settled);
    let text = finish(&mut tutti(&format!("status {}", world["job"].as_str().unwrap().to_uppercase()))).1;
    let place = format!("held up by rank 8 (process {} on host ", job.0[8].id());
    assert!(text.contains("12 ranks on 3 hosts") && text.contains(&place) && text.lines().count() < 12, "{text}");
    assert!(finish(status().arg("--all")).1.lines().count() > 12);
    assert!(
        finish(status().arg("--stacks")).1.ends_with("ranks 0-11:\n  no stacks, since it is not a Python program\n")
    );
    refused(&mut tutti("status nonesuch"), "neither a job of yours on this host nor the process id");
    refused(&mut tutti("status --watch=0"), "from 0.1 to");

    if !rustix::process::geteuid().is_root() {
        return tutti_test_support::skip("its last part needs root");
    }
    // In this view of /proc, the ranks of the first host are the only processes.
    let folder = tempfile::tempdir().unwrap();
    let script = r#"mkdir all && mount --bind /proc all && mount -t tmpfs none /proc &&
        for pid in $PIDS; do ln -s "$PWD/all/$pid" /proc/; done && exec "$0" status "$@""#;
    let pids = Vec::from_iter(job.0[..4].iter().map(|rank| rank.id().to_string())).join(" ");
    let from_one_host = || {
        let mut command = Command::new("unshare");
        _ = std::fs::remove_dir(folder.path().join("all"));
        command.args(["--mount", "sh", "-c", script, TUTTI]).env("PIDS", &pids).current_dir(&folder);
        command
    };
    let world = world_when(from_one_host, |it| it["ranks"].as_array().is_some_and(|ranks| ranks.len() == 12));
    let seen = |rank: &Value| (rank["pid"].clone(), rank["state"] == "stopped");
    let wanted = job.0.iter().enumerate().map(|(rank, it)| (json!(it.id()), rank == 8));
    assert!(world["ranks"].as_array().unwrap().iter().map(seen).eq(wanted), "{world:#}");

    let copy = folder.path().join("tutti");
    std::fs::copy(TUTTI, &copy).unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    // Another test's thread may have forked while the copy was open, and then holds it for a moment.
    let output = (0..100).find_map(|_| {
        std::thread::sleep(Duration::from_millis(20));
        Command::new(&copy).arg("status").uid(65534).output().ok()
    });
    assert_eq!(output.unwrap().stdout, b"you have no job on this host\n");
}

/// Runs 30 steps on three hosts, in which rank 1 is late. Returns each rank's delay as the program has read it.
fn run_with_a_straggler(settings: &Settings, name: &str) -> Vec<Duration> {
    let id = UniqueId::generate(settings).unwrap();
    let rank = |rank: usize| {
        let mut settings = settings.clone();
        settings.set("host_id", &(rank / 2).to_string()).unwrap();
        let comm = Communicator::join(&id, rank, 3, &settings).unwrap();
        comm.set_name(name).unwrap();
        for _ in 0..30 {
            std::thread::sleep(Duration::from_millis(if rank == 1 { 60 } else { 0 }));
            let mut output = [0u32; 15];
            let call = Call::new(Collective::Allgather, DataType::U32, Operation::Sum, 5);
            // SAFETY: the buffers have the call's sizes.
            unsafe { comm.run(&call.between([1u32; 5].as_ptr(), output.as_mut_ptr())) }.unwrap();
        }
        std::thread::sleep(Duration::from_secs(1));
        comm.stragglers().unwrap().iter().find(|it| it.rank == rank).unwrap().delayed_others
    };
    std::thread::scope(|threads| {
        [0, 1, 2].map(|at| threads.spawn(move || rank(at))).map(|it| it.join().unwrap()).into()
    })
}

#[test]
fn metrics_and_a_traces_summary_agree_with_the_program() {
    const NAME: &str = "a \"b\" \\ \n\x1b[2J";
    let folder = tempfile::tempdir().unwrap();
    let mut settings = Settings::default();
    settings.set("interfaces", "lo").unwrap();
    for (setting, file) in [("trace", "job.json"), ("metrics", "tutti.prom")] {
        settings.set(setting, folder.path().join(file).to_str().unwrap()).unwrap();
    }
    let unix_time = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let start = unix_time();
    let delays = run_with_a_straggler(&settings, NAME);
    assert!(delays[1] > delays[0].max(delays[2]), "{delays:?}");

    let job = json(tutti("trace job.json").current_dir(&folder))["jobs"][0].clone();
    assert_eq!(job["stragglers"][0]["rank"], 1);
    assert!((job["stragglers"][0]["delayed_others_s"].as_f64().unwrap() - delays[1].as_secs_f64()).abs() < 0.1);
    assert_eq!((&job["calls"][0]["group"], &job["calls"][0]["calls"]), (&json!(NAME), &json!(90)));
    assert!((start..unix_time()).contains(&job["start_s"].as_f64().unwrap()));
    assert!(!printed(tutti("trace job.json").current_dir(&folder)).contains('\x1b'));

    let files = BTreeSet::from_iter(folder.path().read_dir().unwrap().map(|it| it.unwrap().file_name()));
    assert_eq!(files, ["job.json", "tutti.0.prom", "tutti.1.prom", "tutti.2.prom"].map(Into::into).into());
    let path = folder.path().join("tutti.1.prom");
    let text = std::fs::read_to_string(&path).unwrap();
    let value = |name: &str| {
        let start = format!(
            "tutti_{name}_total{{rank=\"1\",group=\"a \\\"b\\\" \\\\ \\n\x1b[2J\",group_rank=\"1\",collective=\"allgather\""
        );
        text.lines()
            .find(|line| line.starts_with(&start))
            .expect(&text)
            .rsplit(' ')
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    assert_eq!((value("calls"), value("bytes")), (30.0, 30.0 * 60.0));
    assert!(value("call_seconds") > 0.0 && (value("delayed_others_seconds") - delays[1].as_secs_f64()).abs() < 0.1);
    let promtool = format!("{}/prometheus/usr/bin/promtool", std::env::var("TUTTI_TEST_LAUNCHERS").unwrap_or_default());
    match Command::new(promtool).args(["check", "metrics"]).stdin(std::fs::File::open(path).unwrap()).output() {
        Ok(output) => assert!(output.status.success(), "{output:?}"),
        Err(_) => tutti_test_support::skip("the check by promtool needs TUTTI_TEST_LAUNCHERS"),
    }
}

#[test]
fn metrics_that_cannot_be_written_or_would_spoil_a_file_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes.0.txt"), "mine").unwrap();
    for (name, cause) in
        [("notes.txt", "other than Tutti's metrics"), ("no/such", "No such file"), (".", "is a folder")]
    {
        refused(tutti("bench barrier").current_dir(&folder).env("TUTTI_METRICS", name), cause);
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("notes.0.txt")).unwrap(), "mine");
}

#[test]
fn a_stored_trace_is_summed_up_however_it_was_saved_and_other_files_are_refused() {
    let stored = include_str!("../stored/trace-1.json");
    let folder = tempfile::tempdir().unwrap();
    let summary = |text: &str| {
        std::fs::write(folder.path().join("trace"), text).unwrap();
        let mut command = tutti("trace trace");
        command.current_dir(&folder);
        command
    };
    let wanted = json(&mut summary(stored));
    let calls = wanted["jobs"][0]["calls"].as_array().unwrap().iter().map(|it| it["calls"].as_u64().unwrap());
    assert_eq!(calls.sum::<u64>() as usize, stored.matches("\"ph\":\"B\"").count());
    let closed = format!("{}]", stored.trim_end_matches(",\n"));
    for variant in [stored.replace('\n', "\r\n\r\n"), format!("\u{feff}{stored}"), closed, format!("{stored}{{\"ph\":")]
    {
        assert_eq!(json(&mut summary(&variant)), wanted);
    }
    refused(&mut summary("{}"), "not a trace");
    refused(&mut summary(""), "not a trace");
    refused(&mut summary(&stored.replacen("\n{", "\n?", 1)), "line 2 is not an event");
    refused(&mut tutti("trace nonesuch"), "No such file");
}

#[test]
fn the_last_calls_of_a_rank_that_makes_no_more_reach_the_trace() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let mut settings = Settings::default();
    settings.set("trace", path.to_str().unwrap()).unwrap();
    let comm = Communicator::from_env(&settings).unwrap();
    for _ in 0..20 {
        // SAFETY: the buffer outlives the call.
        unsafe { comm.run(&Call::allreduce(DataType::U32, Operation::Sum, &mut [1_u32])) }.unwrap();
    }
    let is_whole = || std::fs::read_to_string(&path).unwrap().matches(r#""ph":"E""#).count() == 20;
    assert!((0..600).any(|_| {
        std::thread::sleep(Duration::from_millis(50));
        is_whole()
    }));
}
