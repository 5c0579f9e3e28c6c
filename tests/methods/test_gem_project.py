import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import minimize

from ocljax import gem_project


def solve(g0, g1, g2):
    """The quadratic program itself, in float64, by a general solver."""
    size = np.linalg.norm(g0.astype(float)) or 1
    target = g0.astype(float) / size
    normals = np.array([g / np.linalg.norm(g) for g in np.float64([g1, g2]) if g.any()])
    if not len(normals):
        return g0
    # Rounding to float32 opens a sliver between two constraints that are meant to be collinear.
    is_line = len(normals) == 2 and normals[0] @ normals[1] < -1 + 1e-12
    normals = normals[:1] if is_line else normals
    limit = {
        "type": "eq" if is_line else "ineq",
        "fun": normals.__matmul__,
        "jac": lambda g: normals,
    }
    found = minimize(
        lambda g: ((g - target) ** 2).sum() / 2,
        0 * target,
        jac=lambda g: g - target,
        constraints=[limit],
        method="SLSQP",
        options={"ftol": 1e-14},
    )
    return found.x * size


@pytest.mark.parametrize(
    ("g0", "g1", "g2", "expected"),
    [
        ((-1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 1, 1)),
        ((-1, -1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)),
        ((1, -2, 1), (1, 0, 0), (-1, 1, 0), (0, 0, 1)),
        ((1, -1), (0, 0), (0, 1), (1, 0)),
    ],
)
def test_worked_examples(g0, g1, g2, expected):
    np.testing.assert_allclose(gem_project(*map(np.array, (g0, g1, g2))), expected, atol=1e-6)


@pytest.mark.parametrize("relation", ["free", "zero", "both zero", "parallel", "anti-parallel"])
def test_matches_a_qp_solver_at_every_scale(relation):
    rng = np.random.default_rng(0)
    for scales in itertools.product([1, 1e-13, 1e10], repeat=3):
        for _ in range(6):
            g0, g1, g2 = rng.normal(size=(3, 5))
            g1, g2 = {
                "free": (g1, g2),
                "zero": (0 * g1, g2),
                "both zero": (0 * g1, 0 * g2),
                "parallel": (g1, 3 * g1),
                "anti-parallel": (g1, -0.3 * g1),
            }[relation][:: rng.choice([1, -1])]
            problem = [np.float32(g * s) for g, s in zip((g0, g1, g2), scales, strict=True)]
            projected = gem_project(*problem)
            assert np.isfinite(projected).all()
            np.testing.assert_allclose(projected, solve(*problem), atol=2e-5 * scales[0])


@pytest.mark.parametrize("angle", [1e-1, 1e-2, 3e-3])
def test_a_narrow_wedge_is_solved_accurately(angle):
    rng = np.random.default_rng(1)
    for _ in range(20):
        g0, g1, noise = rng.normal(size=(3, 5))
        noise -= noise @ g1 / (g1 @ g1) * g1
        g2 = -g1 + angle * noise * np.linalg.norm(g1) / np.linalg.norm(noise)
        problem = np.float32([g0, g1, g2])
        np.testing.assert_allclose(gem_project(*problem), solve(*problem), atol=1e-3)


def test_pytrees_and_vmap_agree_with_flat_vectors():
    problems = np.random.default_rng(2).normal(size=(3, 20, 5)).astype(np.float32)
    trees = [{"w": g[:, :4].reshape(-1, 2, 2), "b": (g[:, 4],)} for g in problems]
    projected = jax.vmap(gem_project)(*trees)
    flat = np.column_stack([projected["w"].reshape(-1, 4), projected["b"][0]])
    np.testing.assert_allclose(flat, [solve(*p) for p in problems.swapaxes(0, 1)], atol=2e-5)
