import pytest

from tests.popxl.ops.table import all_cases, assert_gradients_match, assert_values_match

CASES = all_cases()


@pytest.mark.parametrize(("case", "dtype"), [(c, d) for c in CASES for d in c.dtypes], ids=str)
def test_value(case, dtype):
    assert_values_match(case, dtype)


@pytest.mark.parametrize("case", [c for c in CASES if c.wrt], ids=str)
def test_gradient(case):
    assert_gradients_match(case, case.dtypes[0])
