// The kernels are compiled with the address sanitizer's instrumentation and without its runtime, so
// each of their loads and stores first calls one of the hooks at the end of this file.
#include "memory.h"

#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <vector>

#include "heap.h"
#include "instructions.h"
#include "symbols.h"
#include "wave.h"

// The linker defines these.
extern "C" char __start_lds[], __stop_lds[], __ehdr_start[], _edata[];

namespace model {
namespace {

enum Access { READ, WRITE };

// An access is stamped with the number of barriers that its wave had signalled. Another wave is
// ordered after it once that wave has passed one barrier more. So a race is found whichever of its
// two accesses happens to run first.
struct Stamp {
  static constexpr int NOBODY = -1, SEVERAL = -2;
  int32_t wave : 8 = NOBODY;
  uint32_t signals : 24 = 0;

  bool races_with(const Wave& other) const {
    return wave != NOBODY && wave != other.index && other.waits <= signals;
  }
};

struct LdsByte {
  uint32_t workgroup : 30 = 0;
  uint32_t declared : 1 = false;
  uint32_t in_flight : 1 = false;
  Stamp write, read;
};

// Finds the shared variables in this library's own symbol table.
std::vector<LdsByte> map_lds() {
  Dl_info self;
  dladdr(__start_lds, &self);
  std::ifstream file(self.dli_fname, std::ios::binary);
  const std::vector<char> image(std::istreambuf_iterator<char>(file), {});
  std::vector<LdsByte> bytes(__stop_lds - __start_lds);
  for_each_symbol(image.data(), [&](const char*, const Elf64_Sym& symbol) {
    const size_t offset = symbol.st_value - (__start_lds - __ehdr_start);
    if (offset >= bytes.size() || ELF64_ST_TYPE(symbol.st_info) != STT_OBJECT) return;
    for (size_t i = 0; i < symbol.st_size; ++i) bytes[offset + i].declared = true;
  });
  return bytes;
}

std::vector<LdsByte> lds = map_lds();

void check_lds(size_t offset, size_t bytes, Access access) {
  const Wave& wave = current_wave();
  const uint32_t workgroup = workgroup_serial();
  const Stamp now = {wave.index, wave.signals};
  for (size_t at = offset; at < offset + bytes; ++at) {
    if (at >= lds.size() || !lds[at].declared) fault("LDS access out of bounds");
    LdsByte& byte = lds[at];
    if (byte.workgroup != workgroup) {
      byte = {.workgroup = workgroup, .declared = true};
      // What a workgroup has not written is a NaN in every format.
      __start_lds[at] = char(0xFF);
    }
    if (byte.in_flight) fault("LDS accessed before its DMA was waited for");
    if (byte.write.races_with(wave)) fault("LDS race: no barrier since wave %d wrote", byte.write.wave);
    const bool unordered_read = byte.read.races_with(wave);
    if (access == WRITE && unordered_read) fault("LDS race: no barrier since another wave read");
    if (access == WRITE) byte.write = now;
    else if (!unordered_read) byte.read = now;
    else byte.read = {Stamp::SEVERAL, std::max<uint32_t>(byte.read.signals, now.signals)};
  }
}

void check(const void* pointer, size_t bytes, Access access) {
  const uintptr_t address = uintptr_t(pointer);
  if (is_private(address) || bytes == 0) return;
  if (pointer >= __start_lds && pointer < __stop_lds + 4096) {
    // The compiler may merge any accesses into `ds_*_2addr_b32`, which A0 silicon needs to be aligned.
    // Narrower ones are refused too, since it could merge those into words that are not.
    if ((address | bytes) % 4) fault("LDS access of %zu bytes at %#lx is not of aligned words", bytes, address);
    return check_lds(address - uintptr_t(__start_lds), bytes, access);
  }
  const bool constant = access == READ && pointer >= __ehdr_start && pointer < _edata;
  if (!constant) check_global(address, bytes);
}

}  // namespace

void check_global(uintptr_t address, size_t bytes) {
  if (!is_allocated(address, bytes)) fault("%zu bytes at %#lx are out of bounds", bytes, address);
}

char* lds_pointer(uint32_t address) { return __start_lds + address; }

void begin_lds_transfer(char* to, size_t bytes) {
  check_lds(to - __start_lds, bytes, WRITE);
  for (size_t i = 0; i < bytes; ++i) lds[to - __start_lds + i].in_flight = true;
}

void land_lds_transfer(char* to, const char* from, size_t bytes) {
  const Stamp now = {current_wave().index, current_wave().signals};
  for (LdsByte *byte = &lds[to - __start_lds], *end = byte + bytes; byte < end; ++byte) {
    byte->in_flight = false;
    byte->write = now;
  }
  from ? memcpy(to, from, bytes) : memset(to, 0, bytes);
}

}  // namespace model

using namespace model;

unsigned lds_address(const void* shared) { return static_cast<const char*>(shared) - __start_lds; }

extern "C" {

#define HOOKS(bytes)                                                            \
  void __asan_load##bytes##_noabort(void* at) { check(at, bytes, READ); }       \
  void __asan_store##bytes##_noabort(void* at) { check(at, bytes, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __asan_loadN_noabort(void* at, size_t bytes) { check(at, bytes, READ); }
void __asan_storeN_noabort(void* at, size_t bytes) { check(at, bytes, WRITE); }
void __asan_handle_no_return() {}

void* __asan_memmove(void* to, const void* from, size_t bytes) {
  check(from, bytes, READ);
  check(to, bytes, WRITE);
  return memmove(to, from, bytes);
}

void* __asan_memcpy(void* to, const void* from, size_t bytes) { return __asan_memmove(to, from, bytes); }

void* __asan_memset(void* to, int value, size_t bytes) {
  check(to, bytes, WRITE);
  return memset(to, value, bytes);
}

}  // extern "C"
