//! Loads the MoE layers of Hugging Face checkpoints, behind the feature `checkpoint`.
//!
//! It reads the families that `docs/checkpoints.md` lists, such as Mixtral, Qwen3, DeepSeek and
//! gpt-oss, unquantized or in FP8, MX, NVFP4 or INT4, from one safetensors file or from shards.
//!
//! ```
//! use moekit::checkpoint::Checkpoint;
//! use moekit::ops::{MoeLayer, MoeLayerArgs};
//! use moekit::{DType, Device};
//!
//! # fn main() -> moekit::Result<()> {
//! # let folder = "tests/fixtures/format-1/fp8";
//! let device = Device::auto()?;
//! let stream = device.stream()?;
//! let layer = Checkpoint::open(folder)?.layer(1)?.load(&stream)?;
//!
//! let shape = [16, layer.config.hidden];
//! let plan = device.plan(MoeLayer::new(layer.config, 16))?;
//! let mut workspace = stream.workspace(plan.workspace_bytes())?;
//! let hidden_states = stream.zeros(DType::Bf16, &shape)?;
//! let mut out = stream.zeros(DType::Bf16, &shape)?;
//! let args = MoeLayerArgs::new(hidden_states.view(), layer.weights.view(), out.view_mut());
//! plan.run(&stream, args, workspace.view_mut())?;
//! # Ok(())
//! # }
//! ```

mod config;
mod encode;
mod family;
mod file;
mod finite;
mod floats;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod inspect;
mod int4;
mod json;
mod layer;
mod layout;
mod load;
mod matrix;
mod model;
#[doc(hidden)]
pub mod partial;
mod quantization;
mod router;
mod save;
mod shards;
mod stack;
mod storage;
mod target;
mod token_table;

use std::path::Path;
use std::{fmt, io};

pub use layer::StoredLayer;
pub use load::LoadedLayer;
pub use router::SeparateRouter;
pub use token_table::TokenTable;

use crate::{Error, Result};
use config::Config;
use model::Model;
use shards::Shards;

/// A model folder: `config.json`, with `model.safetensors` or `model.safetensors.index.json`.
///
/// Whatever is wrong with its files is reported as [`Error::Checkpoint`]. That includes a weight
/// or a scale that is NaN or infinite.
pub struct Checkpoint {
    model: Model,
    shards: Shards,
}

impl Checkpoint {
    /// Reads the config and the names of the tensors, and no weights.
    ///
    /// The files are memory-mapped during a load, so nothing may shorten them then.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if !folder.metadata().in_file(folder)?.is_dir() {
            return Err(problem(folder, "this is a file; name the folder that holds config.json"));
        }
        Ok(Self { model: Model::new(Config::open(folder)?)?, shards: Shards::open(folder)? })
    }

    /// The indices of the layers that have experts here, in order.
    pub fn moe_layers(&self) -> Result<Vec<usize>> {
        let mut layers = Vec::new();
        for index in 0..self.model.layer_count()? {
            let stored = layout::find_block(&self.shards, self.model.family, index).is_some();
            if stored && self.model.dense_by(index)?.is_none() {
                layers.push(index);
            }
        }
        Ok(layers)
    }

    /// Finds the tensors of one layer, and checks their types and shapes against the config. Only
    /// the shards that hold them have to be present.
    pub fn layer(&self, index: usize) -> Result<StoredLayer> {
        let count = self.model.layer_count()?;
        let reason = if index >= count {
            format!("there is no layer {index} in a model of {count} layers")
        } else if let Some(key) = self.model.dense_by(index)? {
            format!("layer {index} is dense, as `{key}` says")
        } else if let Some(block) = layout::find_block(&self.shards, self.model.family, index) {
            return StoredLayer::read(&self.model, index, block);
        } else {
            format!("the folder has no tensors of layer {index}'s MoE block")
        };
        let available = match self.moe_layers()?[..] {
            [] => "it has no MoE layer at all".to_owned(),
            [only] => format!("its only MoE layer is {only}"),
            [first, .., last] => format!("its MoE layers are from {first} to {last}"),
        };
        Err(self.model.config.problem(format!("{reason}; {available}")))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({:?})", self.shards.folder)
    }
}

fn problem(path: &Path, text: impl fmt::Display) -> Error {
    Error::Checkpoint { path: path.to_owned(), problem: text.to_string() }
}

/// Adds another reason to a refusal.
fn besides(mut error: Error, text: impl fmt::Display) -> Error {
    if let Error::Checkpoint { problem, .. } = &mut error {
        *problem += &format!("; also, {text}");
    }
    error
}

trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T> InFile<T> for io::Result<T> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|error| problem(path, error))
    }
}
