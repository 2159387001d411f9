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
    1. Words and entities                      8. A job's settings    13. Tagging and saving
    2. Spans and subwords                      9. Raw text            14. A training job
    3. The model (Eq. 1-3, 5, 6)              10. Annotated files     15. Rephrasing
    4. Decoding and F1                        11. Corpora             16. Reports
    5. The two losses (Eq. 4, 7)              12. Going fast          17. The command line
    6. Disguising names and layout
    7. Training (Eq. 8)

The commands run Part I as it is written here, so train again and an edit will show. Only
`read_conll` and `train_and_score` are not theirs: those two let Part I run without Part II.

Shapes in comments: a batch has B rows of up to T subwords, and S spans in all. E, K and Y count the
entities, templates and labels in play. d is the size of the encoder's vectors, d' of a length's.
"""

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
import threading
import time
import unicodedata
import urllib.request
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache, partial
from http.client import HTTPException
from itertools import accumulate, batched, chain, count, groupby, islice, pairwise, tee, zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, TextIO

import regex
import tokenizers
import torch
import torch.nn.functional as fn  # not the usual F, which is the paper's name for its classifier
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
lazy import filelock
lazy import transformers  # imported on first use, as that takes seconds and tagging seldom needs it

# ##################################################################################################
# Part I. The method
# ##################################################################################################

# ==================================================================================================
# 1. Words and entities
#
# A CoNLL file has a word and its tag on each line, and a blank line after each sentence. The tag
# B-LOC begins a location, I-LOC goes on with it, and O is outside any entity. A span model has no
# use for tags, so they become (first word, last word, label) as they are read.
# ==================================================================================================

NO_ENTITY = "O"  # a label is this, or an entity type such as LOC


@dataclass(slots=True)
class Word:
    """On a first reading, a word is just its text. The other fields are for raw text."""

    text: str
    space: str = " "  # what the encoder sees before it: nothing, for the "2" of "IL-2"
    width: int = 1  # what it adds to a span's width: nothing, for the "-" of "IL-2"
    opens: bool = True  # whether a span may begin with it
    closes: bool = True  # whether a span may end with it


LINE_END = Word("\n", width=0, opens=False, closes=False)  # the model sees it, as a reader does


def words_of(text: str) -> list[Word]:
    return [Word(word) for word in text.split()]


class Span(NamedTuple):
    first: int  # a word's position in its sentence
    last: int  # inclusive, as in the paper
    label: str
    score: float = 1.0  # a prediction's probability

    def shifted(self, by: int) -> Self:
        return self._replace(first=self.first + by, last=self.last + by)


@dataclass
class Sentence:
    words: list[Word]
    entities: list[Span]

    def mention(self, entity: Span) -> list[Word]:
        """The entity's words: the name as it is written."""
        return self.words[entity.first : entity.last + 1]


def spell(words: Iterable[Word]) -> str:
    return "".join(word.space + word.text for word in words).strip()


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


def tags_to_spans(tags: Iterable[str]) -> list[Span]:
    """One rule reads every scheme: a word extends the entity before it unless a tag forbids that.

    >>> tags_to_spans(["B-LOC", "O", "O", "O"])  # Milan is wonderful .
    [Span(first=0, last=0, label='LOC', score=1.0)]
    """
    entities: list[Span] = []
    open_label = None  # of the entity that the next word may extend
    for i, (prefix, label) in enumerate(map(parse_tag, tags)):
        if label == open_label and prefix not in ("B", "S", "U"):
            entities[-1] = entities[-1]._replace(last=i)
        elif prefix != "O":
            entities.append(Span(i, i, label))
        open_label = None if prefix in ("O", "E", "L", "S", "U") else label
    return entities


def read_conll(path: str | Path) -> list[Sentence]:
    """The sentences of a plain file, whose lines begin with a word and end with its tag."""
    lines = [line.split() for line in Path(path).read_text("utf-8").split("\n")]
    blocks = [list(block) for filled, block in groupby(lines, key=bool) if filled]
    return [
        Sentence([Word(line[0]) for line in block], tags_to_spans(line[-1] for line in block))
        for block in blocks
    ]


def labels_of(sentences: Iterable[Sentence]) -> list[str]:
    """Label 0 is always "no entity". The others are whatever types the sentences hold."""
    return [NO_ENTITY, *sorted({entity.label for s in sentences for entity in s.entities})]


# ==================================================================================================
# 2. Spans and subwords
#
# Any short run of words might be an entity, so we list them all. But an encoder reads subwords:
# "Vorlenz" may be "Vor", "len", "z". It reads a sentence as a *row* of subword ids, between the two
# markers [CLS] and [SEP]. So we also note where in its row each span's two ends lie.
# ==================================================================================================


def candidate_spans(words: Sequence[Word], max_width: int) -> Iterator[tuple[int, int]]:
    """Every run of up to `max_width` words, from word b to word e (§3.1.2).

    >>> list(candidate_spans(words_of("Milan is wonderful"), max_width=2))
    [(0, 0), (0, 1), (1, 1), (1, 2), (2, 2)]
    """
    for b in range(len(words)):
        width = 0
        for e in range(b, min(b + 2 * max_width, len(words))):  # twice: hyphens have no width
            width += words[e].width
            if width > max_width:
                break
            if words[b].opens and words[e].closes:
                yield b, e


class Batch(NamedTuple):
    """Some sentences' rows, and five numbers for each of their candidate spans."""

    rows: list[list[int]]
    sentence: Tensor  # [S] which sentence holds the span
    b: Tensor  # [S] the word of that sentence at which it begins
    e: Tensor  # [S] the word at which it ends
    b_subword: Tensor  # [S] where b's first subword lies in the sentence's row
    e_subword: Tensor  # [S] where e's last subword lies

    def places(self) -> Tensor:
        """(sentence, b, e) for each span: [S, 3]."""
        return torch.stack([self.sentence, self.b, self.e], dim=1)


@dataclass
class Reader:
    """Turns words and labels into the numbers that the model reads."""

    tokenizer: Any  # one of transformers', or anything with the same call
    labels: list[str]
    max_width: int
    window: int = 512  # the longest row that the encoder takes

    def subwords(self, word: Word) -> list[int]:
        if word.text == LINE_END.text:
            return [self.tokenizer.sep_token_id]  # not every vocabulary has a line end
        ids = self.tokenizer.encode(word.space + word.text, add_special_tokens=False)
        return ids or [self.tokenizer.unk_token_id]  # even an invisible word needs a vector

    def row(self, words: Iterable[Word]) -> list[int]:
        ids = [*self.subwords(word) for word in words]  # the star joins the words' lists into one
        return [self.tokenizer.cls_token_id, *ids, self.tokenizer.sep_token_id]

    def batch(self, sentences: Sequence[Sequence[Word]]) -> Batch:
        spans = []
        for i, words in enumerate(sentences):
            # In the row "[CLS] Vor len z is [SEP]", the words start at 1 and 4, and [SEP] at 5.
            starts = list(accumulate((len(self.subwords(word)) for word in words), initial=1))
            for b, e in candidate_spans(words, self.max_width):
                spans.append((i, b, e, starts[b], starts[e + 1] - 1))
        columns = torch.tensor(spans, dtype=torch.long).view(-1, 5).unbind(dim=1)
        return Batch([self.row(words) for words in sentences], *columns)

    def gold_labels(self, sentences: Sequence[Sentence], batch: Batch) -> Tensor:
        """Each span's true label y, [S]. In "Milan is wonderful", all but (0, 0) are no entity."""
        gold = {
            (i, entity.first, entity.last): self.labels.index(entity.label)
            for i, sentence in enumerate(sentences)
            for entity in sentence.entities
        }
        labels = [gold.get((i, b, e), 0) for i, b, e in batch.places().tolist()]
        return torch.tensor(labels, dtype=torch.long)


# ==================================================================================================
# 3. The model
#
# A span is described by the vectors of its two ends and by its length: that is SpanNER (§3.1).
# The ends of an unseen name say little, so S+NER adds the mean vector of the sentence (§3.2.1).
# A small network, F, turns this description into a logit for each label.
# ==================================================================================================


