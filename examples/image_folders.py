"""From folders of images to predictions: three sites, none of which has seen every digit.

Needs scikit-learn, which ships the UCI handwritten digits (Alpaydin and Kaynak; CC BY 4.0). They are first
saved as sites would have them: in a folder for each class, and in each site's own size and format.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import covey

# The digits that it lacks, and its scanner's size, mode and format.
SITES = {
    "north": ((0, 1), (32, 32), "L", "png"),
    "south": ((4, 5), (48, 40), "RGB", "JPG"),
    "west": ((8, 9), (24, 24), "RGBA", "png"),
    "test": ((), (32, 32), "L", "png"),
}


def write_images(folder):
    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        holders = [site for site, (lacking, *_) in SITES.items() if digit not in lacking]
        site = holders[number % len(holders)]
        _, size, mode, suffix = SITES[site]
        path = folder / site / str(digit) / f"{number}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype(np.uint8)).resize(size).convert(mode).save(path)


def main(folder, **settings):
    write_images(folder)
    defaults = {"image_size": 16, "normalize": True, "rounds": 20, "eval_every": 5}
    result = covey.run(data=folder, **defaults | settings)
    return result, covey.predict(result.path, folder / "test", out=result.path / "predictions.csv")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        result, prediction = main(Path(scratch))
    print(f"Accuracy {result.accuracy:.1%} on all ten digits.")
    print(f"{len(prediction.values)} predictions are in {result.path / 'predictions.csv'}.")
