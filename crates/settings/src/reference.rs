//! The reference page, made from the declarations.

use tutti_plan::{ALGORITHMS, Collective};

use crate::declarations::DECLARATIONS;
use crate::{Settings, file};

/// The reference page, in Markdown.
pub fn reference() -> String {
    let mut page = format!(
        "# Settings

<!-- Generated: tutti settings --reference > docs/settings.md -->

A setting is given in one of three places. Each outranks those below it.

| Place | Example |
|---|---|
| Code | `settings.set(\"timeout\", \"30\")` |
| The environment | `TUTTI_TIMEOUT=30` |
| The TOML file that `TUTTI_CONFIG` names | `timeout = 30` |

`tutti settings` lists every value and where it came from. A bad value or an unknown key is an error. An unknown
`TUTTI_*` variable draws a warning, and an empty one counts as not set.

```sh
TUTTI_CONFIG=job.toml tutti settings
```

```toml
# job.toml
version = {version}  # optional; a newer version is refused
timeout = 30
log = \"info\"
algorithm = [\"allreduce:ring\", \"broadcast:chain\"]
```

The file is UTF-8, or UTF-16 with a byte-order mark, and at most {kib} KiB, with no tables and no lists inside lists. A number may be quoted, and a list is
an array or a string with commas. In keys and in the names of choices, letter case is free and `-` is `_`.
",
        version = file::VERSION,
        kib = file::MAX_BYTES >> 10,
    );
    let defaults = Settings::default();
    for declaration in DECLARATIONS {
        let help: Vec<_> = declaration.help.iter().map(|line| line.trim()).collect();
        let default = (declaration.show)(&defaults);
        let default = if default.is_empty() { "none".into() } else { format!("`{default}`") };
        page += &format!("\n## `{}`\n\n{}\n\n", declaration.name, help.join("\n"));
        page += &format!("- Variable: `{}`\n", declaration.variable());
        page += &format!("- Takes: {}\n- Default: {default}\n", (declaration.allowed)());
    }
    page += "\n## Algorithms for each collective\n\n";
    page += "| Collective | `algorithm` | `network_algorithm` | `host_algorithm` |\n|---|---|---|---|\n";
    for collective in Collective::ALL {
        let names = |level: Option<usize>| {
            let able =
                ALGORITHMS.iter().filter(|it| level.map_or(it.supports(collective), |at| it.serves(collective, at)));
            let names: Vec<_> = able.map(|algorithm| format!("`{algorithm}`")).collect();
            if names.is_empty() { "none".into() } else { names.join(", ") }
        };
        let [flat, network, host] = [None, Some(0), Some(1)].map(names);
        let network = if network == flat { "the same" } else { &network };
        page += &format!("| `{collective}` | {flat} | {network} | {host} |\n");
    }
    page
}
