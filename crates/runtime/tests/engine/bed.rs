//! Two hosts that are network namespaces, joined by one link that can be cut, and to nothing else.

use std::process::{Child, Command};

use crate::job::{Launcher, secret, settings, skip};

pub struct Bed([String; 2]);

/// Whether the command could be run, and succeeded.
pub fn succeeds(words: &[&str]) -> bool {
    Command::new(words[0]).args(&words[1..]).output().is_ok_and(|output| output.status.success())
}

pub fn ip(words: &str) -> bool {
    succeeds(&Vec::from_iter(["ip"].into_iter().chain(words.split(' '))))
}

pub fn nft(host: &str, rules: &str) -> bool {
    succeeds(&["ip", "netns", "exec", host, "nft", rules])
}

impl Bed {
    pub fn new() -> Option<Self> {
        if settings(&[]).ofi_provider.is_some_and(|provider| provider == "shm") {
            skip("the shm provider does not use the link");
            return None;
        }
        let bed = Self([0, 1].map(|host| format!("tutti-{}-{host}", &secret()[..13])));
        if !bed.0.iter().all(|host| ip(&format!("netns add {host}")) && nft(host, "add table inet cut")) {
            skip("it needs root, iproute2 and nftables");
            return None;
        }
        assert!(ip(&format!("-n {} link add name wire type veth peer name wire netns {}", bed.0[0], bed.0[1])));
        for (at, host) in (1..).zip(&bed.0) {
            let steps = [&format!("address add 10.89.0.{at}/24 dev wire"), "link set wire up", "link set lo up"];
            assert!(steps.iter().all(|step| ip(&format!("-n {host} {step}"))));
        }
        Some(bed)
    }

    /// Starts a rank on each of `hosts`, the first of which is 0.
    pub fn spawn(&self, launcher: &Launcher, hosts: &[usize], variables: &[(&str, &str)]) -> Vec<Child> {
        let start = |(rank, &host): (usize, &usize)| {
            let mut command = launcher.command(rank, &["ip", "netns", "exec", &self.0[host]]);
            command.envs([
                ("TEST_rendezvous", "10.89.0.1:29400"),
                ("TEST_interfaces", "wire"),
                ("TEST_bed", &self.0[1]),
            ]);
            command.envs(variables.iter().copied()).spawn().unwrap()
        };
        hosts.iter().enumerate().map(start).collect()
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        self.0.iter().for_each(|host| _ = ip(&format!("netns delete {host}")));
    }
}

/// From a rank in a bed, has the second host drop all that crosses the link.
pub fn cut() {
    let chain = |hook, way| {
        format!(
            "add chain inet cut {hook} {{ type filter hook {hook} priority 0; }}; add rule inet cut {hook} {way} wire drop"
        )
    };
    let rules = [chain("input", "iifname"), chain("output", "oifname")].join("; ");
    assert!(nft(&std::env::var("TEST_bed").unwrap(), &rules));
}

pub fn mend() {
    assert!(nft(&std::env::var("TEST_bed").unwrap(), "flush table inet cut"));
}
