import inspect
import re

import pytest

from popxl import ops
from tests.popxl.ops.table import all_cases, assert_gradients_match, assert_values_match, ops_tested_elsewhere

CASES = all_cases()


@pytest.mark.parametrize(("case", "dtype"), [(c, d) for c in CASES for d in c.dtypes], ids=str)
def test_value(case, dtype):
    assert_values_match(case, dtype)


@pytest.mark.parametrize("case", [c for c in CASES if c.wrt], ids=str)
def test_gradient(case):
    assert_gradients_match(case, case.dtypes[0])


@pytest.mark.parametrize("package", [ops, ops.collectives, ops.var_updates], ids=lambda p: p.__name__)
def test_every_public_op_is_tested(package):
    public = {f.__name__ for name, f in inspect.getmembers(package, inspect.isfunction) if name[0] != "_"}
    tested = {case.op for case in CASES} | {op for _, op in ops_tested_elsewhere()}
    assert public
    assert sorted(public - tested) == []


def test_ops_that_fit_no_table_appear_in_the_files_that_claim_them(pytestconfig):
    absent = [
        (path, op)
        for path, op in ops_tested_elsewhere()
        if not re.search(rf"\b{op}\b", (pytestconfig.rootpath / path).read_text(encoding="utf-8"))
    ]
    assert absent == []
