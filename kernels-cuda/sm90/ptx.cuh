// Hopper's barriers, copy engines and tensor cores, one thin wrapper for each instruction.
#pragma once

#include "params/groups.h"
#include "params/sm90.h"
#include "vendor.cuh"

namespace sm90 {

#include "params/wgmma.h"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Tells the compiler that all lanes agree, so that the value can live in a uniform register.
DEVICE int uniform(int value) { return wave_read(value, 0); }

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

// Clusters. A launch without them has clusters of one block.

DEVICE int cluster_rank() { return __clusterRelativeBlockRank(); }
DEVICE int cluster_size() { return __clusterSizeInBlocks(); }
DEVICE int cluster_index() { return __clusterIdx().x; }
DEVICE int cluster_count() { return __clusterGridDimInClusters().x; }

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Orders no memory access, and so does not wait for earlier stores to land.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int THREADS> DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// The same shared address in another block of the cluster.
DEVICE u32 address_in(int rank, u32 address) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

DEVICE float4 load_from_cluster(u32 address) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(address) : "memory");
  return v;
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
};

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's accesses to shared memory with those of TMA and WGMMA.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies by one thread.

DEVICE void copy_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void store_matrices(u32 address, u32 m0, u32 m1, u32 m2, u32 m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}

// TMA. Every map has three axes: columns, rows and matrices.

struct Box {
  int column, row, matrix;
};

DEVICE u64 cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evict_first ? first : normal;
}

DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// For a map that a kernel wrote.
DEVICE void acquire_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

DEVICE void tma_load(void* to, const TensorMap* map, Box at, Barrier& landed, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(shared_address(to)), "l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix),
                 "r"(shared_address(&landed)), "l"(policy) : "memory");
}

// Lands at the same address, and on the same barrier, in blocks 0 and 1 of the cluster.
DEVICE void tma_load_for_pair(void* to, const TensorMap* map, Box at, Barrier& landed, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
               ::"r"(shared_address(to)), "l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix),
                 "r"(shared_address(&landed)), "h"(u16(0b11)), "l"(policy) : "memory");
}

DEVICE void tma_store(const TensorMap* map, Box at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(from)) : "memory");
}

DEVICE void tma_add(const TensorMap* map, Box at, const void* from) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(from)) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING groups of stores have read their shared memory.
template <int PENDING> DEVICE void await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// WGMMA.

// Describes rows of 128 bytes in TMA's 128-byte swizzle. Adding n moves the start by 16 n bytes.
DEVICE u64 matrix_descriptor(u32 address) {
  constexpr u64 EIGHT_ROWS = u64(1024 / 16) << 32, SWIZZLE_128 = u64(1) << 62;
  return SWIZZLE_128 | EIGHT_ROWS | (address & 0x3ffff) / 16;
}

// Keeps the compiler from moving uses of the sums across the asynchronous instructions.
template <int N> DEVICE void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING = 0> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

DEVICE u32 round_to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace sm90
