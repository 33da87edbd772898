"""User-site installations, Apple Silicon, Windows and KubeRay."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from benchmarks.servers import wait_until
from unmask.errors import UnmaskError
from unmask.jobs.config.loader import parse_yaml
from unmask.jobs.config.schema import RunConfig
from unmask.jobs.execution import resources
from unmask.jobs.execution.cluster import connect_to_ray
from unmask.jobs.locking import hold_file_lock

ROOT = Path(__file__).resolve().parents[2]
USER_SITE_DRIVER = """
from pathlib import Path
from unmask.jobs.execution.cluster import connect_to_ray

def inspect_worker():
    import ray
    return ray.__file__, Path("~/.aws/config").expanduser().read_text()

with connect_to_ray():
    import ray
    assert ray.get(ray.remote(inspect_worker).remote()) == inspect_worker()
    print(ray.__file__)
"""
LOCK_HOLDER = """
import sys, time
from pathlib import Path
from unmask.jobs.locking import hold_file_lock

with hold_file_lock(Path(sys.argv[1])):
    Path(sys.argv[1]).with_name("held").touch()
    time.sleep(120)
"""


def test_connect_to_ray_finds_user_packages_and_settings(tmp_path):
    scheme = sysconfig.get_preferred_scheme("user")
    user_site = Path(sysconfig.get_path("purelib", scheme, {"userbase": tmp_path / ".local"}))
    user_site.parent.mkdir(parents=True)
    user_site.symlink_to(sysconfig.get_path("purelib"))
    files = {".aws/config": "[default]", "ray_bootstrap_config.yaml": "cluster_name: mine"}
    (tmp_path / ".aws").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "PYTHONPATH": ROOT / "src"}
    command = [sys._base_executable, "-c", USER_SITE_DRIVER]  # a venv has no user site
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    assert str(user_site) in process.stdout
    assert {name: (tmp_path / name).read_text() for name in files} == files


@pytest.mark.parametrize("chip", ["Apple M1", "Apple M4 Max"])
def test_resolve_job_resources_uses_every_core_of_apple_silicon(chip, monkeypatch):
    from ray._private.accelerators.apple_gpu import AppleGPUAcceleratorManager as Manager

    profile = subprocess.CompletedProcess([], 0, f"Chip: {chip}\nMetal Support: Metal 3")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: profile)
    accelerator = f"accelerator_type:{Manager.get_current_node_accelerator_type()}"
    node = {"CPU": 8, "GPU": Manager.get_current_node_num_accelerators(), accelerator: 1}
    assert node["GPU"] == 1
    monkeypatch.setattr(resources, "list_live_nodes", lambda: [{"Resources": node}])
    assert resources.resolve_job_resources(RunConfig()).count_slots() == 8
    node["accelerator_type:M60"] = node.pop(accelerator)  # NVIDIA's
    assert resources.resolve_job_resources(RunConfig()).gpus == 1


def test_connect_to_ray_names_wsl_on_windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(UnmaskError, match=r"^[^\n]*WSL 2[^\n]*$"), connect_to_ray():
        pass


def test_commands_import_without_fcntl():
    modules = "unmask.cli.audit_output, unmask.jobs.stage, "
    modules += "unmask.jobs.commands.run_pipeline, unmask.jobs.commands.manage_store"
    code = f"import sys; sys.modules['fcntl'] = None; import {modules}"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_hold_file_lock_waits_for_a_holder_until_it_is_killed(tmp_path):
    path = tmp_path / "locks/jobs"
    with subprocess.Popen([sys.executable, "-c", LOCK_HOLDER, path]) as holder:
        wait_until(path.with_name("held").exists)
        with hold_file_lock(path, on_wait=holder.kill):
            assert holder.wait(10) < 0
    with hold_file_lock(path, on_wait=lambda: pytest.fail("the lock was not released")):
        pass


def test_kuberay_manifest_meets_the_operators_requirements():
    from ray.autoscaler._private.kuberay import autoscaling_config

    section = (ROOT / "docs/clusters.md").read_text().partition("## KubeRay")[2]
    manifest = parse_yaml(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])
    spec = manifest["spec"]
    # From 2.53 on, KubeRay probes the agent of ray[default] over HTTP; before, it needs wget.
    assert Version("2.53") <= Version(spec["rayVersion"]) <= Version(version("ray"))
    assert f"'ray[default]=={spec['rayVersion']}'" in section
    assert spec["enableInTreeAutoscaling"] is True
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(manifest)
    node_types = config["available_node_types"]
    assert node_types[config["head_node_type"]]["resources"]["CPU"] == 0
    workers = node_types["gpus"]
    assert workers["min_workers"] < workers["max_workers"]
    assert resources.Resources(1, 1).count_node_slots({"Resources": workers["resources"]}) == 1
