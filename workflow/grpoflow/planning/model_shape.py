"""The sizes of a decoder-only transformer, from its `config.json` alone."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpoflow.errors import UserError

#: Gemma 3's configs leave out what has transformers' default, and a dry run does not import transformers.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
}


@dataclass(frozen=True)
class ModelShape:
    """Widths are in features. Norms, biases and any vision tower are left out."""

    layers: int
    hidden: int
    queries: int
    keys: int
    intermediate: int
    vocabulary: int
    tied: bool = False
    gated: bool = True
    experts: int = 1
    active_experts: int = 1
    context: int | None = None
    #: The parameters of the arm's teacher, where that is another model.
    teacher: int | None = None

    @classmethod
    def read(cls, file: Path, teacher: Path | None = None) -> "ModelShape":
        """The shape of the model whose config is in this file. `teacher` is the config of another."""
        try:
            of_teacher = cls.read(teacher).parameters if teacher else None
            return replace(cls.of(json.loads(file.read_bytes())), teacher=of_teacher)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{file}: the memory planner cannot read this model's sizes ({error})") from None

    @classmethod
    def of(cls, whole: dict[str, Any]) -> "ModelShape":
        """Reads Llama's names, and GPT-2's."""
        config = whole | (whole.get("text_config") or {})
        config = _DEFAULTS.get(config.get("model_type", ""), {}) | config

        def size(*names: str, default: int | None = None) -> int:
            found = next((config[name] for name in names if config.get(name)), default)
            if found is None:
                raise KeyError(names[0])
            return int(found)

        hidden, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
        head = size("head_dim", default=hidden // heads)
        return cls(
            layers=size("num_hidden_layers", "n_layer"),
            hidden=hidden,
            queries=heads * head,
            keys=size("num_key_value_heads", default=heads) * head,
            intermediate=size("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * hidden),
            vocabulary=size("vocab_size"),
            tied=config.get("tie_word_embeddings", True),
            gated="n_embd" not in config,
            experts=size("num_local_experts", "num_experts", default=1),
            active_experts=size("num_experts_per_tok", default=1),
            context=size("max_position_embeddings", "n_positions", default=0) or None,
        )

    @property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The input and output width of each linear layer of a block, with one expert."""
        hidden, wide = self.hidden, self.intermediate
        attention = {"q_proj": (hidden, self.queries), "k_proj": (hidden, self.keys), "v_proj": (hidden, self.keys)}
        attention["o_proj"] = (self.queries, hidden)
        gate = {"gate_proj": (hidden, wide)} if self.gated else {}
        return attention | gate | {"up_proj": (hidden, wide), "down_proj": (wide, hidden)}

    @property
    def block_parameters(self) -> int:
        """The parameters of all blocks."""
        one_expert = sum(inputs * outputs for inputs, outputs in self.linear_layers.values())
        return self.layers * (one_expert + (self.experts - 1) * (2 + self.gated) * self.hidden * self.intermediate)

    @property
    def embedding_parameters(self) -> int:
        """Those of the input embeddings and the output head."""
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        """All of them."""
        return self.block_parameters + self.embedding_parameters
