"""The benchmark's ONNX Runtime peer: a BIO tagger in int8, with all of that runtime's fused layers.

`bench.py` runs this under its `--peer-python`, which needs onnx, onnxruntime, safetensors and
tokenizers 0.23 (as transformers has it), and neither torch nor splusner.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer
from turns import turns


def export(work: Path) -> None:
    """Write the graph of a BERT or RoBERTa tagger, check it against torch, and quantise it."""
    from onnx import TensorProto, helper, numpy_helper, save
    from onnxruntime.quantization import quantize_dynamic
    from safetensors.numpy import load_file

    layout = json.loads((work / "peer/config.json").read_text())
    family, eps = layout["model_type"], layout["layer_norm_eps"]
    saved = load_file(work / "peer/model.safetensors")
    w = {name.removeprefix(f"{family}."): weight for name, weight in saved.items()}
    nodes, constants = [], []

    def op(kind: str, *inputs: str | np.ndarray, **options: object) -> str:
        names = []
        for x in inputs:
            if not isinstance(x, str):
                constants.append(numpy_helper.from_array(x, f"w{len(constants)}"))
            names.append(x if isinstance(x, str) else constants[-1].name)
        domain = "com.microsoft" if kind.startswith(("Attention", "Skip", "Bias")) else ""
        nodes.append(helper.make_node(kind, names, [f"x{len(nodes)}"], domain=domain, **options))
        return nodes[-1].output[0]

    def norm(name: str) -> list[np.ndarray]:
        return [w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"]]

    def add_and_norm(x: str, skip: str, name: str) -> str:
        x, bias = op("MatMul", x, w[f"{name}.dense.weight"].T), w[f"{name}.dense.bias"]
        return op("SkipLayerNormalization", x, skip, *norm(name), bias, epsilon=eps)

    first = layout["pad_token_id"] + 1 if family == "roberta" else 0
    positions = w["embeddings.position_embeddings.weight"][first:]
    positions = positions + w["embeddings.token_type_embeddings.weight"][0]
    x = op("Gather", w["embeddings.word_embeddings.weight"], "ids")
    x = op("Add", x, op("Gather", positions, "positions"))
    x = op("LayerNormalization", x, *norm("embeddings"), epsilon=eps)
    for layer in (f"encoder.layer.{i}" for i in range(layout["num_hidden_layers"])):
        qkv = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
        weight, bias = (np.concat([w[f"{n}.{kind}"] for n in qkv]) for kind in ("weight", "bias"))
        heads = layout["num_attention_heads"]
        attended = op("Attention", x, weight.T, bias, "lengths", num_heads=heads)
        x = add_and_norm(attended, x, f"{layer}.attention.output")
        up = op("MatMul", x, w[f"{layer}.intermediate.dense.weight"].T)
        up = op("BiasGelu", up, w[f"{layer}.intermediate.dense.bias"])
        x = add_and_norm(up, x, f"{layer}.output")
    x = op("Add", op("MatMul", x, w["classifier.weight"].T), w["classifier.bias"])

    shapes = {"ids": ["rows", "length"], "positions": ["length"], "lengths": ["rows"]}
    inputs = [helper.make_tensor_value_info(k, TensorProto.INT32, v) for k, v in shapes.items()]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["rows", "length", "tags"])
    sets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "tagger", inputs, [output], constants)
    save(helper.make_model(graph, opset_imports=sets, ir_version=9), work / "fp32.onnx")

    row, expected = json.loads((work / "check.json").read_text())
    logits = run(onnxruntime.InferenceSession(work / "fp32.onnx"), [row, row + row])
    np.testing.assert_allclose(logits[0, : len(row)], expected, atol=1e-3)
    quantize_dynamic(work / "fp32.onnx", work / "int8.onnx", extra_options={"DefaultTensorType": 1})


def run(network: onnxruntime.InferenceSession, rows: list[list[int]]) -> np.ndarray:
    """The logits of rows whose last is the longest."""
    longest = len(rows[-1])
    ids = [row + [0] * (longest - len(row)) for row in rows]
    inputs = {"ids": ids, "positions": range(longest), "lengths": [len(row) for row in rows]}
    return network.run(None, {name: np.array(x, np.int32) for name, x in inputs.items()})[0]


def contend(work: Path) -> None:
    tokenizer = Tokenizer.from_file(str(work / "peer/tokenizer.json"))
    tokenizer.enable_truncation(128, stride=16)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    network = onnxruntime.InferenceSession(work / "int8.onnx", options)
    loads = json.loads((work / "loads.json").read_text())
    for load in turns():
        for texts in loads[load]:
            windows = [
                w for text in tokenizer.encode_batch(texts) for w in [text, *text.overflowing]
            ]
            rows = sorted((window.ids for window in windows), key=len)
            for i in range(0, len(rows), 16):
                run(network, rows[i : i + 16]).argmax(-1)


if __name__ == "__main__":
    {"export": export, "contend": contend}[sys.argv[1]](Path(sys.argv[2]))
