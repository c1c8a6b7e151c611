"""probe.py's flags, and which of them go together."""

import argparse
from pathlib import Path

import common
from small_data_ssl import machine
from small_data_ssl.plumbing import InputError, Parser, bounded
from small_data_ssl.scoring.reports import TRAINS_ENCODER


def parse(argv: list[str] | None, summary: str | None, protocols: list[str]) -> argparse.Namespace:
    parser = Parser(description=summary)
    add = parser.add_argument
    add(
        "checkpoints",
        nargs="+",
        help="files, RUN/selected.txt, random, pixels, colour or timm:NAME",
    )
    add("--data", default="cifar10", help="cifar10 (default), vtab, shapes, or a path")
    add("--label-column", help="which column of a table holds the classes")
    add("--bands", help="which bands are red, green and blue, such as 3,2,1; they count from 0")
    add("--tasks", nargs="+", default=[], help="score only these tasks of a bundle")
    usual = "how to score (default: vtab, cifar10-barlow or linear, to suit the data)"
    add("--protocol", nargs="+", choices=protocols, default=[], help=usual)
    add("--shots", nargs="+", type=bounded(int, 1), help="score with so many labels for each class")
    add("--draws", type=bounded(int, 1), help="how often those labels are drawn (default: 10)")
    add("--pool", choices=("cls", "mean"), help="which token is read (default: the protocol's)")
    add("--standardize", action="store_true", help="give each feature mean 0 and variance 1")
    add("--layers", action="store_true", help="score every block's features, or a ResNet's stages")
    add("--epochs", type=bounded(int, 1), help="train for this long, in place of the protocol's")
    add("--batch-size", type=bounded(int, 2), help="use this batch, in place of the protocol's")
    add("--lr", type=bounded(float, 0), help="use this learning rate, in place of the protocol's")
    add("--max-images", type=bounded(int, 2), help="train on at most so many, and test likewise")
    add("--no-augment", action="store_true", help="fine-tune without random crops and flips")
    add("--teacher", type=Path, help="the checkpoint to distill from (default: the selected one)")
    weight = "how strongly the teacher holds the early layers (default: 0.5)"
    add("--distill-weight", type=bounded(float, 0), default=0.5, help=weight)
    relative = "ours: divide the distance to the teacher's tokens by their own squared length"
    add("--distill-relative", action="store_true", help=relative)
    add("--if-selected", action="store_true", help="no error if fisher.py selected no checkpoint")
    add("--export", type=Path, help="score nothing; write every image's feature to this .npz")
    add("--predict", type=Path, help="score nothing; label every image in this folder")
    add("--out", type=Path, help="the table (default: runs/probe.csv, or runs/predictions.csv)")
    add("--arch", choices=common.ARCHS, help="random's shape (default: the first checkpoint's)")
    add("--image-size", type=bounded(int, 8), help="the images' side for a stand-in, likewise")
    add("--seed", type=bounded(int, 0, 2**32 - 1), default=42, help="fixes random's weights")
    add("--cache", default="data", help="where downloads and decoded images go (default: data)")
    add("--device", default="auto", help="where to run: auto (default), cpu, mps, cuda or cuda:N")
    precisions = ("auto", *machine.PRECISIONS)
    add("--precision", default="auto", choices=precisions, help="the encoder's products use this")
    args = parser.parse_intermixed_args(argv)
    args.out = args.out or Path("runs", "predictions.csv" if args.predict else "probe.csv")
    if args.lr and args.lr > 1e38:
        raise InputError(f"--lr {args.lr} is past fp32's range: the classifier diverged at once")
    if args.draws and not args.shots:
        raise InputError("--draws needs --shots")
    args.draws = args.draws or 10
    if args.max_images and (args.shots or args.export or args.predict):
        raise InputError("--max-images does not go with --shots, --export or --predict")
    if args.shots and (args.layers or args.export or args.predict):
        raise InputError("--shots does not go with --layers, --export or --predict")
    if args.predict and (
        len(args.checkpoints) > 1 or args.protocol or args.layers or args.export or args.tasks
    ):
        raise InputError(
            "--predict takes one encoder, and no --protocol, --layers, --export or --tasks"
        )
    if TRAINS_ENCODER & set(args.protocol) and (args.layers or args.standardize):
        raise InputError("--layers and --standardize are for frozen features, not for fine-tuning")
    if args.teacher and "distill" not in args.protocol:
        raise InputError("--teacher needs --protocol distill")
    if args.distill_relative and "distill" not in args.protocol:
        raise InputError("--distill-relative needs --protocol distill")
    if args.export and (len(args.checkpoints) > 1 or args.protocol or args.standardize):
        raise InputError("--export takes one checkpoint, and no --protocol or --standardize")
    if args.export and args.export.suffix != ".npz":
        raise InputError(f"--export writes a .npz file, which {args.export} is not")
    return args
