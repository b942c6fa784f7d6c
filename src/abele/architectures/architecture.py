"""What every family of models provides."""

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from abele.architectures.attention import Attend, AttentionSpec
from abele.architectures.describing import table
from abele.architectures.layers import Layer
from abele.config import Config
from abele.errors import AbeleError
from abele.weights.spec import Piece, Units, WeightSpec
from popxl import Tensor

HEAD = "lm_head"
_USUAL_WINDOW = 512
# Buffers that the configuration implies, which older checkpoints hold.
_IMPLIED = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", ".embed_positions")


class Architecture(abc.ABC):
    """A decoder-only transformer of a given size, as three stages: `embed`, `block` and `head`.

    Stages take and give a row for each token. They know nothing of formats, kernels or devices.

    Attributes:
        context: The most tokens that a sequence can have.
        is_tied: The output head is the embedding.
    """

    # What transformers takes for the settings that config.json leaves out, and other names for settings.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    ALIASES: ClassVar[Mapping[str, str]] = {}
    # The classes that the family's own releases name in auto_map, which transformers has built in.
    PUBLISHED_CODE: ClassVar[Sequence[str]] = ()

    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    inner_width: int
    epsilon: float

    def __init__(self, config: Config) -> None:
        self.config = config.with_aliases(self.ALIASES).with_defaults(self.DEFAULTS)
        self.is_tied = self.config.get("tie_word_embeddings", bool, False)
        self.read_sizes(self.config)

    @abc.abstractmethod
    def read_sizes(self, config: Config) -> None:
        """Set the attributes. Nothing here may cost time or memory in proportion to a size."""

    @abc.abstractmethod
    def layer_attention(self) -> Sequence[AttentionSpec]:
        """The attention of each layer."""

    @abc.abstractmethod
    def outer_weights(self) -> Iterable[WeightSpec]:
        """The weights of `embed` and `head`."""

    @abc.abstractmethod
    def layer_weights(self, index: int) -> Iterable[WeightSpec]:
        """The weights of one block."""

    @abc.abstractmethod
    def block(self, x: Tensor, layer: Layer, attend: Attend) -> Tensor:
        """From one hidden state `(T, width)` to the next."""

    @abc.abstractmethod
    def norm(self, x: Tensor, layer: Layer, role: str) -> Tensor:
        """The family's norm, with the weights of `role`."""

    def embed(self, tokens: Tensor, positions: Tensor, layer: Layer) -> Tensor:
        """The first hidden state of `tokens (T,)`."""
        return layer.lookup("embedding", tokens)

    def head(self, x: Tensor, layer: Layer) -> Tensor:
        """The logits `(T, vocabulary)` for the last hidden state."""
        return layer.project(self.head_role, self.norm(x, layer, "norm"))

    @property
    def head_role(self) -> str:
        return "embedding" if self.is_tied else "head"

    @functools.cached_property
    def attention(self) -> Sequence[AttentionSpec]:
        return self.layer_attention()

    @property
    def rope_switch(self) -> int | None:
        """The length past which a sequence has other RoPE frequencies, so that its KV cache is stale."""
        return next((a.rope.switch for a in self.attention if a.rope and a.rope.switch), None)

    @functools.cached_property
    def weights(self) -> Mapping[str, WeightSpec]:
        """Every weight, by its name."""
        return {spec.name: spec for stage in self._stages.values() for spec in stage.values()}

    def weights_of(self, layer: int | None) -> Mapping[str, WeightSpec]:
        """The weights of one block or, for None, of `embed` and `head`, by their roles."""
        return self._stages[layer]

    @functools.cached_property
    def _stages(self) -> dict[int | None, dict[str, WeightSpec]]:
        stages: dict[int | None, dict[str, WeightSpec]] = {None: {s.role: s for s in self.outer_weights()}}
        for index in range(self.layers):
            stages[index] = {spec.role: replace(spec, layer=index) for spec in self.layer_weights(index)}
        return stages

    @property
    def weight_count(self) -> int:
        return sum(spec.size for spec in self.weights.values())

    def spellings(self, name: str) -> Sequence[str]:
        # A model that was saved without its head lacks the first part of each name.
        return name, name.partition(".")[2]

    def module_names(self, piece: Piece) -> Sequence[str]:
        """The name that transformers gives to the module that holds a piece, and any that it once gave."""
        return (piece.module,)

    def is_redundant(self, name: str) -> bool:
        return name.endswith(_IMPLIED)

    @property
    def by_heads(self) -> Units:
        return Units("heads", self.kv_heads)

    @property
    def by_channels(self) -> Units:
        return Units("channels", self.inner_width)

    def tables(self, embedding: str, *heads: str) -> list[WeightSpec]:
        """The embedding in this module, and the output head, which a checkpoint may also call `heads`."""
        shape = self.vocabulary, self.width
        tokens = Units("tokens", self.vocabulary)
        names = tuple((Piece(f"{module}.weight", shape),) for module in (*heads, HEAD))
        first = table("embedding", embedding, *shape, tokens)
        if self.is_tied:
            return [replace(first, alternatives=names)]
        return [first, replace(first, role="head", pieces=names[0], alternatives=names[1:])]

    def window_length(self, length: int | None) -> int:
        """`length`, if a window of text can have that many tokens, or the usual number in place of None."""
        length = min(_USUAL_WINDOW, self.context) if length is None else length
        if not 2 <= length <= self.context:
            raise AbeleError(f"A window must have from 2 to {self.context} tokens, not {length}.")
        return length

    def check_tokens(self, tokens: Iterable[int], role: str) -> None:
        """Require that the embedding has a row for each token."""
        for token in tokens:
            if not 0 <= token < self.vocabulary:
                raise AbeleError(
                    f"The {role} has the token {token}, outside a vocabulary of {self.vocabulary}."
                )
