// What the instructions work on, and how their opcodes are read.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

// PTX's names for the types.
using u8 = uint8_t;
using s8 = int8_t;
using u16 = uint16_t;
using s16 = int16_t;
using u32 = uint32_t;
using s32 = int32_t;
using u64 = uint64_t;
using s64 = int64_t;
using f32 = float;
using f64 = double;

constexpr int LANES = 32;
using Mask = u32;  // a bit for each lane
constexpr Mask ALL_LANES = ~0u;
using Register = std::array<u64, LANES>;  // a narrower value, or a predicate, is in the low bits

template <class T> T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, f32>) return std::bit_cast<f32>(u32(bits));
  else if constexpr (std::is_same_v<T, f64>) return std::bit_cast<f64>(bits);
  else return T(bits);
}

// A signed number is extended, as a load or a conversion into a wider register does.
template <class T> u64 to_bits(T value) {
  if constexpr (std::is_same_v<T, f32>) return std::bit_cast<u32>(value);
  else if constexpr (std::is_same_v<T, f64>) return std::bit_cast<u64>(value);
  else return u64(value);
}

template <class Work> void for_lanes(Mask mask, Work work) {
  for (; mask; mask &= mask - 1) work(std::countr_zero(mask));
}

// Thrown to end the launch.
struct Fault {
  const char* what;
};

class Memory;
struct Warp;
using Handler = void (*)(Warp&);
enum Flow : s32 { STRAIGHT, BRANCH, RETURN, BARRIER, CALL };

struct Instruction {
  Handler execute;  // if the flow is straight
  s64 offset;       // added to its address
  Flow flow;
  s32 detail;  // what else the handler needs of the opcode, such as the length of a vector
  s32 guard;   // the predicate's register, or -1
  s32 negated;
  s32 target;        // of a branch
  s32 operands[24];  // registers, in the order of the text: results first
};

struct Warp {
  int index;  // in its program
  Register* registers;
  Memory* memory;
  std::array<int, LANES> next;  // each lane's next instruction
  Mask finished;

  const Instruction* instruction;  // the one being executed
  Mask active;                     // the lanes that execute it

  Register& operator[](int operand) { return registers[instruction->operands[operand]]; }

  void set(int operand, const Register& values) {
    Register& target = (*this)[operand];
    if (active == ALL_LANES) target = values;
    else for_lanes(active, [&](int lane) { target[lane] = values[lane]; });
  }
};

// Words between dots, such as "ld.global.v2.b32". The first is its name and the last its type.
struct Opcode {
  std::string_view text;

  std::string_view name() const { return text.substr(0, text.find('.')); }
  std::string_view type() const { return text.substr(text.rfind('.') + 1); }
  Opcode without_type() const { return {text.substr(0, text.rfind('.'))}; }
  bool has(std::string_view word) const {
    return type() == word || (text.find('.') != text.npos && without_type().has(word));
  }
};

// The handler that `choose` gives for a zero of the named type, or null.
template <class Choose> Handler for_type(std::string_view type, Choose choose) {
  if (type == "b8" || type == "u8") return choose(u8());
  if (type == "b16" || type == "u16") return choose(u16());
  if (type == "b32" || type == "u32" || type == "pred") return choose(u32());
  if (type == "b64" || type == "u64") return choose(u64());
  if (type == "s8") return choose(s8());
  if (type == "s16") return choose(s16());
  if (type == "s32") return choose(s32());
  if (type == "s64") return choose(s64());
  if (type == "f32") return choose(f32());
  if (type == "f64") return choose(f64());
  return nullptr;
}
