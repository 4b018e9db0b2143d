// Runs a grid of programs one after another, and the warps of each in turn from barrier to barrier.
#include <cstdio>
#include <vector>

#include "arithmetic.h"
#include "collectives.h"
#include "transfers.h"

enum SpecialRegister { THREAD, PROGRAM_X, PROGRAM_Y, PROGRAM_Z };

struct Launch {
  const Instruction* code;
  const u64* registers;  // their first values, the same in every thread
  const Region* regions;
  s32 n_registers, n_regions, n_warps, shared_bytes;
  s32 grid[3];
  s32 failed_at;  // the instruction
  char failure[256];
};

// Make the instruction the warp's current one, for those of these lanes that its guard lets through.
static void fetch(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.instruction = &instruction;
  warp.active = lanes;
  if (instruction.guard < 0) return;
  Mask holds = 0;
  for (int lane = 0; lane < LANES; lane++) holds |= (warp.registers[instruction.guard][lane] & 1) << lane;
  warp.active &= instruction.negated ? ~holds : holds;
}

// Run until every lane has returned or waits at a barrier. The lanes that are furthest behind go first,
// so that those which a branch has parted meet again.
static void advance(Warp& warp, const Instruction* code) {
  Mask running = ~warp.finished;
  while (running) {
    int at = INT32_MAX, ahead = INT32_MAX;
    Mask group = 0;
    for_lanes(running, [&](int lane) { at = std::min(at, warp.next[lane]); });
    for_lanes(running, [&](int lane) {
      if (warp.next[lane] == at) group |= 1u << lane;
      else ahead = std::min(ahead, warp.next[lane]);
    });
    Flow flow;
    do {
      fetch(warp, code[at++], group);
      flow = warp.instruction->flow;
      if (flow == STRAIGHT && warp.active) warp.instruction->execute(warp);
    } while (flow == STRAIGHT && at < ahead);
    for_lanes(group, [&](int lane) { warp.next[lane] = at; });
    if (flow == BRANCH) for_lanes(warp.active, [&](int lane) { warp.next[lane] = warp.instruction->target; });
    if (flow == RETURN) warp.finished |= warp.active;
    if (flow == RETURN || flow == BARRIER) running &= ~warp.active;
    if (flow == CALL && warp.active) throw Fault{"the emulator lacks calls, as in a huge angle's sine"};
  }
  if (warp.finished != ALL_LANES && std::ranges::count(warp.next, warp.next[0]) != LANES)
    throw Fault{"only part of a warp reached a barrier"};
}

// False if the opcode is unknown.
extern "C" int decode(const char* text, Instruction* instruction) {
  Opcode op{text};
  auto name = op.name();
  if (name == "bra") instruction->flow = BRANCH;
  else if (name == "ret") instruction->flow = RETURN;
  else if (name == "call") instruction->flow = CALL;
  else if (op.text == "bar.sync") instruction->flow = BARRIER;
  else if (op.has("sync")) instruction->execute = collective(op, instruction->detail);
  else if ((name == "ld" || name == "st") && !op.has("param"))
    instruction->execute = transfer(op, instruction->detail);
  else instruction->execute = arithmetic(op, instruction->detail);
  return instruction->flow != STRAIGHT || instruction->execute;
}

class Processor {
 public:
  explicit Processor(const Launch& launch)
      : code(launch.code),
        memory(launch.regions, launch.n_regions, launch.shared_bytes, launch.n_warps),
        registers(launch.n_warps * launch.n_registers),
        warps(launch.n_warps) {
    for (int index = 0; index < launch.n_warps; index++) {
      Register* own = &registers[index * launch.n_registers];
      for (int number = 0; number < launch.n_registers; number++) own[number].fill(launch.registers[number]);
      for (int lane = 0; lane < LANES; lane++) own[THREAD][lane] = index * LANES + lane;
      warps[index] = {.index = index, .registers = own, .memory = &memory};
    }
  }

  void run_program(int x, int y, int z) {
    program = {x, y, z};
    memory.start_program();
    for (Warp& warp : warps) {
      for (int axis = 0; axis < 3; axis++) warp.registers[PROGRAM_X + axis].fill(program[axis]);
      warp.next.fill(0);
      warp.finished = 0;
    }
    while (std::ranges::any_of(warps, [](Warp& warp) { return warp.finished != ALL_LANES; })) {
      for (Warp& warp : warps) advance(*(current = &warp), code);
      memory.pass_barrier();
    }
  }

  std::array<int, 3> program;
  Warp* current = nullptr;

 private:
  const Instruction* code;
  Memory memory;
  std::vector<Register> registers;
  std::vector<Warp> warps;
};

// False after a fault, which the launch then describes.
extern "C" int run(Launch* launch) {
  Processor processor(*launch);
  try {
    for (int z = 0; z < launch->grid[2]; z++)
      for (int y = 0; y < launch->grid[1]; y++)
        for (int x = 0; x < launch->grid[0]; x++) processor.run_program(x, y, z);
  } catch (const Fault& fault) {
    auto [x, y, z] = processor.program;
    snprintf(launch->failure, sizeof launch->failure, "%s in program (%d, %d, %d)", fault.what, x, y, z);
    launch->failed_at = processor.current->instruction - launch->code;
    return false;
  }
  return true;
}
