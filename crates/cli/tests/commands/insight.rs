//! Seeing inside a job and a host: `status`, the trace and `doctor`.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tutti_runtime::{
    Call, Collective, Communicator, DataType, Drive, Error, ErrorKind, Incoming, Meaning, Operation, Settings,
    Signature, UniqueId, Work,
};

use crate::operating::Job;
use crate::{TUTTI, finish, json, printed, refused, tutti};

/// What `status` says of the communicator that has a rank in process `pid`, once that `is_ready`.
fn status_when(pid: u32, is_ready: impl Fn(&Value) -> bool) -> Value {
    let has_pid = |it: &&Value| it["ranks"].as_array().unwrap().iter().any(|rank| rank["pid"] == pid);
    let look = |_| {
        std::thread::sleep(Duration::from_millis(20));
        let status: Value = serde_json::from_str(&finish(&mut tutti("status --json")).1).unwrap();
        status["communicators"].as_array().unwrap().iter().filter(has_pid).find(|it| is_ready(it)).cloned()
    };
    (0..1500).find_map(look).expect("status never showed it")
}

#[test]
fn status_shows_whom_ranks_wait_for_and_a_rank_that_is_stopped() {
    let start = |rank: usize| {
        let mut command = tutti("bench allreduce -b 64 -e 64 --iters 1000000000 -w 1");
        command.env("TUTTI_RANK", rank.to_string()).env("TUTTI_WORLD_SIZE", "3").env("TUTTI_ALGORITHM", "ring");
        command.env("TUTTI_SECRET", format!("status {}", std::process::id())).stdout(Stdio::null()).spawn().unwrap()
    };
    let job = Job((0..3).map(start).collect());
    status_when(job.0[1].id(), |it| it["ranks"][2]["host"]["number"].as_u64() > Some(50));
    kill_process(Pid::from_child(&job.0[1]), Signal::STOP).unwrap();
    let states = |it: &Value| [0, 1, 2].map(|rank| it["ranks"][rank]["state"].clone());
    let shown = status_when(job.0[1].id(), |it| states(it) == ["waiting", "stopped", "waiting"]);
    assert_eq!(
        (&shown["held_up_by"], &shown["ranks"][2]["host"]["call"]),
        (&json!([1]), &json!("allreduce(16 f32, sum)"))
    );

    let text = finish(&mut tutti("status")).1;
    let table = text.split("\n\n").find(|table| table.contains(shown["job"].as_str().unwrap())).unwrap();
    assert!(table.contains("in allreduce(16 f32, sum), number ") && table.contains("\nheld up by rank 1"), "{table}");
    drop(job);
    assert!(!finish(&mut tutti("status")).1.contains(shown["job"].as_str().unwrap()));
}

fn pair(settings: &Settings) -> [Communicator; 2] {
    let id = UniqueId::generate_local(settings).unwrap();
    let ranks = std::thread::scope(|threads| {
        [0, 1].map(|rank| threads.spawn(move || Communicator::join(&id, rank, 2, settings))).map(|it| it.join())
    });
    ranks.map(|rank| rank.unwrap().unwrap())
}

fn barrier() -> Call {
    let (collective, data_type, operation) = (Collective::Barrier, DataType::U8, Operation::Sum);
    Call {
        has_private_counts: false,
        compression: tutti_runtime::WireFormat::Plain,
        residual: std::ptr::null_mut(),
        collective,
        data_type,
        meaning: Meaning::NUMBER,
        operation,
        scale: 0,
        root: 0,
        count: 0,
        input: std::ptr::null(),
        output: std::ptr::null_mut(),
        blocks: None,
    }
}

fn events(path: &Path) -> Vec<Value> {
    serde_json::from_str(&format!("{}]", std::fs::read_to_string(path).unwrap().trim_end_matches(",\n"))).unwrap()
}

#[test]
fn messages_device_calls_and_errors_are_shown_and_traced_as_text() {
    const HOSTILE: &str = "rank 0 \"quit\"\n\x1b[2J";
    let (folder, mut settings) = (tempfile::tempdir().unwrap(), Settings::default());
    let path = folder.path().join("trace.json");
    settings.set("trace", path.to_str().unwrap()).unwrap();
    let comms = pair(&settings);
    let room = Incoming {
        data: std::ptr::null_mut(),
        count: 0,
        data_type: DataType::U8,
        meaning: Meaning::NUMBER,
        from: Some(0),
        tag: Some(9),
        exact: true,
    };
    // SAFETY: it has no buffer.
    let request = unsafe { comms[1].start(Work::Receive(room), Drive::Background) }.unwrap();
    let _waiter = request.waiter(None);
    comms[0].device_call_log().announce(4, Signature::of(&barrier()));
    let shown = status_when(std::process::id(), |it| it["ranks"][1]["host"]["waits_for"] == json!([0]));
    assert_eq!(
        shown["ranks"][0]["device"],
        json!({ "call": "barrier", "number": 4, "running": true, "waited_s": null, "waits_for": [] })
    );
    let text = finish(&mut tutti("status")).1;
    assert!(
        text.contains("device: in barrier, number 4") && text.contains("for rank 0 to send a message with tag 9"),
        "{text}"
    );

    comms[0].fail(Error::blaming(0, ErrorKind::System, HOSTILE));
    assert_eq!(request.wait().unwrap_err().to_string(), HOSTILE);
    assert!(comms[1].error().is_some());
    status_when(std::process::id(), |it| it["ranks"][1]["error"] == HOSTILE);
    assert!(finish(&mut tutti("status")).1.contains("rank 0 \"quit\"\\n\\u{1b}[2J"));
    let events = events(&path);
    let has = |phase: &str, name: &str, key: &str, value: Value| {
        events.iter().any(|it| it["ph"] == phase && it["name"] == name && it["args"][key] == value)
    };
    assert!(has("b", "receive", "tag", json!(9)) && has("e", "receive", "error", json!(HOSTILE)), "{events:?}");
    assert!(has("B", "barrier", "number", json!(4)) && has("E", "", "error", json!(HOSTILE)), "{events:?}");
}

