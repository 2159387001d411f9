"""S+NER: a span-based named entity recogniser for names never seen in training.

The problem. A tagger that has met "Milan" can look it up. Given "Vorlenz is wonderful.", it has
only the sentence to go on. Such a name is *out of entity* (OOE), and taggers often miss it.

The paper's answer (Jiang, Luo, Hu, Ding and Yang, "Mitigating Out-of-Entity Errors in Named Entity
Recognition: A Sentence-Level Strategy"; "Eq." and "§" refer to it). Classify every short run of
words, a *span*, as the earlier SpanNER does, but show the classifier a vector c of the whole
sentence too. In training, fill in *templates*, and let a *contrastive* loss pull c towards "Milan
is a location entity." and push it away from "Milan is a person entity."

Our answer, which helps more: disguise names in training, so that looking them up does not pay.

    python splusner.py train --data data/sample
    python splusner.py predict "We flew from Vorlenz to meet Ada Quill."

    Part I, the method, stands alone          Part II, the tool, can be read in pieces
    1. Settings                                9. A job's settings    14. Corpora
    2. Sentences and entities                 10. Raw text            15. A training job
    3. Subwords and spans                     11. Going fast          16. Rephrasing
    4. The model (Eq. 1-3, 5, 6)              12. Tagging and saving  17. Reports
    5. Templates and losses (Eq. 4, 7, 8)     13. Annotated files     18. The command line
    6. Decoding and F1
    7. Disguising names
    8. Training

Shapes in comments: a batch has B sentences, T subwords and S spans in all. E, K and Y count the
entities, templates and labels in play. d is the size of the encoder's vectors, d' of a length's.
"""

from __future__ import annotations

import argparse
import csv
import gc
import hashlib
import io
import json
import math
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
import unicodedata
import urllib.request
import warnings
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, partial
from http.client import HTTPException
from itertools import accumulate, chain, count, groupby, pairwise, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import regex
import torch
import torch.nn.functional as fn  # not the usual F, which is the paper's name for its classifier
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

# transformers takes seconds to import, so only the functions that build an encoder import it.

# ##################################################################################################
# Part I. The method
# ##################################################################################################

# ==================================================================================================
# 1. Settings
#
# Skim these, and come back as you meet them. Each is also a flag of `train`. Where a setting has a
# `paper` value, the default is ours, and `--preset paper` takes the other. The paper itself gives
# no hidden size, batch size or number of epochs.
# ==================================================================================================


def setting(default: Any, about: str, **rules: Any) -> Any:
    """A field with its help text, and its `choices` or its range, from `low` to `high`."""
    return field(default=default, metadata={"about": about, **rules})


@dataclass(frozen=True, kw_only=True)
class Settings:
    encoder: str = setting(
        "FacebookAI/roberta-base",
        "a Hugging Face encoder's name or folder, or a saved model to start from",
        paper="google-bert/bert-large-cased",
    )
    method: str = setting(
        "splusner",
        "spanner: SpanNER, spans alone; context: with the sentence vector; splusner: templates too",
        choices=("splusner", "context", "spanner"),
    )
    max_width: int = setting(0, "words in a span; 0 fits it to the data", low=0, high=64, paper=4)
    length_size: int = setting(50, "d', the size of the span length embedding", low=1)
    hidden_size: int = setting(256, "the size of the classifier's hidden layer", low=1)
    dropout: float = setting(0.2, "dropout in the classifier", low=0, high=0.9)
    threshold: float | None = setting(
        0.3, "the least probability kept; unset, the best label wins", low=0, high=1, paper=None
    )

    # The contrastive loss of section 5, which draws a few of the paper's many statements each step.
    contrast_weight: float = setting(0.1, "lambda, the weight of the contrastive loss", low=0)
    temperature: float = setting(0.05, "tau, which divides the cosines", low=1e-4, paper=1.0)
    contrast_entities: int = setting(1, "entities drawn in a step; 0 takes all", low=0, paper=0)
    contrast_templates: int = setting(2, "templates drawn in a step; 0 takes all", low=0, paper=0)
    contrast_labels: int = setting(3, "false labels drawn per entity; 0 takes all", low=0, paper=0)
    type_names: str = setting("", "words for labels in templates, as in 'GPE=country,FAC=building'")

    epochs: int = setting(0, "passes over the data; 0 fits it to the data", low=0, paper=10)
    batch_size: int = setting(16, "sentences in a step", low=1)
    disguise: bool = setting(True, "misspell, invent and lower-case names in training", paper=False)
    empty_share: float = setting(
        0.35, "an epoch's largest share of sentences with no entity", low=0, high=1, paper=1.0
    )
    lr: float | None = setting(
        None, "the encoder's peak rate; unset, 5e-5, or 2e-5 if it is large", low=0, paper=1e-5
    )
    classifier_lr: float = setting(5e-4, "the classifier's peak learning rate", low=0, paper=5e-5)
    freeze_embeddings: bool = setting(True, "do not train the subword embeddings", paper=False)
    seed: int = setting(1, "the seed of every random choice", low=0, high=2**32)


class InputError(ValueError):
    """A fault in the user's files or settings: reported as one message, without a traceback."""


# ==================================================================================================
# 2. Sentences and entities
#
# A CoNLL file has a word and its tag on each line, and a blank line after each sentence. The tag
# B-LOC begins a location, I-LOC goes on with it, and O is outside any entity. A span model has no
# use for tags, so they become (first word, last word, label) as they are read.
# ==================================================================================================

NO_ENTITY = "O"  # a label is this, or an entity type such as LOC


class Entity(NamedTuple):
    first: int
    last: int  # inclusive, as in the paper
    label: str
    score: float = 1.0  # a prediction's probability


@dataclass
class Sentence:
    words: list[str]
    entities: list[Entity]

    def mention(self, entity: Entity) -> tuple[str, ...]:
        """The entity's words: the name as it is written."""
        return tuple(self.words[entity.first : entity.last + 1])


@cache
def parse_tag(tag: str) -> tuple[str, str]:
    """A tag's prefix and label. A bare type has no prefix, and a bare prefix the type ENTITY.

    Besides Begin and Inside, some corpora mark Middle, End or Last, and Single or Unit words.
    """
    if tag.upper() in (NO_ENTITY, "-", "_", ""):
        return "O", NO_ENTITY
    if tag[0].upper() in "BIMELSU" and tag[1:2] in ("-", "_", ""):
        return tag[0].upper(), tag[2:] if len(tag) > 1 else "ENTITY"
    return "", tag


def tags_to_entities(tags: Iterable[str]) -> list[Entity]:
    """One rule reads every scheme: a word extends the entity before it unless a tag forbids that.

    >>> tags_to_entities(["B-LOC", "O", "O", "O"])  # Milan is wonderful .
    [Entity(first=0, last=0, label='LOC', score=1.0)]
    """
    entities: list[Entity] = []
    open_label = None  # of the entity that the next word may extend
    for i, (prefix, label) in enumerate(map(parse_tag, tags)):
        if label == open_label and prefix not in ("B", "S", "U"):
            entities[-1] = entities[-1]._replace(last=i)
        elif prefix != "O":
            entities.append(Entity(i, i, label))
        open_label = None if prefix in ("O", "E", "L", "S", "U") else label
    return entities


def read_conll(path: str | Path) -> list[Sentence]:
    """The sentences of a plain file, whose lines begin with a word and end with its tag."""
    lines = [line.split() for line in Path(path).read_text(encoding="utf-8").split("\n")]
    blocks = [list(block) for filled, block in groupby(lines, key=bool) if filled]
    return [
        Sentence([line[0] for line in block], tags_to_entities(line[-1] for line in block))
        for block in blocks
    ]


def labels_of(sentences: Iterable[Sentence]) -> list[str]:
    """Label 0 is always "no entity". The others are whatever types the sentences hold."""
    return [NO_ENTITY, *sorted({entity.label for s in sentences for entity in s.entities})]


# ==================================================================================================
# 3. Subwords and spans
#
# Entities are made of words, but an encoder reads subwords: "Vorlenz" may be "Vor", "len", "z". It
# reads a sentence as a *row* of subword ids, between the two markers [CLS] and [SEP]. Here we make
# the rows, list the spans that might be entities, and note where each span's two ends lie.
# ==================================================================================================


@cache
def candidate_spans(n_words: int, max_width: int) -> Tensor:
    """Every run of up to `max_width` words, from word b to word e (§3.1.2).

    >>> candidate_spans(3, max_width=2).tolist()  # Milan is wonderful
    [[0, 0], [0, 1], [1, 1], [1, 2], [2, 2]]
    """
    spans = [(b, e) for b in range(n_words) for e in range(b, min(b + max_width, n_words))]
    return torch.tensor(spans)


class Batch(NamedTuple):
    """Some sentences' rows, and five numbers for each of their candidate spans."""

    rows: list[list[int]]
    sentence: Tensor  # [S] which sentence holds the span
    b: Tensor  # [S] the word of that sentence at which it begins
    e: Tensor  # [S] the word at which it ends
    b_subword: Tensor  # [S] b's first subword, counted through all the rows laid end to end
    e_subword: Tensor  # [S] e's last subword, counted likewise

    def places(self, which: Any = slice(None)) -> list[list[int]]:
        """[sentence, b, e] for each span, or for those that `which` selects."""
        return torch.stack([self.sentence, self.b, self.e], dim=1)[which].tolist()


@dataclass
class Reader:
    """Turns words and labels into the numbers that the model reads."""

    tokenizer: Any
    labels: list[str]
    settings: Settings

    def subwords(self, word: str) -> list[int]:
        ids = self.tokenizer.encode(" " + word, add_special_tokens=False)  # RoBERTa sees spaces
        return ids or [self.tokenizer.unk_token_id]  # even an invisible word needs a vector

    def row(self, words: Sequence[str]) -> list[int]:
        ids = chain.from_iterable(map(self.subwords, words))
        return [self.tokenizer.cls_token_id, *ids, self.tokenizer.sep_token_id]

    def spans(self, words: Sequence[str]) -> Tensor:
        return candidate_spans(len(words), self.settings.max_width)

    def batch(self, sentences: Sequence[Sequence[str]]) -> Batch:
        """In the row "[CLS] Vor len z is [SEP]", the words start at [1, 4] and end at [3, 4]."""
        rows = [self.row(words) for words in sentences]
        spans, row_start = [], 0
        for i, words in enumerate(sentences):
            sizes = torch.tensor([len(self.subwords(word)) for word in words])
            last = row_start + sizes.cumsum(0)  # each word's last subword; [CLS] is at `row_start`
            first = last - sizes + 1
            b, e = self.spans(words).unbind(dim=1)
            spans.append(torch.stack([torch.full_like(b, i), b, e, first[b], last[e]]))
            row_start += len(rows[i])
        return Batch(rows, *torch.cat(spans, dim=1))  # [5, S]: a line for each of its tensors

    def gold_labels(self, sentences: Sequence[Sentence], batch: Batch) -> Tensor:
        """Each span's true label y, [S]. In "Milan is wonderful", all but (0, 0) are no entity."""
        gold = {
            (i, entity.first, entity.last): self.labels.index(entity.label)
            for i, sentence in enumerate(sentences)
            for entity in sentence.entities
        }
        return torch.tensor([gold.get((i, b, e), 0) for i, b, e in batch.places()])


# ==================================================================================================
# 4. The model
#
# A span is described by the vectors of its two ends and by its length: that is SpanNER (§3.1).
# The ends of an unseen name say little, so S+NER adds the mean vector of the sentence (§3.2.1).
# A small network, F, turns this description into a logit for each label.
# ==================================================================================================


class SpanModel(nn.Module):
    def __init__(self, encoder: Any, reader: Reader) -> None:
        super().__init__()
        self.encoder, self.reader, settings = encoder, reader, reader.settings
        self.has_context = settings.method != "spanner"
        d = encoder.config.hidden_size
        self.z_sizes = [d, d, settings.length_size, d if self.has_context else 0]
        self.length = nn.Embedding(settings.max_width, settings.length_size)
        # F has two layers. With one, c would add the same logits to every span of a sentence.
        self.hidden = nn.Linear(sum(self.z_sizes), settings.hidden_size)
        self.dropout = nn.Dropout(settings.dropout)
        self.output = nn.Linear(settings.hidden_size, len(reader.labels))
        self.output.bias.data[0] = 5.0  # about 99% of spans are no entity: start out knowing that

    def subword_vectors(self, rows: Sequence[list[int]]) -> Tensor:
        """The encoder's output for each subword of each row, laid end to end: [T, d]."""
        padded = self.reader.tokenizer.pad({"input_ids": list(rows)}, return_tensors="pt")
        ids, mask = (padded[key].to(self.encoder.device) for key in ("input_ids", "attention_mask"))
        return self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state[mask.bool()]

    def encode(self, rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """A vector h for each subword, [T, d], and a vector c for each row, [B, d]."""
        h = self.subword_vectors(rows)  # Eq. 1: h = Encoder(x)
        by_row = h.split([len(row) for row in rows])
        c = torch.stack([vectors.mean(dim=0) for vectors in by_row])  # Eq. 5: c = the mean of h
        return h, c

    def classify(self, h: Tensor, c: Tensor, batch: Batch) -> Tensor:
        """F(z): each span's logit for each label, [S, Y]."""
        h_b, h_e = h[batch.b_subword], h[batch.e_subword]  # [S, d] each
        z_boundary = torch.cat([h_b, h_e], dim=1)  # Eq. 2: z_b = [h_b; h_e]
        z_length = self.length.weight[batch.e - batch.b]  # [S, d'] a learnt vector for each length
        z = torch.cat([z_boundary, z_length], dim=1)  # Eq. 3: z = [z_b; z_l]
        if self.has_context:
            z = torch.cat([z, c[batch.sentence]], dim=1)  # Eq. 6: z = [z_b; z_l; c]
        return self.output(self.dropout(fn.gelu(self.hidden(z))))


# ==================================================================================================
# 5. Templates and losses
#
# The first loss, L1, teaches F each span's label. The second, L2, shapes c, which helps only if it
# says what kind of thing the sentence is about. We write a gold entity into short statements, one
# true and some false, and encode them like any sentence. c must be nearest to the true one
# (§3.2.2). Knowing which is true takes the gold label, so prediction uses no template. A
# sentence with two types of entity pulls its one c both ways, and c settles on a mixture.
# ==================================================================================================

Template = tuple[str, str]  # one wording for an entity type, and one for "no entity"

TEMPLATES: list[Template] = [
    # The paper prints these four (Table 5), but not the ten that it pools.
    ("[SPAN] is a [TYPE] entity.", "[SPAN] is not an entity."),
    ("[SPAN] belongs to [TYPE] category.", "[SPAN] belongs to none category."),
    ("[SPAN] should be tagged as [TYPE].", "[SPAN] should be tagged as none entity."),
    ("[SPAN] can be viewed as [TYPE] entity.", "[SPAN] can be viewed as none entity."),
    # These six are ours.
    ("[SPAN] is the name of a [TYPE].", "[SPAN] is not a name."),
    ("[SPAN] refers to a [TYPE].", "[SPAN] refers to no entity."),
    ("[SPAN] names a [TYPE].", "[SPAN] names nothing."),
    ("The type of [SPAN] is [TYPE].", "The type of [SPAN] is none."),
    ("Here [SPAN] means a [TYPE].", "Here [SPAN] means no entity."),
    ("This mentions the [TYPE] [SPAN].", "This mentions the ordinary words [SPAN]."),
]
TYPE_NAMES = {"PER": "person", "LOC": "location", "ORG": "organization", "MISC": "miscellaneous"}
TYPE_NAMES[NO_ENTITY] = "none"  # for a user's templates, which may have [TYPE] in both wordings


def parse_type_names(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",") if item]
    return {label.strip(): name.strip() for label, _, name in pairs}


def fill(template: Template, mention: Sequence[str], label: str, settings: Settings) -> list[str]:
    """The words of the statement that a mention has a label.

    >>> [" ".join(fill(TEMPLATES[0], ["Milan"], y, Settings())) for y in ("LOC", "ORG", "O")]
    ['Milan is a location entity.', 'Milan is an organization entity.', 'Milan is not an entity.']
    """
    names = TYPE_NAMES | parse_type_names(settings.type_names)
    name = names.get(label) or names.get(label.upper()) or re.sub("[-_]", " ", label).lower()
    wording = template[1] if label == NO_ENTITY else template[0]
    if name.startswith(tuple("aeio")):  # but "a university"
        wording = wording.replace(" a [TYPE]", " an [TYPE]")
    before, after = (part.replace("[TYPE]", name).split() for part in wording.split("[SPAN]"))
    return [*before, *mention, *after]


