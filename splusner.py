"""S+NER: a span-based named entity recogniser for names never seen in training.

The problem. A tagger that has met "Milan" can look it up. Given "Vorlenz is wonderful.", it has
only the sentence to go on. Such a name is *out of entity* (OOE), and taggers often miss it.

The idea (Jiang, Luo, Hu, Ding and Yang, "Mitigating Out-of-Entity Errors in Named Entity
Recognition: A Sentence-Level Strategy"; "Eq." and "§" refer to that paper). Classify every short
run of words, and show the classifier a vector c of the whole sentence. In training, pull c towards
"Milan is a location entity." and away from "Milan is a person entity."

    python splusner.py train --data data/sample
    python splusner.py predict "We flew from Vorlenz to meet Ada Quill."
    python splusner.py explain "Milan is wonderful."

The map. Sections 3 to 8 are the method; a first reader can skim 1 and 2, and stop after 9.

    1. Settings                       7. F1 and the OOE rate
    2. Sentences and entities         8. Training (Eq. 4, 8)
    3. Words, subwords and spans      9. Tagging text; saving and loading
    4. The model (Eq. 1-3, 5, 6)     10. Appendices: A going fast, B running a training job,
    5. Templates (Eq. 7)                 C corpora, D rephrasing
    6. Greedy decoding               11. Command line

Many functions take a `Tagger` (section 9). It bundles a `model` with its `tokenizer`, its `config`,
its `labels` ("no entity" first, then the types) and its `templates`.

Shapes in comments: B sentences, T subwords, W words and S spans, each counted over a whole batch;
E entities, K templates, Y labels; d is the size of the encoder's vectors, d' of a length's.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import hashlib
import io
import json
import math
import os
import platform
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
import unicodedata
import urllib.request
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from http.client import HTTPException
from itertools import accumulate, chain, count, dropwhile, groupby, pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

# transformers takes seconds to import, so only the functions that build an encoder import it.


# ==================================================================================================
# 1. Settings
#
# Each field of `Config` is a flag of `train`. A default is the paper's unless `PAPER` has another
# value, or the paper is silent.
# ==================================================================================================


class InputError(ValueError):
    """A fault in the user's files or settings: reported as one message, without a traceback."""


def setting(default: Any, about: str, **limits: Any) -> Any:
    """A field with its help text, and either its `choices` or its range, from `low` to `high`."""
    return field(default=default, metadata={"about": about, **limits})


@dataclass(frozen=True)
class Config:
    data: str = setting("", "a CoNLL file, or a folder with train, dev and test files")
    encoding: str = setting("utf-8", "the encoding of the files read")
    out: str = setting("", "a new or empty folder for the model; unset, a new one under runs/")
    resume: str = setting("", "the folder of an interrupted run, to go on with its settings")
    test: bool = setting(True, "score the test file at the end; turn this off while tuning")

    encoder: str = setting("FacebookAI/roberta-base", "a Hugging Face encoder's name or folder")
    method: str = setting(
        "splusner",
        "spanner: spans alone; context: with the sentence vector; splusner: with templates too",
        choices=("splusner", "context", "spanner"),
    )
    resplit: bool = setting(True, "split a corpus's words the way that raw text is split")
    window: int = setting(128, "the most subwords that the encoder reads at once", low=32)
    max_width: int = setting(0, "words in the longest span; 0 fits it to the data", low=0, high=64)
    length_size: int = setting(50, "d', the size of the span length embedding", low=1)
    hidden_size: int = setting(256, "the size of the classifier's hidden layer", low=1)
    dropout: float = setting(0.2, "dropout in the classifier", low=0, high=0.9)

    templates: str = setting("", "a file of templates, a pair a line; unset, the ten built in")
    type_names: str = setting("", "words for labels in templates, as in 'GPE=country,FAC=building'")
    contrast_weight: float = setting(0.1, "lambda, the weight of the contrastive loss", low=0)
    temperature: float = setting(0.05, "tau, which divides the cosine similarities", low=1e-4)
    contrast_entities: int = setting(1, "entities drawn for Eq. 7 in a step; 0 takes all", low=0)
    contrast_templates: int = setting(2, "templates drawn and pooled in a step; 0 takes all", low=0)

    epochs: int = setting(0, "passes over the data; 0 makes 3, or more if it is small", low=0)
    batch_size: int = setting(16, "sentences in a step, over all processes", low=1)
    empty_share: float = setting(
        0.35, "the largest share of an epoch for sentences with no entity", low=0, high=1
    )
    lr: float = setting(5e-5, "the encoder's peak learning rate", low=0)
    classifier_lr: float = setting(5e-4, "the classifier's peak learning rate", low=0)
    freeze_embeddings: bool = setting(True, "leave the encoder's subword embeddings as they are")
    tune_threshold: bool = setting(True, "tune the least score on dev; off, the best label wins")
    seed: int = setting(1, "the seed of every random choice", low=0, high=2**32)
    device: str = setting("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one")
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
            if low is not None and not low <= value <= high:
                raise InputError(f"{flag(item.name)} must be from {low} to {high}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# `--preset paper`, or `Config(data=..., **PAPER)`. The paper gives no batch size or epoch count.
PAPER: dict[str, Any] = {
    "encoder": "google-bert/bert-large-cased",
    "resplit": False,
    "max_width": 4,
    "contrast_weight": 0.1,
    "temperature": 1.0,
    "contrast_entities": 0,
    "contrast_templates": 0,
    "epochs": 10,
    "batch_size": 16,
    "empty_share": 1.0,
    "lr": 1e-5,
    "classifier_lr": 5e-5,
    "freeze_embeddings": False,
    "tune_threshold": False,
}


# ==================================================================================================
# 2. Sentences and entities
#
# A CoNLL file has a word and its tag on each line, and a blank line after each sentence. A span
# model has no use for tags, so they become (first word, last word, type) as they are read. The
# types are whatever the training file holds: to add one, tag some examples with it and train.
# ==================================================================================================

NO_ENTITY = "O"


class Entity(NamedTuple):
    first: int
    last: int  # inclusive, as in the paper
    label: str
    score: float = 1.0

    def shifted(self, words: int) -> Entity:
        return Entity(self.first + words, self.last + words, self.label, self.score)


@dataclass
class Sentence:
    words: list[str]
    entities: list[Entity]
    line: int = 0  # where it starts in its file

    def mention(self, entity: Entity) -> tuple[str, ...]:
        return tuple(self.words[entity.first : entity.last + 1])


PREFIXED = re.compile(r"([BIMELSU])(?:[-_](.*))?", re.IGNORECASE)
FILLERS = ("", "-", "_")


@cache
def parse_tag(tag: str) -> tuple[str, str]:
    """A tag's prefix and type. A bare type has no prefix, and a bare prefix the type ENTITY."""
    if tag in FILLERS or tag.upper() == NO_ENTITY:
        return "O", NO_ENTITY
    match = PREFIXED.fullmatch(tag)
    return (match[1].upper(), "ENTITY" if match[2] is None else match[2]) if match else ("", tag)


def tags_to_entities(tags: Iterable[str]) -> list[Entity]:
    """One rule reads every scheme: a word extends the entity before it unless a tag forbids that.

    >>> tags_to_entities(["B-LOC", "O", "O", "O"])  # Milan is wonderful .
    [Entity(first=0, last=0, label='LOC', score=1.0)]
    """
    entities: list[Entity] = []
    open_label = None
    for i, (prefix, label) in enumerate(map(parse_tag, tags)):
        if label == open_label and prefix not in ("B", "S", "U"):
            entities[-1] = entities[-1]._replace(last=i)
        elif prefix != "O":
            entities.append(Entity(i, i, label))
        open_label = None if prefix in ("O", "E", "L", "S", "U") else label
    return entities


def read_conll(path: Path, encoding: str = "utf-8") -> list[Sentence]:
    """The sentences of a file. Appendix C works out which columns hold the words and the tags."""
    return [
        Sentence(words, tags_to_entities(tags), line)
        for line, words, tags in words_and_tags(path, encoding)
    ]


# ==================================================================================================
# 3. Words, subwords and spans
#
# Entities are made of words, and the encoder reads subwords. This section cuts text into words,
# words into subwords and long texts into windows, and lists the spans that might be entities.
# ==================================================================================================


def split_text(text: str) -> list[str]:
    """The words that the model reads. They are small, so that any name is a run of them.

    Encoders such as RoBERTa see spaces. CoNLL files have one around every comma, so each word gets
    one here, unless it is joined to the one before: to the encoder, "@ada" is not "@ ada".

    >>> split_text("Milan's wonderful, @ada! 上海")
    [' Milan', " '", 's', ' wonderful', ' ,', ' @', 'ada', ' !', ' 上', ' 海']
    """
    words = word_pattern().finditer(text)
    return [word[0] if JOINED.match(text, word.start()) else " " + word[0] for word in words]


def is_joined(word: str) -> bool:
    """Whether a word from `split_text` carries on the one before it, as "ada" does in "@ada"."""
    return not word.startswith(" ")


# The two patterns behind `split_text`. A first reader can skip them.
JOINED = re.compile(
    r"""(?<=\w) (?!['’]s\b) [-_'’./&] \w    # at the "-" of IL-2, but not the "'" of Ada's
      | (?<=\w[-_'’./&]) \w                 # at the "2" of IL-2
      | (?<=[@#]) \w                        # at the "ada" of @ada
      | (?<=['’]) s\b                       # at the "s" of a lone 's""",
    re.VERBOSE,
)
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
UNSPACED += "\U00020000-\U0003ffff"  # Thai, Lao, Burmese, Khmer, Japanese and Chinese


@cache
def word_pattern() -> re.Pattern[str]:
    """A word is a URL, a run of letters and digits, or any other character, with its marks."""
    marks = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "M")
    mark = f"[{marks}\u00ad\u200c\u200d\U000e0100-\U000e01ef]"  # joiners and variants count too
    letter = rf"[^\W_{UNSPACED}]"
    return re.compile(rf"https?://[!-~]+|{letter}(?:{letter}|(?![ -~]){mark})*+|\S{mark}*+")


def split_tokens(tokens: Sequence[str], config: Config) -> tuple[list[str], list[int]]:
    """Split a corpus as raw text is split, so that the model always meets words one way.

    A corpus's own words may be larger than ours, so we call them tokens. Token i becomes the words
    from `starts[i]` up to `starts[i + 1]`.

    >>> split_tokens(["Milan", "isn't", "dull"], Config())
    ([' Milan', ' isn', "'", 't', ' dull'], [0, 1, 4, 5])
    """
    words = [split_text(t) if config.resplit and t.strip() else [" " + t] for t in tokens]
    return list(chain.from_iterable(words)), [0, *accumulate(map(len, words))]


Subwords = list[list[int]]  # a sentence, as the subword ids of each of its words
MAX_SUBWORDS = 16  # of one word: more than a name needs, and a bound on what a long URL costs


def to_subwords(tokenizer: Any, sentences: Sequence[Sequence[str]]) -> list[Subwords]:
    """Tokenize each distinct word once, on its own."""
    words = list(dict.fromkeys(chain.from_iterable(sentences)))
    texts = [unicodedata.normalize("NFC", word).encode(errors="replace").decode() for word in words]
    encoded = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    unknown = [tokenizer.unk_token_id]  # an invisible word may give no subword, but needs a vector
    ids = {w: e.ids[:MAX_SUBWORDS] or unknown for w, e in zip(words, encoded, strict=True)}
    return [[ids[word] for word in sentence] for sentence in sentences]


def windows(subwords: Subwords, config: Config) -> Iterator[tuple[int, int]]:
    """Cover a text with word ranges that fit the encoder, and overlap so that no span is lost.

    >>> list(windows([[7]] * 50, Config(window=32, max_width=4)))
    [(0, 30), (26, 50)]
    """
    ends = [0, *accumulate(map(len, subwords))]
    start = stop = 0
    while stop < len(subwords):
        stop = bisect_right(ends, ends[start] + config.window - 2) - 1  # 2 for [CLS] and [SEP]
        yield start, stop
        start = max(stop - config.max_width, start + 1)


