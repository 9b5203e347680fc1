//! The weights of a router or of a shared expert's gate, which are small and stay in floats.

use safetensors::Dtype;

use super::file::StoredTensor;
use super::floats::{dtype_of, read_floats, to_floats};
use super::matrix::Matrix;
use crate::ops::RouterWeights;
use crate::{Frozen, Result, Stream};

/// The router of a block that gives it another input than its experts, as Gemma 4 and models with
/// latent experts do. Run it as a [`Router`](crate::ops::Router), with the layer's
/// [`routing`](field@crate::ops::MoeConfig::routing), and pass the ids and weights to the layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SeparateRouter {
    /// The width of its input.
    pub hidden: usize,
    /// In Gemma 4 they include the router's `scale` and its root of the width, so its input is the
    /// plain RMS norm of the residual stream.
    pub weights: RouterWeights,
    /// FP32 `[experts]`, in Gemma 4. Multiply each routing weight by that of its expert.
    pub expert_scales: Option<Frozen>,
}

/// Gemma 4's factors.
pub(super) struct RouterScales {
    /// For each column of the router's weights, besides the reciprocal root of their number.
    pub inputs: Vec<f32>,
    pub experts: Vec<f32>,
}

/// A matrix of finite floats, on the host.
pub(super) struct FloatRows {
    pub dtype: Dtype,
    pub shape: [usize; 2],
    pub bytes: Vec<u8>,
}

impl FloatRows {
    pub fn read(tensor: &StoredTensor, shape: [usize; 2]) -> Result<Self> {
        read_floats(tensor, &shape)?;
        Ok(Self { dtype: tensor.dtype, shape, bytes: tensor.map(0..tensor.bytes)?.to_vec() })
    }

    pub fn dequantized(matrix: &Matrix) -> Result<Self> {
        let bytes = bytemuck::cast_slice(&matrix.values()?).to_vec();
        Ok(Self { dtype: Dtype::F32, shape: matrix.extent(), bytes })
    }

    /// The rows that give the same logits for inputs which have not been scaled.
    pub fn including(&self, scales: &RouterScales) -> Self {
        let root = (self.shape[1] as f64).sqrt();
        let pairs =
            to_floats(self.dtype, &self.bytes).into_iter().zip(scales.inputs.iter().cycle());
        let values =
            pairs.map(|(value, &scale)| (f64::from(value) * f64::from(scale) / root) as f32);
        Self { dtype: Dtype::F32, bytes: values.flat_map(f32::to_le_bytes).collect(), ..*self }
    }

    pub fn upload(&self, stream: &Stream) -> Result<Frozen> {
        stream.freeze(stream.upload_bytes(&self.bytes, dtype_of(self.dtype), &self.shape)?)
    }
}
