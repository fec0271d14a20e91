// Copies particles in the widest words that their size and addresses allow.
#pragma once

#include "cuda/index.h"
#include "cuda/launch.cuh"

namespace prl::gpu {

// As many leaves as travel with one launch.
struct Leaves {
  static constexpr int kCapacity = 16;
  struct Entry {
    const void* source;
    void* target;
    Divisor words;  // of one particle
    int word_bytes;
  };

  Entry entries[kCapacity] = {};
  int size = 0;
  Index most_words = 0;

  Leaves(const Leaf* begin, const Leaf* end) {
    for (const Leaf* leaf = begin; leaf != end && size < kCapacity; ++leaf) {
      const std::uintptr_t bits =
          std::uintptr_t(leaf->source) | std::uintptr_t(leaf->target) | leaf->bytes | 16;
      const int word_bytes = int(bits & (~bits + 1));
      const Index words = leaf->bytes / word_bytes;
      entries[size++] = {leaf->source, leaf->target, Divisor(words), word_bytes};
      most_words = greater(most_words, words);
    }
  }
};

// How many loads a thread has in flight.
constexpr int kCopies = 4;

// Fills the slots [first_slot, first_slot + slots), counted across rows, from the particles source(slot -
// first_slot), counted likewise. Groups of `Threads` take turns; this thread is `rank` of group `part`.
template <int Threads, class Word, class Source>
PRL_DEVICE void copy_words(const Leaves::Entry& leaf, Index first_slot, Index slots, int rank, Index part,
                           Index parts, Source source) {
  const Word* from = static_cast<const Word*>(leaf.source);
  Word* to = static_cast<Word*>(leaf.target) + first_slot * leaf.words.value;
  const Index size = slots * leaf.words.value;
  for (Index first = part * kCopies * Threads + rank; first < size; first += parts * kCopies * Threads) {
    Index offsets[kCopies];
    Word words[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const Index word = lesser(first + i * Threads, size - 1), slot = leaf.words.divide(word);
      offsets[i] = word + (source(slot) - slot) * leaf.words.value;
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) words[i] = from[offsets[i]];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (first + i * Threads < size) to[first + i * Threads] = words[i];
    }
  }
}

template <int Threads, class... Arguments>
PRL_DEVICE void copy_leaves(const Leaves& leaves, Arguments... arguments) {
  for (int i = 0; i < leaves.size; ++i) {
    const Leaves::Entry& leaf = leaves.entries[i];
    switch (leaf.word_bytes) {
      case 16:
        copy_words<Threads, uint4>(leaf, arguments...);
        break;
      case 8:
        copy_words<Threads, std::uint64_t>(leaf, arguments...);
        break;
      case 4:
        copy_words<Threads, std::uint32_t>(leaf, arguments...);
        break;
      case 2:
        copy_words<Threads, std::uint16_t>(leaf, arguments...);
        break;
      default:
        copy_words<Threads, std::uint8_t>(leaf, arguments...);
    }
  }
}

}  // namespace prl::gpu
