//! Numbers as people type them in flags and files: `400G`, `128k`, `55%`, `2:1` and `15T`.

use crate::Result;
use crate::error::error;
use crate::text::quoted;

/// A finite number that is not negative, times what its unit stands for. Letter case does not count.
fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let lower = text.trim().to_ascii_lowercase().replace('_', "");
    let value = |&(unit, scale): &(&str, f64)| Some(lower.strip_suffix(unit)?.trim_end().parse::<f64>().ok()? * scale);
    [("", 1.0)].iter().chain(units).find_map(value).filter(|value| value.is_finite() && *value >= 0.0)
}

fn wanted<T>(value: Option<T>, text: &str, what: &str) -> Result<T> {
    value.ok_or_else(|| error!("{} is not {what}", quoted(text)))
}

/// A whole number, in which `k` is 1,024 and `M` is 1,048,576.
///
/// # Errors
///
/// If the text is something else, as for all functions here.
pub fn count(text: &str) -> Result<u32> {
    let value = scaled(text, &[("k", 1024.0), ("ki", 1024.0), ("m", 1_048_576.0), ("mi", 1_048_576.0)]);
    let whole = value.filter(|value| value.fract() == 0.0 && *value <= f64::from(u32::MAX));
    wanted(whole.map(|value| value as u32), text, "a whole number below 4096M, such as 64 or 16k")
}

/// The same, from one.
pub fn positive(text: &str) -> Result<u32> {
    wanted(Some(count(text)?).filter(|&count| count > 0), text, "a whole number from 1")
}

/// A number of tokens, in which `B` is 10^9 and `T` is 10^12.
pub fn tokens(text: &str) -> Result<f64> {
    let value = scaled(text, &[("k", 1e3), ("m", 1e6), ("b", 1e9), ("g", 1e9), ("t", 1e12)]);
    wanted(value.filter(|value| (1.0..=1e21).contains(value)), text, "a number of tokens, such as 300B or 15T")
}

/// The number before a rate's unit, in thousand millions, and whether the unit counts bytes, if it says.
fn rate(text: &str) -> Option<(f64, Option<bool>)> {
    let text = text.trim();
    let lower = text.to_ascii_lowercase();
    let end = ["/s", "ps"].iter().find_map(|end| lower.strip_suffix(end)).unwrap_or(&lower);
    let (number, is_bytes) = match ["bit", "byte", "be", "b"].iter().find_map(|it| Some((end.strip_suffix(it)?, *it))) {
        // Only a capital B is a byte.
        Some((number, "b")) => (number, Some(text.as_bytes()[number.len()] == b'B')),
        Some((number, unit)) => (number, Some(unit == "byte")),
        None => (end, None),
    };
    Some((scaled(number, &[("m", 1e-3), ("g", 1.0), ("t", 1e3)])?, is_bytes))
}

/// A rate in Gbit/s, from `400`, `400G`, `1.6Tbit/s` or `50GB/s`.
pub fn gbit(text: &str) -> Result<f64> {
    let value = rate(text).map(|(value, is_bytes)| if is_bytes == Some(true) { 8.0 * value } else { value });
    wanted(value, text, "a rate such as 400, 400G or 400Gbit/s")
}

/// A rate in GB/s, from `450`, `450G`, `450GB/s` or `3600Gbit/s`.
pub fn gbyte(text: &str) -> Result<f64> {
    let value = rate(text).map(|(value, is_bytes)| if is_bytes == Some(false) { value / 8.0 } else { value });
    wanted(value, text, "a rate such as 450, 450G or 450GB/s")
}

/// A share, from `0.55` or `55%`.
pub fn share(text: &str) -> Result<f64> {
    let value = text.trim().strip_suffix('%').map_or_else(|| scaled(text, &[]), |it| Some(scaled(it, &[])? / 100.0));
    wanted(value, text, "a share such as 0.55 or 55%")
}

/// A ratio, from `2`, `2x` or `2:1`.
pub fn ratio(text: &str) -> Result<f64> {
    let value = match text.split_once(':') {
        Some((above, below)) => scaled(above, &[]).zip(scaled(below, &[])).map(|(above, below)| above / below),
        None => scaled(text, &[("x", 1.0)]),
    };
    wanted(value.filter(|value| value.is_finite()), text, "a ratio such as 1.5 or 2:1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_as_people_mean_them() {
        assert_eq!(["128k", "128K", "131072", "131_072", "0.125M"].map(count), [131_072; 5].map(Ok));
        assert_eq!(["400", "400G", "400 Gbit/s", "400gbps", "400GbE", "0.4T", "50GB/s"].map(gbit), [400.0; 7].map(Ok));
        assert_eq!(["450", "450G", "450GB/s", "450 gbyte", "3600Gb/s"].map(gbyte), [450.0; 5].map(Ok));
        assert_eq!(["0.55", "55%", "55 %"].map(share), [0.55; 3].map(Ok));
        assert_eq!(["1.5", "1.5x", "3:2"].map(ratio), [1.5; 3].map(Ok));
        assert_eq!(["15T", "15000B", "1.5e13"].map(tokens), [15e12; 3].map(Ok));
        for text in ["", "k", "-1", "nan", "inf", "1,5", "1:0", "1e999", "é", "ßb"] {
            assert!([gbit, gbyte, share, ratio, tokens].iter().all(|parse| parse(text).is_err()), "{text}");
        }
        assert!(["1.5", "4096M", "0"].iter().all(|text| positive(text).is_err()));
    }
}
