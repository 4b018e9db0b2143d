// ld and st. An instruction's `detail` is the length of its vector.
#pragma once
#include "memory.h"

enum Space { GLOBAL, SHARED, LOCAL };

template <Space space> u8* locate(Warp& warp, int operand, int lane, u64 bytes, bool writing) {
  u64 address = warp[operand][lane] + warp.instruction->offset;
  int thread = warp.index * LANES + lane;
  if (space == SHARED) return warp.memory->shared(address, bytes);
  if (space == LOCAL) return warp.memory->local(address, bytes, thread);
  return warp.memory->global(address, bytes, thread, writing);
}

// ld {values}, [address]
template <Space space, class T> void load(Warp& warp) {
  int length = warp.instruction->detail;
  for_lanes(warp.active, [&](int lane) {
    const T* source = (T*)locate<space>(warp, length, lane, length * sizeof(T), false);
    for (int k = 0; k < length; k++) warp[k][lane] = to_bits(source[k]);
  });
}

// st [address], {values}
template <Space space, class T> void store(Warp& warp) {
  int length = warp.instruction->detail;
  for_lanes(warp.active, [&](int lane) {
    T* target = (T*)locate<space>(warp, 0, lane, length * sizeof(T), true);
    for (int k = 0; k < length; k++) target[k] = from_bits<T>(warp[1 + k][lane]);
  });
}

inline Handler transfer(Opcode op, s32& detail) {
  detail = op.has("v4") ? 4 : op.has("v2") ? 2 : 1;
  return for_type(op.type(), [op]<class T>(T) -> Handler {
    bool loads = op.name() == "ld";
    if (op.has("global")) return loads ? load<GLOBAL, T> : store<GLOBAL, T>;
    if (op.has("shared") || op.has("shared::cta")) return loads ? load<SHARED, T> : store<SHARED, T>;
    if (op.has("local")) return loads ? load<LOCAL, T> : store<LOCAL, T>;
    return nullptr;
  });
}
