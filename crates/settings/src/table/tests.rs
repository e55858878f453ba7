use std::path::Path;

use tutti_plan::Algorithm;

use super::*;
use crate::Settings;

const CLEAN: &str = r#"version = 1
machine = "a-machine"
rules = [
  ["allreduce", 1, 4, 2, "shm", "0", "auto", "one_shot"],
  ["allreduce", 1, 4, 2, "shm", "64K", "1M", "two_shot"],
  ["reduce_scatter", 2, 4, "any", "tcp x2", "0", "256K", "columns(one_shot,ring,auto)"],
  ["barrier", 8, 1, 1, "any", "0", "auto", "auto"],
  ["reproducible scan", 3, 1, 1, "ofi:cxi x4", "0", "auto", "chain"],
]
"#;

fn parse(source: &str) -> Result<Table, String> {
    Table::parse(Path::new("t.toml"), source).map_err(|error| error.to_string())
}

#[test]
fn a_table_reads_back_as_it_was_printed() {
    let table = parse(CLEAN).unwrap();
    let large = &table.rules[1];
    assert_eq!((large.from, large.segment, large.line), (65536, Some(1 << 20), 5));
    assert_eq!(table.rules[2].key.to_string(), "2 hosts x 4 ranks, tcp x2");
    let Key { collective, is_reproducible, links, .. } = table.rules[4].key.clone();
    assert_eq!((collective, is_reproducible), (Collective::Scan, true));
    assert_eq!(links, Some(Links { rails: 4, ..Links::of_fabric("CXI;ofi_rxm on cxi0") }));
    let printed = table.to_string();
    assert_eq!(parse(&printed).unwrap().rules[4].key, table.rules[4].key);
    assert!(printed.contains(r#""256K",  "columns(one_shot,ring,auto)"],"#), "{printed}");
    assert_eq!(parse(&printed).unwrap().to_string(), printed);
}

#[test]
fn tables_as_people_save_them_read_the_same() {
    let forms = [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', " \t# a remark\n\n"),
        CLEAN.trim_end().replace("\"],\n]", "\"]]"),
        CLEAN.replace("\"64K\"", "\"64 KiB\"").replace("1M", "1024k").replace("\"0\"", "0"),
        CLEAN.replace("\"64K\"", "65_536").replace('"', "'").replace(", 4,", ", ' 4 ',"),
        CLEAN.to_uppercase().replace("A-MACHINE", "a-machine"),
        CLEAN
            .replace("one_shot", "One-Shot")
            .replace("reduce_s", "ReduceS")
            .replace(",ring,", " , ring , ")
            .replace("s(", "s ("),
        CLEAN.replace("tcp x2", "TCPx2"),
        CLEAN.replace("ofi:cxi x4", "ofi : cxi  x 4").replace("reproducible ", " Reproducible\t "),
    ];
    let clean = parse(CLEAN).unwrap().to_string();
    forms.iter().for_each(|form| assert_eq!(parse(form).unwrap().to_string(), clean, "{form}"));
}

#[test]
fn a_table_that_is_cut_anywhere_is_refused_with_its_last_line() {
    let whole = parse(CLEAN).unwrap().to_string();
    for end in 0..whole.trim_end().len() {
        let part = &whole[..end];
        let error = parse(&whole[..end]).unwrap_err();
        let line = part.trim_end().lines().count().max(1);
        assert!(error.starts_with(&format!("tuning table t.toml, line {line}: ")), "{error}\n{part}");
        assert!(error.contains("cut short"), "{error}\n{part}");
    }
}

#[test]
fn a_wrong_edit_is_named_with_its_line() {
    for (old, new, line, cause) in [
        ("version = 1", "version = 3\ncolour = 1", 1, "version \"3\", but this release reads only versions 1 to 2"),
        ("machine =", "machin = 1\nmachine =", 2, "did you mean `machine`"),
        ("machine =", "Machine = 1\nmachine =", 3, "`machine` is set twice"),
        ("two_shot", "too_shot", 5, "did you mean `two_shot`"),
        ("two_shot", "bruck", 5, "bruck cannot run allreduce; these can: one_shot,"),
        ("\"64K\"", "64K", 5, "not valid TOML"),
        ("64K", "64 bits", 5, "`from` cannot be \"64 bits\""),
        ("\"64K\"", "-1", 5, "`from` cannot be \"-1\""),
        ("64K", "0", 5, "line 4 already has a rule"),
        ("1M", "2G", 5, "from 1 byte to 1 GiB"),
        ("\"1M\", ", "", 5, "a list of 8 strings or numbers"),
        ("\"1M\"", "[\"1M\"]", 5, "a list of 8 strings or numbers"),
        ("reduce_scatter", "reduce_scatterv", 6, "follows the rules of reduce_scatter"),
        ("tcp x2", "shm", 6, "several have `tcp` or `ofi`"),
        ("tcp x2", "tcp:verbs", 6, "as in `tcp x2` or `ofi:verbs x2`"),
        ("cxi x4", "", 8, "`links` cannot be \"ofi:\""),
        ("cxi x4", "verbs;ofi_rxm", 8, "`ofi:verbs x2`"),
        ("reproducible scan", "reproducible gather", 8, "gather reduces nothing"),
        ("reproducible scan", "exclusive scan", 8, "give one name"),
        ("tcp x2", "udp", 6, "there is no transport"),
        (",auto)", ")", 6, "each of reduce_scatter, reduce_scatter, scatter, not 2"),
        (",auto)", ",ring)", 6, "ring cannot run the scatter stage"),
        ("columns", "colums", 6, "did you mean `columns`"),
        (" 8,", " 0,", 7, "`hosts` cannot be \"0\""),
        ("\"auto\", \"auto\"", "\"1M\", \"auto\"", 7, "barrier is never cut into segments"),
        ("\"auto\"],", "\"columns(auto,auto,auto)\"],", 7, "cannot run in the shape columns"),
    ] {
        let error = parse(&CLEAN.replace(old, new)).unwrap_err();
        assert!(error.contains(&format!("t.toml, line {line}: ")) && error.contains(cause), "{new}: {error}");
    }
}

#[test]
fn a_foreign_table_is_named_unless_it_is_for_any_machine() {
    let error = parse(CLEAN).unwrap().check_machine("another").unwrap_err().to_string();
    assert!(error.contains("line 2: it is for the machine \"a-machine\", but this is \"another\""), "{error}");
    assert_eq!(parse(CLEAN).unwrap().check_machine("A-Machine"), Ok(()));
    assert_eq!(parse(&CLEAN.replace("a-machine", "Any")).unwrap().check_machine("another"), Ok(()));
}

#[test]
fn size_and_depth_are_bounded() {
    assert!(Table::source(Path::new("/dev/zero")).unwrap_err().to_string().contains("larger than 1 MiB"));
    for nest in ["[", "{a="] {
        let error = parse(&format!("version = 1\nmachine = 'any'\nrules = {}", nest.repeat(300_000))).unwrap_err();
        assert!(error.contains("line 3"), "{error}");
    }
    let rows: String =
        (0..15_000).map(|from| format!("['scan', 1, 2, 2, 'shm', {from}, 'auto', 'chain'],\n")).collect();
    assert_eq!(parse(&format!("version = 1\nmachine = 'any'\nrules = [{rows}]")).unwrap().rules.len(), 15_000);
}

#[test]
fn new_rules_replace_only_their_own_sizes() {
    let mut table = parse(CLEAN).unwrap();
    let old = table.rules[0].clone();
    let ring = AlgorithmSpec::flat(Collective::Allreduce, Algorithm::named("ring").unwrap()).ok();
    let mut replace = |key: &Key, sizes: Range<u64>| {
        let rule = Rule { key: key.clone(), from: sizes.start, algorithm_spec: ring.clone(), ..old.clone() };
        table.replace(key, sizes, [rule]);
        let own = table.rules.iter().filter(|rule| rule.key == *key);
        let word = |rule: &Rule| {
            format!("{}:{}", rule.from, rule.algorithm_spec.as_ref().map_or("auto".into(), AlgorithmSpec::to_string))
        };
        own.map(word).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(replace(&old.key, 100..200), "0:one_shot 100:ring 200:one_shot 65536:two_shot");
    assert_eq!(replace(&old.key, 150..70_000), "0:one_shot 100:ring 70000:two_shot");
    assert_eq!(replace(&Key { hosts: 3, ..old.key.clone() }, 8..16), "8:ring 16:auto");
    assert_eq!(replace(&old.key, 0..u64::MAX), "0:ring");
    assert_eq!(table.rules.len(), 6);
}

#[test]
fn the_table_is_found_by_the_environment_and_never_by_the_defaults() {
    let path = |variables: &[(&str, &str)]| {
        let (settings, _) = Settings::load_from(variables.iter().copied()).unwrap();
        settings.table.path(&settings, "kind").map(|path| path.display().to_string())
    };
    let home = ("HOME", "/home/u");
    assert_eq!(path(&[home, ("XDG_DATA_HOME", "relative")]).unwrap(), "/home/u/.local/share/tutti/tables/kind.toml");
    assert_eq!(path(&[home, ("XDG_DATA_HOME", "/data")]).unwrap(), "/data/tutti/tables/kind.toml");
    assert_eq!(path(&[home, ("TUTTI_TABLE", "/")]).unwrap(), "/kind.toml");
    assert_eq!(path(&[home, ("TUTTI_TABLE", "Mine.toml")]).unwrap(), "Mine.toml");
    assert_eq!(
        [path(&[]), path(&[home, ("TUTTI_TABLE", "OFF")]), path(&[home, ("TUTTI_TABLE", "0")])],
        [None, None, None]
    );
    assert_eq!(TableChoice::Auto.path(&Settings::default(), "kind"), None);
}

#[test]
fn a_rule_may_name_a_schedule_file_for_its_collective_and_ranks() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a \"b\".txt"), include_str!("../../tests/stored/exchange-1.txt")).unwrap();
    let good = "version = 2\nmachine = 'any'\nrules = [['allreduce', 1, 2, 2, 'any', 0, 'auto', ' File: a \"b\".txt']]";
    let parse = |source: &str| Table::parse(&folder.path().join("t.toml"), source).map_err(|error| error.to_string());
    let table = parse(good).unwrap();
    assert_eq!(parse(&table.to_string()).unwrap().rules[0].file(), Some(table.rules[0].file().unwrap()));
    assert!(parse(CLEAN).unwrap().to_string().contains("\nversion = 1\n"));
    for (old, new, cause) in [
        ("version = 2", "version = 1", "line 3: a table that names a schedule file needs `version = 2`"),
        ("allreduce", "scan", "line 3: file:a \"b\".txt is for allreduce, not scan"),
        ("1, 2, 2", "3, 1, 1", "is for 2 ranks, not 3"),
        (".txt", ".xml", "line 3: cannot read the schedule file"),
    ] {
        let error = parse(&good.replace(old, new)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
