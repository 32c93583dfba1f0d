"""Our own C++ kernels for the CPU, and the table of their operators."""
