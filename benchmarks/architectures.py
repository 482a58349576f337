"""Whether the stored graph runs real architectures: small instances from four libraries, with random weights.

python benchmarks/architectures.py [PART_OF_A_NAME ...]

It needs timm, torchvision, monai, einops and transformers. Each model is written to a log, read back, and compared
with the module in its outputs and in the gradient of its weights, on a batch of another size than the example's.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import monai.networks.nets as medical
import timm
import torch
import torchvision
import transformers
from torch import nn

from flaudit.aggregation import Aggregation
from flaudit.errors import FlauditError
from flaudit.model.export import analysis_copy
from flaudit.model.logits import logits_among
from flaudit.model.network import Network, agrees
from flaudit.model.preamble import preamble_of
from flaudit.model.tensors import to_numpy
from flaudit.roundlog import RoundLog, create_log

Entry = tuple[Callable[[], nn.Module], tuple[int, ...]]
"""How to build a model, and the shape of one input. A shape with one short axis means tokens."""
PHOTO, LARGER, VOLUME, SLICE, TEXT = (3, 32, 32), (3, 64, 64), (1, 16, 16, 16), (1, 32, 32), (8,)
WORDS = 40


def _timm(name: str, shape: tuple[int, ...] = PHOTO, **sizes: Any) -> tuple[str, Entry]:
    return f"timm {name}", (partial(timm.create_model, name, num_classes=3, **sizes), shape)


def _built(kind: Callable[..., nn.Module], shape: tuple[int, ...], *args: Any, **sizes: Any) -> tuple[str, Entry]:
    return f"{kind.__module__.partition('.')[0]} {kind.__name__}", (partial(kind, *args, **sizes), shape)


def _transformer(name: str, shape: tuple[int, ...] = TEXT, **sizes: Any) -> tuple[str, Entry]:
    def build() -> nn.Module:
        kind = getattr(transformers, name)
        usual = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        usual |= {"num_key_value_heads": 1, "vocab_size": WORDS, "pad_token_id": 0, "use_cache": False}
        return kind(kind.config_class(**usual | {"num_labels": 3} | sizes))

    return f"transformers {name}", (build, shape)


def _deeplab() -> nn.Module:
    segmentation = torchvision.models.segmentation.deeplabv3
    return segmentation.DeepLabV3(
        nn.Sequential(nn.Conv2d(3, 8, 3, 4), _Named()), segmentation.DeepLabHead(8, 3), nn.Conv2d(8, 3, 1)
    )


class _Named(nn.Module):
    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"out": features, "aux": features}


vision, ONES = torchvision.models, (1, 1, 1, 1)
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}
MODELS: dict[str, Entry] = dict(
    [
        *map(_timm, ("test_resnet", "test_efficientnet", "test_efficientnet_evos", "test_byobnet", "test_nfnet")),
        *map(_timm, ("test_convnext", "test_mambaout")),
        _timm("convnextv2_atto", depths=ONES, dims=(8, 8, 8, 8)),
        _timm("vit_tiny_patch16_224", img_size=32, depth=1),
        _timm("deit_tiny_distilled_patch16_224", img_size=32, depth=1),
        _timm("beit_base_patch16_224", img_size=32, depth=1, embed_dim=24),
        _timm("eva02_tiny_patch14_224", (3, 28, 28), img_size=28, depth=1),
        _timm("mixer_s16_224", img_size=32),
        _timm("pvt_v2_b0", depths=ONES),
        _timm("xcit_nano_12_p16_224", depth=1),
        _timm("swin_tiny_patch4_window7_224", img_size=32, window_size=2, **SWIN),
        _timm("swinv2_tiny_window8_256", img_size=32, window_size=2, **SWIN),
        _timm("mobilevit_xxs", LARGER),
        _built(vision.ResNet, PHOTO, vision.resnet.BasicBlock, ONES),
        _built(vision.DenseNet, PHOTO, 4, (1, 1), 8),
        _built(vision.ShuffleNetV2, PHOTO, (2, 1, 1), (8, 8, 8, 8, 8)),
        _built(vision.squeezenet1_1, PHOTO, num_classes=3),
        _built(vision.mobilenet_v3_small, PHOTO, width_mult=0.25),
        _built(vision.VisionTransformer, PHOTO, 32, 8, 1, 2, 16, 16),
        _built(vision.SwinTransformer, PHOTO, [4, 4], window_size=[3, 3], **SWIN),
        ("torchvision DeepLabV3", (_deeplab, PHOTO)),
        _built(medical.UNet, VOLUME, 3, 1, 2, (4, 8, 8), (2, 2), num_res_units=1),
        _built(medical.BasicUNet, (1, 35, 35), 2, features=(4,) * 6),
        _built(medical.AttentionUnet, SLICE, 2, 1, 2, (4, 8, 8), (2, 2)),
        _built(medical.DynUNet, VOLUME, 3, 1, 2, (3, 3, 3), (1, 2, 2), (2, 2), (4, 4, 4)),
        _built(medical.SegResNet, VOLUME, blocks_down=(1, 1), blocks_up=(1,)),
        _built(medical.SegResNetDS, VOLUME, init_filters=4, blocks_down=(1, 1)),
        _built(medical.VNet, SLICE, 2, 1, 2),
        _built(medical.DenseNet, VOLUME, 3, 1, 2, 4, 4, (1, 1)),
        *(
            (
                f"monai ResNet, shortcut {kind}",
                (partial(medical.ResNet, "basic", ONES, (4, 4, 8, 8), 3, 1, shortcut_type=kind), VOLUME),
            )
            for kind in "AB"
        ),
        _built(medical.SwinUNETR, (1, 64, 64), 1, 2, depths=(2, 1, 1, 1), feature_size=12, spatial_dims=2),
        _built(medical.ViT, VOLUME, 1, 16, 8, 12, 12, 1, 2, classification=True),
        _built(medical.UNETR, SLICE, 1, 2, 32, 2, 8, 8, 2, spatial_dims=2),
        *(
            _transformer(f"{kind}ForSequenceClassification")
            for kind in ("Bert", "Roberta", "DistilBert", "MPNet", "ModernBert", "GPT2", "Llama", "Bloom", "Falcon")
        ),
        _transformer("DebertaV2ForSequenceClassification", relative_attention=True, position_buckets=4),
        _transformer("XLNetForSequenceClassification", d_head=8, d_inner=16),
        _transformer("MixtralForSequenceClassification", num_local_experts=2),
        _transformer("MambaForCausalLM"),
        _transformer("BeitForImageClassification", PHOTO, image_size=32, use_relative_position_bias=True),
        _transformer("SegformerForSemanticSegmentation", PHOTO, depths=ONES, num_attention_heads=ONES),
        _transformer("Wav2Vec2ForSequenceClassification", (800,), conv_dim=(4,) * 7),
    ]
)


def check(build: Callable[[], nn.Module], shape: tuple[int, ...]) -> str:
    """Return what happens to one model."""
    torch.manual_seed(0)
    module = build()
    inputs = torch.randint(3, WORDS, (4, *shape)) if shape == TEXT else torch.randn(4, *shape)
    for parameter in module.parameters():  # Many start with zeros, which would hide whole branches.
        parameter.data += 0.02 * torch.randn_like(parameter)
    with tempfile.TemporaryDirectory() as folder:
        with create_log(Path(folder, "log"), preamble_of(module, inputs[:1].numpy(), Aggregation())) as writer:
            writer.commit(0, writer.layout.pack({name: to_numpy(one) for name, one in module.state_dict().items()}))
        with RoundLog(Path(folder, "log")) as log:
            network, weights = Network(log), torch.tensor(log.model(0), requires_grad=True)
    module = analysis_copy(module)
    found, expected = network.outputs(weights)(inputs), logits_among(module(inputs))
    (found.square().sum() + expected.square().sum()).backward()
    trained = (one for one in module.parameters() if one.requires_grad)
    gradient = torch.cat([(0 * one if one.grad is None else one.grad).flatten() for one in trained])
    return "agrees" if agrees(found, expected) and agrees(weights.grad[: len(gradient)], gradient) else "DIFFERS"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Model | Its graph |\n|---|---|")
    for name, entry in MODELS.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            try:
                result = check(*entry)
            except FlauditError as error:
                result = str(error)
            print(f"| {name} | {result} |", flush=True)
