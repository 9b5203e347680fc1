// Allocations, copies and fills. Pages that are only ever zeroed take no memory, so a test can fill
// the whole device.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "driver.h"

namespace {

struct Allocation {
  size_t bytes;
  CUcontext context;
  // Where it was allocated, and each stream's last use of it.
  Clock start, uses;
};

std::map<CUdeviceptr, Allocation> allocations;

void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

Allocation& allocation_of(CUdeviceptr address, size_t bytes) {
  auto found = allocations.upper_bound(address);
  const bool inside = found != allocations.begin() && (--found, address + bytes <= found->first + found->second.bytes);
  require(inside, "the bytes must lie in one allocation");
  require(found->second.context == current_context(), "the memory must be of the current context");
  return found->second;
}

void* use(CUstream_st& stream, CUdeviceptr address, size_t bytes) {
  Allocation& allocation = allocation_of(address, bytes);
  require(follows(&stream, allocation.start), "a use must be ordered after the allocation");
  allocation.uses[&stream] = tick(stream);
  return host(address);
}

// With no stream, these two act at once.
CUdeviceptr allocate(CUstream_st* stream, size_t bytes) {
  CUctx_st& device = *current_context();
  require(bytes > 0, "the size must not be 0");
  if (bytes > device.memory_bytes - device.allocated_bytes) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, "the host must have the address space");
  device.allocated_bytes += bytes;
  const Clock start = stream ? Clock{{stream, tick(*stream)}} : Clock{};
  return allocations.emplace(CUdeviceptr(pages), Allocation{bytes, &device, start, start}).first->first;
}

void release(const CUstream_st* stream, CUdeviceptr address) {
  require(allocations.contains(address), "the address must be that of an allocation");
  const Allocation& allocation = allocation_of(address, 0);
  require(follows(stream, allocation.uses), "a free must be ordered after every use");
  allocation.context->allocated_bytes -= allocation.bytes;
  munmap(host(address), allocation.bytes);
  allocations.erase(address);
}

CUstream_st* pool_stream_of(CUstream handle) {
  require(current_context()->has_pools, "the device must have memory pools", CUDA_ERROR_NOT_SUPPORTED);
  // Captured, the memory would belong to the graph.
  return &idle_stream_of(handle);
}

}  // namespace

void require_device_memory(CUdeviceptr address, size_t bytes) { allocation_of(address, bytes); }

size_t live_allocations() { return allocations.size(); }

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return fallible_call(__func__, [&] { *address = allocate(pool_stream_of(stream), bytes); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return reliable_call(__func__, [&] { release(pool_stream_of(stream), address); });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return fallible_call(__func__, [&] { require_no_strict_capture(), *address = allocate(nullptr, bytes); });
}

// The driver only "may" wait here, and never does for memory from a pool.
CUresult cuMemFree(CUdeviceptr address) {
  return reliable_call(__func__, [&] { require_no_strict_capture(), release(nullptr, address); });
}

// A graph would keep the host's address, so these two may not be captured.

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return fallible_call(__func__, [&] { std::memcpy(use(idle_stream_of(stream), to, bytes), from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return fallible_call(__func__, [&] { std::memcpy(to, use(idle_stream_of(stream), from, bytes), bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
  return fallible_call(__func__, [&] {
    require(to + bytes <= from || from + bytes <= to, "the ranges must not overlap");
    enqueue(handle, [=](CUstream_st& stream) { std::memcpy(use(stream, to, bytes), use(stream, from, bytes), bytes); });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream handle) {
  return fallible_call(__func__, [&] {
    enqueue(handle, [=](CUstream_st& stream) {
      void* start = use(stream, to, bytes);
      const size_t page = getpagesize(), dropped = byte == 0 && to % page == 0 ? bytes / page * page : 0;
      if (dropped > 0) madvise(start, dropped, MADV_DONTNEED);
      std::memset(host(to + dropped), byte, bytes - dropped);
    });
  });
}
