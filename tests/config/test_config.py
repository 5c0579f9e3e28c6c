from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ocljax import InputError, run
from ocljax.config.grid import expand
from ocljax.config.loading import bundled_configs, read_config
from ocljax.config.methods import notation
from ocljax.config.optimizers import build_optimizer
from ocljax.config.overrides import override, parse_overrides
from ocljax.config.schema import validate

BIKE = {"data": {"source": "bike"}}


def bike(*arguments, base="bike-pds"):
    return validate(override(read_config(base), parse_overrides(arguments)))


@pytest.mark.parametrize(
    ("text", "name", "settings", "printed"),
    [
        ("FBO", "fbo", {}, None),
        ("i.i.d. offline", "iid-offline", {}, None),
        ("GEM-PDS-10-4", "gem-pds", {"epochs": 10, "kr_size": 4}, None),
        ("L2Reg-2-10.0", "l2reg", {"epochs": 2, "lbd": 10}, None),
        ("EWC-5-0.1-3", "ewc", {"epochs": 5, "lbd": 0.1, "kr_size": 3}, None),
        ("ewc-5-1e-05", "ewc", {"lbd": 1e-5}, "EWC-5-1e-05-4"),
        ("ER-FIFO-RW-PL-10-5", "er-fifo-rw-pl", {"epochs_v": 10, "epochs_r": 5}, None),
        ("ER-FIFO-PL-RW-0-1", "er-fifo-rw-pl", {"epochs_v": 0}, "ER-FIFO-RW-PL-0-1"),
        ("MIR-FM-3-2-8", "mir-fm", {"epochs_r": 2, "kr_size": 8}, None),
    ],
)
def test_the_papers_notation_is_parsed_and_printed(text, name, settings, printed):
    for key in ("method", "method.name"):
        method = bike(f"{key}={text}").method
        assert (method.name, notation(method)) == (name, printed or text)
        assert settings.items() <= method.values.items()


def test_a_new_name_keeps_the_settings_that_it_has_and_drops_the_rest():
    assert bike("method.name=fbo").method.values == {}
    assert bike("model.name=linear").model.values == {}
    ewc = {**BIKE, "method": "EWC-3-0.5-2"}
    assert bike("method.name=l2reg", base=ewc).method.values == {"epochs": 3, "lbd": 0.5}
    assert bike("method.kr_size=7", "method.name=mir", base=ewc).method["kr_size"] == 7
    assert bike("optimizer.name=adam", base="bike-realtime").optimizer["lr"] == 0.02
    with pytest.raises(InputError, match=r"Did you mean 'method\.epochs'"):
        bike("method.name=mir", base={**BIKE, "method": {"name": "nbo", "epocs": 2}})


def test_settings_follow_the_protocol():
    config = bike("protocol.name=realtime", "method.name=mir", "protocol.speed=4/3")
    assert config.method.values == {"kr_size": 5}
    assert config.protocol["speed"] == Fraction(4, 3)
    assert "method.epochs has no meaning under realtime" in config.notes[0]


def test_the_initial_recipe_does_not_follow_the_runs():
    assert (
        bike("optimizer={name: sgd, lr: 5}", "batch_size=7", base=BIKE).initial
        == validate(BIKE).initial
    )


def test_yaml_values_are_read_as_people_mean_them():
    parsed = parse_overrides(
        ["a=1e-3", "b=[no, 010, 2024-01-01, 12:30]", "c=true", "d=null", "e=4/3"]
    )
    assert parsed == {
        "a": 0.001,
        "b": ["no", "010", "2024-01-01", "12:30"],
        "c": True,
        "d": None,
        "e": "4/3",
    }


