//! The parameters of NVIDIA's kernels. Each file becomes the header `params/nv/<file>.h`. The
//! build script compiles this folder too.

use super::{ChoiceParams, Formula, GroupTable, Integers, Matrices, MxPlane, Tiling};

param_files!(decode, gemm, layer, router);
