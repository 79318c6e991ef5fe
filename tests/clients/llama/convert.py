"""Fetches SmolLM2-135M-Instruct and writes it as GGUF, for which the llama.cpp package brings no converter."""

import json
import sys
from pathlib import Path

import gguf
import numpy
import safetensors
from huggingface_hub import snapshot_download

WANTED = ["*.json", "model.safetensors", "merges.txt"]
folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=WANTED))
config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
out = gguf.GGUFWriter(sys.argv[1], "llama")

for key, add in {
    "hidden_size": out.add_embedding_length,
    "intermediate_size": out.add_feed_forward_length,
    "max_position_embeddings": out.add_context_length,
    "num_attention_heads": out.add_head_count,
    "num_hidden_layers": out.add_block_count,
    "num_key_value_heads": out.add_head_count_kv,
    "rms_norm_eps": out.add_layer_norm_rms_eps,
    "rope_theta": out.add_rope_freq_base,
}.items():
    add(config[key])

by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
control = {token["id"]: gguf.TokenType.CONTROL for token in tokenizer["added_tokens"]}
out.add_tokenizer_model("gpt2")
out.add_tokenizer_pre("smollm")
out.add_token_list([by_id[number] for number in sorted(by_id)])
out.add_token_types([control.get(number, gguf.TokenType.NORMAL) for number in sorted(by_id)])
gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)

# llama.cpp rotates neighbouring rows of a head, where the checkpoint pairs its first half with its second.
head = config["hidden_size"] // config["num_attention_heads"]
paired = numpy.array([row // 2 + row % 2 * (head // 2) for row in range(head)])
renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
    raw = numpy.frombuffer(tensor["data"], numpy.uint8)
    weights = gguf.dequantize(raw, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        weights = weights[numpy.concatenate([start + paired for start in range(0, len(weights), head)])]
    kind = numpy.float32 if weights.ndim == 1 else numpy.float16
    out.add_tensor(renamed.get_name(name.removesuffix(".weight")) + ".weight", weights.astype(kind))

out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
