//! The codecs, on seeded data of every kind.

use fastrand::Rng;
use tutti_reduce::{Codec, DataType, Isa, Malformed, bf16, f16};

const QUANTISED: [DataType; 3] = [DataType::F32, DataType::Bf16, DataType::F16];

fn bytes_of(data_type: DataType, values: &[f32]) -> Vec<u8> {
    let bytes = |&value: &f32| match data_type {
        DataType::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
        DataType::Bf16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
        DataType::F32 => value.to_ne_bytes().to_vec(),
        DataType::F64 => f64::from(value).to_ne_bytes().to_vec(),
        _ => vec![f16::from_f32(value).to_be_bytes()[0]],
    };
    values.iter().flat_map(bytes).collect()
}

fn values_of(data_type: DataType, bytes: &[u8]) -> Vec<f32> {
    let value = |bytes: &[u8]| match data_type {
        DataType::F16 => f16::from_ne_bytes(bytes.try_into().unwrap()).to_f32(),
        DataType::Bf16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).to_f32(),
        _ => f32::from_ne_bytes(bytes.try_into().unwrap()),
    };
    bytes.chunks(data_type.size()).map(value).collect()
}

fn bell(random: &mut Rng) -> f32 {
    (0..12).map(|_| random.f32() - 0.5).sum()
}

/// Stretches of random bits, zeros, and bell-shaped values of any scale with a few random elements among them.
fn mixed(random: &mut Rng, data_type: DataType) -> Vec<u8> {
    let size = data_type.size();
    let mut bytes = Vec::new();
    for _ in 0..random.usize(..5) {
        let count = random.usize(..700);
        let scale = 2f32.powi(random.i32(-140..128));
        let (kind, odd_in_100) = (random.u8(..4), random.u8(..3).pow(5));
        for _ in 0..count {
            match kind {
                _ if kind == 0 || random.u8(..100) < odd_in_100 => bytes.extend((0..size).map(|_| random.u8(..))),
                1 => bytes.extend(vec![0; size]),
                2 => bytes.extend(bytes_of(data_type, &[bell(random)])),
                _ => bytes.extend(bytes_of(data_type, &[bell(random) * scale])),
            }
        }
    }
    bytes
}

/// The coded bytes and what they decode to, which every instruction set must agree on.
fn round_trip(make: fn(DataType, Isa) -> Option<Codec>, data_type: DataType, plain: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let [scalar, best] = [Isa::Scalar, Isa::best()].map(|isa| {
        let codec = make(data_type, isa).unwrap();
        let mut coded = vec![0xaa; codec.most_bytes(plain.len() / data_type.size())];
        let len = codec.encode(plain, None, &mut coded);
        coded.truncate(len);
        let mut decoded = vec![0x55; plain.len()];
        codec.decode(&coded, &mut decoded).unwrap();
        (coded, decoded)
    });
    assert!(scalar == best);
    best
}

#[test]
fn lossless_coding_keeps_every_bit_and_adds_at_most_a_byte_in_256() {
    let mut random = Rng::with_seed(1);
    for data_type in DataType::ALL.into_iter().filter(|it| it.is_float()) {
        for _ in 0..300 {
            let plain = mixed(&mut random, data_type);
            let (coded, decoded) = round_trip(Codec::lossless, data_type, &plain);
            assert!(decoded == plain && coded.len() <= plain.len() + plain.len() / 256, "{data_type}");
        }
    }
}

#[test]
fn lossless_coding_shrinks_bell_shaped_values_and_zeros() {
    let mut random = Rng::with_seed(2);
    let values = Vec::from_iter((0..1 << 16).map(|_| bell(&mut random) * 1e-3));
    for (data_type, most) in
        [(DataType::Bf16, 0.72), (DataType::F16, 0.91), (DataType::F32, 0.86), (DataType::F64, 0.92)]
    {
        let plain = bytes_of(data_type, &values);
        let share = round_trip(Codec::lossless, data_type, &plain).0.len() as f64 / plain.len() as f64;
        assert!(share < most, "{data_type}: {share}");
    }
    assert_eq!(round_trip(Codec::lossless, DataType::F32, &[0; 4096]).0.len(), 4);
}

