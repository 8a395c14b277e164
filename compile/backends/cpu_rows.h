// A few rows times a stored matrix, at the memory's pace, and the attention of a single token.
// cpu_rows.py has Inductor compile this into a block's library.
// GCC's vector types make it portable. A lane takes a 32-bit word of weights, so the inputs are first dealt into one
// plane for each of a word's weights. An integer code is masked and not shifted, and its input is scaled down to match.

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <vector>

#pragma GCC push_options
#pragma GCC optimize("O3,fp-contract=fast")
#define ALWAYS static inline __attribute__((always_inline))

namespace rows {

typedef float Floats __attribute__((vector_size(32), aligned(4)));
typedef int32_t Words __attribute__((vector_size(32), aligned(4)));
enum Kind { BF16, INT8, FP8, INT4 };
constexpr int64_t LANES = 8, FP8_BLOCK = 128, ZERO_MASK = 511, AHEAD = 64;

ALWAYS Floats floats(Words words) { return __builtin_convertvector(words, Floats); }
ALWAYS float total(Floats v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }
ALWAYS float from_bits(int32_t bits) { return ((Floats)(Words{} + bits))[0]; }
ALWAYS Words read(const Words* at) {
  __builtin_prefetch(at + AHEAD);  // The hardware's own stops at each page's end.
  return *at;
}

static float bf16(const Words* row, const Floats* x, int64_t inputs) {
  Floats a{}, b{}, c{}, d{};
  for (int64_t n = 0; n < inputs / 16; n += 2) {
    Words first = read(row + n), second = row[n + 1];
    a += (Floats)(first << 16) * x[2 * n], b += (Floats)(first & -65536) * x[2 * n + 1];
    c += (Floats)(second << 16) * x[2 * n + 2], d += (Floats)(second & -65536) * x[2 * n + 3];
  }
  return total((a + b) + (c + d));
}

static float int8(const Words* row, const int32_t* scales, const Floats* x, const float* sums, int64_t groups, int64_t group) {
  Floats sum{};
  float zeros = 0;
  for (int64_t g = 0; g < groups; g++) {
    Floats a{}, b{};
    for (int64_t n = 0; n < group / 32; n++, x += 4) {
      Words low = read(row++), high = low >> 16;
      a += floats(low & 0xFF) * x[0] + floats(low & 0xFF00) * x[1];
      b += floats(high & 0xFF) * x[2] + floats(high & 0xFF00) * x[3];
    }
    float scale = from_bits(scales[g] & ~ZERO_MASK);
    sum += (a + b) * scale, zeros += (scales[g] & ZERO_MASK) * sums[g] * scale;
  }
  return total(sum) - zeros;
}

// The code in each word's top byte. It never forms a subnormal float, which is a hundred times slower on some CPUs.
ALWAYS Floats e4m3(Words words) {
  Floats normal = (Floats)((words >> 4 & 0x07F00000) + (120 << 23)), small = 2 * normal - 1.0f / 64;
  return (Floats)((Words)(small < normal ? small : normal) | (words & INT32_MIN));
}

static float fp8(const Words* row, const float* scales, const Floats* x, int64_t groups) {
  Floats sum{};
  for (int64_t g = 0; g < groups; g++) {
    Floats a{}, b{};
    for (int64_t n = 0; n < FP8_BLOCK / 32; n++, x += 4) {
      Words words = read(row++);
      a += e4m3(words << 24) * x[0], b += e4m3(words << 16) * x[1];
      a += e4m3(words << 8) * x[2], b += e4m3(words) * x[3];
    }
    sum += (a + b) * scales[g];
  }
  return total(sum);
}

// 32 outputs in PyTorch's layout for AVX2: four words for each input, whose byte n holds outputs n and n + 16.
// A scale's word is two BF16: the scale, and then the offset.
static void int4(const Words* block, const int32_t* scales, const Floats* x, const float* sums, float* y,
                 int64_t outputs, int64_t groups, int64_t group) {
  Floats results[4]{};
  for (int64_t g = 0; g < groups; g++) {
    Floats parts[8]{};
    for (int64_t n = 0; n < group / 2; n++, x++) {
      Words low = read(block++), high = low >> 16;
#pragma GCC unroll 8
      for (int code = 0; code < 8; code++) parts[code] += floats((code < 4 ? low : high) & 15 << code % 4 * 4) * *x;
    }
    Floats products[4];
#pragma GCC unroll 32
    for (int n = 0; n < 32; n++) {
      int word = n % 16 / 4, code = n % 4 * 2 + n / 16;
      products[n / 8][n % 8] = (parts[code][word] + parts[code][word + 4]) * (1.0f / (1 << code % 4 * 4));
    }
    for (int n = 0; n < 4; n++) {
      Words pairs = ((const Words*)(scales + g * outputs))[n];
      results[n] += (products[n] - 8 * sums[g]) * (Floats)(pairs << 16) + sums[g] * (Floats)(pairs & -65536);
    }
  }
  for (int n = 0; n < 4; n++) ((Floats*)y)[n] = results[n];
}

// A weight is read from memory once, and then from the cache for each further row of x.
static void multiply(Kind kind, const float* x, const Words* weights, const int32_t* scales, float* y, int64_t count,
                     int64_t outputs, int64_t inputs, int64_t group) {
  const int64_t groups = inputs / group, planes = kind == BF16 ? 2 : 4, row = inputs / planes / LANES;
  const int64_t spread = kind == INT4 ? 4 : 1, all = count * inputs;
  std::vector<float> dealt(all * spread), sums(count * groups);
  for (int64_t g = 0; g < count * groups; g++) {
    for (int64_t n = 0; n < group; n++) sums[g] += x[g * group + n];
  }
  for (int64_t n = 0; kind == INT4 && n < 4 * all; n++) dealt[n] = x[n / 4];
  for (int64_t first = 0; kind != INT4 && first < all; first += planes * LANES) {
    for (int64_t plane = 0; plane < planes; plane++) {
      float gain = kind == INT8 && plane % 2 ? 1.0f / 256 : 1;
      for (int64_t n = 0; n < LANES; n++) dealt[first + plane * LANES + n] = x[first + n * planes + plane] * gain;
    }
  }
#pragma omp parallel for
  for (int64_t n = 0; n < (kind == INT4 ? outputs / 32 : outputs); n++) {
    for (int64_t r = 0; r < count; r++) {
      const Floats* in = (const Floats*)&dealt[r * inputs * spread];
      float *out = y + r * outputs, *own = &sums[r * groups];
      if (kind == BF16) out[n] = bf16(weights + n * row, in, inputs);
      if (kind == INT8) out[n] = int8(weights + n * row, scales + n * groups, in, own, groups, group);
      if (kind == FP8) out[n] = fp8(weights + n * row, (const float*)scales + n / FP8_BLOCK * groups, in, groups);
      if (kind == INT4) int4(weights + n * inputs / 2, scales + 32 * n, in, own, out + 32 * n, outputs, groups, group);
    }
  }
}

typedef uint16_t Halves __attribute__((vector_size(16), aligned(2)));
ALWAYS Floats eight(const float* at) { return *(const Floats*)at; }
ALWAYS Floats eight(const uint16_t* at) { return (Floats)(__builtin_convertvector(*(const Halves*)at, Words) << 16); }

// `entry` is the token's keys and values, as a place of the cache holds them: [2, KV heads, width].
template <class Stored>
static void attend(const float* q, const Stored* entry, Stored* cache, const int32_t* sequence, float* out, int64_t heads,
                   int64_t kv_heads, int64_t width) {
  const int64_t length = sequence[LENGTH], size = 2 * kv_heads * width;
  auto place = [&](int64_t n) { return cache + (int64_t{sequence[PAGES + n / PAGE]} * PAGE + n % PAGE) * size; };
  std::fill_n(out, heads * width, 0.0f);
  if (length < 1) return;
  std::copy_n(entry, size, place(length - 1));
#pragma omp parallel
  {
    // A thread takes its heads together, so that it reads the cache once, and in runs.
    const int64_t first = heads * omp_get_thread_num() / omp_get_num_threads(), shared = heads / kv_heads;
    const int64_t count = heads * (omp_get_thread_num() + 1) / omp_get_num_threads() - first;
    std::vector<float> scores(count * length);
    std::vector<int64_t> starts(count);
    for (int64_t h = 0; h < count; h++) starts[h] = (first + h) / shared * width;
    for (int64_t n = 0; n < length; n++) {
      const Stored* keys = place(n);
      for (int64_t h = 0; h < count; h++) {
        Floats sum{};
        for (int64_t d = 0; d < width; d += LANES) sum += eight(q + (first + h) * width + d) * eight(keys + starts[h] + d);
        scores[h * length + n] = total(sum);
      }
    }
    for (int64_t h = 0; h < count; h++) {
      float *own = &scores[h * length], peak = *std::max_element(own, own + length), gain = 1 / sqrtf(width), sum = 0;
      for (int64_t n = 0; n < length; n++) sum += own[n] = expf(std::max((own[n] - peak) * gain, -60.0f));
      for (int64_t n = 0; n < length; n++) own[n] /= sum;
    }
    for (int64_t n = 0; n < length; n++) {
      const Stored* values = place(n) + size / 2;
      for (int64_t h = 0; h < count; h++) {
        const float weight = scores[h * length + n];
        for (int64_t d = 0; d < width; d += LANES) {
          *(Floats*)(out + (first + h) * width + d) += weight * eight(values + starts[h] + d);
        }
      }
    }
  }
}

// The tensors' addresses, and last that of a new vector of floats.
template <size_t COUNT>
static bool open(const AtenTensorHandle (&tensors)[COUNT], int64_t size, AtenTensorHandle* out, void** data) {
  const int64_t stride = 1;
  for (AtenTensorHandle tensor : tensors) {
    if (aoti_torch_get_data_ptr(tensor, data++)) return false;
  }
  return !aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, out) &&
         !aoti_torch_get_data_ptr(*out, data);
}

}  // namespace rows

