//! `tutti settings`.

use serde_json::json;
use tutti_settings::{Entry, Origin, Settings};

use crate::{Result, output};

/// List every setting, its value and where that came from
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti settings
  TUTTI_CONFIG=job.toml tutti settings --json
  tutti settings --reference | less")]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print the reference page, which explains each setting
    #[arg(long, conflicts_with = "json")]
    reference: bool,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    if arguments.reference {
        return output::print(&tutti_settings::reference()).map(drop);
    }
    let entries = Settings::load()?.list();
    if arguments.json {
        return output::print_json(&json!({ "settings": entries.iter().map(to_json).collect::<Vec<_>>() }));
    }
    let cells = |Entry { name, value, origin, .. }: &Entry| {
        [name.to_string(), if value.is_empty() { "-".into() } else { value.clone() }, origin.to_string()]
    };
    let table = tutti_sys::text::table(&["<setting", "<value", "<from"], entries.iter().map(cells));
    output::print(&table).map(drop)
}

fn to_json(entry: &Entry) -> serde_json::Value {
    let value = Some(&entry.value).filter(|value| !value.is_empty());
    let mut object = json!({ "name": entry.name, "variable": entry.variable, "value": value });
    object["origin"] = match &entry.origin {
        Origin::File { path, line } => {
            object["file"] = json!(path.to_string_lossy());
            object["line"] = json!(line);
            json!("file")
        }
        Origin::Environment(_) => json!("environment"),
        other => json!(other.to_string()),
    };
    object
}
