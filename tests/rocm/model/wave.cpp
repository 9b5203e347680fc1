#include "wave.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "device.h"
#include "instructions.h"
#include "memory.h"
#include "tensor_dma.h"

namespace model {
namespace {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;

struct Lane {
  // `swapcontext` makes a system call, so it only starts a lane. Jumps do all later switches.
  jmp_buf resume;
  bool started;
  // Null while the lane can run.
  Instruction stopped_at;
};

struct {
  alignas(4096) char stacks[MAX_THREADS][STACK_BYTES];
  alignas(128) char arguments[4096];
} private_memory;

Lane lanes[MAX_THREADS];
Wave waves[MAX_THREADS / LANES];
int wave_count, thread;
uint32_t workgroup, serial;
const Kernel* kernel;
Grid grid;
jmp_buf scheduler, launcher;
char fault_text[512];

void leave_lane() {
  if (!_setjmp(lanes[thread].resume)) _longjmp(scheduler, 1);
}

[[noreturn]] void lane_main() {
  for (;;) {
    kernel->run(private_memory.arguments);
    waves[thread / LANES].live &= ~(1u << thread % LANES);
    leave_lane();
  }
}

void enter_lane() {
  if (_setjmp(scheduler)) return;
  Lane& lane = lanes[thread];
  if (lane.started) _longjmp(lane.resume, 1);
  lane.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = private_memory.stacks[thread], .ss_size = STACK_BYTES};
  makecontext(&context, lane_main, 0);
  setcontext(&context);
}

// Runs a wave until it ends or has to wait, which lets waves drift as far apart as barriers allow.
// Returns whether it got anywhere.
bool run_wave(Wave& wave) {
  Lane* const own = &lanes[wave.index * LANES];
  for (bool progress = false;; progress = true) {
    Instruction instruction = nullptr;
    for (int lane = 0; lane < LANES; ++lane) {
      if (!(wave.live >> lane & 1)) continue;
      thread = wave.index * LANES + lane;
      if (!own[lane].stopped_at) enter_lane(), progress = true;
      if (!own[lane].stopped_at) continue;
      if (instruction && instruction != own[lane].stopped_at) fault("the lanes of a wave diverged");
      instruction = own[lane].stopped_at;
    }
    if (!instruction) return end_wave_loads(wave), progress;
    if (!instruction(wave)) return progress;
    for (int lane = 0; lane < LANES; ++lane) own[lane].stopped_at = nullptr;
  }
}

void run_workgroup() {
  ++serial;
  wave_count = (grid.threads + LANES - 1) / LANES;
  for (int index = 0; index < wave_count; ++index) {
    const uint32_t left = grid.threads - index * LANES;
    waves[index] = {.index = index, .live = left >= LANES ? ~0u : (1u << left) - 1};
  }
  for (bool unfinished = true; unfinished;) {
    bool progress = unfinished = false;
    for (int index = 0; index < wave_count; ++index) {
      progress |= run_wave(waves[index]);
      unfinished |= waves[index].live != 0;
    }
    if (unfinished && !progress) fault("deadlock at a barrier");
  }
}

}  // namespace

void meet(Instruction instruction, void* operand) {
  lanes[thread].stopped_at = instruction;
  waves[thread / LANES].operands[thread % LANES] = operand;
  leave_lane();
}

const Wave& current_wave() { return waves[thread / LANES]; }
uint32_t workgroup_serial() { return serial; }
uint32_t cluster_rank() { return workgroup % grid.cluster; }
uint32_t cluster_size() { return grid.cluster; }

bool is_private(uintptr_t address) {
  return address - uintptr_t(&private_memory) < sizeof private_memory;
}

void fault(const char* format, ...) {
  const int used = snprintf(fault_text, sizeof fault_text,
                            "wave model: workgroup %u, wave %d: ", workgroup, thread / LANES);
  va_list values;
  va_start(values, format);
  vsnprintf(fault_text + used, sizeof fault_text - used, format, values);
  va_end(values);
  _longjmp(launcher, 1);
}

const void* find_kernel(const void*, const char* symbol) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&find_kernel), &self);
  return dlsym(dlopen(self.dli_fname, RTLD_NOW), (std::string("model_") + symbol).c_str());
}

std::string run_kernel(const void* found, const Grid& shape, std::string_view arguments) {
  kernel = static_cast<const Kernel*>(found);
  grid = shape;
  if (_setjmp(launcher)) {
    for (Lane& lane : lanes) lane = {};
    abandon_loads();
    return fault_text;
  }
  workgroup = thread = 0;
  if (arguments.size() != kernel->argument_bytes)
    fault("%zu bytes of arguments for a kernel that takes %u", arguments.size(), kernel->argument_bytes);
  if (grid.threads > kernel->max_threads) fault("%u threads are too many", grid.threads);
  memcpy(private_memory.arguments, arguments.data(), arguments.size());
  for (; workgroup < grid.workgroups; ++workgroup) {
    run_workgroup();
    if (cluster_rank() == grid.cluster - 1) end_cluster_loads();
  }
  return {};
}

const char* const DEVICE_NAME = "wave model (not hardware)";

}  // namespace model

using namespace model;

unsigned __builtin_amdgcn_workitem_id_x() { return thread; }
unsigned __builtin_amdgcn_workgroup_id_x() { return workgroup; }
unsigned workgroup_count() { return grid.workgroups; }

void s_barrier_signal() {
  meet([](Wave& wave) {
    if (wave.signals++ != wave.waits) fault("a barrier was signalled twice");
    return true;
  }, nullptr);
}

void s_barrier_wait() {
  meet([](Wave& wave) {
    for (int other = 0; other < wave_count; ++other)
      if (waves[other].live && waves[other].signals <= wave.waits) return false;
    ++wave.waits;
    return true;
  }, nullptr);
}
