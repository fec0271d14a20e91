// Memory for scratch arrays.
//
// The C library hands large freed arrays back to the system, so a loop that calls an op pays for fresh pages
// every time, which costs several times the op itself. Large blocks here start on a huge page, and a bounded
// number of freed ones is kept for the next call.
#pragma once

#include <optional>

#include "common/portable.h"

namespace prl {

// Asks the system to back an array with huge pages where it can, which makes fresh memory much cheaper.
void prefer_huge_pages(char* data, Index bytes);

// Uninitialised memory.
class Block {
 public:
  static constexpr Index kLarge = 1 << 20;       // smaller blocks come from the C library
  static constexpr Index kMostKept = 256 << 20;  // bytes in all freed blocks together

  explicit Block(Index bytes);
  Block(const Block&) = delete;
  ~Block();

  void* data() const { return static_cast<char*>(data_) + offset_; }
  Index size() const { return size_; }

 private:
  void* data_;
  Index size_, capacity_, offset_ = 0;
};

// An uninitialised array that only grows.
template <class T>
class Scratch {
 public:
  T* reserve(Index size) {
    if (!block_ || block_->size() < size * Index(sizeof(T))) block_.emplace(size * sizeof(T));
    return static_cast<T*>(block_->data());
  }

 private:
  std::optional<Block> block_;
};

}  // namespace prl
