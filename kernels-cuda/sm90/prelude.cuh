// What every Hopper kernel starts from: what all NVIDIA kernels have, and TMA and WGMMA.
#pragma once

#include "common/prelude.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