def candidate_spans(n_words: Sequence[int], max_width: int) -> Tensor:
    """Every run of up to `max_width` words, as (first, last): the set S of §3.1.2.

    Words are numbered through the batch, and no span crosses from one sentence into the next.

    >>> candidate_spans([3], max_width=2).tolist()  # Milan is wonderful
    [[0, 0], [0, 1], [1, 1], [1, 2], [2, 2]]
    """
    words_left = torch.tensor([left for n in n_words for left in range(n, 0, -1)])  # [W]
    first, extra = (torch.arange(max_width) < words_left[:, None]).nonzero().unbind(1)
    return torch.stack([first, first + extra], dim=1)  # [S, 2]


class Batch(NamedTuple):
    """Sentences laid end to end, without padding, and the indices that find things in them."""

    rows: list[list[int]]  # each sentence's subword ids, from [CLS] to [SEP]
    words: Tensor  # [W, 3] each word's first subword, last subword and sentence
    spans: Tensor  # [S, 2] each candidate's first and last word


def to_rows(tokenizer: Any, sentences: Sequence[Subwords]) -> list[list[int]]:
    opening, closing = tokenizer.cls_token_id, tokenizer.sep_token_id
    return [[opening, *chain.from_iterable(sentence), closing] for sentence in sentences]


def make_batch(tokenizer: Any, sentences: Sequence[Subwords], max_width: int) -> Batch:
    sizes = torch.tensor([len(word) for sentence in sentences for word in sentence])  # [W]
    owner = torch.tensor([i for i, sentence in enumerate(sentences) for _ in sentence])  # [W]
    last = (sizes.cumsum(0) - 1) + (2 * owner + 1)  # sentence i follows i + 1 [CLS] and i [SEP]
    words = torch.stack([last - sizes + 1, last, owner], dim=1)
    spans = candidate_spans([len(sentence) for sentence in sentences], max_width)
    return Batch(to_rows(tokenizer, sentences), words, spans)


# ==================================================================================================
# 4. The model
#
# A span is described by the vectors of its two ends and by its length: that is SpanNER (§3.1).
# The ends of an unseen name say little, so S+NER adds the mean vector of the sentence (§3.2.1).
# A small network turns this description into one score for each type and one for "no entity".
# ==================================================================================================


