"""Small steps that each use one feature of PyTorch, with operators that a CPU must run for them."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support import trainer

CASES = {}


def case(*expected_ops):
    def register(make):
        CASES[make.__name__] = (make, expected_ops)

    return register


def training(model, loss_of, kind=torch.optim.SGD, **options):
    return trainer(model, loss_of, kind(model.parameters(), lr=0.01, **options))


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4))


def plain_loss(model):
    return model(torch.randn(4, 8)).square().mean()


@case("aten::_amp_foreach_non_finite_check_and_unscale_", "aten::_to_copy")
def autocast_with_a_scaler():
    device = torch.get_default_device().type
    model, scaler = mlp(), torch.amp.GradScaler(device, init_scale=256)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        with torch.autocast(device, torch.float16):
            loss = plain_loss(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


@case("aten::gelu_backward")
def checkpointing():
    def loss(model):
        x = torch.randn(4, 8, requires_grad=True)
        return (checkpoint(model, x, use_reentrant=False) + checkpoint(model, x, use_reentrant=True)).sum()

    return training(mlp(), loss)


@case("aten::_foreach_addcdiv_")
def foreach_optimizer():
    return training(mlp(), plain_loss, torch.optim.AdamW, foreach=True)


@case("aten::_fused_adamw_")
def fused_optimizer():
    return training(mlp(), plain_loss, torch.optim.AdamW, fused=True)


@case("aten::_coalesce", "aten::sparse_mask")
def sparse_adam():
    model = nn.Embedding(50, 4, sparse=True, padding_idx=0)
    return training(model, lambda m: m(torch.randint(50, (40,))).square().sum(), torch.optim.SparseAdam)


@case("aten::_embedding_bag_backward")
def bags_with_adagrad():
    offsets = torch.tensor([0, 0, 7, 30, 40])
    model = nn.EmbeddingBag(500, 4, mode="sum", sparse=True, include_last_offset=True)
    return training(
        model, lambda m: m(torch.randint(500, (40,)), offsets, torch.rand(40)).sum(), torch.optim.Adagrad
    )


@case("aten::embedding_dense_backward")
def columns_of_ids_for_tables_of_different_sizes():
    ids = torch.stack([torch.randint(rows, (64,)) for rows in (3, 5000)], 1)
    tables = nn.ModuleList([nn.Embedding(3, 4), nn.Embedding(5000, 4)])
    return training(tables, lambda m: sum(table(ids[:, at]).sum() for at, table in enumerate(m)))


@case("aten::nonzero", "aten::index_add_", "aten::bincount", "aten::_unique2")
def experts_with_routing():
    model = nn.ModuleList([nn.Linear(8, 4), *(nn.Linear(8, 8) for _ in range(4))])

    def loss(m):
        x = torch.randn(32, 8)
        weights, chosen = m[0](x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            (rows,) = torch.where(chosen == expert)
            out.index_add_(0, rows, m[expert + 1](x[rows]) * weights[rows, None])
        return (
            out[out > 0].sum() + torch.bincount(chosen).float().std() + x.repeat_interleave(chosen, 0).sum()
        )

    return training(model, loss)


@case("aten::_ctc_loss_backward", "aten::mkldnn_rnn_layer_backward")
def speech_with_padded_labels():
    labels = torch.tensor([[1, 2, 3, -100], [4, -100, -100, -100]])

    def loss(m):
        scores = m(torch.randn(12, 2, 8))[0].log_softmax(-1)
        return functional.ctc_loss(scores, labels[labels >= 0], torch.tensor([12, 9]), (labels >= 0).sum(1))

    return training(nn.LSTM(8, 6), loss)


@case("aten::index_select", "aten::_pack_padded_sequence")
def packed_sequences():
    def loss(m):
        packed = nn.utils.rnn.pack_padded_sequence(
            torch.randn(5, 3, 8), torch.tensor([2, 5, 3], device="cpu"), enforce_sorted=False
        )
        return nn.utils.rnn.pad_packed_sequence(m(packed)[0])[0].sum()

    return training(nn.GRU(8, 4), loss)


@case("aten::convolution_backward", "aten::max_pool2d_with_indices_backward")
def channels_last():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Upsample(None, 1.5)
    )
    images = torch.rand(2, 3, 8, 8).to(memory_format=torch.channels_last)
    return training(model, lambda m: functional.cross_entropy(m(images), torch.randint(4, (2, 4, 4))))


@case("aten::unsqueeze_", "aten::t_")
def aliases_and_reshaping_in_place():
    flat = torch.randn(32)
    first, second = flat[:16].view(4, 4), flat[8:24].view(4, 4)

    def step():
        first.data.mul_(0.5)
        product = (first @ second).unsqueeze_(0)
        second.t_()
        second.t_()
        torch.add(product.data.view(torch.int32), 1, out=torch.empty(0, dtype=torch.int32))

    return step


@case("aten::mm")
def sparse_adjacency():
    dense = (torch.rand(20, 20) < 0.2).float()
    coo, csr = dense.to_sparse(), dense.to_sparse_csr()
    return training(mlp(), lambda m: (coo @ (csr @ m(torch.randn(20, 8)))).sum())


@case("aten::multinomial", "aten::linalg_cholesky_ex", "aten::binary_cross_entropy")
def operators_with_a_domain():
    root, targets = torch.randn(6, 6), torch.rand(6, 6)
    covariance = root @ root.T + torch.eye(6)

    def step():
        torch.multinomial(targets, 2)
        functional.binary_cross_entropy(torch.linalg.cholesky(covariance).sigmoid(), targets).log()

    return step


@case("aten::_transformer_encoder_layer_fwd")
def fused_inference_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    return torch.no_grad()(lambda: layer(torch.randn(2, 5, 8)))


@case("aten::_scaled_dot_product_flash_attention_for_cpu_backward", "aten::arange")
def attention_with_positions_and_a_mask():
    layer = nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True)

    def loss(m):
        x = torch.randn(2, 24, 64) + torch.arange(64) / 64
        return m(x, src_mask=torch.ones(24, 24, dtype=torch.bool).triu(1)).square().mean()

    return training(layer, loss, torch.optim.AdamW)


@case("aten::_softmax")
def scripted_module():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)))
    return torch.no_grad()(lambda: model(torch.randn(2, 8)))


@case("aten::sign")
def custom_autograd_function():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.sign())
        backward = staticmethod(lambda _, grad: grad.clamp(-1, 1))

    return training(mlp(), lambda m: StraightThrough.apply(m(torch.randn(4, 8))).sum())
