//! The input and output files of `moekit moe`.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use moekit::DType;
use moekit::checkpoint::partial::Partial;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::memory;

const FLOATS: [(Dtype, DType); 3] =
    [(Dtype::BF16, DType::Bf16), (Dtype::F16, DType::F16), (Dtype::F32, DType::F32)];

/// Hidden states on the host.
pub struct Input {
    pub bytes: Vec<u8>,
    pub dtype: DType,
    /// Its last axis is the hidden size, and the others count tokens.
    pub shape: Vec<usize>,
    /// Read only for a hash-routed layer.
    pub token_ids: Option<Vec<i64>>,
    /// Read only for a router that takes an input of its own. They have the same `dtype`.
    pub router_states: Option<Vec<u8>>,
}

/// What a layer needs of an input.
#[derive(Clone, Copy)]
pub struct Needs {
    pub hidden: usize,
    pub token_ids: bool,
    pub router_hidden: Option<usize>,
}

impl Input {
    pub fn read(path: &Path, needs: Needs) -> Result<Self> {
        memory::needed_for(path.display());
        let parse = || {
            let file = fs::read(path)?;
            let tensors = SafeTensors::deserialize(&file).context("this is not safetensors")?;
            Self::from_tensors(&tensors, needs)
        };
        parse().with_context(|| path.display().to_string())
    }

    fn from_tensors(tensors: &SafeTensors<'_>, needs: Needs) -> Result<Self> {
        let hidden = needs.hidden;
        let named = |name| {
            let mut present = tensors.names();
            present.sort_unstable();
            present.truncate(8);
            let missing = || format!("there is no tensor `{name}` among {present:?}");
            tensors.tensor(name).ok().with_context(missing)
        };
        let states = named("hidden_states")?;
        let (stored, shape) = (states.dtype(), states.shape());
        let Some(&(_, dtype)) = FLOATS.iter().find(|row| row.0 == stored) else {
            bail!("`hidden_states` must be BF16, F16 or F32, but is {stored}");
        };
        let fits = matches!(shape, [_, .., width] if *width == hidden);
        ensure!(fits, "`hidden_states` must have shape [tokens, {hidden}], but has {shape:?}");
        let read_ids = || {
            let ids = named("input_ids").context("this layer is routed by token id")?;
            let (needed, found) = (&shape[..shape.len() - 1], ids.shape());
            ensure!(found == needed, "`input_ids` must have shape {needed:?}, but has {found:?}");
            integers(&ids)
        };
        let read_router_states = |width| {
            let own =
                named("router_states").context("this layer's router has an input of its own")?;
            let needed = (stored, &[&shape[..shape.len() - 1], &[width]].concat()[..]);
            let found = (own.dtype(), own.shape());
            ensure!(found == needed, "`router_states` must be {needed:?}, but is {found:?}");
            Ok(own.data().to_vec())
        };
        Ok(Self {
            token_ids: needs.token_ids.then(read_ids).transpose()?,
            router_states: needs.router_hidden.map(read_router_states).transpose()?,
            bytes: states.data().to_vec(),
            dtype,
            shape: shape.to_vec(),
        })
    }

    pub fn tokens(&self) -> usize {
        // Front to back, the order in which safetensors has checked the product for overflow.
        self.shape[..self.shape.len() - 1].iter().product()
    }
}

fn integers(ids: &TensorView<'_>) -> Result<Vec<i64>> {
    let bytes = ids.data();
    Ok(match ids.dtype() {
        Dtype::I64 => bytemuck::pod_collect_to_vec(bytes),
        Dtype::I32 => {
            bytemuck::pod_collect_to_vec::<_, i32>(bytes).into_iter().map(i64::from).collect()
        }
        other => bail!("`input_ids` must be I64 or I32, but is {other}"),
    })
}

fn same_place(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// A place for a file, which appears there whole or not at all.
pub struct Output(PathBuf);

impl Output {
    /// Refuses a bad place now, and not after the work.
    pub fn prepare(path: &Path, input: Option<&Path>, model: Option<&Path>) -> Result<Self> {
        let check = || {
            let output = Self(path.canonicalize().or_else(|_| std::path::absolute(path))?);
            // A new file of this name would hide the shards.
            let mut needed = output.0.ends_with("model.safetensors")
                && model.is_some_and(|model| same_place(&output.0.with_file_name(""), model));
            if let Ok(existing) = output.0.metadata() {
                ensure!(existing.is_file(), "the output must be a regular file");
                needed |= input.is_some_and(|input| same_place(&output.0, input));
                needed |=
                    !output.is_earlier_output() && model.is_some_and(|it| output.is_under(it));
            }
            ensure!(!needed, "the output would overwrite the input or the model");
            output.partial()?;
            Ok(output)
        };
        check().with_context(|| path.display().to_string())
    }

    /// A shard may have any name, lie in a subfolder, and be a link to a file elsewhere.
    fn is_under(&self, folder: &Path) -> bool {
        let has_it = |entry: fs::DirEntry| match entry.file_type() {
            Ok(kind) if kind.is_dir() => self.is_under(&entry.path()),
            _ => same_place(&self.0, &entry.path()),
        };
        fs::read_dir(folder).is_ok_and(|entries| entries.flatten().any(has_it))
    }

    /// Whether it is safetensors with `output` alone, whose header is short.
    fn is_earlier_output(&self) -> bool {
        let header = || {
            let mut file = fs::File::open(&self.0).ok()?;
            let mut length = [0; 8];
            file.read_exact(&mut length).ok()?;
            serde_json::from_reader(file.take(u64::from_le_bytes(length).min(1024))).ok()
        };
        header().is_some_and(|tensors: serde_json::Map<_, _>| tensors.keys().eq(["output"]))
    }

    fn partial(&self) -> Result<Partial> {
        Ok(Partial::new_in(self.0.parent().unwrap_or(&self.0))?)
    }

    /// Writes `output`, with the type and shape of the input.
    pub fn write(&self, like: &Input, bytes: &[u8]) -> Result<()> {
        memory::needed_for(self.0.display());
        let write = || -> Result<()> {
            let stored =
                FLOATS.iter().find(|row| row.1 == like.dtype).context("not a float type")?;
            let tensor = TensorView::new(stored.0, like.shape.clone(), bytes)?;
            let (partial, name) = (self.partial()?, "output.safetensors");
            let mut file = fs::File::create_new(partial.path().join(name))?;
            file.write_all(&safetensors::serialize([("output", tensor)], None)?)?;
            file.sync_all()?;
            Ok(partial.publish(|folder| fs::rename(folder.join(name), &self.0))?)
        };
        write().with_context(|| self.0.display().to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_batch_of_any_length_has_no_tokens() -> Result<()> {
        let states = TensorView::new(Dtype::BF16, vec![0, 1 << 40, 1 << 40, 16], &[])?;
        let file = safetensors::serialize([("hidden_states", states)], None)?;
        let needs = Needs { hidden: 16, token_ids: false, router_hidden: None };
        assert_eq!(Input::from_tensors(&SafeTensors::deserialize(&file)?, needs)?.tokens(), 0);
        Ok(())
    }
}
