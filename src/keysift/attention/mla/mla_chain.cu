// Two blocks of a cluster share a row by its dimensions, and still give the bits of one block: see invariant.cuh.
// Each gathers and sums half of every latent, and LATENT_DIM is that half. The first starts a tile's dot products, and
// sends them on. The second adds its own steps to those, and sends the weights back.
// The grid is the pair x blocks of heads x rows.
#include "attention/mla/slices.cuh"
#include "device/remote.cuh"

constexpr int LOADERS = 2, ALL_THREADS = (LOADERS + 2) * WARPGROUP;  // the other warpgroups score, and sum
constexpr int INBOXES = 2, MESSAGES = 4 * OWN_QUERIES;  // with a thread's dot products
constexpr int LATENT_BYTES = LATENT_DIM * (QUANTISED ? 1 : 2), SCALE_BYTES = MIXED ? 4 : 8;  // of the first half

// A tile's sums wait for the next one's products, and then fill its softmax. That of one query is too short.
constexpr bool SUMS_WAIT = OWN_QUERIES > 1;

struct Args {
  Latents latents;
  Floats q;
  Scaling scaling;
  Result result;
};

// A tile's weights replace its rope slab, and have their softmax beside it.
template <int COUNT>
struct Link : RingOf<COUNT> {
  static constexpr int SLOTS = COUNT, LAST_SLOT = COUNT - 1;  // the queries pass through that

  OwnWeights::Softmaxes alone[COUNT];
  Barrier turns[INBOXES];  // of the first block, when an inbox is free; of the second, when it is full

  DEVICE auto& words(u32 stage) { return reinterpret_cast<OwnWeights::Words&>(this->stages[stage][ROPE_SLAB]); }
};

// It keeps a tile while that goes there and back, and so has a stage more.
struct First : Link<5> {
  static constexpr int RANK = 0;
  static constexpr bool TAIL = false, COPIES_ROPE = !MIXED;

  u32 receipts[INBOXES][WARPGROUP / 32];
};

struct Second : Link<4> {
  static constexpr int RANK = 1;
  static constexpr bool TAIL = MIXED, COPIES_ROPE = MIXED;

  float4 inboxes[INBOXES][MESSAGES][WARPGROUP];
};

struct Shared {
  union {
    First first;
    Second second;
  };
  int scratch[ALL_THREADS / 32];

  template <class Visit>
  DEVICE void with_own(Visit visit) {
    blockIdx.x == First::RANK ? visit(first) : visit(second);
  }
};
static_assert(sizeof(Shared) <= 227 << 10);

template <class Own>
DEVICE void load(const Latents& latents, Own& link, const Columns& columns, int tiles) {
  using Lanes = Gather<LOADERS * WARPGROUP / 32, Own::TAIL>;
  Lanes gather;
  RingStep<Own::SLOTS> step;
  u32 last_stage = 0;
#pragma unroll 1
  for (int tile = -2; tile < tiles + QUANTISED; tile++) {
    const Place place = gather.look_up(latents, blockIdx.z, columns, tile);
    if (tile < 0) continue;
    if (tile < tiles) {
      auto copies = Lanes::aim(latents, columns, tile, place);
#pragma unroll
      for (auto& token : copies.tokens)
        token.latent += Own::RANK * LATENT_BYTES, token.scale += Own::RANK * SCALE_BYTES;
      if (tile >= Own::LAST_SLOT) link.released[step.stage].wait(step.parity ^ (step.stage != Own::LAST_SLOT));
      copies.template start<Own::COPIES_ROPE>(link.stages[step.stage]);
      link.publish(step.stage, Lanes::present(place));
    }
    if (QUANTISED) commit_copies();
    if (QUANTISED && tile > 0) {
      wait_copies<1>();
      Lanes::dequantise(link.stages[last_stage]);
      link.loaded[last_stage].arrive_as_warp();
    }
    last_stage = step.stage, step = step.next();
  }
  commit_copies();
  wait_copies<0>();
}

template <class Own>
DEVICE void request_half_queries(const Args& args, Own& link) {
  Floats q = args.q;
  q.data = static_cast<u16*>(q.data) + Own::RANK * LATENT_DIM;
  request_queries<(2 - Own::RANK) * LATENT_DIM>(q, args.result.heads, link);
}

template <class Own>
DEVICE void take_queries(Scorer<Own::SLOTS>& scorer, Own& link) {
  scorer.await_queries(Own::TAIL);
  if (threadIdx.x % 16 == 0) link.released[Own::LAST_SLOT].arrive();
}

// Dot product `i` of a thread's `message`.
DEVICE constexpr int sent(int message, int i) { return 2 * OwnWeights::used(2 * message + i / 2) + i % 2; }

DEVICE void score(const Args&, First& link, int tiles) {
  constexpr int WARP_WEIGHTS_BYTES = (sizeof(OwnWeights::Words) + sizeof(OwnWeights::Softmaxes)) / (WARPGROUP / 32);
  Second& other = shared_memory<Shared>().second;
  Scorer<First::SLOTS> scorer(link);
  const u32 own = threadIdx.x % WARPGROUP;
  take_queries(scorer, link);
  for (int tile = 0; tile < tiles; tile++) {
    const u32 inbox = tile % INBOXES;
    float dots[TILE / 2];
    scorer.multiply(dots, false);
    if (lane_id() == 0) link.weighed[scorer.step.stage].arrive_expecting(WARP_WEIGHTS_BYTES);
    scorer.advance_and_fence();  // now, as a fence would wait for the messages
    if (tile >= INBOXES) {
      if (own == 0) link.turns[inbox].arrive_expecting(sizeof(link.receipts[0]));
      link.turns[inbox].wait((tile - INBOXES) / INBOXES % 2);
    }
#pragma unroll
    for (int i = 0; i < MESSAGES; i++) {
      const float4 four = {dots[sent(i, 0)], dots[sent(i, 1)], dots[sent(i, 2)], dots[sent(i, 3)]};
      send(Second::RANK, &other.inboxes[inbox][i][own], four, other.turns[inbox]);
    }
  }
}

