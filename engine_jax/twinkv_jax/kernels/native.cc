// CPU kernels behind XLA's foreign function interface; `native.py` builds and calls them.
// XLA's own CPU code converts a whole matrix to float32 before each product. These read weights
// and KV as stored. Each output is summed in one fixed order, whatever the number of threads.

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Output = ffi::ResultBuffer<ffi::F32>;

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define VECTOR(type, lanes) type __attribute__((vector_size(4 * (lanes)), aligned(4), may_alias))

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef VECTOR(float, kLanes) Wide;
typedef VECTOR(int32_t, kLanes) WideInt;
typedef VECTOR(float, 8) Eight;
typedef VECTOR(uint32_t, 8) Words;
typedef VECTOR(int32_t, 8) EightInt;

long Ceil(long count, long size) { return (count + size - 1) / size; }

INLINE float Widen(float value) { return value; }
INLINE float Widen(uint16_t bfloat16) {
  uint32_t bits = uint32_t(bfloat16) << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

// Memory that a thread keeps between calls, aligned to a cache line.
template <int kPurpose>
float* Scratch(long count) {
  thread_local std::vector<float> held;
  if (long(held.size()) < count + 16) held.resize(count + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(held.data()) + 63) & ~63ul);
}

// Waking a thread takes as long as a small product, so helpers poll for a while between jobs.
// Meanwhile the first of them prefetches the weights that came next last time, as Python takes a
// fifth of a small model's step. A prefetch cannot fault, so a freed address does no harm.
class Team {
 public:
  struct Span {
    const char* start;
    long bytes;
  };
  const int size;

  explicit Team(int threads) : size(threads) {
    for (int n = 1; n < threads; n++) std::thread([this, n] { Help(n == 1); }).detach();
  }

  void Run(long tasks, const std::function<void(long)>& work, Span weights = {}) {
    std::lock_guard<std::mutex> one_job(running_);
    Job job{work, tasks};
    std::fegetenv(&job.rounding);
    if (weights.start) last_ = (follows_[last_] = weights).start;
    const char* at = last_;
    for (Span& span : job.ahead) at = (span = follows_[at]).start;
    job_ = &job;
    round_++;
    if (asleep_) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    job.Drain();
    job_ = nullptr;
    while (busy_) std::this_thread::yield();
  }

 private:
  struct Job {
    const std::function<void(long)>& work;
    long tasks;
    std::atomic<long> next{0};
    std::array<Span, 6> ahead;
    std::fenv_t rounding;  // XLA flushes denormals, and every thread must do as the caller does
    void Drain() {
      for (long task; (task = next++) < tasks;) work(task);
    }
  };

  void Help(bool prefetches) {
    using Clock = std::chrono::steady_clock;
    std::array<Span, 6> ahead{};
    for (long seen = 0;;) {
      for (auto [start, bytes] : ahead)
        for (long at = 0; prefetches && at < std::min(bytes, 4l << 20) && round_ == seen; at += 64)
          __builtin_prefetch(start + at, 0, 1);
      auto until = Clock::now() + std::chrono::milliseconds(2);
      while (round_ == seen && Clock::now() < until) std::this_thread::yield();
      if (round_ == seen) {
        std::unique_lock<std::mutex> lock(sleep_);
        asleep_++;
        wake_.wait(lock, [&] { return round_ != seen; });
        asleep_--;
      }
      seen = round_;
      busy_++;  // before the job is read, so that `Run` cannot return while it is in use
      if (Job* job = job_) std::fesetenv(&job->rounding), job->Drain(), ahead = job->ahead;
      busy_--;
    }
  }

  std::unordered_map<const char*, Span> follows_;
  const char* last_ = nullptr;
  std::mutex running_, sleep_;
  std::condition_variable wake_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<long> round_{0}, busy_{0}, asleep_{0};
};

Team* team;

// sums[r][n] += a[r * row + k * step] * b[k][n], for k below `depth`, in registers.
template <int R, int N>
INLINE void Outer(Wide (&sums)[R][N], const float* a, long row, long step, const Wide* b,
                  long depth) {
  for (long k = 0; k < depth; k++, a += step, b += N) {
    UNROLLED for (int r = 0; r < R; r++) {
      UNROLLED for (int n = 0; n < N; n++) sums[r][n] += a[r * row] * b[n];
    }
  }
}

