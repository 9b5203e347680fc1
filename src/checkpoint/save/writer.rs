//! One safetensors file, written in any order.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

use safetensors::Dtype;
use serde_json::json;

pub(super) struct Entry {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

/// Writes safetensors piece by piece. The crate's own writer wants each tensor whole and in its own
/// order, which would mean holding the layer in memory or quantizing it twice.
pub(super) struct Writer {
    file: File,
    /// Where the next bytes of each tensor go.
    positions: HashMap<String, u64>,
}

impl Writer {
    pub fn start(mut file: File, mut tensors: Vec<Entry>) -> io::Result<Self> {
        // The widest types first, so that every tensor is aligned.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bitsize()));
        let (mut header, mut positions) =
            (json!({"__metadata__": {"format": "pt"}}), HashMap::new());
        let mut start = 0;
        for Entry { name, dtype, shape } in tensors {
            let end = start + (shape.iter().product::<usize>() * dtype.bitsize() / 8) as u64;
            header[&name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
            positions.insert(name, start);
            start = end;
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        let data_start = file.stream_position()?;
        positions.values_mut().for_each(|position| *position += data_start);
        Ok(Self { file, positions })
    }

    pub fn append(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let position = self.positions.get_mut(name).expect("every tensor was declared");
        self.file.seek(SeekFrom::Start(*position))?;
        *position += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    pub fn finish(self) -> io::Result<()> {
        self.file.sync_all()
    }
}
