// The packed weight layout that linear.py writes: [tile of 32 outputs][group of inputs][word][output].
// A block's words are MLX's own, followed by the scales and biases if the matrix is quantised.
#pragma once

#include "launch.h"
#include "simd.h"

constexpr int TILE = 32;

enum FloatKind { BFLOAT16, FLOAT16, FLOAT32 };

// The low or the high 16 bits of each word, as floats.
INLINE Floats half_of(Words pair, bool high, int kind) {
  Words top = high ? pair & 0xffff0000u : pair << 16;
  if (kind == BFLOAT16) return (Floats)top;
  Floats size = (Floats)((top & 0x7fff0000u) >> 3) * 0x1p112f;
  return (Floats)((Words)size | (top & 0x80000000u));
}

struct Packed {
  int outputs, inputs, bits, group;
  int kind;  // of the scales and biases, or of the weights themselves at 16 and 32 bits
  const uint32_t* words = nullptr;

  explicit Packed(Arguments& args)
      : outputs(args.integer()), inputs(args.integer()), bits(args.integer()), group(args.integer()),
        kind(args.integer()), words(args.buffer<uint32_t>()) {}

  int tiles() const { return (outputs + TILE - 1) / TILE; }
  int groups() const { return inputs / group; }
  int code_words() const { return group * bits / 32; }
  int block_size() const { return TILE * (code_words() + (bits > 8 ? 0 : kind == FLOAT32 ? 2 : 1)); }
  const uint32_t* tile(int index) const { return words + size_t(index) * groups() * block_size(); }

  // One of `count` equal runs of tiles.
  Packed part(int index, int count) const {
    Packed part = *this;
    part.outputs /= count;
    part.words = tile(index * part.tiles());
    return part;
  }

  INLINE void read_affine(const uint32_t* at, Floats& scale, Floats& bias) const {
    if (kind == FLOAT32) {
      scale = load(at), bias = load(at + TILE);
    } else {
      Words pair = load<Words>(at);
      scale = half_of(pair, false, kind), bias = half_of(pair, true, kind);
    }
  }

  // A block as floats, [input][output].
  void dequantize(const uint32_t* block, float* out) const {
    for (int column = 0; column < TILE; column += LANES) {
      if (bits == 4) dequantize_codes<4>(block + column, out + column);
      if (bits == 8) dequantize_codes<8>(block + column, out + column);
      if (bits == 16)
        for (int k = 0; k < group; k++)
          store(out + k * TILE + column, half_of(load<Words>(block + k / 2 * TILE + column), k % 2, kind));
    }
    if (bits == 32) std::memcpy(out, block, sizeof(float) * group * TILE);
  }

  // One output's weights as floats.
  void read_row(int output, float* out) const {
    const uint32_t* at = tile(output / TILE) + output % TILE;
    for (int g = 0; g < groups(); g++, at += block_size(), out += group) {
      if (bits == 4) read_codes<4>(at, out);
      if (bits == 8) read_codes<8>(at, out);
      if (bits == 16)
        for (int k = 0; k < group; k++) out[k] = half_of(splat_word(at[k / 2 * TILE]), k % 2, kind)[0];
      if (bits == 32)
        for (int k = 0; k < group; k++) out[k] = load<float>(at + k * TILE);
    }
  }

 private:
  template <int BITS>
  INLINE void dequantize_codes(const uint32_t* at, float* out) const {
    Floats scale, bias;
    read_affine(at + code_words() * TILE, scale, bias);
    for (int w = 0; w < code_words(); w++) {
      Words word = load<Words>(at + w * TILE);
      UNROLL for (int shift = 0; shift < 32; shift += BITS, out += TILE)
        store(out, multiply_add(to_floats((Ints)(word >> shift & ((1u << BITS) - 1))), scale, bias));
    }
  }

  template <int BITS>
  INLINE void read_codes(const uint32_t* at, float* out) const {
    const uint32_t* affine = at + code_words() * TILE;
    float scale = kind == FLOAT32 ? load<float>(affine) : half_of(splat_word(*affine), false, kind)[0];
    float bias = kind == FLOAT32 ? load<float>(affine + TILE) : half_of(splat_word(*affine), true, kind)[0];
    for (int w = 0; w < code_words(); w++, out += 32 / BITS) {
      uint32_t word = at[w * TILE];
#pragma GCC unroll 1
      for (int i = 0; i < 32 / BITS; i++) out[i] = int(word >> i * BITS & ((1u << BITS) - 1)) * scale + bias;
    }
  }
};
