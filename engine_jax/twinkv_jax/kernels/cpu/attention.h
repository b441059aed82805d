// Causal attention over paged KV, with an online softmax.
//
//   queries     [batch, tokens, kv_heads, group, dim], where `group` query heads share a KV head
//   keys        [pages, kPageTokens, kv_heads, dim] in float32 or bfloat16, or packed in bytes
//   values      as keys
//   scales      [pages, kPageTokens, kv_heads, scales_per_head] in float32 or bfloat16; packed keys
//               and values each have their own, and stand for scale * byte + bias
//   biases      as scales
//   page_table  [batch, table_width]
//   starts      [batch], the position of each row's first query
//   lengths     [batch], each row's cached tokens, with the new ones; later queries are padding
//   sinks       [kv_heads, group], or empty: one more score for each head, whose value is zero
//   out         as queries, with zeros for padding
//
// One KV head of one row has tokens * group queries. They lie across vectors, one to an element, so
// that the softmax needs no sum within a vector. A *tile* is the queries that are computed together
// in registers, and a *block* is the tiles that share one float32 copy of a page. To give every
// thread work, a block's pages are divided into *splits*, whose results are then merged.

#pragma once

#include <algorithm>
#include <cmath>

#include "buffers.h"
#include "thread_pool.h"
#include "vectors.h"

namespace {

constexpr long kPageTokens = 64;  // must equal the cache's page size
constexpr long kTilesPerBlock = 4;
constexpr long kUnpackedAtOnce = 32;  // the fewest channels that share a scale
// Splits do not depend on the number of threads, so neither does the order of any sum.
constexpr long kMinTasksPerRow = 24;
constexpr long kMinPagesPerSplit = 4;
// A masked score lies so far below the initial maximum that its weight is zero, even where a query
// sees no key of a split.
constexpr float kInitialMax = -1e30f;
constexpr float kMaskedScore = 2 * kInitialMax;

// A tile's state is a table with a column for each query. These are the numbers of its rows.
struct TileLayout {
  long dim;

