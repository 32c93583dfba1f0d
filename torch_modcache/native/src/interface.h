/* The C interface of the native runtime. Python and the C++ loader both run programs through it.
 *
 * The library links neither Python nor torch. It finds torch's stable C interface in the process.
 * A function that fails returns null or MODCACHE_FAILED, and modcache_error says why. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Rises with each change of this file. */
#define MODCACHE_INTERFACE_VERSION 3

typedef struct ModcacheProgram ModcacheProgram;
typedef struct ModcacheSequence ModcacheSequence;
typedef struct ModcacheCall ModcacheCall;
typedef struct ModcacheCache ModcacheCache;
/* Points to an at::Tensor that was made with `new`. Whoever is given one must delete it. */
typedef void* ModcacheOwnedTensor;
/* Points to an array of at::Tensor, each the size of a pointer. The caller keeps them. */
typedef const void* ModcacheTensors;

enum { MODCACHE_DONE, MODCACHE_FAILED, MODCACHE_PAUSED, MODCACHE_NEEDS_OPERATOR };

/* Says where a call has stopped. All but `call` is set only with MODCACHE_NEEDS_OPERATOR. */
typedef struct {
  ModcacheCall* call; /* null once the call has ended */
  int64_t stage;      /* the program's position in the sequence */
  int64_t number;     /* of the operator in that program */
  const int64_t* sizes;
  int64_t operand_count;
  ModcacheOwnedTensor* operands;
} ModcacheStop;

/* How many of each a program has. */
typedef struct {
  int64_t symbols, inputs, results, operators;
} ModcacheCounts;

int modcache_interface_version(void);
/* Of the latest failure on this thread. */
const char* modcache_error(void);

/* Finds torch. It must succeed before any function below is called. */
int modcache_open(void);
/* The names of the variants that this processor can run, the best last, and null after them. */
const char* modcache_variant(int64_t position);
/* Prepared weights serve only the variant that made them, so choose before anything runs. By default it is the best. */
int modcache_use_variant(const char* name);

/* Checks the whole program. Each step of ours also checks its operands when it runs, and so stays in its memory. */
ModcacheProgram* modcache_load_program(const char* text, int64_t length);
ModcacheCounts modcache_counts(const ModcacheProgram* program);
/* Of one of its torch operators, or -1 if there is none of that number. */
int64_t modcache_operand_count(const ModcacheProgram* program, int64_t number);
/* Lets the program call one of its torch operators by itself. The text must fit that operator's schema. */
int modcache_bind_operator(ModcacheProgram* program, int64_t number, const char* text);
void modcache_free_program(ModcacheProgram* program);

/* Joins programs, which must outlive the sequence. Values are numbered: the given tensors, then each program's results.
 * For each program, `wiring` has the values that it reads, and then the positions of its symbols among the sizes.
 * After those come the values that the sequence returns. */
ModcacheSequence* modcache_join(ModcacheProgram* const* programs, int64_t program_count, int64_t given_count,
                                int64_t size_count, int64_t result_count, const int64_t* wiring, int64_t wiring_length);
void modcache_free_sequence(ModcacheSequence* sequence);

/* Runs a sequence. All arguments must stay valid until the call has ended. `seconds` may be null, or gets two numbers
 * for each program: its time, and the part of that in torch's kernels. With `may_pause` it stops ten times a second. */
int modcache_run(const ModcacheSequence* sequence, const int64_t* sizes, ModcacheTensors given,
                 ModcacheOwnedTensor* results, double* seconds, int may_pause, ModcacheStop* stop);
/* After MODCACHE_NEEDS_OPERATOR, `tensors` are the operator's results, with a null pointer for each that is None. */
int modcache_resume(ModcacheStop* stop, ModcacheTensors tensors, int64_t count);
/* Ends a call that has stopped. */
void modcache_abandon(ModcacheStop* stop);

/* Copies key/value tensors that are alike into one buffer on their device, with room to grow along `dim`, which it lays
 * outermost. `tensors` and `rows` have a pointer to an at::Tensor for each. The caller keeps those. */
ModcacheCache* modcache_new_cache(void* const* tensors, int64_t count, int64_t dim);
/* Each tensor then keeps its last `length` rows. The new ones go where no earlier view looks, and if there is no room,
 * all move to a buffer that is at least half as large again. After a failure the cache holds what it held. */
int modcache_append_rows(ModcacheCache* cache, void* const* rows, int64_t length);
/* Of all its tensors, stacked. */
ModcacheOwnedTensor modcache_view_of_cache(const ModcacheCache* cache);
void modcache_free_cache(ModcacheCache* cache);

/* Makes a sequence work on one more cache. For each tensor of that cache, `inputs` has the given value that it stands
 * in for, or -1, and `rows` has the value with its new rows. */
int modcache_add_cache(ModcacheSequence* sequence, const int64_t* inputs, const int64_t* rows, int64_t count);
/* As modcache_run, with a cache on the CPU for each that was added. It ignores the tensors that these stand in for.
 * The new rows go where no view looks, so however the call ends, each cache holds what it held.
 * With `tokens` it returns no tensors. Those get what modcache_best_tokens makes of its first result. */
int modcache_run_on_caches(const ModcacheSequence* sequence, ModcacheCache* const* caches, int64_t* tokens,
                           int64_t rows, const int64_t* sizes, ModcacheTensors given, ModcacheOwnedTensor* results,
                           double* seconds, int may_pause, ModcacheStop* stop);
/* After such a call is done, appends its rows. Each tensor then keeps its last `length`. */
int modcache_keep_rows(ModcacheCache* cache, int64_t length);

typedef struct {
  const int64_t* tokens;
  int64_t count;
} ModcacheTokens;

/* Those of one generation, with transformers' meanings. */
typedef struct {
  int64_t rows, prompt_length, least_length, most_length; /* a length counts the prompt */
  ModcacheTokens prompt_mask, sources; /* row after row. The sources are what the encoder was given. */
  ModcacheTokens bad_words;            /* each after its length */
  ModcacheTokens ends, suppressed, suppressed_at_first, forced_first, forced_last;
  int64_t no_repeat_ngram_size, encoder_no_repeat_ngram_size, do_sample, top_k;
  int64_t sorts_stably; /* as torch does on an accelerator. It matters where top_p divides equal scores. */
  double repetition_penalty, temperature, top_p, min_p;
} ModcacheTokenRules;

/* Turns logits, as [rows, vocabulary], into the scores of the token after `sequences`, as [rows, length]. The host
 * takes the best of each row, or draws from its softmax with torch's generator. */
int modcache_adjust_scores(const ModcacheTokenRules* rules, const int64_t* sequences, int64_t length, float* scores,
                           int64_t vocabulary);
/* For each of the rows of one tensor of float logits, as [rows, vocabulary] or [rows, positions, vocabulary], the
 * best token at the last position. As in torch's argmax, that is the first largest, and a NaN is larger than any. */
int modcache_best_tokens(ModcacheTensors logits, int64_t* tokens, int64_t rows);

/* Draws booleans as torch does on the CPU: each is whether 53 bits of its Mersenne twister are below the bound. `words`
 * has the twister's 624, one in each element, and `used` of them are spent. It updates them, and returns the new
 * `used`. */
int64_t modcache_draw_mask(uint64_t* words, int64_t used, uint64_t bound, uint8_t* mask, int64_t count);

/* For a host that watches many objects of its own for a change. */
void modcache_read_words(const uintptr_t* const* addresses, int64_t count, uintptr_t* words);
int modcache_words_are(const uintptr_t* const* addresses, int64_t count, const uintptr_t* words);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
