// Checks every access that a kernel makes: for bounds, and in LDS for races and alignment too.
#pragma once

#include <cstddef>
#include <cstdint>

namespace model {

void check_global(uintptr_t address, size_t bytes);

// The host address of an LDS address.
char* lds_pointer(uint32_t address);

// From the start of a DMA until it lands, nothing may touch its destination. To other waves it then
// counts as a write that this wave made as it landed. With no source, zeros land.
void begin_lds_transfer(char* to, size_t bytes);
void land_lds_transfer(char* to, const char* from, size_t bytes);

}  // namespace model
