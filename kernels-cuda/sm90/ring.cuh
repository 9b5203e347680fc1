// A ring of slots in shared memory, between warps that fill them and warps that use them.
#pragma once

#include "sm90/ptx.cuh"

namespace sm90 {

// One warp's place in a ring.
template <int SLOTS> struct Cursor {
  int slot = 0;
  u32 lap = 0;

  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
  DEVICE Cursor next() const {
    Cursor after = *this;
    after.advance();
    return after;
  }
};

template <int SLOTS> struct Ring {
  Barrier filled[SLOTS];
  Barrier freed[SLOTS];

  // By one thread for each slot, of up to 12.
  DEVICE void init(int slot, int fillers, int users) {
    static_assert(SLOTS <= 12);
    if (slot >= SLOTS) return;
    filled[slot].init(fillers);
    freed[slot].init(users);
  }

  DEVICE void await_filled(Cursor<SLOTS> at) { filled[at.slot].wait(at.lap); }
  // Returns at once on the first lap.
  DEVICE void await_freed(Cursor<SLOTS> at) { freed[at.slot].wait(at.lap ^ 1); }

  // `next` is the first slot that was not filled.
  DEVICE void await_all_freed(Cursor<SLOTS> next) {
#pragma unroll 1
    for (int i = 0; i < SLOTS; ++i, next.advance()) await_freed(next);
  }
};

}  // namespace sm90
