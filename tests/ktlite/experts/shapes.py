from cpu_experts.formats import MXFP4
from cpu_experts.layout import ExpertFormats
from ktlite.family.experts import ExpertShape

ALL_MXFP4 = ExpertFormats(MXFP4, MXFP4, MXFP4)


def mxfp4_shape(layers, per_layer, top_k, hidden, inter, limit):
    return ExpertShape((ALL_MXFP4,) * layers, per_layer, top_k, hidden, inter, limit)
