#include "errors.h"

#include <stdexcept>

namespace modcache::native {

void refuse(const char* reason) { throw std::runtime_error(reason); }
void refuse(const std::string& reason) { throw std::runtime_error(reason); }

}  // namespace modcache::native
