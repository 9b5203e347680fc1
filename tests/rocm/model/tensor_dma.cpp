// The loads that go straight to LDS: tensor DMA, and the asynchronous loads of single lanes.
#include "tensor_dma.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <map>

#include "instructions.h"
#include "memory.h"

namespace model {
namespace {

// The fields of the two descriptor groups, as the ISA guide tables them.
struct [[gnu::packed]] Descriptor {
  uint64_t count : 2, other_modes : 30, lds_address : 32;
  uint64_t global_address : 57, reserved : 5, type : 2;

  uint64_t multicast_mask : 16, log2_element_bytes : 2, barrier_or_iterate : 2, pad : 1;
  uint64_t early_timeout : 1, pad_interval : 3, pad_amount : 7, barrier_address : 16;
  uint64_t tensor_width : 32, tensor_height : 32, tile_width : 16, tile_height : 16, tile_depth : 16;
  uint64_t row_stride : 48, plane_stride : 48;
};
static_assert(sizeof(Descriptor) == 48);

struct LaneLoad {
  const char* from;
  uint32_t lds_address, bytes;
};

// By wave. Each kind has a counter of its own.
std::deque<Descriptor> pending[32];
std::deque<std::array<LaneLoad, LANES>> pending_async[32];

// How often each workgroup of the cluster has made each multicast request.
std::map<std::array<char, sizeof(Descriptor)>, std::array<int, 16>> multicasts;

// Calls `visit(to, from, bytes)` for each run that is contiguous on both sides. Beyond the end of
// the tensor's rows, `from` is null.
template <class Visit> void for_each_run(const Descriptor& load, Visit visit) {
  const size_t row_bytes = size_t(load.tile_width) << load.log2_element_bytes;
  const size_t present = std::min(row_bytes, size_t(load.tensor_width) << load.log2_element_bytes);
  const size_t interval = load.pad ? 8 << load.pad_interval : SIZE_MAX;
  char* to = lds_pointer(load.lds_address);
  size_t since_pad = 0;
  for (uint64_t row = 0; row < load.tile_height; ++row) {
    const uint64_t from = load.global_address + (row * load.row_stride << load.log2_element_bytes);
    for (size_t done = 0, bytes; done < row_bytes; done += bytes) {
      bytes = std::min((done < present ? present : row_bytes) - done, interval - since_pad);
      visit(to, done < present ? reinterpret_cast<const char*>(from + done) : nullptr, bytes);
      to += bytes;
      if ((since_pad += bytes) == interval) to += 4 * (load.pad_amount + 1), since_pad = 0;
    }
  }
}

void check_descriptor(const Descriptor& load) {
  if (load.count != 1 || load.type != 2 || load.reserved) fault("malformed tensor descriptor");
  if (load.other_modes || load.barrier_or_iterate || load.tile_depth || !load.tile_width ||
      !load.tile_height || !load.tensor_width || load.tile_height > load.tensor_height)
    fault("only plain 2-D tensor loads of rows that start within their tensor are modelled");
  if ((load.global_address | load.lds_address) % (1 << load.log2_element_bytes))
    fault("misaligned tensor load");
}

void note_multicast(const Descriptor& load) {
  const uint32_t mask = load.multicast_mask;
  if (cluster_size() == 1 || mask >> cluster_size() || !(mask >> cluster_rank() & 1))
    fault("multicast mask %#x does not fit the cluster", mask);
  ++multicasts[std::bit_cast<std::array<char, sizeof load>>(load)][cluster_rank()];
}

bool start_load(Wave& wave) {
  if (wave.live != ~0u) fault("a tensor load in part of a wave");
  const Descriptor& load = wave.operand<Descriptor>(0);
  for (int lane = 1; lane < LANES; ++lane)
    if (memcmp(&load, wave.operands[lane], sizeof load)) fault("lanes disagree on a tensor descriptor");
  check_descriptor(load);
  if (load.multicast_mask) note_multicast(load);
  for_each_run(load, [](char* to, const char* from, size_t bytes) {
    if (from) check_global(uintptr_t(from), bytes);
    begin_lds_transfer(to, bytes);
  });
  pending[wave.index].push_back(load);
  return true;
}

bool wait_for_loads(Wave& wave) {
  auto& queue = pending[wave.index];
  for (; queue.size() > wave.operand<unsigned>(__builtin_ctz(wave.live)); queue.pop_front())
    for_each_run(queue.front(), land_lds_transfer);
  return true;
}

bool start_async_load(Wave& wave) {
  if (wave.live != ~0u) fault("an asynchronous load in part of a wave");
  auto& loads = pending_async[wave.index].emplace_back();
  for (int lane = 0; lane < LANES; ++lane) {
    const auto [from, lds_address, bytes] = loads[lane] = wave.operand<LaneLoad>(lane);
    if ((uintptr_t(from) | lds_address) % bytes) fault("misaligned asynchronous load");
    check_global(uintptr_t(from), bytes);
    begin_lds_transfer(lds_pointer(lds_address), bytes);
  }
  return true;
}

bool wait_for_async_loads(Wave& wave) {
  auto& queue = pending_async[wave.index];
  for (; queue.size() > wave.operand<unsigned>(__builtin_ctz(wave.live)); queue.pop_front())
    for (const LaneLoad& load : queue.front()) land_lds_transfer(lds_pointer(load.lds_address), load.from, load.bytes);
  return true;
}

}  // namespace

void async_load(const void* source, unsigned lds, unsigned bytes) {
  LaneLoad load = {static_cast<const char*>(source), lds, bytes};
  meet(start_async_load, &load);
}

void tensor_load(const void* group0, const void* group1) {
  Descriptor load;
  memcpy(&load, group0, 16);
  memcpy(reinterpret_cast<char*>(&load) + 16, group1, 32);
  meet(start_load, &load);
}

void end_wave_loads(const Wave& wave) {
  if (!pending[wave.index].empty() || !pending_async[wave.index].empty())
    fault("a wave ended before its DMA was waited for");
}

void end_cluster_loads() {
  for (const auto& [request, times] : multicasts) {
    const uint32_t mask = std::bit_cast<Descriptor>(request).multicast_mask;
    for (int rank = 0; rank < 16; ++rank)
      if (mask >> rank & 1 && times[rank] != times[__builtin_ctz(mask)])
        fault("the workgroups of multicast mask %#x made different requests", mask);
  }
  multicasts.clear();
}

void abandon_loads() {
  for (auto& queue : pending) queue.clear();
  for (auto& queue : pending_async) queue.clear();
  multicasts.clear();
}

}  // namespace model

void __builtin_amdgcn_s_wait_tensorcnt(int pending) { model::meet(model::wait_for_loads, &pending); }
void __builtin_amdgcn_s_wait_asynccnt(int pending) { model::meet(model::wait_for_async_loads, &pending); }
