"""Models of single kernels: what a call launches, and what that asks of each unit of a GPU."""