// Rows of 32-bit words, each with `kPerWord` weights. Eight words unpack with no shuffle to
// `kPerWord` vectors, so it is the inputs that are reordered, once, by `Place`.
template <int kBits, class Scale>
struct Matrix {
  static constexpr int kPerWord = 32 / kBits, kRun = 8 * kPerWord;
  const Words* words;
  const Scale *scales, *biases;
  long rows, inputs, groups;
  long runs = inputs / kRun;
  int shift = kBits < 16 ? __builtin_ctzl(runs / groups) : 0;  // from a run to its group

  static long Place(long k) { return k / kRun * kRun + k % kPerWord * 8 + k % kRun / kPerWord; }

  INLINE void Unpack(long row, long run, Eight (&out)[kPerWord]) const {
    Words packed = words[row * runs + run];
    if constexpr (kBits == 32) {
      out[0] = (Eight)packed;
    } else if constexpr (kBits == 16) {
      out[0] = (Eight)(packed << 16), out[1] = (Eight)(packed & 0xffff0000);
    } else {
      long group = row * groups + (run >> shift);
      float scale = Widen(scales[group]), bias = Widen(biases[group]);
      UNROLLED for (int p = 0; p < kPerWord; p++) {
        auto value = (EightInt)(packed >> (kBits * p) & ((1 << kBits) - 1));
        out[p] = __builtin_convertvector(value, Eight) * scale + bias;
      }
    }
  }
};

// T tokens by R rows, straight from memory, which is all that a decode step waits for.
template <int R, int T, class M>
INLINE void Dots(const M& m, long first, const float* x, float* out) {
  Eight sums[R][T] = {};
  for (long run = 0; run < m.runs; run++) {
    UNROLLED for (int r = 0; r < R; r++) {
      if (r % 2 == 0) __builtin_prefetch(m.words + first * m.runs + run * R + r + 32 * R);
      Eight w[M::kPerWord];
      m.Unpack(std::min(first + r, m.rows - 1), run, w);
      UNROLLED for (int p = 0; p < M::kPerWord; p++) {
        UNROLLED for (int t = 0; t < T; t++) {
          sums[r][t] += w[p] * reinterpret_cast<const Eight*>(x + t * m.inputs)[run * M::kPerWord + p];
        }
      }
    }
  }
  UNROLLED for (int r = 0; r < R; r++) {
    UNROLLED for (int t = 0; t < T; t++) {
      Eight s = sums[r][t];
      s += __builtin_shufflevector(s, s, 4, 5, 6, 7, 0, 1, 2, 3);
      s += __builtin_shufflevector(s, s, 2, 3, 0, 1, 6, 7, 4, 5);
      if (first + r < m.rows) out[t * m.rows + first + r] = s[0] + s[1];
    }
  }
}

template <class M>
void MultiplyFew(const M& m, const float* given, long tokens, float* out) {
  float* x = Scratch<0>(tokens * m.inputs);
  for (long k = 0; k < tokens * m.inputs; k++) x[M::Place(k)] = given[k];
  long size = 4 * Ceil(m.rows, 8 * team->size);  // memory is quickest in long runs
  constexpr int kAlone = M::kPerWord > 2 ? 4 : 2;
  team->Run(Ceil(m.rows, size), [&](long task) {
    for (long row = task * size; row < std::min((task + 1) * size, m.rows); row += 4) {
      long t = 0;
      for (; t + 4 <= tokens; t += 4)
        for (int r = 0; r < 4; r += 2) Dots<2, 4>(m, row + r, x + t * m.inputs, out + t * m.rows);
      for (; t + 2 <= tokens; t += 2) Dots<4, 2>(m, row, x + t * m.inputs, out + t * m.rows);
      for (; t < tokens; t++)
        for (int r = 0; r < 4; r += kAlone)
          Dots<kAlone, 1>(m, row + r, x + t * m.inputs, out + t * m.rows);
    }
  }, {(const char*)m.words, m.rows * m.runs * 32});
}

