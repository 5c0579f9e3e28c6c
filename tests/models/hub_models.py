"""Tiny models in the files and under the names of `transformers`, and their plain computation."""

import json

import numpy as np
import safetensors.numpy
from scipy.special import erf, softmax
from tokenizers import Tokenizer, models, pre_tokenizers, processors

DIM, HEADS, LAYERS, PATCH = 8, 2, 2, 4
SIZES = {"hidden_size": DIM, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "the", "flood", "fire"]
TEXTS = ["the flood", "", "fire the fire flood the", "fire"]


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _tensors(folder, prefix, shapes, dense, norms):
    for number in range(LAYERS):
        layer = f"encoder.layer.{number}."
        for name, shape in (dense | dict.fromkeys(norms, (DIM,))).items():
            shapes |= {f"{layer}{name}.weight": shape, f"{layer}{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    tensors = {
        name: np.float32(rng.normal("norm" in name.lower() and "weight" in name, 0.3, shape))
        for name, shape in shapes.items()
    }
    named = {prefix + name: tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    return tensors


def _attention_shapes(part):
    names = [f"{part}.query", f"{part}.key", f"{part}.value", "output.dense"]
    return {f"attention.{name}": (DIM, DIM) for name in names}


def text_encoder(folder, family="roberta", modules=(), pooling=None):
    """Its tokenizer pads with 1, whatever its config says. Returns its tensors."""
    config = {"model_type": family, "vocab_size": len(WORDS), "max_position_embeddings": 10}
    config |= {"intermediate_size": 16, "layer_norm_eps": 0.01, "type_vocab_size": 2}
    write_json(folder / "config.json", SIZES | config | {"pad_token_id": int(family != "bert")})
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    if pooling:
        kinds = ["Transformer", "Pooling", *modules]
        listed = [{"type": f"sentence_transformers.models.{k}", "path": f"1_{k}"} for k in kinds]
        write_json(folder / "modules.json", listed)
        write_json(folder / "1_Pooling" / "config.json", pooling)
    rows = {"word": len(WORDS), "position": 10, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, DIM) for name, n in rows.items()}
    shapes |= {"embeddings.LayerNorm.weight": (DIM,), "embeddings.LayerNorm.bias": (DIM,)}
    dense = _attention_shapes("self") | {"intermediate.dense": (16, DIM), "output.dense": (DIM, 16)}
    norms = ["attention.output.LayerNorm", "output.LayerNorm"]
    return _tensors(folder, family.removeprefix("xlm-") + ".", shapes, dense, norms)


def _image_names(family):
    if family == "vit":
        return "intermediate.dense", "output.dense", "layernorm_before", "layernorm_after"
    return "mlp.fc1", "mlp.fc2", "norm1", "norm2"


def image_encoder(folder, family="dinov2"):
    """For images of 8 × 8 pixels. Returns its tensors."""
    config = {"model_type": family, "image_size": 8, "patch_size": PATCH, "layer_norm_eps": 0.01}
    config |= {"intermediate_size": 16} if family == "vit" else {"mlp_ratio": 2}
    write_json(folder / "config.json", SIZES | config)
    write_json(
        folder / "preprocessor_config.json",
        {"image_mean": [0.2] * 3, "image_std": 0.4, "do_resize": False},
    )
    shapes = {
        "embeddings.cls_token": (1, 1, DIM),
        "embeddings.position_embeddings": (1, 5, DIM),
        "embeddings.patch_embeddings.projection.weight": (DIM, 3, PATCH, PATCH),
        "embeddings.patch_embeddings.projection.bias": (DIM,),
        "layernorm.weight": (DIM,),
        "layernorm.bias": (DIM,),
    }
    if family == "dinov2":
        for number, branch in np.ndindex(LAYERS, 2):
            shapes[f"encoder.layer.{number}.layer_scale{branch + 1}.lambda1"] = (DIM,)
    wide, narrow, *norms = _image_names(family)
    dense = _attention_shapes("attention") | {wide: (16, DIM), narrow: (DIM, 16)}
    return _tensors(folder, f"{family}.", shapes, dense, norms)


def _dense(t, name, x):
    return x @ t[f"{name}.weight"].T + t[f"{name}.bias"]


def _norm(t, name, x):
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01)
    return standard * t[f"{name}.weight"] + t[f"{name}.bias"]


def _attend(t, layer, part, x):
    names = (f"{layer}attention.{part}.{name}" for name in ("query", "key", "value"))
    heads = zip(*(np.split(_dense(t, name, x), HEADS, 1) for name in names), strict=True)
    mixed = np.hstack([softmax(q @ k.T / np.sqrt(DIM / HEADS), 1) @ v for q, k, v in heads])
    return _dense(t, f"{layer}attention.output.dense", mixed)


def _feed(t, wide, narrow, x):
    x = _dense(t, wide, x)
    return _dense(t, narrow, x * (1 + erf(x / np.sqrt(2))) / 2)


def hidden_states(t, ids, first_position):
    """Of one text without padding."""
    x = (
        t["embeddings.word_embeddings.weight"][ids]
        + t["embeddings.token_type_embeddings.weight"][0]
    )
    x = x + t["embeddings.position_embeddings.weight"][first_position:][: len(ids)]
    x = _norm(t, "embeddings.LayerNorm", x)
    for layer in (f"encoder.layer.{number}." for number in range(LAYERS)):
        x = _norm(t, f"{layer}attention.output.LayerNorm", x + _attend(t, layer, "self", x))
        fed = _feed(t, f"{layer}intermediate.dense", f"{layer}output.dense", x)
        x = _norm(t, f"{layer}output.LayerNorm", x + fed)
    return x


def class_token(t, image, family):
    pixels, stem = (image / 255 - 0.2) / 0.4, "embeddings.patch_embeddings.projection"
    tiles = [tile for band in np.split(pixels, 2) for tile in np.split(band, 2, 1)]
    patches = np.einsum("pijc,dcij->pd", tiles, t[f"{stem}.weight"]) + t[f"{stem}.bias"]
    x = np.vstack([t["embeddings.cls_token"][0], patches]) + t["embeddings.position_embeddings"][0]
    for layer in (f"encoder.layer.{number}." for number in range(LAYERS)):
        wide, narrow, before, after = (layer + name for name in _image_names(family))
        first, second = (t.get(f"{layer}layer_scale{n}.lambda1", 1) for n in (1, 2))
        x = x + first * _attend(t, layer, "attention", _norm(t, before, x))
        x = x + second * _feed(t, wide, narrow, _norm(t, after, x))
    return _norm(t, "layernorm", x)[0]
