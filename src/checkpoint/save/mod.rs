//! Writes one quantized layer as a checkpoint of its own. `docs/formats.md` defines the layout, which
//! every later release has to open.

mod scheme;
mod writer;

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Map, Value};

use self::scheme::quantization_config;
use self::writer::{Entry, Writer};
use super::config::CONFIG_FILE;
use super::encode::Band;
use super::floats::stored_type;
use super::int4::{self, Packing};
use super::layer::target;
use super::layout::{self, Expert};
use super::matrix::Matrix;
use super::model::FORMAT_VERSION;
use super::partial::Partial;
use super::router::FloatRows;
use super::shards::SINGLE_FILE;
use super::storage::{grid, is_weight_only};
use super::target::Target;
use super::{InFile, StoredLayer, problem};
use crate::format::Fp8Scales;
use crate::ops::{MoeConfig, WeightFormat};
use crate::{DType, Result, Stream};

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
        let target = target(format, self.experts.iter().chain(&self.shared));
        let folder = &std::path::absolute(&folder).in_file(folder.as_ref())?;
        // A folder that exists is kept: it may be a mount point, or someone's working directory.
        let exists = exists_empty(folder)?;
        let place = folder.parent().filter(|_| !exists).unwrap_or(folder);
        let partial = Partial::new_in(place).in_file(folder)?;

        let mut file = File::create(partial.path().join(CONFIG_FILE)).in_file(folder)?;
        writeln!(file, "{:#}", self.saved_config(&config, target)).in_file(folder)?;
        file.sync_all().in_file(folder)?;
        let file = File::create(partial.path().join(SINGLE_FILE)).in_file(folder)?;
        self.write_tensors(stream, &config, target, file, folder)?;
        let move_out = |from: &Path| match exists {
            true => move_files(from, folder),
            false => fs::rename(from, folder),
        };
        partial.publish(move_out).in_file(folder)
    }

    fn saved_config(&self, layer: &MoeConfig, target: Target) -> Value {
        let mut root = Map::clone(&self.model.config.root);
        let forget_storage = |scope: &mut Map<String, Value>| {
            scope.retain(|key, _| key != "quantization_config" && key != "expert_dtype");
        };
        forget_storage(&mut root);
        root.get_mut("text_config").and_then(Value::as_object_mut).map(forget_storage);
        if let Some(mut scheme) = quantization_config(target) {
            if layer.input_scales == Fp8Scales::PowerOfTwo {
                scheme["scale_fmt"] = "ue8m0".into();
            }
            root.insert("quantization_config".into(), scheme);
        }
        // What the first version could hold is still marked so, for releases that know no other.
        let version = if is_weight_only(target.format) { FORMAT_VERSION.1 } else { 1 };
        root.insert(FORMAT_VERSION.0.into(), version.into());
        root.into()
    }

    /// `shown` is the path that errors name.
    fn write_tensors(
        &self,
        stream: &Stream,
        config: &MoeConfig,
        target: Target,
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
        if let Some(scales) = &self.router_scales {
            contents.vector(layout::ROUTER_SCALES[0], &scales.inputs);
            contents.vector(layout::ROUTER_SCALES[1], &scales.experts);
        }
        contents.bias(layout::LOGIT_BIAS[0], &self.logit_bias);
        contents.bias(layout::CORRECTION_BIAS[0], &self.correction_bias);
        if let Some(ids) = self.token_table.as_ref().map(|table| table.as_slice()) {
            let shape = [ids.len() / config.top_k, config.top_k];
            contents.small(layout::TOKEN_TABLE, Dtype::I32, &shape, bytemuck::cast_slice(ids));
        }
        for (index, expert) in self.experts.iter().enumerate() {
            contents.expert(&format!("experts.{index}"), expert, target);
        }
        if let Some(expert) = &self.shared {
            contents.expert(layout::SHARED[0], expert, target);
        }

        let mut writer = Writer::start(file, contents.tensors).in_file(shown)?;
        for (name, bytes) in contents.small {
            writer.append(&name, bytes).in_file(shown)?;
        }
        let mut encoder = self.encoder(stream, self.experts.iter().chain(&self.shared));
        for Quantized { names, matrix } in contents.quantized {
            let mut write = |name: &Option<String>, bytes: &[u8]| {
                name.iter().try_for_each(|name| writer.append(name, bytes)).in_file(shown)
            };
            let [codes, scales, zero_points, tensor_scale, shape] = &names;
            let factor = encoder.encode(matrix, target, |band| {
                let mut parts =
                    [codes, scales, zero_points].into_iter().zip(download(stream, band)?);
                parts.try_for_each(|(name, bytes)| write(name, &bytes))
            })?;
            write(tensor_scale, &factor.to_le_bytes())?;
            write(shape, bytemuck::cast_slice(&matrix.extent().map(|size| size as i64)))?;
        }
        writer.finish().in_file(shown)
    }
}

