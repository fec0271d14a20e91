// Splits work among torch's OpenMP threads.
#pragma once

#include <algorithm>

#include "common/portable.h"

namespace prl {

// Calls run(body, part) for each part in [0, parts), on as many threads, and rethrows what one throws.
void run_parts(int parts, void (*run)(const void* body, int part), const void* body);

// How many threads a job of about `cycles` can keep busy for longer than it takes to start them.
PRL_INLINE int threads_for(Index cycles, int threads) {
  constexpr Index kCyclesPerThread = 8000;
  return int(std::clamp<Index>(cycles / kCyclesPerThread, 1, threads));
}

template <class Body>
PRL_INLINE void for_parts(int parts, const Body& body) {
  if (parts == 1) return body(0);
  run_parts(parts, [](const void* erased, int part) { (*static_cast<const Body*>(erased))(part); }, &body);
}

// Calls body(begin, end) on ranges that together make [0, size), where an item takes about `cycles`.
// No result may depend on where the ranges meet.
template <class Body>
PRL_INLINE void for_ranges(Index size, Index cycles, int threads, const Body& body) {
  const int parts =
      threads == 1 || size < 2 ? 1 : int(std::min<Index>(threads_for(size * cycles, threads), size));
  if (parts == 1) return body(0, size);
  for_parts(parts, [&](int part) { body(size * part / parts, size * (part + 1) / parts); });
}

// Calls body(begin, end, threads for each row): threads share out the rows, or if those are few and long,
// each row.
template <class Body>
PRL_INLINE void for_rows(Index rows, Index cycles, int threads, const Body& body) {
  // Work within a row has several phases, between which its data moves from core to core.
  const int row_threads = threads_for(cycles / 8, threads);
  if (rows < 8 * threads && rows % threads != 0 && rows % threads < row_threads)
    return body(0, rows, row_threads);
  for_ranges(rows, cycles, threads, [&](Index begin, Index end) { body(begin, end, 1); });
}

}  // namespace prl
