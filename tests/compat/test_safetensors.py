"""What `_compat/safetensors.py` assumes of safetensors."""

import errno

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainprep._compat.safetensors import os_error_number


def test_a_failed_write_gives_its_errno(tmp_path):
    with pytest.raises(SafetensorError) as caught:
        save_file({"w": torch.ones(1)}, tmp_path / "absent" / "model.safetensors")
    assert os_error_number(caught.value) == errno.ENOENT
