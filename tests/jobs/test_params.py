"""Reading and validating `params.yaml`."""

import time

import pytest

from benchmarks.commands import create_workspace
from unmask import InputError
from unmask.jobs.config.experiment_spec import ExperimentSpec
from unmask.jobs.config.loader import read_params


def read_experiment_spec(directory):
    return ExperimentSpec(read_params(directory / "params.yaml"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"threat__eps": 8}, "threat.eps: eps 8 exceeds.*8/255"),
        ({"threat__eps": "a lot"}, "threat.eps: .*not a number"),
        ({"threat": {"esp": 0.3}}, "threat: unknown key 'esp'; did you mean 'eps'"),
        ({"sedes": [1]}, "unknown key 'sedes'; did you mean 'seeds'"),
        ({"seeds": []}, "seeds: "),
        ({"seeds": [1, 1]}, "seeds: a value is listed twice"),
        ({"train__epochs": 0}, "train.epochs: "),
        ({"train__epochs": True}, "train.epochs: true is not a number"),
        ({"train__optimizer": "adamw"}, "train.optimizer: .*'sgd' or 'muon'"),
        ({"data__source": "mnsit"}, "data: .*did you mean 'mnist'"),
        ({"data__source": "mine.py:load"}, "data: mine.py does not exist"),
        ({"model__architecture": "smallcnn"}, "model: .*did you mean 'small-cnn'"),
        ({"model__options": {"widht": 3}}, "model: unknown option 'widht'; did you mean 'width'"),
        (
            {"defend__mask-at": {"delta": [0.5, 0.9]}},
            r"defend.mask-at.delta: 0.9 must be below 0.9\b",
        ),
        ({"defend__mask-at": {"delta": -0.1}}, "defend.mask-at.delta: -0.1 is below 0"),
        ({"defend__mask-at": {"detla": 0.5}}, "defend.mask-at: .*did you mean 'delta'"),
        ({"defend__mask-at": {"eta": [2, 2.0]}}, "two models would be called"),
        ({"defend__mask-at": {"eta": []}}, "defend.mask-at: its lists"),
        ({"defend__madry": {"steps": 2.5}}, "defend.madry.steps: 2.5 is not an integer"),
        ({"defend__madry": {"train": {"epoch": 2}}}, "defend.madry.train: .*'epochs'"),
        ({"defend": {"trade": {}}}, "defend.trade: .*did you mean 'trades'"),
        ({"defend__madry": {"wrap": "input-nois"}}, "defend.madry.wrap: .*mean 'input-noise'"),
        (
            {"defend__madry": {"wrap": {"mixup-inference": {"mode": "x"}}}},
            "wrap.mode: 'x' is not a valid",
        ),
        ({"model": {"architecture": "timm/vit", "options": {"width": 2}}}, "takes no options"),
        ({"evaluate__attacks": {"autoattack": {}}}, "miscounts on dustbin"),
        ({"evaluate__attacks": {"pgd": {"models": "madri"}}}, "pgd.models: .*mean 'madry'"),
        ({"evaluate__diagnostics": {"sanety": {}}}, "sanety: .*did you mean 'sanity'"),
        ({"evaluate__diagnostics": {"timing": {"attacks": ["pdg"]}}}, "timing.attacks: .*'pgd'"),
        ({"evaluate__diagnostics": {"noise": {"surrogates": ["x"]}}}, "noise.surrogates: no model"),
        ({"evaluate__threats": {"a": {"norm": "l2"}}}, "threats.a.eps: it is required"),
        ({"evaluate__threats": {"a": {"eps": 8}}}, "threats.a.eps: eps 8 exceeds"),
        ({"evaluate__threats": {"a": {"norm": "l0"}}}, "threats.a.norm: .*choose from"),
        ({"evaluate__threats": {"a": {"mask": "m.png"}}}, "threats.a.mask: m.png is not a file"),
        ({"evaluate__threats": {"a": {"attacks": "pdg"}}}, "threats.a.attacks: .*mean 'pgd'"),
        ({"evaluate__threats": {"a": {"models": "madri"}}}, "threats.a.models: .*mean 'madry'"),
        ({"evaluate__threats": {"a:b": {}}}, "threats.a:b: the name becomes part of a metric"),
        ({"evaluate__threats": {"std": {}}}, "threats.std: the name becomes part of a metric"),
        (
            {
                "evaluate__attacks": {"fab": {}},
                "evaluate__threats": {"a": {"quantize": True, "attacks": "fab"}},
            },
            "threats.a.attacks.fab: the attack 'fab' does not support quantize",
        ),
        (
            {"threat__norm": "l1", "evaluate__attacks": {"fab": {}}},
            "evaluate.attacks.fab: .*does not support norm l1",
        ),
        ({"threat__norm": "l1"}, "defend.mask-at: .*cannot train in norm l1"),
        (
            {"threat__norm": "l1", "defend": {"madry": {}}, "evaluate__diagnostics": {"noise": {}}},
            "diagnostics.noise: .*do not support norm l1",
        ),
        ({"data__train": 0}, "data.train: with 0 images"),
        ({"data__test_list": "list.txt"}, "data.test_list: it needs a directory"),
        ({"defend": {}}, "at least one defense"),
        ({"outliers": {}}, "defend.dustbin: it trains on outliers"),
        ({"defend__dustbin": {"outliers": "leters"}}, "dustbin.outliers: .*mean 'letters'"),
        ({"defend__madry": {"outliers": "auto"}}, "madry.outliers: its recipe does not"),
        ({"data__validation": 0, "defend__madry": {"checkpoint": "best"}}, "needs validation"),
        ({"run__store": "s3://key:secret@bucket"}, "^run.store: keep credentials out of this file"),
        (
            {"run__ray_address": "ray://head:10001"},
            "run.ray_address: expected the head node's HOST:PORT",
        ),
        (
            {"data__validation": 0, "defend__madry": {"wrap": "openmax"}},
            "madry.wrap: .*set data.validation",
        ),
        ({"defend__madry": {"reject_like": "dustbin"}}, "reject_like: it needs wrap"),
        ({"defend__dustbin": {"wrap": "openmax"}}, "has a reject class already"),
        ({"defend__madry": {"wrap": {"openmax": {"accept": 90}}}}, r"90% is 0\.9"),
        (
            {"defend__madry": {"wrap": "max-softmax", "reject_like": "dustbn"}},
            "madry.reject_like: .*did you mean 'dustbin'",
        ),
        ({"evaluate__diagnostics": {"two-moons": {"images": 9}}}, "two-moons: it takes no keys"),
        ({"evaluate__diagnostics": {"black-box": {"cw_steps": 0}}}, "cw_steps: 0 is below 1"),
        ({"surrogate__beta": []}, "evaluate.attacks.transfer: it needs a surrogate"),
        ({"evaluate__attacks": {"pgd": {"step": 1}}}, "evaluate.attacks.pgd: .*'steps'"),
        (
            {"evaluate__imported": {"x": {"model": "resnet18", "weights": "w.pt"}}},
            "x: w.pt does not",
        ),
    ],
)
def test_experiment_spec_reports_invalid_value_in_one_line_with_key(overrides, message, tmp_path):
    with pytest.raises(InputError, match=message) as error_info:
        read_experiment_spec(create_workspace(tmp_path, **overrides))
    assert "\n" not in str(error_info.value)


