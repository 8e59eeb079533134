// Prefix sums in one pass, a tile to a block, always added in the same order.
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

constexpr int HEIGHTS = 7;  // of a tree of 2^31 tiles
static_assert(!CHAINED || WARPS >= HEIGHTS);

struct Shared {
  Sum warp_sums[32], earlier[HEIGHTS], tile_sums[16];
  u32 ticket;
};

DEVICE void prefetch(const Args& args, u32 ticket) {
  const u32 row = ticket / u32(args.tiles), tile = ticket % u32(args.tiles);
  const u64 first = u64(args.x) + row * args.x_stride + tile * (TILE * sizeof(Element));
  if (ticket < args.tickets && tile + 1 < args.tiles)
    prefetch_to_l2(reinterpret_cast<const void*>(first + 15 & ~15ull), TILE * sizeof(Element) - (first % 16 ? 16 : 0));
}

// Two ways to learn the sum of the row's earlier tiles. Every thread passes its own tile's `total`.
DEVICE Sum sum_in_cluster(Shared& shared, u32 tile, Sum total) {
  cluster_wait();
  if (threadIdx.x > tile && threadIdx.x < cluster_size()) *in_block(shared.tile_sums + tile, threadIdx.x) = total;
  cluster_sync();
  return __shfl_sync(ALL_LANES, sum_through_lane<Sum>(lane_id() < tile ? shared.tile_sums[lane_id()] : 0), 31);
}

DEVICE Sum sum_in_tree(Shared& shared, const Tree<Sum>& tree, Sum total) {
  if (warp_id() < HEIGHTS) {
    const Sum earlier = tree.exchange(total, warp_id());
    if (lane_id() == 0) shared.earlier[warp_id()] = earlier;
  }
  __syncthreads();
  Sum before = 0;
#pragma unroll
  for (const Sum earlier : shared.earlier) before += earlier;
  return before;
}

extern "C" __global__ IN_CLUSTERS(CLUSTERED) __launch_bounds__(THREADS, RESIDENT)
void cumsum(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  let_next_kernel_start();
  if constexpr (CLUSTERED) cluster_arrive_relaxed();
  // Some block soon wants this tile. A prefetch cannot make a later read stale.
  if (CHAINED && threadIdx.x == 32 && (args.lookahead == 0 || blockIdx.x < args.lookahead)) prefetch(args, blockIdx.x);
  wait_for_earlier_kernel();

  u32 ticket = blockIdx.x;
  if constexpr (CHAINED) {
    // Tiles go to blocks in the order that they ask, so a block only waits for ones that are running.
    if (threadIdx.x == 0) shared.ticket = atomicAdd(reinterpret_cast<u32*>(args.scratch), 1);
    __syncthreads();
    ticket = shared.ticket;
    if (threadIdx.x == 32 && args.lookahead) prefetch(args, ticket + args.lookahead);
  }
  const u32 tiles = CHAINED || CLUSTERED ? args.tiles : 1, row = ticket / tiles, tile = ticket % tiles;
  const i64 first = i64(tile) * TILE + warp_id() * 32 * ITEMS + lane_id() * WIDTH;
  const int left = clamp<i64>(args.length - first, 0, TILE);
  Sum items[ITEMS];
  load(items, reinterpret_cast<const Element*>(args.x + row * args.x_stride) + first, left);
  const Sum warp_sum = scan_warp(items, args.exclusive);

  if (lane_id() == 0) shared.warp_sums[warp_id()] = warp_sum;
  __syncthreads();
  const Sum through = sum_through_lane<Sum>(lane_id() < WARPS ? shared.warp_sums[lane_id()] : 0);
  const Sum total = __shfl_sync(ALL_LANES, through, 31);
  Sum before = warp_id() ? __shfl_sync(ALL_LANES, through, warp_id() - 1) : 0;
  if constexpr (CLUSTERED) before += sum_in_cluster(shared, tile, total);
  if constexpr (CHAINED) before += sum_in_tree(shared, {args.scratch + 32 + row * args.row_words, tile, tiles}, total);
  store(items, before, reinterpret_cast<Element*>(args.out + row * args.out_stride) + first, left);
}
