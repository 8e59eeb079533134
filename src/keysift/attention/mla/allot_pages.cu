// Chooses the sequences whose latents stage_latents.cu copies: those that are read often enough, while there is room.
// One block does it all, with a thread for each sequence. See staging.py.
#include "device/counter.cuh"
#include "device/rows.cuh"
#include "device/shares.cuh"

constexpr int THREADS = 1024, UNIT = 64;  // tokens

struct Args {
  Rows rows;
  i64 width;                  // the most tokens that a row reads
  double least_reads;         // of a token, on average
  i64 capacity;               // in pages
  i64 wave;                   // the rows that attend to the copy at once
  double pace;                // of leftovers, where theirs is 1
  i64 start_cost;             // of a leftover row, in UNITs
  i64 shares;                 // of the leftovers
  int* first_pages;           // [sequences + 1], in the copy
  int* copied_ends;           // [T]: 0 for a row that is left over
  int* listed_rows;           // [1 + T]: how many attend to the copy, and then those
  int* next_rows;             // [T + 1]: the first leftover that is shared out, from each on, or T
  int* round_rows;            // [1 + T]: how many other leftovers there are, and then those, from the last
  HeadStart* head_start;      // of the shares that take the gaps in a last wave, or in a round
};

enum class Way { ON_COPY, IN_ROUNDS, IN_SHARES };

struct Shared {
  int reads[THREADS], ends[THREADS];
  bool is_copied[THREADS];
  BlockCounter<THREADS / 32>::Shared totals;
  int least_by_warp[THREADS / 32];
};

// The least `x` of earlier threads, or `none`, which is no less than any.
DEVICE int least_before(int x, int none, int (&by_warp)[THREADS / 32]) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) x = min(x, __shfl_up_sync(ALL_LANES, x, step));
  if (lane_id() == 31) by_warp[warp_id()] = x;
  __syncthreads();
  const int of_warps = __reduce_min_sync(ALL_LANES, lane_id() < warp_id() ? by_warp[lane_id()] : none);
  const int of_lanes = __shfl_up_sync(ALL_LANES, x, 1);
  return lane_id() ? min(of_warps, of_lanes) : of_warps;
}

extern "C" __global__ __launch_bounds__(THREADS) void allot_pages(const __grid_constant__ Args args) {
  Shared& shared = shared_memory<Shared>();
  const Rows& rows = args.rows;
  // Threads take adjacent rows, from the last backwards.
  const int count = rows.count, each = ceil_div(count, THREADS), own = threadIdx.x;
  const int stop = count - own * each, first = max(stop - each, 0);
  shared.reads[own] = shared.ends[own] = 0;
  __syncthreads();
  wait_for_earlier_kernel();
  let_next_kernel_start();

  const auto units_read = [&](int length) { return ceil_div(min(length, int(args.width)), UNIT); };
  for (int row = first, reads = 0, end = 0; row < stop; row++) {
    const Range range = rows.range(row);
    reads += units_read(range.end - range.start), end = max(end, range.end);
    if (row + 1 < stop && rows.range(row + 1).sequence == range.sequence) continue;
    atomicAdd(shared.reads + range.sequence, reads), atomicMax(shared.ends + range.sequence, end);
    reads = end = 0;
  }
  __syncthreads();

  BlockCounter<THREADS / 32> counter{shared.totals};
  int pages = ceil_div(u32(shared.ends[own]), PAGE_DIVISOR);
  if (float(shared.reads[own]) * UNIT < float(args.least_reads) * shared.ends[own] || pages > args.capacity) pages = 0;
  if (counter(pages).before(pages) + pages > args.capacity) pages = 0;
  shared.is_copied[own] = pages > 0;
  const Counts counts = counter(pages);
  const int first_page = counts.before(pages);
  if (own < rows.sequence_count) args.first_pages[own] = first_page;
  if (own == 0) args.first_pages[rows.sequence_count] = counts.in_block, args.next_rows[count] = count;

  const auto is_served = [&](Range range) { return range.end == 0 || shared.is_copied[range.sequence]; };
  const auto is_full = [&](Range range) { return !is_served(range) && range.end - range.start >= args.width; };
  int served = 0, full = 0;
  for (int row = first; row < stop; row++) served += is_served(rows.range(row)), full += is_full(rows.range(row));
  const Counts all_served = counter(served), all_full = counter(full);
  // The first leftovers fill the gaps in a last, short wave. If even with them it would be too short, its own rows are
  // left over too, since those are shared out evenly. Cutting them up wastes about a quarter.
  const int wave = args.wave, rest = all_served.in_block % wave, left = count - all_served.in_block;
  const float pace = args.pace;
  const int taken = all_served.in_block - (rest + left <= 0.75f * pace * wave ? rest : 0);
  // Full leftovers take equally long, so they need no sharing out. The shares keep enough of them to fill the gaps.
  const int gaps = taken % wave ? wave - taken % wave : 0, shares = args.shares;
  // With no gaps, a round that is three quarters full ends sooner than its rows would in shares.
  const int spare = max(all_full.in_block - int(pace * gaps), 0), odd = spare % shares;
  const int absent = !gaps && 4 * odd >= 3 * shares ? shares - odd : 0, in_rounds = absent ? spare : spare - odd;
  if (own == 0) args.listed_rows[0] = taken, args.round_rows[0] = in_rounds;
  const auto cost = [&](int length) { return u32(units_read(length) + args.start_cost); };
  if (own == 0 && !gaps) *args.head_start = {u32(absent), cost(args.width)};

  // Visits the thread's rows from the last, each with its way and its place in that way's list.
  const int served_below = all_served.in_block - all_served.before(served), full_above = all_full.before(full);
  const auto for_each_row = [&](auto visit) {
    for (int row = stop - 1, below = served_below, above = full_above; row >= first; row--) {
      const Range range = rows.range(row);
      if (is_served(range) && --below < taken) visit(row, range, Way::ON_COPY, below);
      else if (is_full(range) && above < in_rounds) visit(row, range, Way::IN_ROUNDS, above++);
      else visit(row, range, Way::IN_SHARES, 0);
    }
  };
  int next = count;
  for_each_row([&](int row, Range, Way way, int) { next = way == Way::IN_SHARES ? row : next; });
  next = least_before(next, count, shared.least_by_warp);
  for_each_row([&](int row, Range range, Way way, int place) {
    if (way == Way::IN_SHARES) next = row;
    else (way == Way::ON_COPY ? args.listed_rows : args.round_rows)[1 + place] = row;
    if (gaps && way == Way::ON_COPY && place == taken - 1)
      *args.head_start = {u32(gaps), u32(pace * cost(range.end - range.start))};
    args.next_rows[row] = next;
    args.copied_ends[row] = way == Way::ON_COPY ? range.end : 0;
  });
}
