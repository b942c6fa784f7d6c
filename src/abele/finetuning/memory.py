"""Refusing a run that cannot fit, before it spends time on the held-out loss or saves its settings."""

import popdist
from abele.finetuning.trainable import Trainable
from popxl.extend import require_memory


def check_room(model: Trainable, context: int, batch_size: int, replicas: int, low_memory: bool) -> None:
    """Require room for the least that a step holds. The compiled step is checked again, exactly."""
    network, size, terms = model.network, model.network.architecture, list(model.terms.values())
    adapter, rank = (
        size.layers * sum(spec.nbytes for lora in terms for spec in lora.parts().values()),
        terms[0].rank,
    )
    kept = size.width + (0 if low_memory else sum(sum(lora.outputs) for lora in terms) - size.width)
    # Attention's gradient holds the weights of an eighth of the queries, and their gradients.
    activations = 4 * context * (size.layers * kept + 2 * size.heads * context // 8)
    # Each replica has a gradient and a share of the tokens. They may share the adapter and Adam's moments.
    replica = adapter + activations + 8 * context * batch_size // replicas
    require_memory(
        network.weight_bytes + 3 * adapter + max(1, replicas // popdist.getNumInstances()) * replica,
        f"Training at rank {rank} with a batch size of {batch_size} and windows of {context:,} tokens",
    )