class SpanModel(nn.Module):
    def __init__(self, encoder: Any, n_labels: int, config: Config) -> None:
        super().__init__()
        d = encoder.config.hidden_size
        self.has_context = config.method != "spanner"
        self.parts = [d, d, config.length_size, d if self.has_context else 0]  # the sizes within z
        self.encoder = encoder
        self.length = nn.Embedding(config.max_width, config.length_size)
        self.hidden = nn.Linear(sum(self.parts), config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(config.hidden_size, n_labels)
        with torch.no_grad():
            self.output.bias[0] = 5.0  # nearly every span is no entity: start out knowing that

    def forward(self, batch: Batch, use_context: bool = True) -> tuple[Tensor, Tensor]:
        """Every span's label scores, [S, Y], and every sentence's vector, [B, d].

        `encode` (Appendix A) runs the encoder and gives one vector a subword, [CLS] and [SEP] too.
        """
        h = encode(self.encoder, batch.rows)  # Eq. 1: h = Encoder(x)                    [T, d]
        c = mean_per_row(h, batch.rows)  # Eq. 5: c = the mean of a sentence's h         [B, d]
        return self.classify(h, c if use_context else torch.zeros_like(c), batch), c

    def classify(self, h: Tensor, c: Tensor, batch: Batch) -> Tensor:
        """F(z) for each span from word b to word e, where

            Eq. 2   z_b = [h_b; h_e]       the boundary: b's first subword and e's last
            Eq. 3   z   = [z_b; z_l]       with a learnt vector for the span's length
            Eq. 6   z   = [z_b; z_l; c]    with the sentence's vector

        Written out, z = cat([h[first[b]], h[last[e]], self.length(e - b), c[owner[b]]], dim=1).
        But the first layer is linear, so W z = W_b h_b + W_e h_e + W_l z_l + W_c c, and we compute
        each term once per word rather than once per span.
        """
        first, last, owner = batch.words.to(h.device, non_blocking=True).unbind(1)  # [W] each
        b, e = batch.spans.to(h.device, non_blocking=True).unbind(1)  # [S] each
        w_b, w_e, w_l, w_c = self.hidden.weight.split(self.parts, dim=1)
        as_start = F.linear(pick(h, first), w_b, self.hidden.bias)  # [W, hidden]
        as_end = F.linear(pick(h, last), w_e)  # [W, hidden]
        by_length = F.linear(self.length.weight, w_l)  # [max_width, hidden]
        if self.has_context:
            as_start = as_start + pick(F.linear(c, w_c), owner)
        hidden = pick(as_start, b) + pick(as_end, e) + pick(by_length, e - b)  # [S, hidden]
        return self.output(self.dropout(F.gelu(hidden)))  # [S, Y]


def pick(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, with a gradient that is summed in one order: one seed, one result."""
    return F.embedding(indices, table)


def mean_per_row(h: Tensor, rows: Sequence[Sequence[int]]) -> Tensor:
    """The mean of each row's vectors, from [T, d] to [B, d].

    >>> mean_per_row(torch.tensor([[1.0], [3.0], [8.0]]), rows=[[7, 7], [7]]).tolist()
    [[2.0], [8.0]]
    """
    starts = to_tensor(accumulate(map(len, rows[:-1]), initial=0), h.device)
    return F.embedding_bag(torch.arange(len(h), device=h.device), h, starts, mode="mean")


def to_tensor(values: Iterable[Any], device: torch.device) -> Tensor:
    """Integers as a tensor, sent to the device without waiting for it."""
    return torch.tensor(list(values)).to(device, non_blocking=True)


# ==================================================================================================
# 5. Templates, pooling and InfoNCE
#
# c helps only if it says what kind of thing the sentence is about. To teach it that, we write a
# gold entity into short statements, one for each label, and encode them like any sentence. c must
# be nearer to the true statement than to the false ones (§3.2.2). Knowing which is true takes the
# gold label, so this is a training loss: prediction uses the c that it shaped, and no template.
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


def fill(template: Template, mention: Sequence[str], label: str, config: Config) -> list[str]:
    """The words of one statement. The mention goes in as it stands, whatever it holds.

    >>> ["".join(fill(TEMPLATES[0], [" Milan"], label, Config())) for label in ("LOC", "O")]
    [' Milan is a location entity .', ' Milan is not an entity .']
    """
    names = TYPE_NAMES | {NO_ENTITY: "none"} | parse_type_names(config.type_names)
    name = names.get(label) or names.get(label.upper()) or re.sub("[-_]", " ", label).lower()
    wording = template[1] if label == NO_ENTITY else template[0]
    before, after = (split_text(s.replace("[TYPE]", name)) for s in wording.split("[SPAN]"))
    return [*before, *mention, *after]


def statements(
    tagger: Tagger, mentions: Sequence[Sequence[str]], templates: Sequence[Template]
) -> list[list[int]]:
    """The encoder's rows for each mention, in each template, with each label: E * K * Y rows."""
    filled = [
        fill(template, mention, label, tagger.config)
        for mention in mentions
        for template in templates
        for label in tagger.labels
    ]
    rows = to_rows(tagger.tokenizer, to_subwords(tagger.tokenizer, filled))
    return [row[: tagger.config.window] for row in rows]


class Contrast(NamedTuple):
    """What Eq. 7 compares in one step: some gold entities, and the statements about them."""

    owners: list[int]  # [E] each entity's sentence
    gold: list[int]  # [E] its label
    rows: list[list[int]]  # [E * K * Y] its statements
    n_entities: int  # in the whole batch


def draw_contrast(tagger: Tagger, sentences: Sequence[Sentence], rng: random.Random) -> Contrast:
    """Draw entities and templates: all of them would cost 14 times the sentences on WNUT-2017."""
    config = tagger.config

    def draw(items: Sequence[Any], budget: int) -> Sequence[Any]:
        return rng.sample(items, budget) if 0 < budget < len(items) else items

    entities = [(i, e) for i, sentence in enumerate(sentences) for e in sentence.entities]
    if config.method != "splusner" or not entities:
        return Contrast([], [], [], len(entities))
    drawn = draw(entities, config.contrast_entities)
    mentions = [sentences[i].mention(e) for i, e in drawn]
    rows = statements(tagger, mentions, draw(tagger.templates, config.contrast_templates))
    gold = [tagger.labels.index(e.label) for _, e in drawn]
    return Contrast([i for i, _ in drawn], gold, rows, len(entities))


def similarities(c: Tensor, statement_vectors: Tensor, n_labels: int) -> Tensor:
    """The cosine of each entity's c, [E, d], to each label's statements, pooled: [E, Y]."""
    by_template = statement_vectors.view(len(c), -1, n_labels, c.shape[1])  # [E, K, Y, d]
    pooled = by_template.mean(dim=1)  # [E, Y, d] the mean keeps the meaning and loses the wording
    return F.cosine_similarity(c[:, None], pooled, dim=-1)


def info_nce(similarity: Tensor, gold: Tensor, temperature: float) -> Tensor:
    """Eq. 7 for each entity: -log( exp(sim(c, T+) / τ) / Σ exp(sim(c, T) / τ) ).

    The sum runs over the true label's pooled templates, T+, and each false label's, T-. That is
    cross-entropy with similarities for scores, so a model that knows nothing gets ln Y:

    >>> info_nce(torch.zeros(1, 7), torch.tensor([3]), temperature=1.0)
    tensor([1.9459])
    """
    return F.cross_entropy(similarity / temperature, gold, reduction="none")


def contrastive_loss(c: Tensor, contrast: Contrast, tagger: Tagger) -> tuple[Tensor, Tensor]:
    """L2 over a batch's entities, and its hits: how often the true statement is the nearest.

    The last rows of `c` are the statements'. The drawn entities' mean stands for every entity.
    """
    if not contrast.rows:
        return c.new_zeros(()), c.new_zeros(())
    anchors = pick(c, to_tensor(contrast.owners, c.device))  # [E, d]
    gold = to_tensor(contrast.gold, c.device)  # [E]
    similarity = similarities(anchors, c[-len(contrast.rows) :], len(tagger.labels))  # [E, Y]
    loss = info_nce(similarity, gold, tagger.config.temperature).mean()
    accuracy = (similarity.argmax(dim=1) == gold).float().mean()
    return loss * contrast.n_entities, accuracy * contrast.n_entities


# ==================================================================================================
# 6. Greedy decoding
#
# Each span is classified alone, so "Milan" and "Milan is" may both claim to be entities. The
# paper settles it greedily (§3.1.3): the surest span wins, and whatever overlaps a winner loses.
# ==================================================================================================


def contests(candidates: Iterable[Entity]) -> Iterator[tuple[Entity, Entity | None]]:
    """Each candidate, surest first, with the span that displaced it, or None if it is kept."""
    holder: dict[int, Entity] = {}  # word -> the kept span that covers it
    for span in sorted(candidates, key=lambda span: (-span.score, span)):
        words = range(span.first, span.last + 1)
        rival = next((holder[word] for word in words if word in holder), None)
        if rival is None:
            holder.update(dict.fromkeys(words, span))
        yield span, rival


def decode(candidates: Iterable[Entity]) -> list[Entity]:
    """The spans that win, in the order of the text.

    >>> decode([Entity(0, 1, "ORG", 0.6), Entity(0, 0, "LOC", 0.9)])  # "Milan is", "Milan"
    [Entity(first=0, last=0, label='LOC', score=0.9)]
    """
    return sorted(span for span, rival in contests(candidates) if rival is None)


# ==================================================================================================
# 7. Entity-level micro-F1 and the OOE rate
#
# An entity is right only if both its ends and its type are. "Micro" means that the entities of
# all types are counted together. Every gold entity counts, even one too long to be a candidate.
# ==================================================================================================

Found = Sequence[Sequence[Entity]]  # for each sentence, its predicted entities


def entity_set(found: Found) -> set[tuple[int, int, int, str]]:
    return {(i, e.first, e.last, e.label) for i, entities in enumerate(found) for e in entities}


def f1_score(gold: set[Any], predicted: set[Any]) -> dict[str, Any]:
    """The share of predictions that are right, of gold that is found, and their harmonic mean.

    >>> f1_score({"Milan", "Ada", "Acme"}, {"Milan"})["f1"]
    0.5
    """
    right = len(gold & predicted)
    return {
        "precision": right / max(len(predicted), 1),
        "recall": right / max(len(gold), 1),
        "f1": 2 * right / max(len(gold) + len(predicted), 1),
        "entities": len(gold),
    }


def evaluate(
    sentences: Sequence[Sentence], found: Found, training: Sequence[Sentence] = ()
) -> dict[str, Any]:
    """Scores overall and per type and, given the training data, recall on seen and unseen names."""
    gold, predicted = entity_set([s.entities for s in sentences]), entity_set(found)
    scores = f1_score(gold, predicted)
    scores["types"] = {
        label: f1_score(*({e for e in side if e[3] == label} for side in (gold, predicted)))
        for label in sorted({e[3] for e in gold | predicted})
    }
    if training:
        known = mentions_of(training)
        seen = entity_set([[e for e in s.entities if s.mention(e) in known] for s in sentences])
        for name, part in ("seen", seen), ("unseen", gold - seen):
            recall = len(part & predicted) / len(part) if part else None
            scores[name] = {"recall": recall, "entities": len(part)}
    return scores


def mentions_of(sentences: Iterable[Sentence]) -> set[tuple[str, ...]]:
    return {s.mention(entity) for s in sentences for entity in s.entities}


def ooe_rate(sentences: Iterable[Sentence], training: Iterable[Sentence]) -> float:
    """The share of distinct mentions that are no mention in training, as in the paper's Table 1."""
    mentions = mentions_of(sentences)
    return len(mentions - mentions_of(training)) / max(len(mentions), 1)


# ==================================================================================================
# 8. Training
#
# One loss teaches the classifier each span's label, and the other shapes c. After each epoch the
# model tags the dev set, which picks both the checkpoint to keep and the least score to accept.
# ==================================================================================================


UNKNOWN = -100  # the label that cross-entropy skips


def gold_labels(sentences: Sequence[Sentence], spans: Tensor, tagger: Tagger) -> Tensor:
    """Each candidate's y, [S]. For "Milan is wonderful" it is LOC at (0, 0) and O elsewhere.

    A corpus that tags "@ada" as O says nothing of "ada", so a span that starts there has no label.
    """
    tables = []
    for sentence in sentences:
        by_start = torch.tensor([UNKNOWN if is_joined(word) else 0 for word in sentence.words])
        table = by_start[:, None].repeat(1, tagger.config.max_width)  # by first word and length
        for first, last, label, _ in sentence.entities:
            table[first : last + 1] = 0  # but within an entity, every other span is surely O
            if last - first < tagger.config.max_width:
                table[first, last - first] = tagger.labels.index(label)
        tables.append(table)
    return torch.cat(tables)[spans[:, 0], spans[:, 1] - spans[:, 0]]


def joint_loss(
    tagger: Tagger, model: nn.Module, sentences: Sequence[Sentence], rng: random.Random
) -> tuple[Tensor, Tensor]:
    """Eq. 8 summed over the sentences, and for the log: L1, L2, L2's hits, and the entity count."""
    config = tagger.config
    subwords = to_subwords(tagger.tokenizer, [s.words for s in sentences])
    batch = make_batch(tagger.tokenizer, subwords, config.max_width)
    y = gold_labels(sentences, batch.spans, tagger).to(tagger.device, non_blocking=True)
    contrast = draw_contrast(tagger, sentences, rng)

    # One pass encodes it all. The statements have no spans, so they only add rows to c.
    scores, c = model(batch._replace(rows=batch.rows + contrast.rows))
    l1 = F.cross_entropy(scores, y, reduction="sum")  # Eq. 4: L1 = Σ CE(F(z), y)
    l2, hits = contrastive_loss(c, contrast, tagger)  # Eq. 7
    loss = l1 + config.contrast_weight * l2  # Eq. 8: L = L1 + λ L2
    return loss, torch.stack([l1, l2, hits, torch.full_like(l1, contrast.n_entities)]).detach()


def epoch_order(examples: Sequence[Sentence], config: Config, rng: random.Random) -> list[Sentence]:
    """The sentences of one epoch, shuffled. Those with no entity teach little, so they are capped.

    Each epoch draws them afresh. That shifts the odds, which a threshold tuned on dev makes up for.
    """
    full, empty = [s for s in examples if s.entities], [s for s in examples if not s.entities]
    if len(empty) > config.empty_share * len(examples):
        empty = rng.sample(empty, round(len(full) * config.empty_share / (1 - config.empty_share)))
    return rng.sample(full + empty, len(full) + len(empty))


def train_epoch(run: Run) -> dict[str, float]:
    """One pass over the data. `Run`, in Appendix B, holds the job's data, model and optimiser."""
    run.model.train()
    for sentences, batch_size in run.batches():  # `epoch_order`, a batch at a time
        loss, log = joint_loss(run.tagger, run.model, sentences, run.rng)
        (loss / batch_size).backward()
        run.optimizer.step()  # it also clips and clears the gradients
        run.record(log)
    return run.epoch_log()


THRESHOLDS = [i / 50 for i in range(1, 50)]


def tune_threshold(dev: Sequence[Sentence], found: Found) -> tuple[float, float]:
    """The threshold on scores, and its F1, from the entities found at the lowest threshold.

    Models are shy of names they have not seen, so a good threshold is often far below 0.5. The F1
    curve is jagged: we take the middle of its best stretch, not its highest point. Filtering after
    decoding is exact, because a span is only ever displaced by a surer one.
    """
    gold = entity_set([s.entities for s in dev])
    curve = [
        f1_score(gold, entity_set([[e for e in each if e.score >= least] for each in found]))["f1"]
        for least in THRESHOLDS
    ]
    # Seven points, with the middle one counted twice. The ends have fewer, and so are avoided.
    stretches = [sum(curve[max(i - 3, 0) : i + 4]) + curve[i] for i in range(len(curve))]
    best = max(range(len(curve)), key=lambda i: (stretches[i], -abs(THRESHOLDS[i] - 0.5)))
    return THRESHOLDS[best], curve[best]


def validate(tagger: Tagger, dev: Sequence[Sentence]) -> float:
    """Set the tagger's threshold on dev, and return its F1 there."""
    words = [s.words for s in dev]
    if not tagger.config.tune_threshold:
        return evaluate(dev, tagger.find(words))["f1"]
    tagger.threshold, f1 = tune_threshold(dev, tagger.find(words, THRESHOLDS[0]))
    return f1


def train(config: Config) -> dict[str, Any]:
    """Train and save a model. Returns its folder, each epoch's log, and its dev and test scores."""
    with Run(config) as run:
        while run.epoch < run.tagger.config.epochs:
            log = train_epoch(run)
            run.end_epoch(log)  # validates, and saves the model if it is the best so far
    return run.finish()


# ==================================================================================================
# 9. Tagging text; saving and loading
#
# Prediction is sections 3, 4 and 6 in a row: words, windows, span scores, decoding. `predict` takes
# raw text, and `find` a corpus's tokens. Both get their scored spans from `candidates`.
# ==================================================================================================

FORMAT = 1
MANIFEST = "splusner.json"
MAX_CHARACTERS = 10_000_000  # in one text; "War and Peace" has about three million


@dataclass
class Tagger:
    model: SpanModel
    tokenizer: Any
    config: Config
    labels: list[str]  # NO_ENTITY, then the types
    templates: list[Template]
    threshold: float | None = None  # None keeps a span if its type beats "no entity", as the paper
    int8_is_safe: bool = False  # whether int8 kept this model's dev F1: see `Run.finish`

    @property
    def device(self) -> torch.device:
        return self.model.output.weight.device

    def predict(
        self, texts: Iterable[str], threshold: float | None = None, pretokenized: bool = False
    ) -> list[dict[str, Any]]:
        """For each text, {"text", "entities"}; `text[start:end]` is an entity's mention."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        for text in texts:
            require_size(text)
        if pretokenized:
            pattern, found = re.compile(r"\S+"), self.find([t.split() for t in texts], threshold)
        else:
            candidates = self.candidates([split_text(text) for text in texts], threshold)
            pattern, found = word_pattern(), [decode(spans) for spans in candidates]
        results = []
        for text, entities in zip(texts, found, strict=True):
            offsets = [word.span() for word in pattern.finditer(text)] if entities else []
            marks = []
            for first, last, label, score in entities:
                start, end = offsets[first][0], offsets[last][1]
                mention = {"start": start, "end": end, "text": text[start:end]}
                marks.append(mention | {"label": label, "score": score})
            results.append({"text": text, "entities": marks})
        return results

    def find(self, sentences: Sequence[Sequence[str]], threshold: float | None = None) -> Found:
        """The entities in sentences that come as tokens. No entity holds part of a token."""
        split = [split_tokens(tokens, self.config) for tokens in sentences]
        candidates = self.candidates([words for words, _ in split], threshold)
        found = []
        for spans, (_, starts) in zip(candidates, split, strict=True):
            token_at = {start: token for token, start in enumerate(starts)} if spans else {}
            whole_tokens = [
                Entity(token_at[first], token_at[last + 1] - 1, label, score)
                for first, last, label, score in spans
                if first in token_at and last + 1 in token_at
            ]
            found.append(decode(whole_tokens))
        return found

    def candidates(
        self, texts: Sequence[Sequence[str]], threshold: float | None, use_context: bool = True
    ) -> list[list[Entity]]:
        """For each text, the spans whose best type is likely enough. They may still overlap."""
        least = self.threshold if threshold is None else threshold
        if least is not None and not 0 <= least <= 1:
            raise InputError("--threshold must be from 0 to 1")
        self.model.eval()

        def tag(group: list[Window]) -> list[tuple[int, Entity]]:
            batch = make_batch(self.tokenizer, [w.subwords for w in group], self.config.max_width)
            return list(place_in_texts(self.likely_spans(batch, least, use_context), group))

        groups = list(window_groups(to_subwords(self.tokenizer, texts), self.config, self.device))
        found: list[list[Entity]] = [[] for _ in texts]
        for text, span in chain.from_iterable(map_on_cores(tag, groups, self.device)):
            found[text].append(span)
        return found

    @torch.no_grad()
    def likely_spans(self, batch: Batch, least: float | None, use_context: bool) -> list[Entity]:
        probabilities = self.model(batch, use_context)[0].softmax(dim=1)  # [S, Y]
        no_entity, types = probabilities[:, 0], probabilities[:, 1:]
        score, best = types.max(dim=1)  # [S] each
        keep = (score >= (no_entity if least is None else least)).nonzero()[:, 0]
        kept = batch.spans[keep.cpu()].tolist(), best[keep].tolist(), score[keep].tolist()
        return [Entity(b, e, self.labels[1 + y], p) for (b, e), y, p in zip(*kept, strict=True)]

    def save(self, folder: str | Path, update: bool = False) -> None:
        """Save to a new or empty folder or, with `update`, over this model's own last checkpoint.

        New weights go beside the old, and one rename switches the manifest to them. So whenever
        the process dies, the folder holds one whole model: the old one or the new.
        """
        if any(isinstance(layer, Int8Linear) for layer in self.model.modules()):
            raise InputError("int8 has dropped the exact weights: load in fp32 or bf16 to save")
        folder = Path(folder)
        if not update:
            make_empty_folder(str(folder))
        stale = [*folder.glob("*weights-*.safetensors*"), *folder.glob(".tmp*")]  # partial ones too
        weights = f"weights-{time.time_ns()}.safetensors"
        with replacing(folder / weights) as partial:
            if not (folder / MANIFEST).exists():
                self.tokenizer.save_pretrained(folder)
                self.model.encoder.config.save_pretrained(folder)
            save_file({k: v.contiguous() for k, v in self.model.state_dict().items()}, partial)
            partial.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read
        manifest = {"format": FORMAT, "weights": weights, "settings": asdict(self.config)}
        manifest |= {name: getattr(self, name) for name in SAVED_FIELDS}
        write_json(folder / MANIFEST, manifest)
        for path in stale:
            path.unlink()

    @classmethod
    def load(cls, folder: str | Path, device: str = "auto", precision: str = "auto") -> Tagger:
        folder, place = Path(folder), choose_device(device)
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} holds no model: it has no {MANIFEST}")
        with blaming(f"cannot open the model in {folder}"):
            manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            if manifest["format"] > FORMAT:
                raise InputError(f"its format, {manifest['format']}, needs a newer splusner")
            config = Config(**manifest["settings"])
            weights = load_file(folder / manifest["weights"])
            encoder, tokenizer = load_encoder(str(folder), pretrained=False)
            model = SpanModel(encoder, len(manifest["labels"]), config)
            model.load_state_dict(weights, assign=True)
            tagger = cls(model, tokenizer, config, **{k: manifest[k] for k in SAVED_FIELDS})
        model.to(place)
        set_precision(tagger, choose_precision(precision, place, tagger.int8_is_safe))
        keep_freed_memory()
        return tagger


SAVED_FIELDS = ("labels", "templates", "threshold", "int8_is_safe")


def require_size(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"a text has over {MAX_CHARACTERS:,} characters: split it into several")
    return text


class Window(NamedTuple):
    text: int
    start: int  # its first word's place in that text
    subwords: Subwords
    share: range  # of the values of first + last: twice a span's middle, to keep to integers


def place_in_texts(spans: list[Entity], group: list[Window]) -> Iterator[tuple[int, Entity]]:
    """Each span's text, and its place there rather than in the batch.

    A span in an overlap is scored twice, and counts from the window that holds more of its context.
    Of windows (0, 30) and (26, 50), the first decides the spans whose middle is before word 27.5.
    """
    offsets = [0, *accumulate(len(window.subwords) for window in group)]
    for span in spans:
        i = bisect_right(offsets, span.first) - 1
        placed = span.shifted(group[i].start - offsets[i])
        if placed.first + placed.last in group[i].share:
            yield group[i].text, placed


def window_groups(
    texts: Sequence[Subwords], config: Config, device: torch.device
) -> Iterator[list[Window]]:
    """All the texts' windows, in batches of like length."""
    found = []
    for text, subwords in enumerate(texts):
        ranges = list(windows(subwords, config))
        middles = [stop + start - 1 for (_, stop), (start, _) in pairwise(ranges)]
        borders = pairwise([0, *middles, 2 * len(subwords)])
        for (start, stop), border in zip(ranges, borders, strict=False):
            found.append(Window(text, start, subwords[start:stop], range(*border)))
    budget = 512 if device.type == "cpu" else 32768  # subwords: fit a CPU's cache, or fill a GPU
    group: list[Window] = []
    sizes = [2 + sum(map(len, window.subwords)) for window in found]
    for size, window in sorted(zip(sizes, found, strict=True), key=lambda pair: pair[0]):
        if group and size * (len(group) + 1) > budget:
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def load_encoder(name: str, pretrained: bool = True) -> tuple[Any, Any]:
    """An encoder and its tokenizer. Unless `pretrained`, the weights are left to be filled in."""
    from transformers import AttentionInterface, AutoConfig, AutoModel, AutoTokenizer, logging
    from transformers.initialization import no_init_weights

    logging.set_verbosity_error()  # it would list the pre-training heads that we leave behind
    logging.disable_progress_bar()
    AttentionInterface.register("packed", packed_attention)
    layout = AutoConfig.from_pretrained(name, trust_remote_code=False)
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    if layout.model_type in FIRST_POSITION:
        options["attn_implementation"] = "packed"
    if pretrained:
        encoder = AutoModel.from_pretrained(name, **options)
    else:
        with no_init_weights():
            encoder = AutoModel.from_config(layout, **options)
    encoder.pooler = None  # BERT's own sentence vector, which S+NER does not use
    tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.unk_token_id):
        raise InputError("it is not a BERT-like encoder")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError("its tokenizer's files are missing")
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.encode_special_tokens = True  # "[SEP]" in a text is plain text
    return encoder, tokenizer


# ==================================================================================================
# 10 A. Going fast
#
# Three ideas, which change results only by rounding: compute no padding, use fewer bits per number,
# and keep each core on its own data. One trick goes further: packed attention has no dropout.
# ==================================================================================================

# The encoders that can read a packed batch, and the number of the first position in each.
FIRST_POSITION = {"bert": 0, "distilbert": 0, "roberta": 2, "xlm-roberta": 2}


def encode(encoder: Any, rows: Sequence[Sequence[int]]) -> Tensor:
    """Eq. 1 for each row of subword ids, with the results laid end to end: [T, d].

    Only attention looks beyond a single subword. So the rows can be packed into one long row, if
    positions restart with each and attention stays within each.
    """
    device, lengths = encoder.device, [len(row) for row in rows]
    if encoder.config.model_type not in FIRST_POSITION:
        return encode_padded(encoder, rows)
    first, total = FIRST_POSITION[encoder.config.model_type], sum(lengths)
    if total > 64 and (spare := -total % 32):  # big products like whole tiles: add a throwaway row
        rows, lengths = [*rows, [0] * spare], [*lengths, spare]
    output = encoder(
        input_ids=to_tensor(chain.from_iterable(rows), device)[None],
        position_ids=to_tensor((p for n in lengths for p in range(first, first + n)), device)[None],
        row_lengths=lengths,
        row_starts=to_tensor(accumulate(lengths, initial=0), device).int(),
    )
    return output.last_hidden_state[0, :total].float()


def encode_padded(encoder: Any, rows: Sequence[Sequence[int]]) -> Tensor:
    """The plain way, which suits any encoder: pad the rows, mask the padding, then drop it."""
    device, longest = encoder.device, max(map(len, rows))
    ids = to_tensor(([*row] + [0] * (longest - len(row)) for row in rows), device)
    mask = to_tensor(([1] * len(row) + [0] * (longest - len(row)) for row in rows), device)
    h = encoder(input_ids=ids, attention_mask=mask).last_hidden_state  # [B, longest, d]
    real = (i * longest + j for i, row in enumerate(rows) for j in range(len(row)))
    return pick(h.flatten(0, 1), to_tensor(real, device)).float()


def packed_attention(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **packing: Any
) -> tuple[Tensor, None]:
    """Attention within each row of a packed batch, without dropout, so that it can be fused."""
    lengths, starts = packing["row_lengths"], packing["row_starts"]
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # [T, heads, head size] each
    if q.is_cuda and q.dtype == torch.bfloat16 and q.shape[2] % 8 == 0:
        from torch.nn.attention.varlen import varlen_attn

        fused: Any = varlen_attn(q, k, v, starts, starts, max(lengths), max(lengths))
        return fused[None], None
    runs = [(len(list(run)), n) for n, run in groupby(lengths)]  # equal rows go in one call
    sizes = [rows * n for rows, n in runs]
    outputs = []
    for shape, *qkv in zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        queries, keys, values = (x.float().unflatten(0, shape).transpose(1, 2) for x in qkv)
        output = packing.get("attend", F.scaled_dot_product_attention)(queries, keys, values)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None].to(q.dtype), None


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √size) v. On a CPU's short rows, this is faster than the fused kernel."""
    return (q @ k.mT).mul_(q.shape[-1] ** -0.5).softmax(dim=-1) @ v


