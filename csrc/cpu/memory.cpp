#include "cpu/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <deque>
#include <mutex>
#include <new>

namespace prl {
namespace {

constexpr Index kHugePage = 2 << 20, kGranule = 64 << 10;  // the granule is a multiple of every page size

// Arrays that start on equal page offsets compete for the same cache sets.
constexpr Index kStagger = 320, kStaggers = 12;

struct Freed {
  void* data;
  Index capacity;
};

// Never destroyed: a thread may outlive this module's static objects.
std::mutex& mutex = *new std::mutex;
std::deque<Freed>& kept = *new std::deque<Freed>;  // the oldest first
Index kept_bytes = 0, blocks_made = 0;

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

void* map_aligned(Index bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const Index skipped = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  char* data = static_cast<char*>(mapped) + skipped;
  if (skipped) munmap(mapped, skipped);
  munmap(data + bytes, kHugePage - skipped);
  prefer_huge_pages(data, bytes);
  return data;
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const Index skipped = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  if (bytes - skipped >= kHugePage)
    madvise(data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Block::Block(Index bytes)
    : size_(bytes), capacity_(ceil_div(bytes + kStaggers * kStagger, kGranule) * kGranule) {
  if (bytes < kLarge) {
    data_ = ::operator new(bytes);
    return;
  }
  {
    const std::lock_guard lock(mutex);
    offset_ = ++blocks_made % kStaggers * kStagger;
    for (auto freed = kept.end(); freed != kept.begin();) {  // the newest is the likeliest to be in a cache
      --freed;
      if (freed->capacity < capacity_ || freed->capacity > capacity_ + capacity_ / 8) continue;
      data_ = freed->data;
      kept_bytes -= capacity_ = freed->capacity;
      kept.erase(freed);
      return;
    }
  }
  data_ = map_aligned(capacity_);
}

Block::~Block() {
  if (size_ < kLarge) {
    ::operator delete(data_);
  } else if (capacity_ > kMostKept) {
    munmap(data_, capacity_);
  } else {
    const std::lock_guard lock(mutex);
    kept.push_back({data_, capacity_});
    for (kept_bytes += capacity_; kept_bytes > kMostKept; kept.pop_front()) {
      munmap(kept.front().data, kept.front().capacity);
      kept_bytes -= kept.front().capacity;
    }
  }
}

}  // namespace prl
