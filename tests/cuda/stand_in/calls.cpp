// What every call goes through, and how tests steer it.
#include <mutex>
#include <utility>

#include "driver.h"

namespace {

std::mutex lock;
std::string violations;
int calls_until_failure = 0;

}  // namespace

CUresult reliable_call(const char* name, const std::function<void()>& body) {
  const std::lock_guard guard(lock);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    if (refusal.broken_rule) violations += std::string(name) + ": " + refusal.broken_rule + "\n";
    return refusal.code;
  }
}

CUresult fallible_call(const char* name, const std::function<void()>& body) {
  return reliable_call(name, [&] {
    if (calls_until_failure > 0 && --calls_until_failure == 0) throw Refusal{CUDA_ERROR_UNKNOWN};
    body();
  });
}

const char* answer(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = code == CUDA_ERROR_UNKNOWN ? "unknown error" : "the stand-in refused it";
  return CUDA_SUCCESS;
}

// Tests call the functions named `stand_in_` only while no other thread is in the driver.

extern "C" const char* stand_in_take_violations() { return answer(std::exchange(violations, "")); }

// Makes the `nth` fallible call from now fail; 0 is none. Returns what was left of the last count.
extern "C" int stand_in_fail_call(int nth) { return std::exchange(calls_until_failure, nth); }
