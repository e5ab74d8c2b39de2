"""What the CPU's and the GPU's rules know of a program and of the machine."""
