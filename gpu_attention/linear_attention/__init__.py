"""Gated DeltaNet: attention whose memory is one matrix S for each value head, whatever the context's length.

With a token's query q and key k of unit length, its value v, its decay α and its strength β:

    S ← α S;    u = β (v - S k);    S ← S + u kᵀ;    o = S q
"""
