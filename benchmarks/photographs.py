"""Gathers real photographs from installed packages: `python -m benchmarks.photographs FOLDER`.

`FOLDER/calibration` gets the eight of scikit-image, scikit-learn and matplotlib. `FOLDER/gcompris` gets the
animals, tools and buildings of GCompris (Debian's gcompris-qt-data). Each keeps its own licence.
"""

import importlib.util
import io
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import typer
from PIL import Image

_SAMPLES = {
    "skimage": ("data", "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg"),
    "sklearn": ("datasets/images", "china.jpg flower.jpg"),
    "matplotlib": ("mpl-data/sample_data", "grace_hopper.jpg"),
}
_ACTIVITIES = (
    "categorization", "erase", "explore_farm_animals", "explore_monuments", "explore_world_animals",
    "explore_world_music",
)  # fmt: skip
_SMALLEST_SIDE = 200


def webp_files(archive: bytes) -> Iterator[bytes]:
    """A Qt resource file holds them uncompressed, and each states its own length."""
    for match in re.finditer(rb"RIFF(....)WEBP", archive, re.DOTALL):
        yield archive[match.start() : match.start() + 8 + int.from_bytes(match[1], "little")]


def main(folder: Path, gcompris: Path = Path("/usr/share/gcompris-qt/rcc")) -> None:
    for name in ("calibration", "gcompris"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for package, (place, names) in _SAMPLES.items():
        if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
            raise SystemExit(f"the package {package} is not installed")
        for name in names.split():
            shutil.copy(Path(spec.origin).parent / place / name, folder / "calibration")
    found = {
        content: f"{activity}_{index:03}.webp"
        for activity in _ACTIVITIES
        for index, content in enumerate(webp_files((gcompris / f"{activity}.rcc").read_bytes()))
        if min(Image.open(io.BytesIO(content)).size) >= _SMALLEST_SIDE
    }
    for content, name in found.items():
        (folder / "gcompris" / name).write_bytes(content)
    print(f"Wrote {len(found)} photographs to {folder / 'gcompris'}")


if __name__ == "__main__":
    typer.run(main)
