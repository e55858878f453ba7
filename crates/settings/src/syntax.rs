//! How values are spelled. Code, the environment and the file all go through the same text.

use std::marker::PhantomData;
use std::time::Duration;

use tutti_reduce::Isa;

use crate::error::did_you_mean;

/// Why a text is not a value.
pub(crate) enum Refusal {
    /// The description of what is allowed says it all.
    NotAllowed,
    /// A name that is not among those of its kind, with a suggestion or nothing.
    Unknown {
        what: &'static str,
        name: String,
        hint: String,
    },
    Because(String),
}

/// One way to spell values of a type.
pub(crate) trait Syntax {
    type Value;
    const CONFIDENTIAL: bool = false;

    /// Completes "it takes ...".
    fn allowed() -> String;
    fn parse(text: &str) -> Result<Self::Value, Refusal>;
    /// A text that parses back to `value`, unless that is confidential.
    fn show(value: &Self::Value) -> String;
}

/// The form in which names are compared, so that `Reduce-Scatter` is `reduce_scatter`.
pub(crate) fn canonical(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

/// The items of a comma-separated list.
pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// "`a`, `b` or `c`".
pub(crate) fn alternatives<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// The value that `text` names; `what` is the kind of thing, for the message.
pub(crate) fn pick<T>(
    text: &str,
    what: &'static str,
    named: impl IntoIterator<Item = (&'static str, T), IntoIter: Clone>,
) -> Result<T, Refusal> {
    let wanted = canonical(text);
    let named = named.into_iter();
    let letters = |name: &str| name.replace('_', "");
    named.clone().find(|(name, _)| letters(name) == letters(&wanted)).map(|(_, value)| value).ok_or_else(|| {
        let hint = did_you_mean(&wanted, named.map(|(name, _)| name));
        Refusal::Unknown { what, name: text.trim().into(), hint }
    })
}

/// The empty text stands for no value.
pub(crate) struct Optional<S>(PhantomData<S>);

impl<S: Syntax> Syntax for Optional<S> {
    type Value = Option<S::Value>;
    const CONFIDENTIAL: bool = S::CONFIDENTIAL;

    fn allowed() -> String {
        S::allowed()
    }

    fn parse(text: &str) -> Result<Self::Value, Refusal> {
        if text.is_empty() { Ok(None) } else { S::parse(text).map(Some) }
    }

    fn show(value: &Self::Value) -> String {
        value.as_ref().map(S::show).unwrap_or_default()
    }
}

pub(crate) struct Number<const LEAST: u32>;

impl<const LEAST: u32> Syntax for Number<LEAST> {
    type Value = u32;

    fn allowed() -> String {
        format!("a whole number from {LEAST} to {}", u32::MAX)
    }

    fn parse(text: &str) -> Result<u32, Refusal> {
        text.trim().parse().ok().filter(|number| *number >= LEAST).ok_or(Refusal::NotAllowed)
    }

    fn show(value: &u32) -> String {
        value.to_string()
    }
}

pub(crate) struct Seconds;

impl Syntax for Seconds {
    type Value = Duration;

    fn allowed() -> String {
        "a number of seconds of at least 0.001, such as `30` or `2.5`".into()
    }

    fn parse(text: &str) -> Result<Duration, Refusal> {
        // Anything past 30 years is for ever. The cap lets a deadline be added to any instant without overflow.
        let seconds = text.trim().parse::<f64>().ok().filter(|&seconds| seconds >= 1e-3);
        seconds.map(|seconds| Duration::from_secs_f64(seconds.min(1e9))).ok_or(Refusal::NotAllowed)
    }

    fn show(value: &Duration) -> String {
        value.as_secs_f64().to_string()
    }
}

pub(crate) struct Flag;

impl Syntax for Flag {
    type Value = bool;

    fn allowed() -> String {
        "`true` or `false` (also `1` or `0`, `on` or `off`, `yes` or `no`)".into()
    }

    fn parse(text: &str) -> Result<bool, Refusal> {
        match canonical(text).as_str() {
            "true" | "1" | "on" | "yes" => Ok(true),
            "false" | "0" | "off" | "no" => Ok(false),
            _ => Err(Refusal::NotAllowed),
        }
    }

    fn show(value: &bool) -> String {
        value.to_string()
    }
}

pub(crate) struct Text;

impl Syntax for Text {
    type Value = String;

    fn allowed() -> String {
        "any text that is not blank".into()
    }

    fn parse(text: &str) -> Result<String, Refusal> {
        Some(text.trim().to_owned()).filter(|text| !text.is_empty()).ok_or(Refusal::NotAllowed)
    }

    fn show(value: &String) -> String {
        value.clone()
    }
}

pub(crate) struct Address;

impl Syntax for Address {
    type Value = String;

    fn allowed() -> String {
        "`host:port`, such as `localhost:29871` or `[::1]:29871`".into()
    }

    fn parse(text: &str) -> Result<String, Refusal> {
        let (host, port) = text.trim().rsplit_once(':').ok_or(Refusal::NotAllowed)?;
        let bracketed = host.starts_with('[') && host.ends_with(']');
        let plain = !host.is_empty() && !host.contains(|c: char| c.is_whitespace() || ":/".contains(c));
        match port.parse::<u16>() {
            Ok(port @ 1..) if bracketed || plain => Ok(format!("{host}:{port}")),
            _ => Err(Refusal::NotAllowed),
        }
    }

    fn show(value: &String) -> String {
        value.clone()
    }
}

pub(crate) struct Names;

impl Syntax for Names {
    type Value = Vec<String>;

    fn allowed() -> String {
        "a list of names, such as `eth0,eth1`".into()
    }

    fn parse(text: &str) -> Result<Vec<String>, Refusal> {
        let name = |item: &str| (!item.contains(char::is_whitespace)).then(|| item.to_owned());
        items(text).map(name).collect::<Option<_>>().ok_or(Refusal::NotAllowed)
    }

    fn show(value: &Vec<String>) -> String {
        value.join(",")
    }
}

pub(crate) struct Paths;

impl Syntax for Paths {
    type Value = Vec<String>;

    fn allowed() -> String {
        "a list of paths, such as `ring.txt,tree.xml`".into()
    }

    fn parse(text: &str) -> Result<Vec<String>, Refusal> {
        Ok(items(text).map(String::from).collect())
    }

    fn show(value: &Vec<String>) -> String {
        value.join(",")
    }
}

/// An enumeration whose variants have names.
pub(crate) trait Named: Copy + 'static {
    const ALL: &[Self];

    fn label(self) -> &'static str;
}

pub(crate) struct Choice<T>(PhantomData<T>);

impl<T: Named> Syntax for Choice<T> {
    type Value = T;

    fn allowed() -> String {
        alternatives(T::ALL.iter().map(|value| value.label()))
    }

    fn parse(text: &str) -> Result<T, Refusal> {
        pick(text, "choice", T::ALL.iter().map(|&value| (value.label(), value)))
    }

    fn show(value: &T) -> String {
        value.label().into()
    }
}

pub(crate) struct Kernels;

impl Kernels {
    fn named() -> impl Iterator<Item = (&'static str, Option<Isa>)> + Clone {
        [("auto", None)].into_iter().chain(Isa::ALL.into_iter().map(|isa| (isa.name(), Some(isa))))
    }
}

impl Syntax for Kernels {
    type Value = Option<Isa>;

    fn allowed() -> String {
        alternatives(Self::named().map(|(name, _)| name))
    }

    fn parse(text: &str) -> Result<Option<Isa>, Refusal> {
        match pick(text, "instruction set", Self::named())? {
            Some(isa) if !isa.is_available() => Err(Refusal::Because(format!("this processor lacks {}", isa.name()))),
            choice => Ok(choice),
        }
    }

    fn show(value: &Option<Isa>) -> String {
        value.map_or("auto", Isa::name).into()
    }
}
