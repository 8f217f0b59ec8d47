"""MiniMax-M2 and its successors up to M2.7: grouped-query attention and a mixture of experts in every layer."""