def setting(default: Any, about: str, **rules: Any) -> Any:
    """A flag of `train`. Where it has a `paper` value, the default is ours and not the paper's."""
    return field(default=default, metadata={"about": about, **rules})


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    encoder: str = setting(
        "FacebookAI/roberta-base",
        "a Hugging Face encoder's name or folder, or a saved model to go on from",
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


class SpanModel(nn.Module):
    def __init__(self, encoder: Any, reader: Reader, settings: ModelSettings) -> None:
        super().__init__()
        self.encoder, self.reader = encoder, reader
        self.has_context = settings.method != "spanner"
        d = encoder.config.hidden_size
        z_size = 2 * d + settings.length_size + (d if self.has_context else 0)
        self.length = nn.Embedding(reader.max_width, settings.length_size)
        # F has two layers. With one, c would add the same logits to every span of a sentence.
        self.hidden = nn.Linear(z_size, settings.hidden_size)
        self.dropout = nn.Dropout(settings.dropout)
        self.output = nn.Linear(settings.hidden_size, len(reader.labels))
        self.output.bias.data[0] = 5.0  # about 99% of spans are no entity: start out knowing that

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def encode(self, rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """A vector h for each subword, [B, T, d], and a vector c for each row, [B, d]."""
        longest = max(map(len, rows))
        ids = torch.tensor([row + [0] * (longest - len(row)) for row in rows], device=self.device)
        lengths = torch.tensor([[len(row)] for row in rows], device=self.device)  # [B, 1]
        mask = torch.arange(longest, device=self.device) < lengths  # [B, T] false on the padding

        h = self.encoder(input_ids=ids, attention_mask=mask.long()).last_hidden_state  # Eq. 1
        c = (h * mask[:, :, None]).sum(dim=1) / lengths  # Eq. 5: c = the mean of h
        return h, c

    def classify(self, h: Tensor, c: Tensor, batch: Batch) -> Tensor:
        """F(z): each span's logit for each label, [S, Y]."""
        h_b = h[batch.sentence, batch.b_subword]  # [S, d]
        h_e = h[batch.sentence, batch.e_subword]  # [S, d]
        length = batch.e - batch.b  # [S] 0 for one word
        length = length.clamp(max=self.reader.max_width - 1)  # hyphens can take a span past that
        z_length = self.length(length.to(h.device))  # [S, d'] a learnt vector for each length

        z = [h_b, h_e]  # Eq. 2: z_b = [h_b; h_e]
        z.append(z_length)  # Eq. 3: z = [z_b; z_l]
        if self.has_context:
            z.append(c[batch.sentence])  # Eq. 6: z = [z_b; z_l; c]
        hidden = fn.gelu(self.hidden(torch.cat(z, dim=1)))
        return self.output(self.dropout(hidden)).float()


# ==================================================================================================
# 4. Decoding and F1
#
# Each span is classified alone, so "Milan" and "Milan is" may both claim to be entities. The
# paper settles it greedily (§3.1.3): the surest span wins, and whatever overlaps a winner loses.
# ==================================================================================================


@torch.inference_mode()
def likely_spans(
    model: SpanModel, sentences: Sequence[Sequence[Word]], threshold: float | None
) -> list[list[Span]]:
    """The spans whose best type has a probability of `threshold` or more. They may overlap.

    With no threshold the type must beat "no entity", as in the paper. But models are shy of names
    that they have not seen, so a threshold below 0.5 serves better.
    """
    batch = model.reader.batch(sentences)
    h, c = model.encode(batch.rows)
    probabilities = model.classify(h, c, batch).softmax(dim=1).cpu()  # [S, Y]
    scores, types = probabilities[:, 1:].max(dim=1)  # [S] each; label 0 is "no entity"
    kept = scores >= (probabilities[:, 0] if threshold is None else threshold)

    found: list[list[Span]] = [[] for _ in sentences]
    places, types, scores = batch.places()[kept], types[kept], scores[kept]
    for (i, b, e), y, score in zip(places.tolist(), types.tolist(), scores.tolist(), strict=True):
        found[i].append(Span(b, e, model.reader.labels[1 + y], score))
    return found


def decode(spans: Iterable[Span]) -> list[Span]:
    """The spans that win, in the order of the text.

    >>> decode([Span(0, 1, "ORG", 0.6), Span(0, 0, "LOC", 0.9)])  # "Milan is", "Milan"
    [Span(first=0, last=0, label='LOC', score=0.9)]
    """
    winners: list[Span] = []
    taken: set[int] = set()
    for span in sorted(spans, key=lambda span: (-span.score, span)):
        words = range(span.first, span.last + 1)
        if taken.isdisjoint(words):
            winners.append(span)
            taken.update(words)
    return sorted(winners)


type Found = Sequence[Sequence[tuple[int, int, str, float]]]  # for each sentence, some entities


def f1_score(gold: Found, found: Found) -> dict[str, float]:
    """Entity-level micro-F1: all types are counted together, and both ends and the type must match.

    Every gold entity counts, even one that is too long to be a candidate.

    >>> milan, ada = Span(0, 0, "LOC"), Span(3, 4, "PER")
    >>> f1_score(gold=[[milan, ada], [ada]], found=[[milan], []])
    {'precision': 1.0, 'recall': 0.3333333333333333, 'f1': 0.5, 'entities': 3}
    """
    true = {(i, b, e, label) for i, spans in enumerate(gold) for b, e, label, _ in spans}
    predicted = {(i, b, e, label) for i, spans in enumerate(found) for b, e, label, _ in spans}
    right = len(true & predicted)
    return {
        "precision": right / max(len(predicted), 1),
        "recall": right / max(len(true), 1),
        "f1": 2 * right / max(len(true) + len(predicted), 1),
        "entities": len(true),
    }


def ooe_rate(mentions: set[str], training_mentions: set[str]) -> float:
    """The share of distinct mentions that are no mention in training, as in the paper's Table 1."""
    return len(mentions - training_mentions) / max(len(mentions), 1)


# ==================================================================================================
# 5. The two losses
#
# The first loss, L1, teaches F each span's label. The second, L2, shapes c, which helps only if it
# says what kind of thing the sentence is about. We write a gold entity into short statements, one
# true and some false, and encode them like any sentence. c must be nearest to the true one
# (§3.2.2). Knowing which is true takes the gold label, so prediction uses no template. A
# sentence with two types of entity pulls its one c both ways, and c settles on a mixture.
# ==================================================================================================


def span_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Eq. 4: L1 = Σ CE(F(z), y), over every candidate span. `logits` is [S, Y], and `y` is [S]."""
    return fn.cross_entropy(logits, y, reduction="sum")


def similarities(c: Tensor, statements: Tensor) -> Tensor:
    """The cosine of each entity's c, [E, d], to each label's statements, [E, Y, K, d]: [E, Y]."""
    pooled = statements.mean(dim=2)  # the mean of K wordings keeps the meaning and loses the words
    return fn.cosine_similarity(c[:, None], pooled, dim=2)


def contrastive_loss(similarity: Tensor, temperature: float) -> Tensor:
    """Eq. 7, averaged over the entities: -log( exp(sim(c, t+) / τ) / Σ exp(sim(c, t) / τ) ).

    t+ is the true label's pooled statements, in column 0, and the sum takes in the false labels'
    too. A model that cannot tell four labels apart gets ln 4:

    >>> contrastive_loss(torch.zeros(1, 4), temperature=1.0)
    tensor(1.3863)
    """
    return -(similarity / temperature).log_softmax(dim=1)[:, 0].mean()


# Those are the two losses. The rest of this section writes the statements that L2 needs.

type Template = tuple[str, str]  # one wording for an entity type, and one for "no entity"

TEMPLATES: Sequence[Template] = [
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


def parse_pairs(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",") if item]
    return {key.strip(): value.strip() for key, _, value in pairs}


def fill(template: Template, mention: list[Word], label: str, type_names: str = "") -> list[Word]:
    """The statement that a mention has a label.

    >>> [spell(fill(TEMPLATES[0], [Word("Milan")], label)) for label in ("LOC", "ORG", "O")]
    ['Milan is a location entity.', 'Milan is an organization entity.', 'Milan is not an entity.']
    """
    names = TYPE_NAMES | parse_pairs(type_names)
    name = names.get(label) or names.get(label.upper()) or re.sub("[-_]", " ", label).lower()
    wording = template[1] if label == NO_ENTITY else template[0]
    if name.startswith(tuple("aeio")):  # but "a university"
        wording = wording.replace(" a [TYPE]", " an [TYPE]")
    before, after = (words_of(part.replace("[TYPE]", name)) for part in wording.split("[SPAN]"))
    return before + mention + after


@dataclass(frozen=True, kw_only=True)
class ContrastSettings:
    contrast_weight: float = setting(0.1, "lambda, the weight of the contrastive loss", low=0)
    temperature: float = setting(0.05, "tau, which divides the cosines", low=1e-4, paper=1.0)
    contrast_entities: int = setting(1, "entities drawn in a step; 0 takes all", low=0, paper=0)
    contrast_templates: int = setting(2, "templates drawn in a step; 0 takes all", low=0, paper=0)
    contrast_labels: int = setting(3, "false labels drawn per entity; 0 takes all", low=0, paper=0)
    type_names: str = setting("", "words for labels in templates, as in 'GPE=country,FAC=building'")


class Statements(NamedTuple):
    rows: list[list[int]]  # for each of E entities, K for its true label and K for each false one
    sentence: list[int]  # [E] which sentence holds the entity
    n_templates: int  # K


def draw_statements(
    sentences: Sequence[Sentence],
    templates: Sequence[Template],
    reader: Reader,
    settings: ContrastSettings,
    rng: random.Random,
) -> Statements:
    """The paper takes every entity, template and label at each step. A few of each are enough."""

    def draw[T](items: Sequence[T], n: int) -> Sequence[T]:
        return rng.sample(items, n) if 0 < n < len(items) else items

    entities = [(i, entity) for i, s in enumerate(sentences) for entity in s.entities]
    drawn = draw(entities, settings.contrast_entities)
    templates = draw(templates, settings.contrast_templates)
    rows = []
    for i, entity in drawn:
        false_labels = [label for label in reader.labels if label != entity.label]
        for label in [entity.label, *draw(false_labels, settings.contrast_labels)]:
            for template in templates:
                words = fill(template, sentences[i].mention(entity), label, settings.type_names)
                rows.append(reader.row(words)[: reader.window])
    return Statements(rows, [i for i, _ in drawn], len(templates))


def losses(
    model: SpanModel, sentences: Sequence[Sentence], statements: Statements, temperature: float
) -> tuple[Tensor, Tensor]:
    """L1, summed over the sentences' spans, and L2, summed over their entities."""
    batch = model.reader.batch([sentence.words for sentence in sentences])
    y = model.reader.gold_labels(sentences, batch).to(model.device)
    h, c = model.encode(batch.rows + statements.rows)  # one pass over both is faster than two
    l1 = span_loss(model.classify(h, c, batch), y)
    if not statements.rows:
        return l1, torch.zeros_like(l1)

    by_entity = (len(statements.sentence), -1, statements.n_templates)  # E, Y, K
    statement_vectors = c[len(sentences) :].unflatten(0, by_entity)  # they follow the sentences'
    similarity = similarities(c[statements.sentence], statement_vectors)
    n_entities = sum(len(sentence.entities) for sentence in sentences)
    return l1, n_entities * contrastive_loss(similarity, temperature)  # from a mean to a sum


# ==================================================================================================
# 6. Disguising names and layout (ours, not the paper's)
#
# A second answer to the paper's question. If "Milan" is a location fifty times, the cheapest way to
# lower the loss is to remember it, and the model never learns to read "... is wonderful". So each
# epoch we take that way out from it: "Milan" may turn up as "Mlian" or "Parlin", or in a
# sentence with no capitals. New letters come from a *stock*: the words in names of the same type.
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
    if word.isupper():
        return new.upper()
    return new.lower() if word.islower() else new.capitalize()


def holds_names(sentences: Iterable[Sentence]) -> bool:
    """Whether most entities are names, rather than descriptions such as "human T cells".

    A description's own words are the evidence for its type, so disguising it does harm.
    """
    mentions = [s.mention(entity) for s in sentences for entity in s.entities]
    descriptions = [words for words in mentions if any(word.text.islower() for word in words)]
    return len(descriptions) < len(mentions) / 2


def recased(words: Iterable[Word], case: Callable[[str], str]) -> list[Word]:
    return [replace(word, text=case(word.text)) for word in words]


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
    word_counts = Counter(word.text for s in sentences for word in s.words)
    lettered = {text for text in word_counts if any(map(str.isalpha, text))}
    name_counts: Counter[tuple[str, str]] = Counter()
    stock: dict[str, list[str]] = defaultdict(list)
    for mention, label in ((s.mention(e), e.label) for s in sentences for e in s.entities):
        if (spell(mention), label) not in name_counts:
            stock[label] += [word.text for word in mention if word.text in lettered]
        name_counts[spell(mention), label] += 1

    copies = []
    for sentence in sentences:
        words = list(sentence.words)
        for entity in sentence.entities:
            n = name_counts[spell(sentence.mention(entity)), entity.label]
            spared = spare_rare and rng.random() < 1 / n
            places = [i for i in range(entity.first, entity.last + 1) if words[i].text in lettered]
            chance = rng.random()
            if places and not spared and chance < misspelt + invented:
                [i] = rng.choices(places, [1 / word_counts[words[i].text] for i in places])
                change = misspell if chance < misspelt else invent
                words[i] = replace(words[i], text=change(words[i].text, stock[entity.label], rng))
        if rng.random() < lowered:
            words = recased(words, str.lower)
        copies.append(Sentence(words, sentence.entities))
    return copies


# Layout is disguised for the same reason. A corpus has one tidy sentence at a time, but real text
# runs on, wraps in the middle of a name, and sets names in lists. No rule can tell which of those
# a line end means, so we show the model all of them, and it learns to tell.


def joined(parts: Sequence[Sentence], between: list[Word]) -> Sentence:
    words, entities = list(parts[0].words), list(parts[0].entities)
    for part in parts[1:]:
        words += between
        entities += [entity.shifted(len(words)) for entity in part.entities]
        words += part.words
    return Sentence(words, entities)


def wrapped(sentence: Sentence, line_end: list[Word], rng: random.Random) -> Sentence:
    """The sentence with a line end before about one word in seven."""
    words: list[Word] = []
    moved_to = []
    for word in sentence.words:
        if words and word.space and rng.random() < 1 / 7:
            words += line_end
        moved_to.append(len(words))
        words.append(word)
    entities = [Span(moved_to[e.first], moved_to[e.last], e.label) for e in sentence.entities]
    return Sentence(words, entities)


def name_list(names: Mapping[str, list[list[Word]]], rng: random.Random) -> Sentence:
    """Two to six of the corpus's names, often of one type, as a list or a table's row has them."""
    labels = rng.choices(list(names), k=rng.randint(2, 6))
    if rng.random() < 0.6:
        labels = [labels[0]] * len(labels)
    items = []
    for label in labels:
        name = rng.choice(names[label])
        items.append(Sentence(name, [Span(0, len(name) - 1, label)]))
    return joined(items, [rng.choice([LINE_END, LINE_END, Word(","), Word("|")])])


def laid_out(
    run: Sequence[Sentence], names: Mapping[str, list[list[Word]]], rng: random.Random
) -> Sentence:
    """A run of sentences as one piece of running text. Line ends of its own stay as they are."""
    text = joined(run, [LINE_END] if rng.random() < 0.35 else [])
    if rng.random() < 0.4 and all(word.text != LINE_END.text for word in text.words):
        quoted = [LINE_END, Word(">")]  # as in a reply to an e-mail
        text = wrapped(text, rng.choice([[LINE_END], quoted]), rng)
    if rng.random() < 0.15:  # a list of names goes before or after it
        text = joined(rng.sample([text, name_list(names, rng)], 2), [LINE_END])
    if rng.random() < 0.18:  # shouting, or a headline
        case = str.upper if rng.random() < 0.85 else str.capitalize
        text = Sentence(recased(text.words, case), text.entities)
    return text


def runs_of(sentences: Iterable[Sentence], rng: random.Random) -> Iterator[list[Sentence]]:
    """Neighbouring sentences, in runs of one to six. A run ends early rather than pass 80 words."""
    run: list[Sentence] = []
    wanted = 0
    for sentence in sentences:
        if run and (len(run) == wanted or sum(len(s.words) for s in [*run, sentence]) > 80):
            yield run
            run = []
        if not run:
            wanted = rng.choice([1, 1, 1, 2, 3, 4, 5, 6])
        run.append(sentence)
    yield run


# ==================================================================================================
# 7. Training
#
# Each epoch drops some sentences that have no entity, disguises the names, and joins neighbours, so
# from here on a `Sentence` may hold several. Each batch then takes one step down Eq. 8's gradient.
# ==================================================================================================


class InputError(ValueError):
    """A fault in the user's files or settings: reported as one message, without a traceback."""


@dataclass(frozen=True, kw_only=True)
class Settings(ContrastSettings, ModelSettings):
    epochs: int = setting(0, "passes over the data; 0 fits it to the data", low=0, paper=10)
    batch_size: int = setting(16, "sentences in a step", low=1)
    disguise: bool = setting(True, "vary the names and the layout in training", paper=False)
    empty_share: float = setting(
        0.35, "an epoch's largest share of sentences with no entity", low=0, high=1, paper=1.0
    )
    lr: float | None = setting(
        None, "the encoder's peak rate; unset, 5e-5, or 2e-5 if it is large", low=0, paper=1e-5
    )
    classifier_lr: float = setting(5e-4, "the classifier's peak learning rate", low=0, paper=5e-5)
    freeze_embeddings: bool = setting(True, "do not train the subword embeddings", paper=False)
    threshold: float | None = setting(
        0.3, "the least probability kept; unset, the best label wins", low=0, high=1, paper=None
    )
    seed: int = setting(1, "the seed of every random choice", low=0, high=2**32)


def thinned(sentences: Sequence[Sentence], share: float, rng: random.Random) -> list[Sentence]:
    """Sentences with no entity teach little, so drop some until they are at most `share` of all."""
    empty = [i for i, sentence in enumerate(sentences) if not sentence.entities]
    rng.shuffle(empty)
    dropped: set[int] = set()
    while len(empty) > share * (len(sentences) - len(dropped)):
        dropped.add(empty.pop())
    return [sentence for i, sentence in enumerate(sentences) if i not in dropped]


def epoch_batches(
    sentences: Sequence[Sentence], settings: Settings, rng: random.Random
) -> list[list[Sentence]]:
    """One epoch, shuffled. A step has `batch_size` sentences, however they are laid out."""
    epoch = thinned(sentences, settings.empty_share, rng)
    if not settings.disguise:
        rng.shuffle(epoch)
        return [list(batch) for batch in batched(epoch, settings.batch_size, strict=False)]

    if holds_names(epoch):
        epoch = disguise(epoch, rng)
    names = defaultdict(list)
    for sentence in epoch:
        for entity in sentence.entities:
            names[entity.label].append(sentence.mention(entity))
    runs = list(runs_of(epoch, rng))
    rng.shuffle(runs)

    batches: list[list[Sentence]] = []
    room = 0  # for sentences, in the last batch
    for run in runs:
        while run:
            if not room:
                batches.append([])
                room = settings.batch_size
            part, run = run[:room], run[room:]
            batches[-1].append(laid_out(part, names, rng))
            room -= len(part)
    return batches


def steps_per_epoch(sentences: Sequence[Sentence], settings: Settings) -> int:
    epoch = thinned(sentences, settings.empty_share, random.Random(0))
    return math.ceil(len(epoch) / settings.batch_size)


def fitted_width(sentences: Iterable[Sentence]) -> int:
    """Enough for 99.5% of the entities, but from 6 to 32: a small corpus may lack long names."""
    widths = sorted(e.last - e.first + 1 for s in sentences for e in s.entities)
    return min(max(widths[int(0.995 * len(widths))], 6), 32)


def fitted_epochs(steps: int) -> int:
    """Three, or up to 30 for a small corpus, which needs about 100 steps to be learnt."""
    return min(max(math.ceil(100 / steps), 3), 30)


def make_optimizer(model: SpanModel, settings: Settings, steps: int) -> LambdaLR:
    """AdamW, gentle with the pretrained encoder and bolder with all else, inside its schedule."""
    # Training would move only the embeddings that it meets, and unseen names use the others.
    model.encoder.get_input_embeddings().requires_grad_(not settings.freeze_embeddings)
    lr = settings.lr
    if lr is None:
        lr = 2e-5 if model.encoder.config.hidden_size >= 1024 else 5e-5  # large ones diverge sooner
    new = [weight for name, weight in model.named_parameters() if not name.startswith("encoder.")]
    groups = [
        {"params": model.encoder.parameters(), "lr": lr},
        {"params": new, "lr": settings.classifier_lr},
    ]

    def share_of_peak(step: int) -> float:
        """The rates climb for the first tenth of the steps, and then fall to zero."""
        return min(1, (step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))

    return LambdaLR(torch.optim.AdamW(groups, fused=True), share_of_peak)  # fused: in one pass


def train_epoch(
    model: SpanModel,
    batches: Iterable[list[Sentence]],
    schedule: LambdaLR,
    settings: Settings,
    rng: random.Random,
    templates: Sequence[Template] = TEMPLATES,
    bf16: bool = False,
) -> dict[str, float]:
    """One pass over the data. Returns the mean L1 of a sentence, and the mean L2 of an entity."""
    templates = templates if settings.method == "splusner" else []  # with none, L2 is 0
    total_l1, total_l2, n_sentences, n_entities = 0.0, 0.0, 0, 0
    model.train()  # dropout on
    for sentences in batches:
        statements = draw_statements(sentences, templates, model.reader, settings, rng)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):  # 16-bit products
            l1, l2 = losses(model, sentences, statements, settings.temperature)
        loss = l1 + settings.contrast_weight * l2  # Eq. 8: L = L1 + λ L2
        (loss / settings.batch_size).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)  # tames an odd batch
        if not norm.isfinite():
            raise InputError("the loss is not finite, so training stopped; try a lower --lr")
        schedule.optimizer.step()
        schedule.optimizer.zero_grad()
        schedule.step()

        total_l1 += l1.item()
        total_l2 += l2.item()
        n_sentences += settings.batch_size  # near enough: only the last batch has fewer
        n_entities += sum(len(sentence.entities) for sentence in sentences)
    model.eval()
    return {"l1": total_l1 / n_sentences, "l2": total_l2 / max(n_entities, 1)}


def train_and_score(
    train_file: str, test_file: str, settings: Settings
) -> tuple[SpanModel, dict[str, float]]:
    """Part I from end to end: on a CPU, with sentences that fit the encoder, and saving nothing.

    Try it on "data/sample/train.conll", "data/sample/test.conll" and `Settings()`.
    """
    training, test = read_conll(train_file), read_conll(test_file)
    torch.manual_seed(settings.seed)
    rng = random.Random(settings.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.encoder)
    encoder = transformers.AutoModel.from_pretrained(settings.encoder, use_kernels=False)
    reader = Reader(tokenizer, labels_of(training), settings.max_width or fitted_width(training))
    model = SpanModel(encoder, reader, settings)

    steps = steps_per_epoch(training, settings)
    epochs = settings.epochs or fitted_epochs(steps)
    schedule = make_optimizer(model, settings, steps * epochs)
    for epoch in range(1, epochs + 1):
        batches = tqdm(epoch_batches(training, settings, rng), f"Epoch {epoch}/{epochs}")
        print(train_epoch(model, batches, schedule, settings, rng))

    found = [decode(likely_spans(model, [s.words], settings.threshold)[0]) for s in test]
    return model, f1_score([s.entities for s in test], found)


# That is the whole method, and a first reader may stop here.


# ##################################################################################################
# Part II. The tool
# ##################################################################################################

# ==================================================================================================
# 8. A job's settings; messages and files
# ==================================================================================================


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Reading:
    encoding: str = setting("utf-8", "the encoding of the files read")
    columns: str = setting("", "a table's word and tag columns, as in 2,3; -1 is the last")
    tag_names: str = setting("", "the tags that numbers stand for, as in O,B-PER,I-PER")
    offsets: str = setting("", "what JSON's offsets count", choices=("", "characters", "utf-16"))


@dataclass(frozen=True, kw_only=True)
class Splitting:
    resplit: bool = setting(True, "split a corpus's words as raw text is split", paper=False)
    affixes: str = setting("", "parts of words to split off, as in 'al-,-s'; unset, the data's")
    window: int = setting(128, "the most subwords that the encoder reads at once", low=32)
    link_subwords: int = setting(2, "the subwords read of a URL", low=1, high=16, paper=16)
    natural_spacing: bool = setting(True, "put no space inside a word or before Chinese")


@dataclass(frozen=True, kw_only=True)
class Config(Splitting, Reading, Settings):
    data: str = setting("", "an annotated file, or a folder with train, dev and test files")
    templates: str = setting("", "a file of templates, a pair a line; unset, the ten built in")
    out: str = setting("", "a new or empty folder for the model; unset, a new one under runs/")
    resume: str = setting("", "the folder of an interrupted run, to go on with its settings")
    test: bool = setting(True, "score the test file at the end; turn this off while tuning")
    device: str = setting("auto", "cpu, mps, cuda or cuda:N; auto takes CUDA if there is any")
    precision: str = setting(
        "auto", "auto takes bf16 if the hardware has it", choices=("auto", "fp32", "bf16")
    )

    def __post_init__(self) -> None:
        for item in fields(self):
            value, rule = getattr(self, item.name), item.metadata
            if isinstance(value, Path):
                object.__setattr__(self, item.name, str(value))
            if "choices" in rule and value not in rule["choices"]:
                raise InputError(f"{flag(item.name)} must be one of {rule['choices']}")
            low, high = rule.get("low"), rule.get("high", 10**6)
            if low is not None and value is not None and not low <= value <= high:
                raise InputError(f"{flag(item.name)} must be from {low} to {high}")
        if not all(parse_pairs(self.type_names).values()):
            raise InputError("--type-names must look like 'GPE=country,FAC=building'")


# `--preset paper`, or `Config(data=..., **PAPER)`.
PAPER = {f.name: f.metadata["paper"] for f in fields(Config) if "paper" in f.metadata}
MAX_CHARACTERS = 10_000_000  # in one text; "War and Peace" has about three million
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
type Json = dict[str, Any]


def visible(text: str) -> str:
    """Spell out the characters that a terminal would obey. In JSON, the value stays the same."""
    return CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def process_rank() -> tuple[int, int]:
    """This process's number, and how many there are, as torchrun sets them."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    return int(os.environ.get("RANK", 0)) if processes > 1 else 0, processes


def say(result: str | Json) -> None:
    """Results go to standard output, and notes to standard error."""
    print(visible(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)))


def note(message: str) -> None:
    if process_rank()[0] == 0:
        tqdm.write(visible(message), file=sys.stderr)


def command_line(*arguments: object) -> str:
    program = [sys.argv[0]] if Path(sys.argv[0]).name == "splusner" else [sys.executable, __file__]
    paths = [os.path.relpath(p) if Path(p).is_relative_to(Path.cwd()) else p for p in program]
    return shlex.join([*paths, *map(str, arguments)])


@contextmanager
def blaming(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn the errors that bad input causes into one that names it. Bugs keep their traceback."""
    kinds += InputError, OSError
    try:
        yield
    except kinds as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = f"no {cause}" if isinstance(cause, KeyError) else str(cause)
        raise InputError(f"{what}: {' '.join(reason.split())[:400]}") from error


def require_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} is {text!r:.40}, which is not a string")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} has over {MAX_CHARACTERS:,} characters: split it into several")
    return text


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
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


