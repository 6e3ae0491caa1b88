"""Standard errors against NIST's certified values and Petersen's panel."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from benchmarks.accuracy import nist
from jaxlsq import Cluster, Status, fit


def test_petersen(reference):
    panel = pd.read_csv(reference / "real" / "PetersenCL.csv")
    published = [
        ("classical", [0.02835932, 0.02858329]),
        ("HC1", [0.02836067, 0.02839516]),
        (Cluster(panel.firm), [0.06701270, 0.05059573]),
        (Cluster(panel.year), [0.02338672, 0.03338891]),
        (Cluster(panel.firm, panel.year), [0.06506392, 0.05355802]),
    ]
    for cov, expected in published:
        assert_allclose(fit(panel.x, panel.y, cov=cov).stderr, expected, rtol=0, atol=5e-9)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("name", nist.NAMES)
def test_nist_statistics_are_as_accurate_as_those_of_statsmodels(reference, name):
    data = nist.load(reference, name)
    f, peer = (
        fit(data.features, data.y, intercept=data.intercept),
        sm.OLS(data.y, data.design).fit(),
    )
    assert f.status == Status.OK
    sigma = np.sqrt(data.rss / (len(data.y) - len(data.params)))

    def error(found, certified):
        return np.max(abs(found - certified) / np.where(certified == 0, 1, certified))

    # The certified values have 15 digits, and R² is held as 1 − R².
    assert error(f.stderr, data.stderr) <= max(error(peer.bse, data.stderr), 5e-15)
    assert error(f.sigma, sigma) <= max(error(peer.scale**0.5, sigma), 5e-15)
    assert abs(f.r2 - data.r2) <= max(abs(peer.rsquared - data.r2), 1e-15)
