// Finishes what sections.cuh describes. The grid is heads x rows, and a thread has one vector. With several TEAMS,
// each has one section.
#include "attention/mla/sections.cuh"
#include "device/lanes.cuh"

constexpr u32 VECTORS = Sections::SLOT_VECTORS, THREADS = TEAMS * VECTORS;

struct Args {
  Sections sections;
  Result result;
};

struct Sum {
  float4 values;
  float peak, total;

  // The values of a folded part have been added.
  template <bool IS_FOLDED = false>
  DEVICE void add(const Sum& other) {
    if (other.total == 0) return;
    const Fold fold(peak, other.peak);
    total = fold.add(total, other.total);
    if (!IS_FOLDED) values = fold.add(values, other.values);
  }
};

// Of a section that has the first `count` of these, if any. Folded parts come before single ones.
DEVICE Sum add_up(const Sections& sections, const Record* records, int count) {
  const auto load = [&](int part) { return sections.slot(records[part].slot)[threadIdx.x % VECTORS]; };
  const auto with = [&](int part, float4 values) { return Sum{values, records[part].peak, records[part].total}; };
  if (count <= 0) return {};
  count = min(count, int(SECTION_PARTS));
  Sum sum = with(0, load(0));
  int next = 1;
#pragma unroll 1
  for (; next < count && records[next].is_folded; next++) sum.add<true>(with(next, {}));
  if (next == count) return sum;
  float4 singles[SECTION_PARTS - 1];
#pragma unroll
  for (int i = 0; i < SECTION_PARTS - 1; i++) singles[i] = load(min(next + i, count - 1));
#pragma unroll
  for (int i = 0; i < SECTION_PARTS - 1; i++)
    if (next + i < count) sum.add(with(next + i, singles[i]));
  return sum;
}

struct Shared {
  Record records[SECTION_PARTS * SECTION_PARTS];
  Sum sums[TEAMS][VECTORS];
};

extern "C" __global__ __launch_bounds__(THREADS, TEAMS > 1 ? 1 : 8) void merge_sections(const Args args) {
  auto& [records, sums] = shared_memory<Shared>();
  const Sections& sections = args.sections;
  const u32 head = blockIdx.x, row = blockIdx.y;
  wait_for_earlier_kernel();
  let_next_kernel_start();
  // Those past the row's last are stale.
  if (threadIdx.x < u32(sections.each) * SECTION_PARTS)
    records[threadIdx.x] = sections.records_of(row * gridDim.x + head)[threadIdx.x];
  __syncthreads();
  const u32 count = records[0].parts;
  if (!count) return;

  const u32 team = threadIdx.x / VECTORS, own_first = team * SECTION_PARTS;
  const auto section = [&](u32 first) { return add_up(sections, records + first, count - first); };
  if constexpr (TEAMS > 1) sums[team][threadIdx.x % VECTORS] = section(own_first), __syncthreads();
  Sum sum;
#pragma unroll 1
  for (u32 first = 0; team == 0 && first < count; first += SECTION_PARTS) {
    const Sum own = TEAMS > 1 ? sums[first / SECTION_PARTS][threadIdx.x] : section(first);
    if (first) sum.add(own);
    else sum = own;
  }

  // The eight lanes that have read a line take its parts in turn.
  __syncwarp();
#pragma unroll 1
  for (u32 part = own_first + threadIdx.x % 8; part < count; part += TEAMS * SECTION_PARTS)
    if (!records[part].is_folded) discard_line(sections.slot(records[part].slot) + (threadIdx.x % VECTORS & ~7));
  if (team) return;

  const bool is_odd = threadIdx.x % 2;
  const auto [x, y, z, w] = sum.values;
  const float2 got = {__shfl_xor_sync(ALL_LANES, is_odd ? x : z, 1), __shfl_xor_sync(ALL_LANES, is_odd ? y : w, 1)};
  const float4 adjacent = is_odd ? float4{got.x, got.y, z, w} : float4{x, y, got.x, got.y};
  const u32 dim = threadIdx.x / 4 * 16 + is_odd * 8 + threadIdx.x % 4 / 2 * 4;
  args.result.store(row, head, dim, adjacent, args.result.factor(head, sum.peak, sum.total));
  if (threadIdx.x == 0) args.result.store_lse(row, head, sum.peak, sum.total);
}
