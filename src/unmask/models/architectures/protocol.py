"""The interface that built-in and user-defined architectures implement."""

from typing import Any, Protocol

from torch import nn


class Architecture(Protocol):
    """A function that builds an untrained classifier.

    Name it as `file.py:name` or `module:name` under `model.architecture` in params.yaml. It need
    not import or subclass this protocol. Its keyword-only parameters are its options, which are
    set under `model.options` and stored in the checkpoint as JSON.

    It is called again to load a checkpoint, so equal arguments must give a network with the same
    state dict keys and shapes.

    Set `capturable = True` on the network if all its state is in parameters and buffers. Training
    on a GPU then replays it as a CUDA graph, which runs no Python.

    Example:
        ```python
        def linear(shape, outputs, *, bias=True):
            return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs, bias))
        ```
    """

    def __call__(
        self, shape: tuple[int, int, int], outputs: int, /, *args: Any, **options: Any
    ) -> nn.Module:
        """Build the network.

        Args:
            shape: The channel count, height and width of one input image.
            outputs: The number of logits, including one for the reject class if the recipe has it.
            *args: Never passed. With `**options`, it lets type checkers accept any options.
            **options: The architecture's options.

        Returns:
            A module from float NCHW images in [0, 1] to N × `outputs` logits. Any input
            normalization must be part of it.

        Raises:
            InputError: `shape` or an option is unsupported.
        """
        ...
