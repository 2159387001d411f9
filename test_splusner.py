"""Offline tests on tiny random encoders, on the CPU and on CUDA where there is one."""

import hashlib
import http.server
import json
import math
import os
import platform
import random
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from seqeval import metrics

import splusner as sn
from splusner import Config, Entity, InputError, Sentence, Tagger

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
needs_x86 = pytest.mark.skipif(not ON_X86, reason="int8 needs an x86 CPU")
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
    return sn.train(replace(config, out=out, epochs=12, **settings)) | {"device": request.param}


@pytest.fixture(scope="session")
def tagger(trained):
    return Tagger.load(trained["model"], trained["device"], "fp32")


@pytest.fixture(params=DEVICES)
def untrained(request, config):
    tagger, _ = sn.new_tagger(replace(config, device=request.param), SENTENCES)
    tagger.model.eval()
    return tagger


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


def batch_of(tagger, sentences=SENTENCES):
    subwords = sn.to_subwords(tagger.tokenizer, [s.words for s in sentences])
    return sn.make_batch(tagger.tokenizer, subwords, tagger.config.max_width)


def weights_of(folder):
    return load_file(Path(folder, json.loads(Path(folder, sn.MANIFEST).read_text())["weights"]))


# Reading annotated files

TWO = [(["Tromsø", "is"], [(0, 0, "LOC")]), (["Ada", "Quill"], [(0, 1, "PER")])]
ADJACENT = [(["Ada", "Quill", "Bo"], [(0, 1, "PER"), (2, 2, "PER")])]


def read(tmp_path, content, encoding="utf-8"):
    path = tmp_path / "in.conll"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(s.words, [e[:3] for e in s.entities]) for s in sn.read_conll(path, encoding)]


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
        ("Tromsø LOC\nis O\n\nAda PER\nQuill PER", TWO),
        ("Ada I-PER\nQuill I-PER\nBo B-PER", ADJACENT),
        ("Ada B-PER\nQuill E-PER\nBo S-PER", ADJACENT),
        ("Ada B-PER\nQuill L-PER\nBo U-PER", ADJACENT),
        ("Ada B\nQuill I\nis O", [(["Ada", "Quill", "is"], [(0, 1, "ENTITY")])]),
        ("fit O\nM8 B-part-no", [(["fit", "M8"], [(1, 1, "part-no")])]),
        ("#Tromsø\tB-LOC\n#\tO\n\n# O", [(["#Tromsø", "#"], [(0, 0, "LOC")]), (["#"], [])]),
        ("to\tO\nCape Town\tB-LOC", [(["to", "Cape Town"], [(1, 1, "LOC")])]),
        ("\u200b\tO\n\tO\n O\n\xa0 O\n\u2028 O", [(["\u200b", "", "", "\xa0", "\u2028"], [])]),
        ("1 B-NUM\n2 O", [(["1", "2"], [(0, 0, "NUM")])]),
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
        ("Ada B-PER\nQuill PER", "line 2: cannot read the tag 'PER'"),
        ("word tag\nAda B-PER", "line 1: cannot read the tag 'tag'"),
        ("Ada B-\nis O", "line 1: cannot read"),
        ("Ada PER-B\nis O", "line 1: cannot read"),
        ("Ada B-PER\nBo B-per", "line 2: .*ambiguous"),
        ("Ada NNP\nis VBZ", "no column holds tags"),
        ('{"tokens": ["a", "b"], "tags": ["O", "O"]}', "line 1: this is JSON"),
        ("Tromsø B-LOC".encode("latin-1"), "in.conll is not UTF-8.*--encoding"),
        ("\n\n", "in.conll holds no sentence"),
    ],
)
def test_malformed_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_other_encodings(tmp_path, encoding):
    assert read(tmp_path, "Tromsø B-LOC\nis O".encode(encoding), encoding) == TWO[:1]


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
        sn.read_corpus(tmp_path, "utf-8")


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
            sn.read_corpus(folder, "utf-8")
        server.shutdown()
    assert sorted(p.name for p in folder.iterdir()) == ["sources.json", "train.conll"]
    assert (folder / "train.conll").read_bytes() == content
    with pytest.raises(InputError, match=f"save {base}/cut\\s+as .*dev.conll"):
        sn.read_corpus(folder, "utf-8")