class Int8Linear(nn.Module):
    """Linear layers that share an input, as one product of 8-bit integers, for tagging on a CPU.

    Inputs and weights are scaled to fill 8 bits, and the scales come back out of the product. A few
    input features are huge in every sentence and would leave no bits for the others, so we shrink
    them and grow their weights to match (SmoothQuant), judging by a `sample` of inputs.

    Inputs that a layer norm has made `steady` take their scale from the sample too, which lets the
    product apply an `activation` as it goes. Other inputs get a scale for each subword. Neither
    kind depends on the batch, so no text affects its neighbours.
    """

    def __init__(
        self, linears: Sequence[Any], sample: Tensor, steady: bool = False, activation: str = "none"
    ) -> None:
        super().__init__()
        self.steady, self.activation = steady, activation
        sample = sample.flatten(0, -2).float()
        size = sample.norm(dim=0) + 1e-6
        self.gain = (size / size.median()).clamp(min=1).rsqrt()
        if steady:
            self.gain *= 127 / (1.2 * (sample * self.gain).abs().max())  # 1.2: room to spare
        weight = torch.cat([linear.weight for linear in linears]).float().div_(self.gain)
        top = 127 if torch.cpu._is_vnni_supported() else 63  # older CPUs overflow on 8 full bits
        scale = largest(weight)[:, 0] / top
        integers = weight.div_(scale[:, None]).round_().to(torch.int8)
        zeros = torch.zeros(len(scale), dtype=torch.long)
        self.weight = torch.ops.onednn.qlinear_prepack(integers, None), scale, zeros
        self.bias = torch.cat([zeros if x.bias is None else x.bias for x in linears]).float()

    def forward(self, x: Tensor, in_place: bool = False) -> Tensor:
        scaled = x.mul_(self.gain) if in_place else x * self.gain
        if self.steady:
            return self.product(scaled.clamp_(-127, 127), self.bias)
        scale = largest(scaled) / 127
        y = self.product(scaled.div_(scale), None)
        return torch.addcmul(self.bias, y, scale, out=y).to(x.dtype)

    def product(self, scaled: Tensor, bias: Tensor | None) -> Tensor:
        """Round to bytes in which 128 stands for zero, and multiply them by the weights."""
        integers = scaled.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        inputs, outputs = (integers, 1.0, 128), (1.0, 0, torch.float32)  # each: a scale and a zero
        after: Any = self.activation, [], "none"  # with no parameters, and no approximation
        return torch.ops.onednn.qlinear_pointwise(*inputs, *self.weight, bias, *outputs, *after)


def largest(x: Tensor) -> Tensor:
    """Each row's largest magnitude, found without a copy of `x`."""
    return torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp_(min=1e-6)


class Int8Layer(nn.Module):
    """A BERT layer in four products rather than six: queries, keys and values share one."""

    def __init__(self, layer: nn.Module, samples: dict[nn.Module, Tensor], heads: int) -> None:
        super().__init__()
        q, k, v, mix, up, down = (m for m in layer.modules() if type(m) is nn.Linear)
        self.norms = [m.float() for m in layer.modules() if type(m) is nn.LayerNorm]
        self.heads = heads
        self.qkv = Int8Linear([q, k, v], samples[q])
        self.mix = Int8Linear([mix], samples[mix])
        self.up = Int8Linear([up], samples[up], steady=True, activation="gelu")
        self.down = Int8Linear([down], samples[down])

    def forward(self, x: Tensor, *masks: None, **packing: Any) -> Tensor:
        x = x.float()  # the embeddings may be bf16, where scaling in place could overshoot a byte
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended, _ = packed_attention(self, q, k, v, None, attend=plain_attention, **packing)
        x = self.norms[0](self.mix(attended.flatten(2), in_place=True).add_(x))
        return self.norms[1](self.down(self.up(x), in_place=True).add_(x))


@torch.no_grad()
def convert_to_int8(tagger: Tagger) -> None:
    """Show the encoder one fixed sentence, to sample each linear layer's inputs."""
    encoder, samples = tagger.model.encoder.eval(), {}
    for layer in encoder.modules():
        if type(layer) is nn.Linear:
            layer.register_forward_pre_hook(lambda layer, x: samples.update({layer: x[0]}))
    words = split_text("Ada Quill said that Milan is wonderful, but the 2 of us never went there.")
    encode(encoder, to_rows(tagger.tokenizer, to_subwords(tagger.tokenizer, [words])))
    layout = encoder.config
    activation = getattr(layout, "hidden_act", getattr(layout, "activation", None))
    if layout.model_type in FIRST_POSITION and activation == "gelu":
        [layers] = (m for m in encoder.modules() if type(m) is nn.ModuleList)
        for i, layer in enumerate(layers):
            layers[i] = Int8Layer(layer, samples, layout.num_attention_heads)
    replace_layers(encoder, nn.Linear, lambda x: Int8Linear([x], samples[x]) if x in samples else x)
    samples.clear()
    for weight in tagger.model.parameters():  # the last ties to the file, whose pages can now go
        weight.data = weight.data.clone()