def test_paths_are_relative_to_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("data: {path: a.csv}\ngrid: {data.path: [b.csv]}")
    raw = read_config(tmp_path / "c.yaml")
    assert [raw["data"]["path"], *raw["grid"]["data.path"]] == [
        str(tmp_path / n) for n in ("a.csv", "b.csv")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: {source: bike\n", "not valid YAML on line 2"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("a,b\n1,2", "is not a config"),
        ("data: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("name", bundled_configs())
def test_every_bundled_config_resolves_to_itself(name):
    resolved = validate(read_config(name)).to_dict()
    assert validate(resolved).to_dict() == resolved


def names(grid, overrides=None, **more):
    return [
        (notation(c.method), c.seed)
        for c in expand({**BIKE, "grid": grid, **more}, overrides or {})
    ]


def test_a_setting_that_a_method_lacks_does_not_multiply_its_runs():
    grid = {"method.name": ["fbo", "nbo", "l2reg"], "method.lbd": [1, 2], "method.epochs": [3]}
    assert [name for name, _ in names(grid)] == ["FBO", "NBO-3", "L2Reg-3-1.0", "L2Reg-3-2.0"]
    with pytest.raises(InputError, match=r"method\.lbd"):
        names(grid | {"method.name": ["fbo", "nbo"]})


def test_whole_sections_runs_and_overrides_combine():
    grid = {"method": ["MIR-10-4", {"name": "ewc", "lbd": 1}], "seed": [0, 1]}
    assert names(grid, {"seed": 5, "method.epochs": 2}) == [("MIR-2-4", 5), ("EWC-2-1.0-4", 5)]
    runs = [{"method": "NBO-1"}, {"method.name": "mir", "method.kr_size": 2}]
    assert names({"seed": [0, 1]}, runs=runs) == [
        ("NBO-1", 0),
        ("NBO-1", 1),
        ("MIR-10-2", 0),
        ("MIR-10-2", 1),
    ]


def test_random_search_is_log_uniform_and_can_be_extended():
    def rates(samples):
        grid = {"optimizer.lr": {"log_uniform": [1e-5, 1e-1]}}
        return [c.optimizer["lr"] for c in expand({**BIKE, "grid": grid, "samples": samples}, {})]

    many = rates(200)
    assert rates(5) == many[:5]
    assert all(35 <= count <= 65 for count in np.histogram(np.log10(many), 4, (-5, -1))[0])


@pytest.mark.parametrize(
    "grid", [{"seed": []}, {"seed": 3}, {"optimizer.lr": {"log_uniform": [0, 1]}}, [1]]
)
def test_a_malformed_grid_is_refused(grid):
    with pytest.raises(InputError, match="grid"):
        names(grid)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [1, 0.8, 0.6, 0.4, 0.2]),
        ("cosine", (1 + np.cos(np.pi * np.arange(5) / 5)) / 2),
        ("multistep", [1, 1, 1, 0.1, 0.01]),
    ],
)
def test_schedules(schedule, factors):
    _, factor = build_optimizer(bike(f"optimizer.schedule={schedule}").optimizer)
    np.testing.assert_allclose(
        [factor(jnp.int32(step) / 5) for step in range(5)], factors, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("optimizer", "matrix", "bias"),
    [
        ("{name: sgd, lr: 0.1, weight_decay: 0.5}", 2 - 0.1 * (3 + 1), 2 - 0.1 * (4 + 1)),
        ("{name: sgd, lr: 0.1, clip: 1}", 2 - 0.1 * 0.6, 2 - 0.1 * 0.8),
        ("{name: adam, lr: 0.1}", 1.9, 1.9),
        ("{name: adamw, lr: 0.1, weight_decay: 0.5}", 1.9 - 0.1, 1.9),
    ],
)
def test_an_optimisers_first_step(optimizer, matrix, bias):
    transform, _ = build_optimizer(bike(f"optimizer={optimizer}").optimizer)
    params, grads = (np.full((1, 1), 2.0), np.full(1, 2.0)), (np.full((1, 1), 3.0), np.full(1, 4.0))
    stepped = jax.jit(
        lambda p, g: optax.apply_updates(p, transform.update(g, transform.init(p), p)[0])
    )
    np.testing.assert_allclose(
        [leaf.item() for leaf in stepped(params, grads)], [matrix, bias], rtol=1e-5
    )


def swept(base, *arguments):
    configs = expand(read_config(base), parse_overrides(arguments))
    return sorted({notation(config.method) for config in configs})


RUNS = {**BIKE, "runs": [{"method.name": "nbo"}, {"method.name": "fbo"}]}
EPOCHS = {**BIKE, "grid": {"method.epochs": [1, 2]}}


@pytest.mark.parametrize(
    ("base", "argument", "expected"),
    [
        ("bike-pds", "grid.method=[MIR-10-4]", ["MIR-10-4"]),
        ("bike-pds", "runs=[{method: MIR-3-2}]", ["MIR-3-2"]),
        (RUNS, "grid.method.name=[mir]", ["MIR-10-4"]),
        (RUNS, "grid={method: [NBO-3]}", ["NBO-3"]),
        (EPOCHS, "method.name=NBO-3", ["NBO-3"]),
        (EPOCHS, "grid.method=[NBO-3, mir]", ["MIR-1-4", "MIR-2-4", "NBO-3"]),
    ],
)
def test_an_override_wins_over_the_configs_grid_and_runs(base, argument, expected):
    assert swept(base, argument) == expected


def test_an_overridden_section_wins_over_a_deep_key_of_the_grid():
    raw = {**BIKE, "grid": {"initial.optimizer.lr": [0.1, 0.2]}}
    (config,) = expand(raw, {"initial": {"optimizer": {"lr": 0.5}}})
    assert config.initial.optimizer["lr"] == 0.5


def test_an_override_may_refine_another():
    assert swept("bike-pds", "grid.method=[MIR-9-2, nbo]", "method.epochs=3") == [
        "MIR-3-2",
        "NBO-3",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("grid.seed=[1,2] seed=3", "seed would undo grid.seed"),
        ("grid.method=[mir] method.name=nbo", "method.name would undo grid.method"),
        ("grid.method=[mir] grid.method.name=[nbo]", "would undo grid.method"),
        ("grid.method.epochs=[1,2] method=nbo", "method would undo grid.method.epochs"),
        ("grid.seed=[1,2] runs=[{'seed':3}]", "runs would undo grid.seed"),
        ("grid.compute.map=[map,vmap]", "would be one"),
        ("samples=3", "it has none"),
        ("live.gate=false", "for a live model"),
    ],
)
def test_an_override_that_cannot_apply_to_a_sweep_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        swept("bike-pds", *arguments.split())


@pytest.mark.parametrize(
    "argument", ["grid.method=[mir]", "runs=[]", "select_on=0.3", "search=halving", "live.id=a"]
)
def test_an_override_that_cannot_apply_to_one_run_is_refused(argument):
    with pytest.raises(InputError, match="would do nothing here"):
        run("bike-pds", parse_overrides([argument]))
