"""What a launch of a Triton kernel does, derived from the kernel's IR, its grid and its arguments."""
