import contextlib
import sys
from dataclasses import replace

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from examples import train_gpt as gpt
from popxl import ops
from popxl_addons.patterns import apply_pre_alias_patterns
from tests.examples import gpt_reference
from tests.harness import store

SMALL = gpt.Config(layers=2, width=16, heads=2, sequence=8, micro_batch=2, learning_rate=1e-2)
PROSE = "".join(f"{a} times {b} is {a * b}.\n" for a in range(12) for b in range(12))
TEXT = np.frombuffer(PROSE.encode(), np.uint8)
# The axis along which each weight is split over a tensor-parallel group.
SPLIT_AXES = {"table": 0, "query": 1, "key": 1, "value": 1, "mix": 0, "up": 1, "down": 0, "logits": 1}


def train(config, session, steps):
    return [gpt.train_step(config, session, TEXT) for _ in range(steps)]


def snapshot(session):
    return {name: array.copy() for name, array in session.get_named_tensors_data().to_dict().items()}


def whole_weights(session):
    def joined(name, array):
        axis = SPLIT_AXES.get(name.split(".")[-2])
        return array if axis is None else np.concatenate(list(array), axis)

    return {name: joined(name, array) for name, array in snapshot(session).items() if ".weights." in name}


def test_four_replicas_train_as_one_does_and_as_pytorch_does():
    parallel = replace(SMALL, dropout=0.0)
    with gpt.build_session(parallel) as session:
        initial = whole_weights(session)
        on_four = train(parallel, session, 20)

    single = replace(parallel, tensor_parallel=1, data_parallel=1, micro_batches=4)
    with gpt.build_session(single) as session:
        session.write_variables_data({session.state[name]: array for name, array in initial.items()})
        on_one = train(single, session, 20)

    in_torch = gpt_reference.losses(
        initial, [gpt.sample(parallel, TEXT, step) for step in range(20)], parallel
    )
    assert in_torch[-1] < in_torch[0] - 2
    np.testing.assert_allclose(on_four, in_torch, rtol=0, atol=1e-3)
    np.testing.assert_allclose(on_four, on_one, rtol=0, atol=1e-3)


def test_a_resumed_run_with_dropout_equals_an_uninterrupted_one(tmp_path):
    config = replace(SMALL, layers=1, dropout=0.3)
    with gpt.build_session(config) as session:
        train(config, session, 3)
        session.save_checkpoint(tmp_path)
        uninterrupted = train(config, session, 3)
        final = snapshot(session)

    # The program draws its first weights from the seed; the checkpoint has to replace them all.
    with gpt.build_session(replace(config, seed=1)) as session:
        other_seed = session.get_tensor_data(session.state.seed).copy()
        session.load_checkpoint(tmp_path, report_missing="error")
        assert train(config, session, 3) == uninterrupted
        np.testing.assert_equal(snapshot(session), final)

        session.load_checkpoint(tmp_path)
        session.write_variable_data(session.state.seed, other_seed)
        assert train(config, session, 1) != uninterrupted[:1]


