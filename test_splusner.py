"""Offline tests on tiny random encoders, on the CPU and on CUDA where there is one."""

import ast
import hashlib
import http.server
import json
import math
import os
import random
import shlex
import shutil
import subprocess
import sys
import textwrap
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
from splusner import Config, Entity, InputError, Sentence, Tagger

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
SENTENCES = [Sentence(text.split(), [Entity(*e) for e in gold]) for text, gold in CORPUS]
TEXTS = [text for text, _ in CORPUS]
SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
FAMILIES = {
    "bert": SIZES,
    "distilbert": dict(dim=32, n_layers=2, n_heads=2, hidden_dim=64),
    "roberta": SIZES,
    "xlm-roberta": SIZES,
    "modernbert": SIZES | dict(local_attention=4, cls_token_id=2, sep_token_id=3),
    "deberta-v2": SIZES | dict(relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "longformer": SIZES | dict(attention_window=4),  # some of its weights are never used
    "layoutlm": SIZES,  # it calls its pooler without looking whether it has one
}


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


def write(path, sentences):
    sn.write_conll(path, sentences, [s.entities for s in sentences])
    return path


def name_corpus(folder):
    """Random names whose type only the sentence shows. No name is in two splits."""
    rng = random.Random(0)
    names = sorted({"".join(rng.choices("adeilmnot", k=3)).title() for _ in range(300)})
    rng.shuffle(names)
    frames = [("we met {} today", 2, "PER"), ("{} is cold .", 0, "LOC")]
    for split, some in {"train": names[40:], "dev": names[:20], "test": names[20:40]}.items():
        chosen = [(name, *rng.choice(frames)) for name in some]
        sentences = [Sentence(t.format(n).split(), [Entity(i, i, y)]) for n, t, i, y in chosen]
        write(folder / f"{split}.conll", sentences)
    return folder


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)  # tiny matrices gain nothing from more


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for split in "train", "dev", "test":
        write(data / f"{split}.conll", SENTENCES * (8 if split == "train" else 1))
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
    return sn.new_model(replace(config, device=request.param), SENTENCES)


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


def with_settings(model, **settings):
    model.reader = replace(model.reader, settings=replace(model.reader.settings, **settings))
    return model


def found_in(tagger, text):
    """The text of every candidate, so that no model's luck decides."""
    return {text[span.first : span.last + 1] for span in tagger.candidates([text], 0)[0]}


def weights_of(folder):
    return load_file(Path(folder, json.loads(Path(folder, sn.MANIFEST).read_text())["weights"]))


# Reading annotated files

TWO = [(["Tromsø", "is"], [(0, 0, "LOC")]), (["Ada", "Quill"], [(0, 1, "PER")])]
ADJACENT = [(["Ada", "Quill", "Bo"], [(0, 1, "PER"), (2, 2, "PER")])]


def read(tmp_path, content, **settings):
    path = tmp_path / "in.conll"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    sentences = sn.read_sentences(path, Config(**settings))
    return [(s.words, [e[:3] for e in s.entities]) for s in sentences]


def json_lines(*items):
    return "".join(json.dumps(item) + "\n" for item in items)


