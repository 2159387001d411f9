"""Time splusner and its peers side by side: one encoder, the same sentences, the same threads.

    pip install accelerate onnx onnxruntime
    python .ci/bench.py --model runs/wnut17-1
    python .ci/bench.py --random-bert-large --skip onnx-int8     # no network needed

Each contender lives in its own process, so its memory is its own. After a warm-up round they take
turns, one pass each, so that a change in the machine's speed falls on all alike. The first row is
splusner's median rate. Each other cell is a contender's time over splusner's in the same round:
the median, and the range. The peers' untrained heads are biased to find no entity, which spares
them the work of decoding. Those in torch compute in bf16 if the hardware has it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import splusner as sn  # noqa: E402

CORPORA = ["wnut17", "jnlpba"]
DEVICE = sn.choose_device("auto")
GPU, BF16 = DEVICE.type == "cuda", sn.fastest_float(DEVICE) == "bf16"
LINES, TRAINING_SENTENCES = (1000, 640) if GPU else (200, 64)
ONE_TEXT = "Ada Quill flew from Tromsø to Lima on Friday ."
Predict = Callable[[list[str]], Any]


def sentences_of(args: argparse.Namespace, corpus: str, split: str, n: int) -> list[sn.Sentence]:
    """`n` sentences from all through a split, the same for every contender."""
    sentences = json.loads((args.work / f"{corpus}-{split}.json").read_text())
    chosen = [sentences[i * len(sentences) // n] for i in range(n)]
    return [sn.Sentence(words, [sn.Entity(*e) for e in entities]) for words, entities in chosen]


def prediction_loads(args: argparse.Namespace) -> dict[str, list[list[str]]]:
    """Each load is some calls, and each call some texts."""
    loads = {}
    for corpus in CORPORA:
        lines = [" ".join(s.words) for s in sentences_of(args, corpus, "test", LINES)]
        loads[f"{corpus} lines"] = [lines]
        loads[f"{corpus} document"] = [[" ".join(lines[::2])]]
    return loads | {"one text": [[ONE_TEXT]] * 20}


def turns() -> Iterator[str]:
    """A contender's side: wait to be given a load, and report how long the caller took over it."""
    while load := sys.stdin.readline().strip():
        start = time.perf_counter()
        yield load
        if GPU:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak
        peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
        print("took", seconds, torch.cuda.max_memory_allocated() if GPU else peak, flush=True)


# Prediction: each function loads a contender, and returns its way from texts to entities.


def our_predictor(args: argparse.Namespace, as_command: bool) -> Predict:
    if as_command:
        sn.tune_process()
    tagger = sn.Tagger.load(args.model)
    return (replace(tagger, map_batches=sn.map_on_cores) if as_command else tagger).predict


def pipeline_predictor(args: argparse.Namespace) -> Predict:
    from transformers import pipeline

    options = {"dtype": "bfloat16" if BF16 else "float32", "batch_size": 128 if GPU else 16}
    tag = pipeline(
        "ner", str(args.work / "peer"), aggregation_strategy="simple", stride=16, **options
    )
    return lambda texts: tag(sorted(texts, key=len))


def onnx_predictor(args: argparse.Namespace) -> Predict:
    import onnxruntime
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.work / "peer")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    network = onnxruntime.InferenceSession(args.work / "int8.onnx", options)

    def predict(texts: list[str]) -> list[Any]:
        windows = {"max_length": 128, "stride": 16, "return_overflowing_tokens": True}
        rows = sorted(tokenizer(texts, truncation=True, **windows)["input_ids"], key=len)
        tags = []
        for i in range(0, len(rows), 16):
            batch = tokenizer.pad({"input_ids": rows[i : i + 16]}, return_tensors="np")
            tags.append(network.run(None, dict(batch))[0].argmax(-1))
        return tags

    return predict


PREDICTORS = {
    "splusner": partial(our_predictor, as_command=True),
    "splusner-api": partial(our_predictor, as_command=False),
    "onnx-int8": onnx_predictor,
    "pipeline": pipeline_predictor,
}


# Training: each function takes its turns, an epoch at batch 16 in each.


