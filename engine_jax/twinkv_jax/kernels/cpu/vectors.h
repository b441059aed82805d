// SIMD types and the arithmetic that the kernels share. They use the vector extensions of GCC and
// Clang, so one source serves x86 and ARM.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#define ALWAYS_INLINE inline __attribute__((always_inline))
// An array of vectors stays in registers only if the loops over it are unrolled.
#define UNROLL _Pragma("GCC unroll 16")
// A pointer to such a vector may point at any element of a plain array.
#define VECTOR(type, width) type __attribute__((vector_size(4 * (width)), aligned(4), may_alias))

namespace {

// The number of floats in this CPU's widest register.
#if defined(__AVX512F__)
constexpr int kVectorWidth = 16;
#elif defined(__AVX__)
constexpr int kVectorWidth = 8;
#else
constexpr int kVectorWidth = 4;
#endif
constexpr long kCacheLineBytes = 64;

typedef VECTOR(float, kVectorWidth) FloatVec;
typedef VECTOR(int32_t, kVectorWidth) IntVec;
typedef VECTOR(float, 8) FloatX8;
typedef VECTOR(int32_t, 8) IntX8;
typedef VECTOR(uint32_t, 8) WordX8;

using BFloat16 = uint16_t;  // the upper half of a float32's bits

long CeilDiv(long count, long size) { return (count + size - 1) / size; }

ALWAYS_INLINE float ToFloat(float value) { return value; }

ALWAYS_INLINE float ToFloat(BFloat16 half) {
  uint32_t bits = uint32_t(half) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// Takes each element from `a` where `mask`, the result of a comparison, is set, and else from `b`.
ALWAYS_INLINE FloatVec Select(IntVec mask, FloatVec a, FloatVec b) {
  return (FloatVec)(((IntVec)a & mask) | ((IntVec)b & ~mask));
}

ALWAYS_INLINE float SumElements(const FloatX8& vector) {
  FloatX8 sum = vector;
  sum += __builtin_shufflevector(sum, sum, 4, 5, 6, 7, 0, 1, 2, 3);
  sum += __builtin_shufflevector(sum, sum, 2, 3, 0, 1, 6, 7, 4, 5);
  return sum[0] + sum[1];
}

// 2 to the power of x, for x up to 0, within a rounding error. The nearest integer to x is added to
// the exponent's bits, and a Taylor series gives the power of the remainder.
ALWAYS_INLINE FloatVec Exp2(FloatVec x) {
  constexpr int kMantissaBits = 23;
  IntVec underflows = x < -125.0f;
  x = (FloatVec)((IntVec)x & ~underflows);
  IntVec nearest = __builtin_convertvector(x - 0.5f, IntVec);
  FloatVec remainder = (x - __builtin_convertvector(nearest, FloatVec)) * float(M_LN2);
  FloatVec series = remainder * (1.0f / 720);
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f}) {
    series = (series + coefficient) * remainder;
  }
  IntVec bits = (IntVec)(series + 1.0f) + (nearest << kMantissaBits);
  return (FloatVec)(bits & ~underflows);
}

template <int kRows, int kVectors>
ALWAYS_INLINE void CopyVectors(const FloatVec (*from)[kVectors], FloatVec (*to)[kVectors]) {
  UNROLL
  for (int r = 0; r < kRows; r++) {
    UNROLL
    for (int v = 0; v < kVectors; v++) to[r][v] = from[r][v];
  }
}

// Adds the product of scalars `a [kRows, depth]` and vectors `b [depth, kVectors]` to `sums`, in
// registers. The strides are those of `a`, so it can be read transposed.
template <int kRows, int kVectors>
ALWAYS_INLINE void AddProduct(FloatVec (&sums)[kRows][kVectors], const float* a, long row_stride,
                              long depth_stride, const FloatVec* b, long depth) {
  for (long k = 0; k < depth; k++, a += depth_stride, b += kVectors) {
    UNROLL
    for (int r = 0; r < kRows; r++) {
      UNROLL
      for (int v = 0; v < kVectors; v++) sums[r][v] += a[r * row_stride] * b[v];
    }
  }
}

}  // namespace