@pytest.mark.parametrize(
    "content, expected",
    [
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
        ("Ada B-PER\nQuill E-PER\nBo S-PER", ADJACENT),
        ("Ada B-PER\nQuill L-PER\nBo U-PER", ADJACENT),
        ("Ada B\nQuill I\nis O", [(["Ada", "Quill", "is"], [(0, 1, "ENTITY")])]),
        ("fit O\nM8 B-part-no", [(["fit", "M8"], [(1, 1, "part-no")])]),
        ("#Tromsø\tB-LOC\n#\tO\n\n# O", [(["#Tromsø", "#"], [(0, 0, "LOC")]), (["#"], [])]),
        ("to\tO\nCape Town\tB-LOC", [(["to", "Cape Town"], [(1, 1, "LOC")])]),
        ("\u200b\tO\n\tO\n O\n\xa0 O\n\u2028 O", [(["\u200b", "", "", "\xa0", "\u2028"], [])]),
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
            "7;Tromsø;B-LOC\r\n;;\r\n7;is;O\r\n8;Ada;B-PER\r\n8;Quill;I-PER\r\n",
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
            TWO,
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, content, expected):
    assert read(tmp_path, content) == expected


@pytest.mark.parametrize(
    "content, message",
    [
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
        ("Ada NNP\nis VBZ", "no column of tags.*CSV.*JSON Lines"),
        ("Ada left\tB-PER O\nBo ran\tB-PER O", "line 1: several tags share a cell.*JSON Lines"),
        ("".join(f"{'la ' * n}Bo,{'O ' * n}O\n" for n in range(1, 6)), "no fixed number of col"),
        (json_lines({"text": "🙂 Ada left", "label": [[3, 6, "PER"]]}), "line 1: .*UTF-16"),
        ("<doc>\n<w>Ada</w>\n</doc>", "no column of tags.*CSV.*JSON Lines"),
        ('[\n {"text": "a", "label": []}\n]', "line 1: this JSON is not one whole object"),
        ("Ada\tPER\nis\t0", "line 2: the digit 0"),
        ("Ada\t1\nis\t0", "numbers.*--tag-names"),
        (
            "1 Acme B-ORG O\n2 Lima I-ORG B-LOC",
            r"3 \(B-ORG I-ORG\) or column 4 \(O B-LOC.*--columns",
        ),
        ("be is O\nbe was O\nBo Bo B-PER", "column 1 .* or column 2 .* the words.*--columns"),
        (json_lines({"tokens": ["Bo"], "ner_tags": [1]}), "numbers.*--tag-names"),
        (json_lines({"tokens": ["Bo", "is"], "tags": ["O"]}), "line 1: there are 2 words and 1"),
        (json_lines({"text": "Acme Lima", "label": [[0, 9, "A"], [5, 9, "B"]]}), "1: two.*overlap"),
        (json_lines({"text": "Bo", "label": [[0, 3, "PER"]]}), "line 1: .*outside the text"),
        (json_lines({"text": "Bo", "label": ["positive"]}), "needs a start, an end and a type"),
        (json_lines({"text": "Bo", "ents": [[0, 2, "PER"]]}), 'needs a list of "entities"'),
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


def test_an_entity_that_does_not_fit_its_words_is_kept_with_a_notice(tmp_path, capsys):
    content = json_lines({"text": "Adas van 🙂 Bo ", "label": [[0, 3, "PER"], [10, 14, "PER"]]})
    words = ["Ada", "s", "van", "🙂", "Bo"]
    assert read(tmp_path, content) == [(words, [(0, 0, "PER"), (4, 4, "PER")])]
    assert "2 entities do not fit their words, first on line 1" in capsys.readouterr().err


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
        assert read(tmp_path, ending.join(lines)) == expected


def test_usual_file_names_and_a_held_out_dev_set(tmp_path, capsys):
    write(tmp_path / "train.txt", SENTENCES * 3)
    write(tmp_path / "eng.testb", [Sentence(["M8"], [Entity(0, 0, "PART")])])
    corpus = sn.training_corpus(Config(data=tmp_path))
    assert [len(corpus[split]) for split in ("train", "dev", "test")] == [21, 3, 1]
    assert corpus == sn.training_corpus(Config(data=tmp_path))
    notes = capsys.readouterr().err
    assert "holding out 3" in notes and "count as missed: PART" in notes
    write(tmp_path / "valid.tsv", SENTENCES)
    assert len(sn.training_corpus(Config(data=tmp_path))["dev"]) == 8
    write(tmp_path / "devel.conll", SENTENCES)
    with pytest.raises(InputError, match="several dev files"):
        sn.training_corpus(Config(data=tmp_path))


def test_one_file_is_never_two_splits(tmp_path):
    write(tmp_path / "train_dev.conll", SENTENCES)
    with pytest.raises(InputError, match="two splits"):
        sn.read_corpus(Config(data=tmp_path))


def test_downloads_are_checked_and_failures_give_the_address(tmp_path):
    served, folder = tmp_path / "served", tmp_path / "corpus"
    served.mkdir(), folder.mkdir()
    content = write(served / "a", SENTENCES).read_bytes()
    (served / "cut").write_bytes(content[:20])
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        base, sha256 = f"http://127.0.0.1:{server.server_port}", hashlib.sha256(content).hexdigest()
        names = {"train": "a", "dev": "cut", "test": "absent"}
        splits = {s: {"url": f"{base}/{name}", "sha256": sha256} for s, name in names.items()}
        (folder / "sources.json").write_text(json.dumps({"splits": splits}))
        with pytest.raises(InputError, match="(?s)dev.conll.*SHA-256.*absent.*404"):
            sn.read_corpus(Config(data=folder))
        server.shutdown()
    assert sorted(p.name for p in folder.iterdir()) == ["sources.json", "train.conll"]
    assert (folder / "train.conll").read_bytes() == content
    with pytest.raises(InputError, match=f"save {base}/cut\\s+as .*dev.conll"):
        sn.read_corpus(Config(data=folder))


def test_the_sample_corpus_has_only_unseen_test_mentions(cli):
    stats = json.loads(cli("stats", "--data", DATA / "sample", "--json").out)
    assert stats["test"]["ooe_rate"] == 1 and stats["train"]["sentences"] > 200


# The script's shape


def test_part_one_alone_learns_to_find_names_that_it_never_saw(config, tmp_path, monkeypatch):
    source, heading, _ = Path(sn.__file__).read_text(encoding="utf-8").partition("\n# Part II")
    part_one = types.ModuleType("part_one")
    monkeypatch.setitem(sys.modules, "part_one", part_one)
    exec(source, vars(part_one))
    assert heading and not hasattr(part_one, "Tagger")
    settings = part_one.Settings(encoder=config.encoder, lr=3e-3, classifier_lr=1e-2, epochs=8)
    files = name_corpus(tmp_path)
    assert (
        part_one.train_and_score(files / "train.conll", files / "test.conll", settings)["f1"] > 0.9
    )


def test_code_refers_only_to_what_stands_above_it():
    body = ast.parse(Path(sn.__file__).read_text(encoding="utf-8")).body
    defined = {}
    for node in body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names = [n.id for t in targets if t for n in ast.walk(t) if isinstance(n, ast.Name)]
        for name in [*names, getattr(node, "name", None)]:
            defined.setdefault(name, node.lineno)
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
        sentences = [Sentence(row, sn.tags_to_entities(row)) for row in gold]
        scores = sn.evaluate(sentences, [sn.tags_to_entities(row) for row in guess])
        report = metrics.classification_report(gold, guess, output_dict=True, zero_division=0)
        for name, ours in [("micro avg", scores), *scores["types"].items()]:
            theirs = [report[name][key] for key in ("precision", "recall", "f1-score")]
            assert [ours["precision"], ours["recall"], ours["f1"]] == pytest.approx(theirs)


def test_seen_and_unseen_recall():
    scores = sn.evaluate(
        SENTENCES[:2], [[Entity(0, 0, "LOC")], [Entity(3, 3, "LOC")]], SENTENCES[:1]
    )
    assert scores["seen"] == {"recall": 1, "entities": 1}
    assert scores["unseen"] == {"recall": 0.5, "entities": 2}
    assert sn.ooe_rate(SENTENCES[:2] + SENTENCES[1:2], SENTENCES[:1]) == pytest.approx(2 / 3)


def plain_h(model, words):
    """Eq. 1 for one sentence alone, and each word's first and last subword in it."""
    tokenizer, ends = model.reader.tokenizer, []
    ids = [tokenizer.cls_token_id]
    for word in words:
        pieces = tokenizer.encode(word, add_special_tokens=False)
        ends.append((len(ids), len(ids) + len(pieces) - 1))
        ids += pieces
    row = torch.tensor([[*ids, tokenizer.sep_token_id]], device=model.encoder.device)
    return model.encoder(row).last_hidden_state[0], ends


@pytest.mark.parametrize("kind", [sn.SpanModel, sn.FastSpanModel])
@pytest.mark.parametrize("method", ["context", "spanner"])
def test_classifier_is_the_literal_eq_6(untrained, method, kind):
    settings = replace(untrained.reader.settings, method=method, max_width=4)
    reader = sn.Reader(untrained.reader.tokenizer, untrained.reader.labels, settings)
    model, expected = kind(untrained.encoder, reader).to(settings.device).eval(), []
    sentences = [text.split() for text in [*TEXTS, "Milan is wonderful"]]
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


def test_eq_7_is_a_plain_loop_and_its_gradient_reaches_the_encoder(untrained):
    model = with_settings(untrained, contrast_entities=0, contrast_templates=0, temperature=0.5)
    sentences, templates, expected = SENTENCES[:4], sn.TEMPLATES[:3], 0
    for sentence in sentences:
        c = plain_h(model, sentence.words)[0].mean(0)
        for entity in sentence.entities:
            terms = {}
            for label in model.reader.labels:
                filled = [sn.fill(t, sentence.mention(entity), label, Config()) for t in templates]
                pooled = sum(plain_h(model, words)[0].mean(0) for words in filled) / 3
                terms[label] = torch.exp(c @ pooled / c.norm() / pooled.norm() / 0.5)
            expected = expected - torch.log(terms[entity.label] / sum(terms.values()))
    _, l2 = sn.losses(model, sentences, templates, random.Random(0))
    assert l2.item() == pytest.approx(expected.item(), rel=1e-5)
    weight = model.encoder.encoder.layer[0].output.dense.weight
    ours, plain = (torch.autograd.grad(x, weight)[0] for x in (l2, expected))
    assert plain.abs().max() > 1e-3
    torch.testing.assert_close(ours, plain, atol=2e-4, rtol=1e-2)


def test_drawing_entities_is_unbiased(untrained):
    def l2(budget, seed):
        model = with_settings(untrained, contrast_entities=budget)
        return sn.losses(model, SENTENCES[:2], sn.TEMPLATES[:1], random.Random(seed))[1].item()

    outcomes = {l2(1, seed) for seed in range(12)}
    assert len(outcomes) == 3 and sum(outcomes) / 3 == pytest.approx(l2(0, 0), rel=1e-5)


@pytest.mark.parametrize("false_labels, rows", [(3, 8), (0, 402)])
def test_the_statements_of_a_step_do_not_grow_with_the_types(untrained, false_labels, rows):
    reader = with_settings(untrained, contrast_labels=false_labels).reader
    reader.labels = ["O", "LOC", *(f"t{i}" for i in range(199))]
    made = sn.statements(["Lima"], "LOC", sn.TEMPLATES[:2], reader, random.Random(0))
    assert len(made) == rows and made[0] == reader.row(["Lima", "is", "a", "location", "entity."])


def test_a_step_follows_eq_8_with_clipping_and_a_schedule(untrained, monkeypatch):
    model, seen = with_settings(untrained, contrast_weight=0.3, batch_size=2), []
    bias = model.output.bias
    sizes = iter([1] + [100] * 19)

    def losses(*_):
        size = next(sizes)
        return size * bias[0], size * bias[1]

    monkeypatch.setattr(sn, "losses", losses)
    optimizer, schedule = sn.make_optimizer(model, steps=20)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append((bias.grad.clone(), [g["lr"] for g in optimizer.param_groups]))
    )
    sn.train_epoch(model, [SENTENCES[:2]] * 20, optimizer, schedule, random.Random(0))
    assert seen[0][0].tolist() == pytest.approx([0.5, 0.15, 0, 0])
    assert seen[1][0].norm().item() == pytest.approx(1, abs=1e-4)
    for step, share in (0, 0.5), (1, 1), (11, 0.5), (19, 1 / 18):
        assert seen[step][1] == pytest.approx([3e-3 * share, 1e-2 * share])


@pytest.mark.parametrize("size, lr", [(768, 5e-5), (1024, 2e-5)])
def test_a_large_encoder_gets_a_lower_rate(untrained, size, lr):
    untrained.encoder.config.hidden_size = size
    assert sn.make_optimizer(with_settings(untrained, lr=None), 10)[1].base_lrs[0] == lr


def test_mentions_and_type_names_go_into_templates_as_text(tmp_path):
    (tmp_path / "t").write_text("[SPAN]: [TYPE]\t[SPAN]: no\n")
    [template] = sn.read_templates(Config(templates=tmp_path / "t"))
    config, mention = Config(type_names="GPE=nation state"), ["{0}", "%s", "[TYPE]"]
    assert sn.fill(template, mention, "GPE", config) == [*mention, ":", "nation", "state"]
    assert sn.fill(template, ["x"], "creative-work", config) == ["x", ":", "creative", "work"]


def test_decoding_keeps_what_no_surer_kept_span_overlaps():
    rng = random.Random(0)
    for _ in range(200):
        spans = rng.sample(sn.candidate_spans(9, 4).tolist(), rng.randint(0, 12))
        candidates = [Entity(*span, "X", rng.random()) for span in spans]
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
        epoch = sum(sn.epoch_batches(sentences, Config(empty_share=share), random.Random(0)), [])
        assert len(epoch) == size and sn.mentions_of(epoch) >= {("Ada", "Quill"), ("Bo",)}


def test_only_names_that_recur_are_disguised():
    sentences = [SENTENCES[0]] * 400 + [SENTENCES[5]]
    for seed in range(10):
        *copies, rare = sn.disguise(sentences, random.Random(seed), lowered=0)
        assert rare == SENTENCES[5]
        assert all(s.words[1:] == ["is", "cold", "."] and s.entities for s in copies)
        assert 0.4 < sum(s.words[0] != "Tromsø" for s in copies) / 400 < 0.62
    assert SENTENCES[0].words[0] == "Tromsø"


@pytest.mark.parametrize("disguise", [True, False])
def test_disguises_are_seeded_and_can_be_turned_off(disguise):
    one, same = (
        sn.epoch_batches(SENTENCES * 20, Config(disguise=disguise), random.Random(0)) for _ in "12"
    )
    assert one == same and (("tromsø",) in sn.mentions_of(sum(one, []))) == disguise


def test_a_corpus_of_descriptions_is_not_disguised():
    terms = [Sentence(["human", "T", "cells"], [Entity(0, 2, "cell")])] * 30 + SENTENCES[:1] * 20
    epoch = sum(sn.epoch_batches(terms, Config(), random.Random(0)), [])
    assert sn.mentions_of(epoch) == {("human", "T", "cells"), ("Tromsø",)}


@pytest.mark.parametrize("name", ["上 海", "नई दिल्ली", "IL-2", "aaa", "X", "Омск 7"])
def test_disguises_suit_any_script(name):
    words = name.split()
    sentences = [sn.Record([*words, sn.Joined("Z")], [Entity(0, len(words) - 1, "X")])] * 30
    typos = sn.disguise(sentences, random.Random(0), 1, 0, 0, spare_rare=False)
    invented = sn.disguise(sentences, random.Random(0), 0, 1, 1, spare_rare=False)
    assert all(s.words[:-1] != words for s in typos)
    for sentence in typos + invented:
        assert all(sentence.words) and set("".join(sentence.words).lower()) <= set(
            name.lower() + "z"
        )
        assert type(sentence.words[-1]) is sn.Joined


def test_the_inside_of_a_word_tagged_o_teaches_nothing(untrained):
    sentence = sn.split_sentence(Sentence(["@ada", "IL-2"], [Entity(1, 1, "ORG")]), Config())
    batch = untrained.reader.batch([sentence.words])
    labels = untrained.reader.gold_labels([sentence], batch).tolist()
    spans = [0, 1], [1, 1], [2, 2], [4, 4], [2, 4]  # @ada, ada, IL, 2, IL-2
    assert [labels[batch.places().index([0, *span])] for span in spans] == [0, -100, 0, 0, 2]


# Encoders, and fast paths against plain ones


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_encoder_matches_transformers_and_trains(config, tmp_path, family, device):
    encoder = make_encoder(tmp_path / "encoder", family)
    config = replace(config, encoder=encoder, device=device, precision="bf16", out=tmp_path / "m")
    folder = sn.train(replace(config, lr=0))["model"]
    plain = transformers.AutoModel.from_pretrained(encoder).to(device)
    int8 = [("int8", 0.03)] if device == "cpu" and sn.cpu_has("avx2") else []
    for precision, error in [("fp32", 1e-5), ("bf16", 0.02), *int8]:
        tagger = Tagger.load(folder, device, precision)
        rows = [tagger.model.reader.row(s.words) for s in SENTENCES]
        with torch.no_grad():
            expected = torch.cat([plain(torch.tensor([r], device=device))[0][0] for r in rows])
            assert (tagger.model.encode(rows)[0] - expected).norm() < error * expected.norm()
        assert tagger.predict("Tromsø", 0)[0]["entities"]


def test_positions_start_after_the_padding_id(config, tmp_path):
    layout = Path(make_encoder(tmp_path, "roberta"), "config.json")
    layout.write_text(json.dumps(json.loads(layout.read_text()) | {"pad_token_id": 4}))
    model = sn.new_model(replace(config, encoder=tmp_path), SENTENCES)
    row = [7] * model.reader.settings.window
    torch.testing.assert_close(model.encode([row])[0], model.encoder(torch.tensor([row]))[0][0])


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
    assert reader.row(sn.split_text("the IL-2 van上海")) == running.encode("the IL-2 van上海")
    spaced = sn.new_model(replace(config, encoder=deberta_v3, natural_spacing=False), SENTENCES)
    assert spaced.reader.row(sn.split_text("IL-2上海")) == running.encode("IL - 2 上 海")


def test_a_missing_tokenizer_package_is_named(config, deberta_v3):
    hide = "import sys, splusner; sys.modules['sentencepiece'] = None; splusner.main(sys.argv[1:])"
    command = [sys.executable, "-c", hide, "train", *flags(replace(config, encoder=deberta_v3))]
    done = subprocess.run(command, cwd=deberta_v3, capture_output=True, text=True)
    assert "pip install sentencepiece protobuf" in done.stderr


def test_a_cased_encoder_with_no_tokenizer_settings_keeps_its_case(config, tmp_path):
    encoder = Path(shutil.copytree(config.encoder, tmp_path / "encoder"))
    vocabulary = transformers.AutoTokenizer.from_pretrained(encoder).get_vocab()
    (encoder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)), "utf-8")
    for path in encoder.glob("tokenizer*"):
        path.unlink()
    folder = sn.train(replace(config, encoder=encoder, out=tmp_path / "m"))["model"]
    assert Tagger.load(folder).model.reader.subwords("Lima") == [vocabulary["Lima"]]


