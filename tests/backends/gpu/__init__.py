"""What lies between a CUDA tensor and a kernel. These need a GPU, or the mock of CUDA."""
