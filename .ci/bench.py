"""Time splusner and its peers side by side: one encoder, the same sentences, the same threads.

    pip install accelerate onnx onnxruntime
    python .ci/bench.py --model runs/wnut17-1
    python .ci/bench.py --random-bert-large --skip onnx-int8 spanmarker     # no network needed

Each contender runs in its own process, so its peak memory is its own. A figure is the median of
up to five passes after a warm-up pass; passes stop once they have taken `SECONDS`, and a first
pass that long stands alone. The peers' untrained heads are biased to find no entity, which spares
them the work of decoding. The slowest peers get an even sample of the sentences, so rates are in
words a second.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import splusner as sn  # noqa: E402

CORPORA = ["wnut17", "jnlpba"]
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
SECONDS = 20 if GPU else 6  # a GPU's first pass also compiles kernels for each shape
LINES, DOCUMENT_LINES, TRAINING_SENTENCES = 1000, 200, 640 if GPU else 64
SAMPLED = {"pipeline": 1 if GPU else 8, "spanmarker": 8 if GPU else 32, "eq7-as-written": 4}
Predict = Callable[[list[str]], Any]


def enough(times: list[float]) -> bool:
    return len(times) > 5 or sum(times) > SECONDS


def typical(times: list[float]) -> float:
    return statistics.median(times[1:] or times)


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], Any]) -> float:
    times: list[float] = []
    while not enough(times):
        start = now()
        work()
        times.append(now() - start)
    return typical(times)


def sentences_of(args: argparse.Namespace, corpus: str, split: str, n: int) -> list[sn.Sentence]:
    """`n` sentences from all through a split, the same for every contender."""
    sentences = json.loads((args.work / f"{corpus}-{split}.json").read_text())
    chosen = [sentences[i * len(sentences) // n] for i in range(n)]
    return [sn.Sentence(words, [sn.Entity(*e) for e in entities]) for words, entities in chosen]


# Prediction: each function loads a contender, and returns its way from texts to entities.


def our_predictor(args: argparse.Namespace, precision: str = "auto") -> Predict:
    return sn.Tagger.load(args.model, precision=precision).predict


def pipeline_predictor(args: argparse.Namespace, tuned: bool = False) -> Predict:
    from transformers import pipeline

    options = {"dtype": torch.bfloat16, "batch_size": 128 if GPU else 16} if tuned else {}
    tag = pipeline(
        "ner", str(args.work / "peer"), aggregation_strategy="simple", stride=16, **options
    )
    return lambda texts: tag(sorted(texts, key=len) if tuned else texts)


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


def spanmarker_model(args: argparse.Namespace, labels: list[str]) -> Any:
    from span_marker import SpanMarkerModel

    model = SpanMarkerModel.from_pretrained(args.encoder, labels=labels).to(DEVICE)
    model.classifier.bias.data[0] = 20
    return model


def spanmarker_predictor(args: argparse.Namespace) -> Predict:
    return spanmarker_model(args, ["O", "B-X", "I-X"]).predict


PREDICTORS = {
    "splusner": our_predictor,
    "splusner-bf16": partial(our_predictor, precision="bf16"),
    "pipeline": pipeline_predictor,
    "pipeline-tuned": partial(pipeline_predictor, tuned=True),
    "onnx-int8": onnx_predictor,
    "spanmarker": spanmarker_predictor,
}


def time_prediction(args: argparse.Namespace, name: str) -> dict[str, float]:
    predict, rates = PREDICTORS[name](args), {}
    for corpus in CORPORA:
        lines = [" ".join(s.words) for s in sentences_of(args, corpus, "test", LINES)]
        loads = {f"{corpus} lines": lines[:: SAMPLED.get(name, 1)]}
        if name != "spanmarker":  # it cuts a long text off
            loads[f"{corpus} document"] = [" ".join(lines[:DOCUMENT_LINES])]
        if corpus == CORPORA[0]:
            loads["one text"] = ["Ada Quill flew from Tromsø to Lima on Friday ."]
        for load, texts in loads.items():
            rates[load] = sum(len(t.split()) for t in texts) / seconds(partial(predict, texts))
    return rates


# Training: each function returns the seconds that one pass over the sentences takes, at batch 16.


def our_training(args: argparse.Namespace, sentences: list[sn.Sentence], **settings: Any) -> float:
    data = Path(tempfile.mkdtemp(dir=args.work))
    for split in "train", "dev":
        sn.write_conll(data / f"{split}.conll", sentences, [s.entities for s in sentences])
    settings |= {"empty_share": 1, "epochs": 10}  # every sentence, as the peers see them
    with sn.Run(sn.Config(str(data), out=str(data / "m"), encoder=args.encoder, **settings)) as run:
        return seconds(partial(sn.train_epoch, run))


def trainer_seconds(
    trainer_class: Any, args: argparse.Namespace, bf16: bool, at_once: int = 16, **parts: Any
) -> float:
    from transformers import TrainerCallback, TrainingArguments

    times: list[float] = []

    class Clock(TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            self.start = now()

        def on_epoch_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
            times.append(now() - self.start)
            control.should_training_stop = enough(times)

    settings = {
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": 16 // at_once,
    }
    settings |= {"num_train_epochs": 10, "save_strategy": "no"}
    arguments = TrainingArguments(
        args.work / "out", bf16=bf16, use_cpu=not GPU, report_to=[], **settings
    )
    trainer_class(args=arguments, callbacks=[Clock()], **parts).train()
    return typical(times)


def binary_tags(sentence: sn.Sentence) -> list[int]:
    tags = [0] * len(sentence.words)
    for first, last, *_ in sentence.entities:
        tags[first : last + 1] = [1] + [2] * (last - first)
    return tags


def tagger_training(
    args: argparse.Namespace, sentences: list[sn.Sentence], bf16: bool = False
) -> float:
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(args.work / "peer", add_prefix_space=True)
    rows = []
    for sentence in sentences:
        row, tags = tokenizer(sentence.words, is_split_into_words=True), binary_tags(sentence)
        rows.append({**row, "labels": [-100 if w is None else tags[w] for w in row.word_ids()]})
    model = hf.AutoModelForTokenClassification.from_pretrained(args.work / "peer")
    collator = hf.DataCollatorForTokenClassification(tokenizer)
    return trainer_seconds(
        hf.Trainer, args, bf16, model=model, train_dataset=rows, data_collator=collator
    )


def spanmarker_training(args: argparse.Namespace, sentences: list[sn.Sentence]) -> float:
    from datasets import Dataset
    from span_marker import Trainer

    rows = Dataset.from_list([{"tokens": s.words, "ner_tags": binary_tags(s)} for s in sentences])
    model = spanmarker_model(args, ["O", "B-X", "I-X"])
    at_once = 16 if GPU else 4  # 16 would need over 23 GB
    return trainer_seconds(Trainer, args, False, at_once, model=model, train_dataset=rows)


TRAINERS = {
    "splusner": our_training,
    "splusner-spanner": partial(our_training, method="spanner"),
    "trainer": tagger_training,
    "trainer-bf16": partial(tagger_training, bf16=True),
    "eq7-as-written": partial(our_training, contrast_entities=0, contrast_templates=0),
    "spanmarker": spanmarker_training,
}


def time_training(args: argparse.Namespace, name: str) -> dict[str, float]:
    rates = {}
    for corpus in CORPORA:
        sentences = sentences_of(args, corpus, "train", TRAINING_SENTENCES)
        sentences = sentences[:: min(SAMPLED.get(name, 1), 4)]
        rates[corpus] = sum(len(s.words) for s in sentences) / TRAINERS[name](args, sentences)
    return rates


def contend(args: argparse.Namespace) -> None:
    task, name = args.contend
    rates = (time_prediction if task == "predict" else time_training)(args, name)
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak too
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
    megabytes = (torch.cuda.max_memory_allocated() if GPU else peak) / 1e6
    (args.work / "result.json").write_text(json.dumps([rates, megabytes]))


# The run itself


def random_bert_large(folder: Path, texts: list[str]) -> None:
    import tokenizers
    import transformers as hf

    pieces = tokenizers.BertWordPieceTokenizer(lowercase=False)
    pieces.train_from_iterator(texts, vocab_size=28996, show_progress=False)
    hf.BertTokenizer(
        vocab=pieces.get_vocab(), do_lower_case=False, model_max_length=512
    ).save_pretrained(folder)
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    hf.BertModel(hf.BertConfig(vocab_size=28996, intermediate_size=4096, **sizes)).save_pretrained(
        folder
    )


def prepare(args: argparse.Namespace) -> None:
    """Write the sentences, and every contender's model, to the work folder."""
    import transformers as hf

    texts = []
    for corpus in CORPORA:
        for split, sentences in sn.read_corpus(args.data / corpus, "utf-8").items():
            rows = [(s.words, s.entities) for s in sentences]
            (args.work / f"{corpus}-{split}.json").write_text(json.dumps(rows))
            texts += [" ".join(s.words) for s in sentences] * (split == "train")
    if args.random_bert_large:
        random_bert_large(args.work / "encoder", texts)
        sentences = sentences_of(args, CORPORA[0], "train", 1000)
        tagger, _ = sn.new_tagger(sn.Config(encoder=args.encoder), sentences)
        tagger.save(args.model)
    peer = hf.AutoModelForTokenClassification.from_pretrained(
        args.encoder, id2label={0: "O", 1: "B-X", 2: "I-X"}
    )
    peer.classifier.bias.data[0] = 20
    peer.save_pretrained(args.work / "peer")
    hf.AutoTokenizer.from_pretrained(args.encoder).save_pretrained(args.work / "peer")
    if "onnx-int8" not in args.skip:
        export_onnx(args.work)


