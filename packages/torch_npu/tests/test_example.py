import runpy
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[3] / "examples"
EXAMPLE = runpy.run_path(str(EXAMPLES / "npu_moe.py"))


def test_the_decoder_follows_transformers(capsys):
    runpy.run_path(str(EXAMPLES / "npu_decoder.py"))["main"](["--tokens", "48"])
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 0.02


def test_it_reports_a_small_error(capsys):
    EXAMPLE["main"]()
    assert 0 < float(capsys.readouterr().out.split()[-1].removesuffix("%")) < 3


def test_int8_follows_a_plain_loop_when_most_experts_are_idle():
    torch.manual_seed(0)
    x, router, up, down = (
        torch.randn(2, 16),
        torch.randn(16, 8),
        torch.randn(8, 16, 32),
        torch.randn(8, 32, 16),
    )
    expected = torch.zeros_like(x)
    for token, row in enumerate(x):
        scores, experts = (row @ router).topk(2)
        for weight, expert in zip(scores.softmax(0), experts, strict=True):
            expected[token] += weight * torch.nn.functional.silu(row @ up[expert]) @ down[expert]
    result = EXAMPLE["mixture_of_experts"](x.npu(), router.npu(), up.npu(), down.npu(), int8=True)
    assert (result.cpu() - expected).norm() < 0.03 * expected.norm()
