//! The shape of a transformer, and the weights and operations that follow from it.

use serde::Serialize;

use crate::Result;
use crate::error::{ensure, error};
use crate::text::{quoted, same_name};

/// The width of a head of attention, where nothing else is known.
const HEAD: u32 = 128;

/// The shape of a decoder, dense or a mixture of experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Model {
    /// What reports call it.
    pub name: String,
    /// Each has attention and a feed-forward block.
    pub layers: u32,
    /// The width of the activations.
    pub hidden: u32,
    /// The heads of attention.
    pub heads: u32,
    /// The width of all heads' queries.
    pub query: u32,
    /// The width of the keys, and without latent attention of the values.
    pub key_value: u32,
    /// DeepSeek's multi-head latent attention.
    pub latent: Option<Latent>,
    /// The most tokens that one attends to, with a sliding window.
    pub window: Option<u32>,
    /// The width of a feed-forward block, or of one expert.
    pub feed_forward: u32,
    /// Whether such a block has three matrices and not two.
    #[serde(rename = "gated")]
    pub is_gated: bool,
    /// One for a dense model.
    pub experts: u32,
    /// The experts that each token goes to.
    pub top_k: u32,
    /// Further experts that every token goes to.
    pub shared_experts: u32,
    /// In a mixture of experts, the layers that have none, in order, and the width of their blocks.
    pub dense_layers: Vec<u32>,
    /// See `dense_layers`.
    pub dense_feed_forward: u32,
    /// The tokens that it knows.
    pub vocabulary: u32,
    /// Whether the output layer has the embedding's weights.
    #[serde(rename = "tied")]
    pub is_tied: bool,
    /// The tokens of a sample.
    pub sequence: u32,
    /// What its file has that is not simulated.
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// The widths in multi-head latent attention.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Latent {
    /// What queries are compressed to, if they are.
    pub query_rank: Option<u32>,
    /// What keys and values are compressed to.
    pub key_value_rank: u32,
    /// The part of a head's key that holds the position, which all heads share.
    pub position: u32,
    /// All heads' values.
    pub value: u32,
}

/// A matrix of weights.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub inputs: f64,
    pub outputs: f64,
}

impl Matrix {
    pub fn weights(self) -> f64 {
        self.inputs * self.outputs
    }
}

pub(super) fn weights(matrices: &[Matrix]) -> f64 {
    matrices.iter().map(|matrix| matrix.weights()).sum()
}

/// Layers, hidden, key and value, feed-forward, experts, top k, vocabulary and sequence.
const KNOWN: [(&str, [u32; 8]); 10] = [
    ("gpt3-13b", [40, 5120, 5120, 20480, 1, 1, 50257, 2048]),
    ("gpt3-175b", [96, 12288, 12288, 49152, 1, 1, 50257, 2048]),
    ("llama3-8b", [32, 4096, 1024, 14336, 1, 1, 128_256, 8192]),
    ("llama3-70b", [80, 8192, 1024, 28672, 1, 1, 128_256, 8192]),
    ("llama3-405b", [126, 16384, 1024, 53248, 1, 1, 128_256, 8192]),
    ("mixtral-8x7b", [32, 4096, 1024, 14336, 8, 2, 32000, 4096]),
    ("mixtral-8x22b", [56, 6144, 1024, 16384, 8, 2, 32768, 4096]),
    ("qwen3-30b-a3b", [48, 2048, 512, 768, 128, 8, 151_936, 4096]),
    ("qwen3-235b-a22b", [94, 4096, 512, 1536, 128, 8, 151_936, 4096]),
    ("deepseek-v3", [61, 7168, 24576, 2048, 256, 8, 129_280, 4096]),
];