def test_read_params_reports_line_of_duplicate_key(tmp_path):
    (tmp_path / "params.yaml").write_text("seeds: [0]\nthreat: {eps: 0.3}\nseeds: [1]\n")
    with pytest.raises(InputError, match=r"line 3.*duplicate"):
        read_experiment_spec(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), ("threat:\n\teps: 1", "line 2.*with spaces"), ("```yaml\n", "Markdown")],
)
def test_read_params_explains_common_syntax_errors(text, message, tmp_path):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_experiment_spec(tmp_path)


def test_experiment_spec_rejects_source_that_contains_dvc_output(tmp_path, monkeypatch):
    monkeypatch.chdir(create_workspace(tmp_path, data__source="data"))
    (tmp_path / "data/mine").mkdir(parents=True)
    with pytest.raises(InputError, match="data contains the output data/prepared"):
        read_experiment_spec(tmp_path)


def test_experiment_spec_rejects_transformers_directory_on_a_cluster(tmp_path, monkeypatch):
    changes = {"evaluate__imported": {"vit": {"model": "hub"}}, "run__ray_address": "auto"}
    monkeypatch.chdir(create_workspace(tmp_path, **changes))
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/config.json").write_text("{}")
    with pytest.raises(InputError, match=r"imported\.vit: .*hub is a transformers directory"):
        read_experiment_spec(tmp_path)


