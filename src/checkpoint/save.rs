//! Writes one quantized layer as a checkpoint of its own. `docs/formats.md` defines the layout, which
//! every later release has to open.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::config::CONFIG_FILE;
use super::layout::{self, Expert};
use super::matrix::Matrix;
use super::model::FORMAT_VERSION;
use super::partial::Partial;
use super::router::FloatRows;
use super::shards::SINGLE_FILE;
use super::storage::{grid, scale_block};
use super::{InFile, StoredLayer, problem};
use crate::format::Fp8Scales;
use crate::ops::{MoeConfig, WeightFormat};
use crate::{Result, Stream};

impl StoredLayer {
    /// Writes the layer to `folder` as a checkpoint of its own, under the same index, with every
    /// expert in `format`. The stream's device does the quantizing. Loading the result gives the
    /// same bits as loading this layer in that [`format`](StoredLayer::format).
    ///
    /// `folder` must be new or empty, and its parent must exist. It never opens as half a
    /// checkpoint, and a failure leaves it as it was.
    pub fn save(
        &self,
        stream: &Stream,
        format: WeightFormat,
        folder: impl AsRef<Path>,
    ) -> Result<()> {
        let config = self.config_in(Some(format), stream.device())?;
        let folder = &std::path::absolute(&folder).in_file(folder.as_ref())?;
        // A folder that exists is kept: it may be a mount point, or someone's working directory.
        let exists = exists_empty(folder)?;
        let place = folder.parent().filter(|_| !exists).unwrap_or(folder);
        let partial = Partial::new_in(place).in_file(folder)?;

        let mut file = File::create(partial.path().join(CONFIG_FILE)).in_file(folder)?;
        writeln!(file, "{:#}", self.saved_config(&config)).in_file(folder)?;
        file.sync_all().in_file(folder)?;
        let file = File::create(partial.path().join(SINGLE_FILE)).in_file(folder)?;
        self.write_tensors(stream, &config, file, folder)?;
        let move_out = |from: &Path| match exists {
            true => move_files(from, folder),
            false => fs::rename(from, folder),
        };
        partial.publish(move_out).in_file(folder)
    }

    fn saved_config(&self, layer: &MoeConfig) -> Value {
        let mut root = Map::clone(&self.model.config.root);
        let forget_storage = |scope: &mut Map<String, Value>| {
            scope.retain(|key, _| key != "quantization_config" && key != "expert_dtype");
        };
        forget_storage(&mut root);
        root.get_mut("text_config").and_then(Value::as_object_mut).map(forget_storage);
        let mut scheme = match layer.format {
            // The encoder refuses these.
            WeightFormat::Bf16
            | WeightFormat::Fp8Row
            | WeightFormat::Nvfp4
            | WeightFormat::Int4 => json!({}),
            WeightFormat::Mxfp4 => json!({
                "quant_method": "quark",
                "global_quant_config": {"weight": {
                    "dtype": "fp4",
                    "qscheme": "per_group",
                    "ch_axis": -1,
                    "group_size": scale_block(layer.format)[1],
                    "is_dynamic": false,
                    "scale_format": "e8m0",
                }},
                "layer_quant_config": {},
                "exclude": ["*.mlp.gate"],
            }),
            WeightFormat::Fp8 | WeightFormat::Mxfp8 => json!({
                "quant_method": layer.format.to_string(),
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": scale_block(layer.format),
            }),
        };
        if layer.input_scales == Fp8Scales::PowerOfTwo {
            scheme["scale_fmt"] = "ue8m0".into();
        }
        root.insert("quantization_config".into(), scheme);
        root.insert(FORMAT_VERSION.0.into(), FORMAT_VERSION.1.into());
        root.into()
    }

    /// `shown` is the path that errors name.
    fn write_tensors(
        &self,
        stream: &Stream,
        config: &MoeConfig,
        file: File,
        shown: &Path,
    ) -> Result<()> {
        let mut contents = Contents {
            prefix: layout::block_prefix(self.index),
            projections: self.model.family.projections(),
            ..Contents::default()
        };
        contents.rows(layout::ROUTER[0], &self.router);
        self.shared_gate.iter().for_each(|gate| contents.rows(layout::SHARED_GATE, gate));
        contents.bias(layout::LOGIT_BIAS[0], &self.logit_bias);
        contents.bias(layout::CORRECTION_BIAS[0], &self.correction_bias);
        if let Some(ids) = self.token_table.as_ref().map(|table| table.as_slice()) {
            let shape = [ids.len() / config.top_k, config.top_k];
            contents.small(layout::TOKEN_TABLE, Dtype::I32, &shape, bytemuck::cast_slice(ids));
        }
        for (index, expert) in self.experts.iter().enumerate() {
            contents.expert(&format!("experts.{index}"), expert, config.format);
        }
        if let Some(expert) = &self.shared {
            contents.expert(layout::SHARED[0], expert, config.format);
        }

        let mut writer = Writer::start(file, contents.tensors).in_file(shown)?;
        for (name, bytes) in contents.small {
            writer.append(&name, bytes).in_file(shown)?;
        }
        let mut encoder = self.encoder(stream, self.experts.iter().chain(&self.shared));
        for Quantized { codes, scales, matrix } in contents.quantized {
            encoder.encode(matrix, config.format, |band| {
                writer.append(&codes, &stream.download_bytes(band.codes.view())?).in_file(shown)?;
                writer.append(&scales, &stream.download_bytes(band.scales.view())?).in_file(shown)
            })?;
        }
        writer.file.sync_all().in_file(shown)
    }
}