// Tokens lie across the lanes, and a task unpacks its rows once for all of them.
template <class M>
void MultiplyMany(const M& m, const float* given, long tokens, float* out) {
  constexpr long kPanel = 2 * kLanes, kRows = 24;
  long panels = Ceil(tokens, kPanel), stride = m.inputs + 16;  // rows on different cache sets
  float* x = Scratch<0>(panels * kPanel * m.inputs);
  team->Run(panels, [&](long panel) {
    long last = tokens - 1 - panel * kPanel;
    const float* from = given + panel * kPanel * m.inputs;
    for (long k = 0; k < m.inputs; k++) {
      float* to = x + (panel * m.inputs + M::Place(k)) * kPanel;
      for (long t = 0; t < kPanel; t++) to[t] = from[std::min(t, last) * m.inputs + k];
    }
  });
  team->Run(Ceil(m.rows, kRows), [&](long task) {
    long first = task * kRows, rows = std::min(kRows, m.rows - first);
    float* w = Scratch<1>(kRows * stride);
    for (long r = 0; r < kRows; r++) {
      auto* row = reinterpret_cast<Eight(*)[M::kPerWord]>(w + r * stride);
      for (long run = 0; run < m.runs; run++) m.Unpack(first + std::min(r, rows - 1), run, row[run]);
    }
    for (long panel = 0; panel < panels; panel++) {
      Wide tile[kRows][2];
      for (long r = 0; r < rows; r += 6) {
        Wide sums[6][2] = {};
        Outer(sums, w + r * stride, stride, 1, (Wide*)(x + panel * m.inputs * kPanel), m.inputs);
        UNROLLED for (int n = 0; n < 12; n++) tile[r + n / 2][n % 2] = sums[n / 2][n % 2];
      }
      for (long t = 0; t < std::min(kPanel, tokens - panel * kPanel); t++)
        for (long r = 0; r < rows; r++)
          out[(panel * kPanel + t) * m.rows + first + r] = tile[r][t / kLanes][t % kLanes];
    }
  });
}

template <int kBits, class Scale>
void Multiply(Floats x, ffi::AnyBuffer w, ffi::AnyBuffer scales, ffi::AnyBuffer biases, float* out) {
  Matrix<kBits, Scale> m{(const Words*)w.untyped_data(), (const Scale*)scales.untyped_data(),
                         (const Scale*)biases.untyped_data(), w.dimensions()[0],
                         x.dimensions()[1], scales.dimensions()[1]};
  long tokens = x.dimensions()[0];
  (tokens < 2 * kLanes ? MultiplyFew<decltype(m)> : MultiplyMany<decltype(m)>)(m, x.typed_data(),
                                                                              tokens, out);
}

ffi::Error Matmul(Floats x, ffi::AnyBuffer w, ffi::AnyBuffer scales, ffi::AnyBuffer biases,
                  Output out) {
  long bits = 8 * w.size_bytes() / w.dimensions()[0] / x.dimensions()[1];
  bool narrow = ffi::ByteWidth(scales.element_type()) == 2;
  auto* kernel = bits == 32   ? Multiply<32, float>
                 : bits == 16 ? Multiply<16, float>
                 : bits == 8  ? (narrow ? Multiply<8, uint16_t> : Multiply<8, float>)
                              : (narrow ? Multiply<4, uint16_t> : Multiply<4, float>);
  kernel(x, w, scales, biases, out->typed_data());
  return ffi::Error::Success();
}

// 2 to the power of x, for x up to 0, within a rounding error.
INLINE Wide Exp2(Wide x) {
  WideInt tiny = x < -125.0f;
  x = (Wide)((WideInt)x & ~tiny);
  WideInt whole = __builtin_convertvector(x - 0.5f, WideInt);
  Wide f = (x - __builtin_convertvector(whole, Wide)) * float(M_LN2), sum = f * (1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f}) sum = (sum + term) * f;
  return (Wide)(((WideInt)(sum + 1.0f) + (whole << 23)) & ~tiny);
}

INLINE Wide Select(WideInt take, Wide a, Wide b) {
  return (Wide)(((WideInt)a & take) | ((WideInt)b & ~take));
}

constexpr long kPage = 64;
constexpr float kUnseen = -1e30f;

