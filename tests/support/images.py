import numpy as np
from PIL import Image, ImageDraw


def write_shapes(folder, count, seed=0, classes=("disc", "square"), side=16):
    random = np.random.default_rng(seed)
    for index in range(count):
        image = Image.new("RGB", (side, side), tuple(random.integers(225, 256, 3)))
        left, top, extent = *random.integers(0, side // 2, 2), random.integers(side // 3, side // 2 + 1)
        strong, weak = random.integers(180, 256), random.integers(0, 60)
        box, draw = (left, top, left + extent, top + extent), ImageDraw.Draw(image)
        if index % len(classes):
            draw.rectangle(box, fill=(weak, weak, strong))
        else:
            draw.ellipse(box, fill=(strong, weak, weak))
        path = folder / classes[index % len(classes)] / f"{seed}-{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    return folder


def read_images(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))]).astype(int)
