// MLA for 64 queries of one run of rows, or of a part of it, as wide.cuh describes. The summing warps gather the tiles.
// With LONG_WINDOWS, it takes only the rows that passes.cuh has left. If SECTIONED, it follows parts.cuh.
#include "attention/finite.cuh"
#include "attention/lockstep.cuh"
#include "attention/mla/parts.cuh"
#include "attention/mla/wide.cuh"
#include "device/remote.cuh"

// With BOXED, tiles are dense and lie inside one page. The maps are of the latents, and of their rope.
#if BOXED
using Maps = TensorMap[1 + ROPE];
#else
using Maps = const TensorMap*;
#endif

// A block that reads 16-bit latents alone is bound by memory, and has one tile on its way. More would only lengthen the
// queues there, in which every other access waits. Sections are paced too, as they write their sums so often.
constexpr bool PACED = READ_ONCE || (SECTIONED && BOXED);

struct Args {
  Maps maps;
  Latents latents;
  Floats q;
  Scaling scaling;
  Segments segments;
  i64 wave;                     // the blocks that run at once
  const int* next_rows;         // with LEFTOVERS, it takes only those that allot_pages.cu names here
  const int* round_rows;        // and here. Before its share, it takes one of these in each round.
  const HeadStart* head_start;  // from there too
  Sections sections;
};

struct Shared : Ring {
  union {
    Barrier received;  // if PAIRED
    Share share;       // if BALANCED
  };
  Columns columns;  // the summing warps have no registers to keep this in
  u32 run_rows;
  u32 rounds_left;  // with the one that is under way
  int scratch[THREADS / 32];

  // What the scorer hands over once the last tile is scored, if the block is PAIRED and if not.
  DEVICE Softmax* softmaxes() { return reinterpret_cast<Softmax*>(query_rope); }
  DEVICE float2* factors() { return reinterpret_cast<float2*>(query_rope); }

  // For a whole tile, in the place of copying and publishing. Each summing warp asks for a slab.
  DEVICE void copy_boxes(int stage, const Maps& maps, Place place) {
    const int warp = warp_id(), slot = place.slot / TILE * TILE;
    loaded[stage].arrive_after_copies();
    if (lane_id()) return;
    const bool has_rope = ROPE && warp == 0;
    present[stage][warp] = 0xff;
    loaded[stage].arrive_expecting((1 + has_rope) * SLAB_BYTES);
    copy_box(stages[stage][warp], maps[0], 64 * warp, slot, place.page, loaded[stage]);
    if (has_rope) copy_box(stages[stage][ROPE_SLAB], maps[ROPE], 0, slot, place.page, loaded[stage]);
  }
};
static_assert(sizeof(Shared) <= 227 << 10);

// A thread of a pair gets one message with the other block's softmax, and these with a query's sums.
constexpr int MESSAGE_PAIRS = 2 << HALF_PARTS, MESSAGES = HALF_DIM / 8 / MESSAGE_PAIRS;
using Inbox = float4[SUMMING_WARPS][1 + MESSAGES][32];
static_assert(sizeof(Inbox) >= SUMMING_WARPS * sizeof(Patch<float>) >> HALF_PARTS);

// A BALANCED grid is blocks of queries x shares. Any other is rows x blocks of heads x parts, on one axis.
struct Work {
  u32 row, first_query;
  int tiles;

  // Shows the compiler that a warp agrees on it, so that loop counters and descriptors stay in uniform registers.
  DEVICE Work uniform() const {
    return BALANCED ? Work{__shfl_sync(ALL_LANES, row, 0), first_query, __shfl_sync(ALL_LANES, tiles, 0)} : *this;
  }
  DEVICE u32 query() const { return first_query + own_query(); }
  // Of the run that the block has begun on.
  DEVICE u32 queries(const Args& args, const Shared& shared) const {
    return (RUN_ROWS > 1 ? shared.run_rows : 1) * u32(args.segments.whole.heads);
  }
  DEVICE Segment segment(const Args& args, const Shared& shared, u32 rounds_left) const {
    const u32 part = blockIdx.x % u32(args.latents.parts);
    if (LEFTOVERS && rounds_left) return {row, 0, TO_THE_END, row};
    return BALANCED ? Segments::of(shared.share, row) : args.latents.part_of(row, part, part >> PAIRED);
  }
  // Of the thread's query `r`.
  DEVICE Destination destination(const Args& args, const Shared& shared, int r) const {
    const Segment own = SECTIONED ? Segment{row, 0, 0, row} : segment(args, shared, shared.rounds_left);
    const auto [row_in_run, head] = Query(query() + 8 * r, args.segments.whole.heads);
    return {args.segments.result(own), own.target + row_in_run, head, query() + 8 * r < queries(args, shared)};
  }
  DEVICE auto destinations(const Args& args, const Shared& shared) const {
    return [&](int r) { return destination(args, shared, r); };
  }
};

