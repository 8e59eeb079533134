// What an attending warpgroup of prefill.cu does with one run: its 64 queries go through the tiles of the ring.
#pragma once
#include "attention/prefill/listing.cuh"
#include "device/afresh.cuh"
#include "device/fragments.cuh"

constexpr int QUERY_SLAB_BYTES = 64 * TILE_ROW_BYTES;
constexpr bool HOLDS_QUERIES = DIM <= 128;  // in registers
constexpr bool KEEPS_FIRST_PEAKS = LISTED && TYPE == Operand::bf16;
constexpr int MASKS = 4;  // more than STAGES, so that the loader makes them while it waits for a stage

// The first two are each followed by the second warpgroup's.
enum Named { QUERIES = 1, PING_PONG = 3, VERDICT = 5 };

struct Queries {
  Floats q;
  i64 group;
  i64 split;  // with a WING, the second warpgroup's first query
  Scaling scaling;
};

struct Workspace {
  Tile key_tiles[STAGES], value_tiles[STAGES];
  u8 queries[2][SLABS][QUERY_SLAB_BYTES];
  Ring keys, values;
  RowMasks hidden[MASKS];
  u32 spoilt_rows;  // that have chosen a value which is not finite
};

struct Attender {
  const Queries& args;
  Workspace& shared;
  const Run& run;
  const int half;
  const int shifted_tiles;  // of which it skips the first wing, and reads the second
  const u32 split = WING ? args.split : 64;
  int start[2], length[2];
  u32 rows = 0;  // of a LISTED run, a byte for each of the thread's queries
  u32 queries[HOLDS_QUERIES ? DIM / 4 : 1], weights[TILE / 4];
  float dots[TILE / 2], sums[DIM / 2];
  Softmax softmax;
  bool is_repeat = false, seeks_peaks = true;

  DEVICE Attender(const Queries& args, Workspace& shared, const Run& run, int half, int winged_tiles = 0)
      : args(args), shared(afresh(shared)), run(run), half(half), shifted_tiles(half ? winged_tiles : 0) {}

  // The block's numbers for the warp's first query, and for the thread's query `r`.
  DEVICE u32 first_query() const { return warp_id() * 16 - half * (64 - split); }
  DEVICE u32 own(int r) const { return first_query() + threadIdx.x % 32 / 4 + 8 * r; }
  DEVICE bool exists(u32 query) const { return query < run.rows * u32(args.group) && (!WING || half || query < split); }
  DEVICE int skipped(int tile) const { return WING && tile < shifted_tiles ? WING : 0; }
  DEVICE int row(u32 query) const { return run.first_row + query / u32(args.group); }
  DEVICE int head(u32 query) const { return run.kv_head * u32(args.group) + query % u32(args.group); }

  // A warp copies its own 16 queries, so it overwrites nothing that another is reading.
  DEVICE void begin(const Rows& all_rows) {
    auto& slabs = shared.queries[half];
#pragma unroll
    for (int pass = 0; pass < 16; pass += 4) {
      const u32 in_warp = pass + threadIdx.x % 32 / 8, query = first_query() + in_warp;
      const u32 source = exists(query) ? query : 0, to = swizzled(warp_id() % 4 * 16 + in_warp, threadIdx.x % 8);
      const u16* from = static_cast<u16*>(args.q.data) + args.q.offset(row(source), head(source)) + threadIdx.x % 8 * 8;
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) copy_async(slabs[slab] + to, from + 64 * slab, exists(query));
    }
    commit_copies();
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const Range range = exists(own(r)) ? all_rows.range(row(own(r))) : Range{};
      start[r] = range.start, length[r] = range.end - range.start;
      rows |= min(own(r) / u32(args.group), STRETCH - 1u) << 8 * r;
    }
