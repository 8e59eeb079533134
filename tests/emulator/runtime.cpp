// Runs a grid one cluster at a time, with a fiber for each thread.
//
// Warps take turns in a random order, and each runs for as long as it can, so a missing barrier gives wrong results.
#include "runtime.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

// swapcontext makes a system call at each switch, which would take most of the time.
extern "C" void switch_stack(void** from, void* to);
asm(R"(.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace emu {

Launch launch;
Thread* self;

namespace {

constexpr size_t STACK_BYTES = (64 << 10) + 192;  // uneven, so that the stacks' tops fall in different cache sets
constexpr size_t GUARD_BYTES = 4096;
constexpr unsigned char POISON = 0xff;  // NaN in every float format
constexpr long MAX_ROUNDS = 1 << 20;

using States = std::map<const void*, std::vector<char>>;

struct Barrier {
  int arrived = 0, votes = 0, result = 0;
  long phase = 0;
};

struct Meeting {
  explicit Meeting(unsigned mask) : mask(mask) {}
  unsigned mask, arrived = 0;
  long phase = 0;
  size_t bytes = 0;
  alignas(16) char values[2][32 * MAX_EXCHANGE_BYTES];
};

struct Warp {
  unsigned live = 0;
  std::list<Meeting> meetings;
};

struct Block {
  std::vector<unsigned char> memory;
  unsigned char* shared;
  int live;
  Barrier barriers[16];
  States states;
};

struct Fiber : Thread {
  void* stack;
  Warp* warp;
  bool (*ready)(void*);
  void* closure;
  const char* waiting_for;
  long cluster_phase;
  States states;
};

std::vector<Block> blocks;
Barrier cluster_barrier;
int cluster_live;
long rounds;
bool paused;
void* scheduler;
void (*kernel)(const void*);
const void* arguments;
std::string error;

Fiber& fiber() { return *static_cast<Fiber*>(self); }

void release_if_full(Barrier& barrier, int threads) {
  if (!barrier.arrived || barrier.arrived != threads) return;
  barrier = {0, 0, barrier.votes, barrier.phase + 1};
  races::end_phase(&barrier);
}

void release_if_full(Meeting& meeting, const Warp& warp) {
  if (meeting.arrived && meeting.arrived == (meeting.mask & warp.live)) meeting.arrived = 0, ++meeting.phase;
}

void run_thread() {
  kernel(arguments);
  Warp& warp = *fiber().warp;
  Block& block = blocks[self->rank];
  warp.live &= ~(1u << lane());
  for (Meeting& meeting : warp.meetings) release_if_full(meeting, warp);
  release_if_full(block.barriers[0], --block.live);
  if (fiber().cluster_phase > cluster_barrier.phase) --cluster_barrier.arrived;
  release_if_full(cluster_barrier, --cluster_live);
  switch_stack(&fiber().stack, scheduler);
}

// Whether any of the warp's threads could run.
bool run_warp(Fiber* lanes) {
  bool ran = false;
  for (bool again = true; again && error.empty(); ran |= again) {
    again = false;
    for (Fiber* f = lanes; f < lanes + 32 && error.empty(); ++f) {
      self = f;
      if (!(f->warp->live >> (f - lanes) & 1) || (f->ready && !f->ready(f->closure))) continue;
      switch_stack(&scheduler, f->stack);
      again = true;
    }
  }
  return ran;
}

void report_deadlock(const std::vector<Fiber>& fibers) {
  error = "deadlock:";
  const char* last = nullptr;
  for (const Fiber& f : fibers) {
    const char* what = f.warp->live >> f.thread.x % 32 & 1 ? f.waiting_for : "nothing";
    if (what != last)
      error += "\n  block " + std::to_string(f.block.x) + ", from thread " + std::to_string(f.thread.x) + ": " + what;
    last = what;
  }
}

void run_cluster(Dim first, char* stacks, std::mt19937& random) {
  const int threads = launch.block.x;
  std::vector<Fiber> fibers(cluster_live = threads * launch.cluster);
  std::vector<Warp> warps(fibers.size() / 32);
  blocks.assign(launch.cluster, {});
  for (Block& block : blocks) {
    block.memory.assign(1024 + launch.shared_bytes + GUARD_BYTES, POISON);
    block.shared = block.memory.data() + -size_t(block.memory.data()) % 1024;
    block.live = threads;
  }
  std::vector<Fiber*> order;
  for (unsigned i = 0; i < fibers.size(); ++i) {
    Fiber& f = fibers[i];
    f.rank = i / threads, f.thread = {i % threads, 0, 0}, f.block = {first.x + f.rank, first.y, first.z};
    f.shared = blocks[f.rank].shared, f.warp = &warps[i / 32], f.warp->live = ~0u;
    void** top = reinterpret_cast<void**>(stacks + (i + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(run_thread), f.stack = top - 8;
    if (i % 32 == 0) order.push_back(&f);
  }
  cluster_barrier = {};
  races::begin_cluster();
  for (rounds = 0; cluster_live && error.empty(); ++rounds) {
    std::shuffle(order.begin(), order.end(), random);
    bool ran = paused = false;
    for (Fiber* lanes : order) ran |= run_warp(lanes);
    if (error.empty() && (!(ran || paused) || rounds > MAX_ROUNDS)) report_deadlock(fibers);
  }
  for (Block& block : blocks)
    if (std::count(block.shared + launch.shared_bytes, block.shared + launch.shared_bytes + GUARD_BYTES, POISON) !=
        GUARD_BYTES)
      error += "a write went past the end of shared memory";
}

}  // namespace

void fail(const char* format, ...) {
  char text[512];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  error = "block " + std::to_string(self->block.x) + ", thread " + std::to_string(self->thread.x) + ": " + text;
  switch_stack(&fiber().stack, scheduler);
  __builtin_unreachable();
}

void wait_until(bool (*ready)(void*), void* closure, const char* what) {
  if (ready(closure)) return;
  Fiber& f = fiber();
  f.ready = ready, f.closure = closure, f.waiting_for = what;
  switch_stack(&f.stack, scheduler);
}

void pause() {
  wait_until([now = rounds] { return paused = true, rounds > now; }, "a polling loop");
}

const void* exchange(const void* value, unsigned long bytes, unsigned mask) {
  if (!(mask >> lane() & 1)) fail("the lane is not in its own mask, %08x", mask);
  auto& meetings = fiber().warp->meetings;
  auto found = std::find_if(meetings.begin(), meetings.end(), [=](Meeting& m) { return m.mask == mask; });
  Meeting& meeting = found == meetings.end() ? meetings.emplace_back(mask) : *found;
  if (meeting.arrived && meeting.bytes != bytes) fail("the lanes of a warp are in different collectives");
  const long phase = meeting.phase;
  char* values = meeting.values[phase % 2];
  memcpy(values + lane() * bytes, value, meeting.bytes = bytes);
  meeting.arrived |= 1u << lane();
  release_if_full(meeting, *fiber().warp);
  wait_until([&] { return meeting.phase > phase; }, "a warp collective");
  return values;
}

int block_barrier(int id, int threads, bool wait, bool vote) {
  Block& block = blocks[self->rank];
  Barrier& barrier = block.barriers[id];
  const long phase = barrier.phase;
  ++barrier.arrived, barrier.votes += vote;
  races::arrive(&barrier);
  release_if_full(barrier, threads ? threads : block.live);
  if (!wait) return 0;
  wait_until([&] { return barrier.phase > phase; }, id ? "a named barrier" : "__syncthreads");
  races::pass(&barrier);
  return barrier.result;
}

void cluster_arrive() {
  if (fiber().cluster_phase++ != cluster_barrier.phase) fail("it arrived at the cluster's barrier twice");
  ++cluster_barrier.arrived;
  races::arrive(&cluster_barrier);
  release_if_full(cluster_barrier, cluster_live);
}

void cluster_wait() {
  wait_until([phase = fiber().cluster_phase] { return cluster_barrier.phase >= phase; }, "the cluster's barrier");
  races::pass(&cluster_barrier);
}

unsigned char* shared_of(int rank) {
  if (rank < 0 || rank >= launch.cluster) fail("the cluster has no block %d", rank);
  if (!blocks[rank].live) fail("it reached into block %d of its cluster, which has ended", rank);
  return blocks[rank].shared;
}

void* state(const void* tag, unsigned long bytes, bool per_block) {
  return (per_block ? blocks[self->rank].states : fiber().states).try_emplace(tag, bytes).first->second.data();
}

// `shape` is the grid, the threads, the shared bytes, the cluster size, whether the launch is dependent, and whether
// the kernel reports to races.cpp.
extern "C" const char* run_grid(void (*entry)(const void*), const void* args, const unsigned* shape, unsigned seed) {
  launch = {{shape[0], shape[1], shape[2]}, {shape[3], 1, 1}, shape[4], int(shape[5]), bool(shape[7]), false};
  kernel = entry, arguments = args, error.clear();
  std::mt19937 random(seed);
  const auto stacks = std::make_unique_for_overwrite<char[]>(STACK_BYTES * shape[3] * shape[5]);
  for (unsigned z = 0; z < launch.grid.z; ++z)
    for (unsigned y = 0; y < launch.grid.y; ++y)
      for (unsigned x = 0; x < launch.grid.x && error.empty(); x += launch.cluster)
        run_cluster({x, y, z}, stacks.get(), random);
  if (error.empty() && shape[6] && !launch.waited) error = "a dependent launch never waited for the earlier kernel";
  return error.c_str();
}

// g++ calls these from -fsanitize=alignment,bounds.
struct Location {
  const char* file;
  unsigned line;
};
extern "C" void __ubsan_handle_type_mismatch_v1_abort(Location* at) {
  fail("misaligned access at %s:%u", at->file, at->line);
}
extern "C" void __ubsan_handle_out_of_bounds_abort(Location* at, long index) {
  fail("index %ld is out of bounds at %s:%u", index, at->file, at->line);
}

}  // namespace emu