// The online softmax of N vectors of queries, one to a lane, so that it needs no sum across lanes.
// A tile is `dim` rows of output, the peak, the total, each query's place, and `dim` of queries.
template <int R, int N>
void AttendPage(Wide (*tile)[N], long dim, const float* keys, const float* values, long first,
                long live) {
  Wide scores[kPage][N], peak[N], fade[N];
  auto &old_peak = tile[dim], &total = tile[dim + 1], &place = tile[dim + 2];
  for (int n = 0; n < N; n++) peak[n] = old_peak[n];
  for (long key = 0; key < live; key += R) {
    Wide sums[R][N] = {};
    Outer(sums, keys + key * dim, dim, 1, tile[dim + 3], dim);
    UNROLLED for (int i = 0; i < R * N; i++) scores[key + i / N][i % N] = sums[i / N][i % N];
  }
  for (long key = 0; key < live; key++) {
    UNROLLED for (int n = 0; n < N; n++) {
      Wide& score = scores[key][n];
      score = Select(place[n] >= float(first + key), score, Wide{} + 2 * kUnseen);
      peak[n] = Select(score > peak[n], score, peak[n]);
    }
  }
  for (int n = 0; n < N; n++) {
    Wide sum = total[n] * (fade[n] = Exp2(old_peak[n] - peak[n]));
    for (long key = 0; key < live; key++) sum += scores[key][n] = Exp2(scores[key][n] - peak[n]);
    old_peak[n] = peak[n], total[n] = sum;
  }
  for (long d = 0; d < dim; d += R) {
    Wide sums[R][N];
    UNROLLED for (int i = 0; i < R * N; i++) sums[i / N][i % N] = tile[d + i / N][i % N] * fade[i % N];
    Outer(sums, values + d, 1, dim, scores[0], live);
    UNROLLED for (int i = 0; i < R * N; i++) tile[d + i / N][i % N] = sums[i / N][i % N];
  }
}

// A task is some of one KV head's queries against a share of its pages. Shares are then merged.
template <int R, int N, class Stored>
void Attend(Floats q, ffi::AnyBuffer keys, ffi::AnyBuffer values, Integers table, Integers starts,
            Integers lengths, float* out) {
  constexpr long kTile = N * kLanes, kBlock = 4 * kTile;
  auto shape = q.dimensions();
  long tokens = shape[1], heads = shape[2], group = shape[3], dim = shape[4];
  long blocks = Ceil(tokens * group, kBlock), shares = Ceil(24, heads * blocks);
  long block_size = std::min(kBlock, Ceil(tokens * group, kTile) * kTile) * (2 * dim + 3);
  float* state = Scratch<0>(shape[0] * heads * blocks * shares * block_size);
  struct Part {
    long row, head, first, end, start, length, share_pages;
  };
  auto part = [&](long index) {
    long row = index / blocks / heads, first = (blocks - 1 - index % blocks) * kBlock;
    long start = starts.typed_data()[row], length = lengths.typed_data()[row];
    long end = std::min(first + kBlock, (length - start) * group);  // the rest is padding
    length = end > first ? std::min(length, start + Ceil(end, group)) : 0;
    long share_pages = std::max(4l, Ceil(length, kPage * shares));
    return Part{row, index / blocks % heads, first, end, start, length, share_pages};
  };
  auto offset = [&](const Part& p, long query) {
    return (((p.row * tokens + query / group) * heads + p.head) * group + query % group) * dim;
  };
  auto lane = [&](long task, long query) {
    return state + task * block_size + query / kTile * kTile * (2 * dim + 3) + query % kTile;
  };

  team->Run(shape[0] * heads * blocks * shares, [&](long task) {
    Part p = part(task / shares);
    long from = task % shares * p.share_pages, to = std::min(from + p.share_pages, Ceil(p.length, kPage));
    if (from >= to) return;
    std::fill_n(lane(task, 0), block_size, 0.0f);
    float scale = M_LOG2E / std::sqrt(dim);
    for (long query = p.first; query < p.end; query++) {
      float* own = lane(task, query - p.first);
      const float* given = q.typed_data() + offset(p, query);
      own[dim * kTile] = kUnseen, own[(dim + 2) * kTile] = p.start + query / group;
      for (long d = 0; d < dim; d++) own[(dim + 3 + d) * kTile] = given[d] * scale;
    }
    const int32_t* pages = table.typed_data() + p.row * table.dimensions()[1];
    float* page = Scratch<1>(2 * kPage * dim);
    for (long n = from; n < to; n++) {
      long live = std::min(kPage, p.length - n * kPage);  // past that, a page holds any bits
      for (int side = 0; side < 2; side++) {
        auto* pool = (const Stored*)(side ? values : keys).untyped_data() + p.head * dim;
        for (long key = 0; key < live; key++) {
          const Stored* here = pool + (pages[n] * kPage + key) * heads * dim;
          const Stored* next = pool + (pages[std::min(n + 1, to - 1)] * kPage + key) * heads * dim;
          for (long d = 0; d < dim; d += 64 / sizeof(Stored)) __builtin_prefetch(next + d, 0, 2);
          float* widened = page + (side * kPage + key) * dim;
          for (long d = 0; d < dim; d++) widened[d] = Widen(here[d]);
        }
      }
      for (long query = 0; query < p.end - p.first; query += kTile)
        AttendPage<R, N>((Wide(*)[N])lane(task, query), dim, page, page + kPage * dim, n * kPage, live);
    }
  });

  team->Run(shape[0] * heads * blocks, [&](long index) {
    Part p = part(index);
    long used = Ceil(p.length, kPage * p.share_pages);
    for (long query = p.first; query < std::min(p.first + kBlock, tokens * group); query++) {
      float *merged = out + offset(p, query), peak = kUnseen, total = 0;
      std::fill_n(merged, dim, 0.0f);
      if (query >= p.end) continue;
      for (long s = 0; s < used; s++)
        peak = std::max(peak, lane(index * shares + s, query - p.first)[dim * kTile]);
      for (long s = 0; s < used; s++) {
        const float* own = lane(index * shares + s, query - p.first);
        float weight = std::exp2(own[dim * kTile] - peak);
        total += weight * own[(dim + 1) * kTile];
        for (long d = 0; d < dim; d++) merged[d] += weight * own[d * kTile];
      }
      for (long d = 0; d < dim; d++) merged[d] /= total;
    }
  });
}

