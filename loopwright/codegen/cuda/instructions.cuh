// The instructions that the passes select, as paragraphs like those of helpers.cuh.

__device__ __forceinline__ unsigned lw_shared_address(const void *place) {
  return (unsigned)__cvta_generic_to_shared(place);
}

// Starts to copy N elements from global to shared memory, or else to fill them with zeros.
template <int N, typename T>
__device__ __forceinline__ void lw_copy_async(T *to, const T *from, bool is_inside = true) {
  constexpr int bytes = N * sizeof(T);
  if constexpr (bytes == 16)  // the only size that can go past the level 1 cache
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(lw_shared_address(to)), "l"(from), "r"(is_inside ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(lw_shared_address(to)), "l"(from), "n"(bytes), "r"(is_inside ? bytes : 0) : "memory");
}

__device__ __forceinline__ void lw_commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this thread's copies, except those of the last few commits.
template <int Pending> __device__ __forceinline__ void lw_await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

// The tensor maps of a kernel, of 16 words each.
template <int N> struct __align__(64) lw_tensor_maps { unsigned long long words[N][16]; };

// An arrival is an mbarrier that counts the bytes of copies. Each use of it is one phase.
__device__ __forceinline__ void lw_prepare_arrival(void *arrival) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(lw_shared_address(arrival)) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int N> __device__ __forceinline__ void lw_expect_bytes(void *arrival) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(lw_shared_address(arrival)), "n"(N) : "memory");
}

// Starts to copy the box whose first element is at [e, d, c, b, a].
template <int... Box>
__device__ __forceinline__ void lw_copy_box(void *to, void *arrival, const void *map, int a, int b, int c, int d, int e) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               :: "r"(lw_shared_address(to)), "l"(map), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e),
                  "r"(lw_shared_address(arrival)) : "memory");
}

__device__ __forceinline__ void lw_await_arrival(void *arrival, int parity) {
  for (unsigned is_done = 0; !is_done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(is_done) : "r"(lw_shared_address(arrival)), "r"(parity) : "memory");
}

// Loads four matrices of 8 rows of 16 bytes. Each lane names one row, and gets a word of each matrix.
template <int IsTransposed> __device__ __forceinline__ void lw_load_matrices(void *to, const void *row) {
  unsigned *x = (unsigned *)to;
  if constexpr (IsTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(lw_shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(lw_shared_address(row)) : "memory");
}

// Rounds to the nearest TF32. The tensor cores would truncate.
template <int N> __device__ __forceinline__ void lw_round_to_tf32(float *x) {
#pragma unroll
  for (int n = 0; n < N; ++n) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(((unsigned *)x)[n]) : "f"(x[n]));
}

// Four lanes in a row each hold four words. Afterwards lane q has word q of each of them.
__device__ __forceinline__ void lw_transpose_words(void *words) {
  unsigned *x = (unsigned *)words;
#pragma unroll
  for (int far = 1; far < 4; far *= 2) {
    const bool is_upper = threadIdx.x & far;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (n & far) continue;
      const unsigned other = __shfl_xor_sync(~0u, is_upper ? x[n] : x[n + far], far);
      x[n] = is_upper ? other : x[n];
      x[n + far] = is_upper ? x[n + far] : other;
    }
  }
}

// Lets wgmma see what this thread has stored to shared memory.
__device__ __forceinline__ void lw_fence_shared() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Keeps the compiler from moving the uses of N words of registers across a wgmma's fence or wait.
template <int N, typename T> __device__ __forceinline__ void lw_pin(T *x) {
#pragma unroll
  for (int n = 0; n < N; ++n)
    if constexpr (sizeof(T) == 4) asm volatile("" : "+f"(x[n]) :: "memory");
    else asm volatile("" : "+r"(((unsigned *)x)[n]) :: "memory");
}

__device__ __forceinline__ void lw_begin_products() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

__device__ __forceinline__ void lw_commit_products() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}

// Waits for this warp's products, except those of the last few commits.
template <int Pending> __device__ __forceinline__ void lw_await_products() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
#endif
}

// Describes a swizzled tile for wgmma. Its panels are Stride bytes apart, with rows of Panel bytes.
template <int Panel, int Stride> __device__ __forceinline__ unsigned long long lw_descriptor(const void *tile) {
  constexpr unsigned mode = Panel == 128 ? 1 : Panel == 64 ? 2 : 3, eight_rows = 8 * Panel;
  unsigned long long both;  // put together last, or the arithmetic would be on 64 bits
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(both) : "r"((lw_shared_address(tile) & 0x3FFFF) >> 4 | Stride >> 4 << 16), "r"(eight_rows >> 4 | mode << 30));
  return both;
}

// Loads 16 x 16 halves of such a tile from row `first` on, for a GPU that lacks wgmma.
template <int IsTransposed, int Panel, int Stride>
__device__ __forceinline__ void lw_load_described(unsigned *to, const void *tile, int first) {
  const int lane = threadIdx.x % 32, row = first + lane / 8 % 2 * 8, step = lane / 16 * 8;
  const int line = (IsTransposed ? step : row) + lane % 8, along = 2 * (IsTransposed ? row : step);
  const unsigned start = lw_shared_address(tile), at = start + along / Panel * Stride + line * Panel + along % Panel;
  lw_load_matrices<IsTransposed>(to, (const char *)tile + int((at ^ (at >> 3 & (Panel - 16))) - start));
}

template <typename T> __device__ __forceinline__ auto lw_word(T x) {
  if constexpr (sizeof(T) == 4) return lw_bitcast<unsigned>(x);
  else return lw_bitcast<unsigned long long>(x);
}

// Stores `value` if the place still has the bits of `old`. Otherwise it updates `old`, to try again.
template <typename T> __device__ __forceinline__ bool lw_swapped(T *place, T &old, T value) {
  using Word = decltype(lw_word(old));
  const Word expected = lw_word(old), seen = atomicCAS((Word *)place, expected, lw_word(value));
  old = lw_bitcast<T>(seen);
  return seen == expected;
}

// The hardware's float32 sum flushes subnormals. That cannot matter if `value` is not tiny.
template <typename T> __device__ __forceinline__ void lw_atomic_add(T *place, T value) {
  if constexpr (T(0.5) == 0) atomicAdd((decltype(lw_word(value)) *)place, lw_word(value));
  else if (sizeof(T) == 8 || fabsf(value) > 0x1p-100f) atomicAdd(place, value);
  else for (T old = *place; lw_word(old + value) != lw_word(old) && !lw_swapped(place, old, old + value);) {}
}

template <typename T> __device__ __forceinline__ void lw_atomic_min(T *place, T value) {
  if constexpr (T(0.5) == 0) atomicMin(place, value);
  else for (T old = *place; !(old < value) && !lw_swapped(place, old, lw_min(old, value));) {}
}

template <typename T> __device__ __forceinline__ void lw_atomic_max(T *place, T value) {
  if constexpr (T(0.5) == 0) atomicMax(place, value);
  else for (T old = *place; !(old > value) && !lw_swapped(place, old, lw_max(old, value));) {}
}

template <typename T> __device__ __forceinline__ void lw_atomic_and(T *place, T value) { atomicAnd(place, value); }

template <typename T> __device__ __forceinline__ void lw_atomic_or(T *place, T value) { atomicOr(place, value); }

template <typename T> __device__ __forceinline__ void lw_atomic_xor(T *place, T value) { atomicXor(place, value); }
