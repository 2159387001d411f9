"""Train with several seeds, and print the mean F1 and its standard deviation.

    python .ci/accuracy.py --data data/wnut17 --seeds 1 2 3
    python .ci/accuracy.py --data data/sample --vary method spanner context splusner
    python .ci/accuracy.py --data data/sample --shares 0.25 0.5 1
    python .ci/accuracy.py --data data/twitter --bio --also rare=FILE

Any flag that is not listed below goes to `train`. A run is reused, or resumed, only if the script,
the settings and the contents of every file that they name are the same.
"""

import argparse
import hashlib
import random
import statistics
import sys
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
lazy import bio  # noqa: E402

import splusner as sn  # noqa: E402


def run_name(config: sn.Config, corpus: sn.Corpus, scripts: list[Path]) -> str:
    digest = hashlib.sha256(repr((asdict(replace(config, data="")), corpus)).encode())
    named = [Path(name) for name in (config.templates, config.encoder) if name]
    for path in [*scripts, *named, *sorted([*path.glob("*") for path in named])]:
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def trained(config: sn.Config, corpus: sn.Corpus, args: argparse.Namespace) -> Path:
    """The folder of a finished run on exactly these sentences."""
    scripts = [Path(sn.__file__), *([HERE / "bio.py"] if args.bio else [])]
    run = args.runs / run_name(config, corpus, scripts)
    data, model = run / "data", run / "model"
    data.mkdir(parents=True, exist_ok=True)
    for split, documents in corpus.items():
        text, suffix = sn.format_documents(documents)
        (data / f"{split}{suffix}").write_text(text)
    config = replace(config, data=data, out=model, **asdict(sn.Reading()))
    if (model / sn.RESUME).exists():
        sn.train(sn.Config(resume=model))
    elif not any(model.glob("*.safetensors")):
        (bio.train if args.bio else sn.train)(config)
    return model


def scores_of(config: sn.Config, share: float, args: argparse.Namespace) -> dict[str, float]:
    corpus = sn.read_corpus(config.data, config, need="train")
    corpus = sn.training_corpus(config, corpus, None)  # every share has the same dev set
    sets = {split: corpus[split] for split in ("dev", args.split) if split in corpus}
    for name, path in (item.split("=", 1) for item in args.also):
        sets[name] = sn.read_documents(Path(path), config)
    if args.robustness:
        sets |= sn.shifted_sets(sets[args.split])
    order = random.Random(config.seed).sample(range(len(corpus["train"])), len(corpus["train"]))
    training = [corpus["train"][i] for i in sorted(order[: round(share * len(order))])]

    model = args.tagger or trained(config, {"train": training, "dev": corpus["dev"]}, args)
    tagger = bio.BioTagger(model) if args.bio or args.tagger else sn.Tagger.load(model)
    scores = {}
    for name, gold in sets.items():
        ignored = [] if name in corpus else args.ignore
        found = [[e for e in each if e.label not in ignored] for each in tagger.find(gold)]
        scores[name] = sn.evaluate(gold, found)["f1"]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--vary", nargs="+", default=[], help="a flag's name, then its values")
    parser.add_argument("--shares", nargs="+", type=float, default=[1], help="of train, to use")
    parser.add_argument("--also", nargs="+", default=[], metavar="NAME=FILE", help="more tests")
    parser.add_argument("--ignore", nargs="+", default=[], help="types that those do not mark")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--robustness", action="store_true", help="as `evaluate` has it")
    parser.add_argument("--bio", action="store_true", help="train the usual BIO tagger instead")
    parser.add_argument("--tagger", help="score this BIO tagger, by folder or name, as it is")
    parser.add_argument("--runs", type=Path, default=HERE.parent / "runs/accuracy")
    args, flags = parser.parse_known_args()
    sn.tune_process()
    variants = [[f"--{args.vary[0]}", value] for value in args.vary[1:]] or [[]]
    for variant, share in product(variants, args.shares):
        config = sn.config_of(sn.build_parser().parse_args(["train", *flags, *variant]))
        runs = [scores_of(replace(config, seed=seed), share, args) for seed in args.seeds]
        cells = [" ".join([*variant, f"{share:.0%} of train"])]
        for name in runs[0]:
            f1 = [100 * run[name] for run in runs]
            each = ", ".join(f"{x:.1f}" for x in f1)
            spread = f" ± {statistics.stdev(f1):.1f} ({each})" if len(f1) > 1 else ""
            cells.append(f"{name} {statistics.mean(f1):.1f}{spread}")
        print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    try:
        main()
    except sn.InputError as error:
        sys.exit(f"error: {error}")
