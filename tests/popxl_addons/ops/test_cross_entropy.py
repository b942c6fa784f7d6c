import numpy as np
import pytest
import torch

import popart
import popxl
from popxl_addons.ops import cross_entropy, cross_entropy_with_grad
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.cross_entropy_sharded_wr_loss import cross_entropy_sharded_wr_loss
from tests.harness import evaluate, gradients, load, store

RNG = np.random.default_rng(0)
LOGITS = (2 * RNG.normal(size=(6, 12))).astype("float32")
LABELS = np.int32([0, 11, 5, 7, 5, 3])
ROW_GRADIENTS = RNG.normal(size=6).astype("float32")
REDUCTIONS = ["mean", "sum", "none"]


def incoming(reduction):
    return ROW_GRADIENTS if reduction == "none" else np.array(1.5, "float32")


def reference(logits, labels, dy, reduction, ignore_index=None):
    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    ignored = -100 if ignore_index is None else ignore_index
    loss = torch.nn.functional.cross_entropy(
        x, torch.tensor(labels).long(), ignore_index=ignored, reduction=reduction
    )
    loss.backward(torch.tensor(dy).double().expand(loss.shape))
    return loss.detach().numpy(), x.grad.numpy()


def on_each(a, replicas):
    return np.stack([a] * replicas)


def shard(logits, labels, pieces):
    offsets = np.arange(pieces, dtype="int32") * (logits.shape[1] // pieces)
    return np.stack(np.split(logits, pieces, axis=1)), labels - offsets[:, None], offsets


@pytest.mark.parametrize(
    ("reduction", "ignore_index", "label_type"),
    [("mean", None, "uint32"), ("mean", 5, "int32"), ("sum", 5, "uint32"), ("none", 5, "int32")],
)
def test_unsharded_loss_and_gradient_match_torch(reduction, ignore_index, label_type):
    def function(x, labels):
        return cross_entropy(x, labels, ignore_index, reduction)

    def both(x, labels):
        return function(x, labels), *cross_entropy_with_grad(x, labels, 8, ignore_index, reduction)

    arrays, dy = [LOGITS, LABELS.astype(label_type)], incoming(reduction)
    loss, fused_loss, scaled = evaluate(both, *arrays)
    (dx,) = gradients(function, arrays, [dy], wrt=[0])
    expected_loss, expected_dx = reference(LOGITS, LABELS, dy, reduction, ignore_index)
    np.testing.assert_allclose([loss, fused_loss], [expected_loss] * 2, rtol=1e-3)
    np.testing.assert_allclose(dx, expected_dx, atol=1e-5)
    np.testing.assert_allclose(scaled, reference(LOGITS, LABELS, 8.0, reduction, ignore_index)[1], atol=1e-5)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("ignore_index", "label_type"), [(None, "int32"), (5, "uint32")])
def test_sharded_loss_and_gradient_match_torch(reduction, ignore_index, label_type):
    def function(x, labels, ignored=None):
        return cross_entropy_sharded_loss(x, labels, ignored, reduction=reduction)

    logits, labels, offsets = shard(LOGITS, LABELS, 3)
    arrays = [logits, labels.astype(label_type), *([ignore_index - offsets] if ignore_index else [])]
    dy = incoming(reduction)
    loss = evaluate(function, *arrays, replicas=3)
    (dx,) = gradients(function, arrays, [on_each(dy, 3)], wrt=[0], replicas=3)
    expected_loss, expected_dx = reference(LOGITS, LABELS, dy, reduction, ignore_index)
    np.testing.assert_allclose(loss, on_each(expected_loss, 3), rtol=1e-5)
    np.testing.assert_allclose(np.hstack(dx), expected_dx, atol=1e-6)


