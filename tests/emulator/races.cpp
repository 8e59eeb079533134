// Vector clocks, with one entry for each warp of a block. Lanes of one warp, and other blocks, are not told apart.
#include "races.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <vector>

#include "runtime.h"

namespace emu::races {
namespace {

constexpr int WARPS = 32;
using Clock = std::array<unsigned, WARPS>;  // how many of each warp's arrivals are known to have happened

struct Stamp {
  unsigned warp : 5, arrivals : 27;  // 0 for never, and otherwise one more than the warp had made
};

struct Byte {
  Stamp write;
  Clock reads;
};

struct Phases {
  Clock open, ended;
};

struct Block {
  Clock warps[WARPS];
  std::map<const void*, Phases> barriers;
  std::unordered_map<unsigned long, std::array<Byte, 256>> bytes;
};

std::map<int, Block> blocks;
int unwatched;

unsigned warp() { return self->thread.x / 32; }
Block& own_block() { return blocks[self->rank]; }

void join(Clock& to, const Clock& from) {
  for (int i = 0; i < WARPS; ++i) to[i] = std::max(to[i], from[i]);
}

}  // namespace

void Unwatched::count(int more) { unwatched += more; }
void begin_cluster() { blocks.clear(), unwatched = 0; }

void arrive(const void* barrier) {
  if (!launch.finds_races) return;
  Clock& own = own_block().warps[warp()];
  ++own[warp()];
  join(own_block().barriers[barrier].open, own);
}

void end_phase(const void* barrier) {
  for (auto& [rank, block] : blocks) block.barriers[barrier].ended = block.barriers[barrier].open;
}

void pass(const void* barrier) {
  if (launch.finds_races) join(own_block().warps[warp()], own_block().barriers[barrier].ended);
}

void access(const void* at, unsigned long bytes, bool writes) {
  const unsigned long first = static_cast<const unsigned char*>(at) - self->shared;
  if (first >= launch.shared_bytes || unwatched || !launch.finds_races) return;
  Block& block = own_block();
  const Clock& known = block.warps[warp()];
  for (unsigned long byte = first; byte < first + bytes; ++byte) {
    Byte& seen = block.bytes[byte / 256][byte % 256];
    const auto check = [&](unsigned other, unsigned arrivals, const char* did) {
      if (other != warp() && arrivals > known[other])
        fail("a race: it %s byte %lu of shared memory, which warp %u %s", writes ? "writes" : "reads", byte, other, did);
    };
    check(seen.write.warp, seen.write.arrivals, "wrote");
    for (unsigned other = 0; writes && other < WARPS; ++other) check(other, seen.reads[other], "read");
    if (writes) seen.write = {warp(), known[warp()] + 1};
    else seen.reads[warp()] = known[warp()] + 1;
  }
}

#define REPORTS(bytes)                                                       \
  extern "C" void __tsan_read##bytes(void* at) { access(at, bytes, false); } \
  extern "C" void __tsan_write##bytes(void* at) { access(at, bytes, true); }
REPORTS(1) REPORTS(2) REPORTS(4) REPORTS(8) REPORTS(16)
extern "C" void __tsan_read_range(void* at, unsigned long bytes) { access(at, bytes, false); }
extern "C" void __tsan_write_range(void* at, unsigned long bytes) { access(at, bytes, true); }
extern "C" void __tsan_init() {}

}  // namespace emu::races
