"""Hashes: they depend on a value alone, never on a rank or an order."""

import hashlib
import json
from typing import Any

_MASK = 2**31 - 1


def scramble(values: Any, *salts: int) -> Any:
    """31 well-mixed bits for each int64 in a NumPy array or a torch tensor."""
    state = (values ^ (values >> 31)) & _MASK
    for salt in (*salts, 0x2545F491):
        state = state ^ (salt * 0x9E3779B1 & _MASK)
        for multiplier in (0x7FEB352D, 0x046CA68B):
            state = ((state ^ (state >> 15)) * multiplier) & _MASK
    return state ^ (state >> 16)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
