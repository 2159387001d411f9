"""UDPipe as a parser for `rephrase`. It runs under any Python that has ufal.udpipe.

PYTHON .ci/udpipe_peer.py MODEL TREEBANK     trains a model
PYTHON .ci/udpipe_peer.py MODEL              parses standard input
"""

import sys
from pathlib import Path

from ufal import udpipe


def train_udpipe(treebank: Path, model: Path) -> None:
    reader, trees = udpipe.InputFormat.newConlluInputFormat(), udpipe.Sentences()
    reader.setText(treebank.read_text(encoding="utf-8"))
    while reader.nextSentence(tree := udpipe.Sentence()):
        trees.append(tree)
    options = "none", "iterations=3;use_lemma=0;provide_lemma=0", "iterations=3"  # no tokenizer
    error = udpipe.ProcessingError()
    trained = udpipe.Trainer.train("morphodita_parsito", trees, udpipe.Sentences(), *options, error)
    if error.occurred():
        sys.exit(error.message)
    model.write_bytes(trained)


def parse(path: Path) -> None:
    """Parse standard input, and tag it first unless it has tags."""
    text, model = sys.stdin.buffer.read().decode(), udpipe.Model.load(str(path))
    tagged = text.split("\t")[3] != "_"  # `rephrase` sends word lines only, and this is UPOS
    tagger = udpipe.Pipeline.NONE if tagged else udpipe.Pipeline.DEFAULT
    pipeline = udpipe.Pipeline(model, "conllu", tagger, udpipe.Pipeline.DEFAULT, "conllu")
    sys.stdout.buffer.write(pipeline.process(text).encode())


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train_udpipe(Path(sys.argv[2]), Path(sys.argv[1]))
    else:
        parse(Path(sys.argv[1]))
