// WMMA, with the rules of the real one: all 32 lanes must take part, with the same aligned address.
// A lane holds every 32nd sum, so no lane alone can store a tile.
#pragma once

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static int at(int row, int column, int pitch) { return row * pitch + column; } };
struct col_major { static int at(int row, int column, int pitch) { return column * pitch + row; } };
enum layout_t { mem_row_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = void> struct fragment;
template <int M, int N, int K> struct fragment<accumulator, M, N, K, float> { float x[M * N / 32]; };
template <int M, int N, int K, typename T, typename Layout>
struct fragment<matrix_a, M, N, K, T, Layout> { enum { rows = M, columns = K }; float x[M * K]; };
template <int M, int N, int K, typename T, typename Layout>
struct fragment<matrix_b, M, N, K, T, Layout> { enum { rows = K, columns = N }; float x[K * N]; };

template <typename T> void agree_on(const T *tile, int pitch) {
  auto address = (unsigned long long)tile;
  if (address % 32 || pitch * sizeof(T) % 16) fault("a WMMA tile is not aligned");
  if (meet_warp(~0u, address)[0] != address) fault("the lanes of a warp name different WMMA tiles");
}

template <int M, int N, int K>
void fill_fragment(fragment<accumulator, M, N, K, float> &sums, float value) {
  for (float &x : sums.x) x = value;
}

template <typename Use, int M, int N, int K, typename T, typename Layout>
void load_matrix_sync(fragment<Use, M, N, K, T, Layout> &to, const T *tile, int pitch) {
  agree_on(tile, pitch);
  for (int n = 0; n < to.rows * to.columns; ++n)
    to.x[n] = widened(tile[Layout::at(n / to.columns, n % to.columns, pitch)]);
}

template <int M, int N, int K, typename A, typename B>
void mma_sync(fragment<accumulator, M, N, K, float> &result, const A &a, const B &b,
              const fragment<accumulator, M, N, K, float> &sums) {
  for (int n = own_lane(); n < M * N; n += 32) {
    float sum = sums.x[n / 32];
    for (int k = 0; k < K; ++k) sum += a.x[n / N * K + k] * b.x[k * N + n % N];
    result.x[n / 32] = sum;
  }
}

template <int M, int N, int K>
void store_matrix_sync(float *tile, const fragment<accumulator, M, N, K, float> &sums, int pitch, layout_t) {
  agree_on(tile, pitch);
  for (int n = own_lane(); n < M * N; n += 32) tile[n / N * pitch + n % N] = sums.x[n / 32];
}

}  // namespace nvcuda::wmma
