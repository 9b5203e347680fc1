// A stand-in for the HIP runtime, for tests only: the calls that moekit makes, with the checks that
// the real one makes. Work is done before a call returns, unless its stream is being captured.
//
// STAND_IN_DEVICES lists the architectures to report, such as `gfx942,gfx1250`.
// STAND_IN_VERSION is what `hipRuntimeGetVersion` says, and STAND_IN_REVISION is the chips' stepping.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <vector>

#include "device.h"
#include "heap.h"
#include "symbols.h"

namespace {

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  NO_BINARY_FOR_GPU = 209,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  LAUNCH_FAILURE = 719,
  CAPTURE_UNSUPPORTED = 900,
  INVALID_CLUSTER_SIZE = 1054,
};

// Few enough that small problems give each persistent workgroup several tiles.
constexpr int COMPUTE_UNITS = 8;
constexpr size_t MEMORY_BYTES = size_t(32) << 30;
// Never mapped, on both sides of each allocation.
constexpr size_t GAP_BYTES = 1 << 20;

using Work = std::function<Status()>;
using Graph = std::vector<Work>;
using Event = std::chrono::steady_clock::time_point;

struct Stream {
  int device;
  std::optional<Graph> capture;
};

struct LaunchAttribute {
  int id;
  alignas(8) uint32_t value[16];
};

struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  Stream* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

std::string setting(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

const std::vector<std::string> architectures = [] {
  std::vector<std::string> names;
  std::istringstream list(setting("STAND_IN_DEVICES", "gfx1250"));
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  return names;
}();

std::mutex lock;
std::map<uintptr_t, size_t> allocations;
size_t allocated_bytes;
// The allocations that were found last, as start and size.
std::pair<uintptr_t, size_t> recent[4];
thread_local int current_device;
thread_local std::string last_fault;

Status enqueue(Stream* stream, Work work) {
  if (stream && stream->device != current_device) return INVALID_HANDLE;
  if (stream && stream->capture) return stream->capture->push_back(std::move(work)), SUCCESS;
  const std::lock_guard guard(lock);
  return work();
}

// `device` lists the ends that must be device memory.
Status copy(void* to, const void* from, size_t bytes, Stream* stream, std::vector<const void*> device) {
  return enqueue(stream, [=] {
    for (const void* end : device)
      if (!model::is_allocated(uintptr_t(end), bytes)) return INVALID_VALUE;
    return memcpy(to, from, bytes), SUCCESS;
  });
}

// Only the form with one packed buffer of arguments, and only grids of one dimension.
Status launch(const void* kernel, const LaunchConfig& config, uint32_t cluster, void** each, void** extra) {
  const auto is_line = [](const uint32_t* size) { return size[0] && size[1] == 1 && size[2] == 1; };
  if (!is_line(config.grid) || !is_line(config.block) || config.shared_bytes) return INVALID_VALUE;
  if (uint64_t(config.grid[0]) * config.block[0] > UINT32_MAX) return INVALID_VALUE;
  if (each || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] != (void*)3) return INVALID_VALUE;
  if (cluster == 0 || cluster > 16 || config.grid[0] % cluster) return INVALID_CLUSTER_SIZE;
  const std::string arguments(static_cast<char*>(extra[1]), *static_cast<size_t*>(extra[3]));
  const model::Grid grid = {config.grid[0], config.block[0], cluster};
  return enqueue(config.stream, [=] {
    last_fault = model::run_kernel(kernel, grid, arguments);
    return last_fault.empty() ? SUCCESS : LAUNCH_FAILURE;
  });
}

template <class T> void put(char* properties, size_t offset, T value) {
  memcpy(properties + offset, &value, sizeof value);
}

}  // namespace

bool model::is_allocated(uintptr_t address, size_t bytes) {
  const auto holds = [&](std::pair<uintptr_t, size_t> range) {
    return address - range.first < range.second && bytes <= range.second - (address - range.first);
  };
  if (std::any_of(std::begin(recent), std::end(recent), holds)) return true;
  const auto above = allocations.upper_bound(address);
  if (above == allocations.begin() || !holds(*std::prev(above))) return false;
  std::shift_right(std::begin(recent), std::end(recent), 1);
  recent[0] = *std::prev(above);
  return true;
}

