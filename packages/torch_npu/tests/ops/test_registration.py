"""What every op owes to `torch.library`: its schema, fake kernel and autograd entry."""

import pytest
import torch
from calls import CALLS, GRADIENTS, codes, floats, halves
from test_errors import VALID
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from helpers import npu

EVERY_CALL = CALLS | VALID


def fresh_arguments(name):
    """Copies, in the schema's order: positional ones, and then keywords."""
    given = tree_map_only(torch.Tensor, torch.clone, EVERY_CALL[name])
    for differentiable in GRADIENTS.get(name, ()):
        given[differentiable].requires_grad_()
    if name == "npu_quantize":
        given["self"] = given.pop("input")
    parameters = getattr(torch.ops.npu, name).default._schema.arguments
    positional = [given.pop(p.name, p.default_value) for p in parameters if not p.kwarg_only]
    return tuple(positional), given


def test_every_op_has_a_call():
    ops = {name for name in torch_npu.__all__ if "npu_" in name or "scatter" in name}
    assert {*EVERY_CALL} == ops - {"get_npu_format"}


@pytest.mark.parametrize("name", EVERY_CALL)
def test_the_schema_and_the_fake_kernel_describe_the_op(name):
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(getattr(torch.ops.npu, name), *fresh_arguments(name), test_utils=checks)


@pytest.mark.manual
@pytest.mark.parametrize("name", EVERY_CALL)
def test_the_whole_of_opcheck(name):
    # torch's check of the autograd registration refuses gradients on any device but its own.
    checks = {"test_utils": ("test_aot_dispatch_dynamic",)} if name in GRADIENTS else {}
    torch.library.opcheck(getattr(torch.ops.npu, name), *fresh_arguments(name), **checks)


@pytest.mark.manual
@pytest.mark.parametrize("name", EVERY_CALL)
def test_each_op_compiles_whole(name):
    def run(args, kwargs):
        return getattr(torch_npu, name)(*args, **kwargs), [a for a in args if isinstance(a, torch.Tensor)]

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*fresh_arguments(name)), run(*fresh_arguments(name)), rtol=0, atol=0)


def test_the_default_compiler_keeps_results_writes_and_gradients():
    def layer(x, gamma, cache):
        y = torch_npu.npu_rms_norm(x * 2, gamma)[0]
        torch_npu.scatter_update_(cache[:1], position, y.detach(), 1)
        return torch_npu.npu_fusion_attention(y, y, y, 2, "BSH")[0].sum()

    x, gamma, position, results = floats(1, 3, 8).requires_grad_(), floats(8), npu([1]), []
    for function in (layer, torch.compile(layer, fullgraph=True)):
        cache = torch.zeros(2, 5, 8, device="npu")
        loss = function(x, gamma, cache)
        results.append((loss, cache, torch.autograd.grad(loss, x)))
    assert results[1][1].any()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", CALLS)
def test_only_the_first_output_of_a_differentiable_op_has_a_gradient(name):
    args, kwargs = fresh_arguments(name)
    if name not in GRADIENTS and not getattr(torch.ops.npu, name).default._schema.is_mutable:
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.requires_grad_()
    with torch.device("npu"), torch.autocast("npu"):
        outputs = [t for t in tree_leaves(getattr(torch_npu, name)(*args, **kwargs)) if torch.is_tensor(t)]
    assert [t.requires_grad for t in outputs] == [i == 0 and name in GRADIENTS for i in range(len(outputs))]


@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_on_the_wrong_device_is_refused_by_name(name):
    for parameter, value in CALLS[name].items():
        if torch.is_tensor(tree_leaves(value)[0]):
            moved = tree_map_only(torch.Tensor, lambda t: t.cpu() if t.is_npu else t.npu(), value)
            with pytest.raises(RuntimeError, match=f"^{name}: `{parameter}` must be on the"):
                getattr(torch_npu, name)(**CALLS[name] | {parameter: moved})


@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_of_a_type_that_the_chip_lacks_is_refused(name):
    for parameter, value in CALLS[name].items():
        if torch.is_tensor(tree_leaves(value)[0]):
            wide = tree_map_only(torch.Tensor, torch.Tensor.double, value)
            with pytest.raises(RuntimeError, match=f"^{name}: `{parameter}` must have dtype"):
                getattr(torch_npu, name)(**CALLS[name] | {parameter: wide})


