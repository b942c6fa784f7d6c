"""Cross entropy of classes that are split across the IPUs of one replica."""

from popxl_addons.ops.cross_entropy_sharded_wr_loss.cross_entropy_sharded_wr_loss import (
    cross_entropy_sharded_wr_loss,
    handle_ipus,
)

__all__ = ["cross_entropy_sharded_wr_loss", "handle_ipus"]
