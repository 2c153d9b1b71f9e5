// The gated delta rule, token by token:  S = S exp(g);  S += beta (v - S k) k^T;  out = scale S q.
//
// The rows of S are independent, so a block takes kStateRows of one head of one sequence, and keeps them in registers
// from its first token to its last. A team of neighbouring lanes shares two rows. Tokens are staged in shared memory
// in chunks, one by each team, so that conversions, norms and gates are worked out once for the block.
//
// /// kernel
// entry = "jitcache::gated_delta_rule<T, MaxK>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// MaxK = [128, 256]
// ///
#include "include/pack.cuh"
#include "include/reduce.cuh"

namespace jitcache {

constexpr int kStateRows = 32;
constexpr int kTeamRows = 2;
constexpr int kLaneColumns = 32;
constexpr int kTeams = kStateRows / kTeamRows, kLaneVectors = kLaneColumns / 4;

// These two are mirrored in src/jitcache/ops/delta_rule.py.
struct HeadStrides {
  i64 token, head;
};

struct DeltaRuleLayout {
  HeadStrides q, k, v, out;
  i64 g_stride, beta_stride, slot_stride, state_head_stride, state_row_stride, indices_stride;
  int tokens, key_size, heads_per_key;
  int first_slot, slots;
  int token_slots;  // the slots that a sequence has for the state after each token, or 0 if it has one for its last
  int g_is_f32, beta_is_f32, a_log_is_f32, dt_bias_is_f32;
  int normalizes;
  float scale;
};

template <typename T>
__device__ float load_float(const void* array, bool is_f32, i64 index) {
  return is_f32 ? static_cast<const float*>(array)[index] : to_float(static_cast<const T*>(array)[index]);
}

// A token's scalars. The norms of k and q are applied to the sums that they enter, and not to each element.
struct alignas(16) Gates {
  float decay, beta, k_factor, q_factor;
};

// One lane's columns of its team's rows. Its vector i is the row's vector i * Lanes + lane.
template <int Lanes>
struct StateRows {
  float4 at[kTeamRows][kLaneVectors] = {};

  // Calls visit(vector, offset) for each vector that is within the key size.
  template <typename Visit>
  __device__ void each_vector(const DeltaRuleLayout& layout, Visit visit) {
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) {
#pragma unroll
      for (int row = 0; row < kTeamRows; ++row) {
        if (4 * i * Lanes < layout.key_size) visit(at[row][i], row * layout.state_row_stride + 4 * i * Lanes);
      }
    }
  }

  // `x` starts at this lane's first vector, here and below.
  __device__ float dot(int row, const float4* x) const {
    float even = 0, odd = 0;
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) {
      const float4 s = at[row][i], own = x[i * Lanes];
      even = fmaf(s.z, own.z, fmaf(s.x, own.x, even));
      odd = fmaf(s.w, own.w, fmaf(s.y, own.y, odd));
    }
    return warp_sum(even + odd, Lanes);
  }

  __device__ void update(int row, float decay, float delta, const float4* x) {
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) {
      const float4 s = at[row][i], own = x[i * Lanes];
      at[row][i] = {fmaf(delta, own.x, decay * s.x), fmaf(delta, own.y, decay * s.y), fmaf(delta, own.z, decay * s.z),
                    fmaf(delta, own.w, decay * s.w)};
    }
  }
};

// Converts a lane's columns of q or k, with zeros past the key size, and returns the factor that normalises the whole.
template <int Lanes, typename T>
__device__ float stage(float4* to, const T* from, const DeltaRuleLayout& layout) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kLaneVectors; ++i) {
    const auto at = [&](int j) { return to_float(4 * i * Lanes < layout.key_size ? from[4 * i * Lanes + j] : T{}); };
    const float4 x = to[i * Lanes] = {at(0), at(1), at(2), at(3)};
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
  }
  const float inverse_norm = rsqrtf(warp_sum(squares, Lanes) + 1e-6f);
  return layout.normalizes ? inverse_norm : 1;
}

