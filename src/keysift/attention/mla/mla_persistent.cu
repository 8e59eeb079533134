// MLA for 64 heads of one whole row after another, as wide.cuh and agenda.cuh describe. A row's queries come in through
// the stage of its break, and the result of the row before goes out through it.
#include "attention/mla/agenda.cuh"

static_assert(!QUANTISED, "the summing warps would have no time to widen codes");

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Result result;  // of 16 bits
  const int* listed_rows;
};

// In a break, `decays` are the factors that finish the row before.
struct Shared {
  Ring ring;
  Agenda agenda;
};
static_assert(sizeof(Shared) <= 227 << 10);

DEVICE void keep_query_rope(Ring& ring, int stage) {
  sync_named(SCORERS, WARPGROUP);  // all four warps are done with the last row's queries
  const uint4* from = reinterpret_cast<uint4*>(ring.stages[stage][ROPE_SLAB]) + threadIdx.x % WARPGROUP;
  uint4* to = reinterpret_cast<uint4*>(ring.query_rope) + threadIdx.x % WARPGROUP;
#pragma unroll
  for (int at = 0; ROPE && at < SLAB_BYTES / 16; at += WARPGROUP) to[at] = from[at];
}

// Writes the log-sum-exp of the thread's two heads, and gives the factors that finish their sums.
DEVICE float2 finish(const Result& result, Softmax softmax, u32 row) {
  softmax.gather();
  const auto factor = [&](int r) {
    return Destination::of(result, row, Turns::first_head(), r).finish(softmax.peak[r], softmax.total[r]);
  };
  return {factor(0), factor(1)};
}

DEVICE void score(const Args& args, Shared& shared, const Turns& turns) {
  Softmax softmax;
  for (u32 turn = 0, step = 0;; turn++) {
    Ring& ring = afresh(shared.ring);
    float2 factors = {};
    shared.agenda.look_ahead(args.latents, turns, turn, [&] {
      if (turn) factors = finish(args.result, softmax, shared.agenda.row(turns, turn - 1));
    });

    const int stage = step % STAGES;
    ring.loaded[stage].wait(step / STAGES % 2);
    if (threadIdx.x % 4 == 0) ring.decays[stage][own_pair()] = factors;
    if (!turns.has(turn)) return ring.weighed[stage].arrive_as_warp();
    Scorer scorer(ring, step + 1);
    keep_query_rope(ring, stage), scorer.take_queries(stage);
    ring.weighed[stage].arrive_as_warp();

    softmax = {};
    const u32 first = ++step, stop = first + shared.agenda.tiles(turn);
    for (; step < stop; step++) {
      float dots[TILE / 2];
      scorer.multiply(dots, step > first);
      apply_softcap(dots, args.scaling.inner);
      if constexpr (INVARIANT)
        scorer.weigh(softmax, dots, args.scaling.outer), scorer.store_weights([&](int i) { return dots[i]; });
      else
        scorer.weigh_under_old_peaks(softmax, dots, args.scaling.outer, step == first);
      scorer.hand_over(step + 1 == stop);
    }
  }
}

// The summing warps' side of the ring.
struct Loader {
  using Lanes = Gather<SUMMING_WARPS>;

  const Args& args;
  Shared& shared;
  const Turns& turns;
  Lookups lookups;
  Lanes::Copies copies;
  u32 present;
  bool is_wanted;

  // Queries are copied as tokens are.
  DEVICE void aim_at_queries(u32 row) {
#pragma unroll
    for (int pass = 0; pass < Lanes::PASSES; pass++) {
      const u32 head = turns.first_head() + Lanes::first_token() + 4 * pass + threadIdx.x % 32 / 8;
      const bool exists = head < u32(args.result.heads);
      const u16* from = static_cast<u16*>(args.q.data) + args.q.offset(row, exists ? head : 0) + threadIdx.x % 8 * 8;
      const u8* latent = reinterpret_cast<const u8*>(from);
      copies.tokens[pass] = {latent, nullptr, latent + 2 * LATENT_DIM, exists};
    }
  }

  // Call it once before the first step, and then before each `request`.
  DEVICE void aim() {
    const auto aim_at = [&](Place place) {
      copies = Lanes::aim(args.latents, shared.agenda[lookups.now.turn], lookups.now.tile, place);
      present = Lanes::present(place);
    };
    if (lookups.plain_steps) return aim_at(lookups.advance_plainly(args.latents, turns, shared.agenda));
    const Place place = lookups.advance(args.latents, turns, shared.agenda);
    is_wanted = turns.has(lookups.now.turn);
    lookups.now.is_tile() ? aim_at(place) : aim_at_queries(shared.agenda.row(turns, lookups.now.turn));
  }

  DEVICE void request(u32 step) {
    const int stage = step % STAGES;
    shared.ring.released[stage].wait(step / STAGES % 2 ^ 1);
    if (is_wanted) copies.start(shared.ring.stages[stage]);
    shared.ring.publish(stage, present);
  }
};

DEVICE void write(const Result& result, Sums& sums, u32 row, int half, float2 factors, Stage& stage) {
  auto& patches = reinterpret_cast<Patch<u16>(&)[SUMMING_WARPS][2]>(stage)[threadIdx.x / 32];
  Destination::of(result, row, Turns::first_head(), 0).store<0>(sums, half, factors.x, patches[0]);
  Destination::of(result, row, Turns::first_head(), 1).store<1>(sums, half, factors.y, patches[1]);
  wait_bulk_reads<0>();
}

DEVICE void sum(const Args& args, Shared& shared, const Turns& turns, int half) {
  Ring& ring = shared.ring;
  Loader loader{args, shared, turns};
#pragma unroll 1
  for (int step = -1; step <= STAGES; step++) {
    if (step == STAGES) ring.weighed[0].wait(0), ring.released[0].arrive_as_warp();
    loader.aim();
    if (step >= 0) loader.request(step);
  }

  for (u32 turn = 0, step = 1; turns.has(turn); turn++, step++) {
    Sums sums = {};
    for (; loader.lookups.was_tile(STAGES - 1); step++) {
      start_sums(sums, ring, step, half), loader.aim();
      end_sums(sums, ring, step), loader.request(step + STAGES);
    }
    const int stage = step % STAGES;
    ring.weighed[stage].wait(step / STAGES % 2);
    const u32 row = shared.agenda.row(turns, turn);
    write(args.result, sums, row, half, ring.decays[stage][own_pair()], ring.stages[stage]);
    ring.released[stage].arrive_as_warp();
    loader.aim(), loader.request(step + STAGES);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_persistent(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < STAGES) shared.ring.init(threadIdx.x);
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Turns turns{args.latents.rows, args.listed_rows};
  if (ALLOTTED && !turns.has(0)) return;
  shared.agenda.list_first_rows(turns);
  if (role == 2) prefetch_heads<ROPE_SLAB + ROPE>(args.q, turns.row(0), turns.first_head(), args.result.heads);
  else shared.agenda.begin(args.latents, turns, role, shared.ring.stages);
  __syncthreads();

  if (role == 2) {
    grow_registers<SCORER_REGISTERS>();
    score(args, shared, turns);
  } else {
    shrink_registers<SUMMER_REGISTERS>();
    sum(args, shared, turns, role);
  }
}
