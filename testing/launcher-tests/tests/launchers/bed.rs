//! Runs a shell command in namespaces of its own. Launchers listen on every interface, so it gets a network that
//! leads nowhere; and every process that it leaves behind ends with it.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts");

pub struct Bed {
    launchers: PathBuf,
}

/// The bed, or a return from the test if the launchers are not installed.
macro_rules! bed {
    () => {
        match $crate::bed::Bed::new() {
            Some(bed) => bed,
            None => return,
        }
    };
}
pub(crate) use bed;

impl Bed {
    pub fn new() -> Option<Self> {
        let launchers = env::var_os("TUTTI_TEST_LAUNCHERS").filter(|path| !path.is_empty());
        if launchers.is_none() {
            tutti_test_support::skip("set TUTTI_TEST_LAUNCHERS to what .ci/launchers prints");
        }
        launchers.map(|path| Self { launchers: path.into() })
    }

    /// Runs `command` with one installed `package` first on the path, and then the scripts. `$PROGRAM` is a rank, and
    /// `$STEPS` is one written in Python.
    pub fn run(&self, package: &str, command: &str) -> Outcome {
        let scratch = tempfile::tempdir().unwrap();
        let log = scratch.path().join("output");
        let output = File::options().create(true).append(true).open(&log).unwrap();
        let bin = self.launchers.join(package).join("bin");
        // Cargo puts the package's shared library beside its test programs.
        let library = env::current_exe().unwrap().with_file_name("libtutti_launcher_tests.so");
        let status = Command::new("unshare")
            .args(["--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"])
            .args([Path::new(SCRIPTS).join("bed"), command.into()])
            .current_dir(&scratch)
            .env_clear()
            .env("PATH", format!("{}:{SCRIPTS}:/usr/sbin:/usr/bin:/sbin:/bin", bin.display()))
            .envs([("HOME", scratch.path()), ("TMPDIR", scratch.path()), ("TUTTI_TEST_LAUNCHERS", &self.launchers)])
            .envs([("TUTTI_INTERFACES", "lo"), ("TUTTI_TIMEOUT", "60"), ("OMP_NUM_THREADS", "1")])
            .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
            .envs([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,tcp")])
            .env("PROGRAM", env!("CARGO_BIN_EXE_rank"))
            .env("STEPS", format!("python -W ignore {SCRIPTS}/steps.py"))
            .env("RANK_LIBRARY", library)
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .status()
            .expect("`unshare` should be installed");
        let output = String::from_utf8_lossy(&fs::read(log).unwrap()).into_owned();
        Outcome { command: command.into(), code: status.code(), output }
    }

    /// Runs MPI and Tutti in one process, in both orders, with a forked child between them.
    pub fn beside_mpi(&self, package: &str, launcher: &str, ranks: usize) {
        let both = format!("{launcher} $STEPS tutti fork mpi; {launcher} $STEPS mpi dawdle tutti fork mpi");
        self.run(package, &both).completes(ranks, 2).says(&format!("MPI has {ranks} ranks"), 3 * ranks);
    }

    /// Runs two ranks, of which one never starts Tutti, and expects the other to name it.
    pub fn names_the_absent(&self, package: &str, launcher: &str, rank_variable: &str) {
        for absent in 0..2 {
            // `mpirun` itself ends the job if a rank exits without PMIx after another has signed on.
            let idle = "until [ -e over ]; do sleep 0.1; done";
            let start = "TUTTI_TIMEOUT=1 $PROGRAM; code=$?; touch over; exit $code";
            let rank = format!("if [ ${rank_variable} = {absent} ]; then {idle}; else {start}; fi");
            self.run(package, &format!("{launcher} sh -c '{rank}'"))
                .fails_with(&["Timeout", &format!("rank {absent}")]);
        }
    }
}

#[derive(Debug)]
pub struct Outcome {
    command: String,
    code: Option<i32>,
    output: String,
}

impl Outcome {
    #[track_caller]
    fn expect(self, holds: bool, what: &str) -> Self {
        assert!(holds, "expected {what} from `{}`, which ended with {:?}:\n{}", self.command, self.code, self.output);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str, times: usize) -> Self {
        let count = self.output.matches(text).count();
        self.expect(count == times, &format!("{text:?} {times} times"))
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        let holds = self.code == Some(code);
        self.expect(holds, &format!("exit code {code}"))
    }

    /// The command succeeded, and each of `ranks` ranks got its sums right `times` times.
    #[track_caller]
    pub fn completes(self, ranks: usize, times: usize) -> Self {
        (0..ranks)
            .fold(self.exits_with(0), |outcome, rank| outcome.says(&format!("rank {rank} of {ranks} is done"), times))
    }

    /// The command failed, and some rank's error has all these parts.
    #[track_caller]
    pub fn fails_with(self, parts: &[&str]) -> Self {
        let fits = |line: &str| line.contains("failed with") && parts.iter().all(|part| line.contains(part));
        let holds = self.code != Some(0) && self.output.lines().any(fits);
        self.expect(holds, &format!("an error with {parts:?}"))
    }
}
