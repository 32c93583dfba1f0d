// The greedy choice of a token, from logits in their own dtype.
#pragma once

#include "view.h"

namespace modcache::native {

// interface.h says what the arguments are.
void find_best_tokens(const View& logits, Index* tokens, Index rows);

}  // namespace modcache::native
