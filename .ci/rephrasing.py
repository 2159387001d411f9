"""Measure rephrasing with UDPipe as the parser, on gold and on predicted part-of-speech tags.

    python .ci/rephrasing.py FOLDER --peer-python PYTHON --splits dev test

FOLDER holds CoNLL-U splits with names in MISC. The first run trains UDPipe on the train split, and
keeps it there as `udpipe.model`. PYTHON is any Python that has ufal.udpipe.
"""

import argparse
import random
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import splusner as sn  # noqa: E402

DRAWS = 2000


def read(folder: Path, split: str) -> list[sn.Tree]:
    path = sn.find_split(folder, split) or sys.exit(f"{folder} has no {split} file")
    return [tree for tree in sn.parse_conllu(sn.read_lines(path, "utf-8"), path) if tree.rows]


def untagged(tree: sn.Tree) -> sn.Tree:
    return replace(tree, rows=[[*row[: sn.LEMMA], *"____", *row[sn.HEAD :]] for row in tree.rows])


def las(sentences: list[list[bool]]) -> float:
    return 100 * sum(map(sum, sentences)) / max(sum(map(len, sentences)), 1)


def change(ours: list[list[bool]], baseline: list[list[bool]]) -> str:
    """The gain in LAS, with a 95% interval from a paired bootstrap over sentences."""
    rng, gains = random.Random(0), []
    for _ in range(DRAWS):
        drawn = rng.choices(range(len(ours)), k=len(ours))
        gains.append(las([ours[i] for i in drawn]) - las([baseline[i] for i in drawn]))
    gains.sort()
    low, high = gains[DRAWS // 40], gains[-1 - DRAWS // 40]
    return f"{las(ours) - las(baseline):+.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", nargs="+", default=["test"], choices=["dev", "test"])
    parser.add_argument("--peer-python", required=True, help="a Python that has ufal.udpipe")
    args = parser.parse_args()
    model = args.folder / "udpipe.model"
    udpipe = [args.peer_python, str(Path(__file__).with_name("udpipe_peer.py")), str(model)]
    training = read(args.folder, "train")
    if not model.exists():
        subprocess.run([*udpipe, sn.find_split(args.folder, "train")], check=True)
    command = shlex.join(udpipe)
    gold = [tree for split in args.splits for tree in read(args.folder, split)]

    print(
        "| Tags | Strategy | LAS, unseen names | Change | LAS, all words |\n|---|---|---|---|---|"
    )
    for tags, trees in ("gold", gold), ("predicted", list(map(untagged, gold))):
        baseline: list[list[bool]] = []
        for strategy in sn.STRATEGIES:  # "none" comes first
            treebank = sn.Treebank(training, strategy)
            parsed = sn.parse_rephrased(trees, treebank, command, None)
            marks = [
                list(sn.attachments(*pair, treebank)) for pair in zip(gold, parsed, strict=True)
            ]
            names = [[right for group, right, _ in m if group != "all words"] for m in marks]
            words = [[right for group, right, _ in m if group == "all words"] for m in marks]
            gain, baseline = change(names, baseline) if baseline else "", baseline or names
            print(f"| {tags} | `{strategy}` | {las(names):.1f} | {gain} | {las(words):.2f} |")
    print(f"\n{sum(map(len, names))} words of unseen names, among {sum(map(len, words))}")


if __name__ == "__main__":
    main()