/// False for a new folder, and an error for one that holds anything.
fn exists_empty(folder: &Path) -> Result<bool> {
    match fs::read_dir(folder).and_then(|mut entries| entries.next().transpose()) {
        Ok(None) => Ok(true),
        // Named, since what a killed save leaves is hidden.
        Ok(Some(entry)) => {
            let name = entry.file_name();
            Err(problem(folder, format!("the folder is not empty: it holds {name:?}")))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(problem(folder, error)),
    }
}

/// The config goes last, since the folder does not open without it.
fn move_files(from: &Path, to: &Path) -> io::Result<()> {
    let place = |name| match to.join(name).exists() {
        true => Err(io::Error::other(format!("{name} appeared during the save"))),
        false => fs::rename(from.join(name), to.join(name)),
    };
    place(SINGLE_FILE)?;
    place(CONFIG_FILE).inspect_err(|_| drop(fs::remove_file(to.join(SINGLE_FILE))))
}

struct Entry {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

/// A matrix, and the names of its two tensors.
struct Quantized<'a> {
    codes: String,
    scales: String,
    matrix: &'a Matrix,
}

/// The tensors to write, and where their data comes from.
#[derive(Default)]
struct Contents<'a> {
    prefix: String,
    projections: Range<usize>,
    tensors: Vec<Entry>,
    small: Vec<(String, &'a [u8])>,
    quantized: Vec<Quantized<'a>>,
}

impl<'a> Contents<'a> {
    /// Returns the full name.
    fn declare(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> String {
        let name = format!("{}{name}", self.prefix);
        self.tensors.push(Entry { name: name.clone(), dtype, shape: shape.to_vec() });
        name
    }

    fn small(&mut self, name: &str, dtype: Dtype, shape: &[usize], bytes: &'a [u8]) {
        let name = self.declare(name, dtype, shape);
        self.small.push((name, bytes));
    }

    fn rows(&mut self, name: &str, rows: &'a FloatRows) {
        self.small(name, rows.dtype, &rows.shape, &rows.bytes);
    }

    fn bias(&mut self, name: &str, bias: &'a Option<Vec<f32>>) {
        if let Some(bias) = bias {
            self.small(name, Dtype::F32, &[bias.len()], bytemuck::cast_slice(bias));
        }
    }

    fn expert(&mut self, name: &str, expert: &'a Expert, format: WeightFormat) {
        let (code_type, scale_name, scale_type) = match format {
            WeightFormat::Fp8 => (Dtype::F8_E4M3, "weight_scale_inv", Dtype::F32),
            WeightFormat::Mxfp8 => (Dtype::F8_E4M3, "weight_scale_inv", Dtype::U8),
            WeightFormat::Mxfp4
            | WeightFormat::Bf16
            | WeightFormat::Fp8Row
            | WeightFormat::Nvfp4
            | WeightFormat::Int4 => (Dtype::U8, "weight_scale", Dtype::U8),
        };
        for (module, projection) in
            self.projections.clone().map(|at| (layout::PROJECTIONS[at], &expert[at]))
        {
            let matrix = &projection.weight;
            let extent @ [rows, columns] = matrix.extent();
            let code_shape = [rows, format.codes().bytes(columns)];
            let codes = self.declare(&format!("{name}.{module}.weight"), code_type, &code_shape);
            let scales = format!("{name}.{module}.{scale_name}");
            let scales = self.declare(&scales, scale_type, &grid(extent, scale_block(format)));
            self.quantized.push(Quantized { codes, scales, matrix });
            self.bias(&format!("{name}.{module}.bias"), &projection.bias);
        }
    }
}

/// Writes safetensors piece by piece. The crate's own writer wants each tensor whole and in its own
/// order, which would mean holding the layer in memory or quantizing it twice.
struct Writer {
    file: File,
    /// Where the next bytes of each tensor go.
    positions: HashMap<String, u64>,
}

impl Writer {
    fn start(mut file: File, mut tensors: Vec<Entry>) -> io::Result<Self> {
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

    fn append(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let position = self.positions.get_mut(name).expect("every tensor was declared");
        self.file.seek(SeekFrom::Start(*position))?;
        *position += bytes.len() as u64;
        self.file.write_all(bytes)
    }
}
