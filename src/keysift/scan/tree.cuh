// The fixed tree through which a row's tiles learn the sum of the tiles before them. tree.py counts its nodes.
#pragma once
#include "device/lanes.cuh"

template <class Sum>
struct Tree {
  // Each word carries 32 bits of a sum and its own ready flag, so no fence is needed.
  static constexpr int WORDS = sizeof(Sum) / 4, FAN_IN = 32;
  // A node has a sector to itself, or its writer would queue behind those that poll its neighbours.
  static constexpr int PITCH = 4;
  static constexpr u64 READY = 1ull << 32;

  struct Halves {
    u32 words[WORDS];
  };

  u64* level;  // zeroed before the launch
  u32 node, nodes;

  DEVICE bool is_root() const { return nodes == 1; }
  DEVICE bool is_last_child() const { return node % FAN_IN == FAN_IN - 1; }
  DEVICE Tree parent() const { return {level + u64(nodes) * PITCH, node / FAN_IN, ceil_div<u32>(nodes, FAN_IN)}; }

  DEVICE void publish(Sum sum) const {
    const Halves halves = __builtin_bit_cast(Halves, sum);
    if (is_root() || lane_id()) return;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) store_relaxed(level + u64(node) * PITCH + i, READY | halves.words[i]);
  }

  // A whole warp waits for the node's earlier siblings, and adds them up.
  DEVICE Sum sum_of_earlier_siblings() const {
    const u64* sibling = level + u64(node - node % FAN_IN + lane_id()) * PITCH;
    Halves halves = {};
    for (bool ready = lane_id() >= node % FAN_IN; !ready;) {
      ready = true;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        const u64 word = load_relaxed(sibling + i);
        halves.words[i] = u32(word);
        ready &= word >= READY;
      }
    }
    return __shfl_sync(ALL_LANES, sum_through_lane(__builtin_bit_cast(Sum, halves)), 31);
  }

  // Warp `height` gives the sum of what precedes the tile at that height of the tree. Warp 0 also publishes the tile's
  // sum and each node that the tile completes; that waits for nothing outside the node, so waits form no long chain.
  DEVICE Sum exchange(Sum total, int height) const {
    Tree tree = *this;
    for (int i = 0; i < height; ++i) tree = tree.parent();
    if (height) return tree.sum_of_earlier_siblings();
    publish(total);
    const Sum earlier = sum_of_earlier_siblings();
    for (total += earlier; tree.is_last_child();) {
      tree = tree.parent();
      tree.publish(total);
      if (tree.is_last_child()) total += tree.sum_of_earlier_siblings();
    }
    return earlier;
  }
};
