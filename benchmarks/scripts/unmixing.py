"""The non-negative abundances of 6 materials in 100000 pixels of 50 bands."""

import numpy as np

PIXELS, BANDS, MATERIALS = 100_000, 50, 6


def data():
    rng = np.random.default_rng(0)
    spectra = rng.random((BANDS, MATERIALS))
    shares = rng.dirichlet(np.full(MATERIALS, 0.3), PIXELS)
    return spectra, shares @ spectra.T + 0.02 * rng.standard_normal((PIXELS, BANDS))


def ours():
    import jaxlsq

    spectra, pixels = data()
    return jaxlsq.lstsq(spectra[None], pixels, bounds=(0, None)).coef


def peer():
    from scipy.optimize import nnls

    spectra, pixels = data()
    return np.array([nnls(spectra, pixel)[0] for pixel in pixels])
