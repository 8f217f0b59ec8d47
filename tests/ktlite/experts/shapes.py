from cpu_experts.activation import Activation
from ktlite.family.experts import ExpertShape
from tests.cpu_experts.reference import ALL_MXFP4


def mxfp4_shape(layers, per_layer, top_k, hidden, inter, limit):
    return ExpertShape((ALL_MXFP4,) * layers, per_layer, top_k, hidden, inter, Activation(limit))
