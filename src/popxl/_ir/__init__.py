"""The program as plain data: graphs of ops over tensors, and the record that defines an op."""