def export_onnx(work: Path) -> None:
    """ONNX Runtime at its best: its transformer fusions, then dynamic int8."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModelForTokenClassification as Model

    peer, names = (
        Model.from_pretrained(work / "peer", attn_implementation="eager"),
        ["input_ids", "attention_mask"],
    )
    example = torch.tensor([[5, 6, 7], [5, 6, 1]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    axes = {name: {0: "batch", 1: "length"} for name in names}
    path = str(work / "fp32.onnx")
    torch.onnx.export(peer, example, path, input_names=names, dynamic_axes=axes, dynamo=False)
    optimize_model(path).save_model_to_file(path)
    quantize_dynamic(path, work / "int8.onnx", extra_options={"DefaultTensorType": 1})


def spanmarker_python() -> Path:
    """SpanMarker needs transformers 4, so it has an environment of its own."""
    python = ROOT / ".venv/spanmarker/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
    needs = [f"torch=={torch.__version__.split('+')[0]}", "span-marker==1.8.1", "transformers<5"]
    run(python, "-m", "pip", "install", "-q", *needs)
    return python


def run(*command: Any) -> None:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{command} ended with status {done.returncode}")


def compare(args: argparse.Namespace, task: str, names: list[str]) -> dict[str, float]:
    """Print each contender's rates, with how many times faster the first one is."""
    ours: dict[str, float] = {}
    print(f"\n{task}, words a second", flush=True)
    for name in (name for name in names if name not in args.skip):
        python = spanmarker_python() if name == "spanmarker" else sys.executable
        run(python, __file__, *sys.argv[1:], "--work", args.work, "--contend", task, name)
        rates, megabytes = json.loads((args.work / "result.json").read_text())
        ours = ours or rates
        cells = [f"{load} {rate:.0f} ({ours[load] / rate:.2f}x)" for load, rate in rates.items()]
        print(f"  {name:17}", *cells, f"peak {megabytes:.0f} MB", sep=" | ", flush=True)
    return ours


