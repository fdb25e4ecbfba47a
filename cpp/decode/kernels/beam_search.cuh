// Prefix beam search, with a block for each row and the beam in shared memory.
//
// A frame has W + W * V candidates: each hypothesis as it is, and with each class appended. The
// first W, and those of the frame's best class, are ranked first. That gives a score which any
// other must beat. Upper bounds, first for a class and then for each hypothesis with that class,
// rule out nearly all before the model is asked. So the result is that of ranking them all.
#pragma once

#include "decode/kernels/ranking.cuh"
#include "decode/kernels/scorer.cuh"
#include "device/pack.cuh"
#include "device/ptx.cuh"

namespace seqops::decode {

__device__ inline float log_add(float a, float b) {
  const float larger = fmaxf(a, b);
  return larger == -INFINITY ? larger : larger + log1pf(expf(fminf(a, b) - larger));
}

__device__ inline Hash appended(Hash hash, int token) {
  hash.low += mix(hash.high + token + 1);
  hash.high ^= mix(hash.low + 0x9e3779b1u);
  return hash;
}

struct Hypothesis {
  Prefix prefix;
  Scores scores;
  float total;  // of both kinds of alignment
  // From the scorer, once for each new prefix.
  Sentence finished;
  float outlook, best_outlook;
  Prospects prospects;
  int link, added;  // of its last token, and how many it has got in this call

  __device__ Sentence sentence() const {
    return {prefix.context, prefix.hotwords, prefix.node, scores.words};
  }
  // A class is repeated only after a blank.
  __device__ float before(int token) const { return token == prefix.last ? scores.blank : total; }
};

// What a frame makes of a hypothesis that gets no new token. If most of its probability now comes
// from its parent, its last token starts at this frame, and `parent` is that one's slot.
struct Unchanged {
  float blank, label, total;
  int parent;
};

constexpr int kClassesAtOnce = 4 * kThreads, kSlotsAtOnce = 8;

struct Extension {
  int slot, token;
};

struct SearchShared {
  Ranking::Shared ranking;
  Hypothesis beams[2][kMaxBeamWidth];
  Unchanged unchanged[kMaxBeamWidth];
  int classes[kClassesAtOnce];
  Extension extensions[kThreads];
  uint32_t classes_listed, extensions_listed;  // count up, as `ranking.offers` does
};

template <class Element, Words kWords>
class Search {
  struct Frame {
    const Element* logits;
    float largest, log_sum;
    int best_class;

    __device__ float operator[](int c) const { return float(logits[c]) - largest - log_sum; }
  };

 public:
  __device__ Search(const Problem& p, SearchShared& shared)
      : p_(p),
        shared_(shared),
        row_(blockIdx.x),
        slot_(threadIdx.x),
        scorer_(p, row_),
        ranking_(shared.ranking, p.width),
        links_(p.links + row_ * p.frames * p.width) {}

  __device__ void run() {
    load_beam();
    const int frames = std::clamp(p_.frame_counts[row_], 0, p_.frames);
    Frame next = frame_at(0);
    for (int t = 0; t < frames && size_ > 0; ++t) {
      const Frame frame = next;
      next = frame_at(min(t + 1, frames - 1));
      for (int c = threadIdx.x * 8; c < p_.classes; c += kThreads * 8)
        ptx::prefetch_to_l2(next.logits + c);

      Candidate own = 0;
      if (slot_ < size_) own = keep(frame, slot_);
      if (const int from = slot_ - kMaxBeamWidth; from >= 0 && from < size_)
        own = extend(frame, from, std::clamp(frame.best_class, 0, p_.classes - 1));
      ranking_.offer(own);
      offer_other_classes(frame);
      renew_beam(frame, t);
    }
    store_beam();
  }

 private:
  __device__ const Hypothesis* beam() const { return shared_.beams[current_]; }

  __device__ Frame frame_at(int t) const {
    const int64_t at = row_ * p_.frames + t;
    return {static_cast<const Element*>(p_.logits) + at * p_.classes, p_.largest[at],
            p_.log_sum[at], p_.best_class[at]};
  }

  __device__ void score(Hypothesis& h) const {
    h.outlook = scorer_.outlook(h.sentence());
    h.finished = scorer_.finish_word(h.sentence());
    h.best_outlook = scorer_.best_outlook(h.outlook, h.finished);
    h.prospects = scorer_.prospects(h.sentence(), h.finished);
  }

