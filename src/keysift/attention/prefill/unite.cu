// Unites the lists of one stretch of rows, for prefill.cu. The rows that chose an index are gathered in a word. That
// lies at the index itself with the macro DIRECT, and otherwise at its rank in a bitmap of all of them. INDEX_BLOCK is
// the positions that an index names. TILE and WING are as in prefill.cu.
#include "attention/positions.cuh"
#include "attention/prefill/unions.cuh"
#include "device/afresh.cuh"
#include "device/counter.cuh"
#include "device/stretches.cuh"

struct Args {
  Runs runs;
  const Position* indices;
  i64 row_stride, list_stride, width;
  i64 words;     // of the bitmap
  double worth;  // the most that the union may have, as a share of the indices in all lists
  i64 first_rows, second_rows;  // a bit for each row that has queries in that attending warpgroup
  Unions unions;
};

struct Word {
  u32 bits, before;  // the latter counts the bits of earlier words
};

using Counter = BlockCounter<THREADS / 32>;

constexpr int BATCH = 8;  // indices that a thread loads at once

// Then come the bitmap's words, if there is one, and those of the rows.
struct alignas(16) Shared {
  Counter::Shared totals;
};

DEVICE u32 indices_to(int end) { return ceil_div(u32(end), u32(INDEX_BLOCK)); }

// A thread's share of one row's list.
struct Picks {
  const Position* list;
  u32 row_bit, first, step, width;
  int low, high;  // of the indices that name a position which the row sees

  DEVICE Picks(const Args& args, const Run& run, u32 number) : step(THREADS / run.rows) {
    const u32 own = threadIdx.x / step, row = run.first_row + min(own, run.rows - 1);
    const Range range = args.runs.rows.range(row);
    list = args.indices + row * args.row_stride + number * args.list_stride;
    asm("" : "+l"(list));  // or each index's address is worked out from the tensor's
    row_bit = 1u << row - run.first_row, first = threadIdx.x - own * step, width = own < run.rows ? args.width : 0;
    low = range.start / INDEX_BLOCK, high = indices_to(range.end);
  }

  // Calls `visit` with each that counts, and gives their number.
  template <class Visit>
  DEVICE u32 each(Visit visit) const {
    u32 count = 0;
#pragma unroll 1
    for (u32 at = first; at < width; at += BATCH * step) {
      Position found[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) found[i] = at + i * step < width ? __ldcg(list + (at + i * step)) : -1;
#pragma unroll
      for (const Position index : found) {
        const bool counts = index >= low && index < high;
        if (counts) visit(u32(index));
        count += counts;
      }
    }
    return count;
  }
};

// A number for each kind of entry, by the warpgroups that need it.
template <class T>
struct ByKind {
  T only_first, both, only_second;
};

// Orders the words that have any rows by their kind. A warp takes adjacent words.
struct Arrangement {
  const u32* members;
  u32 first_rows, second_rows, begin, stop;
  ByKind<int> places;  // of the warp's first words
  Size size;

  DEVICE Arrangement(const Args& args, const u32* members, u32 count, Counter& counter)
      : members(members), first_rows(WING ? args.first_rows : ~0u), second_rows(WING ? args.second_rows : 0) {
    const u32 each = 32 * ceil_div(count, u32(THREADS));
    begin = warp_id() * each, stop = min(begin + each, count);
    int any = 0, firsts = 0, seconds = 0;
#pragma unroll 4
    for (u32 at = begin + lane_id(); at < stop; at += 32)
      any += members[at] != 0, firsts += (members[at] & first_rows) != 0, seconds += (members[at] & second_rows) != 0;
    ByKind<Counts> counts = {counter(any - seconds)};
    if (WING) counts.both = counter(firsts + seconds - any), counts.only_second = counter(any - firsts);
    const u32 middle = counts.only_first.in_block, last = middle + counts.both.in_block;
    const u32 entries = last + counts.only_second.in_block, unshared = min(middle, entries - last);
    places = {counts.only_first.before_warp, int(middle) + counts.both.before_warp,
              int(last) + counts.only_second.before_warp};
    size = {int(entries), int(min(unshared * INDEX_BLOCK / max(WING, 1), entries * INDEX_BLOCK / (TILE + WING)))};
  }

  // Calls `visit` with the number of each word, its rows and its place in the union.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    ByKind<int> next = places;
#pragma unroll 2
    for (u32 base = begin; base < stop; base += 32) {
      const u32 at = base + lane_id(), rows = at < stop ? members[at] : 0;
      const bool in_first = rows & first_rows, in_second = rows & second_rows;
      const u32 firsts = __ballot_sync(ALL_LANES, in_first), seconds = WING ? __ballot_sync(ALL_LANES, in_second) : 0;
      const u32 alike = (in_first ? firsts : ~firsts) & (in_second ? seconds : ~seconds);
      const int of_kind = !in_second ? next.only_first : in_first ? next.both : next.only_second;
      if (rows) visit(at, rows, of_kind + __popc(alike & (1u << lane_id()) - 1));
      next.only_first += __popc(firsts & ~seconds), next.only_second += __popc(seconds & ~firsts);
      next.both += __popc(firsts & seconds);
    }
  }
};

