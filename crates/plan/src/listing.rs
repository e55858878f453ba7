//! Schedules as text.

use std::fmt::{self, Display, Formatter};

use crate::{Form, Operand, RepeatStride, Schedule, Span, Step, WireFormat};

/// A span of more runs than this is cut short; by then its pattern is plain.
const RUNS_SHOWN: usize = 6;
const BLOCKS_SHOWN: usize = 16;

/// `count` and `noun`, in the plural unless there is one.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The runs of neighbours in a list, such as `6-7` and `0`.
pub(crate) fn runs(numbers: &[u32]) -> impl Iterator<Item = String> {
    numbers.chunk_by(|before, after| before + 1 == *after).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    })
}

/// The chunks of a span in order, such as `chunks 6-7,0-1`.
pub(crate) fn chunk_list(span: Span, chunks: u32) -> String {
    let numbers: Vec<u32> = span.iter(chunks).collect();
    let mut runs = runs(&numbers);
    let shown = runs.by_ref().take(RUNS_SHOWN).collect::<Vec<_>>().join(",");
    match span.len {
        0 => "no chunks".into(),
        1 => format!("chunk {shown}"),
        len if runs.next().is_some() => format!("chunks {shown},... ({len} in all)"),
        _ => format!("chunks {shown}"),
    }
}

/// The operands, with links to consecutive ranks taken together.
pub(crate) fn operand_list(operands: &[Operand], separator: &str) -> String {
    let consecutive = |before: &Operand, after: &Operand| match *before {
        Operand::Peer(peer, form) => *after == Operand::Peer(peer.wrapping_add(1), form),
        _ => false,
    };
    let groups = operands.chunk_by(consecutive).map(|group| match group {
        [Operand::Peer(first, form), .., Operand::Peer(last, _)] => format!("ranks {first}-{last} ({form})"),
        _ => group[0].to_string(),
    });
    if operands.is_empty() { "nothing".into() } else { groups.collect::<Vec<_>>().join(separator) }
}

fn write_step(out: &mut Formatter<'_>, step: &Step, chunks: u32) -> fmt::Result {
    let sources = operand_list(&step.sources, " + ");
    let destinations = operand_list(&step.destinations, ", ");
    write!(out, "{}: {sources} -> {destinations}", chunk_list(step.span, chunks))?;
    if let Some(onto) = step.onto {
        write!(out, " as {}", chunk_list(onto, chunks))?;
    }
    if step.wire != WireFormat::Plain {
        write!(out, " [{}]", step.wire)?;
    }
    Ok(())
}

fn write_drift(out: &mut Formatter<'_>, repeat_stride: RepeatStride) -> fmt::Result {
    match (repeat_stride.chunks, repeat_stride.peers) {
        (0, 0) => Ok(()),
        (chunks, 0) => write!(out, "; then chunks {chunks:+}"),
        (0, peers) => write!(out, "; then ranks {peers:+}"),
        (chunks, peers) => write!(out, "; then chunks {chunks:+}, ranks {peers:+}"),
    }
}

/// A line for each lane, round and step, with no newline at the end.
impl Display for Schedule {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{}, {}", counted(self.chunks.into(), "chunk"), counted(self.scratch.into(), "scratch buffer"))?;
        if self.scratch > 0 && self.scratch_chunks != self.chunks {
            write!(out, " of {}", counted(self.scratch_chunks.into(), "chunk"))?;
        }
        if let Some(order) = self.order.as_ref().filter(|order| !order.is_sorted()) {
            let shown: Vec<_> = order.iter().take(BLOCKS_SHOWN).map(u32::to_string).collect();
            let rest = if order.len() > BLOCKS_SHOWN { ",..." } else { "" };
            write!(out, "; chunks are the blocks of ranks {}{rest}", shown.join(","))?;
        }
        for (index, lane) in self.lanes.iter().enumerate() {
            write!(out, "\nlane {index}{}", if lane.is_empty() { ": idle" } else { "" })?;
            for (index, round) in lane.iter().enumerate() {
                write!(out, "\n  round {index}")?;
                if round.repeat != 1 {
                    write!(out, ", {} times", round.repeat)?;
                }
                if let Some(after) = round.after {
                    write!(out, ", after round {} of lane {}", after.round, after.lane)?;
                }
                for step in &round.steps {
                    out.write_str("\n    ")?;
                    write_step(out, step, self.chunks)?;
                    write_drift(out, if round.repeat > 1 { step.repeat_stride } else { RepeatStride::default() })?;
                }
            }
        }
        Ok(())
    }
}

impl Display for Operand {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input => out.write_str("input"),
            Self::Output => out.write_str("output"),
            Self::Scratch(buffer, form) => write!(out, "scratch {buffer} ({form})"),
            Self::Peer(peer, form) => write!(out, "rank {peer} ({form})"),
            Self::Switch(link, form) => write!(out, "switch {link} ({form})"),
        }
    }
}

impl Display for Form {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Raw => "raw",
            Self::Partial => "partial",
            Self::Rounded => "rounded",
            Self::Final => "final",
        })
    }
}
