// Hopper's barriers, copy engines and tensor cores, one thin wrapper for each instruction.
#pragma once

// Each generated header needs those before it.
#include "params/groups.h"
#include "params/rows.h"
#include "params/mx_convert.h"
#include "params/sm90.h"
#include "common.cuh"

namespace sm90 {

#include "params/wgmma.h"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE u8* locate(const Rows& rows, int group, int row) {
  return rows.first + group * rows.group_stride + row * rows.row_stride;
}

// Tells the compiler that all lanes agree, so that the value can live in a uniform register.
DEVICE int uniform(int value) { return wave_read(value, 0); }

// Keeps the compiler from moving what depends on it out of a loop, where it would hold registers.
DEVICE int unhoisted_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int REGISTERS> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// The two halves of await_predecessor.
DEVICE void start_successor() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void only_await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start, and read before its own wait whatever was written before this call.
DEVICE void release_successor() {
  only_await_predecessor();
  __threadfence();
  start_successor();
}

// Clusters. A launch without them has clusters of one block.

DEVICE int cluster_rank() { return __clusterRelativeBlockRank(); }
DEVICE int cluster_size() { return __clusterSizeInBlocks(); }
DEVICE int cluster_index() { return __clusterIdx().x; }
DEVICE int cluster_count() { return __clusterGridDimInClusters().x; }

// Orders no memory access, and so does not wait for earlier stores to land.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Barrier 0 is the whole block's.
DEVICE void sync_warpgroup(int warp) { asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory"); }

// The same shared address in another block of the cluster.
DEVICE u32 address_in(int rank, u32 address) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_in(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, shared_address(this))) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Arrives once this thread's earlier copy_async calls have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
  // For what other blocks write with `send_to`.
  DEVICE void wait_for_cluster(u32 parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }\n"
                 "fence.acquire.sync_restrict::shared::cluster.cluster;" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Writes to another block of the cluster, and counts the 16 bytes on its barrier.
DEVICE void send_to(int rank, void* to, float4 v, Barrier& landed) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address_in(rank, shared_address(to))), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w),
                 "r"(address_in(rank, shared_address(&landed))) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's accesses to shared memory with those of TMA and WGMMA.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Copies by one thread.

template <class T> DEVICE void copy_async(T* to, const T* from) {
  static_assert(sizeof(T) == 4);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Copies 16 bytes, or writes zeros and reads nothing.
DEVICE void copy_async_or_zero(u32 to, const u8* from, bool copy) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(copy ? 16 : 0) : "memory");
}

// Keeps them out of L1, and asks memory for the next line too. Leaves `words` alone unless `wanted`.
DEVICE void load_once(uint4& words, const u8* from, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(from), "r"(int(wanted)));
}

// Into L2, which is coherent, so an earlier kernel may still be writing them. Both are multiples of 16.
DEVICE void prefetch_bytes(const u8* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

DEVICE void prefetch_64_bytes(const u8* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void store_matrices(u32 address, u32 m0, u32 m1, u32 m2, u32 m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

DEVICE void load_matrices(u32 (&m)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

// TMA. Every map has three axes: columns, rows and matrices.

struct Box {
  int column, row, matrix;
};

// The other value is how NVIDIA's own kernels say that there is no policy. A policy of evict_normal is
// not the same: loads that several blocks make of one line then get a quarter less out of L2.
DEVICE u64 cache_policy(bool evict_first) {
  u64 first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  return evict_first ? first : u64(1) << 60;
}

DEVICE void prefetch_map(const TmaDescriptor* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// For a map that a kernel wrote.
DEVICE void acquire_map(const TmaDescriptor* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

DEVICE void tma_load(void* to, const TmaDescriptor* map, Box at, Barrier& landed, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(shared_address(to)), "l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix),
                 "r"(shared_address(&landed)), "l"(policy) : "memory");
}

// Lands at the same address, and on the same barrier, in blocks 0 and 1 of the cluster.
DEVICE void tma_load_for_pair(void* to, const TmaDescriptor* map, Box at, Barrier& landed, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
               ::"r"(shared_address(to)), "l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix),
                 "r"(shared_address(&landed)), "h"(u16(0b11)), "l"(policy) : "memory");
}

DEVICE void tma_store(const TmaDescriptor* map, Box at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(from)) : "memory");
}

DEVICE void tma_add(const TmaDescriptor* map, Box at, const void* from) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(from)) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING groups of stores have read their shared memory.
template <int PENDING> DEVICE void await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// WGMMA.

// The low word of a descriptor, of rows of 128 bytes in TMA's 128-byte swizzle. The high word is the
// same for all. Adding n moves the start by 16 n bytes.
DEVICE u32 matrix_descriptor(const void* rows) { return (shared_address(rows) & 0x3ffff) / 16; }

// Keeps the compiler from moving uses of the sums across the asynchronous instructions.
template <int N> DEVICE void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int N> DEVICE void pin(u32 (&operand)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(operand[i])::"memory");
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING = 0> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// sums[16, 8] += a[16, 16] * b[8, 16]^T in BF16, by one warp, with the layouts of WGMMA.
DEVICE void mma_bf16(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_f16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The larger magnitude, or NaN if either is.
DEVICE float larger_magnitude(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
}

// The bits of the largest magnitude that this many adjacent lanes hold.
template <int LANES, int N> DEVICE u32 largest_bits(const float (&values)[N]) {
  float largest = 0;
#pragma unroll
  for (float value : values) largest = larger_magnitude(largest, value);
  return wave_max<LANES>(bits_of(largest));
}

}  // namespace sm90
