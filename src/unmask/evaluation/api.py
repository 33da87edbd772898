"""`unmask.audit` and `unmask.attack`."""

from typing import Any

from torch import Tensor

from unmask.evaluation.audit.phases import make_audit_spec
from unmask.evaluation.audit.strategies import UserLoss
from unmask.evaluation.input_validation import Devices
from unmask.evaluation.named_attack import make_attack_spec
from unmask.evaluation.result import Result
from unmask.evaluation.runner import AttackRunner
from unmask.evaluation.user_inputs import evaluate_user_data, read_user_data, resolve_epsilon
from unmask.models.isolation import Model


def audit(
    model: Model,
    images: Any,
    labels: Any = None,
    eps: float | str | None = None,
    *,
    norm: str = "linf",
    targets: Any = None,
    mask: Any = None,
    quantize: bool = False,
    surrogate: Model | None = None,
    reject_class: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    min_batch_size: int | None = None,
    device: Devices | None = None,
    progress: bool | None = None,
    thorough: bool = False,
    loss: UserLoss | None = None,
    stand_in: Model | None = None,
    starts: Tensor | None = None,
) -> Result:
    """Measure the robust accuracy of `model` with an adaptive ensemble of attacks.

    The model, the tensors and the global random state are unchanged afterwards.

    Args:
        model: A callable from images to class scores: logits, probabilities or log-probabilities.
            It runs in evaluation mode.
        images: A tensor or array of N×C×H×W floats in [0, 1]. Or a `DataLoader`, `Dataset` or other
            iterable of labeled images, which is read once, without `shuffle` and `drop_last`.
        labels: The class index of each image; omitted if `images` supplies them.
        eps: The perturbation budget, as a number or a string such as `"8/255"`.
        norm: The norm of the threat model, `"linf"`, `"l2"` or `"l1"`.
        targets: For a targeted attack, one class index, one for each image, or `"random"`.
        mask: True where a pixel may change, of shape H×W, C×H×W, N×H×W or N×C×H×W.
        quantize: Whether adversarial examples must be 8-bit images, as the clean ones must then be.
        surrogate: Another model with the same classes, for the transfer and G-PGA strategies.
        reject_class: The index of the output that rejects an input; -1 is the last. A rejected
            perturbed image is not an adversarial example. Unmask's own detectors supply theirs.
        seed: The seed of the attacks and of a randomized model.
        batch_size: Images per forward pass. By default it follows from the model's memory use.
        min_batch_size: The number of images below which a forward pass gets no cheaper. Smaller
            batches are filled with further work. By default it follows from the model's
            activations and the device.
        device: The device to run on, by default the model's. On another, a copy is attacked.
            Several devices, as a list or as `"cuda:0,cuda:1"`, share each batch.
        progress: Whether a call of more than five seconds shows its progress on stderr. By default
            it does in a terminal or notebook.
        thorough: Whether to attack the remaining robust images with many restarts, and then with
            AutoAttack.
        loss: A function `loss(scores, labels)` to maximize, with one value per image.
        stand_in: A differentiable approximation of `model`, which supplies gradients.
        starts: One starting point per image, in the shape of `images`.

    Returns:
        The accuracies, the verdict, and a verified adversarial example for each image that was
        attacked successfully.

    Raises:
        InputError: If an argument is invalid, or `model` does not return class scores for `images`.
    """
    labels, eps = resolve_epsilon(images, labels, eps)
    runner = AttackRunner(
        model=model,
        eps=eps,
        norm=norm,
        targets=targets,
        mask=mask,
        quantize=quantize,
        surrogate=surrogate,
        reject_class=reject_class,
        seed=seed,
        batch_size=batch_size,
        min_batch_size=min_batch_size,
        device=device,
    )
    spec = make_audit_spec(thorough, loss, stand_in, starts)
    data = read_user_data(runner, spec, images, labels, starts)
    return evaluate_user_data(runner, spec, data, progress)


def attack(
    name: str,
    model: Model,
    images: Any,
    labels: Any = None,
    eps: float | str | None = None,
    *,
    norm: str = "linf",
    targets: Any = None,
    mask: Any = None,
    quantize: bool = False,
    surrogate: Model | None = None,
    reject_class: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    min_batch_size: int | None = None,
    device: Devices | None = None,
    progress: bool | None = None,
    eot: int | None = None,
    bare: Model | None = None,
    **options: Any,
) -> Result:
    """Measure the robust accuracy of `model` under one attack.

    Args:
        name: A built-in attack, such as `"pgd"`, or a reference such as `"file.py:name"`.
        model: A callable from images to class scores: logits, probabilities or log-probabilities.
            It runs in evaluation mode.
        images: A tensor or array of N×C×H×W floats in [0, 1]. Or a `DataLoader`, `Dataset` or other
            iterable of labeled images, which is read once, without `shuffle` and `drop_last`.
        labels: The class index of each image; omitted if `images` supplies them.
        eps: The perturbation budget, as a number or a string such as `"8/255"`.
        norm: The norm of the threat model, `"linf"`, `"l2"` or `"l1"`.
        targets: For a targeted attack, one class index, one for each image, or `"random"`.
        mask: True where a pixel may change, of shape H×W, C×H×W, N×H×W or N×C×H×W.
        quantize: Whether adversarial examples must be 8-bit images, as the clean ones must then be.
        surrogate: Another model with the same classes, for transfer and guided attacks.
        reject_class: The index of the output that rejects an input; -1 is the last. A rejected
            perturbed image is not an adversarial example. Unmask's own detectors supply theirs.
        seed: The seed of the attack and of a randomized model.
        batch_size: Images per forward pass. By default it follows from the model's memory use.
        min_batch_size: The number of images below which a forward pass gets no cheaper. Smaller
            batches are filled with further work. By default it follows from the model's
            activations and the device.
        device: The device to run on, by default the model's. On another, a copy is attacked.
            Several devices, as a list or as `"cuda:0,cuda:1"`, share each batch.
        progress: Whether a call of more than five seconds shows its progress on stderr. By default
            it does in a terminal or notebook.
        eot: The number of EOT samples over which a randomized model's scores and gradients are
            averaged.
        bare: The network without its defense. It is attacked instead, and `model` is evaluated on
            the resulting images.
        **options: The attack's options, such as `steps`.

    Returns:
        The accuracies, and a verified adversarial example for each image that was attacked
        successfully.

    Raises:
        InputError: If the attack is unknown or does not support `model`, or an argument or option
            is invalid.
    """
    labels, eps = resolve_epsilon(images, labels, eps)
    runner = AttackRunner(
        model=model,
        eps=eps,
        norm=norm,
        targets=targets,
        mask=mask,
        quantize=quantize,
        surrogate=surrogate,
        reject_class=reject_class,
        seed=seed,
        batch_size=batch_size,
        min_batch_size=min_batch_size,
        device=device,
    )
    spec = make_attack_spec(name, options, eot, bare)
    data = read_user_data(runner, spec, images, labels)
    return evaluate_user_data(runner, spec, data, progress)
