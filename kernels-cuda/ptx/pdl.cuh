// Programmatic dependent launch (PDL) lets a kernel start while the one before it on the stream is still
// running. Most kernels need only `pdl_launch_and_wait` from vendor.cuh, which is the first two of these.
#pragma once

#include "vendor.cuh"

namespace ptx {

#if __CUDA_ARCH__ >= 900
// The next kernel may start once every block of this one has called this or has exited.
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Waits for the grid dependency: the previous kernel has then ended, and its writes are visible.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start, and read before its own wait whatever was written before this call, by this
// kernel or by earlier ones. It must be its block's first `launch_dependents`, since later ones do nothing.
//
// The PTX manual promises this under `griddepcontrol`: a release fence of scope gpu that precedes
// `launch_dependents` synchronizes with the start of a dependent grid in the same memory synchronization domain.
DEVICE void pdl_release_dependents() {
  pdl_wait();
  __threadfence();
  pdl_launch_dependents();
}
#else
DEVICE void pdl_launch_dependents() {}
DEVICE void pdl_wait() {}
DEVICE void pdl_release_dependents() {}
#endif

}  // namespace ptx
