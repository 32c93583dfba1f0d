// Torch takes a request for a mutable pointer as a write, and every copy of that weight would be checked again. Our
// code writes only to tensors that it has made, which a constant pointer reaches just as well.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>

#define aoti_torch_get_data_ptr(tensor, data) torch_get_const_data_ptr(tensor, const_cast<const void**>(data))
