"""This package holds what the library needs of torch and of the machine: paging, the heap, kernels, private names."""