def our_training(args: argparse.Namespace, sentences: list[sn.Sentence], types: int = 0) -> None:
    sn.tune_process()
    config = sn.Config(encoder=args.encoder, empty_share=1)  # every sentence, as the peer sees them
    labels = [f"type {i}" for i in range(types)]
    spare = [sn.Sentence(["a"], [sn.Entity(0, 0, label)]) for label in labels]
    model = sn.new_model(config, sentences + spare)
    examples = sn.training_examples(sentences, model.reader)
    optimizer, schedule = sn.make_optimizer(model, steps=1000)
    for epoch, _ in zip(count(), turns()):
        batches, rng = sn.our_batches(examples, model.reader, epoch)
        sn.train_epoch(model, batches, optimizer, schedule, rng)


def trainer_training(args: argparse.Namespace, sentences: list[sn.Sentence]) -> None:
    import transformers as hf

    class TakeTurns(hf.TrainerCallback):
        clock = turns()

        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            next(self.clock, None) or sys.exit()

    tokenizer = hf.AutoTokenizer.from_pretrained(args.work / "peer", add_prefix_space=True)
    rows = []
    for sentence in sentences:
        row, tags = tokenizer(sentence.words, is_split_into_words=True), [0] * len(sentence.words)
        for first, last, *_ in sentence.entities:
            tags[first : last + 1] = [1] + [2] * (last - first)
        rows.append({**row, "labels": [-100 if w is None else tags[w] for w in row.word_ids()]})
    settings = {"per_device_train_batch_size": 16, "num_train_epochs": 99, "save_strategy": "no"}
    hf.Trainer(
        hf.AutoModelForTokenClassification.from_pretrained(args.work / "peer"),
        hf.TrainingArguments(args.work / "out", bf16=BF16, use_cpu=not GPU, **settings),
        hf.DataCollatorForTokenClassification(tokenizer),
        rows,
        callbacks=[TakeTurns()],
    ).train()


TRAINERS = {
    "splusner": our_training,
    "splusner-200-types": partial(our_training, types=200),
    "trainer": trainer_training,
}


def contend(args: argparse.Namespace) -> None:
    task, name = args.contend
    if task in CORPORA:
        return TRAINERS[name](args, sentences_of(args, task, "train", TRAINING_SENTENCES))
    predict, loads = PREDICTORS[name](args), prediction_loads(args)
    for load in turns():
        for texts in loads[load]:
            predict(texts)


# The peers' models


def random_bert_large(folder: Path, texts: list[str]) -> None:
    import tokenizers
    import transformers as hf

    pieces = tokenizers.BertWordPieceTokenizer(lowercase=False)
    pieces.train_from_iterator(texts, vocab_size=28996, show_progress=False)
    options = {"do_lower_case": False, "model_max_length": 512}
    hf.BertTokenizer(vocab=pieces.get_vocab(), **options).save_pretrained(folder)
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    layout = hf.BertConfig(vocab_size=28996, intermediate_size=4096, **sizes)
    hf.BertModel(layout).save_pretrained(folder)


class FusedAttention(torch.autograd.Function):
    """Exports as ONNX Runtime's own attention, which its optimiser misses in transformers."""

    @staticmethod
    def forward(_: Any, x: torch.Tensor, *unused: Any) -> torch.Tensor:
        return x.clone()  # only the shape matters to the export

    @staticmethod
    def symbolic(graph: Any, x: Any, weight: Any, bias: Any, lengths: Any, heads: int) -> Any:
        fused = graph.op("com.microsoft::Attention", x, weight, bias, lengths, num_heads_i=heads)
        return fused.setType(x.type())


class Exportable(torch.nn.Module):
    def __init__(self, peer: Any) -> None:
        super().__init__()
        self.peer, self.layers = peer, peer.base_model.encoder.layer
        own = [layer.attention.self for layer in self.layers]
        qkv = [(a.query, a.key, a.value) for a in own]
        self.weights = [torch.cat([x.weight.data for x in three]).T.contiguous() for three in qkv]
        self.biases = [torch.cat([x.bias.data for x in three]) for three in qkv]

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        x, lengths = self.peer.base_model.embeddings(input_ids), attention_mask.sum(1).int()
        for layer, *qkv in zip(self.layers, self.weights, self.biases, strict=True):
            attended = FusedAttention.apply(x, *qkv, lengths, self.peer.config.num_attention_heads)
            x = layer.feed_forward_chunk(layer.attention.output(attended, x))
        return self.peer.classifier(x)


