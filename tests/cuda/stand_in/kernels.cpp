// Modules and launches. Each kernel's limits are read from its real cubin.
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "driver.h"

struct CUfunc_st {
  std::string name;
  size_t max_threads = 0, static_shared = 0, max_dynamic_shared = 0;
};

struct CUmod_st {
  std::map<std::string, CUfunc_st> kernels;
};

namespace {

constexpr size_t DEFAULT_SHARED = 48 * 1024, RESERVED_SHARED = 1024;
constexpr size_t MAX_GRID_X = 0x7FFFFFFF, MAX_GRID_YZ = 0xFFFF, PORTABLE_CLUSTER = 8;

Handles<CUmod_st> modules;
Handles<CUfunc_st> functions;
std::string launches;

template <class T> T read(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// A record has a format, an attribute and a 16-bit value, which in one format is the size of more.
void read_attributes(CUfunc_st& kernel, const char* record, const char* end) {
  constexpr char SIZED = 4, MAX_THREADS = 0x05;
  while (record < end) {
    const size_t value = read<uint16_t>(record + 2);
    if (record[1] == MAX_THREADS) kernel.max_threads = read<uint32_t>(record + 4);
    record += 4 + (record[0] == SIZED ? value : 0);
  }
}

size_t opt_in_shared() { return (current_context()->capability == 90 ? 227 : 99) * 1024; }

// Each entry of a fatbin has its kind, the sizes of its header and its contents, and its architecture.
CUmod_st read_cubin(const char* image) {
  constexpr uint32_t FATBIN = 0xBA55ED50, CUBIN = 2;
  size_t reserved = RESERVED_SHARED;
  if (read<uint32_t>(image) == FATBIN) {
    const char* entry = image + read<uint16_t>(image + 6);
    while (read<uint16_t>(entry) != CUBIN) entry += read<uint32_t>(entry + 4) + read<uint64_t>(entry + 8);
    // Cubins count the driver's share of the shared memory only from Hopper on.
    if (read<uint32_t>(entry + 28) < 90) reserved = 0;
    image = entry + read<uint32_t>(entry + 4);
  }
  const auto header = read<Elf64_Ehdr>(image);
  const bool is_cubin = std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 && header.e_machine == EM_CUDA;
  require(is_cubin, "the image must be a cubin", CUDA_ERROR_INVALID_IMAGE);
  const auto section_at = [&](int index) { return read<Elf64_Shdr>(image + header.e_shoff + index * header.e_shentsize); };
  std::map<std::string, Elf64_Shdr> sections;
  for (int index = 0; index < header.e_shnum; ++index)
    sections[image + section_at(header.e_shstrndx).sh_offset + section_at(index).sh_name] = section_at(index);

  const std::string info = ".nv.info.";
  CUmod_st module;
  for (const auto& [title, section] : sections) {
    if (!title.starts_with(info)) continue;
    CUfunc_st kernel = {title.substr(info.size())};
    read_attributes(kernel, image + section.sh_offset, image + section.sh_offset + section.sh_size);
    require(kernel.max_threads > 0, "the kernel must have launch bounds");
    if (const auto shared = sections.find(".nv.shared." + kernel.name); shared != sections.end())
      kernel.static_shared = std::max(shared->second.sh_size, reserved) - reserved;
    kernel.max_dynamic_shared = DEFAULT_SHARED - kernel.static_shared;
    module.kernels[kernel.name] = kernel;
  }
  return module;
}

// Returns the blocks of one cluster.
size_t check_geometry(const CUfunc_st& kernel, const CUlaunchConfig& config) {
  const size_t grid[] = {config.gridDimX, config.gridDimY, config.gridDimZ};
  const size_t threads = size_t(config.blockDimX) * config.blockDimY * config.blockDimZ;
  for (int axis = 0; axis < 3; ++axis)
    require(grid[axis] > 0 && grid[axis] <= (axis ? MAX_GRID_YZ : MAX_GRID_X), "the grid must be within its limits");
  require(threads > 0 && threads <= kernel.max_threads, "the block must be within the kernel's launch bounds");
  require(config.sharedMemBytes <= kernel.max_dynamic_shared, "the function must have opted in to its shared memory");
  size_t blocks = 1;
  for (unsigned index = 0; index < config.numAttrs; ++index) {
    const CUlaunchAttribute& attribute = config.attrs[index];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) continue;
    require(attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, "the stand-in must know the attribute");
    const size_t cluster[] = {attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z};
    for (int axis = 0; axis < 3; ++axis) {
      const bool divides = cluster[axis] > 0 && grid[axis] % cluster[axis] == 0;
      require(divides, "the cluster must divide the grid", CUDA_ERROR_INVALID_CLUSTER_SIZE);
      blocks *= cluster[axis];
    }
  }
  require(blocks <= PORTABLE_CLUSTER, "the cluster must be of a portable size", CUDA_ERROR_INVALID_CLUSTER_SIZE);
  return blocks;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return fallible_call(__func__, [&] { *module = modules.create(read_cubin(static_cast<const char*>(image))); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return fallible_call(__func__, [&] {
    require(modules[module].kernels.contains(name), "the module must have the kernel", CUDA_ERROR_NOT_FOUND);
    *function = functions.create(module->kernels[name]);
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int bytes) {
  return fallible_call(__func__, [&] {
    require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "the stand-in must know the attribute");
    require(bytes >= 0 && functions[function].static_shared + bytes <= opt_in_shared(), "the shared memory must exist");
    function->max_dynamic_shared = bytes;
  });
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function, const CUlaunchConfig* config) {
  return fallible_call(__func__, [&] {
    const int blocks = check_geometry(functions[function], *config);
    if (blocks > current_context()->largest_cluster) throw Refusal{CUDA_ERROR_INVALID_CLUSTER_SIZE};
    *clusters = current_context()->multiprocessors / blocks;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  return fallible_call(__func__, [&] {
    const int blocks = check_geometry(functions[function], *config);
    require(blocks <= current_context()->largest_cluster, "the cluster must fit the device", CUDA_ERROR_INVALID_CLUSTER_SIZE);
    require(parameters && parameters[0] && !extra, "the argument must be given once");
    const bool pdl = std::any_of(config->attrs, config->attrs + config->numAttrs, [](const CUlaunchAttribute& it) {
      return it.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && it.value.programmaticStreamSerializationAllowed;
    });
    require(!pdl || current_context()->capability >= 90, "PDL needs compute capability 9.0");
    const std::string line = function->name + " " + std::to_string(config->gridDimX) + (pdl ? " pdl\n" : "\n");
    enqueue(config->hStream, [=](CUstream_st&) { launches += line; });
  });
}

// A line with the kernel, its blocks and any PDL for each launch, those of replayed graphs too.
extern "C" const char* stand_in_take_launches() { return answer(std::exchange(launches, "")); }

extern "C" const char* stand_in_kernels_of(const char* cubin) {
  std::string names;
  for (const auto& [name, kernel] : read_cubin(cubin).kernels) names += name + "\n";
  return answer(names);
}
