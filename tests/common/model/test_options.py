"""No option of a config is ignored. Transformers and mlx-lm say which options there are."""

import dataclasses
import importlib
import json

import pytest
import transformers

from tests.support.configs import CONFIG_DEEPSEEK_V4_FLASH
from tests.support.models import FIXTURES
from twinkv_common.errors import StartupError
from twinkv_common.model.families import FAMILIES, read_config

# For each type of text model: its golden model, and mlx-lm's class of arguments.
TYPES = {
    "llama": ("llama", "llama.ModelArgs"),
    "mistral": ("mistral", "llama.ModelArgs"),
    "ministral3": ("ministral3", "ministral3.ModelArgs"),
    "qwen2": ("qwen2", "qwen2.ModelArgs"),
    "qwen3": ("qwen3", "qwen3.ModelArgs"),
    "qwen3_moe": ("qwen3_moe", "qwen3_moe.ModelArgs"),
    "qwen3_5_text": ("qwen3_5", "qwen3_5.TextModelArgs"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "qwen3_5.TextModelArgs"),
    "qwen3_next": ("qwen3_next", "qwen3_next.ModelArgs"),
    "gemma3_text": ("gemma3", "gemma3_text.ModelArgs"),
    "gemma4_text": ("gemma4_moe", "gemma4_text.ModelArgs"),
    "gemma4_unified_text": ("gemma4_shared_kv", "gemma4_text.ModelArgs"),
    "gpt_oss": ("gpt_oss", "gpt_oss.ModelArgs"),
    "deepseek_v4": ("deepseek_v4", None),
}
WRAPPERS = {"mistral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified"}

# These concern training, tokens or transformers' own interface.
NOT_IN_THE_FORWARD_PASS = {
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "chunk_size_feed_forward",
    "dtype",
    "eos_token_id",
    "id2label",
    "initializer_range",
    "label2id",
    "model_type",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "problem_type",
    "return_dict",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "transformers_version",
    "use_cache",
}
# Each of these counts only under a value of another option, which that golden model lacks.
DORMANT = {
    "llama": {"sliding_window"},
    "mistral": {"max_position_embeddings"},  # its window is shorter
    "qwen2": {"use_sliding_window", "sliding_window", "max_window_layers"},
    "qwen3": {"use_sliding_window", "sliding_window", "max_window_layers"},
    "qwen3_moe": {"use_sliding_window", "sliding_window", "intermediate_size"},
    "qwen3_5_text": {
        "num_experts_per_tok",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "norm_topk_prob",
        "decoder_sparse_step",
    },
    "qwen3_5_moe_text": {"intermediate_size"},
    "gemma4_text": {"use_double_wide_mlp", "vocab_size_per_layer_input"},
    "gemma4_unified_text": {
        "num_experts",
        "top_k_experts",
        "moe_intermediate_size",
        "num_global_key_value_heads",
    },
}
# mlx-lm lists this one and never reads it.
UNREAD = {"global_partial_rotary_factor"}
# An older spelling counts only in a config without the newer.
NEWER_SPELLING = {
    "rope_theta": "rope_parameters",
    "rope_local_base_freq": "rope_parameters",
    "compress_rope_theta": "rope_parameters",
    "partial_rotary_factor": "rope_parameters",
    "full_attention_interval": "layer_types",
    "sliding_window_pattern": "layer_types",
    "global_head_dim": "per_layer_config",
    "num_global_key_value_heads": "per_layer_config",
}
OTHER_VALUES = {
    "is_causal": False,
    "per_layer_config": {"1": {"intermediate_size": 8}},
    "rope_parameters": {"rope_type": "longrope"},
    "rope_scaling": {"rope_type": "longrope"},
    "compress_rates": {"heavily_compressed_attention": 16},
    "mlp_only_layers": [0],
    "partial_rotary_factor": 0.125,
    "max_position_embeddings": 2**21,
    "use_bidirectional_attention": "all",
    "full_attention_interval": 1,
    "sliding_window_pattern": 1,
    "num_global_key_value_heads": 4,
    "num_nextn_predict_layers": 0,
}
NAMED_INSTEAD = {  # what a refusal names, where that is more to the point than the option changed
    "rope_parameters": "longrope",
    "rope_scaling": "longrope",
    "num_hidden_layers": "layer_types",
    "mlp_only_layers": "intermediate_size",
    "decoder_sparse_step": "intermediate_size",
    "enable_moe_block": "num_experts",
    "vocab_size": "vocab_size_per_layer_input",
    "hidden_size_per_layer_input": "vocab_size_per_layer_input",
}


