"""A synthetic cohort, and a query of it."""

import numpy as np
import pandas as pd

QUERY = {
    "columns": {
        "age": {"min": 0, "max": 110, "bins": 22},
        "tumour_size": {"min": 0, "max": 150, "bins": 30},
        "grade": {"categories": ["I", "II", "III"]},
    },
    "survival": {"time": "days", "event": "died", "max": 3000, "bins": 100, "by": "grade"},
}


def create_cohort(row_count, seed=0):
    """Return a table in which older patients and those with a higher grade die more often."""
    rng = np.random.default_rng(seed)
    age = rng.normal(55, 14, row_count).round()
    grade = rng.integers(3, size=row_count)
    return pd.DataFrame(
        {
            "age": age,
            "tumour_size": rng.gamma(4, 7.5, row_count).round(1),
            "grade": np.array(["I", "II", "III"])[grade],
            "days": rng.exponential(3000 - 500 * grade).round(),
            "died": (age + 3 * grade + rng.normal(0, 8, row_count) > 58).astype(int),
        }
    )


def split_table(table, site_count=5):
    return [table[index::site_count] for index in range(site_count)]
