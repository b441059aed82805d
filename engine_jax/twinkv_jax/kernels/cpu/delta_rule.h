// The gated delta rule, token by token, on the states of the given lanes in place.
//
//   queries, keys    [batch, tokens, heads, key_dim]
//   values, out      [batch, tokens, heads, value_dim]
//   log_decay, beta  [batch, tokens, heads]
//   states           [lane_count, heads, key_dim, value_dim]
//   lanes            [batch]; a row whose lane is past the last is padding, and its output is zero

#pragma once

#include <algorithm>
#include <cmath>

#include "buffers.h"
#include "thread_pool.h"
#include "vectors.h"

namespace {

// One head's inputs for one token.
struct DeltaToken {
  const float* query;
  const float* key;
  const float* value;
  float decay;
  float beta;
};

// Advances one head's state by a token, and adds to `out`. `update` is scratch for a value.
//
//   update = beta * (value - decay * key @ state)
//   state  = decay * state + outer(key, update)
//   out   += query @ state
ALWAYS_INLINE void AdvanceState(DeltaToken token, long key_dim, long value_dim,
                                float* __restrict state, float* __restrict update,
                                float* __restrict out) {
  std::fill_n(update, value_dim, 0.0f);
  for (long k = 0; k < key_dim; k++) {
    for (long v = 0; v < value_dim; v++) update[v] += token.key[k] * state[k * value_dim + v];
  }
  for (long v = 0; v < value_dim; v++) {
    update[v] = token.beta * (token.value[v] - token.decay * update[v]);
  }
  for (long k = 0; k < key_dim; k++) {
    float key = token.key[k];
    float query = token.query[k];
    for (long v = 0; v < value_dim; v++) {
      float advanced = token.decay * state[k * value_dim + v] + key * update[v];
      state[k * value_dim + v] = advanced;
      out[v] += query * advanced;
    }
  }
}

// XLA gives the states as an input and as an output, in the same memory.
ffi::Error DeltaRule(Floats queries, Floats keys, Floats values, Floats log_decay, Floats beta,
                     Floats /*states*/, Integers lanes, Output out, Output states) {
  long batch = queries.dimensions()[0];
  long tokens = queries.dimensions()[1];
  long heads = queries.dimensions()[2];
  long key_dim = queries.dimensions()[3];
  long value_dim = values.dimensions()[3];
  long lane_count = states->dimensions()[0];
  thread_pool->Run(batch * heads, [&](long task) {
    long row = task / heads;
    long head = task % heads;
    long lane = lanes.typed_data()[row];
    float* update = Scratch<kPerTask>(value_dim);
    for (long t = 0; t < tokens; t++) {
      long index = (row * tokens + t) * heads + head;
      float* token_out = out->typed_data() + index * value_dim;
      std::fill_n(token_out, value_dim, 0.0f);
      if (lane >= lane_count) continue;
      DeltaToken token;
      token.query = queries.typed_data() + index * key_dim;
      token.key = keys.typed_data() + index * key_dim;
      token.value = values.typed_data() + index * value_dim;
      token.decay = std::exp(log_decay.typed_data()[index]);
      token.beta = beta.typed_data()[index];
      float* state = states->typed_data() + (lane * heads + head) * key_dim * value_dim;
      AdvanceState(token, key_dim, value_dim, state, update, token_out);
    }
  });
  return ffi::Error::Success();
}

}  // namespace
