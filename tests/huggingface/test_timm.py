"""A checkpoint of timm as the base, trained as it is or through transformers. These tests need that library."""

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from flaudit.model.huggingface.saving import save_folder
from flaudit.model.samples import load_samples
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation

timm = pytest.importorskip("timm")


def save_base(site, name):
    timm.models.save_for_hf(timm.create_model(name), site.base, safe_serialization=True)


def load(folder, is_wrapped):
    if is_wrapped:
        options = {"num_labels": 4, "ignore_mismatched_sizes": True}
        return transformers.AutoModelForImageClassification.from_pretrained(folder, **options).eval()
    return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=4).eval()


def logits(model, inputs):
    return getattr(output := model(inputs), "logits", output).detach()


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["timm", "transformers"])
@pytest.mark.parametrize(
    ("name", "layer", "head"), [("test_resnet", "conv2", "fc"), ("test_vit", "qkv", "head"), ("test_resnet", "", "")]
)
def test_photo_gets_the_live_models_answer_and_the_saved_model_loads(site, name, layer, head, is_wrapped):
    save_base(site, name)
    model = load(site.base, is_wrapped)
    if layer:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[layer], modules_to_save=[head])).eval()

    def save_state(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), f"{path}.pt")

    is_folder = layer or is_wrapped
    site.federate(model, clients="a", save=None if is_folder else save_state)
    files = {} if is_folder else {"global_": "global_{round}.pt", "client": "round_{round}/{client}.pt"}
    site.convert(**files, base=None if is_wrapped else str(site.base))
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))
    photo.save(site.folder / "photo.png")
    with RoundLog(site.log) as log:
        inputs = torch.from_numpy(load_samples(site.folder / "photo.png", log.run))
        save_folder(site.folder / "out", log.run, log.run.pretrained, log.layout.unpack(log.state(1), log.frozen()))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(load(site.base, False)))
    torch.testing.assert_close(inputs[0], transform(photo))
    torch.testing.assert_close(site.outputs(inputs), logits(model, inputs), atol=1e-4, rtol=1e-4)
    if layer:
        saved = peft.PeftModel.from_pretrained(load(site.base, is_wrapped), site.folder / "out")
    else:
        saved = load(site.folder / "out", is_wrapped)
    torch.testing.assert_close(logits(saved, inputs), logits(model, inputs))


def test_simulation_trains_an_adapter_and_a_new_head(site):
    save_base(site, "test_resnet")
    np.savez(site.folder / "photos.npz", x=np.random.default_rng(0).random((30, 3, 8, 8)), y=np.arange(30) % 3)
    federation = Federation(dataset=str(site.folder / "photos.npz"), base=str(site.base), lora=2, clients=2, rounds=1)
    simulate(site.log, federation, Attack(attack="none"))
    with RoundLog(site.log) as log:
        assert log.layout.unpack(log.state(1), {})["base_model.model.timm_model.fc.weight"].shape[0] == 3
        assert not np.array_equal(log.model(0), log.model(1))
