"""An oracle for the 8-bit state format."""

import torch


def dequantize_entry(param_state, key):
    """Return the entry `key` in fp64. This implements the documented format independently of fusedopt's decoder."""
    codes = param_state[f"{key}_codes"]
    flat_codes = codes.as_strided((codes.numel(),), (1,)).cpu().int() & 255
    scales = (param_state[f"{key}_scales"].cpu().int() & 255).repeat_interleave(32)[: len(flat_codes)]
    is_negative = (scales % 2 == 1) & (flat_codes >= 128)
    magnitude_codes = flat_codes - 128 * is_negative
    significands, exponents = 1 + magnitude_codes % 8 / 8, scales + magnitude_codes // 8 - 127
    magnitudes = significands.double() * 2.0 ** exponents.double() * (magnitude_codes > 0)
    return torch.where(is_negative, -magnitudes, magnitudes).as_strided(codes.shape, codes.stride())
