//! NCCL's lists of devices: `[^][=]name[:port],name`. `^` excludes the names, and without `=` they are prefixes.

pub struct Filter<'t> {
    excludes: bool,
    is_exact: bool,
    entries: Vec<(&'t str, Option<u32>)>,
}

impl<'t> Filter<'t> {
    pub fn new(text: &'t str) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (is_exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        // A rail and a plane may follow the port.
        let entry = |entry: &'t str| {
            let mut fields = entry.split(':');
            Some((fields.next().filter(|name| !name.is_empty())?, fields.next().and_then(|port| port.parse().ok())))
        };
        let entries = text.split(',').flat_map(str::split_whitespace).filter_map(entry).collect();
        Self { excludes, is_exact, entries }
    }

    /// The first entry that matches a device, and its port if it has such.
    pub fn place(&self, device: &str, port: Option<u32>) -> Option<usize> {
        self.entries.iter().position(|&(name, wanted)| {
            let is_named = if self.is_exact { device == name } else { device.starts_with(name) };
            is_named && port.zip(wanted).is_none_or(|(port, wanted)| port == wanted)
        })
    }

    pub fn admits(&self, device: &str, port: Option<u32>) -> bool {
        self.place(device, port).is_some() != self.excludes
    }
}