// The two queries of a thread may see less than their run does. This hides the rest of the tile at `position`, and
// gives whether any dot product there was not finite. It applies the soft cap too.
DEVICE bool hide_unseen(float (&dots)[TILE / 2], const Range (&ranges)[2], int position, float inner) {
  bool finite = true;
#pragma unroll
  for (int i = 0; i < TILE / 2; i++) {
    const bool seen = ranges[row_of(i)].holds(position + int(threadIdx.x % 4 * 2) + column_of(i));
    finite &= seen || fabsf(dots[i]) < -minus_infinity();
    dots[i] = seen ? capped(dots[i], inner) : minus_infinity();
  }
  return !finite;
}

// A query that sees such a latent has a dot product that is not finite either, so it still shows the fault.
DEVICE void clean(Stage& stage) {
#pragma unroll 1
  for (int at = threadIdx.x % WARPGROUP * 16; at < ROPE_SLAB * SLAB_BYTES; at += WARPGROUP * 16)
    keep_if_finite<TYPE>(*reinterpret_cast<uint4*>(stage[at / SLAB_BYTES] + at % SLAB_BYTES));
}

// A round that is not full leaves out the first shares, as those can be given a head start.
DEVICE u32 own_rounds(const Args& args) { return (args.round_rows[0] + blockIdx.y) / gridDim.y; }
DEVICE u32 row_in_round(const Args& args, u32 rounds_left) {
  return args.round_rows[rounds_left * gridDim.y - blockIdx.y];
}

// The scorer ends early. It then asks L2 for the queries and indices of its next round, or of a block that is about to
// start.
DEVICE void prefetch_next(const Args& args, const Shared& shared) {
  const u32 block = blockIdx.x + (BALANCED ? 0 : u32(args.wave));
  if (BALANCED ? !LEFTOVERS || shared.rounds_left < 2 : block >= gridDim.x || args.latents.parts > 1) return;
  const u32 heads = args.segments.whole.heads, head_blocks = ceil_div(heads, u32(HEADS));
  const u32 row = BALANCED ? row_in_round(args, shared.rounds_left - 1) : block / head_blocks;
  args.latents.prefetch_lookups(row);
  prefetch_heads<ROPE_SLAB + ROPE>(args.q, row, block % head_blocks * HEADS, heads);
}

DEVICE void score(const Args& args, Shared& shared, const Work& work) {
  Scorer scorer(shared);
  if constexpr (!BALANCED) {
    const Destination to = work.destination(args, shared, 0);
    if (to.exists && to.result.sink) prefetch_line(to.result.sink.at(to.head));
  }
  scorer.await_queries();
  if (threadIdx.x % 16 == 0) shared.released[QUERY_STAGE].arrive();

  const auto range_of = [&](int i) {
    const Query query(min(work.query() + 8 * i, work.queries(args, shared) - 1), args.segments.whole.heads);
    return args.latents.rows.range(work.row + query.row_in_run);
  };
  int2 plain_tiles;  // which all queries of the warp see whole
  if constexpr (RUN_ROWS > 1) {
    const Range low = range_of(0), high = range_of(1);
    plain_tiles.x =
        ceil_div(__reduce_max_sync(ALL_LANES, max(low.start, high.start)) - shared.columns.own().first, TILE);
    plain_tiles.y = (__reduce_min_sync(ALL_LANES, min(low.end, high.end)) - shared.columns.own().first) / TILE;
  }

  Softmax softmax;
  Parts parts(shared.columns.own(), work.tiles);
  for (int tile = 0; tile < work.tiles; tile++) {
    float dots[TILE / 2];
    scorer.multiply(dots, HOLDS && tile > 0);
    bool meets_fault = false;
    if (RUN_ROWS > 1 && (tile < plain_tiles.x || tile >= plain_tiles.y)) {
      const int position = shared.columns.own().first + tile * TILE;
      meets_fault = hide_unseen(dots, {range_of(0), range_of(1)}, position, args.scaling.inner);
    } else {
      apply_softcap(dots, args.scaling.inner);
    }
    if (scorer.weigh(softmax, dots, args.scaling.outer, meets_fault)) clean(shared.stages[scorer.step.stage]);
    scorer.store_weights([&](int i) { return dots[i]; });
    if (parts.ends_with(tile))
      parts.record(args.sections, args.latents.rows.count, softmax, work.destinations(args, shared));
    scorer.hand_over(tile + 1 == work.tiles);
  }
  if (!parts.is_whole()) return;

  softmax.gather();
  if constexpr (PAIRED) {
    if (threadIdx.x % 4 == 0) shared.softmaxes()[own_pair()] = softmax;
  } else {
    const auto factor = [&](int r) {
      const Destination to = work.destination(args, shared, r);
      if (SECTIONED) Parts::record_none(args.sections, to);
      return to.finish(softmax.peak[r], softmax.total[r]);
    };
    const float2 factors = {factor(0), factor(1)};
    if (threadIdx.x % 4 == 0) shared.factors()[own_pair()] = factors;
  }
  arrive_named(TOTALS_READY, THREADS);
  if (PAIRED) cluster_arrive_relaxed(), cluster_wait();
  else prefetch_next(args, shared);
}

