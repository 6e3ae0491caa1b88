"""A formula's fit predicts nothing for a combination of levels that it has not seen."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxlsq import ols

pytestmark = pytest.mark.filterwarnings("error", "ignore::jaxlsq.FitWarning")
CELLS = pd.DataFrame({"g": list("aabb"), "h": list("uvuv"), "y": [1, 2, 10, np.nan]})


@pytest.mark.parametrize("levels", ["ab", "ba"])
@pytest.mark.parametrize("terms", ["g*h", "g:h - 1", "C(g, Sum)*C(h, Helmert)"])
@pytest.mark.parametrize("cov", ["classical", None])
def test_an_empty_cell_is_not_predicted(levels, terms, cov):
    frame = CELLS.assign(g=pd.Categorical(CELLS.g, list(levels)))
    f = ols(f"y ~ {terms}", frame[:3], cov=cov)
    assert_allclose(f.predict(frame[:3]), [1, 2, 10])
    with pytest.warns(RuntimeWarning, match="1 of the fitted values.*combination of levels"):
        assert_allclose(f.predict(frame), [1, 2, 10, np.nan])
    assert_allclose(f.residuals(frame), [0, 0, 0, np.nan], atol=1e-12)


def test_each_target_group_and_window_has_its_own_empty_cells():
    frame = CELLS.assign(z=[1, 2, 3, 5])
    with pytest.warns(RuntimeWarning, match="1 of the fitted values"):
        assert_allclose(ols("y + z ~ g*h", frame).predict(frame), frame[["y", "z"]])
    with pytest.warns(RuntimeWarning, match="1 of the fitted values"):
        assert_allclose(ols("y ~ h", frame, by="g").predict(frame), frame.y)
    windows = ols("z ~ g", frame, window="expanding", min_obs=1)
    with pytest.warns(RuntimeWarning, match="1 of the fitted values"):
        assert_allclose(windows.predict(frame, lag=1), [np.nan, 1, np.nan, 3])
