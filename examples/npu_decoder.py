"""Run a mixture-of-experts decoder in W8A8 on the emulated npu, and compare it with transformers.

Every layer is written in Ascend's ops: weights and activations are int8, and keys and values live in a
paged cache. Needs transformers and the `abele-npu` package: `pip install ./packages/torch_npu`.

    python examples/npu_decoder.py    # a small random model
    python examples/npu_decoder.py --model ibm-granite/granite-3.1-1b-a400m-instruct --text some.txt
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer, GraniteMoeConfig, GraniteMoeForCausalLM

import torch_npu

DTYPE = torch.bfloat16
BLOCK_SIZE = 16
DECODED_TOKENS = 16
# What the chip takes as the causal mask of a sequence of any length. True hides a key.
CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()


def to_npu(weight: Tensor) -> Tensor:
    return weight.detach().to("npu", DTYPE)


class Int8Weight(NamedTuple):
    codes: Tensor
    scale: Tensor

    @classmethod
    def of(cls, weight: Tensor, factor: float = 1.0) -> "Int8Weight":
        """Turn torch's (..., out, in) into (..., in, out), with a scale for each output times `factor`."""
        codes, scale = torch_npu.npu_dynamic_quant(to_npu(weight))
        return cls(codes.mT, scale * factor)

    def multiply(self, codes: Tensor, scale: Tensor) -> Tensor:
        return torch_npu.npu_quant_matmul(
            codes, self.codes, self.scale, pertoken_scale=scale, output_dtype=DTYPE
        )


class Step(NamedTuple):
    """Where the new tokens of a sequence go."""

    positions: Tensor
    slots: Tensor
    block_table: Tensor
    length: int


class Attention:
    def __init__(self, module: Any, config: GraniteMoeConfig, blocks: int, cos_sin: Tensor) -> None:
        self.config, self.cos_sin, self.width = config, cos_sin, cos_sin.shape[1]
        projections = [module.q_proj.weight, module.k_proj.weight, module.v_proj.weight]
        self.qkv, self.sizes = Int8Weight.of(torch.cat(projections)), [len(p) for p in projections]
        self.output = Int8Weight.of(module.o_proj.weight, config.residual_multiplier)
        shape = (2, blocks, BLOCK_SIZE, config.num_key_value_heads, self.width)
        self.keys, self.values = torch.zeros(shape, dtype=DTYPE, device="npu")

    def __call__(self, codes: Tensor, scale: Tensor, step: Step) -> Tensor:
        q, k, v = self.qkv.multiply(codes, scale).split(self.sizes, dim=1)
        q, k = torch_npu.npu_mrope(step.positions, q, k, self.cos_sin, self.width)
        q, k, v = (x.unflatten(1, (-1, self.width)) for x in (q, k, v))
        torch_npu.npu_scatter_pa_kv_cache(k, v, self.keys, self.values, step.slots, cache_mode="Norm")
        attended, _ = torch_npu.npu_fused_infer_attention_score(
            q,
            self.keys.flatten(2),
            self.values.flatten(2),
            input_layout="TND",
            num_heads=self.config.num_attention_heads,
            num_key_value_heads=self.config.num_key_value_heads,
            scale=self.config.attention_multiplier,
            atten_mask=CAUSAL_MASK,
            sparse_mode=3,
            block_table=step.block_table,
            block_size=BLOCK_SIZE,
            actual_seq_lengths=[len(q)],
            actual_seq_lengths_kv=[step.length],
        )
        return self.output.multiply(*torch_npu.npu_dynamic_quant(attended.flatten(1)))


class Experts:
    def __init__(self, module: Any, config: GraniteMoeConfig) -> None:
        self.config = config
        self.router = to_npu(module.router.weight).T
        self.gate_up = Int8Weight.of(module.experts.gate_up_proj)
        down = Int8Weight.of(module.experts.down_proj, config.residual_multiplier)
        # A grouped product gives bfloat16 only if its scale is bfloat16.
        self.down = Int8Weight(down.codes, down.scale.to(DTYPE))

    def __call__(self, x: Tensor) -> Tensor:
        (logits,) = torch_npu.npu_grouped_matmul([x.float()], [self.router.float()], group_type=-1)
        weights, experts, _ = torch_npu.npu_moe_gating_top_k(logits, self.config.num_experts_per_tok)
        weights /= weights.sum(dim=1, keepdim=True)
        codes, places, ends, scale = torch_npu.npu_moe_init_routing_v2(
            x, experts, expert_num=self.config.num_local_experts, expert_tokens_num_flag=True, quant_mode=1
        )
        codes, scale = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            codes, [self.gate_up.codes], [self.gate_up.scale], scale, ends
        )
        (rows,) = torch_npu.npu_grouped_matmul(
            [codes],
            [self.down.codes],
            scale=[self.down.scale],
            per_token_scale=[scale],
            group_list=ends,
            group_type=0,
            split_item=2,
            output_dtype=DTYPE,
        )
        return torch_npu.npu_moe_token_unpermute(rows, places, weights)


