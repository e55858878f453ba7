//! The words of a command line: sizes, counts and names.

use tutti_plan::{ALGORITHMS, Algorithm, Coding, Collective, WireFormat};
use tutti_reduce::{DataType, Operation};
use tutti_runtime::{Call, compression_obstacle};
pub use tutti_settings::size;

/// The most ranks in a job.
pub const MOST_RANKS: u32 = 1 << 20;
/// The most ranks on a host.
const MOST_LOCAL_RANKS: u32 = tutti_runtime::MAX_RANKS_A_HOST as u32;

// A geometric run of sizes, under the flags of nccl-tests. A doc comment would replace the command's own.
#[derive(clap::Args)]
pub struct Sizes<const FACTOR: u32> {
    /// The first size of the larger buffer, such as 8, 64k or 16M [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size)]
    minbytes: Option<usize>,
    /// The limit on the size [default: 16M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<usize>,
    /// The factor from one size to the next
    #[arg(short = 'f', long, value_name = "FACTOR", value_parser = clap::value_parser!(u32).range(2..))]
    #[arg(default_value = FACTOR.to_string())]
    stepfactor: u32,
}

impl<const FACTOR: u32> Sizes<FACTOR> {
    pub fn list(&self) -> Result<Vec<usize>, String> {
        sizes(self.minbytes, self.maxbytes, self.stepfactor)
    }
}

pub fn local_ranks(text: &str) -> Result<u32, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MOST_LOCAL_RANKS).contains(ranks));
    ranks.ok_or(format!("give a number from 1 to {MOST_LOCAL_RANKS}"))
}

/// A label for each rank's host.
#[derive(Clone)]
pub struct Hosts(pub Vec<u32>);

pub fn hosts(text: &str) -> Result<Hosts, String> {
    let number = |text: &str| {
        text.trim().parse::<u32>().map_err(|_| format!("{text:?} is not a whole number; give 0,0,1,1 or 32x4, say"))
    };
    let Some((hosts, each)) = text.split_once(['x', 'X']) else {
        return text.split(',').map(number).collect::<Result<_, _>>().map(Hosts);
    };
    let hosts = number(hosts)?;
    let each = number(each)?;
    match hosts.checked_mul(each) {
        Some(ranks @ 1..=MOST_RANKS) => Ok(Hosts((0..ranks).map(|rank| rank / each).collect())),
        _ => Err(format!("there must be 1 to {MOST_RANKS} ranks in all")),
    }
}

/// The sizes that `-b`, `-e` and `-f` stand for.
pub fn sizes(first: Option<usize>, limit: Option<usize>, factor: u32) -> Result<Vec<usize>, String> {
    let first = first.unwrap_or(limit.unwrap_or(8).min(8));
    let limit = limit.unwrap_or(first.max(16 << 20));
    if first > limit {
        return Err(format!("-b is {first} bytes, which is more than the {limit} of -e"));
    }
    let next = |size: &usize| size.checked_mul(factor as usize).map(|size| size.max(1));
    Ok(std::iter::successors(Some(first), next).take_while(|&size| size <= limit).collect())
}

pub fn rank(text: &str) -> Result<usize, String> {
    text.parse().map_err(|_| "a rank is a whole number from 0".into())
}

/// What to say about a name that is none of `names`.
pub fn unknown<'a>(text: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.into_iter().collect();
    let closest = tutti_settings::suggest(&text.to_ascii_lowercase(), names.iter().copied());
    let hint = closest.map(|name| format!("did you mean `{name}`? ")).unwrap_or_default();
    format!("{hint}The choices are {}", names.join(", "))
}

pub fn collective(text: &str) -> Result<Collective, String> {
    Collective::named(text).ok_or_else(|| unknown(text, Collective::ALL.map(Collective::name)))
}

pub fn algorithm(text: &str) -> Result<Algorithm, String> {
    Algorithm::named(text).ok_or_else(|| unknown(text, ALGORITHMS.iter().map(Algorithm::name)))
}

pub fn data_type(text: &str) -> Result<DataType, String> {
    DataType::named(text).ok_or_else(|| unknown(text, DataType::ALL.map(DataType::name)))
}

pub fn compression(text: &str) -> Result<WireFormat, String> {
    let named = WireFormat::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(text.trim()));
    named.ok_or_else(|| unknown(text, WireFormat::ALL.map(WireFormat::name)))
}

/// The coding of a sum or a copy of `data_type`, unless such a call would be refused.
pub fn coding(format: WireFormat, collective: Collective, data_type: DataType) -> Result<Coding, String> {
    let call = Call::new(collective, data_type, Operation::Sum, 0);
    compression_obstacle(format, &call).map_or(Ok(tutti_runtime::coding(format, data_type)), Err)
}

pub fn operation(text: &str) -> Result<Operation, String> {
    Operation::named(text).ok_or_else(|| unknown(text, Operation::ALL.map(Operation::name)))
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_binary_however_they_are_spelled() {
        for text in ["65536", "65536B", "64k", "64K", "64 KiB", " 64kb ", "0.0625M"] {
            assert_eq!(size(text), Ok(65536), "{text}");
        }
        assert_eq!(size("5G"), Ok(5 << 30));
        for text in ["", "k", "-1", "1,024", "1.5", "1.2.3k", "8 bits", "1e3", "99999T", "８"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
