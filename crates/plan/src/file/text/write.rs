//! Writes all ranks' schedules, with their repeats written out.

use super::header::VERSION;
use crate::file::error::BadFile;
use crate::file::limits;
use crate::listing::{operand_list, runs};
use crate::{Action, Operand, Schedule, Span, Task, Unrolled};

/// The text of the file for the collective, ranks and root of `task`. `schedule` gives each rank's part.
///
/// # Errors
///
/// If no file can hold the collective, or the text would be past the limit on ranks or bytes.
///
/// # Panics
///
/// If a round waits for one that does not exist.
pub fn write(task: &Task, mut schedule: impl FnMut(&Task) -> Schedule) -> Result<String, BadFile> {
    limits::check_collective(task.collective).map_err(BadFile::anywhere)?;
    limits::check_ranks(task.ranks).map_err(BadFile::anywhere)?;
    let mut text = String::new();
    for rank in 0..task.ranks {
        let task = Task { rank, ..*task };
        let unrolled = Unrolled::new(schedule(&task), task);
        if rank == 0 {
            text += &header(&task, unrolled.schedule());
        }
        text += &section(&unrolled);
        limits::check_bytes(text.len()).map_err(BadFile::anywhere)?;
    }
    Ok(text)
}

fn header(task: &Task, schedule: &Schedule) -> String {
    let mut text = format!("version {VERSION}\ncollective {}\nranks {}\n", task.collective.uniform(), task.ranks);
    if task.collective.has_root() {
        text += &format!("root {}\n", task.root);
    }
    text += &format!("chunks {}\n", schedule.chunks);
    if schedule.scratch > 0 && schedule.scratch_chunks != schedule.chunks {
        text += &format!("scratch chunks {}\n", schedule.scratch_chunks);
    }
    if let Some(order) = schedule.order.as_ref().filter(|order| !order.is_sorted()) {
        text += &format!("blocks {}\n", Vec::from_iter(runs(order)).join(","));
    }
    text
}

fn section(unrolled: &Unrolled) -> String {
    let mut text = format!("\nrank {}\n", unrolled.task().rank);
    let lanes = unrolled.lanes();
    for (lane, turns) in lanes.iter().enumerate() {
        if lanes.len() > 1 {
            text += &format!(" lane {lane}\n");
        }
        for (index, turn) in turns.iter().enumerate() {
            text += &format!("  round {index}");
            if let Some(after) = turn.after {
                text += &format!(", after round {} of lane {}", after.turn, after.lane);
            }
            text.push('\n');
            for action in unrolled.actions(turn) {
                text += &format!("    {}\n", step(&action, unrolled));
            }
        }
    }
    text
}

fn step(action: &Action, unrolled: &Unrolled) -> String {
    let chunks = |span: Span| {
        let numbers = Vec::from_iter(span.iter(unrolled.schedule().chunks));
        match numbers[..] {
            [] => "no chunks".into(),
            [chunk] => format!("chunk {chunk}"),
            _ => format!("chunks {}", Vec::from_iter(runs(&numbers)).join(",")),
        }
    };
    let sources = operand_list(&Vec::<Operand>::from_iter(action.sources()), " + ");
    let destinations = operand_list(&Vec::from_iter(action.destinations()), ", ");
    let mut text = format!("{}: {sources} -> {destinations}", chunks(action.read));
    if action.step.onto.is_some() {
        text += &format!(" as {}", chunks(action.written));
    }
    if unrolled.task().collective.reduces() { text } else { text.replace(" (final)", "") }
}
