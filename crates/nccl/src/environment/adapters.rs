//! `NCCL_IB_DISABLE` and `NCCL_IB_HCA`, as values of `ofi_exclude`.
//!
//! Both are about verbs alone. NCCL reaches EFA and Slingshot through a plugin that heeds neither, and neither fails a job.

use std::path::Path;
use std::sync::Once;

use tutti_settings::{Level, Settings};

use super::filter::Filter;

fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    names.sort();
    names
}

/// This host's InfiniBand and RoCE adapters, each with its ports.
fn adapters(settings: &Settings) -> Vec<(String, Vec<u32>)> {
    let class = Path::new(settings.sysroot.as_deref().unwrap_or("/")).join("sys/class/infiniband");
    let is_efa = |name: &str| class.join(name).join("device/driver").read_link().is_ok_and(|it| it.ends_with("efa"));
    let ports = |name: &str| names(&class.join(name).join("ports")).iter().flat_map(|port| port.parse()).collect();
    names(&class).into_iter().filter(|name| !is_efa(name)).map(|name| (name.clone(), ports(&name))).collect()
}

fn warn(settings: &Settings, message: std::fmt::Arguments<'_>) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| settings.log(Level::Warn, message));
}

/// All adapters, unless the number is zero.
pub fn disabled(text: &str, settings: &Settings) -> String {
    let number = text.parse::<i64>().unwrap_or_else(|_| {
        warn(settings, format_args!("NCCL_IB_DISABLE is {text:?}, but takes 0 or 1; as in NCCL, it counts as 0"));
        0
    });
    let all = if number == 0 { Vec::new() } else { adapters(settings) };
    Vec::from_iter(all.into_iter().map(|(name, _)| name)).join(",")
}

/// The adapters of which the list admits no port.
pub fn unlisted(text: &str, settings: &Settings) -> String {
    let filter = Filter::new(text);
    let all = adapters(settings);
    let unlisted = all.iter().filter(|(name, ports)| !ports.iter().any(|&port| filter.admits(name, Some(port))));
    let names = Vec::from_iter(unlisted.map(|(name, _)| name.as_str()));
    if !all.is_empty() && names.len() == all.len() {
        let names = names.join(", ");
        warn(
            settings,
            format_args!("NCCL_IB_HCA is {text:?}, and admits none of this host's adapters, which are {names}"),
        );
    }
    names.join(",")
}
