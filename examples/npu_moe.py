"""Run a mixture-of-experts layer in int8 on the emulated npu, and report its error against float.

Needs the `abele-npu` package: `pip install ./packages/torch_npu`.
"""

import torch
from torch import Tensor

import torch_npu

TOKENS, WIDTH, HIDDEN, EXPERTS, EXPERTS_PER_TOKEN = 256, 128, 512, 8, 2
TOP_CODE = 127


def float_linear(x: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    """Multiply each expert's run of `counts[e]` rows by its matrix in `weights` (E, in, out)."""
    return torch.cat([rows @ weight for rows, weight in zip(x.split(counts), weights, strict=True)])


def int8_linear(x: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    """`float_linear` with both operands rounded to int8."""
    # Each expert's input channels get their own steps, so that one loud channel costs the rest nothing.
    # A deployed model would take the peaks from calibration data, and quantise its weights once.
    peaks = [rows.abs().amax(dim=0) if len(rows) else x.new_ones(x.shape[1]) for rows in x.split(counts)]
    x_steps = torch.stack(peaks).clamp(min=1e-6) / TOP_CODE
    group_ends = torch.tensor(counts).cumsum(dim=0).npu()
    x_codes = torch_npu.npu_group_quant(x, 1 / x_steps, group_ends)

    outputs = []
    # The matmul can scale only its result, so the inputs' steps are folded into the weights.
    for rows, weight in zip(x_codes.split(counts), weights * x_steps[:, :, None], strict=True):
        if len(rows):
            steps = weight.abs().amax(dim=0) / TOP_CODE
            codes = torch_npu.npu_quantize(weight, steps, None, torch.qint8, axis=1)
            outputs.append(torch_npu.npu_quant_matmul(rows, codes, steps, output_dtype=torch.bfloat16))
    return torch.cat(outputs).float()


def mixture_of_experts(x: Tensor, router: Tensor, up: Tensor, down: Tensor, *, int8: bool) -> Tensor:
    """Send each token to its best experts, and sum their answers by the router's weights."""
    scores, experts = (x @ router).topk(EXPERTS_PER_TOKEN)
    order = experts.flatten().argsort(stable=True)
    tokens = order // EXPERTS_PER_TOKEN
    counts = experts.flatten().bincount(minlength=EXPERTS).tolist()

    linear = int8_linear if int8 else float_linear
    answers = linear(torch.nn.functional.silu(linear(x[tokens], up, counts)), down, counts)
    return torch.zeros_like(x).index_add(0, tokens, answers * scores.softmax(dim=1).flatten()[order, None])


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(TOKENS, WIDTH)
    router = torch.randn(WIDTH, EXPERTS) / WIDTH**0.5
    up = torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5
    down = torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5

    exact = mixture_of_experts(x, router, up, down, int8=False)
    quantised = mixture_of_experts(x.npu(), router.npu(), up.npu(), down.npu(), int8=True).cpu()
    print(f"{TOKENS} tokens, each through {EXPERTS_PER_TOKEN} of {EXPERTS} experts")
    print(f"Relative error of int8 against float32: {(quantised - exact).norm() / exact.norm():.2%}")


if __name__ == "__main__":
    main()
