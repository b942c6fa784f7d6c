"""transformers imports `torch_npu` whenever it is installed. Host results must not change."""

import json
import shutil

from helpers import PACKAGE, run_python

PROGRAM = """
import json, sys, torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import is_torch_npu_available

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
)
model, tokens = LlamaForCausalLM(config), torch.randint(3, 32, (2, 5))
padding = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
additive = torch.full((2, 1, 5, 5), -torch.inf).triu(1)
results = [model(tokens, attention_mask=mask).logits for mask in (None, padding, additive)]
results.append(model.generate(tokens, attention_mask=padding, max_new_tokens=4, do_sample=True))
model.gradient_checkpointing_enable()
model(tokens, labels=tokens).loss.backward()
torch.optim.AdamW(model.parameters()).step()
results.append(model.lm_head.weight)
results.extend(torch.utils.data.DataLoader(tokens, shuffle=True, pin_memory=True))
print(json.dumps({
    "available": is_torch_npu_available(),
    "results": [result.tolist() for result in results],
}))
"""


def test_transformers_gives_the_same_results_on_the_host(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "torch_npu")
    record = tmp_path / "abele_npu-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: abele-npu\nVersion: 0.1.0\n")
    (record / "top_level.txt").write_text("torch_npu\n")

    installed = json.loads(run_python("-c", PROGRAM, PYTHONPATH=str(tmp_path), ABELE_NPU_AVAILABLE=""))
    absent = json.loads(run_python("-c", f"import sys; sys.modules['torch_npu'] = None{PROGRAM}"))
    assert (installed.pop("available"), absent.pop("available")) == (True, False)
    assert installed == absent


def test_the_ops_need_only_torch():
    program = """
import sys
sys.modules.update(dict.fromkeys(["numpy", "jax", "popxl"]))
import torch, torch_npu
print(torch_npu.npu_dynamic_quant(torch.ones(1, 2).half().npu())[0].tolist())
"""
    assert run_python("-c", program) == "[[127, 127]]\n"
