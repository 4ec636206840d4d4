"""The built-in data sets: what they are, and where their files come from."""

import string
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltIn:
    """`checksums` maps each file under `address` to its `algorithm:digest`."""

    description: str
    address: str
    checksums: Mapping[str, str]
    classes: tuple[str, ...] | None = None


SAMPLE = "sample"
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

BUILT_IN: Mapping[str, BuiltIn] = {
    "fashion-mnist": BuiltIn(
        "60,000 + 10,000 grey 28×28 images of clothing in 10 classes.",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
        FASHION_CLASSES,
    ),
    "mnist": BuiltIn(
        "60,000 + 10,000 grey 28×28 handwritten digits.",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
        tuple(string.digits),
    ),
    "cifar10": BuiltIn(
        "50,000 + 10,000 colour 32×32 photographs in 10 classes.",
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"},
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    ),
    "cifar100": BuiltIn(
        "50,000 + 10,000 colour 32×32 photographs in 100 classes, or 20 with --label coarse_label.",
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-binary.tar.gz": "md5:03b5dce01913d631647c71ecec9e9cb8"},
    ),
    "femnist": BuiltIn(
        "Grey 28×28 handwritten digits and letters in 62 classes; each of 3,400 writers is a client.",
        "https://storage.googleapis.com/tff-datasets-public/",
        {"fed_emnist.tar.bz2": "sha256:fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0"},
    ),
}

DATASETS: Mapping[str, str] = {
    SAMPLE: "6,000 + 1,000 images of Fashion-MNIST, bundled with Covey. The default.",
    **{name: entry.description for name, entry in BUILT_IN.items()},
}
