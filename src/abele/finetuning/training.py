"""`abele.finetune`: from a file of data to an adapter."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from abele._instances import check_replicas
from abele._memory import refusing_too_large
from abele._numbers import integer, real
from abele._progress import Progress, silent
from abele.adapters.peft_files import adapter_files
from abele.checkpoints.names import DEFAULT_MODEL, without_adapter
from abele.errors import AbeleError
from abele.finetuning.data import cut
from abele.finetuning.data_files import read_data
from abele.finetuning.identity import identity_of, upgrader
from abele.finetuning.memory import check_room
from abele.finetuning.output import Run
from abele.finetuning.shared_output import claimed_for
from abele.finetuning.trainable import Trainable
from abele.finetuning.trainer import MeanLoss, State, Trainer
from abele.generation.defaults import stop_tokens_of
from abele.loading import open_quantised
from abele.network.network import Network

# Little data is passed over up to this many times, to reach this many steps.
_MOST_PASSES, _WANTED_STEPS = 3, 100
_LARGEST = {"rank": 1024, "batch size": 4096}


@dataclass(frozen=True)
class FinetuningReport:
    """What `abele.finetune` did. Losses are means over the counted tokens, in nats.

    Attributes:
        resumed_from: How many of the `steps` had been taken before this call.
        losses: The training loss of each step, with those.
        training_loss: The mean of the last ten of `losses`.
        initial_held_out_loss: That of the model without the adapter.
        parameters: How many the adapter has.
        data: How the file of data was read, in words.
    """

    folder: str
    steps: int
    resumed_from: int
    training_loss: float
    initial_held_out_loss: float
    held_out_loss: float
    context: int
    training_windows: int
    held_out_windows: int
    parameters: int
    losses: list[float]
    data: str


@refusing_too_large()
def finetune(
    data: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    output: str | os.PathLike[str],
    steps: int | None = None,
    rank: int = 8,
    alpha: float | None = None,
    learning_rate: float = 5e-4,
    context: int | None = None,
    batch_size: int | None = None,
    replicas: int = 1,
    seed: int = 0,
    save_every: int = 10,
    low_memory: bool = False,
    int8_activations: bool = False,
    on_step: Callable[[int, int, float], object] | None = None,
    progress: Progress = silent,
) -> FinetuningReport:
    """Train a low-rank adapter for every projection of a model, over its frozen 4-bit weights.

    Args:
        data: A UTF-8 file of plain text, or of chats or pairs in JSON, JSON Lines or CSV.
        model: A folder, or else a name on the hub.
        output: A new or empty folder for the adapter, or one with a run to resume.
        steps: How many to have taken in all; by default one pass over the data, or up to three if short.
        rank: That of each adapted module.
        alpha: The adapter is scaled by `alpha / rank`; by default by 2.
        learning_rate: Adam's, which is constant.
        context: The tokens in a window; by default those of the longest chat, or up to 512 of a text.
        batch_size: The windows in a step, which the replicas share; by default one each.
        replicas: How many copies of the step run side by side, and average their gradients.
        seed: Decides the adapter's first values and the order of the data.
        save_every: The most steps that an interruption can lose.
        low_memory: Recompute all of each layer in the backward pass, which is slower.
        int8_activations: In the steps, round what meets the frozen weights to 8 bits, which is faster.
        on_step: Called after each step with its number, the number of the last, and its loss.
        progress: As for `abele.load`.

    Raises:
        AbeleError: If the data, the model, the settings or the folder cannot be used.
    """
    rank, replicas, seed = integer(rank, "rank"), integer(replicas, "replicas"), integer(seed, "seed")
    save_every, learning_rate = integer(save_every, "save_every"), real(learning_rate, "learning_rate")
    steps = None if steps is None else integer(steps, "steps")
    context = None if context is None else integer(context, "context")
    alpha = 2 * rank if alpha is None else real(alpha, "alpha")
    batch_size = replicas if batch_size is None else integer(batch_size, "batch_size")
    _check_settings(steps, rank, alpha, learning_rate, batch_size, replicas, seed, save_every)
    examples, folder = read_data(Path(os.path.expanduser(data))), Path(os.path.expanduser(output)).absolute()
    with claimed_for(folder, replicas) as target:
        base = open_quantised(without_adapter(model), progress)
        progress("Reading the data", None)
        dataset = cut(examples, base.tokenizer, stop_tokens_of(base), base.architecture, context)
        del examples
        trainable = Trainable.of(Network(base.architecture, base.weights), rank, alpha)
        check_room(trainable, dataset.context, batch_size, replicas, low_memory)
        settings = {
            **identity_of(base),
            "context": dataset.context,
            "data_sha256": dataset.digest,
            "rank": rank,
            "alpha": alpha,
            "learning_rate": learning_rate,
            "batch_size": batch_size,
            "seed": seed,
        }

        run = target.resume(settings, State.initial(trainable, seed), upgrader(base, settings))
        progress("Compiling", None)
        mean_loss = MeanLoss(trainable, dataset.context)

        def held_out_loss(state: State) -> float:
            progress("Measuring the held-out loss", None)
            return mean_loss(state.adapter, dataset.held_out)

        def save(run: Run) -> None:
            target.save(run, adapter_files(base, trainable.adapter(run.state.adapter)))

        def require_finite(step: int, *values: float | np.ndarray) -> None:
            if not all(np.isfinite(value).all() for value in values):
                assert run
                if run.state.step:
                    save(replace(run, diverged=True))
                raise AbeleError(f"Step {step} gave NaN or infinity. Run again with a lower learning rate.")

        # What a run saved on its way to diverging is worth resuming only if it had learned something.
        if run is None or (run.diverged and not held_out_loss(run.state) < run.initial_held_out_loss):
            state = State.initial(trainable, seed)
            run = Run(settings, state, [], held_out_loss(state))
            del state
            if not math.isfinite(run.initial_held_out_loss):
                raise AbeleError("The model's loss is NaN or infinite. Its weights may be damaged.")
        resumed_from, losses = run.state.step, list(run.losses)
        steps = steps or max(resumed_from, _usual_steps(len(dataset.training), batch_size))
        if steps < resumed_from:
            raise AbeleError(
                f"{folder} holds a run that has taken {resumed_from} steps, which is over {steps}."
            )
        if resumed_from:
            # An interruption may have come between the state and the adapter.
            save(run)

        if resumed_from < steps:
            progress("Compiling", None)
            trainer = Trainer(
                trainable,
                run.state,
                context=dataset.context,
                batch_size=batch_size,
                learning_rate=learning_rate,
                replicas=replicas,
                low_memory=low_memory,
                int8_activations=int8_activations,
            )
            for step in range(resumed_from + 1, steps + 1):
                progress("Training", (step - 1) / steps)
                losses.append(trainer.step(dataset.training.batch(step - 1, batch_size, seed)))
                require_finite(step, losses[-1])
                if step % save_every == 0 or step == steps:
                    # A step's own loss is from before its update, so it does not vouch for the new weights.
                    state = trainer.state()
                    require_finite(
                        step, *state.arrays().values(), mean_loss(state.adapter, dataset.held_out[:1])
                    )
                    run = Run(settings, state, list(losses), run.initial_held_out_loss)
                    save(run)
                if on_step:
                    on_step(step, steps, losses[-1])
            del trainer

        final_loss = held_out_loss(run.state)
        require_finite(steps, final_loss)
        return FinetuningReport(
            str(folder),
            steps,
            resumed_from,
            float(np.mean(run.losses[-10:])),
            run.initial_held_out_loss,
            final_loss,
            dataset.context,
            len(dataset.training),
            len(dataset.held_out),
            sum(stack.size for stack in run.state.adapter.values()),
            run.losses,
            dataset.description,
        )


def _check_settings(
    steps: int | None,
    rank: int,
    alpha: float,
    learning_rate: float,
    batch_size: int,
    replicas: int,
    seed: int,
    save_every: int,
) -> None:
    positive = {
        "number of steps": 1 if steps is None else steps,
        "rank": rank,
        "alpha": alpha,
        "learning rate": learning_rate,
        "number of replicas": replicas,
        "batch size": batch_size,
        "number of steps between saves": save_every,
    }
    for name, value in positive.items():
        if not 0 < value < math.inf:
            raise AbeleError(f"The {name} must be positive and finite, not {value}.")
        if value > _LARGEST.get(name, math.inf):
            raise AbeleError(f"The {name} can be at most {_LARGEST[name]}, not {value}.")
    check_replicas(replicas)
    if batch_size % replicas:
        raise AbeleError(f"{replicas} replicas cannot share a batch of {batch_size} equally.")
    if seed < 0:
        raise AbeleError(f"The seed cannot be negative, as {seed} is.")


def _usual_steps(windows: int, batch_size: int) -> int:
    one_pass = math.ceil(windows / batch_size)
    return max(one_pass, min(_MOST_PASSES * one_pass, _WANTED_STEPS))
