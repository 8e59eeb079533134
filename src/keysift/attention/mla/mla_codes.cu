// MLA for HEADS heads of one row, with HEADS 8, 16 or 32, on fp8 latents that stay codes in shared memory. They become
// float16 on their way to the tensor cores, exactly, and their scales are applied to partial dot products and to
// weights. ATTENDERS warpgroups take tiles in turn, and one more loads them. See docs/kernels/mla.md.
#include "attention/mla/gather.cuh"
#include "attention/mla/narrow.cuh"
#include "attention/mla/products.cuh"

static_assert(QUANTISED && !MIXED);
constexpr int THREADS = (ATTENDERS + 1) * WARPGROUP, STAGES = 2 * ATTENDERS;
constexpr int GROUPS_IN_STAGE = SLAB_BYTES / HEAD_SLAB_BYTES;  // whose weights replace a tile's rope
static_assert(ATTENDERS * 16 >= HEADS);

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Segments segments;
};

struct alignas(1024) CodeStage {
  u8 codes[GROUPS][SLAB_BYTES], rope[SLAB_BYTES];
  float4 scales[TILE];
};

struct Shared {
  union {
    CodeStage stages[STAGES];
    StagedSums sums;
  };
  u8 queries[SLABS][HEAD_SLAB_BYTES];
  u8 other_weights[ATTENDERS][GROUPS_IN_STAGE < GROUPS ? (GROUPS - GROUPS_IN_STAGE) * HEAD_SLAB_BYTES : 16];
  Exchange exchange;
  alignas(8) float query_scales[HEADS];
  Barrier loaded[STAGES], released[STAGES];
  u32 present[STAGES][WARPS];
  int scratch[THREADS / 32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A thread's share of one head's query. Its latent part becomes float16, and takes the order in which a lane finds
// codes: of each 16 dimensions, first the even pairs and then the odd ones.
struct RawQuery {
  static constexpr int LANES = ATTENDERS * WARPGROUP / HEADS, STEPS = LATENT_DIM / 16 / LANES;
  uint4 pieces[2 * STEPS], rope;

  DEVICE static u32 head() { return threadIdx.x / LANES; }
  DEVICE static u32 lane() { return threadIdx.x % LANES; }

  DEVICE void load(const Floats& q, const Task& task) {
    const u32 own = min(task.first_head + head(), task.heads - 1);
    const uint4* from = reinterpret_cast<const uint4*>(static_cast<u16*>(q.data) + q.offset(task.row, own));
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) pieces[i] = from[2 * (i / 2 * LANES + lane()) + i % 2];
    if (ROPE) rope = from[LATENT_DIM / 8 + lane() % 8];
  }

  // bfloat16 fits in float16 once a power of two has brought its largest value near 2^14.
  DEVICE int shift() const {
    if constexpr (TYPE == Operand::f16) return 0;
    u32 largest = 0;
#pragma unroll
    for (const auto& [x, y, z, w] : pieces) {
      constexpr u32 SIZES = 0x7fff7fff;
      largest = __vmaxu2(__vmaxu2(largest, x & SIZES), __vmaxu2(y & SIZES, __vmaxu2(z & SIZES, w & SIZES)));
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
      largest = __vmaxu2(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    return clamp(127 + 14 - int(max(largest >> 16, largest & 0xffff) >> 7), -100, 80);
  }

  DEVICE void store(Shared& shared) const {
    const int by = shift();
    const float gain = power_of_two(by);
    const auto half = [&](u32 pair) {
      return TYPE == Operand::f16 ? pair : pack_f16(unpack_bf16(pair).x * gain, unpack_bf16(pair).y * gain);
    };
    const auto piece_at = [&](u32 piece) -> uint4& {
      return *reinterpret_cast<uint4*>(shared.queries[piece / 8] + swizzled(head(), piece % 8));
    };
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
      const uint4 low = pieces[2 * i], high = pieces[2 * i + 1];
      piece_at(2 * (i * LANES + lane())) = {half(low.x), half(low.z), half(high.x), half(high.z)};
      piece_at(2 * (i * LANES + lane()) + 1) = {half(low.y), half(low.w), half(high.y), half(high.w)};
    }
    if (ROPE && lane() < 8) piece_at(LATENT_DIM / 8 + lane()) = rope;
    if (lane() == 0) shared.query_scales[head()] = power_of_two(-by);
  }
};

// One warpgroup's work on one tile. Both products go through the latent in batches of 64 dimensions, and a batch is
// widened while the last is multiplied.
struct Attender {
  Shared& shared;
  CodeStage& stage;
  u8* other_weights;
  u32 codes[2][8], values[2][16];

  DEVICE u8* weights_of(int group) const {
    return group < GROUPS_IN_STAGE ? stage.rope + group * HEAD_SLAB_BYTES
                                   : other_weights + (group - GROUPS_IN_STAGE) * HEAD_SLAB_BYTES;
  }

  // The warp's 16 tokens.
  DEVICE void load_keys(int batch) {
    const int first = swizzled(own_warp() * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
#pragma unroll
    for (int i = 0; batch < ROPE_SLAB && i < 2; i++)
      load_matrices(codes[batch % 2] + 4 * i, stage.codes[0] + (first ^ (batch % 2 * 64 + i * 32)),
                    batch / 2 * SLAB_BYTES);
  }

  DEVICE void widen_keys(int batch) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const uint2 pairs = e4m3_to_f16(codes[batch % 2][i]);
      values[batch % 2][i / 2 * 4 + i % 2] = pairs.x, values[batch % 2][i / 2 * 4 + i % 2 + 2] = pairs.y;
    }
    hold(values[batch % 2]);
  }

  // The warp's 16 dimensions. Its rows r and r + 8 are the two bytes of pair r.
  DEVICE void load_values(int batch) {
    const int first = swizzled(threadIdx.x % 32, own_warp());
#pragma unroll
    for (int i = 0; batch < ROPE_SLAB && i < 2; i++)
      load_matrices<true>(codes[batch % 2] + 4 * i, stage.codes[0] + (first ^ batch % 2 * 64),
                          batch / 2 * SLAB_BYTES + i * 32 * TILE_ROW_BYTES);
  }

  DEVICE void widen_values(int batch) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const uint2 pairs = e4m3_to_f16(__byte_perm(codes[batch % 2][i], 0, 0x3120));
      values[batch % 2][2 * i] = pairs.x, values[batch % 2][2 * i + 1] = pairs.y;
    }
    hold(values[batch % 2]);
  }

  DEVICE float scale(int r, int group) const { return (&stage.scales[first_row() + 8 * r].x)[group]; }

  DEVICE void score(float (&dots)[HEADS / 2]) {
    float part[HEADS / 2];
    const auto add_part = [&](int group) {
      const float scales[] = {scale(0, group), scale(1, group)};
      wait_for_products<0>();
      hold(part);
#pragma unroll
      for (int i = 0; i < HEADS / 2; i++) dots[i] = fmaf(part[i], scales[row_of(i)], group ? dots[i] : 0);
      hold(dots);
    };
    load_keys(0);
#pragma unroll
    for (int batch = 0; batch < ROPE_SLAB; batch++) {
      const bool opens_group = batch % 2 == 0;
      load_keys(batch + 1);
      if (batch && opens_group) wait_for_products<1>();
      widen_keys(batch);
      if (batch && opens_group) add_part(batch / 2 - 1);
      start_product<Operand::f16>(part, values[batch % 2], shared.queries[batch], !opens_group);
    }
    add_part(GROUPS - 1);
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++) dots[i] *= shared.query_scales[head_of(own_of(i))];
    if constexpr (ROPE) {
      hold(dots);
      start_product<TYPE>(dots, stage.rope, shared.queries[ROPE_SLAB]);
      wait_for_products<0>();
      hold(dots);
    }
  }

  // The peak follows a token's logit plus the exponent of its largest scale. So weight x scale stays inside
  // float16's range, whatever the scales are.
  DEVICE void weigh(Sums& sums, float (&dots)[HEADS / 2], u32 present, const Scaling& scaling, bool is_first) {
    constexpr int HEADROOM = 12 - PEAK_SLACK;  // rounding adds 2 to the slack of huge logits
    const float4 scales[] = {stage.scales[first_row()], stage.scales[first_row() + 8]};
    float exponents[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const auto [x, y, z, w] = scales[r];
      const float largest = fmaxf(fmaxf(fabsf(x), fabsf(y)), fmaxf(fabsf(z), fabsf(w)));
      exponents[r] = clamp(exponent_of(largest) - HEADROOM, -90, 90);
    }
    apply_softcap(dots, scaling.inner);
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++) {
      const bool seen = present >> (threadIdx.x % 32 / 4 + 8 * row_of(i)) & 1;
      dots[i] = seen ? fmaf(dots[i], scaling.outer, exponents[row_of(i)]) : minus_infinity();
    }
    sums.weigh(shared.exchange, dots, exponents, is_first);  // after its barrier, no warp reads the rope
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      u32 words[OWN];
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        const float by = (&scales[i % 2].x)[group];
        words[i] = pack_f16(dots[2 * i] * by, dots[2 * i + 1] * by);
      }
      put_weights(weights_of(group), words);
    }
    if (USES_WGMMA) fence_async_proxy();
  }

  DEVICE void sum(Sums& sums) {
    load_values(0);
#pragma unroll
    for (auto& slab : sums.values) hold(slab);
#pragma unroll
    for (int batch = 0; batch < ROPE_SLAB; batch++) {
      load_values(batch + 1);
      if (batch > 1) wait_for_products<1>();
      widen_values(batch);
      if (batch == 0) sync_named(own_barrier(), WARPGROUP);  // all weights are there
      start_product<Operand::f16>(sums.values[batch], values[batch % 2], weights_of(batch / 2));
    }
    wait_for_products<0>();
#pragma unroll
    for (auto& slab : sums.values) hold(slab);
  }
};

