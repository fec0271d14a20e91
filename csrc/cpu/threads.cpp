#include "cpu/threads.h"

#include <pthread.h>

#include <exception>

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

}  // namespace prl