#undef ALWAYS
#pragma GCC pop_options

extern "C" AOTITorchError aoti_torch_cpu_multiply_rows(AtenTensorHandle x, AtenTensorHandle weights, AtenTensorHandle scales,
                                                      int64_t kind, int64_t group, AtenTensorHandle* y) {
  void* data[4];
  int64_t count, outputs, inputs;
  if (aoti_torch_get_size(weights, 0, &outputs) || aoti_torch_get_size(x, 0, &count) ||
      aoti_torch_get_size(x, 1, &inputs) || !rows::open({x, weights, scales}, count * outputs, y, data)) {
    return AOTI_TORCH_FAILURE;
  }
  rows::multiply((rows::Kind)kind, (float*)data[0], (rows::Words*)data[1], (int32_t*)data[2], (float*)data[3], count,
                 outputs, inputs, group);
  return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_attend_row(AtenTensorHandle q, AtenTensorHandle entry, AtenTensorHandle cache,
                                                    AtenTensorHandle sequence, AtenTensorHandle* out) {
  void* data[5];
  int64_t heads, kv_heads, width;
  int32_t type;
  if (aoti_torch_get_size(q, 0, &heads) || aoti_torch_get_size(cache, 2, &kv_heads) || aoti_torch_get_size(q, 1, &width) ||
      aoti_torch_get_dtype(cache, &type) || !rows::open({q, entry, cache, sequence}, heads * width, out, data)) {
    return AOTI_TORCH_FAILURE;
  }
  auto attend = [&](auto* stored) {
    rows::attend((float*)data[0], stored, (decltype(stored))data[2], (int32_t*)data[3], (float*)data[4], heads, kv_heads, width);
  };
  type == aoti_torch_dtype_float32() ? attend((float*)data[1]) : attend((uint16_t*)data[1]);
  return AOTI_TORCH_SUCCESS;
}
