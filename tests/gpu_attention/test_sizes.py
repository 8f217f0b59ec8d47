import triton

from gpu_attention.sizes import cdiv, next_power_of_2


def test_they_give_what_tritons_do():
    for size in [*range(70), 129280, 1 << 33]:
        assert next_power_of_2(size) == triton.next_power_of_2(size)
        assert cdiv(size, 16) == triton.cdiv(size, 16)
