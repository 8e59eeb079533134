// Each query's largest product in every block of 128 keys. One warpgroup loads the blocks. Each of the others holds
// sets of 64 queries in registers, and takes its maxima while another multiplies. See docs/kernels/select.md.
#include "device/cache_hints.cuh"
#include "device/stretches.cuh"
#include "device/wgmma.cuh"
#include "selection/msa/maxima.cuh"

constexpr int SLABS = KEY_BYTES / TILE_ROW_BYTES, SLAB_BYTES = BLOCK * TILE_ROW_BYTES;
constexpr int STEPS = KEY_BYTES / 32, LOADING_WARPS = WARPGROUP / 32;

struct Args {
  Runs runs;
  Maxima job;
};

// Blocks are numbered by `iteration`, which goes on counting from run to run.
struct Shared {
  u8 keys[STAGES][SLABS][SLAB_BYTES];
  alignas(16) float scales[STAGES][BLOCK];
  alignas(16) u32 absent[STAGES][LOADING_WARPS];
  Barrier loaded[STAGES], released[STAGES];
};

// A thread looks one token of each block up, AHEAD blocks before eight lanes copy it.
DEVICE void load(const Args& args, Shared& shared) {
  constexpr int AHEAD = 4;
  const int token = threadIdx.x % WARPGROUP, lane = threadIdx.x % 32;
  u32 iteration = 0;
  args.runs.for_each<BLOCK>([&](const Run& run) {
    const int stop = run.first_tile + run.tiles;
    const auto look_up = [&](int block) {
      const int position = block * BLOCK + token;
      return args.runs.rows.locate(run.sequence, position, block < stop && position >= run.start && position < run.end);
    };
    for (int first = run.first_tile; first < stop; first += AHEAD) {
      Place places[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) places[i] = look_up(first + i);
#pragma unroll
      for (int i = 0; i < AHEAD; i++) {
        if (first + i >= stop) break;
        const u32 stage = iteration % STAGES, present = __ballot_sync(ALL_LANES, places[i].present());
        const u64 own = u64(args.job.keys.at(places[i], run.kv_head));
        shared.released[stage].wait(iteration++ / STAGES % 2 ^ 1);
#pragma unroll
        for (int pass = 0; pass < 32; pass += 4) {
          const int source = pass + lane / 8;
          const u8* from = reinterpret_cast<u8*>(__shfl_sync(ALL_LANES, own, source)) + lane % 8 * 16;
#pragma unroll
          for (int slab = 0; slab < SLABS; slab++) {
            u8* to = shared.keys[stage][slab] + swizzled(token - lane + source, lane % 8);
            if constexpr (READ_ONCE) copy_once(to, from + 128 * slab, present >> source & 1);
            else copy_async(to, from + 128 * slab, present >> source & 1);
          }
        }
        if (SCALED)
          copy_async<4>(&shared.scales[stage][token], args.job.scales.at(places[i], run.kv_head), places[i].present());
        if (lane == 0) shared.absent[stage][token / 32] = ~present;
        shared.loaded[stage].arrive_after_copies(), shared.loaded[stage].arrive_as_warp();
      }
    }
  });
  commit_copies();
  wait_copies<0>();
}

// One of a thread's queries.
struct Query {
  bool exists;
  u32 row, head;

  DEVICE Query(const Args& args, const Run& run, int set, int r) {
    const u32 number = (threadIdx.x / WARPGROUP * SETS + set) * 64 + threadIdx.x % WARPGROUP / 32 * 16 +
                       threadIdx.x % 32 / 4 + 8 * r;
    exists = number < run.rows * u32(args.job.group);
    row = run.first_row + (exists ? number / u32(args.job.group) : 0);
    head = run.kv_head * u32(args.job.group) + number % u32(args.job.group);
  }
  DEVICE Range range(const Args& args) const { return exists ? args.runs.rows.range(row) : Range{}; }
  DEVICE i64 number(const Args& args) const { return i64(row) * (args.runs.kv_heads * args.job.group) + head; }
};

// A thread's accumulator i is of its query i / 2 % 2, and of this token less 2 * (lane % 4).
DEVICE constexpr int token_of(int i) { return i / 4 * 8 + i % 2; }

// The maxima of the thread's two queries over all four lanes that share them.
DEVICE float2 maxima(const float (&dots)[BLOCK / 2]) {
  float best[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    float even = -infinity(), odd = dots[2 * r + 1];
#pragma unroll
    for (int i = 2 * r; i < BLOCK / 2; i += 4) even = fmaxf(even, dots[i]), odd = i < 4 ? odd : fmaxf(odd, dots[i + 1]);
    best[r] = fmaxf(even, odd);
    best[r] = fmaxf(best[r], __shfl_xor_sync(ALL_LANES, best[r], 1));
    best[r] = fmaxf(best[r], __shfl_xor_sync(ALL_LANES, best[r], 2));
  }
  return {best[0], best[1]};
}