def read_lines(path: Path, encoding: str, longest: int = -1) -> Iterator[str]:
    """A file's lines, without their endings or a byte order mark."""
    with open_text(path, encoding) as file:
        while line := file.readline(longest):
            if len(line) == longest:
                raise InputError(f"{path} has a line of over {MAX_CHARACTERS:,} characters")
            yield line.removesuffix("\n").removeprefix("\ufeff")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which becomes `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{process_rank()[0]}.partial")
    try:
        with blaming(f"cannot write {path}", RuntimeError, SafetensorError, UnicodeError):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> Json:
    with blaming(path.name, ValueError):
        return json.loads(path.read_text("utf-8"))


def write_json(path: Path, value: Json) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1), "utf-8")


def make_empty_folder(folder: Path, but_for: str = "") -> None:
    with blaming(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if any(path.name != but_for for path in folder.iterdir()):
            raise InputError("it is not empty, and nothing is ever overwritten; choose another")


# ==================================================================================================
# 9. Raw text
#
# A blank line ends a passage. A passage is cut into words, and a long one into windows that fit the
# encoder. Words are small, so that any name is a run of them. A corpus's own words, which we call
# tokens, are split by the same rule, so that the model meets words one way in training and in use.
# ==================================================================================================

# Thai, Lao, Burmese, Khmer, Japanese and Chinese are written without spaces.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
UNSPACED += "\U00020000-\U0003ffff"
NEEDS_NO_SPACE = re.compile(f"[{UNSPACED}\u3001-\u303f\uff01-\uff65]")  # their punctuation too
LETTER = rf"[\p{{L}}\p{{N}}--[{UNSPACED}]]"
MARK = r"[\p{M}\u00ad\u200c\u200d]"  # accents, soft hyphens and joiners
LINK = r"(?i:https?://|www\.)[-A-Za-z0-9_.~:/?#@!$&*+=%]*[-A-Za-z0-9_/#=]"
EMAIL = rf"{LETTER}[{LETTER}_.+\-]{{0,63}}+@[{LETTER}\-]++(?:\.[{LETTER}\-]++)+"
BREAK = r"(?P<line_end>[\t\n\v\f\r\x85\u2028\u2029]\s*)"  # a tab parts things as a line end does
WORD = regex.compile(
    rf"{LINK}|{EMAIL}|(?P<letters>{LETTER}[{LETTER}{MARK}]*)|[^\s\x1c-\x1f\ufeff]{MARK}*|{BREAK}",
    regex.VERSION1,
)
TOKEN = regex.compile(rf"\S+|{BREAK}")
BLANK_LINE = regex.compile(r"(?>\R)\s*?\R")
JOINS = re.compile(
    r"""(?<=\w) (?!['’]s\b) [-_'’./&] \w    # at the "-" of IL-2, but not the "'" of Ada's
      | (?<=\w[-_'’./&]) \w                 # at the "2" of IL-2
      | (?<=[@#]) \w                        # at the "ada" of @ada
      | (?<=['’]) s\b                       # at the "s" of a lone 's""",
    re.VERBOSE,
)
INNER_MARKS = frozenset("-_'’./&")  # these occur inside names, and add nothing to a span's width
type Place = tuple[int, int]  # text[start:end]


class Entity(NamedTuple):
    """An entity by its characters, for people. A `Span` is one by its words, for the model."""

    start: int
    end: int
    label: str
    score: float = 1.0


@dataclass
class Document:
    """A text and its entities. A sentence that comes as tokens has a space between each two."""

    text: str
    entities: list[Entity] = field(default_factory=list)
    tokens: list[Place] | None = None
    lines: Sequence[int] = field(default=(0,), compare=False)  # in its file: a token's, or its own

    @classmethod
    def of_tokens(cls, words: Sequence[str], spans: Iterable[Span] = ()) -> Self:
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        tokens = [(start, following - 1) for start, following in pairwise(starts)]
        entities = [Entity(tokens[s.first][0], tokens[s.last][1], s.label) for s in spans]
        return cls(" ".join(words), entities, tokens)

    def mention(self, entity: Entity) -> str:
        return self.text[entity.start : entity.end]

    def places(self) -> list[Place]:
        """Its tokens or, if it has none, its words."""
        return self.tokens or [m.span() for m in WORD.finditer(self.text) if not m["line_end"]]

    def line_at(self, offset: int) -> int:
        return self.lines[min(bisect_left(self.tokens or [], (offset,)), len(self.lines) - 1)]


def starting_in[E: (Span, Entity)](entities: Sequence[E], start: int, stop: int) -> Sequence[E]:
    """Those of some sorted entities that start from `start` up to `stop`."""
    return entities[bisect_left(entities, (start,)) : bisect_left(entities, (stop,))]


def spans_of(entities: Iterable[Entity], places: Sequence[Place]) -> list[Span]:
    """The entities that begin and end with one of these words or tokens, by their positions."""
    first = {start: i for i, (start, _) in enumerate(places)}
    last = {end: i for i, (_, end) in enumerate(places)}
    whole = [e for e in entities if e.start in first and e.end in last]
    return [Span(first[e.start], last[e.end], e.label, e.score) for e in whole]


@dataclass(slots=True)
class PlacedWord(Word):
    start: int = 0
    end: int = 0


def passages(text: str, gap: regex.Pattern[str] = BLANK_LINE) -> Iterator[Place]:
    """What lies between blank lines, without the white space around it.

    >>> list(passages("Guests:\\nAda\\n\\n Milan\\n"))
    [(0, 11), (14, 19)]
    """
    for start, end in pairwise(chain([0], (m.end() for m in gap.finditer(text)), [len(text)])):
        passage = text[start:end]
        start += len(passage) - len(passage.lstrip())
        yield start, start + len(passage.strip())


def affixes_of(word: str) -> Iterator[tuple[int, str]]:
    """Each place at which a word could be cut, with the prefix or suffix that would come off."""
    for size in range(1, min(len(word), 20)):
        yield size, word[:size] + "-"
        yield len(word) - size, "-" + word[-size:]


@lru_cache(maxsize=8)
def affix_set(affixes: str) -> frozenset[str]:
    return frozenset(affixes.split(","))


def fitted_affixes(documents: Iterable[Document]) -> set[str]:
    """What names share a written word with, as "부산" does with the particle "에서".

    Cutting words costs the encoder its subwords, so an affix must follow or precede a name in at
    least one in 50 of the words that have it. One slip of an annotator's mouse is not enough.
    """
    beside_names: Counter[str] = Counter()
    words: Counter[str] = Counter()
    for document in (d for d in documents if d.tokens is None):
        starts, ends = {e.start for e in document.entities}, {e.end for e in document.entities}
        for match in (m for m in WORD.finditer(document.text) if m["letters"]):
            words[match[0]] += 1
            for cut, affix in affixes_of(match[0]):
                if match.start() + cut in (starts if affix.endswith("-") else ends):
                    beside_names[affix] += 1
    anywhere: Counter[str] = Counter()
    for word, n in words.items():
        anywhere.update({affix: n for _, affix in affixes_of(word) if affix in beside_names})
    return {affix for affix, n in beside_names.items() if 50 * n >= anywhere[affix]}


def split_text(text: str, place: Place, splitting: Splitting) -> Iterator[PlacedWord]:
    """A word is an address, a run of letters and digits, a line end, or any other character.

    >>> [word.text for word in split_text("Milan's fine,\\n@ada 上海", (0, 21), Splitting())]
    ['Milan', "'", 's', 'fine', ',', '\\n', '@', 'ada', '上', '海']
    """
    affixes = affix_set(splitting.affixes)
    for match in WORD.finditer(text, *place):
        start, end = match.span()
        if match["line_end"]:
            yield PlacedWord(**asdict(LINE_END), start=start, end=end)
            continue
        cuts = []
        if splitting.affixes and match["letters"]:
            cuts = sorted({start + i for i, affix in affixes_of(match[0]) if affix in affixes})
        space = "" if JOINS.match(text, start) else " "
        for left, right in pairwise([start, *cuts, end]):
            width = 0 if splitting.resplit and match[0] in INNER_MARKS else 1
            yield PlacedWord(text[left:right], space, width, start=left, end=right)
            space = ""


def split_tokens(
    text: str, tokens: Iterable[Place], splitting: Splitting, whole: bool
) -> Iterator[PlacedWord]:
    """The tokens' words. With `whole`, a span can begin and end only where a token does."""
    for start, end in tokens:
        words = list(split_text(text, (start, end), splitting))
        if not words or (not splitting.resplit and words[0].opens):
            words = [PlacedWord(text[start:end])]
        words[0].start, words[-1].end = start, end  # a token may have invisible edges
        for before, after in pairwise(words) if whole else ():
            before.closes = after.opens = False
        yield from words


def passage_words(
    document: Document, splitting: Splitting, pretokenized: bool = False
) -> Iterator[Iterator[PlacedWord]]:
    """The words of each passage, as the model tags them."""
    text = document.text
    if document.tokens is not None:
        yield split_tokens(text, document.tokens, splitting, whole=True)
        return
    for place in passages(text):
        if pretokenized:
            tokens = (match.span() for match in TOKEN.finditer(text, *place))
            yield split_tokens(text, tokens, splitting, whole=True)
        else:
            yield split_text(text, place, splitting)


def training_sentences(documents: Iterable[Document], splitting: Splitting) -> Iterator[Sentence]:
    """Each passage in the words that tagging would see, with the entities that fit those words."""
    for document in documents:
        if document.tokens is None:
            parts = [list(words) for words in passage_words(document, splitting)]
        else:
            parts = [list(split_tokens(document.text, document.tokens, splitting, whole=False))]
        for words in filter(None, parts):
            entities = starting_in(document.entities, words[0].start, words[-1].end + 1)
            spans = spans_of(entities, [(word.start, word.end) for word in words])
            named = {i for span in spans for i in range(span.first, span.last + 1)}
            for i, word in enumerate(words):
                # A corpus that tags the token "@ada" as O has said nothing of "ada" alone.
                if document.tokens and not word.space and i not in named:
                    word.opens = False
            yield Sentence(list(words), spans)


class Window[W: Word](NamedTuple):
    """Words that fit the encoder. Its neighbours overlap it, so that no span is cut in two."""

    first: int  # the position of its first word in the whole text
    words: list[W]
    low: float  # It decides the spans whose middle is at `low` or later, and before `high`. So a
    high: float  # span in an overlap counts once, from the window with more of its context.


def windows[W: Word](words: Iterable[W], reader: Reader, first: int = 0) -> Iterator[Window[W]]:
    """The words in windows, which overlap by a span's width, or by a third at most."""
    room = reader.window - 2  # for [CLS] and [SEP]
    held: list[W] = []
    size, low = 0, -math.inf
    for word in words:
        if size + len(reader.subwords(word)) > room:
            overlap, size, width = 0, 0, 0
            for kept in reversed(held[1:]):
                width += kept.width
                if width > reader.max_width or size + len(reader.subwords(kept)) > room // 3:
                    break
                overlap, size = overlap + 1, size + len(reader.subwords(kept))
            following = first + len(held) - overlap
            border = following + (overlap - 1) / 2
            yield Window(first, held, low, border)
            first, held, low = following, held[len(held) - overlap :], border
        held.append(word)
        size += len(reader.subwords(word))
    yield Window(first, held, low, math.inf)


def cut_to_fit(sentences: Iterable[Sentence], reader: Reader) -> Iterator[Sentence]:
    """Sentences that fit the encoder, each with the entities that lie wholly inside it."""
    for sentence in sentences:
        for first, words, *_ in windows(sentence.words, reader):
            stop = first + len(words)
            inside = [e for e in starting_in(sentence.entities, first, stop) if e.last < stop]
            yield Sentence(words, [entity.shifted(-first) for entity in inside])


# ==================================================================================================
# 10. Annotated files
#
# A file is JSON, CoNLL-U, or a table with a word a row. The README states every rule below. Where
# they leave two readings, the readers stop with the file, the line and the flag that settles it.
# ==================================================================================================

FORMATS = "splusner reads CoNLL, TSV and CSV with a word a row, CoNLL-U, JSON and JSON Lines"
TAG = re.compile(r"(?i)O|[BIMELSU][-_].+")
TAG_HEADING = re.compile(
    r"(?i)(\w+[ _-])?(tag|label|ner?|entity|type|class|bio|iob2?|annotation)s?"
)
WORD_HEADING = re.compile(r"(?i)words?|tokens?|form|text")
ID_HEADING = re.compile(r"(?i)(sent(ence)?|doc(ument)?)[ _-]?(#|id|idx|index|no\.?|num|number)?")
ENTITY_TAG = re.compile(r"(?i)(?:^|\|)(?:NE|name|ner)=([^|]*)")  # in CoNLL-U's MISC
ID, FORM, LEMMA, UPOS, XPOS, FEATS, HEAD, DEPREL, DEPS, MISC = range(10)  # CoNLL-U's columns
NOT_TAGS = {  # what else people put where tags go
    r"^\[.*\]$| (O|[BI]-.+)( |$)": f"a cell holds a list of several tags; {FORMATS}",
    r"^[(*].*[*)]$|^\*$": "the tags are brackets, as in OntoNotes: convert them to B-PER and O",
    r"^\w+=": "{!r} is an attribute and not a tag; CoNLL-U needs ten columns and no --columns",
    r"^-?\d+$": "the tags are numbers, and {} needs a name from --tag-names",
    r"^$": "a tag is missing",
    r"^\w\w+-[BI]$|^[BIMELSU][-_]$|^(?!-$)\W+$": "cannot read {!r} as a tag like B-PER",
}


class Tagged(NamedTuple):
    lines: Sequence[int]
    words: Sequence[str]
    tags: Sequence[str]


class BadLine(Exception):
    """Holds a line's number, and what is wrong with it."""


def check_tags(tags: Iterable[tuple[int, str]]) -> None:
    """Each of these tags, which come with their lines, must have a single reading."""
    first_use: dict[str, int] = {}
    for line, tag in tags:
        first_use.setdefault(tag, line)
    prefixed = any(parse_tag(tag)[0] not in ("", "O") for tag in first_use)
    for tag, line in first_use.items():
        if tag == "0" and not all(map(str.isdecimal, first_use)):
            raise BadLine(line, "the digit 0 stands in place of the letter O")
        for pattern, cause in NOT_TAGS.items():
            if re.search(pattern, tag):
                raise BadLine(line, cause.format(tag))
        if prefixed and not parse_tag(tag)[0]:
            raise BadLine(line, f"cannot read {tag!r} as a tag like B-PER, or a heading like tag")


def tagged_documents(sentences: Sequence[Tagged], reading: Reading) -> Iterator[Document]:
    """If each word is one character, and some are spaces, they spell a text, as in KLUE."""
    names = {str(i): name.strip() for i, name in enumerate(reading.tag_names.split(",")) if name}
    sentences = [s._replace(tags=[names.get(tag, tag) for tag in s.tags]) for s in sentences]
    check_tags(pair for s in sentences for pair in zip(s.lines, s.tags, strict=True))
    distinct = {word for sentence in sentences for word in sentence.words}
    spelt_out = all(len(word) <= 1 for word in distinct) and distinct & {"", " "}
    for lines, words, tags in sentences:
        spans = tags_to_spans(tags)
        if spelt_out:
            text = "".join(word or " " for word in words)
            yield Document(text, [Entity(s.first, s.last + 1, s.label) for s in spans], None, lines)
        else:
            yield replace(Document.of_tokens(words, spans), lines=lines)


def split_cells(lines: Sequence[str]) -> list[list[str]]:
    """Cells end at the first of tab, semicolon and comma that most lines hold, or at spaces."""
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    common = [mark for mark in "\t;," if sum(mark in line for line in filled) > len(filled) / 2]
    mark = common[0] if common else "\t"
    # CoNLL's quotes are bare. A spreadsheet's come in pairs, and some cell has needed them.
    quotes = [cell for line in lines if '"' in line for cell in line.split("\t") if '"' in cell]
    paired = all(re.fullmatch('"([^"]|"")*+"', cell) for cell in quotes)
    needed = any(re.search('[",;]|^(O|[BI]-.+)$', cell[1:-1]) for cell in quotes)
    rows = []
    for number, line in enumerate(lines, 1):
        if mark == "\t" and "\t" not in line.rstrip():
            cells = re.findall("[^ ]+", line.rstrip())
            if len(cells) == 1 and line.startswith(" "):
                cells.insert(0, "")  # the word is a space
        elif '"' in line and (mark != "\t" or (paired and needed)):
            try:
                [cells] = csv.reader(
                    [line.strip(" ")], delimiter=mark, skipinitialspace=True, strict=True
                )
            except csv.Error as error:
                raise BadLine(number, f"a quoted cell must close on its line ({error})") from None
        else:
            cells = line.split(mark)
        rows.append([cell.strip() or cell.strip(" ") for cell in cells])  # a word may be a \xa0
    return rows


@dataclass
class Table:
    header: list[str]
    rows: dict[int, list[str]]  # by line number, and all of one width
    starts: set[int]  # the rows that follow a blank line
    skipped: Counter[str]

    @cached_property
    def columns(self) -> list[tuple[str, ...]]:
        return list(zip(*self.rows.values(), strict=True))

    def headed(self, heading: re.Pattern[str]) -> list[int]:
        names = self.header[: len(self.columns)]
        return [i for i, name in enumerate(names) if heading.fullmatch(name)]


def find_header(rows: Mapping[int, list[str]]) -> int:
    """The line, above every tag, with headings such as `word` and `tag`, or else 0.

    Where tags have prefixes, one of the two is enough, as the line could be no row.
    """
    cells_used = Counter(chain.from_iterable(set(map(tuple, rows.values()))))
    prefixed = any(TAG.fullmatch(cell) and len(cell) > 1 for cell in cells_used)
    for number, cells in rows.items():
        if any(map(TAG.fullmatch, cells)):
            break
        heads_words = any(map(WORD_HEADING.fullmatch, cells))
        heads_tags = any(map(TAG_HEADING.fullmatch, cells))
        if (heads_words and heads_tags) or (prefixed and (heads_words or heads_tags) and cells[1:]):
            return number
        heading = TAG_HEADING.fullmatch(cells[-1])
        if heading and not heading[1] and cells_used[heading[0]] == 1:
            advice = "if it is a header, call the words' column `word`; if not, add a header"
            raise BadLine(number, f"{heading[0]!r} could be a heading or a type: {advice}")
    return 0


def parse_table(lines: Sequence[str]) -> Table:
    every = dict(enumerate(split_cells(lines), 1))
    rows = {n: cells for n, cells in every.items() if "".join(cells).strip()}
    rows = {n: cells for n, cells in rows.items() if cells[0] != "-DOCSTART-"}
    plain = {n: cells for n, cells in rows.items() if not re.match(r"#+(\s|$|.*=)", lines[n - 1])}
    widths = Counter(map(len, (plain or rows).values()))
    width = max(sorted(widths, reverse=True), key=widths.__getitem__, default=0)
    top = find_header(plain)
    last_cells = {cells[-1] for cells in plain.values()}

    def is_comment(number: int, cells: list[str]) -> bool:
        """`# key = value` is one anywhere, and `# ...` above a sentence, unless it has a tag."""
        if re.match(r"#+ [\w.:-]+ = ", lines[number - 1]):
            return True
        has_tag = cells[-1] in last_cells or any(map(TAG.fullmatch, cells[1:]))
        is_row = len(cells) == width and (has_tag or lines[number - 1].startswith("#\t"))
        return at_start and number not in plain and not is_row

    table, at_start = Table(rows.get(top, []), {}, set(), Counter()), True
    for number, cells in every.items():
        if number not in rows:
            at_start = True
        elif is_comment(number, cells):
            table.skipped["comment"] += 1
        elif number <= top or cells == table.header:
            table.skipped["header" if cells == table.header else "title"] += 1
        elif any(cells[width:]):
            raise BadLine(number, "too many columns: a word with spaces needs tabs, or CSV quotes")
        elif len(cells) < width and "\t" not in lines[number - 1]:
            raise BadLine(number, "a tag is missing")
        else:
            table.rows[number] = (cells + [""] * width)[:width]
            if at_start:
                table.starts.add(number)
            at_start = False
    return table


def tag_columns(table: Table) -> list[int]:
    """The columns that are meant as tags, since most of their cells are. All will have to be."""
    columns, options = table.columns, []
    for i, column in enumerate(columns):
        n_tags = sum(1 for cell in column if TAG.fullmatch(cell))
        n_tags += n_tags and column.count("-") + column.count("_")  # these may stand for O
        is_chunks = i < len(columns) - 1 and not {"B-NP", "I-NP"}.isdisjoint(column)
        if n_tags > len(column) / 2 and not is_chunks:
            options.append(i)
    if options[1:] and options[0] == 0 and not all(map(TAG.fullmatch, columns[0])):
        del options[0]  # words, some of which look like tags
    last = [len(columns) - 1] if {"O", "o", "0"}.intersection(columns[-1]) else []
    return options or table.headed(TAG_HEADING) or last


