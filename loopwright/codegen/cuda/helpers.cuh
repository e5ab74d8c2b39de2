// A source gets the paragraphs of this file that it uses. Each defines one name.

// Keeps NaN, which fminf would drop.
template <typename T> __device__ __forceinline__ T lw_min(T a, T b) {
  return a < b || a != a ? a : b;
}

// Keeps NaN, which fmaxf would drop.
template <typename T> __device__ __forceinline__ T lw_max(T a, T b) {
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

// Copies N elements with one load and one store. Both places are aligned to that many.
template <int N, typename T> __device__ __forceinline__ void lw_copy(T *to, const T *from) {
  struct alignas(N * sizeof(T)) Vector { T lanes[N]; };
  *reinterpret_cast<Vector *>(to) = *reinterpret_cast<const Vector *>(from);
}

// A tile of sums, spread over the registers of a warp.
template <int M, int N, int K> using lw_fragment = wmma::fragment<wmma::accumulator, M, N, K, float>;

// Adds the product of two tiles, whose lines are a pitch apart.
template <typename LayoutA, typename LayoutB, int M, int N, int K, typename T>
__device__ __forceinline__ void lw_multiply_add(
    lw_fragment<M, N, K> &sums, const T *a, int a_pitch, const T *b, int b_pitch) {
  wmma::fragment<wmma::matrix_a, M, N, K, T, LayoutA> left;
  wmma::fragment<wmma::matrix_b, M, N, K, T, LayoutB> right;
  wmma::load_matrix_sync(left, a, a_pitch);
  wmma::load_matrix_sync(right, b, b_pitch);
  wmma::mma_sync(sums, left, right, sums);
}

// Stores the sums where any lane can read them, once all have read what was there.
template <int M, int N, int K>
__device__ __forceinline__ void lw_unpack(const lw_fragment<M, N, K> &sums, float *to, int pitch) {
  __syncwarp();
  wmma::store_matrix_sync(to, sums, pitch, wmma::mem_row_major);
  __syncwarp();
}
