#include "cpu/runtime.h"

#include <pthread.h>
#include <sys/mman.h>

namespace prl {
namespace {

// A forked child inherits OpenMP's record of its threads but not the threads, and would wait for ever.
bool forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_parts(int parts, void (*run)(const void* body, int part), const void* body) {
  std::exception_ptr failure;
#pragma omp parallel for schedule(static, 1) num_threads(parts) if (!forked)
  for (int part = 0; part < parts; ++part) {
    try {
      run(body, part);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (bytes < Index(2 * kHugePage)) return;
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  const std::uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const std::uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace prl
