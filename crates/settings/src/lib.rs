//! Tutti's settings, each declared once.
//!
//! One declaration gives a field of [`Settings`], a key of the TOML file, a `TUTTI_*` variable, a row of the listing
//! and a section of the reference page. Code outranks the environment, which outranks the file.
#![forbid(unsafe_code)]

mod algorithms;
mod declarations;
mod error;
mod file;
mod protocols;
mod reference;
mod schedule_files;
mod segments;
mod sources;
mod syntax;
mod table;
mod values;

pub use algorithms::{Algorithms, HostAlgorithms, NetworkAlgorithms};
pub use declarations::Settings;
pub use error::{SettingsError, suggest};
pub use protocols::{Protocol, Protocols};
pub use reference::reference;
pub use schedule_files::ScheduleFiles;
pub use segments::{Segments, short_size, size};
pub use sources::{Entry, Origin};
pub use table::{Key, Links, Rule, Table, TableChoice};
pub use values::{
    CompressionChoice, CopyChoice, GpuWait, Level, LevelChoice, PeerDistance, Secret, Transports, WaitChoice,
};
