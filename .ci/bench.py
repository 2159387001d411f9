"""Time splusner and its peers side by side: one encoder, the same sentences, the same threads.

    pip install accelerate
    python .ci/bench.py --model runs/wnut17-1 --peer-python PYTHON
    python .ci/bench.py --random-bert-large     # no network needed

PYTHON is any Python with onnx, onnxruntime, safetensors and tokenizers<1. Without it, that peer is
left out. Each contender lives in its own process, so its memory is its own. After a warm-up round
they take turns, one pass each, so that a change in the machine's speed falls on all alike. The
first row is splusner's median rate. Each other cell is a contender's time over splusner's in the
same round: the median, and the range. The peers' untrained heads are biased to find no entity,
which spares them the work of decoding. Those in torch compute in bf16 if the hardware has it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from turns import turns
lazy import transformers as hf

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
lazy import bio  # noqa: E402

import splusner as sn  # noqa: E402

CORPORA = ["wnut17", "jnlpba"]
GPU = torch.cuda.is_available()
BF16 = sn.has_bf16(torch.device("cuda" if GPU else "cpu"))
DTYPE = "bfloat16" if BF16 else "float32"
LINES, TRAINING_SENTENCES = (1000, 640) if GPU else (200, 64)
ONE_TEXT = "Ada Quill flew from Tromsø to Lima on Friday ."
ONE_SHOT_PIPELINE = """import sys, transformers
folder, dtype, text = sys.argv[1:]
print(transformers.pipeline("ner", folder, aggregation_strategy="simple", dtype=dtype)(text))"""


def sentences_of(args: argparse.Namespace, corpus: str, split: str, n: int) -> list[sn.Document]:
    """`n` sentences from all through a split, the same for every contender."""
    sentences = sn.read_documents(args.data / corpus / f"{split}.conll", sn.Reading())
    return [sentences[i * len(sentences) // n] for i in range(n)]


def our_prediction(args: argparse.Namespace) -> None:
    tagger, loads = sn.Tagger.load(args.model), sn.read_json(args.work / "loads.json")
    for load in turns():
        for texts in loads[load]:
            tagger.predict(texts)


def pipeline_prediction(args: argparse.Namespace) -> None:
    options = {"dtype": DTYPE, "batch_size": 128 if GPU else 16, "aggregation_strategy": "simple"}
    tag = hf.pipeline("ner", str(args.work / "peer"), stride=16, **options)
    loads = sn.read_json(args.work / "loads.json")
    for load in turns():
        for texts in loads[load]:
            tag(sorted(texts, key=len))


def whole_process(args: argparse.Namespace, ours: bool) -> None:
    command = ["-c", ONE_SHOT_PIPELINE, args.work / "peer", DTYPE, ONE_TEXT]
    if ours:
        command = [sn.__file__, "predict", "--model", args.model, ONE_TEXT]
    for _ in turns():
        subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)


def our_training(args: argparse.Namespace, corpus: str) -> None:
    sentences = sentences_of(args, corpus, "train", TRAINING_SENTENCES)
    config = sn.Config(encoder=args.encoder, empty_share=1)  # every sentence, as the peer sees them
    tagger = sn.new_tagger(config, sentences)
    examples = sn.training_examples(sentences, tagger)
    schedule = sn.make_optimizer(tagger.model, config, steps=1000)
    with sn.repeatable(tagger.model.device):
        for epoch, _ in enumerate(turns()):
            sn.run_epoch(tagger, examples, schedule, epoch)


def trainer_training(args: argparse.Namespace, corpus: str) -> None:
    class TakeTurns(hf.TrainerCallback):
        clock = turns()

        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            next(self.clock, None) or sys.exit()

    folder = args.work / "peer"
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    rows = []
    for sentence in sentences_of(args, corpus, "train", TRAINING_SENTENCES):
        sentence = replace(sentence, entities=[e._replace(label="X") for e in sentence.entities])
        rows.append(bio.training_row(sentence, tokenizer, ["O", "B-X", "I-X"]))
    settings = {"per_device_train_batch_size": 16, "num_train_epochs": 99, "save_strategy": "no"}
    hf.Trainer(
        hf.AutoModelForTokenClassification.from_pretrained(folder, use_kernels=False),
        hf.TrainingArguments(args.work / "out", bf16=BF16, use_cpu=not GPU, **settings),
        hf.DataCollatorForTokenClassification(tokenizer),
        rows,
        callbacks=[TakeTurns()],
    ).train()


TASKS = {
    "predict": {"splusner": our_prediction, "pipeline": pipeline_prediction},
    "process": {
        "splusner": partial(whole_process, ours=True),
        "pipeline": partial(whole_process, ours=False),
    },
    **{
        corpus: {
            "splusner": partial(our_training, corpus=corpus),
            "trainer": partial(trainer_training, corpus=corpus),
        }
        for corpus in CORPORA
    },
}


def random_bert_large(folder: Path, texts: list[str]) -> None:
    import tokenizers

    pieces = tokenizers.BertWordPieceTokenizer(lowercase=False)
    pieces.train_from_iterator(texts, vocab_size=28996, show_progress=False)
    options = {"do_lower_case": False, "model_max_length": 512}
    hf.BertTokenizer(vocab=pieces.get_vocab(), **options).save_pretrained(folder)
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    layout = hf.BertConfig(vocab_size=28996, intermediate_size=4096, **sizes)
    hf.BertModel(layout).save_pretrained(folder)


def prepare(args: argparse.Namespace) -> dict[str, list[list[str]]]:
    """Write every contender's model and the loads. A load is some calls, each with some texts."""
    if args.random_bert_large:
        sentences = [s for corpus in CORPORA for s in sentences_of(args, corpus, "train", 3000)]
        random_bert_large(args.work / "encoder", [s.text for s in sentences])
        sn.new_tagger(sn.Config(encoder=args.encoder), sentences).save(args.model)
    options = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}, "use_kernels": False}
    peer = hf.AutoModelForTokenClassification.from_pretrained(args.encoder, **options)
    peer.classifier.bias.data[0] = 20
    peer.save_pretrained(args.work / "peer")
    hf.AutoTokenizer.from_pretrained(args.encoder).save_pretrained(args.work / "peer")
    row = [5, 6, 7]
    check = [row, peer(torch.tensor([row])).logits[0].tolist()]
    (args.work / "check.json").write_text(json.dumps(check))

    loads = {}
    for corpus in CORPORA:
        lines = [sentence.text for sentence in sentences_of(args, corpus, "test", LINES)]
        loads[f"{corpus} lines"] = [lines]
        loads[f"{corpus} document"] = [[" ".join(lines[::2])]]
    loads["one text"] = [[ONE_TEXT]] * 20
    sn.write_json(args.work / "loads.json", loads)
    return loads


