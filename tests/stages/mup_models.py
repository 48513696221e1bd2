"""Recipes of stock models whose width is `vars.width`."""

WIDTH = "${vars.width}"


def of_width(expression):
    return "${trainprep.calc:'" + expression.replace("w", WIDTH) + "'}"


def transformer(cls, config, inputs=None, task="causal_lm", **sizes):
    config = {"_target_": f"transformers.{config}", **sizes}
    tokens = {"input_ids": {"shape": [4, 16], "dtype": "int64", "high": 50}}
    model = {"_target_": f"transformers.{cls}", "config": config}
    return {"model": model, "inputs": inputs or tokens, "task": task}


def encoder(**more):
    sizes = {"hidden_size": WIDTH, "intermediate_size": of_width("2*w"), "num_hidden_layers": 2}
    return sizes | {"num_attention_heads": of_width("w//16")} | more


def decoder(name="Llama", **more):
    return transformer(f"{name}ForCausalLM", f"{name}Config", **encoder(vocab_size=50, **more))


def gpt2(**more):
    sizes = {"n_embd": WIDTH, "n_head": of_width("w//16"), "n_layer": 2, "n_positions": 16}
    sizes |= {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    return transformer("GPT2LMHeadModel", "GPT2Config", **(sizes | more))


def vit(**more):
    sizes = encoder(image_size=16, patch_size=4, num_labels=10, **more)
    images = {"pixel_values": {"shape": [8, 3, 16, 16]}}
    return transformer("ViTForImageClassification", "ViTConfig", images, None, **sizes)


def mlp():
    model = {"_target_": "trainprep.models.DeepMLP", "features": 32, "width": WIDTH, "depth": 3}
    return {"model": model, "inputs": {"input": {"shape": [16, 32]}}}


def recipe(model, width=128, before=None, **mup):
    stages = {**(before or {}), "mup": {"base": ["vars.width=32"], **mup}}
    return {"seed": 0, "vars": {"width": width}, **model, "stages": stages}
