import copy
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy
from torchvision.models import squeezenet1_1

from unmask.errors import InputError
from unmask.models.loading import load_model
from unmask.models.normalization import MeanImage
from unmask.models.state_dict import read_weights

pytestmark = pytest.mark.filterwarnings("ignore")
NETWORK_REFERENCE = f"{Path(__file__).with_name('lightning_network.py')}:build_network"


def build_network():
    return load_model(NETWORK_REFERENCE).model


class Classifier(lightning.LightningModule):
    def __init__(self, model, data_directory=Path("data")):
        super().__init__()
        self.save_hyperparameters(ignore="model")  # a `Path` needs unpickling
        self.model = model
        self.criterion = nn.CrossEntropyLoss(torch.ones(3))
        self.train_acc = Accuracy("multiclass", num_classes=3)
        self.train_acc.persistent(True)

    def training_step(self, batch, _):
        return self.criterion(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.model.parameters(), 0.1)


class EmaCallback(lightning.Callback):
    def on_fit_start(self, trainer, module):
        self.weights = copy.deepcopy(module.model.state_dict())

    def state_dict(self):
        return {"ema_weights": self.weights}


def train_and_save(module, directory, *callbacks):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(directory, "trained"), *callbacks],
    )
    dataset = TensorDataset(torch.rand(6, 3, 32, 32), torch.arange(6) % 3)
    trainer.fit(module, DataLoader(dataset, 2))
    return directory / "trained.ckpt"


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(dict(actual.state_dict()), dict(expected.state_dict()))


def test_the_network_is_found_beside_losses_metrics_and_hyperparameters(tmp_path):
    module = Classifier(build_network())
    path = train_and_save(module, tmp_path)
    assert_equal_weights(load_model(NETWORK_REFERENCE, path).model, module.model)
    assert read_weights(str(path)).keys() == module.state_dict().keys()
    assert read_weights(path, "state_dict.model").keys() == module.model.state_dict().keys()


def test_a_library_network_with_another_class_count(tmp_path):
    module = Classifier(squeezenet1_1(num_classes=3))
    loaded = load_model("torchvision/squeezenet1_1", train_and_save(module, tmp_path), [0], [1])
    assert_equal_weights(loaded.model.model, module.model)


def test_an_ema_attribute_requires_an_entry(tmp_path):
    module = Classifier(build_network())
    module.ema = torch.optim.swa_utils.AveragedModel(module.model)
    path = train_and_save(module, tmp_path)
    with pytest.raises(InputError, match=r"\(state_dict.model, state_dict.ema.module\)"):
        load_model(NETWORK_REFERENCE, path)
    for entry, expected in (("model", module.model), ("ema.module", module.ema.module)):
        loaded = load_model(NETWORK_REFERENCE, path, weights_entry=f"state_dict.{entry}")
        assert_equal_weights(loaded.model, expected)


@pytest.mark.parametrize(
    ("callback", "entry"),
    [(WeightAveraging, "current_model_state"), (EmaCallback, "callbacks.EmaCallback.ema_weights")],
)
def test_an_averaging_callback_requires_an_entry(tmp_path, callback, entry):
    path = train_and_save(Classifier(build_network()), tmp_path, callback())
    with pytest.raises(InputError, match=f"several sets of weights.*{entry}"):
        load_model(NETWORK_REFERENCE, path)
    first, second = (
        load_model(NETWORK_REFERENCE, path, weights_entry=name).model[0].weight
        for name in ("state_dict", entry)
    )
    assert not torch.equal(first, second)


def test_other_layers_of_the_module_are_not_dropped_silently(tmp_path):
    module = Classifier(build_network())
    module.normalize = MeanImage((3, 1, 1))
    with pytest.raises(InputError, match=r"normalize\.mean.*entry state_dict\.model"):
        load_model(NETWORK_REFERENCE, train_and_save(module, tmp_path))
