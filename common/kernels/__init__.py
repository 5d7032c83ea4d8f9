"""The few tensor operations a model needs, for the CPU and for CUDA."""
