"""A random DeepSeek-V4 that can chat, and the flags under which its answers are exact."""

from tests.checkpoints import write_v4
from tests.ktlite.family.chat.checkpoints import small_v4, vocab_size

EXACT = ("--precision", "reference", "--gpu-experts", 3)


def write_chat_model(folder):
    tokenizer = (small_v4(folder) / "tokenizer.json").read_text()
    write_v4(folder, vocab_size=vocab_size(folder), hc_sinkhorn_iters=2)  # they would take most of a CPU's step
    (folder / "tokenizer.json").write_text(tokenizer)
    return folder
