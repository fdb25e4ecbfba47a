"""The data on which converted layers are compared with their frameworks."""

import jax
import numpy as np
from support import normal

X, LENGTHS = normal(0, 3, 7, 5), np.array([7, 2, 4], np.int32)
REAL = (np.arange(7) < LENGTHS[:, None])[..., None]


def randomised(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([normal(i, *w.shape, scale=0.4) for i, w in enumerate(leaves)])