def draw(items: Sequence[Any], n: int, rng: random.Random) -> Sequence[Any]:
    """n of the items at random, or all of them if n is 0."""
    return rng.sample(items, n) if 0 < n < len(items) else items


def statements(
    mention: list[str], label: str, templates: list[Template], reader: Reader, rng: random.Random
) -> list[list[int]]:
    """The rows of Y * K statements about one entity: K with its true label, then the false ones."""
    false = draw([y for y in reader.labels if y != label], reader.settings.contrast_labels, rng)
    return [
        reader.row(fill(template, mention, y, reader.settings))
        for y in [label, *false]
        for template in templates
    ]


def similarities(anchors: Tensor, statement_vectors: Tensor, n_templates: int) -> Tensor:
    """The cosine of each entity's anchor (its sentence's c) to each label's statements: [E, Y]."""
    n_entities, d = anchors.shape
    by_template = statement_vectors.view(n_entities, -1, n_templates, d)  # [E, Y, K, d]
    pooled = by_template.mean(dim=2)  # [E, Y, d] the mean keeps the meaning and loses the wording
    return fn.cosine_similarity(anchors[:, None], pooled, dim=2)


def info_nce(similarity: Tensor, temperature: float) -> Tensor:
    """Eq. 7 for each entity: -log( exp(sim(c, t+) / τ) / Σ exp(sim(c, t) / τ) ).

    t+ is the true label's pooled statements, in column 0, and the sum takes in the false labels'
    too. A model that cannot tell four labels apart gets ln 4:

    >>> info_nce(torch.zeros(1, 4), temperature=1.0)
    tensor([1.3863])
    """
    return -(similarity / temperature).log_softmax(dim=1)[:, 0]


def losses(
    model: SpanModel, sentences: Sequence[Sentence], templates: list[Template], rng: random.Random
) -> tuple[Tensor, Tensor]:
    """L1, summed over the sentences' spans, and L2, summed over their entities.

    The paper takes every entity, template and label at each step, which is many times the work of
    the sentences themselves. We draw a few of each, and let the drawn entities stand for them all.
    """
    reader, settings = model.reader, model.reader.settings
    batch = reader.batch([sentence.words for sentence in sentences])
    y = reader.gold_labels(sentences, batch)

    entities = (y > 0).nonzero()[:, 0].tolist()  # which of the S spans are gold entities
    drawn = draw(entities, settings.contrast_entities, rng) if settings.method == "splusner" else []
    templates = list(draw(templates, settings.contrast_templates, rng))
    statement_rows = []
    for (i, b, e), label in zip(batch.places(drawn), y[drawn].tolist(), strict=True):
        mention = sentences[i].words[b : e + 1]
        statement_rows += statements(mention, reader.labels[label], templates, reader, rng)

    h, row_vectors = model.encode(batch.rows + statement_rows)  # one pass encodes both
    c, statement_vectors = row_vectors.split([len(sentences), len(statement_rows)])
    logits = model.classify(h, c, batch)
    l1 = fn.cross_entropy(logits, y.to(h.device), reduction="sum")  # Eq. 4: L1 = Σ CE(F(z), y)
    if not drawn:
        return l1, torch.zeros_like(l1)
    anchors = c[batch.sentence[drawn]]  # [E, d] the c of each drawn entity's sentence
    similarity = similarities(anchors, statement_vectors, len(templates))
    l2 = info_nce(similarity, settings.temperature).mean() * len(entities)  # Eq. 7
    return l1, l2


# ==================================================================================================
# 6. Decoding and F1
#
# Each span is classified alone, so "Milan" and "Milan is" may both claim to be entities. The
# paper settles it greedily (§3.1.3): the surest span wins, and whatever overlaps a winner loses.
# ==================================================================================================

Found = Sequence[Sequence[Entity]]  # for each sentence, some entities


@torch.inference_mode()
def likely_spans(
    model: SpanModel, sentences: Sequence[Sequence[str]], threshold: float | None
) -> Found:
    """The spans whose best type has a probability of `threshold` or more. They may overlap.

    With no threshold the type must beat "no entity", as in the paper. But models are shy of names
    that they have not seen, so a threshold below 0.5 serves better.
    """
    batch = model.reader.batch(sentences)
    h, c = model.encode(batch.rows)
    probabilities = model.classify(h, c, batch).softmax(dim=1).cpu()  # [S, Y]
    scores, best_types = probabilities[:, 1:].max(dim=1)  # [S] each; label 0 is "no entity"
    kept = scores >= (probabilities[:, 0] if threshold is None else threshold)
    labels = [model.reader.labels[1 + best] for best in best_types[kept].tolist()]
    found: list[list[Entity]] = [[] for _ in sentences]
    for (i, b, e), label, p in zip(batch.places(kept), labels, scores[kept].tolist(), strict=True):
        found[i].append(Entity(b, e, label, p))
    return found


def decode(spans: Iterable[Entity]) -> list[Entity]:
    """The spans that win, in the order of the text.

    >>> decode([Entity(0, 1, "ORG", 0.6), Entity(0, 0, "LOC", 0.9)])  # "Milan is", "Milan"
    [Entity(first=0, last=0, label='LOC', score=0.9)]
    """
    winners: list[Entity] = []
    taken: set[int] = set()
    for span in sorted(spans, key=lambda span: (-span.score, span)):
        words = range(span.first, span.last + 1)
        if taken.isdisjoint(words):
            winners.append(span)
            taken.update(words)
    return sorted(winners)


def f1_score(gold: Found, found: Found) -> dict[str, Any]:
    """Entity-level micro-F1: all types are counted together, and both ends and the type must match.

    Every gold entity counts, even one that is too long to be a candidate.

    >>> milan, ada = Entity(0, 0, "LOC"), Entity(3, 4, "PER")
    >>> f1_score(gold=[[milan, ada], [ada]], found=[[milan], []])
    {'precision': 1.0, 'recall': 0.3333333333333333, 'f1': 0.5, 'entities': 3}
    """
    true, predicted = (
        {(i, e.first, e.last, e.label) for i, entities in enumerate(side) for e in entities}
        for side in (gold, found)
    )
    right = len(true & predicted)
    return {
        "precision": right / max(len(predicted), 1),
        "recall": right / max(len(true), 1),
        "f1": 2 * right / max(len(true) + len(predicted), 1),
        "entities": len(true),
    }


def mentions_of(sentences: Iterable[Sentence]) -> set[tuple[str, ...]]:
    return {s.mention(entity) for s in sentences for entity in s.entities}


def ooe_rate(sentences: Iterable[Sentence], training: Iterable[Sentence]) -> float:
    """The share of distinct mentions that are no mention in training, as in the paper's Table 1."""
    mentions = mentions_of(sentences)
    return len(mentions - mentions_of(training)) / max(len(mentions), 1)


# ==================================================================================================
# 7. Disguising names (ours, not the paper's)
#
# A second answer to the paper's question. If "Milan" is a location fifty times, the cheapest way to
# lower the loss is to remember it, and the model never learns to read "... is wonderful". So each
# epoch we take that way out from it: "Milan" may turn up as "Mlian", "Parlin" or "milan".
# New letters come from a *stock*, the words in names of the same type, which suits any script.
# ==================================================================================================


def misspell(word: str, stock: Sequence[str], rng: random.Random) -> str:
    """Insert, drop, change or transpose a letter, after the first if there is more than one."""
    i = rng.randrange(1, len(word)) if len(word) > 1 else 0
    front, back, letter = word[:i], word[i:], rng.choice(rng.choice(stock)).lower()
    slips = [letter + back, back[1:], letter + back[1:], back[:2][::-1] + back[2:]]
    return rng.choice([front + slip for slip in slips if front + slip not in (word, "")])


def invent(word: str, stock: Sequence[str], rng: random.Random) -> str:
    """The front of one stock word and the back of another, in the letter case of `word`."""
    one, other = rng.choices(stock, k=2)
    new = one[: math.ceil(len(one) / 2)] + other[math.ceil(len(other) / 2) :]
    return new.upper() if word.isupper() else new.lower() if word.islower() else new.capitalize()


def holds_names(sentences: Iterable[Sentence]) -> bool:
    """Whether most entities are names, rather than descriptions such as "human T cells".

    A description's own words are the evidence for its type, so disguising it does harm.
    """
    mentions = [s.mention(entity) for s in sentences for entity in s.entities]
    return sum(any(map(str.islower, mention)) for mention in mentions) < len(mentions) / 2


def disguise(
    sentences: Sequence[Sentence],
    rng: random.Random,
    misspelt: float = 0.15,
    invented: float = 0.4,
    lowered: float = 0.1,
    spare_rare: bool = True,
) -> list[Sentence]:
    """Copies in which a share of the names have one word changed, and some sentences are lowered.

    The rarer a word, the likelier it is the one changed: "Vorlenz" rather than "Bank" or "of".
    Only a name that recurs is worth memorising, so `spare_rare` leaves a name that occurs n times
    alone with probability 1/n: always, if it occurs once.
    """
    word_counts = Counter(word for s in sentences for word in s.words)
    name_counts = Counter((s.mention(e), e.label) for s in sentences for e in s.entities)
    lettered = {word for word in word_counts if any(map(str.isalpha, word))}
    stock: dict[str, list[str]] = defaultdict(list)
    for mention, label in name_counts:
        stock[label] += [word for word in mention if word in lettered]

    copies = []
    for sentence in sentences:
        words = list(sentence.words)
        for entity in sentence.entities:
            n = name_counts[sentence.mention(entity), entity.label]
            spared = spare_rare and rng.random() < 1 / n
            places = [i for i in range(entity.first, entity.last + 1) if words[i] in lettered]
            chance = rng.random()
            if places and not spared and chance < misspelt + invented:
                [i] = rng.choices(places, weights=[1 / word_counts[words[i]] for i in places])
                change = misspell if chance < misspelt else invent
                words[i] = change(words[i], stock[entity.label], rng)
        if rng.random() < lowered:
            words = [word.lower() for word in words]
        copies.append(replace(sentence, words=words))
    return copies


# ==================================================================================================
# 8. Training
# ==================================================================================================


def epoch_batches(
    sentences: Sequence[Sentence], settings: Settings, rng: random.Random
) -> list[list[Sentence]]:
    """One epoch, shuffled. Sentences with no entity teach little, so it draws only some of them."""
    full, empty = [s for s in sentences if s.entities], [s for s in sentences if not s.entities]
    share = settings.empty_share
    if len(empty) > share * len(sentences):
        empty = rng.sample(empty, round(len(full) * share / (1 - share)))
    epoch = rng.sample(full + empty, len(full) + len(empty))
    if settings.disguise and holds_names(epoch):
        epoch = disguise(epoch, rng)
    return [epoch[i : i + settings.batch_size] for i in range(0, len(epoch), settings.batch_size)]


def steps_per_epoch(sentences: Sequence[Sentence], settings: Settings) -> int:
    return len(epoch_batches(sentences, replace(settings, disguise=False), random.Random(0)))


def fitted_width(sentences: Iterable[Sentence]) -> int:
    """Wide enough for 99.5% of the entities. A small corpus may lack long names, so at least 6."""
    widths = sorted(e.last - e.first + 1 for s in sentences for e in s.entities)
    return min(max(widths[int(0.995 * len(widths))], 6), 32)


def fitted_epochs(steps: int) -> int:
    """Three, or up to 30 for a small corpus, which needs about 100 steps to be learnt."""
    return min(max(math.ceil(100 / steps), 3), 30)


def make_optimizer(model: SpanModel, steps: int) -> tuple[torch.optim.AdamW, LambdaLR]:
    """AdamW, gentle with the pretrained encoder and bolder with new layers, and its schedule."""
    settings, encoder = model.reader.settings, model.encoder
    # Training would move only the embeddings that it meets, and unseen names use the others.
    encoder.get_input_embeddings().requires_grad_(not settings.freeze_embeddings)
    fitted_lr = 2e-5 if encoder.config.hidden_size >= 1024 else 5e-5  # large ones diverge sooner
    new = [w for layer in (model.length, model.hidden, model.output) for w in layer.parameters()]
    groups = [
        {"params": encoder.parameters(), "lr": fitted_lr if settings.lr is None else settings.lr},
        {"params": new, "lr": settings.classifier_lr},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)  # fused: the same update, in one pass

    def share_of_peak(step: int) -> float:
        """The rates climb for the first tenth of the steps, and then fall to zero."""
        return min(1, (step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))

    return optimizer, LambdaLR(optimizer, share_of_peak)


def train_epoch(
    model: SpanModel,
    batches: Iterable[list[Sentence]],
    optimizer: torch.optim.AdamW,
    schedule: LambdaLR,
    rng: random.Random,
    templates: list[Template] = TEMPLATES,
) -> dict[str, float]:
    """One pass over the data. Returns the mean L1 of a sentence, and the mean L2 of an entity."""
    settings = model.reader.settings
    total_l1, total_l2, n_sentences, n_entities = 0.0, 0.0, 0, 0
    model.train()  # dropout on
    for sentences in batches:
        l1, l2 = losses(model, sentences, templates, rng)
        loss = l1 + settings.contrast_weight * l2  # Eq. 8: L = L1 + λ L2
        (loss / settings.batch_size).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)  # tames an odd batch
        if not norm.isfinite():
            raise InputError("the loss is not finite, so training stopped; try a lower --lr")
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

        total_l1, total_l2 = total_l1 + l1.item(), total_l2 + l2.item()
        n_sentences += len(sentences)
        n_entities += sum(len(sentence.entities) for sentence in sentences)
    model.eval()
    return {"l1": total_l1 / n_sentences, "l2": total_l2 / max(n_entities, 1)}


def train_and_score(train_file: str, test_file: str, settings: Settings) -> dict[str, Any]:
    """Part I from end to end: on a CPU, with sentences that fit the encoder, and saving nothing.

    Try it on "data/sample/train.conll", "data/sample/test.conll" and `Settings()`.
    """
    from transformers import AutoModel, AutoTokenizer

    training, test = read_conll(train_file), read_conll(test_file)
    settings = replace(settings, max_width=settings.max_width or fitted_width(training))
    steps = steps_per_epoch(training, settings)
    epochs = settings.epochs or fitted_epochs(steps)

    torch.manual_seed(settings.seed)
    rng = random.Random(settings.seed)
    reader = Reader(AutoTokenizer.from_pretrained(settings.encoder), labels_of(training), settings)
    model = SpanModel(AutoModel.from_pretrained(settings.encoder), reader)
    optimizer, schedule = make_optimizer(model, steps * epochs)
    for _ in range(epochs):
        train_epoch(model, epoch_batches(training, settings, rng), optimizer, schedule, rng)

    found = [decode(likely_spans(model, [s.words], settings.threshold)[0]) for s in test]
    return f1_score([s.entities for s in test], found)


# That is the whole method, and a first reader may stop here.


# ##################################################################################################
# Part II. The tool
# ##################################################################################################

# ==================================================================================================
# 9. A job's settings; messages and files
# ==================================================================================================


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    data: str = setting("", "an annotated file, or a folder with train, dev and test files")
    encoding: str = setting("utf-8", "the encoding of the files read")
    columns: str = setting("", "a table's word and tag columns, as in 2,3; -1 is the last")
    tag_names: str = setting("", "the tags that numbers stand for, as in O,B-PER,I-PER")
    templates: str = setting("", "a file of templates, a pair a line; unset, the ten built in")

    resplit: bool = setting(True, "split a corpus's words as raw text is split", paper=False)
    window: int = setting(128, "the most subwords that the encoder reads at once", low=32)
    link_subwords: int = setting(2, "the subwords read of a URL", low=1, high=16, paper=16)
    natural_spacing: bool = setting(True, "put no space inside a word or before Chinese")

    out: str = setting("", "a new or empty folder for the model; unset, a new one under runs/")
    resume: str = setting("", "the folder of an interrupted run, to go on with its settings")
    test: bool = setting(True, "score the test file at the end; turn this off while tuning")
    device: str = setting("auto", "cpu, mps, cuda or cuda:N; auto takes a GPU if there is one")
    precision: str = setting(
        "auto", "auto takes bf16 if the hardware has it", choices=("auto", "fp32", "bf16")
    )

    def __post_init__(self) -> None:
        for item in fields(self):
            value, rule = getattr(self, item.name), item.metadata
            if isinstance(value, Path):
                object.__setattr__(self, item.name, str(value))
            if value not in rule.get("choices", [value]):
                raise InputError(f"{flag(item.name)} must be one of {', '.join(rule['choices'])}")
            low, high = rule.get("low"), rule.get("high", 10**6)
            if None not in (low, value) and not low <= value <= high:
                raise InputError(f"{flag(item.name)} must be from {low} to {high}")
        if not all(parse_type_names(self.type_names).values()):
            raise InputError("--type-names must look like 'GPE=country,FAC=building'")
        if not re.fullmatch(r"(-?[1-9]\d*,-?[1-9]\d*)?", self.columns):
            raise InputError("--columns must look like 2,3: the words' column, then the tags'")


