//! What a schedule is bound to at call time: buffers, element widths and the way to copy.

use std::ptr::NonNull;

use tutti_plan::Form;
use tutti_plan::segments::Offsets;
use tutti_reduce::{Codec, Factors, Kernel, Operation};
use tutti_transport::copy::resting_slots;

use crate::compression::Codecs;
use crate::links::LinkId;

/// How large fragments get across. It changes neither the protocol nor the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyMethod {
    /// Ordinary stores into a slot, if possible one that was just read.
    Cached,
    /// The same, and a slot's only reader writes to each line that it has read.
    Returned,
    /// Non-temporal stores into a slot, which spare the sender fetching lines from a distant cache.
    Streamed,
    /// The receiver reads the sender's buffer. Where it cannot, this is `Cached`.
    Direct,
}

/// Where an operand is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Input,
    Output,
    Scratch(u8),
    Link(LinkId),
}

/// An operand with its peer resolved to a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BoundOperand {
    pub place: Place,
    /// Indexes a [`Format`]: zero for the caller's input, and otherwise one more than the operand's form.
    pub class: usize,
}

impl BoundOperand {
    pub const INPUT: Self = Self { place: Place::Input, class: 0 };
    pub const OUTPUT: Self = Self { place: Place::Output, class: Self::class_of(Form::Final) };

    pub const fn class_of(form: Form) -> usize {
        form as usize + 1
    }

    #[inline(always)]
    pub fn link(&self) -> Option<LinkId> {
        if let Place::Link(link) = self.place { Some(link) } else { None }
    }
}

const CLASSES: usize = BoundOperand::OUTPUT.class + 1;

/// How each class of operand is stored in one call.
#[derive(Clone, Copy)]
pub struct Format {
    /// Absent where data only moves.
    pub kernel: Option<Kernel>,
    /// Data passes between operands of the same form as bytes.
    pub forms: [Form; CLASSES],
    /// The logarithms of the element sizes.
    pub shifts: [u8; CLASSES],
}

impl Format {
    pub fn moving(element_size: usize) -> Self {
        Self { kernel: None, forms: [Form::Final; CLASSES], shifts: [element_size.ilog2() as u8; CLASSES] }
    }

    pub fn reducing(kernel: Kernel, operation: Operation) -> Self {
        let wide_if = |wide| if wide { Form::Partial } else { Form::Raw };
        // Only an input's own rank can scale it. The kernels scale whatever they read narrow and divide whatever they
        // write narrow, neither of which may happen to a level's result.
        let scales = operation == Operation::PremulSum;
        // An element of minloc or maxloc has padding, which may hold anything of the caller's. The kernels write zeros
        // there.
        let converts_input = scales || matches!(operation, Operation::MinLoc | Operation::MaxLoc);
        let rounded = wide_if(converts_input || operation == Operation::Average);
        let forms = [Form::Raw, wide_if(converts_input), Form::Partial, rounded, Form::Final];
        let size = |form| if form == Form::Partial { kernel.wide_size() } else { kernel.element_size() };
        Self { kernel: Some(kernel), forms, shifts: forms.map(|form| size(form).ilog2() as u8) }
    }

    #[inline(always)]
    pub fn is_wide(&self, class: usize) -> bool {
        self.forms[class] == Form::Partial
    }

    /// Whether data passes between operands of these classes as bytes.
    #[inline(always)]
    pub fn is_copy(&self, from: usize, to: usize) -> bool {
        self.forms[from] == self.forms[to]
    }

    /// The bytes of the widest element.
    pub fn widest(&self) -> usize {
        1 << self.shifts[BoundOperand::class_of(Form::Partial)]
    }
}

/// The state of one call that all its transfers share.
pub struct CallContext {
    pub format: Format,
    pub factors: Factors,
    pub input: *const u8,
    pub output: *mut u8,
    pub scratch: *mut u8,
    /// Bytes from one scratch buffer to the next.
    pub scratch_stride: usize,
    /// The call's fingerprint.
    pub fingerprint: u64,
    pub method: CopyMethod,
    /// Whether the output is written with non-temporal stores, which do not first fetch what they overwrite.
    pub streams_output: bool,
    /// Whether the call's buffers are too large for a core's own cache.
    pub is_large: bool,
    /// The most fragments in flight on a link.
    pub depth: usize,
    /// Whether the call is in place.
    pub is_in_place: bool,
    /// Whether a transfer of nothing is left out, since both its ends are known to agree on that.
    pub skips_empty: bool,
    /// Present if the call compresses between hosts.
    pub codecs: Option<Codecs>,
    /// See [`Call::residual`](crate::Call::residual).
    pub residual: Option<NonNull<f32>>,
}

impl CallContext {
    /// How many of the most recently read slots to skip for a fragment of `bytes`. `None` if the copy method gains
    /// nothing from a slot that is in cache.
    #[inline(always)]
    pub fn resting_slots(&self, bytes: usize) -> Option<usize> {
        let resting = if self.is_large { 0 } else { resting_slots(bytes).min(self.depth - 1) };
        (self.method != CopyMethod::Streamed).then_some(resting)
    }

    /// The codec for operands of `class`, in a call that compresses.
    pub fn codec(&self, class: usize) -> Codec {
        let codecs = self.codecs.expect("only a call with codecs has compressed transfers");
        if self.format.is_wide(class) { codecs.wide } else { codecs.narrow }
    }

    /// The address of element `within` of a piece, in an operand that is in memory.
    #[inline(always)]
    pub fn address(&self, operand: BoundOperand, offsets: &Offsets, within: usize) -> *mut u8 {
        let (base, offset) = match operand.place {
            Place::Input => (self.input.cast_mut(), offsets.input),
            Place::Scratch(index) => {
                (self.scratch.wrapping_add(usize::from(index) * self.scratch_stride), offsets.scratch)
            }
            Place::Output | Place::Link(_) => (self.output, offsets.output),
        };
        base.wrapping_add((offset + within) << self.format.shifts[operand.class])
    }
}

#[cfg(test)]
mod tests {
    use tutti_reduce::{DataType, Isa};

    use super::*;

    #[test]
    fn a_located_input_is_never_copied_with_its_padding() {
        for operation in [Operation::MinLoc, Operation::MaxLoc] {
            let format = Format::reducing(Kernel::new(DataType::U8, operation, Isa::best()).unwrap(), operation);
            assert!((1..CLASSES).all(|class| !format.is_copy(BoundOperand::INPUT.class, class)));
            assert_eq!(format.shifts, [4; CLASSES]);
        }
    }
}
