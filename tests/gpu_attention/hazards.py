"""Finds, in Hopper's machine code, a loop that overwrites registers which a queued product has yet to read."""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d )?(.*?)\s*;")
_BRANCH = re.compile(r"BRA.*0x([0-9a-f]+)")
_PRODUCT = re.compile(r"[HQ]GMMA\S* R\d+, (?:R(\d+))?")  # its left operand is four registers, or in shared memory
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x([0-9a-f]+)")  # until at most so many groups are queued
_WRITE = re.compile(r"(?!ST)\S+ (?:P\w+, )?R(\d+)")


def overwrites_operands(sass):
    code = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(sass)]
    branches = ((int(found[1], 16), end) for end, text in code if (found := _BRANCH.match(text)))
    loops = ([text for address, text in code if start <= address <= end] for start, end in branches)
    return any(_overwrites(loop * 2) for loop in loops)


def _overwrites(instructions):
    groups = [set()]  # the registers of each queued group of products, and of the open one
    for text in instructions:
        if product := _PRODUCT.match(text):
            if product[1]:
                groups[-1].update(range(int(product[1]), int(product[1]) + 4))
            if "gsb0" in text:
                groups.append(set())
        elif wait := _WAIT.match(text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif (write := _WRITE.match(text)) and any(int(write[1]) in group for group in groups):
            return True
    return False
