//! NCCL's variables, read into the settings that nothing else has set.

mod adapters;
mod files;
mod filter;
mod gpus;
mod interface;
mod selection;

use std::sync::Once;

use tutti_core::Result;
use tutti_core::{Error, ErrorKind, Settings};
use tutti_settings::{Level, Origin};

use crate::VERSION;
pub use gpus::block_limit;

/// Turns a variable's value into a setting's, or says what is wrong with it. An empty one sets nothing.
type Translate = fn(&str, &Settings) -> std::result::Result<String, String>;

/// Of two for one setting, the first wins.
const VARIABLES: &[(&str, &str, Translate)] = &[
    ("NCCL_DEBUG", "log", |text, _| Ok(verbosity(text).unwrap_or(Level::Warn).to_string())),
    ("NCCL_HOSTID", "host_id", |text, _| Ok(text.into())),
    ("NCCL_TOPO_FILE", "topology_file", |text, settings| Ok(existing(text, settings))),
    ("NCCL_SOCKET_IFNAME", "interfaces", |text, _| interface::choose(text)),
    ("NCCL_IB_DISABLE", "ofi_exclude", |text, settings| Ok(adapters::disabled(text, settings))),
    ("NCCL_IB_HCA", "ofi_exclude", |text, settings| Ok(adapters::unlisted(text, settings))),
    ("NCCL_ALGO", "gpu_algorithm", selection::algorithms),
    ("NCCL_PROTO", "gpu_protocol", |text, _| selection::protocols(text)),
    ("NCCL_P2P_DISABLE", "gpu_peer_access", |text, settings| Ok(gpus::peer_access(text, settings))),
    ("NCCL_P2P_LEVEL", "gpu_peer_distance", |text, settings| Ok(gpus::peer_distance(text, settings))),
];

/// One of NCCL's variables, from the environment or its files, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).map(|it| it.to_string_lossy().into()).or_else(|| files::variable(name))?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn settings() -> Result<Settings> {
    static GREETED: Once = Once::new();
    let mut settings = Settings::load()?;
    let entries = settings.list();
    let mut taken = Vec::new();
    let is_unset = |setting| entries.iter().any(|entry| entry.name == setting && entry.origin == Origin::Default);
    // NCCL waits for a slow rank for ever, and a program's own timeout never reaches this API.
    if is_unset("timeout") {
        settings.timeout = Settings::NO_TIMEOUT;
    }
    if is_unset("gpu_channels")
        && let Some(channels) = gpus::channels(&settings)
    {
        settings.gpu_channels = Some(channels);
        taken.push(("a limit on NCCL's channels", "gpu_channels"));
    }
    for &(name, setting, translate) in VARIABLES {
        let is_free = is_unset(setting) && taken.iter().all(|&(_, set)| set != setting);
        let Some(text) = variable(name).filter(|_| is_free) else { continue };
        let refusal = |cause: String| Error::new(ErrorKind::Setting, format!("{name} is {text:?}: {cause}"));
        let value = translate(&text, &settings).map_err(refusal)?;
        if !value.is_empty() {
            settings.set(setting, &value).map_err(|cause| refusal(cause.to_string()))?;
            taken.push((name, setting));
        }
    }
    GREETED.call_once(|| {
        greet(&settings);
        files::warn_of_unread(&settings);
        for entry in settings.list() {
            if let Some((name, _)) = taken.iter().find(|&&(_, setting)| setting == entry.name) {
                settings.log(Level::Info, format_args!("{name} sets `{}` to {}", entry.name, entry.value));
            }
        }
    });
    Ok(settings)
}

/// Clouds' images set this for files that a container may lack, and NCCL goes on without them.
fn existing(path: &str, settings: &Settings) -> String {
    if std::path::Path::new(path).exists() {
        return path.into();
    }
    settings.log(Level::Warn, format_args!("NCCL_TOPO_FILE is {path:?}, which is not there; going on without it"));
    String::new()
}

fn verbosity(text: &str) -> Option<Level> {
    match text.to_ascii_uppercase().as_str() {
        "NONE" | "VERSION" | "WARN" => Some(Level::Warn),
        "INFO" | "ABORT" => Some(Level::Info),
        "TRACE" => Some(Level::Debug),
        _ => None,
    }
}

/// Whether `NCCL_DEBUG` is set, and to none of `words`.
fn debugs_beyond(words: &[&str]) -> bool {
    variable("NCCL_DEBUG").is_some_and(|text| !words.iter().any(|word| word.eq_ignore_ascii_case(&text)))
}

/// Says which library this is. NCCL passes over a level that it does not know, so here too that fails no job.
fn greet(settings: &Settings) {
    if let Some(text) = variable("NCCL_DEBUG").filter(|text| verbosity(text).is_none()) {
        settings.log(Level::Warn, format_args!("NCCL_DEBUG is {text:?}, but takes VERSION, WARN, INFO or TRACE"));
    }
    if debugs_beyond(&["NONE"]) {
        let major = VERSION / 10000;
        let minor = VERSION / 100 % 100;
        let patch = VERSION % 100;
        let own = env!("CARGO_PKG_VERSION");
        log(Level::Info, format_args!("Tutti {own} stands in for NCCL {major}.{minor}.{patch}"));
    }
}

/// Many programs show only an error's code, and tell their users to set `NCCL_DEBUG` for the cause.
pub fn log_failure(text: &str) {
    if debugs_beyond(&["NONE", "VERSION"]) {
        log(Level::Error, format_args!("{text}"));
    }
}

/// Writes a line whatever the `log` setting is.
fn log(level: Level, message: std::fmt::Arguments<'_>) {
    let mut settings = Settings::default();
    settings.log = level;
    settings.log(level, message);
}

/// There is nothing to reset: the variables are read whenever they are needed.
#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {}
