//! Times the codecs on one core, on normally distributed values: `cargo bench -p tutti-reduce --bench codecs`.

use std::hint::black_box;
use std::time::Instant;

use tutti_reduce::{Codec, DataType, Isa, bf16, f16};

/// More than the caches of one core hold.
const BYTES: usize = 16 << 20;
/// What the engine codes at a time.
const FRAME_BYTES: usize = 64 << 10;

fn values(data_type: DataType) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = Vec::new();
    while bytes.len() < BYTES {
        let value = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        match data_type {
            DataType::F16 => bytes.extend(f16::from_f64(value).to_ne_bytes()),
            DataType::Bf16 => bytes.extend(bf16::from_f64(value).to_ne_bytes()),
            DataType::F32 => bytes.extend((value as f32).to_ne_bytes()),
            _ => bytes.extend(value.to_ne_bytes()),
        }
    }
    bytes
}

/// Gigabytes of plain data a second, in the median of several passes.
fn rate(mut pass: impl FnMut()) -> f64 {
    let mut seconds = [(); 9].map(|()| {
        let start = Instant::now();
        pass();
        start.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    BYTES as f64 / seconds[seconds.len() / 2] / 1e9
}

fn main() {
    println!("{:16}{:>8}{:>14}{:>14}", "codec", "size", "encode GB/s", "decode GB/s");
    for data_type in [DataType::Bf16, DataType::F16, DataType::F32, DataType::F64] {
        let plain = values(data_type);
        let codecs =
            [("lossless", Codec::lossless(data_type, Isa::best())), ("int8", Codec::int8(data_type, Isa::best()))];
        for (name, codec) in codecs {
            let Some(codec) = codec else { continue };
            let mut frames = vec![(vec![0; codec.most_bytes(FRAME_BYTES / data_type.size())], 0); BYTES / FRAME_BYTES];
            let encoding = rate(|| {
                for (plain, (coded, len)) in plain.chunks(FRAME_BYTES).zip(&mut frames) {
                    *len = codec.encode(plain, None, black_box(coded));
                }
            });
            let mut decoded = vec![0; BYTES];
            let decoding = rate(|| {
                for (plain, (coded, len)) in decoded.chunks_mut(FRAME_BYTES).zip(&frames) {
                    codec.decode(&coded[..*len], black_box(plain)).expect("it was just encoded");
                }
            });
            let size = frames.iter().map(|(_, len)| len).sum::<usize>() as f64 / BYTES as f64;
            println!("{:16}{size:8.3}{encoding:14.1}{decoding:14.1}", format!("{name} {data_type}"));
        }
    }
}
