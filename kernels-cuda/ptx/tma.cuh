// The Tensor Memory Accelerator (TMA) copies boxes of a tensor between global and shared memory.
#pragma once

#include "ptx/mbarrier.cuh"

// A tensor map, which the host fills in. All of ours have three axes: columns, rows and matrices.
struct TmaDescriptor;

namespace ptx {

// The coordinates of a box's first element.
struct TmaCoord {
  int column, row, matrix;
};

// The other value is how NVIDIA's own kernels say that there is no policy. A policy of evict_normal is
// not the same: loads that several blocks make of one line then get a quarter less out of L2.
DEVICE u64 cache_policy(bool evict_first) {
  u64 first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  return evict_first ? first : u64(1) << 60;
}

DEVICE void prefetch_tma_descriptor(const TmaDescriptor* descriptor) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(descriptor) : "memory");
}

// A descriptor that a kernel wrote needs this before its first use.
DEVICE void acquire_tma_descriptor(const TmaDescriptor* descriptor) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(descriptor) : "memory");
}

DEVICE void tma_load(void* to, const TmaDescriptor* descriptor, TmaCoord at, Mbarrier& full, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(shared_address(to)), "l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix),
                 "r"(shared_address(&full)), "l"(policy) : "memory");
}

// The box lands at the same address, and on the same mbarrier, in blocks 0 and 1 of the cluster.
DEVICE void tma_load_multicast(void* to, const TmaDescriptor* descriptor, TmaCoord at, Mbarrier& full, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
               ::"r"(shared_address(to)), "l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix),
                 "r"(shared_address(&full)), "h"(u16(0b11)), "l"(policy) : "memory");
}

DEVICE void tma_store(const TmaDescriptor* descriptor, TmaCoord at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(from)) : "memory");
}

DEVICE void tma_reduce_add(const TmaDescriptor* descriptor, TmaCoord at, const void* from) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(from)) : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING groups of stores have read their shared memory.
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

}  // namespace ptx
