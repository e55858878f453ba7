//! Names, errors, layouts and the streaming copy.

use tutti_reduce::{DataType, F8E4M3, Isa, Kernel, Located, Operation, copy_streaming};

use crate::reference::Element;
use crate::support::{Buffer, available};

#[test]
fn names_are_found_in_any_case() {
    assert_eq!(DataType::ALL.map(|it| DataType::named(&it.to_string().to_uppercase())), DataType::ALL.map(Some));
    assert_eq!(Operation::ALL.map(|it| Operation::named(&it.to_string())), Operation::ALL.map(Some));
    assert_eq!(Isa::ALL.map(|it| Isa::named(&it.to_string())), Isa::ALL.map(Some));
    assert_eq!(DataType::named("Half"), Some(DataType::F16));
    assert_eq!(Operation::named("avg"), Some(Operation::Average));
    assert_eq!(DataType::named("f24"), None);
}

#[test]
fn only_bitwise_operations_on_floats_are_refused() {
    for &isa in available() {
        for data_type in DataType::ALL {
            for operation in Operation::ALL {
                let bitwise = matches!(operation, Operation::And | Operation::Or | Operation::Xor);
                match Kernel::new(data_type, operation, isa) {
                    Ok(kernel) => {
                        assert!(!(bitwise && data_type.is_float()));
                        let needs_factors = matches!(operation, Operation::Average | Operation::PremulSum);
                        assert_eq!(kernel.pair().is_none(), needs_factors);
                    }
                    Err(error) => {
                        assert!(bitwise && data_type.is_float());
                        let message = error.to_string();
                        assert!(message.contains(data_type.name()) && message.contains(operation.name()), "{message}");
                    }
                }
            }
        }
    }
}

#[test]
fn an_absent_instruction_set_is_refused_by_name() {
    // No processor has both.
    let absent = if Isa::Neon.is_available() { Isa::Avx2 } else { Isa::Neon };
    let message = Kernel::new(DataType::F32, Operation::Sum, absent).unwrap_err().to_string();
    assert!(message.contains(&format!("lacks the instruction set {absent}")), "{message}");
    assert_eq!(available().last(), Some(&Isa::best()));
}

#[test]
fn a_located_value_has_sixteen_bytes() {
    assert_eq!([size_of::<Located<F8E4M3>>(), size_of::<Located<f32>>(), size_of::<Located<i64>>()], [16; 3]);
    assert_eq!(std::mem::offset_of!(Located<u8>, location), 8);
}

#[test]
fn streaming_copies_any_length_at_any_alignment() {
    for length in (0..=130).chain([191, 192, 193, 4096, 5001]) {
        let bytes: Vec<Element> = (0..length as Element).map(|at| 1 + at % 251).collect();
        for offset in 0..64 {
            let mut from = Buffer::new(&bytes, 1, offset * 7 % 64);
            let mut to = Buffer::new(&vec![0; length], 1, offset);
            // SAFETY: the buffers are distinct, and have `length` bytes each.
            unsafe { copy_streaming(to.data(), from.data(), length) };
            assert_eq!(to.elements(), bytes, "{length} bytes at offset {offset}");
        }
    }
}