def map_on_cores(work: Callable[[Any], Any], batches: list[Any], device: torch.device) -> list[Any]:
    """`map`, with whole batches for each core: cores that split one keep waiting for each other."""
    cores = torch.get_num_threads()
    team = math.ceil(cores / 8)  # more than 8 Python threads would queue for the interpreter
    workers = cores // team
    if device.type != "cpu" or not 1 < workers <= len(batches) / 3:
        return list(map(work, batches))
    try:
        with ThreadPoolExecutor(workers, initializer=lambda: torch.set_num_threads(team)) as pool:
            return list(pool.map(work, batches))
    finally:
        torch.set_num_threads(cores)  # the workers also set the default for later threads


class FastDropout(nn.Dropout):
    """Dropout that cuts four 16-bit draws from each random number: a CPU draws them one by one."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or not self.training:
            return super().forward(x)
        bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
        return x * (draws >= round(self.p * 2**16) - 2**15).to(x.dtype) / (1 - self.p)


def replace_layers(model: nn.Module, kind: type, convert: Callable[[Any], nn.Module]) -> None:
    for name in [name for name, layer in model.named_modules() if type(layer) is kind]:
        model.set_submodule(name, convert(model.get_submodule(name)))


def keep_freed_memory() -> None:
    """Have glibc reuse the memory that a batch frees, rather than fault each page in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    with blaming(f"cannot use --device {name}"):
        return torch.zeros(1, device=name).device


def choose_precision(name: str, device: torch.device, int8_is_safe: bool = False) -> str:
    """The fastest format that the hardware really has: an emulated one is slower than fp32."""
    on_x86 = device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    if name not in ("auto", "fp32", "bf16", "int8") or (name == "int8" and not on_x86):
        raise InputError("--precision must be auto, fp32, bf16 or, on an x86 CPU, int8")
    if name != "auto":
        return name
    if device.type != "cpu":
        has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return "bf16" if has_bf16 else "fp32"
    if int8_is_safe and torch.cpu._is_vnni_supported():
        return "int8"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def set_precision(tagger: Tagger, precision: str) -> None:
    """Convert the encoder. The classifier is small, and stays in fp32."""
    floats = choose_precision("auto", tagger.device) if precision == "int8" else precision
    for weight in tagger.model.encoder.parameters():  # not buffers: rotary angles need their bits
        weight.data = weight.data.to(torch.bfloat16 if floats == "bf16" else torch.float32)
    if precision == "int8":
        convert_to_int8(tagger)


# ==================================================================================================
# 10 B. Running a training job
#
# What surrounds the loop of section 8: the optimiser, checks before any slow step, a folder that is
# never overwritten, checkpoints that survive a kill, and several processes under torchrun.
# ==================================================================================================

RUNS = Path("runs")
RESUME = "resume.pt"


class Optimizer:
    """Fused AdamW with warm-up, linear decay and clipping, for a model that may compute in bf16.

    bf16 would round a small update away, so the updates go to fp32 copies of the weights, which
    are copied back after each step. Make it before `set_precision`, while the weights are exact.
    """

    def __init__(self, model: SpanModel, config: Config, steps: int) -> None:
        named = [(n, weight) for n, weight in model.named_parameters() if weight.requires_grad]
        self.weights: list[Tensor] = [weight for _, weight in named]
        self.exact = [weight.detach() for weight in self.weights]
        self.gradients = [torch.zeros_like(exact) for exact in self.exact]
        groups = defaultdict(list)
        for (name, _), exact, gradient in zip(named, self.exact, self.gradients, strict=True):
            exact.grad = gradient
            groups[config.lr if name.startswith("encoder.") else config.classifier_lr].append(exact)
        self.adamw = torch.optim.AdamW(
            [{"params": p, "lr": lr} for lr, p in groups.items()], fused=True
        )
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.adamw,
            lambda step: min(1, (step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps)),
        )

    @torch.no_grad()
    def step(self) -> None:
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
        torch._foreach_copy_(self.gradients, gradients)
        nn.utils.clip_grad_norm_(self.exact, max_norm=1.0, foreach=True)
        self.adamw.step()
        self.schedule.step()
        torch._foreach_copy_(self.weights, self.exact)
        for weight in self.weights:
            weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        parts = {"adamw": self.adamw.state_dict(), "schedule": self.schedule.state_dict()}
        return {"exact": self.exact, **parts}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for target, saved in zip(self.exact + self.weights, state["exact"] * 2, strict=True):
            target.copy_(saved)
        self.adamw.load_state_dict(state["adamw"])
        self.schedule.load_state_dict(state["schedule"])


class Run:
    """One training job. Under torchrun every process has one, and only the first writes."""

    def __init__(self, config: Config) -> None:
        self.rank, self.processes = process_rank()
        self.writer = self.rank == 0
        state = read_resume_state(Path(config.resume)) if config.resume else {}
        if state:
            config = replace(Config(**state["settings"]), out=config.resume)
        self.corpus = training_corpus(config)
        if self.writer and not state:
            make_empty_folder(config.out)
        self.history: list[dict[str, float]] = state.get("history", [])
        self.tagger, self.examples = new_tagger(config, self.corpus["train"])
        self.fingerprint = fingerprint(self.corpus, self.tagger)
        if state and state["fingerprint"] != self.fingerprint:
            files = config.data + f" or {config.templates}" * bool(config.templates)
            raise InputError(f"{files} has changed since this run began: start a new run")
        self.set_up(state.get("optimizer"))
        if self.writer:
            self.folder = Path(config.out) if state else claim_folder(config)
            self.save_state()

    def set_up(self, optimizer_state: dict[str, Any] | None) -> None:
        """Settle the number of epochs, and ready the optimiser, the processes and the bar."""
        config, model, device = self.tagger.config, self.tagger.model, self.tagger.device
        epoch_size = len(epoch_order(self.examples, config, random.Random()))
        steps = math.ceil(epoch_size / config.batch_size)
        enough = math.ceil(100 / steps)  # a small corpus needs about 100 steps to be learnt
        epochs = config.epochs or min(max(3, enough), 30)
        self.tagger.config = replace(config, epochs=epochs)
        self.optimizer = Optimizer(model, config, steps * epochs)
        precision = choose_precision(config.precision, device)
        set_precision(self.tagger, precision)
        keep_freed_memory()
        if optimizer_state:
            self.optimizer.load_state_dict(optimizer_state)
        self.model: nn.Module = model
        if self.processes > 1:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            self.model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        where = f"on {device} in {precision}"
        note(f"Training {config.encoder} {where}, on spans of up to {config.max_width} words.")
        self.progress = tqdm(
            total=steps * epochs,
            initial=steps * self.epoch,
            disable=not self.writer,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            unit="step",
        )

    @property
    def epoch(self) -> int:
        return len(self.history)

    def batches(self) -> Iterator[tuple[list[Sentence], float]]:
        """This process's share of each batch in an epoch, and what to divide its loss by."""
        config = self.tagger.config
        self.rng = random.Random(f"{config.seed} {self.epoch}")  # so that a run can be resumed
        examples = epoch_order(self.examples, config, self.rng)
        torch.manual_seed(self.rng.getrandbits(32) + self.rank)
        self.rng.seed(self.rng.getrandbits(32) + self.rank)
        self.totals, self.epoch_size = torch.zeros(4, device=self.tagger.device), len(examples)
        for start in range(0, len(examples), config.batch_size):
            batch = examples[start : start + config.batch_size]
            share = batch[self.rank :: self.processes]
            self.idle = not share  # it must still step with the others, but at no weight
            yield (batch[:1], math.inf) if self.idle else (share, len(batch) / self.processes)

    def record(self, log: Tensor) -> None:
        self.totals += log * (not self.idle)
        self.progress.update()
        if self.optimizer.schedule.last_epoch % 32 == 1:  # looking makes a GPU wait, so look seldom
            require_finite(self.totals)

    def epoch_log(self) -> dict[str, float]:
        if self.processes > 1:
            dist.all_reduce(self.totals)
        require_finite(self.totals)
        l1, l2, hits, entities = self.totals.tolist()
        return {"l1": l1 / self.epoch_size, "l2": l2 / entities, "l2_accuracy": hits / entities}

    def end_epoch(self, log: dict[str, float]) -> None:
        best = max((earlier.get("dev_f1", 0) for earlier in self.history), default=-1)
        self.history.append(log)
        if not self.writer:
            return
        log["dev_f1"] = validate(self.tagger, self.corpus["dev"])
        if log["dev_f1"] >= best:
            self.tagger.save(self.folder, update=True)
        self.save_state()
        line, n = f"Epoch {self.epoch}: L1 {log['l1']:.3f}", len(self.tagger.labels)
        if self.tagger.config.method == "splusner":
            line += f", L2 {log['l2']:.3f} (chance {math.log(n):.3f})"
            line += f", L2 accuracy {log['l2_accuracy']:.0%} (chance {1 / n:.0%})"
        note(f"{line}, dev F1 {100 * log['dev_f1']:.2f}")

    def save_state(self) -> None:
        state = {
            "settings": asdict(self.tagger.config),
            "fingerprint": self.fingerprint,
            "history": self.history,
            "optimizer": self.optimizer.state_dict() if self.history else None,
        }
        with replacing(self.folder / RESUME) as partial, partial.open("wb") as file:
            torch.save(state, file)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.progress.close()
        del self.optimizer, self.model  # free their memory for `finish`
        if dist.is_initialized():
            dist.destroy_process_group()
        if failure is KeyboardInterrupt and self.writer:
            note(f"To go on: {command_line('train', '--resume', self.folder)}")

    def finish(self) -> dict[str, Any]:
        """Allow the best checkpoint int8 if that keeps its dev F1, and test it as it will run."""
        if not self.writer:
            return {}
        config, device = self.tagger.config, self.tagger.device
        del self.tagger

        def score(split: str, precision: str = "auto") -> dict[str, Any]:
            tagger = Tagger.load(self.folder, str(device), precision)
            found = tagger.find([s.words for s in self.corpus[split]])
            return evaluate(self.corpus[split], found, self.corpus["train"])

        dev_f1 = max(log["dev_f1"] for log in self.history)
        result: dict[str, Any] = {
            "model": str(self.folder),
            "epochs": self.history,
            "dev_f1": dev_f1,
        }
        if choose_precision("auto", device, int8_is_safe=True) == "int8":
            for precision in "fp32", "int8":
                result[f"dev_f1_{precision}"] = score("dev", precision)["f1"]
            is_safe = result["dev_f1_int8"] >= result["dev_f1_fp32"] - 0.003
            manifest = json.loads((self.folder / MANIFEST).read_text(encoding="utf-8"))
            write_json(self.folder / MANIFEST, manifest | {"int8_is_safe": is_safe})
        if config.test and "test" in self.corpus:
            result["test"] = score("test")
        (self.folder / RESUME).unlink()
        return result


def require_finite(losses: Tensor) -> None:
    if not losses.isfinite().all():
        raise InputError("the loss is not finite, so training stopped; try a lower --lr")


def fingerprint(corpus: dict[str, list[Sentence]], tagger: Tagger) -> str:
    """A digest of the files that a run reads, which must be the same when it is resumed."""
    templates = repr(tagger.templates) if tagger.config.templates else ""
    return hashlib.sha256((repr(corpus) + templates).encode()).hexdigest()


def new_tagger(config: Config, sentences: Sequence[Sentence]) -> tuple[Tagger, list[Sentence]]:
    """An untrained tagger that fits the sentences, and the sentences as it will train on them."""
    templates = read_templates(config) if config.templates else TEMPLATES
    labels = [NO_ENTITY, *sorted({e.label for s in sentences for e in s.entities})]
    if unknown := parse_type_names(config.type_names).keys() - labels:
        raise InputError(
            f"--type-names: the training data has no type {', '.join(sorted(unknown))}"
        )
    device = choose_device(config.device)
    sentences = [split_sentence(sentence, config) for sentence in sentences]
    widths = sorted(e.last - e.first + 1 for s in sentences for e in s.entities)
    max_width = config.max_width or min(max(widths[int(0.995 * len(widths))], 4), 32)

    torch.manual_seed(config.seed)
    with blaming(f"cannot load the encoder {config.encoder}"):
        encoder, tokenizer = load_encoder(config.encoder)
    window = min(config.window, encoder.config.max_position_embeddings - 2)
    config = replace(config, max_width=max_width, window=window)
    encoder.get_input_embeddings().requires_grad_(not config.freeze_embeddings)
    model = SpanModel(encoder, len(labels), config).to(device)
    replace_layers(model, nn.Dropout, lambda dropout: FastDropout(dropout.p))

    tagger = Tagger(model, tokenizer, config, labels, templates)
    return tagger, cut_to_windows(sentences, tagger)