ffi::Error Attention(Floats q, ffi::AnyBuffer keys, ffi::AnyBuffer values, Integers table,
                     Integers starts, Integers lengths, Output out) {
  bool few = q.dimensions()[1] * q.dimensions()[3] <= kLanes;
  auto* kernel = ffi::ByteWidth(keys.element_type()) == 2
                     ? (few ? Attend<8, 1, uint16_t> : Attend<4, 3, uint16_t>)
                     : (few ? Attend<8, 1, float> : Attend<4, 3, float>);
  kernel(q, keys, values, table, starts, lengths, out->typed_data());
  return ffi::Error::Success();
}

// The gated delta rule, token by token, on the states of the given lanes in place.
ffi::Error DeltaRule(Floats q, Floats k, Floats v, Floats log_decay, Floats beta, Floats,
                     Integers lanes, Output out, Output states) {
  auto shape = q.dimensions();
  long tokens = shape[1], heads = shape[2], keys = shape[3], dim = v.dimensions()[3];
  team->Run(shape[0] * heads, [=](long task) mutable {
    long row = task / heads, head = task % heads, lane = lanes.typed_data()[row];
    float* __restrict update = Scratch<1>(dim);
    for (long t = 0; t < tokens; t++) {
      long at = (row * tokens + t) * heads + head;
      float* __restrict read = out->typed_data() + at * dim;
      std::fill_n(read, dim, 0.0f);
      if (lane >= states->dimensions()[0]) continue;  // a row of padding
      float* __restrict state = states->typed_data() + (lane * heads + head) * keys * dim;
      const float *key = k.typed_data() + at * keys, *query = q.typed_data() + at * keys;
      float decay = std::exp(log_decay.typed_data()[at]), rate = beta.typed_data()[at];
      std::fill_n(update, dim, 0.0f);
      for (long i = 0; i < keys; i++)
        for (long d = 0; d < dim; d++) update[d] += key[i] * state[i * dim + d];
      for (long d = 0; d < dim; d++)
        update[d] = rate * (v.typed_data()[at * dim + d] - decay * update[d]);
      for (long i = 0; i < keys; i++) {
        float write = key[i], weight = query[i];
        for (long d = 0; d < dim; d++)
          read[d] += weight * (state[i * dim + d] = decay * state[i * dim + d] + write * update[d]);
      }
    }
  });
  return ffi::Error::Success();
}

}  // namespace

extern "C" void start_threads(int count) { team = new Team(count); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(twinkv_matmul, Matmul,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(twinkv_attention, Attention,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>().Arg<Integers>().Arg<Integers>()
                                  .Arg<Integers>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(twinkv_delta_rule, DeltaRule,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Integers>()
                                  .Ret<Floats>().Ret<Floats>());
