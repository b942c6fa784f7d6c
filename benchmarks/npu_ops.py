"""Time each op of `abele-npu` as a ratio to the plain PyTorch expression of its formula on the host.

The sizes are those of Granite 3.1 1b-a400m on a prompt of 512 tokens. Times are CPU time on one thread.
"""

import argparse
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, int8, int32
from torch.nn.functional import scaled_dot_product_attention, silu
from torch.utils._pytree import tree_map_only

import torch_npu

TOKENS, WIDTH, HIDDEN, EXPERTS, PICKS, HEADS, KV_HEADS, HEAD = 512, 1024, 512, 32, 8, 16, 8, 64
SLOTS, SEQUENCES, BLOCK = TOKENS * PICKS, 16, 128
BATCH_SECONDS = 0.02

# A label, whose first word names the op; the op's call on the device; and the plain expression.
Case = tuple[str, Callable[[], Any], Callable[[], Any]]


def case(label: str, plain: Callable[[], Any], *args: Any, **kwargs: Any) -> Case:
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.npu(), (args, kwargs))
    if "context_lens" in kwargs:
        kwargs["context_lens"] = kwargs["context_lens"].cpu()
    return label, partial(getattr(torch_npu, label.split()[0]), *args, **kwargs), plain


def halves(*shape: int) -> Tensor:
    return torch.randn(shape).to(bfloat16)


def codes(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=int8)


def rounded(values: Tensor) -> Tensor:
    return values.round().clamp(-128, 127).to(int8)


def dynamic(values: Tensor, top: int = 127) -> tuple[Tensor, Tensor]:
    scale = values.abs().amax(-1, keepdim=True) / top
    return rounded(values / scale), scale


def pack(values: Tensor) -> Tensor:
    return ((values[..., ::2] & 15) | (values[..., 1::2] << 4)).view(int32)


def unpack(words: Tensor) -> Tensor:
    return torch.stack([(words.view(int8) << 4) >> 4, words.view(int8) >> 4], -1).flatten(-2)


def swiglu(values: Tensor) -> Tensor:
    a, b = values.chunk(2, -1)
    return silu(a) * b