#pragma unroll
    for (int i = 0; i < DIM / 2; i++) sums[i] = 0;
    wait_copies<0>();
    fence_async_proxy();
    sync_named(QUERIES + half, WARPGROUP);
    if constexpr (HOLDS_QUERIES) {
      const int matrix_row = swizzled(threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
#pragma unroll
      for (int step = 0; step < DIM / 16; step++)
        load_matrices(queries + 4 * step, slabs[step / 4] + (matrix_row ^ step % 4 * 32));
    }
  }

  DEVICE void start_scoring(u32 iteration, int tile) {
    const Descriptor keys = describe(shared.key_tiles[iteration % STAGES]) + skipped(tile) * TILE_ROW_BYTES;
    const Descriptor a = describe(shared.queries[half]).opaque();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < DIM / 16; step++) {
      const Descriptor b = keys + (step / 4 * SLAB_BYTES + step % 4 * 32);
      if constexpr (HOLDS_QUERIES) wgmma<TYPE>(dots, queries + 4 * step, b, step);
      else wgmma<TYPE>(dots, a + (step / 4 * QUERY_SLAB_BYTES + step % 4 * 32), b, step);
    }
    wgmma_commit();
  }

  // It is read ahead of the products, so that their end releases the keys.
  struct Mask {
    u32 hidden[LISTED ? 2 : 1];  // the tokens that are absent, or that each row has not chosen
    bool is_unseen[2];           // by a row that has chosen none
  };

  DEVICE Mask mask_of(u32 iteration, int tile) const {
    if (!LISTED) return {shared.keys.marks[iteration % STAGES].own()};
    Mask mask = {};
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const u32 hidden = shared.hidden[iteration % MASKS].own(rows >> 8 * r & 31) >> skipped(tile) / LOADING_WARPS;
      mask.hidden[r * LISTED] = hidden;
      if (BLOCK < TILE) continue;
      const u32 seeing = __ballot_sync(ALL_LANES, ~hidden & TokenMask::OWN_BITS) >> lane_id() / 4 * 4 & 15;
      mask.is_unseen[r] = !seeing && !is_repeat;  // a repeat masks, as keys may not be finite
    }
    return mask;
  }

  DEVICE float2 weigh_listed(const Mask& mask) {
    const auto& is_unseen = mask.is_unseen;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const u32 hidden = mask.hidden[r * LISTED];
      if (BLOCK >= TILE && !__any_sync(ALL_LANES, hidden & TokenMask::OWN_BITS && !is_unseen[r])) continue;
#pragma unroll
      for (int i = 0; i < TILE / 2; i++)
        if (row_of(i) == r && hidden >> TokenMask::bit_of(i) & 1) dots[i] = minus_infinity();
    }
    // Under a peak that no logit reaches, all weights are 0 with no need for a mask.
    const Softmax before = softmax;
#pragma unroll
    for (int r = 0; r < 2; r++) softmax.peak[r] = is_unseen[r] ? -NO_PEAK : before.peak[r];
    const float2 decay = seeks_peaks ? softmax.raise_peaks(dots, args.scaling.outer) : float2{1, 1};
    softmax.turn_into_weights(dots, args.scaling.outer);
