// The instructions that take registers of one lane to a register of that lane.
#pragma once
#include <limits>

#include "state.h"

// The handler for `result = formula(a, b, c)`, with arguments of these types. A formula may take fewer.
template <class Result, class A = Result, class B = A, class C = A, class Formula> Handler lanewise(Formula) {
  return [](Warp& warp) {
    const Register &as = warp[1], &bs = warp[2], &cs = warp[3];
    Register results;
    for (int lane = 0; lane < LANES; lane++) {
      A a = from_bits<A>(as[lane]);
      B b = from_bits<B>(bs[lane]);
      C c = from_bits<C>(cs[lane]);
      if constexpr (std::is_invocable_v<Formula, A>) results[lane] = to_bits<Result>(Formula()(a));
      else if constexpr (std::is_invocable_v<Formula, A, B>) results[lane] = to_bits<Result>(Formula()(a, b));
      else results[lane] = to_bits<Result>(Formula()(a, b, c));
    }
    warp.set(0, results);
  };
}

// A subnormal number is zero to an instruction marked "ftz".
inline f32 flushed(f32 x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }

// An approximate instruction is off by up to `ulps`, so that no kernel can rely on its being exact.
inline f32 rough(f32 x, int ulps) {
  if (!(std::abs(x) > 1e-37f && std::abs(x) < 1e37f)) return x;
  u32 bits = to_bits(x), hash = bits * 2654435761u >> 16;
  return from_bits<f32>(bits + hash % (2 * ulps + 1) - ulps);
}

inline Handler approximate(Opcode op) {
  if (op.text == "sqrt.approx.ftz.f32")
    return lanewise<f32>([](f32 a) { return rough(std::sqrt(flushed(a)), 1); });
  if (op.text == "ex2.approx.ftz.f32")
    return lanewise<f32>([](f32 a) { return flushed(rough(std::exp2(a), 2)); });
  if (op.text == "ex2.approx.f32") return lanewise<f32>([](f32 a) { return rough(std::exp2(a), 2); });
  if (op.text == "div.full.f32") return lanewise<f32>([](f32 a, f32 b) { return rough(a / b, 2); });
  if (op.text == "abs.ftz.f32") return lanewise<f32>([](f32 a) { return std::abs(flushed(a)); });
  return nullptr;
}

template <class T> Handler floating(Opcode op) {
  auto name = op.name();
  if (name == "fma") return lanewise<T>([](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "div") return lanewise<T>([](T a, T b) { return a / b; });
  if (name == "rcp") return lanewise<T>([](T a) { return 1 / a; });
  if (name == "sqrt") return lanewise<T>([](T a) { return std::sqrt(a); });
  if (name == "abs") return lanewise<T>([](T a) { return std::abs(a); });
  if (name == "min") return lanewise<T>([](T a, T b) { return std::fmin(a, b); });
  if (name == "max") return lanewise<T>([](T a, T b) { return std::fmax(a, b); });
  return nullptr;
}

template <class T> Handler integer(Opcode op) {
  using Wide = std::conditional_t<std::is_signed_v<T>, s64, u64>;
  using Widest = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  constexpr u32 BITS = 8 * sizeof(T);
  auto name = op.name();
  if (op.has("wide") && name == "mul") return lanewise<Wide, T>([](T a, T b) { return Wide(a) * b; });
  if (op.has("wide")) return lanewise<Wide, T, T, Wide>([](T a, T b, Wide c) { return Wide(a) * b + c; });
  if (op.has("hi") && name == "mul") return lanewise<T>([](T a, T b) { return Widest(a) * b >> BITS; });
  if (op.has("lo") && name == "mad") return lanewise<T>([](T a, T b, T c) { return a * b + c; });
  // Masked lanes may divide by zero, which a card survives.
  if (name == "div") return lanewise<T>([](T a, T b) { return b ? T(Widest(a) / b) : T(-1); });
  if (name == "rem") return lanewise<T>([](T a, T b) { return b ? T(Widest(a) % b) : T(-1); });
  if (name == "abs") return lanewise<T>([](T a) { return a < 0 ? T(-a) : a; });
  if (name == "min") return lanewise<T>([](T a, T b) { return std::min(a, b); });
  if (name == "max") return lanewise<T>([](T a, T b) { return std::max(a, b); });
  if (name == "and") return lanewise<T>([](T a, T b) { return a & b; });
  if (name == "or") return lanewise<T>([](T a, T b) { return a | b; });
  if (name == "xor") return lanewise<T>([](T a, T b) { return a ^ b; });
  if (name == "not") return lanewise<T>([](T a) { return ~a; });
  if (name == "shl") return lanewise<T, T, u32>([](T a, u32 n) { return n < BITS ? T(a << n) : T(0); });
  if (name == "shr")
    return lanewise<T, T, u32>([](T a, u32 n) { return n < BITS ? T(a >> n) : T(-(a < 0)); });
  if (name == "bfe")  // a field of bits, which the compiler keeps inside the register
    return lanewise<T, T, u8, u8>([](T a, u8 at, u8 n) { return T(a << (BITS - at - n)) >> (BITS - n); });
  return nullptr;
}

// setp. `detail` has a bit for each outcome in which the comparison holds.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class T> void compare(Warp& warp) {
  const Register &as = warp[1], &bs = warp[2];
  Register results;
  for (int lane = 0; lane < LANES; lane++) {
    T a = from_bits<T>(as[lane]), b = from_bits<T>(bs[lane]);
    int outcome = a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
    results[lane] = (outcome & warp.instruction->detail) != 0;
  }
  warp.set(0, results);
}