def test_the_sample_corpus_has_only_unseen_test_mentions(cli):
    stats = json.loads(
        cli("stats", "--data", Path(sn.__file__).parent / "data/sample", "--json").out
    )
    assert stats["test"]["ooe_rate"] == 1 and stats["train"]["sentences"] > 200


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


def plain_h(tagger, words):
    """Eq. 1 for one sentence alone, and each word's first and last subword in it."""
    ids, ends = [tagger.tokenizer.cls_token_id], []
    for word in words:
        pieces = tagger.tokenizer.encode(word, add_special_tokens=False)
        ends.append((len(ids), len(ids) + len(pieces) - 1))
        ids += pieces
    return sn.encode(tagger.model.encoder, [[*ids, tagger.tokenizer.sep_token_id]]), ends


@pytest.mark.parametrize("method", ["context", "spanner"])
def test_classifier_is_the_literal_eq_6(untrained, method):
    tagger, _ = sn.new_tagger(replace(untrained.config, method=method), SENTENCES)
    model, expected = tagger.model.eval(), []
    sentences = [*SENTENCES, Sentence(["Milan", "is", "wonderful"], [])]
    for sentence in sentences:
        h, ends = plain_h(tagger, sentence.words)
        for b in range(len(ends)):
            for e in range(b, min(b + 4, len(ends))):
                z = [h[ends[b][0]], h[ends[e][1]], model.length.weight[e - b]]
                z += [h.mean(0)] * (method == "context")
                expected.append(model.output(torch.nn.GELU()(model.hidden(torch.cat(z)))))
    scores, _ = model(batch_of(tagger, sentences))
    torch.testing.assert_close(scores, torch.stack(expected), atol=1e-4, rtol=1e-4)


def test_eq_7_is_a_plain_loop_and_its_gradient_reaches_the_encoder(untrained):
    settings = dict(contrast_entities=0, contrast_templates=0, temperature=0.5, contrast_weight=0.3)
    tagger = replace(
        untrained, config=replace(untrained.config, **settings), templates=sn.TEMPLATES[:3]
    )
    sentences, expected = SENTENCES[:4], 0
    for sentence in sentences:
        c = plain_h(tagger, sentence.words)[0].mean(0)
        for entity in sentence.entities:
            terms = {}
            for label in tagger.labels:
                filled = [
                    sn.fill(t, sentence.mention(entity), label, tagger.config)
                    for t in tagger.templates
                ]
                pooled = sum(plain_h(tagger, words)[0].mean(0) for words in filled) / 3
                terms[label] = torch.exp(c @ pooled / c.norm() / pooled.norm() / 0.5)
            expected = expected - torch.log(terms[entity.label] / sum(terms.values()))
    loss, log = sn.joint_loss(tagger, tagger.model, sentences, random.Random(0))
    assert log[1].item() == pytest.approx(expected.item(), rel=1e-5)
    assert loss.item() == pytest.approx(log[0].item() + 0.3 * expected.item(), rel=1e-5)

    weight = tagger.model.encoder.encoder.layer[0].output.dense.weight
    spans_only = replace(tagger, config=replace(tagger.config, method="context"))
    l1, _ = sn.joint_loss(spans_only, tagger.model, sentences, random.Random(0))
    ours, plain = (torch.autograd.grad(x, weight)[0] for x in ((loss - l1) / 0.3, expected))
    assert plain.abs().max() > 1e-3
    torch.testing.assert_close(ours, plain, atol=2e-4, rtol=1e-2)


def test_drawing_entities_is_unbiased(untrained):
    def l2(budget, seed):
        config = replace(untrained.config, contrast_entities=budget, contrast_templates=0)
        tagger = replace(untrained, config=config, templates=sn.TEMPLATES[:1])
        return sn.joint_loss(tagger, tagger.model, SENTENCES[:2], random.Random(seed))[1][1].item()

    outcomes = {l2(1, seed) for seed in range(12)}
    assert len(outcomes) == 3 and sum(outcomes) / 3 == pytest.approx(l2(0, 0), rel=1e-5)


def test_mentions_and_type_names_go_into_templates_as_text(tmp_path):
    (tmp_path / "t").write_text("[SPAN]: [TYPE]\t[SPAN]: no\n")
    [template] = sn.read_templates(Config(templates=tmp_path / "t"))
    config, mention = Config(type_names="GPE=nation state"), ["{0}", "%s", "[TYPE]"]
    assert sn.fill(template, mention, "GPE", config) == [*mention, " :", " nation", " state"]
    assert sn.fill(template, ["x"], "creative-work", config) == ["x", " :", " creative", " work"]


