"""Attention, MLP and MoE blocks, and RoPE."""
