"""Composes a model's layers out of the kernels' operations."""

from typing import Any

import torch
from transformers import PreTrainedModel

from raysponse.backend.cpu.program import structs
from raysponse.backend.cpu.program.architectures import ACTIVATIONS, Experts, Mlp, architecture_of
from raysponse.backend.cpu.program.arena import padded
from raysponse.backend.cpu.program.builder import NO_COLUMNS, Gating, Product, ProgramBuilder, RmsNorm
from raysponse.backend.cpu.program.parts import Part, Weights
from raysponse.backend.cpu.program.structs import MAX_EXPERTS, MAX_HEAD_SIZE, Activation, Columns, Layout, Matrix
from raysponse.backend.model.forward import Unsupported
from raysponse.backend.weights.matrix import BLOCK

STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope")  # See `pin_longrope`.
L2_EPSILON = 1e-6


class Decoder:
    """Writes the program of one forward pass. It raises Unsupported for whatever the kernels would compute wrongly."""

    def __init__(self, model: PreTrainedModel, weights: Weights, program: ProgramBuilder) -> None:
        self._config: Any = model.config.get_text_config(decoder=True)
        self._architecture = architecture_of(self._config)
        self._program = program
        self._decoder = Part.of(model, model.get_decoder(), weights, self._architecture.norm_offset)
        self._head = Part.of(model, model.get_output_embeddings(), weights, 0)
        self._hidden = program.buffer("hidden", self._config.hidden_size)
        self._residual_scale = self._config.residual_multiplier if self._architecture.has_multipliers else 1
        self._rotations: dict[str | None, Columns] = {}  # By layer type, where they differ.
        self._last_cached: dict[str | None, structs.Attention] = {}  # By layer type.
        self._layer_inputs: Columns | None = None
        activation = getattr(self._config, self._architecture.activation_key)
        if activation not in ACTIVATIONS:
            raise Unsupported(f"the activation is {activation}")
        self._gating = Gating(ACTIVATIONS[activation])

    def write(self) -> None:
        layers = [self._decoder[f"layers.{index}"] for index in range(self._config.num_hidden_layers)]
        remembering = [layer for layer in layers if layer.has("linear_attn") or _caches(layer)]
        self._embed()
        self._rotate()
        for index, layer in enumerate(layers):
            is_last_to_remember = bool(remembering) and layer is remembering[-1]
            if layer.has("self_attn"):
                self._attention(layer, index, is_last_to_remember)
            elif layer.has("linear_attn"):
                self._delta_rule(layer, is_last_to_remember)
            else:
                raise Unsupported("some layers are Mamba")
            self._feed_forward(layer, index)
        self._logits()
        self._decoder.check_all_used()

    # The two ends

    def _embed(self) -> None:
        config = self._config
        scale = config.embedding_multiplier if self._architecture.has_multipliers else 1
        if self._architecture.scales_embedding:
            scale = config.hidden_size**0.5
        self._program.embed(self._decoder["embed_tokens"].table(), self._hidden, scale, takes_media=True)
        if self._decoder.has("embed_tokens_per_layer"):
            self._layer_inputs = self._embed_for_each_layer()

    def _embed_for_each_layer(self) -> Columns:
        """Gemma 4's small models give each layer an input of its own."""
        size = self._config.hidden_size_per_layer_input
        _check_multiple("the size of a layer's own input", size)
        embedded = self._program.buffer("layer inputs", size * self._config.num_hidden_layers)
        self._program.embed(self._decoder["embed_tokens_per_layer"].table(), embedded, size**0.5)
        projection = self._product(self._decoder["per_layer_model_projection"])
        self._program.linear(self._hidden, [projection], scale=self._config.hidden_size**-0.5)
        norm = self._decoder["per_layer_projection_norm"].norm()
        self._program.norm(projection.output, norm, embedded, addend=embedded, scale=0.5**0.5)
        return embedded

    def _rotate(self) -> None:
        if not self._decoder.has("rotary_emb"):
            return
        rotary = type(self._decoder["rotary_emb"].module)(self._config)  # Its frequencies are computed, and not stored.
        rope_types = rotary.rope_type if isinstance(rotary.rope_type, dict) else {None: rotary.rope_type}
        for layer_type, rope_type in rope_types.items():
            if rope_type not in STATIC_ROPE_TYPES:
                raise Unsupported(f"the rope type is {rope_type}")
            prefix = f"{layer_type}_" if layer_type else ""
            frequencies = getattr(rotary, f"{prefix}inv_freq")
            self._rotations[layer_type] = self._program.buffer(f"{prefix}rotations", 2 * len(frequencies))
            scale = getattr(rotary, f"{prefix}attention_scaling")
            self._program.rotate(frequencies, scale, self._rotations[layer_type])

    def _logits(self) -> None:
        config = self._config
        logits = Columns(None, padded(self._head.outputs), self._head.outputs)
        self._program.linear(
            self._hidden,
            [Product([self._head.matrix(is_head=True)], logits)],
            self._decoder["norm"].norm(),
            scale=1 / config.logits_scaling if self._architecture.has_multipliers else 1,
            cap=(self._architecture.caps_logits and config.final_logit_softcapping) or 0,
        )

    # What mixes positions

    def _attention(self, layer: Part, index: int, is_last_to_remember: bool) -> None:
        part = layer["self_attn"]
        layer_type = self._config.layer_types[index] if self._architecture.windows == "by_layer_type" else None
        attention = self._describe_attention(part, layer_type)
        if self._architecture.fuses_qkv:
            self._project_fused(layer, attention)
        else:
            self._project(layer, attention)
        if _caches(layer):
            self._program.cache(attention)
            self._last_cached[layer_type] = attention
        if is_last_to_remember:
            self._keep_outputs(attention.queries)
        self._program.attend(attention, self._last_cached[layer_type])
        self._add_output(attention.output, part["o_proj"], layer)

    def _describe_attention(self, part: Part, layer_type: str | None) -> structs.Attention:
        config = self._config
        module = part.module
        if module.head_dim > MAX_HEAD_SIZE or module.head_dim % BLOCK:
            raise Unsupported(f"the head size is {module.head_dim}")
        if not (module.is_causal and getattr(config, "is_causal", True)):
            raise Unsupported("the attention is not causal")
        if getattr(config, "attn_logit_softcapping", None):
            raise Unsupported("the attention's scores are capped")
        slides = self._architecture.windows == "every_layer" or layer_type == "sliding_attention"
        rotations = self._rotations.get(layer_type) or self._rotations.get(None, NO_COLUMNS)
        attention = structs.Attention(
            output=self._program.buffer("attended", config.num_attention_heads * module.head_dim),
            rotations=rotations if getattr(module, "use_rope", True) else NO_COLUMNS,
            sinks=self._program.floats(part.tensor("sinks") if part.has("sinks") else None),
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads // module.num_key_value_groups,
            head_size=module.head_dim,
            window=(slides and config.sliding_window) or 0,
            epsilon=config.rms_norm_eps,
            scale=module.scaling,
            has_gates=self._architecture.gates_attention,
        )
        for field, name in (("query_norm", "q_norm"), ("key_norm", "k_norm"), ("value_norm", "v_norm")):
            if part.has(name):
                setattr(attention, field, self._program.floats(part[name].norm(module.head_dim).weights))
        if self._architecture.scales_queries_by_position:
            attention.position_beta = config.rope_parameters["llama_4_scaling_beta"]
            attention.position_period = config.rope_parameters["original_max_position_embeddings"]
        return attention

    def _project(self, layer: Part, attention: structs.Attention) -> None:
        """A layer that shares another's cache has only queries, and one that has no values uses its keys."""
        part = layer["self_attn"]
        products = [self._product(part[name]) for name in ("q_proj", "k_proj", "v_proj") if part.has(name)]
        self._program.linear(self._hidden, products, layer["input_layernorm"].norm())
        attention.queries = products[0].output
        if len(products) > 1:
            attention.keys = products[1].output
            attention.values = products[-1].output

    def _project_fused(self, layer: Part, attention: structs.Attention) -> None:
        product = self._product(layer["self_attn.qkv_proj"])
        self._program.linear(self._hidden, [product], layer["input_layernorm"].norm())
        query_width = attention.heads * attention.head_size
        key_width = attention.kv_heads * attention.head_size
        attention.queries = product.output.part(0, query_width)
        attention.keys = product.output.part(query_width, key_width)
        attention.values = product.output.part(query_width + key_width, key_width)

    def _delta_rule(self, layer: Part, is_last_to_remember: bool) -> None:
        part = layer["linear_attn"]
        module = part.module
        _check_multiple("the size of a delta rule's keys", module.head_k_dim)
        _check_multiple("the size of a delta rule's values", module.head_v_dim)
        mixed = self._product(part["in_proj_qkv"])
        gates = self._product(part["in_proj_z"])
        betas = self._product(part["in_proj_b"], is_exact=True)
        decays = self._product(part["in_proj_a"], is_exact=True)
        self._program.linear(self._hidden, [mixed, gates, betas, decays], layer["input_layernorm"].norm())
        self._program.convolve(mixed.output, part.tensor("conv1d.weight")[:, 0].T)

        queries = mixed.output.part(0, module.key_dim)
        keys = mixed.output.part(module.key_dim, module.key_dim)
        to_unit_length = RmsNorm(
            torch.ones(module.head_k_dim) * module.head_k_dim**-0.5, L2_EPSILON / module.head_k_dim
        )
        self._program.norm(queries, to_unit_length, queries, scale=module.head_k_dim**-0.5)
        self._program.norm(keys, to_unit_length, keys)
        output = self._program.buffer("recalled", module.value_dim)
        rule = structs.DeltaRule(
            queries=queries,
            keys=keys,
            values=mixed.output.part(2 * module.key_dim, module.value_dim),
            betas=betas.output,
            decays=decays.output,
            output=output,
            decay_rates=self._program.floats(part.tensor("A_log").exp()),
            decay_biases=self._program.floats(part.tensor("dt_bias")),
            key_heads=module.num_k_heads,
            heads=module.num_v_heads,
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
        )
        self._program.delta_rule(rule)

        self._program.norm(output, RmsNorm(part.tensor("norm.weight"), module.layer_norm_epsilon), output)
        self._program.gate(gates.output, Activation.SILU, output, output)
        if is_last_to_remember:
            self._keep_outputs(output)
        self._add_output(output, part["out_proj"], layer)

    def _keep_outputs(self, current: Columns) -> None:
        buffers = [current, self._hidden, *self._rotations.values()]
        self._program.keep_outputs([*buffers, self._layer_inputs] if self._layer_inputs else buffers)

    def _add_output(self, mixed: Columns, projection: Part, layer: Part) -> None:
        if not self._architecture.norms_outputs:
            added = Product([projection.matrix()], self._hidden)
            self._program.linear(mixed, [added], scale=self._residual_scale, adds=True)
            return
        product = self._product(projection)
        self._program.linear(mixed, [product])
        self._program.norm(product.output, layer["post_attention_layernorm"].norm(), self._hidden, self._hidden)

    # What works on each position by itself

    def _feed_forward(self, layer: Part, index: int) -> None:
        if self._architecture.norms_outputs:
            self._normed_feed_forward(layer, index)
            return
        norm = layer["post_attention_layernorm"].norm()
        mlps = [mlp for mlp in self._architecture.mlps if layer.has(f"{mlp.module}.{mlp.down}")]
        experts = self._architecture.experts
        if not (experts and layer.has(experts.module)):
            self._mlp(layer, mlps[0], self._hidden, norm, self._hidden)
            return
        normalized = self._program.buffer("normalized", self._hidden.count)
        self._program.norm(self._hidden, norm, normalized)
        scores = self._product(layer[experts.router], is_exact=True)
        self._program.linear(normalized, [scores])
        self._experts(layer, experts, normalized, None, structs.Routing(scores.output, output=self._hidden, adds=True))
        for mlp in mlps:
            self._mlp(layer, mlp, normalized, None, self._hidden)

    def _normed_feed_forward(self, layer: Part, index: int) -> None:
        """Gemma's, which has a norm on each side of every branch."""
        hidden = self._hidden
        result = self._program.buffer("fed forward", hidden.count)
        self._mlp(layer, self._architecture.mlps[0], hidden, layer["pre_feedforward_layernorm"].norm(), result)
        experts = self._architecture.experts
        if experts and layer.has(experts.module):
            self._program.norm(result, layer["post_feedforward_layernorm_1"].norm(), result)
            routed = self._normed_experts(layer, experts)
            self._program.norm(routed, layer["post_feedforward_layernorm_2"].norm(), result, addend=result)
        norm = layer["post_feedforward_layernorm"].norm()
        if self._layer_inputs:
            self._program.norm(result, norm, hidden, addend=hidden)
            result = self._take_layer_input(layer, index, self._layer_inputs)
            norm = layer["post_per_layer_input_norm"].norm()
        scale = layer.tensor("layer_scalar").item() if layer.has("layer_scalar") else 1
        self._program.norm(result, norm, hidden, addend=hidden, scale=scale)

    def _normed_experts(self, layer: Part, experts: Experts) -> Columns:
        hidden = self._hidden
        scores = self._product(layer[experts.router], is_exact=True)
        router_norm = RmsNorm(layer.tensor("router.scale") * hidden.count**-0.5, self._config.rms_norm_eps)
        self._program.linear(hidden, [scores], router_norm)
        routed = self._program.buffer("routed", hidden.count)
        expert_scales = self._program.floats(layer.tensor("router.per_expert_scale"))
        routing = structs.Routing(scores.output, output=routed, expert_scales=expert_scales)
        self._experts(layer, experts, hidden, layer["pre_feedforward_layernorm_2"].norm(), routing)
        return routed

    def _take_layer_input(self, layer: Part, index: int, layer_inputs: Columns) -> Columns:
        gates = self._product(layer["per_layer_input_gate"])
        self._program.linear(self._hidden, [gates])
        size = gates.output.count
        self._program.gate(gates.output, self._gating.activation, layer_inputs.part(index * size, size), gates.output)
        projection = self._product(layer["per_layer_projection"])
        self._program.linear(gates.output, [projection])
        return projection.output

    def _mlp(self, layer: Part, mlp: Mlp, input: Columns, norm: RmsNorm | None, output: Columns) -> None:
        """Its result is added to `output` if that is the residual stream."""
        part = layer[mlp.module]
        gate, up = part[mlp.gate].halves() if mlp.gate == mlp.up else (part[mlp.gate].matrix(), part[mlp.up].matrix())
        inner = self._program.buffer("inner", part[mlp.down].inputs)
        if not mlp.output_gate:
            self._program.linear(input, [Product([up], inner, [gate])], norm, self._gating)
            down = Product([part[mlp.down].matrix()], output)
            self._program.linear(inner, [down], scale=self._residual_scale, adds=output is self._hidden)
            return
        output_gate = self._product(layer[mlp.output_gate], is_exact=True)
        self._program.linear(input, [Product([up], inner, [gate]), output_gate], norm, self._gating)
        down = self._product(part[mlp.down])
        self._program.linear(inner, [down])
        self._program.gate(output_gate.output, Activation.SIGMOID, down.output, output, adds=True)

    def _experts(
        self, layer: Part, experts: Experts, input: Columns, norm: RmsNorm | None, routing: structs.Routing
    ) -> None:
        part = layer[experts.module]
        if routing.scores.count > MAX_EXPERTS:
            raise Unsupported(f"it has {routing.scores.count} experts")
        routing.choices = getattr(self._config, experts.choices_key)
        routing.renormalizes = not experts.renormalizes_key or getattr(self._config, experts.renormalizes_key)
        routing.scale = self._residual_scale
        self._program.route(routing)
        gates, ups, downs = part.experts(routing.scores.count)
        gating = self._gating
        if experts.is_clamped:
            gating = Gating(Activation.CLAMPED_SILU, part.module.alpha, part.module.limit)
        inner = self._program.buffer("experts' inner", ups[0].outputs, Layout.SLOTS)
        routing.results = self._program.buffer("experts' results", input.count, Layout.SLOTS)
        self._program.linear(input, [Product(ups, inner, gates)], norm, gating, Layout.ROWS_TO_SLOTS)
        self._program.linear(inner, [Product(downs, routing.results)], layout=Layout.SLOTS)
        self._program.combine(routing)

    def _product(self, part: Part, *, is_exact: bool = False) -> Product:
        """A linear module, with a buffer for its results."""
        matrix: Matrix = part.exact_matrix() if is_exact else part.matrix()
        return Product([matrix], self._program.buffer(part.role, part.outputs))


def _caches(layer: Part) -> bool:
    return layer.has("self_attn.k_proj") or layer.has("self_attn.qkv_proj")


def _check_multiple(what: str, size: int) -> None:
    if size % BLOCK:
        raise Unsupported(f"{what} is {size}")
