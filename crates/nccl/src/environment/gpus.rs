//! NCCL's variables for peer access and for the number of thread blocks. Like NCCL, these pass over a value that they
//! do not know, but with a warning.

use tutti_core::Settings;
use tutti_settings::Level;

use super::variable;

fn ignore(name: &str, text: &str, takes: &str, settings: &Settings) -> String {
    settings.log(Level::Warn, format_args!("{name} is {text:?}, but takes {takes}; going on without it"));
    String::new()
}

/// `gpu_peer_access`, from `NCCL_P2P_DISABLE`.
pub fn peer_access(text: &str, settings: &Settings) -> String {
    match text.parse::<i64>() {
        Ok(1) => "false".into(),
        Ok(0) => String::new(),
        _ => ignore("NCCL_P2P_DISABLE", text, "0 or 1", settings),
    }
}

/// `gpu_peer_distance`, from `NCCL_P2P_LEVEL`. A level that Tutti does not tell apart counts as the one before it.
pub fn peer_distance(text: &str, settings: &Settings) -> String {
    match text.to_ascii_uppercase().as_str() {
        "LOC" | "0" => "loc",
        "NVL" | "NVB" | "C2C" => "nvl",
        "PIX" | "1" => "pix",
        "PXB" | "P2C" | "PXN" | "2" => "pxb",
        "PHB" | "3" => "phb",
        "SYS" | "NET" => "sys",
        number if number.parse::<u64>().is_ok_and(|level| level >= 4) => "sys",
        _ => return ignore("NCCL_P2P_LEVEL", text, "LOC, NVL, PIX, PXB, PHB or SYS", settings),
    }
    .into()
}

const MOST_CHANNELS: [&str; 3] = ["NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS"];
const LEAST_CHANNELS: [&str; 3] = ["NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_CTAS"];

/// `gpu_channels`, from all of those together. A lower limit counts only where it is above Tutti's own choice, and an
/// upper limit outranks it.
pub fn channels(settings: &Settings) -> Option<u32> {
    let read = |names: [&'static str; 3]| {
        names.into_iter().filter_map(|name| {
            let text = variable(name)?;
            let number = text.parse::<u32>().inspect_err(|_| drop(ignore(name, &text, "a number", settings)));
            number.ok().map(|number| number.max(1))
        })
    };
    let least = read(LEAST_CHANNELS).max().filter(|&least| least > block_limit(least));
    match (least, read(MOST_CHANNELS).min()) {
        (Some(least), most) => Some(most.map_or(least, |most| most.min(least))),
        (None, most) => most.map(block_limit),
    }
}

/// NCCL's limits only ever lower the number of blocks, which is at most this by default.
pub fn block_limit(most: u32) -> u32 {
    most.min(32)
}
