"""Writes the headline models as ONNX files: `python -m models [--only TEXT]`. It needs the `peers` extra."""

from pathlib import Path

import typer

from models import FOLDER, HEADLINE, headline_file


def main(folder: Path = FOLDER, only: str = "") -> None:
    for name, entry in HEADLINE.items():
        if only in name:
            print(f"{name} ({entry.source}): {headline_file(name, folder)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
