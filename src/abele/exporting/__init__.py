"""Ways out of PopXL: to a JAX function, or to a file that runs without Abele."""
