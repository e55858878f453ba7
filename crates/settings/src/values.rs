//! The small types that settings hold.

use std::fmt;
use std::io::Write;
use std::time::Duration;

use crate::Settings;
use crate::syntax::{Named, Refusal, Syntax, items, pick};

macro_rules! choices {
    ($(#[$about:meta])+ $type:ident { $($(#[$each:meta])+ $variant:ident = $name:literal,)+ }) => {
        $(#[$about])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $type {
            $($(#[$each])+ $variant,)+
        }

        impl Named for $type {
            const ALL: &[Self] = &[$(Self::$variant),+];

            fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(self.label())
            }
        }
    };
}

choices! {
    /// How much is logged. Each level includes those before it.
    Level {
        /// Failures.
        Error = "error",
        /// What is probably a mistake.
        Warn = "warn",
        /// What was chosen, and why.
        Info = "info",
        /// Everything.
        Debug = "debug",
    }
}

choices! {
    /// How large messages cross between the ranks of one host.
    CopyChoice {
        /// Whichever measures fastest.
        Auto = "auto",
        /// Through shared slots, with ordinary stores.
        Cached = "cached",
        /// The same, and the reader writes to each cache line that it has read.
        Returned = "returned",
        /// Through shared slots, with non-temporal stores.
        Streamed = "streamed",
        /// The receiver reads the sender's buffer, where that is possible.
        Direct = "direct",
    }
}

choices! {
    /// How a rank waits before it sleeps.
    WaitChoice {
        /// Yields when ranks outnumber CPUs, and spins otherwise.
        Auto = "auto",
        /// Keeps the CPU.
        Spin = "spin",
        /// Offers the CPU to other threads.
        Yield = "yield",
    }
}

choices! {
    /// Which groups of a host's ranks are levels of the hierarchy.
    LevelChoice {
        /// NUMA nodes and L3 caches, for the calls that the tuning table has them for.
        Auto = "auto",
        /// None.
        Off = "off",
        /// NUMA nodes, for every call.
        Numa = "numa",
        /// NUMA nodes and L3 caches, for every call.
        L3 = "l3",
    }
}

choices! {
    /// How floats travel between hosts, in the calls that do not say.
    CompressionChoice {
        /// As they are.
        Off = "off",
        /// In fewer bytes that stand for the same bits.
        Lossless = "lossless",
    }
}

choices! {
    /// How a GPU waits for other ranks.
    GpuWait {
        /// At gates if two processes share a GPU, and otherwise by spinning.
        Auto = "auto",
        /// The kernel polls until its call is done.
        Spin = "spin",
        /// The kernel returns, and the stream waits until there is more to do.
        Gate = "gate",
    }
}

choices! {
    /// How far apart two GPUs may be and still use each other's memory. The names are NCCL's.
    PeerDistance {
        /// NCCL's rule: `pxb`, or `sys` for up to two GPUs under an AMD processor.
        Auto = "auto",
        /// The same GPU.
        Loc = "loc",
        /// NVLink.
        Nvl = "nvl",
        /// One PCI switch.
        Pix = "pix",
        /// Several PCI switches.
        Pxb = "pxb",
        /// The host bridge of one NUMA node.
        Phb = "phb",
        /// Anywhere in the host.
        Sys = "sys",
    }
}

impl Settings {
    /// The longest `timeout`, about 30 years, which stands for none.
    pub const NO_TIMEOUT: Duration = Duration::from_secs(1_000_000_000);

    /// How long a host may be out of reach. That is a fault, not slowness, and so has a limit even without a timeout.
    pub fn silence_limit(&self) -> Duration {
        if self.timeout < Self::NO_TIMEOUT { self.timeout } else { Self::default().timeout }
    }

    /// How long the start-up of a communicator may go without progress.
    pub fn start_limit(&self) -> Duration {
        self.start_timeout.unwrap_or(self.timeout)
    }

    /// When a wait without a timeout first gets a warning, unless warnings are not wanted.
    pub fn first_warning(&self) -> Option<Duration> {
        Some(self.stall_warning).filter(|_| self.log >= Level::Warn)
    }

    /// Logs one line, if the `log` setting asks for that level.
    pub fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        if level <= self.log {
            level.write(message);
        }
    }
}

impl Level {
    /// Gives one line to the program's logger if that takes this level from the target `tutti`, and otherwise writes it
    /// to standard error.
    pub fn write(self, message: fmt::Arguments<'_>) {
        let level = match self {
            Self::Error => log::Level::Error,
            Self::Warn => log::Level::Warn,
            Self::Info => log::Level::Info,
            Self::Debug => log::Level::Debug,
        };
        if log::log_enabled!(target: "tutti", level) {
            return log::log!(target: "tutti", level, "{message}");
        }
        // One write keeps the lines of several ranks apart. A closed standard error must not fail a collective.
        let _ = std::io::stderr().write_all(format!("tutti {self}: {message}\n").as_bytes());
    }
}

/// What the ranks of a job share. It has no printed form.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The secret as it was given.
    pub fn bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&Self::show(self))
    }
}

impl Syntax for Secret {
    type Value = Self;
    const CONFIDENTIAL: bool = true;

    fn allowed() -> String {
        "any text".into()
    }

    fn parse(text: &str) -> Result<Self, Refusal> {
        Ok(Self(text.to_owned()))
    }

    fn show(_: &Self) -> String {
        "(hidden)".into()
    }
}

/// The transports that may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transports {
    /// Shared memory.
    pub shm: bool,
    /// TCP.
    pub tcp: bool,
    /// Libfabric.
    pub ofi: bool,
}

impl Transports {
    pub(crate) const ALL: Self = Self { shm: true, tcp: true, ofi: true };
    pub(crate) const NAMES: [&str; 3] = ["shm", "tcp", "ofi"];
}

impl fmt::Display for Transports {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = Self::NAMES.into_iter().zip([self.shm, self.tcp, self.ofi]);
        out.pad(&flags.filter_map(|(name, on)| on.then_some(name)).collect::<Vec<_>>().join(","))
    }
}

impl Syntax for Transports {
    type Value = Self;

    fn allowed() -> String {
        "a list of one or more of `shm`, `tcp` and `ofi`".into()
    }

    fn parse(text: &str) -> Result<Self, Refusal> {
        let mut flags = [false; 3];
        for item in items(text) {
            flags[pick(item, "transport", Self::NAMES.into_iter().zip(0..))?] = true;
        }
        let [shm, tcp, ofi] = flags;
        flags.contains(&true).then_some(Self { shm, tcp, ofi }).ok_or(Refusal::NotAllowed)
    }

    fn show(value: &Self) -> String {
        value.to_string()
    }
}
