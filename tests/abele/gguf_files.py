"""GGUF files of small Llamas, written with the gguf package alone."""

import gguf
import numpy as np
import torch

from tests.abele.small_models import CHAT_TEMPLATE, make_model, make_tokenizer

Type = gguf.GGMLQuantizationType
# Where the blocks that the package cannot make have their float16 scales.
HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def blocks_of(name, matrix):
    """`matrix` in a type, or where the package has no quantiser for that, random blocks of a like size."""
    try:
        return gguf.quantize(matrix, Type[name])
    except NotImplementedError:
        weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
        blocks = np.random.default_rng(0).integers(0, 256, (matrix.size // weights, size), np.uint8)

        def with_scales(scale):
            for place in HALVES.get(name, (0,)):
                blocks[:, place : place + 2] = np.float16([scale]).view(np.uint8)
            return blocks.reshape(len(matrix), -1)

        return with_scales(0.05 / gguf.dequantize(with_scales(1), Type[name]).std())


def write_llama(folder, types, metadata=None, split_max_tensors=0, **settings):
    """Write `folder`/small.gguf, and return transformers' model with the weights that it holds.

    `types` has the type of each tensor, such as "attn_q", and under "" that of the rest.
    """
    model = make_model(folder / "float", **settings)
    config, tokenizer = model.config, make_tokenizer()
    writer = gguf.GGUFWriter(folder / "small.gguf", "llama", split_max_tensors=split_max_tensors)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(258)))
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 2)
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    writer.add_chat_template(CHAT_TEMPLATE)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names, half = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        config.head_dim // 2,
    )
    for name, parameter in model.named_parameters():
        theirs, rows = names.get_name(name, (".weight", ".bias")), torch.arange(len(parameter))
        if "q_proj" in name or "k_proj" in name:
            rows = rows.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten()
        kind = types.get(theirs.split(".")[-2], types[""]) if parameter.ndim == 2 else "F32"
        blocks = blocks_of(kind, parameter.data[rows].numpy())
        writer.add_tensor(theirs, blocks, raw_dtype=Type[kind])
        parameter.data[rows] = torch.tensor(gguf.dequantize(blocks, Type[kind]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model
