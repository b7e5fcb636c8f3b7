"""Three exact ways to sample with top-p in PyTorch. Each maps logits [B, V] to ids [B, 1].

A token is in the nucleus when the likelier tokens together have less mass than top_p.
"""

import torch


def nucleus(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    """The definition, as a mask."""
    ranked, ids = logits.double().softmax(1).sort(1, descending=True)
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids, ranked.cumsum(1) - ranked < top_p)


def draw_ranked(masses: torch.Tensor, ids: torch.Tensor, top_p: float) -> torch.Tensor:
    """From the running sums of probabilities in falling order. torch.multinomial would be many times slower."""
    last = torch.searchsorted(masses, torch.full((len(masses), 1), top_p))
    return ids.gather(1, torch.searchsorted(masses, torch.rand(last.shape) * masses.gather(1, last)))


def by_sorting(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    ranked, ids = logits.softmax(1).sort(1, descending=True)
    return draw_ranked(ranked.cumsum(1), ids, top_p)


def by_top_k(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    """Ranks only the likeliest tokens, and more of them if they turn out not to hold every row's nucleus."""
    probabilities, count = logits.softmax(1), 4096
    while count < logits.shape[1]:
        ranked, ids = probabilities.topk(count)
        masses = ranked.cumsum(1)
        if masses[:, -1].min() >= top_p:
            return draw_ranked(masses, ids, top_p)
        count *= 4
    return by_sorting(logits, top_p)


def by_rejection(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    """Ranks nothing: draws from all tokens, and again for the rows whose token is outside the nucleus."""
    probabilities = logits.softmax(1)
    masses = probabilities.cumsum(1)
    ids, rows = torch.empty(len(logits), 1, dtype=torch.long), torch.arange(len(logits))
    while len(rows) > 0:
        drawn = torch.searchsorted(masses, torch.rand(len(rows), 1) * masses[:, -1:])
        ids[rows] = drawn
        floors = probabilities.gather(1, drawn).flatten().tolist()
        # Row by row, the thresholded copy stays in the cache.
        above = [torch.threshold(row, floor, 0).sum() for row, floor in zip(probabilities, floors, strict=True)]
        again = torch.stack(above) >= top_p
        rows, probabilities, masses = rows[again], probabilities[again], masses[again]
    return ids


SAMPLERS = {"sorting": by_sorting, "top-k": by_top_k, "rejection": by_rejection}
