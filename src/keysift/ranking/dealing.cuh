// How the blocks of clusters are dealt to rows. Each block works that out for itself, in the warps past SHORT_BLOCK.
// Lane `l` stands for block `l` of a cluster.
#pragma once
#include "ranking/cluster.cuh"

constexpr int ALONE = -1;  // the size of a team, if the block ranks a row of its own
constexpr int DEALERS = THREADS - SHORT_BLOCK;

// Rows go to the clusters round-robin.
DEVICE int row_of(int block, int cluster = blockIdx.y) { return block * gridDim.y + cluster; }

// What a block has to rank. A row of up to LONGEST_ALONE scores has no weight, and so gets no helpers.
struct Claim {
  int row, weight;
  bool is_busy;

  DEVICE static Claim of(const Job& job, int row, int rows) {
    const int safe_row = min(row, rows - 1);
    const Extent extent(job, safe_row);
    const bool is_busy = row < rows && job.wanted.load(safe_row, 1) && !extent.keeps_all(job);
    return {row, is_busy && extent.end > LONGEST_ALONE ? extent.end - 4096 >> 10 : 0, is_busy};
  }

  DEVICE bool is_alone() const { return is_busy && !weight; }
};

// The sum of up to 128 claims, in one word.
struct Demand {
  u32 bits;

  DEVICE static Demand of(Claim claim) {
    return {claim.weight ? u32(min(claim.weight, 511)) << 16 | 1 : u32(claim.is_busy) << 8};
  }
  DEVICE int long_rows() const { return bits & 0xff; }
  DEVICE int lone_rows() const { return bits >> 8 & 0xff; }
  DEVICE int weight() const { return bits >> 16; }
};

// Round-robin gives some clusters far more to do than others. So the blocks of all clusters that are not alone stand in
// one line, of which each long row spans one and its part of the rest. The row moves to the middle of its span.
struct Moves {
  u32 demands[32];   // of each cluster
  u32 arrivals[32];  // at this cluster's places in the line: a weight above a row, or 0

  // All DEALERS call it, and the first warps each bring the claims of one `cluster`. The block's own gets new ones.
  DEVICE Claim make(Claim claim, int cluster) {
    const bool has_cluster = cluster < gridDim.y;
    const Demand own = Demand::of(claim);
    if (has_cluster) {
      const u32 sum = __reduce_add_sync(ALL_LANES, own.bits);
      if (lane_id() == 0) demands[cluster] = sum;
      if (cluster == 0) arrivals[lane_id()] = 0;
    }
    sync_named(UPPER_HALF, DEALERS);
    const u32 of_cluster = lane_id() < gridDim.y ? demands[lane_id()] : 0;
    const auto before = [&](int stop) { return __reduce_add_sync(ALL_LANES, lane_id() < stop ? of_cluster : 0); };
    const Demand all{before(32)};
    if (all.long_rows() <= gridDim.y) return claim;
    if (has_cluster) {
      const Demand earlier{before(cluster) + sum_before_lane(own.bits)};
      const int spare = gridDim.y * cluster_size() - all.lone_rows() - all.long_rows();
      const int helpers = (2 * earlier.weight() + own.weight()) * __fdividef(spare, 2 * all.weight());
      const int first_place = blockIdx.y * cluster_size() - Demand{before(blockIdx.y)}.lone_rows();
      const u32 place = earlier.long_rows() + helpers - first_place;
      if (claim.weight && place < MOST_BLOCKS) arrivals[place] = claim.weight << 8 | claim.row;
    }
    sync_named(UPPER_HALF, DEALERS);
    const bool is_in_line = !claim.is_alone() && lane_id() < cluster_size();
    const u32 arrival = arrivals[__popc(__ballot_sync(ALL_LANES, is_in_line) & (1u << lane_id()) - 1)];
    return is_in_line ? Claim{int(arrival & 0xff), int(arrival >> 8), arrival > 0} : claim;
  }
};

// A warp deals the blocks with nothing to rank to their cluster's long rows. It sets `team`, and its `blocks` by rank.
DEVICE void find_team(Team& team, int (&blocks)[MOST_BLOCKS], Claim claim) {
  const int lane = lane_id(), block = cluster_rank(), weight = claim.weight;
  const bool is_alone = __any_sync(ALL_LANES, lane == block && claim.is_alone());
  if (is_alone || !__any_sync(ALL_LANES, weight)) return void(team.size = is_alone ? ALONE : 0);
  const bool is_free = !claim.is_busy && lane < cluster_size();
  const u32 free = __ballot_sync(ALL_LANES, is_free);
  const auto place_of = [=](int block) { return __popc(free & (1u << block) - 1); };
  const int through = sum_through_lane(weight), total = __reduce_add_sync(ALL_LANES, weight);
  const int stop = __fdividef(through * __popc(free), total) + .5f;  // after the places of this row's helpers
  const int owner = free >> block & 1 ? __popc(__ballot_sync(ALL_LANES, stop <= place_of(block))) : block;
  const int earlier = __shfl_sync(ALL_LANES, stop, owner - 1 & 31), first = owner ? earlier : 0;
  const int size = __shfl_sync(ALL_LANES, stop, owner) - first + 1, rank = is_free ? place_of(lane) - first + 1 : 0;
  const int row = MOVES_ROWS ? __shfl_sync(ALL_LANES, claim.row, owner) : row_of(owner);
  if (lane == owner || (rank > 0 && rank < size)) blocks[rank] = lane;
  if (lane == block) team = {row, rank, size};
}

// All DEALERS call it, and may then read the block's `team`.
DEVICE void deal(Team& team, int (&blocks)[MOST_BLOCKS], Moves& moves, const Job& job, int rows) {
  if constexpr (MOVES_ROWS) {
    const int cluster = __shfl_sync(ALL_LANES, warp_id() - SHORT_BLOCK / 32, 0);
    const Claim dealt = cluster < gridDim.y ? Claim::of(job, row_of(lane_id(), cluster), rows) : Claim{};
    const Claim moved = moves.make(dealt, cluster);
    if (cluster == blockIdx.y) find_team(team, blocks, moved);
  } else if (__any_sync(ALL_LANES, warp_id() == SHORT_BLOCK / 32)) {
    find_team(team, blocks, Claim::of(job, row_of(lane_id()), rows));
  }
  sync_named(UPPER_HALF, DEALERS);
}
