// What transformers' logits processors do to the scores of the next token, in the order in which it applies them.
#pragma once

#include "interface.h"
#include "view.h"

namespace modcache::native {

// interface.h says what the arguments are.
void adjust_scores(const ModcacheTokenRules& rules, const Index* sequences, Index length, float* scores,
                   Index vocabulary);

}  // namespace modcache::native
