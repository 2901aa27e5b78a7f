"""Loss terms shared by several methods. In a (B, B) matrix, row i is image i and column j is caption j."""

import torch
from torch import Tensor


def compute_cross_entropies(logits: Tensor) -> Tensor:
    """CE_i = −ln softmax(row i)_i − ln softmax(column i)_i: (B,)."""
    return logits.logsumexp(dim=1) + logits.logsumexp(dim=0) - 2 * logits.diagonal()


def compute_token_scores(patches: Tensor, words: Tensor) -> Tensor:
    """S_l of (B, n, D) patch tokens with (C, L, D) text tokens, which are zero at padding: (B, C)."""
    attention_mask = words.ne(0).any(dim=-1)
    mean_squares = (patches @ words[attention_mask].T).square().mean(dim=1)
    totals = mean_squares.new_zeros(len(patches), len(words)).index_add(
        1, attention_mask.nonzero()[:, 0], mean_squares
    )
    return (totals / attention_mask.sum(dim=1)).sqrt()


def compute_perspective_scores(perspectives: Tensor, texts: Tensor) -> Tensor:
    """M_ij = max_k p_ik·t_j, for (B, K, D) and (C, D): (B, C)."""
    return (perspectives @ texts.T).amax(dim=1)


def compute_hinges(scores: Tensor, margin: float) -> Tensor:
    """[margin + Z_ij − Z_ii]₊ and [margin + Z_ij − Z_jj]₊, zero for i = j: (2, B, B)."""
    positive_scores = scores.diagonal()
    hinges = torch.stack(
        [margin + scores - positive_scores[:, None], margin + scores - positive_scores[None, :]]
    ).relu()
    return hinges.masked_fill(create_diagonal_mask(scores), 0)


def create_diagonal_mask(scores: Tensor) -> Tensor:
    return torch.eye(len(scores), dtype=torch.bool, device=scores.device)
