//! NVRTC confirms that `kernel/layout.cuh` has each struct, field and constant as Rust has it.

use tutti_cuda::Nvrtc;
use tutti_plan::gpu::{Protocol, THREADS};
use tutti_runtime::{DataType, Operation};

use super::*;
use crate::compile::{OPTIONS, SOURCES};

pub struct Struct {
    pub name: &'static str,
    pub bytes: usize,
    /// Each one's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

fn constants() -> Vec<(String, u64)> {
    macro_rules! alike {
        ($($name:ident),+) => { [$((stringify!($name), $name as u64)),+] };
    }
    let alike = alike![
        THREADS,
        SHARED_BYTES,
        STAGED_PROGRAM_WORDS,
        SLOTS,
        MAX_CHANNELS,
        MAX_LANES,
        MAX_OP_QUEUES,
        MAX_OPERANDS,
        HISTORY,
        NAME_BITS,
        NEED_BITS,
        NO_BLOCK,
        STAMP_MASK,
        LENGTH_SHIFT,
        LENGTH_GRAIN,
        FINGERPRINT_SHIFT,
        STRAY,
        OVERRUN
    ];
    let renamed = [
        ("INPUT", Place::Input as u64),
        ("OUTPUT", Place::Output as u64),
        ("SCRATCH", Place::Scratch as u64),
        ("LINK", Place::Link as u64),
        ("RAW", Storage::Raw as u64),
        ("WIDE", Storage::Wide as u64),
        ("FINAL", Storage::Final as u64),
        ("HOLD", Verdict::Hold as u64),
        ("RELEASE", Verdict::Release as u64),
        ("TRAP", Verdict::Trap as u64),
        ("NEAR", Link::NEAR.into()),
        ("LINES", Link::LINES.into()),
        ("PROXIED", Link::PROXIED.into()),
        ("SUM", Operation::Sum as u64),
        ("PRODUCT", Operation::Product as u64),
        ("MIN", Operation::Min as u64),
        ("MAX", Operation::Max as u64),
        ("AVERAGE", Operation::Average as u64),
        ("PREMUL_SUM", Operation::PremulSum as u64),
        ("AND", Operation::And as u64),
        ("OR", Operation::Or as u64),
        ("XOR", Operation::Xor as u64),
    ];
    let types = DataType::ALL.map(|it| (it.to_string(), it as u64));
    let protocols = Protocol::ALL.map(|it| (it.name().to_owned(), it as u64));
    let named = alike.into_iter().chain(renamed).map(|(name, value)| (name.to_owned(), value));
    named.chain(types).chain(protocols).map(|(name, value)| (name.to_uppercase(), value)).collect()
}

/// What NVRTC says if an assertion fails, unless the test must be skipped.
fn complaints(assertions: &[String]) -> Option<String> {
    let [(_, library), _] = tutti_mock_cuda::compiler_settings()?;
    let nvrtc = Nvrtc::find(Some(library.as_ref()), 13, 90).unwrap();
    let lines = Vec::from_iter(assertions.iter().map(|it| format!("static_assert({it}, \"{it}\");\n")));
    let text = format!(
        "#include \"layout.cuh\"\n#define offset_of(T, field) ((u64)__INTADDR__(&((T*)0)->field))\n{}",
        lines.concat()
    );
    let files = [&[("check.cu", &*text)], SOURCES].concat();
    Some(nvrtc.compile(&files, &OPTIONS).err().map_or(String::new(), |error| error.to_string()))
}

#[test]
fn rust_and_cuda_agree_on_every_field_and_constant() {
    let mut assertions = Vec::from_iter(constants().iter().map(|(name, value)| format!("u64({name}) == {value}")));
    for Struct { name, bytes, fields } in STRUCTS {
        assertions.push(format!("sizeof({name}) == {bytes}"));
        for (field, offset, bytes) in *fields {
            assertions.push(format!("offset_of({name}, {field}) == {offset} && sizeof({name}::{field}) == {bytes}"));
        }
    }
    let header = SOURCES.iter().find(|file| file.0 == "layout.cuh").unwrap().1;
    assert_eq!(header.matches("\nstruct ").count(), STRUCTS.len());
    if let Some(complaints) = complaints(&assertions) {
        assert!(complaints.is_empty(), "{complaints}");
    }
}

#[test]
fn a_field_in_another_place_is_noticed() {
    if let Some(complaints) = complaints(&["offset_of(Link, told) == 16".into()]) {
        assert!(complaints.contains("static assertion failed"), "{complaints}");
    }
}
