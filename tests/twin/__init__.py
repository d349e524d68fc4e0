"""The kernel's host twin: the generated CUDA source, built by the C++ compiler and run on fibers."""