// A token that is not present becomes zeros, as its weight of 0 would not cancel a NaN.
DEVICE void load(const Latents& latents, Shared& shared, u32 row, const Columns& columns, int tiles) {
  Gather<WARPS> gather;
#pragma unroll 1
  for (int ahead = 2; ahead; ahead--) gather.look_up(latents, row, columns, -ahead);
  for (u32 tile = 0; tile < tiles; tile++) {
    const Place own = gather.look_up(latents, row, columns, tile);
    const u32 number = tile % STAGES, present = gather.present(own), within = threadIdx.x % 8 * 16;
    CodeStage& stage = shared.stages[number];
    shared.released[number].wait(tile / STAGES % 2 ^ 1);
    latents.with_source(columns, tile, [&](const auto& source, const Span&, int) {
#pragma unroll
      for (int pass = 0; pass < gather.PASSES; pass++) {
        const Place place = gather.place_in(pass, own);
        const u8* latent = source.at(source.k, place) + within;
        u8* to = gather.own_piece(stage.codes[0], pass);
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
          copy_async(to + group * SLAB_BYTES, latent + 128 * group, place.present());
        const u8* rope =
            ROPE_IS_JOINED ? latent + (source.rope.base - source.k.base) : source.at(source.rope, place) + within;
        if (ROPE) copy_async(to + GROUPS * SLAB_BYTES, rope, place.present());
      }
      if (threadIdx.x % 32 < gather.TOKENS)
        copy_async(&stage.scales[gather.first_token() + threadIdx.x % 32], source.at(source.scale, own), own.present());
    });
    shared.loaded[number].arrive_after_copies();
    if (threadIdx.x % 32 == 0)
      shared.present[number][threadIdx.x / 32 % WARPS] = present, shared.loaded[number].arrive();
  }
  commit_copies();
  wait_copies<0>();
}

