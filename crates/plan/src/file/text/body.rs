//! Gathers the ranks' lanes, rounds and steps, and remembers their lines for the verifier's messages.

use super::header::Header;
use super::step;
use super::words::Words;
use crate::file::error::BadFile;
use crate::file::limits::{self, Accesses};
use crate::{Lane, MAX_LANES, Operand, Proved, Rank, Round, RoundId, Schedule, Site};

pub(super) struct Body {
    header: Header,
    /// By rank, once its line has come.
    sections: Vec<Option<Section>>,
    /// Whose section is being read.
    rank: Rank,
    /// The lines of all rounds and steps.
    lines: Vec<(Site, usize)>,
    accesses: Accesses,
}

/// What follows a rank's line. Its last lane and round are being read.
struct Section {
    line: usize,
    lanes: Vec<Lane>,
}

impl Body {
    pub fn new(header: Header) -> Self {
        let sections = (0..header.ranks).map(|_| None).collect();
        Self { header, sections, rank: 0, lines: Vec::new(), accesses: Accesses::default() }
    }

    /// The first line must be a rank's.
    pub fn add(&mut self, line: usize, mut words: Words) -> Result<(), String> {
        if words.word("rank") {
            return self.begin_rank(line, words);
        }
        let rank = self.rank;
        let lanes = &mut self.sections[rank as usize].as_mut().expect("the header ends at a rank's line").lanes;
        if words.word("lane") {
            return begin_lane(lanes, words);
        }
        limits::check_rounds_and_steps(self.lines.len() + 1)?;
        if words.word("round") {
            if lanes.is_empty() {
                lanes.push(Lane::new());
            }
            let lane = lanes.len() - 1;
            let round = lanes[lane].len();
            lanes[lane].push(Round { after: round_line(words, round)?, ..Round::new([]) });
            self.lines.push((Site { rank, lane, round, turn: 0, step: None }, line));
            return Ok(());
        }
        let step = step::read(words, &self.header, &mut self.accesses);
        let lane = lanes.len().saturating_sub(1);
        let Some(rounds) = lanes.last_mut().filter(|rounds| !rounds.is_empty()) else {
            return Err(step.err().unwrap_or_else(|| "a step must come after a line such as `round 0`".into()));
        };
        let round = rounds.len() - 1;
        let steps = &mut rounds[round].steps;
        let site = Site { rank, lane, round, turn: 0, step: Some(steps.len()) };
        steps.push(step.map_err(|cause| format!("{site}: {cause}"))?);
        self.lines.push((site, line));
        limits::check_round(steps.len())
    }

    fn begin_rank(&mut self, line: usize, mut words: Words) -> Result<(), String> {
        let rank = words.number()?;
        words.finish()?;
        match self.sections.get_mut(rank as usize) {
            None => Err(format!("there is no rank {rank}; the ranks are 0 to {}", self.header.ranks - 1)),
            Some(Some(earlier)) => Err(format!("rank {rank} has already begun on line {}", earlier.line)),
            Some(section) => {
                *section = Some(Section { line, lanes: Vec::new() });
                self.rank = rank;
                Ok(())
            }
        }
    }

    pub fn prove(self) -> Result<Proved, BadFile> {
        let Header { collective, ranks, root, chunks, scratch_chunks, order } = self.header;
        if let Some(rank) = self.sections.iter().position(Option::is_none) {
            return Err(BadFile::anywhere(format!("it has no line `rank {rank}`, so it may be cut short")));
        }
        let sections = Vec::from_iter(self.sections.into_iter().flatten());
        let lane_count = sections.iter().map(|section| section.lanes.len()).fold(1, usize::max);
        let scratch = sections.iter().map(scratch_buffers).fold(0, u8::max);
        limits::check_cells(ranks, chunks.max(scratch_chunks), scratch).map_err(BadFile::anywhere)?;

        let schedule = |Section { mut lanes, .. }| {
            lanes.resize(lane_count, Lane::new());
            Schedule { scratch_chunks, order: order.clone(), ..Schedule::new(chunks, scratch, lanes) }
        };
        Proved::new(collective, root, sections.into_iter().map(schedule).collect()).map_err(|flaw| {
            let line = self.lines.iter().find(|(site, _)| Some(*site) == flaw.site).map(|&(_, line)| line);
            BadFile { line, cause: flaw.to_string() }
        })
    }
}

/// Lanes that are left out are idle.
fn begin_lane(lanes: &mut Vec<Lane>, mut words: Words) -> Result<(), String> {
    let lane = words.number()? as usize;
    if lane >= MAX_LANES {
        return Err(format!("lanes are numbered from 0 to {}", MAX_LANES - 1));
    }
    if lane < lanes.len() {
        return Err(format!("lane {lane} comes after lane {}, but a rank's lanes must rise", lanes.len() - 1));
    }
    lanes.resize(lane + 1, Lane::new());
    words.finish()
}

/// What follows the word `round`. Returns the round that it waits for.
fn round_line(mut words: Words, index: usize) -> Result<Option<RoundId>, String> {
    if words.has_number() && words.number()? as usize != index {
        return Err(format!("this is round {index} of its lane; number it so, or leave the number out"));
    }
    words.separator();
    if !words.word("after") {
        return words.finish().map(|()| None);
    }
    let mut number_after = |names: &[&str]| {
        if names.iter().all(|name| words.word(name)) {
            words.number().map(|number| number as usize)
        } else {
            Err(words.expected("a wait such as `after round 0 of lane 1`"))
        }
    };
    let round = number_after(&["round"])?;
    let lane = number_after(&["of", "lane"])?;
    words.finish().map(|()| Some(RoundId { lane, round }))
}

/// One more than the highest that it names.
fn scratch_buffers(section: &Section) -> u8 {
    let steps = section.lanes.iter().flatten().flat_map(|round| &round.steps);
    let operands = steps.flat_map(|step| step.sources.iter().chain(&step.destinations));
    operands.map(|operand| if let Operand::Scratch(buffer, _) = operand { buffer + 1 } else { 0 }).fold(0, u8::max)
}
