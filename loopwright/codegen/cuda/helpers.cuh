// A source gets the paragraphs of this file that it uses. Each defines one name.

// Keeps NaN, which fminf would drop.
template <typename T> __device__ __forceinline__ T lw_min(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4 && T(0.5) != 0) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  }
#endif
  return a < b || a != a ? a : b;
}

// Keeps NaN, which fmaxf would drop.
template <typename T> __device__ __forceinline__ T lw_max(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4 && T(0.5) != 0) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

// Wraps, where signed arithmetic would be undefined.
template <typename T> __device__ __forceinline__ T lw_add(T a, T b) {
  return T((unsigned long long)a + (unsigned long long)b);
}

// Wraps, where signed arithmetic would be undefined.
template <typename T> __device__ __forceinline__ T lw_sub(T a, T b) {
  return T((unsigned long long)a - (unsigned long long)b);
}

// Wraps, where signed arithmetic would be undefined.
template <typename T> __device__ __forceinline__ T lw_mul(T a, T b) {
  return T((unsigned long long)a * (unsigned long long)b);
}

template <typename T> __device__ __forceinline__ T lw_neg(T a) { return lw_sub(T(0), a); }

template <typename T> __device__ __forceinline__ T lw_abs(T a) { return a > 0 ? a : lw_neg(a); }

// Rounds down, and gives 0 for a divisor of 0.
template <typename T> __device__ __forceinline__ T lw_floordiv(T a, T b) {
  if (b == 0 || (T(-1) < T(1) && b == T(-1))) return lw_mul(a, b);
  return T(a / b - (a % b != 0 && (a % b > 0) != (b > 0)));
}

// Takes the sign of the divisor, and gives 0 for a divisor of 0.
template <typename T> __device__ __forceinline__ T lw_mod(T a, T b) {
  return b == 0 ? b : lw_sub(a, lw_mul(lw_floordiv(a, b), b));
}

// A count that is out of range shifts every bit out.
template <typename T> __device__ __forceinline__ T lw_shl(T a, T count) {
  return (unsigned long long)count < 8 * sizeof(T) ? T((unsigned long long)a << count) : T(0);
}

// A count that is out of range shifts every bit out.
template <typename T> __device__ __forceinline__ T lw_shr(T a, T count) {
  return T((unsigned long long)count < 8 * sizeof(T) ? a >> count : a >> (8 * sizeof(T) - 1) >> 1);
}

template <typename T> __device__ __forceinline__ T lw_popcount(T a) {
  return T(__popcll((unsigned long long)a << (64 - 8 * sizeof(T))));
}

// Truncates a float to an integer in [low, high]. NaN gives 0.
template <typename T, typename F> __device__ __forceinline__ T lw_saturate(F x, T low, T high) {
  return x != x ? T(0) : x <= F(low) ? low : x >= F(high) ? high : T(x);
}

template <typename T, typename F> __device__ __forceinline__ T lw_bitcast(F x) {
  T same;
  memcpy(&same, &x, sizeof(T));
  return same;
}

// An index that is out of range fails the call. Other threads may wait for this one, so it goes on.
__device__ __forceinline__ long long lw_checked(long long index, long long extent, int *failed) {
  if (0 <= index && index < extent) return index;
  *failed = 1;
  return 0;
}

// Copies N elements with one load and one store, or else zeros. Both places are aligned to that many.
template <int N, typename T> __device__ __forceinline__ void lw_copy(T *to, const T *from, bool is_inside = true) {
  struct alignas(N * sizeof(T)) Vector { T lanes[N]; };
  Vector vector = {};
  if (is_inside) vector = *reinterpret_cast<const Vector *>(from);
  *reinterpret_cast<Vector *>(to) = vector;
}

// Gives 0 in place of a subnormal result, which saves three instructions of the four.
__device__ __forceinline__ float lw_exp2_flushed(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
