//! Borrows a collective's arrays, checks their types and shapes, and has their lengths checked.

use pyo3::prelude::*;
use tutti_core::{Buffer, Layout, Meaning, Operation, WireFormat, Work};
use tutti_plan::{BufferExtent, Collective, Task};

use super::{Call, Compression, Copies, pointer};
use crate::array::{Array, Span};
use crate::element::{Element, Kind};
use crate::error::{exception, invalid};
use crate::operation::resolve;

/// What the program gave.
pub struct Arguments<'a, 'py> {
    pub task: Task,
    pub input: &'a Bound<'py, PyAny>,
    pub output: &'a Bound<'py, PyAny>,
    pub op: &'a Bound<'py, PyAny>,
    pub input_blocks: Option<Layout>,
    pub output_blocks: Option<Layout>,
    pub compression: Compression,
}

impl Arguments<'_, '_> {
    /// The call. An array that this rank does not use is not looked at.
    pub fn bind(self) -> PyResult<Call> {
        let Self { task, input, output, .. } = self;
        let borrow = |name, object, holding, is_written| {
            (holding != BufferExtent::Nothing).then(|| Array::borrow(name, object, is_written)).transpose()
        };
        self.bind_arrays([borrow("input", input, task.input(), false)?, borrow("output", output, task.output(), true)?])
    }

    /// The same for an input and an output that have been borrowed.
    pub fn bind_arrays(self, mut arrays: [Option<Array>; 2]) -> PyResult<Call> {
        let Self { task, input, output, op, input_blocks, output_blocks, compression } = self;
        let collective = task.collective;
        let is_in_place = input.is(output);
        if let [Some(input), Some(output)] = &mut arrays
            && is_in_place
        {
            output.share_copy(input);
        }
        // In int8 the root of a broadcast keeps what the others get.
        let is_root = collective == Collective::Broadcast && task.rank == task.root;
        let is_unchanged = is_in_place && is_root && compression.format != WireFormat::Int8;
        let copies = copies(&arrays, is_unchanged, output_blocks.as_ref().is_some_and(Layout::may_have_gaps))?;
        let [input, output] = arrays.each_ref().map(|array| array.as_ref().map(|array| array.span));
        if let (Some(input), Some(output)) = (input, output) {
            compare(collective, input, output)?;
        }

        let element = input.or(output).map_or(Element::BYTE, |span| span.element);
        let (operation, scale) = if collective.reduces() { resolve(op, element)? } else { (Operation::Sum, 0) };
        // A reduction counts a located element as one, but a copy knows only numbers.
        let is_located = collective.reduces() && element.kind == Kind::Located;
        let (lanes, meaning) = if is_located { (1, Meaning::NUMBER) } else { (element.lanes(), element.meaning()) };
        let buffer = |name, span: Option<Span>| Buffer {
            name,
            start: pointer(span.map_or(0, |span| span.address)),
            len: span.map_or(0, |span| span.count),
        };
        let arguments = tutti_core::Arguments {
            collective,
            data_type: element.data_type,
            meaning,
            lanes,
            element_bytes: element.size,
            operation,
            scale,
            root: task.root as usize,
            input: buffer("input", input),
            output: buffer("output", output),
            is_one_buffer: false,
            input_layout: input_blocks.map(Box::new),
            output_layout: output_blocks.map(Box::new),
            compression: compression.format,
            residual: compression.residual.as_ref().map(|array| buffer("residual", Some(array.span))),
        };
        let call = arguments.bind(task.rank as usize, task.ranks as usize).map_err(exception)?;
        Ok(Call { work: Work::Collective(call), arrays, residual: compression.residual, copies })
    }
}

/// The staged ones among a call's input and output. If the output `has_gaps`, the call leaves those as they are.
fn copies([input, output]: &[Option<Array>; 2], is_unchanged: bool, has_gaps: bool) -> PyResult<Copies> {
    if [input, output].into_iter().flatten().all(|array| array.staged.is_none()) {
        return Ok(Copies::default());
    }
    let written = output.as_ref().filter(|_| !is_unchanged).map(|it| it.written_copy("output")).transpose()?.flatten();
    let read = input.iter().filter_map(|it| it.staged.clone()).chain(written.clone().filter(|_| has_gaps));
    Ok(Copies { read: read.collect(), written: written.into_iter().collect(), received_lanes: None })
}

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
