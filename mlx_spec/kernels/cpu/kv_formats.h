// The formats of the rows in a KV cache. Each encodes a key or a value, and multiplies by a block of them.
#pragma once

#include "kv_cache.h"
#include "rows.h"

// Both products of attention take up to PANEL_ROWS queries. Their scores for one block are laid out as [query][slot].

// A row is the head's channels, as float or Half.
template <class T>
struct DenseFormat {
  using Entry = T;
  int dim;

  int width() const { return dim; }

  void encode(const float* x, T* row) const {
    for (int d = 0; d < dim; d += LANES) store_floats(row + d, load(x + d));
  }

  // Sets the scores to the products of the queries `q`, laid out as [dim][query], with a block of keys. The block
  // `later` is prefetched meanwhile.
  template <int ROWS>
  INLINE void score(float* scores, const float* q, const T* keys, const T* later) const {
    Product<T>{scores, SLOTS, q, 1, PANEL_ROWS, keys, SLOTS, dim, true, later}.template run<ROWS>(SLOTS);
  }

  // Adds the first `slots` values of a block, times their weights, to `mixed`, which is laid out as [query][dim].
  template <int ROWS>
  INLINE void mix(float* mixed, const float* weights, const T* values, int slots, const T* later) const {
    Product<T>{mixed, size_t(dim), weights, SLOTS, 1, values, size_t(dim), slots, false, later}.template run<ROWS>(dim);
  }
};

// A row is what mx.quantize gives, in 32-bit words: the packed codes, then each group's scale, and then each group's
// bias. A channel is code * scale + bias. The products turn codes into channels in registers, one group at a time.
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

  // Reads channel k of LANES neighboring keys. The scales and the biases are those of one group, for each slot.
  struct KeyReader {
    const uint32_t *scales, *biases;

    INLINE Floats operator()(const uint32_t* codes, size_t, unsigned k, unsigned slot) const {
      Words own = load<Words>(codes + k / PER_WORD * SLOTS + slot) >> k % PER_WORD * BITS & LARGEST_CODE;
      return multiply_add(to_floats((Ints)own), load(scales + slot), load(biases + slot));
    }
  };

  // Reads LANES neighboring channels of value k. The scales and the biases are those of one group, in the first value.
  struct ValueReader {
    const uint32_t *scales, *biases;

    INLINE Floats operator()(const uint32_t* codes, size_t width, unsigned k, unsigned channel) const {
      Floats own = to_floats(unpack(codes + k * width, channel));
      return multiply_add(own, splat(load<float>(scales + k * width)), splat(load<float>(biases + k * width)));
    }
  };

  // These two do what DenseFormat's do.
  template <int ROWS>
  INLINE void score(float* scores, const float* q, const uint32_t* keys, const uint32_t* later) const {
    prefetch_block(later);
    for (int group = 0; group < groups(); group++) {
      int first = group * group_size;
      const uint32_t* scales = keys + (words() + group) * SLOTS;
      Product<uint32_t, KeyReader>{scores, SLOTS, q + first * PANEL_ROWS, 1, PANEL_ROWS, keys + first / PER_WORD * SLOTS,
                                   SLOTS, group_size, group == 0, nullptr, {scales, scales + groups() * SLOTS}}
          .template run<ROWS>(SLOTS);
    }
  }

  template <int ROWS>
  INLINE void mix(float* mixed, const float* weights, const uint32_t* values, int slots, const uint32_t* later) const {
    prefetch_block(later);
    for (int group = 0; group < groups(); group++) {
      int first = group * group_size;
      const uint32_t* scales = values + words() + group;
      Product<uint32_t, ValueReader>{mixed + first, size_t(dim), weights, SLOTS, 1, values + first / PER_WORD,
                                     size_t(width()), slots, false, nullptr, {scales, scales + groups()}}
          .template run<ROWS>(group_size);
    }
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

  INLINE void prefetch_block(const uint32_t* block) const {
    constexpr int WORDS_PER_LINE = 16;
    for (int i = 0; i < SLOTS * width(); i += WORDS_PER_LINE) prefetch(block + i);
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
