"""Takes the tokens that a grammar forbids out of the logits.

A mask is [samples, words] of int32, with a bit for each token, from the lowest up. A set bit allows its token.
A model's vocabulary may be padded, and the tokens past the mask's end are forbidden.
"""

import numpy as np
import torch

from ..compiling import kernel
from .transfer import to_device

WORD_BITS = 32


@torch.inference_mode()
def apply_mask(logits: torch.Tensor, mask: np.ndarray) -> None:
    """Set the logits [samples, vocabulary] of the forbidden tokens to minus infinity, in place."""
    if logits.is_cpu and logits.dtype == torch.float32:
        mask_array(logits.numpy(), mask)
        return
    octets = to_device(mask.view(np.uint8), logits.device)
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    is_forbidden = (octets[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
    logits[:, : is_forbidden.shape[1]].masked_fill_(is_forbidden, -torch.inf)
    logits[:, is_forbidden.shape[1] :].fill_(-torch.inf)


@kernel
def mask_array(logits: np.ndarray, mask: np.ndarray) -> None:
    """The same for float32 on the host."""
    vocabulary = logits.shape[1]
    for sample in range(len(logits)):
        for start in range(0, vocabulary, WORD_BITS):
            word = mask[sample, start // WORD_BITS] if start < WORD_BITS * mask.shape[1] else 0
            if word != -1:  # within a string, most words allow all their tokens
                for bit in range(min(WORD_BITS, vocabulary - start)):
                    if not word >> bit & 1:
                        logits[sample, start + bit] = -np.inf
