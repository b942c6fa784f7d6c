TESTED_IN = {
    "tests/popxl/ops/test_calls.py": ["call", "call_with_info"],
    "tests/popxl/ops/test_loops.py": ["repeat", "repeat_with_info"],
    "tests/popxl/ops/test_branches.py": ["conditional", "conditional_with_info"],
    "tests/popxl/ops/test_transfers.py": ["init", "io_tile_copy", "ipu_copy", "remote_code_load"],
    "tests/popxl/test_remote_buffer.py": ["remote_load", "remote_load_", "remote_store"],
    "tests/popxl/test_session.py": ["host_load", "host_store"],
}
