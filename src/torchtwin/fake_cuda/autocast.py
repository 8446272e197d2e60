"""CUDA's autocast rules. PyTorch's own look at a tensor's real device, and so pass the fake one by.

The lists follow ATen/autocast_mode.h in all the supported releases together. The dispatcher says which entries
the installed one has, and a test checks that it has no others.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtwin.fake_cuda.operations import map_tensors, tensors_in
from torchtwin.fake_cuda.overrides import Overrides
from torchtwin.fake_cuda.placement import index_of
from torchtwin.patches import Function, Patches
from torchtwin.torch_private.operators import DispatchKey, has_kernel, is_registered

POLICIES = {
    "lower": """_convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose
        prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
        linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
        rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention _cudnn_rnn""",
    "float32": """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
        pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
        frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss
        nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
        margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim linalg_matrix_sqrth""",
    "float32_result": """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList""",
    "widest": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
    "banned": "binary_cross_entropy",
}


def cast_as_cuda_does(overrides: Overrides, patches: Patches) -> None:
    autocast = _Autocast()
    for policy, names in POLICIES.items():
        for name in filter(is_cast, names.split()):
            overrides.add(name, partial(autocast.run, policy, name))

    def clearing(clear: Function) -> Function:
        def cleared() -> None:
            autocast.weights.clear()
            clear()

        return cleared

    patches.wrap(torch, "clear_autocast_cache", clearing)


def is_cast(name: str) -> bool:
    if name == "_cudnn_rnn":  # its rule is compiled only into CUDA builds
        return True
    return is_registered(f"aten::{name}", "") and has_kernel(f"aten::{name}", DispatchKey.AutocastCUDA)


class _Autocast:
    def __init__(self) -> None:
        self.weights: dict[int, tuple[Tensor, Tensor]] = {}
        """Each with its cast, which is kept until the outermost autocast block ends."""

    def run(self, policy: str, name: str, call: Function, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_autocast_enabled("cuda"):
            return call(*args, **kwargs)
        if policy == "banned":
            raise RuntimeError(f"{name} is unsafe to autocast. Use binary_cross_entropy_with_logits.")
        torch.set_autocast_enabled("cuda", False)
        try:
            if policy != "float32_result":
                args = map_tensors(args, partial(self._cast, _dtype_for(policy, args)))
                # Casting may have turned autograd on or off for the call, so it starts from the top again.
                return _operator(name)(*args, **kwargs)
            positional_dtype = name.endswith("softmax.int")
            given = args[2:] if positional_dtype else kwargs.get("dtype")
            if _is_eligible(args[0]) and not given:
                args, kwargs = args, {**kwargs, "dtype": torch.float32}
            return call(*args, **kwargs)
        finally:
            torch.set_autocast_enabled("cuda", True)

    def _cast(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
        if not (is_weight and not tensor._is_view() and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if id(tensor) not in self.weights or self.weights[id(tensor)][1].dtype != dtype:
            with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
                self.weights[id(tensor)] = (tensor, tensor.to(dtype))
        return self.weights[id(tensor)][1]


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _dtype_for(policy: str, args: tuple[Any, ...]) -> torch.dtype:
    is_wide = policy == "widest" and any(
        t.dtype == torch.float32 and _is_eligible(t) for t in tensors_in(args)
    )
    return torch.float32 if policy == "float32" or is_wide else torch.get_autocast_dtype("cuda")


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and index_of(tensor) is not None
