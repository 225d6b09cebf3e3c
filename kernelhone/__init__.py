"""kernelhone makes the Triton kernels of a repository faster, and proves it."""
