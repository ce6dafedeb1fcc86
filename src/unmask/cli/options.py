"""What several commands have in common."""

from typing import Annotated

import typer

FAILED, BAD_INPUT, STOPPED_EARLY = 1, 2, 3


def option(text: str, metavar: str | None = None) -> object:
    return typer.Option(help=text, metavar=metavar, show_default=False)


MODEL = "file.py:factory, package.module:factory, a model file, timm:NAME, hf:NAME or an endpoint .toml."
DATA = "An .npz, .npy or safetensors file, a folder of images or sounds, or a table."
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:1.  [default: CUDA where there is one]")]
Served = Annotated[str | None, option("The real service, which judges; MODEL is its wrapper.", "MODEL")]
Weights = Annotated[str | None, option("A safetensors file to load into the model.", "FILE")]
AllowPickle = Annotated[bool | None, typer.Option("--allow-pickle", help="Load a model file that can run code.")]
Labels = Annotated[str | None, option("The file of labels for an .npy or a folder, or a table's column of them.")]
Keys = Annotated[str | None, option("The arrays to read from DATA, such as x_test,y_test.")]
Size = Annotated[str | None, option("Resize and crop a folder's images to this, or pad its sounds.", "HEIGHT,WIDTH")]
Layout = Annotated[str | None, option("Move the rows' axes, such as to channels-first.")]
Rows = Annotated[str | None, option("The rows to use, such as 0:500.", "START:STOP")]
Bounds = Annotated[str | None, option("0,1 by default; or an .npz with lower and upper.", "LOWER,UPPER")]
Classes = Annotated[str | None, option("The label of each output column, such as cat,dog; or a .txt file of them.")]
Seed = Annotated[int | None, option("0 by default.")]