def test_decoding_keeps_what_no_surer_kept_span_overlaps():
    rng = random.Random(0)
    for _ in range(200):
        spans = rng.sample(sn.candidate_spans([9], 4).tolist(), rng.randint(0, 12))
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
        epoch = sn.epoch_order(sentences, Config(empty_share=share), random.Random(0))
        assert len(epoch) == size and sn.mentions_of(epoch) == sn.mentions_of(sentences)


def test_the_threshold_parts_right_from_wrong():
    found = [[Entity(0, 0, "LOC", 0.31), Entity(2, 2, "LOC", 0.09)]]
    threshold, f1 = sn.tune_threshold(SENTENCES[:1], found)
    assert 0.12 < threshold < 0.28 and f1 == 1


def test_the_inside_of_a_word_tagged_o_teaches_nothing(untrained):
    sentence = sn.split_sentence(Sentence(["@ada", "IL-2"], [Entity(1, 1, "ORG")]), Config())
    spans = torch.tensor([[0, 1], [1, 1], [2, 2], [4, 4], [2, 4]])  # @ada, ada, IL, 2, IL-2
    assert sn.gold_labels([sentence], spans, untrained).tolist() == [0, sn.UNKNOWN, 0, 0, 2]


# Fast paths against plain ones


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_encoder_matches_transformers_and_trains(config, tmp_path, family, device):
    encoder = make_encoder(tmp_path / "encoder", family)
    config = replace(config, encoder=encoder, device=device, precision="auto", out=tmp_path / "m")
    tagger, _ = sn.new_tagger(config, SENTENCES)
    rows, plain = batch_of(tagger).rows, transformers.AutoModel.from_pretrained(encoder).to(device)
    expected = torch.cat([plain(torch.tensor([row], device=device))[0][0] for row in rows])
    int8 = [("int8", 0.02)] if device == "cpu" and ON_X86 else []
    for precision, error in [("fp32", 1e-5), ("bf16", 0.02), *int8]:
        sn.set_precision(tagger, precision)
        tagger.model.eval()
        with torch.no_grad():
            h = sn.encode(tagger.model.encoder, rows)
        assert (h - expected).norm() < error * expected.norm()
    result = sn.train(config)
    assert math.isfinite(result["epochs"][0]["l1"])
    assert Tagger.load(result["model"], device).predict("Tromsø", 0)[0]["entities"]


@needs_x86
@pytest.mark.parametrize("steady", [False, True])
def test_int8_keeps_small_features_beside_a_huge_one(steady):
    torch.manual_seed(0)
    linears, x = [torch.nn.Linear(64, 16) for _ in range(2)], torch.randn(2, 40, 64)
    x[..., 5] += 60
    with torch.no_grad():
        for linear in linears:
            linear.weight[:, 5] /= 60
        expected = torch.cat([linear(x[1]) for linear in linears], dim=1)
        y = sn.Int8Linear(linears, x[0], steady, "gelu" if steady else "none")(x[1])
    expected = torch.nn.functional.gelu(expected) if steady else expected
    assert (y - expected).norm() < 0.03 * expected.norm()


def test_cores_with_their_own_batches_give_the_same_entities(trained):
    tagger, texts = Tagger.load(trained["model"], "cpu", "fp32"), TEXTS * 100
    alone, threads = tagger.predict(texts), set()
    tagger.model.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    torch.set_num_threads(2)
    try:
        assert tagger.predict(texts) == alone and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert threading.main_thread() not in threads


def test_fast_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, x = sn.FastDropout(0.2), torch.ones(999, 201)
    y = dropout(x)
    assert y.unique().tolist() == [0, 1.25] and y.mean().item() == pytest.approx(1, abs=0.005)
    assert dropout.eval()(x).equal(x)