def cut_to_windows(sentences: Sequence[Sentence], tagger: Tagger) -> list[Sentence]:
    """Sentences that fit the encoder, each with the entities that lie wholly inside it."""
    pieces, tokenized = [], to_subwords(tagger.tokenizer, [s.words for s in sentences])
    for sentence, subwords in zip(sentences, tokenized, strict=True):
        for start, stop in windows(subwords, tagger.config):
            inside = [e for e in sentence.entities if start <= e.first and e.last < stop]
            pieces.append(Sentence(sentence.words[start:stop], [e.shifted(-start) for e in inside]))
    return pieces


def split_sentence(sentence: Sentence, config: Config) -> Sentence:
    words, starts = split_tokens(sentence.words, config)
    moved = [Entity(starts[e.first], starts[e.last + 1] - 1, e.label) for e in sentence.entities]
    return Sentence(words, moved)


def training_corpus(config: Config) -> dict[str, list[Sentence]]:
    """The splits to train on. Without a dev file, a seeded tenth of train takes its place."""
    if not config.data:
        raise InputError("give --data, a CoNLL file or a folder of them, or --resume")
    corpus = read_corpus(Path(config.data), config.encoding, need="train")
    if "dev" not in corpus:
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


def parse_type_names(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",") if item]
    if not all(name.strip() for _, _, name in pairs):
        raise InputError("--type-names must look like 'GPE=country,FAC=building'")
    return {label.strip(): name.strip() for label, _, name in pairs}


def process_rank() -> tuple[int, int]:
    """This process's number, and how many there are, as torchrun sets them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def make_empty_folder(out: str) -> None:
    """Make `out`, or else runs/. Refuse an `out` that holds anything or cannot be written."""
    folder = Path(out or RUNS)
    with blaming(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if out and any(folder.iterdir()):
            raise InputError("it is not empty, and nothing is ever overwritten; choose another")


def claim_folder(config: Config) -> Path:
    make_empty_folder(config.out)  # again: another run may have taken it while the encoder loaded
    if config.out:
        return Path(config.out)
    for number in count(1):
        folder = RUNS / f"{Path(config.data).resolve().stem}-{number}"
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def read_resume_state(folder: Path) -> dict[str, Any]:
    if not (folder / RESUME).is_file():
        raise InputError(f"{folder} holds no unfinished run: it has no {RESUME}")
    with blaming(f"cannot resume from {folder / RESUME}"):
        return torch.load(folder / RESUME, map_location="cpu", weights_only=True)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn the many errors that libraries raise over a bad file or name into one that names it."""
    try:
        yield
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = " ".join(str(cause).split())[:400]
        raise InputError(f"{what}: {'no ' * isinstance(cause, KeyError)}{reason}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which becomes `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{process_rank()[0]}.partial")
    try:
        with blaming(f"cannot write {path}"):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=1), encoding="utf-8")


# ==================================================================================================
# 10 C. Corpora
#
# CoNLL is a family of formats. The reader takes any layout that has one reading, and stops with
# the file, line and cause at any other. Then: finding and fetching splits, and making new ones.
# ==================================================================================================

Row = tuple[int, list[str]]  # a line's number and its cells


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines of a file, or of standard input for "-", without their endings or a BOM."""
    piped = str(path) == "-"
    try:
        with open(
            sys.stdin.fileno() if piped else path, encoding=encoding, closefd=not piped
        ) as file:
            while line := file.readline(MAX_CHARACTERS + 1):
                yield require_size(line.removesuffix("\n")).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding.upper()}: name its --encoding") from error
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown") from error


def split_cells(line: str) -> list[str]:
    """Cells end at tabs, or at spaces on a line that has no tab. A word may be empty."""
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    cells = [cell for cell in line.split(" ") if cell]
    return ["", *cells] if len(cells) == 1 and line[0] == " " else cells


def read_rows(path: Path, encoding: str) -> list[list[Row]]:
    """Each sentence's rows, without the comments above it."""
    blocks: list[list[Row]] = [[]]
    for number, line in enumerate(map(str.rstrip, read_lines(path, encoding)), 1):
        if not line or line.startswith("-DOCSTART-"):
            blocks.append([])
        else:
            blocks[-1].append((number, split_cells(line)))
    shapes = {(len(cells), cells[-1]) for _, cells in chain(*blocks) if cells[0][:1] != "#"}
    widths = {width for width, _ in shapes} or {2}

    def is_comment(row: Row) -> bool:
        """A line such as "# text = ...", as opposed to a hashtag or the word "#" with its tag."""
        cells = row[1]
        if not re.fullmatch(r"#+|#\s.*|#.*=.*", cells[0]):
            return False
        has_tag = any(parse_tag(cell)[0] for cell in cells[1:] if cell not in FILLERS)
        return not ((len(cells), cells[-1]) in shapes or (len(cells) in widths and has_tag))

    return [rows for block in blocks if (rows := list(dropwhile(is_comment, block)))]


def holds_tags(column: Sequence[str]) -> bool:
    """Whether "O" and prefixed tags are too common in a column to be words or lemmas."""
    counts = {cell: n for cell, n in Counter(column).items() if cell not in FILLERS}
    return sum(n for cell, n in counts.items() if parse_tag(cell)[0]) > 0.1 * sum(counts.values())