_FIA = "npu_fused_infer_attention_score"
BROKEN = [
    ("npu_rms_norm", {"gamma": floats(3)}),
    ("npu_add_rms_norm", {"gamma": floats(8)}),
    ("npu_add_rms_norm_quant", {"axis": 1}),
    ("npu_add_rms_norm_quant", {"dst_type": torch_npu.hifloat8}),
    ("npu_add_rms_norm_dynamic_quant", {"output_mask": [False, False]}),
    ("npu_add_rms_norm_dynamic_quant", {"smooth_scale1": halves(8), "output_mask": [False, True]}),
    ("npu_swiglu", {"self": floats(3, 8), "dim": 0}),
    ("npu_clipped_swiglu", {"dim": 0}),
    ("npu_clipped_swiglu", {"group_index": npu([2, 2])}),
    ("npu_dequant_swiglu_quant", {"weight_scale": None}),
    ("npu_dequant_swiglu_quant", {"bias": codes(8, dtype=torch.int32)}),
    ("npu_kronecker_quant", {"clip_ratio": 0.0}),
    ("npu_rotary_mul", {"rotate": floats(4, 4)}),
    ("npu_rotary_mul", {"r1": floats(3, 1, 1)}),
    ("npu_apply_rotary_pos_emb", {"layout": "BNSD"}),
    ("npu_mrope", {"mrope_section": [1, 1, 2]}),
    ("npu_mrope", {"positions": npu([[0, 1], [2, 3], [4, 5]])}),
    ("npu_grouped_matmul", {"group_type": None}),
    ("npu_grouped_matmul", {"split_item": 0}),
    ("npu_grouped_matmul", {"group_list": npu([3, 2])}),
    ("npu_grouped_matmul", {"group_list": npu([3, 3]), "group_list_type": 1}),
    ("npu_grouped_matmul", {"group_list": None}),
    ("npu_grouped_matmul", {"scale": [floats(2, 8)]}),
    ("npu_grouped_matmul", {"act_type": 1}),
    ("npu_grouped_matmul", {"x": []}),
    ("npu_grouped_matmul_swiglu_quant_v2", {"smooth_scale": floats(2)}),
    ("npu_grouped_matmul_swiglu_quant_v2", {"quant_dtype": torch.float16}),
    ("npu_grouped_matmul_swiglu_quant", {"bias": floats(2, 32)}),
    ("npu_moe_gating_top_k_softmax", {"k": 5}),
    ("npu_moe_gating_top_k", {"k": 5}),
    ("npu_moe_gating_top_k", {"group_count": 3}),
    ("npu_moe_gating_top_k", {"renorm": 1}),
    ("npu_moe_init_routing", {"row_idx": npu([[0, 1], [2, 3], [4, 6]], torch.int32)}),
    ("npu_moe_init_routing_v2", {"expert_num": -1}),
    ("npu_moe_init_routing_v2", {"drop_pad_mode": 1}),
    ("npu_moe_finalize_routing", {"skip1": None, "skip2": floats(3, 4)}),
    ("npu_moe_finalize_routing", {"export_for_source_row": None}),
    ("npu_moe_token_permute", {"padded_mode": True}),
    ("npu_moe_token_unpermute", {"sorted_indices": npu([0, 1, 2, 3, 4, 6])}),
    ("npu_fusion_attention", {"keep_prob": 0.9}),
    ("npu_fusion_attention", {"actual_seq_kvlen": [3, 7]}),
    ("npu_fusion_attention", {"atten_mask": codes(5, 6), "sparse_mode": 3}),
    ("npu_fusion_attention", {"atten_mask": codes(2, 6)}),
    (_FIA, {"atten_mask": None, "sparse_mode": 3}),
    (_FIA, {"block_table": npu([[2, 3], [1, 0]], torch.int32)}),
    (_FIA, {"actual_seq_lengths_kv": None}),
    (_FIA, {"key_antiquant_scale": None, "key": codes(3, 2, 4), "value": codes(3, 2, 4)}),
    (_FIA, {"key_antiquant_mode": 1}),
    ("_npu_paged_attention", {"context_lens": torch.tensor([5, 2], dtype=torch.int32)}),
    ("npu_scatter_pa_kv_cache", {"slot_mapping": npu([1, 2, 1])}),
    ("npu_scatter_pa_kv_cache", {"slot_mapping": npu([1, 2, 15])}),
    ("scatter_update_", {"indices": npu([0, 4])}),
    ("scatter_update_", {"indices": npu([[1, 0], [1, 1]])}),
    ("scatter_update", {"axis": -3}),
    ("npu_quant_scatter", {"axis": 2}),
    ("npu_scatter_nd_update_", {"indices": npu([[1], [1]])}),
    ("npu_scatter_nd_update", {"indices": npu([[-1], [1]])}),
]


@pytest.mark.parametrize(("name", "changes"), BROKEN, ids=[f"{n}-{'-'.join(c)}" for n, c in BROKEN])
def test_a_broken_constraint_names_its_argument_and_writes_nothing(name, changes):
    arguments = CALLS[name] | changes
    before = tree_map_only(torch.Tensor, torch.clone, arguments)
    with pytest.raises(RuntimeError, match=f"^{name}: `{next(iter(changes))}` must "):
        getattr(torch_npu, name)(**arguments)
    for now, then in zip(tree_leaves(arguments), tree_leaves(before), strict=True):
        assert not torch.is_tensor(now) or torch.equal(now, then)