def test_sharded_groups_are_independent_and_gradients_are_local():
    def function(x, labels):
        return cross_entropy_sharded_loss(x, labels, None, popxl.gir().replica_grouping(2, 2), "sum")

    batches = [(LOGITS[:3], LABELS[:3]), (LOGITS[3:], LABELS[3:])]
    shards = [shard(*batch, 2) for batch in batches]
    arrays = [np.stack([shards[r % 2][k][r // 2] for r in range(4)]) for k in (0, 1)]
    dy = np.float32([1, 2, 3, 4])
    loss = evaluate(function, *arrays, replicas=4)
    (dx,) = gradients(function, arrays, [dy], wrt=[0], replicas=4)
    for r in range(4):
        expected_loss, expected_dx = reference(*batches[r % 2], dy[r], "sum")
        np.testing.assert_allclose(loss[r], expected_loss, rtol=1e-5)
        np.testing.assert_allclose(dx[r], np.hsplit(expected_dx, 2)[r // 2], atol=1e-5)


def test_sharded_loss_at_the_extremes():
    inf = np.inf
    whole = np.float16([[6e4, 0, 0, 0], [6e4, 0, 0, 0], [1, 1, -inf, -inf], [1, 2, 3, 4]])
    logits, labels, _ = shard(whole, np.int32([3, 2, 0, 9]), 2)

    def losses(x, labels):
        return [
            cross_entropy_sharded_loss(x, labels, reduction="none"),
            cross_entropy_sharded_loss(x, labels),
            cross_entropy_sharded_loss(x, labels * 0, ignore_index=0),
        ]

    rows, mean, all_ignored = evaluate(losses, logits, labels, replicas=2)
    assert rows.dtype == mean.dtype == np.float16
    np.testing.assert_allclose(rows, on_each([6e4, 6e4, np.log(2), 0], 2), rtol=1e-3)
    np.testing.assert_allclose(mean, [3e4, 3e4], rtol=1e-3)
    np.testing.assert_array_equal(all_ignored, [0, 0])


def zeros(shape, dtype=popxl.float32):
    return popxl.constant(np.zeros(shape), dtype)


@pytest.mark.parametrize(("logits", "labels"), [((2, 3, 4), (2,)), ((2, 4), (2, 1)), ((2, 4), (3,))])
def test_mismatched_logits_and_labels_are_refused(logits, labels):
    with popxl.Ir(2).main_graph:
        x, y = zeros(logits), zeros(labels, popxl.int32)
        with pytest.raises(popart.popart_exception, match="rows"):
            cross_entropy_sharded_loss(x, y)
        with pytest.raises(popart.popart_exception, match="rows"):
            cross_entropy_sharded_wr_loss([x], [y], [0])


def test_an_unknown_reduction_is_refused():
    with popxl.Ir(2).main_graph, pytest.raises(ValueError, match="reduction"):
        cross_entropy_sharded_loss(zeros((2, 4)), zeros(2, popxl.int32), reduction="max")


@pytest.mark.parametrize("cuts", [[], [2, 9]])
def test_pieces_within_a_replica_match_torch(cuts):
    pieces = np.hsplit(LOGITS, cuts)
    count = len(pieces)

    def function(*ts):
        return cross_entropy_sharded_wr_loss(ts[:count], ts[count:], [0] * count)

    arrays = [*pieces, *[LABELS] * count]
    expected_loss, expected_dx = reference(LOGITS, LABELS, ROW_GRADIENTS, "none")
    np.testing.assert_allclose(evaluate(function, *arrays), expected_loss, rtol=1e-5)
    dxs = gradients(function, arrays, [ROW_GRADIENTS], wrt=range(count))
    np.testing.assert_allclose(np.hstack(dxs), expected_dx, atol=1e-6)


def test_the_loss_is_on_the_first_ipu_and_each_gradient_on_its_own():
    ir = popxl.Ir()
    with ir.main_graph:
        logits = [popxl.ops.ipu_copy(zeros((2, 3)), ipu, 0) for ipu in (2, 1)]
        labels = [zeros(2, popxl.uint32)] * 2
        assert cross_entropy_sharded_wr_loss(logits, labels).ipu == 2
        graph = ir.create_graph(cross_entropy_sharded_wr_loss, logits, labels, ipus=[2, 1])
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:2])
    assert [t.ipu for t in info.graph.outputs] == [2, 1]


def test_pieces_that_do_not_belong_together_are_refused():
    with popxl.Ir().main_graph:
        x, y = zeros((2, 3)), zeros(2, popxl.int32)
        with pytest.raises(ValueError, match="inferred"):
            cross_entropy_sharded_wr_loss([x], [y])
        with pytest.raises(ValueError, match="2 pieces and 1 copies"):
            cross_entropy_sharded_wr_loss([x, x], [y], [0, 1])
        with pytest.raises(ValueError, match="2 tensors but 1 IPUs"):
            cross_entropy_sharded_wr_loss([x, x], [y, y], [0])
        for other in [(zeros((2, 3), popxl.float16), y), (zeros((4, 3)), zeros(4, popxl.int32))]:
            with pytest.raises(popart.popart_exception, match="dtypes and the rows"):
                cross_entropy_sharded_wr_loss([x, other[0]], [y, other[1]], [0, 1])


def test_the_mean_of_equal_sharded_losses_is_that_loss():
    # The other class is so much likelier that each row's loss is the difference of the logits.
    logits, labels, _ = shard(np.tile(np.float32([0, 128]), (41, 1)), np.zeros(41, np.int32), 2)
    assert evaluate(cross_entropy_sharded_loss, logits, labels, replicas=2).tolist() == [128, 128]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, labels: cross_entropy(x, labels, ignore_index=5),
        lambda x, labels: cross_entropy_with_grad(x, labels)[0],
        lambda x, labels: cross_entropy_sharded_wr_loss([x[:, :4], x[:, 4:]], [labels, labels]),
    ],
)
def test_a_label_that_is_no_class_is_named(loss):
    ir = popxl.Ir(2)
    with ir.main_graph:
        stream, labels = load((6,), popxl.int32)
        store(loss(popxl.constant(LOGITS), labels))
    with popxl.Session(ir, "ipu_model") as session:
        for label in (12, -100):
            with pytest.raises(popart.poplar_application_runtime_error, match=f"label {label} .* 12 classes"):
                session.run({stream: np.int32([LABELS, [*LABELS[1:], label]])})
        session.run({stream: on_each(LABELS, 2)})


def test_a_label_that_no_replica_has_costs_nothing_and_is_named(capsys):
    logits, labels, _ = shard(LOGITS, np.int32([0, 11, 5, 40, 5, 3]), 2)
    losses = evaluate(
        lambda x, y: cross_entropy_sharded_loss(x, y, reduction="none"), logits, labels, replicas=2
    )
    assert (losses[0] == 0).tolist() == [False, False, False, True, False, False]
    assert "label 40 " in capsys.readouterr().err


def test_labels_are_flattened_for_the_fused_gradient():
    def fused(x, labels, dy):
        return cross_entropy_with_grad(x, labels, dy, reduction="none")

    loss, dx = evaluate(fused, LOGITS, LABELS.reshape(2, 3), ROW_GRADIENTS.reshape(2, 3))
    expected_loss, expected_dx = reference(LOGITS, LABELS, ROW_GRADIENTS, "none")
    np.testing.assert_allclose(loss, expected_loss.reshape(2, 3), rtol=1e-3)
    np.testing.assert_allclose(dx, expected_dx, atol=1e-5)
