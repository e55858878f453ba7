//! `tutti plan`, `tutti settings`, and what all commands share.

use tutti_plan::Collective;

use crate::{finish, json, printed, refused, tutti};

#[test]
fn plan_prints_candidates_a_schedule_and_its_proof() {
    let text = printed(&mut tutti("plan allreduce -n 6 --algorithm Ring --rank 2"));
    for part in ["two_shot", "<- chosen by --algorithm", "ring on rank 2: 6 chunks", "-> rank 3", "Verified for all 6"]
    {
        assert!(text.contains(part), "{part:?} is not in {text}");
    }
    for collective in Collective::ALL {
        let plan = json(tutti(&format!("plan {collective} -n 5 --bytes")).arg("64 KiB"));
        assert!(plan["verified"] == true && plan["algorithm"] == plan["candidates"][0]["algorithm"], "{plan}");
    }
    assert_eq!(json(tutti("plan broadcast -n 9 --root 8").env("TUTTI_ALGORITHM", "chain"))["proof"]["hops"], 8);
}

#[test]
fn plan_follows_a_placement_and_the_hierarchy_settings() {
    for collective in Collective::ALL {
        let plan = json(&mut tutti(&format!("plan {collective} --hosts 7,7,3,3,7")));
        let is_layered = plan["algorithm"].as_str().unwrap().contains('(');
        assert!(plan["verified"] == true && is_layered == (collective != Collective::Alltoallv), "{plan}");
    }
    let plan = json(tutti("plan allreduce --hosts 3x2 --bytes 16M -d bf16").env("TUTTI_NETWORK_ALGORITHM", "ring"));
    assert!(plan["algorithm"] == "columns(one_shot,ring,one_shot)" && plan["proof"]["roundings"] == 2, "{plan}");
    assert_eq!(json(tutti("plan barrier --hosts 32x4").env("TUTTI_HIERARCHY", "off"))["algorithm"], "dissemination");
    refused(&mut tutti("plan allreduce -n 3 --hosts 2x2"), "--hosts places 4");
    refused(&mut tutti("plan allreduce --hosts 0,a"), "is not a whole number");
    refused(&mut tutti("plan allreduce --hosts 4x0"), "ranks in all");
}

#[test]
fn plan_says_when_it_skips_the_proof() {
    assert!(printed(&mut tutti("plan allreduce -n 100000")).contains("skipped for more than 256 ranks"));
    assert_eq!(json(&mut tutti("plan barrier -n 256"))["verified"], true);
    assert_eq!(json(&mut tutti("plan barrier -n 257"))["verified"], false);
}

#[test]
fn plan_refuses_what_cannot_be() {
    refused(&mut tutti("plan barrier -n 4 --algorithm ring"), "ring cannot run barrier");
    refused(&mut tutti("plan allreduce -n 4 --algorithm rnig"), "did you mean `ring`");
    refused(&mut tutti("plan allreduce -n 4 --rank 4"), "--rank is 4");
    refused(&mut tutti("plan reduce -n 4 --root 4"), "--root is 4");
    refused(&mut tutti("plan allreduce -n 4 --root 1"), "has no root");
    refused(&mut tutti("plan allreduce -n 0"), "--ranks");
}

#[test]
fn settings_lists_values_with_their_origins_and_hides_the_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\ncopy = 'direct'\ntimeout = 1\n").unwrap();
    let mut command = tutti("settings");
    let table = printed(command.env("TUTTI_CONFIG", file.path()).env("TUTTI_SECRET", "Hunter2"));
    assert!(table.contains(", line 2") && table.contains("variable TUTTI_TIMEOUT") && !table.contains("Hunter2"));
    assert!(table.contains("\nnetwork_algorithm  "), "{table}");

    let listing = json(&mut command);
    let entry =
        |name: &str| listing["settings"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap();
    assert!(entry("copy")["value"] == "direct" && entry("copy")["origin"] == "file" && entry("copy")["line"] == 2);
    assert!(entry("timeout")["value"] == "60" && entry("timeout")["origin"] == "environment");
    assert!(entry("rank")["value"].is_null() && entry("rank")["origin"] == "default");
    assert!(!listing.to_string().contains("Hunter2"));
    assert_eq!(printed(&mut tutti("settings --reference")), tutti_settings::reference());
}

#[test]
fn a_misspelt_variable_draws_a_warning_and_a_bad_value_an_error() {
    let (code, _, errors) = finish(tutti("settings").env("TUTTI_TIMOUT", "3"));
    assert!(code == Some(0) && errors.matches("did you mean TUTTI_TIMEOUT?").count() == 1, "{errors}");
    refused(tutti("settings").env("TUTTI_LOG", "loud"), "\"loud\"");
}

#[test]
fn a_closed_output_is_no_failure() {
    for words in
        ["settings", "plan allreduce -n 8", "bench allreduce -n 2 -e 64", "bench barrier -n 2 --json", "--help"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(printed(tutti(words).stdout(writer)), "");
    }
}

#[test]
fn bash_completes_subcommands_and_flags() {
    let script = printed(&mut tutti("completions Bash"));
    for (line, completed) in [("tutti doc", "doctor"), ("tutti bench --ite", "--iters")] {
        let ask = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _tutti tutti "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}""#;
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let script = format!("{script}\nCOMP_WORDS=({line}); {ask}; echo \"${{COMPREPLY[@]}}\"");
        std::io::Write::write_all(&mut file, script.as_bytes()).unwrap();
        assert_eq!(printed(std::process::Command::new("bash").arg(file.path())).trim(), completed);
    }
}

#[test]
fn every_command_has_examples_in_its_help() {
    let mut commands = vec![String::new()];
    let mut seen = Vec::new();
    while let Some(command) = commands.pop() {
        let help = printed(tutti(&command).arg("--help"));
        let examples = help.split_once("\nExamples:\n").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("tutti{command} ")), "{help}");
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.split_whitespace().next()).filter(|&name| name != "help");
        commands.extend(names.map(|name| format!("{command} {name}")));
        seen.push(command);
    }
    assert!(seen.iter().any(|command| command == " sim sweep"), "{seen:?}");
}

#[test]
fn compression_is_proved_priced_and_simulated() {
    let plan = printed(&mut tutti("plan allreduce --hosts 16x2 --bytes 64M --compression int8"));
    assert!(plan.contains(" [int8]") && plan.ends_with(", 2 quantisations.\n"), "{plan}");
    refused(&mut tutti("plan scan --hosts 2x2 --compression int8"), "int8 compression is only for allreduce");

    let simulated = |flags: &str| {
        let cluster = "--gpu none --nodes 4 --gpus-per-node 1 --fabric tcp --sizes 256M --json";
        let answer = printed(&mut tutti(&format!("sim collective allreduce {cluster} {flags}")));
        serde_json::from_str::<serde_json::Value>(&answer).unwrap()["results"][0]["time_us"].as_f64().unwrap()
    };
    let gain = |flags: &str, format: &str| simulated(flags) / simulated(&format!("{flags} --compression {format}"));
    assert!((3.3..3.8).contains(&gain("--nic-gbit 1", "int8")));
    assert!((1.35..1.45).contains(&gain("--nic-gbit 1 -d bf16", "lossless")));
    // The codec is then slower than the link.
    assert!(gain("--nic-gbit 100", "int8") < 1.0);
    refused(&mut tutti("sim collective allreduce --gpu h100 --nodes 2 --compression int8"), "in host memory");
}
