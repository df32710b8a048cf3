"""Inputs for a tiny model of any architecture, with an image where it takes one."""

import re

import torch
from architectures import IMAGE_TYPES, WIDTH

TEXT = torch.randint(3, 100, (1, 8), generator=torch.Generator().manual_seed(1))
WITHOUT_IMAGE = {"evolla", "mistral4"}  # They are in that table, and take none.


def _pictures(config):
    """Each way that models take one image, since their processors need files from the hub."""
    vision = getattr(getattr(config, "encoder", config), "vision_config", None) or config
    first = lambda own: own[0] if isinstance(own, list | tuple) else own  # noqa: E731
    patch = first(getattr(vision, "patch_size", 14))
    size = first(getattr(vision, "image_size", None) or getattr(vision, "input_size", 8 * patch))
    frames = getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", 1))
    grid, sizes = torch.tensor([[1, 4, 4]]), torch.tensor([[size, size]])
    yield (16, 3 * frames * patch**2), {"image_grid_thw": grid}
    yield (16, 3, patch, patch), {"image_grid_thw": grid}
    yield (1, 16, 3, patch, patch), {"image_grid_thw": grid}
    yield (1, 3, size, size), {}
    yield (1, 3, 8 * patch, 8 * patch), {"image_sizes": torch.tensor([[8 * patch, 8 * patch]])}
    yield (1, 1, 3, size, size), {}
    yield (1, 3, size, size), {"image_sizes": sizes}
    yield (1, 3, 3, size, size), {"image_sizes": sizes}
    yield (1, 2, 3, size, size), {"image_sizes": sizes}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    yield (1, 36, 3 * patch**2), {"image_position_ids": places}
    mask, square = torch.ones(1, 16, dtype=torch.int), torch.tensor([[4, 4]])
    yield (1, 16, 3 * patch**2), {"pixel_attention_mask": mask, "spatial_shapes": square}
    yield (16, 3 * patch**2), {"image_grid_thw": grid, "image_merge_sizes": torch.tensor([2])}
    yield (1, frames, patch, patch, 3), {}
    yield (1, 4, 3, size, size), {}
    yield (1, 3, patch, 64 * patch), {"target_sizes": torch.tensor([[8, 8]])}
    tiles = getattr(vision, "max_num_tiles", 1)
    ratios = {"aspect_ratio_ids": torch.tensor([[1]]), "aspect_ratio_mask": torch.ones(1, 1, tiles)}
    yield (1, 1, tiles, 3, size, size), ratios


def _with_image(config, picture, count):
    keys = ("image_token_id", "image_token_index")
    token = next((own for key in keys if (own := getattr(config, key, 0))), 100)
    ids = torch.cat((TEXT[:, :2], torch.full((1, count), token), TEXT[:, 2:]), 1)
    yield picture | _text(config, ids)
    yield picture | _text(config, ids) | {"mm_token_type_ids": (ids == token).int()}


def _text(config, ids):
    decoder = {"decoder_input_ids": TEXT} if config.is_encoder_decoder else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | decoder


def logits_of(model, inputs):
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)  # A diffusion model starts from noise.
        return model(**inputs, use_cache=False).logits


def _unusual_picture(name):
    """For models that name their image otherwise, or want more beside it."""
    image, marked = torch.randn(1, 3, 224, 224), torch.tensor([[0, 1, 1, *6 * [0]]])
    patches = torch.cat((torch.ones(1, 4, 2), torch.randn(1, 4, WIDTH)), -1)
    return {
        "deepseek_vl_hybrid": {"high_res_pixel_values": torch.randn(1, 3, 128, 128)},
        "fuyu": {"image_patches": torch.randn(1, 1, 2700)},
        "idefics": {"image_attention_mask": torch.ones(1, 9, 1, dtype=torch.bool)},
        "instructblip": {"qformer_input_ids": TEXT},
        "instructblipvideo": {"qformer_input_ids": TEXT},
        "kosmos-2": {"image_embeds_position_mask": marked},
        "kosmos-2.5": {"image_embeds_position_mask": marked, "flattened_patches": patches},
        "pix2struct": {"flattened_patches": patches},
        "udop": {"bbox": torch.zeros(1, 9, 4)},
        "video_llava": {"pixel_values_images": image},
    }.get(name, {})


def inputs_for(name, model):
    """With an image that moves the logits, if the model takes one."""
    config = model.config
    if name not in IMAGE_TYPES or name in WITHOUT_IMAGE:
        return _text(config, TEXT)
    errors = []
    for shape, rest in _pictures(config):
        picture = {"pixel_values": torch.randn(shape)} | rest | _unusual_picture(name)
        key = [
            key for key in picture if key.startswith(("pixel_values", "flattened", "image_patches"))
        ][-1]
        counts = [1]
        for count in counts:
            for inputs in _with_image(config, picture, count):
                try:
                    other = inputs | {key: inputs[key].abs()}
                    if not torch.equal(logits_of(model, inputs), logits_of(model, other)):
                        return inputs
                except Exception as error:
                    errors.append(f"{shape} {count}: {error!r:.130}")
                    # A model that wants another number of image tokens says how many.
                    if count == 1 and re.search(
                        "(?i)(image|video|multimodal).*(tokens|features)", str(error)
                    ):
                        said = [int(own) for own in re.findall(r"\d+", str(error))]
                        said += [own // WIDTH for own in said] + [8, 128]
                        counts += sorted({own for own in said if 1 < own < 4000} - {*counts})
    raise ValueError("no image suits it: " + "\n    ".join(dict.fromkeys(errors)))
