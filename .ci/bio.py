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


def first_subwords(row: hf.BatchEncoding) -> dict[int, int]:
    """Where in the row each word begins."""
    places = reversed(list(enumerate(row.word_ids())))
    return {word: place for place, word in places if word is not None}


def training_row(sentence: sn.Document, tokenizer: Any, tags: list[str]) -> sn.Json:
    words, word_tags = sn.words_and_tags(sentence)
    row = tokenizer(words, is_split_into_words=True, truncation=True)
    labels = [-100] * len(row["input_ids"])
    for word, place in first_subwords(row).items():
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
        attn_implementation="eager",  # the faster in bf16 on a CPU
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
            bf16=torch.cuda.is_available() or sn.cpu_has("avx512_bf16"),
            use_cpu=not torch.cuda.is_available(),
            train_sampling_strategy="group_by_length",
            eval_strategy="epoch",
            save_strategy="best",
            save_only_model=True,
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


class BioTagger:
    """A token classifier's folder or name, with the calls that `accuracy.py` makes of a Tagger."""

    def __init__(self, name: str | Path) -> None:
        self.tokenizer = hf.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
        self.model = hf.AutoModelForTokenClassification.from_pretrained(name, use_kernels=False)

    @torch.inference_mode()
    def entities(self, text: str, places: Sequence[sn.Place]) -> Iterator[sn.Entity]:
        words = [text[start:end] for start, end in places]
        row = self.tokenizer(words, is_split_into_words=True, truncation=True, return_tensors="pt")
        with torch.autocast("cpu", torch.bfloat16, enabled=sn.cpu_has("avx512_bf16")):
            best = self.model(**row).logits[0].argmax(-1).tolist()
        tags = [sn.NO_ENTITY] * len(words)
        for word, place in first_subwords(row).items():
            tags[word] = self.model.config.id2label[best[place]]
        for span in sn.tags_to_spans(tags):
            yield sn.Entity(places[span.first][0], places[span.last][1], span.label)

    def find(self, documents: Sequence[sn.Document]) -> Iterator[list[sn.Entity]]:
        """Raw text is read a paragraph at a time, with its punctuation split off as in training."""
        word = re.compile(r"\w+|\S")
        for document in documents:
            text, parts = document.text, [document.tokens]
            if document.tokens is None:
                parts = [[m.span() for m in word.finditer(text, *p)] for p in sn.passages(text)]
            pieces = [*batched(places, 150, strict=False) for places in parts]
            yield [*self.entities(text, piece) for piece in pieces]
