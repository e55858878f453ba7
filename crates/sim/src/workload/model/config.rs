//! Hugging Face's `config.json`.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::{Latent, Model};
use crate::Result;
use crate::error::{ensure, error};
use crate::text::{self, quoted, same_name};

const KINDS: [&str; 8] = ["gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"];
/// A file gives the longest context, but models are pretrained on samples of at most about this length.
const USUAL_SEQUENCE: u32 = 8192;

/// Where a model that also sees or hears has its language model.
const NESTS: [&str; 3] = ["text_config", "llm_config", "language_config"];

struct Config(Map<String, Value>);

fn whole(key: &str, value: &Value) -> Result<u32> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    let whole = number.filter(|it| it.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(it));
    whole
        .map(|it| it as u32)
        .ok_or_else(|| error!("`{key}` must be a whole number, not {}", quoted(&value.to_string())))
}

/// Puts quotes round the numbers that Python writes but JSON lacks, so that they matter only in a key that is used.
fn with_quoted_infinities(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    let [mut is_text, mut is_escaped] = [false; 2];
    while let Some(letter) = rest.chars().next() {
        if let Some(word) = ["-Infinity", "Infinity", "NaN"].into_iter().find(|it| !is_text && rest.starts_with(it)) {
            out.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        is_text ^= letter == '"' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        out.push(letter);
        rest = &rest[letter.len_utf8()..];
    }
    out
}

impl Config {
    /// The key and the keys of the language model inside another kind of model.
    fn nested(&self) -> Option<(&'static str, Self)> {
        let (nest, keys) = NESTS.into_iter().find_map(|nest| Some((nest, self.0.get(nest)?.as_object()?)))?;
        let mut keys = keys.clone();
        if let Some(is_tied) = self.0.get("tie_word_embeddings") {
            keys.entry("tie_word_embeddings").or_insert_with(|| is_tied.clone());
        }
        Some((nest, Self(keys)))
    }

    /// The first of some keys that is there and not null.
    fn optional(&self, keys: &[&str]) -> Result<Option<u32>> {
        keys.iter().find_map(|&key| Some(whole(key, self.0.get(key).filter(|it| !it.is_null())?))).transpose()
    }

    fn size(&self, keys: &[&str]) -> Result<u32> {
        let size = self.optional(keys)?.ok_or_else(|| error!("the key `{}` is missing", keys[0]))?;
        ensure!(size > 0, "`{}` must not be 0", keys[0]);
        Ok(size)
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        let value = self.0.get(key).filter(|it| !it.is_null());
        value.map(|it| it.as_bool().ok_or_else(|| error!("`{key}` must be true or false"))).transpose()
    }

    fn kind(&self) -> Result<&'static str> {
        let choices = KINDS.join(", ");
        let Some(name) = self.0.get("model_type").and_then(Value::as_str) else {
            return Err(error!("the key `model_type` is missing; the known ones are {choices}"));
        };
        KINDS.into_iter().find(|kind| same_name(kind, name.trim())).ok_or_else(|| {
            let name = quoted(name);
            let advice = "For another, give its shape with --layers and --hidden";
            error!("the model_type {name} is not known; the known ones are {choices}. {advice}")
        })
    }

    fn model(&self) -> Result<Model> {
        let kind = self.kind()?;
        let is_gpt = kind == "gpt2";
        let size = |usual: &str, gpt: &str| if is_gpt { self.size(&[gpt, usual]) } else { self.size(&[usual]) };
        let mut model = Model::new(size("num_hidden_layers", "n_layer")?, size("hidden_size", "n_embd")?);
        model.heads = size("num_attention_heads", "n_head")?;
        model.check()?;
        model.vocabulary = self.size(&["vocab_size"])?;
        model.is_tied = self.flag("tie_word_embeddings")?.unwrap_or(is_gpt);
        let longest = self.optional(&["max_position_embeddings", "n_positions"])?;
        model.sequence = longest.unwrap_or(model.sequence).min(USUAL_SEQUENCE);
        if is_gpt {
            model.feed_forward = self.optional(&["n_inner"])?.unwrap_or(model.feed_forward);
            return Ok(model);
        }
        model.is_gated = true;
        let usual_head = if kind == "qwen3" { 128 } else { model.hidden / model.heads };
        let head = self.optional(&["head_dim"])?.unwrap_or(usual_head);
        model.query = head.saturating_mul(model.heads);
        model.key_value = head.saturating_mul(self.optional(&["num_key_value_heads"])?.unwrap_or(model.heads));
        if self.flag("use_sliding_window")? == Some(true) {
            model.notes.push("the sliding window of some layers is not simulated".into());
        }
        if matches!(kind, "mistral" | "mixtral") {
            model.window = self.optional(&["sliding_window"])?.filter(|&window| window > 0);
        }
        match kind {
            "qwen3_moe" => self.qwen_experts(&mut model)?,
            "deepseek_v3" => self.deepseek(&mut model)?,
            _ => model.feed_forward = self.size(&["intermediate_size"])?,
        }
        if matches!(kind, "mixtral" | "qwen3_moe" | "deepseek_v3") {
            model.experts = match kind {
                "mixtral" => self.size(&["num_local_experts", "num_experts"])?,
                "qwen3_moe" => self.size(&["num_experts", "num_local_experts"])?,
                _ => self.size(&["n_routed_experts"])?,
            };
            model.top_k = self.size(&["num_experts_per_tok"])?;
        }
        if !model.dense_layers.is_empty() {
            model.dense_feed_forward = self.size(&["intermediate_size"])?;
        }
        Ok(model)
    }

    fn qwen_experts(&self, model: &mut Model) -> Result<()> {
        model.feed_forward = self.size(&["moe_intermediate_size"])?;
        let step = self.optional(&["decoder_sparse_step"])?.unwrap_or(1);
        let listed = match self.0.get("mlp_only_layers") {
            Some(Value::Array(layers)) => {
                layers.iter().map(|it| whole("mlp_only_layers", it)).collect::<Result<_>>()?
            }
            None | Some(Value::Null) => std::collections::BTreeSet::new(),
            Some(_) => return Err(error!("`mlp_only_layers` must be a list")),
        };
        model.dense_layers =
            (0..model.layers).filter(|at| listed.contains(at) || !(at + 1).is_multiple_of(step)).collect();
        Ok(())
    }

    fn deepseek(&self, model: &mut Model) -> Result<()> {
        let position = self.size(&["qk_rope_head_dim"])?;
        model.query = self.size(&["qk_nope_head_dim"])?.saturating_add(position).saturating_mul(model.heads);
        model.key_value = model.query;
        model.latent = Some(Latent {
            query_rank: self.optional(&["q_lora_rank"])?.filter(|&rank| rank > 0),
            key_value_rank: self.size(&["kv_lora_rank"])?,
            position,
            value: self.size(&["v_head_dim"])?.saturating_mul(model.heads),
        });
        model.feed_forward = self.size(&["moe_intermediate_size"])?;
        model.shared_experts = self.optional(&["n_shared_experts"])?.unwrap_or(0);
        let first = self.optional(&["first_k_dense_replace"])?.unwrap_or(0);
        let step = self.optional(&["moe_layer_freq"])?.unwrap_or(1);
        model.dense_layers = (0..model.layers).filter(|at| *at < first || !at.is_multiple_of(step)).collect();
        if self.optional(&["num_nextn_predict_layers"])?.is_some_and(|layers| layers > 0) {
            model.notes.push("the layers for multi-token prediction are not simulated".into());
        }
        Ok(())
    }
}

