// What the stand-in HIP library needs of whatever runs its kernels. Calls never overlap.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace model {

extern const char* const DEVICE_NAME;

struct Grid {
  uint32_t workgroups, threads, cluster;
};

// Null if there is no such kernel.
const void* find_kernel(const void* code_object, const char* symbol);

// Runs a kernel to its end. Returns what went wrong, or nothing.
std::string run_kernel(const void* kernel, const Grid& grid, std::string_view arguments);

}  // namespace model
