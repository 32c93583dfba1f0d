#include "threads.h"

#include "torch_api.h"

namespace modcache::native {
namespace {

constexpr Index kWorkForThreads = 1 << 16;

struct Place {
  Index thread = 0, threads = 1;
};

// OpenMP's own numbers would be wrong for work on one thread inside the user's parallel region.
thread_local Place place;

struct Job {
  void (*work)(const void*);
  const void* context;
};

}  // namespace

Index threads_for(Index work) {
  std::uint32_t threads = 1;
  if (work >= kWorkForThreads && torch_api.parallel) torch_api.get_num_threads(&threads);
  return threads;
}

Index this_thread() { return place.thread; }
Index team_size() { return place.threads; }

void wait_for_team() {
  if (place.threads > 1) torch_api.barrier();
}

void run_in_parallel(Index threads, void (*work)(const void*), const void* context) {
  if (threads <= 1) return work(context);
  Job job{work, context};
  const auto run_job = [](void* given) {
    const Job& job = *static_cast<Job*>(given);
    place = {torch_api.thread_number(), torch_api.team_size()};
    job.work(job.context);
    place = {};
  };
  torch_api.parallel(run_job, &job, threads, 0);
}

}  // namespace modcache::native
