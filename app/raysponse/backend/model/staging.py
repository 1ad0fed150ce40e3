"""Copies from the host that never wait for a GPU. One from pageable memory may, even if it is `non_blocking`."""

import torch


def to_device(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    return staged(host, device).to(device, non_blocking=True)


def staged(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For a GPU, a pinned copy. torch reuses its memory only once the copies from it have run, however late."""
    return host.pin_memory() if device.type == "cuda" else host
