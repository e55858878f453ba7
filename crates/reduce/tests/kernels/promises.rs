//! The documented results, as worked examples.

use tutti_reduce::{DataType, Factors, Operation};

use crate::reference::{Element, Layout};
use crate::support::{assert_same, available, fold};

/// Long enough for a body, a unit and every short window of every instruction set.
const COUNT: usize = 256 + 32 + 4 + 1;

#[track_caller]
fn check_bits(data_type: DataType, operation: Operation, inputs: &[Element], expected: Element) {
    let factors = Factors { scale: 0, divisor: inputs.len() as u32 };
    let inputs: Vec<_> = inputs.iter().map(|&input| vec![input; COUNT]).collect();
    for &isa in available() {
        let actual = fold((data_type, operation, isa), (&inputs, false), false, factors);
        assert_same(&actual, &[expected; COUNT], |_| format!("{isa} {data_type} {operation}"));
    }
}

#[track_caller]
fn check(data_type: DataType, operation: Operation, inputs: &[f64], expected: f64) {
    let encode = |&value: &f64| Element::from(Layout::of(data_type).unwrap().encode(value));
    check_bits(data_type, operation, &inputs.iter().map(encode).collect::<Vec<_>>(), encode(&expected));
}

#[test]
fn narrow_floats_are_rounded_once() {
    check(DataType::Bf16, Operation::Sum, &[256.0, 1.0, -256.0], 1.0);
    check(DataType::F16, Operation::Sum, &[2048.0, 1.0, -2048.0], 1.0);
    check(DataType::F16, Operation::Average, &[65504.0, 65504.0], 65504.0);
    check(DataType::F8E4M3, Operation::Sum, &[448.0, 448.0, -448.0, -448.0, 1.0], 1.0);
}

#[test]
fn finite_fp8_saturates() {
    check_bits(DataType::F8E4M3, Operation::Sum, &[0x7e, 0x59], 0x7e); // 448 + 18
    check(DataType::F8E5M2, Operation::Sum, &[-57344.0, -57344.0], -57344.0);
    check(DataType::F8E5M2, Operation::Sum, &[f64::INFINITY, -1.0], f64::INFINITY);
}

#[test]
fn an_fp8_product_saturates_even_beyond_f32() {
    check(DataType::F8E5M2, Operation::Product, &[-57344.0; 11], -57344.0);
    check(DataType::F8E4M3, Operation::Product, &[&[448.0; 20][..], &[0.0]].concat(), 0.0);
}

#[test]
fn nan_wins_from_any_source_and_zeros_are_ordered() {
    for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.is_float()) {
        for mut inputs in [[f64::NAN, -2.0, 3.0], [f64::NAN, 3.0, -2.0]] {
            for _ in 0..inputs.len() {
                check(data_type, Operation::Min, &inputs, f64::NAN);
                check(data_type, Operation::Max, &inputs, f64::NAN);
                inputs.rotate_left(1);
            }
        }
        for zeros in [[0.0, -0.0], [-0.0, 0.0]] {
            check(data_type, Operation::Min, &zeros, -0.0);
            check(data_type, Operation::Max, &zeros, 0.0);
        }
    }
}

#[test]
fn ties_go_to_the_lowest_location() {
    let located = |bits: u32, location: u64| Element::from(location) << 64 | Element::from(bits);
    let one = 1_f32.to_bits();
    for operation in [Operation::MinLoc, Operation::MaxLoc] {
        check_bits(DataType::F32, operation, &[located(one, 7), located(one, 2), located(one, 5)], located(one, 2));
        let nans = [located(one, 0), located(0x7fc0_0001, 9), located(0xffff_ffff, 4)];
        check_bits(DataType::F32, operation, &nans, located(0x7fc0_0000, 4));
    }
}

#[test]
fn an_integer_average_divides_the_wrapped_sum_toward_zero() {
    let bits = |value: i8| Element::from(value.cast_unsigned());
    check_bits(DataType::I8, Operation::Average, &[100, 100, 0].map(bits), bits(-18));
    check_bits(DataType::U8, Operation::Average, &[1; 300], 0);
}