// A short last stretch counts as a full one, since the whole call would wait for the decode kernel to take it alone.
DEVICE bool pays(const Args& args, const Run& run, u32 entries, u32 listed) {
  return entries <= args.unions.capacity && entries <= float(args.worth) * listed * u32(args.runs.stretch) / run.rows;
}

constexpr Size LEFT = {-1, 0};

DEVICE Size unite_directly(const Args& args, Shared& shared, const Run& run, const Picks& picks, Chosen* chosen) {
  u32* members = reinterpret_cast<u32*>(&shared + 1);
  const u32 count = indices_to(run.end);
  for (u32 at = threadIdx.x; at < count; at += THREADS) members[at] = 0;
  __syncthreads();
  Counter counter{shared.totals};
  const u32 listed = counter(picks.each([&](u32 index) { atomicOr(&members[index], picks.row_bit); })).in_block;
  const Arrangement arrangement(args, members, count, counter);
  if (!pays(args, run, arrangement.size.entries, listed)) return LEFT;
  arrangement.each([&](int index, u32 rows, int place) { chosen[place] = {index, rows}; });
  return arrangement.size;
}

DEVICE Size unite_by_ranks(const Args& args, Shared& shared, const Run& run, const Picks& picks, Chosen* chosen) {
  Word* bitmap = reinterpret_cast<Word*>(&shared + 1);
  u32* members = reinterpret_cast<u32*>(bitmap + args.words);
  const u32 words = ceil_div(indices_to(run.end), 32u);
  for (u32 at = threadIdx.x; at < words; at += THREADS) bitmap[at].bits = 0;
  __syncthreads();
  Counter counter{shared.totals};
  const auto mark = [&](u32 index) { atomicOr(&bitmap[index / 32].bits, 1u << index % 32); };
  const u32 listed = counter(picks.each(mark)).in_block;

  const u32 each = ceil_div(words, u32(THREADS)), first = threadIdx.x * each, stop = min(first + each, words);
  u32 own = 0;
  for (u32 at = first; at < stop; at++) own += __popc(bitmap[at].bits);
  const Counts counts = counter(own);
  const u32 count = counts.in_block;
  u32 before = counts.before(own);
  if (!pays(args, run, count, listed)) return LEFT;
  for (u32 at = first; at < stop; at++) bitmap[at].before = before, before += __popc(bitmap[at].bits);
  for (u32 at = threadIdx.x; at < count; at += THREADS) members[at] = 0;
  __syncthreads();

  picks.each([&](u32 index) {
    const Word word = bitmap[index / 32];
    atomicOr(&members[word.before + __popc(word.bits & (1u << index % 32) - 1)], picks.row_bit);
  });
  __syncthreads();
  const Arrangement arrangement(args, members, count, counter);
  arrangement.each([&](int rank, u32 rows, int place) { chosen[place].rows = rows, members[rank] = place; });
  __syncthreads();
  for (u32 at = threadIdx.x; at < words; at += THREADS)
    for (Word word = bitmap[at]; word.bits; word.bits &= word.bits - 1)
      chosen[members[word.before++]].index = 32 * at + __ffs(word.bits) - 1;
  return arrangement.size;
}

extern "C" __global__ __launch_bounds__(THREADS, 2048 / THREADS) void unite(const __grid_constant__ Args args) {
  const u32 lists = args.unions.lists, stretch = blockIdx.x / lists, list = blockIdx.x % lists;
  const u32 first_row = stretch * u32(args.runs.stretch), heads = u32(args.runs.kv_heads) / lists;
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const Run run = args.runs.measure<1>(first_row, 0, 0);
  const bool is_whole = run.rows == min(args.runs.stretch, args.runs.rows.count - first_row);
  Shared& shared = afresh(shared_memory<Shared>());
  const Picks picks(args, run, list);
  Chosen* chosen = args.unions.chosen + blockIdx.x * args.unions.capacity;
  const Size size = !is_whole ? LEFT
                    : DIRECT  ? unite_directly(args, shared, run, picks, chosen)
                              : unite_by_ranks(args, shared, run, picks, chosen);
  if (threadIdx.x == 0) args.unions.sizes[blockIdx.x] = size;
  for (u32 head = threadIdx.x; head < heads; head += THREADS)
    args.unions.done[blockIdx.x * heads + head] = size.entries >= 0;
}