extern "C" {

Status hipGetLastError() { return SUCCESS; }
Status hipInit(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }

Status hipRuntimeGetVersion(int* version) {
  return *version = std::stoi(setting("STAND_IN_VERSION", "71400000")), SUCCESS;
}

const char* hipGetErrorString(Status status) {
  return status == LAUNCH_FAILURE ? last_fault.c_str() : "refused by the stand-in HIP library";
}

Status hipGetDeviceCount(int* count) { return (*count = architectures.size()) ? SUCCESS : NO_DEVICE; }
Status hipGetDevice(int* device) { return *device = current_device, SUCCESS; }

Status hipSetDevice(int device) {
  return size_t(device) < architectures.size() ? (current_device = device, SUCCESS) : INVALID_DEVICE;
}

Status hipGetDevicePropertiesR0600(char* properties, int device) {
  if (size_t(device) >= architectures.size()) return INVALID_DEVICE;
  memset(properties, 0, 1472);
  strcpy(properties, model::DEVICE_NAME);
  put(properties, 288, MEMORY_BYTES);
  put(properties, 388, COMPUTE_UNITS);
  strcpy(properties + 1160, (architectures[device] + ":sramecc+:xnack-").c_str());
  put(properties, 1468, std::stoi(setting("STAND_IN_REVISION", "1")));
  return SUCCESS;
}

Status hipMalloc(void** pointer, size_t bytes) {
  const std::lock_guard guard(lock);
  if (bytes > MEMORY_BYTES - allocated_bytes) return OUT_OF_MEMORY;
  void* mapping = mmap(nullptr, bytes + 2 * GAP_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return OUT_OF_MEMORY;
  *pointer = static_cast<char*>(mapping) + GAP_BYTES;
  if (mprotect(*pointer, bytes, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
  allocations[uintptr_t(*pointer)] = bytes;
  allocated_bytes += bytes;
  return SUCCESS;
}

Status hipFree(void* pointer) {
  const std::lock_guard guard(lock);
  const auto freed = allocations.extract(uintptr_t(pointer));
  if (!freed) return INVALID_VALUE;
  std::fill(std::begin(recent), std::end(recent), std::pair{0, 0});
  allocated_bytes -= freed.mapped();
  munmap(static_cast<char*>(pointer) - GAP_BYTES, freed.mapped() + 2 * GAP_BYTES);
  return SUCCESS;
}

Status hipMemcpyHtoDAsync(void* to, void* from, size_t bytes, Stream* on) {
  return copy(to, from, bytes, on, {to});
}

Status hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, Stream* on) {
  return copy(to, from, bytes, on, {from});
}

Status hipMemcpyDtoDAsync(void* to, void* from, size_t bytes, Stream* on) {
  return copy(to, from, bytes, on, {to, from});
}

Status hipMemsetD8Async(void* to, unsigned char byte, size_t bytes, Stream* on) {
  return enqueue(on, [=] {
    if (!model::is_allocated(uintptr_t(to), bytes)) return INVALID_VALUE;
    // Dropped pages read as zeros, so a huge tensor that is mostly zero needs no memory.
    size_t dropped = byte == 0 ? bytes / GAP_BYTES * GAP_BYTES : 0;
    if (dropped && madvise(to, dropped, MADV_DONTNEED)) dropped = 0;
    return memset(static_cast<char*>(to) + dropped, byte, bytes - dropped), SUCCESS;
  });
}

Status hipStreamCreateWithFlags(Stream** stream, unsigned) {
  return *stream = new Stream{current_device}, SUCCESS;
}

Status hipStreamDestroy(Stream* stream) { return delete stream, SUCCESS; }
Status hipStreamSynchronize(Stream* on) { return on && on->capture ? CAPTURE_UNSUPPORTED : SUCCESS; }
Status hipStreamWaitEvent(Stream*, Event*, unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }

Status hipEventCreate(Event** event) { return *event = new Event, SUCCESS; }
Status hipEventDestroy(Event* event) { return delete event, SUCCESS; }
Status hipEventSynchronize(Event*) { return SUCCESS; }

Status hipEventRecord(Event* event, Stream* on) {
  return enqueue(on, [=] { return *event = Event::clock::now(), SUCCESS; });
}

Status hipEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), SUCCESS;
}

Status hipStreamBeginCapture(Stream* on, int) {
  if (!on) return CAPTURE_UNSUPPORTED;
  return on->capture ? ILLEGAL_STATE : (on->capture.emplace(), SUCCESS);
}

Status hipStreamEndCapture(Stream* on, Graph** graph) {
  if (!on || !on->capture) return ILLEGAL_STATE;
  return *graph = new Graph(*on->capture), on->capture.reset(), SUCCESS;
}

Status hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  return *executable = new Graph(*graph), SUCCESS;
}

Status hipGraphLaunch(Graph* executable, Stream* on) {
  for (const Work& work : *executable)
    if (const Status status = enqueue(on, work)) return status;
  return SUCCESS;
}

Status hipGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
Status hipGraphExecDestroy(Graph* executable) { return delete executable, SUCCESS; }

Status hipModuleLoadData(const void** module, const Elf64_Ehdr* image) {
  constexpr unsigned MACHINE_MASK = 0xFF, GFX1250 = 0x49;
  if (memcmp(image->e_ident, ELFMAG, SELFMAG) || image->e_machine != EM_AMDGPU) return INVALID_IMAGE;
  const bool fits = (image->e_flags & MACHINE_MASK) == GFX1250 && architectures[current_device] == "gfx1250";
  return fits ? (*module = image, SUCCESS) : NO_BINARY_FOR_GPU;
}

Status hipModuleGetFunction(const void** kernel, const void* module, const char* name) {
  bool defined = false;
  model::for_each_symbol(module, [&](const char* symbol, const Elf64_Sym&) {
    defined |= symbol == std::string(name) + ".kd";
  });
  const std::lock_guard guard(lock);
  return defined && (*kernel = model::find_kernel(module, name)) ? SUCCESS : NOT_FOUND;
}

Status hipModuleLaunchKernel(const void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, Stream* on, void** each, void** extra) {
  const LaunchConfig config = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, on};
  return launch(kernel, config, 1, each, extra);
}

Status hipDrvLaunchKernelEx(const LaunchConfig* config, const void* kernel, void** each, void** extra) {
  constexpr int CLUSTER_DIMENSION = 4;
  if (config->attribute_count != 1 || config->attributes->id != CLUSTER_DIMENSION) return INVALID_VALUE;
  const uint32_t* cluster = config->attributes->value;
  if (cluster[1] != 1 || cluster[2] != 1) return INVALID_CLUSTER_SIZE;
  return launch(kernel, *config, cluster[0], each, extra);
}

}  // extern "C"