inline int outcomes(std::string_view relation) {
  if (relation == "lt") return LESS;
  if (relation == "le") return LESS | EQUAL;
  if (relation == "eq") return EQUAL;
  if (relation == "ne") return LESS | GREATER;
  if (relation == "ge") return GREATER | EQUAL;
  if (relation == "gt") return GREATER;
  if (relation == "num") return LESS | EQUAL | GREATER;
  if (relation == "nan") return UNORDERED;
  return relation.ends_with('u') ? UNORDERED | outcomes(relation.substr(0, 2)) : 0;
}

// A whole number as a To. Integers saturate, and take NaN to zero.
template <class To> To fitted(f64 whole) {
  using Limits = std::numeric_limits<To>;
  if (std::is_floating_point_v<To>) return whole;
  if (std::isnan(whole)) return 0;
  if (whole <= f64(Limits::lowest())) return Limits::lowest();
  return whole >= f64(Limits::max()) ? Limits::max() : To(whole);
}

// cvt.rounding.To.From
template <class To, class From> Handler conversion(Opcode op) {
  if constexpr (std::is_floating_point_v<From>) {
    if (op.has("rni")) return lanewise<To, From>([](From a) { return fitted<To>(std::nearbyint(a)); });
    if (op.has("rzi")) return lanewise<To, From>([](From a) { return fitted<To>(std::trunc(a)); });
    if (op.has("rmi")) return lanewise<To, From>([](From a) { return fitted<To>(std::floor(a)); });
    if (op.has("rpi")) return lanewise<To, From>([](From a) { return fitted<To>(std::ceil(a)); });
  }
  return lanewise<To, From>([](From a) { return a; });
}

// unpack {low, high}, whole
inline void unpack(Warp& warp) {
  for_lanes(warp.active, [&](int lane) {
    u64 whole = warp[2][lane];
    warp[0][lane] = u32(whole);
    warp[1][lane] = whole >> 32;
  });
}

inline Handler arithmetic(Opcode op, s32& detail) {
  auto name = op.name();
  if (op.has("approx") || op.has("full") || op.has("ftz")) return approximate(op);
  for (auto unknown : {"rz", "rm", "rp", "sat", "cc", "NaN"})
    if (op.has(unknown)) return nullptr;
  if (op.text == "unpack.b64") return unpack;
  if (op.text == "pack.b64")
    return lanewise<u64, u32>([](u32 low, u32 high) { return u64(high) << 32 | low; });
  if (op.text == "shf.l.wrap.b32")
    return lanewise<u32>([](u32 low, u32 high, u32 n) { return (u64(high) << 32 | low) << (n % 32) >> 32; });
  if (name == "selp") return lanewise<u64>([](u64 a, u64 b, u64 predicate) { return predicate & 1 ? a : b; });
  return for_type(op.type(), [&]<class T>(T) -> Handler {
    if (name == "cvt")
      return for_type(op.without_type().type(), [op]<class To>(To) { return conversion<To, T>(op); });
    if (name == "setp") return (detail = outcomes(op.without_type().type())) ? compare<T> : nullptr;
    if (name == "mov" || name == "cvta" || op.has("param")) return lanewise<T>([](T a) { return a; });
    if constexpr (sizeof(T) == 1) return nullptr;  // PTX does no arithmetic on bytes
    else if (name == "add") return lanewise<T>([](T a, T b) { return a + b; });
    else if (name == "sub") return lanewise<T>([](T a, T b) { return a - b; });
    else if (name == "neg") return lanewise<T>([](T a) { return -a; });
    else if (name == "mul" && !op.has("wide") && !op.has("hi"))
      return lanewise<T>([](T a, T b) { return a * b; });
    else if constexpr (std::is_floating_point_v<T>) return floating<T>(op);
    else return integer<T>(op);
  });
}