// The grid is (sequences, value heads, V / kStateRows).
template <typename T, int MaxK, int Lanes = MaxK / kLaneColumns>
__global__ void __launch_bounds__(kTeams* Lanes)
    gated_delta_rule(T* __restrict__ out, float* state, const T* __restrict__ q, const T* __restrict__ k,
                     const T* __restrict__ v, const void* __restrict__ g, const void* __restrict__ beta,
                     const void* __restrict__ a_log, const void* __restrict__ dt_bias,
                     const int* __restrict__ cu_seqlens, const int* __restrict__ indices,
                     const int* __restrict__ accepted, DeltaRuleLayout layout) {
  const int sequence = blockIdx.x, head = blockIdx.y, first_row = blockIdx.z * kStateRows;
  const int team = threadIdx.x / Lanes, lane = threadIdx.x % Lanes;
  const int first = cu_seqlens[sequence], end = min(cu_seqlens[sequence + 1], layout.tokens);
  if (first >= end) return;

  // This lane's first element in one of the sequence's slots, or null if that slot is skipped.
  const auto state_in = [&](int index) -> float* {
    const int slot = indices ? indices[sequence * layout.indices_stride + index] : sequence;
    if (slot < layout.first_slot || slot >= layout.slots) return nullptr;
    const int row = first_row + team * kTeamRows;
    return state + slot * layout.slot_stride + head * layout.state_head_stride + row * layout.state_row_stride +
           4 * lane;
  };
  const float* initial = state_in(accepted ? max(min(accepted[sequence], layout.token_slots) - 1, 0) : 0);
  if (!initial) return;
  StateRows<Lanes> rows;
  rows.each_vector(layout, [&](float4& own, i64 at) { own = *reinterpret_cast<const float4*>(initial + at); });

  constexpr int kPitch = MaxK / 4 + Lanes % 8;  // so that the teams which store together fall in different banks
  __shared__ float4 keys[kTeams][kPitch], queries[kTeams][kPitch];
  __shared__ float values[kTeams][kStateRows + Lanes];
  __shared__ Gates gates[kTeams];

  const int key_head = head / layout.heads_per_key, chunk = layout.token_slots ? 1 : kTeams;
#pragma unroll 1
  for (int start = first; start < end; start += chunk) {
    const int count = min(end - start, chunk);
    if (threadIdx.x / kWarp * (kWarp / Lanes) < count) {  // whole warps, for the shuffles
      const i64 token = start + min(team, count - 1);
      Gates own = {load_float<T>(g, layout.g_is_f32, token * layout.g_stride + head),
                   load_float<T>(beta, layout.beta_is_f32, token * layout.beta_stride + head)};
      const T* own_values = v + token * layout.v.token + head * layout.v.head + first_row + lane;
#pragma unroll
      for (int row = 0; row < kStateRows; row += Lanes) values[team][row + lane] = to_float(own_values[row]);
      const auto at = [&](HeadStrides strides) { return token * strides.token + key_head * strides.head + 4 * lane; };
      own.k_factor = stage<Lanes>(keys[team] + lane, k + at(layout.k), layout);
      own.q_factor = stage<Lanes>(queries[team] + lane, q + at(layout.q), layout) * layout.scale;
      if (a_log) {
        const float x = own.decay + load_float<T>(dt_bias, layout.dt_bias_is_f32, head);
        const float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
        own.decay = -expf(load_float<T>(a_log, layout.a_log_is_f32, head)) * softplus;
        own.beta = __fdividef(1, 1 + expf(-own.beta));
      }
      own.decay = expf(own.decay);
      if (lane == 0) gates[team] = own;
    }
    __syncthreads();

    T* to = out + start * layout.out.token + head * layout.out.head + first_row + team * kTeamRows + lane;
#pragma unroll 1
    for (int token = 0; token < count; ++token, to += layout.out.token) {
      const Gates own = gates[token];
      float results[kTeamRows];
#pragma unroll
      for (int row = 0; row < kTeamRows; ++row) {
        const float recalled = own.decay * own.k_factor * rows.dot(row, keys[token] + lane);
        const float delta = own.beta * own.k_factor * (values[token][team * kTeamRows + row] - recalled);
        rows.update(row, own.decay, delta, keys[token] + lane);
        results[row] = rows.dot(row, queries[token] + lane);
      }
      if (lane < kTeamRows) *to = from_float<T>(own.q_factor * (lane ? results[1] : results[0]));
    }
    __syncthreads();

    const int index = layout.token_slots ? start - first : 0;
    if (layout.token_slots ? index >= layout.token_slots : start + count < end) continue;
    if (float* kept = state_in(index))
      rows.each_vector(layout, [&](float4& own, i64 at) { *reinterpret_cast<float4*>(kept + at) = own; });
  }
}

}  // namespace jitcache
