"""Images with pairs, attributes and captions, and a text encoder that needs no download."""

import csv

import torch
from PIL import Image, ImageOps

from tests.support.images import write_shapes

WORDS = ["[PAD]", "[UNK]", "a", "small", "red", "blue", "disc", "square"]


def write_described(folder, count=60, side=16):
    """`photos` has the shapes and a metadata.csv, and `negatives` their pairs."""
    files = sorted(write_shapes(folder / "photos", count, side=side).glob("*/*.png"), key=lambda file: file.name)
    (folder / "negatives").mkdir()
    with (folder / "photos/metadata.csv").open("w", newline="") as table:
        csv.writer(table).writerow(["file_name", "Colour", "weight", "caption"])
        for index, file in enumerate(files):
            ImageOps.invert(Image.open(file)).save(folder / "negatives" / f"{file.stem}_negative.png")
            is_disc = file.parent.name == "disc"
            colour, weight = "red" if is_disc else "blue", "NA" if index == 3 else index / 7 + 100 * is_disc
            caption = "" if index == 5 else f"a {'small ' * (index % 2)}{colour} {file.parent.name}"
            csv.writer(table).writerow([f"{file.parent.name}/{file.name}", colour, weight, caption])
    return folder


def write_encoder(folder, seed=0, more_words=()):
    import tokenizers
    import transformers

    known = dict.fromkeys([*WORDS, *more_words])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(known)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]").save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(known), **sizes)).save_pretrained(folder)
    return folder