impl std::str::FromStr for Model {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, sizes)) = KNOWN.into_iter().find(|(name, _)| same_name(name, text)) else {
            let names = KNOWN.map(|(name, _)| name).join(", ");
            return Err(error!(
                "{} is not a known model; give a config.json with --config, or one of {names}",
                quoted(text)
            ));
        };
        let [layers, hidden, key_value, feed_forward, experts, top_k, vocabulary, sequence] = sizes;
        let is_gated = !name.starts_with("gpt");
        let usual = Self { name: name.into(), is_gated, is_tied: !is_gated, ..Self::new(layers, hidden) };
        let model = Self { key_value, feed_forward, experts, top_k, vocabulary, sequence, ..usual };
        Ok(match name {
            "qwen3-30b-a3b" | "qwen3-235b-a22b" => Self { heads: 2 * model.heads, query: 2 * hidden, ..model },
            "deepseek-v3" => Self {
                heads: 128,
                query: key_value,
                latent: Some(Latent { query_rank: Some(1536), key_value_rank: 512, position: 64, value: 16384 }),
                shared_experts: 1,
                dense_layers: vec![0, 1, 2],
                dense_feed_forward: 18432,
                ..model
            },
            _ => model,
        })
    }
}

impl Model {
    /// A dense model with GPT-3's proportions, vocabulary and sequence.
    pub fn new(layers: u32, hidden: u32) -> Self {
        Self {
            name: "custom".into(),
            layers,
            hidden,
            heads: (hidden / HEAD).max(1),
            query: hidden,
            key_value: hidden,
            latent: None,
            window: None,
            feed_forward: hidden.saturating_mul(4),
            is_gated: false,
            experts: 1,
            top_k: 1,
            shared_experts: 0,
            dense_layers: Vec::new(),
            dense_feed_forward: 0,
            vocabulary: 50257,
            is_tied: false,
            sequence: 2048,
            notes: Vec::new(),
        }
    }

    /// Changes the width of the activations. Queries that were as wide stay so, in heads of the same width.
    /// Heads of keys that were shared become as many of them as divide the new heads.
    pub fn set_hidden(&mut self, hidden: u32) {
        if self.query == self.hidden {
            let head = (self.query / self.heads.max(1)).max(1);
            let most = if self.key_value == self.query { 0 } else { self.key_value / head };
            let fitting = (1..=most).rev().map(|key_heads| key_heads * head).find(|&it| hidden.is_multiple_of(it));
            self.key_value = fitting.unwrap_or(hidden);
            self.heads = (hidden / head).max(1);
            self.query = hidden;
        }
        self.hidden = hidden;
    }

    pub(crate) fn check(&self) -> Result<()> {
        let sizes = [
            ("layers", self.layers, 1 << 12),
            ("hidden", self.hidden, 1 << 20),
            ("the width of the queries", self.query, 1 << 22),
            ("heads", self.heads, self.query),
            ("key_value", self.key_value, 1 << 22),
            ("feed_forward", self.feed_forward, 1 << 22),
            ("experts", self.experts, 1 << 16),
            ("top_k", self.top_k, self.experts),
            ("vocabulary", self.vocabulary, 1 << 24),
            ("sequence", self.sequence, 1 << 24),
        ];
        for (name, size, most) in sizes {
            ensure!((1..=most).contains(&size), "{name} must be from 1 to {most}, not {size}");
        }
        let Self { heads, query, key_value, .. } = *self;
        let key_heads = f64::from(key_value) * f64::from(heads) / f64::from(query);
        ensure!(query.is_multiple_of(key_value), "the {key_heads} heads of keys do not divide the {heads} heads");
        Ok(())
    }

    pub(super) fn has_experts(&self, layer: u32) -> bool {
        self.experts > 1 && self.dense_layers.binary_search(&layer).is_err()
    }

    /// The heads of keys. A tensor group that has more ranks holds copies of them.
    pub(crate) fn key_heads(&self) -> u32 {
        (self.key_value / (self.query / self.heads)).max(1)
    }

