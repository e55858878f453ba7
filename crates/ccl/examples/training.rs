//! Data-parallel gradient descent. While a rank works out one layer's gradients, those before it are being averaged.

use tutti_ccl::{Buffer, Call, Communicator, Op};

const LAYERS: usize = 4;
const WIDTH: usize = 50_000;

fn main() -> tutti_ccl::Result<()> {
    let comm = Communicator::from_env()?;
    // Each rank's data pulls the weights toward its own number, so together they settle on the mean.
    let target = comm.rank() as f32;
    let mut weights = vec![10.0_f32; LAYERS * WIDTH];
    let mut gradients = Buffer::<f32>::new(weights.len())?;

    for _ in 0..30 {
        tutti_ccl::scope(|scope| {
            for (weights, gradients) in weights.chunks(WIDTH).zip(gradients.chunks_mut(WIDTH)) {
                gradients.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient = weight - target);
                scope.start(&comm, Call::allreduce_in_place(gradients, Op::Average))?;
            }
            Ok(())
        })?;
        weights.iter_mut().zip(gradients.iter()).for_each(|(weight, gradient)| *weight -= 0.5 * gradient);
    }

    if comm.rank() == 0 {
        println!(
            "the weights settled on {:.3}",
            weights.iter().map(|&weight| f64::from(weight)).sum::<f64>() / weights.len() as f64
        );
    }
    Ok(())
}
