"""Importing an engine asks about the device, and a process that has used CUDA cannot be forked."""

import json
import os
from types import SimpleNamespace
from unittest.mock import patch

import torch


def driver_left_alone():
    """Inside this, torch describes the card without starting the driver."""
    device = SimpleNamespace(**json.loads(os.environ["SIMULATED_CARD"]))
    return patch.multiple(
        torch.cuda,
        current_device=lambda: 0,
        get_device_properties=lambda *_, **__: device,
        is_available=lambda: True,
        device_count=lambda: 1,
    )