    /// The widths of a token's queries, keys and values on one of `tensor` ranks.
    pub(super) fn attention_widths(&self, tensor: u32) -> [f64; 3] {
        let key = f64::from(self.key_value) / f64::from(tensor.min(self.key_heads()));
        let value = self.latent.map_or(key, |latent| f64::from(latent.value) / f64::from(tensor));
        [f64::from(self.query) / f64::from(tensor), key, value]
    }

    /// The width of attention's result.
    pub(super) fn attended(&self) -> f64 {
        self.latent.map_or(self.query, |latent| latent.value).into()
    }

    /// A layer's matrices of attention, on one of `tensor` ranks.
    pub(super) fn attention(&self, tensor: u32) -> Vec<Matrix> {
        let hidden = f64::from(self.hidden);
        let [query, key, value] = self.attention_widths(tensor);
        let out = Matrix { inputs: self.attended() / f64::from(tensor), outputs: hidden };
        let Some(latent) = self.latent else {
            return vec![Matrix { inputs: hidden, outputs: query + key + value }, out];
        };
        let positions = f64::from(latent.position) * f64::from(self.heads) / f64::from(tensor);
        let rank = f64::from(latent.key_value_rank);
        let compressed = latent.query_rank.map_or(0.0, f64::from) + rank + f64::from(latent.position);
        vec![
            Matrix { inputs: hidden, outputs: compressed / f64::from(tensor) },
            Matrix { inputs: latent.query_rank.map_or(hidden, f64::from), outputs: query },
            Matrix { inputs: rank, outputs: key - positions + value },
            out,
        ]
    }

    /// The matrices of a feed-forward block that is `width` wide.
    pub(super) fn block(&self, width: f64) -> [Matrix; 2] {
        let hidden = f64::from(self.hidden);
        let outputs = if self.is_gated { 2.0 * width } else { width };
        [Matrix { inputs: hidden, outputs }, Matrix { inputs: width, outputs: hidden }]
    }

    /// The width of the block that all of a layer's tokens pass: a dense layer's own, or the shared experts.
    pub(super) fn shared_width(&self, has_experts: bool) -> f64 {
        match (has_experts, self.experts > 1) {
            (true, _) => f64::from(self.shared_experts) * f64::from(self.feed_forward),
            (false, true) => self.dense_feed_forward.into(),
            (false, false) => self.feed_forward.into(),
        }
    }

    pub(super) fn router(&self) -> Matrix {
        Matrix { inputs: self.hidden.into(), outputs: self.experts.into() }
    }

    pub(super) fn embedding(&self) -> f64 {
        f64::from(self.vocabulary) * f64::from(self.hidden)
    }

    /// The weights of all layers, with `experts` of each layer's experts.
    fn layers_weights(&self, experts: u32) -> f64 {
        let attention = weights(&self.attention(1));
        let routed = f64::from(experts) * weights(&self.block(self.feed_forward.into())) + self.router().weights();
        let layer = |has_experts: bool| {
            attention + weights(&self.block(self.shared_width(has_experts))) + if has_experts { routed } else { 0.0 }
        };
        (0..self.layers).map(|at| layer(self.has_experts(at))).sum()
    }

    /// How many weights it has, without norms and biases.
    pub fn parameters(&self) -> f64 {
        self.layers_weights(self.experts) + self.embedding() * if self.is_tied { 1.0 } else { 2.0 }
    }

    /// The mean number of tokens that a token attends to.
    pub(super) fn mean_keys(&self) -> f64 {
        let sequence = f64::from(self.sequence);
        let window = self.window.map_or(sequence, f64::from).min(sequence);
        window * (1.0 - window / (2.0 * sequence))
    }

    /// The operations that train on one token. Masked scores and recomputation do not count.
    pub fn operations(&self) -> f64 {
        let scores = f64::from(self.layers) * self.mean_keys() * (f64::from(self.query) + self.attended());
        6.0 * (self.layers_weights(self.top_k) + self.embedding() + scores)
    }
}
