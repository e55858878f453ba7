//! Times the kernels of the best instruction set. Arguments keep only the rows that contain all of them:
//! `cargo bench -p tutti-reduce -- f32 sum`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use tutti_reduce::{DataType, Destination, Factors, Isa, Kernel, Operation, Source, copy_streaming};

/// Bytes per narrow operand.
const SIZES: [usize; 6] = [8, 64, 4 << 10, 64 << 10, 1 << 20, 16 << 20];
const PAGE: usize = 4096;
const SAMPLE: Duration = Duration::from_micros(200);

/// A page-aligned buffer with room for the widest operand. Its bytes make normal numbers in every type.
fn buffer() -> *mut u8 {
    let bytes = vec![0x3c_u8; 4 * SIZES[SIZES.len() - 1] + PAGE].leak();
    let padding = bytes.as_ptr().align_offset(PAGE);
    bytes[padding..].as_mut_ptr()
}

/// Nanoseconds per call, in the best of several samples.
fn time(call: impl Fn()) -> f64 {
    let sample = |calls: u32| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed()
    };
    let calls = (0..).map(|doublings| 1 << doublings).find(|&calls| sample(calls) > SAMPLE).unwrap_or(1);
    (0..7).map(|_| sample(calls).as_secs_f64() * 1e9 / f64::from(calls)).fold(f64::INFINITY, f64::min)
}

fn row(name: &str, call: impl Fn(usize)) {
    let mut filters = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    if filters.all(|filter| name.contains(&filter)) {
        let cells: String = SIZES.map(|bytes| format!("{:12.1}", time(|| call(black_box(bytes))))).concat();
        println!("{name:28}{cells}");
    }
}

fn main() {
    let isa = Isa::best();
    let (out, inputs) = (buffer(), [buffer(), buffer(), buffer(), buffer()]);
    println!("{:28}{}", format!("{isa}: ns for bytes"), SIZES.map(|bytes| format!("{bytes:12}")).concat());

    // SAFETY: here and below, the buffers are distinct, and large enough for any size at any width.
    row("copy plain", |bytes| unsafe { out.copy_from_nonoverlapping(inputs[0], bytes) });
    // SAFETY: as above.
    row("copy streaming", |bytes| unsafe { copy_streaming(out, inputs[0], bytes) });

    for data_type in DataType::ALL {
        for operation in Operation::ALL {
            let Ok(kernel) = Kernel::new(data_type, operation, isa) else { continue };
            let shift = kernel.element_size().ilog2();
            if let Some(pair) = kernel.pair() {
                // SAFETY: as above.
                let call = |bytes| unsafe { pair(out, inputs[0], inputs[1], bytes >> shift) };
                row(&format!("{data_type} {operation} pair"), call);
            }
            let factors = Factors { scale: 0x3c3c_3c3c_3c3c_3c3c >> (64 - 8 * data_type.size()), divisor: 3 };
            for (shape, sources, wide) in [("fold-2", 2, false), ("fold-4", 4, false), ("running", 2, true)] {
                let mut sources: Vec<_> = inputs[..sources].iter().map(|&data| Source { data, wide: false }).collect();
                sources[0].wide = wide;
                // SAFETY: as above.
                let call = |bytes| unsafe {
                    kernel.fold(&sources, &[Destination { data: out, wide }], bytes >> shift, &factors);
                };
                row(&format!("{data_type} {operation} {shape}"), call);
            }
        }
    }
}
