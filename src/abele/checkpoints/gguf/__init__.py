"""How a model's settings, tensors and tokenizer correspond to the entries of a GGUF file."""
