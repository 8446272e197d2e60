"""diffusers pipelines with no weights. Their sizes are those of the published configs, or the classes' own defaults."""

from functools import partial
from typing import NamedTuple

import diffusers as d


class Pipeline(NamedTuple):
    make: object
    text: tuple[int, int]
    """The tokens of an encoded prompt, and their width."""
    side: int = 0
    """Of its default image, for the runs that record no size."""
    pooled: int = 0
    masked: bool = False
    guided: bool = True
    """It runs a negative prompt too."""


def vae(channels=4, **more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return d.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=channels,
        **blocks,
        **more,
    )


def without(*names):
    return dict.fromkeys(
        f"{part}{suffix}" for suffix in ("", *names) for part in ("text_encoder", "tokenizer")
    )


def stable_diffusion(**unet):
    parts = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    scheduler = d.DDIMScheduler(steps_offset=1, clip_sample=False)
    return d.StableDiffusionPipeline(
        vae=vae(), unet=d.UNet2DConditionModel(**unet), scheduler=scheduler, **parts, **without()
    )


def sdxl():
    unet = d.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return d.StableDiffusionXLPipeline(
        vae=vae(), unet=unet, scheduler=d.EulerDiscreteScheduler(), add_watermarker=False, **without("_2")
    )


def sd3(size, **more):
    sizes = {"num_layers": size, "num_attention_heads": size, "caption_projection_dim": 64 * size}
    return d.StableDiffusion3Pipeline(
        transformer=d.SD3Transformer2DModel(**sizes, pos_embed_max_size=192, **more),
        scheduler=d.FlowMatchEulerDiscreteScheduler(),
        vae=vae(16, shift_factor=0.06),
        **without("_2", "_3"),
    )


def flux():
    return d.FluxPipeline(
        transformer=d.FluxTransformer2DModel(guidance_embeds=True),
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae(16, shift_factor=0.1),
        **without("_2"),
    )


def pixart():
    transformer = d.PixArtTransformer2DModel(caption_channels=4096, use_additional_conditions=False)
    return d.PixArtSigmaPipeline(
        transformer=transformer, vae=vae(), scheduler=d.DPMSolverMultistepScheduler(), **without()
    )


def wan(**sizes):
    transformer, scheduler = d.WanTransformer3DModel(**sizes), d.FlowMatchEulerDiscreteScheduler()
    return d.WanPipeline(transformer=transformer, vae=d.AutoencoderKLWan(), scheduler=scheduler, **without())


def cogvideo():
    transformer, scheduler = d.CogVideoXTransformer3DModel(), d.CogVideoXDDIMScheduler()
    return d.CogVideoXPipeline(
        transformer=transformer, vae=d.AutoencoderKLCogVideoX(), scheduler=scheduler, **without()
    )


SD2 = {"cross_attention_dim": 1024, "attention_head_dim": (5, 10, 20, 20), "use_linear_projection": True}
PIPELINES = {
    "prompthero/openjourney-v4": Pipeline(
        partial(stable_diffusion, sample_size=64, cross_attention_dim=768), (77, 768), 512
    ),
    "stabilityai/stable-diffusion-2-1": Pipeline(
        partial(stable_diffusion, sample_size=96, **SD2), (77, 1024), 768
    ),
    "stabilityai/stable-diffusion-xl-base-1.0": Pipeline(sdxl, (77, 2048), 1024, 1280),
    "stabilityai/stable-diffusion-3-medium-diffusers": Pipeline(partial(sd3, 24), (154, 4096), 1024, 2048),
    "stabilityai/stable-diffusion-3.5-medium": Pipeline(
        partial(sd3, 24, qk_norm="rms_norm", dual_attention_layers=tuple(range(13))), (333, 4096), pooled=2048
    ),
    "stabilityai/stable-diffusion-3.5-large": Pipeline(
        partial(sd3, 38, qk_norm="rms_norm"), (333, 4096), pooled=2048
    ),
    "black-forest-labs/FLUX.1-dev": Pipeline(flux, (512, 4096), pooled=768, guided=False),
    "PixArt-alpha/PixArt-Sigma-XL-2-1024-MS": Pipeline(pixart, (300, 4096), masked=True),
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": Pipeline(
        partial(wan, num_attention_heads=12, num_layers=30, ffn_dim=8960), (512, 4096)
    ),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": Pipeline(wan, (512, 4096)),
    "zai-org/CogVideoX-2b": Pipeline(cogvideo, (226, 4096)),
}