@pytest.mark.parametrize("fault", ["decoder", "fast tokenizer"])
def test_an_encoder_that_we_cannot_use_is_refused_before_training(cli, config, fault):
    encoder = Path(shutil.copytree(config.encoder, "encoder"))
    if fault == "decoder":
        transformers.BartConfig().save_pretrained(encoder)
    else:
        (encoder / "tokenizer.json").unlink()
        (encoder / "tokenizer_config.json").write_text('{"tokenizer_class": "CanineTokenizer"}')
    assert fault in cli("train", *flags(config), "--encoder", encoder, status=1).err
    assert not Path("runs").exists()


def test_a_link_costs_two_subwords(untrained):
    link = "https://example.org/a/long/way/down"
    assert len(untrained.reader.subwords(link)) == 2 < len(untrained.reader.subwords(link[8:]))


@needs_x86
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("rows", [40, 400])
def test_int8_keeps_small_features_beside_a_huge_one(gelu, rows):
    torch.manual_seed(0)
    linears, x = [torch.nn.Linear(64, 16) for _ in range(2)], torch.randn(2, rows, 64)
    x[..., 5] += 60
    with torch.no_grad():
        for linear in linears:
            linear.weight[:, 5] /= 60
        expected = torch.cat([linear(x[1]) for linear in linears], dim=1)
        y = sn.Int8Linear(linears, x[0], sn.int8_bits(CPU), gelu)(x[1])
    expected = torch.nn.functional.gelu(expected) if gelu else expected
    assert (y - expected).norm() < 0.03 * expected.norm()


