// Prefix sums of long rows. A block streams tiles through a ring in shared memory, so that neither its loads nor its
// stores pause while a tile waits for the sums of those before it.
#include "device/async.cuh"
#include "scan/tile.cuh"
#include "scan/tree.cuh"

struct Args {
  const u8* x;
  u8* out;
  i64 x_stride, out_stride;  // in bytes
  i64 length, tiles;         // of a row
  u64* scratch;              // zeros: a ticket counter, and then each row's tree
  i64 tickets, row_words, exclusive, lookahead;
};

struct Stage {
  Barrier empty, asked, landed, ready;
  Sum before[WARPS];  // each scanning warp's part of the tile
  u8* out;            // null once the tiles have run out
  int length;
};

struct Shared {
  Vector tiles[STAGES][TILE / WIDTH];
  Stage stages[STAGES];
};

// One warp for each stage fetches its tiles, and finds the sum of all that precedes them.
DEVICE void tend_stage(const Args& args, Shared& shared, int index) {
  Stage& stage = shared.stages[index];
  Vector* const vectors = shared.tiles[index];
  const int in_flight = args.lookahead;
  for (int lap = 0;; ++lap) {
    stage.empty.wait(~lap & 1);
    const auto behind = [&](int by) -> Stage& { return shared.stages[index - by + (index < by ? STAGES : 0)]; };
    behind(1).asked.wait((lap - (index < 1)) & 1);
    if (in_flight < STAGES) behind(in_flight).landed.wait((lap - (index < in_flight)) & 1);
    // A ticket is only taken with room for its tile, so every tile that is waited for is on its way.
    const u32 ticket = __shfl_sync(ALL_LANES, lane_id() ? 0 : atomicAdd(reinterpret_cast<u32*>(args.scratch), 1), 0);
    if (ticket >= args.tickets) {
      if (lane_id() == 0) stage.out = nullptr, stage.asked.arrive(), stage.landed.arrive(), stage.ready.arrive();
      return;
    }
    const u32 row = ticket / u32(args.tiles), tile = ticket % u32(args.tiles);
    const Element* x = reinterpret_cast<const Element*>(args.x + row * args.x_stride) + i64(tile) * TILE;
    const int length = clamp<i64>(args.length - i64(tile) * TILE, 0, TILE);
    const int copied = u64(x) % 16 ? 0 : length / WIDTH * WIDTH;
    if (lane_id() == 0) {
      stage.asked.arrive();
      stage.out = args.out + row * args.out_stride + i64(tile) * (TILE * sizeof(Element)), stage.length = length;
      stage.landed.arrive_expecting(copied * sizeof(Element));
      if (copied) copy_bulk(vectors, x, copied * sizeof(Element), stage.landed);
    }
    if (copied < TILE) {
#pragma unroll 8
      for (int i = copied + lane_id(); i < TILE; i += 32) reinterpret_cast<Element*>(vectors)[i] = i < length ? x[i] : 0;
      fence_async_proxy();
      __syncwarp();
    }
    stage.landed.wait(lap & 1);

    Sum total = 0, before = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      Sum part = 0;
#pragma unroll
      for (int i = 0; i < ITEMS / WIDTH; ++i) {
        const Vector vector = vectors[(warp * (ITEMS / WIDTH) + i) * 32 + lane_id()];
        Sum own = to_sum(vector.elements[0]);
#pragma unroll
        for (int j = 1; j < WIDTH; ++j) own += to_sum(vector.elements[j]);
        part += own;
      }
#pragma unroll
      for (int flip = 1; flip < 32; flip *= 2) part += __shfl_xor_sync(ALL_LANES, part, flip);
      if (lane_id() == warp) before = total;
      total += part;
    }
    Tree<Sum> tree{args.scratch + 32 + row * args.row_words, tile, u32(args.tiles)};
    if (!(MODE & 2)) {
      Sum earlier = tree.exchange(total, 0);
      for (tree = tree.parent(); !tree.is_root(); tree = tree.parent()) earlier += tree.sum_of_earlier_siblings();
      before += earlier;
    }
    if (lane_id() < WARPS) stage.before[lane_id()] = before;
    __syncwarp();
    if (lane_id() == 0) stage.ready.arrive();
  }
}

DEVICE void scan_tiles(const Args& args, Shared& shared) {
  const int first = warp_id() * 32 * ITEMS + lane_id() * WIDTH;
  for (int lap = 0;; ++lap) {
#pragma unroll 1
    for (int index = 0; index < STAGES; ++index) {
      Stage& stage = shared.stages[index];
      stage.ready.wait(lap & 1);
      Element* const out = reinterpret_cast<Element*>(stage.out);
      if (!out) return;
      const Sum before = stage.before[warp_id()];
      const int left = stage.length - first;
      Sum items[ITEMS];
#pragma unroll
      for (int i = 0; i < ITEMS; i += WIDTH) {
        const Vector vector = shared.tiles[index][(first + distance(i)) / WIDTH];
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) items[i + j] = to_sum(vector.elements[j]);
      }
      scan_warp(items, args.exclusive);
      stage.empty.arrive_as_warp();
      store(items, before, out + first, left);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS + 32 * STAGES, RESIDENT) cumsum_ring(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  let_next_kernel_start();
  if (threadIdx.x < STAGES) {
    Stage& stage = shared.stages[threadIdx.x];
    stage.empty.init(WARPS), stage.asked.init(1), stage.landed.init(1), stage.ready.init(1);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_earlier_kernel();
  if (warp_id() < WARPS) scan_tiles(args, shared);
  else tend_stage(args, shared, warp_id() - WARPS);
}
