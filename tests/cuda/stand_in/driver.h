// A libcuda for tests. Host memory is its device memory, copies are done at once and kernels do no
// work. It refuses, and records, every call that breaks a rule of cuda.h.
#pragma once

#include <cuda.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

// Thrown to end a call. It has no rule if the caller is not at fault.
struct Refusal {
  CUresult code;
  const char* broken_rule = nullptr;
};

inline void require(bool holds, const char* rule, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) throw Refusal{code, rule};
}

// Both run `body` under the one lock. A test can make the second kind of call fail.
CUresult reliable_call(const char* name, const std::function<void()>& body);
CUresult fallible_call(const char* name, const std::function<void()>& body);

// Keeps the text until this thread asks for another.
const char* answer(std::string text);

// A device, and its primary context.
struct CUctx_st {
  const char* name;
  int capability, multiprocessors, largest_cluster;
  size_t memory_bytes;
  bool has_pools;
  size_t allocated_bytes = 0;
  bool retained = false;
  CUstream default_stream = nullptr;
};

CUcontext current_context();

// The objects of one kind. They are never deleted, so a stale handle cannot name a new one.
template <class T> struct Handles {
  std::map<T*, CUcontext> live;

  T* create(T object = {}) {
    const CUcontext context = current_context();
    return live.emplace(new T(object), context).first->first;
  }

  T& operator[](T* handle) {
    const auto found = live.find(handle);
    require(found != live.end(), "the handle must be live", CUDA_ERROR_INVALID_HANDLE);
    require(found->second == current_context(), "the handle must be of the current context", CUDA_ERROR_INVALID_HANDLE);
    return *handle;
  }

  void destroy(T* handle) { live.erase(&(*this)[handle]); }
};

// For each stream, how many of its memory operations are known to be done.
using Clock = std::map<CUstream, size_t>;

using Work = std::function<void(CUstream_st&)>;

struct CUstream_st {
  Clock clock;
  CUgraph capture = nullptr;
  CUstreamCaptureMode capture_mode = {};
};

CUstream_st& stream_of(CUstream handle);
// For a call that may not be captured.
CUstream_st& idle_stream_of(CUstream handle);
// Does the work, or adds it to the stream's capture.
void enqueue(CUstream handle, const Work& work);
// For a call that only a relaxed capture tolerates.
void require_no_strict_capture();

// Returns the place in `stream` of a new memory operation.
size_t tick(CUstream_st& stream);
// Whether all of `earlier` is done before the stream's next work starts or, with null, is done now.
bool follows(const CUstream_st* stream, const Clock& earlier);

void require_device_memory(CUdeviceptr address, size_t bytes);

size_t live_allocations();