@needs_x86
@pytest.mark.parametrize("harm", [False, True])
def test_int8_is_allowed_only_if_it_keeps_dev_f1(config, trained, tmp_path, monkeypatch, harm):
    folder = shutil.copytree(trained["model"], tmp_path / "m")
    if harm:
        monkeypatch.setattr(sn.FastSpanModel, "to_int8", lambda m, _: m.output.weight.data.zero_())
    sn.final_scores(folder, {"train": [], "dev": SENTENCES * 20}, config)
    assert Tagger.load(folder).int8_bits == (0 if harm else sn.int8_bits(CPU))
    assert (type(Tagger.load(folder, "cpu").model.packed[0].up) is sn.Int8Linear) != harm
    assert Tagger.load(trained["model"]).int8_bits == 0  # its 8 dev entities could show nothing


@needs_x86
def test_int8_needs_only_one_of_its_two_libraries(trained, monkeypatch):
    both = Tagger.load(trained["model"], "cpu", "int8").predict(TEXTS[0])[0]["entities"][0]
    monkeypatch.delattr(torch, "_make_per_channel_quantized_tensor", raising=False)
    one = Tagger.load(trained["model"], "cpu", "int8").predict(TEXTS[0])[0]["entities"][0]
    assert one == both | {"score": pytest.approx(both["score"], abs=1e-4)}


