//! Settings as a user gives them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use tutti_plan::{Algorithm, Collective};
use tutti_reduce::Isa;
use tutti_settings::{CopyChoice, Level, Origin, Settings, SettingsError};

fn load(file: impl AsRef<[u8]>, environment: &[(&str, &str)]) -> Result<Settings, SettingsError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.toml");
    std::fs::write(&path, file).unwrap();
    let config = ("TUTTI_CONFIG", path.to_str().unwrap());
    Settings::load_from(environment.iter().copied().chain([config])).map(|(settings, _)| settings)
}

fn values(settings: &Settings) -> Vec<String> {
    settings.list().into_iter().map(|entry| entry.value).collect()
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T, SettingsError>, parts: &[&str]) -> String {
    let message = result.unwrap_err().to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
    message
}

#[test]
fn code_outranks_the_environment_which_outranks_the_file() {
    let file = "timeout = 1\nlog = 'debug'\ncopy = 'direct'\n";
    let mut settings = load(file, &[("TUTTI_TIMEOUT", "2"), ("TUTTI_LOG", "info"), ("TUTTI_COPY", "")]).unwrap();
    settings.set("timeout", "2.5").unwrap();
    assert_eq!(settings.timeout, Duration::from_millis(2500));
    assert_eq!((settings.log, settings.copy), (Level::Info, CopyChoice::Direct));

    let origin = |name| settings.list().into_iter().find(|entry| entry.name == name).unwrap().origin;
    assert_eq!(origin("timeout"), Origin::Code);
    assert_eq!(origin("log"), Origin::Environment("TUTTI_LOG".into()));
    assert!(matches!(origin("copy"), Origin::File { line: 3, .. }));
    assert_eq!(origin("wait"), Origin::Default);
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let plain = "timeout = 30\ntransports = ['shm', 'tcp']\nsingle_copy = false\nalgorithm = 'reduce_scatter:ring'\n";
    let expected = values(&load(plain, &[]).unwrap());
    assert_ne!(expected, values(&Settings::default()));
    for variant in [
        plain.replace('\n', "\r\n"),
        format!("\u{feff}{plain}"),
        format!("# ours\n\nversion = 1\n\n{}", plain.trim_end()),
        plain.replace("30", "'30'").replace("false", "'Off'"),
        plain.replace("30", "30.0").replace("false", "0"),
        plain.replace("30", "0x1e"),
        plain.replace("['shm', 'tcp']", "'TCP, shm,'"),
        plain.replace('_', "-"),
        plain.to_uppercase().replace("FALSE", "false"),
    ] {
        assert_eq!(values(&load(&variant, &[]).unwrap()), expected, "{variant:?}");
    }
}

#[test]
fn a_bad_value_names_the_setting_the_source_the_value_and_what_is_allowed() {
    refused(load("\r\n\r\nlog = 'inof'", &[]), &["job.toml, line 3", "`log`", "\"inof\"", "mean `info`", "`debug`"]);
    refused(load("", &[("TUTTI_TIMEOUT", "1,5")]), &["TUTTI_TIMEOUT", "\"1,5\"", "seconds"]);
    refused(Settings::load_from([("TUTTI_HOST_ID", OsString::from_vec(vec![0xff]))]), &["TUTTI_HOST_ID", "UTF-8"]);
    let bad: &[(&str, &[&str])] = &[
        ("timeout", &["0", "-1", "nan", "30s", ""]),
        ("rank", &["-1", "1.5", "4294967296"]),
        ("world_size", &["0"]),
        ("rendezvous", &["host", ":1", "host:0", "host:65536", "::1:80", "tcp://host:80"]),
        ("transports", &["", "shm,verbs"]),
        ("interfaces", &["eth0 eth1"]),
        ("single_copy", &["maybe"]),
    ];
    let mut settings = Settings::default();
    for (name, texts) in bad {
        for text in *texts {
            refused(settings.set(name, text), &[name, &format!("{text:?}"), "it takes"]);
        }
    }
    assert_eq!(settings.list(), Settings::default().list());
}

#[test]
fn unknown_names_get_a_suggestion() {
    refused(load("timout = 3", &[]), &["line 1", "did you mean `timeout`"]);
    refused(load("TUTTI_LOG = 'info'", &[]), &["did you mean `log`"]);
    refused(Settings::default().set("algo", "ring"), &["did you mean `algorithm`"]);
    let environment = ["TUTTI_TIMOUT", "TUTTI_ZEBRA", "TUTTI_REFERENCE_DATA", "PATH"].map(|name| (name, "1"));
    let (_, warnings) = Settings::load_from(environment).unwrap();
    assert_eq!(warnings.len(), 2);
    assert!(warnings[0].contains("TUTTI_TIMOUT") && warnings[0].contains("did you mean TUTTI_TIMEOUT?"));
    assert!(warnings[1].contains("TUTTI_ZEBRA") && !warnings[1].contains("did you mean"));
}