// Writes query R of `sums`, which is the thread's query `r`, through a patch in `room`.
template <int R>
DEVICE void write(const Args& args, const Shared& shared, const Work& work, int half, int r, const Sums& sums,
                  float factor, void* room) {
  Sums ordered;
  put_in_order(ordered, sums, half);
  const Destination to = work.destination(args, shared, r);
  const i64 format = to.result.out.format;
  Patch<u16>& patch = *static_cast<Patch<u16>*>(room);
  if (HALF_PARTS && format == Floats::f16) to.store_with_scale<R>(ordered, half, factor, patch);
  else if (!HALF_PARTS && format == Floats::f32) to.store<R>(ordered, half, factor, *static_cast<Patch<float>*>(room));
  else to.store<R>(ordered, half, factor, patch);
}

DEVICE void swap_queries(Sums& sums, bool swaps) {
#pragma unroll
  for (int i = 0; i < HALF_DIM / 4; i++) {
    float &first = sums[i / 2 * 4 + i % 2], &second = sums[i / 2 * 4 + i % 2 + 2];
    const float kept = swaps ? second : first;
    second = swaps ? first : second, first = kept;
  }
}

// The two blocks of a cluster have attended to parts of one row. The one of rank `r` takes the other's sums for each
// thread's query `r`, and writes that. A short call waits here for instructions to come from memory, so both ranks run
// the same ones.
DEVICE void merge_and_write(const Args& args, Shared& shared, const Work& work, int half, Sums& sums) {
  const int lane = threadIdx.x % 32, r = cluster_rank(), other_rank = 1 - r;
  const Softmax& own = shared.softmaxes()[own_pair()];
  auto& inbox = reinterpret_cast<Inbox&>(shared.stages)[threadIdx.x / 32];
  const auto pair = [&](int query, int at) { return sums + 4 * at + 2 * query; };
  const auto packed = [&](int at) { return __uint_as_float(pack_f16(pair(1, at)[0], pair(1, at)[1])); };
  cluster_arrive_relaxed();
  swap_queries(sums, r);
  const float scale = HALF_PARTS ? fit_to_f16<1>(sums) : 1;
  cluster_wait();  // both are done with their stages
  send(other_rank, &inbox[0][lane], float4{own.peak[other_rank], own.total[other_rank], scale}, shared.received);
#pragma unroll
  for (int i = 0, at = 0; i < MESSAGES; i++, at += MESSAGE_PAIRS) {
    const float *first = pair(1, at), *second = pair(1, at + 1);
    const float4 message = HALF_PARTS ? float4{packed(at), packed(at + 1), packed(at + 2), packed(at + 3)}
                                      : float4{first[0], first[1], second[0], second[1]};
    send(other_rank, &inbox[1 + i][lane], message, shared.received);
  }

  shared.received.wait(0);
  const float4 other = inbox[0][lane];
  const float peak = fmaxf(own.peak[r], other.x);
  const float mine = fast_exp2(own.peak[r] - peak), theirs = fast_exp2(other.x - peak);
  const float total = own.total[r] * mine + other.y * theirs;
  const float factor = work.destination(args, shared, r).finish(peak, total, half == 0);
  const float weight = theirs * other.z;
#pragma unroll
  for (int i = 0; i < MESSAGES; i++) {
    const float4 message = inbox[1 + i][lane];
    const float words[] = {message.x, message.y, message.z, message.w};
#pragma unroll
    for (int j = 0; j < MESSAGE_PAIRS; j++) {
      const float2 terms =
          HALF_PARTS ? unpack_f16(__float_as_uint(words[j])) : float2{words[2 * j % 4], words[2 * j % 4 + 1]};
      float* to = pair(0, MESSAGE_PAIRS * i + j);
      to[0] = to[0] * mine + terms.x * weight, to[1] = to[1] * mine + terms.y * weight;
    }
  }
  __syncwarp();
  write<0>(args, shared, work, half, r, sums, factor, inbox);
}

