// Device memory, which is host memory that the stand-in HIP library keeps a list of.
#pragma once

#include <cstddef>
#include <cstdint>

namespace model {

// Whether the bytes lie within one allocation.
bool is_allocated(uintptr_t address, size_t bytes);

}  // namespace model
