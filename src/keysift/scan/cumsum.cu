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
  Sum warp_sums[32], earlier[HEIGHTS];
  u32 ticket;
};

DEVICE void prefetch(const Args& args, u32 ticket) {
  const u32 row = ticket / u32(args.tiles), tile = ticket % u32(args.tiles);
  const u64 first = u64(args.x) + row * args.x_stride + tile * (TILE * sizeof(Element));
  if (ticket < args.tickets && tile + 1 < args.tiles)
    prefetch_to_l2(reinterpret_cast<const void*>(first + 15 & ~15ull), TILE * sizeof(Element) - (first % 16 ? 16 : 0));
}

DEVICE u32 take_ticket(const Args& args) { return atomicAdd(reinterpret_cast<u32*>(args.scratch), 1); }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) cumsum(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  let_next_kernel_start();
  // Some block soon wants this tile. A prefetch cannot make a later read stale.
  if (CHAINED && threadIdx.x == 32 && args.lookahead >= 0) {
    if (args.lookahead == 0 || blockIdx.x < args.lookahead) prefetch(args, blockIdx.x);
  }
  wait_for_earlier_kernel();

  // Tiles go to blocks in the order that they ask, so a block only waits for ones that are running.
  u32 ticket = CHAINED && threadIdx.x == 0 ? take_ticket(args) : 0;
  do {
    u32 row = blockIdx.x, tile = 0;
    if constexpr (CHAINED) {
      if (threadIdx.x == 0) shared.ticket = ticket;
      __syncthreads();
      if (shared.ticket >= args.tickets) return;
      row = shared.ticket / u32(args.tiles), tile = shared.ticket % u32(args.tiles);
      if (threadIdx.x == 32 && args.lookahead > 0) prefetch(args, shared.ticket + args.lookahead);
    }
    const i64 first = i64(tile) * TILE + warp_id() * 32 * ITEMS + lane_id() * WIDTH;
    const int left = clamp<i64>(args.length - first, 0, TILE);
    Sum items[ITEMS];
    load(items, reinterpret_cast<const Element*>(args.x + row * args.x_stride) + first, left);
    const Sum warp_sum = scan_warp(items, args.exclusive);

    if (lane_id() == 0) shared.warp_sums[warp_id()] = warp_sum;
    __syncthreads();
    const Sum through = sum_through_lane<Sum>(lane_id() < WARPS ? shared.warp_sums[lane_id()] : 0);
    Sum before = warp_id() ? __shfl_sync(ALL_LANES, through, warp_id() - 1) : 0;
    if constexpr (CHAINED) {
      if (warp_id() < HEIGHTS && !(MODE & 2)) {
        const Tree<Sum> tree{args.scratch + 32 + row * args.row_words, tile, u32(args.tiles)};
        const Sum earlier = tree.exchange(__shfl_sync(ALL_LANES, through, 31), warp_id());
        if (lane_id() == 0) shared.earlier[warp_id()] = earlier;
      }
      __syncthreads();
      if (MODE & 1 && threadIdx.x == 0) ticket = take_ticket(args);
#pragma unroll
      for (const Sum earlier : shared.earlier) before += earlier;
    }
    store(items, before, reinterpret_cast<Element*>(args.out + row * args.out_stride) + first, left);
  } while (CHAINED && MODE & 1);
}