extern "C" __global__ __launch_bounds__(THREADS, 3 - ATTENDERS) void mla_codes(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const Task task(args.latents, args.segments.whole.heads);
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (threadIdx.x < STAGES)
    shared.loaded[threadIdx.x].init(WARPGROUP + WARPS), shared.released[threadIdx.x].init(WARPS);
  wait_for_earlier_kernel();
  let_next_kernel_start();
  RawQuery query;
  const Columns columns = args.latents.columns(task.segment, shared.scratch, [&] {
    if (role < ATTENDERS) query.load(args.q, task);
  });
  const int tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  if (role == ATTENDERS) {
    shrink_registers<40>();
    return load(args.latents, shared, task.row, columns, tiles);
  }

  grow_registers<ATTENDERS == 1 ? 216 : 232>();
  query.store(shared);
  if (USES_WGMMA) fence_async_proxy();
  sync_named(ALL_ATTENDERS, ATTENDERS * WARPGROUP);
  Sums sums, earlier_parts;
  for (u32 tile = role; tile < tiles; tile += ATTENDERS) {
    const u32 number = tile % STAGES;
    Attender attender{shared, shared.stages[number], shared.other_weights[role]};
    float dots[HEADS / 2];
    shared.loaded[number].wait(tile / STAGES % 2);
    if (USES_WGMMA && ROPE) fence_async_proxy();
    attender.score(dots);
    attender.weigh(sums, dots, shared.present[number][own_warp()], args.scaling, tile == role);
    attender.sum(sums);
    shared.released[number].arrive_as_warp();
    if (ADDS_PARTS) sums.end_part(earlier_parts, shared.exchange, columns, tile, tiles);
  }
  if constexpr (ADDS_PARTS) sums = earlier_parts;
  else sums.gather(shared.exchange);
  sums.write(shared.exchange, shared.sums, args.segments.whole, task, [](float* dims, int slab, float x, float y) {
    reinterpret_cast<float2*>(dims)[32 * slab + 8 * own_warp() + threadIdx.x % 32 / 4] = {x, y};
  });
}
