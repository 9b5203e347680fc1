//! One safetensors file. Its header is read at once; data is mapped only while it is being copied,
//! so pages that have been used do not pile up in the process.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{InFile, problem};
use crate::Result;

/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// Opens a regular file (a pipe could block for ever) that is no Git LFS pointer. Returns its size.
pub(super) fn open_regular(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).in_file(path)?;
    if !metadata.is_file() {
        return Err(problem(path, "this is not a regular file"));
    }
    let mut start = Vec::new();
    let file = File::open(path).in_file(path)?;
    file.take(LFS_POINTER.len() as u64).read_to_end(&mut start).in_file(path)?;
    if start == LFS_POINTER {
        let bytes = metadata.len();
        let text = format!("this is a Git LFS pointer of {bytes} bytes; run `git lfs pull`");
        return Err(problem(path, text));
    }
    Ok((File::open(path).in_file(path)?, metadata.len()))
}

#[derive(Debug)]
pub(super) struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let (mut file, size) = open_regular(path)?;
        let truncated = |needed: u64| {
            problem(path, format!("the file is truncated: it has {size} bytes and needs {needed}"))
        };
        if size < LENGTH_BYTES {
            return Err(truncated(LENGTH_BYTES));
        }
        let mut length = [0; LENGTH_BYTES as usize];
        file.read_exact(&mut length).in_file(path)?;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES {
            let text = format!("this is not safetensors: it claims a header of {length} bytes");
            return Err(problem(path, text));
        }
        let data_start = LENGTH_BYTES + length;
        if size < data_start {
            return Err(truncated(data_start));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header).in_file(path)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| problem(path, format!("the header is invalid: {error}")))?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(truncated(needed));
        }
        if size > needed {
            let text = format!("the file has {size} bytes, but its header accounts for {needed}");
            return Err(problem(path, text));
        }
        Ok(Arc::new(Self { path: path.to_owned(), file, header, data_start }))
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn tensor(self: &Arc<Self>, name: &str) -> Result<StoredTensor> {
        let missing = || problem(&self.path, format!("tensor `{name}` is missing"));
        let info = self.header.info(name).ok_or_else(missing)?;
        Ok(StoredTensor {
            name: name.to_owned(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            bytes: info.data_offsets.1 - info.data_offsets.0,
            offset: self.data_start + info.data_offsets.0 as u64,
            file: Arc::clone(self),
        })
    }
}

/// A tensor that lies wholly within its file.
#[derive(Clone, Debug)]
pub(super) struct StoredTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
    offset: u64,
    file: Arc<TensorFile>,
}

impl StoredTensor {
    /// An error that completes the sentence "tensor `name` ...".
    pub fn problem(&self, text: impl std::fmt::Display) -> crate::Error {
        problem(&self.file.path, format!("tensor `{}` {text}", self.name))
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape == shape {
            return Ok(());
        }
        let found = &self.shape;
        Err(self.problem(format!("has shape {found:?}, but the config implies {shape:?}")))
    }

    pub fn expect_dtype(&self, allowed: &[Dtype]) -> Result<()> {
        if allowed.contains(&self.dtype) {
            return Ok(());
        }
        Err(self.problem(format!("has type {}, which is none of {allowed:?}", self.dtype)))
    }

    /// All of an I32 or I64 tensor.
    pub fn integers(&self) -> Result<Vec<i64>> {
        self.expect_dtype(&[Dtype::I64, Dtype::I32])?;
        let bytes = self.map(0..self.bytes)?;
        Ok(match self.dtype {
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it)).collect(),
            _ => bytes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).into()).collect(),
        })
    }

    /// Maps a range of its bytes.
    pub fn map(&self, bytes: Range<usize>) -> Result<Mmap> {
        let TensorFile { path, file, .. } = &*self.file;
        let (start, size) =
            (self.offset + bytes.start as u64, file.metadata().in_file(path)?.len());
        if size < start + bytes.len() as u64 {
            return Err(self.problem(format!("is gone: the file has shrunk to {size} bytes")));
        }
        // SAFETY: the range was just checked to be in the file, and the map is only copied from.
        // `Checkpoint::open` documents that the files must not change during a load.
        unsafe { MmapOptions::new().offset(start).len(bytes.len()).map(file) }.in_file(path)
    }
}
