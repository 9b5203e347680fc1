// Runs a grid on the host: one workgroup at a time, and each lane as a coroutine.
#pragma once

#include <cstddef>
#include <cstdint>

namespace model {

constexpr int LANES = 32;

struct Wave {
  int index;
  // The barriers that it has signalled, and those that it has passed.
  uint32_t signals, waits;
  // The lanes that have not returned, and what each gave the instruction at which they meet.
  uint32_t live;
  void* operands[LANES];

  template <class T> T& operand(int lane) const { return *static_cast<T*>(operands[lane]); }
};

// Carries out one instruction for a whole wave. Returns false if the wave has to wait.
using Instruction = bool (*)(Wave&);

// Suspends this lane until its wave has carried out the instruction.
void meet(Instruction instruction, void* operand);

const Wave& current_wave();

// Differs for every workgroup that ever runs, and is never 0.
uint32_t workgroup_serial();

// This workgroup's place in its cluster, and the cluster's size.
uint32_t cluster_rank();
uint32_t cluster_size();

// Whether the address is in a lane's private memory.
bool is_private(uintptr_t address);

// Abandons the launch.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

}  // namespace model