def the_tag_column(table: Table, predicted: bool) -> int:
    columns, options = table.columns, tag_columns(table)
    if not options or len(columns) == 1:
        if len(columns) > 1:  # the last column may show the true cause
            cells = zip(table.rows, columns[-1], strict=True)
            check_tags((line, cell) for line, cell in cells if len(cell) > 1)
        raise InputError(f"no column of tags such as O or B-PER stands beside the words; {FORMATS}")
    if predicted:  # as for conlleval, unless a column of dashes could mean that nothing was found
        dashes = options[-1] < len(columns) - 1 and set(columns[-1]) <= {"-", "_"}
        options = [options[-1], len(columns) - 1] if dashes else options[-1:]
    else:
        options = [i for i in options if set(columns[i]) - {"O", "o", "-", "_"}] or options[-1:]
    if len(options) > 1:
        shown = [f"column {i + 1} ({' '.join([*dict.fromkeys(columns[i])][:4])})" for i in options]
        setting = "--predicted-columns" if predicted else "--columns"
        raise InputError(f"{' or '.join(shown[:4])} could be the tags: give {setting} WORD,TAG")
    return options[0]


def is_id(column: Sequence[str]) -> bool:
    return all(cell in ("", "-", "_") or re.search(r"\d", cell) for cell in set(column))


def the_word_column(table: Table, tag: int) -> int:
    """The one that is headed so, or the first that holds neither IDs nor one value a sentence."""
    columns = table.columns
    others = [i for i in range(len(columns)) if i != tag]
    headed = [i for i in table.headed(WORD_HEADING) if i != tag and any(columns[i])]
    steps = [(a, b) for a, b in pairwise(table.rows) if b not in table.starts]
    wordy = [i for i in others if not is_id(columns[i])]
    varied = [i for i in wordy if any(table.rows[a][i] != table.rows[b][i] for a, b in steps)]
    lettered = [i for i in others if any(map(str.isalpha, "".join(columns[i])))]  # such as "M8"
    headed.sort(key=lambda i: table.header[i].lower() == "text")  # that may be the whole sentence
    if not (options := headed or varied or wordy or lettered):
        raise InputError("no column holds words; if they are all numbers, give --columns WORD,TAG")
    return options[0]


def numbered_starts(table: Table, i: int, headed: bool) -> list[int]:
    """The lines at which column i begins a sentence, as it numbers either sentences or words."""
    ids = list(table.columns[i])
    for row in range(1, len(ids)):
        ids[row] = ids[row] or ids[row - 1]  # a spreadsheet may give a number only once
    cells = dict(zip(table.rows, ids, strict=True))
    steps = [(b, cells[a], cells[b]) for a, b in pairwise(cells) if b not in table.starts]
    changes = [line for line, above, cell in steps if cell != above]
    if headed or not changes:
        return changes

    def number(cell: str) -> int:
        return int(re.findall(r"\d{1,18}", "0 " + cell)[-1])

    first = number(next(iter(cells.values())))
    restarts = [line for line, _, cell in steps if number(cell) == first]
    if len(changes) == len(steps):
        return restarts
    if any(number(cell) not in (first, number(above) + 1) for _, above, cell in steps):
        return changes
    if set(restarts).isdisjoint(changes):
        advice = "add a header that calls it sentence_id, or blank lines between sentences"
        raise InputError(f"column {i + 1} could number the words or the sentences: {advice}")
    return restarts


def read_table(lines: Sequence[str], given: str, predicted: bool) -> tuple[list[Tagged], str]:
    table = parse_table(lines)
    if not (columns := table.columns):
        return [], "a table"
    if given:
        if not re.fullmatch(r"-?[1-9]\d*,-?[1-9]\d*", given):
            raise InputError("--columns must look like 2,3: the words' column, then the tags'")
        word, tag = (n - 1 if n > 0 else len(columns) + n for n in map(int, given.split(",")))
        if word == tag or not (0 <= word < len(columns) and 0 <= tag < len(columns)):
            raise InputError(f"--columns must name two of its {len(columns)} column(s)")
    else:
        tag = the_tag_column(table, predicted)
        word = the_word_column(table, tag)

    headed = table.headed(ID_HEADING)
    unheaded = [i for i in range(word) if i != tag and is_id(columns[i])]
    if any(table.header[i].lower().startswith("sent") for i in headed):
        unheaded = []
    starts = table.starts | {*numbered_starts(table, i, i in headed) for i in headed + unheaded}
    numbers = list(table.rows)
    cuts = [i for i, number in enumerate(numbers) if number in starts]
    parts = [slice(*pair) for pair in pairwise([*cuts, len(numbers)])]
    how = f"a table with words in column {word + 1} and tags in column {tag + 1}"
    how += "".join(f", skipping {n} {kind} line(s)" for kind, n in table.skipped.items())
    return [Tagged(numbers[part], columns[word][part], columns[tag][part]) for part in parts], how


@dataclass
class Tree:
    """A sentence of CoNLL-U."""

    lines: dict[int, list[str]]  # every line's cells, comments included, by its number
    rows: list[list[str]]  # those of `lines` that are words
    entities: list[Span]

    @property
    def words(self) -> list[str]:
        return [row[FORM] for row in self.rows]


def misc_tags(rows: Iterable[list[str]]) -> list[str]:
    return [tag[1] if (tag := ENTITY_TAG.search(row[MISC])) else NO_ENTITY for row in rows]


def parse_conllu(lines: Iterable[str], source: object) -> list[Tree]:
    trees = []
    for filled, block in groupby(enumerate(lines, 1), key=lambda item: bool(item[1].strip())):
        if filled:
            numbered = {number: line.split("\t") for number, line in block}
            for number, cells in numbered.items():
                if not cells[ID].startswith("#") and len(cells) != 10:
                    raise InputError(f"{source}, line {number}: expected 10 columns between tabs")
            rows = [cells for cells in numbered.values() if cells[ID].isdecimal()]
            trees.append(Tree(numbered, rows, tags_to_spans(misc_tags(rows))))
    if not any(tree.rows for tree in trees):
        raise InputError(f"{source} holds no sentence")
    return trees


def json_records(text: str) -> Iterator[tuple[int, Any]]:
    """Each value in a file, with its line. An array of records gives each of them."""
    gap, decoder = re.compile(r"[\s,]*"), json.JSONDecoder()
    in_array = re.match(r"\s*\[(?=\s*[\[{])", text)
    at, counted, line = in_array.end() if in_array else 0, 0, 1
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text[at] == "]":
            at, in_array = at + 1, None
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise BadLine(line, f"this is not valid JSON ({error})") from None
        yield line, value
    if in_array:
        raise BadLine(line, "the file ends before its array does")


def in_characters(text: str, entities: list[Entity], unit: str, line: int) -> list[Entity]:
    """JavaScript counts an emoji as two. Offsets that fit the words only that way need a flag."""
    if unit == "characters" or max(text, default="") <= "\uffff":
        return entities
    units = accumulate((2 if character > "\uffff" else 1 for character in text), initial=0)
    index = {position: i for i, position in enumerate(units)}
    moved = [e._replace(start=index.get(e.start, -1), end=index.get(e.end, -1)) for e in entities]
    if unit == "utf-16":
        return moved
    places = Document(text).places()
    if len(spans_of(moved, places)) > len(spans_of(entities, places)):
        advice = "give --offsets utf-16 if they do, and --offsets characters if not"
        raise BadLine(line, f"the offsets seem to count UTF-16 units: {advice}")
    return entities


def located(text: str, names: Mapping[str, str], placed: list[Entity], line: int) -> list[Entity]:
    """Each place where a name's whole words occur outside other entities, longer names first."""
    matches = [match for match in WORD.finditer(text) if not match["line_end"]]
    positions = defaultdict(list)
    for i, match in enumerate(matches):
        positions[match[0]].append(i)
    taken = {i for entity in placed for i in range(entity.start, entity.end)}
    found: list[Entity] = []
    for name in sorted(names, key=len, reverse=True):
        words, n_before = [m[0] for m in WORD.finditer(name) if not m["line_end"]], len(found)
        for i in positions[words[0]] if words else ():
            run = matches[i : i + len(words)]
            characters = range(run[0].start(), run[-1].end())
            if [match[0] for match in run] == words and taken.isdisjoint(characters):
                found.append(Entity(characters.start, characters.stop, names[name]))
                taken.update(characters)
        if len(found) == n_before:
            raise BadLine(line, f"{name!r} does not occur as whole words outside other entities")
    return found


def text_document(text: str, items: list[Any], reading: Reading, line: int) -> Document:
    """A text with its entities, from doccano's, Prodigy's, spaCy's or our own JSON."""
    entities, stated = [], []
    names: dict[str, str] = {}
    for item in items:
        match item:
            case {"answer": answer} if answer != "accept":
                cause = "its spans are answered one by one, so the text is only partly annotated"
                raise BadLine(line, cause)
            case (
                [int(start), int(end), str(label)]
                | {"start": int(start), "end": int(end), "label": str(label)}
                | {"start_offset": int(start), "end_offset": int(end), "label": str(label)}
            ):
                entities.append(Entity(start, end, label.strip()))
                stated.append(item.get("text") if isinstance(item, dict) else None)
            case {"text": str(name), "label": str(label)} if not {"start", "end"} & item.keys():
                if names.setdefault(name, label.strip()) != label.strip():
                    raise BadLine(line, f"{name!r} has two types: give offsets for one of them")
            case _:
                needs = "a start, an end and a type, or a text and a label"
                raise BadLine(line, f"an entity needs {needs}: {item!r:.80}")
    if stated != [text[e.start : e.end] for e in entities]:  # its own mentions settle the unit
        entities = in_characters(text, entities, reading.offsets, line)
    for i, (start, end, label, _) in enumerate(entities):
        if not 0 <= start < end <= len(text) or not (mention := text[start:end]).strip():
            raise BadLine(line, f"the offsets {start} to {end} are outside the text, or empty")
        if stated[i] not in (None, mention):
            raise BadLine(line, f"{start} to {end} is {mention!r}, not {stated[i]!r}")
        start += len(mention) - len(mention.lstrip())
        entities[i] = Entity(start, start + len(mention.strip()), label)
    entities = sorted(entities + (located(text, names, entities, line) if names else []))
    for one, other in pairwise(entities):
        if other.start < one.end:
            raise BadLine(line, f"two entities overlap: {one[:3]} and {other[:3]}")
    return Document(text, entities, None, [line])


def read_json_records(text: str, reading: Reading) -> tuple[list[Document], str]:
    tagged, documents, keys_used, skipped = [], [], set(), 0
    wanted = '"tokens" with "ner_tags", or "text" with a list of "entities"'
    for line, record in json_records(text):
        match record:
            case [str(text), dict(annotations)]:  # spaCy's pair
                record = {"text": text, **annotations}
        if type(record) is not dict:
            raise BadLine(line, f"a record needs {wanted}")
        lists = {key: value for key, value in record.items() if type(value) is list}
        word_key = next((k for k in ("tokens", "words") if k in lists), "")
        tag_key = next((k for k in ("ner_tags", "tags", "labels") if k in lists), "")
        key = next((k for k in ("entities", "spans", "label", "labels") if k in lists), "")
        words, tags = lists.get(word_key, [None]), lists.get(tag_key, [None])
        has_text = type(record.get("text")) is str
        has_tokens = words + tags and {*map(type, words + tags)} <= {str, int}
        is_empty = words == tags == [] and not (has_text and record["text"])
        if is_empty or record.get("answer", "accept") != "accept":
            skipped += 1
        elif has_tokens and not (has_text and key == "entities"):
            if len(words) != len(tags):
                raise BadLine(line, f"there are {len(words)} words and {len(tags)} tags")
            tagged.append(Tagged([line] * len(words), [*map(str, words)], [*map(str, tags)]))
            keys_used.add(f'"{word_key}" and "{tag_key}"')
        elif has_text and (key or "answer" in record):  # Prodigy leaves out an empty list
            documents.append(text_document(record["text"], lists.get(key, []), reading, line))
            keys_used.add(f'"text" and "{key or "spans"}"')
        else:
            raise BadLine(line, f"a record needs {wanted}")
    documents += tagged_documents(tagged, reading)
    how = f"JSON with {', and '.join(sorted(keys_used))}"
    how += f", skipping {skipped} empty or unaccepted record(s)" if skipped else ""
    return sorted(documents, key=lambda document: document.lines[0]), how


def check_types(documents: Iterable[Document]) -> None:
    """Refuse two spellings of what may be one type, such as PER and per."""
    spellings = {"o": NO_ENTITY, "": NO_ENTITY}
    for label, line in {e.label: d.line_at(e.start) for d in documents for e in d.entities}.items():
        plain = unicodedata.normalize("NFKC", label).lower().strip(".,;\u200b ")
        if (other := spellings.setdefault(plain, label)) != label or other == NO_ENTITY:
            raise BadLine(line, f"the type {label!r} is ambiguous beside {other!r}")


def parse_documents(
    lines: Sequence[str], path: Path, reading: Reading, predicted: bool = False
) -> tuple[list[Document], str]:
    """A file's documents, and in a few words how it was read."""
    text = "\n".join(lines)
    miscs = (line.rpartition("\t")[2] for line in lines if line.count("\t") == MISC)
    tagged, how = [], ""
    if not reading.columns and any(map(ENTITY_TAG.search, miscs)):
        how = "CoNLL-U with words in FORM and tags in MISC"
        for tree in (tree for tree in parse_conllu(lines, path) if tree.rows):
            numbers = [number for number, cells in tree.lines.items() if cells[ID].isdecimal()]
            tagged.append(Tagged(numbers, tree.words, misc_tags(tree.rows)))
    try:
        with blaming(str(path)):
            if re.match(r'\s*+([\[{]\s*+)++"([^"\t\n\\]|\\.)*+"\s*[:,\]]', text):
                documents, how = read_json_records(text, reading)
            else:
                if not tagged:
                    tagged, how = read_table(lines, reading.columns, predicted)
                documents = list(tagged_documents(tagged, reading))
            check_types(documents)
    except BadLine as error:
        raise InputError("{}, line {}: {}".format(path, *error.args)) from None
    if not documents:
        raise InputError(f"{path} holds no sentence")
    return documents, how


def read_documents(path: Path, reading: Reading, predicted: bool = False) -> list[Document]:
    lines = list(read_lines(path, reading.encoding))
    documents, how = parse_documents(lines, path, reading, predicted)
    unit = "text(s)" if documents[0].tokens is None else "sentence(s)"
    note(f"Read {len(documents):,} {unit} from {path}, as {how}.")
    return documents


def as_json(document: Document, entities: Iterable[Entity]) -> Json:
    listed = [
        dict(start=e.start, end=e.end, text=document.mention(e), label=e.label, score=e.score)
        for e in entities
    ]
    return {"text": document.text, "entities": listed}


def words_and_tags(document: Document) -> tuple[list[str], list[str]]:
    tokens = document.places()
    tags = [NO_ENTITY] * len(tokens)
    for first, last, label, _ in spans_of(document.entities, tokens):
        tags[first : last + 1] = [f"B-{label}"] + [f"I-{label}"] * (last - first)
    return [document.text[start:end] for start, end in tokens], tags


def format_documents(documents: Sequence[Document]) -> tuple[str, str]:
    """A file's text and its suffix: CoNLL if that reads back the same, and JSON Lines if not."""
    records, table = [], []
    for document in documents:
        if document.tokens is None:
            records.append(as_json(document, document.entities))
            continue
        words, tags = words_and_tags(document)
        records.append({"tokens": words, "ner_tags": tags})
        table += [*map("{}\t{}\n".format, words, tags, strict=True), "\n"]
    with suppress(InputError):
        lines = [line.removeprefix("\ufeff") for line in re.split("\r\n?|\n", "".join(table))]
        read_back, _ = parse_documents(lines, Path(), Reading())
        unscored = [replace(d, entities=[Entity(*e[:3]) for e in d.entities]) for d in documents]
        if read_back == unscored:
            return "".join(table), ".conll"
    return "".join(visible(json.dumps(r, ensure_ascii=False)) + "\n" for r in records), ".jsonl"


# ==================================================================================================
# 11. Corpora
#
# Finding and fetching a corpus's splits, scoring one, and dealing out new ones.
# ==================================================================================================

type Corpus = dict[str, list[Document]]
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
    with blaming(f"cannot read the sources of {folder}", KeyError):
        sources = read_json(folder / "sources.json")["splits"]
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


def mentions_of(documents: Iterable[Document]) -> set[str]:
    return {document.mention(entity) for document in documents for entity in document.entities}


def types_of(documents: Iterable[Document]) -> Counter[str]:
    return Counter(entity.label for document in documents for entity in document.entities)


def read_corpus(data: str | Path, reading: Reading, need: str = "") -> Corpus:
    """A folder's splits by name. A lone file is the split that we `need`, or goes by its name."""
    path = Path(data)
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
    corpus = {split: read_documents(file, reading) for split, file in files.items()}
    main = need or next(iter(files))
    if not mentions_of(corpus[main]):
        raise InputError(f"{files[main]} holds no entity")
    return corpus


def note_unknown_types(gold: Iterable[Document], labels: Iterable[str], split: str) -> None:
    if unknown := sorted(types_of(gold).keys() - set(labels)):
        note(f"Types that are only in {split} count as missed: {', '.join(unknown)}")


def require_shared_type(gold: Iterable[Document], labels: Iterable[str]) -> None:
    """If no gold type can be found, a score would mean nothing."""
    wanted, ours = sorted(types_of(gold)), sorted(set(labels) - {NO_ENTITY})
    if ours and wanted and set(ours).isdisjoint(wanted):
        raise InputError(
            f"the data has the types {', '.join(wanted)}, and none of {', '.join(ours)}. To score "
            f"one as another, give `evaluate` a flag such as --rename {ours[0]}={wanted[0]}"
        )


def evaluate(
    documents: Sequence[Document],
    found: Sequence[Sequence[Entity]],
    training: Sequence[Document] = (),
) -> Json:
    """Scores overall and per type and, given the training data, recall on seen and unseen names."""
    gold = [document.entities for document in documents]
    scores: Json = {**f1_score(gold, found), "types": {}}
    for label in sorted({e.label for entities in chain(gold, found) for e in entities}):
        sides = ([[e for e in each if e.label == label] for each in side] for side in (gold, found))
        scores["types"][label] = f1_score(*sides)
    known = mentions_of(training)
    for name, seen in [("seen", True), ("unseen", False)] if training else []:
        part = [[e for e in d.entities if (d.mention(e) in known) == seen] for d in documents]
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

    def census(some: Iterable[str]) -> Counter[tuple[str, bool]]:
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
            touched = mentions[i] | mentions[j]
            rest = totals - census(touched)
            swap(i, j)
            after = rest + census(touched)
            if gap(after) <= gap(totals):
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
    reached = ooe_rate(mentions_of(corpus["test"]), mentions_of(corpus["train"]))
    if abs(reached - rate) > 0.02:
        raise InputError(f"found no split at {rate}; the nearest was {reached:.2f}")
    return corpus


# ==================================================================================================
# 12. Going fast
#
# Part I takes any tokenizer, encoder and linear layer that have the usual calls. These do the same
# sums with less work: no padding, fewer bits a number, and no wait for transformers to be imported.
# ==================================================================================================


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and cpu_has("avx512_bf16")