#pragma unroll
    for (int r = 0; r < 2; r++) softmax.peak[r] = is_unseen[r] ? before.peak[r] : softmax.peak[r];
    return decay;
  }

  // bfloat16 weights have the range of float32, so a first try keeps the first peak that each row finds.
  DEVICE void follow_peaks(float2 decay, bool has_sums) {
    if (!seeks_peaks) return;
    if (has_sums) rescale(sums, decay);
    if (KEEPS_FIRST_PEAKS && !is_repeat)
      seeks_peaks = __any_sync(ALL_LANES, softmax.peak[0] == NO_PEAK || softmax.peak[1] == NO_PEAK);
  }

  DEVICE float2 weigh(u32 iteration, int tile, const Mask& mask) {
    pin(dots);
    shared.keys.release(iteration);
    apply_softcap(dots, args.scaling.inner);
    if constexpr (LISTED) return weigh_listed(mask);
    const u32 absent = mask.hidden[0];
    if (!run.all_see<TILE>(tile) || __any_sync(ALL_LANES, absent)) {
      const int shift = threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < TILE / 2; i++) {
        const bool outside = u32(tile * TILE + shift + column_of(i) - start[row_of(i)]) >= u32(length[row_of(i)]);
        if (outside || absent >> TokenMask::bit_of(i) & 1) dots[i] = minus_infinity();
      }
    }
    return softmax.weigh(dots, args.scaling.outer);
  }

  DEVICE void pack_weights() {
#pragma unroll
    for (int i = 0; i < TILE / 4; i++) weights[i] = pack_operand(dots[2 * i], dots[2 * i + 1]);
  }

  DEVICE void start_summing(u32 iteration, int tile) {
    const Descriptor values =
        describe(shared.value_tiles[iteration % STAGES], SLAB_BYTES) + skipped(tile) * TILE_ROW_BYTES;
    pin(sums), pin(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < TILE / 16; step++)
      wgmma<TYPE, true>(sums, weights + 4 * step, values + 16 * TILE_ROW_BYTES * step);
    wgmma_commit();
  }

  // The loader zeroed the values that are not finite. A row that sees one still gives NaN.
  DEVICE void finish_summing(u32 iteration, int tile) {
    if (!LISTED && !run.all_see<TILE>(tile)) {
      const u32 non_finite = shared.values.marks[iteration % STAGES].own();
#pragma unroll 1
      for (u32 bits = __reduce_or_sync(ALL_LANES, non_finite); bits; bits &= bits - 1) {
        const int bit = __ffs(bits) - 1, position = tile * TILE + TokenMask::slot(threadIdx.x % 4, bit);
#pragma unroll
        for (int r = 0; r < 2; r++)
          if (non_finite >> bit & 1 && u32(position - start[r]) < u32(length[r]))
            softmax.total[r] = not_a_number();
      }
    }
    wgmma_wait<0>();
    pin(sums), pin(weights);
    shared.values.release(iteration);
  }

  // The tensor cores sum one tile while the next is weighed. The warpgroups alternate in giving them work.
  DEVICE void attend(u32 iteration) {
    int tile = run.first_tile;
    shared.keys.wait_loaded(iteration);
    fence_async_proxy();
    start_scoring(iteration, tile);
    wgmma_wait<0>();
    weigh(iteration, tile, mask_of(iteration, tile));
    pack_weights();
    follow_peaks({1, 1}, false);
    for (; tile + 1 < run.first_tile + run.tiles; tile++, iteration++) {
      shared.keys.wait_loaded(iteration + 1);
      shared.values.wait_loaded(iteration);
      fence_async_proxy();
      const Mask mask = mask_of(iteration + 1, tile + 1);
      sync_named(PING_PONG + half, 2 * WARPGROUP);
      start_scoring(iteration + 1, tile + 1);
      start_summing(iteration, tile);
      arrive_named(PING_PONG + 1 - half, 2 * WARPGROUP);
      wgmma_wait<1>();
      const float2 decay = weigh(iteration + 1, tile + 1, mask);
      pin(dots);
      finish_summing(iteration, tile);
      pack_weights();
      follow_peaks(decay, true);
    }
    shared.values.wait_loaded(iteration);
    fence_async_proxy();
    start_summing(iteration, tile);
    finish_summing(iteration, tile);
  }

  // Whether nothing has upset the shortcuts of a first try.
  DEVICE bool is_sound() const {
    float zero = 0;
#pragma unroll
    for (float sum : sums) zero = fmaf(sum, 0, zero);
    return zero == 0 && softmax.total[0] < 0x1p64f && softmax.total[1] < 0x1p64f;
  }

  template <int R>
  DEVICE void write_query(const Result& result, i64 moved_by) {
    const u32 query = exists(own(R)) ? own(R) : 0;
    const i64 result_row = moved_by + row(query);
    // Tiles that all others see were not masked for an empty row.
    const float total = LISTED || length[R] ? softmax.total[R] : 0;
    const float factor = result.factor(head(query), softmax.peak[R], total);
    if (exists(own(R)) && threadIdx.x % 4 == 0) result.store_lse(result_row, head(query), softmax.peak[R], total);
    store_sums<R>(result, sums, result_row, head(query), 0, factor, exists(own(R)));
  }

  // A row's result goes `moved_by` rows further on.
  DEVICE void write(const Result& result, i64 moved_by) {
#pragma unroll
    for (int r = 0; r < 2; r++)
      if (LISTED && shared.spoilt_rows >> (rows >> 8 * r & 31) & 1) softmax.total[r] = not_a_number();
    softmax.gather();
    write_query<0>(result, moved_by), write_query<1>(result, moved_by);
  }
};
