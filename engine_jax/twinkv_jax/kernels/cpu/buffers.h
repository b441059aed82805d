// Short names for the arrays that XLA passes to a kernel. All are dense and row-major.

#pragma once

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using AnyBuffer = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Output = ffi::ResultBuffer<ffi::F32>;

// A buffer of floats is float32 or bfloat16, and may be typed as integers of the same width.
bool IsBFloat16(const AnyBuffer& buffer) { return ffi::ByteWidth(buffer.element_type()) == 2; }

}  // namespace