def choose_device(name: str) -> torch.device:
    """Apple's GPU must be asked for: it keeps a graph for each shape, and ours are seldom alike."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name += f":{os.environ.get('LOCAL_RANK', 0)}"  # under torchrun, each process has its own
    with blaming(f"cannot use --device {name}", RuntimeError, AssertionError):
        return torch.zeros(1, device=name).device


class WordTokenizer:
    """Encodes one word at a time, and remembers it. A word gets at most 16 subwords."""

    def __init__(self, backend: tokenizers.Tokenizer, markers: Json, splitting: Splitting) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # "[SEP]" in a text is plain text
        self.backend, self.splitting = backend, splitting
        self.markers = {key: markers[key] for key in ("cls_token", "sep_token", "unk_token")}
        ids = map(backend.token_to_id, self.markers.values())
        self.cls_token_id, self.sep_token_id, self.unk_token_id = ids
        self.encode = lru_cache(maxsize=100_000)(self.encode_anew)

    def encode_anew(self, text: str, add_special_tokens: bool) -> list[int]:
        word = text.removeprefix(" ")
        if self.splitting.natural_spacing and NEEDS_NO_SPACE.match(word):
            text = word
        is_link = word.lower().startswith(("http://", "https://"))  # its start says all there is
        clean = unicodedata.normalize("NFC", text[:500]).encode(errors="replace").decode()
        ids = self.backend.encode(clean, add_special_tokens=add_special_tokens).ids
        return ids[: self.splitting.link_subwords if is_link else 16]


class Encoded(NamedTuple):
    last_hidden_state: Tensor  # [B, T, d]


class LoadedLinear(nn.Linear):
    def reset_parameters(self) -> None:
        """Its weights will be loaded, so drawing random ones would only take time."""


class LinearGelu(LoadedLinear):
    def forward(self, input: Tensor) -> Tensor:
        return fn.gelu(super().forward(input))


class PackedLayer(nn.Module):
    """BERT's layer, on the rows' N subwords laid end to end. Only attention needs them apart."""

    def __init__(self, d: int, inner: int, heads: int, dropout: float, eps: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.qkv, self.mix = LoadedLinear(d, 3 * d), LoadedLinear(d, d)
        self.up, self.down = LinearGelu(d, inner), LoadedLinear(inner, d)
        self.norm_1, self.norm_2 = nn.LayerNorm(d, eps), nn.LayerNorm(d, eps)

    def attend(self, qkv: Tensor, length: int, apart: Tensor | None) -> Tensor:
        """Attention within rows of one length, but not between subwords that are `apart`."""
        by_row = qkv.view(len(qkv) // length, length, 3, self.heads, -1)
        q, k, v = by_row.permute(2, 0, 3, 1, 4).unbind()  # [rows, heads, length, head size] each
        if qkv.is_cpu and not qkv.requires_grad and apart is None:
            attended = fn.scaled_dot_product_attention(q, k, v)
        else:  # the fused call has a slow backward pass on a CPU, and plans each shape on a GPU
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            if apart is not None:
                scores = scores.masked_fill(apart, -math.inf)
            attended = scores.softmax(dim=-1) @ v
        return attended.transpose(1, 2).reshape(len(qkv), -1)

    def forward(self, x: Tensor, groups: list[tuple[int, int]], apart: Tensor | None) -> Tensor:
        """`groups` has the number and the length of each run of rows that are equally long."""
        parts = self.qkv(x).split([n * length for n, length in groups])
        attended = [
            self.attend(part, length, apart)
            for part, (_, length) in zip(parts, groups, strict=True)
        ]
        x = self.norm_1(x + self.dropout(self.mix(torch.cat(attended))))
        return self.norm_2(x + self.dropout(self.down(self.up(x))))


PACKED_NAMES = {  # from transformers' names for the weights of BERT and DistilBERT, to ours
    r"embeddings\.(word|position|token_type)_embeddings": r"\1s",
    r"embeddings\.LayerNorm": "norm",
    r"(encoder|transformer)\.layer\b": "layers",
    r"attention\.(?:self\.)?([qkv])(uery|ey|alue|_lin)": r"\1",
    r"attention\.(output\.dense|out_lin)": "mix",
    r"attention\.output\.LayerNorm|sa_layer_norm": "norm_1",
    r"intermediate\.dense|ffn\.lin1": "up",
    r"output\.dense|ffn\.lin2": "down",
    r"output\.LayerNorm|output_layer_norm": "norm_2",
}


def is_packable(layout: Json) -> bool:
    """Whether an encoder, by its config.json, is made of BERT's original layers."""
    family = layout.get("model_type") in ("bert", "distilbert", "roberta", "xlm-roberta")
    return family and layout.get("hidden_act", layout.get("activation")) == "gelu"


def first_position(layout: Json) -> int:
    """RoBERTa numbers its positions from just after the padding's id."""
    return layout["pad_token_id"] + 1 if "roberta" in layout["model_type"] else 0


