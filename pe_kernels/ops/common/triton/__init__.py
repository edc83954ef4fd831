"""What the Triton kernels share. Importing any of it imports Triton."""
