// Viterbi alignment: a walk that records where each state came from, and a trace back through those
// choices. State 2j is pair j's blank and 2j + 1 its label. On a tie the later state wins.
#include "ctc/kernels/lattice.cuh"

namespace seqops::ctc {
namespace {

// A pair's choice holds how many states back its blank (bit 0) and its label (bits 1-2) came from.
struct BestPath {
  using Value = float;
  __device__ static Value zero() { return -INFINITY; }
  __device__ static Value one() { return 0.f; }
  __device__ static Value tidy(Value value) { return value; }

  const Problem& p;
  uint8_t* choices;
  int32_t* path;
  float* log_probability;
  bool records;
  uint8_t* record;

  // NaN wins, so that it reaches the result.
  __device__ static bool beats(float a, float b) { return a > b || isnan(a); }

  __device__ void begin(int64_t row, int, int, int j, int, bool) {
    records = j <= p.labels, record = choices + row * p.frames * (p.labels + 1) + j;
  }

  __device__ void step(Value& blank, Value& label, Value before, bool may_skip,
                       float blank_emission, float label_emission) {
    int back = 0;
    if (beats(blank, label)) label = blank, back = 1;
    if (may_skip && beats(before, label)) label = before, back = 2;
    const bool left_label = beats(before, blank);
    blank = (left_label ? before : blank) + blank_emission;
    label += label_emission;
    if (records) *record = left_label | back << 1;
    record += p.labels + 1;
  }

  // Leaves the last state at the start of the row's path, for the trace to pick up.
  __device__ void finish(int64_t row, Value blank, Value label) const {
    const bool on_label = beats(label, blank);
    log_probability[row] = on_label ? label : blank;
    path[row * p.frames] = 2 * p.labels_of(row) - on_label;
  }
};

template <bool kStrips>
__global__ __launch_bounds__(kStripPairs) void best_lattice(const __grid_constant__ Problem p,
                                                            uint8_t* choices, int32_t* path,
                                                            float* log_probability) {
  walk_lattice<kStrips>(p, blockIdx.x, false, BestPath{p, choices, path, log_probability});
}

// A warp per row. In 32 frames a path goes back by at most 31 pairs before its last choice, so one
// round of loads brings all the choices that it can meet.
__global__ __launch_bounds__(32) void trace_back(const Problem p, const uint8_t* choices,
                                                 int32_t* path, const float* log_probability) {
  __shared__ uint8_t window[32][32];
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x;
  const int frames = log_probability[row] > -INFINITY ? p.frames_of(row) : 0;
  path += row * p.frames, choices += row * p.frames * (p.labels + 1);
  int state = path[0];
  __syncwarp();
  for (int t = frames + lane; t < p.frames; t += 32) path[t] = p.blank;
  for (int last = frames - 1; last >= 0; last -= 32) {
    const int top = state / 2;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      window[i][lane] =
          i <= last && lane <= top ? choices[int64_t(last - i) * (p.labels + 1) + top - lane] : 0;
    }
    __syncwarp();
    int own = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (i == lane) own = state;
      const int choice = window[i][top - state / 2];
      state = max(state - (state & 1 ? choice >> 1 : choice & 1), 0);
    }
    if (lane <= last) path[last - lane] = own & 1 ? p.label(row, own / 2) : p.blank;
    __syncwarp();
  }
}

}  // namespace

void best_path(const Problem& p, uint8_t* choices, int32_t* path, float* log_probability,
               cudaStream_t stream) {
  launch(p.labels < kStripPairs ? best_lattice<false> : best_lattice<true>,
         {grid_size(p.rows), dim3(lattice_threads(p))}, stream, p, choices, path, log_probability);
  launch(trace_back, {grid_size(p.rows), 32}, stream, p, choices, path, log_probability);
}

}  // namespace seqops::ctc