def accumulated_gradients(config, windows, pipelined):
    """The losses of the micro-batches, and the mean gradients, from five stages or from a plain loop."""
    np.random.seed(0)
    ir = popxl.Ir(config.replicas)
    ir.num_host_transfers = config.micro_batches
    with ir.main_graph, popxl.in_sequence():
        indices = ((config.tokens,), popxl.int32)
        inputs = addons.InputStreams(tokens=indices, labels=indices)
        _, seed = addons.seed_variable(0, config.same_data())
        x = popxl.TensorSpec((config.tokens, config.width), popxl.float32)
        specs = {
            gpt.Embed: (inputs.tokens.spec, seed.spec),
            gpt.Block: (x, seed.spec),
            gpt.Head: (x, inputs.labels.spec),
        }
        layers, state = [], addons.NamedTensors()
        for kind, arguments in specs.items():
            factories, forward = kind(config).create_graph(*arguments)
            required = [] if kind is gpt.Embed else forward.graph.inputs[:1]
            means, gradient = addons.autodiff_with_accumulation(
                forward, forward.args.tensors, None, required, None, factories.replica_groupings
            )
            gradient = addons.recompute_graph(gradient) if kind is gpt.Block else gradient
            state.insert(kind.__name__, means.init())
            layers.append((forward.bind(factories.init()), gradient, state[kind.__name__]))

        steps = config.micro_batches
        with addons.pipelined_execution(steps) if pipelined else contextlib.nullcontext() as pipeline:
            stage = pipeline.stage if pipelined else contextlib.nullcontext
            with stage(0):
                next_seed, embed_seed, block_seed = ops.split_random_seed(seed, 3)
                ops.var_updates.copy_var_update_(seed, next_seed)
                calls = [layers[0][0].call_with_info(ops.host_load(inputs.tokens), embed_seed)]
            with stage(1):
                calls.append(layers[1][0].call_with_info(calls[0].outputs[0], block_seed))
            with stage(2):
                calls.append(layers[2][0].call_with_info(calls[1].outputs[0], ops.host_load(inputs.labels)))
                loss = store(calls[2].outputs[0])
            incoming = [1.0]
            for number, call, (_, gradient, means) in zip((2, 3, 4), calls[::-1], layers[::-1], strict=True):
                info = gradient.grad_graph_info
                with stage(number):
                    saved = (
                        pipeline.stash_and_restore_activations(call, info)
                        if pipelined
                        else info.inputs_dict(call)
                    )
                    incoming = gradient.bind(means).call(*incoming, args=saved)
    if not pipelined:
        addons.transforms.repeat_graph.repeat_graph(ir.main_graph, steps)
    apply_pre_alias_patterns(ir)

    with addons.TaskSession(inputs, [loss], state, ir=ir, device_desc="ipu_model") as session:
        tokens, labels = (gpt.for_replicas(config, part) for part in (windows[:, :-1], windows[:, 1:]))
        return session.run({inputs.tokens: tokens, inputs.labels: labels})[loss], snapshot(session)


def test_a_pipeline_gives_the_losses_and_gradients_of_a_plain_loop():
    config = replace(SMALL, micro_batches=10)
    windows = gpt.sample(config, TEXT, 0)
    losses, gradients = accumulated_gradients(config, windows, pipelined=True)
    plain_losses, plain_gradients = accumulated_gradients(config, windows, pipelined=False)
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-6)
    for name, gradient in plain_gradients.items():
        assert gradient.any()
        np.testing.assert_allclose(gradients[name], gradient, rtol=1e-4, atol=1e-7, err_msg=name)


def test_the_command_resumes_from_its_checkpoint(tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text(PROSE)
    command = ["train_gpt.py", str(tmp_path / "text.txt"), "--checkpoint", str(tmp_path / "saved")]
    command += [
        "--layers",
        "1",
        "--width",
        "8",
        "--sequence",
        "4",
        "--tensor-parallel",
        "1",
        "--data-parallel",
        "1",
        "--dropout",
        "0",
    ]
    for steps in ("2", "3"):
        monkeypatch.setattr(sys, "argv", [*command, "--dropout=0", "--steps", steps])
        gpt.main()
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == ["step 1", "step 2", "step 3"]

    (tmp_path / "saved" / "session_info.json").unlink()
    with pytest.raises(SystemExit):
        gpt.main()
    assert "has weights but no session_info.json" in capsys.readouterr().err


def test_line_ends_split_accents_and_a_byte_order_mark_do_not_change_the_text(tmp_path):
    (tmp_path / "windows.txt").write_bytes("e\u0301én\r\ntwee\r\n".encode("utf-8-sig"))
    assert gpt.read_text(tmp_path / "windows.txt", 4).tobytes() == "één\ntwee\n".encode()


@pytest.mark.parametrize(
    ("content", "fault"), [("some words".encode("utf-16"), "is not UTF-8"), (b"four", "has 4 bytes")]
)
def test_text_that_cannot_be_used_is_refused_by_name(tmp_path, content, fault):
    (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"book.txt {fault}"):
        gpt.read_text(tmp_path / "book.txt", 4)
