//! The protocols that GPU kernels may use.

use std::fmt;

use tutti_plan::Collective;
pub use tutti_plan::gpu::Protocol;

use crate::algorithms::{by_collective, pairs};
use crate::syntax::{Refusal, Syntax, pick};

/// For each collective, a bit for each protocol that it may not use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Protocols([u8; Collective::ALL.len()]);

const ALL_BITS: u8 = (1 << Protocol::ALL.len()) - 1;

impl Protocols {
    /// Whether `collective` may use `protocol`.
    pub fn allows(&self, collective: Collective, protocol: Protocol) -> bool {
        self.0[collective as usize] & 1 << protocol as u8 == 0
    }

    fn allowed_to(&self, collective: Collective) -> Option<String> {
        let allowed = Protocol::ALL.into_iter().filter(|&protocol| self.allows(collective, protocol));
        (self.0[collective as usize] != 0).then(|| allowed.map(Protocol::name).collect::<Vec<_>>().join("+"))
    }
}

impl fmt::Display for Protocols {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.iter().all(|&bits| bits == self.0[0]) {
            out.pad(&self.allowed_to(Collective::ALL[0]).unwrap_or("auto".into()))
        } else {
            out.pad(&pairs(|collective| self.allowed_to(collective)))
        }
    }
}

impl Syntax for Protocols {
    type Value = Self;

    fn allowed() -> String {
        "`auto`, some of `ll`, `ll128` and `simple` joined by `+`, or a list of `collective:protocols` pairs".into()
    }

    fn parse(text: &str) -> Result<Self, Refusal> {
        let named = || Protocol::ALL.into_iter().map(|it| (it.name(), 1 << it as u8)).chain([("auto", ALL_BITS)]);
        let forbidden =
            |text: &str| text.split('+').try_fold(ALL_BITS, |bits, name| Ok(bits & !pick(name, "protocol", named())?));
        by_collective(text, "set of protocols", forbidden, |_, _| Ok(())).map(Self)
    }

    fn show(value: &Self) -> String {
        value.to_string()
    }
}
