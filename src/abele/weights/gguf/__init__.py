"""GGUF, the single file that llama.cpp keeps a model in."""