DEVICE void sum(const Args& args, Shared& shared, const Work& work, int half) {
  Gather<SUMMING_WARPS> gather;
  Copier copier;
  const auto look_up = [&](int tile) { return gather.look_up(args.latents, work.row, shared.columns, tile); };
  const auto request = [&](int tile, Place place) {
    const int stage = tile % STAGES;
    const auto wait_for_stage = [&] {
      if (PACED && tile) shared.loaded[(tile - 1) % STAGES].wait((tile - 1) / STAGES % 2);
      if (tile >= QUERY_STAGE) shared.released[stage].wait((tile - QUERY_STAGE) / STAGES % 2);
    };
    if (tile >= 0 && tile < work.tiles) {
      if (BOXED && __all_sync(ALL_LANES, place.present() && (tile + 1) * TILE <= shared.columns.own().count)) {
        wait_for_stage(), shared.copy_boxes(stage, args.maps, place);
      } else {
        const auto copies = gather.aim(args.latents, shared.columns, tile, place);
        wait_for_stage(), copies.start(shared.stages[stage], copier);
        shared.publish(stage, gather.present(place));
      }
    }
    if (QUANTISED) commit_copies();
  };
  const auto dequantise = [&](int tile) {
    if (tile >= work.tiles) return;
    gather.dequantise(shared.stages[tile % STAGES]);
    shared.loaded[tile % STAGES].arrive_as_warp();
  };
#pragma unroll 1
  for (int tile = -2; tile < STAGES; tile++) {
    request(tile, tile < work.tiles ? look_up(tile) : Place{});
    const Span& span = shared.columns.own();
    if (tile == 0) copier.choose_policy(args.latents.rows, span.range.sequence, span.first);
    if (QUANTISED && tile > 0) wait_copies<1>(), dequantise(tile - 1);
  }

  Sums sums = {};
  Parts parts(shared.columns.own(), work.tiles);
  for (int tile = 0; tile < work.tiles; tile++) {
    start_sums(sums, shared, tile, half);
    const Place place = look_up(tile + STAGES);
    end_sums(sums, shared, tile);
    if (QUANTISED) wait_copies<0>(), dequantise(tile + 2);
    request(tile + STAGES, place);
    if (parts.ends_with(tile)) parts.put_away(args.sections, sums, half, work.destinations(args, shared));
  }
  if (!parts.is_whole()) return;

  sync_named(TOTALS_READY, THREADS);
  if constexpr (PAIRED) {
    merge_and_write(args, shared, work, half, sums);
  } else {
    const float2 factors = shared.factors()[own_pair()];
    Patch<float>* patches = reinterpret_cast<Patch<float>*>(shared.stages) + threadIdx.x / 32 * 2;
    write<0>(args, shared, work, half, 0, sums, factors.x, patches);
    write<1>(args, shared, work, half, 1, sums, factors.y, patches + 1);
  }
  wait_bulk_reads<0>();
}

DEVICE void init_barriers(Shared& shared, bool again) {
  if (threadIdx.x >= STAGES) return;
  const int stage = threadIdx.x;
  if (again) shared.loaded[stage].invalidate(), shared.weighed[stage].invalidate(), shared.released[stage].invalidate();
  shared.init(stage);
}

// Sparse rows list their tokens in order, so blocks that go through whole ones in step read the same at the same time.
DEVICE Lockstep order(const Shared& shared) { return {shared.share, SPARSE ? 0 : ~0u}; }

