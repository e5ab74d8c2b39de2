// Runs CUDA C on the host. The blocks run in turn, and the threads of a block are coroutines that
// give way only where they must wait, so a missing barrier lets one run far ahead of the others.
#pragma once
#include <math.h>
#include <string.h>

#include "ptx.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("block_memory")))

struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx;
extern unsigned char *dynamic_shared;

void __syncthreads();
// Waits for the lanes in `mask`, and returns what each of the warp's 32 gave.
const unsigned long long *meet_warp(unsigned mask, unsigned long long value);
int own_thread();
inline int own_lane() { return own_thread() % 32; }
[[noreturn]] void fault(const char *what);

template <typename T> T __shfl_sync(unsigned mask, T value, int lane) {
  static_assert(sizeof(T) >= 4, "a narrow type would be promoted");
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, &meet_warp(mask, bits)[lane & 31], sizeof value);
  return value;
}

template <typename T> T __shfl_down_sync(unsigned mask, T value, unsigned offset) {
  return __shfl_sync(mask, value, own_lane() + (own_lane() + offset < 32 ? offset : 0));
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, own_lane() ^ bits);
}

// Threads never run at once here. The runner is told, since the order of float sums now shows.
extern bool has_added_floats;
template <typename T, typename F> T atomically(T *place, F update) {
  T old = *place;
  *place = update(old);
  return old;
}
template <typename T> T atomicAdd(T *place, T x) {
  has_added_floats |= T(0.5) != 0;
  auto flushed = [](T y) { return sizeof(T) == 4 && fpclassify(y) == FP_SUBNORMAL ? 0 : y; };
  if constexpr (T(0.5) != 0) return atomically(place, [=](T old) { return flushed(flushed(old) + flushed(x)); });
  else return atomically(place, [=](T old) { return T((unsigned long long)old + x); });
}
template <typename T> T atomicMin(T *place, T x) { return atomically(place, [=](T old) { return x < old ? x : old; }); }
template <typename T> T atomicMax(T *place, T x) { return atomically(place, [=](T old) { return x > old ? x : old; }); }
template <typename T> T atomicAnd(T *place, T x) { return atomically(place, [=](T old) { return old & x; }); }
template <typename T> T atomicOr(T *place, T x) { return atomically(place, [=](T old) { return old | x; }); }
template <typename T> T atomicXor(T *place, T x) { return atomically(place, [=](T old) { return old ^ x; }); }
template <typename T> T atomicCAS(T *place, T seen, T x) {
  return atomically(place, [=](T old) { return old == seen ? x : old; });
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }

// What a kernel's parameter is made from: the 8 bytes that the launch has for it.
struct Argument {
  void *slot;
  template <typename T> operator T() const { T value; memcpy(&value, slot, sizeof value); return value; }
};
void run_kernel(int number, Argument *arguments);