def test_experiment_spec_normalizes_equivalent_spellings(tmp_path):
    expected = read_experiment_spec(create_workspace(tmp_path, threat__eps=8 / 255)).defenses
    text = (tmp_path / "params.yaml").read_text()
    for old, new in (
        (str(8 / 255), "8/255"),
        ("0.003", "3e-3"),
        ("natural: {}", "natural:"),
        ("eta: [2, 6]", "eta: [2.0, '6']"),
        ("dustbin: {}", "dustbin: {delta: 0}"),
        ("seeds: [0]", "seeds: 0"),
        ("norm: linf", "norm: Linf"),
        ("optimizer: adam", "optimizer: Adam"),
    ):
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "params.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_experiment_spec(tmp_path).defenses == expected


def test_experiment_spec_expands_lists_and_scopes_overrides_to_entry(tmp_path):
    defend = {
        "slow": {"recipe": "mask-at", "eta": [1, 2], "delta": [0, 0.5], "train": {"epochs": 99}}
    }
    spec = read_experiment_spec(create_workspace(tmp_path, defend=defend, train__lr=0.5))
    names = [model.name for model in spec.defenses]
    assert names[1:3] == ["slow eta=1 delta=0.5", "slow eta=2 delta=0"]
    train_settings = [model.training_spec["train"] for model in spec.defenses]
    assert {(settings["epochs"], settings["lr"]) for settings in train_settings} == {(99, 0.5)}
    assert spec.naive_model.training_spec["train"]["epochs"] == 12


def make_alias_chain(template, length):
    lines = [f"k{i}: &k{i} {template.format(f'*k{i - 1}')}" for i in range(1, length)]
    return "\n".join(["k0: &k0 {a: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: " + "[" * 3000 + "]" * 3000, "line 1: .*limit of 32 levels"),
        ("\n".join(" " * depth + "a:" for depth in range(1000)), "limit of 32 levels"),
        ("seeds: &cycle [*cycle]", "limit of 32 levels"),
        (make_alias_chain("[{0}]", 2000), "limit of 32 levels"),
        (make_alias_chain("[" + "{0}, " * 9 + "]", 12), "limit of 100,000 values"),
        (make_alias_chain("{{<<: [" + "{0}, " * 9 + "]}}", 12), "limit of 100,000 values"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "limit of .* 1 MiB"),
        ("seeds: 2025-13-01", "value is invalid"),
    ],
    ids=["brackets", "indents", "cycle", "chain", "aliases", "merges", "strings", "date"],
)
def test_read_params_rejects_pathological_yaml_in_one_line(text, message, tmp_path):
    (tmp_path / "params.yaml").write_text(text)
    start_time = time.process_time()
    with pytest.raises(InputError, match=message) as error_info:
        read_params(tmp_path / "params.yaml")
    assert "\n" not in str(error_info.value)
    assert time.process_time() - start_time < 5


def test_read_params_redacts_passwords_in_yaml_errors(tmp_path):
    (tmp_path / "params.yaml").write_text("run:\n" + "  tracking_uri: me:hunter2@host\n" * 2)
    with pytest.raises(InputError, match="duplicate") as error_info:
        read_params(tmp_path / "params.yaml")
    assert "hunter2" not in str(error_info.value)


def test_custom_attack_with_surrogate_parameter_requires_surrogate(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def guided(search, surrogate): pass\ndef unguided(search): pass\n")
    attacks = {name: {"attack": f"{path}:{name}"} for name in ("guided", "unguided")}
    spec = read_experiment_spec(create_workspace(tmp_path / "a", evaluate__attacks=attacks))
    assert [attack.needs_surrogate for attack in spec.attacks] == [True, False]
    directory = create_workspace(tmp_path / "b", evaluate__attacks=attacks, surrogate__beta=[])
    with pytest.raises(InputError, match=r"attacks\.guided: it needs a surrogate"):
        read_experiment_spec(directory)