DEVICE void score(const Args& args, Second& link, int tiles) {
  First& other = shared_memory<Shared>().first;
  Scorer<Second::SLOTS> scorer(link);
  RingStep<First::SLOTS> there;
  const u32 own = threadIdx.x % WARPGROUP;
  take_queries(scorer, link);
  float dots[TILE / 2] = {};
  const auto receive = [&](int tile) {
    const u32 inbox = tile % INBOXES;
    if (tile >= tiles) return;
    if (own == 0) link.turns[inbox].arrive_expecting(sizeof(link.inboxes[0]));
    link.turns[inbox].wait(tile / INBOXES % 2);
#pragma unroll
    for (int i = 0; i < MESSAGES; i++) {
      const auto [x, y, z, w] = link.inboxes[inbox][i][own];
      dots[sent(i, 0)] = x, dots[sent(i, 1)] = y, dots[sent(i, 2)] = z, dots[sent(i, 3)] = w;
    }
  };
  receive(0);
  for (int tile = 0; tile < tiles; tile++, there = there.next()) {
    const u32 inbox = tile % INBOXES, stage = scorer.step.stage;
    pin(dots);
    scorer.multiply<true>(dots, SUMS_WAIT && tile > 0);
    if (lane_id() == 0 && tile + INBOXES < tiles)
      send(First::RANK, &other.receipts[inbox][own / 32], 0u, other.turns[inbox]);
    apply_softcap(dots, args.scaling.inner);
    scorer.hide_absent(dots);
    OwnWeights weights;
    weights.weigh(dots, args.scaling.outer);
    // These go first, as they would queue behind the messages.
    scorer.advance_and_fence();
    receive(tile + 1);
    weights.put(link.words(stage), link.alone[stage]);
    if (!SUMS_WAIT || tile + 1 == tiles) link.weighed[stage].arrive_as_warp();
    __syncwarp();
    weights.put(other.words(there.stage), other.alone[there.stage], [&](auto& to, auto value) {
      if constexpr (sizeof(value) == sizeof(float2))
        send(First::RANK, &to, reinterpret_cast<const float2&>(value), other.weighed[there.stage]);
      else send(First::RANK, &to, reinterpret_cast<const float4&>(value), other.weighed[there.stage]);
    });
  }
}

template <class Own>
DEVICE void sum(Own& link, int tiles, Softmax& softmax, float (&sums)[2][LATENT_DIM / 4]) {
  RingStep<Own::SLOTS> step;
  OwnWeights weights;
  for (int tile = 0; tile < tiles; tile++, step = step.next()) {
    link.weighed[step.stage].wait(step.parity);
    weights.take(link.words(step.stage), link.alone[step.stage]);
    const float2 decay = weights.join(softmax);
    rescale(sums[0], decay), rescale(sums[1], decay);
    const Descriptor values = describe(link.stages[step.stage], SLAB_BYTES);
    pin(sums[0]), pin(sums[1]), pin(weights.words);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < TILE / 8; i++)
      wgmma<TYPE, true>(sums[i % 2], weights.words + i / 2 * 4,
                        values + (i % 2 * 2 * SLAB_BYTES + i / 2 * 16 * TILE_ROW_BYTES));
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums[0]), pin(sums[1]);
    __syncwarp();
    if (threadIdx.x % 16 == 0) link.released[step.stage].arrive();
  }
}

extern "C" __global__ __launch_bounds__(ALL_THREADS, 1) void mla_chain(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  shared.with_own([](auto& link) {
    if (threadIdx.x < link.SLOTS) link.init(threadIdx.x);
    if (threadIdx.x < INBOXES) link.turns[threadIdx.x].init(1);
  });
  if (warp_id() == 0) publish_barriers();
  cluster_arrive_relaxed();
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Columns columns = args.latents.columns({blockIdx.z, 0, TO_THE_END}, shared.scratch, [&] {
    if (role == LOADERS) shared.with_own([&](auto& link) { request_half_queries(args, link); });
  });
  const int tiles = __shfl_sync(ALL_LANES, columns.tiles(), 0);
  cluster_wait();
  if (role < LOADERS) {
    shrink_registers<80>();
    shared.with_own([&](auto& link) { load(args.latents, link, columns, tiles); });
  } else if (role == LOADERS) {
    grow_registers<160>();
    shared.with_own([&](auto& link) { score(args, link, tiles); });
  } else {
    grow_registers<192>();
    Softmax softmax;
    float sums[2][LATENT_DIM / 4] = {};  // ptxas takes no wider product in a block of 512 threads
    shared.with_own([&](auto& link) { sum(link, tiles, softmax, sums); });
    float ordered[LATENT_DIM / 2];
#pragma unroll
    for (int i = 0; i < LATENT_DIM / 2; i++) {
      const bool is_in_tail = MIXED && blockIdx.x == Second::RANK && i >= 64;
      ordered[i] = is_in_tail ? sums[1][i % 64] : sums[i / 64][4 * held_piece(i / 4 % 16) + i % 4];
    }
    write_slice(args.result, softmax, ordered);
  }
}
