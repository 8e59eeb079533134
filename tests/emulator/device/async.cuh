// The host's version of keysift/device/async.cuh. A copy poisons its target at once and lands as late as it may: when
// something waits for it.
#pragma once
#include "device/basics.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// What the emulator puts in place of the driver's encoding. Axes are innermost first.
struct alignas(64) TensorMap {
  const u8* base;
  i64 element_bytes, shape[3], strides[2], box[3], swizzle, unused[5];
};

namespace emu {

inline void start_copy(void* to, const void* from, int bytes, int alignment) {
  if ((shared_address(to) | u64(from) | bytes) % alignment) fail("a copy is not aligned to %d bytes", alignment);
  shared_address(static_cast<u8*>(to) + bytes);
  races::access(to, bytes, true);
  races::Unwatched unwatched;
  __builtin_memset(to, 0xff, bytes);
}

// One thread's calls of copy_async.
struct Copies {
  static constexpr int MOST = 512;
  struct {
    void* to;
    const void* from;
    int bytes;
  } ring[MOST];
  int started, landed, groups, group_ends[MOST];

  void land(int end) {
    races::Unwatched unwatched;
    for (; landed < end; ++landed) {
      const auto [to, from, bytes] = ring[landed % MOST];
      from ? __builtin_memcpy(to, from, bytes) : __builtin_memset(to, 0, bytes);
    }
  }
};

// Something that a barrier waits for: a thread's copies up to `end`, a box or a bulk copy.
struct Transfer {
  const void* barrier;
  Copies* copies;
  int end;
  const TensorMap* map;
  int corner[3];
  u8* to;
  const void* from;
  int bytes;

  void land() const {
    if (copies) return copies->land(end);
    if (!map) return void(__builtin_memcpy(to, from, bytes));
    const i64 size = map->element_bytes;
    for (int i = 0; i < bytes / size; ++i) {
      const i64 x = corner[0] + i % map->box[0], y = corner[1] + i / map->box[0] % map->box[1];
      const i64 z = corner[2] + i / map->box[0] / map->box[1];
      const bool inside = u64(x) < u64(map->shape[0]) && u64(y) < u64(map->shape[1]) && u64(z) < u64(map->shape[2]);
      const u32 at = to - self->shared + i * size;
      for (int byte = 0; byte < size; ++byte)
        self->shared[(map->swizzle ? at ^ (at >> 3 & 0x70) : at) + byte] =
            inside ? map->base[z * map->strides[1] + y * map->strides[0] + x * size + byte] : 0;
    }
  }
};

struct Transfers {
  Transfer list[4096];
  int count;
};

}  // namespace emu

struct alignas(8) Barrier {
  i64 expected : 16, missing : 16, bytes : 24;
  u64 parity : 1, has_transfers : 1, uninitialised : 1;

  void init(int arrivals) {
    emu::races::Unwatched unwatched;
    *this = {arrivals, arrivals, 0, 0, 0, 0};
  }
  void invalidate() {
    emu::races::Unwatched unwatched;
    if (has_transfers) emu::fail("a barrier is invalidated while it waits for copies");
    uninitialised = 1;
  }
  void arrive(int count = 1) { emu::races::arrive(this), advance(count, 0); }
  void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  void arrive_expecting(int more) { emu::races::arrive(this), advance(1, more); }
  void arrive_after_copies() {
    emu::Copies& copies = emu::thread_state<emu::Copies>();
    await({this, &copies, copies.started});
  }
  bool has_passed(int wanted) {
    emu::races::Unwatched unwatched;
    if (parity == wanted && has_transfers) land_transfers();
    if (parity != wanted) emu::races::pass(this);
    return parity != wanted;
  }
  void wait(int wanted) {
    if (emu::races::Unwatched unwatched; uninitialised || wanted & ~1)
      emu::fail("a barrier is not initialised, or %d is not a parity", wanted);
    emu::wait_until([=, this] { return has_passed(wanted); }, "an mbarrier");
  }

  void await(const emu::Transfer& transfer) {
    emu::races::Unwatched unwatched;
    emu::races::arrive(this);
    emu::Transfers& transfers = emu::block_state<emu::Transfers>();
    transfers.list[transfers.count++] = transfer;
    has_transfers = 1;
  }

 private:
  void advance(int arrivals, int more_bytes) {
    emu::races::Unwatched unwatched;
    if (uninitialised || missing < arrivals) emu::fail("a barrier is not initialised, or had too many arrivals");
    missing -= arrivals, bytes += more_bytes;
    if (!missing && !bytes) missing = expected, parity ^= 1, emu::races::end_phase(this);
  }
  void land_transfers() {
    emu::Transfers& transfers = emu::block_state<emu::Transfers>();
    int kept = 0;
    for (int i = 0; i < transfers.count; ++i) {
      const emu::Transfer& transfer = transfers.list[i];
      if (transfer.barrier != this) transfers.list[kept++] = transfer;
      else transfer.land(), advance(transfer.copies != nullptr, -transfer.bytes);
    }
    transfers.count = kept, has_transfers = 0;
  }
};

template <int BYTES = 16>
DEVICE void copy_async(void* to, const void* from, u32 present = 1) {
  emu::Copies& copies = emu::thread_state<emu::Copies>();
  if (copies.started - copies.landed == copies.MOST) emu::fail("nothing has waited for %d copies", copies.MOST);
  emu::start_copy(to, from, BYTES, BYTES);
  copies.ring[copies.started++ % copies.MOST] = {to, present ? from : nullptr, BYTES};
}

DEVICE void commit_copies() {
  emu::Copies& copies = emu::thread_state<emu::Copies>();
  copies.group_ends[copies.groups++ % copies.MOST] = copies.started;
}

template <int PENDING>
DEVICE void wait_copies() {
  emu::Copies& copies = emu::thread_state<emu::Copies>();
  if (copies.groups > PENDING) copies.land(copies.group_ends[(copies.groups - PENDING - 1) % copies.MOST]);
}

DEVICE void copy_box(void* to, const TensorMap& map, int x, int y, int z, Barrier& landed) {
  const int bytes = map.box[0] * map.box[1] * map.box[2] * map.element_bytes;
  if (shared_address(to) % 128 || x * map.element_bytes % 16) emu::fail("a box is not aligned");
  emu::start_copy(to, map.base, bytes, 16);
  landed.await({.barrier = &landed, .map = &map, .corner = {x, y, z}, .to = static_cast<u8*>(to), .bytes = bytes});
}

DEVICE void fence_async_proxy() {}
DEVICE void sync_named(int id, int threads) { emu::block_barrier(id, threads, true, false); }
DEVICE bool any_named(int id, int threads, bool vote) { return emu::block_barrier(id, threads, true, vote) > 0; }
DEVICE void arrive_named(int id, int threads) { emu::block_barrier(id, threads, false, false); }

template <int COUNT>
DEVICE void grow_registers() {}
template <int COUNT>
DEVICE void shrink_registers() {}
