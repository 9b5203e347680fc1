//! The weights of a router or of a shared expert's gate, which are small and stay in floats.

use safetensors::Dtype;

use super::file::StoredTensor;
use super::matrix::{Codes, Matrix, read_floats};
use crate::{Frozen, Result, Stream};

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

    pub fn upload(&self, stream: &Stream) -> Result<Frozen> {
        let dtype = Codes::Float(self.dtype).dtype();
        stream.freeze(stream.upload_bytes(&self.bytes, dtype, &self.shape)?)
    }
}
