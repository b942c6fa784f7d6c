"""Low-rank adapters (LoRA), and the files that PEFT keeps them in."""
