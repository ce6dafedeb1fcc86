"""Hub models, against their own processors."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from exact import audit
from PIL import Image
from sklearn.datasets import load_sample_image

import unmask
from unmask.models.class_names import ClassNames
from unmask.models.loading import load_model
from unmask.models.preprocessing import NotCopied, copied

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
PHOTO = Image.fromarray(load_sample_image("china.jpg")[3:400, 100:621])
X = torch.tensor(np.array(PHOTO)).permute(2, 0, 1)[None] / 255


def levels_apart(steps, expected):
    seen = steps.resize(X).flip([1] * steps.reversed_channels)
    mean, std = (torch.tensor(own).view(-1, 1, 1) for own in (steps.mean, steps.std))
    return float(255 * (seen - (expected * std + mean)).abs().mean())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        *((family, {}) for family in ("ViT", "Bit", "Levit", "DeiT", "MobileNetV2", "PoolFormer")),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {"resample": 3}),
    ],
)
def test_a_processor_is_copied(family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)

    def processed(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    assert levels_apart(copied(processed, ([0.0], [1.0])), processed(PHOTO)) < 0.5


def test_a_processor_that_pads_is_not_copied():
    with pytest.raises(NotCopied):
        copied(timm.data.create_transform(64, crop_mode="border"), ([0.0], [1.0]))


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"])
@pytest.mark.slow
def test_a_timm_model_has_its_preprocessing_and_knows_its_classes(name, tmp_path):
    try:
        network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(PHOTO)[None]
    model = load_model(name)
    assert levels_apart(model.steps, expected) < 0.5
    assert model(X).argmax() == network(expected).argmax()
    spellings = ["Golden_Retriever", "n02099601", "n02099601-golden_retriever", "tabby cat", "jack-o-lantern"]
    assert [*map(model.class_names.column, spellings)] == [207, 207, 207, 281, 607]


@pytest.fixture
def saved(tmp_path):
    labels = {0: "tabby, tabby cat", 1: "crane", 2: "crane", 3: "sea lion"}
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8, id2label=labels)
    network = transformers.AutoModelForImageClassification.from_config(config)
    network.classifier[1].bias.data = torch.tensor([0, 0, 0, 100.0])
    network.save_pretrained(tmp_path / "hub")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path / "hub")
    return f"hf:{tmp_path / 'hub'}"


def test_a_folder_of_named_classes_needs_no_list(saved, tmp_path):
    for name in ("Sea_Lion", "tabby cat"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        PHOTO.resize((40, 32)).save(tmp_path / "photos" / name / "a.png")
    report = audit(saved, 0.01, tmp_path / "photos", None, attack="fgsm", out=tmp_path / "out")
    assert [(row.label, row.status) for row in report.rows] == [("3", "robust"), ("0", "clean_wrong")]
    assert report.subject.class_names == {"0": "tabby", "3": "sea lion"}
    assert unmask.verify(tmp_path / "out", saved, tmp_path / "photos")


@pytest.mark.parametrize(
    ("name", "message"), [("crane", r"may be 1 \(crane\) or 2"), ("seal lion", "such as 'sea lion'")]
)
def test_a_class_that_the_hub_does_not_settle(name, message):
    with pytest.raises(unmask.InputError, match=message):
        ClassNames([["tabby, tabby cat"], ["crane"], ["crane"], ["sea lion"]]).column(name)


def test_a_hub_model_takes_a_checkpoint_of_its_own(tmp_path):
    tuned = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(tuned.state_dict(), tmp_path / "tuned.pth")
    model = load_model("timm:test_resnet", model_args={"num_classes": 3}, weights=tmp_path / "tuned.pth")
    assert (model.class_names, model.network.fc.bias.tolist()) == (None, tuned.fc.bias.tolist())


def test_models_that_are_no_image_classifiers(tmp_path):
    transformers.ResNetModel(transformers.ResNetConfig(depths=[1], hidden_sizes=[8])).save_pretrained(tmp_path)
    with pytest.raises(unmask.InputError, match="no weights for classifier"):
        load_model(f"hf:{tmp_path}")
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(unmask.InputError, match="cannot attack text"):
        load_model(f"hf:{tmp_path}")


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def vit(folder, labels=("cat", "dog", "owl"), variant=None, mean=0.5, **settings):
    """Saves a fresh classifier, and returns its logits for the pictures."""
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate(labels)), **SMALL, **settings)
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained(folder, variant=variant)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[mean] * 3).save_pretrained(folder)
    return network((PICTURES - mean) / 0.5).logits


def answers(model, expected):
    return torch.allclose(model(PICTURES), expected, atol=1e-5)


@pytest.mark.slow
def test_loading_arguments_reach_the_weights_and_the_processor(tmp_path):
    home = tmp_path / "models--me--pets"
    (home / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("old", "b" * 40)):
        (home / "refs" / revision).write_text(commit)
        vit(home / "snapshots" / commit)
        vit(home / "snapshots" / commit / "best")
    expected = vit(home / "snapshots" / commit / "best", variant="ema", mean=0.2, problem_type="regression")
    where = {"revision": "old", "subfolder": "best", "variant": "ema", "cache_dir": str(tmp_path)}
    model = load_model("hf:me/pets", model_args=where | {"local_files_only": True})
    assert answers(model, expected) and model.problem_type == "regression"
    with pytest.raises(unmask.InputError, match="revison"):
        load_model(f"hf:{home / 'snapshots' / commit}", model_args={"revison": "old"})


@pytest.mark.slow
def test_a_fine_tuned_vit_loads_as_transformers_saved_it(tmp_path):
    vit(tmp_path / "base")
    expected, weights = vit(tmp_path / "tuned", ("eel", "cat")), tmp_path / "tuned" / "model.safetensors"
    model = load_model(f"hf:{tmp_path / 'base'}", weights=weights)
    assert answers(model, expected) and model.class_names.column("cat") == 1

    saved = safetensors.torch.load_file(weights)
    torch.save({"state_dict": {f"0.{name}": value for name, value in saved.items()}}, tmp_path / "last.ckpt")
    blank = torch.nn.Sequential(transformers.ViTForImageClassification(model.network.config)).eval()
    assert torch.allclose(load_model(blank, weights=tmp_path / "last.ckpt")(2 * PICTURES - 1).logits, expected)
    query = next(name for name in saved if "query.weight" in name)
    faulty = {
        "lacks": {name: value for name, value in saved.items() if name != query},
        "stray 'vit.extra'": saved | {"vit.extra": saved[query]},
        "does not fit": saved | {query: saved[query][:4]},
    }
    for words, state in faulty.items():
        torch.save(state, tmp_path / "w.pt")
        with pytest.raises(unmask.InputError, match=words):
            load_model(f"hf:{tmp_path / 'tuned'}", weights=tmp_path / "w.pt")


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_model_of_images_and_text_embeds_by_its_image_tower(family, tmp_path):
    vision = SMALL | {"image_size": 16, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=SMALL, vision_config=vision)
    (network := transformers.AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    expected = network(input_ids=torch.ones(1, 2).long(), pixel_values=2 * PICTURES - 1).image_embeds
    embedded = load_model(f"hf:{tmp_path}", embeds=True)(PICTURES)
    assert torch.allclose(torch.nn.functional.normalize(embedded), expected, atol=1e-4)
