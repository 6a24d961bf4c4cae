"""A thin layer over LLVM that lets kernels read like arithmetic."""
