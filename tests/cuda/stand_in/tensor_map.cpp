// The limits of a tiled tensor map.
#include <cstring>

#include "driver.h"

namespace {

size_t bytes_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return 4;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return 8;
    default: throw Refusal{CUDA_ERROR_INVALID_VALUE, "the stand-in must know the type"};
  }
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return fallible_call(__func__, [&] {
    require(current_context()->capability >= 90, "TMA needs compute capability 9.0");
    const bool known = interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE &&
                       swizzle <= CU_TENSOR_MAP_SWIZZLE_128B;
    require(known, "the stand-in must know the mode");
    require(uintptr_t(map) % 64 == 0, "the map must be aligned to 64 bytes");
    require(uintptr_t(address) % 16 == 0, "the tensor must be aligned to 16 bytes");
    require(rank >= 1 && rank <= 5, "the rank must be in 1..=5");
    const size_t width = bytes_of(type);
    size_t extent = width;
    for (cuuint32_t axis = 0; axis < rank; ++axis) {
      const size_t stride = axis == 0 ? width : strides[axis - 1];
      require(sizes[axis] >= 1 && sizes[axis] <= size_t(1) << 32, "each size must be in 1..=2^32");
      require(axis == 0 || (stride % 16 == 0 && stride < size_t(1) << 40), "each stride must be a multiple of 16 below 2^40");
      require(box[axis] >= 1 && box[axis] <= 256, "each side of the box must be in 1..=256");
      require(steps[axis] >= 1 && steps[axis] <= 8, "each step must be in 1..=8");
      extent += (sizes[axis] - 1) * stride;
    }
    const size_t row_bytes = box[0] * width;
    require(row_bytes % 16 == 0, "a row of the box must be a multiple of 16 bytes");
    require(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= 16u << swizzle, "a row of the box must fit the swizzle");
    // No driver checks this, but it is all that keeps TMA in bounds.
    require_device_memory(CUdeviceptr(address), extent);
    std::memset(map, 0xAB, sizeof *map);
  });
}
