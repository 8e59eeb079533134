// Finishes what sections.cuh describes. The grid is heads x rows, and a thread has one vector.
#include "attention/mla/sections.cuh"
#include "device/lanes.cuh"

constexpr int THREADS = Sections::SLOT_VECTORS;

struct Args {
  Sections sections;
  Result result;
};

struct Sum {
  float4 values;
  float peak, total;

  // The values of a part that `is_folded` have been added.
  DEVICE void add(const Sum& other, bool is_folded = false) {
    if (other.total == 0) return;
    const Fold fold(peak, other.peak);
    total = fold.add(total, other.total);
    if (!is_folded) values = fold.add(values, other.values);
  }
};

// It has all its loads in flight at once.
struct Section {
  Sum parts[SECTION_PARTS];
  bool is_folded[SECTION_PARTS];

  DEVICE Section(const Sections& sections, const Record* records, u32 first, u32 count) {
#pragma unroll
    for (u32 i = 0; i < SECTION_PARTS; i++) {
      const Record record = first + i < count ? records[first + i] : Record::none();
      is_folded[i] = record.is_folded;
      parts[i] = {record.is_folded ? float4{} : sections.slot(record.slot)[threadIdx.x], record.peak, record.total};
    }
  }

  DEVICE Sum sum() const {
    Sum sum = parts[0];
#pragma unroll
    for (u32 i = 1; i < SECTION_PARTS; i++) sum.add(parts[i], is_folded[i]);
    return sum;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 4) void merge_sections(const Args args) {
  auto& records = shared_memory<Record[SECTION_PARTS * SECTION_PARTS]>();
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

  Sum sum;
#pragma unroll 1
  for (u32 first = 0; first < count; first += SECTION_PARTS) {
    const Sum section = Section(sections, records, first, count).sum();
    if (first) sum.add(section);
    else sum = section;
  }

  const bool is_odd = threadIdx.x % 2;
  const auto [x, y, z, w] = sum.values;
  const float2 got = {__shfl_xor_sync(ALL_LANES, is_odd ? x : z, 1), __shfl_xor_sync(ALL_LANES, is_odd ? y : w, 1)};
  const float4 adjacent = is_odd ? float4{got.x, got.y, z, w} : float4{x, y, got.x, got.y};
  const u32 dim = threadIdx.x / 4 * 16 + is_odd * 8 + threadIdx.x % 4 / 2 * 4;
  args.result.store(row, head, dim, adjacent, args.result.factor(head, sum.peak, sum.total));
  if (threadIdx.x == 0) args.result.store_lse(row, head, sum.peak, sum.total);

  // The eight lanes that have read a line take its parts in turn.
#pragma unroll 1
  for (u32 part = threadIdx.x % 8; part < count; part += 8)
    if (!records[part].is_folded) discard_line(sections.slot(records[part].slot) + (threadIdx.x & ~7));
}
