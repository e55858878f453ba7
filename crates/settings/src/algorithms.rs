//! Algorithms forced on collectives.

use std::fmt;

use tutti_plan::{ALGORITHMS, Algorithm, Collective};

use crate::syntax::{Refusal, Syntax, alternatives, items, pick};

/// The algorithm that each collective must use, if any. By default the cost model picks them all.
///
/// Two values that force the same algorithms print alike, however they were spelled.
#[derive(Clone, Copy, Default)]
pub struct Algorithms([Option<&'static Algorithm>; Collective::ALL.len()]);

impl Algorithms {
    /// The algorithm forced on `collective`, which it is known to support.
    pub fn forced(&self, collective: Collective) -> Option<&'static Algorithm> {
        self.0[collective as usize]
    }

    fn wherever_supported(algorithm: Option<&'static Algorithm>) -> Self {
        Self(Collective::ALL.map(|collective| algorithm.filter(|algorithm| algorithm.supports(collective))))
    }

    fn names(&self) -> [Option<&'static str>; Collective::ALL.len()] {
        self.0.map(|forced| forced.map(|algorithm| algorithm.name()))
    }
}

/// Every name that may be given; `auto` forces nothing.
fn named() -> impl Iterator<Item = (&'static str, Option<&'static Algorithm>)> + Clone {
    [("auto", None)].into_iter().chain(ALGORITHMS.iter().map(|algorithm| (algorithm.name(), Some(algorithm))))
}

/// The names of the algorithms that can run `collective`.
pub(crate) fn supporting(collective: Collective) -> impl Iterator<Item = &'static str> {
    ALGORITHMS.iter().filter(move |algorithm| algorithm.supports(collective)).map(|algorithm| algorithm.name())
}

impl PartialEq for Algorithms {
    fn eq(&self, other: &Self) -> bool {
        self.names() == other.names()
    }
}

impl Eq for Algorithms {}

impl fmt::Display for Algorithms {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((name, _)) = named().find(|&(_, algorithm)| Self::wherever_supported(algorithm) == *self) {
            return out.pad(name);
        }
        let pairs = Collective::ALL.into_iter().zip(self.names());
        let pairs: Vec<_> = pairs.filter_map(|(collective, name)| Some(format!("{collective}:{}", name?))).collect();
        out.pad(&pairs.join(","))
    }
}

impl fmt::Debug for Algorithms {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl Syntax for Algorithms {
    type Value = Self;

    fn allowed() -> String {
        format!("{}, or a list of `collective:algorithm` pairs", alternatives(named().map(|(name, _)| name)))
    }

    fn parse(text: &str) -> Result<Self, Refusal> {
        let bare: Vec<_> = items(text).filter(|item| !item.contains(':')).collect();
        let mut all = match bare[..] {
            [] => Self::default(),
            [name] => Self::wherever_supported(pick(name, "algorithm", named())?),
            _ => return Err(Refusal::Because("only one algorithm can be named without a collective".into())),
        };
        let mut seen = Vec::new();
        for (collective, name) in items(text).filter_map(|item| item.split_once(':')) {
            let collective = pick(collective, "collective", Collective::ALL.map(|each| (each.name(), each)))?;
            let forced = pick(name, "algorithm", named())?;
            if seen.contains(&collective) {
                return Err(Refusal::Because(format!("{collective} is named twice")));
            }
            if let Some(algorithm) = forced.filter(|algorithm| !algorithm.supports(collective)) {
                let (name, able) = (algorithm.name(), alternatives(supporting(collective)));
                return Err(Refusal::Because(format!("{name} cannot run {collective}, which needs {able}")));
            }
            seen.push(collective);
            all.0[collective as usize] = forced;
        }
        Ok(all)
    }

    fn show(value: &Self) -> String {
        value.to_string()
    }
}
