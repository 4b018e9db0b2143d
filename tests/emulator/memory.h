// Global, shared and local memory, with a check of every access.
//
// Threads run one after another here, so a race cannot show as a wrong value. Each element of a tensor
// remembers who wrote it and who read it, and a second access that nothing orders is a fault.
#pragma once
#include <vector>

#include "state.h"

constexpr int REGION_BITS = 40;  // the bits of an address above these say which tensor it is meant for
constexpr int LOCAL_BYTES = 256;  // of each thread

struct Region {
  u8* data;
  u64 start;  // the address that the kernel is given
  u64 bytes;
  u64 element_bytes;
};

// Who touched an element, and when.
struct Access {
  static constexpr u32 NOBODY = 0, SEVERAL = ~0u;
  u32 program = NOBODY;
  u32 barriers = 0;  // how many the program had passed
  u32 thread = 0;

  // Nothing orders two programs. Only a barrier orders two threads of one program.
  bool races_with(const Access& now) const {
    if (program == NOBODY) return false;
    return program != now.program || (barriers == now.barriers && thread != now.thread);
  }

  // Stand for the earlier readers and this one together.
  void add(const Access& now) {
    if (!races_with(now)) *this = now;
    else if (program != now.program) program = SEVERAL;
    else thread = SEVERAL;
  }
};

struct History {
  Access write, reads;
};

class Memory {
 public:
  Memory(const Region* regions, int n_regions, int shared_bytes, int n_warps)
      : regions(regions),
        histories(n_regions),
        shared_data(shared_bytes),
        local_data(n_warps * LANES * LOCAL_BYTES) {
    for (int i = 0; i < n_regions; i++) histories[i].resize(regions[i].bytes / regions[i].element_bytes);
  }

  void start_program() {
    now = {now.program + 1};
    std::fill(shared_data.begin(), shared_data.end(), 0xff);  // NaN, if it is read before it is written
  }

  void pass_barrier() { now.barriers++; }

  u8* global(u64 address, u64 bytes, int thread, bool writing) {
    u64 index = address >> REGION_BITS;
    if (index >= histories.size()) throw Fault{"an address is out of bounds"};
    const Region& region = regions[index];
    u64 offset = address - region.start;
    check(address, offset, bytes, region.bytes);
    now.thread = thread;
    int shift = std::countr_zero(region.element_bytes);
    for (u64 element = offset >> shift; element <= (offset + bytes - 1) >> shift; element++) {
      History& history = histories[index][element];
      if (history.write.races_with(now)) throw Fault{"a race with another thread's write"};
      if (writing && history.reads.races_with(now)) throw Fault{"a race with another thread's read"};
      if (writing) history.write = now;
      else history.reads.add(now);
    }
    return region.data + offset;
  }

  // Races here would be the compiler's, which alone places data and barriers in shared memory.
  u8* shared(u32 address, u64 bytes) {
    check(address, address, bytes, shared_data.size());
    return &shared_data[address];
  }

  u8* local(u64 address, u64 bytes, int thread) {
    check(address, address, bytes, LOCAL_BYTES);
    return &local_data[thread * LOCAL_BYTES + address];
  }

 private:
  // An address before the start gives an offset that has wrapped around to a huge one.
  static void check(u64 address, u64 offset, u64 bytes, u64 size) {
    if (offset >= size || offset + bytes > size) throw Fault{"an address is out of bounds"};
    if (address & (bytes - 1)) throw Fault{"an address is misaligned"};
  }

  const Region* regions;
  std::vector<std::vector<History>> histories;
  std::vector<u8> shared_data, local_data;
  Access now;
};
