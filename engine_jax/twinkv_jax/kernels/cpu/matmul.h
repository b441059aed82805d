// The product of float32 activations and a weight matrix that is read as stored.
//
//   x       [tokens, inputs]
//   weight  [rows, inputs] in float32 or bfloat16, or [rows, inputs * bits / 32] in packed words
//   scales  [rows, groups] in float32 or bfloat16, read only for packed words
//   biases  as scales; a packed weight stands for level * scale + bias
//   out     [tokens, rows]
//
// Scales in uint8 mark MXFP4, where a weight is a 4-bit float times 2 ** (scale - 127).

#pragma once

#include <algorithm>
#include <type_traits>

#include "buffers.h"
#include "thread_pool.h"
#include "vectors.h"

namespace {

using PowerOfTwo = uint8_t;  // a float32's exponent

// The 4-bit floats in the low bits of eight words: a sign, 2 bits of exponent and 1 of mantissa.
ALWAYS_INLINE FloatX8 FromE2M1(WordX8 codes) {
  constexpr uint32_t kHalf = 0x3f000000;  // the bits of 0.5
  WordX8 magnitudes = codes & 7;
  WordX8 is_normal = (WordX8)((IntX8)magnitudes > 1);
  WordX8 is_nonzero = (WordX8)((IntX8)magnitudes > 0);
  WordX8 bits = (((magnitudes << 22) & is_normal) + kHalf) & is_nonzero;
  return (FloatX8)(bits | (codes >> 3 << 31));
}

// A matrix of `kBits`-bit weights, read one chunk of eight 32-bit words at a time.
//
// A chunk unpacks with no shuffle if vector p takes weight number p of each word. That permutes the
// columns, so the activations are permuted to match, once for the whole product.
template <int kBits, class Scale>
struct WeightMatrix {
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int kPerChunk = 8 * kPerWord;
  static constexpr bool kIsFp4 = std::is_same_v<Scale, PowerOfTwo>;

  const WordX8* chunks;
  const Scale* scales;
  const Scale* biases;
  long rows;
  long inputs;
  long groups;
  long chunks_per_row;
  int log2_chunks_per_group = 0;

  WeightMatrix(AnyBuffer weight, AnyBuffer scale_buffer, AnyBuffer bias_buffer, long input_count)
      : chunks(static_cast<const WordX8*>(weight.untyped_data())),
        scales(static_cast<const Scale*>(scale_buffer.untyped_data())),
        biases(static_cast<const Scale*>(bias_buffer.untyped_data())),
        rows(weight.dimensions()[0]),
        inputs(input_count),
        groups(scale_buffer.dimensions()[1]),
        chunks_per_row(inputs / kPerChunk) {
    if (kBits < 16 && !kIsFp4) log2_chunks_per_group = __builtin_ctzl(chunks_per_row / groups);
  }

  // Where a column's weight lies in an unpacked row.
  static long UnpackedColumn(long column) {
    long chunk = column / kPerChunk;
    long word = column % kPerChunk / kPerWord;
    long place_in_word = column % kPerWord;
    return chunk * kPerChunk + place_in_word * 8 + word;
  }

  // Writes `kPerWord` vectors.
  ALWAYS_INLINE void Unpack(long row, long chunk, FloatX8* out) const {
    WordX8 words = chunks[row * chunks_per_row + chunk];
    if constexpr (kBits == 32) {
      out[0] = (FloatX8)words;
    } else if constexpr (kBits == 16) {
      out[0] = (FloatX8)(words << 16);
      out[1] = (FloatX8)(words & 0xffff0000);
    } else if constexpr (kIsFp4) {  // a chunk is two groups
      const Scale* pair = scales + row * groups + 2 * chunk;
      uint32_t low = pair[0], high = pair[1];
      FloatX8 scale = (FloatX8)(WordX8{low, low, low, low, high, high, high, high} << 23);
      UNROLL
      for (int p = 0; p < kPerWord; p++) out[p] = FromE2M1(words >> (kBits * p)) * scale;
    } else {
      long group = row * groups + (chunk >> log2_chunks_per_group);
      float scale = ToFloat(scales[group]);
      float bias = ToFloat(biases[group]);
      UNROLL
      for (int p = 0; p < kPerWord; p++) {
        IntX8 levels = (IntX8)((words >> (kBits * p)) & ((1 << kBits) - 1));
        out[p] = __builtin_convertvector(levels, FloatX8) * scale + bias;
      }
    }
  }

