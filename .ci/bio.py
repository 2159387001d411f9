"""The usual tagger, for comparison: transformers' token classifier, trained under `Trainer`.

It gives each word a BIO tag, from the word's first subword. It needs `pip install accelerate`.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import splusner as sn

DEVICE = sn.choose_device("auto")
BF16 = sn.has_bf16(DEVICE)
WORD = re.compile(r"['’]s\b|\w+|\S")  # of raw text: punctuation is split off, as in the corpora


def first_subwords(word_ids: list[int | None]) -> dict[int, int]:
    """Where in a row each word begins."""
    places = reversed(list(enumerate(word_ids)))
    return {word: place for place, word in places if word is not None}


def training_row(sentence: sn.Document, tokenizer: Any, tags: list[str]) -> sn.Json:
    words, word_tags = sn.words_and_tags(sentence)
    row = tokenizer(words, is_split_into_words=True, truncation=True)
    labels = [-100] * len(row["input_ids"])
    for word, place in first_subwords(row.word_ids()).items():
        labels[place] = tags.index(word_tags[word])
    return {**row, "labels": labels}


def train(config: sn.Config) -> None:
    """Train on token files, with splusner's own schedule, and keep the best epoch on dev."""
    corpus = sn.training_corpus(config, sn.read_corpus(config.data, config, "train"), None)
    types = sorted(sn.types_of(corpus["train"] + corpus["dev"]))
    tags = [sn.NO_ENTITY, *(f"{prefix}-{label}" for label in types for prefix in "BI")]
    hf.set_seed(config.seed)
    tokenizer = hf.AutoTokenizer.from_pretrained(config.encoder, add_prefix_space=True)
    model = hf.AutoModelForTokenClassification.from_pretrained(
        config.encoder,
        id2label=dict(enumerate(tags)),
        use_kernels=False,
        attn_implementation="eager",  # the fused call trains slowly on a CPU
    )

    def f1(result: hf.EvalPrediction) -> dict[str, float]:
        gold, found = [], []
        for true, guess in zip(result.label_ids, result.predictions.argmax(-1), strict=True):
            gold.append(sn.tags_to_spans(tags[i] for i in true[true != -100]))
            found.append(sn.tags_to_spans(tags[i] for i in guess[true != -100]))
        return {"f1": sn.f1_score(gold, found)["f1"]}

    with tempfile.TemporaryDirectory() as checkpoints:
        arguments = hf.TrainingArguments(
            checkpoints,
            learning_rate=config.lr or 5e-5,
            num_train_epochs=config.epochs or 3,
            seed=config.seed,
            per_device_train_batch_size=config.batch_size,
            warmup_steps=0.1,
            weight_decay=0.01,
            bf16=BF16,
            use_cpu=DEVICE.type == "cpu",
            per_device_eval_batch_size=64,
            train_sampling_strategy="group_by_length",
            eval_strategy="epoch",
            save_strategy="best",
            save_only_model=True,
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="f1",
        )
        rows = [[training_row(s, tokenizer, tags) for s in corpus[k]] for k in ("train", "dev")]
        collator = hf.DataCollatorForTokenClassification(tokenizer)
        trainer = hf.Trainer(
            model, arguments, collator, *rows, processing_class=tokenizer, compute_metrics=f1
        )
        trainer.train()
        trainer.save_model(config.out)


def pieces_of(document: sn.Document) -> list[Sequence[sn.Place]]:
    """A sentence's tokens, or each paragraph's words, up to 150 at a time."""
    text, parts = document.text, [document.tokens]
    if document.tokens is None:
        parts = [[m.span() for m in WORD.finditer(text, *place)] for place in sn.passages(text)]
    return [*batched(places, 150, strict=False) for places in parts]


class BioTagger:
    """A token classifier's folder or name, with the calls that `accuracy.py` makes of a Tagger."""

    def __init__(self, name: str | Path) -> None:
        self.tokenizer = hf.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
        model = hf.AutoModelForTokenClassification.from_pretrained(
            name, use_kernels=False, attn_implementation="eager"
        )
        self.model = model.to(DEVICE)

    @torch.inference_mode()
    def spans(self, sentences: Sequence[list[str]]) -> Iterator[list[sn.Span]]:
        options = {"truncation": True, "padding": True, "return_tensors": "pt"}
        rows = self.tokenizer(list(sentences), is_split_into_words=True, **options).to(DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=BF16):
            best = self.model(**rows).logits.argmax(-1).tolist()
        for i, words in enumerate(sentences):
            tags = [sn.NO_ENTITY] * len(words)
            for word, place in first_subwords(rows.word_ids(i)).items():
                tags[word] = self.model.config.id2label[best[i][place]]
            yield sn.tags_to_spans(tags)

    def find(self, documents: Sequence[sn.Document]) -> list[list[sn.Entity]]:
        pieces = [(i, places) for i, d in enumerate(documents) for places in pieces_of(d)]
        pieces.sort(key=lambda piece: len(piece[1]))
        found: list[list[sn.Entity]] = [[] for _ in documents]
        for batch in batched(pieces, 32, strict=False):
            words = [[documents[i].text[a:b] for a, b in places] for i, places in batch]
            for (i, places), spans in zip(batch, self.spans(words), strict=True):
                found[i] += [sn.Entity(places[b][0], places[e][1], y) for b, e, y, _ in spans]
        return found