  long output(long d) const { return d; }  // not yet divided by the sum of the weights
  long max_score() const { return dim; }
  long weight_sum() const { return dim + 1; }
  long position() const { return dim + 2; }
  long query(long d) const { return dim + 3 + d; }  // scaled, so that scores are powers of 2
  long rows() const { return 2 * dim + 3; }
};

// Advances a tile's softmax over the first `live` tokens of a page, `kRows` keys or output
// dimensions at a time. Keys and values are [kPageTokens, dim].
template <int kRows, int kVectors>
void AttendToPage(FloatVec (*tile)[kVectors], long dim, const float* keys, const float* values,
                  long first_position, long live) {
  const TileLayout layout{dim};
  FloatVec scores[kPageTokens][kVectors];
  for (long key = 0; key < live; key += kRows) {
    FloatVec sums[kRows][kVectors] = {};
    AddProduct(sums, keys + key * dim, /*row_stride=*/dim, /*depth_stride=*/1,
               tile[layout.query(0)], dim);
    CopyVectors<kRows, kVectors>(sums, scores + key);
  }

  // Mask the keys that come after each query, and find its new maximum.
  FloatVec* max_score = tile[layout.max_score()];
  const FloatVec* position = tile[layout.position()];
  FloatVec new_max[kVectors];
  for (int v = 0; v < kVectors; v++) new_max[v] = max_score[v];
  for (long key = 0; key < live; key++) {
    UNROLL
    for (int v = 0; v < kVectors; v++) {
      IntVec visible = position[v] >= float(first_position + key);
      FloatVec score = Select(visible, scores[key][v], FloatVec{} + kMaskedScore);
      scores[key][v] = score;
      new_max[v] = Select(score > new_max[v], score, new_max[v]);
    }
  }

  // Turn the scores into weights, in place. Earlier pages' sums are rescaled to the new maximum.
  FloatVec* weight_sum = tile[layout.weight_sum()];
  FloatVec rescale[kVectors];
  for (int v = 0; v < kVectors; v++) {
    rescale[v] = Exp2(max_score[v] - new_max[v]);
    FloatVec sum = weight_sum[v] * rescale[v];
    for (long key = 0; key < live; key++) {
      scores[key][v] = Exp2(scores[key][v] - new_max[v]);
      sum += scores[key][v];
    }
    max_score[v] = new_max[v];
    weight_sum[v] = sum;
  }

  for (long d = 0; d < dim; d += kRows) {
    FloatVec sums[kRows][kVectors];
    UNROLL
    for (int r = 0; r < kRows; r++) {
      UNROLL
      for (int v = 0; v < kVectors; v++) sums[r][v] = tile[layout.output(d + r)][v] * rescale[v];
    }
    AddProduct(sums, values + d, /*row_stride=*/1, /*depth_stride=*/dim, scores[0], live);
    CopyVectors<kRows, kVectors>(sums, tile + layout.output(d));
  }
}

// The pages of keys, or of values.
struct Pool {
  const void* heads;
  const void* scales = nullptr;  // null unless the heads are packed
  const void* biases = nullptr;
  long scales_per_head = 0;
};

// `count` must be a multiple of `kUnpackedAtOnce`.
ALWAYS_INLINE void UnpackBytes(const uint8_t* __restrict bytes, long count, float scale, float bias,
                               float* __restrict to) {
  for (long first = 0; first < count; first += kUnpackedAtOnce) {
    // A loop of a fixed length becomes a few vector instructions.
    for (long d = 0; d < kUnpackedAtOnce; d++) to[first + d] = scale * bytes[first + d] + bias;
  }
}

// The arguments of one call.
struct AttentionArgs {
  const float* queries;
  Pool keys;
  Pool values;
  const int32_t* page_table;
  const int32_t* starts;
  const int32_t* lengths;
  const float* sinks;  // null if there are none
  float* out;
  long batch;
  long tokens;
  long kv_heads;
  long group;
  long dim;
  long table_width;
};

// One call, with tiles of `kVectors` vectors and KV, or its scales if it is packed, of type
// `Stored`. The calling thread makes it, and the pool's threads run its tasks, which write to
// separate memory.
template <int kRows, int kVectors, class Stored>
class PagedAttention : AttentionArgs {
 public:
  explicit PagedAttention(const AttentionArgs& args)
      : AttentionArgs(args),
        layout_{dim},
        blocks_per_head_(CeilDiv(tokens * group, kBlockQueries)),
        splits_(CeilDiv(kMinTasksPerRow, kv_heads * blocks_per_head_)) {
    long tiles = std::min(kTilesPerBlock, CeilDiv(tokens * group, kTileQueries));
    task_state_size_ = tiles * kTileQueries * layout_.rows();
  }

  void Run() {
    long blocks = batch * kv_heads * blocks_per_head_;
    state_ = Scratch<kPerCall>(blocks * splits_ * task_state_size_);
    thread_pool->Run(blocks * splits_,
                     [this](long task) { AttendToSplit(BlockAt(task / splits_), task % splits_); });
    thread_pool->Run(blocks, [this](long index) { MergeSplits(BlockAt(index)); });
  }

 private:
  static constexpr long kTileQueries = kVectors * kVectorWidth;
  static constexpr long kBlockQueries = kTilesPerBlock * kTileQueries;

  struct Block {
    long index;
    long row;
    long head;
    long first_query;
    long end_query;  // any queries from here on are padding
    long visible_tokens;
    long pages_per_split;
  };

  // One query's column of a tile, indexed by a row of `TileLayout`.
  struct Column {
    float* top;
    float& operator[](long row) const { return top[row * kTileQueries]; }
  };

  Block BlockAt(long index) const {
    Block block;
    block.index = index;
    block.row = index / blocks_per_head_ / kv_heads;
    block.head = index / blocks_per_head_ % kv_heads;
    // Later queries see more keys, and starting them first evens out the threads' work.
    block.first_query = (blocks_per_head_ - 1 - index % blocks_per_head_) * kBlockQueries;
    long start = starts[block.row];
    long length = lengths[block.row];
    block.end_query = std::min(block.first_query + kBlockQueries, (length - start) * group);
    block.visible_tokens = 0;
    if (block.end_query > block.first_query) {
      block.visible_tokens = std::min(length, start + CeilDiv(block.end_query, group));
    }
    block.pages_per_split =
        std::max(kMinPagesPerSplit, CeilDiv(block.visible_tokens, kPageTokens * splits_));
    return block;
  }

