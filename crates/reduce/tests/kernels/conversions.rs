//! Every value of the 8- and 16-bit floats, and every boundary between two of them.

use tutti_reduce::{DataType, F8E4M3, F8E5M2, Factors, Operation, bf16, f16};

use crate::reference::{Element, Layout, Reference};
use crate::support::{assert_same, available, fold};

const NARROW_FLOATS: [DataType; 4] = [DataType::F8E4M3, DataType::F8E5M2, DataType::F16, DataType::Bf16];

fn every_value(data_type: DataType) -> Vec<Element> {
    (0..1 << (8 * data_type.size())).collect()
}

/// Each value and each midpoint with their neighbours in `f32`, then the ends of `f32`, all with both signs.
fn boundaries(layout: Layout) -> Vec<f32> {
    let midpoint = |bits| layout.magnitude(bits).midpoint(layout.magnitude(bits + 1));
    let points = (0..=layout.largest + 1).flat_map(|bits| [layout.magnitude(bits) as f32, midpoint(bits) as f32]);
    let nans = [0x7f80_0001, 0x7fc0_0000, 0x7fff_ffff].map(f32::from_bits);
    let around = points.flat_map(|point| [point.next_down(), point, point.next_up()]);
    around.chain([f32::MAX, f32::INFINITY]).chain(nans).flat_map(|value| [value, -value]).collect()
}

fn assert_equal_or_both_nan(a: f64, b: f64) {
    assert!(a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan(), "{a} is not {b}");
}

#[test]
fn kernels_widen_every_value_exactly() {
    for data_type in NARROW_FLOATS {
        let (layout, inputs) = (Layout::of(data_type).unwrap(), [every_value(data_type)]);
        for &isa in available() {
            let wide = fold((data_type, Operation::Sum, isa), (&inputs, false), true, Factors::default());
            for (bits, wide) in (0..).zip(wide) {
                assert_equal_or_both_nan(f32::from_bits(wide as u32).into(), layout.decode(bits));
            }
        }
    }
}

#[test]
fn kernels_round_every_boundary_to_nearest_even() {
    for data_type in NARROW_FLOATS {
        let layout = Layout::of(data_type).unwrap();
        let values = boundaries(layout);
        let expected: Vec<Element> = values.iter().map(|&value| layout.encode(value.into()).into()).collect();
        let inputs = [values.iter().map(|value| value.to_bits().into()).collect()];
        for &isa in available() {
            let actual = fold((data_type, Operation::Sum, isa), (&inputs, true), false, Factors::default());
            assert_same(&actual, &expected, |at| format!("{isa} {data_type} from {:e}", values[at]));
        }
    }
}

#[test]
fn kernels_combine_every_two_fp8_values() {
    let inputs = [8, 0].map(|shift| (0..1 << 16).map(|both| both >> shift & 0xff).collect::<Vec<Element>>());
    for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
        for operation in [Operation::Sum, Operation::Product, Operation::Min, Operation::Max] {
            let reference = Reference { data_type, operation, factors: Factors::default() };
            let combine = |(&a, &b)| reference.fold(&[(a, false), (b, false)], false);
            let expected: Vec<_> = inputs[0].iter().zip(&inputs[1]).map(combine).collect();
            for &isa in available() {
                let actual = fold((data_type, operation, isa), (&inputs, false), false, reference.factors);
                assert_same(&actual, &expected, |at| format!("{isa} {data_type} {operation} of {at:#06x}"));
            }
        }
    }
}

#[test]
fn kernels_divide_every_short_integer_exactly() {
    for data_type in [DataType::I8, DataType::U8, DataType::I16, DataType::U16] {
        let inputs = [every_value(data_type)];
        for divisor in [1, 3, 7, 127, 128, 255, 256, 257, 32_768, 65_535, 65_536, u32::MAX] {
            let (operation, factors) = (Operation::Average, Factors { scale: 0, divisor });
            let reference = Reference { data_type, operation, factors };
            let expected: Vec<_> = inputs[0].iter().map(|&sum| reference.fold(&[(sum, true)], false)).collect();
            for &isa in available() {
                let actual = fold((data_type, operation, isa), (&inputs, true), false, factors);
                assert_same(&actual, &expected, |_| format!("{isa} {data_type} over {divisor}"));
            }
        }
    }
}

#[test]
fn fp8_types_convert_as_defined() {
    macro_rules! check {
        ($name:ident) => {
            let layout = Layout::of(DataType::$name).unwrap();
            for bits in 0..=u8::MAX {
                assert_equal_or_both_nan($name::from_bits(bits).to_f32().into(), layout.decode(bits.into()));
            }
            for value in boundaries(layout) {
                assert_eq!(u64::from($name::from_f32(value).to_bits()), layout.encode(value.into()), "{value:e}");
            }
            assert_eq!($name::from_f32(-0.0), $name::default());
            assert_ne!($name::from_f32(f32::NAN), $name::from_f32(f32::NAN));
            assert_eq!(format!("{:?}", $name::from_f32(1.5)), "1.5");
        };
    }
    check!(F8E4M3);
    check!(F8E5M2);
}

/// Only on finite values: the crates differ from Tutti, by choice, in the bits of NaN and in fp8's infinities.
#[test]
fn the_reference_agrees_with_the_half_and_float8_crates() {
    macro_rules! check {
        ($data_type:ident, $theirs:ty) => {
            let layout = Layout::of(DataType::$data_type).unwrap();
            for bits in 0..=layout.largest {
                assert_eq!(f64::from(<$theirs>::from_bits(bits as _).to_f32()), layout.decode(bits), "{bits:#x}");
            }
            for value in boundaries(layout).into_iter().filter(|value| value.is_finite()) {
                assert_eq!(u64::from(<$theirs>::from_f32(value).to_bits()), layout.encode(value.into()), "{value:e}");
            }
        };
    }
    check!(F16, f16);
    check!(Bf16, bf16);
    check!(F8E4M3, float8::F8E4M3);
    check!(F8E5M2, float8::F8E5M2);
}