def layer_cases() -> Iterator[Case]:
    x, other, gamma, scale = halves(TOKENS, WIDTH), halves(TOKENS, WIDTH), halves(WIDTH), halves(WIDTH)

    def norm(v: Tensor) -> Tensor:
        return v * (v.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gamma.float()

    def add_norm(quantise: Callable[[Tensor], Any]) -> Any:
        total = x.float() + other.float()
        return quantise(norm(total)), total.bfloat16()

    def clipped() -> Tensor:
        gate, up = x.float()[:, ::2].clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
        return (gate * (1.702 * gate).sigmoid() * (up + 1)).bfloat16()

    def gelu(v: Tensor) -> Tensor:
        return (v * (1.702 * v).sigmoid()).bfloat16()

    yield case("npu_rms_norm", lambda: norm(x.float()).bfloat16(), x, gamma)
    yield case("npu_add_rms_norm", lambda: norm((x + other).float()).bfloat16(), x, other, gamma)
    plain = partial(add_norm, lambda v: rounded(v / scale.float()))
    yield case("npu_add_rms_norm_quant", plain, x, other, gamma, scale, None)
    yield case("npu_add_rms_norm_dynamic_quant", partial(add_norm, dynamic), x, other, gamma)
    yield case("npu_swiglu", lambda: swiglu(x.float()).bfloat16(), x)
    yield case("npu_clipped_swiglu", clipped, x)
    yield case("npu_fast_gelu", lambda: gelu(x.float()), x)

    sums, counts = codes(SLOTS, 2 * HIDDEN).int(), torch.full((EXPERTS,), SLOTS // EXPERTS)
    weights, tokens = torch.rand(EXPERTS, 2 * HIDDEN), torch.rand(SLOTS, 1)
    yield case(
        "npu_dequant_swiglu_quant",
        lambda: dynamic(swiglu(sums * weights.repeat_interleave(counts, 0) * tokens)),
        sums,
        weight_scale=weights,
        activation_scale=tokens,
        group_index=counts,
        quant_mode=1,
    )
    squares, p = x.view(-1, 32, 32), halves(32, 32)

    def kronecker() -> Tensor:
        return pack(dynamic((p.float() @ (squares.float() @ p.float()).bfloat16().float()).flatten(1), 7)[0])

    yield case("npu_kronecker_quant", kronecker, squares, p, p)

    q, k, angle = x.view(TOKENS, HEADS, HEAD), halves(TOKENS, KV_HEADS, HEAD), halves(TOKENS, 1, HEAD)
    positions, table = torch.arange(TOKENS), angle[:, 0]

    def rope(v: Tensor, cos: Tensor = angle, sin: Tensor = angle) -> Tensor:
        v = v.float()
        return (
            v * cos.float() + torch.cat([-v[..., HEAD // 2 :], v[..., : HEAD // 2]], -1) * sin.float()
        ).bfloat16()

    def mrope() -> Any:
        cos, sin = (half.repeat(1, 1, 2) for half in table[positions, None].chunk(2, -1))
        return rope(q, cos, sin), rope(k, cos, sin)

    yield case("npu_rotary_mul", lambda: rope(q), q, angle, angle)
    yield case("npu_apply_rotary_pos_emb", lambda: (rope(q), rope(k)), q, k, angle, angle, "TND")
    yield case("npu_mrope", mrope, positions, x, k.flatten(1), table, HEAD)


def quantiser_cases() -> Iterator[Case]:
    x, scale, small = halves(SLOTS, WIDTH), torch.rand(WIDTH), codes(SLOTS, WIDTH)
    scales, counts = torch.rand(EXPERTS, WIDTH), torch.full((EXPERTS,), SLOTS // EXPERTS)

    def asymmetric() -> Tensor:
        v = x.float()
        low, high = v.amin(1, keepdim=True), v.amax(1, keepdim=True)
        step = (high - low) / 255
        return rounded(v / step + (127 - high / step))

    yield case(
        "npu_group_quant",
        lambda: rounded(x * scales.repeat_interleave(counts, 0)),
        x,
        scales,
        counts.cumsum(0),
    )
    yield case("npu_quantize", lambda: rounded(x / scale), x, scale, None, torch.qint8)
    yield case("npu_dynamic_quant", lambda: dynamic(x.float()), x)
    yield case("npu_dynamic_quant (per channel)", lambda: dynamic(x.float().T), x, quant_mode="perchannel")
    yield case("npu_dynamic_quant_asymmetric", asymmetric, x)
    yield case("npu_anti_quant", lambda: (small * scale).half(), small, scale)
    wide = small.int()
    yield case("npu_convert_weight_to_int4pack", lambda: pack(wide.to(int8)), wide)
    yield case("npu_format_cast", x.clone, x, 29)
    many = torch.rand(EXPERTS * WIDTH * 8)
    yield case(
        "npu_trans_quant_param", lambda: (many.view(int32) & -8192).long() & 0xFFFFFFFF | 1 << 46, many
    )


def product_cases() -> Iterator[Case]:
    x, weights, scale = codes(SLOTS, WIDTH), codes(EXPERTS, WIDTH, 2 * HIDDEN), halves(EXPERTS, 2 * HIDDEN)
    token, rows = torch.rand(SLOTS), SLOTS // EXPERTS
    ends = torch.arange(1, EXPERTS + 1) * rows
    # The peer multiplies in whichever exact way is faster on this machine.
    has_kernel = torch.cpu.get_capabilities().get("avx512_vnni")
    multiply = torch._int_mm if has_kernel else lambda a, b: a.float() @ b.float()

    def scaled(a: Tensor, weight: Tensor, by_column: Tensor, by_row: Tensor) -> Tensor:
        return multiply(a, weight) * by_column.float() * by_row[:, None]

    def each_expert(finish: Callable[[Tensor], Tensor]) -> Tensor:
        operands = zip(x.split(rows), weights, scale, token.split(rows), strict=True)
        return torch.cat([finish(scaled(*expert)) for expert in operands])

    one, half = (x[:TOKENS], weights[0], scale[0]), halves(TOKENS, WIDTH)
    options = {"pertoken_scale": token[:TOKENS], "output_dtype": bfloat16}
    yield case("npu_quant_matmul", lambda: scaled(*one, token[:TOKENS]).bfloat16(), *one, **options)
    words, steps = pack(weights[0]), torch.rand(WIDTH // 256, 2 * HIDDEN)
    yield case(
        "npu_quant_matmul (W4A8)",
        lambda: ((one[0] - 8.0) @ (unpack(words) * steps.repeat_interleave(256, 0))).bfloat16(),
        one[0],
        words,
        steps.view(int32).long(),
        group_sizes=[0, 0, 256],
        output_dtype=bfloat16,
    )
    yield case(
        "npu_weight_quant_batchmatmul",
        lambda: (half.float() @ (one[1] * one[2]).float()).bfloat16(),
        half,
        *one[1:],
    )
    options = {"group_list": ends, "group_type": 0, "split_item": 2, "output_dtype": bfloat16}
    plain = partial(each_expert, Tensor.bfloat16)
    yield case("npu_grouped_matmul", plain, [x], [weights], scale=[scale], per_token_scale=[token], **options)
    plain = partial(each_expert, lambda v: dynamic(swiglu(v))[0])
    yield case("npu_grouped_matmul_swiglu_quant_v2", plain, x, [weights], [scale], token, ends)
    yield case("npu_grouped_matmul_swiglu_quant", plain, x, weights, ends, scale, token)


def routing_cases() -> Iterator[Case]:
    x, logits, rows = halves(TOKENS, WIDTH), halves(TOKENS, EXPERTS), halves(SLOTS, WIDTH)
    picks, probs = torch.randint(EXPERTS, (TOKENS, PICKS), dtype=int32), halves(TOKENS, PICKS)
    places, slots = torch.randperm(SLOTS, dtype=int32), torch.arange(SLOTS, dtype=int32).view(PICKS, -1).T
    ordered = picks.flatten().sort().values

    def gate() -> Any:
        scores, experts = logits.float().softmax(1).sort(descending=True, stable=True)
        return scores[:, :PICKS].bfloat16(), experts[:, :PICKS].int()

    def permute() -> Any:
        order = picks.flatten().argsort(stable=True)
        return x[order // PICKS], order.argsort().int()

    def combine() -> Tensor:
        return (rows[places].view(TOKENS, PICKS, WIDTH).float() * probs[..., None]).sum(1).bfloat16()

    yield case("npu_moe_gating_top_k_softmax", gate, logits, None, PICKS)
    yield case("npu_moe_gating_top_k", gate, logits, PICKS)
    yield case("npu_moe_init_routing", permute, x, slots, picks, TOKENS)
    yield case("npu_moe_compute_expert_tokens", lambda: ordered.bincount().cumsum(0).int(), ordered, EXPERTS)
    options = {"expert_num": EXPERTS, "expert_tokens_num_flag": True}
    yield case(
        "npu_moe_init_routing_v2", lambda: (permute(), picks.flatten().bincount()), x, picks, **options
    )
    yield case("npu_moe_token_permute", permute, x, picks)
    yield case("npu_moe_finalize_routing", combine, rows, None, None, None, probs, places, None, 2)
    yield case("npu_moe_token_unpermute", combine, rows, places, probs)


def attention_cases() -> Iterator[Case]:
    def attend(*operands: Tensor, causal: bool = False) -> Tensor:
        wide = (operand.float().transpose(1, 2) for operand in operands)
        return scaled_dot_product_attention(*wide, is_causal=causal, enable_gqa=True).bfloat16()

    q, k = halves(1, TOKENS, HEADS, HEAD), halves(1, TOKENS, KV_HEADS, HEAD)
    causal = {"atten_mask": torch.ones(2048, 2048).triu(1).bool(), "sparse_mode": 3, "scale": HEAD**-0.5}
    heads = {"num_heads": HEADS, "num_key_value_heads": KV_HEADS, "input_layout": "BSND"}
    plain = partial(attend, q, k, k, causal=True)
    yield case("npu_fusion_attention", plain, q, k, k, HEADS, "BSND", **causal)
    yield case("npu_fused_infer_attention_score", plain, q, k, k, **heads, **causal)

    step, cache = halves(SEQUENCES, HEADS, HEAD), halves(SEQUENCES * TOKENS // BLOCK, BLOCK, KV_HEADS, HEAD)
    table, lengths = (
        torch.randperm(len(cache), dtype=int32).view(SEQUENCES, -1),
        TOKENS - torch.arange(SEQUENCES),
    )

    def decode() -> list[Tensor]:
        return [
            attend(query[None, None], *(cache[blocks].flatten(0, 1)[None, :length] for _ in range(2)))
            for query, blocks, length in zip(step, table, lengths.tolist(), strict=True)
        ]

    options = {"block_table": table, "block_size": BLOCK, "actual_seq_lengths_kv": lengths.tolist()}
    flat = cache.flatten(2)
    yield case(
        "npu_fused_infer_attention_score (paged)", decode, step[:, None], flat, flat, **heads, **options
    )
    operands = (step, cache, cache, KV_HEADS, HEADS, 0.1, table)
    yield case("_npu_paged_attention", decode, *operands, context_lens=lengths.int(), out=step)


def cache_cases() -> Iterator[Case]:
    keys, slots = halves(TOKENS, KV_HEADS, HEAD), torch.randperm(SEQUENCES * TOKENS)[:TOKENS]
    cache = halves(SEQUENCES * TOKENS // BLOCK, BLOCK, KV_HEADS, HEAD)
    flat = cache.flatten(0, 1)
    yield case(
        "npu_scatter_pa_kv_cache",
        lambda: [flat.index_put_((slots,), keys) for _ in range(2)],
        *(keys, keys, cache, cache, slots),
        cache_mode="Norm",
    )
    yield case("npu_scatter_nd_update_", lambda: flat.index_put_((slots,), keys), flat, slots[:, None], keys)
    runs, starts = keys.view(SEQUENCES, -1, KV_HEADS, HEAD), torch.arange(SEQUENCES)
    places, scale = (starts[:, None], starts[:, None] + torch.arange(runs.shape[1])), torch.rand(HEAD)
    yield case("scatter_update_", lambda: cache.index_put_(places, runs), cache, starts, runs, 1)
    small = cache.to(int8)
    yield case(
        "npu_quant_scatter_",
        lambda: small.index_put_(places, rounded(runs / scale)),
        small,
        starts,
        runs,
        scale,
        None,
        1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the ops' names")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Freeing one large block makes glibc keep smaller ones, so that chance page faults decide no ratio.
    torch.empty(31 * 2**20, dtype=int8)
    seconds = partial(timeit.timeit, timer=time.process_time)

    print("| Op | Here (ms) | Plain PyTorch (ms) | Ratio |\n|---|---|---|---|")
    for cases in (layer_cases, quantiser_cases, product_cases, routing_cases, attention_cases, cache_cases):
        for label, op, plain in cases():
            if any(part in label for part in options.only):
                number = max(1, round(BATCH_SECONDS / seconds(plain, number=1)))
                pairs = [
                    [seconds(f, number=number) / number for f in (op, plain)] for _ in range(options.repeats)
                ]
                ours, peer = map(min, zip(*pairs, strict=True))
                print(f"| {label} | {ours * 1e3:.2f} | {peer * 1e3:.2f} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
