// Work on torch's own threads. Their number is read for each step, and never decides what is correct.
#pragma once

#include "view.h"

namespace modcache::native {

// `work` counts products, or things that take as long.
Index threads_for(Index work);

// These three are for the work that `in_parallel` runs. A team can be smaller than was asked.
Index this_thread();
Index team_size();
void wait_for_team();

void run_in_parallel(Index threads, void (*work)(const void*), const void* context);

// The work must not throw, and so must not allocate.
template <class Work>
void in_parallel(Index threads, const Work& work) {
  run_in_parallel(
      threads, [](const void* context) { (*static_cast<const Work*>(context))(); }, &work);
}

struct Share {
  Index start, stop;
};

// This thread's stretch of so many equal tasks.
inline Share own_share(Index count) {
  const Index thread = this_thread(), threads = team_size();
  return {count * thread / threads, count * (thread + 1) / threads};
}

template <class Function>
void for_own_share(Index count, const Function& function) {
  const Share share = own_share(count);
  for (Index task = share.start; task < share.stop; ++task) function(task);
}

template <class Function>
void parallel_for(Index threads, Index count, const Function& function) {
  in_parallel(threads < count ? threads : count, [&] { for_own_share(count, function); });
}

}  // namespace modcache::native
