//! Finds how the matrices of one module are stored, from the names, types and shapes of its tensors.
//! Each part has several spellings, and any publisher may use any of them.

use safetensors::Dtype;

use super::file::StoredTensor;
use super::floats::{EXPONENTS, FLOATS, dtype_of};
use super::int4::Packing;
use super::quantization::Declared;
use super::shards::Block;
use super::storage::{MX_RUN, NVFP4_RUN, TILE, check_int4_group, grid};
use crate::format::MX_BLOCK;
use crate::{DType, Error, Result};

/// Two E2M1 codes to a byte. `F4` counts the codes in its shape, and the others the bytes.
const PACKED: [Dtype; 3] = [Dtype::U8, Dtype::I8, Dtype::F4];

/// What follows a module's name. A stack without a `.weight` has `_` for the `.` of any of them.
const VALUES: [&str; 4] = [".weight", ".weight_packed", ".qweight", ".blocks"];
const SCALES: [&str; 5] = [".weight_scale_inv", ".weight_scale", ".scale", ".scales", ".scale_inv"];
/// ModelOpt multiplies by the first, and compressed-tensors divides by the second.
const TENSOR_SCALE: [&str; 2] = [".weight_scale_2", ".weight_global_scale"];
const ZERO_POINTS: [&str; 2] = [".weight_zero_point", ".qzeros"];
const GROUP_INDICES: [&str; 2] = [".weight_g_idx", ".g_idx"];
const SHAPE: [&str; 1] = [".weight_shape"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Codes {
    Float(Dtype),
    E4M3,
    E2M1,
    Int4(Packing),
}

impl Codes {
    fn of(tensor: &StoredTensor, declared: &Declared) -> Result<Self> {
        let is_named_packed = ["packed", "qweight"].iter().any(|it| tensor.name.ends_with(it));
        if tensor.dtype == Dtype::I32 && is_named_packed {
            let packing = declared.packing.filter(|_| tensor.name.ends_with("qweight"));
            return match packing.or(tensor.name.ends_with("packed").then_some(Packing::Rows)) {
                Some(packing) => Ok(Self::Int4(packing)),
                None => Err(tensor.problem("needs a `quant_method` of \"awq\" or \"gptq\"")),
            };
        }
        tensor.expect_dtype(&[&FLOATS[..], &[Dtype::F8_E4M3], &PACKED].concat())?;
        Ok(match tensor.dtype {
            Dtype::F8_E4M3 => Self::E4M3,
            dtype if PACKED.contains(&dtype) => Self::E2M1,
            dtype => Self::Float(dtype),
        })
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Float(dtype) => dtype_of(dtype),
            Self::E4M3 => DType::E4M3,
            Self::E2M1 => DType::E2M1,
            Self::Int4(_) => DType::I4,
        }
    }
}

/// A tensor of matrices, and its companions. All their types and shapes have been checked.
#[derive(Clone, Debug)]
pub(super) struct Stack {
    pub values: StoredTensor,
    pub codes: Codes,
    /// The scales, and the rows and columns that each one covers.
    pub scales: Option<(StoredTensor, [usize; 2])>,
    /// NVFP4's factor for each matrix or for all, and whether it divides.
    pub tensor_scales: Option<(StoredTensor, bool)>,
    pub zero_points: Option<StoredTensor>,
    /// Rows (outputs) and columns (inputs) of each matrix.
    pub extent: [usize; 2],
    /// Whether the values, and the scales too, are stored as inputs by outputs.
    pub transposed: bool,
}

/// A module to be found in a block.
pub(super) struct Module<'a, 'b> {
    pub block: &'a mut Block<'b>,
    /// That of its values if they are floats: it ends with `.weight`, unless it is a bare stack's.
    pub name: &'a str,
    /// The shape of the axes before the matrix.
    pub leading: &'a [usize],
    pub extent: [usize; 2],
    pub declared: &'a Declared,
}

