"""Writes tests/fixtures/intervals.json: SciPy's intervals and pass@k, and Gaffke's bounds by Monte Carlo."""

import json
from pathlib import Path

import numpy as np
from scipy import stats

FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "intervals.json"
COUNTS = [(0, 1), (1, 1), (0, 5), (1, 5), (3, 10), (10, 10), (59, 60), (1, 1000), (500, 1000), (70001, 100000)]
DRAWS = 400_000


def gaffke(values: np.ndarray, least: float, rng: np.random.Generator) -> dict:
    """The bounds that Rille approximates with a beta distribution, for values from `least` to 1."""
    weights = rng.dirichlet(np.ones(len(values) + 1), DRAWS)
    low = np.quantile(weights @ np.append(values, least), 0.025)
    high = np.quantile(weights @ np.append(values, 1), 0.975)
    return {"values": values.tolist(), "least": least, "low": low, "high": high}


def main() -> None:
    rng = np.random.default_rng(0)
    fixture: dict[str, list] = {"binomial": [], "student": [], "bounded": [], "pass_at": []}
    for passed, rows in COUNTS:
        low, high = stats.binomtest(passed, rows).proportion_ci(method="exact")
        fixture["binomial"].append({"passed": passed, "rows": rows, "low": low, "high": high})
    for rows in (2, 3, 5):
        values = rng.normal(-40, 3, rows).round(2)
        low, high = stats.ttest_1samp(values, 0).confidence_interval()
        fixture["student"].append({"values": values.tolist(), "low": low, "high": high})
    for rows in (10, 40):
        fixture["bounded"].append(gaffke(rng.binomial(8, rng.beta(0.5, 2, rows)) / 8, 0, rng))
        fixture["bounded"].append(gaffke(rng.choice([-1.0, 0, 1], rows, p=[0.1, 0.6, 0.3]), -1, rng))
    for samples, passed, k in [(1, 0, 1), (8, 1, 1), (8, 3, 4), (8, 5, 4), (8, 0, 8), (2000, 3, 1000)]:
        chance = stats.hypergeom(samples, passed, k).sf(0)
        fixture["pass_at"].append({"samples": samples, "passed": passed, "k": k, "chance": chance})
    FIXTURE.write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
