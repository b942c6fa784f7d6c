TESTED_IN = {
    "tests/popxl/ops/test_float8.py": [
        "conv_pow2scaled",
        "conv_transpose_pow2scaled",
        "matmul_pow2scaled",
        "pow2scale_cast_from_fp8",
        "pow2scale_cast_to_fp8",
    ],
    "tests/popxl/ops/test_printing.py": ["print_tensor"],
    "tests/popxl/ops/test_random.py": [
        "dropout",
        "random_normal",
        "random_uniform",
        "shaped_dropout",
        "split_random_seed",
    ],
}