impl Module<'_, '_> {
    /// `transposed` is what the block's layout says. INT4's packings have their own way.
    pub fn find(mut self, transposed: bool) -> Result<Stack> {
        let values = self.take(&VALUES)?;
        let codes = Codes::of(&values, self.declared)?;
        let transposed = match codes {
            Codes::Int4(packing) => packing.is_transposed(),
            _ => transposed && values.dtype != Dtype::F4,
        };
        let (extent, scales, tensor_scales, zero_points) = (self.extent, None, None, None);
        let mut stack =
            Stack { values, codes, scales, tensor_scales, zero_points, extent, transposed };
        if let Codes::Float(_) = codes {
            self.expect_matrices(&stack.values, &oriented(extent, transposed))?;
            return Ok(stack);
        }
        let scales = self.take(&SCALES)?;
        let blocks = match codes {
            Codes::E2M1 => self.check_fp4(&mut stack, &scales)?,
            Codes::Int4(packing) => self.check_int4(&stack.values, &scales, packing)?,
            Codes::E4M3 | Codes::Float(_) => {
                scales.expect_dtype(&[&FLOATS[..], &EXPONENTS].concat())?;
                self.expect_matrices(&stack.values, &oriented(extent, transposed))?;
                let usual = || vec![TILE, MX_RUN, [1, extent[1]], extent];
                self.declared.block.map_or_else(usual, |block| vec![block])
            }
        };
        let block = self.block_of(&scales, &blocks, transposed)?;
        if let Codes::Int4(packing) = codes {
            stack.zero_points = self.int4_companions(&scales, block, packing)?;
        }
        Ok(Stack { scales: Some((scales, block)), ..stack })
    }

    /// Returns the blocks that the scales may cover, as [`Module::check_int4`] does.
    fn check_fp4(&mut self, stack: &mut Stack, scales: &StoredTensor) -> Result<Vec<[usize; 2]>> {
        let (values, [rows, columns]) = (&stack.values, self.extent);
        if FLOATS.contains(&scales.dtype) {
            return Err(unsupported(scales, "INT8, or 4-bit codes in bytes under float scales"));
        }
        scales.expect_dtype(&[&EXPONENTS[..], &[Dtype::F8_E4M3]].concat())?;
        expect_whole_runs(values, columns)?;
        let per_item = if values.dtype == Dtype::F4 { 1 } else { 2 };
        // gpt-oss gives each run of 32 an axis of its own.
        match values.shape.len() == self.leading.len() + 3 && !stack.transposed {
            true => self.expect_matrices(values, &[rows, columns / MX_BLOCK, MX_BLOCK / per_item]),
            false => self
                .expect_matrices(values, &oriented([rows, columns / per_item], stack.transposed)),
        }?;
        if scales.dtype != Dtype::F8_E4M3 {
            return Ok(vec![MX_RUN]);
        }
        let factors = self.take(&TENSOR_SCALE)?;
        factors.expect_dtype(&FLOATS)?;
        if !squeezed(&factors.shape).is_empty() && squeezed(&factors.shape) != self.leading {
            factors.expect_shape(self.leading)?;
        }
        let divides = factors.name.ends_with(&TENSOR_SCALE[1][1..]);
        stack.tensor_scales = Some((factors, divides));
        Ok(vec![NVFP4_RUN])
    }

    fn check_int4(
        &self,
        values: &StoredTensor,
        scales: &StoredTensor,
        packing: Packing,
    ) -> Result<Vec<[usize; 2]>> {
        let [rows, columns] = self.extent;
        expect_whole_runs(values, columns)?;
        expect_whole_runs(values, rows)?;
        let shape = packing.code_shape(self.extent);
        let words = self.leading.iter().chain(&shape).product::<usize>();
        if values.bytes == 2 * 4 * words {
            return Err(
                values.problem("has 8 bits for each weight, and moekit does not support INT8")
            );
        }
        self.expect_matrices(values, &shape)?;
        scales.expect_dtype(&FLOATS)?;
        let usual = || (4..=20).map(|power| 1 << power).collect();
        let groups = Some(self.declared.groups.clone()).filter(|it| !it.is_empty());
        Ok(groups.unwrap_or_else(usual).into_iter().map(|it| [1, it.min(columns)]).collect())
    }

