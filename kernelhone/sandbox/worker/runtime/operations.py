"""Tells apart the kinds of tensor operation."""

from __future__ import annotations

import re
from typing import Any

_LIBRARY = re.compile(
    r"(add|b|baddb|_scaled_|_int_)?mm|(add)?mv|matmul|linear|einsum|.*conv(olution.*|\dd)|.*attention.*"
)
_FREE = re.compile(r"(new_)?empty.*|_unsafe_view|_local_scalar_dense")


def is_library_call(operation: Any) -> bool:
    """Whether a vendor's library serves the operation."""
    return bool(_LIBRARY.fullmatch(operation.overloadpacket.__name__))


def is_free(operation: Any) -> bool:
    """Whether the operation launches nothing."""
    return bool(operation.is_view or _FREE.fullmatch(operation.overloadpacket.__name__))
