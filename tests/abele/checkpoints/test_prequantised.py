"""Folders that GPTQ, AWQ, compressed-tensors and MLX quantised.

The first tests pack words one by one, as each format's description has it. The manual ones use each tool.
"""

import importlib.util
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import abele
from abele._progress import silent
from abele.loading import open_quantised
from tests.abele.small_models import TOKENS, edit_json, logits_of, make_model

GROUP = 32


def words(numbers, bits):
    """Each row as a stream of bits, with the first number lowest."""
    rows = [sum(int(n) << bits * place for place, n in enumerate(row)) for row in numbers]
    length = -(-numbers.shape[1] * bits // 32) * 4
    return torch.tensor(np.stack([np.frombuffer(row.to_bytes(length, "little"), "<i4") for row in rows]))


def as_gptq(codes, zeros, scales, groups, bits):
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits), "scales": scales.T}
    return parts | {"g_idx": groups, "bias": torch.zeros(len(codes))}


def as_awq(codes, zeros, scales, groups, bits):
    def shuffled(x):
        return words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), bits)

    return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.T}


def as_compressed(codes, zeros, scales, groups, bits):
    parts = {
        "packed": words(codes, bits),
        "scale": scales,
        "zero_point": words(zeros.T, bits).T,
        "g_idx": groups,
    }
    return {f"weight_{name}": x for name, x in (parts | {"shape": torch.tensor(codes.shape)}).items()}


def as_mlx(codes, zeros, scales, groups, bits):
    return {"weight": words(codes, bits).view(torch.uint32), "scales": scales, "biases": -zeros * scales}


def compressed_settings(bits, **more):
    weights = {"num_bits": bits, "group_size": GROUP, "strategy": "group", "symmetric": False}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights, **more}}}


def replace_linears(folder, model, settings, parts_of):
    """Store each linear layer of the blocks as the tensors that `parts_of(module)` gives."""
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": x.contiguous().clone() for part, x in parts_of(module).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **settings)


