//! Jobs across hosts that are network namespaces, joined by veth pairs and to nothing else.

use std::process::{Command, Output, Stdio};
use std::time::Duration;

use tutti_mock_cuda::sysfs::Tree;

/// Two hosts. Rail `r` joins 10.88.r.1 to 10.88.r.2, and fd88:r::1 to fd88:r::2.
struct Hosts([String; 2]);

fn ip(words: &str) -> Option<String> {
    let output = Command::new("ip").args(words.split_whitespace()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}

impl Hosts {
    fn new(test: &str) -> Option<Self> {
        let hosts = Self([0, 1].map(|host| format!("tutti-{}-{test}-{host}", std::process::id())));
        if hosts.0.iter().any(|name| ip(&format!("netns add {name}")).is_none()) {
            tutti_test_support::skip("making network namespaces needs root and iproute2");
            return None;
        }
        for (host, name) in hosts.0.iter().enumerate() {
            // First, and with the same address on both hosts, as a container bridge has it.
            hosts.configure(host, "link add name decoy up type bridge");
            hosts.configure(host, "address add 10.87.0.1/24 dev decoy");
            ip(&format!("-n {name} link set lo up")).unwrap();
        }
        for rail in 0..2 {
            hosts
                .configure(0, &format!("link add name rail{rail} type veth peer name rail{rail} netns {}", hosts.0[1]));
            for host in 0..2 {
                hosts.configure(host, &format!("address add 10.88.{rail}.{}/24 dev rail{rail}", host + 1));
                hosts.configure(host, &format!("address add fd88:{rail}::{}/64 dev rail{rail} nodad", host + 1));
                hosts.configure(host, &format!("link set rail{rail} up"));
            }
        }
        Some(hosts)
    }

    fn configure(&self, host: usize, words: &str) {
        ip(&format!("-n {} {words}", self.0[host])).unwrap_or_else(|| panic!("ip {words}"));
    }

    /// The bytes that host 0 has sent on `rail`.
    fn sent(&self, rail: usize) -> u64 {
        let shown = ip(&format!("-n {} -s -j link show rail{rail}", self.0[0])).unwrap();
        serde_json::from_str::<serde_json::Value>(&shown).unwrap()[0]["stats64"]["tx"]["bytes"].as_u64().unwrap()
    }

    /// Runs checked allreduces of 4 MiB on ranks placed 0, 1, 1, 0.
    fn bench(&self, variables: &[(&str, &str)]) -> Vec<Output> {
        let start = |(rank, host): (usize, usize)| {
            let mut command = Command::new("ip");
            command.args(["netns", "exec", &self.0[host], env!("CARGO_BIN_EXE_tutti")]);
            command.args("bench allreduce -b 4M -e 4M --iters 2".split(' ')).env_remove("TUTTI_INTERFACES");
            command.envs([
                ("TUTTI_WORLD_SIZE", "4"),
                ("TUTTI_SECRET", "a secret for this test"),
                ("TUTTI_TIMEOUT", "60"),
                ("TUTTI_LOG", "debug"),
            ]);
            command.env("TUTTI_RANK", rank.to_string()).envs(variables.iter().copied());
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let ranks: Vec<_> = [0, 1, 1, 0].into_iter().enumerate().map(start).collect();
        let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
        assert!(outputs.iter().all(|output| !errors(output).contains("a secret for")), "the secret was logged");
        outputs
    }

    /// How many MiB of a job that succeeds go over each rail.
    fn traffic(&self, variables: &[(&str, &str)]) -> [u64; 2] {
        let before = [0, 1].map(|rail| self.sent(rail));
        self.bench(variables).iter().for_each(|output| assert!(output.status.success(), "{}", errors(output)));
        [0, 1].map(|rail| (self.sent(rail) - before[rail]) >> 20)
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| _ = ip(&format!("netns delete {name}")));
    }
}

fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn a_rank_takes_the_rail_that_reached_the_rendezvous_or_stripes_over_those_named() {
    let Some(hosts) = Hosts::new("rails") else { return };
    let [unused, whole] = hosts.traffic(&[("TUTTI_RENDEZVOUS", "10.88.1.1:29400")]);
    assert!(unused == 0 && whole >= 8, "{unused} and {whole} MiB");
    let [over_ipv6, unused] = hosts.traffic(&[("TUTTI_RENDEZVOUS", "[fd88::1]:29400")]);
    assert!(unused == 0 && over_ipv6 >= 8, "{over_ipv6} and {unused} MiB");
    let halves = hosts.traffic(&[("TUTTI_RENDEZVOUS", "10.88.0.1:29400"), ("TUTTI_INTERFACES", "rail0,rail1")]);
    assert!(halves.iter().all(|half| half.abs_diff(whole / 2) <= whole / 8), "{halves:?} of {whole} MiB");
}

/// Describes the rails and the decoy as NICs with these nodes and speeds, on a host whose CPUs are all on node 1.
fn described(rails: [(i32, i32); 2]) -> Tree {
    let tree = Tree::empty();
    tree.file("sys/devices/system/cpu/online", "0-8191");
    tree.file("sys/devices/system/node/node0/cpulist", "");
    tree.file("sys/devices/system/node/node1/cpulist", "0-8191");
    tree.nic("0000:00:09.0", 1, "decoy", 100_000);
    for (rail, (node, mbit)) in rails.into_iter().enumerate() {
        tree.nic(&format!("0000:00:0{rail}.0"), node, &format!("rail{rail}"), mbit);
    }
    tree
}

#[test]
fn a_rank_takes_its_nearest_nic_among_the_fastest_that_work() {
    let Some(hosts) = Hosts::new("nearest") else { return };
    // The kernel reports a new link's carrier up to a second late.
    let is_up = |name: &String| ip(&format!("-n {name} link show type veth")).unwrap().matches("state UP").count() == 2;
    assert!((0..3000).any(|_| hosts.0.iter().all(is_up) || (std::thread::sleep(Duration::from_millis(10)), false).1));
    let used = |rendezvous, rails, more: &[(&str, &str)]| {
        let tree = described(rails);
        let variables = [("TUTTI_RENDEZVOUS", rendezvous), ("TUTTI_SYSROOT", tree.path().to_str().unwrap())];
        hosts.traffic(&[&variables, more].concat()).map(|mebibytes| mebibytes > 0)
    };
    let (near, far, slow, first) = ((1, 100_000), (0, 100_000), (1, 1000), "10.88.0.1:29400");
    assert_eq!(used(first, [far, near], &[]), [false, true]);
    assert_eq!(used(first, [near, near], &[]), [true, true]);
    assert_eq!(used("[fd88::1]:29400", [near, near], &[]), [true, true]);
    assert_eq!(used(first, [far, slow], &[]), [true, false]);
    assert_eq!(used(first, [far, near], &[("TUTTI_INTERFACES", "rail0")]), [true, false]);
    // Now a rank's peers in flat schedules are on the other network.
    assert_eq!(used(first, [near, near], &[("TUTTI_ALGORITHM", "one_shot")]), [true, true]);

    hosts.configure(1, "route add blackhole 10.88.1.1/32");
    assert_eq!(used(first, [far, near], &[]), [true, false]);
}

#[test]
fn an_unreachable_peer_ends_start_up_on_every_rank() {
    let Some(hosts) = Hosts::new("cut") else { return };
    hosts.configure(1, "address flush dev rail1");
    hosts.configure(1, "address add 10.88.9.2/24 dev rail1");
    for (rails, address) in [("rail0,rail1", "10.88.9.2"), ("decoy", "10.87.0.1")] {
        for output in hosts.bench(&[
            ("TUTTI_RENDEZVOUS", "10.88.0.1:29400"),
            ("TUTTI_INTERFACES", rails),
            ("TUTTI_TIMEOUT", "10"),
        ]) {
            let said = errors(&output);
            assert!(
                !output.status.success()
                    && ["cannot reach rank", address, "TUTTI_INTERFACES"].iter().all(|it| said.contains(it)),
                "{said}"
            );
        }
    }
}