class PackedBert(nn.Module):
    """BERT, DistilBERT, RoBERTa or XLM-R with no padding, and no dropout inside attention."""

    def __init__(self, layout: Json, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        ours = {}
        for name, weight in weights.items():
            for pattern, replacement in PACKED_NAMES.items():
                name = re.sub(pattern, replacement, name)
            ours[name] = weight
        for name in [name for name in ours if ".q." in name]:  # one product is faster than three
            three = [ours.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
            ours[name.replace(".q.", ".qkv.")] = torch.cat(three)

        inner, d = ours["layers.0.up.weight"].shape
        heads = layout.get("num_attention_heads") or layout["n_heads"]
        depth = layout.get("num_hidden_layers") or layout["n_layers"]
        dropout = layout.get("hidden_dropout_prob") or layout.get("dropout") or 0
        eps = layout.get("layer_norm_eps", 1e-12)
        embedding = partial(nn.Embedding.from_pretrained, freeze=False)
        self.first_position = first_position(layout)
        self.words = embedding(ours["words.weight"])
        self.positions = embedding(ours["positions.weight"])
        types = ours.get("token_types.weight")
        self.token_types = None if types is None else embedding(types)
        self.norm, self.dropout = nn.LayerNorm(d, eps), nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            PackedLayer(d, inner, heads, dropout, eps) for _ in range(depth)
        )
        self.load_state_dict(ours, assign=True)

    def get_input_embeddings(self) -> nn.Module:
        return self.words

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Encoded:
        row, position = attention_mask.nonzero(as_tuple=True)  # [N] each
        x = self.words(input_ids[row, position]) + self.positions(position + self.first_position)
        if self.token_types is not None:
            x = x + self.token_types.weight[0]
        x = self.dropout(self.norm(x))
        lengths = attention_mask.sum(dim=1).tolist()
        groups, apart = [(len(list(rows)), n) for n, rows in groupby(lengths)], None
        if not x.is_cpu and len(x) <= 2048:  # a GPU would rather do one big product than many
            groups, apart = [(1, len(x))], row[:, None] != row
        for layer in self.layers:
            x = layer(x, groups, apart)
        return Encoded(x.new_zeros(*input_ids.shape, x.shape[1]).index_put_((row, position), x))


class BoundedEncoder(nn.Module):
    """Any encoder, with a bound on what a training step keeps for its backward pass.

    The paper's setting encodes thousands of statements in a step. Past `most_subwords`, we encode
    them in pieces, keep nothing of a piece but its result, and encode it again for its gradient.
    """

    most_subwords = 4096

    def __init__(self, network: Any, layout: Json) -> None:
        super().__init__()
        self.network, self.layout = network, layout
        self.config = SimpleNamespace(hidden_size=layout.get("hidden_size") or layout["dim"])

    def get_input_embeddings(self) -> nn.Module:
        return self.network.get_input_embeddings()

    def encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.network(input_ids=ids, attention_mask=mask).last_hidden_state

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Encoded:
        if not self.training or input_ids.numel() <= self.most_subwords:
            return Encoded(self.encode(input_ids, attention_mask))
        lengths, order = attention_mask.sum(dim=1).sort(descending=True, stable=True)
        pieces, done = [], 0
        while done < len(order):
            longest = int(lengths[done])
            rows = order[done : done + max(self.most_subwords // longest, 1)]
            piece = input_ids[rows, :longest], attention_mask[rows, :longest]
            h = checkpoint(self.encode, *piece, use_reentrant=False)
            pieces.append(fn.pad(h, (0, 0, 0, input_ids.shape[1] - longest)))
            done += len(rows)
        return Encoded(torch.cat(pieces)[order.argsort()])


def int8_product(
    weight: Tensor, scale: Tensor, bias: Tensor | None, gelu: bool
) -> Callable[[Tensor], Tensor]:
    """A function that multiplies bytes, in which 128 stands for zero, by a matrix of integers."""
    onednn = torch.ops.onednn
    matrix = onednn.qlinear_prepack(weight, None), scale, torch.zeros_like(scale).long(), bias
    result: Any = 1.0, 0, torch.float32, "gelu" if gelu else "none", [], "none"
    return lambda x: onednn.qlinear_pointwise.default(x, 1.0, 128, *matrix, *result)


def row_scales(x: Tensor, top: int) -> Tensor:
    """What each row must be divided by for its largest number to be `top`."""
    largest = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
    return largest.clamp_(min=1e-6).div_(top)


class Int8Linear(nn.Module):
    """A linear layer as a product of 8-bit integers, for tagging on a CPU.

    Inputs and weights are scaled to fill their bits, and the scales come back out of the product. A
    few input features are huge in every sentence and would leave no bits for the others, so we
    shrink them and grow their weights to match (SmoothQuant), judging by a `sample` of inputs.

    A `LinearGelu`'s input has been through a layer norm, and is steady enough to take its scale
    from the sample too, which lets the product apply GELU as it goes. Other inputs get a scale for
    each subword. Neither kind depends on the batch, so no text affects its neighbours.
    """

    ZERO = torch.tensor(128.5)  # the half makes cutting off the fraction round to the nearest

    def __init__(self, linear: nn.Linear, sample: Tensor, bits: int) -> None:
        super().__init__()
        self.gelu, sample = isinstance(linear, LinearGelu), sample.flatten(0, -2)
        size = sample.norm(dim=0) + 1e-6
        self.gain = (size / size.median()).clamp(min=1).rsqrt()
        if self.gelu:
            self.gain *= 127 / (1.2 * (sample * self.gain).abs().max())  # 1.2: room to spare
        weight = linear.weight * (1 / self.gain)
        scale = row_scales(weight, top=2 ** (bits - 1) - 1)
        integers = weight.mul_(1 / scale).round_().to(torch.int8)
        scale = scale.flatten()
        self.offset = torch.zeros_like(scale) if linear.bias is None else linear.bias.data.clone()
        self.multiply = int8_product(integers, scale, self.offset if self.gelu else None, self.gelu)

    def forward(self, x: Tensor) -> Tensor:
        if self.gelu:
            scaled = torch.addcmul(self.ZERO, x, self.gain).clamp_(1, 255)
            return self.multiply(scaled.to(torch.uint8))
        scaled = x * self.gain
        scale = row_scales(scaled, top=127)
        y = self.multiply(scaled.mul_(scale.reciprocal()).add_(self.ZERO).to(torch.uint8))
        return torch.addcmul(self.offset, y, scale, out=y)


def int8_bits(device: torch.device) -> int:
    """The bits that an int8 weight can have here, or 0. CPUs without VNNI overflow on all 8.

    torch does not promise the calls in `int8_product`, so we try them before we rely on them.
    """
    for bits in (8, 7) if device.type == "cpu" and cpu_has("avx2") else ():
        top = 2 ** (bits - 1) - 1
        with suppress(AttributeError, RuntimeError, TypeError):
            weight = torch.full((64, 64), top, dtype=torch.int8)
            multiply = int8_product(weight, torch.ones(64), None, gelu=False)
            if (multiply(torch.full((64, 64), 255, dtype=torch.uint8)) == 64 * 127 * top).all():
                return bits
    return 0


SAMPLE = words_of("Ada Quill said that Milan is wonderful , but the 2 of us never went there .")


@torch.no_grad()
def to_int8(model: SpanModel, bits: int) -> None:
    """Tag one sentence to sample each linear layer's inputs. The last layer is small, and stays."""
    layers = {m: name for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    samples: dict[nn.Module, Tensor] = {}
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, x: samples.__setitem__(layer, x[0]))
    likely_spans(model, [SAMPLE], None)
    for layer, name in layers.items():
        layer._forward_pre_hooks.clear()
        if layer in samples and layer is not model.output:
            model.set_submodule(name, Int8Linear(layer, samples[layer], bits))


@torch.no_grad()
def choose_float(model: SpanModel, precision: str) -> str:
    """For auto, bf16 if the hardware has it, as emulation is slow, and the encoder runs in it."""
    device = model.device
    fastest = "bf16" if has_bf16(device) else "fp32"
    chosen = fastest if precision == "auto" else precision
    if not isinstance(model.encoder.network, PackedBert):  # an encoder that cannot run fails now
        ids = torch.tensor([model.reader.row(SAMPLE)], device=device)
        try:
            with torch.autocast(device.type, torch.bfloat16, enabled=chosen == "bf16"):
                model.encoder(ids, torch.ones_like(ids))
        except (RuntimeError, ValueError) as error:
            if precision == "auto":
                return choose_float(model, "fp32")
            raise InputError(f"the encoder does not run in {chosen}: {error}") from error
    return chosen


# ==================================================================================================
# 13. Tagging, saving and loading
#
# There is one way from a text to its entities, for `predict`, `evaluate`, dev scores and `explain`:
# cut it into windows, get each window's likely spans from Part I, and let Part I decode them.
# ==================================================================================================

FORMAT = 3
MANIFEST = "splusner.json"
BUILDING = threading.Lock()  # transformers patches torch while it builds a model


def plain_network(build: Callable[..., Any], source: object, **options: object) -> Any:
    """An encoder from transformers, in fp32, that runs no code from anywhere else."""
    with BUILDING:
        network = build(source, dtype=torch.float32, attn_implementation="eager", **options)
    if getattr(network, "pooler", None) is not None:
        network.pooler = nn.Identity()  # BERT's own sentence vector, which S+NER does not use
    return network


def pretrained_tokenizer(config: Config) -> WordTokenizer:
    load = partial(transformers.AutoTokenizer.from_pretrained, trust_remote_code=False)
    tokenizer: Any = load(config.encoder)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError("its tokenizer's files are missing")
    markers = tokenizer.special_tokens_map
    has_markers = markers.keys() >= {"cls_token", "sep_token", "unk_token"}
    if not has_markers or not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("it needs a fast tokenizer with BERT's markers, such as [CLS] and [SEP]")
    if getattr(tokenizer, "do_lower_case", False):  # the default, if no file says otherwise
        capitals = sum(piece[:1].isupper() for piece in tokenizer.get_vocab())
        if capitals > 0.01 * len(tokenizer):
            tokenizer = load(config.encoder, do_lower_case=False)
    backend = tokenizer.backend_tokenizer
    if config.natural_spacing and "Metaspace" in str(backend.pre_tokenizer):  # it spaces each word
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    return WordTokenizer(backend, markers, config)


def pretrained_encoder(name: str) -> BoundedEncoder:
    settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if settings.is_encoder_decoder or getattr(settings, "is_decoder", False):
        raise InputError("it has a decoder, and S+NER needs an encoder alone, such as BERT")
    build = transformers.AutoModel.from_pretrained
    network = plain_network(build, name, trust_remote_code=False, use_kernels=False)
    layout = json.loads(settings.to_json_string(use_diff=False))
    if is_packable(layout):
        network = PackedBert(layout, network.state_dict())
    return BoundedEncoder(network, layout)


def saved_encoder(folder: Path, weights: Mapping[str, Tensor]) -> BoundedEncoder:
    layout, prefix = read_json(folder / "config.json"), re.compile(r"^encoder\.(network\.)?")
    weights = {prefix.sub("", name): w for name, w in weights.items() if prefix.match(name)}
    if is_packable(layout):
        return BoundedEncoder(PackedBert(layout, weights), layout)
    settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    network = plain_network(transformers.AutoModel.from_config, settings, trust_remote_code=False)
    network.load_state_dict(weights, assign=True)
    return BoundedEncoder(network, layout)


def saved_tokenizer(folder: Path, splitting: Splitting) -> WordTokenizer:
    with blaming("tokenizer.json", Exception):  # tokenizers raises nothing narrower
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return WordTokenizer(backend, read_json(folder / "tokenizer_config.json"), splitting)


def span_model(
    encoder: BoundedEncoder, tokenizer: WordTokenizer, labels: list[str], config: Config
) -> SpanModel:
    return SpanModel(encoder, Reader(tokenizer, labels, config.max_width, config.window), config)


def read_manifest(folder: Path) -> Json:
    manifest = read_json(folder / MANIFEST)
    if manifest["format"] > FORMAT:
        raise InputError(f"its format, {manifest['format']}, needs a newer splusner")
    if manifest["format"] == 1:  # such a model keeps its tuned threshold, and the input it knows
        settings = manifest["settings"]
        del settings["tune_threshold"]
        settings.update(threshold=manifest["threshold"], link_subwords=16, natural_spacing=False)
        settings.update(disguise=False, contrast_labels=0)
        manifest["int8_bits"] = 8 if manifest["int8_is_safe"] else 0
    return manifest


def read_checkpoint(folder: Path) -> tuple[Json, dict[str, Tensor]]:
    """A manifest and its weights. A run that is still training may replace both as we read."""
    while True:
        manifest = read_manifest(folder)
        try:
            return manifest, load_file(folder / manifest["weights"])
        except OSError, RuntimeError:
            if read_manifest(folder)["weights"] == manifest["weights"]:
                raise


def renamed_labels(labels: Iterable[str], rename: Mapping[str, str]) -> list[str]:
    """What each label becomes. A type that is renamed to nothing becomes "no entity"."""
    types = [label for label in labels if label != NO_ENTITY]
    if unknown := sorted(rename.keys() - set(types)):
        raise InputError(f"--rename: there is no {', '.join(unknown)} among {', '.join(types)}")
    return [rename.get(label, label) or NO_ENTITY for label in labels]


class Merging(nn.Module):
    """An output layer with fewer labels, whose probabilities are sums of the original ones."""

    def __init__(self, output: nn.Module, groups: list[list[int]]) -> None:
        super().__init__()
        self.output, self.groups = output, groups

    def forward(self, x: Tensor) -> Tensor:
        logits = self.output(x).float()
        return torch.stack([logits[:, group].logsumexp(dim=1) for group in self.groups], dim=1)


@dataclass
class Tagger:
    model: SpanModel
    config: Config
    templates: Sequence[Template] = tuple(TEMPLATES)
    precision: str = "fp32"
    int8_bits: int = 0  # the weights' bits at which int8 kept this model's dev F1, if it did
    as_saved: tuple[list[str], dict[str, Tensor]] | None = None  # if `load` rounded or renamed
    progress: Callable[[int], object] | None = None  # is told of the words as they are tagged

    @property
    def labels(self) -> list[str]:
        return self.model.reader.labels

    def computing(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.precision == "bf16")

    def predict(
        self, texts: Iterable[str], threshold: float | None = None, pretokenized: bool = False
    ) -> list[Json]:
        """For each text, {"text", "entities"}; `text[start:end]` is an entity's mention."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            texts = [texts]
        documents = [Document(require_text(text, f"text {i}")) for i, text in enumerate(texts)]
        found = self.find(documents, threshold, pretokenized)
        return list(map(as_json, documents, found, strict=True))

    def evaluate(self, data: str | Path, threshold: float | None = None, **reading: str) -> Json:
        """The scores on an annotated file, or on a folder's test file, as `evaluate --json`."""
        corpus = read_corpus(data, Reading(**reading), need="test")
        require_shared_type(corpus["test"], self.labels)
        note_unknown_types(corpus["test"], self.labels, "the data")
        return self.score(corpus["test"], corpus.get("train", ()), threshold)

    def score(
        self,
        gold: Sequence[Document],
        training: Sequence[Document] = (),
        threshold: float | None = None,
    ) -> Json:
        return evaluate(gold, list(self.find(gold, threshold)), training)

    def find(
        self,
        documents: Iterable[Document],
        threshold: float | None = None,
        pretokenized: bool = False,
    ) -> Iterator[list[Entity]]:
        """Each document's entities, as soon as they are known."""
        for likely in self.candidates(documents, threshold, pretokenized):
            yield [likely[span] for span in decode(likely)]

    def candidates(
        self, documents: Iterable[Document], threshold: float | None, pretokenized: bool = False
    ) -> Iterator[dict[Span, Entity]]:
        """Each document's likely spans, which may overlap, and what they are in characters."""
        least = self.config.threshold if threshold is None else threshold
        if least is not None and not 0 <= least <= 1:
            raise InputError("--threshold must be from 0 to 1")

        def tagged_windows() -> Iterator[tuple[int, Window[PlacedWord], list[Span]]]:
            """Enough windows at a time to batch well, and so few that memory does not grow."""
            for chunk in batched(self.windows(documents, pretokenized), 1024, strict=False):
                numbers, some = zip(*chunk, strict=True)
                spans = self.likely_spans([window.words for window in some], least)
                yield from zip(numbers, some, spans, strict=True)

        for _, group in groupby(tagged_windows(), key=lambda item: item[0]):
            likely = {}
            for _, (first, words, low, high), spans in group:
                for span in spans:
                    if low <= first + (span.first + span.last) / 2 < high:
                        place = words[span.first].start, words[span.last].end
                        likely[span.shifted(first)] = Entity(*place, span.label, span.score)
            yield likely

    def windows(
        self, documents: Iterable[Document], pretokenized: bool
    ) -> Iterator[tuple[int, Window[PlacedWord]]]:
        """Every window, with its document's number. Each document has one, even if it is empty."""
        for number, document in enumerate(documents):
            n_words = 0
            for words in passage_words(document, self.config, pretokenized):
                for window in windows(words, self.model.reader, first=n_words):
                    n_words = window.first + len(window.words)
                    yield number, window

    def likely_spans(
        self, sentences: Sequence[Sequence[Word]], threshold: float | None
    ) -> list[list[Span]]:
        """Part I's, in batches of like length that fit a CPU's cache or fill a GPU."""
        budget = 512 if self.model.device.type == "cpu" else 16384
        sizes = {i: len(self.model.reader.row(words)) for i, words in enumerate(sentences) if words}
        batches: list[list[int]] = []
        for i in sorted(sizes, key=sizes.__getitem__):
            if not batches or sizes[i] * (len(batches[-1]) + 1) > budget:
                batches.append([])
            batches[-1].append(i)
        found: list[list[Span]] = [[] for _ in sentences]
        for batch in batches:
            with self.computing():
                spans = likely_spans(self.model, [sentences[i] for i in batch], threshold)
            for i, some in zip(batch, spans, strict=True):
                found[i] = some
            if self.progress:
                self.progress(sum(len(sentences[i]) for i in batch))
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
        if not (folder / MANIFEST).exists():
            tokenizer = self.model.reader.tokenizer
            with replacing(folder / "tokenizer.json") as draft:
                draft.write_text(tokenizer.backend.to_str(), "utf-8")
            write_json(folder / "tokenizer_config.json", tokenizer.markers)
            write_json(folder / "config.json", self.model.encoder.layout)
        labels, weights = self.as_saved or (self.labels, self.model.state_dict())
        with replacing(folder / name) as draft:
            save_file({key: weight.contiguous() for key, weight in weights.items()}, draft)
            draft.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read
        manifest = {"format": FORMAT, "weights": name, "settings": asdict(self.config)}
        manifest |= dict(labels=labels, templates=self.templates, int8_bits=self.int8_bits)
        write_json(folder / MANIFEST, manifest)
        for path in stale:
            with suppress(PermissionError):  # Windows keeps a file that a reader has mapped
                path.unlink()

    @classmethod
    def load(
        cls,
        folder: str | Path,
        device: str = "auto",
        precision: str = "auto",
        rename: Mapping[str, str] | None = None,
    ) -> Self:
        """A saved model. `rename={"person": "PER", "product": ""}` renames and drops types."""
        folder, place = Path(folder), choose_device(device)
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} holds no model: it has no {MANIFEST}")
        kinds = KeyError, ValueError, RuntimeError, SafetensorError
        with torch.random.fork_rng(devices=[]):  # new layers draw their weights, to no purpose
            with blaming(f"cannot open the model in {folder}", *kinds):
                manifest, weights = read_checkpoint(folder)
                config, labels = Config(**manifest["settings"]), manifest["labels"]
                encoder, tokenizer = saved_encoder(folder, weights), saved_tokenizer(folder, config)
            model = span_model(encoder, tokenizer, labels, config)
        own = {name: weight for name, weight in weights.items() if not name.startswith("encoder.")}
        with blaming(f"the weights in {folder} do not fit `SpanModel` as it is now", RuntimeError):
            model.load_state_dict(encoder.state_dict(prefix="encoder.") | own, assign=True)
        tagger = cls(model.to(place).eval(), config, manifest["templates"])
        tagger.int8_bits = manifest["int8_bits"]
        tagger.set_precision(precision)
        if rename:
            tagger.rename(rename)
        if rename or tagger.precision != "fp32":
            tagger.as_saved = labels, weights
        return tagger

    def set_precision(self, precision: str) -> None:
        model, bits = self.model, int8_bits(self.model.device)
        if precision not in ("auto", "fp32", "bf16", "int8"):
            raise InputError("--precision must be auto, fp32, bf16 or int8")
        if precision == "int8" and not bits:
            raise InputError(f"int8 runs only on an x86 CPU with AVX2, not on this {model.device}")
        if precision == "int8" or (precision == "auto" and 0 < self.int8_bits <= bits):
            precision = "int8"
            to_int8(model, bits)
        else:
            precision = choose_float(model, precision)
        for layer in model.encoder.modules() if precision == "bf16" else ():
            if isinstance(layer, nn.Linear):
                layer.bfloat16()  # once, where autocast would do it for each batch
        self.precision = precision

    def rename(self, rename: Mapping[str, str]) -> None:
        renamed = renamed_labels(self.labels, rename)
        labels = list(dict.fromkeys(renamed))
        if len(labels) == 1:
            raise InputError("--rename drops every type")
        groups = [[i for i, name in enumerate(renamed) if name == label] for label in labels]
        self.model.set_submodule("output", Merging(self.model.output, groups))
        self.model.reader.labels = labels


# ==================================================================================================
# 14. A training job
#
# What surrounds Part I's loop: checks before any slow step, a folder that is never overwritten,
# going on from a saved model, checkpoints that survive a kill, and processes under torchrun.
# ==================================================================================================

RUNS = Path("runs")
RESUME = "resume.pt"  # a folder holds this until its run has finished
LOCK = ".lock"
ENOUGH_ENTITIES = 100  # with fewer in dev, luck moves F1 more than an epoch does
INHERITED = ["method", "length_size", "hidden_size", "resplit", "link_subwords", "natural_spacing"]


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


def paragraphs(document: Document, gap: regex.Pattern[str]) -> Iterator[Document]:
    """A text in parts, none of which ends inside an entity."""
    if document.tokens is not None:
        yield document
        return
    within = {i for e in document.entities for i in range(e.start + 1, e.end)}
    starts = sorted({start for start, _ in passages(document.text, gap)} - within | {0})
    for start, stop in pairwise([*starts, len(document.text)]):
        inside = starting_in(document.entities, start, stop)
        entities = [Entity(e.start - start, e.end - start, e.label) for e in inside]
        if document.text[start:stop].strip():
            yield Document(document.text[start:stop], entities, None, document.lines)


def hold_out_dev(documents: Sequence[Document], seed: int) -> Corpus:
    """A seeded tenth of the sentences or paragraphs, or of the lines if those are few."""
    parts = [*paragraphs(document, BLANK_LINE) for document in documents]
    if len(parts) < 10:
        parts = [*paragraphs(document, regex.compile(r"\R")) for document in documents]
    if len(parts) == 1:
        raise InputError("the data has no sentence breaks: put a blank line after each")
    order = random.Random(seed).sample(range(len(parts)), len(parts))
    order.sort(key=lambda i: not parts[i].entities)  # so that both splits get some
    held = set(order[1::10])
    note(f"No dev file: holding out {len(held)} of {len(parts)} training sentences in its place.")
    train = [part for i, part in enumerate(parts) if i not in held]
    return {"train": train, "dev": [parts[i] for i in sorted(held)]}


def with_unmarked_types(saved: Tagger, documents: Sequence[Document]) -> list[Document]:
    """Corrections, with the saved model's own entities of the types that nobody looked for.

    A few false ORGs that a person deleted are a correction. Ten or more, with not one ORG marked,
    mean that the data is silent on the type, and to train on that silence would unteach it.
    """
    absent = set(saved.labels[1:]) - types_of(documents).keys()
    if not absent:
        return list(documents)
    found = list(saved.find(documents))
    for document, entities in zip(documents, found, strict=True):
        taken = {i for e in document.entities for i in range(e.start, e.end)}
        entities[:] = [e for e in entities if taken.isdisjoint(range(e.start, e.end))]
    counts = Counter(e.label for entities in found for e in entities)
    unmarked = sorted(label for label in absent if counts[label] >= 10)
    if unmarked:
        note(f"The data marks no {' or '.join(unmarked)}, so the saved model's own are kept there.")
    return [
        replace(d, entities=sorted(d.entities + [e for e in entities if e.label in unmarked]))
        for d, entities in zip(documents, found, strict=True)
    ]


def inherited_model(saved: Tagger, labels: list[str], config: Config) -> SpanModel:
    """A model that starts with all that a saved one knows of these labels."""
    model = span_model(saved.model.encoder, saved.model.reader.tokenizer, labels, config)
    weights, fresh = saved.model.state_dict(), model.state_dict()
    lengths = torch.arange(config.max_width).clamp(max=saved.config.max_width - 1)
    weights["length.weight"] = weights["length.weight"][lengths]
    for name in "output.weight", "output.bias":
        for row, label in enumerate(saved.labels):
            if label in labels:
                fresh[name][labels.index(label)] = weights[name][row]
        weights[name] = fresh[name]
    model.load_state_dict(weights)
    return model


def fitted_config(config: Config, documents: Sequence[Document], saved: Tagger | None) -> Config:
    """The settings with what a saved model fixes, and with the affixes that the data needs."""
    affixes = fitted_affixes(documents)
    if saved:
        kept = {name: getattr(saved.config, name) for name in INHERITED}
        for name, value in kept.items():
            if getattr(config, name) not in (value, getattr(Config, name)):
                raise InputError(f"the saved model's {flag(name)} is {value}, and cannot change")
        config = replace(config, window=min(config.window, saved.config.window), **kept)
        affixes |= affix_set(saved.config.affixes) - {""}
    return replace(config, affixes=config.affixes or ",".join(sorted(affixes)))


def shares_a_type(saved: Tagger | None, documents: Iterable[Document]) -> bool:
    """Whether the data goes on with a saved model's task. If not, it is a new task."""
    return saved is not None and not types_of(documents).keys().isdisjoint(saved.labels)


def new_tagger(
    config: Config, documents: Sequence[Document], saved: Tagger | None = None
) -> Tagger:
    """A model that is ready to be trained on these documents."""
    config = fitted_config(config, documents, saved)
    sentences = list(training_sentences(documents, config))
    labels = labels_of(sentences)
    if labels == [NO_ENTITY]:
        raise InputError("no training entity begins and ends with a word")
    width = max(fitted_width(sentences), saved.config.max_width if saved else 0)
    config = replace(config, max_width=config.max_width or width)
    if saved:
        if shares_a_type(saved, documents):
            labels[1:] = sorted({*labels[1:], *saved.labels[1:]})
        model = inherited_model(saved, labels, config)
    else:
        with blaming(f"cannot use the encoder {config.encoder}", ValueError, ImportError):
            encoder, tokenizer = pretrained_encoder(config.encoder), pretrained_tokenizer(config)
        positions = encoder.layout.get("max_position_embeddings", 512)
        positions -= max(first_position(encoder.layout), 2)  # RoBERTa's kin skip two, as it does
        config = replace(config, window=min(config.window, positions))
        model = span_model(encoder, tokenizer, labels, config)
    model.to(choose_device(config.device)).eval()
    return Tagger(model, config, precision=choose_float(model, config.precision))


def training_examples(documents: Sequence[Document], tagger: Tagger) -> list[Sentence]:
    """The documents in the model's words and windows. Says if some entities are out of reach."""
    config, reader = tagger.config, tagger.model.reader
    sentences = list(training_sentences(documents, config))
    mentions = [s.mention(entity) for s in sentences for entity in s.entities]
    total = types_of(documents).total()
    if misfits := total - len(mentions):
        note(f"{misfits} of {total} training entities end inside a word or cross a blank line.")

    def is_candidate(mention: list[Word]) -> bool:
        fits = len(reader.row(mention)) <= reader.window
        return fits and (0, len(mention) - 1) in candidate_spans(mention, reader.max_width)

    if too_long := sum(not is_candidate(mention) for mention in mentions):
        problem = f"{too_long} of {total} training entities are too long to be learnt"
        problem += f" with --max-width {config.max_width} and --window {config.window}"
        if too_long == len(mentions):
            raise InputError(problem)
        note(f"{problem}.")
    return list(cut_to_fit(sentences, reader))


def seed_torch(seed: int, device: torch.device) -> None:
    """As `torch.manual_seed`, which would reset the caller's other GPUs too."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Sum gradients in one order, so that a seed fixes the result. Then leave torch as it was."""
    filling = torch.utils.deterministic  # of new tensors with NaN, which is slow
    mode, fill = torch.get_deterministic_debug_mode(), filling.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode(mode or "warn")
    filling.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        filling.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


@contextmanager
def all_processes(model: SpanModel) -> Iterator[None]:
    """Under torchrun, each process takes a share of a batch, and their gradients are summed."""
    device, distributed = model.device, torch.distributed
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


def run_epoch(
    tagger: Tagger, examples: Sequence[Sentence], schedule: LambdaLR, epoch: int
) -> dict[str, float]:
    """Train on this process's share of each batch. An epoch has its own seed, for `--resume`."""
    model, config, (rank, processes) = tagger.model, tagger.config, process_rank()
    rng = random.Random(f"{config.seed} {epoch}")
    batches = epoch_batches(examples, config, rng)
    seed = rng.getrandbits(32) + rank
    seed_torch(seed, model.device)
    # Every process must step, so one with no share repeats a row. A disguise may need a cut.
    shares = [list(cut_to_fit(rows[rank::processes] or rows[:1], model.reader)) for rows in batches]
    title, pause = f"Epoch {epoch + 1}/{config.epochs}", 0.2 if sys.stderr.isatty() else 30
    bar = tqdm(shares, title, leave=False, mininterval=pause, disable=rank > 0, unit="step")
    bf16 = tagger.precision == "bf16"
    return train_epoch(model, bar, schedule, config, random.Random(seed), tagger.templates, bf16)


def copy_of_weights(model: SpanModel) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def blend(tagger: Tagger, old: Mapping[str, Tensor], corpus: Corpus) -> None:
    """Move the weights from a saved model's towards the trained ones only as far as is needed.

    A few corrections are learnt at the cost of much else, and a point between the two models keeps
    most of both. Of the points that have learnt them, we take the nearest, or a large dev's best.
    """
    new = copy_of_weights(tagger.model)
    corrections = random.Random(0).sample(corpus["train"], min(len(corpus["train"]), 200))
    dev_decides = corpus["dev"] is not corpus["train"]
    dev_decides &= types_of(corpus["dev"]).total() >= ENOUGH_ENTITIES

    def move(share: float) -> None:
        for name, weight in tagger.model.named_parameters():
            weight.data.copy_(old[name].lerp(new[name], share))

    after = tagger.score(corrections)["f1"]
    move(0)
    before = tagger.score(corrections)["f1"]
    # Learnt: an F1 of 0.93 and four fifths of what training gained, if training got that far.
    learnt = min(max(0.93, before + 0.8 * (after - before)), after)
    dev_f1 = {}
    for share in 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0:
        move(share)
        if share == 1 or tagger.score(corrections)["f1"] >= learnt:
            dev_f1[share] = tagger.score(corpus["dev"])["f1"] if dev_decides else 0
            if not dev_decides:
                break
    move(best := max(dev_f1, key=dev_f1.__getitem__))
    note(f"Keeping {1 - best:.0%} of the saved model's weights, so that it forgets little.")


@dataclass
class Run:
    """A training job's state, which `resume.pt` holds."""

    settings: Json  # with paths that are good from any working folder
    fingerprint: str = ""  # of the data and the templates
    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's log
    kept_epoch: int = 0  # the one whose weights are saved, counted from 1
    parts: Json = field(default_factory=dict)  # the state of the model and its optimiser


def save_run(run: Run, folder: Path, parts: Mapping[str, Any]) -> float:
    """Returns when the next save is due. Short epochs skip some, or they would mostly save."""
    began = time.monotonic()
    states = {name: part.state_dict() for name, part in parts.items()}
    with replacing(folder / RESUME) as draft, draft.open("wb") as file:
        torch.save(vars(run) | {"parts": states}, file)
    return began + 20 * math.floor(time.monotonic() - began)


def epoch_line(tagger: Tagger, history: Sequence[Mapping[str, float]], corpus: Corpus) -> str:
    log, config = history[-1], tagger.config
    split = "training" if corpus["dev"] is corpus["train"] else "dev"
    line = f"Epoch {len(history)}: L1 {log['l1']:.3f}"
    if config.method == "splusner":
        n_false = min(config.contrast_labels or math.inf, len(tagger.labels) - 1)
        line += f", L2 {log['l2']:.3f} (chance {math.log(1 + n_false):.3f})"
    return f"{line}, {split} F1 {100 * log['dev_f1']:.2f}"


def run_epochs(
    tagger: Tagger, examples: list[Sentence], corpus: Corpus, run: Run, folder: Path, goes_on: bool
) -> None:
    """Train to the last epoch. Only the first process scores and saves."""
    model, config, history = tagger.model, tagger.config, run.history
    old = copy_of_weights(model) if goes_on else {}
    schedule = make_optimizer(model, config, steps_per_epoch(examples, config) * config.epochs)
    parts: Json = {"model": model, "optimizer": schedule.optimizer, "schedule": schedule}
    for name in list(run.parts):
        parts[name].load_state_dict(run.parts.pop(name))
    dev_decides = not goes_on and types_of(corpus["dev"]).total() >= ENOUGH_ENTITIES
    next_save = 0.0
    with all_processes(model):
        for epoch in range(len(history), config.epochs):
            history.append(log := run_epoch(tagger, examples, schedule, epoch))
            if process_rank()[0] > 0:
                continue
            is_last = len(history) == config.epochs
            if goes_on and is_last:
                blend(tagger, old, corpus)
            log["dev_f1"] = tagger.score(corpus["dev"])["f1"]
            note(epoch_line(tagger, history, corpus))
            due = is_last or time.monotonic() >= next_save
            is_best = log["dev_f1"] >= max(past["dev_f1"] for past in history)
            if is_best if dev_decides else due:
                tagger.save(folder, update=True)
                run.kept_epoch = len(history)
            write_json(folder / "scores.json", {"epochs": history})
            if due:
                next_save = save_run(run, folder, {} if is_last else parts)


def final_scores(folder: Path, corpus: Corpus, tagger: Tagger, dev_f1: float) -> Json:
    """Allow the saved model int8 if that keeps its dev F1, and test it as it will run."""
    device, n_entities = tagger.config.device, types_of(corpus["dev"]).total()
    scores: Json = {"dev_f1": dev_f1, "dev_entities": n_entities, "precision": tagger.precision}
    scores["dev_is_train"] = corpus["dev"] is corpus["train"]
    if n_entities >= ENOUGH_ENTITIES and (bits := int8_bits(tagger.model.device)):
        scores["dev_f1_int8"] = Tagger.load(folder, device, "int8").score(corpus["dev"])["f1"]
        is_safe = scores["dev_f1_int8"] >= dev_f1 - 0.003
        write_json(folder / MANIFEST, read_manifest(folder) | {"int8_bits": bits if is_safe else 0})
    if tagger.config.test and "test" in corpus:
        scores["test"] = Tagger.load(folder, device).score(corpus["test"], corpus["train"])
    return scores


def training_corpus(config: Config, corpus: Corpus, corrected: Tagger | None) -> Corpus:
    """The splits to train on. A few corrections are too precious to hold any out."""
    corpus = dict(corpus)
    are_few = types_of(corpus["train"]).total() < 10 * ENOUGH_ENTITIES
    if corrected:
        for split in corpus.keys() - {"test"}:
            corpus[split] = with_unmarked_types(corrected, corpus[split])
    if "dev" not in corpus:
        if corrected and are_few:
            return corpus | {"dev": corpus["train"]}
        corpus |= hold_out_dev(corpus["train"], config.seed)
    if not mentions_of(corpus["dev"]):
        raise InputError(f"{config.data}: too few entities to have some in both train and dev")
    rate = ooe_rate(mentions_of(corpus["dev"]), mentions_of(corpus["train"]))
    note(f"{rate:.0%} of the mentions in dev are not in train.")
    return corpus


def prepare(config: Config, run: Run) -> tuple[Tagger, list[Sentence], Corpus, bool]:
    """The model, its examples and its corpus, and whether it goes on with a saved model's task."""
    corpus = read_corpus(config.data, config, need="train")
    templates = read_templates(config) if config.templates else TEMPLATES
    fingerprint = hashlib.sha256(repr((corpus, templates)).encode()).hexdigest()
    if run.fingerprint not in ("", fingerprint):
        raise InputError("the data or the templates have changed since this run began: start anew")
    run.fingerprint = fingerprint

    is_saved = Path(config.encoder, MANIFEST).is_file()
    saved = Tagger.load(config.encoder, config.device, "fp32") if is_saved else None
    goes_on = shares_a_type(saved, corpus["train"])
    corpus = training_corpus(config, corpus, saved if goes_on else None)
    seed_torch(config.seed, choose_device(config.device))
    tagger = new_tagger(config, corpus["train"], saved)
    for split in sorted(corpus.keys() - {"train"}):
        note_unknown_types(corpus[split], tagger.labels, split)
    if unknown := sorted(parse_pairs(config.type_names).keys() - set(tagger.labels)):
        raise InputError(f"--type-names: the training data has no type {', '.join(unknown)}")

    examples = training_examples(corpus["train"], tagger)
    steps = steps_per_epoch(examples, tagger.config)
    epochs = fitted_epochs(steps)
    if saved and tagger.labels == saved.labels:  # mending takes fewer steps than learning a type
        epochs = min(epochs, max(math.ceil(20 / steps), 5))
    tagger.config = replace(tagger.config, epochs=config.epochs or epochs)
    tagger.templates = templates
    note(f"Training {config.encoder} on {tagger.model.device} in {tagger.precision}.")
    return tagger, examples, corpus, goes_on


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One run at a time writes to a folder. The system frees the lock if the process dies."""
    with ExitStack() as stack:
        try:
            if process_rank()[0] == 0:
                stack.enter_context(filelock.FileLock(folder / LOCK, blocking=False))
        except filelock.Timeout:
            raise InputError(f"another run is training in {folder}") from None
        yield


def new_folder(data: str) -> Path:
    for number in count(1):
        folder = RUNS / f"{Path(data).resolve().stem}-{number}"
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def open_run(config: Config, locks: ExitStack) -> tuple[Config, Run]:
    """A new run, or an interrupted one with its own settings. Locks the folder, if it has one."""
    if config.resume:
        folder = Path(config.resume)
        if config != Config(resume=config.resume):
            raise InputError("--resume goes on with the run's own settings, and takes no others")
        if not (folder / RESUME).is_file():
            raise InputError(f"{folder} holds no unfinished run: it has no {RESUME}")
        locks.enter_context(locked(folder))
        with blaming(f"cannot resume from {folder / RESUME}", Exception):  # torch has many kinds
            state = torch.load(folder / RESUME, map_location="cpu", weights_only=True)
        if "kept_epoch" not in state:
            raise InputError("an earlier splusner began this run, and must finish it")
        return Config(**state["settings"] | {"out": folder}), Run(**state)
    if not config.data:
        raise InputError("give --data, an annotated file or a folder of them, or --resume")
    if config.out and process_rank()[0] == 0:
        make_empty_folder(Path(config.out), but_for=LOCK)
        locks.enter_context(locked(Path(config.out)))
    files = {name: getattr(config, name) for name in ("data", "templates", "encoder")}
    paths = {name: os.path.abspath(path) for name, path in files.items() if os.path.exists(path)}
    return config, Run(asdict(config) | paths)


def train(config: Config) -> Json:
    """Train and save a model. Returns its folder, each epoch's log, and its dev and test scores."""
    is_writer = process_rank()[0] == 0
    with ExitStack() as stack:
        config, run = open_run(config, stack)
        stack.enter_context(repeatable(choose_device(config.device)))
        tagger, examples, corpus, goes_on = prepare(config, run)
        folder = Path(config.out)
        if is_writer and not config.out:
            stack.enter_context(locked(folder := new_folder(config.data)))
        try:
            if is_writer and not run.history:
                save_run(run, folder, {})
            run_epochs(tagger, examples, corpus, run, folder, goes_on)
            if not is_writer:
                return {}
            dev_f1 = run.history[run.kept_epoch - 1]["dev_f1"]
            scores = {"epochs": run.history, "kept_epoch": run.kept_epoch}
            scores |= final_scores(folder, corpus, tagger, dev_f1)
        except KeyboardInterrupt:
            if (folder / RESUME).exists():
                note(f"To go on: {command_line('train', '--resume', folder)}")
            raise
        write_json(folder / "scores.json", scores)
        (folder / RESUME).unlink()
    (folder / LOCK).unlink(missing_ok=True)
    return {"model": str(folder), **scores}


# ==================================================================================================
# 15. Rephrasing unseen names for a dependency parser
#
# A second method, from a paper on Chinese parsing; it needs S+NER only to find names. A parser has
# learnt nothing about a name that its treebank lacks. So swap the name for a familiar one of the
# same type, parse, and put the original back. Only names of one word are swapped: a longer one has
# a tree of its own, which a stand-in would not keep.
# ==================================================================================================

STRATEGIES = ("none", "frequency", "retrieval", "retrieval-verbs")


def format_conllu(sentences: Iterable[Iterable[Sequence[str]]]) -> str:
    return "".join("".join("\t".join(cells) + "\n" for cells in s) + "\n" for s in sentences)


class Treebank:
    """The parser's training data: its words, its names, and the terms that occur with each name."""

    def __init__(self, trees: Sequence[Tree], strategy: str) -> None:
        self.strategy = strategy
        self.vocabulary = {word for tree in trees for word in tree.words}
        spread = Counter(term for tree in trees for term in set(self.terms(tree)))
        self.idf = {term: 1 + math.log(len(trees) / n) for term, n in spread.items()}
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.analyses: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)  # lemma and tags
        # By type and term, each name's weight, summed over the name's sentences.
        self.weights: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for tree in trees:
            terms = self.tf_idf(tree)
            for entity in (e for e in tree.entities if e.first == e.last):
                name = tree.rows[entity.first][FORM]
                counts[entity.label][name] += 1
                self.analyses[name][tuple(tree.rows[entity.first][FORM:HEAD])] += 1
                for term, weight in terms.items():
                    names = self.weights[entity.label, term]
                    names[name] = names.get(name, 0) + weight
        for key, names in self.weights.items():
            self.weights[key] = dict(sorted(names.items(), key=lambda item: -item[1]))
        # By type, each name's rank: the commonest comes first.
        self.names = {
            label: {name: rank for rank, (name, _) in enumerate(names.most_common())}
            for label, names in counts.items()
        }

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

    def unseen(self, tree: Tree) -> list[Span]:
        words = tree.words
        return [e for e in tree.entities if not self.vocabulary >= {*words[e.first : e.last + 1]}]

    def stand_in(self, tree: Tree, label: str) -> Sequence[str]:
        """The word, lemma and tags of the name whose sentences are, in sum, most like this one.

        Each term votes for its 20 heaviest names, so the work does not grow with the treebank.
        Ties go to the commonest name. `frequency` has no terms, so there everything is a tie.
        """
        ranks = self.names[label]
        terms = [(x, self.weights.get((label, t), {})) for t, x in self.tf_idf(tree).items()]
        votes: dict[str, float] = defaultdict(float)
        for x, weights in terms:
            for name, weight in islice(weights.items(), 20):
                votes[name] += x * weight
        shortlist = [next(iter(ranks)), *sorted(votes, key=lambda n: (-votes[n], ranks[n]))[:20]]

        def likeness(name: str) -> tuple[float, int]:
            return sum(x * weights.get(name, 0) for x, weights in terms), -ranks[name]

        return self.analyses[max(shortlist, key=likeness)].most_common(1)[0][0]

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
    with blaming(f"the parser ({command}) failed", ValueError, IndexError):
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
    given = [*tree.rows for tree in trees]
    blank = [i for i in range(LEMMA, HEAD) if all(row[i] == "_" for row in given)]
    shown = [treebank.rephrase(tree, types) for tree in trees]
    for row in chain(*shown):
        row[:] = ["_" if i in blank else cell for i, cell in enumerate(row)]
    parsed = run_parser(command, shown)
    for original, row in zip(given, [*tree.rows for tree in parsed], strict=True):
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
# 16. Reports
# ==================================================================================================


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, with fractions in percent."""

    def show(cell: object) -> str:
        if isinstance(cell, float):
            return f"{100 * cell:.2f}"
        return "" if cell is None else str(cell)

    cells = [list(header), *([show(cell) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths, strict=True)] for row in cells]
    return "\n".join("  ".join(line).rstrip() for line in lines)


def attachment_table(gold: Sequence[Tree], parsed: Sequence[Tree], treebank: Treebank) -> str:
    """The rephrasing paper's Table 2."""
    marks = [*attachments(*pair, treebank) for pair in zip(gold, parsed, strict=True)]
    rows = []
    for name, group in groupby(sorted(marks), key=lambda mark: mark[0]):
        _, las, uas = zip(*group, strict=True)
        rows.append([name, len(las), sum(las) / len(las), sum(uas) / len(uas)])
    return table(["", "words", "LAS", "UAS"], rows)


def score_table(scores: Json) -> str:
    keys = ["precision", "recall", "f1", "entities"]
    rows = [*scores["types"].items(), ("overall", scores)]
    rows += [(f"{name} mentions", scores[name]) for name in ("seen", "unseen") if name in scores]
    return table(["", *keys], ([name, *map(row.get, keys)] for name, row in rows))


def disguised(gold: Sequence[Document], shares: tuple[int, int, int]) -> Iterator[Document]:
    """Part I's `disguise`, on pieces that spell each text exactly, and on every name."""
    all_cuts, sentences = [], []
    for document in gold:
        places = [(0, len(document.text)), *document.places(), *(e[:2] for e in document.entities)]
        cuts = sorted({*place for place in places})
        pieces = [Word(document.text[start:end], space="") for start, end in pairwise(cuts)]
        sentences.append(Sentence(pieces, spans_of(document.entities, list(pairwise(cuts)))))
        all_cuts.append(cuts)
    sentences = disguise(sentences, random.Random(0), *shares, spare_rare=False)
    for document, cuts, sentence in zip(gold, all_cuts, sentences, strict=True):
        texts = [piece.text for piece in sentence.words]
        moved = dict(zip(cuts, accumulate(map(len, texts), initial=0), strict=True))
        entities = [Entity(moved[e.start], moved[e.end], e.label) for e in document.entities]
        tokens = document.tokens and [(moved[start], moved[end]) for start, end in document.tokens]
        yield Document("".join(texts), entities, tokens)


def shifted_sets(gold: Sequence[Document]) -> Corpus:
    """Copies with a typo in every name, with an invented word in every name, and in lower case."""
    tests = {"typos": (1, 0, 0), "invented": (0, 1, 0), "lower": (0, 0, 1)}
    return {name: list(disguised(gold, shares)) for name, shares in tests.items()}


def mistakes(document: Document, found: Sequence[Entity]) -> Iterator[Json]:
    """Each prediction and gold entity that overlap but differ, and each that overlaps nothing."""
    gold_at = {i: e for e in document.entities for i in range(e.start, e.end + (e.start == e.end))}
    pairs: list[tuple[Entity, Entity | None, Entity | None]] = []  # by the one that gives its place
    for hit in found:
        touched = {gold_at[i] for i in range(hit.start, hit.end) if i in gold_at}
        pairs += [(e, e, hit) for e in sorted(touched)] or [(hit, None, hit)]
    pairs += [(e, e, None) for e in set(document.entities) - {true for _, true, _ in pairs}]

    def side(entity: Entity) -> Json:
        offsets = {} if document.tokens else {"start": entity.start, "end": entity.end}
        return {"text": document.mention(entity), "label": entity.label, **offsets}

    for (start, end, *_), true, guess in sorted(pairs, key=lambda pair: pair[0]):
        kind = "miss" if true else "false hit"
        if true and guess:
            if true[:3] == guess[:3]:
                continue
            kind = "wrong type" if true[:2] == guess[:2] else "wrong boundary"
        yield {
            "kind": kind,
            "line": document.line_at(start),
            "gold": side(true) if true else None,
            "predicted": side(guess) if guess else None,
            "score": guess.score if guess else None,
            "context": " ".join(document.text[max(start - 40, 0) : end + 40].split()),
        }


def describe(error: Json) -> str:
    """A mistake without its place, so that its repeats can be counted."""
    sides = (f"{k} [{e['text']}]({e['label']})" for k in ("gold", "predicted") if (e := error[k]))
    return " ".join(f"{error['kind']}: {', '.join(sides)}".split())


def error_report(errors: Sequence[Json]) -> str:
    lines = []
    for error in errors:
        place, entity = f"line {error['line']}", error["gold"] or error["predicted"]
        if "start" in entity:
            place += f", {entity['start']} to {entity['end']}"
        score = f" at {error['score']:.2f}" if error["predicted"] else ""
        lines.append(f"{place}, {describe(error)}{score}\n    {error['context']}")
    return "\n".join(lines)


def marked(document: Document, entities: Iterable[Entity], scores: bool = True) -> str:
    parts, done = [], 0
    for e in entities:
        label = f"{e.label} {e.score:.2f}" if scores else e.label
        parts += [document.text[done : e.start], f"[{document.mention(e)}]({label})"]
        done = e.end
    return "".join([*parts, document.text[done:]]).replace("\r\n", "\n")


def span_grid(words: Sequence[Word], spans: Iterable[Span]) -> Iterator[str]:
    """A row for each first word and a column for each last. A long sentence takes several grids."""
    cells = {(s.first, s.last): f"{s.score:.2f}" if s.score >= 0.005 else "·" for s in spans}
    names = [word.text.replace("\n", "↵") for word in words]
    for columns in batched(range(len(words)), 12, strict=False):
        rows = [[name, *(cells.get((b, e)) for e in columns)] for b, name in enumerate(names)]
        header = ["first \\ last", *(names[e] for e in columns)]
        yield table(header, [row for row in rows if any(row[1:])]) + "\n"


@torch.inference_mode()
def explain(tagger: Tagger, text: str, threshold: float | None) -> Iterator[str]:
    """One sentence's way through the model, in the paper's order."""
    model, reader, document = tagger.model, tagger.model.reader, Document(text)
    filled = [window.words for _, window in tagger.windows([document], False) if window.words]
    if len(filled) != 1:
        raise InputError(f"explain takes one sentence, of 1 to {reader.window - 2} subwords")
    [words], spelling = filled, reader.tokenizer.backend.id_to_token
    subwords = ("|".join(map(spelling, reader.subwords(word))) for word in words)
    yield f"Subwords, each encoded as a vector h (Eq. 1): {' '.join(subwords)}\n"

    [every] = tagger.candidates([document], threshold=0)
    yield f"The score of each of {len(every)} spans, from F(z) (Eq. 2-6). A dot is below 0.005."
    yield from span_grid(words, every)

    with tagger.computing():
        batch = reader.batch([words])
        h, c = model.encode(batch.rows)
        without_c = model.classify(h, 0 * c, batch).softmax(dim=1).tolist()
    by_place = dict(zip(candidate_spans(words, reader.max_width), without_c, strict=True))
    [likely] = tagger.candidates([document], threshold)
    kept, rows = decode(likely), []
    for span in sorted(likely, key=lambda span: -span.score):
        alone = by_place[span.first, span.last][tagger.labels.index(span.label)]
        name = ("keep " if span in kept else "drop ") + document.mention(likely[span])
        rows.append([name, span.label, f"{span.score:.2f}", f"{alone:.2f}"])
    yield table(["Decoding the likely spans", "type", "score", "with c = 0"], rows)

    if kept and tagger.config.method == "splusner":
        mention, n = list[Word](words[kept[0].first : kept[0].last + 1]), len(tagger.templates)
        names = tagger.config.type_names
        statements = [fill(t, mention, y, names) for y in tagger.labels for t in tagger.templates]
        with tagger.computing():
            _, vectors = model.encode([reader.row(s)[: reader.window] for s in statements])
        [cosines] = similarities(c, vectors.unflatten(0, (1, -1, n))).tolist()
        ranked = sorted(zip(cosines, map(spell, statements[::n]), strict=True), reverse=True)
        header = [f"In training only (Eq. 7): 1 of {n} templates", "pooled, to c"]
        yield "\n" + table(header, ([statement, f"{x:+.3f}"] for x, statement in ranked))


def show_stats(corpus: Corpus, as_json: bool) -> None:
    stats: dict[str, Json] = {}
    for split, documents in corpus.items():
        first = next((d for d in documents if d.entities), documents[0])
        mentions, held_out = mentions_of(documents), "train" in corpus and split != "train"
        stats[split] = {
            "sentences": len(documents),
            "words": sum(len(document.places()) for document in documents),
            "entities": types_of(documents).total(),
            "mentions": len(mentions),
            "ooe_rate": ooe_rate(mentions, mentions_of(corpus["train"])) if held_out else None,
            "types": dict(sorted(types_of(documents).items())),
            "example": " ".join(marked(first, first.entities, scores=False).split())[:300],
        }
    keys = ["sentences", "words", "entities", "mentions", "ooe_rate"]
    rows = [[key, *(column[key] for column in stats.values())] for key in keys]
    for label in sorted(types_of(chain(*corpus.values()))):
        rows.append([f"  {label}", *(column["types"].get(label, 0) for column in stats.values())])
    examples = [f"{split}: {column['example']}" for split, column in stats.items()]
    say(stats if as_json else "\n".join([table(["", *stats], rows), "", *examples]))


# ==================================================================================================
# 17. The command line
#
# Only this section changes the process for good: its logging and its garbage collector.
# ==================================================================================================


def reading(args: argparse.Namespace) -> Reading:
    return Reading(**{item.name: getattr(args, item.name) for item in fields(Reading)})


def renaming(text: str) -> dict[str, str]:
    if not all("=" in item for item in text.split(",") if item):
        raise argparse.ArgumentTypeError("it must look like person=PER,product=")
    return parse_pairs(text)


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
    tagger = Tagger.load(args.model, args.device, args.precision, vars(args).get("rename"))
    if sys.stderr.isatty() and str(vars(args).get("file")) != "-":
        bar = tqdm(desc="Tagging", unit=" words", unit_scale=True, delay=2, leave=False)
        tagger.progress = args.closing.enter_context(bar).update
    return tagger


def config_of(args: argparse.Namespace) -> Config:
    given = {item.name: getattr(args, item.name) for item in fields(Config) if item.name in args}
    return Config(**(PAPER if args.preset else {}) | given)


def run_train(args: argparse.Namespace) -> None:
    """train a model on annotated files"""
    if not (result := train(config_of(args))):
        return  # under torchrun, only the first process reports
    if args.json:
        say(result)
    elif "test" in result:
        say(f"Test scores\n{score_table(result['test'])}")
    score = f"F1 {100 * result['dev_f1']:.2f} in {result['precision']}"
    if "dev_f1_int8" in result:
        score += f" and {100 * result['dev_f1_int8']:.2f} in int8"
    if result["dev_is_train"]:
        score += " on the corrections themselves, which says nothing of other text"
    else:
        score += f" on {result['dev_entities']} dev entities"
        score += ", too few to trust" if result["dev_entities"] < ENOUGH_ENTITIES else ""
    note(f"Saved epoch {result['kept_epoch']} in {result['model']}, with {score}.")
    example = command_line("predict", "--model", result["model"], "Ada Quill flew to Vorlenz.")
    note(f"Next: {example}")


def aligned(gold: Document, theirs: Document, path: Path) -> list[Entity]:
    """Another system's entities, as offsets into the gold text. White space may differ."""
    if gold.text == theirs.text:
        return theirs.entities
    ours, other = ([m.start() for m in re.finditer(r"\S", d.text)] for d in (gold, theirs))
    for i, j in zip_longest(ours, other):
        if i is None or j is None or gold.text[i] != theirs.text[j]:
            got, wanted = (
                "the sentence's end" if at is None else repr(d.text[at : at + 30].split()[0])
                for d, at in ((theirs, j), (gold, i))
            )
            line = theirs.line_at(len(theirs.text) if j is None else j)
            raise InputError(f"{path}, line {line}: {got} where the gold has {wanted}")
    ends = [(bisect_left(other, e.start), bisect_left(other, e.end), e) for e in theirs.entities]
    return [e._replace(start=ours[i], end=ours[j - 1] + 1) for i, j, e in ends if i < j]


def read_predictions(args: argparse.Namespace, gold: Sequence[Document]) -> list[list[Entity]]:
    """`--columns` is the gold file's. If it suits this file too, the two readings must agree."""
    path, how = args.predictions, replace(reading(args), columns=args.predicted_columns)
    predicted = read_documents(path, how, predicted=True)
    if args.columns and not how.columns and not path.samefile(args.data):
        named = predicted
        with suppress(InputError):
            named, _ = parse_documents(list(read_lines(path, how.encoding)), path, reading(args))
        if named != predicted and [d.text for d in named] == [d.text for d in gold]:
            advice = "give --predicted-columns WORD,TAG"
            raise InputError(f"{path}: its last tags are not those that --columns names: {advice}")
    found = [aligned(ours, theirs, path) for ours, theirs in zip(gold, predicted, strict=False)]
    if len(predicted) != len(gold):
        raise InputError(f"{path} has {len(predicted)} sentences, and the gold has {len(gold)}")
    types = sorted(types_of(predicted))
    names = dict(zip(types, renamed_labels(types, args.rename), strict=True))
    require_shared_type(gold, names.values())
    renamed = [[e._replace(label=names[e.label]) for e in entities] for entities in found]
    return [[e for e in entities if e.label != NO_ENTITY] for entities in renamed]


def run_evaluate(args: argparse.Namespace) -> None:
    """score a model, or another system's predictions, on a test file"""
    if args.predictions and (args.model or args.robustness or args.threshold is not None):
        raise InputError("--predictions takes the place of --model, --threshold and --robustness")
    if args.write and (args.write.exists() or not args.write.parent.is_dir()):
        raise InputError(f"--write needs a new file in an existing folder, not {args.write}")
    corpus = read_corpus(args.data, reading(args), need="test")
    gold = corpus["test"]
    if args.predictions:
        found = read_predictions(args, gold)
    else:
        tagger = open_model(args)
        require_shared_type(gold, tagger.labels)
        note_unknown_types(gold, tagger.labels, "the data")
        found = list(tagger.find(gold, args.threshold))
    if args.write:
        predicted = [replace(d, entities=e) for d, e in zip(gold, found, strict=True)]
        with replacing(args.write) as draft:
            draft.write_text(format_documents(predicted)[0], args.encoding)
    scores = evaluate(gold, found, corpus.get("train", ()))
    report = [score_table(scores)]
    if args.robustness:
        scores["robustness"] = {"clean": scores["f1"]}
        for name, shifted in shifted_sets(gold).items():
            scores["robustness"][name] = tagger.score(shifted, threshold=args.threshold)["f1"]
        report.append(table(["names", "f1"], scores["robustness"].items()))
    if args.errors:
        errors = scores["errors"] = [*mistakes(*pair) for pair in zip(gold, found, strict=True)]
        kinds = ("miss", "false hit", "wrong type", "wrong boundary")
        scores["error_counts"] = {kind: sum(e["kind"] == kind for e in errors) for kind in kinds}
        scores["commonest_errors"] = Counter(map(describe, errors)).most_common(15)
        report.insert(0, error_report(errors))
        report.append(table(["errors", "count"], scores["error_counts"].items()))
        report.append(table(["commonest mistakes", "count"], scores["commonest_errors"]))
    args.closing.close()
    say(scores if args.json else "\n\n".join(filter(None, report)))


class Input(NamedTuple):
    document: Document
    file: str = ""
    line: int | None = None
    carried: Json = {}  # the keys that go into `--json` beside the text and its entities


def document_inputs(args: argparse.Namespace, skip: Callable[[object], None]) -> Iterator[Input]:
    """Each file as one text, as it is stored, so that offsets fit the file."""
    for given in args.document:
        paths = [given]
        if given.is_dir():
            folders = given.walk(on_error=skip)
            paths = sorted(root / name for root, _, names in folders for name in names)
            if not paths:
                skip(f"{given} holds no file")
        for path in paths:
            try:
                if path != given and not path.is_file():  # a pipe could keep us waiting for ever
                    raise InputError(f"{path} is not a plain file")
                with open_text(path, args.encoding, newline="") as file:
                    text = require_text(file.read(MAX_CHARACTERS + 1), str(path))
            except (InputError, OSError) as error:
                skip(error)
            else:
                yield Input(Document(text), str(path), carried={"path": str(path)})


def line_inputs(path: Path, encoding: str, skip: Callable[[object], None]) -> Iterator[Input]:
    """Each line as one text or, in a file named *.jsonl, as an object with a text."""
    try:
        for number, line in enumerate(read_lines(path, encoding, MAX_CHARACTERS + 2), 1):
            if path.suffix.lower() != ".jsonl":
                yield Input(Document(line), str(path), number)
            elif line.strip():
                try:
                    record = json.loads(line)
                    text = require_text(record["text"], "it")
                    yield Input(Document(text), str(path), number, record)
                except ValueError, LookupError, TypeError, RecursionError:
                    skip(f'{path}, line {number}: expected a JSON object with a string as "text"')
    except InputError as error:
        skip(error)


def csv_rows(source: Input, entities: Iterable[Entity]) -> Iterator[list[object]]:
    """A spreadsheet would run a cell that starts like a formula, so an apostrophe goes first."""
    for e in entities:
        mention = source.document.mention(e)
        cells = [source.file, source.line, e.start, e.end, mention, e.label, round(e.score, 4)]
        yield [re.sub(r"^(?=[-=+@\t\r])", "'", visible(x)) if type(x) is str else x for x in cells]


def run_predict(args: argparse.Namespace) -> None:
    """find the entities in raw text"""
    if sum(map(bool, (args.texts, args.file, args.document))) != 1 or (args.json and args.csv):
        raise InputError("give some text, or --file, or --document; and not both --json and --csv")
    if len(args.texts) == 1 and os.path.exists(args.texts[0]):
        note(f"Tagging the name itself. For the file, give --document {shlex.quote(args.texts[0])}")
    skipped = []

    def skip(problem: object) -> None:
        skipped.append(problem)
        note(f"Not tagged: {problem}")

    inputs = iter([Input(Document(text), line=i) for i, text in enumerate(args.texts, 1)])
    if args.file:
        inputs = line_inputs(args.file, args.encoding, skip)
    elif args.document:
        inputs = document_inputs(args, skip)
    spreadsheet = csv.writer(sys.stdout, lineterminator="\n")
    if args.csv:
        spreadsheet.writerow(["file", "line", "start", "end", "text", "label", "score"])
    headed = args.document and (len(args.document) > 1 or args.document[0].is_dir())
    typed = str(args.file) == "-" and sys.stdin.isatty()
    tagger = None  # loaded once there is text, so that bad input is refused at once
    for first in inputs:  # a typed line is answered at once; otherwise one turn takes them all
        tagger = tagger or open_model(args)
        sources, ahead = tee([first] if typed else chain([first], inputs))
        found = tagger.find((s.document for s in ahead), args.threshold, args.pretokenized)
        for entities, source in zip(found, sources, strict=True):
            with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
                if args.csv:
                    spreadsheet.writerows(csv_rows(source, entities))
                elif args.json:
                    say(source.carried | as_json(source.document, entities))
                else:
                    heading = f"==> {source.file} <==\n" if headed else ""
                    say(heading + marked(source.document, entities))
                sys.stdout.flush()
    if skipped:
        raise InputError(f"{len(skipped)} input(s), named above, could not be read")


def run_explain(args: argparse.Namespace) -> None:
    """walk one sentence through a model, in the paper's order"""
    say("\n".join(explain(open_model(args), args.text, args.threshold)))


def run_stats(args: argparse.Namespace) -> None:
    """count a corpus's sentences, entities and unseen mentions"""
    show_stats(read_corpus(args.data, reading(args)), args.json)


def run_split(args: argparse.Namespace) -> None:
    """re-partition a corpus to a chosen share of unseen test mentions"""
    corpus = read_corpus(args.data, reading(args), need="train")
    make_empty_folder(args.out)
    corpus = repartition(corpus, args.ooe_rate, args.seed)
    for split, documents in corpus.items():
        text, suffix = format_documents(documents)
        with replacing(args.out / f"{split}{suffix}") as draft:
            draft.write_text(text, "utf-8")
    show_stats(corpus, args.json)


def run_rephrase(args: argparse.Namespace) -> None:
    """parse CoNLL-U with unseen names swapped for familiar ones"""
    given = parse_conllu(read_lines(args.input, args.encoding), args.input)
    training = parse_conllu(read_lines(args.train, args.encoding), args.train)
    tagger = open_model(args) if args.model else None

    def with_names(trees: list[Tree], path: Path, trust_file: bool) -> list[Tree]:
        use_model = tagger and not (trust_file and any(tree.entities for tree in trees))
        source = "the model" if use_model else "MISC"
        if tagger and use_model:
            documents = [Document.of_tokens(tree.words) for tree in trees]
            found = map(
                spans_of, tagger.find(documents), map(Document.places, documents), strict=True
            )
            trees = [replace(t, entities=spans) for t, spans in zip(trees, found, strict=True)]
        elif not any(ENTITY_TAG.search(row[MISC]) for tree in trees for row in tree.rows):
            raise InputError(f"{path} has no entity tags, such as NE=B-PER, in MISC: give --model")
        note(f"Read {len(trees):,} sentence(s) from {path}, as CoNLL-U with names from {source}.")
        return trees

    gold = [tree for tree in given if tree.rows]
    trees = with_names(gold, args.input, trust_file=False)
    treebank = Treebank(with_names(training, args.train, trust_file=True), args.strategy)
    if unknown := sorted(set(args.types or ()) - treebank.names.keys()):
        raise InputError(f"--types: {args.train} has no one-word name of type {', '.join(unknown)}")
    if unknown := sorted({e.label for t in trees for e in t.entities} - treebank.names.keys()):
        note(f"Not swapped, as {args.train} has no one-word name for them: {', '.join(unknown)}")
    parsed = parse_rephrased(trees, treebank, args.parser, args.types)
    if any(row[HEAD] != "_" for tree in gold for row in tree.rows):
        note(attachment_table(gold if any(t.entities for t in gold) else trees, parsed, treebank))
    for tree, result in zip(gold, parsed, strict=True):
        for row, parsed_row in zip(tree.rows, result.rows, strict=True):
            row[:] = parsed_row  # `rows` and `lines` share their cells
    # An empty node, such as 2.1, belongs to the old graph, and may not stand without its edges.
    lines = ([c for c in t.lines.values() if not re.fullmatch(r"\d+\.\d+", c[ID])] for t in given)
    text = format_conllu(lines)
    sys.stdout.write(visible(text) if sys.stdout.isatty() else text)


GROUPS = {  # the title of each class's settings, in `train --help`
    Config: "the run",
    Reading: "reading files",
    ModelSettings: "the model",
    Settings: "training",
    ContrastSettings: "templates (Eq. 7)",
    Splitting: "the model's input",
}
ABOUT = {item.name: item.metadata["about"] for item in fields(Config)}


def add_settings(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `Config`. A flag that is not given is absent from the result."""
    groups: Json = {}
    for kind, title in GROUPS.items():
        groups |= dict.fromkeys(kind.__annotations__, parser.add_argument_group(title))
    for item in fields(Config):
        options: Json = {"type": float if item.default is None else type(item.default)}
        options["choices"] = item.metadata.get("choices")
        if options["type"] is bool:
            options = {"action": argparse.BooleanOptionalAction}
        values = [item.default, *([PAPER[item.name]] if item.name in PAPER else [])]
        shown = "; the paper's: ".join("unset" if v in ("", None) else str(v) for v in values)
        options |= {"help": f"{ABOUT[item.name]} (default: {shown})", "default": argparse.SUPPRESS}
        groups[item.name].add_argument(flag(item.name), **options)


# Every other argument, once: its help text and its options for argparse.
SWITCH = {"action": "store_true"}
ARGUMENTS: dict[str, tuple[str, Json]] = {
    "texts": ("texts to tag", {"nargs": "*"}),
    "text": ("one sentence", {}),
    "input": ("the CoNLL-U file to parse, or - for standard input", {"type": Path}),
    "--data": ("an annotated file, or a folder of splits", {"required": True}),
    "--file": ('one text a line, a "text" a line in *.jsonl, or - for stdin', {"type": Path}),
    "--document": ("files, or folders of them, each as one text", {"type": Path, "nargs": "+"}),
    "--encoding": (ABOUT["encoding"], {"default": Reading.encoding}),
    "--columns": (ABOUT["columns"], {"default": ""}),
    "--tag-names": (ABOUT["tag_names"], {"default": ""}),
    "--offsets": (ABOUT["offsets"], {"default": "", "choices": ["characters", "utf-16"]}),
    "--model": ("a model's folder; unset, the newest in runs/ (rephrase: the names in MISC)", {}),
    "--device": (ABOUT["device"], {"default": Config.device}),
    "--precision": ("fp32, bf16, int8, or the fastest that keeps dev F1", {"default": "auto"}),
    "--threshold": ("the least score kept; unset, the model's own", {"type": float}),
    "--rename": ("rename or drop types: person=PER,product=", {"type": renaming, "default": {}}),
    "--pretokenized": ("entities start and end at white space only", SWITCH),
    "--predictions": ("an annotated file to score in place of a model", {"type": Path}),
    "--predicted-columns": ("as --columns, for the file of predictions", {"default": ""}),
    "--write": ("a new file for the predictions, as CoNLL or JSON Lines", {"type": Path}),
    "--errors": ("list and count the mistakes", SWITCH),
    "--robustness": ("also score with typos, with invented names and in lower case", SWITCH),
    "--preset": ("start from the paper's settings", {"choices": ["paper"]}),
    "--json": ("print JSON, one object a line", SWITCH),
    "--csv": ("print CSV, one entity a row", SWITCH),
    "--ooe-rate": ("the share of test mentions not in train", {"type": float, "required": True}),
    "--out": ("a new or empty folder for the splits", {"type": Path, "required": True}),
    "--seed": ("the seed of the search", {"type": int, "default": 1}),
    "--train": ("the parser's training data, as CoNLL-U", {"type": Path, "required": True}),
    "--parser": ("a command that reads and writes CoNLL-U", {"required": True}),
    "--strategy": ("how a stand-in is chosen", {"choices": STRATEGIES, "default": "retrieval"}),
    "--types": ("the types to swap; unset, all", {"nargs": "+"}),
}
DATA, MODEL = "--data --encoding --columns --tag-names --offsets", "--model --device --precision"
TAGGING = f"{MODEL} --threshold --rename --json"
SCORING = "--predictions --predicted-columns --write --errors --robustness"
COMMANDS = {
    run_train: "--preset --json",
    run_evaluate: f"{DATA} {TAGGING} {SCORING}",
    run_predict: f"texts --file --document --encoding {TAGGING} --csv --pretokenized",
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
        with ExitStack() as args.closing:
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
