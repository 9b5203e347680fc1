//! The parameters of the Hopper kernels. Each file becomes the header `sm90/params/<file>.h`. The
//! build script compiles this folder too.

use super::{ChoiceParams, GroupTable, Integers, Matrices, MxPlane, Tiling};

param_files!(decode, gemm, layer, router);
