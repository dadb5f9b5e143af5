"""Fitting scikit-learn's models without their warnings, which a user could not act on."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits


@contextmanager
def quiet_fitting() -> Iterator[None]:
    # numpy's and scipy's thread pools fight over the cores, which is slower than one thread.
    with warnings.catch_warnings(), threadpool_limits(1, "blas"):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield
