//! Checks a collective's arrays against each other, and derives the runtime's call from them.

use std::sync::Arc;

use pyo3::prelude::*;
use tutti_plan::{BufferExtent, Collective, Task};
use tutti_runtime::{self as runtime, Blocks, Meaning, Operation, Work};

use super::{Call, Copies, Layout, pointer};
use crate::array::{Array, Span};
use crate::element::{Element, Kind};
use crate::error::invalid;
use crate::operation::resolve;

/// What the program gave.
pub struct Arguments<'a, 'py> {
    pub task: Task,
    pub input: &'a Bound<'py, PyAny>,
    pub output: &'a Bound<'py, PyAny>,
    pub op: &'a Bound<'py, PyAny>,
    pub input_blocks: Option<Layout>,
    pub output_blocks: Option<Layout>,
}

impl Arguments<'_, '_> {
    /// The call. An array that this rank does not use is not looked at.
    pub fn bind(self) -> PyResult<Call> {
        let Self { task, input, output, op, input_blocks, output_blocks } = self;
        let collective = task.collective;
        let borrow = |name, object, holding, is_written| {
            (holding != BufferExtent::Nothing).then(|| Array::borrow(name, object, is_written)).transpose()
        };
        let mut arrays = [borrow("input", input, task.input(), false)?, borrow("output", output, task.output(), true)?];
        let is_in_place = input.is(output);
        if let [Some(input), Some(output)] = &mut arrays
            && is_in_place
        {
            output.share_copy(input);
        }
        let copies = copies(task, &arrays, is_in_place, output_blocks.as_ref().is_some_and(|it| !it.is_packed))?;
        let [input, output] = arrays.each_ref().map(|array| array.as_ref().map(|array| array.span));
        if let (Some(input), Some(output)) = (input, output) {
            compare(collective, input, output)?;
        }

        let element = input.or(output).map_or(Element::BYTE, |span| span.element);
        let (operation, scale) = if collective.reduces() { resolve(op, element)? } else { (Operation::Sum, 0) };
        // A reduction counts a located element as one, but a copy knows only numbers.
        let is_located = collective.reduces() && element.kind == Kind::Located;
        let (lanes, meaning) = if is_located { (1, Meaning::NUMBER) } else { (element.lanes(), element.meaning()) };
        let sides = [("input", task.input(), input), ("output", task.output(), output)];
        let (count, blocks) = if collective.has_counts() {
            fit(task, sides, [&input_blocks, &output_blocks])?;
            let [input, output] = [input_blocks, output_blocks].map(|it| it.map_or(Vec::new(), |it| it.scaled(lanes)));
            (0, Some(Arc::new(Blocks { input, output })))
        } else {
            (count(task, sides)? * lanes, None)
        };
        let [input, output] = [input, output].map(|span| pointer(span.map_or(0, |span| span.address)));
        let data_type = element.data_type;
        let root = task.root as usize;
        let call =
            runtime::Call { collective, data_type, meaning, operation, scale, root, count, input, output, blocks };
        Ok(Call { work: Work::Collective(call), arrays, copies })
    }
}

/// The staged ones among a call's input and output. If the output `has_gaps`, the call leaves those as they are.
fn copies(task: Task, [input, output]: &[Option<Array>; 2], is_in_place: bool, has_gaps: bool) -> PyResult<Copies> {
    let is_unchanged = is_in_place && task.collective == Collective::Broadcast && task.rank == task.root;
    let written = output.as_ref().filter(|_| !is_unchanged).map(|it| it.written_copy("output")).transpose()?.flatten();
    let read = input.iter().filter_map(|it| it.staged.clone()).chain(written.clone().filter(|_| has_gaps));
    Ok(Copies { read: read.collect(), written: written.into_iter().collect(), received_lanes: None })
}

/// An argument's name, what it holds, and its memory if this rank uses it.
type Side = (&'static str, BufferExtent, Option<Span>);

fn compare(collective: Collective, input: Span, output: Span) -> PyResult<()> {
    if input.element != output.element {
        let input = input.element;
        let output = output.element;
        return Err(invalid(format!("{collective}: input holds {input}, but output holds another type, {output}")));
    }
    match (input.shape, output.shape) {
        (Some(one), Some(other)) if one != other && !collective.has_blocks() => {
            Err(invalid(format!("{collective}: input and output have different shapes")))
        }
        _ => Ok(()),
    }
}

/// The elements in the vector, or in one block where the collective has blocks.
fn count(Task { collective, ranks, .. }: Task, sides: [Side; 2]) -> PyResult<usize> {
    let mut agreed = None;
    for (name, holding, span) in sides {
        let Some(Span { count, .. }) = span else { continue };
        let parts = if collective.has_blocks() && holding == BufferExtent::All { ranks as usize } else { 1 };
        let cause = match agreed {
            Some(block) if count.div_ceil(parts) != block || count % parts != 0 => {
                format!("but the input calls for {}", block as u128 * parts as u128)
            }
            None if count % parts != 0 => format!("which {ranks} ranks cannot share equally"),
            _ => {
                agreed = Some(count / parts);
                continue;
            }
        };
        return Err(invalid(format!("{collective}: {name} has {count} elements, {cause}")));
    }
    Ok(agreed.unwrap_or(0))
}

fn fit(Task { collective, rank, .. }: Task, sides: [Side; 2], layouts: [&Option<Layout>; 2]) -> PyResult<()> {
    for (at, (name, holding, span)) in sides.into_iter().enumerate() {
        let Some(Span { count, .. }) = span else { continue };
        // An array of one block is measured by the other side's layout.
        let layout = layouts[if holding == BufferExtent::All { at } else { 1 - at }].as_ref();
        let layout = layout.ok_or_else(|| invalid(format!("{collective}: every rank must give the blocks")))?;
        let own = layout.ranges[rank as usize].len();
        if holding == BufferExtent::All {
            layout.fit(name, count)?;
        } else if count != own {
            return Err(invalid(format!("{collective}: {name} has {count} elements, but this rank's block has {own}")));
        }
    }
    Ok(())
}
