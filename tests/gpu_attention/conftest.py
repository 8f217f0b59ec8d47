from tests.gpu_attention.interpreter import skip_idle_work

skip_idle_work()