  __device__ void load_beam() {
    Hypothesis h{.total = -INFINITY};
    if (slot_ < p_.width) {
      h.prefix = p_.first_prefixes[row_ * p_.width + slot_];
      h.prefix.last = std::clamp(h.prefix.last, -1, p_.classes - 1);
      h.scores = p_.first_scores[row_ * p_.width + slot_];
      h.total = log_add(h.scores.blank, h.scores.label), h.link = ~slot_;
      score(h);
      shared_.beams[0][slot_] = h;
    }
    if (slot_ == 0) shared_.classes_listed = shared_.extensions_listed = shared_.ranking.offers = 0;
    size_ = __syncthreads_count(h.total > -INFINITY);
  }

  __device__ Candidate keep(const Frame& frame, int slot) const {
    const Hypothesis& h = beam()[slot];
    const int last = h.prefix.last;
    const float blank = h.total + frame[p_.blank], emission = last < 0 ? -INFINITY : frame[last];
    const Hash wanted = h.prefix.parent;
    int parent = -1;
#pragma unroll 4
    for (int other = 0; other < size_; ++other) {
      if (beam()[other].prefix.hash == wanted) parent = other;
    }
    const float repeated = h.scores.label + emission;
    const float inherited = parent < 0 ? -INFINITY : beam()[parent].before(last) + emission;
    const float label = log_add(repeated, inherited), total = log_add(blank, label);
    shared_.unchanged[slot] = {blank, label, total,
                               inherited > log_add(blank, repeated) ? parent : -1};
    return candidate(total + h.outlook, slot);
  }

  __device__ Candidate extend(const Frame& frame, int slot, int token) const {
    const Hypothesis& h = beam()[slot];
    const float label = h.before(token) + frame[token];
    if (token == p_.blank || !ranking_.may_admit(label + h.best_outlook)) return 0;
    const float outlook = scorer_.outlook(scorer_.append(h.sentence(), h.finished, token));
    const Candidate found = candidate(label + outlook, p_.width + slot * p_.classes + token);
    if (!ranking_.admits(found)) return 0;
    // A prefix that is in the beam has taken these alignments in `keep`.
    const Hash hash = appended(h.prefix.hash, token);
    bool is_new = true;
#pragma unroll 4
    for (int other = 0; other < size_; ++other) is_new &= !(beam()[other].prefix.hash == hash);
    return is_new ? found : 0;
  }

  // No extension of a hypothesis scores more than this plus its class's emission.
  __device__ float reach(int slot) const { return beam()[slot].total + beam()[slot].best_outlook; }

  // Waits for the block, and returns how much it has added to `counter`.
  __device__ static uint32_t newly_listed(const uint32_t& counter, uint32_t& seen) {
    __syncthreads();
    const uint32_t count = counter - seen;
    seen += count;
    return count;
  }

  // Lists those classes from `first` on that some hypothesis might take. Returns their count.
  __device__ uint32_t list_classes(const Frame& frame, int first, float best_reach) {
    float emissions[kClassesAtOnce / kThreads];
#pragma unroll
    for (int i = 0; i < kClassesAtOnce / kThreads; ++i) {
      const int c = first + i * kThreads + threadIdx.x;
      const bool is_other = c < p_.classes && c != p_.blank && c != frame.best_class;
      emissions[i] = is_other ? frame[c] : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kClassesAtOnce / kThreads; ++i) {
      if (ranking_.may_admit(best_reach + emissions[i]))
        shared_.classes[atomicAdd(&shared_.classes_listed, 1) - classes_seen_] =
            first + i * kThreads + threadIdx.x;
    }
    return newly_listed(shared_.classes_listed, classes_seen_);
  }

  // A bit for each of the hypotheses from `first` on that might take class `c`.
  __device__ uint32_t takers(const Frame& frame, int first, int c) const {
    const float emission = frame[c];
    const Token token = scorer_.token(c);
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const Hypothesis& h = beam()[min(first + i, size_ - 1)];
      const float outlook =
          kWords == Words::kSpelled ? scorer_.bound(h.prospects, token) : h.best_outlook;
      bits |= uint32_t((first + i < size_) & ranking_.may_admit(h.total + emission + outlook)) << i;
    }
    return bits;
  }

