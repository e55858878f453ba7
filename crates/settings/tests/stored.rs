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
        let plain = value.replace(['"', '[', ']'], "").replace(", ", ",");
        assert!(entry.value == plain || name == "secret", "{name} is {}", entry.value);
    }
}

#[test]
fn a_tuning_table_of_version_1_is_read_whole() {
    let table = Table::parse(Path::new("table-1.toml"), include_str!("stored/table-1.toml")).unwrap();
    assert_eq!(table.machine.as_deref(), Some("x86_64-amd-epyc-26.2-2cpus-1node"));
    let mut rules = Vec::from_iter(table.rules());
    rules.sort_by_key(|rule| rule.line);
    let read = Vec::from_iter(rules.iter().map(|rule| {
        let (key, recipe) = (&rule.key, rule.recipe.as_ref().map_or("auto".into(), ToString::to_string));
        let links = key.links.as_ref().map(|links| (links.transport, links.rails));
        (key.collective.name(), [key.hosts, key.ranks_a_host], key.cpus, links, rule.from, rule.segment, recipe)
    }));
    let written = [
        ("allreduce", [1, 4], Some(2), Some(("shm", 1)), 0, None, "one_shot".to_owned()),
        ("allreduce", [1, 4], Some(2), Some(("shm", 1)), 65536, Some(1 << 20), "two_shot".into()),
        ("allreduce", [2, 2], None, Some(("tcp", 2)), 524_288, Some(262_144), "columns(one_shot,ring,auto)".into()),
        ("broadcast", [8, 4], Some(4), Some(("ofi", 1)), 0, None, "leaders(knomial_tree,one_shot)".into()),
        ("barrier", [8, 1], Some(1), None, 0, None, "auto".into()),
    ];
    assert_eq!(read, written);
}