def random_codes(module, bits, scattered=False):
    """Give `module` weights that are on a grid, and return their codes, zero points, scales and groups."""
    rows, columns = module.weight.shape
    groups = (torch.randperm(columns) if scattered else torch.arange(columns)).int() // GROUP
    codes, zeros = (
        torch.randint(0, 2**bits, (rows, columns)),
        torch.randint(1, 2**bits, (rows, columns // GROUP)),
    )
    # Powers of two keep MLX's biases exact in float16.
    scales = (2.0 ** -torch.randint(bits + 1, bits + 4, zeros.shape)).half()
    module.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
    return codes, zeros, scales, groups


def quantised_by(folder, pack, bits, settings, scattered=False):
    model = make_model(folder, num_hidden_layers=1)
    replace_linears(
        folder, model, settings, lambda module: pack(*random_codes(module, bits, scattered), bits)
    )
    return model


def assert_same_weights(folder, reference):
    model, expected = open_quantised(str(folder), silent), reference.state_dict()
    for spec in model.architecture.weights.values():
        np.testing.assert_array_equal(
            model.weights.floats(spec), torch.cat([expected[p.name] for p in spec.pieces])
        )


def gptq_settings(bits, **more):
    return {"quantization_config": {"quant_method": "gptq", "bits": bits, "group_size": GROUP, **more}}


AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}}
CASES = {
    "gptq-3": (as_gptq, 3, gptq_settings(3)),
    "gptq-8": (as_gptq, 8, gptq_settings(4, dynamic={"+:.*": {"bits": 8}})),
    "awq": (as_awq, 4, AWQ),
    "compressed-4": (as_compressed, 4, {"quantization_config": compressed_settings(4)}, True),
    "compressed-8": (as_compressed, 8, {"quantization_config": compressed_settings(8)}),
    "mlx-4": (as_mlx, 4, {"quantization": {"bits": 4, "group_size": GROUP}}),
    "mlx-6": (as_mlx, 6, {"quantization": {"bits": 6, "group_size": GROUP}}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_weights_are_exact(tmp_path, case):
    assert_same_weights(tmp_path, quantised_by(tmp_path, *case))


def test_act_order_runs_but_is_not_cut_over_replicas(tmp_path):
    reference = quantised_by(tmp_path, as_gptq, 4, gptq_settings(4, desc_act=True), scattered=True)
    np.testing.assert_allclose(abele.load(tmp_path).logits(TOKENS), logits_of(reference, TOKENS), atol=1e-4)
    with pytest.raises(abele.AbeleError, match="act-order"):
        abele.load(tmp_path, replicas=2).logits(TOKENS, cache=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (gptq_settings(8), r"qweight .* needs integers \(16, 64\)"),
        (gptq_settings(4, checkpoint_format="marlin"), "checkpoint_format to 'marlin'"),
        ({"quantization_config": AWQ["quantization_config"] | {"version": "gemv"}}, "version to 'gemv'"),
        (
            {"quantization_config": compressed_settings(8, input_activations={"num_bits": 8})},
            "input_activations",
        ),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(tmp_path, settings, message):
    quantised_by(tmp_path, as_gptq, 4, settings)
    with pytest.raises(abele.AbeleError, match=message):
        abele.load(tmp_path)


def only_the_layer(package, module, monkeypatch):
    """A module of a tool whose own `__init__` needs an older transformers."""
    monkeypatch.setitem(
        sys.modules, package, importlib.util.module_from_spec(importlib.util.find_spec(package))
    )
    return importlib.import_module(f"{package}.{module}")


@pytest.mark.manual
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_with_auto_gptq(tmp_path, monkeypatch, bits):
    QuantLinear = only_the_layer("auto_gptq", "nn_modules.qlinear.qlinear_cuda", monkeypatch).QuantLinear

    def parts_of(module):
        _, zeros, scales, groups = random_codes(module, bits, scattered=True)
        layer = QuantLinear(bits, GROUP, module.in_features, module.out_features, bias=False)
        layer.pack(module, scales.float(), zeros.float(), groups)
        return layer.state_dict()

    reference = make_model(tmp_path)
    replace_linears(tmp_path, reference, gptq_settings(bits, desc_act=True), parts_of)
    assert_same_weights(tmp_path, reference)


@pytest.mark.manual
def test_with_autoawq(tmp_path, monkeypatch):
    WQLinear_GEMM = only_the_layer("awq", "modules.linear.gemm", monkeypatch).WQLinear_GEMM

    def parts_of(module):
        _, zeros, scales, _ = random_codes(module, 4)
        return WQLinear_GEMM.from_linear(module, 4, GROUP, scales=scales.T, zeros=zeros.T).state_dict()

    reference = make_model(tmp_path)
    replace_linears(tmp_path, reference, AWQ, parts_of)
    assert_same_weights(tmp_path, reference)


@pytest.mark.manual
@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16"])
def test_with_compressed_tensors(tmp_path, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = make_model(tmp_path, hidden_size=128, intermediate_size=256)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for module in (m for m in model.modules() if hasattr(m, "weight_scale")):
        groups = module.weight.data.unflatten(1, (module.weight_scale.shape[1], -1))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), module.quantization_scheme.weights)
        module.weight_scale.data = scale
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS)
    np.testing.assert_allclose(abele.load(tmp_path).logits(TOKENS), expected, atol=2e-4)


@pytest.mark.manual
@pytest.mark.parametrize(("kind", "bits"), [("llama", 3), ("llama", 4), ("mixtral", 5), ("granitemoe", 8)])
def test_with_mlx(tmp_path, kind, bits):
    import mlx.core
    import mlx_lm

    make_model(tmp_path / "float", kind, tie_word_embeddings=bits == 4)
    edit_json(tmp_path / "float" / "config.json", rope_theta=1e6 if kind == "mixtral" else 1e4)
    mlx_lm.convert(str(tmp_path / "float"), str(tmp_path / "mlx"), quantize=True, q_bits=bits)
    expected = mlx_lm.load(str(tmp_path / "mlx"))[0](mlx.core.array([TOKENS]))[0]
    np.testing.assert_allclose(abele.load(tmp_path / "mlx").logits(TOKENS), expected, atol=2e-4)
