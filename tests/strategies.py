"""For the property tests, whose examples are the same on every run."""

from hypothesis import settings
from hypothesis import strategies as st

from helpers import FAMILIES

SEEDS = st.integers(0, 2**31)


def examples(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)


@st.composite
def configs(draw):
    family, layers, mlp = draw(st.sampled_from(FAMILIES)), draw(st.integers(1, 3)), draw(st.integers(1, 9))
    kv_heads, group, head_dim = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.sampled_from([4, 8]))
    config = {"model_type": family, "vocab_size": 256, "tie_word_embeddings": draw(st.booleans())}
    width = kv_heads * head_dim
    if family in ("gpt2", "connectome_gpt"):
        return config | {"n_layer": layers, "n_embd": width, "n_head": kv_heads, "n_inner": mlp, "n_positions": 16}
    config |= {"num_hidden_layers": layers, "intermediate_size": mlp, "max_position_embeddings": 16}
    if family in ("opt", "gpt_neox"):
        return config | {"hidden_size": width, "num_attention_heads": kv_heads, "ffn_dim": mlp, "rotary_pct": 0.5}
    if family == "granitemoehybrid":
        config |= {"layer_types": ["attention"] * layers, "num_local_experts": 0, "shared_intermediate_size": mlp}
        config |= {"position_embedding_type": "rope", "mamba_n_heads": 1}
    return config | {
        "hidden_size": draw(st.integers(2, 13)), "num_attention_heads": kv_heads * group, "head_dim": head_dim,
        "num_key_value_heads": kv_heads, "attention_bias": draw(st.booleans()), "mlp_bias": draw(st.booleans()),
    }  # fmt: skip
