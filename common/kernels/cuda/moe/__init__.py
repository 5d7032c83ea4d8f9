"""The kernels of a mixture of experts: routing, and the experts' products."""
