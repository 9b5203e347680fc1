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

// No hint is not the same as a policy of evict_normal: with that, loads that several blocks make of one line
// get a quarter less out of L2. The hint is a template argument, so that a producer's loop has no branch on it.
enum class CacheHint { NONE, EVICT_FIRST };

DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void prefetch_tma_descriptor(const TmaDescriptor* descriptor) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(descriptor) : "memory");
}

// A descriptor that a kernel wrote needs this before its first use.
DEVICE void acquire_tma_descriptor(const TmaDescriptor* descriptor) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(descriptor) : "memory");
}

template <CacheHint HINT = CacheHint::NONE>
DEVICE void tma_load(void* to, const TmaDescriptor* descriptor, TmaCoord at, Mbarrier& full) {
  if constexpr (HINT == CacheHint::EVICT_FIRST) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(shared_address(to)), "l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix),
                   "r"(shared_address(&full)), "l"(evict_first_policy()) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(shared_address(to)), "l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix),
                   "r"(shared_address(&full)) : "memory");
  }
}

// Copies adjacent bytes, and so needs no descriptor. The addresses and the size are multiples of 16.
template <CacheHint HINT = CacheHint::NONE> DEVICE void tma_load_bytes(void* to, const void* from, int bytes, Mbarrier& full) {
  if constexpr (HINT == CacheHint::EVICT_FIRST) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&full)), "l"(evict_first_policy()) : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&full)) : "memory");
  }
}

// The box lands at the same address, and on the same mbarrier, in blocks 0 and 1 of the cluster.
template <CacheHint HINT = CacheHint::NONE>
DEVICE void tma_load_multicast(void* to, const TmaDescriptor* descriptor, TmaCoord at, Mbarrier& full) {
  constexpr u16 BOTH_BLOCKS = 0b11;
  if constexpr (HINT == CacheHint::EVICT_FIRST) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
                 ::"r"(shared_address(to)), "l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix),
                   "r"(shared_address(&full)), "h"(BOTH_BLOCKS), "l"(evict_first_policy()) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(shared_address(to)), "l"(descriptor), "r"(at.column), "r"(at.row), "r"(at.matrix),
                   "r"(shared_address(&full)), "h"(BOTH_BLOCKS) : "memory");
  }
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