  // Offers the extensions by `count` listed classes, one for each thread at a time. Each such round
  // raises the score to beat, which rules out most of those that found no place in it.
  __device__ void offer_extensions(const Frame& frame, uint32_t count) {
    const uint32_t items = count * ceil_div(size_, kSlotsAtOnce);
    uint32_t item = threadIdx.x, pending = ~0u, wanted;
    do {
      for (; item < items; item += kThreads, pending = ~0u) {
        const int first = item / count * kSlotsAtOnce, c = shared_.classes[item % count];
        pending &= takers(frame, first, c);
        if (!pending) continue;
        uint32_t place = atomicAdd(&shared_.extensions_listed, __popc(pending)) - extensions_seen_;
        for (; pending && place < kThreads; pending &= pending - 1)
          shared_.extensions[place++] = {first + __ffs(pending) - 1, c};
        if (pending) break;
      }
      wanted = newly_listed(shared_.extensions_listed, extensions_seen_);
      Candidate own = 0;
      if (threadIdx.x < wanted) {
        const auto [slot, token] = shared_.extensions[threadIdx.x];
        own = extend(frame, slot, token);
      }
      ranking_.offer(own);
    } while (wanted > kThreads);
  }

  __device__ void offer_other_classes(const Frame& frame) {
    float best_reach = -INFINITY;
#pragma unroll 4
    for (int slot = 0; slot < size_; ++slot) best_reach = fmaxf(best_reach, reach(slot));
    for (int first = 0; first < p_.classes; first += kClassesAtOnce) {
      if (first > 0) __syncthreads();
      if (const uint32_t count = list_classes(frame, first, best_reach))
        offer_extensions(frame, count);
    }
  }

  __device__ void renew_beam(const Frame& frame, int t) {
    if (slot_ < ranking_.size()) {
      const int number = number_of(ranking_[slot_]);
      Hypothesis h;
      int parent;
      if (number < p_.width) {
        const Unchanged& u = shared_.unchanged[number];
        h = beam()[number], parent = u.parent;
        h.scores.blank = u.blank, h.scores.label = u.label, h.total = u.total;
      } else {
        parent = uint32_t(number - p_.width) / p_.classes;
        const int token = number - p_.width - parent * p_.classes;
        const Hypothesis& from = beam()[parent];
        const Sentence s = scorer_.append(from.sentence(), from.finished, token);
        const Hash hash = from.prefix.hash;
        h.prefix = {appended(hash, token), hash, token, s.context, s.hotwords, s.node};
        h.total = from.before(token) + frame[token], h.scores = {-INFINITY, h.total, s.score};
        score(h);
      }
      if (parent >= 0) {
        h.link = t * p_.width + slot_, h.added = beam()[parent].added + 1;
        links_[h.link] = {beam()[parent].link, h.prefix.last};
      }
      shared_.beams[current_ ^ 1][slot_] = h;
    }
    __syncthreads();
    size_ = ranking_.size(), current_ ^= 1;
    ranking_.clear();
  }

  __device__ void store_beam() const {
    const int64_t first = row_ * p_.width;
    for (int slot = 0; slot < p_.width; ++slot) {
      const int64_t line = (first + slot) * p_.frames;
      for (int i = (slot < size_ ? beam()[slot].added : 0) + threadIdx.x; i < p_.frames;
           i += kThreads)
        p_.tokens[line + i] = p_.starts[line + i] = -1;
    }
    if (slot_ >= p_.width) return;
    Hypothesis h{.scores = {-INFINITY, -INFINITY, 0.f}, .link = ~0};
    if (slot_ < size_) h = beam()[slot_];
    const int64_t own = first + slot_;
    p_.prefixes[own] = h.prefix, p_.scores[own] = h.scores;
    p_.final_scores[own] = slot_ < size_ ? h.total + scorer_.final_score(h.finished) : -INFINITY;
    for (int i = h.added - 1; i >= 0; --i) {
      const Link link = links_[h.link];
      p_.tokens[own * p_.frames + i] = link.token;
      p_.starts[own * p_.frames + i] = h.link / p_.width;
      h.link = link.previous;
    }
    p_.origins[own] = ~h.link;
  }

  const Problem& p_;
  SearchShared& shared_;
  const int64_t row_;
  const int slot_;
  const Scorer<kWords> scorer_;
  Ranking ranking_;
  Link* const links_;
  int size_, current_ = 0;
  uint32_t classes_seen_ = 0, extensions_seen_ = 0;
};

template <class Element, Words kWords>
__global__ __launch_bounds__(kThreads,
                             2) void beam_search(const __grid_constant__ Problem problem) {
  __shared__ SearchShared shared;
  Search<Element, kWords>(problem, shared).run();
}

}  // namespace seqops::decode
