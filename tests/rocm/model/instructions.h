// What kernels call in the wave model. Each lane runs the kernel as a function of its own, and these
// are the places where the lanes of a wave meet.
#pragma once

unsigned __builtin_amdgcn_workitem_id_x();
unsigned __builtin_amdgcn_workgroup_id_x();
unsigned workgroup_count();
unsigned lds_address(const void* shared);

unsigned __builtin_amdgcn_ballot_w32(bool vote);
int __builtin_amdgcn_ds_bpermute(int lane_times_4, int value);
int __builtin_amdgcn_readlane(int value, int lane);
int __builtin_amdgcn_readfirstlane(int value);

void s_barrier_signal();
void s_barrier_wait();
void __builtin_amdgcn_s_wait_tensorcnt(int pending);
void __builtin_amdgcn_s_wait_asynccnt(int pending);

int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool high);

namespace model {

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

float e4m3_value(unsigned char code);
float e2m1_value(unsigned char code);

// One lane's part of a WMMA.
struct Wmma {
  struct Operand {
    int format, scale_half, scales;
    const void* registers;
  } first, second;
  void* sums;
};

void scaled_wmma(const Wmma& lane);
void bf16_wmma(const Wmma& lane);
void tensor_load(const void* group0, const void* group1);
void async_load(const void* source, unsigned lds, unsigned bytes);

struct Kernel {
  void (*run)(const char* packed_arguments);
  unsigned argument_bytes;
  unsigned max_threads;
};

}  // namespace model
