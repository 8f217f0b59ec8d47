import inspect

import pytest

from gpu_attention.kernels import Kernels, declared_kernels


@pytest.mark.parametrize("name", sorted(declared_kernels()))
def test_a_declaration_fits_its_kernel(name):
    declared = declared_kernels()[name]
    parameters = list(inspect.signature(declared.launcher).parameters)
    assert list(inspect.signature(declared.twin).parameters) == parameters
    check = declared.check
    writes = [check.writes] if isinstance(check.writes, str) else check.writes
    assert {declared.adds_to, *writes} <= {None, *parameters}
    if check.examples:
        assert list(inspect.signature(check.examples).parameters) == ["random", *parameters]
    else:
        assert not check.only_examples


def test_only_a_declared_kernel_can_be_replaced():
    assert Kernels.twins().replacing(linear=print).linear is print
    with pytest.raises(ValueError, match="no kernel liner"):
        Kernels.twins().replacing(liner=print)