def test_optimizer_is_adamw_and_keeps_updates_too_small_for_bf16(untrained):
    model, config = untrained.model, replace(untrained.config, lr=1e-4)
    optimizer = sn.Optimizer(model, config, steps=10**6)
    optimizer.schedule.lr_lambdas = [lambda _: 1] * 2
    optimizer.adamw.param_groups[0]["lr"] = 1e-4
    sn.set_precision(untrained, "bf16")
    weight = model.encoder.embeddings.LayerNorm.weight  # all ones, where bf16's step is 0.004
    plain = torch.ones(32, requires_grad=True)
    adamw = torch.optim.AdamW([plain], lr=1e-4)
    for _ in range(60):
        weight.grad, plain.grad = torch.full_like(weight, 0.125), torch.full_like(plain, 0.125)
        optimizer.step(), adamw.step()
    assert weight.cpu().equal(plain.bfloat16()) and weight.max() < 1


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_step_never_waits_for_the_host(config):
    tagger, _ = sn.new_tagger(replace(config, device="cuda"), SENTENCES)
    optimizer = sn.Optimizer(tagger.model, tagger.config, steps=10)
    sn.set_precision(tagger, "bf16")
    tagger.model.train()
    before = tagger.model.output.weight.clone()
    try:
        for mode in "default", "error":  # the first step sets things up
            torch.cuda.set_sync_debug_mode(mode)
            sn.joint_loss(tagger, tagger.model, SENTENCES, random.Random(0))[0].backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not tagger.model.output.weight.equal(before)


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
def test_names_can_be_found_at_exact_offsets(tagger, text, start, end):
    words = list(sn.word_pattern().finditer(text))
    [spans] = tagger.candidates([sn.split_text(text)], threshold=0)
    assert [(words[s.first].start(), words[s.last].end()) for s in spans].count((start, end)) == 1


@pytest.mark.parametrize("text", ["नई दिल्ली में", "Zoe\u0308 می\u200cروم"])
def test_words_are_not_cut_at_marks(text):
    assert sn.word_pattern().findall(text) == text.split()


def test_raw_text_and_a_corpus_give_the_model_the_same_words():
    given = ["Acme", "'s", "IL-2", "(", "@ada", ")", "isn't", "in", "上海", ",", "#snow", ":)", "."]
    raw = "Acme's IL-2 (@ada) isn't in 上海, #snow :)."
    assert sn.split_tokens(given, Config())[0] == sn.split_text(raw)


def test_special_and_invisible_words_are_plain_words(tagger):
    [[special, invisible]] = sn.to_subwords(tagger.tokenizer, [["[SEP]", "\u200b"]])
    assert tagger.tokenizer.sep_token_id not in special and len(invisible) == 1


def test_every_span_of_a_long_text_is_judged_once(tagger):
    rng = random.Random(0)
    for n in 1, 61, 62, 63, 200, 333:
        words = rng.choices(["la", "Tromsø", "Milan", ".", "!"], k=n)
        [spans] = tagger.candidates([words], threshold=0)
        assert sorted([s.first, s.last] for s in spans) == sn.candidate_spans([n], 4).tolist()


def test_a_long_training_sentence_keeps_every_entity(config):
    words = [f"w{i}" for i in range(300)]
    long = Sentence(words, [Entity(i, i + 2, "X") for i in range(0, 297, 3)])
    _, examples = sn.new_tagger(config, [long])
    assert len(examples) > 4 and sn.mentions_of(examples) == sn.mentions_of(
        [sn.split_sentence(long, config)]
    )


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


def test_a_saved_model_gives_the_same_output_anywhere(tagger, tmp_path):
    (tmp_path / "a").mkdir()
    elsewhere = replace(tagger, config=replace(tagger.config, encoder="gone"))
    elsewhere.save(tmp_path / "a")
    moved = Tagger.load((tmp_path / "a").rename(tmp_path / "b"), str(tagger.device), "fp32")
    assert moved.predict(TEXTS) == tagger.predict(TEXTS)


@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_run_ends_as_an_unbroken_one(config, tmp_path, monkeypatch, device):
    config = replace(config, epochs=3, precision="bf16", device=device)
    whole = sn.train(replace(config, out=tmp_path / "whole"))
    train_epoch = sn.train_epoch

    def interrupted(run):
        log = train_epoch(run)
        if run.epoch == 1:
            raise KeyboardInterrupt
        return log

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sn, "train_epoch", interrupted)
        sn.train(replace(config, out=tmp_path / "broken"))
    assert Tagger.load(tmp_path / "broken").labels == ["O", "LOC", "ORG", "PER"]
    resumed = sn.train(Config(resume=tmp_path / "broken"))
    assert resumed["epochs"] == whole["epochs"]
    torch.testing.assert_close(
        weights_of(resumed["model"]), weights_of(whole["model"]), atol=0, rtol=0
    )


@pytest.mark.parametrize("edited", ["train.conll", "templates"])
def test_a_run_whose_files_have_changed_is_not_resumed(config, tmp_path, edited):
    write(tmp_path / "train.conll", SENTENCES)
    (tmp_path / "templates").write_text("[SPAN] is [TYPE]\t[SPAN] is not\n")
    files = dict(data=tmp_path, templates=tmp_path / "templates", out=tmp_path / "m")
    with sn.Run(replace(config, **files)):
        (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("is", "was"))
    with pytest.raises(InputError, match="has changed"):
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


@needs_x86
def test_an_int8_model_cannot_be_saved_over_the_exact_one(trained):
    with pytest.raises(InputError, match="int8"):
        Tagger.load(trained["model"], "cpu", "int8").save(trained["model"])


FORMAT_1_SETTINGS = """data encoding out resume test encoder method resplit window max_width
length_size hidden_size dropout templates type_names contrast_weight temperature contrast_entities
contrast_templates epochs batch_size empty_share lr classifier_lr freeze_embeddings tune_threshold
seed device precision"""


def test_a_model_of_the_first_release_opens(trained, tagger, tmp_path):
    folder = shutil.copytree(trained["model"], tmp_path / "copy")
    saved = json.loads((folder / "splusner.json").read_text())
    manifest = {
        k: saved[k] for k in ("weights", "labels", "templates", "threshold", "int8_is_safe")
    }
    manifest |= {
        "format": 1,
        "settings": {k: saved["settings"][k] for k in FORMAT_1_SETTINGS.split()},
    }
    (folder / "splusner.json").write_text(json.dumps(manifest))
    parts = {name.split(".")[0] for name in load_file(folder / manifest["weights"])}
    assert parts == {"encoder", "length", "hidden", "output"}
    assert Tagger.load(folder, trained["device"], "fp32").predict(TEXTS) == tagger.predict(TEXTS)


def test_saving_never_overwrites(tagger, tmp_path):
    (tmp_path / "my-weights-1.safetensors").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        tagger.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / sn.MANIFEST).write_text('{"format": 2}')
    with pytest.raises(InputError, match="needs a newer splusner"):
        Tagger.load(tmp_path)