  MemoryRange memory() const {
    return {reinterpret_cast<const char*>(chunks), rows * chunks_per_row * long(sizeof(WordX8))};
  }
};

// The dot products of `kRows` rows with `kTokens` tokens, whose columns are already permuted.
// Weights go from memory straight to registers, as reading them is all that decoding waits for.
template <int kRows, int kTokens, class Matrix>
ALWAYS_INLINE void DotProducts(const Matrix& matrix, long first_row, const float* x, float* out) {
  // The rows are read side by side, so the prefetches run at least a whole block ahead.
  long chunks_ahead = kRows * std::max(32L, matrix.chunks_per_row);
  const WordX8* block = matrix.chunks + first_row * matrix.chunks_per_row;
  FloatX8 sums[kRows][kTokens] = {};
  for (long chunk = 0; chunk < matrix.chunks_per_row; chunk++) {
    UNROLL
    for (int r = 0; r < kRows; r++) {
      // The prefetches walk the rows in memory order, and a cache line holds two chunks.
      if (r % 2 == 0) __builtin_prefetch(block + chunk * kRows + r + chunks_ahead);
      FloatX8 weights[Matrix::kPerWord];
      matrix.Unpack(std::min(first_row + r, matrix.rows - 1), chunk, weights);
      UNROLL
      for (int p = 0; p < Matrix::kPerWord; p++) {
        UNROLL
        for (int t = 0; t < kTokens; t++) {
          const FloatX8* token = reinterpret_cast<const FloatX8*>(x + t * matrix.inputs);
          sums[r][t] += weights[p] * token[chunk * Matrix::kPerWord + p];
        }
      }
    }
  }
  UNROLL
  for (int r = 0; r < kRows; r++) {
    UNROLL
    for (int t = 0; t < kTokens; t++) {
      float sum = SumElements(sums[r][t]);
      if (first_row + r < matrix.rows) out[t * matrix.rows + first_row + r] = sum;
    }
  }
}

constexpr int kBlockRows = 4;

// For decoding. Columns lie across a vector, and each group of tokens unpacks the weights again.
template <class Matrix>
void MultiplyFewTokens(const Matrix& matrix, const float* x, long tokens, float* out) {
  constexpr int kRowsForOneToken = Matrix::kPerWord > 2 ? 4 : 2;
  float* permuted = Scratch<kPerCall>(tokens * matrix.inputs);
  for (long i = 0; i < tokens * matrix.inputs; i++) permuted[Matrix::UnpackedColumn(i)] = x[i];

  // Memory is quickest when read in long runs, so there are only two tasks for each thread.
  long task_rows = kBlockRows * CeilDiv(matrix.rows, kBlockRows * 2 * thread_pool->size());
  auto multiply_rows = [&](long task) {
    long end_row = std::min((task + 1) * task_rows, matrix.rows);
    for (long row = task * task_rows; row < end_row; row += kBlockRows) {
      // Tokens go four at a time, then two, then one, with as many rows as the registers allow.
      long t = 0;
      for (; t + 4 <= tokens; t += 4) {
        for (int r = 0; r < kBlockRows; r += 2) {
          DotProducts<2, 4>(matrix, row + r, permuted + t * matrix.inputs, out + t * matrix.rows);
        }
      }
      for (; t + 2 <= tokens; t += 2) {
        DotProducts<kBlockRows, 2>(matrix, row, permuted + t * matrix.inputs,
                                   out + t * matrix.rows);
      }
      for (; t < tokens; t++) {
        for (int r = 0; r < kBlockRows; r += kRowsForOneToken) {
          DotProducts<kRowsForOneToken, 1>(matrix, row + r, permuted + t * matrix.inputs,
                                           out + t * matrix.rows);
        }
      }
    }
  };
  thread_pool->Run(CeilDiv(matrix.rows, task_rows), multiply_rows, matrix.memory());
}

// A panel is the activations of a few vectors of tokens, as [inputs, kPanelTokens].
constexpr int kPanelVectors = 2;
constexpr long kPanelTokens = kPanelVectors * kVectorWidth;
constexpr long kTaskRows = 24;
constexpr int kRegisterRows = 6;  // their 12 vectors of sums fit AVX2's 16 registers

// Transposes and permutes a panel's tokens. A short panel repeats its last token.
template <class Matrix>
void FillPanel(const float* x, long tokens, long inputs, float* panel) {
  for (long column = 0; column < inputs; column++) {
    float* to = panel + Matrix::UnpackedColumn(column) * kPanelTokens;
    for (long t = 0; t < kPanelTokens; t++) to[t] = x[std::min(t, tokens - 1) * inputs + column];
  }
}

// Unpacks up to `kTaskRows` rows once, and multiplies them by every panel.
template <class Matrix>
void MultiplyPanels(const Matrix& matrix, long first_row, const float* panels, long tokens,
                    float* out) {
  long rows = std::min(kTaskRows, matrix.rows - first_row);
  // The padding puts the rows in different cache sets.
  long stride = matrix.inputs + kCacheLineBytes / sizeof(float);
  float* weights = Scratch<kPerTask>(kTaskRows * stride);
  for (long r = 0; r < kTaskRows; r++) {
    FloatX8* row = reinterpret_cast<FloatX8*>(weights + r * stride);
    for (long chunk = 0; chunk < matrix.chunks_per_row; chunk++) {
      matrix.Unpack(first_row + std::min(r, rows - 1), chunk, row + chunk * Matrix::kPerWord);
    }
  }

  for (long first_token = 0; first_token < tokens; first_token += kPanelTokens) {
    const FloatVec* panel = reinterpret_cast<const FloatVec*>(panels + first_token * matrix.inputs);
    FloatVec products[kTaskRows][kPanelVectors];
    for (long row = 0; row < rows; row += kRegisterRows) {
      FloatVec sums[kRegisterRows][kPanelVectors] = {};
      AddProduct(sums, weights + row * stride, /*row_stride=*/stride, /*depth_stride=*/1, panel,
                 matrix.inputs);
      CopyVectors<kRegisterRows, kPanelVectors>(sums, products + row);
    }
    for (long t = 0; t < std::min(kPanelTokens, tokens - first_token); t++) {
      float* to = out + (first_token + t) * matrix.rows + first_row;
      for (long r = 0; r < rows; r++) to[r] = products[r][t / kVectorWidth][t % kVectorWidth];
    }
  }
}

// For prefill. Tokens lie across a vector, and each weight is unpacked once for all of them.
template <class Matrix>
void MultiplyManyTokens(const Matrix& matrix, const float* x, long tokens, float* out) {
  long panel_count = CeilDiv(tokens, kPanelTokens);
  long panel_size = kPanelTokens * matrix.inputs;
  float* panels = Scratch<kPerCall>(panel_count * panel_size);
  thread_pool->Run(panel_count, [&](long panel) {
    FillPanel<Matrix>(x + panel * panel_size, tokens - panel * kPanelTokens, matrix.inputs,
                      panels + panel * panel_size);
  });
  thread_pool->Run(CeilDiv(matrix.rows, kTaskRows), [&](long task) {
    MultiplyPanels(matrix, task * kTaskRows, panels, tokens, out);
  });
}

template <int kBits, class Scale = float>
void Multiply(Floats x, AnyBuffer weight, AnyBuffer scales, AnyBuffer biases, float* out) {
  long tokens = x.dimensions()[0];
  WeightMatrix<kBits, Scale> matrix(weight, scales, biases, x.dimensions()[1]);
  if (tokens < kPanelTokens) {
    MultiplyFewTokens(matrix, x.typed_data(), tokens, out);
  } else {
    MultiplyManyTokens(matrix, x.typed_data(), tokens, out);
  }
}

auto* ChooseMultiply(long bits, const AnyBuffer& scales) {
  if (scales.element_type() == ffi::U8) return &Multiply<4, PowerOfTwo>;
  bool bfloat16_scales = IsBFloat16(scales);
  if (bits == 32) return &Multiply<32>;
  if (bits == 16) return &Multiply<16>;
  if (bits == 8) return bfloat16_scales ? &Multiply<8, BFloat16> : &Multiply<8, float>;
  return bfloat16_scales ? &Multiply<4, BFloat16> : &Multiply<4, float>;
}

ffi::Error Matmul(Floats x, AnyBuffer weight, AnyBuffer scales, AnyBuffer biases, Output out) {
  long rows = weight.dimensions()[0];
  long inputs = x.dimensions()[1];
  long bits = 8 * weight.size_bytes() / rows / inputs;
  auto* multiply = ChooseMultiply(bits, scales);
  multiply(x, weight, scales, biases, out->typed_data());
  return ffi::Error::Success();
}

}  // namespace
