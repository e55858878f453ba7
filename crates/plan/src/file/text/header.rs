//! The lines before the first rank, which hold for all ranks.

use std::iter::Peekable;
use std::sync::Arc;

use super::words::{List, Words};
use crate::file::error::{BadFile, quoted};
use crate::file::limits;
use crate::{Collective, Rank};

/// The newest format that this release understands.
pub(super) const VERSION: u32 = 1;

pub(super) struct Header {
    pub collective: Collective,
    pub ranks: u32,
    pub root: Rank,
    pub chunks: u32,
    pub scratch_chunks: u32,
    pub order: Option<Arc<[Rank]>>,
}

/// A value and its line, once it has been given.
type Entry<T> = Option<(usize, T)>;

#[derive(Default)]
struct Entries {
    collective: Entry<Collective>,
    ranks: Entry<u32>,
    root: Entry<u32>,
    chunks: Entry<u32>,
    scratch_chunks: Entry<u32>,
    blocks: Entry<List>,
}

impl Header {
    /// Takes the header's lines, and leaves the others.
    pub fn read<'a>(lines: &mut Peekable<impl Iterator<Item = (usize, Words<'a>)>>) -> Result<Self, BadFile> {
        let (line, words) = lines.next().ok_or_else(|| BadFile::anywhere("it is empty".into()))?;
        check_version(words).map_err(|cause| BadFile::at(line, cause))?;
        let mut entries = Entries::default();
        while let Some((line, words)) = lines.next_if(|&(_, mut words)| !words.word("rank")) {
            entries.add(line, words).map_err(|cause| BadFile::at(line, cause))?;
        }
        entries.finish()
    }

    /// One more than the highest chunk that a step may name.
    pub fn chunk_limit(&self) -> u32 {
        if self.collective == Collective::Alltoall { self.chunks.max(self.scratch_chunks) } else { self.chunks }
    }
}

fn check_version(mut words: Words) -> Result<(), String> {
    if !words.word("version") {
        return Err(words.expected(&format!("`version {VERSION}`")) + "; a title or a comment starts with `#`");
    }
    words.sign(&[":", "="]);
    match words.number()? {
        VERSION => words.finish(),
        other => Err(format!("it has version {other}, but this release reads only version {VERSION}")),
    }
}

fn set<'a, T>(
    entry: &mut Entry<T>,
    line: usize,
    mut words: Words<'a>,
    parse: impl FnOnce(&mut Words<'a>) -> Result<T, String>,
) -> Result<(), String> {
    if let Some((earlier, _)) = entry {
        return Err(format!("line {earlier} has already set this; a rank's steps come after a line such as `rank 0`"));
    }
    words.sign(&[":", "="]);
    *entry = Some((line, parse(&mut words)?));
    words.finish()
}

fn collective(words: &mut Words) -> Result<Collective, String> {
    let name = words.rest().trim_end_matches([',', ';']);
    let collective = Collective::named(&String::from_iter(name.split_whitespace())).ok_or_else(|| {
        let names = Collective::ALL.into_iter().filter(|it| !it.has_counts()).map(Collective::name);
        format!("there is no collective {}; the choices are {}", quoted(name), Vec::from_iter(names).join(", "))
    })?;
    limits::check_collective(collective)?;
    Ok(collective.uniform())
}

fn positive(words: &mut Words) -> Result<u32, String> {
    Some(words.number()?).filter(|&number| number > 0).ok_or("a buffer has at least one chunk".into())
}

fn required<T>(entry: Entry<T>, example: &str) -> Result<(usize, T), BadFile> {
    entry.ok_or_else(|| BadFile::anywhere(format!("it needs a line such as `{example}` before the first rank")))
}

impl Entries {
    fn add(&mut self, line: usize, mut words: Words) -> Result<(), String> {
        if words.word("collective") {
            set(&mut self.collective, line, words, collective)
        } else if words.word("ranks") {
            set(&mut self.ranks, line, words, Words::number)
        } else if words.word("root") {
            set(&mut self.root, line, words, Words::number)
        } else if words.word("chunks") {
            set(&mut self.chunks, line, words, positive)
        } else if words.word("blocks") {
            set(&mut self.blocks, line, words, Words::list)
        } else if words.word("scratch") {
            words.sign(&["_", "-"]);
            if !words.word("chunks") {
                return Err(words.expected("`chunks` after `scratch`"));
            }
            set(&mut self.scratch_chunks, line, words, positive)
        } else {
            Err(words.expected("`collective`, `ranks`, `root`, `chunks`, `scratch chunks`, `blocks` or `rank 0`"))
        }
    }

    fn finish(self) -> Result<Header, BadFile> {
        let (_, collective) = required(self.collective, "collective allreduce")?;
        let (line, ranks) = required(self.ranks, "ranks 4")?;
        limits::check_ranks(ranks).map_err(|cause| BadFile::at(line, cause))?;

        let (line, chunks) = required(self.chunks, "chunks 4")?;
        if collective.has_blocks() && !chunks.is_multiple_of(ranks) {
            let cause =
                format!("{collective} needs equally many chunks for each of the {ranks} ranks, not {chunks} in all");
            return Err(BadFile::at(line, cause));
        }
        let (scratch_line, scratch_chunks) = self.scratch_chunks.unwrap_or((line, chunks));
        for (line, chunks) in [(line, chunks), (scratch_line, scratch_chunks)] {
            limits::check_cells(ranks, chunks, 0).map_err(|cause| BadFile::at(line, cause))?;
        }

        let root = match self.root {
            Some((line, _)) if !collective.has_root() => {
                return Err(BadFile::at(line, format!("{collective} has no root")));
            }
            Some((line, root)) if root >= ranks => {
                return Err(BadFile::at(line, format!("the root is {root}, but the ranks are 0 to {}", ranks - 1)));
            }
            given => given.map_or(0, |(_, root)| root),
        };

        let mut order = None;
        if let Some((line, blocks)) = self.blocks {
            if !collective.has_blocks() || chunks != ranks {
                return Err(BadFile::at(line, "`blocks` needs one chunk for each rank's block".into()));
            }
            let mut sorted = Vec::from_iter(blocks.numbers().take(ranks as usize + 1));
            sorted.sort_unstable();
            if !sorted.into_iter().eq(0..ranks) {
                return Err(BadFile::at(line, format!("`blocks` must name each of the {ranks} ranks once")));
            }
            order = Some(blocks.numbers().collect());
        }
        Ok(Header { collective, ranks, root, chunks, scratch_chunks, order })
    }
}
