"""Small tables and folders of images, as users have them."""

import csv

import numpy as np
from PIL import Image

HOSPITALS = ("north", "south", "west")


def patients(count=150, seed=0):
    """Rows as dictionaries. `outcome` and `cost` follow from age, bmi and smoker."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        age, bmi = int(rng.integers(20, 90)), round(float(rng.normal(27, 4)), 1)
        smoker = str(rng.choice(["yes", "no", "former"]))
        risk = (age - 55) / 15 + (bmi - 27) / 8 + (smoker == "yes")
        rows.append(
            {
                "patient id": f"P{seed}-{number}",
                "hospital": HOSPITALS[number % 3],
                "age": age,
                "bmi": "" if number % 10 == 7 else bmi,
                "smoker": smoker,
                "cost": round(50_000 + 3000 * risk, 2),
                "outcome": "severe" if risk > 1.2 else "mild" if risk > -0.3 else "well",
            }
        )
    return rows


def write_table(path, rows, columns=None, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_hospitals(folder):
    """A file for each, and a test file. South orders and saves its own way, and west has no severe case."""
    rows = {name: [row for row in patients() if row["hospital"] == name] for name in HOSPITALS}
    write_table(folder / "test.csv", patients(60, seed=1))
    return {
        "north": write_table(folder / "north.csv", rows["north"]),
        "south": write_table(
            folder / "south.csv", rows["south"], list(rows["south"][0])[::-1], delimiter=";"
        ),
        "west": write_table(folder / "west.csv", [r for r in rows["west"] if r["outcome"] != "severe"]),
    }


def write_colours(folder, classes=("red", "green", "blue"), count=6, size=(8, 8)):
    """Each class is its colour, with noise."""
    rng = np.random.default_rng(len(classes) + count)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 100, (*size, 3), dtype=np.uint8)
            pixels[..., ("red", "green", "blue").index(name.lower())] += 150
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder
