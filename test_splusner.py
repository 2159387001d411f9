"""Offline tests on tiny random encoders, on the CPU and on CUDA where there is one."""

import ast
import csv
import gc
import hashlib
import http.server
import inspect
import io
import json
import math
import os
import random
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import threading
import types
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from seqeval import metrics

import splusner as sn
from splusner import Config, Document, Entity, InputError, Sentence, Span, Tagger, Word

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
CPU = torch.device("cpu")
needs_x86 = pytest.mark.skipif(not sn.cpu_has("avx2"), reason="int8 needs an x86 CPU")
DATA = Path(sn.__file__).parent / "data"
SCRIPT = [sys.executable, sn.__file__]
CORPUS = [
    ("Tromsø is cold .", [(0, 0, "LOC")]),
    ("Ada Quill left Lima .", [(0, 1, "PER"), (3, 3, "LOC")]),
    ("we met Bo today", [(2, 2, "PER")]),
    ("it is late", []),
    ("Acme 's van left", [(0, 0, "ORG")]),
    ("Bo likes Cape Town", [(0, 0, "PER"), (2, 3, "LOC")]),
    ("la la la Tromsø", [(3, 3, "LOC")]),
    ("we met today", []),
]
SENTENCES = [Sentence(sn.words_of(text), [Span(*e) for e in gold]) for text, gold in CORPUS]
DOCUMENTS = [Document.of_tokens(text.split(), [Span(*e) for e in gold]) for text, gold in CORPUS]
TEXTS = [text for text, _ in CORPUS]
SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
FAMILIES = {
    "bert": SIZES,
    "distilbert": dict(dim=32, n_layers=2, n_heads=2, hidden_dim=64),
    "roberta": SIZES,
    "xlm-roberta": SIZES,
    "modernbert": SIZES | dict(local_attention=4, cls_token_id=2, sep_token_id=3),
    "deberta-v2": SIZES | dict(relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "deberta": SIZES | dict(relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "longformer": SIZES | dict(attention_window=4),  # some of its weights are never used
    "layoutlm": SIZES,  # it calls its pooler without looking whether it has one
}


def pytest_ids(value):
    """A case's name in the report: the first few words of its text."""
    return "-".join(re.findall("[A-Za-z0-9]+", value)[:5]) if isinstance(value, str) else ""


def cases(names, values):
    return pytest.mark.parametrize(names, values, ids=pytest_ids)


def make_encoder(folder, family="bert"):
    """A random encoder, with WordPiece for the BERTs and byte-level BPE for the rest."""
    specials = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    if family in ("bert", "distilbert"):
        letters = sorted(set("".join(TEXTS + [a + b for a, b in sn.TEMPLATES])) - {" "})
        words = " ".join(TEXTS + [a + " " + b for a, b in sn.TEMPLATES]).split()
        vocabulary = dict.fromkeys(specials + words + letters + ["##" + c for c in letters])
        vocab = {piece: i for i, piece in enumerate(vocabulary)}
        tokenizer = transformers.BertTokenizer(vocab=vocab, do_lower_case=False)
    else:
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator([f" {t}" for t in TEXTS], 400, 1, False, specials)
        roles = [f"{role}_token" for role in ("unk", "pad", "cls", "sep", "mask")]
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
            **dict(zip(roles, specials, strict=True)),
        )
    ids = dict(vocab_size=len(tokenizer), pad_token_id=1, bos_token_id=2, eos_token_id=3)
    layout = transformers.AutoConfig.for_model(
        family, max_position_embeddings=66, initializer_range=0.1, **ids, **FAMILIES[family]
    )
    torch.manual_seed(0)
    encoder = transformers.AutoModel.from_config(layout)
    for name, weight in encoder.named_parameters():
        if name.endswith("bias"):  # they start at zero, where a lost one would go unnoticed
            torch.nn.init.normal_(weight, std=0.1)
    encoder.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write(path, documents):
    path.write_text(sn.format_documents(documents)[0])
    return path


def name_corpus(folder):
    """Random names whose type only the sentence shows. No name is in two splits."""
    rng = random.Random(0)
    names = sorted({"".join(rng.choices("adeilmnot", k=3)).title() for _ in range(300)})
    rng.shuffle(names)
    frames = [("we met {} today", 2, "PER"), ("{} is cold .", 0, "LOC")]
    for split, some in {"train": names[40:], "dev": names[:20], "test": names[20:40]}.items():
        chosen = [(name, *rng.choice(frames)) for name in some]
        sentences = [
            Document.of_tokens(t.format(n).split(), [Span(i, i, y)]) for n, t, i, y in chosen
        ]
        write(folder / f"{split}.conll", sentences)
    return folder


@pytest.fixture(scope="session", autouse=True)
def process():
    torch.set_num_threads(1)  # tiny matrices gain nothing from more
    yield
    gc.unfreeze()  # `main` froze what the tests had imported, which triton would report as a leak


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for split in "train", "dev", "test":
        write(data / f"{split}.conll", DOCUMENTS * (8 if split == "train" else 1))
    encoder = make_encoder(tmp_path_factory.mktemp("bert"))
    settings = dict(lr=3e-3, classifier_lr=1e-2, hidden_size=32, batch_size=8, epochs=1)
    return Config(data=data, encoder=encoder, device="cpu", precision="fp32", **settings)


@pytest.fixture(scope="session", params=DEVICES)
def trained(request, config, tmp_path_factory):
    """The result of a run that is long enough to memorise the corpus."""
    out = tmp_path_factory.mktemp("model")
    settings = dict(device=request.param, precision="auto", contrast_entities=4, contrast_weight=1)
    settings |= dict(disguise=False, max_width=4)
    return sn.train(replace(config, out=out, epochs=12, **settings)) | {"device": request.param}


@pytest.fixture(scope="session")
def tagger(trained):
    return Tagger.load(trained["model"], trained["device"], "fp32")


@pytest.fixture(params=DEVICES)
def untrained(request, config):
    return sn.new_tagger(replace(config, device=request.param), DOCUMENTS)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder, check its exit status, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        code = sn.main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


def flags(config):
    names = "data encoder lr classifier_lr hidden_size batch_size epochs device precision"
    return [str(x) for name in names.split() for x in (sn.flag(name), getattr(config, name))]


def split(text, **settings):
    return list(sn.split_text(text, (0, len(text)), sn.Splitting(**settings)))


def marked_text(text):
    """A document from a text such as "[Bo](PER) left"."""
    document = Document("")
    for plain, name, label in re.findall(r"(?s)([^\[]*)(?:\[(.*?)\]\((.*?)\))?", text):
        document.text += plain + name
        if name:
            end = len(document.text)
            document.entities.append(Entity(end - len(name), end, label))
    return document


def mentions(sentences):
    return {sn.spell(s.mention(entity)) for s in sentences for entity in s.entities}


def found_in(tagger, text):
    """The text of every candidate, so that no model's luck decides."""
    [likely] = tagger.candidates([Document(text)], 0)
    return {text[entity.start : entity.end] for entity in likely.values()}


def weights_of(folder):
    return load_file(Path(folder, json.loads(Path(folder, sn.MANIFEST).read_text())["weights"]))


# Reading annotated files

TWO = [(["Tromsø", "is"], [(0, 0, "LOC")]), (["Ada", "Quill"], [(0, 1, "PER")])]
PAIRS = [("Tromsø is", [[0, 6, "LOC"]]), ("Ada Quill", [[0, 9, "PER"]])]
ADJACENT = [(["Ada", "Quill", "Bo"], [(0, 1, "PER"), (2, 2, "PER")])]


def as_words(document):
    places = document.tokens or [(word.start, word.end) for word in split(document.text)]
    spans = sn.spans_of(document.entities, places)
    return [document.text[a:b] for a, b in places], [span[:3] for span in spans]


def read_file(tmp_path, content, **settings):
    path = tmp_path / "in.conll"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sn.read_documents(path, sn.Reading(**settings))


def read(tmp_path, content, **settings):
    return list(map(as_words, read_file(tmp_path, content, **settings)))


def json_lines(*items):
    return "".join(json.dumps(item) + "\n" for item in items)


@cases(
    "content, expected",
    [
        (
            "#Tromsø\tLOC\n#\tSIGN\n\n#\tNUM\nis\tO",
            [(["#Tromsø", "#"], [(0, 0, "LOC"), (1, 1, "SIGN")]), (["#", "is"], [(0, 0, "NUM")])],
        ),
        ("neurons\tcell_type\nfire\tO", [(["neurons", "fire"], [(0, 0, "cell_type")])]),
        ("Tromsø NNP B-NP B-LOC\nis VBZ B-VP -\n\nAda NNP B-NP B-PER\nQuill NNP I-NP I-PER", TWO),
        (
            "sentence_id,word,tag\n1,Lima,B-LOC\n2,Oslo,B-LOC\n3,Hi,O\n4,Ada,B-PER\n4,Quill,I-PER",
            [(["Lima"], [(0, 0, "LOC")]), (["Oslo"], [(0, 0, "LOC")]), (["Hi"], []), TWO[1]],
        ),
        (
            "doc_id,sentence_id,word,tag\na,1,Tromsø,B-LOC\na,1,is,O\nb,1,Ada,B-PER\nb,1,Quill,I-PER",
            TWO,
        ),
        ("sent,word,tag\n7,Tromsø,B-LOC\n7,is,O\n\n7,Ada,B-PER\n7,Quill,I-PER", TWO),
        ("news Tromsø B-LOC\nnews is O\n\nblog Ada B-PER\nblog Quill I-PER", TWO),
        ("text\tlabel\nTromsø\tLOC\nis\tO\n\nAda\tPER\nQuill\tPER", TWO),
        ("Wort\tlabel\nTromsø\tB-LOC\nis\tO\n\nAda\tB-PER\nQuill\tI-PER", TWO),
        (
            "TOKEN\tNE-COARSE\tMISC\n# id = first\n# date = 1901\nTromsø\tB-LOC\t_\nis\tO\tEnd\n"
            "\n# id = second\nAda\tB-PER\t_\n# page = 2\nQuill\tI-PER\t_",
            TWO,
        ),
        (
            "# text = Tromsø is\n1\tTromsø{0}name=B-LOC\n2\tis{0}SpaceAfter=No|name=O\n\n"
            "1-2\tAdaQuill{0}_\n1\tAda{0}NE=B-PER\n2\tQuill{0}NE=I-PER".format("\t_" * 7 + "\t"),
            TWO,
        ),
        (json.dumps([{"text": t, "entities": e} for t, e in PAIRS], indent=2), TWO),
        (json.dumps([[t, {"entities": e}] for t, e in PAIRS]), TWO),
        ("\n".join(json.dumps([t, {"entities": e}]) for t, e in PAIRS), TWO),
        ('"Hello"\tO\nBo\tB-PER', [(['"Hello"', "Bo"], [(1, 1, "PER")])]),
        ('"Tromsø"\t"B-LOC"\n"is"\t"O"', TWO[:1]),
        ("Tromsø\tB-LOC\nis\tO\n\nAda\tB-PER\nQuill\tI-PER\n", TWO),
        ("\ufeffTromsø\tB-LOC\r\nis\tO\r\n\r\nAda\tB-PER\r\nQuill\tI-PER", TWO),
        ("Tromsø B-LOC\ris  o \r\rAda b-PER\rQuill i-PER\r", TWO),
        ("Tromsø\tB-LOC\nis\tO\t\n\t\n \n\nAda\tB-PER\nQuill I-PER\n", TWO),
        ("-DOCSTART- -X- O\nTromsø B-NP _ B-LOC\nis O _ O\n\nAda O _ B-PER\nQuill O _ I-PER", TWO),
        (
            "# text = a O\n1\tTromsø\tB-LOC\t-\n2\tis\tO\t-\n\n"
            "#\tweb\n1 Ada B-PER -\n2 Quill I-PER -",
            TWO,
        ),
        ("Tromsø B-LOC NNP\nis O VBZ\n\nAda B-PER NNP\nQuill I-PER NNP", TWO),
        ("Tromsø B-LOC\t\nis\tO\xa0\n\nAda B-PER\xa0\nQuill I-PER", TWO),
        ("Tromsø LOC\nis O\n\nAda PER\nQuill PER", TWO),
        ("Ada I-PER\nQuill I-PER\nBo B-PER", ADJACENT),
        ("1\tBo\tB-PER\tO\n2\tis\tO\tO", [(["Bo", "is"], [(0, 0, "PER")])]),
        ("Ada B-PER\nQuill E-PER\nBo S-PER", ADJACENT),
        ("Ada B-PER\nQuill L-PER\nBo U-PER", ADJACENT),
        ("Ada B\nQuill I\nis O", [(["Ada", "Quill", "is"], [(0, 1, "ENTITY")])]),
        ("fit O\nM8 B-part-no", [(["fit", "M8"], [(1, 1, "part-no")])]),
        ("#Tromsø\tB-LOC\n#\tO\n\n# O", [(["#Tromsø", "#"], [(0, 0, "LOC")]), (["#"], [])]),
        ("to\tO\nCape Town\tB-LOC", [(["to", "Cape Town"], [(1, 1, "LOC")])]),
        (
            "\u200b\tO\n\tO\n O\n\xa0 O\n\u2028 O\nla O",
            [(["\u200b", "", "", "\xa0", "\u2028", "la"], [])],
        ),
        ("1 B-NUM\nor O", [(["1", "or"], [(0, 0, "NUM")])]),
        ("1\t1\tTromsø\tB-LOC\n1\t2\tis\tO\n\n2\t1\tAda\tB-PER\n2\t2\tQuill\tI-PER", TWO),
        (
            "1 Tromsø B-LOC\n2 is O\n1 Ada B-PER\n2 Quill I-PER",
            [(["Tromsø", "is"], [(0, 0, "LOC")]), (["Ada", "Quill"], [(0, 1, "PER")])],
        ),
        ("word\ttag\nTromsø\tB-LOC\nis\tO\n\nword\ttag\nAda\tB-PER\nQuill\tI-PER", TWO),
        ("word\ttag\nTromsø\tLOC\nis\tO\n\nAda\tPER\nQuill\tPER", TWO),
        ("B-LOC\tTromsø\nO\tis\n\nB-PER\tAda\nI-PER\tQuill", TWO),
        ("Tromsø, B-LOC\nis, O\n,\nAda, B-PER\nQuill, I-PER", TWO),
        ("file,token,label\na,Tromsø,B-LOC\na,is,O\n\na,Ada,B-PER\na,Quill,I-PER", TWO),
        (
            "Labelled in March;;\r\n;;\r\nsentence_id;token;label\r\n"
            "7;Tromsø;B-LOC\r\n7;is;O\r\n8;Ada;B-PER\r\n8;Quill;I-PER\r\n",
            TWO,
        ),
        (
            'Sentence #,Word,POS,Tag\nSentence: 1,Bo,NNP,B-PER\n,",",",",O\n'
            'Sentence: 2,"""",``,O\nSentence: 3,Hi,UH,O',
            [(["Bo", ","], [(0, 0, "PER")]), (['"'], []), (["Hi"], [])],
        ),
        ('""""\tO\n","\tO\nBo\tB-PER', [(['"', ",", "Bo"], [(2, 2, "PER")])]),
        ('"\tO\n""\tO\nBo\tB-PER', [(['"', '""', "Bo"], [(2, 2, "PER")])]),
        (
            "# text = Bo -\n1\tBo\tB-PER\t-\ts\n2\t-\tO\t-\ts\n\n# text = O\n1\tOh\tO\t-\ts",
            [(["Bo", "-"], [(0, 0, "PER")]), (["Oh"], [])],
        ),
        (
            json_lines(
                {"id": 0, "tokens": ["Tromsø", "is"], "ner_tags": ["B-LOC", "O"]},
                {"tokens": [], "tags": []},
                {"words": ["Ada", "Quill"], "labels": ["B-PER", "I-PER"]},
            ),
            TWO,
        ),
        (
            json_lines(
                {"text": "Tromsø is", "label": [[0, 6, "LOC"]]},
                {
                    "text": "Ada Quill",
                    "entities": [dict(start_offset=0, end_offset=9, label="PER")],
                },
            ),
            TWO,
        ),
        (
            json_lines(
                {"text": "Bo's van", "spans": [{"start": 0, "end": 2, "label": "Full name"}]},
                {"text": "Lima", "tokens": [{"text": "Lima"}], "answer": "reject"},
                {"text": "hi", "tokens": [{"text": "hi"}], "answer": "accept"},
            ),
            [(["Bo", "'", "s", "van"], [(0, 0, "Full name")]), (["hi"], [])],
        ),
        (
            json_lines(
                {"text": "Tromsø is\n\nAda\nQuill", "label": [[11, 20, "PER"], [0, 6, "LOC"]]}
            ),
            [(["Tromsø", "is", "\n\n", "Ada", "\n", "Quill"], [(0, 0, "LOC"), (3, 5, "PER")])],
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, content, expected):
    assert read(tmp_path, content) == expected


@cases(
    "content, message",
    [
        ("Ada\tENTITY\nis\tO", "line 1: 'ENTITY' could be a heading or a type"),
        ("1 Lima B-LOC\n1 Ada B-PER\n2 left O", "column 1 could number the words or the sentences"),
        ("Ada B-NP B-PER\nQuill I-NP IPER\nis B-VP O", "line 2: cannot read 'IPER'"),
        ("Tromsø\t(GPE)\nis\t*\n\nAda\t(PERSON*\nQuill\t*)", "line 1: the tags are brackets"),
        ("""id,tokens,ner_tags\n0,"['Bo', 'is']","['B-PER', 'O']" """, "holds a list.*JSON Lines"),
        (
            json_lines({"text": "Bo", "spans": [dict(start=0, end=2, label="X", answer="reject")]}),
            "line 1: its spans are answered one by one",
        ),
        (
            json_lines({"text": "Bob", "entities": [dict(text="Bo", label="X")]}),
            "'Bo' does not occur",
        ),
        (json_lines({"text": "Bo", "label": [[0, 2, "O"]]}), "type 'O'"),
        ('[{"text": "a", "label": []},\n{"text": "b", "label": []}', "ends before its array"),
        ("Tromsø B-LOC\nis\ncold O", "in.conll, line 2: .*tag is missing"),
        ("#snow\nis O\ncold O", "line 1: .*tag is missing"),
        ("to O\nCape Town B-LOC\nnow O", "line 2: .*needs tabs"),
        ("Ada B-PER\nQuill PER", "line 2: cannot read 'PER'"),
        ("Wort Etikett\nAda B-PER", "line 1: cannot read 'Etikett' as a tag.*heading"),
        ("Ada B-\nis O", "line 1: cannot read"),
        ("Ada PER-B\nis O", "line 1: cannot read"),
        ("Ada B-PER\nBo B-per", "line 2: .*ambiguous"),
        (json_lines({"text": "a b", "label": [[0, 1, "é"], [2, 3, "E\u0301."]]}), "ambiguous"),
        ("1,B-PER\n1,O", "no column holds words"),
        ("word,tag\n,B-PER\n,O", "no column holds words"),
        ('Bo,B-PER\n"a\nb",O\nis,O', "line 2: a quoted cell must close"),
        ("Tromsø B-LOC\nis O\ncold -LOC", "line 3: cannot read"),
        ("Ada NNP\nis VBZ", "no column of tags.*CSV.*JSON Lines"),
        ("Ada left\tB-PER O\nBo ran\tB-PER O", "line 1: .*several tags.*JSON Lines"),
        ("".join(f"{'la ' * n}Bo,{'O ' * n}O\n" for n in range(1, 6)), "several tags"),
        (
            json_lines({"text": "🙂 Ada left", "label": [[3, 6, "PER"]]}),
            "line 1: .*UTF-16.*--offsets",
        ),
        ("<doc>\n<w>Ada</w>\n</doc>", "no column of tags.*CSV.*JSON Lines"),
        ('[\n {"text": "a", "label": [}\n]', "line 2: this is not valid JSON"),
        ("Ada\tPER\nis\t0", "line 2: the digit 0"),
        ("Ada\t1\nis\t0", "numbers.*--tag-names"),
        (
            "1 Acme B-ORG O\n2 Lima I-ORG B-LOC",
            r"3 \(B-ORG I-ORG\) or column 4 \(O B-LOC.*--columns",
        ),
        (json_lines({"tokens": ["Bo"], "ner_tags": [1]}), "numbers.*--tag-names"),
        (json_lines({"tokens": ["Bo", "is"], "tags": ["O"]}), "line 1: there are 2 words and 1"),
        (json_lines({"text": "Acme Lima", "label": [[0, 9, "A"], [5, 9, "B"]]}), "1: two.*overlap"),
        (json_lines({"text": "Bo", "label": [[0, 3, "PER"]]}), "line 1: .*outside the text"),
        (json_lines({"text": "Bo", "label": ["positive"]}), "needs a start, an end and a type"),
        (json_lines({"text": "Bo", "ents": [[0, 2, "PER"]]}), 'a list of "entities"'),
        (
            json_lines({"text": "a Bo", "entities": [dict(start=0, end=1, label="X", text="Bo")]}),
            "0 to 1 is 'a', not 'Bo'",
        ),
        ("Tromsø B-LOC".encode("latin-1"), "in.conll is not UTF-8.*--encoding"),
        ("\n\n", "in.conll holds no sentence"),
    ],
)
def test_malformed_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_other_encodings(tmp_path, encoding):
    assert read(tmp_path, "Tromsø B-LOC\nis O".encode(encoding), encoding=encoding) == TWO[:1]


def test_columns_and_tag_names_settle_what_is_ambiguous(tmp_path):
    nested = "1 Acme B-ORG O\n2 Lima I-ORG B-LOC"
    assert read(tmp_path, nested, columns="2,3") == [(["Acme", "Lima"], [(0, 1, "ORG")])]
    assert read(tmp_path, nested, columns="2,-1") == [(["Acme", "Lima"], [(1, 1, "LOC")])]
    with pytest.raises(InputError, match="two of its 4"):
        read(tmp_path, nested, columns="2,5")
    for numbered in json_lines({"tokens": ["Tromsø", "is"], "ner_tags": [1, 0]}), "Tromsø 1\nis 0":
        assert read(tmp_path, numbered, tag_names="O,B-LOC") == TWO[:1]


@cases(
    "content, message",
    [
        ("Bo\t(PERSON)\nis\t*", "brackets"),
        ("Bo\tname=B-PER\nis\tname=O", "attribute"),
        ("Bo is\t['B-PER', 'O']", "list"),
        ("Bo\tNNP\n.\t.", "cannot read '.'"),
    ],
)
def test_a_named_column_is_still_checked(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, columns="1,2")


def test_offsets_in_utf_16_are_read_with_their_flag(tmp_path):
    content = json_lines(
        {"text": "🙂 Ada Quill left Tromsø", "label": [[3, 12, "A"], [18, 24, "B"]]}
    )
    documents = read_file(tmp_path, content, offsets="utf-16")
    assert sn.mentions_of(documents) == {"Ada Quill", "Tromsø"}
    assert read_file(tmp_path, sn.format_documents(documents)[0], offsets="utf-16") == documents


def test_an_entity_given_by_its_text_stands_for_each_place_of_those_words(tmp_path):
    expected = marked_text(
        "[Bo](PER) and Bob met [Bo\nLima](ORG) in [Lima](LOC), [Bo](DOG)'s [Bo](PER)"
    )
    names = [("Bo", "PER"), ("Lima", "LOC"), ("Bo Lima", "ORG")]
    entities = [dict(text=text, label=label) for text, label in names] + [expected.entities[3][:3]]
    assert read_file(tmp_path, json_lines({"text": expected.text, "entities": entities})) == [
        expected
    ]


def test_characters_with_spaces_as_rows_spell_a_text(tmp_path):
    content = "## klue-1\t<민준:PS>이 왔다\n민\tB-PS\n준\tI-PS\n이\tO\n \tO\n왔\tO\n다\tO\n"
    assert read_file(tmp_path, content) == [marked_text("[민준](PS)이 왔다")]


def test_each_file_is_said_to_be_read_in_one_line(cli):
    Path("in.csv").write_text("Title,,\nid,word,tag\n# a = b\n1,Bo,B-PER\n2,left,O\n")
    out, err = cli("stats", "--data", "in.csv")
    assert "in: [Bo](PER) left" in out
    assert err == (
        "Read 1 sentence(s) from in.csv, as a table with words in column 2 and tags in column 3, "
        "skipping 1 title line(s), skipping 1 header line(s), skipping 1 comment line(s).\n"
    )


HOSTILE_WORDS = [
    "a",
    "#",
    "#b",
    "O",
    "B-x",
    "é",
    "上",
    "\u200b",
    "-",
    "7",
    "=",
    '"',
    '"Hello"',
    ",",
]
HOSTILE_WORDS += [";", "word", "tag", "[", "{", "a b", "_", "'", "1", "🙂"]
HOSTILE_TYPES = ["PER", "cell_type", "label", "part-no", "Full name", "NP-x", "B", "é"]


def random_corpus(rng, vocabulary):
    corpus = []
    for _ in range(rng.randint(1, 5)):
        words, spans = [], []
        for _ in range(rng.randint(0, 3)):
            length = rng.randint(1, 3)
            spans.append(Span(len(words), len(words) + length - 1, rng.choice(HOSTILE_TYPES)))
            words += rng.choices(vocabulary, k=length + rng.randint(0, 2))
        corpus.append((words + [rng.choice(["end", "stop"])], spans))
    return corpus


def tags_of(words, spans):
    tags = ["O"] * len(words)
    for first, last, label, _ in spans:
        tags[first : last + 1] = spell("BBII", label, last - first + 1, False)
    return tags


def saved_as(kind, corpus, rng):
    if kind in ("json lines", "json array", "pairs"):
        texts = [Document.of_tokens(*sentence) for sentence in corpus]
        records = [{"tokens": words, "ner_tags": tags_of(words, spans)} for words, spans in corpus]
        if kind == "pairs":
            records = [[d.text, {"entities": [e[:3] for e in d.entities]}] for d in texts]
        return json_lines(*records) if kind == "json lines" else json.dumps(records, indent=1)
    layout = rng.choice(["wt", "tw", "nwt", "swt", "snwt", "wpt", "wtp"])
    headings = dict(w="word", t="tag", n="id", s="sentence_id", p="pos")
    rows = [[headings[c] for c in layout]] * (kind != "conllu" and rng.random() < 0.5)
    has_gaps = kind == "conllu" or layout[0] != "s" or not rows or rng.random() < 0.5
    for s, (words, spans) in enumerate(corpus, 1):
        for n, (w, t) in enumerate(zip(words, tags_of(words, spans), strict=True), 1):
            cells = dict(w=w, t=t, n=str(n), s=str(s), p=rng.choice(["NN", "VB"]))
            rows.append(
                [str(n), w, *"_______", f"NE={t}"]
                if kind == "conllu"
                else [cells[c] for c in layout]
            )
        rows += [[]] * has_gaps
    if kind in ",;":
        csv.writer(text := io.StringIO(), delimiter=kind).writerows(rows)
        return text.getvalue()
    return "\n".join((" " if kind == " " else "\t").join(row) for row in rows)


@pytest.mark.parametrize(
    "kind", ["\t", " ", ",", ";", "conllu", "json lines", "json array", "pairs"]
)
def test_a_hostile_corpus_is_read_back_or_refused(tmp_path, kind):
    rng, read_back = random.Random(kind), 0
    for _ in range(300):
        corpus = random_corpus(rng, HOSTILE_WORDS)
        content = saved_as(kind, corpus, rng)
        try:
            documents = read_file(tmp_path, content)
        except InputError:
            continue
        expected = [Document.of_tokens(*sentence) for sentence in corpus]
        assert [(d.text, d.entities) for d in documents] == [
            (d.text, d.entities) for d in expected
        ], content
        read_back += 1
    assert read_back > (60 if kind == " " else 270)  # between spaces, "a b" cannot be one word


def test_what_is_written_is_read_back_the_same(tmp_path):
    rng, suffixes = random.Random(0), set()
    for _ in range(300):
        corpus = random_corpus(
            rng, [*HOSTILE_WORDS, "a\nb", " a", "\t", "-DOCSTART-", "\ufeff", '""""']
        )
        documents = [Document.of_tokens(*sentence) for sentence in corpus]
        if rng.random() < 0.2:
            documents = [marked_text('  "Hi",[Ada\r\n Quill](PER)\u2028\n\n\t[Li](X)ma ')]
        text, suffix = sn.format_documents(documents)
        assert read_file(tmp_path, text) == documents
        suffixes.add(suffix)
    assert suffixes == {".conll", ".jsonl"}


def spell(scheme, label, length, follows_same_type):
    """One entity's tags. A scheme is its prefixes for single, first, middle and last words."""
    if scheme == "none":
        return [label] * length
    if scheme == "IOB1":
        scheme = "BBII" if follows_same_type else "IIII"
    prefixes = scheme[0] if length == 1 else scheme[1] + scheme[2] * (length - 2) + scheme[3]
    return [f"{prefix}-{label}" for prefix in prefixes]


@pytest.mark.parametrize("scheme", ["IOB1", "BBII", "SBIE", "UBIL", "SBME", "none"])
def test_random_corpora_are_read_back(tmp_path, scheme):
    rng = random.Random(scheme)
    for _ in range(40):
        gap, ending = rng.choice("\t "), rng.choice(["\n", "\r\n", "\r"])
        case, numbered = rng.choice([str, str.lower]), rng.random() < 0.3
        vocabulary = ["a", "#", "#b", "O", "B-x", "é", "上", "\u200b", "-", "7", "=", '"']
        vocabulary += ["a b", ""] * (gap == "\t")
        lines, expected = [], []
        for _ in range(rng.randint(1, 5)):
            tags, entities = [], []
            for _ in range(rng.randint(0, 3)):
                label, length = case(rng.choice(["PER", "part-no"])), rng.randint(1, 4)
                touching = bool(entities) and entities[-1][1:] == (len(tags) - 1, label)
                tags += ["O"] * (touching and scheme == "none")
                entities.append((len(tags), len(tags) + length - 1, label))
                tags += spell(scheme, label, length, touching) + ["O"] * rng.randint(0, 2)
            tags += ["O", "O"]
            words = rng.choices(vocabulary, k=len(tags) - 1) + ["end"]
            for i, (word, tag) in enumerate(zip(words, tags, strict=True), 1):
                lines.append(gap.join([str(i)] * numbered + [word, case(tag)]))
            lines.append("")
            expected.append((words, entities))
        try:
            assert read(tmp_path, ending.join(lines)) == expected
        except InputError as error:  # most of its words may look like tags
            assert "could be the tags" in str(error)


def test_usual_file_names_and_a_held_out_dev_set(config, tmp_path, capsys):
    def corpus():
        return sn.prepare(replace(config, data=tmp_path), sn.Run({}))[2]

    numbered = [replace(d, text=f"{d.text} {i:02}") for i, d in enumerate(DOCUMENTS * 3)]
    write(tmp_path / "train.txt", [replace(d, tokens=None) for d in numbered])
    write(tmp_path / "eng.testb", [Document.of_tokens(["M8"], [Span(0, 0, "PART")])])
    splits = corpus()
    assert [len(splits[split]) for split in ("train", "dev", "test")] == [21, 3, 1]
    assert splits == corpus()
    assert splits["train"] == sorted(splits["train"], key=lambda d: d.text[-2:])  # still neighbours
    notes = capsys.readouterr().err
    assert "holding out 3" in notes and "count as missed: PART" in notes
    write(tmp_path / "valid.tsv", DOCUMENTS)
    assert len(corpus()["dev"]) == 8
    write(tmp_path / "devel.conll", DOCUMENTS)
    with pytest.raises(InputError, match="several dev files"):
        corpus()


@pytest.mark.parametrize("gap", ["\n\n", "\n"], ids=["paragraphs", "lines"])
def test_dev_is_held_out_of_one_long_text(gap):
    splits = sn.hold_out_dev([marked_text(f"we met [Ada\nQuill](PER) today{gap}" * 20)], seed=1)
    assert [sn.types_of(splits[split])["PER"] for split in ("train", "dev")] == [18, 2]
    assert sn.mentions_of(splits["dev"]) == {"Ada\nQuill"}


def test_one_file_is_never_two_splits(tmp_path):
    write(tmp_path / "train_dev.conll", DOCUMENTS)
    with pytest.raises(InputError, match="two splits"):
        sn.read_corpus(tmp_path, Config())


def test_downloads_are_checked_and_failures_give_the_address(tmp_path):
    served, folder = tmp_path / "served", tmp_path / "corpus"
    served.mkdir(), folder.mkdir()
    content = write(served / "a", DOCUMENTS).read_bytes()
    (served / "cut").write_bytes(content[:20])
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        base, sha256 = f"http://127.0.0.1:{server.server_port}", hashlib.sha256(content).hexdigest()
        names = {"train": "a", "dev": "cut", "test": "absent"}
        splits = {s: {"url": f"{base}/{name}", "sha256": sha256} for s, name in names.items()}
        (folder / "sources.json").write_text(json.dumps({"splits": splits}))
        with pytest.raises(InputError, match="(?s)dev.conll.*SHA-256.*absent.*404"):
            sn.read_corpus(folder, Config())
        server.shutdown()
    assert sorted(p.name for p in folder.iterdir()) == ["sources.json", "train.conll"]
    assert (folder / "train.conll").read_bytes() == content
    with pytest.raises(InputError, match=f"save {base}/cut\\s+as .*dev.conll"):
        sn.read_corpus(folder, Config())


def test_the_sample_corpus_has_only_unseen_test_mentions(cli):
    stats = json.loads(cli("stats", "--data", DATA / "sample", "--json").out)
    assert stats["test"]["ooe_rate"] == 1 and stats["train"]["sentences"] > 200


# The script's shape


SOURCE = Path(sn.__file__).read_text()
PART_ONE = SOURCE.partition("\n# Part II")[0]


def as_module(source, monkeypatch):
    module = types.ModuleType("edited")
    module.__file__ = sn.__file__
    monkeypatch.setitem(sys.modules, "edited", module)
    exec(source, vars(module))
    return module


def test_part_one_alone_learns_to_find_names_that_it_never_saw(config, tmp_path, monkeypatch):
    alone, files = as_module(PART_ONE, monkeypatch), name_corpus(tmp_path)
    assert not hasattr(alone, "Tagger")
    settings = alone.Settings(
        encoder=config.encoder, lr=3e-3, classifier_lr=1e-2, epochs=8, disguise=False
    )
    model, scores = alone.train_and_score(files / "train.conll", files / "test.conll", settings)
    assert scores["f1"] > 0.9 and model.reader.labels == ["O", "LOC", "PER"]


def test_part_two_overrides_nothing_and_the_commands_run_all_of_part_one(config, tmp_path):
    tree = ast.parse(PART_ONE)
    taught = [getattr(sn, node.name) for node in tree.body if isinstance(node, ast.ClassDef)]
    for kind in [x for x in vars(sn).values() if inspect.isclass(x) and x not in taught]:
        for base in set(kind.__mro__) & set(taught):
            methods = {name for name in vars(base) if callable(getattr(base, name, None))}
            assert not {name for name in methods & set(vars(kind)) if not name.startswith("__")}

    called = set()
    sn.parse_tag.cache_clear()
    sys.setprofile(lambda frame, *_: called.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        folder = sn.train(replace(config, epochs=0, out=tmp_path))["model"]
        Tagger.load(folder).predict("Tromsø")
    finally:
        sys.setprofile(None)
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    unreached = {name for name in defined if (sn.__file__, name) not in called}
    assert unreached == {"train_and_score", "read_conll", "setting"}  # `setting` runs on import


EDITS = {
    "CLS for the mean": ["c = (h * mask[:, :, None]).sum(dim=1) / lengths", "c = h[:, 0]"],
    "a span's mean in z": [
        "z_size = 2 * d",
        "z_size = 3 * d",
        "z = [h_b, h_e]",
        "sums = h.cumsum(1); i, b, e = batch.sentence, batch.b_subword, batch.e_subword; "
        "z = [h_b, h_e, (sums[i, e] - sums[i, b - 1]) / (e - b + 1)[:, None]]",
    ],
    "learnt pooling": [
        "self.output.bias.data[0] = 5.0",
        "self.output.bias.data[0] = 5.0; self.pool = nn.Linear(d, 1); self.pool.weight.data *= 0",
        "c = (h * mask[:, :, None]).sum(dim=1) / lengths",
        "c = (h * self.pool(h).masked_fill(~mask[:, :, None], -1e4).softmax(1)).sum(1)",
    ],
    "focal loss": [
        'return fn.cross_entropy(logits, y, reduction="sum")',
        "p = logits.softmax(1).gather(1, y[:, None]); return -((1 - p) ** 2 * p.log()).sum()",
    ],
    "longest first": ["(-span.score, span)", "(span.first - span.last, span)"],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_part_one_shows_in_every_command(config, tmp_path, monkeypatch, edit):
    source = SOURCE
    for old, new in zip(EDITS[edit][::2], EDITS[edit][1::2], strict=True):
        assert PART_ONE.count(old) == 1
        source = source.replace(old, new)

    def results(module, out):
        settings = vars(config) | dict(out=tmp_path / out, threshold=0, epochs=2, device="cpu")
        result = module.train(module.Config(**settings))
        tagger = module.Tagger.load(result["model"], "cpu", "int8" if sn.int8_bits(CPU) else "fp32")
        return result["epochs"], tagger.predict(TEXTS), list(module.explain(tagger, TEXTS[1], None))

    before, after = results(sn, "before"), results(as_module(source, monkeypatch), "after")
    assert all(one != other for one, other in zip(before, after, strict=True))
    if edit == "learnt pooling":
        assert weights_of(tmp_path / "after")["pool.weight"].abs().max() > 1e-3


def test_code_refers_only_to_what_stands_above_it():
    body = ast.parse(Path(sn.__file__).read_text(encoding="utf-8")).body
    defined = {}
    for node in body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names = [n.id for t in targets if t for n in ast.walk(t) if isinstance(n, ast.Name)]
        for name in [*names, getattr(node, "name", None)]:
            defined.setdefault(getattr(name, "id", name), node.lineno)
    for node in body:
        names = [n for n in ast.walk(node) if isinstance(n, ast.Name)]
        local = {n.id for n in names if isinstance(n.ctx, ast.Store)}
        local |= {n.arg for n in ast.walk(node) if isinstance(n, ast.arg)}
        assert not [n.id for n in names if n.id not in local and defined.get(n.id, 0) > n.lineno]


# The method against plain readings of the paper


def test_f1_agrees_with_seqeval():
    rng = random.Random(0)
    tags = ["O"] * 3 + [f"{prefix}-{label}" for prefix in "BIES" for label in ("PER", "a-b")]
    for _ in range(50):
        gold = [rng.choices(tags, k=rng.randint(4, 12)) for _ in range(6)]
        guess = [[t if rng.random() < 0.7 else rng.choice(tags) for t in row] for row in gold]
        ours, theirs = (
            [Document.of_tokens("x" * len(row), sn.tags_to_spans(row)) for row in side]
            for side in (gold, guess)
        )
        scores = sn.evaluate(ours, [document.entities for document in theirs])
        report = metrics.classification_report(gold, guess, output_dict=True, zero_division=0)
        for name, ours in [("micro avg", scores), *scores["types"].items()]:
            theirs = [report[name][key] for key in ("precision", "recall", "f1-score")]
            assert [ours["precision"], ours["recall"], ours["f1"]] == pytest.approx(theirs)


def test_seen_and_unseen_recall():
    scores = sn.evaluate(
        DOCUMENTS[:2], [[Entity(0, 6, "LOC")], [Entity(15, 19, "LOC")]], DOCUMENTS[:1]
    )
    assert scores["seen"] == {"recall": 1, "entities": 1}
    assert scores["unseen"] == {"recall": 0.5, "entities": 2}
    assert sn.ooe_rate({"Bo", "Lima", "lima"}, {"Lima", "Ada"}) == pytest.approx(2 / 3)


def plain_h(model, words):
    """Eq. 1 for one sentence alone, and each word's first and last subword in it."""
    tokenizer, ends = model.reader.tokenizer, []
    ids = [tokenizer.cls_token_id]
    for word in words:
        pieces = tokenizer.backend.encode(word.text, add_special_tokens=False).ids
        ends.append((len(ids), len(ids) + len(pieces) - 1))
        ids += pieces
    row = torch.tensor([[*ids, tokenizer.sep_token_id]], device=model.device)
    return model.encoder(row, torch.ones_like(row)).last_hidden_state[0], ends


@pytest.mark.parametrize("method", ["context", "spanner"])
def test_classifier_is_the_literal_eq_6(untrained, method):
    reader, expected = replace(untrained.model.reader, max_width=4), []
    model = sn.SpanModel(untrained.model.encoder, reader, replace(untrained.config, method=method))
    model.to(untrained.config.device).eval()
    sentences = [sn.words_of(text) for text in [*TEXTS, "Milan is wonderful"]]
    for words in sentences:
        h, ends = plain_h(model, words)
        for b in range(len(ends)):
            for e in range(b, min(b + 4, len(ends))):
                z = [h[ends[b][0]], h[ends[e][1]], model.length.weight[e - b]]
                z += [h.mean(0)] * (method == "context")
                expected.append(model.output(torch.nn.GELU()(model.hidden(torch.cat(z)))))
    batch = reader.batch(sentences)
    scores = model.classify(*model.encode(batch.rows), batch)
    torch.testing.assert_close(scores, torch.stack(expected), atol=1e-4, rtol=1e-4)


def losses_of(model, sentences, templates, seed=0, **settings):
    settings = Config(temperature=0.5, **settings)
    statements = sn.draw_statements(
        sentences, templates, model.reader, settings, random.Random(seed)
    )
    return sn.losses(model, sentences, statements, settings.temperature)


def test_eq_7_is_a_plain_loop_and_its_gradient_reaches_the_encoder(untrained):
    model, sentences, templates, expected = untrained.model, SENTENCES[:4], sn.TEMPLATES[:3], 0
    for sentence in sentences:
        c = plain_h(model, sentence.words)[0].mean(0)
        for entity in sentence.entities:
            terms = {}
            for label in model.reader.labels:
                filled = [sn.fill(t, sentence.mention(entity), label) for t in templates]
                pooled = sum(plain_h(model, words)[0].mean(0) for words in filled) / 3
                terms[label] = torch.exp(c @ pooled / c.norm() / pooled.norm() / 0.5)
            expected = expected - torch.log(terms[entity.label] / sum(terms.values()))
    _, l2 = losses_of(model, sentences, templates, contrast_entities=0, contrast_templates=0)
    assert l2.item() == pytest.approx(expected.item(), rel=1e-5)
    weight = model.encoder.network.layers[0].down.weight
    ours, plain = (torch.autograd.grad(x, weight)[0] for x in (l2, expected))
    assert plain.abs().max() > 1e-3
    torch.testing.assert_close(ours, plain, atol=2e-4, rtol=1e-2)


def test_drawing_entities_is_unbiased(untrained):
    def l2(budget, seed):
        arguments = untrained.model, SENTENCES[:2], sn.TEMPLATES[:1], seed
        return round(losses_of(*arguments, contrast_entities=budget)[1].item(), 4)

    outcomes = {l2(1, seed) for seed in range(12)}
    assert len(outcomes) == 3 and sum(outcomes) / 3 == pytest.approx(l2(0, 0), rel=1e-4)


@pytest.mark.parametrize("false_labels, rows", [(3, 8), (0, 402)])
def test_the_statements_of_a_step_do_not_grow_with_the_types(untrained, false_labels, rows):
    reader, settings = untrained.model.reader, Config(contrast_labels=false_labels)
    reader.labels = ["O", "LOC", *(f"t{i}" for i in range(199))]
    made = sn.draw_statements(
        SENTENCES[:1], sn.TEMPLATES[:2], reader, settings, random.Random(0)
    ).rows
    assert len(made) == rows and made[0] == reader.row(sn.words_of("Tromsø is a location entity."))


def test_a_step_follows_eq_8_with_clipping_and_a_schedule(untrained, monkeypatch):
    model, seen = untrained.model, []
    settings = replace(untrained.config, contrast_weight=0.3, batch_size=2)
    bias = model.output.bias
    sizes = iter([1] + [100] * 19)

    def losses(*_):
        size = next(sizes)
        return size * bias[0], size * bias[1]

    monkeypatch.setattr(sn, "losses", losses)
    schedule = sn.make_optimizer(model, settings, steps=20)
    optimizer = schedule.optimizer
    optimizer.register_step_pre_hook(
        lambda *_: seen.append((bias.grad.clone(), [g["lr"] for g in optimizer.param_groups]))
    )
    sn.train_epoch(model, [SENTENCES[:2]] * 20, schedule, settings, random.Random(0))
    assert seen[0][0].tolist() == pytest.approx([0.5, 0.15, 0, 0])
    assert seen[1][0].norm().item() == pytest.approx(1, abs=1e-4)
    for step, share in (0, 0.5), (1, 1), (11, 0.5), (19, 1 / 18):
        assert seen[step][1] == pytest.approx([3e-3 * share, 1e-2 * share])


@pytest.mark.parametrize("size, lr", [(768, 5e-5), (1024, 2e-5)])
def test_a_large_encoder_gets_a_lower_rate(untrained, size, lr):
    untrained.model.encoder.config.hidden_size = size
    assert sn.make_optimizer(untrained.model, Config(), 10).base_lrs[0] == lr


def test_mentions_and_type_names_go_into_templates_as_text(tmp_path):
    (tmp_path / "t").write_text("[SPAN]: [TYPE]\t[SPAN]: no\n")
    [template] = sn.read_templates(Config(templates=tmp_path / "t"))
    filled = sn.fill(template, sn.words_of("{0} %s [TYPE]"), "GPE", "GPE=nation state")
    assert filled == sn.words_of("{0} %s [TYPE] : nation state")
    assert sn.fill(template, [Word("x")], "creative-work") == sn.words_of("x : creative work")


def test_decoding_keeps_what_no_surer_kept_span_overlaps():
    rng = random.Random(0)
    for _ in range(200):
        spans = rng.sample(list(sn.candidate_spans([Word("la")] * 9, 4)), rng.randint(0, 12))
        candidates = [Span(*span, "X", rng.random()) for span in spans]
        kept = sn.decode(candidates)
        for span in candidates:
            rivals = [
                k for k in kept if k != span and k.first <= span.last and span.first <= k.last
            ]
            assert not rivals if span in kept else any(k.score > span.score for k in rivals)
        assert sn.decode(reversed(candidates)) == kept == sorted(kept)
        assert sn.decode(c for c in candidates if c.score > 0.5) == [
            k for k in kept if k.score > 0.5
        ]


def test_an_epoch_has_every_entity_and_a_capped_share_of_empty_sentences():
    sentences = SENTENCES[:3] + [SENTENCES[3]] * 20
    for share, size in (0, 3), (0.25, 4), (1, 23):
        epoch = sum(
            sn.epoch_batches(
                sentences, Config(empty_share=share, disguise=False), random.Random(0)
            ),
            [],
        )
        assert len(epoch) == size and mentions(epoch) >= {"Ada Quill", "Bo"}


def test_only_names_that_recur_are_disguised():
    sentences = [SENTENCES[0]] * 400 + [SENTENCES[5]]
    for seed in range(10):
        *copies, rare = sn.disguise(sentences, random.Random(seed), lowered=0)
        assert rare == SENTENCES[5]
        assert all(sn.spell(s.words[1:]) == "is cold ." and s.entities for s in copies)
        assert 0.4 < sum(s.words[0].text != "Tromsø" for s in copies) / 400 < 0.62
    assert SENTENCES[0].words[0].text == "Tromsø"


@pytest.mark.parametrize("disguise", [True, False])
def test_disguises_are_seeded_and_can_be_turned_off(disguise):
    one, same = (
        sn.epoch_batches(SENTENCES * 20, Config(disguise=disguise), random.Random(0)) for _ in "12"
    )
    assert one == same and ("tromsø" in mentions(sum(one, []))) == disguise
    assert all(row in SENTENCES for row in sum(one, [])) != disguise


def test_a_corpus_of_descriptions_keeps_its_words_but_gets_the_layout():
    terms = [Sentence(sn.words_of("human T cells"), [Span(0, 2, "cell")])] * 300 + SENTENCES[
        :1
    ] * 200
    found = mentions(sum(sn.epoch_batches(terms, Config(), random.Random(0)), []))
    assert {"human \n T cells", "human T \n > cells", "HUMAN T CELLS"} < found
    assert {" ".join(re.findall(r"\w+", name.lower())) for name in found} == {
        "human t cells",
        "tromsø",
    }


def test_layout_keeps_each_sentence_once_with_its_neighbours_and_its_entities():
    sentences = [Sentence(sn.words_of(f"{i} 上 海 x"), [Span(1, 2, "LOC")]) for i in range(300)]
    for seed in range(5):
        batches = sn.epoch_batches(sentences, Config(), random.Random(seed))
        rows = [
            [[int(w.text) for w in row.words if w.text.isdigit()] for row in b] for b in batches
        ]
        assert [sum(map(len, batch)) for batch in rows] == [16] * 18 + [12]
        assert len(batches) == sn.steps_per_epoch(sentences, Config())
        runs = sum(rows, [])
        assert sorted(sum(runs, [])) == list(range(300)) and max(map(len, runs)) == 6
        assert all(run == list(range(run[0], run[-1] + 1)) for run in runs)
        named = [row.mention(e) for batch in batches for row in batch for e in row.entities]
        assert len(named) > 320  # lists add some
        assert all({m[0].text, m[-1].text}.isdisjoint("\n>x,|") for m in named)


def test_text_with_line_ends_of_its_own_is_not_wrapped_again():
    own = Sentence([*sn.words_of("4 Mill Lane"), sn.LINE_END, Word("Vellmark")], [Span(0, 4, "X")])
    rng, names = random.Random(0), {"X": [own.words]}
    rows = [sn.laid_out([own], names, rng) for _ in range(100)]
    assert {name.lower() for name in mentions(rows)} == {"4 mill lane \n vellmark"}


@pytest.mark.parametrize(
    "name",
    ["上 海", "नई दिल्ली", "IL-2", "aaa", "X", "Омск 7"],
    ids=["Chinese", "Hindi", "joined", "one letter", "short", "Russian"],
)
def test_disguises_suit_any_script(name):
    words = sn.words_of(name)
    sentences = [Sentence([*words, Word("Z", space="")], [Span(0, len(words) - 1, "X")])] * 30
    typos = sn.disguise(sentences, random.Random(0), 1, 0, 0, spare_rare=False)
    invented = sn.disguise(sentences, random.Random(0), 0, 1, 1, spare_rare=False)
    assert all(s.words[:-1] != words for s in typos)
    for sentence in typos + invented:
        assert all(word.text for word in sentence.words) and sentence.words[-1].space == ""
        assert set(sn.spell(sentence.words).lower()) <= set(name.lower() + "z")


def test_the_inside_of_a_token_tagged_o_teaches_nothing(untrained):
    document = Document.of_tokens(["@ada", "IL-2"], [Span(1, 1, "ORG")])
    spans, reader = (
        [(0, 1), (1, 1), (2, 2), (4, 4), (2, 4)],
        untrained.model.reader,
    )  # @ada, ada, IL, 2, IL-2
    for given, ada in (document, None), (replace(document, tokens=None), 0):
        [sentence] = sn.training_sentences([given], Config())
        batch = reader.batch([sentence.words])
        labels = reader.gold_labels([sentence], batch).tolist()
        taught = dict(
            zip(sn.candidate_spans(sentence.words, reader.max_width), labels, strict=True)
        )
        assert [taught.get(span) for span in spans] == [0, ada, 0, 0, 2]


# Encoders, and fast paths against plain ones


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_encoder_matches_transformers_and_trains(config, tmp_path, family, device):
    encoder = make_encoder(tmp_path / "encoder", family)
    config = replace(config, encoder=encoder, device=device, precision="auto", disguise=False)
    sn.new_tagger(config, DOCUMENTS).save(tmp_path / "new")
    plain = transformers.AutoModel.from_pretrained(encoder, use_kernels=False).to(device)
    int8 = [("int8", 0.03)] if device == "cpu" and sn.cpu_has("avx2") else []
    for precision, error in [("fp32", 1e-5), ("auto", 0.02), *int8]:
        tagger = Tagger.load(tmp_path / "new", device, precision)
        rows = [tagger.model.reader.row(s.words) for s in SENTENCES]
        with torch.no_grad():
            expected = torch.cat([plain(torch.tensor([r], device=device))[0][0] for r in rows])
            with tagger.computing():
                h = tagger.model.encode(rows)[0]
        ours = torch.cat([vectors[: len(row)] for vectors, row in zip(h, rows, strict=True)])
        assert (ours - expected).norm() < error * expected.norm()
    assert sn.train(replace(config, epochs=8, out=tmp_path / "trained"))["test"]["f1"] > 0.8


def test_attention_in_one_masked_block_is_attention_row_by_row(untrained):
    """A GPU takes the first way, and a CPU the second."""
    layer, x = untrained.model.encoder.network.layers[0].cpu(), torch.randn(11, 32)
    row = torch.tensor([0] * 3 + [1] * 4 + [2] * 4)
    with torch.no_grad():
        torch.testing.assert_close(
            layer(x, [(1, 11)], row[:, None] != row), layer(x, [(1, 3), (2, 4)], None)
        )


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_a_step_keeps_a_bounded_amount_for_the_same_gradient(config, tmp_path, family):
    model = sn.new_tagger(replace(config, encoder=make_encoder(tmp_path, family)), DOCUMENTS).model
    model.encoder.training = True  # but its parts stay as they are, without dropout

    def step(most_subwords):
        model.encoder.most_subwords, kept = most_subwords, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.numel()) or x, lambda x: x
        ):
            l1, l2 = losses_of(
                model, SENTENCES, sn.TEMPLATES, contrast_entities=0, contrast_templates=0
            )
        model.zero_grad()
        (l1 + l2).backward()
        return sum(kept), [
            weight.grad.clone() for weight in model.parameters() if weight.grad is not None
        ]

    (whole, expected), (bounded, gradient) = step(10**9), step(200)
    assert bounded < whole / 20
    torch.testing.assert_close(gradient, expected, atol=1e-3, rtol=1e-3)


def test_no_kernel_is_fetched_from_the_hub(config, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *a, **k: asked.append(use)
    )
    sn.new_tagger(config, DOCUMENTS)
    assert asked == [False]


def test_tagging_with_a_bert_does_not_import_transformers():
    code = "import sys, splusner; splusner.main(sys.argv[1:]); print('transformers' in sys.modules)"
    command = [
        sys.executable,
        "-c",
        code,
        "predict",
        "--model",
        DATA / "format-2",
        "Tromsø is cold",
    ]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert out.startswith("[Tromsø](LOC") and out.endswith("False\n")


def test_loading_in_two_threads_leaves_torch_unpatched(config, tmp_path):
    encoder = make_encoder(tmp_path / "encoder", "deberta-v2")
    sn.new_tagger(replace(config, encoder=encoder), DOCUMENTS).save(tmp_path / "m")
    before, loaded = dict(vars(torch.nn.init)), []

    def load():
        loaded.extend(Tagger.load(tmp_path / "m", "cpu", "fp32") for _ in range(5))

    threads = [threading.Thread(target=load) for _ in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert len(loaded) == 20 and dict(vars(torch.nn.init)) == before


def test_positions_start_after_the_padding_id(config, tmp_path):
    layout = Path(make_encoder(tmp_path, "roberta"), "config.json")
    layout.write_text(json.dumps(json.loads(layout.read_text()) | {"pad_token_id": 4}))
    model = sn.new_tagger(replace(config, encoder=tmp_path), DOCUMENTS).model
    plain, row = transformers.AutoModel.from_pretrained(tmp_path), [7] * model.reader.window
    torch.testing.assert_close(model.encode([row])[0], plain(torch.tensor([row]))[0])


@pytest.fixture
def deberta_v3(tmp_path):
    """Like DeBERTa-v3, it has no tokenizer file but SentencePiece's own."""
    markers = dict(pad_piece="[PAD]", bos_piece="[CLS]", eos_piece="[SEP]", unk_piece="[UNK]")
    with (tmp_path / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*TEXTS, "the IL-2 of 我住在上海"]), model_writer=file,
            vocab_size=60, hard_vocab_limit=False, pad_id=3, minloglevel=2, **markers,
        )  # fmt: skip
    layout = transformers.DebertaV2Config(vocab_size=99, **FAMILIES["deberta-v2"])
    transformers.AutoModel.from_config(layout).save_pretrained(tmp_path)
    return tmp_path


def test_sentencepiece_gets_the_subwords_of_running_text(config, deberta_v3):
    folder = sn.train(replace(config, encoder=deberta_v3, out=deberta_v3 / "m"))["model"]
    running, reader = (
        transformers.AutoTokenizer.from_pretrained(deberta_v3),
        Tagger.load(folder).model.reader,
    )
    assert reader.row(split("the IL-2 van上海")) == running.encode("the IL-2 van上海")
    spaced = sn.new_tagger(replace(config, encoder=deberta_v3, natural_spacing=False), DOCUMENTS)
    assert spaced.model.reader.row(split("IL-2上海")) == running.encode("IL - 2 上 海")


def test_a_cased_encoder_with_no_tokenizer_settings_keeps_its_case(config, tmp_path):
    encoder = Path(shutil.copytree(config.encoder, tmp_path / "encoder"))
    vocabulary = transformers.AutoTokenizer.from_pretrained(encoder).get_vocab()
    (encoder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)), "utf-8")
    for path in encoder.glob("tokenizer*"):
        path.unlink()
    folder = sn.train(replace(config, encoder=encoder, out=tmp_path / "m"))["model"]
    assert Tagger.load(folder).model.reader.subwords(Word("Lima")) == [vocabulary["Lima"]]


@pytest.mark.parametrize("fault", ["decoder", "a decoder", "fast tokenizer"])
def test_an_encoder_that_we_cannot_use_is_refused_before_training(cli, config, fault):
    encoder = Path(shutil.copytree(config.encoder, "encoder"))
    if fault == "decoder":
        transformers.BartConfig().save_pretrained(encoder)
    elif fault == "a decoder":
        transformers.BertConfig(is_decoder=True).save_pretrained(encoder)
    else:
        (encoder / "tokenizer.json").unlink()
        (encoder / "tokenizer_config.json").write_text('{"tokenizer_class": "CanineTokenizer"}')
    assert fault in cli("train", *flags(config), "--encoder", encoder, status=1).err
    assert not Path("runs").exists()


def test_a_link_costs_two_subwords(untrained):
    link = "https://example.org/a/long/way/down"
    subwords = untrained.model.reader.subwords
    assert len(subwords(Word(link))) == 2 < len(subwords(Word(link[8:])))


@needs_x86
@pytest.mark.parametrize("kind", [torch.nn.Linear, sn.LinearGelu])
@torch.no_grad()
def test_int8_keeps_small_features_beside_a_huge_one_whatever_the_batch(kind):
    torch.manual_seed(0)
    linear, x = kind(64, 32), torch.randn(2, 400, 64)
    torch.nn.Linear.reset_parameters(linear)
    x[..., 5] += 60
    linear.weight[:, 5] /= 60
    int8, expected = sn.Int8Linear(linear, x[0], sn.int8_bits(CPU)), linear(x[1])
    assert (int8(x[1]) - expected).norm() < 0.03 * expected.norm()
    assert int8(x[1, :7]).equal(int8(x[1])[:7])


@needs_x86
@pytest.mark.parametrize("harm", [False, True])
def test_int8_is_allowed_only_if_it_keeps_dev_f1(config, trained, tmp_path, monkeypatch, harm):
    folder = shutil.copytree(trained["model"], tmp_path / "m")
    if harm:
        monkeypatch.setattr(sn, "to_int8", lambda m, _: m.output.weight.data.zero_())
    sn.final_scores(
        folder, {"train": [], "dev": DOCUMENTS * 20}, sn.new_tagger(config, DOCUMENTS), 1
    )
    assert Tagger.load(folder).int8_bits == (0 if harm else sn.int8_bits(CPU))
    assert (type(Tagger.load(folder, "cpu").model.hidden) is sn.Int8Linear) != harm
    assert Tagger.load(trained["model"]).int8_bits == 0  # its 8 dev entities could show nothing


def test_prediction_survives_a_torch_without_the_int8_calls(trained, tagger, tmp_path, monkeypatch):
    replace(tagger, int8_bits=7).save(tmp_path)
    monkeypatch.setattr(torch.ops, "onednn", object(), raising=False)
    assert Tagger.load(tmp_path, "cpu").predict(TEXTS[0])[0]["entities"][0]["text"] == "Tromsø"
    with pytest.raises(InputError, match="int8 runs only on an x86 CPU.*not on this cpu"):
        Tagger.load(tmp_path, "cpu", "int8")


def test_each_process_takes_its_own_gpu_and_auto_leaves_apples(monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda _, device: types.SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [sn.choose_device(name) for name in ("auto", "cuda", "cuda:1")] == [
        "cpu",
        "cuda:3",
        "cuda:1",
    ]


def test_the_library_leaves_the_process_as_it_was(config, tmp_path):
    transformers.logging.set_verbosity_warning()
    state = torch.get_rng_state()
    folder = sn.train(replace(config, out=tmp_path))["model"]
    Tagger.load(folder).predict(TEXTS)
    assert torch.get_rng_state().equal(state) and not torch.are_deterministic_algorithms_enabled()
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING
    assert transformers.logging.is_progress_bar_enabled()


@pytest.mark.parametrize(
    "precision, rounding",
    [("fp32", 1e-5), ("bf16", 0.02), pytest.param("int8", 1e-5, marks=needs_x86)],
)
def test_a_text_alone_and_in_a_batch(trained, precision, rounding):
    tagger = Tagger.load(
        trained["model"], "cpu" if precision == "int8" else trained["device"], precision
    )
    together = tagger.predict(TEXTS + ["la " * 40])
    for text, result in zip(TEXTS, together, strict=False):
        alone = tagger.predict([text])[0]["entities"]
        near = [e | {"score": pytest.approx(e["score"], abs=rounding)} for e in alone]
        assert result["entities"] == near


# Raw text


@cases(
    "text, start, end",
    [
        ("to Tromsø", 3, 9),
        ("🙂 \u200c Tromsø", 4, 10),
        ("Tromsø, then (Lima).", 14, 18),
        ("Acme’s van", 0, 4),
        ("Acme's van", 0, 4),
        ("hi @Bo🙂", 4, 6),
        ("我住在上海", 3, 5),
        ("\udcff\x00 Tromsø", 3, 9),
        pytest.param("la " * 3000 + "Tromsø", 9000, 9006, id="long text"),
        pytest.param("x" * 5000 + " Tromsø", 5001, 5007, id="long word"),
        ("a [SEP] b </s> <mask> Tromsø", 22, 28),
    ],
)
def test_names_can_be_found_at_exact_offsets(tagger, text, start, end, monkeypatch):
    def only_that_name(model, sentences, threshold):
        names = [
            [
                s
                for s in spans
                if "".join(w.text for w in words[s.first : s.last + 1]) == text[start:end]
            ]
            for words, spans in zip(sentences, likely_spans(model, sentences, 0), strict=True)
        ]
        return names

    likely_spans = sn.likely_spans
    monkeypatch.setattr(sn, "likely_spans", only_that_name)
    assert [(e["start"], e["end"]) for e in tagger.predict(text)[0]["entities"]] == [(start, end)]


@pytest.mark.parametrize("text", ["नई दिल्ली में", "Zoe\u0308 می\u200cروم"], ids=["Hindi", "joiner"])
def test_words_are_not_cut_at_marks(text):
    assert [word.text for word in split("\ufeff" + text)] == text.split()


def test_raw_text_and_a_corpus_give_the_model_the_same_words():
    given = ["Acme", "'s", "IL-2", "(", "@ada", ")", "isn't", "in", "上海", ",", "#snow", ":)", "."]
    raw = split("Acme's IL-2 (@ada) isn't in 上海, #snow :).")
    [sentence] = sn.training_sentences([Document.of_tokens(given)], Config())
    assert [(w.text, w.space) for w in sentence.words] == [(w.text, w.space) for w in raw]


def test_special_and_invisible_words_are_plain_words(tagger):
    reader = tagger.model.reader
    assert reader.tokenizer.sep_token_id not in reader.subwords(Word("[SEP]"))
    assert len(reader.subwords(Word("\u200b"))) == 1


ABBREVIATED = ["Mme. Curie", "Col. Sanders", "Mass. General Hospital", "Sta. Cruz", "Yahoo! Japan"]
ABBREVIATED += ["Korvin Pty. Ltd.", "ул. Ленина", "14. Februar", "1. FC Vellmark", "St. Louis"]
ABBREVIATED += ["ST. ALBRIC HOSPITAL", "ACME CORP.", "JOHN REED JR.", "U.S.", "J. R. R. Tolkien"]


@cases(
    "text, wanted, unwanted",
    [
        ("Hi Tom\n\nMaria called.", ["Tom", "Maria"], ["Tom\n\nMaria"]),
        ("Hi Tom\r\n \r\nMaria called.", ["Tom", "Maria"], ["Tom\r\n \r\nMaria"]),
        ("Guests:\r\nAda\r\nMarit", ["Ada", "Marit", "Ada\r\nMarit"], ["Ada\r\n", "\r\nAda"]),
        ("Alice\tBoston", ["Alice", "Boston"], ["Alice\t"]),
        ("> we met Marta\n> Olvic today", ["Marta\n> Olvic"], []),
        ("at 4 Mill Lane\nVellmark", ["4 Mill Lane\nVellmark"], []),
        ("Ada   Quill", ["Ada   Quill"], []),
        ("Tromsø, then (Lima).", ["Tromsø", "Lima"], []),
        *[(f"see {name} now", [name, name.removesuffix(".")], []) for name in ABBREVIATED],
        ('<a href="https://x.org/a">Ada Quill</a>', ["Ada Quill", "https://x.org/a"], []),
        ("See (https://x.org/a),Ada Quill", ["Ada Quill"], []),
        ("17,https://x.org/a,Vorlenz,Ada Quill", ["Vorlenz", "Ada Quill"], []),
        (
            "Write to ada.q@vorlenz.example or see www.vorlenz.example.",
            ["ada.q@vorlenz.example", "www.vorlenz.example"],
            ["ada", "vorlenz", "example", "vorlenz.example", "www"],
        ),
        ("Jean-Luc Saint-Pierre left", ["Jean-Luc Saint-Pierre"], []),
        ("to Stratford-upon-Avon", ["Stratford-upon-Avon"], []),
    ],
)
def test_what_can_be_found(text, wanted, unwanted):
    found = found_in(Tagger.load(DATA / "format-1"), text)  # a released model, of width 4
    assert found >= set(wanted) and found.isdisjoint(unwanted)


def test_the_default_width_fits_the_data_and_ordinary_long_names(untrained, config):
    assert "Bank of New York Mellon" in found_in(untrained, "at Bank of New York Mellon")
    long = Document.of_tokens(["la"] * 9, [Span(0, 8, "X")])
    assert sn.new_tagger(config, [long]).config.max_width == 9


@pytest.mark.parametrize("gap", ["\n", "\r\n", "\t", " \n\t ", "\u2028"], ids=repr)
def test_the_encoder_sees_any_line_end_or_tab_as_one_word(tagger, gap):
    reader = tagger.model.reader
    [words] = sn.passage_words(Document(f"{gap}Ada{gap}Quill{gap}"), tagger.config)
    assert reader.row(words) == reader.row([Word("Ada")]) + reader.row([Word("Quill")])[1:]


def test_texts_between_blank_lines_are_read_alone(tagger):
    [whole] = tagger.predict("\n \n".join(TEXTS))
    alone = [e["score"] for result in tagger.predict(TEXTS) for e in result["entities"]]
    assert [e["score"] for e in whole["entities"]] == pytest.approx(alone, abs=1e-5)


def random_text(rng):
    parts = [
        "Ada ",
        "Quill",
        "we met Bo ",
        "\n",
        "\r\n",
        "\r",
        "\t",
        " ",
        "\u2028",
        "- ",
        "上",
        "\x1c",
        ".",
    ]
    return "".join(rng.choices(parts, k=rng.randint(0, 60)))


def test_passages_lose_no_word():
    rng = random.Random(0)
    for text in (random_text(rng) for _ in range(300)):
        assert [w for a, b in sn.passages(text) for w in text[a:b].split()] == text.split()


def test_evaluate_is_the_f1_of_what_predict_returns(cli, trained, tagger):
    rng, gold, found, records = random.Random(0), set(), set(), []
    for i, result in enumerate(tagger.predict([random_text(rng) for _ in range(60)], 0.01)):
        predicted = [(e["start"], e["end"], e["label"]) for e in result["entities"]]
        # Some gold entities are missing from the predictions' places, or end inside a word.
        true = [
            (a, b - (rng.random() < 0.3 and result["text"][a:b] == "Quill"), y)
            for a, b, y in predicted
            if rng.random() < 0.7
        ]
        records.append({"text": result["text"], "entities": true})
        gold, found = gold | {(i, *e) for e in true}, found | {(i, *e) for e in predicted}
    Path("gold").write_text(json_lines(*records))
    model = ["--model", trained["model"], "--threshold=0.01", "--precision=fp32", "--write=ours"]
    f1 = json.loads(cli("evaluate", "--data=gold", "--json", *model).out)["f1"]
    assert (
        0.3 < f1 < 0.9 and gold - found and f1 == 2 * len(gold & found) / (len(gold) + len(found))
    )
    for files in ("gold", "ours"), ("ours", "gold"):
        out = cli("evaluate", "--data", files[0], "--predictions", files[1], "--json").out
        assert json.loads(out)["f1"] == f1


def test_names_inside_words_are_learnt_and_returned(config, tmp_path):
    texts = ["[민준](PER)이 [부산](LOC)에서 왔다", "التقى [سامر](PER) و[ليلى](PER) ب[دمشق](LOC)"]
    documents = [marked_text(text) for text in texts]
    data = write(tmp_path / "in.jsonl", documents * 20)
    settings = dict(encoder=make_encoder(tmp_path / "e", "roberta"), epochs=20, disguise=False)
    tagger = Tagger.load(
        sn.train(replace(config, data=data, out=tmp_path / "m", **settings))["model"]
    )
    assert set(tagger.config.affixes.split(",")) == {"-이", "-에서", "و-", "ب-"}
    for document, result in zip(documents, tagger.predict(d.text for d in documents), strict=True):
        assert [(e["start"], e["end"]) for e in result["entities"]] == [
            e[:2] for e in document.entities
        ]
    assert "대전" in found_in(tagger, "대전에서")


def test_one_slip_does_not_cut_every_word_but_is_counted(config, capsys):
    documents = [marked_text("[Pari](LOC)s and [Bo](PER) " + "is " * 60)]
    sn.training_examples(documents, tagger := sn.new_tagger(config, documents))
    assert not tagger.config.affixes and "1 of 2 training entities end" in capsys.readouterr().err


def test_every_span_of_a_long_text_is_judged_once(tagger, monkeypatch):
    rng, made = random.Random(0), []
    monkeypatch.setattr(sn, "Entity", lambda *fields: made.append(fields) or Entity(*fields))
    for n in 1, 61, 62, 63, 200, 333:
        made.clear()
        text = " ".join(rng.choices(["la", "Tromsø", "Milan", ".", "!"], k=n))
        [likely] = tagger.candidates([Document(text)], threshold=0)
        assert sorted(span[:2] for span in likely) == list(sn.candidate_spans(split(text), 4))
        assert len(made) == len(likely)


def test_overlap_is_bounded_in_subwords(untrained):
    reader = replace(untrained.model.reader, max_width=32, window=128)
    assert len(reader.subwords(Word("aeia"))) == 4
    assert sum(len(w.words) for w in sn.windows([Word("aeia")] * 1000, reader)) <= 1500


def test_a_long_training_sentence_keeps_every_entity(untrained):
    spans = [Span(i, i + 2, "X") for i in range(0, 297, 3)]
    long = Document.of_tokens([f"w{i}" for i in range(300)], spans)
    examples = sn.training_examples([long], untrained)
    assert len(examples) > 4 and mentions(examples) == sn.mentions_of([long])


@pytest.mark.parametrize("texts", [["Bo", math.nan], None, b"Bo"], ids=["NaN", "None", "bytes"])
def test_a_text_that_is_not_a_string_is_named(tagger, texts):
    with pytest.raises(InputError, match=r"text \d is .* not a string"):
        tagger.predict(texts)


def test_predict_gives_one_result_per_text(tagger):
    results = tagger.predict(["  Tromsø is cold.", "", "Ada  Quill left Lima."])
    found = [
        [(e["start"], e["end"], e["text"], e["label"]) for e in r["entities"]] for r in results
    ]
    assert found == [
        [(2, 8, "Tromsø", "LOC")],
        [],
        [(0, 10, "Ada  Quill", "PER"), (16, 20, "Lima", "LOC")],
    ]
    whole = tagger.predict(["Acme's van"], threshold=0, pretokenized=True)[0]["entities"]
    assert " ".join(e["text"] for e in whole) == "Acme's van"
    with pytest.raises(InputError, match="10,000,000 characters"):
        tagger.predict(["a" * (sn.MAX_CHARACTERS + 1)])


# Training runs and saved models


def test_a_small_corpus_is_memorised(trained):
    assert trained["test"]["f1"] == 1
    assert trained["epochs"][-1]["l2"] < 0.8 * math.log(4)
    kept = json.loads(Path(trained["model"], "scores.json").read_text())
    assert (kept["epochs"], kept["test"]) == (trained["epochs"], trained["test"])


def test_a_trained_model_finds_names_that_it_never_saw(config, tmp_path):
    result = sn.train(replace(config, data=name_corpus(tmp_path), epochs=8, out=tmp_path / "m"))
    assert result["test"]["seen"]["entities"] == 0 and result["test"]["unseen"]["recall"] > 0.9


@pytest.mark.parametrize("dev_entities, kept", [(100, 2), (99, 3)])
def test_dev_picks_the_checkpoint_only_if_it_is_large(
    config, tmp_path, monkeypatch, dev_entities, kept
):
    write(tmp_path / "train.conll", DOCUMENTS)
    write(tmp_path / "dev.conll", DOCUMENTS[:1] * dev_entities)
    right, epochs = iter([10, 50, 20]), []

    def find(self, sentences, _):
        epochs.append(self.model.output.bias.tolist())
        n = next(right, 0)
        return [DOCUMENTS[0].entities if i < n else [] for i in range(len(sentences))]

    monkeypatch.setattr(Tagger, "find", find)
    result = sn.train(replace(config, data=tmp_path, epochs=3, out=tmp_path / "m"))
    assert epochs[:3].index(weights_of(result["model"])["output.bias"].tolist()) == kept - 1
    assert result["dev_f1"] == result["epochs"][kept - 1]["dev_f1"]  # one model has one dev score


@pytest.mark.parametrize("freeze", [True, False])
def test_embeddings_are_frozen_or_trained(config, tmp_path, freeze):
    folder = sn.train(replace(config, freeze_embeddings=freeze, out=tmp_path))["model"]
    before = load_file(Path(config.encoder, "model.safetensors"))[
        "embeddings.word_embeddings.weight"
    ]
    assert weights_of(folder)["encoder.network.words.weight"].equal(before) == freeze


def test_training_starts_from_a_saved_model_and_keeps_its_types(trained, tagger):
    van = Document.of_tokens(["van"], [Span(0, 0, "CAR")])
    config = Config(device=trained["device"], precision="fp32")
    model = sn.new_tagger(config, [DOCUMENTS[0], van], tagger).model
    assert model.reader.labels == ["O", "CAR", "LOC", "ORG", "PER"]
    batch = tagger.model.reader.batch([SENTENCES[1].words])
    new, old = (m.classify(*m.encode(batch.rows), batch) for m in (model, tagger.model))
    torch.testing.assert_close(new[:, [0, 2, 3, 4]], old)
    assert sn.new_tagger(config, [van], tagger).labels == ["O", "CAR"]  # a new task
    released = sn.new_tagger(config, [van], Tagger.load(DATA / "format-1", "cpu", "fp32")).config
    assert (released.link_subwords, released.max_width) == (16, 6)
    with pytest.raises(InputError, match="--hidden-size is 32, and cannot change"):
        sn.new_tagger(Config(hidden_size=9), [van], tagger)


def test_corrections_are_learnt_with_the_least_move_that_does_it(
    config, trained, tmp_path, monkeypatch
):
    corrections = write(tmp_path / "in", [marked_text("we met [late](PER) today")])
    config = replace(config, data=corrections, encoder=trained["model"], epochs=30, disguise=False)
    result = sn.train(replace(config, out=tmp_path / "blended"))
    assert result["dev_is_train"] and Tagger.load(result["model"]).evaluate(corrections)["f1"] == 1
    monkeypatch.setattr(sn, "blend", lambda *_: None)
    sn.train(replace(config, out=tmp_path / "whole"))
    old, blended, whole = (
        weights_of(f)["hidden.weight"]
        for f in (trained["model"], tmp_path / "blended", tmp_path / "whole")
    )
    assert 0.19 < (blended - old).norm() / (whole - old).norm() < 0.81


@pytest.mark.parametrize("copies, kept", [(9, 0), (10, 10)])
def test_a_type_that_nobody_marked_is_not_taught_as_no_entity(tagger, copies, kept):
    documents = [marked_text("[Ada Quill](PER) left Lima .")] * copies
    assert sn.types_of(sn.with_unmarked_types(tagger, documents))["LOC"] == kept


def test_entities_that_are_too_long_are_counted(untrained, capsys):
    untrained.model.reader.max_width = 1
    sn.training_examples(DOCUMENTS, untrained)
    assert "2 of 8 training entities are too long" in capsys.readouterr().err
    for words in ["Ada", "Quill"], ["aeia" * 4, "-"] * 4:
        with pytest.raises(InputError, match="1 of 1 training entities"):
            sn.training_examples(
                [Document.of_tokens(words, [Span(0, len(words) - 1, "X")])], untrained
            )
        untrained.model.reader.max_width = 8


def test_a_lone_rank_variable_is_not_torchrun(config, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.delattr(torch.distributed, "init_process_group")  # some builds lack it
    assert Tagger.load(sn.train(replace(config, out=tmp_path))["model"]).labels


@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("int8", marks=needs_x86)])
def test_a_saved_model_is_exact_and_gives_the_same_output_anywhere(trained, tmp_path, precision):
    tagger = Tagger.load(trained["model"], "cpu", precision)
    tagger.config = replace(tagger.config, encoder="gone")
    tagger.save(tmp_path / "a")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    torch.testing.assert_close(weights_of(moved), weights_of(trained["model"]), atol=0, rtol=0)
    assert Tagger.load(moved, "cpu", precision).predict(TEXTS) == tagger.predict(TEXTS)


def interrupt(config, monkeypatch, epochs):
    """Train, and press Ctrl-C once `epochs` have ended."""
    train_epoch, calls = sn.train_epoch, iter(range(99))

    def interrupted(*arguments):
        log = train_epoch(*arguments)
        if next(calls) == epochs:
            raise KeyboardInterrupt
        return log

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sn, "train_epoch", interrupted)
        sn.train(config)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("epochs", [0, 1])
def test_a_resumed_run_ends_as_an_unbroken_one(config, tmp_path, monkeypatch, device, epochs):
    monkeypatch.chdir(Path(config.data).parent)
    config = replace(config, epochs=3, precision="bf16", device=device)
    config = replace(config, data=Path(config.data).name, encoder=Path(config.encoder).name)
    whole = sn.train(replace(config, out=tmp_path / "whole"))
    interrupt(replace(config, out=tmp_path / "broken"), monkeypatch, epochs)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="takes no others"):
        sn.train(Config(resume="broken", epochs=5))
    resumed = sn.train(Config(resume="broken"))
    assert resumed["epochs"] == whole["epochs"]
    torch.testing.assert_close(weights_of("broken"), weights_of("whole"), atol=0, rtol=0)


def test_slow_saves_are_spaced_out_and_change_no_result(config, tmp_path, monkeypatch):
    config, clock, saved = replace(config, epochs=5), [0], []
    whole, save = sn.train(replace(config, out=tmp_path / "whole")), torch.save

    def slow_save(state, file):
        saved.append(len(state["history"]))
        clock[0] += 9 if state["parts"] else 0
        save(state, file)

    fake_time = types.SimpleNamespace(monotonic=lambda: clock[0], time_ns=sn.time.time_ns)
    monkeypatch.setattr(sn, "time", fake_time)
    monkeypatch.setattr(torch, "save", slow_save)
    interrupt(replace(config, out=tmp_path / "broken"), monkeypatch, 3)
    assert sn.train(Config(resume=tmp_path / "broken"))["epochs"] == whole["epochs"]
    assert saved == [0, 1, 2, 5]  # a run saves its first epoch and its last
    ends = weights_of(tmp_path / "broken"), weights_of(whole["model"])
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_a_run_killed_in_its_final_scoring_is_resumed(config, tmp_path, monkeypatch):
    whole = sn.train(replace(config, out=tmp_path / "whole"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sn, "final_scores", lambda *_: 1 / 0)
        sn.train(replace(config, out=tmp_path / "broken"))
    assert sn.train(Config(resume=tmp_path / "broken")) | {"model": whole["model"]} == whole
    ends = weights_of(tmp_path / "broken"), weights_of(whole["model"])
    torch.testing.assert_close(*ends, atol=0, rtol=0)


@pytest.mark.parametrize("edited", ["train.conll", "templates"])
def test_a_run_whose_files_have_changed_is_not_resumed(config, tmp_path, monkeypatch, edited):
    write(tmp_path / "train.conll", DOCUMENTS)
    (tmp_path / "templates").write_text("[SPAN] is [TYPE]\t[SPAN] is not\n")
    files = dict(data=tmp_path, templates=tmp_path / "templates", out=tmp_path / "m")
    interrupt(replace(config, **files), monkeypatch, 0)
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("is", "was"))
    with pytest.raises(InputError, match="have changed"):
        sn.train(Config(resume=tmp_path / "m"))


@pytest.mark.parametrize("writes_that_succeed", [0, 1])
def test_a_full_disk_leaves_the_saved_model(trained, tmp_path, monkeypatch, writes_that_succeed):
    folder = shutil.copytree(trained["model"], tmp_path / "copy")
    tagger = Tagger.load(folder, "cpu", "fp32")
    before, writes = tagger.predict(TEXTS), iter(range(2))
    tagger.model.output.weight.data.zero_()

    def fsync(_):
        if next(writes) == writes_that_succeed:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match="No space left"):
        tagger.save(folder, update=True)
    assert Tagger.load(folder, "cpu", "fp32").predict(TEXTS) == before


@pytest.mark.parametrize("damaged", ["splusner.json", "weights-*", "tokenizer.json", "config.json"])
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_text("{")], ids=["gone", "cut"]
)
def test_a_damaged_model_is_refused(trained, tmp_path, damaged, damage):
    folder = shutil.copytree(trained["model"], tmp_path / "copy")
    damage(next(folder.glob(damaged)))
    with pytest.raises(InputError, match="copy"):
        Tagger.load(folder)


def as_version_2_decoded(tagger, text, threshold):
    """Version 0.2 had a rule against spans that begin with a closing mark, or hold markup."""
    [likely] = tagger.candidates([Document(text)], threshold)
    ruled_out = re.compile(r"^[.\]](?!\w)|\.$|[<>]")
    spans = [
        s
        for s, e in likely.items()
        if threshold != 0 or not ruled_out.search(text[e.start : e.end])
    ]
    return sn.as_json(Document(text), [likely[span] for span in sn.decode(spans)])["entities"]


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_released_model_predicts_what_it_did(tmp_path, name):
    Tagger.load(DATA / name).save(tmp_path)
    for folder in DATA / name, tmp_path:
        tagger = Tagger.load(folder, "cpu", "fp32")
        for line in (DATA / name / "predictions.jsonl").read_text("utf-8").splitlines():
            saved = json.loads(line)
            near = [e | {"score": pytest.approx(e["score"], abs=1e-4)} for e in saved["entities"]]
            if name == "format-3":
                assert tagger.predict(saved["text"], saved["threshold"])[0]["entities"] == near
            else:
                assert as_version_2_decoded(tagger, saved["text"], saved["threshold"]) == near


def test_the_saved_threshold_is_the_default(tagger, tmp_path):
    tagger.save(tmp_path)
    manifest = json.loads((tmp_path / sn.MANIFEST).read_text())
    manifest["settings"]["threshold"] = 0
    (tmp_path / sn.MANIFEST).write_text(json.dumps(manifest))
    assert Tagger.load(tmp_path).predict("it is late")[0]["entities"]
    assert not tagger.predict("it is late")[0]["entities"]


def test_a_checkpoint_that_windows_will_not_delete_is_left(trained, tmp_path, monkeypatch):
    def unlink(path, missing_ok=False):
        if not missing_ok:
            raise PermissionError

    folder = shutil.copytree(trained["model"], tmp_path / "copy")
    monkeypatch.setattr(Path, "unlink", unlink)
    Tagger.load(folder).save(folder, update=True)
    assert len(list(folder.glob("weights-*"))) == 2 and Tagger.load(folder).labels


def test_training_leaves_the_model_that_it_starts_from(config, tmp_path):
    first = shutil.copytree(DATA / "format-1", tmp_path / "first")
    second = sn.train(replace(config, encoder=first, hidden_size=16, out=tmp_path / "a"))["model"]
    before = {path: path.read_bytes() for path in Path(second).iterdir()}
    sn.train(replace(config, encoder=second, hidden_size=16, out=tmp_path / "b"))
    assert before == {path: path.read_bytes() for path in Path(second).iterdir()}


def test_saving_never_overwrites(tagger, tmp_path):
    (tmp_path / "my-weights-1.safetensors").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        tagger.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / sn.MANIFEST).write_text('{"format": 99}')
    with pytest.raises(InputError, match="needs a newer splusner"):
        Tagger.load(tmp_path)


@pytest.mark.parametrize("family", ["bert", "longformer"])
def test_two_processes_train_as_one(config, tmp_path, family):
    """A step has two sentences, so a process may have no entity."""
    data = tmp_path / "data"
    data.mkdir()
    write(data / "train.conll", [DOCUMENTS[0]] * 6 + [DOCUMENTS[3]] * 2)
    write(data / "dev.conll", DOCUMENTS[:1])
    encoder = Path(make_encoder(tmp_path / "encoder", family))
    layout = json.loads((encoder / "config.json").read_text())
    layout |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    (encoder / "config.json").write_text(json.dumps(layout))
    config = replace(config, data=data, encoder=encoder, batch_size=2, dropout=0)
    config = replace(config, contrast_templates=0, contrast_entities=0, disguise=False)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch += ["--", sn.__file__, "train", *flags(config), "--dropout=0", "--contrast-templates=0"]
    done = subprocess.run(
        [*launch, "--contrast-entities=0", "--no-disguise", "--json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Epoch 1:") == len(list(tmp_path.glob("runs/*"))) == 1
    alone = sn.train(replace(config, out=tmp_path / "alone"))
    together = weights_of(tmp_path / json.loads(done.stdout)["model"])["output.weight"]
    torch.testing.assert_close(
        together, weights_of(alone["model"])["output.weight"], atol=1e-3, rtol=0
    )


def test_a_process_with_no_share_of_a_batch_still_steps(untrained, monkeypatch):
    monkeypatch.setattr(sn, "process_rank", lambda: (1, 2))
    monkeypatch.setattr(sn, "train_epoch", lambda _, batches, *__: list(map(len, batches)))
    untrained.config = replace(untrained.config, batch_size=2, disguise=False)
    assert sn.run_epoch(untrained, SENTENCES[:3], None, 0) == [1, 1]


def test_a_second_run_in_one_folder_is_refused(config, tmp_path, monkeypatch):
    train_epoch, refusals = sn.train_epoch, []

    def with_a_rival(*arguments):
        command = [*SCRIPT, "train", "--resume", tmp_path]
        refusals.append(subprocess.run(command, capture_output=True, text=True).stderr)
        return train_epoch(*arguments)

    monkeypatch.setattr(sn, "train_epoch", with_a_rival)
    sn.train(replace(config, out=tmp_path))
    assert refusals == [f"error: another run is training in {tmp_path}\n"]
    assert not (tmp_path / sn.LOCK).exists()


def test_a_checkpoint_that_is_replaced_as_it_is_loaded(tagger, tmp_path, monkeypatch):
    tagger.save(tmp_path)

    def too_late(path):
        monkeypatch.undo()
        tagger.save(tmp_path, update=True)
        return load_file(path)

    monkeypatch.setattr(sn, "load_file", too_late)
    assert Tagger.load(tmp_path, tagger.config.device, "fp32").predict(TEXTS) == tagger.predict(
        TEXTS
    )


def test_ctrl_c_during_a_save_says_how_to_go_on(cli, config, monkeypatch):
    save = torch.save

    def interrupted(state, file):
        writes = iter(range(10**6))

        def write(data):
            if state["history"] and next(writes) == 5:
                raise KeyboardInterrupt
            return file.write(data)

        save(state, types.SimpleNamespace(write=write, flush=file.flush))

    monkeypatch.setattr(torch, "save", interrupted)
    assert (
        "train --resume m" in cli("train", *flags(config), "--epochs=2", "--out=m", status=130).err
    )


def test_our_own_bugs_keep_their_traceback(trained, monkeypatch):
    monkeypatch.setattr(sn, "PackedLayer", lambda *_: None + 1)
    with pytest.raises(TypeError):
        Tagger.load(trained["model"])


# Commands


def test_train_never_overwrites_and_predict_takes_the_newest(cli, config):
    assert "train --data data/sample" in cli("predict", "hi", status=1).err
    first = cli("train", *flags(config))
    assert "overall" in first.out and "L2" in first.err and "predict --model runs/" in first.err
    second = json.loads(cli("train", *flags(config), "--method=spanner", "--no-test", "--json").out)
    assert "test" not in second and len(list(Path("runs").iterdir())) == 2
    assert second["model"] in cli("predict", "hi").err
    Path(second["model"], sn.RESUME).touch()  # as if it were still running
    assert "-1\n" in cli("predict", "hi").err
    assert "not empty" in cli("train", *flags(config), "--out", second["model"], status=1).err


def test_the_paper_preset_yields_to_flags(cli, config):
    data = write(Path("small.conll"), DOCUMENTS)
    cli("train", *flags(config), "--data", data, "--preset", "paper", "--out", "m")
    saved = Tagger.load("m").config
    assert (saved.temperature, saved.epochs, saved.threshold, saved.disguise) == (1, 1, None, False)


@cases(
    "arguments, message",
    [
        ("--batch-size 0", "--batch-size must be from 1"),
        ("--lr nan", "--lr must be"),
        ("--window 16", "--window must be from 32"),
        ("--lr 1e6 --classifier-lr 1e6 --epochs 3", "not finite"),
        ("--encoder ./absent/encoder", "cannot use the encoder"),
        ("--device abacus", "cannot use --device"),
        ("--out plain.conll/m", "cannot write"),
        ("--data absent", "does not exist"),
        ("--data plain.conll", "holds no entity"),
        ("--type-names GPE=country", "no type GPE"),
        ("--templates plain.conll", "line 1: expected a pair"),
        ("--encoding abacus", "unknown"),
        ("--data unbroken.conll", "no sentence breaks"),
        ("--columns 2", "--columns must look like"),
        ("--resume m", "takes no others"),
    ],
)
def test_bad_training_input_gets_one_message(cli, config, arguments, message):
    Path("plain.conll").write_text("a O\n")
    Path("unbroken.conll").write_text("a O\nBo B-PER\n" * 9)
    assert message in cli("train", *flags(config), *arguments.split(), status=1).err


def test_evaluate_writes_what_it_scores(cli, config, trained):
    data = ["evaluate", "--data", config.data, "--json"]
    ours = cli(*data, "--model", trained["model"], "--write", "p.conll").out
    assert json.loads(ours)["f1"] == 1 and cli(*data, "--predictions", "p.conll").out == ours
    assert "new file" in cli(*data, "--model", trained["model"], "--write", "p.conll", status=1).err
    for sentences, message in (
        (DOCUMENTS[:-1], "has 7 sentences"),
        (DOCUMENTS[::-1], "line 1: 'we'"),
    ):
        assert message in cli(*data, "--predictions", write(Path("q"), sentences), status=1).err


def test_predict_marks_text_and_streams_files(cli, trained):
    model = ["--model", trained["model"]]
    assert cli("predict", *model, "Tromsø is cold.").out.startswith("[Tromsø](LOC ")
    assert cli("predict", *model, "\x1b[2J\x9b", "--threshold=1").out == "\\u001b[2J\\u009b\n"
    Path("in").write_bytes("\ufeffTromsø\r\n\r\na\u2028\x9b".encode())
    lines = cli("predict", *model, "--file", "in", "--json").out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["Tromsø", "", "a\u2028\x9b"]
    endless = iter(lambda: Document("Tromsø is cold ."), None)
    assert next(Tagger.load(trained["model"]).find(endless))[0][:3] == (0, 6, "LOC")


def test_documents_have_offsets_into_the_file_as_stored(cli, trained):
    text = "\ufeffit is late\r\n\r\nTromsø is cold.\r\n"
    Path("a.txt").write_bytes(text.encode())
    Path("empty.txt").touch()
    predict = ["predict", "--model", trained["model"]]
    out = cli(*predict, "--json", "--document", "empty.txt", "a.txt").out
    empty, result = map(json.loads, out.splitlines())
    assert (empty["path"], result["path"], result["text"]) == ("empty.txt", "a.txt", text)
    assert [text[e["start"] : e["end"]] for e in result["entities"]] == ["Tromsø"]
    assert "--document a.txt" in cli(*predict, "a.txt").err


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_gets_a_message(cli, trained, monkeypatch, error):
    def exhaust(*_):
        raise error

    monkeypatch.setattr(sn, "likely_spans", exhaust)
    assert "out of memory" in cli("predict", "--model", trained["model"], "hi", status=1).err


def test_predictions_can_be_trained_on(cli, config, trained):
    Path("tagged").write_text(cli("predict", "--model", trained["model"], "--json", *TEXTS * 8).out)
    cli("train", *flags(config), "--data=tagged", "--epochs=10", "--no-disguise", "--out=m")
    assert Tagger.load("m").evaluate(config.data)["f1"] > 0.8


def test_a_folder_is_tagged_and_a_bad_file_costs_no_other(cli, trained):
    Path("in/deep").mkdir(parents=True)
    for name, content in {
        "a": "Tromsø is cold .".encode(),
        "b": b"\xff",
        "deep/c": b"we met Bo today",
    }.items():
        Path("in", name).write_bytes(content)
    out, err = cli(
        "predict", "--model", trained["model"], "--document", "in", "gone", "--csv", status=1
    )
    rows = [
        (row["file"], row["start"], row["text"], row["label"])
        for row in csv.DictReader(io.StringIO(out))
    ]
    assert rows == [("in/a", "0", "Tromsø", "LOC"), ("in/deep/c", "7", "Bo", "PER")]
    assert "in/b is not UTF-8" in err and "'gone'" in err


def test_json_lines_carry_their_other_keys(cli, trained):
    Path("in.jsonl").write_text(
        json_lines({"id": 7, "text": TEXTS[0]}, {"text": None}, [1], {"text": ""})
    )
    out, err = cli("predict", "--model", trained["model"], "--file=in.jsonl", "--json", status=1)
    first, last = map(json.loads, out.splitlines())
    assert (first["id"], first["entities"][0]["text"], last["entities"]) == (7, "Tromsø", [])
    assert "line 2" in err and "line 3" in err


def test_a_formula_stays_text_in_csv(cli, trained):
    out = cli("predict", "--model", trained["model"], "--csv", "--threshold=0", "--", *"=+-@a").out
    rows = [(row["line"], row["text"]) for row in csv.DictReader(io.StringIO(out))]
    assert rows == [("1", "'="), ("2", "'+"), ("3", "'-"), ("4", "'@"), ("5", "a")]


def test_a_terminal_is_shown_progress(cli, trained, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(sn.tqdm, "update", lambda _, n: print(f"{n} words", file=sys.stderr))
    assert "4 words" in cli("predict", "--model", trained["model"], TEXTS[0]).err


def test_types_are_renamed_merged_and_dropped(cli, trained, tagger):
    merged = Tagger.load(
        trained["model"], "cpu", "fp32", rename={"PER": "X", "LOC": "X", "ORG": ""}
    )
    batch = tagger.model.reader.batch([SENTENCES[1].words])
    new, old = (
        t.model.classify(*t.model.encode(batch.rows), batch).softmax(1).cpu()
        for t in (merged, tagger)
    )
    torch.testing.assert_close(new, torch.stack([old[:, 0] + old[:, 2], old[:, 1] + old[:, 3]], 1))
    merged.save("copy")
    assert merged.labels == ["O", "X"] and Tagger.load("copy").labels == tagger.labels

    gold = write(Path("gold"), [marked_text("[Ada Quill](person) left Lima .")])
    model, rename = ["--model", trained["model"]], "--rename=PER=person,LOC="
    Path("found").write_text(cli("predict", *model, "--json", TEXTS[1]).out)
    for source in model, ["--predictions=found"]:
        assert "--rename" in cli("evaluate", "--data", gold, *source, status=1).err
        assert json.loads(cli("evaluate", "--data", gold, *source, rename, "--json").out)["f1"] == 1
    assert re.fullmatch(
        r"\[Ada Quill\]\(person \S+\) left Lima .\n", cli("predict", *model, rename, TEXTS[1]).out
    )
    assert "no per among" in cli("predict", *model, "--rename=per=X", "hi", status=1).err


def test_predictions_are_in_the_last_column_of_tags(cli):
    def run(content, *options, status=0):
        Path("found").write_text(content)
        return cli(
            "evaluate", "--data=gold", "--predictions=found", "--json", *options, status=status
        )

    Path("gold").write_text("Bo B-PER\nleft O\n")
    nothing = "Bo B-PER O\nleft O O\n"
    for options in [], ["--columns=1,-1"]:
        assert json.loads(run(nothing, *options).out)["f1"] == 0
    assert json.loads(run(nothing, "--predicted-columns=1,2").out)["f1"] == 1
    assert "--predicted-columns" in run(nothing, "--columns=1,2", status=1).err
    assert "--predicted-columns" in run("Bo B-PER -\nleft O -\n", status=1).err


def test_errors_give_offsets_and_end_with_the_commonest(cli):
    gold = write(Path("gold"), [marked_text("[Lima](LOC), [Bo](PER), [Bo](PER)")])
    found = write(Path("found"), [marked_text("[Li](LOC)ma, Bo, Bo")])
    out = cli("evaluate", "--data", gold, "--predictions", found, "--errors").out
    assert "line 1, 6 to 8, miss: gold [Bo](PER)" in out
    assert out.splitlines()[-2].split() == ["miss:", "gold", "[Bo](PER)", "2"]


def test_errors_are_sorted_into_kinds(cli):
    words = list("abcdefgh")
    gold = [Span(0, 0, "X"), Span(1, 1, "X"), Span(2, 3, "X"), Span(5, 5, "X")]
    guess = [Span(0, 0, "X"), Span(1, 1, "Y"), Span(3, 4, "X"), Span(7, 7, "X")]
    files = [
        write(Path(n), [Document.of_tokens(words, e)])
        for n, e in (("gold", gold), ("guess", guess))
    ]
    command = ["evaluate", "--data", files[0], "--predictions", files[1], "--errors"]
    scores = json.loads(cli(*command, "--json").out)
    kinds = ["wrong type", "wrong boundary", "miss", "false hit"]
    assert [(e["kind"], e["line"]) for e in scores["errors"]] == list(
        zip(kinds, [2, 3, 6, 8], strict=True)
    )
    assert scores["error_counts"] == dict.fromkeys(kinds, 1)
    assert (
        "line 3, wrong boundary: gold [c d](X), predicted [d e](X) at 1.00\n    a b"
        in cli(*command).out
    )


def test_robustness_shows_up_a_model_that_memorised(cli, config, trained):
    out = cli(
        "evaluate", "--data", config.data, "--model", trained["model"], "--robustness", "--json"
    ).out
    scores = json.loads(out)["robustness"]
    assert scores.pop("clean") == 1 and list(scores) == ["typos", "invented", "lower"]
    assert max(scores.values()) < 1


def test_a_closed_pipe_ends_quietly(config):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [*SCRIPT, "stats", "--data", config.data], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert done.returncode == 0 and all(
        line.startswith(b"Read ") for line in done.stderr.splitlines()
    )


def test_explain_agrees_with_predict(cli, trained, tagger):
    out = cli(
        "explain", TEXTS[1], "--model", trained["model"], "--threshold=0", "--precision=fp32"
    ).out
    kept = set(re.findall(r"(?m)^keep (.*?)  ", out))
    assert kept == {e["text"] for e in tagger.predict(TEXTS[1], 0)[0]["entities"]}
    assert "\ndrop " in out and "Ada Quill is a location entity" in out


def test_explain_draws_first_words_against_last_words():
    spans = [Span(0, 0, "X", 0.001), Span(0, 1, "X", 0.9), Span(1, 1, "X", 0.2)]
    [grid] = sn.span_grid(sn.words_of("Ada Quill"), spans)
    assert grid == "first \\ last  Ada  Quill\nAda             ·   0.90\nQuill               0.20\n"


def test_explain_shows_what_c_does(tagger):
    table = list(sn.explain(tagger, "la Bo van Town", 0))[3]
    assert any(row.split()[-1] != row.split()[-2] for row in table.splitlines()[1:])


def test_stats(cli, config):
    stats = json.loads(cli("stats", "--data", config.data, "--json").out)["test"]
    types = {"LOC": 4, "ORG": 1, "PER": 3}
    assert stats.pop("example") == "[Tromsø](LOC) is cold ."
    assert stats == dict(sentences=8, words=31, entities=8, mentions=6, ooe_rate=0, types=types)


@pytest.mark.parametrize("rate", [0.3, 0.9])
def test_split_reaches_the_rate_and_keeps_every_sentence(cli, rate):
    rng = random.Random(0)
    sentences = [
        Document.of_tokens([f"n{rng.randrange(700)}", str(i)], [Span(0, 0, "X")])
        for i in range(600)
    ]
    cli("split", "--data", write(Path("all"), sentences), "--ooe-rate", rate, "--out", "new")
    corpus = sn.read_corpus("new", Config())
    assert [len(split) for split in corpus.values()] == [480, 60, 60]
    assert sn.ooe_rate(
        *(sn.mentions_of(corpus[split]) for split in ("test", "train"))
    ) == pytest.approx(rate, abs=0.02)
    assert sorted(s.text for part in corpus.values() for s in part) == sorted(
        s.text for s in sentences
    )


def test_split_says_how_near_it_came(cli):
    data = write(Path("all"), [Document.of_tokens([f"n{i}"], [Span(0, 0, "X")]) for i in range(20)])
    assert (
        "the nearest was 1.00"
        in cli("split", "--data", data, "--ooe-rate=.5", "--out=o", status=1).err
    )


def test_an_experiment_is_reused_only_if_nothing_has_changed(config, tmp_path, monkeypatch):
    script = Path(shutil.copy(sn.__file__, tmp_path))
    accuracy = runpy.run_path(Path(sn.__file__).parent / ".ci/accuracy.py")["main"]
    monkeypatch.setattr(sn, "__file__", str(script))
    train, trainings = sn.train, []
    monkeypatch.setattr(sn, "train", lambda config: trainings.append(config) or train(config))

    def trains(*options):
        trainings.clear()
        monkeypatch.setattr(sys, "argv", ["", *flags(config), f"--runs={tmp_path}", *options])
        accuracy()
        return len(trainings)

    assert [trains(), trains(), trains("--shares", "0.5", "1"), trains("--dropout=0")] == [
        1,
        0,
        1,
        1,
    ]
    script.write_text(SOURCE + "# edited")
    assert trains() == 1


# Rephrasing


def conllu(*sentences):
    """Words are form/UPOS or form/UPOS/tag, and each one's head is the word before it."""
    text = ""
    for sentence in sentences:
        for i, word in enumerate(sentence.split(), 1):
            form, upos, tag = [*word.split("/"), "O"][:3]
            text += f"{i}\t{form}\t{form.lower()}\t{upos}\tx\t_\t{i - 1}\tgold\t_\tNE={tag}\n"
        text += "\n"
    return text


TREEBANK = conllu(
    *["Rome/PROPN/B-LOC fell/VERB"] * 3,
    "Oslo/PROPN/B-LOC froze/VERB",
    *["Bern/PROPN/B-LOC slept/VERB in/ADP deep/ADJ snow/NOUN"] * 2,
    "New/ADJ/B-LOC York/PROPN/I-LOC grew/VERB",
    "Ann/PROPN/B-PER slept/VERB",
)
UNSEEN = conllu(
    "Tromsø/X/B-LOC froze/VERB in/ADP deep/ADJ snow/NOUN",
    "Cape/X/B-LOC Town/X/I-LOC Bo/X/B-PER Oslo/X/B-LOC Ada/X/B-PER Quill/X/I-PER",
).replace("1\tCape", "# text = Cape Town\n1-2\tCapeTown" + "\t_" * 8 + "\n1\tCape")
UNSEEN = UNSEEN.replace("3\tBo", "2.1\tnull" + "\t_" * 8 + "\n3\tBo")
# A stand-in parser: it attaches each word to the first, and reports what it saw as the relation.
PARSER = """
import sys
for line in sys.stdin.buffer.read().decode().splitlines():
    cells = line.split("\\t")
    if line:
        assert cells[6:] == ["_"] * 4
        cells[6:8] = "0" if cells[0] == "1" else "1", ":".join(cells[1:4])
    sys.stdout.buffer.write(("\\t".join(cells) + "\\n").encode())
"""


@pytest.fixture
def rephrase(cli):
    Path("train").write_text(TREEBANK, encoding="utf-8")
    Path("in").write_text(UNSEEN, encoding="utf-8")

    def run(*options, parser=PARSER, status=0):
        command = shlex.join([sys.executable, "-c", parser])
        return cli("rephrase", "in", "--train=train", "--parser", command, *options, status=status)

    return run


def shown(output):
    return [row[sn.DEPREL] for tree in sn.parse_conllu(output.split("\n"), "") for row in tree.rows]


@pytest.mark.parametrize(
    "strategy, name",
    # Rome is commonest. Oslo shares the verb, for a cosine of 0.39 over all words; each of Bern's
    # two sentences shares three words, for 0.67.
    [("none", "Tromsø"), ("frequency", "Rome"), ("retrieval", "Bern"), ("retrieval-verbs", "Oslo")],
)
def test_each_strategy_picks_its_name(rephrase, strategy, name):
    assert shown(rephrase("--strategy", strategy).out)[0] == f"{name}:{name.lower()}:PROPN"


def test_the_work_for_a_stand_in_does_not_grow_with_the_treebank():
    class Counting(dict):
        def get(self, *arguments):
            looked_up.append(arguments)
            return super().get(*arguments)

    work, [tree] = [], sn.parse_conllu(conllu("Lima/X/B-LOC fell/VERB").split("\n"), "")
    for n in 100, 1000:
        text, looked_up = conllu(*(f"N{i}/X/B-LOC fell/VERB" for i in [*range(n), 7])), []
        treebank = sn.Treebank(sn.parse_conllu(text.split("\n"), ""), "retrieval")
        treebank.weights = {key: Counting(names) for key, names in treebank.weights.items()}
        assert treebank.stand_in(tree, "LOC")[0] == "N7"
        work.append(len(looked_up))
    assert work[0] == work[1] > 0


def test_rephrasing_swaps_one_word_names_and_restores_everything(rephrase):
    out, err = rephrase()
    assert [seen.split(":")[0] for seen in shown(out)[5:]] == [
        "Cape",
        "Town",
        "Ann",
        "Oslo",
        "Ada",
        "Quill",
    ]
    ours, given = ([line.split("\t") for line in text.split("\n")] for text in (out, UNSEEN))
    given = [cells for cells in given if cells[0] != "2.1"]  # an empty node needs the old graph
    assert [c[:6] + c[8:] for c in ours] == [c[:6] + c[8:] for c in given]
    rows = [line.split()[-3:] for line in err.splitlines()[3:]]
    assert rows == [["11", "0.00", "36.36"], ["3", "0.00", "100.00"], ["3", "0.00", "0.00"]]
    assert shown(rephrase("--types", "LOC").out)[7] == "Bo:bo:PROPN"


def test_untagged_input_gets_the_parsers_tags_but_no_stand_ins_lemma(rephrase):
    row = "{}\t{}\t_\t_\t_\t_\t{}\tobl:tmod\t_\t{}\n"
    empty_node = "2.1\tis\t_\t_\t_\t_\t_\t_\t1:cop\t_\n"
    text = row.format(1, "Tromsø", 0, "NE=B-LOC") + row.format(2, "Froze", 1, "_") + empty_node
    Path("in").write_text(text, encoding="utf-8")
    tagging = """assert cells[2:6] == ["_"] * 4
        cells[2:8] = cells[1].lower(), cells[1].upper(), "_", "_", str(int(cells[0]) - 1), "obl"
    sys.stdout.buffer.write(("\\t".join(cells) + "\\r\\n").encode())"""
    out, err = rephrase(parser=PARSER.split("assert")[0] + tagging)
    rows = [line.split("\t") for line in out.splitlines()]
    assert [row[1:4] for row in rows[:2]] == [
        ["Tromsø", "Tromsø", "ROME"],
        ["Froze", "froze", "FROZE"],
    ]
    assert rows[2:] == [[""]] and "\r" not in out
    assert err.splitlines()[3].split()[-2:] == ["100.00", "100.00"]  # obl:tmod counts as obl


def test_windows_gets_the_parsers_command_as_it_was_typed(monkeypatch):
    commands = []
    monkeypatch.setattr(sn.sys, "platform", "win32")
    failed = types.SimpleNamespace(returncode=1)
    monkeypatch.setattr(
        sn.subprocess, "run", lambda command, **_: commands.append(command) or failed
    )
    with pytest.raises(InputError):
        sn.run_parser(r"C:\udpipe\parse.exe", [])
    assert commands == [r"C:\udpipe\parse.exe"]


@pytest.mark.parametrize("spelling", ["name=", "SpaceAfter=No|ner="])
def test_other_spellings_of_entity_tags(rephrase, spelling):
    Path("in").write_text(UNSEEN.replace("NE=", spelling), encoding="utf-8")
    assert shown(rephrase().out)[0] == "Bern:bern:PROPN"


def test_names_can_come_from_a_model(rephrase, trained):
    Path("in").write_text(conllu("Tromsø/X is/X cold/X ./X").replace("NE=O", "_"), encoding="utf-8")
    assert "give --model" in rephrase(status=1).err
    assert shown(rephrase("--model", trained["model"]).out)[0] == "Rome:rome:PROPN"


@cases(
    "parser, message",
    [
        (PARSER + "sys.exit(3)", "exit status was 3"),
        (PARSER.replace("decode()", "decode().replace('Bern', 'Berne')"), "other tokens"),
        (PARSER.replace("splitlines()", "splitlines()[:6]"), "other tokens in sentence 2"),
        ("print(open(0).read())", "without a head"),
    ],
)
def test_a_failing_parser_gives_no_output(rephrase, parser, message):
    out, err = rephrase(parser=parser, status=1)
    assert out == "" and message in err