def golden_config(name):
    return json.loads((FIXTURES / "golden" / name / "config.json").read_text())


def defaults_of(options_class):
    return {field.name: field.default for field in dataclasses.fields(options_class)}


def mlx_lm_options(model_type):
    if not TYPES[model_type][1]:
        return {}
    module, name = TYPES[model_type][1].split(".")
    return defaults_of(getattr(importlib.import_module(f"mlx_lm.models.{module}"), name))


def options_of(model_type):
    """Each option's default."""
    defaults = defaults_of(transformers.CONFIG_MAPPING[model_type]) | mlx_lm_options(model_type)
    return defaults | {"is_causal": True, "per_layer_config": None}  # any config may have these


def other_value(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return "other"
    if isinstance(value, int | float):
        return 2 * value or 1
    return 2


def outcome(config):
    """The spec, or the words of a refusal."""
    try:
        spec = read_config(config)
    except StartupError as error:
        return str(error)
    return spec.generic.refusal if spec.generic else spec


def is_heeded(config, key, default):
    if key in NEWER_SPELLING:
        config = config | {NEWER_SPELLING[key]: None}
    before = outcome(config)
    value = other_value(key, config.get(key, default))
    if key.endswith("layer_types"):
        value = ["other"] * config["num_hidden_layers"]
    after = outcome(config | {key: value})
    if isinstance(after, str):
        return after != before and (key in after or NAMED_INSTEAD.get(key, key) in after)
    return after != before


def test_every_family_is_listed():
    assert TYPES.keys() | WRAPPERS == FAMILIES.keys()


@pytest.mark.parametrize("model_type", TYPES)
def test_each_option_changes_the_model_or_is_refused_by_name(model_type):
    config = golden_config(TYPES[model_type][0]) | {"model_type": model_type}
    assert not isinstance(outcome(config), str)
    options = options_of(model_type)
    ignored = {key for key, default in options.items() if not is_heeded(config, key, default)}
    assert ignored - NOT_IN_THE_FORWARD_PASS - UNREAD == DORMANT.get(model_type, set())


@pytest.mark.parametrize("model_type", TYPES)
def test_an_unknown_key_is_refused_by_name_among_the_rope_parameters_alone(model_type):
    config = golden_config(TYPES[model_type][0]) | {"model_type": model_type}
    notes = {"unsloth_fixed": True, "transformers.js_config": {"dtype": "q4"}}
    assert read_config(config | notes) == read_config(config)
    rope = config["rope_parameters"]
    nested = [each for each in rope.values() if isinstance(each, dict)]
    for dictionary in nested or [rope]:
        dictionary["short_factor"] = 2.0
        assert "short_factor=2.0" in outcome(config)
        del dictionary["short_factor"]


@pytest.mark.parametrize("model_type", TYPES)
def test_mlx_lm_gets_a_refused_option_only_if_it_reads_that_option(model_type):
    read = mlx_lm_options(model_type).keys()
    if model_type == "ministral3":  # a Mistral 3 may hold a Mistral too
        read |= mlx_lm_options("mistral").keys()
    assert set(FAMILIES[model_type].generic_options) <= read
    config = golden_config(TYPES[model_type][0]) | {"model_type": model_type}
    with pytest.raises(StartupError, match="is_causal=false is not supported: use a model"):
        read_config(config | {"is_causal": False})


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "qwen3_moe"])
def test_a_qwen_with_a_window_in_force_is_refused(model_type):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    assert "use_sliding_window=true" in outcome(golden_config(model_type) | window)


@pytest.mark.parametrize("model_type", TYPES)
def test_a_switch_in_quotes_is_never_taken_for_true(model_type):
    config = golden_config(TYPES[model_type][0]) | {"model_type": model_type}
    switches = [key for key, value in config.items() if isinstance(value, bool)]
    assert "tie_word_embeddings" in switches
    for key in switches:
        quoted = outcome(config | {key: "false"})
        assert quoted == outcome(config | {key: False}) or key in str(quoted), key


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("swiglu_limit", "x", "swiglu_limit"),
        ("rms_norm_eps", -1, "rms_norm_eps"),
        ("hc_eps", [], "hc_eps"),
        ("rope_parameters", "yarn", "rope_parameters"),
        ("rope_scaling", {"type": "yarn", "factor": 0}, "factor"),
        ("rope_scaling", {"type": "yarn", "factor": 2, "truncate": "false"}, "truncate"),
    ],
)
def test_a_bad_value_is_named_by_its_key(key, value, named):
    config = CONFIG_DEEPSEEK_V4_FLASH | {key: value}
    with pytest.raises(StartupError, match=f"bad value.*{named}"):
        read_config(config)
