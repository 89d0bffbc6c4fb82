// The layout of a KV cache, and the kernels that move its rows. CpuKVCache in kv_cache.py owns the memory.
//
// A key or a value is a row of `width` entries. A cache is laid out as [block of 32 slots][KV head][keys as
// [entry][slot], then values as [slot][entry]]. The committed rows come first, and then the pending ones.
#pragma once

#include "launch.h"
#include "simd.h"
#include "threads.h"

constexpr int SLOTS = PARTIAL_SUMS;

template <class T>
struct KvCache {
  T* data;
  int kv_heads, width;

  T* keys(int block, int head) const { return data + (size_t(block) * kv_heads + head) * 2 * SLOTS * width; }
  T* values(int block, int head) const { return keys(block, head) + SLOTS * width; }
  T* key(int slot, int head) const { return keys(slot / SLOTS, head) + slot % SLOTS; }  // Its stride is SLOTS.
  T* value(int slot, int head) const { return values(slot / SLOTS, head) + slot % SLOTS * width; }

  // Fills one slot of a head. The entries of `new_key` are `key_stride` apart.
  void set(int slot, int head, const T* new_key, int key_stride, const T* new_value) const {
    T* column = key(slot, head);
    for (int i = 0; i < width; i++) column[i * SLOTS] = new_key[i * key_stride];
    std::copy_n(new_value, width, value(slot, head));
  }

  // Zeroes the blocks from the one that holds `slot` up to `end_block`. Attention reads whole blocks, and its masks
  // need finite numbers.
  void clear_from(int slot, int end_block) const { std::fill(keys(slot / SLOTS, 0), keys(end_block, 0), T(0)); }
};

// Calls `body` with the cache in the launch's next buffer. Entries are only moved, so their size is all that matters.
template <class Body>
void with_cache(Arguments& args, const Body& body) {
  int entry_bytes = args.integer(), kv_heads = args.integer(), width = args.integer();
  if (entry_bytes == 2) return body(KvCache<uint16_t>{args.buffer<uint16_t>(), kv_heads, width});
  body(KvCache<uint32_t>{args.buffer<uint32_t>(), kv_heads, width});
}

// Moves pending slot path[i] to pending slot i. A path ascends, so no source is overwritten before it has been moved.
KERNEL(commit) {
  with_cache(args, [&](auto cache) {
    int length = args.integer(), count = args.integer();
    for (int i = 0; i < count; i++) {
      int from = length + args.integer(), to = length + i;
      for (int head = 0; from != to && head < cache.kv_heads; head++)
        cache.set(to, head, cache.key(from, head), SLOTS, cache.value(from, head));
    }
  });
}

// Fills a new cache with some slots of another. There is one list of slots for each head, or one for all heads.
KERNEL(gather_slots) {
  with_cache(args, [&]<class T>(KvCache<T> source) {
    int lists = args.integer(), count = args.integer(), blocks = args.integer();
    const int32_t* slots = args.buffer<int32_t>();
    KvCache<T> target{args.buffer<T>(), source.kv_heads, source.width};
    target.clear_from(count, blocks);
    parallel_for(source.kv_heads, [&](int head) {
      for (int slot = 0; slot < count; slot++) {
        int from = slots[size_t(head % lists) * count + slot];
        target.set(slot, head, source.key(from, head), SLOTS, source.value(from, head));
      }
    });
  });
}

// Copies the first slots of a cache into keys and values, each [KV head][slot][entry].
KERNEL(export_slots) {
  with_cache(args, [&]<class T>(KvCache<T> cache) {
    int count = args.integer();
    T *keys = args.buffer<T>(), *values = args.buffer<T>();
    parallel_for(cache.kv_heads, [&](int head) {
      for (int slot = 0; slot < count; slot++) {
        size_t row = (size_t(head) * count + slot) * cache.width;
        const T* column = cache.key(slot, head);
        for (int i = 0; i < cache.width; i++) keys[row + i] = column[i * SLOTS];
        std::copy_n(cache.value(slot, head), cache.width, values + row);
      }
    });
  });
}

// Fills a new cache with what export_slots gives.
KERNEL(restore_slots) {
  const void *keys = args.buffer<void>(), *values = args.buffer<void>();
  with_cache(args, [&]<class T>(KvCache<T> cache) {
    int count = args.integer(), blocks = args.integer();
    cache.clear_from(count, blocks);
    parallel_for(cache.kv_heads, [&](int head) {
      for (int slot = 0; slot < count; slot++) {
        size_t row = (size_t(head) * count + slot) * cache.width;
        cache.set(slot, head, static_cast<const T*>(keys) + row, 1, static_cast<const T*>(values) + row);
      }
    });
  });
}

// Copies a cache into a buffer of at least its size, and fills the rest with zeros.
KERNEL(copy_blocks) {
  size_t old_blocks = args.integer(), blocks = args.integer(), block_bytes = args.integer();
  const char* from = args.buffer<char>();
  char* to = args.buffer<char>();
  std::fill_n(std::copy_n(from, old_blocks * block_bytes, to), (blocks - old_blocks) * block_bytes, 0);
}
