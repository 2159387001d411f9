"""Train and score the rows of the README's accuracy tables, over several seeds.

    python .ci/accuracy.py wnut17 --seeds 1 2 3
    python .ci/accuracy.py twitter twitter/plain --also rare=FILE
    python .ci/accuracy.py conll2003 --data FOLDER --also typos=FILE ooe=FILE

A row is a corpus under data/, or `--data`, with any variants after slashes. Each `--also` is one
more test file, such as the paper's Typos and OOE sets for CoNLL-2003. A finished run is reused, and
an interrupted one is resumed. Scores are F1, with the mean and the deviation over seeds.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import splusner as sn  # noqa: E402

VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {"disguise": False},
    "spanner": {"method": "spanner"},
    "context": {"method": "context"},
    "small": {"encoder": "distilbert/distilroberta-base", "epochs": 2},
    "large": {"encoder": "FacebookAI/roberta-large"},
    "multilingual": {"encoder": "google-bert/bert-base-multilingual-cased"},
    "once": {"epochs": 1},
    "paper": sn.PAPER,
}


def scores_of(args: argparse.Namespace, row: str, seed: int) -> dict[str, float]:
    corpus, *variants = row.split("/")
    folder = args.runs / f"{row.replace('/', '-')}-{seed}"
    settings = {key: value for name in variants for key, value in VARIANTS[name].items()}
    data = args.data or ROOT / "data" / corpus
    config = sn.Config(data=data, out=folder, seed=seed, test=False, **settings)
    if (folder / sn.RESUME).exists():
        sn.train(sn.Config(resume=folder))
    elif not (folder / sn.MANIFEST).exists():
        sn.train(config)

    tagger, splits = sn.Tagger.load(folder), sn.read_corpus(config)
    sets = {split: splits[split] for split in ("dev", args.split)}
    for name, path in (item.split("=", 1) for item in args.also):
        sets[name] = sn.read_sentences(Path(path), config)
    scores = {
        name: sn.evaluate(gold, tagger.find([s.words for s in gold]))["f1"]
        for name, gold in sets.items()
    }
    return scores | (sn.robustness(tagger, sets[args.split], None) if args.robustness else {})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="+", help=f"CORPUS[/VARIANT...]: {', '.join(VARIANTS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--data", type=Path, help="a corpus's folder, if it is not under data/")
    parser.add_argument("--also", nargs="+", default=[], metavar="NAME=FILE")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--robustness", action="store_true", help="as `evaluate` has it")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs/accuracy")
    args = parser.parse_args()
    sn.tune_process()
    for row in args.rows:
        runs, cells = [scores_of(args, row, seed) for seed in args.seeds], []
        for name in runs[0]:
            f1 = [100 * run[name] for run in runs]
            each = ", ".join(f"{x:.1f}" for x in f1)
            spread = f" ± {statistics.stdev(f1):.1f} ({each})" if len(f1) > 1 else ""
            cells.append(f"{name} {statistics.mean(f1):.1f}{spread}")
        print(row, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