    /// Checks what may accompany INT4, and returns its zero points.
    fn int4_companions(
        &mut self,
        scales: &StoredTensor,
        block @ [_, group]: [usize; 2],
        packing: Packing,
    ) -> Result<Option<StoredTensor>> {
        let extent @ [_, columns] = self.extent;
        check_int4_group(group, columns).map_err(|text| scales.problem(format!("has {text}")))?;
        if let Some(shape) = self.optional(&SHAPE, false)? {
            let (found, needed) = (shape.integers()?, [self.leading, &extent].concat());
            if !found.iter().copied().eq(needed.iter().map(|&size| size as i64)) {
                return Err(
                    shape.problem(format!("is {found:?}, but the config implies {needed:?}"))
                );
            }
        }
        if let Some(indices) = self.optional(&GROUP_INDICES, self.declared.act_order)? {
            self.expect_matrices(&indices, &[columns])?;
            let in_order = (0..columns).cycle().map(|column| (column / group) as i64);
            if indices.integers()?.into_iter().zip(in_order).any(|(found, needed)| found != needed)
            {
                let text = "scatters each group's columns, and moekit does not support act-order";
                return Err(indices.problem(text));
            }
        }
        let zero_points =
            self.optional(&ZERO_POINTS, packing.is_transposed() || self.declared.asymmetric)?;
        if let Some(zero_points) = &zero_points {
            zero_points.expect_dtype(&[Dtype::I32])?;
            self.expect_matrices(zero_points, &packing.zero_point_shape(grid(extent, block)))?;
        }
        Ok(zero_points)
    }

    /// The first of `blocks` whose grid has the shape of the scales.
    fn block_of(
        &self,
        scales: &StoredTensor,
        blocks: &[[usize; 2]],
        transposed: bool,
    ) -> Result<[usize; 2]> {
        let Self { leading, extent, .. } = *self;
        let shape_for =
            |&block: &[usize; 2]| [leading, &oriented(grid(extent, block), transposed)].concat();
        let fits = |block: &&[usize; 2]| shape_for(block) == scales.shape;
        let nearly = |block: &&[usize; 2]| squeezed(&shape_for(block)) == squeezed(&scales.shape);
        // A whole stack may have one scale.
        let single = blocks.iter().find(|&&block| block == extent && scales.shape.is_empty());
        blocks.iter().find(fits).or(blocks.iter().find(nearly)).or(single).copied().ok_or_else(
            || {
                let (found, block, needed) = (&scales.shape, blocks[0], shape_for(&blocks[0]));
                scales.problem(format!(
                "has shape {found:?}, but a {extent:?} matrix in {block:?} blocks needs {needed:?}"
            ))
            },
        )
    }

    fn expect_matrices(&self, tensor: &StoredTensor, shape: &[usize]) -> Result<()> {
        tensor.expect_shape(&[self.leading, shape].concat())
    }

    fn spellings(&self, endings: &[&str]) -> Vec<String> {
        let spell = |&ending: &&str| match self.name.strip_suffix(VALUES[0]) {
            Some(module) => format!("{module}{ending}"),
            None if ending == VALUES[0] => self.name.to_owned(),
            None => format!("{}_{}", self.name, &ending[1..]),
        };
        endings.iter().map(spell).collect()
    }

    fn take(&mut self, endings: &[&str]) -> Result<StoredTensor> {
        self.block.take(&self.spellings(endings))
    }

    /// It is an error if it is `promised` and absent.
    fn optional(&mut self, endings: &[&str], promised: bool) -> Result<Option<StoredTensor>> {
        let present = self.spellings(endings).iter().any(|name| self.block.has(name));
        (present || promised).then(|| self.take(endings)).transpose()
    }

    /// Whether the block has this module's values, in any format.
    pub fn exists(&self) -> bool {
        self.spellings(&VALUES).iter().any(|name| self.block.has(name))
    }
}

fn unsupported(tensor: &StoredTensor, format: &str) -> Error {
    tensor.problem(format!("has type {}, and moekit does not support {format}", tensor.dtype))
}

fn expect_whole_runs(values: &StoredTensor, width: usize) -> Result<()> {
    let text = || format!("holds 4-bit codes, but its width of {width} is no multiple of 32");
    if width.is_multiple_of(MX_BLOCK) { Ok(()) } else { Err(values.problem(text())) }
}

fn oriented([rows, columns]: [usize; 2], transposed: bool) -> [usize; 2] {
    if transposed { [columns, rows] } else { [rows, columns] }
}

fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}
