import inspect

import pytest

from gpu_attention.kernels import Kernels, declared_kernels


@pytest.mark.parametrize("name", sorted(declared_kernels()))
def test_a_declaration_fits_its_kernel(name):
    declared = declared_kernels()[name]
    parameters = list(inspect.signature(declared.launcher).parameters)
    assert list(inspect.signature(declared.twin).parameters) == parameters
    assert {declared.adds_to, declared.check and declared.check.writes} <= {None, *parameters}


def test_only_a_declared_kernel_can_be_replaced():
    assert Kernels.twins().replacing(linear=print).linear is print
    with pytest.raises(ValueError, match="no kernel liner"):
        Kernels.twins().replacing(liner=print)