def words_and_tags(path: Path, encoding: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each sentence's first line number, words and tags."""
    blocks = read_rows(path, encoding)
    if not blocks:
        raise InputError(f"{path} holds no sentence")
    numbers, rows = zip(*chain.from_iterable(blocks), strict=True)

    def refuse(row: int, cause: str) -> NoReturn:
        raise InputError(f"{path}, line {numbers[row]}: {cause}")

    if re.match(r'[\[{] ?("\w+"|[\[{]|$)', " ".join(rows[0])):
        refuse(0, "this is JSON; expected CoNLL, with a word and its tag on each line")
    width = max(Counter(map(len, rows)).items(), key=lambda item: (item[1], item[0] > 1))[0]
    for i, cells in enumerate(rows):
        if len(cells) != width or width == 1:
            hint = "a tag is missing" if len(cells) <= width else "a word with spaces needs tabs"
            hint += ", or the file is not split by tabs or spaces" * (width == 1)
            refuse(i, f"found {len(cells)} column(s), expected {max(width, 2)}: {hint}")
    columns = list(zip(*rows, strict=True))
    numbered = width > 2 and all(cell.isdecimal() for cell in columns[0])
    tagged = [i for i in range(numbered + 1, width) if holds_tags(columns[i])]
    if not tagged:
        refuse(0, "no column holds tags such as O or B-PER")
    if len(tagged) > 1:
        note(f"{path}: several columns hold tags; reading the last, column {tagged[-1] + 1}")
    words, tags = columns[numbered], columns[tagged[-1]]
    for tag, cause in faulty_tags(tags):
        refuse(tags.index(tag), cause)
    for start, stop in pairwise(accumulate(map(len, blocks), initial=0)):
        yield numbers[start], list(words[start:stop]), list(tags[start:stop])


def faulty_tags(tags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The tags of a file that have no single reading, each with the cause."""
    parsed = {tag: parse_tag(tag) for tag in dict.fromkeys(tags) if parse_tag(tag)[0] != "O"}
    prefixed = any(prefix for prefix, _ in parsed.values())
    spellings = {"o": ""}
    for tag, (prefix, label) in parsed.items():
        if not label or (prefixed and not prefix) or re.fullmatch(r"0|.+-[BI]", tag):
            yield tag, f"cannot read the tag {tag!r}: expected one like O or B-PER"
        if (other := spellings.setdefault(label.lower(), label)) != label:
            yield tag, f"the type {label!r} is ambiguous beside {other or 'O'!r}"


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
    with replacing(path) as partial:
        partial.write_text("".join(lines), encoding=encoding)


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
        raise InputError(
            f"{folder} has several {split} files: {', '.join(p.name for p in matches)}"
        )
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
            with replacing(path) as partial:
                partial.write_bytes(content)
    if failures:
        raise InputError("the download failed; to do it by hand:" + "".join(failures))


def read_corpus(path: Path, encoding: str, need: str = "") -> dict[str, list[Sentence]]:
    """A folder's splits by name. A lone file is the split that we `need`, or goes by its name."""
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
    corpus = {split: read_conll(file, encoding) for split, file in files.items()}
    main = need or next(iter(files))
    if not mentions_of(corpus[main]):
        raise InputError(f"{files[main]} holds no entity: every tag is O")
    return corpus


def types_of(sentences: Iterable[Sentence]) -> Counter[str]:
    return Counter(entity.label for sentence in sentences for entity in sentence.entities)


def note_unknown_types(sentences: Iterable[Sentence], known: Iterable[str], split: str) -> None:
    if unknown := sorted(types_of(sentences).keys() - set(known)):
        note(f"Types in {split} but not in training count as missed: {', '.join(unknown)}")


def read_predictions(path: Path, encoding: str, gold: Sequence[Sentence]) -> Found:
    predicted = read_conll(path, encoding)
    for ours, theirs in zip(gold, predicted, strict=False):
        for i, (word, other) in enumerate(zip_longest(ours.words, theirs.words)):
            if word != other:
                got, wanted = (
                    "the sentence's end" if w is None else repr(w) for w in (other, word)
                )
                raise InputError(
                    f"{path}, line {theirs.line + i}: {got} where the gold has {wanted}"
                )
    if len(predicted) != len(gold):
        raise InputError(f"{path} has {len(predicted)} sentences, and the gold has {len(gold)}")
    return [sentence.entities for sentence in predicted]


class Partition:
    """Sentences dealt into splits, with running counts that make a trial swap cheap (§4.7)."""

    def __init__(self, corpus: dict[str, list[Sentence]], seed: int) -> None:
        self.rng = random.Random(seed)
        self.sentences = [s for sentences in corpus.values() for s in sentences]
        self.homes = [split for split, sentences in corpus.items() for _ in sentences]
        self.mentions = [mentions_of([sentence]) for sentence in self.sentences]
        self.counts: dict[str, Counter[Any]] = {split: Counter() for split in corpus}
        self.held_out = [split for split in corpus if split != "train"]
        self.distinct: Counter[str] = Counter()
        self.unseen: Counter[str] = Counter()
        for i in range(len(self.sentences)):
            self.tally(i, +1)

    def tally(self, i: int, change: int) -> None:
        """Add sentence i to its split's counts, or take it out."""
        for mention in self.mentions[i]:
            self.count_mention(mention, -1)  # forget what it contributed, then count it afresh
            self.counts[self.homes[i]][mention] += change
            self.count_mention(mention, +1)

    def count_mention(self, mention: tuple[str, ...], sign: int) -> None:
        for split in self.held_out:
            if self.counts[split][mention]:
                self.distinct[split] += sign
                self.unseen[split] += sign * (not self.counts["train"][mention])

    def rate(self, split: str) -> float:
        return self.unseen[split] / max(self.distinct[split], 1)

    def swap(self, i: int, j: int) -> None:
        self.tally(i, -1)
        self.tally(j, -1)
        self.homes[i], self.homes[j] = self.homes[j], self.homes[i]
        self.tally(i, +1)
        self.tally(j, +1)

    def approach(self, target: float) -> float:
        """Keep the random swaps that bring the rates no further off, and return test's rate.

        Only sentences with equally many entities swap, so each split keeps its entity count too.
        """

        def gap() -> float:
            return sum(abs(self.rate(split) - target) for split in self.held_out)

        alike = defaultdict(list)
        for i, sentence in enumerate(self.sentences):
            alike[len(sentence.entities)].append(i)
        movable = [i for i, mentions in enumerate(self.mentions) if mentions]
        for _ in range(min(200 * len(movable), 400_000)):
            if (before := gap()) < 0.002:
                break
            i = self.rng.choice(movable)
            j = self.rng.choice(alike[len(self.sentences[i].entities)])
            if self.homes[i] != self.homes[j]:
                self.swap(i, j)
                if gap() > before:
                    self.swap(i, j)
        return self.rate("test")


def repartition(
    corpus: dict[str, list[Sentence]], rate: float, seed: int
) -> dict[str, list[Sentence]]:
    """The same sentences in splits of the same sizes, with test's OOE rate within 2 points."""
    if not 0 <= rate <= 1:
        raise InputError("--ooe-rate is a fraction from 0 to 1")
    if "test" not in corpus:
        pool = [sentence for sentences in corpus.values() for sentence in sentences]
        random.Random(seed).shuffle(pool)
        if not (n := round(len(pool) / 10)):
            raise InputError("too few sentences to split 80/10/10")
        corpus = {"train": pool[2 * n :], "dev": pool[:n], "test": pool[n : 2 * n]}
    partition = Partition(corpus, seed)
    if abs(partition.approach(rate) - rate) > 0.02:
        other_end = Partition(corpus, seed).approach(1 if rate < partition.rate("test") else 0)
        low, high = sorted([partition.rate("test"), other_end])
        raise InputError(f"found no split at {rate}; the search reaches {low:.2f} to {high:.2f}")
    placed = list(zip(partition.sentences, partition.homes, strict=True))
    return {split: [s for s, home in placed if home == split] for split in corpus}


# ==================================================================================================
# 10 D. Rephrasing unseen names for a dependency parser
#
# A second method, from a paper on Chinese parsing; it needs S+NER only to find names. A parser has
# learnt nothing about a name that its treebank lacks. So swap the name for a familiar one of the
# same type and length, parse, and put the original back.
# ==================================================================================================

ID, FORM, LEMMA, UPOS, XPOS, FEATS, HEAD, DEPREL, DEPS, MISC = range(10)  # CoNLL-U's columns
STRATEGIES = ("none", "frequency", "retrieval", "retrieval-verbs")
ENTITY_TAG = re.compile(r"(?:^|\|)(?:NE|name|ner)=([^|]*)", re.IGNORECASE)


@dataclass
class Tree(Sentence):
    lines: list[list[str]] = field(default_factory=list)  # every line's cells, comments included
    rows: list[list[str]] = field(default_factory=list)  # those of `lines` that are words

    def tags(self, entity: Entity) -> tuple[str, ...]:
        return tuple(row[UPOS] for row in self.rows[entity.first : entity.last + 1])


def parse_conllu(lines: Iterable[str], source: object) -> list[Tree]:
    trees = []
    for filled, block in groupby(enumerate(lines, 1), key=lambda item: bool(item[1].strip())):
        if filled:
            tree = Tree([], [])
            for number, line in block:
                tree.lines.append(cells := line.split("\t"))
                if not line.startswith("#") and len(cells) != 10:
                    raise InputError(
                        f"{source}, line {number}: CoNLL-U has 10 columns between tabs"
                    )
            tree.rows = [cells for cells in tree.lines if cells[ID].isdecimal()]
            tree.words = [row[FORM] for row in tree.rows]
            tags = [ENTITY_TAG.search(row[MISC]) for row in tree.rows]
            tree.entities = tags_to_entities(tag[1] if tag else NO_ENTITY for tag in tags)
            trees.append(tree)
    if not any(tree.rows for tree in trees):
        raise InputError(f"{source} holds no sentence")
    return trees


def format_conllu(sentences: Iterable[Iterable[Sequence[str]]]) -> str:
    return "".join(
        "".join("\t".join(cells) + "\n" for cells in lines) + "\n" for lines in sentences
    )


def kinds(tree: Tree, entity: Entity) -> list[tuple[Any, ...]]:
    """Ways in which a stand-in can be like a name, best first. The last is type and length alone.

    A name of several words has a tree of its own, which one with other tags would not keep.
    """
    tags = tree.tags(entity)
    by_tags = [(entity.label, tags, tree.words[entity.last]), (entity.label, tags)]
    return [*(by_tags if len(tags) > 1 else []), (entity.label, len(tags))]


class Treebank:
    """The parser's training data: its words, its names, and a TF-IDF index of its sentences."""

    def __init__(self, trees: Sequence[Tree], strategy: str) -> None:
        self.strategy, self.size = strategy, len(trees)
        self.vocabulary = {word for tree in trees for word in tree.words}
        self.analyses: dict[Any, Counter[Any]] = defaultdict(Counter)  # a name's lemmas and tags
        uses = defaultdict(list)  # kind -> each use of such a name, and its sentence
        for i, tree in enumerate(trees):
            for e in tree.entities:
                analysis = tuple(tuple(row[FORM:HEAD]) for row in tree.rows[e.first : e.last + 1])
                for kind in kinds(tree, e):
                    self.analyses[kind, tree.mention(e)][analysis] += 1
                    uses[kind].append((tree.mention(e), i))
        self.names = {}  # kind -> its names, commonest first, and its uses as (name, sentence)
        for kind, used in uses.items():
            ranks = {n: i for i, (n, _) in enumerate(Counter(n for n, _ in used).most_common())}
            self.names[kind] = list(ranks), torch.tensor([(ranks[n], i) for n, i in used])

        terms = [self.terms(tree) for tree in trees]
        spread = Counter(chain.from_iterable(terms))
        self.idf = {term: 1 + math.log(self.size / n) for term, n in spread.items()}
        postings = defaultdict(list)
        for i, counts in enumerate(terms):
            for term, weight in self.tf_idf(counts).items():
                postings[term].append((i, weight))
        self.index = {
            t: [torch.tensor(x) for x in zip(*p, strict=True)] for t, p in postings.items()
        }

    def terms(self, tree: Tree) -> Counter[str]:
        if self.strategy == "retrieval-verbs":
            return Counter(row[FORM] for row in tree.rows if row[UPOS] == "VERB")
        return Counter(tree.words if self.strategy == "retrieval" else ())

    def tf_idf(self, counts: Counter[str]) -> dict[str, float]:
        weights = {term: n * self.idf[term] for term, n in counts.items() if term in self.idf}
        norm = math.hypot(*weights.values())
        return {term: weight / norm for term, weight in weights.items()}

    def is_unseen(self, name: Sequence[str]) -> bool:
        return not self.vocabulary.issuperset(name)

    def stand_in(self, tree: Tree, entity: Entity) -> Sequence[Sequence[str]]:
        """The words, lemmas and tags of the name whose sentences are, in sum, most like this one.

        Ties go to the commonest name. `frequency` has no terms, so there everything is a tie.
        """
        options = kinds(tree, entity)
        if len(set(tree.tags(entity))) > 1:
            options.pop()  # mixed tags show a structure, and the same length would not keep it
        kind = next((kind for kind in options if kind in self.names), None)
        if self.strategy == "none" or kind is None:
            return []
        similarity = torch.zeros(self.size)  # the cosine to each training sentence
        for term, weight in self.tf_idf(self.terms(tree)).items():
            sentences, weights = self.index[term]
            similarity.index_add_(0, sentences, weights, alpha=weight)
        names, uses = self.names[kind]
        totals = torch.zeros(len(names)).index_add_(0, uses[:, 0], similarity[uses[:, 1]])
        return self.analyses[kind, names[int(totals.argmax())]].most_common(1)[0][0]


def disguise(tree: Tree, treebank: Treebank, types: Sequence[str] | None) -> list[list[str]]:
    """The rows that the parser sees: familiar names, and nothing of any gold tree."""
    rows = [row[:HEAD] + ["_"] * 4 for row in tree.rows]
    for entity in tree.entities:
        if treebank.is_unseen(tree.mention(entity)):
            if not types or entity.label in types:
                for i, analysis in enumerate(treebank.stand_in(tree, entity), entity.first):
                    rows[i][FORM:HEAD] = analysis
            if entity.first == entity.last:  # as in the paper, whether it is swapped or not
                rows[entity.first][UPOS] = "PROPN"
    return rows


def run_parser(command: str, sentences: Sequence[list[list[str]]]) -> list[Tree]:
    with blaming(f"the parser ({command}) failed"):
        text = format_conllu(sentences)
        done = subprocess.run(
            shlex.split(command), input=text, stdout=subprocess.PIPE, encoding="utf-8"
        )
        if done.returncode:
            raise InputError(f"its exit status was {done.returncode}")
        parsed = parse_conllu(done.stdout.split("\n"), "its output")
        for number, (sent, tree) in enumerate(zip_longest(sentences, parsed), 1):
            if not (sent and tree) or [r[:LEMMA] for r in sent] != [r[:LEMMA] for r in tree.rows]:
                raise InputError(f"it returned other tokens in sentence {number}")
            if not all(row[HEAD].isdecimal() and int(row[HEAD]) <= len(sent) for row in tree.rows):
                raise InputError(f"it left a word without a head in sentence {number}")
    return parsed


def attachment_table(gold: Sequence[Tree], parsed: Sequence[Tree], treebank: Treebank) -> str:
    """That paper's Table 2: the share of words with the right head (UAS) and relation (LAS)."""
    groups = defaultdict(list)
    for tree, result in zip(gold, parsed, strict=True):
        unseen = [e for e in tree.entities if treebank.is_unseen(tree.mention(e))]
        label_at = {i: e.label for e in unseen for i in range(e.first, e.last + 1)}
        for i, (true, row) in enumerate(zip(tree.rows, result.rows, strict=True)):
            marks = true[HEAD:DEPS] == row[HEAD:DEPS], true[HEAD] == row[HEAD]
            if true[HEAD] != "_":
                groups["all words"].append(marks)
                if i in label_at:
                    groups[f"unseen {label_at[i]}"].append(marks)
    rows = [
        [name, len(marks), *(sum(column) / len(marks) for column in zip(*marks, strict=True))]
        for name, marks in sorted(groups.items())
    ]
    return table(["", "words", "LAS", "UAS"], rows)


# ==================================================================================================
# 11. Command line
#
# Results go to standard output, and everything else to standard error.
# ==================================================================================================

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spell out the characters that a terminal would obey. In JSON, the value stays the same."""
    return CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def say(result: str | dict[str, Any]) -> None:
    print(visible(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)))


def note(message: str) -> None:
    if process_rank()[0] == 0:
        tqdm.write(visible(message), file=sys.stderr)


def command_line(*arguments: object) -> str:
    program = [sys.argv[0]] if Path(sys.argv[0]).name == "splusner" else [sys.executable, __file__]
    paths = [os.path.relpath(p) if Path(p).is_relative_to(Path.cwd()) else p for p in program]
    return shlex.join([*paths, *map(str, arguments)])


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns, with fractions in percent."""

    def show(cell: Any) -> str:
        return f"{100 * cell:.2f}" if isinstance(cell, float) else "" if cell is None else str(cell)

    cells = [list(header), *([show(cell) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def score_table(scores: dict[str, Any]) -> str:
    keys = ["precision", "recall", "f1", "entities"]
    rows = [*scores["types"].items(), ("overall", scores)]
    rows += [(f"{name} mentions", scores[name]) for name in ("seen", "unseen") if name in scores]
    return table(["", *keys], ([name, *map(row.get, keys)] for name, row in rows))


def open_model(args: argparse.Namespace) -> Tagger:
    if not args.model:
        manifests = sorted(RUNS.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime_ns)
        if not manifests:
            example = command_line("train", "--data", "data/sample")
            raise InputError(f"no model under {RUNS}/. Give --model, or train one: {example}")
        args.model = manifests[-1].parent
        note(f"Using the newest model, {args.model}")
    return Tagger.load(args.model, args.device, args.precision)


def run_train(args: argparse.Namespace) -> None:
    """train a model on CoNLL files"""
    given = {item.name: getattr(args, item.name) for item in fields(Config) if item.name in args}
    if "resume" in given and (len(given) > 1 or args.preset):
        raise InputError("--resume goes on with the run's own settings, and takes no others")
    result = train(Config(**(PAPER if args.preset else {}) | given))
    if not result:  # under torchrun, only the first process reports
        return
    if args.json:
        say(result)
    elif "test" in result:
        say(f"Test scores\n{score_table(result['test'])}")
    example = command_line("predict", "--model", result["model"], "Ada Quill flew to Vorlenz.")
    note(f"Saved {result['model']}, with dev F1 {100 * result['dev_f1']:.2f}. Next: {example}")


def run_evaluate(args: argparse.Namespace) -> None:
    """score a model, or another system's predictions, on a test file"""
    if args.predictions and (args.model or args.threshold is not None):
        raise InputError("--predictions takes the place of --model and --threshold")
    if args.write and (args.write.exists() or not args.write.parent.is_dir()):
        raise InputError(f"--write needs a new file in an existing folder, not {args.write}")
    corpus = read_corpus(args.data, args.encoding, need="test")
    gold = corpus["test"]
    if args.predictions:
        found = read_predictions(args.predictions, args.encoding, gold)
    else:
        tagger = open_model(args)
        note_unknown_types(gold, tagger.labels, "test")
        found = tagger.find([sentence.words for sentence in gold], args.threshold)
    if args.write:
        write_conll(args.write, gold, found, args.encoding)
    scores = evaluate(gold, found, corpus.get("train", ()))
    say(scores if args.json else score_table(scores))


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


def marked(result: dict[str, Any]) -> str:
    text, parts, done = result["text"], [], 0
    for e in result["entities"]:
        parts += [text[done : e["start"]], f"[{e['text']}]({e['label']} {e['score']:.2f})"]
        done = e["end"]
    return "".join([*parts, text[done:]])


def run_predict(args: argparse.Namespace) -> None:
    """find the entities in raw text"""
    if bool(args.texts) == bool(args.file):
        raise InputError("give either some text or --file")
    typed = str(args.file) == "-" and sys.stdin.isatty()
    tagger = None  # loaded once there is text, so that bad input is refused at once
    for chunk in chunks(args.texts or read_lines(args.file, args.encoding), 1 if typed else 2048):
        tagger = tagger or open_model(args)
        for result in tagger.predict(chunk, args.threshold, args.pretokenized):
            say(result if args.json else marked(result))
        sys.stdout.flush()


def run_explain(args: argparse.Namespace) -> None:
    """walk one sentence through a model, in the paper's order"""
    tagger, words = open_model(args), split_text(args.text)
    [subwords] = to_subwords(tagger.tokenizer, [words])
    if len(list(windows(subwords, tagger.config))) != 1:
        raise InputError(f"explain takes one sentence, of 1 to {tagger.config.window - 2} subwords")
    [candidates] = tagger.candidates([words], args.threshold)
    explain_input(tagger, words, subwords)
    explain_scores(tagger, words)
    least = tagger.threshold if args.threshold is None else args.threshold
    rule = "beat 'no entity'" if least is None else f"score {least} or more"
    say(f"\nGreedy decoding of the {len(candidates)} span(s) that {rule}:")
    for span, rival in contests(candidates):
        name = spell(words, span)
        say(f"  drop {name}: it overlaps {spell(words, rival)}" if rival else f"  keep {name}")
    if tagger.config.method == "splusner":
        for span in decode(candidates):
            explain_templates(tagger, subwords, words[span.first : span.last + 1])


def spell(words: list[str], span: Entity) -> str:
    return "".join(words[span.first : span.last + 1]).strip()


def explain_input(tagger: Tagger, words: list[str], subwords: Subwords) -> None:
    width, parts = tagger.config.max_width, tagger.model.parts
    spelt = ("|".join(tagger.tokenizer.convert_ids_to_tokens(ids)) for ids in subwords)
    say(f"Words: {' '.join(map(str.strip, words))}")
    say(f"Subwords, each encoded as a vector h (Eq. 1): {' '.join(spelt)}")
    say(f"Candidates: {len(candidate_spans([len(words)], width))} spans of up to {width} words")
    sizes = f"h_b {parts[0]} + h_e {parts[1]} (Eq. 2) + z_l {parts[2]} (Eq. 3)"
    if tagger.model.has_context:
        sizes += f" + c {parts[3]} (Eq. 5, 6)"
    say(f"Each span's z: {sizes} = {sum(parts)} numbers")


def explain_scores(tagger: Tagger, words: list[str]) -> None:
    [spans] = tagger.candidates([words], threshold=0)
    [blind] = tagger.candidates([words], threshold=0, use_context=False)
    without_c = {(s.first, s.last): f"{s.label} {s.score:.2f}" for s in blind}
    rows = []
    for span in sorted(spans, key=lambda span: -span.score)[:6]:
        bar = f"{span.score:.2f} {'#' * round(20 * span.score):20}"
        rows.append([spell(words, span), span.label, bar, without_c[span.first, span.last]])
    say("\n" + table(["Best spans by F(z)", "type", "probability".ljust(25), "with c = 0"], rows))


@torch.no_grad()
def explain_templates(tagger: Tagger, subwords: Subwords, mention: list[str]) -> None:
    rows = to_rows(tagger.tokenizer, [subwords]) + statements(tagger, [mention], tagger.templates)
    c = mean_per_row(encode(tagger.model.encoder, rows), rows)
    [cosines] = similarities(c[:1], c[1:], len(tagger.labels)).tolist()
    filled = ["".join(fill(tagger.templates[0], mention, y, tagger.config)) for y in tagger.labels]
    ranked = sorted(zip(cosines, filled, strict=True), reverse=True)
    title = f"In training only (Eq. 7, 8): 1 of {len(tagger.templates)} templates"
    say("\n" + table([title, "pooled, to c"], ([s.strip(), f"{x:+.3f}"] for x, s in ranked)))


def show_stats(corpus: dict[str, list[Sentence]], as_json: bool) -> None:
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


def run_stats(args: argparse.Namespace) -> None:
    """count a corpus's sentences, entities and unseen mentions"""
    show_stats(read_corpus(args.data, args.encoding), args.json)


def run_split(args: argparse.Namespace) -> None:
    """re-partition a corpus to a chosen share of unseen test mentions"""
    corpus = read_corpus(args.data, args.encoding, need="train")
    make_empty_folder(args.out)
    corpus = repartition(corpus, args.ooe_rate, args.seed)
    for split, sentences in corpus.items():
        write_conll(Path(args.out, f"{split}.conll"), sentences, [s.entities for s in sentences])
    show_stats(corpus, args.json)


def run_rephrase(args: argparse.Namespace) -> None:
    """parse CoNLL-U with unseen names swapped for familiar ones"""
    gold, training = (
        parse_conllu(read_lines(p, args.encoding), p) for p in (args.input, args.train)
    )
    tagger = open_model(args) if args.model else None

    def with_names(trees: list[Tree], path: Path, trust_file: bool) -> list[Tree]:
        if tagger and not (trust_file and mentions_of(trees)):
            found = tagger.find([tree.words for tree in trees])
            return [replace(t, entities=list(e)) for t, e in zip(trees, found, strict=True)]
        if not any(ENTITY_TAG.search(row[MISC]) for tree in trees for row in tree.rows):
            raise InputError(f"{path} has no entity tags, such as NE=B-PER, in MISC: give --model")
        return trees

    trees = with_names(gold, args.input, trust_file=False)  # they share their rows with `gold`
    training = with_names(training, args.train, trust_file=True)
    if unknown := set(args.types or ()) - types_of(training).keys():
        raise InputError(f"--types: {args.train} has no name of type {', '.join(sorted(unknown))}")
    if unknown := types_of(trees).keys() - types_of(training).keys():
        note(
            f"Names of types that {args.train} lacks are not swapped: {', '.join(sorted(unknown))}"
        )
    treebank = Treebank(training, args.strategy)
    scored = [tree for tree in (gold if mentions_of(gold) else trees) if tree.rows]
    parsed = run_parser(args.parser, [disguise(t, treebank, args.types) for t in trees if t.rows])
    if any(row[HEAD] != "_" for tree in scored for row in tree.rows):
        note(attachment_table(scored, parsed, treebank))
    for tree, result in zip(scored, parsed, strict=True):
        for row, parsed_row in zip(tree.rows, result.rows, strict=True):
            row[HEAD:MISC] = parsed_row[HEAD:MISC]  # this fills in `gold`, and no more of it
    text = format_conllu(tree.lines for tree in gold)
    sys.stdout.write(visible(text) if sys.stdout.isatty() else text)


ABOUT = {item.name: item.metadata["about"] for item in fields(Config)}


def add_settings(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `Config`. A flag that is not given is absent from the result."""
    for item in fields(Config):
        kind, about = type(item.default), ABOUT[item.name]
        shown = ["unset" if item.default == "" else item.default]
        shown += [f"--preset paper: {PAPER[item.name]}"] if item.name in PAPER else []
        options: dict[str, Any] = {"type": kind, "choices": item.metadata.get("choices")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        about += f" (default: {'; '.join(map(str, shown))})"
        parser.add_argument(flag(item.name), default=argparse.SUPPRESS, help=about, **options)


# Every other argument, once: its help text and its options for argparse.
ARGUMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "texts": ("texts to tag", {"nargs": "*"}),
    "text": ("one sentence", {}),
    "input": ("the CoNLL-U file to parse, or - for standard input", {"type": Path}),
    "--data": ("a CoNLL file, or a folder of splits", {"type": Path, "required": True}),
    "--file": ("a file with one text a line, or - for standard input", {"type": Path}),
    "--encoding": (ABOUT["encoding"], {"default": Config.encoding}),
    "--model": ("a model's folder; unset, the newest in runs/ (rephrase: the names in MISC)", {}),
    "--device": (ABOUT["device"], {"default": Config.device}),
    "--precision": ("fp32, bf16, int8, or the fastest that keeps dev F1", {"default": "auto"}),
    "--threshold": ("the least score kept; unset, the one tuned on dev", {"type": float}),
    "--pretokenized": ("entities start and end at white space only", {"action": "store_true"}),
    "--predictions": ("a CoNLL file to score in place of a model", {"type": Path}),
    "--write": ("a new file for the predictions, as CoNLL", {"type": Path}),
    "--preset": ("start from the paper's settings", {"choices": ["paper"]}),
    "--json": ("print JSON, one object a line", {"action": "store_true"}),
    "--ooe-rate": ("the share of test mentions not in train", {"type": float, "required": True}),
    "--out": ("a new or empty folder for the splits", {"required": True}),
    "--seed": ("the seed of the search", {"type": int, "default": 1}),
    "--train": ("the parser's training data, as CoNLL-U", {"type": Path, "required": True}),
    "--parser": ("a command that reads and writes CoNLL-U", {"required": True}),
    "--strategy": ("how a stand-in is chosen", {"choices": STRATEGIES, "default": "frequency"}),
    "--types": ("the types to swap; unset, all", {"nargs": "+"}),
}
WITH_MODEL = "--model --device --precision"
COMMANDS = {
    run_train: "--preset --json",
    run_evaluate: f"--data --predictions --write {WITH_MODEL} --threshold --encoding --json",
    run_predict: f"texts --file {WITH_MODEL} --threshold --pretokenized --encoding --json",
    run_explain: f"text {WITH_MODEL} --threshold",
    run_stats: "--data --encoding --json",
    run_split: "--data --ooe-rate --out --seed --encoding --json",
    run_rephrase: f"input --train --parser --strategy --types {WITH_MODEL} --encoding",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="S+NER: find names never seen in training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, names in COMMANDS.items():
        about = run.__doc__
        command = commands.add_parser(
            run.__name__.removeprefix("run_"), help=about, description=about
        )
        command.set_defaults(run=run)
        if run is run_train:
            add_settings(command)
        for name in names.split():
            about, options = ARGUMENTS[name]
            if name.startswith("--") and not options.get("required"):
                about += f" (default: {options.get('default', 'unset')})"
            command.add_argument(name, help=about, **options)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    gc.freeze()  # or each collection walks through all that importing torch made
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has left, as `head` does: let the last flush go nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (InputError, OSError, torch.OutOfMemoryError) as error:
        print(visible(f"error: {error}"), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
