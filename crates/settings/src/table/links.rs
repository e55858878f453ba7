//! What joins the ranks that are furthest apart.

use std::fmt;

/// A transport, and its number of rails.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Links {
    /// As in the `transports` setting.
    pub transport: &'static str,
    /// libfabric's provider. A rule without one holds for any.
    pub provider: Option<String>,
    /// One for shared memory.
    pub rails: u32,
}

impl Links {
    /// One rail of that transport.
    pub fn of(transport: &'static str) -> Self {
        Self { transport, provider: None, rails: 1 }
    }

    /// One rail of libfabric. Only the first word of `provider` counts, so `verbs;ofi_rxm` is `verbs`.
    pub fn of_fabric(provider: &str) -> Self {
        let core = provider.split(|it| !is_in_name(it)).find(|word| !word.is_empty());
        Self { provider: core.map(str::to_ascii_lowercase), ..Self::of("ofi") }
    }

    pub(super) fn covers(&self, actual: &Self) -> bool {
        (self.transport, self.rails) == (actual.transport, actual.rails)
            && (self.provider.is_none() || self.provider == actual.provider)
    }
}

/// Whether a provider's name can have that character.
pub(super) fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// Such as `shm`, `ofi:efa`, or `tcp x2` for two rails.
impl fmt::Display for Links {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.transport)?;
        self.provider.iter().try_for_each(|provider| write!(out, ":{provider}"))?;
        if self.rails == 1 { Ok(()) } else { write!(out, " x{}", self.rails) }
    }
}
