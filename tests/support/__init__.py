"""What tests share: real-process clusters, tiny models, and the outputs of transformers."""
