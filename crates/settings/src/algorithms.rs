//! Algorithms forced on collectives.

use std::fmt;

use tutti_plan::{ALGORITHMS, Algorithm, Collective};

use crate::Settings;
use crate::syntax::{Refusal, Syntax, alternatives, items, pick};

/// The algorithm that each collective must use, if any. By default the cost model picks them all.
///
/// Two values that force the same algorithms print alike, however they were spelled.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Algorithms<const LEVEL: usize = FLAT>([Option<Algorithm>; Collective::ALL.len()]);

/// In place of a level of a hierarchy: the algorithm runs the whole collective.
const FLAT: usize = usize::MAX;

/// The algorithms of the stage between hosts.
pub type NetworkAlgorithms = Algorithms<0>;

/// The algorithms of the stages within a host.
pub type HostAlgorithms = Algorithms<1>;

impl<const LEVEL: usize> Algorithms<LEVEL> {
    /// The algorithm forced on `collective`, which it is known to be able to run.
    pub fn forced(&self, collective: Collective) -> Option<Algorithm> {
        self.0[collective as usize].clone()
    }

    fn can_run(algorithm: &Algorithm, collective: Collective) -> bool {
        if LEVEL == FLAT { algorithm.supports(collective) } else { algorithm.serves(collective, LEVEL) }
    }

    fn wherever_supported(algorithm: Option<&Algorithm>) -> Self {
        Self(
            Collective::ALL
                .map(|collective| algorithm.filter(|algorithm| Self::can_run(algorithm, collective)).cloned()),
        )
    }
}

impl Settings {
    /// What is forced on `collective` at each level of a hierarchy, outermost first.
    pub fn level_algorithms(&self, collective: Collective) -> [Option<Algorithm>; 2] {
        [self.network_algorithm.forced(collective), self.host_algorithm.forced(collective)]
    }
}

/// Every name that may be given; `auto` forces nothing.
pub(crate) fn named() -> impl Iterator<Item = (&'static str, Option<&'static Algorithm>)> + Clone {
    [("auto", None)].into_iter().chain(ALGORITHMS.iter().map(|algorithm| (algorithm.name(), Some(algorithm))))
}

impl<const LEVEL: usize> fmt::Display for Algorithms<LEVEL> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((name, _)) = named().find(|&(_, algorithm)| Self::wherever_supported(algorithm) == *self) {
            return out.pad(name);
        }
        out.pad(&pairs(|collective| self.forced(collective)))
    }
}

impl<const LEVEL: usize> fmt::Debug for Algorithms<LEVEL> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl<const LEVEL: usize> Syntax for Algorithms<LEVEL> {
    type Value = Self;

    fn allowed() -> String {
        format!("{}, or a list of `collective:algorithm` pairs", alternatives(named().map(|(name, _)| name)))
    }

    fn parse(text: &str) -> Result<Self, Refusal> {
        let fits = |collective, forced: Option<&Algorithm>| match forced {
            Some(algorithm) if !Self::can_run(algorithm, collective) => {
                let able = ALGORITHMS.iter().filter(|algorithm| Self::can_run(algorithm, collective));
                Err(match alternatives(able.map(Algorithm::name)) {
                    able if able.is_empty() => format!("{collective} has no stage at this level"),
                    able => format!("{algorithm} cannot run {collective}, which needs {able}"),
                })
            }
            _ => Ok(()),
        };
        by_collective(text, "algorithm", |name| pick(name, "algorithm", named()), fits)
            .map(|forced| Self(forced.map(Option::<&Algorithm>::cloned)))
    }

    fn show(value: &Self) -> String {
        value.to_string()
    }
}

/// Reads a value for each collective: a bare one wherever it `fits`, and `collective:value` pairs, which must fit.
pub(crate) fn by_collective<T: Copy + Default>(
    text: &str,
    what: &str,
    value: impl Fn(&str) -> Result<T, Refusal>,
    fits: impl Fn(Collective, T) -> Result<(), String>,
) -> Result<[T; Collective::ALL.len()], Refusal> {
    let bare = match items(text).filter(|item| !item.contains(':')).collect::<Vec<_>>()[..] {
        [] => T::default(),
        [only] => value(only)?,
        _ => return Err(Refusal::Because(format!("only one {what} can be named without a collective"))),
    };
    let mut all = Collective::ALL.map(|collective| fits(collective, bare).map_or(T::default(), |()| bare));
    let mut seen = Vec::new();
    for (collective, text) in items(text).filter_map(|item| item.split_once(':')) {
        let collective = pick(collective, "collective", Collective::ALL.map(|each| (each.name(), each)))?;
        let given = value(text)?;
        if seen.contains(&collective) {
            return Err(Refusal::Because(format!("{collective} is named twice")));
        }
        fits(collective, given).map_err(Refusal::Because)?;
        seen.push(collective);
        all[collective as usize] = given;
    }
    Ok(all)
}

/// The list of `collective:value` pairs for the collectives that have a value.
pub(crate) fn pairs<T: fmt::Display>(value: impl Fn(Collective) -> Option<T>) -> String {
    let pair = |collective| Some(format!("{collective}:{}", value(collective)?));
    Collective::ALL.into_iter().filter_map(pair).collect::<Vec<_>>().join(",")
}