#[test]
fn int8_keeps_to_its_bound_and_keeps_nans_and_infinities_in_their_places() {
    let mut random = Rng::with_seed(3);
    for (data_type, rounding, least) in
        [(DataType::F32, 0.0, 1e-38), (DataType::Bf16, 1.0 / 256.0, 1e-38), (DataType::F16, 1.0 / 2048.0, 3e-8)]
    {
        let greatest =
            values_of(data_type, &bytes_of(data_type, &[if data_type == DataType::F16 { 65504.0 } else { 3.389e38 }]))
                [0];
        let edges = [greatest, -greatest, f32::NAN, 1.0, f32::INFINITY, f32::NEG_INFINITY, 0.0];
        let cases = (0..400)
            .map(|_| mixed(&mut random, data_type))
            .chain([bytes_of(data_type, &edges), bytes_of(data_type, &edges[..2])]);
        for plain in cases {
            let (before, after) =
                (values_of(data_type, &plain), values_of(data_type, &round_trip(Codec::int8, data_type, &plain).1));
            for (before, after) in before.chunks(32).zip(after.chunks(32)) {
                let greatest = before.iter().filter(|it| it.is_finite()).fold(0.0, |most, it| it.abs().max(most));
                for (&before, &after) in before.iter().zip(after) {
                    let bound = greatest / 250.0 + after.abs() * rounding + least;
                    let is_kept = if before.is_finite() {
                        after.is_finite() && (before - after).abs() <= bound
                    } else {
                        before == after || (before.is_nan() && after.is_nan())
                    };
                    assert!(is_kept, "{data_type}: {before} became {after} beside {greatest}");
                }
            }
        }
    }
}

#[test]
fn a_residual_holds_what_was_lost_so_that_repeated_calls_lose_nothing() {
    let mut random = Rng::with_seed(4);
    for data_type in QUANTISED {
        let codec = Codec::int8(data_type, Isa::best()).unwrap();
        // Alone, most of these would always be coded as zero.
        let mut values = Vec::from_iter((0..77).map(|at| bell(&mut random) * if at % 8 == 0 { 100.0 } else { 0.01 }));
        values[40] = f32::INFINITY;
        values[70] = f32::NAN;
        let plain = bytes_of(data_type, &values);
        let values = values_of(data_type, &plain);
        let (mut residual, mut sums) = (vec![0.0; 77], vec![0.0; 77]);
        let (mut coded, mut decoded) = (vec![0; codec.most_bytes(77)], plain.clone());
        for _ in 0..500 {
            codec.encode(&plain, Some(&mut residual), &mut coded);
            codec.decode(&coded, &mut decoded).unwrap();
            sums.iter_mut().zip(values_of(data_type, &decoded)).for_each(|(sum, value)| *sum += f64::from(value));
        }
        assert!(sums[40] == f64::INFINITY && sums[70].is_nan() && residual[40] == 0.0 && residual[70] == 0.0);
        for at in (0..77).filter(|&at| values[at].is_finite()) {
            let exact = 500.0 * f64::from(values[at]);
            assert!(
                (sums[at] + f64::from(residual[at]) - exact).abs() < 1e-3 + exact.abs() * 1e-6,
                "{data_type} at {at}"
            );
        }
    }
}

#[test]
fn what_was_lost_of_a_spike_does_not_reach_the_next_call() {
    let mut random = Rng::with_seed(6);
    let codec = Codec::int8(DataType::F32, Isa::best()).unwrap();
    let mut residual = vec![0.0; 77];
    let mut coded = [(); 2].map(|()| vec![0; codec.most_bytes(77)]);
    for spike in [1e3, 1e19, 1e37] {
        let [great, usual] = [spike, 1.0].map(|scale| Vec::from_iter((0..77).map(|_| scale * bell(&mut random))));
        codec.encode(&bytes_of(DataType::F32, &great), Some(&mut residual), &mut coded[0]);
        codec.encode(&bytes_of(DataType::F32, &usual), Some(&mut residual), &mut coded[0]);
        codec.encode(&bytes_of(DataType::F32, &usual), None, &mut coded[1]);
        assert_eq!(coded[0], coded[1]);
    }
}

#[test]
fn damaged_bytes_are_refused_or_decoded_without_a_panic() {
    let mut random = Rng::with_seed(5);
    for make in [Codec::lossless, Codec::int8] {
        for data_type in QUANTISED {
            let codec = make(data_type, Isa::best()).unwrap();
            for _ in 0..300 {
                let mut plain = mixed(&mut random, data_type);
                let (mut coded, _) = round_trip(make, data_type, &plain);
                coded.push(0);
                assert_eq!(codec.decode(&coded, &mut plain), Err(Malformed));
                coded.truncate(coded.len() - random.usize(1..=coded.len().min(2)));
                let len = coded.len();
                (0..3.min(len)).for_each(|_| coded[random.usize(..len)] = random.u8(..));
                _ = codec.decode(&coded, &mut plain);
            }
        }
    }
}