def test_prediction_survives_a_torch_without_the_int8_calls(trained, tagger, tmp_path, monkeypatch):
    replace(tagger, int8_bits=7).save(tmp_path)
    monkeypatch.setattr(torch.ops, "onednn", object(), raising=False)
    assert Tagger.load(tmp_path, "cpu").predict(TEXTS[0])[0]["entities"][0]["text"] == "Tromsø"
    with pytest.raises(InputError, match="int8"):
        Tagger.load(tmp_path, "cpu", "int8")


def test_each_process_takes_its_own_gpu_and_auto_takes_apples(monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda _, device: types.SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [sn.choose_device(name) for name in ("auto", "cuda", "cuda:1")] == [
        "mps",
        "cuda:3",
        "cuda:1",
    ]


def test_only_the_command_line_gives_cores_their_own_batches(trained):
    tagger, texts, threads = Tagger.load(trained["model"], "cpu", "fp32"), TEXTS * 100, set()
    tagger.model.output.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    torch.set_num_threads(2)
    try:
        alone = tagger.find([text.split() for text in texts])
        assert threads == {threading.main_thread()}
        tagger.map_batches = sn.map_on_cores
        shared = tagger.find([text.split() for text in texts])
        assert len(threads) == 3 and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert sn.f1_score(alone, shared)["f1"] == 1


def test_the_library_leaves_the_process_as_it_was(config, tmp_path):
    transformers.logging.set_verbosity_warning()
    state = torch.get_rng_state()
    folder = sn.train(replace(config, out=tmp_path))["model"]
    assert torch.get_rng_state().equal(state)
    Tagger.load(folder).predict(TEXTS)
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


@pytest.mark.parametrize(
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
            [s for s in spans if "".join(words[s.first : s.last + 1]) == text[start:end]]
            for words, spans in zip(sentences, likely_spans(model, sentences, 0), strict=True)
        ]
        return names

    likely_spans = sn.likely_spans
    monkeypatch.setattr(sn, "likely_spans", only_that_name)
    assert [(e["start"], e["end"]) for e in tagger.predict(text)[0]["entities"]] == [(start, end)]


@pytest.mark.parametrize("text", ["नई दिल्ली में", "Zoe\u0308 می\u200cروم", "Ada Quill flew"])
def test_words_are_not_cut_at_marks(text):
    assert sn.split_text("\ufeff" + text) == text.split()


def test_raw_text_and_a_corpus_give_the_model_the_same_words():
    given = ["Acme", "'s", "IL-2", "(", "@ada", ")", "isn't", "in", "上海", ",", "#snow", ":)", "."]
    raw = sn.split_text("Acme's IL-2 (@ada) isn't in 上海, #snow :).")
    for tokens in given, raw:
        assert [(w, type(w)) for w in sn.split_tokens(tokens, Config())[0]] == [
            (w, type(w)) for w in raw
        ]


def test_special_and_invisible_words_are_plain_words(tagger):
    reader = tagger.model.reader
    assert reader.tokenizer.sep_token_id not in reader.subwords("[SEP]")
    assert len(reader.subwords("\u200b")) == 1


@pytest.mark.parametrize(
    "text, wanted, unwanted",
    [
        ("Hi Tom\n\nMaria called.", ["Tom", "Maria"], ["Tom\n\nMaria"]),
        (
            "Guests:\r\nAda\r\nMarit\r\nTom",
            ["Ada", "Marit", "Tom"],
            ["Ada\r\nMarit", "Marit\r\nTom"],
        ),
        ("Alice\tBoston", ["Alice", "Boston"], ["Alice\tBoston"]),
        ("| Alice | Boston |   Ada   Lima", ["Alice", "Ada"], ["Alice | Boston", "Ada   Lima"]),
        ("Please ask Kwame. Maria is away.", ["Kwame", "Maria"], ["Kwame. Maria", "Kwame."]),
        ("to St. Louis with J. K. Rowling", ["St. Louis", "J. K. Rowling"], []),
        ("in New York. Moreau said", ["New York", "Moreau"], [". Moreau"]),
        ("as the U.S. budget shrinks", ["U.S."], ["U.S"]),
        ('<a href="https://x.org/a">Ada Quill</a>', ["Ada Quill", "https://x.org/a"], ["Quill<"]),
        ("See (https://x.org/a),Ada Quill", ["Ada Quill"], []),
        ("17,https://x.org/a,Vorlenz,Ada Quill", ["Vorlenz", "Ada Quill"], ["Vorlenz,Ada"]),
        (
            "J. R. R. Tolkien met Jean-Luc Saint-Pierre",
            ["J. R. R. Tolkien", "Jean-Luc Saint-Pierre"],
            [],
        ),
        ("to Stratford-upon-Avon", ["Stratford-upon-Avon"], []),
    ],
)
def test_candidates_keep_to_what_a_person_sees(text, wanted, unwanted):
    found = found_in(Tagger.load(DATA / "format-1"), text)  # a released model, of width 4
    assert found >= set(wanted) and found.isdisjoint(unwanted)


def test_the_default_width_fits_the_data_and_ordinary_long_names(untrained, config):
    assert "Bank of New York Mellon" in found_in(
        Tagger(untrained, []), "at Bank of New York Mellon"
    )
    long = Sentence(["la"] * 9, [Entity(0, 8, "X")])
    assert sn.new_model(config, [long]).reader.settings.max_width == 9


@pytest.mark.parametrize("margin", [40, 72, 100])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\n\t"])
def test_a_wrapped_paragraph_is_read_whole(tagger, margin, ending):
    paragraph = "we met Marta Olvic today and Bo likes Cape Town. " * 9
    wrapped = ending.join(textwrap.wrap(paragraph, margin))
    one, other = (
        [(e["text"].split(), e["score"]) for e in r["entities"]]
        for r in tagger.predict([paragraph, wrapped], 0)
    )
    assert [words for words, _ in one] == [words for words, _ in other]
    assert len(list(sn.passages(wrapped))) == 1


def test_lines_that_are_not_wrapped_are_read_alone(tagger):
    lines = [
        *TEXTS,
        "- we met Bo today and it is late in Lima",
        "- we met Bo today and it is late in Lima",
    ]
    for gap in "\n", "\n \n", "\t":
        [whole] = tagger.predict(gap.join(lines))
        alone = [e["score"] for result in tagger.predict(lines) for e in result["entities"]]
        assert [e["score"] for e in whole["entities"]] == pytest.approx(alone, abs=1e-5)


def test_passages_lose_no_word():
    rng = random.Random(0)
    parts = [
        "Ada ",
        "a long run of words ",
        "\n",
        "\r\n",
        "\r",
        "\t",
        " ",
        "\u2028",
        "- ",
        "上",
        "\x1c",
    ]
    for _ in range(300):
        text = "".join(rng.choices(parts, k=rng.randint(0, 30)))
        assert [w for a, b in sn.passages(text) for w in text[a:b].split()] == text.split()


def test_every_span_of_a_long_text_is_judged_once(tagger):
    rng = random.Random(0)
    for n in 1, 61, 62, 63, 200, 333:
        words = rng.choices(["la", "Tromsø", "Milan", ".", "!"], k=n)
        [spans] = tagger.word_spans([words], threshold=0)
        assert sorted([s.first, s.last] for s in spans) == tagger.model.reader.spans(words).tolist()


def test_overlap_is_bounded_in_subwords(untrained):
    reader = with_settings(untrained, max_width=32, window=128).reader
    assert len(reader.subwords("aeia")) == 4
    assert sum(stop - start for start, stop in reader.windows(["aeia"] * 1000)) <= 1500


def test_a_long_training_sentence_keeps_every_entity(untrained):
    long = Sentence(
        [f"w{i}" for i in range(300)], [Entity(i, i + 2, "X") for i in range(0, 297, 3)]
    )
    examples = sn.training_examples([long], untrained.reader)
    assert len(examples) > 4 and sn.mentions_of(examples) == sn.mentions_of([long])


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
    result = sn.train(replace(config, data=name_corpus(tmp_path), epochs=4, out=tmp_path / "m"))
    assert result["test"]["seen"]["entities"] == 0 and result["test"]["unseen"]["recall"] > 0.9


@pytest.mark.parametrize("dev_entities, kept", [(100, 2), (99, 3)])
def test_dev_picks_the_checkpoint_only_if_it_is_large(
    config, tmp_path, monkeypatch, dev_entities, kept
):
    write(tmp_path / "train.conll", SENTENCES)
    write(tmp_path / "dev.conll", SENTENCES[:1] * dev_entities)
    right, epochs = iter([10, 50, 20]), []

    def find(self, sentences):
        epochs.append(self.model.output.bias.tolist())
        n = next(right, 0)
        return [SENTENCES[0].entities if i < n else [] for i in range(len(sentences))]

    monkeypatch.setattr(Tagger, "find", find)
    folder = sn.train(replace(config, data=tmp_path, epochs=3, out=tmp_path / "m"))["model"]
    assert epochs[:3].index(weights_of(folder)["output.bias"].tolist()) == kept - 1


@pytest.mark.parametrize("freeze", [True, False])
def test_embeddings_are_frozen_or_trained(config, tmp_path, freeze):
    folder = sn.train(replace(config, freeze_embeddings=freeze, out=tmp_path))["model"]
    before = load_file(Path(config.encoder, "model.safetensors"))[
        "embeddings.word_embeddings.weight"
    ]
    assert weights_of(folder)["encoder.embeddings.word_embeddings.weight"].equal(before) == freeze


def test_training_starts_from_a_saved_model(config, trained, tagger, capsys):
    data = [SENTENCES[0], SENTENCES[2], Sentence(["van"], [Entity(0, 0, "CAR")])]
    model = sn.new_model(
        Config(encoder=trained["model"], device=trained["device"], precision="fp32"), data
    )
    assert model.reader.labels == ["O", "CAR", "LOC", "PER"] and "no ORG" in capsys.readouterr().err
    batch = tagger.model.reader.batch([SENTENCES[1].words])
    new, old = (m.classify(*m.encode(batch.rows), batch) for m in (model, tagger.model))
    torch.testing.assert_close(new[:, [0, 2, 3]], old[:, [0, 1, 3]])
    released = sn.new_model(Config(encoder=DATA / "format-1"), data).reader.settings
    assert (released.link_subwords, released.max_width) == (16, 6)
    with pytest.raises(InputError, match="--hidden-size is 32, and cannot change"):
        sn.new_model(Config(encoder=trained["model"], hidden_size=9), data)


def test_entities_that_are_too_long_are_counted(untrained, capsys):
    reader = with_settings(untrained, max_width=1).reader
    sn.training_examples(SENTENCES, reader)
    assert "2 of 8 training entities are too long" in capsys.readouterr().err
    for words in ["Ada", "Quill"], ["aeia" * 4, "-"] * 4:
        with pytest.raises(InputError, match="1 of 1 training entities"):
            sn.training_examples([Sentence(words, [Entity(0, len(words) - 1, "PER")])], reader)
        reader = with_settings(untrained, max_width=8).reader


def test_a_lone_rank_variable_is_not_torchrun(config, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.delattr(torch.distributed, "init_process_group")  # some builds lack it
    assert Tagger.load(sn.train(replace(config, out=tmp_path))["model"]).labels


@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("int8", marks=needs_x86)])
def test_a_saved_model_is_exact_and_gives_the_same_output_anywhere(trained, tmp_path, precision):
    tagger = Tagger.load(trained["model"], "cpu", precision)
    with_settings(tagger.model, encoder="gone")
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
    write(tmp_path / "train.conll", SENTENCES)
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
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_damaged_model_is_refused(trained, tmp_path, damaged, damage):
    folder = shutil.copytree(trained["model"], tmp_path / "copy")
    damage(next(folder.glob(damaged)))
    with pytest.raises(InputError, match="copy"):
        Tagger.load(folder)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_released_model_predicts_what_it_did(tmp_path, name):
    Tagger.load(DATA / name).save(tmp_path)
    for folder in DATA / name, tmp_path:
        tagger = Tagger.load(folder, "cpu", "fp32")
        for line in (DATA / name / "predictions.jsonl").read_text("utf-8").splitlines():
            saved = json.loads(line)
            near = [e | {"score": pytest.approx(e["score"], abs=1e-4)} for e in saved["entities"]]
            assert tagger.predict(saved["text"], saved["threshold"])[0]["entities"] == near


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
    (tmp_path / sn.MANIFEST).write_text('{"format": 3}')
    with pytest.raises(InputError, match="needs a newer splusner"):
        Tagger.load(tmp_path)


