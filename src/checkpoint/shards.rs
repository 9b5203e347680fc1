//! Which file of a model folder holds each tensor.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::file::{StoredTensor, TensorFile};
use super::json::read_object;
use super::{InFile, problem};
use crate::{Error, Result};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

pub(super) struct Shards {
    pub folder: PathBuf,
    /// The file that lists the tensors: the index, or the only shard.
    listing: PathBuf,
    shard_of: BTreeMap<String, String>,
}

impl Shards {
    /// Like transformers, it prefers a single file to an index.
    pub fn open(folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join(SINGLE_FILE), folder.join(INDEX_FILE));
        let (shard_of, listing) = if single.symlink_metadata().is_ok() {
            let names = TensorFile::open(&single)?.names().into_iter();
            (names.map(|name| (name, SINGLE_FILE.to_owned())).collect(), single)
        } else if index.symlink_metadata().is_ok() {
            (read_index(&index)?, index)
        } else {
            return Err(problem(folder, format!("there is no {SINGLE_FILE} and no {INDEX_FILE}")));
        };
        Ok(Self { folder: folder.to_owned(), listing, shard_of })
    }

    pub fn names_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a String> {
        let following = self.shard_of.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        following.map(|(name, _)| name).take_while(move |name| name.starts_with(prefix))
    }

    /// The shard itself may be a link, as in Hugging Face's cache, but no folder on the way to it
    /// may lead elsewhere.
    fn open_shard(&self, shard: &str) -> Result<Arc<TensorFile>> {
        let path = self.folder.join(shard);
        let parent = path.parent().unwrap_or(&self.folder).canonicalize().in_file(&path)?;
        if !parent.starts_with(self.folder.canonicalize().in_file(&self.folder)?) {
            return Err(leaves_folder(&self.listing, shard));
        }
        TensorFile::open(&path)
    }
}

fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    let Some(Value::Object(map)) = read_object(path)?.remove("weight_map") else {
        return Err(problem(path, "there is no object `weight_map`"));
    };
    let inside = |part: Component<'_>| matches!(part, Component::Normal(_) | Component::CurDir);
    let entry = |(name, shard)| match shard {
        Value::String(shard) if Path::new(&shard).components().all(inside) => Ok((name, shard)),
        Value::String(shard) => Err(leaves_folder(path, &shard)),
        _ => Err(problem(path, format!("the shard of `{name}` is {shard}, not a file name"))),
    };
    map.into_iter().map(entry).collect()
}

fn leaves_folder(index: &Path, shard: &str) -> Error {
    problem(index, format!("the shard name {shard:?} leads outside the model's folder"))
}

/// The tensors of one MoE block, by their names within it. Only the shards that hold them are
/// opened.
pub(super) struct Block<'a> {
    shards: &'a Shards,
    /// That of the decoder layer.
    parent: String,
    prefix: String,
    unused: BTreeSet<String>,
    opened: HashMap<&'a str, Arc<TensorFile>>,
}

impl<'a> Block<'a> {
    /// The module `name` of a decoder layer, if it has any tensor.
    pub fn find(shards: &'a Shards, parent: &str, name: &str) -> Option<Self> {
        let (parent, prefix) = (parent.to_owned(), format!("{parent}{name}."));
        let unused: BTreeSet<_> = shards.names_under(&prefix).cloned().collect();
        (!unused.is_empty()).then(|| Self {
            shards,
            parent,
            prefix,
            unused,
            opened: HashMap::new(),
        })
    }

    /// The decoder layer itself, of which only `modules` belong to the block, if they have any tensor.
    pub fn find_bare(shards: &'a Shards, parent: &str, modules: &[&str]) -> Option<Self> {
        let mut parts = modules.iter().filter_map(|name| Self::find(shards, parent, name));
        let mut block = Self { prefix: parent.to_owned(), ..parts.next()? };
        parts.for_each(|part| block.unused.extend(part.unused));
        Some(block)
    }

    /// Has [`Block::finish`] pass over a module that the caller runs.
    pub fn leave(&mut self, module: &str) {
        let start = format!("{}{module}.", self.prefix);
        self.unused.retain(|name| !name.starts_with(&start));
    }

    /// Another module of the same decoder layer.
    pub fn sibling(&self, name: &str) -> Option<Self> {
        Self::find(self.shards, &self.parent, name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.shards.shard_of.contains_key(&format!("{}{name}", self.prefix))
    }

    pub fn has_any_under(&self, start: &str) -> bool {
        self.shards.names_under(&format!("{}{start}", self.prefix)).next().is_some()
    }

    /// The tensor under the first of its `spellings` that is present.
    pub fn take<S: AsRef<str>>(&mut self, spellings: &[S]) -> Result<StoredTensor> {
        let names: Vec<_> =
            spellings.iter().map(|name| format!("{}{}", self.prefix, name.as_ref())).collect();
        let shards = self.shards;
        let Some((name, shard)) = names.iter().find_map(|name| shards.shard_of.get_key_value(name))
        else {
            let text = format!("tensor `{}` is missing", names.join("` or `"));
            return Err(problem(&shards.listing, text));
        };
        if !self.opened.contains_key(shard.as_str()) {
            self.opened.insert(shard, shards.open_shard(shard)?);
        }
        self.unused.remove(name);
        self.opened[shard.as_str()].tensor(name)
    }

    /// A tensor that nobody took (a zero point, a rotation, another gate) would change the result.
    pub fn finish(self) -> Result<()> {
        // Activations are always quantized at run time, so their calibrated scales are not needed.
        let calibrated = ["input_scale", "input_global_scale", "activation_scale"];
        let matters = |name: &&String| !calibrated.iter().any(|ending| name.ends_with(ending));
        self.unused.iter().find(matters).map_or(Ok(()), |name| {
            let text =
                format!("tensor `{name}` has no place in the layer that the config describes");
            Err(problem(&self.shards.listing, text))
        })
    }
}