def share_of_limit(args: argparse.Namespace, task: str, words_a_second: float) -> None:
    """Our rate against that of the encoder's matrix products alone, at this hardware's best."""
    tagger = sn.Tagger.load(args.model, precision="bf16")
    precision = sn.choose_precision(
        "auto", tagger.device, tagger.int8_is_safe and task == "predict"
    )
    layers = [m for m in tagger.model.encoder.modules() if isinstance(m, torch.nn.Linear)]
    split, n, passes = ("test", LINES, 1) if task == "predict" else ("train", TRAINING_SENTENCES, 3)
    sentences = [s.words for s in sentences_of(args, CORPORA[0], split, n)]
    subwords = sn.to_subwords(
        tagger.tokenizer, [sn.split_tokens(words, tagger.config)[0] for words in sentences]
    )
    per_word = sum(2 + sum(map(len, s)) for s in subwords) / sum(map(len, sentences))
    needed = passes * per_word * sum(layer.weight.numel() for layer in layers)

    dtype = {"int8": torch.int8, "bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    size = 8192 if GPU else 2048
    a = torch.randn(size, size, device=DEVICE).to(dtype)
    limit = size**3 / seconds(partial(torch._int_mm if precision == "int8" else torch.mm, a, a.T))
    print(
        f"  splusner, {CORPORA[0]}: {words_a_second * needed / limit:.0%} of the {precision} limit"
    )


def compare_processes(args: argparse.Namespace) -> None:
    data, ours = args.data / CORPORA[0], [sys.executable, sn.__file__]
    lines = args.work / "lines.txt"
    lines.write_text(
        "".join(" ".join(s.words) + "\n" for s in sentences_of(args, CORPORA[0], "test", LINES))
    )
    load = f"from transformers import pipeline; tag = pipeline('ner', {str(args.work / 'peer')!r}"
    tuned = f", dtype='bfloat16', batch_size=16); tag(sorted(open({str(lines)!r}), key=len))"
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "--help": [*ours, "--help"],
        "stats": [*ours, "stats", "--data", data],
        "scoring a file": [*ours, "evaluate", "--data", data, "--predictions", data / "test.conll"],
        "one text: pipeline": [sys.executable, "-c", load + "); tag('Ada flew to Lima.')"],
        "one text: splusner": [*ours, "predict", "--model", args.model, "Ada flew to Lima."],
        "lines: pipeline-tuned": [sys.executable, "-c", load + tuned],
        "lines: splusner": [*ours, "predict", "--model", args.model, "--file", lines],
    }
    print("\nwhole process, seconds")
    for name, command in commands.items():
        print(f"  {name:22} {seconds(partial(run, *command)):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", type=Path, help="a trained model; the peers take its encoder")
    source.add_argument("--random-bert-large", action="store_true", help="random weights for all")
    parser.add_argument("--data", type=Path, default=ROOT / "data", help="holds the two corpora")
    parser.add_argument(
        "--skip", nargs="+", default=[], help="contenders, or predict, train, processes"
    )
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--contend", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.work = args.work or Path(folder)
        if args.random_bert_large:
            args.model, args.encoder = args.work / "model", str(args.work / "encoder")
        else:
            args.encoder = json.loads((args.model / sn.MANIFEST).read_text())["settings"]["encoder"]
        if args.contend:
            return contend(args)
        prepare(args)
        print(torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} cores", torch.__version__)
        for task, names, load in (
            ("predict", PREDICTORS, "wnut17 lines"),
            ("train", TRAINERS, "wnut17"),
        ):
            if task not in args.skip:
                share_of_limit(args, task, compare(args, task, list(names))[load])
        if "processes" not in args.skip:
            compare_processes(args)


if __name__ == "__main__":
    main()
