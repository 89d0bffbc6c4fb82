// The formats of the rows in a KV cache. Each encodes a key or a value, and makes a block of them ready for a product.
#pragma once

#include "kv_cache.h"

// A block of keys as [dim][slot], or of values as [slot][dim]. If `later` is given, the product should prefetch it.
template <class T>
struct ReadyBlock {
  const T *channels, *later;
};

// A row is the head's channels, as float or Half.
template <class T>
struct DenseFormat {
  using Entry = T;
  int dim;

  int width() const { return dim; }

  void encode(const float* x, T* row) const {
    for (int d = 0; d < dim; d += LANES) store_floats(row + d, load(x + d));
  }

  // A product reads a block where it is, and prefetches the block `later` as it goes.
  ReadyBlock<T> keys(const T* block, const T* later, float*) const { return {block, later}; }
  ReadyBlock<T> values(const T* block, const T* later, float*) const { return {block, later}; }
};

// A row is what mx.quantize gives, in 32-bit words: the packed codes, then each group's scale, and then each group's
// bias. A channel is code * scale + bias.
template <int BITS>
struct QuantizedFormat {
  using Entry = uint32_t;
  static constexpr unsigned PER_WORD = 32 / BITS, LARGEST_CODE = (1u << BITS) - 1;
  int dim, group_size;

  int words() const { return dim / PER_WORD; }
  int groups() const { return dim / group_size; }
  int width() const { return words() + 2 * groups(); }

  // As in MLX, the channel of the greatest magnitude gets code 0, and the scale is adjusted so that zero has a code.
  void encode(const float* x, uint32_t* row) const {
    std::fill_n(row, words(), 0);
    for (int group = 0; group < groups(); group++) {
      int first = group * group_size;
      auto [lowest, highest] = std::minmax_element(x + first, x + first + group_size);
      bool starts_low = std::abs(*lowest) > std::abs(*highest);
      float step = std::max((*highest - *lowest) / LARGEST_CODE, 1e-7f);
      float scale = starts_low ? step : -step, bias = starts_low ? *lowest : *highest;
      float steps_to_zero = std::rint(bias / scale);
      if (steps_to_zero != 0) scale = bias / steps_to_zero;
      else bias = 0;
      for (int d = first; d < first + group_size; d += LANES) {
        Floats steps = larger((load(x + d) - bias) / scale, Floats{});
        Words codes = (Words)((steps < float(LARGEST_CODE) ? steps : splat(LARGEST_CODE)) + ROUNDER) & LARGEST_CODE;
        for (unsigned i = 0; i < LANES; i++) row[(d + i) / PER_WORD] |= codes[i] << (d + i) % PER_WORD * BITS;
      }
      store(row + words() + group, scale);
      store(row + words() + groups() + group, bias);
    }
  }

  // These two dequantize a block into `scratch`, and prefetch the block `later`.
  ReadyBlock<float> keys(const uint32_t* block, const uint32_t* later, float* __restrict scratch) const {
    for (int group = 0, first = 0; first < dim; group++, first += group_size) {
      const uint32_t *scales = block + (words() + group) * SLOTS, *biases = scales + groups() * SLOTS;
      for (int slot = 0; slot < SLOTS; slot += LANES) {
        Floats scale = load(scales + slot), bias = load(biases + slot);
        prefetch(later + (scales - block) + slot), prefetch(later + (biases - block) + slot);
        for (unsigned d = first; int(d) < first + group_size; d += PER_WORD) {
          Words codes = load<Words>(block + d / PER_WORD * SLOTS + slot);
          prefetch(later + d / PER_WORD * SLOTS + slot);
          UNROLL for (unsigned i = 0; i < PER_WORD; i++) {
            Floats code = to_floats((Ints)(codes >> i * BITS & LARGEST_CODE));
            store(scratch + (d + i) * SLOTS + slot, multiply_add(code, scale, bias));
          }
        }
      }
    }
    return {scratch, nullptr};
  }

  ReadyBlock<float> values(const uint32_t* block, const uint32_t* later, float* __restrict scratch) const {
    constexpr int SMALLEST_GROUP = 32, WORDS_PER_LINE = 16;
    const int code_words = words(), group_count = groups(), row_words = width();
    for (int slot = 0; slot < SLOTS; slot++) {
      const uint32_t* row = block + slot * row_words;
      for (int i = 0; i < row_words; i += WORDS_PER_LINE) prefetch(later + slot * row_words + i);
      for (int group = 0, first = 0; group < group_count; group++, first += group_size) {
        Floats scale = splat(load<float>(row + code_words + group));
        Floats bias = splat(load<float>(row + code_words + group_count + group));
        for (unsigned d = first; int(d) < first + group_size; d += SMALLEST_GROUP)
          UNROLL for (int i = 0; i < SMALLEST_GROUP; i += LANES)
            store(scratch + slot * dim + d + i, multiply_add(to_floats(unpack(row + d / PER_WORD, i)), scale, bias));
      }
    }
    return {scratch, nullptr};
  }

 private:
  // Returns the codes of the LANES channels from `channel` on, which is a multiple of LANES.
  static INLINE Ints unpack(const uint32_t* codes, unsigned channel) {
    if constexpr (BITS == 8) {
      return load_bytes(reinterpret_cast<const uint8_t*>(codes) + channel);
    } else {
      Words lanes;
      UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i;
      Words own = splat_word(codes[channel / PER_WORD]);
      if constexpr (LANES > PER_WORD) own = lanes < PER_WORD ? own : splat_word(codes[channel / PER_WORD + 1]);
      if constexpr (LANES < PER_WORD) own >>= channel % PER_WORD * BITS;
      return (Ints)(own >> lanes % PER_WORD * BITS & LARGEST_CODE);
    }
  }
};

// Calls `body` with the format whose channels have this many bits.
template <class Body>
void with_format(int bits, int dim, int group_size, const Body& body) {
  if (bits == 32) return body(DenseFormat<float>{dim});
  if (bits == 16) return body(DenseFormat<Half>{dim});
  if (bits == 8) return body(QuantizedFormat<8>{dim, group_size});
  if (bits == 4) return body(QuantizedFormat<4>{dim, group_size});
  body(QuantizedFormat<2>{dim, group_size});
}