impl Model {
    /// Reads a Hugging Face `config.json`, or the one in a folder.
    ///
    /// # Errors
    ///
    /// If the kind of model is not known, or a key is missing or out of range.
    pub fn read(path: &Path) -> Result<Self> {
        let (file, text) = text::read(&Self::file(path))?;
        Self::parse(&file, &text)
    }

    /// The file that [`Self::read`] opens.
    pub fn file(path: &Path) -> PathBuf {
        if path.is_dir() { path.join("config.json") } else { path.into() }
    }

    /// As [`Self::read`], for a text that errors call `file`.
    ///
    /// # Errors
    ///
    /// With the file and the cause.
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let Value::Object(keys) = text::json(file, &with_quoted_infinities(text), "a config.json")? else {
            return Err(error!("{file}: this is not a config.json: it has no keys"));
        };
        let outer = Config(keys);
        let (nest, config) = match outer.nested().filter(|_| outer.kind().is_err()) {
            Some((nest, inner)) => (Some(nest), inner),
            None => (None, outer),
        };
        let model = config.model().and_then(|model| model.check().map(|()| model));
        let place = nest.map(|nest| format!("in `{nest}`, ")).unwrap_or_default();
        let mut model = model.map_err(|cause| error!("{file}: {place}{cause}"))?;
        model.notes.extend(nest.map(|nest| format!("only the language model in `{nest}` is simulated")));
        Ok(Self { name: format!("{} {:.1}B", config.kind()?, model.parameters() / 1e9), ..model })
    }
}