def test_two_processes_train_as_one(config, tmp_path):
    """A step has two sentences, so a process may have no entity; the last step has only one."""
    data = tmp_path / "data"
    data.mkdir()
    write(data / "train.conll", [SENTENCES[0]] * 5 + [SENTENCES[3]] * 2)
    write(data / "dev.conll", SENTENCES[:1])
    encoder = shutil.copytree(config.encoder, tmp_path / "encoder")
    layout = json.loads((encoder / "config.json").read_text())
    (encoder / "config.json").write_text(json.dumps(layout | {"hidden_dropout_prob": 0}))
    config = replace(
        config, data=data, encoder=encoder, batch_size=2, dropout=0, contrast_templates=0
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch += ["--", sn.__file__, "train", *flags(config), "--dropout=0", "--contrast-templates=0"]
    done = subprocess.run(
        [*launch, "--json"], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Epoch 1") == len(list(tmp_path.glob("runs/*"))) == 1
    alone = sn.train(replace(config, out=tmp_path / "alone"))
    assert json.loads(done.stdout)["epochs"][0] == pytest.approx(alone["epochs"][0], rel=1e-3)


# Commands


def test_train_never_overwrites_and_predict_takes_the_newest(cli, config):
    assert "train --data data/sample" in cli("predict", "hi", status=1).err
    first = cli("train", *flags(config))
    assert "overall" in first.out and "L2" in first.err and "predict --model runs/" in first.err
    second = json.loads(cli("train", *flags(config), "--method=spanner", "--no-test", "--json").out)
    assert "test" not in second and len(list(Path("runs").iterdir())) == 2
    assert second["model"] in cli("predict", "hi").err
    assert "not empty" in cli("train", *flags(config), "--out", second["model"], status=1).err


def test_the_paper_preset_yields_to_flags(cli, config):
    data = write(Path("small.conll"), SENTENCES)
    cli("train", *flags(config), "--data", data, "--preset", "paper", "--out", "m")
    tagger = Tagger.load("m")
    assert (tagger.config.temperature, tagger.config.epochs, tagger.threshold) == (1, 1, None)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--batch-size 0", "--batch-size must be from 1"),
        ("--lr nan", "--lr must be"),
        ("--window 16", "--window must be from 32"),
        ("--lr 1e6 --classifier-lr 1e6 --epochs 3", "not finite"),
        ("--encoder ./absent/encoder", "cannot load the encoder"),
        ("--device abacus", "cannot use --device"),
        ("--out plain.conll/m", "cannot write"),
        ("--data absent", "does not exist"),
        ("--data plain.conll", "holds no entity"),
        ("--type-names GPE=country", "no type GPE"),
        ("--templates plain.conll", "line 1: expected a pair"),
        ("--encoding abacus", "unknown"),
        ("--resume m", "takes no others"),
    ],
)
def test_bad_training_input_gets_one_message(cli, config, arguments, message):
    Path("plain.conll").write_text("a O\n")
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
    assert "drop Quill: it overlaps Ada Quill" in out and "Lima is a location entity" in out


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
    corpus = sn.read_corpus(Path("new"), "utf-8")
    assert [len(split) for split in corpus.values()] == [480, 60, 60]
    assert sn.ooe_rate(corpus["test"], corpus["train"]) == pytest.approx(rate, abs=0.02)
    assert sorted(s.words for part in corpus.values() for s in part) == sorted(
        s.words for s in sentences
    )


def test_split_says_which_rates_it_can_reach(cli):
    data = write(Path("all"), [Sentence([f"n{i}"], [Entity(0, 0, "X")]) for i in range(20)])
    assert "1.00 to 1.00" in cli("split", "--data", data, "--ooe-rate=.5", "--out=o", status=1).err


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


def test_rephrasing_swaps_like_for_like_and_restores_everything(rephrase):
    out, err = rephrase()
    swapped = ["New:new:ADJ", "York:york:PROPN", "Ann:ann:PROPN"]
    assert shown(out)[5:] == [*swapped, "Oslo:oslo:X", "Ada:ada:X", "Quill:quill:X"]
    ours, given = ([line.split("\t") for line in text.split("\n")] for text in (out, UNSEEN))
    assert [c[:6] + c[8:] for c in ours] == [c[:6] + c[8:] for c in given]
    rows = [line.split()[-3:] for line in err.splitlines()[1:]]
    assert rows == [["11", "0.00", "36.36"], ["3", "0.00", "100.00"], ["3", "0.00", "0.00"]]
    assert shown(rephrase("--types", "LOC").out)[6:8] == ["York:york:PROPN", "Bo:bo:PROPN"]


def test_a_longer_name_keeps_its_structure(rephrase):
    names = ["New/ADJ/B-LOC York/PROPN/I-LOC"] * 3 + ["Tay/PROPN/B-LOC Bridge/NOUN/I-LOC"] * 2
    Path("train").write_text(conllu(*names, "Ohio/PROPN/B-LOC River/NOUN/I-LOC"))
    endings = ["River/NOUN", "Valley/NOUN", "Rising/VERB"]
    Path("in").write_text(conllu(*(f"Orn/PROPN/B-LOC {ending}/I-LOC" for ending in endings)))
    forms = [seen.split(":")[0] for seen in shown(rephrase().out)]
    assert forms == ["Ohio", "River", "Tay", "Bridge", "Orn", "Rising"]


@pytest.mark.parametrize("spelling", ["name=", "SpaceAfter=No|ner="])
def test_other_spellings_of_entity_tags(rephrase, spelling):
    Path("in").write_text(UNSEEN.replace("NE=", spelling), encoding="utf-8")
    assert shown(rephrase().out)[0] == "Rome:rome:PROPN"


def test_names_can_come_from_a_model(rephrase, trained):
    Path("in").write_text(conllu("Tromsø/X is/X cold/X ./X").replace("NE=O", "_"), encoding="utf-8")
    assert "give --model" in rephrase(status=1).err
    assert shown(rephrase("--model", trained["model"]).out)[0] == "Rome:rome:PROPN"


@pytest.mark.parametrize(
    "parser, message",
    [
        (PARSER + "sys.exit(3)", "exit status was 3"),
        (PARSER.replace("decode()", "decode().replace('Rome', 'Roma')"), "other tokens"),
        (PARSER.replace("splitlines()", "splitlines()[:6]"), "other tokens in sentence 2"),
        ("print(open(0).read())", "without a head"),
    ],
)
def test_a_failing_parser_gives_no_output(rephrase, parser, message):
    out, err = rephrase(parser=parser, status=1)
    assert out == "" and message in err
