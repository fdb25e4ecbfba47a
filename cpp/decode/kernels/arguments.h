// The arguments of the beam search. jax_seqops/_decode/ builds the model's tables, and its
// reference.py defines the search.
//
// B rows (of all instances), T frames, V classes, and a beam of W hypotheses.
#pragma once

#include "device/common.h"

namespace seqops::decode {

constexpr int kMaxBeamWidth = 128, kThreads = 2 * kMaxBeamWidth;

// Whether there is a model, and whether its words are spelled by several tokens or are one each.
enum class Words { kNone, kSpelled, kTokens };

// One slot of a hash table with linear probing. An empty one has a negative label.
struct alignas(16) Arc {
  int32_t source, label, target;
  float value;
};

struct alignas(8) Backoff {
  int32_t state;
  float value;
};

// A set of classes, which also holds all that are equal to one of them modulo 128.
struct ClassFilter {
  uint32_t bits[4];
  constexpr bool holds(uint32_t c) const { return bits[c / 32 % 4] >> c % 32 & 1; }
};

// A node of the trie of spellings.
struct alignas(16) Node {
  int32_t word, hotword;  // what ends here: a negative word cannot, and hotword 0 is any other word
  float log_probability, bonus;  // the look-ahead: the best that a word from here on can have
  ClassFilter followers;         // the classes that have an arc from here
};

struct alignas(8) Class {
  int32_t kind, first_node;  // where it leads from the root
};

struct Header {
  int32_t buckets, start_state, end_word;
  float most_log_probability, most_bonus;  // that one token can add
};

constexpr int kEmptyContext = 0, kNoHotword = 1;  // the states that cannot back off
constexpr int kRoot = 0, kUnknown = 1;            // nodes
constexpr int kStartsWord = 1, kHasText = 2;      // the bits of a class's kind

// Each instance has its own copy of the tables.
struct Model {
  const Header* header;
  const Arc* arcs;
  const Backoff* backoffs;
  const Node* nodes;
  const Class* classes;  // [V]
  int slots, states, node_count;
  const float *weights, *word_bonuses;  // [B]
};

struct Hash {
  uint32_t low, high;
  constexpr bool operator==(const Hash& other) const {
    return low == other.low && high == other.high;
  }
};

// A sequence of classes, and where it has brought the model. The parent lacks its last class.
struct Prefix {
  Hash hash, parent;
  int32_t last, context, hotwords, node;
};

// The log-probabilities of a prefix's alignments that end in a blank, and in its last class; and
// the model's score for its finished words.
struct Scores {
  float blank, label, words;
};

// A token, and the link of the one before it. A negative link `~slot` leads into the first beam.
struct Link {
  int32_t previous, token;
};

struct Problem {
  Format format;
  Words words;
  int64_t rows, instance_rows;
  int frames, classes, blank, width;

  const void* logits;              // [B, T, V]
  const int32_t* frame_counts;     // [B]
  const float *largest, *log_sum;  // [B, T]: the log-softmax subtracts both
  const int32_t* best_class;       // [B, T]
  const Prefix* first_prefixes;    // [B, W], best first
  const Scores* first_scores;      // [B, W]
  Model model;

  Link* links;               // [B, T, W], scratch space
  Prefix* prefixes;          // [B, W]
  Scores* scores;            // [B, W]
  float* final_scores;       // [B, W]: were the sentence to end here
  int32_t* origins;          // [B, W]: the slot of the first beam that a hypothesis continues
  int32_t *tokens, *starts;  // [B, W, T]: what it adds to that, and at which frames, then -1
};

}  // namespace seqops::decode