#[test]
fn files_that_are_not_ours_are_refused() {
    refused(load("[future]\nx = 1\n", &[]), &["line 1", "no tables"]);
    refused(load("future = [[1]]\nversion = 2\n", &[]), &["line 2", "version \"2\""]);
    refused(load("log = 'info'\nLOG = 'warn'", &[]), &["line 2", "already set", "line 1"]);
    refused(load("\nlog = info", &[]), &["line 2", "not valid TOML"]);
    refused(load("#".repeat(70_000), &[]), &["64 KiB"]);
    refused(load(format!("log = {}", "[".repeat(60_000)), &[]), &["line 1"]);
    refused(load(format!("{}a = 1", "a.".repeat(30_000)), &[]), &["line 1"]);
    refused(load(b"l\xe9", &[]), &["UTF-8"]);
    refused(Settings::load_from([("TUTTI_CONFIG", "/no/such.toml")]), &["/no/such.toml", "TUTTI_CONFIG"]);
}

#[test]
fn the_secret_is_never_shown_or_read_from_a_file() {
    let settings = load("", &[("TUTTI_SECRET", "Hunter2")]).unwrap();
    assert_eq!(settings.secret.as_ref().unwrap().bytes(), b"Hunter2");
    assert!(!format!("{settings:?} {:?}", settings.list()).contains("Hunter2"));
    assert!(!refused(load("secret = 'Hunter2'", &[]), &["TUTTI_SECRET"]).contains("Hunter2"));
    assert!(!refused(load("secret = Hunter2", &[]), &["line 1"]).contains("Hunter2"));
}

#[test]
fn algorithms_are_forced_by_name_or_by_pair() {
    let parse = |text| {
        let mut settings = Settings::default();
        settings.set("algorithm", text).map(|()| settings.algorithm)
    };
    let forced = |text, collective| parse(text).unwrap().forced(collective);
    assert_eq!(forced("auto", Collective::Allreduce), None);
    assert_eq!(forced("Ring", Collective::Allgather), Algorithm::named("ring"));
    assert_eq!(forced("ring", Collective::Barrier), None);
    assert_eq!(forced("allreduce:ring", Collective::Allgather), None);
    assert_eq!(forced("allgather:auto,ring", Collective::Allgather), None);
    assert_eq!(parse("RING").unwrap().to_string(), "ring");
    assert_eq!(parse("Broadcast: chain, allreduce:ring").unwrap().to_string(), "allreduce:ring,broadcast:chain");
    refused(parse("barrier:ring"), &["ring cannot run barrier", "dissemination"]);
    refused(parse("rnig"), &["did you mean `ring`"]);
    refused(parse("alreduce:ring"), &["did you mean `allreduce`"]);
    refused(parse("ring,chain"), &["only one"]);
    refused(parse("allreduce:ring,allreduce:auto"), &["twice"]);
}

#[test]
fn only_instruction_sets_that_the_processor_has_are_accepted() {
    for isa in Isa::ALL {
        let mut settings = Settings::default();
        match settings.set("kernels", isa.name()) {
            Ok(()) => assert!(isa.is_available() && settings.kernels == Some(isa)),
            Err(error) => assert!(!isa.is_available() && error.to_string().contains("lacks")),
        }
    }
}

#[test]
fn listed_values_can_be_given_back() {
    let settings = load("rank = 3\nrendezvous = '[::1]:80'\ninterfaces = ['lo', 'eth0']\ntimeout = 0.25", &[]).unwrap();
    let mut copy = Settings::default();
    for entry in settings.list() {
        copy.set(entry.name, &entry.value).unwrap();
    }
    assert_eq!(values(&copy), values(&settings));
    assert_eq!((copy.rank, copy.interfaces), (Some(3), vec!["lo".to_owned(), "eth0".to_owned()]));
}

#[test]
fn the_reference_page_is_current_and_its_example_loads() {
    let page = tutti_settings::reference();
    let stored = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md")).unwrap();
    assert!(page == stored, "run `cargo run -- settings --reference > docs/settings.md`");
    let example = page.split("```toml").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    assert_eq!(load(example, &[]).unwrap().log, Level::Info);
}

#[test]
fn shared_terms_are_spelled_one_way() {
    let terms = |pairs: [(&str, &str); 4]| {
        let mut settings = Settings::default();
        pairs.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
        settings
            .shared_config()
            .into_iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let one = terms([("hierarchy", "0"), ("segment", "1M"), ("host_algorithm", "allreduce:chain"), ("log", "info")]);
    let other = [("hierarchy", "no"), ("segment", "scan:1024k,1048576"), ("host_algorithm", "auto,AllReduce:Chain")];
    assert_eq!(one, terms([other[0], other[1], other[2], ("timeout", "5")]));
    assert_eq!(
        one,
        "algorithm=auto hierarchy=false levels=auto network_algorithm=auto host_algorithm=allreduce:chain segment=1048576 reproducible=false compression=off copy=auto"
    );
}

#[test]
fn levels_and_segments_refuse_what_cannot_run() {
    for (name, value, cause) in [
        ("network_algorithm", "allreduce:chain", "chain cannot run allreduce"),
        ("network_algorithm", "alltoall:bruck", "which needs `one_shot` or `pairwise`"),
        ("host_algorithm", "alltoallv:pairwise", "alltoallv has no stage"),
        ("segment", "alltoallv:1M", "never cut into segments"),
        ("segment", "1M,2M", "only one size"),
        ("segment", "0", "from 1 byte to 1 GiB"),
        ("segment", "reduce:2G", "from 1 byte to 1 GiB"),
    ] {
        let message = Settings::default().set(name, value).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