/// The bytes of a band's codes, scales and zero points, as they are written.
fn download(stream: &Stream, band: Band) -> Result<[Vec<u8>; 3]> {
    let mut codes = stream.download_bytes(band.codes.view())?;
    if band.codes.dtype() == DType::I4 {
        int4::flip_signs(&mut codes);
    }
    let scales = band.scales.map(|scales| stream.download_bytes(scales.view())).transpose()?;
    let zero_points = band.zero_points.map(|it| {
        stream.download_bytes(it.view()).map(|all| int4::pack_zero_points(&all, it.shape()[1]))
    });
    Ok([codes, scales.unwrap_or_default(), zero_points.transpose()?.unwrap_or_default()])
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

/// A matrix, and the names of whichever it has of codes, scales, zero points, a tensor scale and a shape.
struct Quantized<'a> {
    names: [Option<String>; 5],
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

    fn vector(&mut self, name: &str, values: &'a [f32]) {
        self.small(name, Dtype::F32, &[values.len()], bytemuck::cast_slice(values));
    }

    fn bias(&mut self, name: &str, bias: &'a Option<Vec<f32>>) {
        bias.iter().for_each(|bias| self.vector(name, bias));
    }

    fn expert(&mut self, name: &str, expert: &'a Expert, target: Target) {
        for at in self.projections.clone() {
            let (module, projection) = (format!("{name}.{}", layout::PROJECTIONS[at]), &expert[at]);
            self.matrix(&module, &projection.weight, target);
            self.bias(&format!("{module}.bias"), &projection.bias);
        }
    }

    fn matrix(&mut self, module: &str, matrix: &'a Matrix, target: Target) {
        let (extent @ [rows, columns], format) = (matrix.extent(), target.format);
        let mut declare = |name: &str, dtype, shape: &[usize]| {
            self.declare(&format!("{module}.weight{name}"), dtype, shape)
        };
        let is_int4 = format == WeightFormat::Int4;
        let codes = match format.codes() {
            DType::I4 => declare("_packed", Dtype::I32, &Packing::Rows.code_shape(extent)),
            DType::E2M1 => declare("", Dtype::U8, &[rows, columns / 2]),
            codes => declare("", stored_type(codes), &extent),
        };
        let inverse = matches!(format, WeightFormat::Fp8 | WeightFormat::Mxfp8);
        let scale_name = if inverse { "_scale_inv" } else { "_scale" };
        let names = [
            Some(codes),
            target
                .scales
                .map(|it| declare(scale_name, stored_type(it.dtype), &grid(extent, it.block))),
            target.scales.filter(|it| it.zero_points).map(|it| {
                let shape = Packing::Rows.zero_point_shape(grid(extent, it.block));
                declare("_zero_point", Dtype::I32, &shape)
            }),
            target.has_tensor_scale().then(|| declare("_scale_2", Dtype::F32, &[])),
            is_int4.then(|| declare("_shape", Dtype::I64, &[2])),
        ];
        self.quantized.push(Quantized { names, matrix });
    }
}