def compare(args: argparse.Namespace, task: str, words: dict[str, int]) -> None:
    """Have the contenders take turns at each load, whose size is in `words`, and print a table."""
    this = [sys.executable, __file__, *sys.argv[1:], "--work", args.work, "--contend", task]
    commands = {name: [*this, name] for name in TASKS[task]}
    if task == "predict" and args.peer_python:
        onnx = [args.peer_python, HERE / "onnx_peer.py"]
        subprocess.run([*onnx, "export", args.work], check=True)
        commands["onnx-int8"] = [*onnx, "contend", args.work]
    log, pipe = args.work / "log", subprocess.PIPE
    with log.open("w") as errors:
        start = partial(subprocess.Popen, stdin=pipe, stdout=pipe, stderr=errors, text=True)
        workers = {name: start(command) for name, command in commands.items()}
    times, peaks = {(name, load): [] for name in workers for load in words}, {}
    for _ in range(1 + args.rounds):
        for load in words:
            for name, worker in workers.items():
                with suppress(BrokenPipeError):  # it has died, and its log will say why
                    print(load, file=worker.stdin, flush=True)
                reply = next((line for line in worker.stdout if line.startswith("took")), None)
                _, seconds, peaks[name] = (reply or sys.exit(log.read_text())).split()
                times[name, load].append(float(seconds))
                time.sleep(0.3)  # its threads spin for a while before they rest

    print(f"\n| {task} | {' | '.join(words)} | peak MB |\n{'|---' * (len(words) + 2)}|")
    for name, worker in workers.items():
        worker.communicate()
        cells = []
        for load, n in words.items():
            ours, theirs = times["splusner", load][1:], times[name, load][1:]
            ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
            ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}–{max(ratios):.2f})"
            seconds = statistics.median(ours)
            rate = f"{seconds:.1f} s" if task == "process" else f"{n / seconds:.0f} words/s"
            cells.append(rate if name == "splusner" else ratio)
        peak = "" if task == "process" else f"{int(peaks[name]) / 1e6:.0f}"
        print(f"| {name} | {' | '.join(cells)} | {peak} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", type=Path, help="a trained model; the peers take its encoder")
    source.add_argument("--random-bert-large", action="store_true", help="random weights for all")
    parser.add_argument("--data", type=Path, default=HERE.parent / "data", help="holds the corpora")
    parser.add_argument("--peer-python", help="a Python that has ONNX Runtime")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--contend", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for every contender
    with tempfile.TemporaryDirectory() as folder:
        args.work = args.work or Path(folder)
        if args.random_bert_large:
            args.model, args.encoder = args.work / "model", str(args.work / "encoder")
        else:
            args.encoder = sn.read_manifest(args.model)["settings"]["encoder"]
        if args.contend:
            return TASKS[args.contend[0]][args.contend[1]](args)
        for corpus in CORPORA:
            if (args.data / corpus / "sources.json").exists():
                sn.download_missing(args.data / corpus, sn.SPLIT_NAMES)
        loads = prepare(args)
        machine = torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} cores"
        print(f"{machine}, torch {torch.__version__}, bf16: {BF16}", end=", ")
        print(f"VNNI: {sn.cpu_has('avx512_vnni')}, ours in {sn.Tagger.load(args.model).precision}")
        for task in args.tasks:
            words = {"one text": len(ONE_TEXT.split())}
            if task == "predict":
                words = {k: len([*t.split() for c in v for t in c]) for k, v in loads.items()}
            elif task in CORPORA:
                sentences = sentences_of(args, task, "train", TRAINING_SENTENCES)
                words = {"training": sum(len(sentence.tokens) for sentence in sentences)}
            compare(args, task, words)


if __name__ == "__main__":
    main()
