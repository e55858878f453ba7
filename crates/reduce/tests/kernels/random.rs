//! Every type and operation on seeded data, over the counts, alignments, widths and aliasing that the loops tell apart.

use tutti_reduce::{DataType, Destination, Factors, Isa, Kernel, Operation, Source};

use crate::reference::{Element, Layout, Reference};
use crate::support::{Buffer, assert_same, available};

/// Marsaglia's xorshift generator.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.next() >> 8) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A `tame` float is near one, so that sums round and cancel, and whole blocks go without a NaN.
    fn value(&mut self, data_type: DataType, tame: bool) -> u64 {
        let mask = u64::MAX >> (64 - 8 * data_type.size());
        let any = self.next() & mask;
        let Some(layout) = Layout::of(data_type) else {
            return self.pick(&[any, any, any | 1, any % 4, mask, mask / 2, mask / 2 + 1]);
        };
        let normal = 1 << layout.mantissa;
        let near_one = layout.one() - 2 * normal + any % (4 * normal);
        let edges = [0, 0, 1, normal - 1, normal, layout.largest, layout.largest + 1, layout.largest + 2, layout.nan];
        let edge = self.pick(&edges);
        let magnitude = if tame { near_one } else { self.pick(&[near_one, any, any % (2 * normal), edge]) };
        magnitude | self.pick(&[0, layout.sign])
    }

    fn element(&mut self, reference: &Reference, wide: bool, tame: bool) -> Element {
        let any = self.next();
        let location = if reference.is_located() { self.pick(&[0, 1, u64::MAX, any]) } else { 0 };
        Element::from(location) << 64 | Element::from(self.value(reference.type_of(wide), tame))
    }
}

/// Every small count, and those around the multiples of every block's length.
fn counts() -> impl Iterator<Item = usize> {
    (0..=34).chain([48, 64, 96, 128, 256, 512].into_iter().flat_map(|count| count - 1..=count + 1)).chain([749])
}

/// One call. The first operands are the sources, and a destination is an index among all of them.
struct Case {
    reference: Reference,
    operands: Vec<Operand>,
    sources: usize,
    destinations: Vec<(usize, bool)>,
}

struct Operand {
    elements: Vec<Element>,
    wide: bool,
    offset: usize,
}

impl Case {
    fn new(random: &mut Random, data_type: DataType, operation: Operation, count: usize, pair: bool) -> Self {
        let tame = random.below(3) == 0;
        let divisor = random.pick(&[1, 2, 3, 7, 64, 129, 256, 1000, 70_000, 1 << 31, u32::MAX]);
        let factors = Factors { scale: random.value(data_type, tame), divisor };
        let reference = Reference { data_type, operation, factors };
        let (sources, outputs) = if pair { (2, 1) } else { (random.pick(&[1, 2, 2, 3, 4, 11]), 1 + random.below(3)) };
        let operands: Vec<_> = (0..sources + outputs)
            .map(|_| {
                let wide = !pair && random.below(3) == 0;
                let elements = (0..count).map(|_| random.element(&reference, wide, tame)).collect();
                Operand { elements, wide, offset: random.below(64) }
            })
            .collect();
        let mut destinations: Vec<_> = (sources..sources + outputs).map(|own| (own, operands[own].wide)).collect();
        let (alias, source) = (&mut destinations[random.below(outputs)], random.below(sources));
        if random.below(2) == 0 && reference.size_of(alias.1) == reference.size_of(operands[source].wide) {
            alias.0 = source;
        }
        Self { reference, operands, sources, destinations }
    }

    fn inputs(&self, at: usize) -> Vec<(Element, bool)> {
        self.operands[..self.sources].iter().map(|source| (source.elements[at], source.wide)).collect()
    }

    fn buffer(&self, operand: &Operand) -> Buffer {
        let padding = match self.reference.is_located() {
            true => Element::from(u64::MAX.unbounded_shl(8 * self.reference.data_type.size() as u32)),
            false => 0,
        };
        let elements: Vec<_> = operand.elements.iter().map(|element| element | padding).collect();
        Buffer::new(&elements, self.reference.size_of(operand.wide), operand.offset)
    }

    fn check(&self, call: impl Fn(&Kernel, &[Source], &[Destination])) {
        let Reference { data_type, operation, factors } = self.reference;
        let count = self.operands[0].elements.len();
        let results = [false, true]
            .map(|wide| (0..count).map(|at| self.reference.fold(&self.inputs(at), wide)).collect::<Vec<_>>());
        for &isa in available() {
            let kernel = Kernel::new(data_type, operation, isa).unwrap();
            assert_eq!([kernel.element_size(), kernel.wide_size()], [false, true].map(|it| self.reference.size_of(it)));
            let mut buffers: Vec<_> = self.operands.iter().map(|operand| self.buffer(operand)).collect();
            let data: Vec<_> = buffers.iter_mut().map(Buffer::data).collect();
            let source = |index: usize| Source { data: data[index], wide: self.operands[index].wide };
            let destination = |&(index, wide): &(usize, bool)| Destination { data: data[index], wide };
            let sources: Vec<_> = (0..self.sources).map(source).collect();
            call(&kernel, &sources, &self.destinations.iter().map(destination).collect::<Vec<_>>());

            for (index, buffer) in buffers.iter().enumerate() {
                let context = |at| format!("{isa} {data_type} {operation} of {:x?}, {factors:x?}", self.inputs(at));
                let mut actual = buffer.elements();
                match self.destinations.iter().find(|destination| destination.0 == index) {
                    Some((_, false)) => assert_same(&actual, &results[0], context),
                    Some((_, true)) => {
                        actual.iter_mut().for_each(|element| *element = self.reference.canonical(*element, true));
                        assert_same(&actual, &results[1], context);
                    }
                    None => assert_same(&actual, &self.buffer(&self.operands[index]).elements(), context),
                }
            }
        }
    }
}

fn kernels() -> impl Iterator<Item = (DataType, Operation, Kernel)> {
    let pairs = DataType::ALL.into_iter().flat_map(|data_type| Operation::ALL.map(|operation| (data_type, operation)));
    pairs.filter_map(|(data_type, operation)| {
        Some((data_type, operation, Kernel::new(data_type, operation, Isa::Scalar).ok()?))
    })
}

#[test]
fn fold_matches_the_reference() {
    let mut random = Random(0x7475_7474_6931);
    for (data_type, operation, _) in kernels() {
        for count in counts() {
            let case = Case::new(&mut random, data_type, operation, count, false);
            // SAFETY: each buffer has `count` elements of its width, and only those of one size alias.
            case.check(|kernel, from, to| unsafe { kernel.fold(from, to, count, &case.reference.factors) });
        }
    }
}

#[test]
fn pair_matches_the_reference() {
    let mut random = Random(0x7475_7474_6932);
    for (data_type, operation, _) in kernels().filter(|(_, _, kernel)| kernel.pair().is_some()) {
        for count in counts().chain(counts()) {
            let case = Case::new(&mut random, data_type, operation, count, true);
            // SAFETY: each buffer has `count` narrow elements.
            case.check(|kernel, from, to| unsafe {
                kernel.pair().unwrap()(to[0].data, from[0].data, from[1].data, count);
            });
        }
    }
}