def export_onnx(peer: Any, work: Path) -> None:
    """Fused attention, ONNX Runtime's other transformer fusions, then dynamic int8."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    ids, mask = torch.tensor([[5, 6, 7], [5, 6, 1]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    inputs, path = {"input_ids": ids, "attention_mask": mask}, str(work / "fp32.onnx")
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    options = {"input_names": list(inputs), "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(Exportable(peer).eval(), (ids, mask), path, **options)
    optimize_model(path).save_model_to_file(path)
    [scores] = onnxruntime.InferenceSession(path).run(
        None, {k: v.numpy() for k, v in inputs.items()}
    )
    expected = peer(**inputs).logits[mask.bool()]
    torch.testing.assert_close(torch.tensor(scores)[mask.bool()], expected, atol=1e-3, rtol=0)
    quantize_dynamic(path, work / "int8.onnx", extra_options={"DefaultTensorType": 1})


def prepare(args: argparse.Namespace) -> None:
    """Write the sentences, and every contender's model, to the work folder."""
    import transformers as hf

    for corpus in CORPORA:
        for split, sentences in sn.read_corpus(sn.Config(data=args.data / corpus)).items():
            rows = [(s.words, s.entities) for s in sentences]
            (args.work / f"{corpus}-{split}.json").write_text(json.dumps(rows))
    if args.random_bert_large:
        sentences = [s for corpus in CORPORA for s in sentences_of(args, corpus, "train", 3000)]
        random_bert_large(args.work / "encoder", [" ".join(s.words) for s in sentences])
        model = sn.new_model(sn.Config(encoder=args.encoder), sentences)
        sn.Tagger(model, sn.TEMPLATES).save(args.model)
    labels = {0: "O", 1: "B-X", 2: "I-X"}
    peer = hf.AutoModelForTokenClassification.from_pretrained(args.encoder, id2label=labels)
    peer.classifier.bias.data[0] = 20
    peer.save_pretrained(args.work / "peer")
    hf.AutoTokenizer.from_pretrained(args.encoder).save_pretrained(args.work / "peer")
    if not {"onnx-int8", "predict"} & set(args.skip):
        export_onnx(peer, args.work)


# The run itself


def compare(args: argparse.Namespace, task: str, names: list[str], words: dict[str, int]) -> None:
    """Have the contenders take turns at each load, whose size is in `words`, and print a table."""
    command = [sys.executable, __file__, *sys.argv[1:], "--work", args.work, "--contend", task]
    log, pipe = args.work / "log", subprocess.PIPE
    with log.open("w") as errors:
        start = partial(subprocess.Popen, stdin=pipe, stdout=pipe, stderr=errors, text=True)
        workers = {name: start([*command, name]) for name in names if name not in args.skip}
    times, peaks = {(name, load): [] for name in workers for load in words}, {}
    for _ in range(1 + args.rounds):
        for load in words:
            for name, worker in workers.items():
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
            cells.append(
                f"{n / statistics.median(ours):.0f} words/s" if name == "splusner" else ratio
            )
        print(f"| {name} | {' | '.join(cells)} | {int(peaks[name]) / 1e6:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", type=Path, help="a trained model; the peers take its encoder")
    source.add_argument("--random-bert-large", action="store_true", help="random weights for all")
    parser.add_argument("--data", type=Path, default=ROOT / "data", help="holds the two corpora")
    parser.add_argument("--rounds", type=int, default=5)
    optional = sorted({"predict", "train", *PREDICTORS, *TRAINERS} - {"splusner"})
    parser.add_argument("--skip", nargs="+", default=[], choices=optional)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--contend", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.work = args.work or Path(folder)
        if args.random_bert_large:
            args.model, args.encoder = args.work / "model", str(args.work / "encoder")
        else:
            args.encoder = sn.read_manifest(args.model)["settings"]["encoder"]
        if args.contend:
            return contend(args)
        prepare(args)
        in_int8 = 0 < sn.read_manifest(args.model)["int8_bits"] <= sn.int8_bits(DEVICE)
        machine = torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} cores"
        print(f"{machine}, torch {torch.__version__}, bf16: {BF16}, splusner in int8: {in_int8}")
        if "predict" not in args.skip:
            calls = prediction_loads(args).items()
            words = {load: sum(len(t.split()) for texts in c for t in texts) for load, c in calls}
            compare(args, "predict", list(PREDICTORS), words)
        for corpus in [] if "train" in args.skip else CORPORA:
            n = sum(len(s.words) for s in sentences_of(args, corpus, "train", TRAINING_SENTENCES))
            compare(args, corpus, list(TRAINERS), {"training": n})


if __name__ == "__main__":
    main()
