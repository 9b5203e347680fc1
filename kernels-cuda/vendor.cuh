// All that a portable kernel may use of the machine. Each vendor has a file of this name.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__

constexpr int WAVE = 32;

// Blocks have one dimension.
DEVICE int thread_index() { return threadIdx.x; }
DEVICE int lane_index() { return threadIdx.x % WAVE; }
DEVICE int wave_index() { return threadIdx.x / WAVE; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }

// Every thread calls this before it touches global memory: the kernel may have been started while
// the one before it on the stream was still running. It lets the next one start in the same way.
DEVICE void await_predecessor() {
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Every lane of the wave takes part in these.
DEVICE u32 wave_ballot(bool vote) { return __ballot_sync(~0u, vote); }
template <class T> DEVICE T wave_read(T value, int lane) { return __shfl_sync(~0u, value, lane); }

DEVICE int count_ones(u32 bits) { return __popc(bits); }