class Decoder:
    """A Granite mixture-of-experts model, with a cache for one sequence of up to `capacity` tokens."""

    def __init__(self, model: Any, capacity: int) -> None:
        self.config = config = model.config
        blocks = -(-capacity // BLOCK_SIZE)
        # A server hands out whichever blocks are free, so they need not be in order.
        self.block_table, self.length = torch.randperm(blocks, dtype=torch.int32).npu(), 0
        angles = torch.arange(capacity)[:, None] * model.model.rotary_emb.inv_freq
        cos_sin = to_npu(torch.cat([angles.cos(), angles.sin()], dim=1))
        self.layers = [
            (
                to_npu(layer.input_layernorm.weight),
                Attention(layer.self_attn, config, blocks, cos_sin),
                to_npu(layer.post_attention_layernorm.weight),
                Experts(layer.block_sparse_moe, config),
            )
            for layer in model.model.layers
        ]
        self.embedding, self.norm = to_npu(model.model.embed_tokens.weight), to_npu(model.model.norm.weight)
        self.head = to_npu(model.lm_head.weight).T

    def __call__(self, tokens: Tensor) -> Tensor:
        """Append `tokens` to the sequence, and return the logits that follow each."""
        positions = torch.arange(self.length, self.length + len(tokens), device="npu")
        self.length += len(tokens)
        slots = self.block_table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        step, epsilon = Step(positions, slots, self.block_table[None], self.length), self.config.rms_norm_eps

        update = self.embedding[tokens.npu()] * self.config.embedding_multiplier
        residual = torch.zeros_like(update)
        for attention_norm, attention, experts_norm, experts in self.layers:
            codes, _, residual, scale, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
                residual, update, attention_norm, epsilon=epsilon
            )
            update = attention(codes, scale, step)
            x, _, residual = torch_npu.npu_add_rms_norm(residual, update, experts_norm, epsilon)
            update = experts(x)
        x, _, _ = torch_npu.npu_add_rms_norm(residual, update, self.norm, epsilon)
        # The head stays in bfloat16, as it does in W8A8 checkpoints.
        (logits,) = torch_npu.npu_grouped_matmul([x], [self.head], group_type=-1)
        return logits.float() / self.config.logits_scaling


def small_model() -> GraniteMoeForCausalLM:
    config = GraniteMoeConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=8,
        num_experts_per_tok=4,
        attention_multiplier=0.25,
        embedding_multiplier=3.0,
        residual_multiplier=0.5,
        logits_scaling=0.5,
        initializer_range=0.15,
    )
    return GraniteMoeForCausalLM(config).eval()


@torch.inference_mode()
def compare(model: Any, tokens: Tensor) -> tuple[float, float]:
    """The mean KL divergence from `model`, and the share of tokens at which both predict the same."""
    expected = model(tokens[None]).logits[0].log_softmax(dim=1)
    decoder = Decoder(model, capacity=len(tokens))
    prompt, decoded = tokens[:-DECODED_TOKENS], tokens[-DECODED_TOKENS:]
    found = torch.cat([decoder(part) for part in (prompt, *decoded.split(1))]).cpu().log_softmax(dim=1)
    divergence = (expected.exp() * (expected - found)).sum(dim=1).mean()
    return float(divergence), float((found.argmax(dim=1) == expected.argmax(dim=1)).float().mean())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a Granite mixture-of-experts model (default: a small random one)")
    parser.add_argument("--text", type=Path, help="the text that --model reads (default: this program)")
    parser.add_argument("--tokens", type=int, default=384, help="how many tokens to compare at most")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    if options.model is None:
        model = small_model()
        tokens = torch.randint(model.config.vocab_size, (options.tokens,))
    else:
        model = GraniteMoeForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        text = (options.text or Path(__file__)).read_text(encoding="utf-8")
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        tokens = torch.tensor(tokenizer(text, truncation=True, max_length=options.tokens).input_ids)
    if len(tokens) <= DECODED_TOKENS:
        parser.error(f"the comparison needs more than {DECODED_TOKENS} tokens")
    divergence, agreement = compare(model, tokens)
    print(f"{len(tokens)} tokens, the last {DECODED_TOKENS} of them decoded one at a time")
    print(f"Same most likely token: {agreement:.1%}")
    print(f"KL divergence from transformers in float32: {divergence:.4f}")


if __name__ == "__main__":
    main()
