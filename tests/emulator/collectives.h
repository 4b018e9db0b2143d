// The instructions in which all lanes of a warp take part. Their layouts are those of the PTX manual.
#pragma once
#include "transfers.h"

inline void require_all_lanes(Warp& warp) {
  if (warp.active != ALL_LANES) throw Fault{"only part of a warp reached a collective instruction"};
}

// shfl result, value, lane or its xor, clamp, members
template <bool butterfly> void shuffle(Warp& warp) {
  require_all_lanes(warp);
  if (u32(warp[3][0]) != LANES - 1) throw Fault{"the emulator lacks shuffles within part of a warp"};
  const Register &values = warp[1], &sources = warp[2];
  Register results;
  for (int lane = 0; lane < LANES; lane++)
    results[lane] = values[(sources[lane] ^ (butterfly ? lane : 0)) % LANES];
  warp[0] = results;
}

// redux result, value, members
template <class T, class Combine> Handler reduction(Combine) {
  return [](Warp& warp) {
    require_all_lanes(warp);
    T total = warp[1][0];
    for (int lane = 1; lane < LANES; lane++) total = Combine()(total, T(warp[1][lane]));
    warp[0].fill(to_bits(total));
  };
}

// ldmatrix {words}, [row] and stmatrix [row], {words}, for `detail` matrices of 8 rows of 4 words.
// Lane 8 k + r gives the address of row r of matrix k, and lane 4 r + c holds word c of each row r.
template <bool loads> void move_matrices(Warp& warp) {
  require_all_lanes(warp);
  int count = warp.instruction->detail;
  std::array<u32*, LANES> rows;
  for (int lane = 0; lane < 8 * count; lane++)
    rows[lane] = (u32*)locate<SHARED>(warp, loads ? count : 0, lane, 16, !loads);
  for (int k = 0; k < count; k++)
    for (int lane = 0; lane < LANES; lane++) {
      u32& word = rows[8 * k + lane / 4][lane % 4];
      if (loads) warp[k][lane] = word;
      else word = warp[1 + k][lane];
    }
}

// Tensor cores drop the last 13 bits of a float32 factor, and round their sums towards zero.
template <class T> f64 factor(u64 bits) { return from_bits<T>(sizeof(T) == 4 ? bits & 0xffffe000 : bits); }

template <class T> u64 towards_zero(f64 sum) {
  T nearest = sum;
  return to_bits(nearest) - (std::abs(nearest) > std::abs(sum));
}

// mma {D}, {A}, {B}, {C}: D = A B + C, with A of M x K and B of K x 8, each spread over the lanes.
template <class T, int M, int K> void multiply_matrices(Warp& warp) {
  require_all_lanes(warp);
  constexpr int N_A = M * K / LANES, N_B = K * 8 / LANES, N_C = M * 8 / LANES, BANDS = M / 8;
  constexpr int FIRST_A = N_C, FIRST_B = FIRST_A + N_A, FIRST_C = FIRST_B + N_B;
  f64 a[M][K], b[K][8];
  for (int lane = 0; lane < LANES; lane++) {
    int group = lane / 4, member = lane % 4;
    for (int i = 0; i < N_A; i++)
      a[group + 8 * (i % BANDS)][member + 4 * (i / BANDS)] = factor<T>(warp[FIRST_A + i][lane]);
    for (int i = 0; i < N_B; i++) b[member + 4 * i][group] = factor<T>(warp[FIRST_B + i][lane]);
  }
  for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < N_C; i++) {
      int row = lane / 4 + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
      f64 sum = from_bits<T>(warp[FIRST_C + i][lane]);
      for (int k = 0; k < K; k++) sum += a[row][k] * b[k][column];
      warp[i][lane] = towards_zero<T>(sum);
    }
}

inline Handler collective(Opcode op, s32& detail) {
  auto name = op.name();
  if (op.text == "bar.warp.sync") return require_all_lanes;
  if (name == "shfl" && op.has("idx")) return shuffle<false>;
  if (name == "shfl" && op.has("bfly")) return shuffle<true>;
  if (name == "mma" && op.has("tf32") && op.has("m16n8k8")) return multiply_matrices<f32, 16, 8>;
  if (name == "mma" && op.has("f64") && op.has("m8n8k4")) return multiply_matrices<f64, 8, 4>;
  if (name == "mma" && op.has("f64") && op.has("m16n8k16")) return multiply_matrices<f64, 16, 16>;
  if ((name == "ldmatrix" || name == "stmatrix") && op.has("m8n8") && !op.has("trans")) {
    detail = op.has("x4") ? 4 : op.has("x2") ? 2 : 1;
    return name == "ldmatrix" ? move_matrices<true> : move_matrices<false>;
  }
  if (name == "redux" && op.type() == "s32") {
    if (op.has("min")) return reduction<s32>([](s32 a, s32 b) { return std::min(a, b); });
    if (op.has("max")) return reduction<s32>([](s32 a, s32 b) { return std::max(a, b); });
    if (op.has("add")) return reduction<s32>([](s32 a, s32 b) { return a + b; });
  }
  return nullptr;
}