  // Where a query lies in `queries`, and its result in `out`.
  long OffsetOf(const Block& block, long query) const {
    long token = block.row * tokens + query / group;
    return ((token * kv_heads + block.head) * group + query % group) * dim;
  }

  Column ColumnOf(const Block& block, long split, long query) const {
    long in_block = query - block.first_query;
    float* task_state = state_ + (block.index * splits_ + split) * task_state_size_;
    float* tile = task_state + in_block / kTileQueries * kTileQueries * layout_.rows();
    return {tile + in_block % kTileQueries};
  }

  void StartTiles(const Block& block, long split) const {
    std::fill_n(ColumnOf(block, split, block.first_query).top, task_state_size_, 0.0f);
    float scale = M_LOG2E / std::sqrt(dim);
    for (long query = block.first_query; query < block.end_query; query++) {
      Column column = ColumnOf(block, split, query);
      const float* given = queries + OffsetOf(block, query);
      column[layout_.max_score()] = kInitialMax;
      column[layout_.position()] = starts[block.row] + query / group;
      for (long d = 0; d < dim; d++) column[layout_.query(d)] = given[d] * scale;
    }
  }

  // Copies one head's first `live` keys or values of a page to float32, and prefetches the next's.
  void LoadPage(const Pool& pool, long head, long page, long next_page, long live,
                float* to) const {
    if (pool.scales) return LoadPackedPage(pool, head, page, next_page, live, to);
    constexpr long kPerCacheLine = kCacheLineBytes / sizeof(Stored);
    const Stored* head_start = static_cast<const Stored*>(pool.heads) + head * dim;
    for (long token = 0; token < live; token++) {
      const Stored* from = head_start + (page * kPageTokens + token) * kv_heads * dim;
      const Stored* next = head_start + (next_page * kPageTokens + token) * kv_heads * dim;
      for (long d = 0; d < dim; d += kPerCacheLine) {
        __builtin_prefetch(next + d, /*write=*/0, /*locality=*/2);
      }
      for (long d = 0; d < dim; d++) to[token * dim + d] = ToFloat(from[d]);
    }
  }

  void LoadPackedPage(const Pool& pool, long head, long page, long next_page, long live,
                      float* to) const {
    const auto* bytes = static_cast<const uint8_t*>(pool.heads);
    const auto* scales = static_cast<const Stored*>(pool.scales);
    const auto* biases = static_cast<const Stored*>(pool.biases);
    const long per_head = pool.scales_per_head;
    const long channels = dim / per_head;
    for (long token = 0; token < live; token++) {
      long from = (page * kPageTokens + token) * kv_heads + head;
      long next = (next_page * kPageTokens + token) * kv_heads + head;
      for (long d = 0; d < dim; d += kCacheLineBytes) {
        __builtin_prefetch(bytes + next * dim + d, /*write=*/0, /*locality=*/2);
      }
      __builtin_prefetch(scales + next * per_head, /*write=*/0, /*locality=*/2);
      __builtin_prefetch(biases + next * per_head, /*write=*/0, /*locality=*/2);
      for (long n = from * per_head; n < (from + 1) * per_head; n++, to += channels) {
        UnpackBytes(bytes + n * channels, channels, ToFloat(scales[n]), ToFloat(biases[n]), to);
      }
    }
  }

  void AttendToSplit(const Block& block, long split) const {
    long first_page = split * block.pages_per_split;
    long end_page =
        std::min(first_page + block.pages_per_split, CeilDiv(block.visible_tokens, kPageTokens));
    if (first_page >= end_page) return;
    StartTiles(block, split);
    const int32_t* pages = page_table + block.row * table_width;
    float* page_keys = Scratch<kPerTask>(2 * kPageTokens * dim);
    float* page_values = page_keys + kPageTokens * dim;
    for (long n = first_page; n < end_page; n++) {
      // Past its live tokens, a page may hold any bits, even NaN.
      long live = std::min(kPageTokens, block.visible_tokens - n * kPageTokens);
      long next_page = pages[std::min(n + 1, end_page - 1)];
      LoadPage(keys, block.head, pages[n], next_page, live, page_keys);
      LoadPage(values, block.head, pages[n], next_page, live, page_values);
      for (long query = block.first_query; query < block.end_query; query += kTileQueries) {
        auto* tile = reinterpret_cast<FloatVec(*)[kVectors]>(ColumnOf(block, split, query).top);
        AttendToPage<kRows, kVectors>(tile, dim, page_keys, page_values, n * kPageTokens, live);
      }
    }
  }