@pytest.mark.parametrize("family", ["bert", "longformer"])
def test_two_processes_train_as_one(config, tmp_path, family):
    """A step has two sentences, so a process may have no entity."""
    data = tmp_path / "data"
    data.mkdir()
    write(data / "train.conll", [SENTENCES[0]] * 6 + [SENTENCES[3]] * 2)
    write(data / "dev.conll", SENTENCES[:1])
    encoder = Path(make_encoder(tmp_path / "encoder", family))
    layout = json.loads((encoder / "config.json").read_text())
    layout |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    (encoder / "config.json").write_text(json.dumps(layout))
    config = replace(config, data=data, encoder=encoder, batch_size=2, dropout=0)
    config = replace(config, contrast_templates=0, contrast_entities=0)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch += ["--", sn.__file__, "train", *flags(config), "--dropout=0", "--contrast-templates=0"]
    done = subprocess.run(
        [*launch, "--contrast-entities=0", "--json"],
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
    batches, _ = sn.our_batches(SENTENCES[:3], with_settings(untrained, batch_size=2).reader, 0)
    assert [len(batch) for batch in batches] == [1, 1]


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
    data = write(Path("small.conll"), SENTENCES)
    cli("train", *flags(config), "--data", data, "--preset", "paper", "--out", "m")
    saved = Tagger.load("m").config
    assert (saved.temperature, saved.epochs, saved.threshold, saved.disguise) == (1, 1, None, False)


@pytest.mark.parametrize(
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
        (SENTENCES[:-1], "has 7 sentences"),
        (SENTENCES[::-1], "line 1: 'we'"),
    ):
        assert message in cli(*data, "--predictions", write(Path("q"), sentences), status=1).err


def test_predict_marks_text_and_streams_files(cli, trained):
    model = ["--model", trained["model"]]
    assert cli("predict", *model, "Tromsø is cold.").out.startswith("[Tromsø](LOC ")
    assert cli("predict", *model, "\x1b[2J\x9b", "--threshold=1").out == "\\u001b[2J\\u009b\n"
    Path("in").write_bytes("\ufeffTromsø\r\n\r\na\u2028\x9b".encode())
    lines = cli("predict", *model, "--file", "in", "--json").out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["Tromsø", "", "a\u2028\x9b"]
    assert next(sn.chunks(iter(lambda: "endless", None), 3)) == ["endless"] * 3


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
    Path("tagged").write_text(
        cli("predict", "--model", trained["model"], "--json", *TEXTS).out, "utf-8"
    )
    assert sn.mentions_of(sn.read_sentences(Path("tagged"), config)) == sn.mentions_of(SENTENCES)
    cli(
        "train",
        *flags(config),
        "--data",
        "tagged",
        "--encoder",
        trained["model"],
        "--lr=0",
        "--out=m",
    )
    assert json.loads(cli("evaluate", "--data=tagged", "--model=m", "--json").out)["f1"] > 0.8


def test_errors_are_sorted_into_kinds(cli):
    words = ["a", "b", "c", "d", "e", "f", "g", "h"]
    gold = [Entity(0, 0, "X"), Entity(1, 1, "X"), Entity(2, 3, "X"), Entity(5, 5, "X")]
    guess = [Entity(0, 0, "X"), Entity(1, 1, "Y"), Entity(3, 4, "X"), Entity(7, 7, "X")]
    files = [write(Path(n), [Sentence(words, e)]) for n, e in (("gold", gold), ("guess", guess))]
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
    assert (done.returncode, done.stderr) == (0, b"")


def test_explain_agrees_with_predict(cli, trained, tagger):
    out = cli(
        "explain", TEXTS[1], "--model", trained["model"], "--threshold=0", "--precision=fp32"
    ).out
    kept = {line.removeprefix("  keep ") for line in out.splitlines() if line.startswith("  keep")}
    assert kept == {e["text"] for e in tagger.predict(TEXTS[1], 0)[0]["entities"]}
    assert "  drop " in out and "Ada Quill is a location entity" in out


def test_explain_shows_what_c_does(tagger):
    table = list(sn.explain(tagger, "la Bo van Town", None))[2]
    assert any(row.split()[-1] != row.split()[-2] for row in table.splitlines()[1:])


def test_stats(cli, config):
    stats = json.loads(cli("stats", "--data", config.data, "--json").out)["test"]
    types = {"LOC": 4, "ORG": 1, "PER": 3}
    assert stats == dict(sentences=8, words=31, entities=8, mentions=6, ooe_rate=0, types=types)


@pytest.mark.parametrize("rate", [0.3, 0.9])
def test_split_reaches_the_rate_and_keeps_every_sentence(cli, rate):
    rng = random.Random(0)
    sentences = [
        Sentence([f"n{rng.randrange(700)}", str(i)], [Entity(0, 0, "X")]) for i in range(600)
    ]
    cli("split", "--data", write(Path("all"), sentences), "--ooe-rate", rate, "--out", "new")
    corpus = sn.read_corpus(Config(data="new"))
    assert [len(split) for split in corpus.values()] == [480, 60, 60]
    assert sn.ooe_rate(corpus["test"], corpus["train"]) == pytest.approx(rate, abs=0.02)
    assert sorted(s.words for part in corpus.values() for s in part) == sorted(
        s.words for s in sentences
    )


def test_split_says_how_near_it_came(cli):
    data = write(Path("all"), [Sentence([f"n{i}"], [Entity(0, 0, "X")]) for i in range(20)])
    assert (
        "the nearest was 1.00"
        in cli("split", "--data", data, "--ooe-rate=.5", "--out=o", status=1).err
    )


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
    assert [c[:6] + c[8:] for c in ours] == [c[:6] + c[8:] for c in given]
    rows = [line.split()[-3:] for line in err.splitlines()[1:]]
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
    assert rows[2][sn.DEPS] == "_" and "\r" not in out
    assert err.splitlines()[1].split()[-2:] == ["100.00", "100.00"]  # obl:tmod counts as obl


def test_windows_gets_the_parsers_command_as_it_was_typed(monkeypatch):
    commands = []
    monkeypatch.setattr(sn.sys, "platform", "win32")
    monkeypatch.setattr(sn.subprocess, "run", lambda command, **_: commands.append(command))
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


@pytest.mark.parametrize(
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
