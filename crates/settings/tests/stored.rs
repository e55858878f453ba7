//! Files as releases took them. They are never edited: a new version of a format gets a new one.

use std::path::Path;

use tutti_settings::{Origin, Settings, Table};

#[test]
fn a_settings_file_of_version_1_is_read_whole() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/settings-1.toml");
    let (settings, _) = Settings::load_from([("TUTTI_CONFIG", path)]).unwrap();
    let entries = settings.list();
    for line in include_str!("stored/settings-1.toml").lines().skip(1) {
        let (name, value) = line.split_once(" = ").unwrap();
        let entry = entries.iter().find(|entry| entry.name == name).unwrap();
        assert!(matches!(entry.origin, Origin::File { .. }), "{name}");
        let plain = value.replace(['"', '[', ']'], "").replace(", ", ",").replace("512K", "524288");
        assert_eq!(entry.value, plain, "{name}");
    }
}

#[test]
fn a_tuning_table_of_version_1_is_read_whole() {
    let table = Table::parse(Path::new("table-1.toml"), include_str!("stored/table-1.toml")).unwrap();
    assert_eq!(table.machine.as_deref(), Some("x86_64-amd-epyc-26.2-2cpus-1node"));
    let mut rules = Vec::from_iter(table.rules());
    rules.sort_by_key(|rule| rule.line);
    let read = Vec::from_iter(rules.iter().map(|rule| {
        let (key, algorithm_spec) =
            (&rule.key, rule.algorithm_spec.as_ref().map_or("auto".into(), ToString::to_string));
        let links = key.links.as_ref().map(|links| (links.transport, links.provider.as_deref(), links.rails));
        (key.calls(), [key.hosts, key.ranks_per_host], key.cpus, links, rule.from, rule.segment, algorithm_spec)
    }));
    let written = [
        ("allreduce".into(), [1, 4], Some(2), Some(("shm", None, 1)), 0, None, "one_shot".to_owned()),
        ("allreduce".into(), [1, 4], Some(2), Some(("shm", None, 1)), 65536, Some(1 << 20), "two_shot".into()),
        (
            "allreduce".into(),
            [2, 2],
            None,
            Some(("tcp", None, 2)),
            524_288,
            Some(262_144),
            "columns(one_shot,ring,auto)".into(),
        ),
        ("broadcast".into(), [8, 4], Some(4), Some(("ofi", None, 1)), 0, None, "leaders(knomial_tree,one_shot)".into()),
        ("barrier".to_owned(), [8, 1], Some(1), None, 0, None, "auto".into()),
        ("reproducible scan".into(), [8, 4], Some(4), Some(("ofi", Some("cxi"), 4)), 0, None, "chain".into()),
    ];
    assert_eq!(read, written);
}

#[test]
fn a_tuning_table_of_version_2_is_read_with_the_file_beside_it() {
    let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/table-2.toml"));
    let table = Table::parse(path, include_str!("stored/table-2.toml")).unwrap();
    let read = table.rules().iter().map(|rule| (rule.from, rule.algorithm_spec.as_ref().unwrap().to_string()));
    assert_eq!(Vec::from_iter(read), [(0, "file:exchange-1.txt".into()), (65536, "two_shot".into())]);
    assert_eq!(table.rules()[0].file().unwrap().proved().unwrap().proof().transfers, 2);
}
