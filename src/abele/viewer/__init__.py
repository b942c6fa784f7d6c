"""A page that shows a program: its graphs, variables, costs and kernels."""
