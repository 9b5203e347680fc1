// Devices and contexts.
//
// STAND_IN_DEVICES lists the devices by name, STAND_IN_VERSION is the driver's version, and
// STAND_IN_INIT is what cuInit returns.
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "driver.h"

namespace {

constexpr size_t GIB = size_t(1) << 30;

const std::map<std::string, CUctx_st> MODELS = {
    {"Hopper", {"Hopper", 90, 132, 8, 80 * GIB, true}},
    // A small virtual GPU.
    {"Slice", {"Slice", 90, 7, 4, 10 * GIB, false}},
    {"Turing", {"Turing", 75, 40, 1, 16 * GIB, true}},
    {"Ampere", {"Ampere", 86, 84, 1, 48 * GIB, true}},
    {"Ada", {"Ada", 89, 142, 1, 48 * GIB, true}},
    {"Blackwell", {"Blackwell", 120, 170, 8, 32 * GIB, true}},
};

std::vector<CUctx_st> devices;
bool initialized = false;
thread_local std::vector<CUcontext> context_stack;

const char* setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

void require_init() { require(initialized, "cuInit must come first", CUDA_ERROR_NOT_INITIALIZED); }

CUctx_st& device_at(int ordinal) {
  require_init();
  require(size_t(ordinal) < devices.size(), "the device must exist", CUDA_ERROR_INVALID_DEVICE);
  return devices[ordinal];
}

}  // namespace

CUcontext current_context() {
  require(!context_stack.empty(), "a context must be current", CUDA_ERROR_INVALID_CONTEXT);
  return context_stack.back();
}

CUresult cuDriverGetVersion(int* version) {
  *version = std::atoi(setting("STAND_IN_VERSION", std::to_string(CUDA_VERSION).c_str()));
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  return reliable_call(__func__, [&] {
    require(flags == 0, "the flags must be 0");
    if (const int code = std::atoi(setting("STAND_IN_INIT", "0"))) throw Refusal{CUresult(code)};
    if (initialized) return;
    std::istringstream names(setting("STAND_IN_DEVICES", "Hopper,Hopper,Hopper,Slice,Ampere,Ada"));
    for (std::string name; std::getline(names, name, ',');) devices.push_back(MODELS.at(name));
    initialized = true;
  });
}

CUresult cuDeviceGetCount(int* count) {
  return reliable_call(__func__, [&] { require_init(), *count = devices.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return reliable_call(__func__, [&] { device_at(ordinal), *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return reliable_call(__func__, [&] { std::snprintf(name, size, "%s", device_at(device).name); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return reliable_call(__func__, [&] { *bytes = device_at(device).memory_bytes; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice ordinal) {
  return reliable_call(__func__, [&] {
    const CUctx_st& device = device_at(ordinal);
    switch (which) {
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = device.capability / 10; break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = device.capability % 10; break;
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = device.multiprocessors; break;
      case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = device.has_pools; break;
      // Every model has an H100's memory.
      case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
      case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
      default: require(false, "the stand-in must know the attribute");
    }
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return reliable_call(__func__, [&] { (*context = &device_at(device))->retained = true; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return reliable_call(__func__, [&] {
    require_init();
    *context = context_stack.empty() ? nullptr : context_stack.back();
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return reliable_call(__func__, [&] {
    bool retained = false;
    for (const CUctx_st& device : devices) retained |= &device == context && device.retained;
    require(retained, "the context must be retained", CUDA_ERROR_INVALID_CONTEXT);
    context_stack.push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return reliable_call(__func__, [&] { *context = current_context(), context_stack.pop_back(); });
}
