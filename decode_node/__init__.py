"""The decode role: admission, continuous batching, retraction and speculative decoding."""
