"""Data-parallel training in two processes. test_cluster.py starts them through Ray Train."""

import multiprocessing
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import distributed

from unmask.attacks.threat_model import ThreatModel
from unmask.defenses.recipes.madry import madry
from unmask.defenses.recipes.natural import natural
from unmask.defenses.recipes.nuat import nuat
from unmask.training.config import Training
from unmask.training.data_parallel import DataParallelGroup
from unmask.training.trainer import train_classifier

CONFIG = Training(epochs=3, batch_size=33, optimizer="sgd", lr=0.05, precision="float32")
# After the first epoch, a group shuffles differently from a single process.
ONE_EPOCH_CONFIG = replace(CONFIG, epochs=1)


def run_rank(rank, directory, model_config, dataset):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{directory}/group", world_size=2, rank=rank)
    group = DataParallelGroup(rank, world_size=2)
    models = {}
    models["natural"], _ = train_classifier(
        model_config, natural(), dataset, ONE_EPOCH_CONFIG, group=group
    )
    batch_norm_config = replace(model_config, architecture="small-resnet", options={"width": 2})
    recipe = madry(ThreatModel(0.1), steps=1)
    train = partial(train_classifier, batch_norm_config, recipe, dataset, CONFIG, group=group)
    models["uninterrupted"], _ = train()
    train(resume_path=directory / "state", stop_epoch=2)
    distributed.barrier()
    models["resumed"], _ = train(resume_path=directory / "state")
    config = replace(CONFIG, ema_decay=0.9, extra_fraction=0.3, augment="cutmix")
    arguments = batch_norm_config, nuat(ThreatModel(0.1)), dataset[:64], config
    train = partial(train_classifier, *arguments, group=group, extra_dataset=dataset[64:])
    models["uninterrupted average"], _ = train()
    train(resume_path=directory / "average", stop_epoch=2)
    distributed.barrier()
    models["resumed average"], _ = train(resume_path=directory / "average")
    weights = {name: model.state_dict() for name, model in models.items()}
    torch.save(weights, directory / f"{rank}.pt")


@pytest.fixture(scope="module")
def weights_by_rank(tmp_path_factory, blueprint, digits):
    directory = tmp_path_factory.mktemp("data_parallel")
    arguments = [(rank, directory, blueprint, digits["train"][:200]) for rank in (0, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.starmap_async(run_rank, arguments).get(timeout=120)
    return [torch.load(directory / f"{rank}.pt") for rank in (0, 1)]


def test_group_matches_single_process(weights_by_rank, blueprint, digits):
    expected, _ = train_classifier(blueprint, natural(), digits["train"][:200], ONE_EPOCH_CONFIG)
    torch.testing.assert_close(weights_by_rank[0]["natural"], expected.state_dict())


@pytest.mark.parametrize("suffix", ["", " average"])
def test_ranks_agree_and_resume_bit_for_bit(weights_by_rank, suffix):
    expected = weights_by_rank[0][f"uninterrupted{suffix}"]
    for actual in (
        weights_by_rank[1][f"uninterrupted{suffix}"],
        weights_by_rank[0][f"resumed{suffix}"],
    ):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
