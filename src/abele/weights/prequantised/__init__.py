"""Safetensors folders that other tools quantised. Their codes and scales are taken exactly."""
