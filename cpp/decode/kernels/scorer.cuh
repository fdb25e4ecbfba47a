// Walks a language model's tables. Every index is clamped and every loop ends, whatever they hold.
#pragma once

#include "decode/kernels/arguments.h"

namespace seqops::decode {

// The finaliser of MurmurHash3.
__device__ inline uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The finished words' states and score, and the spelling of the unfinished one.
struct Sentence {
  int context, hotwords, node;
  float score;
};

// Bounds on a sentence's outlook after one more token, which spare most look-ups in the trie.
struct alignas(16) Prospects {
  float after_boundary, at_root;  // each lacks the outlook of the token's first node
  float in_trie, off_trie;
  ClassFilter followers;
};

// What those bounds need to know of a token.
struct Token {
  int index, kind;
  float first_outlook;
};

template <Words kWords>
class Scorer {
 public:
  __device__ Scorer(const Problem& p, int64_t row) : model_(p.model) {
    if constexpr (kWords != Words::kNone) {
      const int64_t instance = row / p.instance_rows;
      model_.arcs += instance * model_.slots, model_.backoffs += instance * model_.states;
      model_.nodes += instance * model_.node_count, model_.classes += instance * p.classes;
      header_ = model_.header[instance];
      weight_ = model_.weights[row], word_bonus_ = model_.word_bonuses[row];
    }
  }

  // The score by which the beam is ranked. It has an estimate for the unfinished word.
  __device__ float outlook(const Sentence& s) const {
    if (kWords != Words::kSpelled || s.node == kRoot) return s.score;
    const Node node = node_at(s.node);
    if (s.node == kUnknown && node.word < 0) return -INFINITY;
    return s.score + (weight_ * node.log_probability + node.bonus + word_bonus_);
  }

  // No token leads to a better outlook. `finished` is that of the same sentence.
  __device__ float best_outlook(float outlook, const Sentence& finished) const {
    if constexpr (kWords == Words::kNone) return outlook;
    const float next_word = fmaxf(word_bonus_, 0.f) + weight_ * header_.most_log_probability;
    return fmaxf(outlook, finished.score + next_word) + header_.most_bonus;
  }

  __device__ Prospects prospects(const Sentence& s, const Sentence& finished) const {
    if constexpr (kWords != Words::kSpelled) return {};
    if (s.node == kRoot) return {s.score, s.score, -INFINITY, -INFINITY};
    return {finished.score, -INFINITY, outlook(s) + header_.most_bonus,
            outlook({.node = kUnknown, .score = s.score}), node_at(s.node).followers};
  }

  __device__ Token token(int index) const {
    if constexpr (kWords != Words::kSpelled) return {};
    const Class c = model_.classes[index];
    return {index, c.kind, outlook({.node = c.first_node})};
  }

  __device__ static float bound(const Prospects& p, const Token& token) {
    const bool may_follow = p.followers.holds(token.index) || !(token.kind & kHasText);
    const float inside =
        fmaxf(p.at_root + token.first_outlook, may_follow ? p.in_trie : p.off_trie);
    return token.kind & kStartsWord ? p.after_boundary + token.first_outlook : inside;
  }

  __device__ Sentence finish_word(Sentence s) const {
    if (kWords == Words::kNone || s.node == kRoot) return s;
    const Node node = node_at(s.node);
    if (node.word < 0) return {s.context, s.hotwords, kRoot, -INFINITY};
    const float log_probability = follow(s.context, node.word);
    const float bonus =
        s.hotwords != kNoHotword || node.hotword ? follow(s.hotwords, node.hotword) : 0.f;
    return {s.context, s.hotwords, kRoot,
            s.score + (weight_ * log_probability + bonus + word_bonus_)};
  }

  __device__ Sentence append(const Sentence& before, const Sentence& finished, int token) const {
    if constexpr (kWords == Words::kNone) return before;
    const Class c = model_.classes[token];
    Sentence s = c.kind & kStartsWord ? finished : before;
    if (s.node == kRoot) {
      s.node = c.first_node;
    } else if (c.kind & kHasText) {
      const Arc arc = s.node == kUnknown ? Arc{0, -1} : find(~s.node, token);
      s.node = arc.label < 0 ? kUnknown : arc.target;
    }
    return kWords == Words::kTokens ? finish_word(s) : s;
  }

  __device__ float final_score(Sentence finished) const {
    if constexpr (kWords == Words::kNone) return finished.score;
    return finished.score +
           (weight_ * follow(finished.context, header_.end_word) + follow(finished.hotwords, 0));
  }

 private:
  static constexpr int kProbesAtOnce = 4;

  __device__ Node node_at(int index) const {
    return model_.nodes[std::clamp(index, 0, model_.node_count - 1)];
  }

  // A warp waits for its longest probe, so several slots are asked for at once.
  __device__ Arc find(int source, int label) const {
    const uint32_t home = mix(uint32_t(source) * 0x9e3779b1u + label) % uint32_t(header_.buckets);
    for (uint32_t slot = home, end = model_.slots; slot < end; slot += kProbesAtOnce) {
      Arc found{0, -1};
      bool ends = false;
#pragma unroll
      for (int i = kProbesAtOnce - 1; i >= 0; --i) {
        const Arc arc = model_.arcs[min(slot + i, end - 1)];
        if ((arc.label < 0) | ((arc.source == source) & (arc.label == label)))
          found = arc, ends = true;
      }
      if (ends) return found;
    }
    return {0, -1};
  }

  // Backs off until `state` has an arc for `label`, and takes that. Returns the values on the way.
  __device__ float follow(int& state, int label) const {
    float sum = 0.f;
    for (state = std::clamp(state, 0, model_.states - 1);;) {
      const Backoff backoff = model_.backoffs[state];  // asked for now, so both loads overlap
      const Arc arc = find(state, label);
      if (arc.label >= 0) return state = arc.target, sum + arc.value;
      if (state <= kNoHotword) return sum;
      sum += backoff.value, state = std::clamp(backoff.state, 0, state - 1);
    }
  }

  Model model_;
  Header header_;
  float weight_, word_bonus_;
};

}  // namespace seqops::decode
