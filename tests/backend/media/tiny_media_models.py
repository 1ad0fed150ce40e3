"""Small models that see or hear, with random weights and their own kinds of processor."""

import torch
import transformers as tf
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from backend.tiny_models import SHAPE, VOCABULARY
from raysponse.backend.media.processor import without_video_processor

_SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|AUDIO|>"]
_SPECIAL += ["<|image_pad|>", "<|video_pad|>", "<start>", "<end>", "<soft>"]
_WORDS = [f"t{token}" for token in range(VOCABULARY - len(_SPECIAL))] + _SPECIAL
ID = {word: token for token, word in enumerate(_WORDS)}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_EYE = _TOWER | {"image_size": 32, "patch_size": 4}


def tokenizer():
    words = Tokenizer(WordLevel(ID, "t0"))
    words.pre_tokenizer = WhitespaceSplit()
    words.add_special_tokens(_SPECIAL)
    return words


def _wrapped(**named):
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), pad_token="t0", extra_special_tokens=named)


def _idefics3(**text):
    config = tf.Idefics3Config(
        text_config=SHAPE | {"model_type": "llama"} | text,
        vision_config=_EYE,
        image_token_id=ID["<image>"],
        pad_token_id=0,
    )
    eye = tf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    return config, tf.Idefics3Processor(eye, _wrapped(), image_seq_len=16)


def _gemma3(**changes):
    text = SHAPE | {"head_dim": 8, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    text |= changes
    tokens = {"boi_token_index": ID["<start>"], "eoi_token_index": ID["<end>"], "image_token_index": ID["<soft>"]}
    config = tf.Gemma3Config(text_config=text, vision_config=_EYE, mm_tokens_per_image=16, **tokens)
    words = _wrapped(boi_token="<start>", eoi_token="<end>", image_token="<soft>")
    eye = tf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return config, tf.Gemma3Processor(eye, words, image_seq_length=16)


def _gemma4(**changes):
    text = SHAPE | {"head_dim": 32, "global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"sliding_window": 24, "vocab_size_per_layer_input": VOCABULARY} | changes
    vision = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 64}
    tokens = {"boi_token_id": ID["<start>"], "eoi_token_id": ID["<end>"], "image_token_id": ID["<soft>"]}
    config = tf.Gemma4Config(text_config=text, vision_config=vision, **tokens)
    sound = dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|AUDIO|>")
    words = _wrapped(boi_token="<start>", eoi_token="<end>", image_token="<soft>", **sound)
    eye = tf.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    return config, without_video_processor(tf.Gemma4Processor)(tf.Gemma4AudioFeatureExtractor(), eye, words, None)


def _mistral3(**changes):
    text = SHAPE | {"model_type": "mistral", "head_dim": 32} | changes
    config = tf.Mistral3Config(
        text_config=text, vision_config=_EYE | {"head_dim": 8, "image_size": 64}, image_token_index=ID["<image>"]
    )
    eye = tf.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=4)
    tokens = {"image_token": "<image>", "image_break_token": "<soft>", "image_end_token": "<end>"}
    return config, tf.PixtralProcessor(eye, _wrapped(), patch_size=4, spatial_merge_size=2, **tokens)


_QWEN_TOKENS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<start>"],
    "vision_end_token_id": ID["<end>"],
}
_MROPE = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_QWEN3_EYE = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN3_EYE |= {"patch_size": 14, "num_position_embeddings": 16}


def _qwen(config_class, processor_class, text, vision):
    config = config_class(
        text_config=SHAPE | {"rope_parameters": dict(_MROPE)} | text, vision_config=vision, **_QWEN_TOKENS
    )
    return config, without_video_processor(processor_class)(tf.Qwen2VLImageProcessorPil(), _wrapped())


def _qwen2_vl():
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    return _qwen(tf.Qwen2VLConfig, tf.Qwen2VLProcessor, {}, vision)


def _qwen3_vl():
    return _qwen(tf.Qwen3VLConfig, tf.Qwen3VLProcessor, {"head_dim": 8}, _QWEN3_EYE | {"deepstack_visual_indexes": [0]})


def _qwen3_5(**changes):
    text = {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    text |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return _qwen(tf.Qwen3_5Config, tf.Qwen3VLProcessor, text | changes, _QWEN3_EYE)


def _qwen2_audio():
    ear = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "num_mel_bins": 16}
    config = tf.Qwen2AudioConfig(
        text_config=SHAPE | {"model_type": "qwen2"},
        audio_config=ear | {"max_source_positions": 100},
        audio_token_index=ID["<|AUDIO|>"],
    )
    return config, tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=16, chunk_length=2), _wrapped())


_BUILDERS = {
    build.__name__[1:]: build
    for build in (_idefics3, _gemma3, _gemma4, _mistral3, _qwen2_vl, _qwen3_vl, _qwen3_5, _qwen2_audio)
}


def save_media_model(model_type, folder, text):
    """Returns transformers' own model and processor. `text` changes the language model's config."""
    torch.manual_seed(0)
    config, processor = _BUILDERS[model_type](**text)
    model = tf.AutoModelForMultimodalLM.from_config(config).eval()
    for parameter in model.parameters():  # As initialized, attention is almost uniform, and would hide mistakes.
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
