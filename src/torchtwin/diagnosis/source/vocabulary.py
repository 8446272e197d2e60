"""The names in PyTorch's and NumPy's interfaces that several rules need to know."""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FILLS = words("zeros ones full empty arange eye zeros_like ones_like full_like empty_like")
FACTORIES = FILLS | words("linspace logspace tril_indices triu_indices hann_window hamming_window")
RANDOM_FACTORIES = words("rand randn randint randperm normal rand_like randn_like randint_like")
RANDOM = RANDOM_FACTORIES | words(
    "bernoulli multinomial poisson dropout random choice choices sample shuffle uniform permutation integers "
    "randrange gauss uniform_ normal_ bernoulli_ random_ exponential_ standard_normal gumbel_softmax"
)
LEGACY_CONSTRUCTORS = {
    "Tensor": "float32",
    "FloatTensor": "float32",
    "DoubleTensor": "float64",
    "HalfTensor": "float16",
    "LongTensor": "int64",
    "IntTensor": "int32",
    "ShortTensor": "int16",
    "ByteTensor": "uint8",
    "BoolTensor": "bool",
}
CONSTRUCTORS = words("tensor as_tensor asarray from_numpy") | frozenset(LEGACY_CONSTRUCTORS)
CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
CASTS |= {"long": "int64", "int": "int32", "bool": "bool", "byte": "uint8"}
VIEWS = frozenset(CASTS) | words(
    "view view_as reshape reshape_as flatten ravel squeeze unsqueeze expand expand_as t transpose permute "
    "narrow select split chunk unbind diagonal contiguous detach to cpu cuda type type_as numpy as_tensor "
    "asarray from_numpy Variable movedim unfold"
)
"""Their result may share memory with their input."""
CONCATENATIONS = words("cat concat concatenate hstack vstack")
LIST_CHANGES = words("append extend insert pop remove clear sort reverse update fill setdefault add")
READ_ONLY_BUILTINS = words(
    "len int float bool str repr print range min max sum abs round isinstance any all sorted format divmod set"
)
NOT_TENSORS = words(
    "device finfo iinfo is_tensor no_grad enable_grad inference_mode autocast manual_seed seed load save Size "
    "Generator get_default_dtype is_grad_enabled is_autocast_enabled is_floating_point is_complex numel equal "
    "allclose compile get_autocast_dtype get_autocast_gpu_dtype promote_types result_type set_grad_enabled "
    "broadcast_shapes vmap get_default_device"
)
"""Functions at the top of `torch` that give something else."""
SEVERAL_RESULTS = words("split chunk unbind meshgrid topk sort svd broadcast_tensors tensor_split var_mean")
REDUCTIONS = words("sum mean max min any all norm std var prod argmax argmin count_nonzero median")
TENSOR_ONLY_METHODS = words(
    "unsqueeze masked_fill cuda detach softmax log_softmax permute contiguous expand_as view_as type_as long "
    "new_zeros new_ones new_full index_select clamp isnan isinf isfinite sigmoid"
)
