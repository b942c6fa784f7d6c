"""Rotary position embedding."""

from popxl_addons.ops.rotary_pos_embed.rotary_pos_embed import (
    rotary_pos_embed,
    rotary_pos_embed_halves,
    trig_table_constants,
    trig_tables,
)

__all__ = ["rotary_pos_embed", "rotary_pos_embed_halves", "trig_table_constants", "trig_tables"]