# `--preset paper`, or `Config(data=..., **PAPER)`.
PAPER = {f.name: f.metadata["paper"] for f in fields(Config) if "paper" in f.metadata}
MAX_CHARACTERS = 10_000_000  # in one text; "War and Peace" has about three million
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spell out the characters that a terminal would obey. In JSON, the value stays the same."""
    return CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def process_rank() -> tuple[int, int]:
    """This process's number, and how many there are, as torchrun sets them."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    return int(os.environ.get("RANK", 0)) if processes > 1 else 0, processes


def say(result: str | dict[str, Any]) -> None:
    """Results go to standard output, and notes to standard error."""
    print(visible(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)))


def note(message: str) -> None:
    if process_rank()[0] == 0:
        tqdm.write(visible(message), file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns, with fractions in percent."""

    def show(cell: Any) -> str:
        return f"{100 * cell:.2f}" if isinstance(cell, float) else "" if cell is None else str(cell)

    cells = [list(header), *([show(cell) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def command_line(*arguments: object) -> str:
    program = [sys.argv[0]] if Path(sys.argv[0]).name == "splusner" else [sys.executable, __file__]
    paths = [os.path.relpath(p) if Path(p).is_relative_to(Path.cwd()) else p for p in program]
    return shlex.join([*paths, *map(str, arguments)])


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn the many errors that libraries raise over a bad file or name into one that names it."""
    try:
        yield
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = " ".join(str(cause).split())[:400] or type(cause).__name__
        reason = f"no {reason}" if isinstance(cause, KeyError) else reason
        raise InputError(f"{what}: {reason}") from error


def require_size(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"a text has over {MAX_CHARACTERS:,} characters: split it into several")
    return text


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[Any]:
    """A file, or standard input for "-"."""
    piped = str(path) == "-"
    source = sys.stdin.fileno() if piped else path
    try:
        with open(source, encoding=encoding, newline=newline, closefd=not piped) as file:
            yield file
    except UnicodeError as error:
        advice = "name its --encoding or, if it is a spreadsheet or an archive, save it as text"
        raise InputError(f"{path} is not {encoding.upper()} text: {advice}") from error
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown") from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """A file's lines, without their endings or a byte order mark."""
    with open_text(path, encoding) as file:
        while line := file.readline(MAX_CHARACTERS + 1):
            yield require_size(line.removesuffix("\n")).removeprefix("\ufeff")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which becomes `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{process_rank()[0]}.partial")
    try:
        with blaming(f"cannot write {path}"):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1), encoding="utf-8")


def make_empty_folder(folder: Path) -> None:
    with blaming(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if any(folder.iterdir()):
            raise InputError("it is not empty, and nothing is ever overwritten; choose another")


# ==================================================================================================
# 10. Raw text
#
# A text is cut into passages, a passage into words, and a long one into windows that fit the
# encoder. Words are small, so that any name is a run of them. A corpus's own words, which we call
# tokens, are split by the same rule, so that the model meets words one way in training and in use.
# ==================================================================================================

# Thai, Lao, Burmese, Khmer, Japanese and Chinese are written without spaces.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
UNSPACED += "\U00020000-\U0003ffff"
NEEDS_NO_SPACE = re.compile(f"[{UNSPACED}\u3001-\u303f\uff01-\uff65]")  # their punctuation too
LETTER = rf"[\p{{L}}\p{{N}}--[{UNSPACED}]]"
MARK = r"[\p{M}\u00ad\u200c\u200d]"  # accents, soft hyphens and joiners
LINK = r"https?://[-A-Za-z0-9_.~:/?#@!$&*+=%]*[-A-Za-z0-9_/#=]"
WORD = regex.compile(rf"{LINK}|{LETTER}[{LETTER}{MARK}]*|[^\s\ufeff]{MARK}*", regex.VERSION1)
JOINS = re.compile(
    r"""(?<=\w) (?!['’]s\b) [-_'’./&] \w    # at the "-" of IL-2, but not the "'" of Ada's
      | (?<=\w[-_'’./&]) \w                 # at the "2" of IL-2
      | (?<=[@#]) \w                        # at the "ada" of @ada
      | (?<=['’]) s\b                       # at the "s" of a lone 's""",
    re.VERBOSE,
)
INNER_MARKS = frozenset("-_'’./&")  # these occur inside names, and add nothing to a span's width


class Joined(str):
    """A word that carries on the one before it. To the encoder, "@ada" is not "@ ada"."""

    __slots__ = ()


@dataclass
class Record(Sentence):
    """A sentence that knows each word's line in its file, and stays joined when it is disguised."""

    lines: Sequence[int] = ()
    kinds: Sequence[type] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        self.kinds = self.kinds or list(map(type, self.words))
        self.words = [kind(word) for kind, word in zip(self.kinds, self.words, strict=True)]


def split_text(text: str, start: int = 0, end: int | None = None) -> list[str]:
    """A word is a URL, a run of letters and digits, or any other character, with its marks.

    >>> split_text("Milan's wonderful, @ada! 上海")
    ['Milan', "'", 's', 'wonderful', ',', '@', 'ada', '!', '上', '海']
    """
    words = WORD.finditer(text, start, end)
    return [Joined(word[0]) if JOINS.match(text, word.start()) else word[0] for word in words]


def split_tokens(tokens: Sequence[str], config: Config) -> tuple[list[str], list[int]]:
    """The tokens' words. Token i becomes the words from `starts[i]` up to `starts[i + 1]`.

    >>> split_tokens(["Milan", "isn't", "dull"], Config())
    (['Milan', 'isn', "'", 't', 'dull'], [0, 1, 4, 5])
    """
    words = [config.resplit and type(t) is not Joined and split_text(t) or [t] for t in tokens]
    return list(chain.from_iterable(words)), [0, *accumulate(map(len, words))]


def split_sentence(sentence: Sentence, config: Config) -> Sentence:
    words, starts = split_tokens(sentence.words, config)
    moved = [Entity(starts[e.first], starts[e.last + 1] - 1, e.label) for e in sentence.entities]
    return Sentence(words, moved)


LAYOUT = regex.compile(r"^\#+\s|[\t|]|\s{3}|>$|\w\w,\p{L}")  # a heading, table, tag or CSV row
NEW_ITEM = re.compile(r"[-*+•–]\s|[>|<]|#+\s|\d{1,2}[.)]\s|[A-Z][\w-]*:\s")
CELL = regex.compile(r"\S(?:\n\s*|[^\t\n]+)*+")  # up to a tab that does not merely indent a line


def is_wrapped(line: str, following: str, margin: int) -> bool:
    """Whether a line of prose ends only because the next word would not have fitted on it."""
    content, following = line.strip(), following.strip()
    if not following or LAYOUT.search(content) or NEW_ITEM.match(following):
        return False
    is_prose = 30 <= margin <= 160 and (content.count(" ") >= 2 or NEEDS_NO_SPACE.search(content))
    next_word = following[:20].split()[0]
    return bool(is_prose) and len(line.rstrip()) + 1 + len(next_word) > 0.85 * margin


def passages(text: str) -> Iterator[tuple[int, int]]:
    """Where each passage starts and ends: at blank lines, tabs, and line ends that do not wrap.

    >>> list(passages("Guests:\\nAda\\tMilan"))
    [(0, 8), (8, 11), (12, 17)]
    """
    start = end = 0
    for _, paragraph in groupby(text.splitlines(keepends=True), key=str.isspace):
        lines = list(paragraph)
        breakable = [line for line in lines if " " in line.strip()]  # a long URL overruns a margin
        margin = max(len(line.rstrip()) for line in breakable or lines)
        for line, following in pairwise([*lines, ""]):
            end += len(line)
            if not is_wrapped(line, following, margin):
                yield from (cell.span() for cell in CELL.finditer(text, start, end))
                start = end


ABBREVIATION = r"""\b(?: \p{Lu} | (?<=\.)\p{L} | [B-DF-HJ-NP-TV-Z][b-df-hj-np-tv-xz]{1,3} | vs? | Co
    | Corp | Inc | Bros | Prof | Gen | Gov | Sen | Rep | Rev | Capt | Univ | Dept | Ave | Ste )"""
BOUNDARY = regex.compile(  # what no name holds
    rf"""^ [.,;:!?)\]] (?!\w)                                # the end of what came before
       | (?<!{ABBREVIATION}\ ?) \. $                          # a sentence's own full stop
       | (?<!{ABBREVIATION}\ ?) [.!?] ["”’)]? \s+ ["“‘(]? \p{{Lu}}   # the start of another sentence
       | [。！？|<>] | \]\( | \*\* | \S\ {{3,}}\S | \p{{L}}{{2}},\w   # markup, or cells""",
    regex.VERBOSE,
)
FINAL_STOP = regex.compile(r"(?<=\b\p{L}\.\p{L})\.")  # of "U.S."


def in_characters(spans: Sequence[Entity], passage: str) -> Iterator[Entity]:
    """Spans by first and last character rather than word, without those that cross a boundary."""
    offsets = [word.span() for word in WORD.finditer(passage)] if spans else []
    for first, last, label, score in spans:
        start, end = offsets[first][0], offsets[last][1]
        end += bool(FINAL_STOP.match(passage, end))
        if not BOUNDARY.search(passage[start:end]):
            yield Entity(start, end - 1, label, score)


def shifted(entity: Entity, by: int) -> Entity:
    return entity._replace(first=entity.first + by, last=entity.last + by)


@dataclass
class TextReader(Reader):
    """Part I's reader, for the words of `split_text`, and for texts of any length."""

    settings: Config
    known: dict[str, list[int]] = field(default_factory=dict, repr=False)

    def subwords(self, word: str) -> list[int]:
        """At most 16: more than a name needs. Fewer say "a link" as well as more do."""
        config = self.settings
        unspaced = type(word) is Joined or (config.natural_spacing and NEEDS_NO_SPACE.match(word))
        text = word[:500] if unspaced else " " + word[:500]
        if (ids := self.known.get(text)) is None:
            clean = unicodedata.normalize("NFC", text).encode(errors="replace").decode()
            ids = self.tokenizer.backend_tokenizer.encode(clean, add_special_tokens=False).ids
            most = config.link_subwords if word.startswith(("http://", "https://")) else 16
            if len(self.known) > 100_000:  # a server meets new words for ever
                self.known.clear()
            ids = self.known[text] = ids[:most] or [self.tokenizer.unk_token_id]
        return ids

    def row(self, words: Sequence[str]) -> list[int]:
        return super().row(words)[: self.settings.window]  # only a statement can be too long

    def widths(self, words: Sequence[str]) -> list[int]:
        """What each word adds to a span's width: "J. K. Rowling" is three words wide."""
        return [not (self.settings.resplit and word in INNER_MARKS) for word in words]

    def spans(self, words: Sequence[str]) -> Tensor:
        spans = candidate_spans(len(words), 2 * self.settings.max_width)
        before = torch.tensor([0, *accumulate(self.widths(words))])
        return spans[before[spans[:, 1] + 1] - before[spans[:, 0]] <= self.settings.max_width]

    def can_find(self, mention: Sequence[str]) -> bool:
        is_candidate = [0, len(mention) - 1] in self.spans(mention[:129]).tolist()
        return is_candidate and len(list(self.windows(mention))) == 1

    def gold_labels(self, sentences: Sequence[Sentence], batch: Batch) -> Tensor:
        """A corpus that tags "@ada" as O says nothing of "ada": no span from there has a label."""
        unknown = set()
        for i, sentence in enumerate(sentences):
            inside = {j for e in sentence.entities for j in range(e.first, e.last + 1)}
            words = enumerate(sentence.words)
            unknown |= {(i, j) for j, word in words if type(word) is Joined and j not in inside}
        skipped = torch.tensor([(i, b) in unknown for i, b, _ in batch.places()])
        return super().gold_labels(sentences, batch).masked_fill(skipped, -100)  # torch's "skip"

    def windows(self, words: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Word ranges that fit the encoder. They overlap by a span's width, or a third at most."""
        room = self.settings.window - 2  # for [CLS] and [SEP]
        size = [0, *accumulate(len(self.subwords(word)) for word in words)]
        width = [0, *accumulate(self.widths(words))]
        start = stop = 0
        while stop < len(words):
            stop = bisect_right(size, size[start] + room) - 1
            yield start, stop
            by_width = bisect_left(width, width[stop] - self.settings.max_width)
            start = max(by_width, bisect_left(size, size[stop] - room // 3), start + 1)

    def cut(self, sentences: Iterable[Sentence]) -> list[Sentence]:
        """Sentences that fit the encoder, each with the entities that lie wholly inside it."""
        pieces: list[Sentence] = []
        for sentence in sentences:
            starting = {entity.first: entity for entity in sentence.entities}
            for start, stop in self.windows(sentence.words):
                entities = [starting[i] for i in range(start, stop) if i in starting]
                inside = [shifted(entity, -start) for entity in entities if entity.last < stop]
                pieces.append(Record(sentence.words[start:stop], inside))
        return pieces


# ==================================================================================================
# 11. Going fast
#
# The same model with less work: no padding, no product computed twice, and fewer bits a number. The
# results differ only by rounding, except that packed attention has no dropout in training.
# ==================================================================================================

PACKABLE = ("bert", "distilbert", "roberta", "xlm-roberta")  # encoders with the original layer


def cpu_has(feature: str) -> bool:
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)  # an older torch cannot say
    return bool(capabilities().get(feature))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        has_mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name == "cuda":
        name += f":{os.environ.get('LOCAL_RANK', 0)}"  # under torchrun, each process has its own
    with blaming(f"cannot use --device {name}"):
        return torch.zeros(1, device=name).device


def fastest_float(device: torch.device) -> str:
    """bf16 only where the hardware really has it: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    return "bf16" if device.type == "cpu" and cpu_has("avx512_bf16") else "fp32"


def int8_product(weight: Tensor, scale: Tensor, bias: Tensor | None, gelu: bool) -> Any:
    """A function that rounds its input to bytes, and multiplies them by a matrix of integers.

    torch has two libraries for that. oneDNN is the faster on many rows, and FBGEMM on one sentence.
    """
    zeros, onednn, fbgemm = torch.zeros_like(scale).long(), torch.ops.onednn, torch.ops.quantized
    for_many, for_few = (onednn.qlinear_prepack(weight, None), scale, zeros, bias), None
    with suppress(AttributeError, RuntimeError), warnings.catch_warnings(action="ignore"):
        deprecated = torch._make_per_channel_quantized_tensor(weight, scale.double(), zeros, 0)
        for_few = fbgemm.linear_prepack(deprecated, bias)

    def multiply(x: Tensor) -> Tensor:
        if for_few is not None and x.numel() < 100 * x.shape[-1]:
            y = fbgemm.linear_with_input_q_dq_qweight_dq_output_fp32(x, 1.0, 128, for_few)
            return fn.gelu(y) if gelu else y
        x = x.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)  # 128 stands for zero
        result: Any = 1.0, 0, torch.float32, "gelu" if gelu else "none", [], "none"
        return onednn.qlinear_pointwise(x, 1.0, 128, *for_many, *result)

    return multiply


class Int8Linear(nn.Module):
    """Linear layers that share an input, as one product of 8-bit integers, for tagging on a CPU.

    Inputs and weights are scaled to fill their bits, and the scales come back out of the product. A
    few input features are huge in every sentence and would leave no bits for the others, so we
    shrink them and grow their weights to match (SmoothQuant), judging by a `sample` of inputs.

    With `gelu`, the input has been through a layer norm, and is steady enough to take its scale
    from the sample too, which lets the product apply GELU as it goes. Other inputs get a scale for
    each subword. Neither kind depends on the batch, so no text affects its neighbours.
    """

    def __init__(self, linears: Sequence[Any], sample: Tensor, bits: int, gelu: bool = False):
        super().__init__()
        self.gelu, sample = gelu, sample.flatten(0, -2).float()
        size = sample.norm(dim=0) + 1e-6
        self.gain = (size / size.median()).clamp(min=1).rsqrt()
        if gelu:
            self.gain *= 127 / (1.2 * (sample * self.gain).abs().max())  # 1.2: room to spare
        weight = torch.cat([linear.weight for linear in linears]).float().div_(self.gain)
        scale = weight.abs().amax(dim=1).clamp(min=1e-6) / (2 ** (bits - 1) - 1)
        integers = weight.div_(scale[:, None]).round_().to(torch.int8)
        self.bias = torch.cat([0 * scale if x.bias is None else x.bias for x in linears]).float()
        self.multiply = int8_product(integers, scale, self.bias if gelu else None, gelu)

    def forward(self, x: Tensor) -> Tensor:
        scaled = x * self.gain
        if self.gelu:
            return self.multiply(scaled.clamp_(-127, 127))
        largest = torch.maximum(scaled.amax(-1, keepdim=True), -scaled.amin(-1, keepdim=True))
        scale = largest.clamp_(min=1e-6).div_(127)
        y = self.multiply(scaled.div_(scale))
        return torch.addcmul(self.bias, y, scale, out=y)


def int8_bits(device: torch.device) -> int:
    """The bits that an int8 weight can have here, or 0. CPUs without VNNI overflow on all 8.

    torch does not promise the calls in `int8_product`, so we try them before we rely on them.
    """
    for bits in (8, 7) if device.type == "cpu" and cpu_has("avx2") else ():
        top = 2 ** (bits - 1) - 1
        with suppress(AttributeError, RuntimeError, TypeError):
            weight = torch.full((64, 64), top, dtype=torch.int8)
            multiply = int8_product(weight, torch.ones(64), None, gelu=False)
            if all(
                (multiply(torch.full((n, 64), 127.0)) == 64 * 127 * top).all() for n in (1, 200)
            ):
                return bits
    return 0


class Stacked(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([linear(x) for linear in self], dim=1)


class PackedLayer(nn.Module):
    """A BERT layer's own weights, run on rows laid end to end: only attention needs them apart."""

    def __init__(self, layer: nn.Module, heads: int) -> None:
        super().__init__()
        q, k, v, mix, up, down = (m for m in layer.modules() if type(m) is nn.Linear)
        self.norm_1, self.norm_2 = (m for m in layer.modules() if type(m) is nn.LayerNorm)
        *_, self.dropout = (m for m in layer.modules() if type(m) is nn.Dropout)
        self.heads = heads
        self.qkv: Any = Stacked([q, k, v])
        self.up: Any = nn.Sequential(up, nn.GELU())
        self.mix: Any = mix
        self.down: Any = down

    def forward(self, x: Tensor, grid: Tensor, real: Tensor, cells: Tensor) -> Tensor:
        """`grid` pads the T subwords out to [B, longest]; `real` and `cells` say where they lie."""
        padded = fn.embedding(grid, self.qkv(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = padded.permute(2, 0, 3, 1, 4)  # [B, heads, longest, head size] each
        attended = fn.scaled_dot_product_attention(q, k, v, attn_mask=real[:, None, None])
        attended = fn.embedding(cells, attended.transpose(1, 2).reshape(grid.numel(), -1))
        x = self.norm_1(x + self.dropout(self.mix(attended)))
        return self.norm_2(x + self.dropout(self.down(self.up(x))))

    def to_int8(self, samples: dict[nn.Module, Tensor], bits: int) -> None:
        self.qkv = Int8Linear(self.qkv, samples[self.qkv[0]], bits)
        self.mix = Int8Linear([self.mix], samples[self.mix], bits)
        self.up = Int8Linear([self.up[0]], samples[self.up[0]], bits, gelu=True)
        self.down = Int8Linear([self.down], samples[self.down], bits)


def first_position(encoder: Any) -> int:
    """RoBERTa and its kin number their positions from just after the padding's id."""
    padding = getattr(getattr(encoder, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


class FastSpanModel(SpanModel):
    reader: TextReader

    def __init__(self, encoder: Any, reader: TextReader) -> None:
        super().__init__(encoder, reader)
        self.autocast = False  # whether to compute in bf16 while the weights stay exact
        self.packed: list[PackedLayer] = []  # a plain list, so that no weight is saved twice
        layout = encoder.config
        activation = getattr(layout, "hidden_act", getattr(layout, "activation", None))
        if layout.model_type in PACKABLE and activation == "gelu":
            [layers] = (m for m in encoder.modules() if type(m) is nn.ModuleList)
            self.packed = [PackedLayer(layer, layout.num_attention_heads) for layer in layers]

    def subword_vectors(self, rows: Sequence[list[int]]) -> Tensor:
        device = self.output.weight.device
        with torch.autocast(device.type, torch.bfloat16) if self.autocast else nullcontext():
            if not self.packed:
                return super().subword_vectors(rows).float()
            lengths = torch.tensor([len(row) for row in rows])
            real = torch.arange(int(lengths.max())) < lengths[:, None]  # [B, longest]
            grid = real.flatten().cumsum(0).view_as(real) - 1  # padding repeats the last subword
            layout = [part.to(device) for part in (grid, real, real.flatten().nonzero()[:, 0])]
            ids = torch.tensor([list(chain.from_iterable(rows))], device=device)
            positions = real.nonzero()[None, :, 1].to(device) + first_position(self.encoder)
            x = self.encoder.embeddings(input_ids=ids, position_ids=positions)[0]
            for layer in self.packed:
                x = layer(x, *layout)
            return x.float()

    def classify(self, h: Tensor, c: Tensor, batch: Batch) -> Tensor:
        """F's first layer is linear, so W z = W_b h_b + W_e h_e + W_l z_l + W_c c.

        Each term is computed once, not once a span. `fn.embedding(i, x)` is `x[i]` with a gradient
        that is summed in one order, so that one seed gives one result.
        """
        length = (batch.e - batch.b).clamp(max=len(self.length.weight) - 1)  # marks may exceed it
        terms = [(h, batch.b_subword), (h, batch.e_subword), (self.length.weight, length)]
        terms += [(c, batch.sentence)] if self.has_context else []
        hidden: Tensor = self.hidden.bias
        for (x, index), w in zip(terms, self.hidden.weight.split(self.z_sizes, 1), strict=False):
            hidden = hidden + fn.embedding(index.to(h.device), fn.linear(x, w))
        return self.output(self.dropout(fn.gelu(hidden)))

    def to_bf16(self) -> None:
        """The classifier is small, and stays in fp32. So do buffers, for rotary angles."""
        for weight in self.encoder.parameters():
            weight.data = weight.data.bfloat16()

    @torch.no_grad()
    def to_int8(self, bits: int) -> None:
        """Show the encoder one fixed sentence, to sample each linear layer's inputs."""
        samples: dict[nn.Module, Tensor] = {}
        for layer in self.encoder.modules():
            if type(layer) is nn.Linear:
                layer.register_forward_pre_hook(lambda layer, x: samples.update({layer: x[0]}))
        text = "Ada Quill said that Milan is wonderful, but the 2 of us never went there."
        self.encode([self.reader.row(split_text(text))])
        for packed in self.packed:
            packed.to_int8(samples, bits)
        for name, layer in list(self.encoder.named_modules()):
            if layer in samples:  # the exact weights go, to free their memory
                int8 = nn.Identity() if self.packed else Int8Linear([layer], samples[layer], bits)
                self.encoder.set_submodule(name, int8)
        samples.clear()
        for weight in self.parameters():  # the last ties to the file, whose pages can now go
            weight.data = weight.data.clone()


def map_on_cores(work: Callable[[Any], Any], batches: list[Any]) -> list[Any]:
    """`map`, with whole batches for each core: cores that split one keep waiting for each other."""
    cores = torch.get_num_threads()
    team = math.ceil(cores / 8)  # more than 8 Python threads would queue for the interpreter
    workers = cores // team
    if not 1 < workers <= len(batches) / 3:
        return list(map(work, batches))
    try:
        with ThreadPoolExecutor(workers, initializer=lambda: torch.set_num_threads(team)) as pool:
            return list(pool.map(work, batches))
    finally:
        torch.set_num_threads(cores)  # the workers also set the default for later threads


# ==================================================================================================
# 12. Tagging, saving and loading
#
# `predict` takes raw text, and `find` a corpus's tokens. Both cut their words into windows, get
# each window's likely spans from Part I, and decode them.
# ==================================================================================================

FORMAT = 2
MANIFEST = "splusner.json"


def load_tokenizer(name: str, config: Config, pretrained: bool) -> Any:
    from tokenizers.pre_tokenizers import Metaspace
    from transformers import AutoTokenizer

    load: Any = partial(AutoTokenizer.from_pretrained, name, trust_remote_code=False)
    try:
        tokenizer = load()
    except (ImportError, ValueError) as error:
        if re.search("tiktoken|sentencepiece|protobuf", str(error), re.IGNORECASE):
            raise InputError("its tokenizer needs: pip install sentencepiece protobuf") from error
        raise
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError("its tokenizer's files are missing")
    markers = (getattr(tokenizer, f"{role}_token_id") for role in ("cls", "sep", "unk", "pad"))
    if None in markers or not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("it needs a fast tokenizer with BERT's markers, such as [CLS] and [SEP]")
    if pretrained and getattr(tokenizer, "do_lower_case", False):  # the default, if no file says
        capitals = sum(piece[:1].isupper() for piece in tokenizer.get_vocab())
        if capitals > 0.01 * len(tokenizer):
            tokenizer = load(do_lower_case=False)
    backend = tokenizer.backend_tokenizer
    if config.natural_spacing and "Metaspace" in str(backend.pre_tokenizer):
        backend.pre_tokenizer = Metaspace(prepend_scheme="never")  # or each word gets a space
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True  # "[SEP]" in a text is plain text
    return tokenizer


def build_model(name: str, labels: list[str], config: Config, pretrained: bool) -> FastSpanModel:
    """A model on the encoder `name`. Unless `pretrained`, its weights are left to be filled in."""
    from transformers import AutoConfig, AutoModel
    from transformers.initialization import no_init_weights

    layout = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if layout.is_encoder_decoder:
        raise InputError("it has a decoder, and S+NER needs an encoder alone, such as BERT")
    tokenizer = load_tokenizer(name, config, pretrained)
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    with nullcontext() if pretrained else no_init_weights():
        build = AutoModel.from_pretrained if pretrained else AutoModel.from_config
        encoder = build(name if pretrained else layout, **options)
        if getattr(encoder, "pooler", None) is not None:
            encoder.pooler = nn.Identity()  # BERT's own sentence vector, which S+NER does not use
        if pretrained:
            positions = layout.max_position_embeddings - first_position(encoder)
            config = replace(config, window=min(config.window, positions))
        return FastSpanModel(encoder, TextReader(tokenizer, labels, config)).eval()


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    if manifest["format"] > FORMAT:
        raise InputError(f"its format, {manifest['format']}, needs a newer splusner")
    if manifest["format"] == 1:  # such a model keeps its tuned threshold, and the input it knows
        settings = manifest["settings"]
        del settings["tune_threshold"]
        settings.update(threshold=manifest["threshold"], link_subwords=16, natural_spacing=False)
        settings.update(disguise=False, contrast_labels=0)
        manifest["int8_bits"] = 8 if manifest["int8_is_safe"] else 0
    return manifest


class Window(NamedTuple):
    size: int  # in subwords
    text: int
    start: int  # its first word's place in that text
    words: Sequence[str]
    middles: range  # of the spans that it decides, as first + last, to keep to integers


def window_batches(
    texts: Sequence[Sequence[str]], reader: TextReader, budget: int
) -> Iterator[list[Window]]:
    """All the texts' windows, in batches of like length and about `budget` subwords.

    A span in an overlap is scored twice, and counts from the window that holds more of its context.
    Of windows (0, 30) and (26, 50), the first decides the spans whose middle is before word 27.5.
    """
    windows = []
    for i, text in enumerate(texts):
        ranges = list(reader.windows(text))
        borders = [0, *(stop + start - 1 for (_, stop), (start, _) in pairwise(ranges)), 2**62]
        for (start, stop), middles in zip(ranges, pairwise(borders), strict=False):
            words = text[start:stop]
            windows.append(Window(len(reader.row(words)), i, start, words, range(*middles)))
    batch: list[Window] = []
    for window in sorted(windows, key=lambda window: window.size):
        if batch and window.size * (len(batch) + 1) > budget:
            yield batch
            batch = []
        batch.append(window)
    if batch:
        yield batch


@dataclass
class Tagger:
    model: FastSpanModel
    templates: list[Template]
    int8_bits: int = 0  # the weights' bits at which int8 kept this model's dev F1, if it did
    exact_weights: Path | None = None  # where they are, once `load` has rounded the model's own
    map_batches: Callable[[Any, list[Any]], Iterable[Any]] = map  # on a CPU

    @property
    def config(self) -> Config:
        return self.model.reader.settings

    @property
    def labels(self) -> list[str]:
        return self.model.reader.labels

    def predict(
        self, texts: Iterable[str], threshold: float | None = None, pretokenized: bool = False
    ) -> list[dict[str, Any]]:
        """For each text, {"text", "entities"}; `text[start:end]` is an entity's mention."""
        texts = [require_size(text) for text in ([texts] if isinstance(texts, str) else texts)]
        results = []
        for text, spans in zip(texts, self.candidates(texts, threshold, pretokenized), strict=True):
            entities = [
                dict(start=start, end=last + 1, text=text[start : last + 1], label=label, score=p)
                for start, last, label, p in decode(spans)
            ]
            results.append({"text": text, "entities": entities})
        return results

    def candidates(
        self, texts: Sequence[str], threshold: float | None = None, pretokenized: bool = False
    ) -> Found:
        """Each text's likely spans, by first and last character. They may still overlap."""
        places = [(i, *place) for i, text in enumerate(texts) for place in passages(text)]
        parts = [texts[i][start:end] for i, start, end in places]
        if pretokenized:
            likely = self.token_spans([part.split() for part in parts], threshold)
        else:
            likely = self.word_spans([split_text(part) for part in parts], threshold)
        found: list[list[Entity]] = [[] for _ in texts]
        for (i, start, _), part, spans in zip(places, parts, likely, strict=True):
            if pretokenized:
                at = [token.span() for token in re.finditer(r"\S+", part)]
                placed = [s._replace(first=at[s.first][0], last=at[s.last][1] - 1) for s in spans]
            else:
                placed = list(in_characters(spans, part))
            found[i] += [shifted(span, start) for span in placed]
        return found

    def find(self, sentences: Sequence[Sequence[str]], threshold: float | None = None) -> Found:
        """The entities in sentences that come as tokens."""
        return [decode(spans) for spans in self.token_spans(sentences, threshold)]

    def token_spans(self, sentences: Sequence[Sequence[str]], threshold: float | None) -> Found:
        """The likely spans that hold only whole tokens, by first and last token."""
        split = [split_tokens(tokens, self.config) for tokens in sentences]
        likely, found = self.word_spans([words for words, _ in split], threshold), []
        for spans, (_, starts) in zip(likely, split, strict=True):
            token = {start: i for i, start in enumerate(starts)}
            whole = [span for span in spans if span.first in token and span.last + 1 in token]
            found.append([Entity(token[b], token[e + 1] - 1, label, p) for b, e, label, p in whole])
        return found

    def word_spans(self, texts: Sequence[Sequence[str]], threshold: float | None) -> Found:
        """Part I's `likely_spans`, for any number of texts of any length."""
        least = self.config.threshold if threshold is None else threshold
        if least is not None and not 0 <= least <= 1:
            raise InputError("--threshold must be from 0 to 1")

        def tag(batch: list[Window]) -> Found:
            return likely_spans(self.model, [window.words for window in batch], least)

        on_cpu = self.model.output.weight.is_cpu  # a batch should fit a CPU's cache, or fill a GPU
        batches = list(window_batches(texts, self.model.reader, 512 if on_cpu else 16384))
        share_out: Any = self.map_batches if on_cpu else map
        found: list[list[Entity]] = [[] for _ in texts]
        for window, spans in zip(chain(*batches), chain(*share_out(tag, batches)), strict=True):
            placed = (shifted(span, window.start) for span in spans)
            found[window.text] += [s for s in placed if s.first + s.last in window.middles]
        return found

    def save(self, folder: str | Path, update: bool = False) -> None:
        """Save to a new or empty folder or, with `update`, over this model's own last checkpoint.

        New weights go beside the old, and one rename switches the manifest to them. So whenever
        the process dies, the folder holds one whole model: the old one or the new.
        """
        folder, name = Path(folder), f"weights-{time.time_ns()}.safetensors"
        if not update:
            make_empty_folder(folder)
        stale = [*folder.glob("*weights-*.safetensors*"), *folder.glob(".tmp*")]  # partial ones too
        with replacing(folder / name) as draft:
            if not (folder / MANIFEST).exists():
                self.model.reader.tokenizer.save_pretrained(folder)
                self.model.encoder.config.save_pretrained(folder)
            exact = self.exact_weights
            weights = load_file(exact) if exact else self.model.state_dict()
            save_file({key: weight.contiguous() for key, weight in weights.items()}, draft)
            draft.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read
        manifest = {"format": FORMAT, "weights": name, "settings": asdict(self.config)}
        manifest |= dict(labels=self.labels, templates=self.templates, int8_bits=self.int8_bits)
        write_json(folder / MANIFEST, manifest)
        for path in stale:
            with suppress(PermissionError):  # Windows keeps a file that a reader has mapped
                path.unlink()

    @classmethod
    def load(cls, folder: str | Path, device: str = "auto", precision: str = "auto") -> Tagger:
        folder, place = Path(folder), choose_device(device)
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} holds no model: it has no {MANIFEST}")
        bits = int8_bits(place)
        if precision not in ("auto", "fp32", "bf16", "int8") or (precision == "int8" and not bits):
            raise InputError("--precision must be auto, fp32, bf16 or, where it runs (x86), int8")
        with blaming(f"cannot open the model in {folder}"):
            manifest = read_manifest(folder)
            config, weights = Config(**manifest["settings"]), folder / manifest["weights"]
            model = build_model(str(folder), manifest["labels"], config, pretrained=False)
            model.load_state_dict(load_file(weights), assign=True)
            tagger = cls(model.to(place), manifest["templates"], manifest["int8_bits"])
        if precision == "auto":
            precision = "int8" if 0 < tagger.int8_bits <= bits else fastest_float(place)
        if precision == "bf16":
            model.to_bf16()
        else:
            model.float()
        if precision == "int8":
            model.to_int8(bits)
        tagger.exact_weights = None if precision == "fp32" else weights.resolve()
        return tagger


# ==================================================================================================
# 13. Annotated files
#
# A file is a table with a word a row, or JSON Lines with a sentence or a text a line. The readers
# take whatever has one reading, and stop with the file, line and cause at anything else.
# ==================================================================================================

FORMATS = "splusner reads CoNLL, TSV and CSV with a word and its tag in each row, and JSON Lines"
TAG = re.compile(r"(?i)O|[BIMELSU][-_].+")
TAG_HEADING = re.compile(
    r"(?i)(\w+[ _-])?(tag|label|ner?|entity|type|class|bio|iob2?|annotation)s?"
)
WORD_HEADING = re.compile(r"(?i)words?|tokens?|form")
SENTENCE_HEADING = re.compile(r"(?i)sent(ence)?[ _-]?(#|id|idx|index|no\.?|num|number)?")
Tagged = tuple[Sequence[int], Sequence[str], Sequence[str]]  # a sentence's lines, words and tags
Columns = Sequence[Sequence[str]]


class BadLine(Exception):
    """Holds a line's number, and what is wrong with it."""


def split_cells(line: str, delimiter: str, quoted: bool) -> list[str]:
    if delimiter == "\t" and "\t" not in line.rstrip():  # then spaces do; a word may be empty
        cells = re.findall("[^ ]+", line.rstrip())
        return ["", *cells] if len(cells) == 1 and line[0] == " " else cells
    cells = line.split(delimiter)
    if '"' in line and (quoted or delimiter != "\t"):
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() or cell.strip(" ") for cell in cells]  # a word may be an odd space


def table_rows(lines: Sequence[str]) -> list[dict[int, list[str]]]:
    """The rows between blank lines, by line number, without the comments above them.

    Cells end at commas, semicolons or white space: whichever uncovers a tag in the most lines.
    """

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [split_cells(line[:999], delimiter, False) for line in lines[:999]]
        rows = [cells for cells in rows if len(cells) > 1]
        return sum(any(map(TAG.fullmatch, cells)) for cells in rows), len(rows)

    delimiter = max(",;\t", key=merit)
    quotes = (cell for line in lines if '"' in line for cell in line.split("\t") if '"' in cell)
    quoted = all(re.fullmatch('"([^"]|"")*"', cell) for cell in quotes)  # CoNLL's quotes are bare
    rows = [split_cells(line, delimiter, quoted) for line in lines]
    shapes = {(len(cells), cells[-1]) for cells in rows if cells and cells[0][:1] != "#"}

    def is_comment(line: str, cells: list[str]) -> bool:
        """A line such as "# text = ...", as opposed to a hashtag or the word "#" with its tag."""
        is_row = (len(cells), cells[-1]) in shapes or any(map(TAG.fullmatch, cells[1:]))
        return bool(re.match(r"#+ \w+ = " if is_row else r"#+(\s|$|.*=)", line))

    blocks: list[dict[int, list[str]]] = [{}]
    for number, (line, cells) in enumerate(zip(lines, rows, strict=True), 1):
        if not "".join(cells).strip() or cells[0] == "-DOCSTART-":
            blocks.append({})
        elif blocks[-1] or not is_comment(line, cells):
            blocks[-1][number] = cells
    return [block for block in blocks if block]


def the_column(options: Sequence[int], columns: Columns, holding: str) -> int:
    if len(options) > 1:
        shown = [f"column {i + 1} ({' '.join([*dict.fromkeys(columns[i])][:4])})" for i in options]
        raise InputError(f"{' or '.join(shown)} could be the {holding}: give --columns WORD,TAG")
    return options[0]


def is_id(column: Sequence[str]) -> bool:
    return all(cell in ("", "-", "_") or re.search(r"\d", cell) for cell in set(column))


def tag_column(columns: Columns) -> int:
    """The column with about the most tags, but for one of noun phrases or of nothing but O."""
    counts = [Counter(column) for column in columns]
    tags = [sum(n for cell, n in count.items() if TAG.fullmatch(cell)) for count in counts]
    options = [i for i, n in enumerate(tags) if n > max(tags) / 2]
    if not options and "0" in counts[-1]:
        options = [len(columns) - 1]  # tags as numbers
    if not options or len(columns) == 1:
        raise InputError(f"no column of tags such as O or B-PER stands beside the words; {FORMATS}")
    names = [i for i in options if len(counts[i]) > 1 and not {"B-NP", "I-NP"} & set(counts[i])]
    has_choice = names and sum(not is_id(column) for column in columns) > 2  # one holds the words
    return the_column(names if has_choice else options[-1:], columns, "tags")


def word_column(columns: Columns, tag: int, header: Sequence[str]) -> int:
    """The one headed so, or the first that is no ID. Lemmas and parts of speech would vary less."""
    others = [i for i in range(len(columns)) if i != tag]
    wordy = [i for i in others if not is_id(columns[i])]
    wordy = wordy or [i for i in others if any(map(str.isalpha, "".join(columns[i])))]  # as "M8"
    if not wordy:
        raise InputError("no column holds words; if they are all numbers, give --columns WORD,TAG")
    named = [i for i in wordy if i < len(header) and WORD_HEADING.fullmatch(header[i])]
    richer = [i for i in wordy if len(set(columns[i])) > len(set(columns[wordy[0]]))]
    return the_column(named or [wordy[0], *richer], columns, "words")


def sentence_starts(column: Sequence[str]) -> list[int]:
    """The rows at which a sentence number changes, or a word number starts again."""
    ids = list(column)
    for i in range(1, len(ids)):
        ids[i] = ids[i] or ids[i - 1]  # a spreadsheet may give a number only once
    changes = [i for i in range(1, len(ids)) if ids[i] != ids[i - 1]]
    counts_words = len(changes) > 0.7 * (len(ids) - 1)
    return [i for i, cell in enumerate(ids) if cell == ids[0]] if counts_words else changes


def read_table(lines: Sequence[str], config: Config) -> Iterator[Tagged]:
    blocks = table_rows(lines)
    rows = {number: cells for block in blocks for number, cells in block.items()}
    if not rows:
        return
    width = max(Counter(map(len, rows.values())).items(), key=lambda item: item[::-1])[0]
    ragged = {number: cells for number, cells in rows.items() if len(cells) != width}
    if len(ragged) > len(rows) / 2 and len({*map(len, ragged.values())}) > 2:
        raise InputError(f"its rows have no fixed number of columns; {FORMATS}")
    rows |= {number: (cells + [""] * width)[:width] for number, cells in ragged.items()}
    given = [n - 1 if n > 0 else width + n for n in map(int, re.findall(r"-?\d+", config.columns))]
    if given and len(set(given) & set(range(width))) != 2:
        raise InputError(f"--columns must name two of its {width} column(s)")
    tag = given[1] if given else tag_column(list(zip(*rows.values(), strict=True)))

    # A header names the tag column, above the first tag. What stands above it is a title.
    leading = takewhile(lambda number: not TAG.fullmatch(rows[number][tag]), rows)
    top = next((n for n in leading if TAG_HEADING.fullmatch(rows[n][tag])), 0)
    header = rows.get(top, [])
    numbers = [number for number in rows if number > top and rows[number] != header]
    for number in numbers:
        cells = ragged.get(number, rows[number])
        if not rows[number][tag] or (len(cells) < width and "\t" not in lines[number - 1]):
            raise BadLine(number, "a tag is missing")
        if any(cells[width:]):
            raise BadLine(number, "too many columns: a word with spaces needs tabs, or CSV quotes")
    if not (columns := list(zip(*(rows[number] for number in numbers), strict=True))):
        return
    word = given[0] if given else word_column(columns, tag, header)

    starts = {bisect_left(numbers, min(block)) for block in blocks} - {len(numbers)}
    ids = [i for i, name in enumerate(header) if SENTENCE_HEADING.fullmatch(name)]
    if not ids and len(starts) == 1:
        ids = [i for i in range(word) if i != tag and is_id(columns[i])]
    if ids:
        starts = {0}.union(*(sentence_starts(columns[i]) for i in ids))
    for start, stop in pairwise([*sorted(starts), len(numbers)]):
        yield numbers[start:stop], columns[word][start:stop], columns[tag][start:stop]


def tagged_records(sentences: Sequence[Tagged], config: Config) -> Iterator[Record]:
    """Turn tags into entities, once each distinct tag is known to have a single reading."""
    names = {str(i): name.strip() for i, name in enumerate(config.tag_names.split(",")) if name}
    first_use: dict[str, int] = {}
    for lines, _, tags in sentences:
        for line, tag in zip(lines, tags, strict=True):
            first_use.setdefault(names.get(tag, tag), line)
    prefixed = any(parse_tag(tag)[0] not in ("", "O") for tag in first_use)
    for tag, line in first_use.items():
        prefix, label = parse_tag(tag)
        if tag == "0" and not all(map(str.isdecimal, first_use)):
            raise BadLine(line, "the digit 0 stands in place of the letter O")
        if re.fullmatch(r"-?\d+", tag):
            raise BadLine(line, f"the tags are numbers, and {tag} needs a name from --tag-names")
        if re.search(r" (O|[BI]-.+)( |$)", tag):
            raise BadLine(line, f"several tags share a cell; {FORMATS}")
        if not label or (prefixed and not prefix) or re.fullmatch(r".+-[BI]", tag):
            raise BadLine(line, f"cannot read {tag!r} as a tag like B-PER, or a heading like tag")
    for lines, words, tags in sentences:
        yield Record(list(words), tags_to_entities(names.get(tag, tag) for tag in tags), lines)


def offset_spans(item: dict[str, Any], line: int) -> list[tuple[int, int, str]]:
    """A text's entities as (start, end, type), from doccano's, Prodigy's or our own JSON."""
    text, spans = item["text"], []
    given = [item[k] for k in ("entities", "spans", "label", "labels") if type(item.get(k)) is list]
    if not given and "answer" not in item:  # Prodigy leaves out an empty list
        raise BadLine(line, 'a text needs a list of "entities", "spans", "label" or "labels"')
    for entity in next(filter(None, given), []):
        match entity:
            case (
                [int(start), int(end), str(label)]
                | {"start": int(start), "end": int(end), "label": str(label)}
                | {"start_offset": int(start), "end_offset": int(end), "label": str(label)}
            ) if label.strip().upper() not in ("", NO_ENTITY):
                spans.append((start, end, label.strip()))
            case _:
                raise BadLine(line, f"an entity needs a start, an end and a type: {entity!r:.80}")
        if not 0 <= start < end <= len(text) or not WORD.search(mention := text[start:end]):
            raise BadLine(line, f"the offsets {start} to {end} are outside the text, or empty")
        if type(entity) is dict and entity.get("text", mention) != mention:
            raise BadLine(line, f"{start} to {end} is {mention!r}, not {entity['text']!r}")
    for one, other in pairwise(sorted(spans)):
        if other[0] < one[1]:
            raise BadLine(line, f"two entities overlap: {one} and {other}")
    return sorted(spans)


def count_misfits(text: str, spans: list[tuple[int, int, str]], line: int) -> int:
    """How many entities do not start and end with a word. JavaScript's offsets are refused."""
    starts, ends = ({word.span()[side] for word in WORD.finditer(text)} for side in (0, 1))
    misfits = [(start, end) for start, end, _ in spans if start not in starts or end not in ends]
    if not misfits:
        return 0
    in_utf16 = [0, *accumulate(1 + (character > "\uffff") for character in text)]
    starts, ends = ({in_utf16[i] for i in side} for side in (starts, ends))
    if any(start in starts and end in ends for start, end in misfits):
        raise BadLine(line, "the offsets count UTF-16 units; they must count an emoji as one")
    return len(misfits)


def offset_records(text: str, spans: list[tuple[int, int, str]], line: int) -> Iterator[Record]:
    """A text's passages, in the words that `predict` would see. None ends within an entity."""
    within = {i for start, end, _ in spans for i in range(start + 1, end)}
    starts = [start for start, _ in passages(text) if start not in within]
    for done, stop in pairwise([0, *starts[1:], len(text)]):
        words, entities = list[str](), []
        for start, end, label in spans[bisect_left(spans, (done,)) : bisect_left(spans, (stop,))]:
            words += split_text(text, done, start)
            name, done = split_text(text, start, end), end
            entities.append(Entity(len(words), len(words) + len(name) - 1, label))
            words += name
        if words := words + split_text(text, done, stop):
            yield Record(words, entities, [line] * len(words))


def read_json_lines(lines: Sequence[str], config: Config) -> list[Record]:
    tagged, records, ragged = list[Tagged](), list[Record](), []
    for line, content in ((n, content) for n, content in enumerate(lines, 1) if content.strip()):
        try:
            item = json.loads(content)
            words, text = item.get("tokens", item.get("words")), item.get("text")
        except (ValueError, AttributeError, RecursionError):
            raise BadLine(line, f"this JSON is not one whole object on a line; {FORMATS}") from None
        tags = item.get("ner_tags", item.get("tags", item.get("labels")))
        if item.get("answer", "accept") != "accept":
            note(f"Line {line} is left out, as its answer is not 'accept'.")
        elif type(words) is type(tags) is list and {*map(type, words + tags)} <= {str, int}:
            if len(words) != len(tags):
                raise BadLine(line, f"there are {len(words)} words and {len(tags)} tags")
            if words:
                tagged.append(([line] * len(words), [*map(str, words)], [*map(str, tags)]))
        elif type(text) is str:
            records += offset_records(text, spans := offset_spans(item, line), line)
            ragged += [line] * count_misfits(text, spans, line)
        else:
            raise BadLine(line, 'expected "tokens" with "ner_tags", or "text" with "entities"')
    if ragged:
        advice = "Spaces are trimmed, but `predict` finds whole words only"
        note(f"{len(ragged)} entities do not fit their words, first on line {ragged[0]}. {advice}.")
    return sorted([*tagged_records(tagged, config), *records], key=lambda record: record.lines[0])


def check_types(records: Sequence[Record]) -> None:
    """Refuse two spellings of what may be one type, such as PER and per."""
    spellings = {"o": NO_ENTITY}
    for label, line in {e.label: r.lines[e.first] for r in records for e in r.entities}.items():
        plain = unicodedata.normalize("NFKC", label).lower().strip(".,;\u200b ")
        if (other := spellings.setdefault(plain, label)) != label:
            raise BadLine(line, f"the type {label!r} is ambiguous beside {other!r}")


def read_sentences(path: Path, config: Config) -> list[Record]:
    lines = list(read_lines(path, config.encoding))
    try:
        if re.match(r'\s*([\[{]\s*)+"[^"\t]+"\s*[:,\]]', " ".join(lines[:20])[:999]):
            records = read_json_lines(lines, config)
        else:
            records = list(tagged_records(list(read_table(lines, config)), config))
        check_types(records)
    except BadLine as error:
        raise InputError("{}, line {}: {}".format(path, *error.args)) from None
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    if not records:
        raise InputError(f"{path} holds no sentence")
    return records


def write_conll(
    path: Path, sentences: Sequence[Sentence], found: Found, encoding: str = "utf-8"
) -> None:
    lines = []
    for sentence, entities in zip(sentences, found, strict=True):
        tags = [NO_ENTITY] * len(sentence.words)
        for first, last, label, _ in entities:
            tags[first : last + 1] = [f"B-{label}"] + [f"I-{label}"] * (last - first)
        lines += [f"{word}\t{tag}\n" for word, tag in zip(sentence.words, tags, strict=True)]
        lines.append("\n")
    with replacing(path) as draft:
        draft.write_text("".join(lines), encoding=encoding)


# ==================================================================================================
# 14. Corpora
#
# Finding and fetching a corpus's splits, scoring one, and dealing out new ones.
# ==================================================================================================

Corpus = dict[str, list[Record]]
SPLIT_NAMES = {
    "train": {"train", "training"},
    "dev": {"dev", "devel", "development", "val", "valid", "validation", "testa"},
    "test": {"test", "testing", "testb"},
}


def find_split(folder: Path, split: str) -> Path | None:
    """The file with one of the split's usual names, as in `valid.tsv` or `eng.testa`."""
    names = SPLIT_NAMES[split]
    files = [p for p in sorted(folder.iterdir()) if p.is_file() and not p.name.startswith(".")]
    matches = [p for p in files if p.stem.lower() in names]
    matches = matches or [p for p in files if names & set(re.split("[^a-z]+", p.name.lower()))]
    if len(matches) > 1:
        listed = ", ".join(p.name for p in matches)
        raise InputError(f"{folder} has several {split} files: {listed}")
    return matches[0] if matches else None


def download_missing(folder: Path, splits: Iterable[str]) -> None:
    """Fetch the splits that the folder lacks, from the addresses in its `sources.json`."""
    with blaming(f"cannot read {folder / 'sources.json'}"):
        sources = json.loads((folder / "sources.json").read_text(encoding="utf-8"))["splits"]
        wanted = [(s, sources[s]["url"], sources[s]["sha256"]) for s in splits if s in sources]
    failures = []
    for split, url, sha256 in [source for source in wanted if not find_split(folder, source[0])]:
        path = folder / f"{split}.conll"
        note(f"Downloading {path}")
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                content = response.read()
            if hashlib.sha256(content).hexdigest() != sha256:
                raise OSError("its SHA-256 is not the one expected")
        except (OSError, HTTPException) as error:
            failures.append(f"\n  save {url}\n    as {path} ({error})")
        else:
            with replacing(path) as draft:
                draft.write_bytes(content)
    if failures:
        raise InputError("the download failed; to do it by hand:" + "".join(failures))


def read_corpus(config: Config, need: str = "") -> Corpus:
    """A folder's splits by name. A lone file is the split that we `need`, or goes by its name."""
    path = Path(config.data)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    files = {need or path.stem: path}
    if path.is_dir():
        if (path / "sources.json").exists():
            download_missing(path, ["test"] if need == "test" else SPLIT_NAMES)
        files = {split: file for split in SPLIT_NAMES if (file := find_split(path, split))}
    if not files or (need and need not in files):
        raise InputError(f"{path} has no file with a name such as {need or 'train'}.conll")
    if len(set(files.values())) < len(files):
        raise InputError(f"{path} has a file whose name fits two splits: rename it")
    corpus = {split: read_sentences(file, config) for split, file in files.items()}
    main = need or next(iter(files))
    if not mentions_of(corpus[main]):
        raise InputError(f"{files[main]} holds no entity")
    return corpus


def types_of(sentences: Iterable[Sentence]) -> Counter[str]:
    return Counter(entity.label for sentence in sentences for entity in sentence.entities)


def note_unknown_types(sentences: Iterable[Sentence], known: Iterable[str], split: str) -> None:
    if unknown := sorted(types_of(sentences).keys() - set(known)):
        note(f"Types in {split} but not in training count as missed: {', '.join(unknown)}")


def evaluate(
    sentences: Sequence[Sentence], found: Found, training: Sequence[Sentence] = ()
) -> dict[str, Any]:
    """Scores overall and per type and, given the training data, recall on seen and unseen names."""
    gold = [s.entities for s in sentences]
    scores: dict[str, Any] = f1_score(gold, found) | {"types": {}}
    for label in sorted({e.label for entities in chain(gold, found) for e in entities}):
        sides = ([[e for e in each if e.label == label] for each in side] for side in (gold, found))
        scores["types"][label] = f1_score(*sides)
    known = mentions_of(training)
    for name, seen in [("seen", True), ("unseen", False)] if training else []:
        part = [[e for e in s.entities if (s.mention(e) in known) == seen] for s in sentences]
        score = f1_score(part, found)
        recall = score["recall"] if score["entities"] else None
        scores[name] = {"recall": recall, "entities": score["entities"]}
    return scores


def search_splits(corpus: Corpus, target: float, seed: int) -> Corpus:
    """Swap sentences between splits at random, and keep the swaps that near an OOE rate (§4.7).

    Only sentences with equally many entities swap, so each split keeps its entity count too.
    """
    rng, sentences = random.Random(seed), list(chain(*corpus.values()))
    homes = [split for split in corpus for _ in corpus[split]]
    mentions = [mentions_of([sentence]) for sentence in sentences]
    uses = Counter((home, m) for home, held in zip(homes, mentions, strict=True) for m in held)
    held_out = [split for split in corpus if split != "train"]

    def census(some: Iterable[tuple[str, ...]]) -> Counter[tuple[str, bool]]:
        """How many of these mentions each held-out split has: seen in train, and not."""
        return Counter((s, uses["train", m] > 0) for m in some for s in held_out if uses[s, m])

    def gap(n: Counter[tuple[str, bool]]) -> float:
        return sum(abs(n[s, False] / max(n[s, False] + n[s, True], 1) - target) for s in held_out)

    def swap(i: int, j: int) -> None:
        for moving, to in (i, homes[j]), (j, homes[i]):
            uses.subtract((homes[moving], m) for m in mentions[moving])
            uses.update((to, m) for m in mentions[moving])
            homes[moving] = to

    alike, totals = defaultdict(list), census(mentions_of(sentences))
    for i, sentence in enumerate(sentences):
        alike[len(sentence.entities)].append(i)
    movable = [i for i, held in enumerate(mentions) if held]
    for i in rng.choices(movable, k=min(200 * len(movable), 400_000)):
        j = rng.choice(alike[len(sentences[i].entities)])
        if homes[i] != homes[j] and gap(totals) >= 0.002:
            rest = totals - census(touched := mentions[i] | mentions[j])
            swap(i, j)
            if gap(after := rest + census(touched)) <= gap(totals):
                totals = after
            else:
                swap(i, j)
    return {s: [x for x, home in zip(sentences, homes, strict=True) if home == s] for s in corpus}


def repartition(corpus: Corpus, rate: float, seed: int) -> Corpus:
    """The same sentences in splits of the same sizes, with test's OOE rate within 2 points."""
    if not 0 <= rate <= 1:
        raise InputError("--ooe-rate is a fraction from 0 to 1")
    if "test" not in corpus:
        pool = list(chain(*corpus.values()))
        random.Random(seed).shuffle(pool)
        if not (n := round(len(pool) / 10)):
            raise InputError("too few sentences to split 80/10/10")
        corpus = {"train": pool[2 * n :], "dev": pool[:n], "test": pool[n : 2 * n]}
    corpus = search_splits(corpus, rate, seed)
    if abs((reached := ooe_rate(corpus["test"], corpus["train"])) - rate) > 0.02:
        raise InputError(f"found no split at {rate}; the nearest was {reached:.2f}")
    return corpus


# ==================================================================================================
# 15. A training job
#
# What surrounds Part I's loop: checks before any slow step, a folder that is never overwritten,
# checkpoints that survive a kill, and several processes under torchrun.
# ==================================================================================================

RUNS = Path("runs")
RESUME = "resume.pt"  # a folder holds this until its run has finished
ENOUGH_ENTITIES = 100  # with fewer in dev, luck moves F1 more than an epoch does
INHERITED = ["method", "length_size", "hidden_size", "resplit", "link_subwords", "natural_spacing"]


def training_corpus(config: Config) -> Corpus:
    """The splits to train on. Without a dev file, a seeded tenth of train takes its place."""
    if not config.data:
        raise InputError("give --data, an annotated file or a folder of them, or --resume")
    corpus = read_corpus(config, need="train")
    if "dev" not in corpus:
        if len(corpus["train"]) == 1:
            raise InputError(f"{config.data} has no sentence breaks: put a blank line after each")
        sentences = random.Random(config.seed).sample(corpus["train"], len(corpus["train"]))
        sentences.sort(key=lambda sentence: not sentence.entities)  # so that both parts get some
        corpus["dev"] = sentences[1::10]
        del sentences[1::10]
        corpus["train"] = sentences
        note(f"No dev file: holding out {len(corpus['dev'])} training sentences in its place.")
    if not mentions_of(corpus["dev"]):
        raise InputError(f"{config.data}: too few entities to have some in both train and dev")
    for split in corpus:
        note_unknown_types(corpus[split], types_of(corpus["train"]), split)
    if unknown := sorted(parse_type_names(config.type_names).keys() - labels_of(corpus["train"])):
        raise InputError(f"--type-names: the training data has no type {', '.join(unknown)}")
    return corpus


def read_templates(config: Config) -> list[Template]:
    path, templates = Path(config.templates), []
    for number, line in enumerate(read_lines(path, config.encoding), 1):
        entity, _, no_entity = line.strip().partition("\t")
        if entity.count("[SPAN]") == no_entity.count("[SPAN]") == 1 and "[TYPE]" in entity:
            templates.append((entity, no_entity))
        elif entity:
            example = "<tab>".join(TEMPLATES[0])
            raise InputError(f"{path}, line {number}: expected a pair such as {example}")
    if not templates:
        raise InputError(f"{path} holds no template")
    return templates


def model_from_saved(config: Config, sentences: Sequence[Sentence]) -> FastSpanModel:
    """A model for these sentences that starts with all that a saved one knows of their types."""
    saved, labels = Tagger.load(config.encoder, "cpu", "fp32"), labels_of(sentences)
    old, kept = saved.model, {name: getattr(saved.config, name) for name in INHERITED}
    for name, value in kept.items():
        if getattr(config, name) not in (value, getattr(Config, name)):
            raise InputError(f"its {flag(name)} is {value}, and cannot change")
    width = fitted_width(split_sentence(sentence, saved.config) for sentence in sentences)
    kept["max_width"] = config.max_width or max(width, saved.config.max_width)
    config = replace(config, window=min(config.window, saved.config.window), **kept)
    model = FastSpanModel(old.encoder, TextReader(old.reader.tokenizer, labels, config))
    model.hidden = old.hidden
    lengths = torch.arange(config.max_width).clamp(max=saved.config.max_width - 1)
    model.length.weight.data = old.length.weight.data[lengths]
    for old_row, label in enumerate(saved.labels):
        if label in labels:
            model.output.weight.data[labels.index(label)] = old.output.weight.data[old_row]
            model.output.bias.data[labels.index(label)] = old.output.bias.data[old_row]
        else:
            note(f"The new data has no {label}, so the new model will not find any.")
    return model.eval()


def new_model(config: Config, sentences: Sequence[Sentence]) -> FastSpanModel:
    """An untrained model on its device, with the labels and the width that the sentences need."""
    torch.manual_seed(config.seed)
    device = choose_device(config.device)
    with blaming(f"cannot use the encoder {config.encoder}"):
        if Path(config.encoder, MANIFEST).is_file():
            model = model_from_saved(config, sentences)
        else:
            width = config.max_width or fitted_width(split_sentence(s, config) for s in sentences)
            config = replace(config, max_width=width)
            model = build_model(config.encoder, labels_of(sentences), config, pretrained=True)
        precision = fastest_float(device) if config.precision == "auto" else config.precision
        model.to(device).autocast = precision == "bf16"
        likely_spans(model, [["Milan"]], None)  # an encoder that cannot run fails now
    note(f"Training {config.encoder} on {device} in {precision}.")
    return model


def training_examples(sentences: Sequence[Sentence], reader: TextReader) -> list[Sentence]:
    """The sentences in the model's words and windows. Says if some entities are out of reach."""
    config = reader.settings
    sentences = [split_sentence(sentence, config) for sentence in sentences]
    mentions = [s.mention(entity) for s in sentences for entity in s.entities]
    if too_long := sum(not reader.can_find(mention) for mention in mentions):
        problem = f"{too_long} of {len(mentions)} training entities are too long to be learnt"
        problem += f" with --max-width {config.max_width} and --window {config.window}"
        if too_long == len(mentions):
            raise InputError(problem)
        note(f"{problem}.")
    return reader.cut(sentences)


def claim_folder(config: Config) -> Path:
    if config.out:
        make_empty_folder(Path(config.out))  # again: another run may have taken it meanwhile
        return Path(config.out)
    for number in count(1):
        folder = RUNS / f"{Path(config.data).resolve().stem}-{number}"
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def resumed(config: Config) -> tuple[Config, dict[str, Any]]:
    """An interrupted run's own settings, and the state that it last saved, after an epoch."""
    folder = Path(config.resume)
    if config != Config(resume=config.resume):
        raise InputError("--resume goes on with the run's own settings, and takes no others")
    if not (folder / RESUME).is_file():
        raise InputError(f"{folder} holds no unfinished run: it has no {RESUME}")
    with blaming(f"cannot resume from {folder / RESUME}"):
        state = torch.load(folder / RESUME, map_location="cpu", weights_only=True)
        if "paths" not in state:
            raise InputError("an earlier splusner began this run, and must finish it")
        return Config(**state["settings"] | state["paths"] | {"out": folder}), state


@contextmanager
def all_processes(model: SpanModel) -> Iterator[None]:
    """Under torchrun, each process takes a share of a batch, and their gradients are summed."""
    device, distributed = model.output.weight.device, torch.distributed
    if process_rank()[1] == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for weight in model.parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda w: distributed.all_reduce(w.grad))
    try:
        yield
    finally:
        distributed.destroy_process_group()


def our_batches(
    examples: Sequence[Sentence], reader: TextReader, epoch: int
) -> tuple[Iterable[list[Sentence]], random.Random]:
    """This process's share of each batch. An epoch has its own seed, so a run can be resumed."""
    rank, processes = process_rank()
    rng = random.Random(f"{reader.settings.seed} {epoch}")
    batches = epoch_batches(examples, reader.settings, rng)
    torch.manual_seed(seed := rng.getrandbits(32) + rank)
    # Every process must step, so one with no share repeats a sentence. A disguise may need a cut.
    shares = [reader.cut(batch[rank::processes] or batch[:1]) for batch in batches]
    title, pause = f"Epoch {epoch + 1}/{reader.settings.epochs}", 0.2 if sys.stderr.isatty() else 30
    bar = tqdm(shares, title, leave=False, mininterval=pause, disable=rank > 0, unit="step")
    return bar, random.Random(seed)


def end_epoch(tagger: Tagger, dev: list[Record], history: Any, folder: Path, due: bool) -> None:
    """Score the model on dev. Save it if a large dev shows it best or, with a small one, if due."""
    scores, log = evaluate(dev, tagger.find([sentence.words for sentence in dev])), history[-1]
    log["dev_f1"] = scores["f1"]
    is_best = scores["f1"] >= max(epoch["dev_f1"] for epoch in history)
    if is_best if scores["entities"] >= ENOUGH_ENTITIES else due:
        tagger.save(folder, update=True)
    write_json(folder / "scores.json", {"epochs": history})
    line = f"Epoch {len(history)}: L1 {log['l1']:.3f}"
    if tagger.config.method == "splusner":
        false = draw(tagger.labels[1:], tagger.config.contrast_labels, random.Random(0))
        line += f", L2 {log['l2']:.3f} (chance {math.log(1 + len(false)):.3f})"
    note(f"{line}, dev F1 {100 * scores['f1']:.2f} on {scores['entities']} entities")


def run_epochs(tagger: Tagger, corpus: Corpus, state: dict[str, Any]) -> Path:
    """Train on from `state`, which follows the run and is saved. Only the first process writes."""
    model, reader, writer = tagger.model, tagger.model.reader, process_rank()[0] == 0
    examples = training_examples(corpus["train"], reader)
    steps, history = steps_per_epoch(examples, tagger.config), state["history"]
    config = replace(tagger.config, epochs=tagger.config.epochs or fitted_epochs(steps))
    folder = claim_folder(config) if writer and "settings" not in state else Path(config.out)
    reader.settings, state["settings"] = config, asdict(config)
    optimizer, schedule = make_optimizer(model, steps * config.epochs)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for name in list(state["parts"]):
        parts[name].load_state_dict(state["parts"].pop(name))

    def save_state(parts: dict[str, Any]) -> float:
        """Returns when the next save is due. Short epochs skip some, or they would mostly save."""
        began = time.monotonic()
        with replacing(folder / RESUME) as draft, draft.open("wb") as file:
            torch.save(state | {"parts": {k: part.state_dict() for k, part in parts.items()}}, file)
        return began + 20 * math.floor(time.monotonic() - began)

    next_save = save_state({}) if writer and not history else 0
    try:
        with all_processes(model):
            for epoch in range(len(history), config.epochs):
                batches, rng = our_batches(examples, reader, epoch)
                log = train_epoch(model, batches, optimizer, schedule, rng, tagger.templates)
                history.append(log)
                is_last = len(history) == config.epochs
                if writer:
                    due = is_last or time.monotonic() >= next_save
                    end_epoch(tagger, corpus["dev"], history, folder, due)
                    if due:
                        next_save = save_state({} if is_last else parts)
    except KeyboardInterrupt:
        note(f"To go on: {command_line('train', '--resume', folder)}")
        raise
    return folder


def final_scores(folder: Path, corpus: Corpus, config: Config) -> dict[str, Any]:
    """Allow the saved model int8 if that keeps its dev F1, and test it as it will run."""

    def score(split: str, precision: str) -> dict[str, Any]:
        found = Tagger.load(folder, config.device, precision).find([s.words for s in corpus[split]])
        return evaluate(corpus[split], found, corpus["train"])

    dev = score("dev", "fp32")
    scores = {"dev_f1": dev["f1"], "dev_entities": dev["entities"]}
    if dev["entities"] >= ENOUGH_ENTITIES and (bits := int8_bits(choose_device(config.device))):
        scores["dev_f1_int8"] = score("dev", "int8")["f1"]
        if scores["dev_f1_int8"] >= dev["f1"] - 0.003:
            write_json(folder / MANIFEST, read_manifest(folder) | {"int8_bits": bits})
    if config.test and "test" in corpus:
        scores["test"] = score("test", "auto")
    return scores


def train(config: Config) -> dict[str, Any]:
    """Train and save a model. Returns its folder, each epoch's log, and its dev and test scores."""
    config, state = resumed(config) if config.resume else (config, {})
    corpus, writer = training_corpus(config), process_rank()[0] == 0
    templates = read_templates(config) if config.templates else TEMPLATES
    fingerprint = hashlib.sha256(repr((corpus, templates)).encode()).hexdigest()
    if not state:
        if writer and config.out:
            make_empty_folder(Path(config.out))
        files = {name: getattr(config, name) for name in ("data", "templates", "encoder")}
        paths = {name: os.path.abspath(p) for name, p in files.items() if os.path.exists(p)}
        state = {"fingerprint": fingerprint, "paths": paths, "history": [], "parts": {}}
    if state["fingerprint"] != fingerprint:
        raise InputError("the data or the templates have changed since this run began: start anew")
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers go on undisturbed
        folder = run_epochs(Tagger(new_model(config, corpus["train"]), templates), corpus, state)
        if not writer:
            return {}
        scores = {"epochs": state["history"], **final_scores(folder, corpus, config)}
    write_json(folder / "scores.json", scores)
    (folder / RESUME).unlink()
    return {"model": str(folder), **scores}


# ==================================================================================================
# 16. Rephrasing unseen names for a dependency parser
#
# A second method, from a paper on Chinese parsing; it needs S+NER only to find names. A parser has
# learnt nothing about a name that its treebank lacks. So swap the name for a familiar one of the
# same type, parse, and put the original back. Only names of one word are swapped: a longer one has
# a tree of its own, which a stand-in would not keep.
# ==================================================================================================

ID, FORM, LEMMA, UPOS, XPOS, FEATS, HEAD, DEPREL, DEPS, MISC = range(10)  # CoNLL-U's columns
STRATEGIES = ("none", "frequency", "retrieval", "retrieval-verbs")
ENTITY_TAG = re.compile(r"(?:^|\|)(?:NE|name|ner)=([^|]*)", re.IGNORECASE)


@dataclass
class Tree(Sentence):
    lines: list[list[str]]  # every line's cells, comments included
    rows: list[list[str]]  # those of `lines` that are words


def parse_conllu(lines: Iterable[str], source: object) -> list[Tree]:
    trees = []
    for filled, block in groupby(enumerate(lines, 1), key=lambda item: bool(item[1].strip())):
        if filled:
            numbered = {number: line.split("\t") for number, line in block}
            for number, cells in numbered.items():
                if not cells[ID].startswith("#") and len(cells) != 10:
                    raise InputError(f"{source}, line {number}: expected 10 columns between tabs")
            rows = [cells for cells in numbered.values() if cells[ID].isdecimal()]
            tags = [ENTITY_TAG.search(row[MISC]) for row in rows]
            entities = tags_to_entities(tag[1] if tag else NO_ENTITY for tag in tags)
            trees.append(Tree([row[FORM] for row in rows], entities, [*numbered.values()], rows))
    if not any(tree.rows for tree in trees):
        raise InputError(f"{source} holds no sentence")
    return trees


def format_conllu(sentences: Iterable[Iterable[Sequence[str]]]) -> str:
    return "".join("".join("\t".join(cells) + "\n" for cells in s) + "\n" for s in sentences)


class Treebank:
    """The parser's training data: its words, its names, and the terms that occur with each name."""

    def __init__(self, trees: Sequence[Tree], strategy: str) -> None:
        self.strategy = strategy
        self.vocabulary = {word for tree in trees for word in tree.words}
        spread = Counter(term for tree in trees for term in set(self.terms(tree)))
        self.idf = {term: 1 + math.log(len(trees) / n) for term, n in spread.items()}
        self.names: dict[str, Counter[str]] = defaultdict(Counter)  # by type
        self.analyses: dict[str, Counter[Any]] = defaultdict(Counter)  # a name's lemma and tags
        self.index: dict[Any, Any] = defaultdict(Counter)  # (type, term) -> name -> summed weight
        for tree in trees:
            for entity in (e for e in tree.entities if e.first == e.last):
                name = tree.words[entity.first]
                self.names[entity.label][name] += 1
                self.analyses[name][tuple(tree.rows[entity.first][FORM:HEAD])] += 1
                for term, weight in self.tf_idf(tree).items():
                    self.index[entity.label, term][name] += weight

    def terms(self, tree: Tree) -> list[str]:
        """What sentences are compared by. An untagged word counts if it is a verb in training."""
        if self.strategy == "retrieval-verbs":
            return [row[FORM] for row in tree.rows if row[UPOS] in ("VERB", "_")]
        return tree.words if self.strategy == "retrieval" else []

    def tf_idf(self, tree: Tree) -> dict[str, float]:
        counts = Counter(term for term in self.terms(tree) if term in self.idf)
        weights = {term: n * self.idf[term] for term, n in counts.items()}
        norm = math.hypot(*weights.values())
        return {term: weight / norm for term, weight in weights.items()}

    def unseen(self, tree: Tree) -> list[Entity]:
        return [e for e in tree.entities if not self.vocabulary.issuperset(tree.mention(e))]

    def stand_in(self, tree: Tree, label: str) -> Sequence[str]:
        """The word, lemma and tags of the name whose sentences are, in sum, most like this one.

        Ties go to the commonest name. `frequency` has no terms, so there everything is a tie.
        """
        cosines: dict[str, float] = defaultdict(float)
        for term, weight in self.tf_idf(tree).items():
            for name, other in self.index.get((label, term), {}).items():
                cosines[name] += weight * other
        best = max(self.names[label], key=lambda name: (cosines[name], self.names[label][name]))
        return self.analyses[best].most_common(1)[0][0]

    def rephrase(self, tree: Tree, types: Sequence[str] | None) -> list[list[str]]:
        """The rows that the parser sees: familiar names, and nothing of any gold tree."""
        rows = [row[:HEAD] + ["_"] * 4 for row in tree.rows]
        for first, last, label, _ in self.unseen(tree):
            if first == last:
                if self.strategy != "none" and label in self.names and label in (types or [label]):
                    rows[first][FORM:HEAD] = self.stand_in(tree, label)
                rows[first][UPOS] = "PROPN"  # as in the paper, whether it is swapped or not
        return rows


def run_parser(command: str, sentences: Sequence[list[list[str]]]) -> list[Tree]:
    with blaming(f"the parser ({command}) failed"):
        arguments = command if sys.platform == "win32" else shlex.split(command)
        text = format_conllu(sentences).encode()  # as bytes, or Windows would send CRLF
        done = subprocess.run(arguments, input=text, stdout=subprocess.PIPE)
        if done.returncode:
            raise InputError(f"its exit status was {done.returncode}")
        parsed = parse_conllu(re.split("\r?\n", done.stdout.decode()), "its output")
        for number, (sent, tree) in enumerate(zip_longest(sentences, parsed), 1):
            if not (sent and tree) or [r[:LEMMA] for r in sent] != [r[:LEMMA] for r in tree.rows]:
                raise InputError(f"it returned other tokens in sentence {number}")
            if not all(row[HEAD].isdecimal() and int(row[HEAD]) <= len(sent) for row in tree.rows):
                raise InputError(f"it left a word without a head in sentence {number}")
    return parsed


def parse_rephrased(
    trees: Sequence[Tree], treebank: Treebank, command: str, types: Sequence[str] | None
) -> list[Tree]:
    """The parser's trees, with the original words. It fills only the columns that were blank."""
    given = [row for tree in trees for row in tree.rows]
    blank = [i for i in range(LEMMA, HEAD) if all(row[i] == "_" for row in given)]
    shown = [treebank.rephrase(tree, types) for tree in trees]
    for row in chain(*shown):
        row[:] = ["_" if i in blank else cell for i, cell in enumerate(row)]
    parsed = run_parser(command, shown)
    for original, row in zip(given, (row for tree in parsed for row in tree.rows), strict=True):
        if row[FORM] != original[FORM] and row[LEMMA] != "_":
            row[LEMMA] = original[FORM]  # a name is its own lemma, and a stand-in's would be wrong
        row[:] = [row[i] if i in blank or HEAD <= i < MISC else x for i, x in enumerate(original)]
    return parsed


def attachments(gold: Tree, parsed: Tree, treebank: Treebank) -> Iterator[tuple[str, bool, bool]]:
    """For each word, its groups and two marks: the right head and relation (LAS), the right head.

    As in the CoNLL 2018 shared task, a relation's subtype, after the colon, does not count.
    """
    label_at = {i: e.label for e in treebank.unseen(gold) for i in range(e.first, e.last + 1)}
    for i, (true, row) in enumerate(zip(gold.rows, parsed.rows, strict=True)):
        if true[HEAD] != "_":
            head = true[HEAD] == row[HEAD]
            labelled = head and true[DEPREL].split(":")[0] == row[DEPREL].split(":")[0]
            yield "all words", labelled, head
            if i in label_at:
                yield f"unseen {label_at[i]}", labelled, head


# ==================================================================================================
# 17. Reports
# ==================================================================================================


def attachment_table(gold: Sequence[Tree], parsed: Sequence[Tree], treebank: Treebank) -> str:
    """The rephrasing paper's Table 2."""
    marks = chain.from_iterable(map(partial(attachments, treebank=treebank), gold, parsed))
    rows = []
    for name, group in groupby(sorted(marks), key=lambda mark: mark[0]):
        _, las, uas = zip(*group, strict=True)
        rows.append([name, len(las), sum(las) / len(las), sum(uas) / len(uas)])
    return table(["", "words", "LAS", "UAS"], rows)


def score_table(scores: dict[str, Any]) -> str:
    keys = ["precision", "recall", "f1", "entities"]
    rows = [*scores["types"].items(), ("overall", scores)]
    rows += [(f"{name} mentions", scores[name]) for name in ("seen", "unseen") if name in scores]
    return table(["", *keys], ([name, *map(row.get, keys)] for name, row in rows))


def robustness(
    tagger: Tagger, gold: Sequence[Sentence], threshold: float | None
) -> dict[str, float]:
    """F1 with a typo in every name, with an invented word in every name, and in lower case."""
    scores = {}
    for name, shares in {"typos": (1, 0, 0), "invented": (0, 1, 0), "lower": (0, 0, 1)}.items():
        sentences = disguise(gold, random.Random(0), *shares, spare_rare=False)
        found = tagger.find([sentence.words for sentence in sentences], threshold)
        scores[name] = f1_score([sentence.entities for sentence in gold], found)["f1"]
    return scores


def spell(words: Sequence[str]) -> str:
    return "".join(word if type(word) is Joined else " " + word for word in words).strip()


def mistakes(sentence: Record, found: Sequence[Entity]) -> Iterator[dict[str, Any]]:
    """Each prediction and gold entity that overlap but differ, and each that overlaps nothing."""
    gold_at = {i: e for e in sentence.entities for i in range(e.first, e.last + 1)}
    pairs: list[tuple[Any, Any]] = []
    for guess in found:
        touched = {gold_at[i] for i in range(guess.first, guess.last + 1) if i in gold_at}
        pairs += [(true, guess) for true in sorted(touched)] or [(None, guess)]
    pairs += [(true, None) for true in set(sentence.entities) - {true for true, _ in pairs}]
    for true, guess in sorted(pairs, key=lambda pair: pair[0] or pair[1]):
        kind = "miss" if true else "false hit"
        if true and guess:
            if true[:3] == guess[:3]:
                continue
            kind = "wrong type" if true[:2] == guess[:2] else "wrong boundary"
        first, last, *_ = true or guess
        sides = {"gold": true, "predicted": guess}.items()
        yield {
            "kind": kind,
            "line": sentence.lines[first],
            **{k: e and {"text": spell(sentence.mention(e)), "label": e.label} for k, e in sides},
            "score": guess and guess.score,
            "context": spell(sentence.words[max(first - 8, 0) : last + 9]),
        }


def describe(error: dict[str, Any]) -> str:
    sides = (f"{k} [{e['text']}]({e['label']})" for k in ("gold", "predicted") if (e := error[k]))
    score = f" at {error['score']:.2f}" if error["predicted"] else ""
    heading = f"line {error['line']}, {error['kind']}: {', '.join(sides)}{score}"
    return f"{heading}\n    {error['context']}"


def marked(result: dict[str, Any]) -> str:
    text, parts, done = result["text"], [], 0
    for e in result["entities"]:
        parts += [text[done : e["start"]], f"[{e['text']}]({e['label']} {e['score']:.2f})"]
        done = e["end"]
    return "".join([*parts, text[done:]]).replace("\r\n", "\n")


@torch.inference_mode()
def explain(tagger: Tagger, text: str, threshold: float | None) -> Iterator[str]:
    """One sentence's way through the model, in the paper's order."""
    model, reader, config = tagger.model, tagger.model.reader, tagger.config
    words = split_text(text)
    if len(list(reader.windows(words))) != 1:
        raise InputError(f"explain takes one sentence, of 1 to {config.window - 2} subwords")
    [spans], batch = tagger.candidates([text], threshold), reader.batch([words])
    subwords = ("|".join(reader.tokenizer.convert_ids_to_tokens(reader.subwords(w))) for w in words)
    yield f"Subwords, each encoded as a vector h (Eq. 1): {' '.join(subwords)}"
    sizes = zip(("h_b", "h_e", "z_l", "c"), model.z_sizes, strict=True)
    z = " + ".join(f"{part} {size}" for part, size in sizes if size)
    yield f"{len(batch.b)} spans of up to {config.max_width} words, each with z = {z} (Eq. 2-6)\n"

    h, c = model.encode(batch.rows)
    with_c, without_c = (model.classify(h, x, batch).softmax(dim=1)[:, 1:] for x in (c, 0 * c))
    (scores, best), rows = with_c.max(dim=1), []
    for s in scores.argsort(descending=True)[:5].tolist():
        name, label = spell(words[batch.b[s] : batch.e[s] + 1]), tagger.labels[1 + best[s]]
        rows.append([name, label, f"{scores[s]:.2f}", f"{without_c[s, best[s]]:.2f}"])
    yield table(["Best spans by F(z)", "type", "score", "with c = 0"], rows)

    kept = decode(spans)
    yield f"\nDecoding the {len(spans)} span(s) that score enough:"
    for span in sorted(spans, key=lambda span: -span.score):
        yield f"  {'keep' if span in kept else 'drop'} {text[span.first : span.last + 1]}"

    for first, last, *_ in kept[:1] if config.method == "splusner" else []:
        mention, templates = split_text(text, first, last + 1), tagger.templates
        filled = [fill(t, mention, y, config) for y in tagger.labels for t in templates]
        _, vectors = model.encode([reader.row(statement) for statement in filled])
        [cosines] = similarities(c, vectors, len(templates)).tolist()
        ranked = sorted(zip(cosines, filled[:: len(templates)], strict=True), reverse=True)
        header = [f"In training only (Eq. 7): 1 of {len(templates)} templates", "pooled, to c"]
        yield "\n" + table(header, ([spell(statement), f"{x:+.3f}"] for x, statement in ranked))


def show_stats(corpus: Corpus, as_json: bool) -> None:
    stats: dict[str, dict[str, Any]] = {}
    for split, sentences in corpus.items():
        held_out = "train" in corpus and split != "train"
        stats[split] = {
            "sentences": len(sentences),
            "words": sum(len(sentence.words) for sentence in sentences),
            "entities": types_of(sentences).total(),
            "mentions": len(mentions_of(sentences)),
            "ooe_rate": ooe_rate(sentences, corpus["train"]) if held_out else None,
            "types": dict(sorted(types_of(sentences).items())),
        }
    keys = ["sentences", "words", "entities", "mentions", "ooe_rate"]
    rows = [[key, *(column[key] for column in stats.values())] for key in keys]
    for label in sorted(types_of(chain(*corpus.values()))):
        rows.append([f"  {label}", *(column["types"].get(label, 0) for column in stats.values())])
    say(stats if as_json else table(["", *stats], rows))


# ==================================================================================================
# 18. The command line
#
# Only this section changes the process: its logging, its threads and its garbage collector.
# ==================================================================================================


def reading(args: argparse.Namespace) -> Config:
    return Config(**{key: vars(args)[key] for key in ("data", "encoding", "columns", "tag_names")})


def open_model(args: argparse.Namespace) -> Tagger:
    if not args.model:
        manifests = sorted(RUNS.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime_ns)
        finished = [path.parent for path in manifests if not path.with_name(RESUME).exists()]
        if not finished:
            example = command_line("train", "--data", "data/sample")
            raise InputError(f"{RUNS}/ has no finished model. Give --model, or run: {example}")
        args.model = finished[-1]
        note(f"Using the newest finished model, {args.model}")
    elif Path(args.model, RESUME).exists():
        note(f"{args.model} has not finished training: this is its checkpoint so far.")
    return replace(Tagger.load(args.model, args.device, args.precision), map_batches=map_on_cores)


def run_train(args: argparse.Namespace) -> None:
    """train a model on annotated files"""
    given = {item.name: getattr(args, item.name) for item in fields(Config) if item.name in args}
    if not (result := train(Config(**(PAPER if args.preset else {}) | given))):
        return  # under torchrun, only the first process reports
    if args.json:
        say(result)
    elif "test" in result:
        say(f"Test scores\n{score_table(result['test'])}")
    example = command_line("predict", "--model", result["model"], "Ada Quill flew to Vorlenz.")
    dev = f"dev F1 {100 * result['dev_f1']:.2f} on {result['dev_entities']} entities"
    if result["dev_entities"] < ENOUGH_ENTITIES:
        dev += " (too few to trust, so this is the last epoch)"
    note(f"Saved {result['model']}, with {dev}. Next: {example}")


def read_predictions(path: Path, config: Config, gold: Sequence[Sentence]) -> Found:
    try:
        predicted = read_sentences(path, replace(config, columns=""))
    except InputError:  # --columns may be meant for the gold file, or for this one, or for both
        predicted = read_sentences(path, config)
    for ours, theirs in zip(gold, predicted, strict=False):
        for i, pair in enumerate(zip_longest(theirs.words, ours.words)):
            if pair[0] != pair[1]:
                got, wanted = ("the sentence's end" if w is None else repr(w) for w in pair)
                line = theirs.lines[min(i, len(theirs.lines) - 1)]
                raise InputError(f"{path}, line {line}: {got} where the gold has {wanted}")
    if len(predicted) != len(gold):
        raise InputError(f"{path} has {len(predicted)} sentences, and the gold has {len(gold)}")
    return [sentence.entities for sentence in predicted]


def run_evaluate(args: argparse.Namespace) -> None:
    """score a model, or another system's predictions, on a test file"""
    if args.predictions and (args.model or args.robustness or args.threshold is not None):
        raise InputError("--predictions takes the place of --model, --threshold and --robustness")
    if args.write and (args.write.exists() or not args.write.parent.is_dir()):
        raise InputError(f"--write needs a new file in an existing folder, not {args.write}")
    corpus = read_corpus(reading(args), need="test")
    gold = corpus["test"]
    if args.predictions:
        found = read_predictions(args.predictions, reading(args), gold)
    else:
        tagger = open_model(args)
        note_unknown_types(gold, tagger.labels, "test")
        found = tagger.find([sentence.words for sentence in gold], args.threshold)
    if args.write:
        write_conll(args.write, gold, found, args.encoding)
    scores = evaluate(gold, found, corpus.get("train", ()))
    report = [score_table(scores)]
    if args.robustness:
        scores["robustness"] = {"clean": scores["f1"], **robustness(tagger, gold, args.threshold)}
        report.append(table(["names", "f1"], scores["robustness"].items()))
    if args.errors:
        errors = scores["errors"] = list(chain.from_iterable(map(mistakes, gold, found)))
        kinds = ("miss", "false hit", "wrong type", "wrong boundary")
        scores["error_counts"] = {kind: sum(e["kind"] == kind for e in errors) for kind in kinds}
        report.append(table(["errors", "count"], scores["error_counts"].items()))
        report.insert(0, "\n".join(map(describe, errors)))
    say(scores if args.json else "\n\n".join(filter(None, report)))


def chunks(texts: Iterable[str], most_texts: int) -> Iterator[list[str]]:
    """Enough texts to batch well, and few enough that memory does not grow with a file."""
    chunk, characters = [], 0
    for text in texts:
        chunk.append(text)
        characters += len(text)
        if len(chunk) == most_texts or characters > 200_000:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def read_document(path: Path, encoding: str) -> str:
    with open_text(path, encoding, newline="") as file:  # as stored, so that offsets fit the file
        text = file.read(MAX_CHARACTERS + 1)
    with blaming(str(path)):
        return require_size(text)


def run_predict(args: argparse.Namespace) -> None:
    """find the entities in raw text"""
    if sum(map(bool, (args.texts, args.file, args.document))) != 1:
        raise InputError("give some text, or --file, or --document")
    if len(args.texts) == 1 and os.path.isfile(args.texts[0]):
        note(f"Tagging the name itself. For the file, give --document {shlex.quote(args.texts[0])}")
    texts, paths = args.texts or read_lines(args.file, args.encoding), iter(args.document or ())
    if args.document:
        texts = (read_document(path, args.encoding) for path in args.document)
    typed = str(args.file) == "-" and sys.stdin.isatty()
    tagger = None  # loaded once there is text, so that bad input is refused at once
    for chunk in chunks(texts, 1 if typed else 2048):
        tagger = tagger or open_model(args)
        for result in tagger.predict(chunk, args.threshold, args.pretokenized):
            if args.document:
                result = {"path": str(next(paths)), **result}
                if len(args.document) > 1 and not args.json:
                    say(f"==> {result['path']} <==")
            say(result if args.json else marked(result))
        sys.stdout.flush()


def run_explain(args: argparse.Namespace) -> None:
    """walk one sentence through a model, in the paper's order"""
    say("\n".join(explain(open_model(args), args.text, args.threshold)))


def run_stats(args: argparse.Namespace) -> None:
    """count a corpus's sentences, entities and unseen mentions"""
    show_stats(read_corpus(reading(args)), args.json)


def run_split(args: argparse.Namespace) -> None:
    """re-partition a corpus to a chosen share of unseen test mentions"""
    corpus = read_corpus(reading(args), need="train")
    make_empty_folder(args.out)
    corpus = repartition(corpus, args.ooe_rate, args.seed)
    for split, sentences in corpus.items():
        write_conll(args.out / f"{split}.conll", sentences, [s.entities for s in sentences])
    show_stats(corpus, args.json)


def run_rephrase(args: argparse.Namespace) -> None:
    """parse CoNLL-U with unseen names swapped for familiar ones"""
    given = parse_conllu(read_lines(args.input, args.encoding), args.input)
    training = parse_conllu(read_lines(args.train, args.encoding), args.train)
    tagger = open_model(args) if args.model else None

    def with_names(trees: list[Tree], path: Path, trust_file: bool) -> list[Tree]:
        if tagger and not (trust_file and mentions_of(trees)):
            found = tagger.find([tree.words for tree in trees])
            return [replace(t, entities=list(e)) for t, e in zip(trees, found, strict=True)]
        if not any(ENTITY_TAG.search(row[MISC]) for tree in trees for row in tree.rows):
            raise InputError(f"{path} has no entity tags, such as NE=B-PER, in MISC: give --model")
        return trees

    gold = [tree for tree in given if tree.rows]
    trees = with_names(gold, args.input, trust_file=False)
    treebank = Treebank(with_names(training, args.train, trust_file=True), args.strategy)
    if unknown := sorted(set(args.types or ()) - treebank.names.keys()):
        raise InputError(f"--types: {args.train} has no one-word name of type {', '.join(unknown)}")
    if unknown := sorted(types_of(trees).keys() - treebank.names.keys()):
        note(f"Not swapped, as {args.train} has no one-word name for them: {', '.join(unknown)}")
    parsed = parse_rephrased(trees, treebank, args.parser, args.types)
    if any(row[HEAD] != "_" for tree in gold for row in tree.rows):
        note(attachment_table(gold if mentions_of(gold) else trees, parsed, treebank))
    for tree, result in zip(gold, parsed, strict=True):
        for cells in tree.lines:
            if re.fullmatch(r"\d+\.\d+", cells[ID]):  # an empty node's edges were the old graph's
                cells[DEPS] = "_"
        for row, parsed_row in zip(tree.rows, result.rows, strict=True):
            row[:] = parsed_row  # `rows` and `lines` share their cells
    text = format_conllu(tree.lines for tree in given)
    sys.stdout.write(visible(text) if sys.stdout.isatty() else text)


ABOUT = {item.name: item.metadata["about"] for item in fields(Config)}
GROUPS = {"data": "data", "out": "the run", "encoder": "the model", "epochs": "training"}
GROUPS |= {"contrast_weight": "templates (Eq. 7)", "resplit": "the model's input"}  # by first flag


def add_settings(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `Config`. A flag that is not given is absent from the result."""
    groups = {name: parser.add_argument_group(title) for name, title in GROUPS.items()}
    group = groups["encoder"]
    for item in fields(Config):
        kind = float if item.default is None else type(item.default)
        options: dict[str, Any] = {"type": kind, "choices": item.metadata.get("choices")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        values = [item.default, *([PAPER[item.name]] if item.name in PAPER else [])]
        shown = "; the paper's: ".join("unset" if v in ("", None) else str(v) for v in values)
        about, group = f"{ABOUT[item.name]} (default: {shown})", groups.get(item.name, group)
        group.add_argument(flag(item.name), default=argparse.SUPPRESS, help=about, **options)


# Every other argument, once: its help text and its options for argparse.
SWITCH = {"action": "store_true"}
ARGUMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "texts": ("texts to tag", {"nargs": "*"}),
    "text": ("one sentence", {}),
    "input": ("the CoNLL-U file to parse, or - for standard input", {"type": Path}),
    "--data": ("an annotated file, or a folder of splits", {"required": True}),
    "--file": ("a file with one text a line, or - for standard input", {"type": Path}),
    "--document": ("files to tag, each as one text", {"type": Path, "nargs": "+"}),
    "--encoding": (ABOUT["encoding"], {"default": Config.encoding}),
    "--columns": (ABOUT["columns"], {"default": ""}),
    "--tag-names": (ABOUT["tag_names"], {"default": ""}),
    "--model": ("a model's folder; unset, the newest in runs/ (rephrase: the names in MISC)", {}),
    "--device": (ABOUT["device"], {"default": Config.device}),
    "--precision": ("fp32, bf16, int8, or the fastest that keeps dev F1", {"default": "auto"}),
    "--threshold": ("the least score kept; unset, the model's own", {"type": float}),
    "--pretokenized": ("entities start and end at white space only", SWITCH),
    "--predictions": ("an annotated file to score in place of a model", {"type": Path}),
    "--write": ("a new file for the predictions, as CoNLL", {"type": Path}),
    "--errors": ("list and count the mistakes", SWITCH),
    "--robustness": ("also score with typos, with invented names and in lower case", SWITCH),
    "--preset": ("start from the paper's settings", {"choices": ["paper"]}),
    "--json": ("print JSON, one object a line", SWITCH),
    "--ooe-rate": ("the share of test mentions not in train", {"type": float, "required": True}),
    "--out": ("a new or empty folder for the splits", {"type": Path, "required": True}),
    "--seed": ("the seed of the search", {"type": int, "default": 1}),
    "--train": ("the parser's training data, as CoNLL-U", {"type": Path, "required": True}),
    "--parser": ("a command that reads and writes CoNLL-U", {"required": True}),
    "--strategy": ("how a stand-in is chosen", {"choices": STRATEGIES, "default": "retrieval"}),
    "--types": ("the types to swap; unset, all", {"nargs": "+"}),
}
DATA, MODEL = "--data --encoding --columns --tag-names", "--model --device --precision"
COMMANDS = {
    run_train: "--preset --json",
    run_evaluate: f"{DATA} {MODEL} --threshold --predictions --write --errors --robustness --json",
    run_predict: f"texts --file --document --encoding {MODEL} --threshold --pretokenized --json",
    run_explain: f"text {MODEL} --threshold",
    run_stats: f"{DATA} --json",
    run_split: f"{DATA} --ooe-rate --out --seed --json",
    run_rephrase: f"input --train --parser --strategy --types {MODEL} --encoding",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="S+NER: find names never seen in training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, names in COMMANDS.items():
        name = run.__name__.removeprefix("run_")
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        if run is run_train:
            add_settings(command)
        for name in names.split():
            about, options = ARGUMENTS[name]
            about += f" (default: {options['default']})" if options.get("default") else ""
            command.add_argument(name, help=about, **options)
    return parser


def tune_process() -> None:
    gc.freeze()  # or each collection walks through all that importing torch made
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would list the heads we leave out
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")  # whatever the locale and platform


def main(argv: Sequence[str] | None = None) -> int:
    tune_process()
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has left, as `head` does: let the last flush go nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (InputError, OSError) as error:
        print(visible(f"error: {error}"), file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if type(error) is not MemoryError and not re.search("memory|bad_alloc", str(error)):
            raise
        print("error: out of memory: split the text, or lower --batch-size", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
