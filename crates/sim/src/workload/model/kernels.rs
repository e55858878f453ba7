//! What kernels take on a GPU: products of matrices, attention, and all that is bound by the memory's rate.

use std::ops::{Add, Mul};

use super::Plan;
use super::shape::Matrix;
use crate::cluster::GBYTE;
use crate::constants::OfCompute;
use crate::{Axis, Constants};

/// A fused attention kernel takes as long as if each query had so many keys more, to fill and drain its pipeline.
const EXTRA_KEYS: f64 = 256.0;

/// The microseconds of some kernels in a forward pass.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub matrices_us: f64,
    pub attention_us: f64,
    /// Bound by the memory's rate: what selective recomputation does again, and the rest.
    pub cheap_us: f64,
    pub streaming_us: f64,
}

impl Work {
    pub fn total_us(self) -> f64 {
        self.matrices_us + self.attention_us + self.cheap_us + self.streaming_us
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            matrices_us: self.matrices_us + other.matrices_us,
            attention_us: self.attention_us + other.attention_us,
            cheap_us: self.cheap_us + other.cheap_us,
            streaming_us: self.streaming_us + other.streaming_us,
        }
    }
}

impl Mul<f64> for Work {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self {
            matrices_us: self.matrices_us * times,
            attention_us: self.attention_us * times,
            cheap_us: self.cheap_us * times,
            streaming_us: self.streaming_us * times,
        }
    }
}

pub(super) struct Kernels<'a> {
    pub plan: &'a Plan<'a>,
    pub constants: &'a OfCompute,
}

impl<'a> Kernels<'a> {
    pub fn new(plan: &'a Plan<'a>, constants: &'a Constants) -> Self {
        Self { plan, constants: constants.compute(plan.gpu) }
    }

    /// The time of some operations at the efficiency that the user gave, if any.
    fn at_given_efficiency(&self, operations: f64) -> Option<f64> {
        self.plan.training.efficiency.map(|share| operations / (self.plan.peak_teraflops() * 1e6 * share))
    }

    fn at_bf16_peak(&self, operations: f64) -> f64 {
        operations / (self.plan.gpu.datasheet().teraflops * 1e6)
    }

    /// The time to read or write so many bytes.
    pub fn bytes_us(&self, bytes: f64) -> f64 {
        bytes / (self.plan.gpu.datasheet().memory_gbyte * GBYTE * self.constants.memory_efficiency)
    }

    /// The same in a layer, where a given efficiency includes it.
    fn layer_bytes_us(&self, bytes: f64) -> f64 {
        if self.plan.training.efficiency.is_some() { 0.0 } else { self.bytes_us(bytes) }
    }

    pub fn streaming(&self, bytes: f64) -> Work {
        Work { streaming_us: self.layer_bytes_us(bytes), ..Work::default() }
    }

    pub fn cheap(&self, bytes: f64) -> Work {
        Work { cheap_us: self.layer_bytes_us(bytes), ..Work::default() }
    }

    pub fn product(&self, tokens: f64, matrix: Matrix, is_fp8: bool) -> Work {
        let OfCompute { matrix_efficiency, fp8_speedup, matrix_width, .. } = *self.constants;
        let operations = 2.0 * tokens * matrix.weights();
        let edges = matrix_width * (1.0 / tokens.max(1.0) + 1.0 / matrix.inputs + 1.0 / matrix.outputs);
        let body = if is_fp8 { 1.0 / fp8_speedup } else { 1.0 };
        let modelled_us = self.at_bf16_peak(operations) / matrix_efficiency * (body + edges);
        // A cast reads bf16, and writes fp8 twice: as it is, and transposed. The backward pass casts the result's
        // gradient, so the mean of the two widths stands for both.
        let casts = if is_fp8 { 2.0 * tokens * (matrix.inputs + matrix.outputs) } else { 0.0 };
        Work { matrices_us: self.at_given_efficiency(operations).unwrap_or(modelled_us), ..self.streaming(casts) }
    }

    /// A feed-forward block: its two products, and the activation function between them.
    pub fn block(&self, tokens: f64, [up, down]: [Matrix; 2]) -> Work {
        let is_fp8 = self.plan.is_fp8();
        let activation = self.cheap(2.0 * tokens * (up.outputs + down.inputs));
        self.product(tokens, up, is_fp8) + activation + self.product(tokens, down, is_fp8)
    }

    /// The scores and their sum over the values. A context group computes them in as many pieces as it has ranks.
    pub fn attention(&self) -> Work {
        let Plan { model, .. } = self.plan;
        let widths = (f64::from(model.query) + model.attended()) / self.plan.size(Axis::Tensor);
        let operations = |keys: f64| 2.0 * self.plan.tokens() * keys * widths;
        let keys = model.mean_keys() + EXTRA_KEYS * self.plan.size(Axis::Context);
        let modelled_us = self.at_bf16_peak(operations(keys)) / self.constants.attention_efficiency;
        let attention_us = self.at_given_efficiency(operations(model.mean_keys())).unwrap_or(modelled_us);
        Work { attention_us, ..Work::default() }
    }

    /// The backward pass of some work. Fused attention computes its scores again, which a given efficiency includes.
    pub fn backward(&self, work: Work) -> Work {
        let attention = if self.plan.training.efficiency.is_some() { 2.0 } else { 2.5 };
        Work { matrices_us: 2.0 * work.matrices_us, attention_us: attention * work.attention_us, ..work * 1.5 }
    }

    /// What the CPU takes to launch a layer's two passes.
    pub fn launch_us(&self, has_experts: bool) -> f64 {
        match (self.plan.training.efficiency, has_experts) {
            (Some(_), _) => 0.0,
            (None, true) => self.constants.expert_layer_us,
            (None, false) => self.constants.layer_us,
        }
    }
}