#[test]
fn a_trace_has_every_call_of_every_rank_on_one_timeline() {
    let folder = tempfile::tempdir().unwrap();
    printed(
        tutti("bench allreduce -n 3 -b 64 -e 64 --iters 400").current_dir(&folder).env("TUTTI_TRACE", "a \"b\".json"),
    );
    let events = events(&folder.path().join("a \"b\".json"));
    let spans = [1, 2, 3].map(|pid| {
        assert!(events.iter().any(|it| it["pid"] == pid && it["args"]["name"] == format!("rank {}", pid - 1)));
        let own = Vec::from_iter(events.iter().filter(|it| it["pid"] == pid && (it["ph"] == "B" || it["ph"] == "E")));
        let spans = (1..)
            .zip(own.chunks(2))
            .inspect(|(number, ends)| assert!(ends[0]["args"]["number"] == *number && ends[1]["ph"] == "E"));
        let sums = spans.filter(|(_, ends)| ends[0]["args"]["call"] == "allreduce(16 f32, sum)");
        Vec::from_iter(sums.map(|(_, ends)| [0, 1].map(|end| ends[end]["ts"].as_f64().unwrap())))
    });
    assert!(spans[0].len() >= 800 && spans.iter().all(|it| it.len() == spans[0].len()));
    // No rank can end an allreduce before all have begun it.
    assert!((0..spans[0].len()).all(|at| spans.iter().all(|one| spans.iter().all(|other| one[at][0] <= other[at][1]))));
}

#[test]
fn a_trace_that_cannot_be_written_or_would_spoil_a_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes"), "mine").unwrap();
    for (name, cause) in
        [("notes", "other than a trace"), ("no/such", "No such file"), ("/dev/null", "not a regular file")]
    {
        refused(tutti("bench barrier").current_dir(&folder).env("TUTTI_TRACE", name), cause);
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("notes")).unwrap(), "mine");
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

#[test]
fn doctor_passes_a_fit_host_and_says_what_to_change_on_another() {
    let fit = json(&mut tutti("doctor -n 1"));
    assert!(
        fit["ok"] == true
            && ["shared memory", "CPUs", "descriptors"].iter().all(|it| check(&fit, it)["status"] == "ok"),
        "{fit}"
    );
    assert!(printed(&mut tutti("doctor")).contains("single copy"));

    let cases = [
        ("ulimit -n 64", "descriptors", "fail", "run `ulimit -n 1024`, after raising the hard limit"),
        ("ulimit -f 100", "file size", "fail", "run `ulimit -f 262144`, after raising the hard limit"),
        ("ulimit -f 100", "shared memory", "fail", "raise any limit named above"),
        ("ulimit -Sv 8000000", "address space", "fail", "run `ulimit -v 27262976`"),
        ("export TUTTI_INTERFACES=eth77", "interfaces", "fail", "set TUTTI_INTERFACES"),
        ("export TUTTI_TIMEOUT=soon", "settings", "fail", "correct"),
        ("export TUTTI_SINGLE_COPY=false", "single copy", "warn", ""),
        ("taskset -cp $(cut -d' ' -f39 /proc/self/stat) $$ > /dev/null", "CPUs", "warn", "run at most 1 ranks"),
    ];
    for (preparation, name, status, remedy) in cases {
        let script = format!("{preparation} && exec \"$0\" doctor -n 100 --json");
        let (code, out, errors) = finish(Command::new("bash").args(["-c", &script, TUTTI]));
        let report: Value = serde_json::from_str(&out).expect(&errors);
        let found = check(&report, name);
        assert!(found["status"] == status && found["remedy"].as_str().unwrap().contains(remedy), "{report:#}");
        assert_eq!(code, Some(i32::from(status == "fail")), "{report:#}");
    }
}

#[test]
fn the_example_that_loses_a_rank_gets_the_right_answer() {
    for (transports, doomed, rest) in [("shm", "0", "[1, 2, 3]"), ("tcp", "0", "[1, 2, 3]"), ("tcp", "2", "[0, 1, 3]")]
    {
        let mut job = tutti("run -n 4 --keep-going");
        let (_, out, errors) = finish(
            job.arg(tutti_test_support::built().join("examples/survivors"))
                .arg(doomed)
                .env("TUTTI_TRANSPORTS", transports),
        );
        let end = format!("; ranks {rest} go on\nthere are 78498 primes below a million\n");
        assert!(out.starts_with(&format!("rank {doomed} has died")) && out.ends_with(&end), "{out}{errors}");
    }
    for transports in ["shm", "tcp"] {
        let mut job = tutti("run -n 4 --keep-going");
        let (_, out, errors) = finish(
            job.arg(tutti_test_support::built().join("examples/replacement")).env("TUTTI_TRANSPORTS", transports),
        );
        let sum = (0..20_000_u64).map(|number| number * number).sum::<u64>();
        assert!(
            out.contains("3 ranks go on, and grow to 4") && out.contains(&format!("sum to {sum}\n")),
            "{out}{errors}"
        );
    }
}
