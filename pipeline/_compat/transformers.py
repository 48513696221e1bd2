"""The patches of transformers. Importing it imports no transformers."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trainprep._compat.torch import patched

_MASK_READERS = ("masking_utils", "modeling_attn_mask_utils", "modeling_utils")


@contextmanager
def masks_unread() -> Iterator[None]:
    """Keep transformers 4 from looking for padding in a batch that has no values.

    It skips those checks while it is compiled. Version 5 recognises fake tensors by itself.
    """
    with ExitStack() as stack:
        if getattr(sys.modules.get("transformers"), "__version__", "").startswith("4."):
            for name in _MASK_READERS:
                if module := sys.modules.get(f"transformers.{name}"):
                    stack.enter_context(patched(module, "is_torchdynamo_compiling", lambda _: True))
        yield
