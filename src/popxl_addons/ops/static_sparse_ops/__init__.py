"""Products with a constant sparse matrix."""

from popxl_addons.ops.static_sparse_ops.static_sparse_ops import dense_const_sparse_matmul, random_sparse

__all__ = ["dense_const_sparse_matmul", "random_sparse"]