// For a block at the edge of some row's range, or with absent tokens.
DEVICE float2 careful_maxima(const Args& args, const Run& run, int set, int block, float (&dots)[BLOCK / 2],
                             const u32 (&absent)[LOADING_WARPS]) {
  bool kept[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const Range range = Query(args, run, set, r).range(args);
    const int shift = threadIdx.x % 4 * 2;
    kept[r] = block - range.start / BLOCK < int(args.job.first_blocks) ||
              ceil_div(range.end, BLOCK) - block <= int(args.job.last_blocks);
#pragma unroll
    for (int i = 0; i < BLOCK / 2; i++) {
      const bool outside = !range.holds(block * BLOCK + shift + token_of(i));
      if (i / 2 % 2 == r && (outside || absent[token_of(i) / 32] >> shift >> token_of(i) % 32 & 1))
        dots[i] = -infinity();
    }
  }
  const float2 best = maxima(dots);
  return {kept[0] ? infinity() : best.x, kept[1] ? infinity() : best.y};
}

DEVICE void score(const Args& args, Shared& shared, const Run& run, u32 iteration) {
  const int in_quad = threadIdx.x % 4;
  u32 queries[SETS][4 * STEPS];
  u32 firsts[SETS][2];  // of each query's scores in `out`, counted from the run's own, or all ones
  float* const out = args.job.out + i64(run.first_row) * (args.runs.kv_heads * args.job.group) * args.job.width;
#pragma unroll
  for (int set = 0; set < SETS; set++)
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const Query query(args, run, set, r);
      const u32* words =
          reinterpret_cast<const u32*>(args.job.q + query.row * args.job.row_bytes + query.head * args.job.head_bytes);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; i++) queries[set][2 * i + r] = words[4 * i + in_quad];
      firsts[set][r] = query.exists ? args.job.out + query.number(args) * args.job.width - out : ~0u;
      if (query.exists && run.part == 0 && in_quad < 2) {
        const Range range = query.range(args);
        const int first = range.start / BLOCK;
        args.job.ranges[in_quad * args.runs.rows.count * args.runs.kv_heads * args.job.group + query.number(args)] =
            in_quad ? ceil_div(range.end, BLOCK) - first : first;
      }
    }

  // Between these, every row sees whole blocks and keeps none.
  const int plain_first = max(ceil_div(run.common_start, BLOCK), run.common_start / BLOCK + int(args.job.first_blocks));
  const int plain_stop = min(run.common_end / BLOCK, (run.common_end - 1) / BLOCK + 1 - int(args.job.last_blocks));
  const int stop = run.first_tile + run.tiles;
  float2 held[SETS];  // four lanes keep four blocks' scores, and write them side by side
  for (int block = run.first_tile; block < stop; block++, iteration++) {
    const u32 stage = iteration % STAGES;
    shared.loaded[stage].wait(iteration / STAGES % 2);
    fence_async_proxy();
    const uint4 absent = *reinterpret_cast<const uint4*>(shared.absent[stage]);
    const bool is_plain = block >= plain_first && block < plain_stop && !(absent.x | absent.y | absent.z | absent.w);
    const Descriptor keys = describe(shared.keys[stage]);
#pragma unroll
    for (int set = 0; set < SETS; set++) {
      float dots[BLOCK / 2];
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < STEPS; step++)
        wgmma<OPERAND>(dots, queries[set] + 4 * step, keys + (step / 4 * SLAB_BYTES + step % 4 * 32), step);
      wgmma_commit();
      wgmma_wait<0>();
      pin(dots);
#pragma unroll
      for (int i = 0; SCALED && i < BLOCK / 2; i++) dots[i] *= shared.scales[stage][2 * in_quad + token_of(i)];
      const float2 best = is_plain ? maxima(dots) : careful_maxima(args, run, set, block, dots, shared.absent[stage]);
      if (block % 4 == in_quad) held[set] = best;
    }
    shared.released[stage].arrive_as_warp();
    if (block % 4 != 3 && block + 1 != stop) continue;
    const int column = block / 4 * 4 + in_quad;
#pragma unroll
    for (int set = 0; set < SETS; set++)
#pragma unroll
      for (int r = 0; r < 2; r++)
        if (column >= run.first_tile && column <= block && firsts[set][r] != ~0u)
          out[firsts[set][r] + column] = r ? held[set].y : held[set].x;
  }
}

extern "C" __global__ __launch_bounds__((SCORERS + 1) * WARPGROUP, RESIDENT) void block_maxima(
    const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < STAGES)
    shared.loaded[threadIdx.x].init(WARPGROUP + LOADING_WARPS), shared.released[threadIdx.x].init(4 * SCORERS);
  __syncthreads();
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if (role == SCORERS) {
    if constexpr (SCORERS > 1) shrink_registers<56>();
    load(args, shared);
  } else {
    if constexpr (SCORERS > 1) grow_registers<152>();
    u32 iteration = 0;
    args.runs.for_each<BLOCK>([&](const Run& run) {
      score(args, shared, run, iteration);
      iteration += run.tiles;
    });
  }
}