  void MergeSplits(const Block& block) const {
    long used_splits = CeilDiv(block.visible_tokens, kPageTokens * block.pages_per_split);
    long end_with_padding = std::min(block.first_query + kBlockQueries, tokens * group);
    for (long query = block.first_query; query < end_with_padding; query++) {
      float* merged = out + OffsetOf(block, query);
      std::fill_n(merged, dim, 0.0f);
      if (query >= block.end_query) continue;
      float sink = sinks ? M_LOG2E * sinks[block.head * group + query % group] : kMaskedScore;
      float max_score = std::max(kInitialMax, sink);
      for (long split = 0; split < used_splits; split++) {
        max_score = std::max(max_score, ColumnOf(block, split, query)[layout_.max_score()]);
      }
      float weight_sum = std::exp2(sink - max_score);
      for (long split = 0; split < used_splits; split++) {
        Column column = ColumnOf(block, split, query);
        float rescale = std::exp2(column[layout_.max_score()] - max_score);
        weight_sum += rescale * column[layout_.weight_sum()];
        for (long d = 0; d < dim; d++) merged[d] += rescale * column[layout_.output(d)];
      }
      for (long d = 0; d < dim; d++) merged[d] /= weight_sum;
    }
  }

  const TileLayout layout_;
  const long blocks_per_head_;
  const long splits_;
  long task_state_size_;
  float* state_ = nullptr;  // the tiles of every split of every block
};

template <class Stored>
void Attend(const AttentionArgs& args) {
  // A decode step's queries fit one vector, which leaves registers for more keys at a time.
  if (args.tokens * args.group <= kVectorWidth) {
    PagedAttention</*kRows=*/8, /*kVectors=*/1, Stored>(args).Run();
  } else {
    PagedAttention</*kRows=*/4, /*kVectors=*/3, Stored>(args).Run();
  }
}

ffi::Error AttendToPools(Floats queries, Pool keys, Pool values, bool is_bfloat16,
                         Integers page_table, Integers starts, Integers lengths, Floats sinks,
                         Output out) {
  AttentionArgs args;
  args.queries = queries.typed_data();
  args.keys = keys;
  args.values = values;
  args.page_table = page_table.typed_data();
  args.starts = starts.typed_data();
  args.lengths = lengths.typed_data();
  args.sinks = sinks.element_count() ? sinks.typed_data() : nullptr;
  args.out = out->typed_data();
  args.batch = queries.dimensions()[0];
  args.tokens = queries.dimensions()[1];
  args.kv_heads = queries.dimensions()[2];
  args.group = queries.dimensions()[3];
  args.dim = queries.dimensions()[4];
  args.table_width = page_table.dimensions()[1];
  if (is_bfloat16) {
    Attend<BFloat16>(args);
  } else {
    Attend<float>(args);
  }
  return ffi::Error::Success();
}

// `dim` must be a multiple of 8.
ffi::Error Attention(Floats queries, AnyBuffer keys, AnyBuffer values, Integers page_table,
                     Integers starts, Integers lengths, Floats sinks, Output out) {
  return AttendToPools(queries, {keys.untyped_data()}, {values.untyped_data()}, IsBFloat16(keys),
                       page_table, starts, lengths, sinks, out);
}

Pool PackedPool(AnyBuffer bytes, AnyBuffer scales, AnyBuffer biases) {
  Pool pool;
  pool.heads = bytes.untyped_data();
  pool.scales = scales.untyped_data();
  pool.biases = biases.untyped_data();
  pool.scales_per_head = scales.dimensions().back();
  return pool;
}

ffi::Error PackedAttention(Floats queries, AnyBuffer keys, AnyBuffer key_scales,
                           AnyBuffer key_biases, AnyBuffer values, AnyBuffer value_scales,
                           AnyBuffer value_biases, Integers page_table, Integers starts,
                           Integers lengths, Floats sinks, Output out) {
  return AttendToPools(queries, PackedPool(keys, key_scales, key_biases),
                       PackedPool(values, value_scales, value_biases), IsBFloat16(key_scales),
                       page_table, starts, lengths, sinks, out);
}

}  // namespace
