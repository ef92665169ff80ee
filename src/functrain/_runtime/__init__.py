"""What the library needs of torch and of the machine: paging, the heap, kernels, and private names."""
