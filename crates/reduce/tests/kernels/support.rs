//! Running kernels on guarded buffers.

use std::sync::LazyLock;

use tutti_reduce::{DataType, Destination, Factors, Isa, Kernel, Operation, Source};

use crate::reference::Element;

/// The instruction sets to test.
pub fn available() -> &'static [Isa] {
    static AVAILABLE: LazyLock<Vec<Isa>> = LazyLock::new(|| {
        let (present, absent): (Vec<_>, Vec<_>) = Isa::ALL.into_iter().partition(|isa| isa.is_available());
        for isa in absent {
            tutti_test_support::skip(&format!("this processor cannot run the {isa} kernels"));
        }
        present
    });
    &AVAILABLE
}

const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 64;

/// Elements at some offset in an allocation, between bytes that must not change.
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    size: usize,
}

impl Buffer {
    pub fn new(elements: &[Element], size: usize, offset: usize) -> Self {
        let start = GUARD_BYTES + offset;
        let mut bytes = vec![GUARD; start];
        elements.iter().for_each(|element| bytes.extend(&element.to_le_bytes()[..size]));
        bytes.extend([GUARD; GUARD_BYTES]);
        Self { bytes, start, size }
    }

    pub fn data(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.start)
    }

    pub fn elements(&self) -> Vec<Element> {
        let (before, rest) = self.bytes.split_at(self.start);
        let (elements, after) = rest.split_at(rest.len() - GUARD_BYTES);
        assert!(before.iter().chain(after).all(|&byte| byte == GUARD), "wrote outside the buffer");
        let element = |bytes: &[u8]| bytes.iter().rfold(0, |element, &byte| element << 8 | Element::from(byte));
        elements.chunks(self.size).map(element).collect()
    }
}

/// Folds `inputs`, which are all wide or all narrow, into one destination.
pub fn fold(
    (data_type, operation, isa): (DataType, Operation, Isa),
    (inputs, from_wide): (&[Vec<Element>], bool),
    to_wide: bool,
    factors: Factors,
) -> Vec<Element> {
    let kernel = Kernel::new(data_type, operation, isa).unwrap();
    let size = |wide| if wide { kernel.wide_size() } else { kernel.element_size() };
    let mut buffers: Vec<_> = inputs.iter().map(|input| Buffer::new(input, size(from_wide), 0)).collect();
    let sources: Vec<_> = buffers.iter_mut().map(|buffer| Source { data: buffer.data(), wide: from_wide }).collect();
    let count = inputs[0].len();
    let mut out = Buffer::new(&vec![0; count], size(to_wide), 0);
    // SAFETY: the buffers are distinct, and each has `count` elements of its width.
    unsafe { kernel.fold(&sources, &[Destination { data: out.data(), wide: to_wide }], count, &factors) };
    out.elements()
}

/// Like `assert_eq!`, but reports only the first difference.
#[track_caller]
pub fn assert_same(actual: &[Element], expected: &[Element], context: impl Fn(usize) -> String) {
    assert_eq!(actual.len(), expected.len());
    if let Some(at) = actual.iter().zip(expected).position(|(actual, expected)| actual != expected) {
        panic!("element {at} of {} is {:#x}, not {:#x}: {}", actual.len(), actual[at], expected[at], context(at));
    }
}