// The whole block starts on its row of a round, or else on its first segment from `work.row` on, if it has one.
DEVICE bool begin(const Args& args, Shared& shared, Work& work, bool scores, u32 rounds_left) {
  const u32 heads = args.segments.whole.heads;
  u32 run_rows = 1;
  if (LEFTOVERS && __any_sync(ALL_LANES, rounds_left)) {
    work.row = row_in_round(args, rounds_left);
  } else if constexpr (BALANCED) {
    for (; RUN_ROWS > 1 && shared.share.reaches(work.row); work.row += max(run_rows, 1u)) {
      run_rows = DraftRun::of_warp(args.latents.rows, work.row).rows;
      if (__any_sync(ALL_LANES, run_rows * heads > work.first_query)) break;
    }
    if (LEFTOVERS) work.row = order(shared).from(args.next_rows[work.row]);
    if (!shared.share.reaches(work.row)) return false;
  }
  const Columns columns = args.latents.columns(work.segment(args, shared, rounds_left), shared.scratch, [&] {
    if (!scores) return;
    copy_queries<HEADS, false>(args.q, work.row, work.first_query, run_rows * heads, heads,
                               shared.stages[QUERY_STAGE][0], shared.query_rope);
    commit_copies();
  });
  if (threadIdx.x == 0) shared.columns = columns, shared.run_rows = run_rows;
  if (LEFTOVERS && threadIdx.x == 0) shared.rounds_left = rounds_left;
  work.tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  __syncthreads();
  return true;
}

DEVICE bool goes_on(const Args& args, Shared& shared, Work& work, bool scores) {
  if (!BALANCED) return false;
  u32 rounds_left = LEFTOVERS ? shared.rounds_left : 0;
  if (LEFTOVERS && __any_sync(ALL_LANES, rounds_left)) {
    rounds_left--, work.row = order(shared).first();
  } else {
    work.row = order(shared).after(work.row, RUN_ROWS > 1 ? shared.run_rows : 1);
    if (!shared.share.reaches(work.row)) return false;
  }
  __syncthreads();
  init_barriers(shared, true);
  return begin(args, shared, work, scores, rounds_left);
}

// With OVERTAKES the kernel ahead writes other rows, and has waited for all else before it let this one start. Only one
// share then waits for it, so that this kernel never ends first.
DEVICE void leave() {
  if (OVERTAKES && blockIdx.y == 0) wait_for_earlier_kernel();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mla_wide(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const u32 head_blocks = ceil_div(u32(args.segments.whole.heads), u32(HEADS)), parts = args.latents.parts;
  Work work{blockIdx.x / head_blocks / parts, blockIdx.x / parts % head_blocks * HEADS};
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  init_barriers(shared, false);
  if (PAIRED && threadIdx.x == 32) {
    shared.received.init(1);
    shared.received.arrive_expecting(sizeof(Inbox));
    publish_barriers();
  }
  if (BOXED && threadIdx.x - 64 <= ROPE) prefetch_map(args.maps[threadIdx.x - 64]);
  if (!OVERTAKES) wait_for_earlier_kernel();
  if (!BALANCED || SECTIONED) let_next_kernel_start();
  const u32 rounds = LEFTOVERS ? own_rounds(args) : 0;
  HeadStart head = {};
  if (LONG_WINDOWS && !args.latents.has_long_window(work.row)) return leave();
  if (LEFTOVERS) head = {min(args.head_start->shares, gridDim.y), args.head_start->steps};
  if constexpr (BALANCED) {
    const auto is_taken = [&](u32 row) { return !LEFTOVERS || args.next_rows[row] == row; };
    const u32 width = SPARSE ? args.latents.width : 0;
    args.segments.find(shared.share, shared.scratch, args.latents.rows, width, is_taken, head);
    work = {order(shared).first(), blockIdx.x * HEADS};
  }
  const bool has_work = begin(args, shared, work, role == 2, rounds);
  if (BALANCED && !SECTIONED && warp_id() == SUMMING_WARPS)
    args.segments.let_merge_start(shared.share, args.latents.rows, head);
  if (!has_work) return leave();

  if (role == 2) {
    grow_registers<SCORER_REGISTERS>();
    do score(args, BALANCED ? afresh(shared) : shared, work.uniform());
    while (goes_on(args, shared, work, true));
    leave();
  } else {
    shrink_registers<SUMMER_REGISTERS>();
    do sum(args, BALANCED ? uniformly(shared) : shared, work.uniform(), role);
    while (goes_on(args, shared, work, false));
  }
}
