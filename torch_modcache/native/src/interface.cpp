#include "interface.h"

#include <algorithm>
#include <utility>

#include "best_tokens.h"
#include "call.h"
#include "growing_cache.h"
#include "token_scores.h"
#include "variants.h"

using namespace modcache::native;

struct ModcacheProgram : Program {
  using Program::Program;
};
struct ModcacheSequence : Sequence {
  using Sequence::Sequence;
};
struct ModcacheCall : Call {
  using Call::Call;
};
struct ModcacheCache : GrowingCache {
  using GrowingCache::GrowingCache;
};

namespace {

thread_local std::string latest_error;

template <class Result, class Function>
Result or_else(Result failure, const Function& function) {
  try {
    return function();
  } catch (const std::bad_alloc&) {
    latest_error = "out of memory";
  } catch (const std::exception& error) {
    latest_error = error.what();
  }
  return failure;
}

template <class Function>
int status_of(const Function& function) {
  return or_else<int>(MODCACHE_FAILED, [&] { return function(), MODCACHE_DONE; });
}

template <class Function>
int advance_after(ModcacheStop* stop, const Function& preparation) {
  const int status = or_else<int>(MODCACHE_FAILED, [&] { return preparation(), stop->call->advance(*stop); });
  if (status == MODCACHE_DONE || status == MODCACHE_FAILED) modcache_abandon(stop);
  return status;
}

}  // namespace

int modcache_interface_version() { return MODCACHE_INTERFACE_VERSION; }

const char* modcache_error() { return latest_error.c_str(); }

int modcache_open() { return status_of(find_torch); }

const char* modcache_variant(int64_t position) {
  const std::vector<const Kernels*> variants = runnable_variants();
  return position >= 0 && position < static_cast<Index>(variants.size()) ? variants[position]->name : nullptr;
}

int modcache_use_variant(const char* name) {
  return status_of([&] { use_variant(name); });
}

ModcacheProgram* modcache_load_program(const char* text, int64_t length) {
  return or_else<ModcacheProgram*>(nullptr, [&] { return new ModcacheProgram(std::string_view(text, length)); });
}

ModcacheCounts modcache_counts(const ModcacheProgram* program) {
  return {program->symbol_count, program->input_count, Index(program->results.size()),
          Index(program->operators.size())};
}

int64_t modcache_operand_count(const ModcacheProgram* program, int64_t number) {
  return or_else<Index>(-1, [&] { return program->operators.at(number).operands.size(); });
}

int modcache_bind_operator(ModcacheProgram* program, int64_t number, const char* text) {
  return status_of([&] { program->operators.at(number).bind(Line(text, 0, program->symbol_count)); });
}

void modcache_free_program(ModcacheProgram* program) { delete program; }

ModcacheSequence* modcache_join(ModcacheProgram* const* programs, int64_t program_count, int64_t given_count,
                                int64_t size_count, int64_t result_count, const int64_t* wiring,
                                int64_t wiring_length) {
  return or_else<ModcacheSequence*>(nullptr, [&] {
    return new ModcacheSequence(std::vector<const Program*>(programs, programs + program_count), given_count,
                                size_count, result_count, std::vector<Index>(wiring, wiring + wiring_length));
  });
}

void modcache_free_sequence(ModcacheSequence* sequence) { delete sequence; }

int modcache_run(const ModcacheSequence* sequence, const int64_t* sizes, ModcacheTensors given,
                 ModcacheOwnedTensor* results, double* seconds, int may_pause, ModcacheStop* stop) {
  return modcache_run_on_caches(sequence, nullptr, nullptr, 0, sizes, given, results, seconds, may_pause, stop);
}

int modcache_resume(ModcacheStop* stop, ModcacheTensors tensors, int64_t count) {
  return advance_after(stop, [&] {
    require(stop->call, "the call has ended");
    stop->call->take_results_of_operator(tensors, count);
  });
}

void modcache_abandon(ModcacheStop* stop) { delete std::exchange(stop->call, nullptr); }

ModcacheCache* modcache_new_cache(void* const* tensors, int64_t count, int64_t dim) {
  return or_else<ModcacheCache*>(nullptr, [&] { return new ModcacheCache(tensors, count, dim); });
}

int modcache_append_rows(ModcacheCache* cache, void* const* rows, int64_t length) {
  return status_of([&] { cache->append(rows, length); });
}

ModcacheOwnedTensor modcache_view_of_cache(const ModcacheCache* cache) {
  return or_else<ModcacheOwnedTensor>(nullptr, [&] { return cache->stacked().release(); });
}

void modcache_free_cache(ModcacheCache* cache) { delete cache; }

int modcache_add_cache(ModcacheSequence* sequence, const int64_t* inputs, const int64_t* rows, int64_t count) {
  return status_of([&] { sequence->add_cache(inputs, rows, count); });
}

int modcache_run_on_caches(const ModcacheSequence* sequence, ModcacheCache* const* caches, int64_t* tokens,
                           int64_t rows, const int64_t* sizes, ModcacheTensors given, ModcacheOwnedTensor* results,
                           double* seconds, int may_pause, ModcacheStop* stop) {
  stop->call = nullptr;
  return advance_after(stop, [&] {
    const std::vector<GrowingCache*> each(caches, caches + (caches ? sequence->cache_sizes.size() : 0));
    stop->call = new ModcacheCall(*sequence, {sizes, given, results, seconds, may_pause != 0, tokens, rows}, each);
  });
}

int modcache_keep_rows(ModcacheCache* cache, int64_t length) {
  return status_of([&] { cache->keep_rows(length); });
}

int modcache_adjust_scores(const ModcacheTokenRules* rules, const int64_t* sequences, int64_t length, float* scores,
                           int64_t vocabulary) {
  return status_of([&] { adjust_scores(*rules, sequences, length, scores, vocabulary); });
}

int64_t modcache_draw_mask(uint64_t* words, int64_t used, uint64_t bound, uint8_t* mask, int64_t count) {
  Twister twister{{}, std::clamp<Index>(used, 0, kTwisterWords)};
  std::copy_n(words, kTwisterWords, twister.words);
  kernels_in_use().draw_mask(twister, bound, mask, count);
  std::copy_n(twister.words, kTwisterWords, words);
  return twister.used;
}

int modcache_best_tokens(ModcacheTensors logits, int64_t* tokens, int64_t rows) {
  return status_of([&] { find_best_tokens(borrowed_from_torch(const_cast<Handle>(logits)), tokens, rows); });
}

void modcache_read_words(const uintptr_t* const* addresses, int64_t count, uintptr_t* words) {
  for (Index n = 0; n < count; ++n) words[n] = *addresses[n];
}

int modcache_words_are(const uintptr_t* const* addresses, int64_t count, const uintptr_t* words) {
  uintptr_t differences = 0;
  for (Index n = 0; n < count; ++n) differences |= words[n] ^ *addresses[n];
  return !differences;
}
