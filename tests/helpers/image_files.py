"""Write directories of image files."""

import numpy as np
from PIL import Image


def write_class_directories(root, images, labels, names, suffix="png"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / names[label] / f"{number:04}.{suffix}")


def write_tree(root, paths):
    """Create `paths`. The image at index i has the shade 10 + i, by which tests identify it."""
    for index, name in enumerate(paths.split() if isinstance(paths, str) else paths):
        path = root / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npz":
            np.savez(path, images=np.full((2, 4, 4), 10 + index, np.uint8), labels=[0, 1])
        elif path.suffix.lower() == ".png":
            Image.new("L", (4, 4), 10 + index).save(path)
        elif not name.endswith("/"):
            path.write_text("text")
    return str(root)
