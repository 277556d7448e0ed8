"""torch expressions that must give the same values on the device. A family shares one export, as exports are slow.

`nn.Layer(...)` is built once, as a submodule, and `train(nn.Layer(...))` is left in training mode.
"""

import ast
import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import poptorch

FAMILIES = {
    "unary": """
        x.abs(); u.acos(); (p + 1).acosh(); u.asin(); x.asinh(); x.atan(); u.atanh(); x.ceil(); x.cos(); x.cosh()
        x.erf(); x.erfc(); x.exp(); x.expm1(); x.exp2(); x.floor(); x.frac(); p.log(); p.log10(); p.log1p(); p.log2()
        x.neg(); p.reciprocal(); (x * 4).round(); p.rsqrt(); x.sigmoid(); x.sign(); x.sin(); x.sinh(); p.sqrt()
        x.square(); u.tan(); x.tanh(); (x * 3).trunc(); u.logit(); (x / k).isinf(); x.log().isnan(); x.log().isfinite()
        x.log().nan_to_num(); x.clamp(-0.5, 0.5); x.clamp(min=0); x.clamp(y, y + 1); x.clamp_max(0.2); k.clamp(1, 2); ~m
        ~k; k.logical_not(); k.abs(); k.sqrt(); x.signbit(); x.deg2rad(); x.round(decimals=1); x.sinc(); k.sign()
        (x * 1e-6).expm1() * 1e6; (p * 1e-6).log1p() * 1e6; k.clamp(0.5, 1.5); k.floor()
    """,
    "binary": """
        x + y; x - 2; 2 - x; x * y; x / p; 3 / p; x.add(y, alpha=2); x.sub(y, alpha=0.5); x // p; x % p; x.fmod(p)
        x % -0.7; j // 3; j % 3; j.fmod(3); j / 2; j.div(3, rounding_mode="trunc"); x.div(p, rounding_mode="floor")
        p ** y; x ** 2; x ** 3; 2 ** x; k ** 2; p ** -0.5; x.atan2(y); x.maximum(y); torch.min(x, y); x + k; m + x
        k * 0.5; x == y; x != y; x < y; x <= 0; x > y; k >= 1; k == 2; m & (x > 0); m | (x > 0); m ^ (x > 0); k & j
        k | 4; k ^ j; x.logical_and(k); x.logical_or(m); m.logical_xor(k); x.addcmul(y, p, value=2); x.addcdiv(y, p)
        x.lerp(y, 0.3); torch.where(m, x, y); torch.where(m, 1.0, x); torch.where(m, 1, 0); x.masked_fill(m, -1e4)
        x.hypot(y); x.logaddexp(y); x.copysign(y); x.xlogy(p); x.isclose(y, atol=1); k << 2; j >> 1; m + m; m * m
        x.int() + 1; x.fmax(y); x.heaviside(y); m == (x > 0); m > (x > 0); j.int() // 2; k + 1.5; j % -3; j // -3
        torch.stack([k.half(), x]); k.half() ** y; x.clone().fill_diagonal_(2); torch.tensor([[s, 2], [v[0], s]])
    """,
    "reductions": """
        x.sum(); x.sum(1); x.sum((0, 1), keepdim=True); m.sum(); k.sum(0); x.mean(); x.mean(-1, True); x.prod()
        x.prod(0); x.max(); x.max(1); x.min(0, keepdim=True); x.amax(1); x.amin((0, 1)); x.argmax(); x.argmax(1)
        x.argmin(0, True); x.std(); x.var(1); x.var(0, unbiased=False); torch.var_mean(x, 1); torch.std_mean(x)
        x.logsumexp(1); x.norm(); x.norm(1, 1); x.norm(float("inf")); x.norm(3, 0); x.norm("fro", (0, 1)); m.any()
        m.all(1); k.any(0); x.all(); x.cumsum(1); k.cumsum(0); m.cumsum(1); x.cumprod(1); x.count_nonzero()
        k.count_nonzero(1); x.aminmax(dim=1); x.sort(1); x.sort(0, descending=True); x.argsort(); x.topk(2)
        x.topk(2, 0, largest=False); x.median(1); x.median(); x.kthvalue(2); x.softmax(0); x.log_softmax(-1); x.dist(y)
        x.nansum(); x.trace(); s.sum(); s.max(); s.mean(); x.sum(dtype=torch.int32); x.logcumsumexp(1); x.amax()
        x.argmax(keepdim=True); x.norm(1.5, keepdim=True); F.pdist(x); k.max(1).values; x.sort(stable=True); x.diff()
        s.argmax(); k.prod(); k.mean(0, dtype=torch.float); k.softmax(1, torch.float); x.clamp(0, 0.5); j // 2.5
    """,
    "products": """
        x @ y.T; v @ v; x @ v; v @ x.T; seq @ seq.mT; img @ img; x.mm(y.t()); seq.bmm(seq.mT); x.mv(v); v.dot(v)
        torch.addmm(x[:, :3], x, y.T, beta=0.5, alpha=2); torch.baddbmm(seq[..., :4], seq, seq.mT); v.outer(v)
        torch.einsum("ij,kj->ik", x, y); torch.einsum("bij,bkj->bik", seq, seq); torch.einsum("ii", x[:, :3])
        torch.einsum("...ij->...ji", seq); torch.tensordot(x, y, ([1], [1])); torch.linalg.multi_dot([x, y.T, x])
        torch.cross(x, y, dim=0); torch.cdist(x, y); F.cosine_similarity(x, y); F.pairwise_distance(x, y)
        F.normalize(x); F.linear(x, y); F.linear(seq.mT, x, v[:3]); torch.addmv(v[:3], x, v); x.inner(y)
        torch.kron(x, y); F.scaled_dot_product_attention(img, img, img)
        F.scaled_dot_product_attention(seq, seq, seq, is_causal=True)
        F.scaled_dot_product_attention(img, img, img, img[0, 0] > -1); torch.addbmm(x.T @ x, seq, seq.mT)
        torch.cdist(x, y, 1); x.T.cross(y.T, -1)
    """,
    "views": """
        x.view(-1); x.reshape(2, 6); img.flatten(1); x.unflatten(1, (2, 2)); img.permute(0, 2, 3, 1)
        img.transpose(1, -1); x[None].squeeze(); x[:, :1].squeeze(1); x.squeeze(0); x.unsqueeze(-1); v.expand(3, -1)
        v.expand_as(x); x.repeat(2, 1, 2); x.tile(2); x.repeat_interleave(2, 1); x.repeat_interleave(2)
        torch.cat([x, y]); torch.cat([x, k], 1); torch.stack([x, y], 2); x.split(3, 1); x.split([1, 2]); x.chunk(2, 1)
        x.unbind(); x.tensor_split(3, 1); x.narrow(1, 1, 2); x[1]; x[-1, 2]; x[:, 1:3]; x[::2, ::3]; img[..., -2:]
        x.flip(0); x.flip(0, 1); x.roll(1, 1); x.roll(5); x.roll((1, -1), (0, 1)); x.rot90(); x.triu(); x.tril(-1)
        m.triu(1); x.diagonal(); v.diag(); seq.unfold(2, 3, 2); img.movedim(1, 3); x.T.contiguous(); x.clone()
        x.detach(); x.half().float(); x.to(torch.int32); x.bool(); k.float(); x.double(); x.type_as(k); x; s; s.view(1)
        torch.meshgrid(v, v, indexing="ij"); torch.broadcast_tensors(x, v); torch.hstack([x, y])
        x.as_strided((2, 2), (1, 2)); F.pad(x, (1, 2)); F.pad(x, (1, -1, 0, 2), value=3.0)
        F.pad(seq, (2, 1), "reflect"); F.pad(img, (1, 2, 2, 0), "replicate"); F.pad(seq, (2, 1), "circular")
        F.pixel_shuffle(img, 2); F.pixel_unshuffle(img, 2); F.channel_shuffle(img, 2)
        F.unfold(img, 3, padding=1, stride=2); F.fold(seq[:, :, :4], (3, 3), 2); torch.block_diag(x, y)
        k.to(torch.uint8)
    """,
    "indexing": """
        x[i]; x[:, i]; x[i, i]; img[:, i, :, i]; img[i % 2, :, i]; x[k]; x[[0, 2]]; x[-i]; x.index_select(1, i)
        x.gather(1, k); x.take(k); x.take_along_dim(k, 1); x.scatter(1, k[:, :1], y); x.scatter(1, k[:, :1], 2.0)
        x.scatter_add(1, k, y); x.scatter_reduce(1, k, y, "amax"); x.scatter_reduce(0, k, y, "sum", include_self=False)
        x.scatter_reduce(1, k, y, "prod"); x.scatter_reduce(1, k, y, "mean")
        x.scatter_reduce(1, k, y, "amin", include_self=False); x.index_add(0, k[0, :3], y); x.index_copy(0, i, y)
        x.index_fill(1, i[:2], 5.0); x.index_put((i,), y); x.index_put((k[0], k[1]), v, accumulate=True)
        F.one_hot(k, 5); F.embedding(k, y); F.embedding_bag(k, y); F.embedding_bag(k, y, mode="max")
        torch.bucketize(x, v.sort()[0]); assign(x, 1, v); assign(x, (slice(None), slice(1, 3)), 0); assign(x, m, 7.0)
        assign(x, (slice(None), i), y[:, :3]); assign(img, (0, slice(None), slice(None, None, 2)), 1.0)
        assign(x, (i, i), s); assign(img, (..., i), s); x.clone().mul_(2).add_(y); x.clone().fill_(3); x.clone().zero_()
        x.clone().copy_(v); x.clone().masked_fill_(m, s); x.clone().fill_diagonal_(0)
        torch.searchsorted(v.sort()[0], x); torch.isin(k, i[:2]); x.index_select(0, i[0]); x.clone().t_()
        assign(img, (i[:2] % 2, slice(None), i[:2]), 0.5); assign(x, (slice(None), i[0]), y[:, 0])
        assign(img, (i[2], ..., i[0]), img[0, 0, 0]); x[i[0]]; x.narrow(1, -i[0], 2); x.data * 2; x[i.int(), i.int()]
        assign(x, i.int(), y); x.masked_scatter(m, y); torch.bincount(k.flatten(), minlength=4)
        x.repeat_interleave(i, 0, output_size=3); x.index_reduce(0, k[0, :3], y, "amax")
        F.embedding_bag(k.flatten(), y, torch.tensor([0, 5]), mode="sum")
    """,
    "creation": """
        torch.zeros(3, 4) + x; torch.ones(4, dtype=torch.int32); torch.full((2,), 1.5); torch.arange(5)
        torch.arange(0, 1, 0.25); torch.linspace(0, 1, 5); torch.eye(3); torch.arange(0.5, 3); torch.tensor([1.0, 2.0])
        torch.zeros_like(k); torch.ones_like(x); x.new_zeros(2); torch.full_like(x, 2); x.new_full((2,), 3)
        x.new_ones(1); torch.tensor(2) * x; x.new_tensor([1, 2]); torch.ones(2, dtype=torch.bool)
        torch.arange(x.size(1)) + x; torch.empty(2).fill_(1); torch.tril(torch.ones(3, 3)); torch.logspace(0, 1, 3)
        x * x.numel()
    """,
    "activations": """
        nn.ReLU()(x); nn.ReLU6()(x * 6); nn.LeakyReLU(0.2)(x); nn.PReLU(4)(img); nn.PReLU()(x); nn.ELU(0.5)(x)
        nn.SELU()(x); nn.CELU(2.0)(x); nn.GELU()(x); nn.GELU("tanh")(x); nn.SiLU()(x); nn.Mish()(x)
        nn.Hardswish()(x * 3); nn.Hardsigmoid()(x * 3); nn.Hardtanh()(x); nn.Hardshrink()(x); nn.Softshrink()(x)
        nn.Tanhshrink()(x); nn.Softplus(2, 1)(x); nn.Softsign()(x); nn.LogSigmoid()(x * 100); nn.Threshold(0.1, 2)(x)
        nn.GLU()(x); nn.Softmin(1)(x); nn.Softmax2d()(img); nn.RReLU()(x); nn.Dropout()(x); nn.Dropout2d()(img)
        nn.AlphaDropout()(x); nn.Identity()(x); nn.ReLU(True)(x + 1); nn.Softplus()(x * 100)
    """,
    "convolutions": """
        nn.Linear(4, 5)(x); nn.Linear(8, 2, False)(seq); nn.Linear(4, 2)(v); nn.Bilinear(4, 4, 2)(x, y)
        nn.Conv1d(4, 2, 3)(seq); nn.Conv2d(4, 6, 3, 2, 1)(img); nn.Conv2d(4, 4, 3, groups=4, bias=False)(img)
        nn.Conv2d(4, 2, (2, 3), dilation=2)(img); nn.Conv2d(4, 2, 2, padding="same")(img)
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")(img); nn.Conv2d(4, 2, 1)(img[0]); nn.Conv3d(2, 3, 2)(vol)
        nn.ConvTranspose1d(4, 2, 3, 2)(seq); nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)(img)
        nn.ConvTranspose2d(4, 4, 2, groups=2, dilation=2)(img); nn.ConvTranspose3d(2, 1, 2)(vol)
        nn.Embedding(5, 3, padding_idx=0)(k); nn.ConvTranspose2d(4, 2, 3, bias=False)(img)
        nn.Conv1d(4, 2, 3, bias=False)(seq); nn.Conv3d(2, 3, 2, bias=False)(vol)
    """,
    "pooling": """
        nn.MaxPool1d(2)(seq); nn.MaxPool2d(3, 2, 1)(img); nn.MaxPool2d(3, 2, ceil_mode=True)(img); nn.MaxPool3d(2)(vol)
        nn.MaxPool2d(2, return_indices=True)(img); nn.MaxPool2d(2)(img[0]); nn.MaxPool2d(2, 1, dilation=2)(img)
        nn.AvgPool1d(3, 2)(seq); nn.AvgPool2d(3, 2, 1)(img); nn.AvgPool2d(3, 2, 1, count_include_pad=False)(img)
        nn.AvgPool2d(3, 2, ceil_mode=True)(img); nn.AvgPool2d(2, divisor_override=3)(img); nn.AvgPool3d(2)(vol)
        nn.AdaptiveAvgPool1d(4)(seq); nn.AdaptiveAvgPool2d(1)(img); nn.AdaptiveAvgPool2d((3, 2))(img)
        nn.AdaptiveAvgPool2d(4)(img); nn.AdaptiveAvgPool3d(2)(vol); nn.AdaptiveMaxPool2d(2)(img); nn.LPPool2d(2, 2)(img)
        nn.AdaptiveMaxPool2d(4, True)(img); nn.AvgPool3d(3, 2, 1, True, divisor_override=2)(vol)
        nn.Upsample(scale_factor=2)(img); nn.Upsample((4, 9))(img); nn.Upsample(scale_factor=1.5)(seq)
        nn.Upsample(scale_factor=2, mode="bilinear")(img); nn.UpsamplingBilinear2d((5, 8))(img)
        nn.Upsample(5, mode="linear")(seq); nn.Upsample(scale_factor=2, mode="bicubic")(img)
        nn.Upsample(scale_factor=2, mode="trilinear")(vol); nn.Upsample(scale_factor=2)(vol)
        F.interpolate(img, 3, mode="area"); F.grid_sample(img, img[..., :2].tanh(), align_corners=False)
        nn.AdaptiveMaxPool1d(1)(seq); F.interpolate(img, scale_factor=1.7, mode="bilinear")
        F.interpolate(img, 4, mode="nearest-exact"); nn.AvgPool2d(2)(img[0])
    """,
    "norms": """
        nn.BatchNorm1d(4)(x); nn.BatchNorm1d(4)(seq); nn.BatchNorm2d(4)(img); nn.BatchNorm3d(2, affine=False)(vol)
        train(nn.BatchNorm2d(4))(img); train(nn.BatchNorm1d(4, momentum=0.3, affine=False))(x); nn.LayerNorm(8)(seq)
        nn.BatchNorm2d(4, track_running_stats=False)(img); nn.LayerNorm([6, 6], elementwise_affine=False)(img)
        nn.GroupNorm(2, 4)(img); nn.GroupNorm(4, 4, affine=False)(seq); nn.GroupNorm(1, 4)(x); nn.InstanceNorm1d(4)(seq)
        nn.InstanceNorm2d(4, affine=True)(img); nn.InstanceNorm2d(4, track_running_stats=True)(img)
        train(nn.InstanceNorm2d(4, track_running_stats=True))(img); nn.RMSNorm(8)(seq); nn.LocalResponseNorm(3)(img)
        nn.LayerNorm(4, bias=False)(x); torch._weight_norm(x, p[:, :1])
    """,
    "sequences": """
        nn.LSTM(8, 3)(seq); nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True)(seq); nn.GRU(8, 3)(seq)
        nn.RNN(8, 3)(seq); nn.GRU(8, 3, 2, bias=False, bidirectional=True)(seq)
        nn.RNN(8, 3, nonlinearity="relu", batch_first=True)(seq); nn.LSTM(8, 3)(seq, (x.T[None], y.T[None]))
        nn.LSTMCell(4, 3)(x); nn.GRUCell(4, 3)(x); nn.LSTM(4, 2)(x); nn.MultiheadAttention(8, 2)(seq, seq, seq)
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)(seq); nn.TransformerDecoderLayer(8, 2, 16)(seq, seq)
        nn.LSTM(8, 3, proj_size=2)(seq)
        nn.MultiheadAttention(8, 2, batch_first=True)(seq, seq, seq, key_padding_mask=torch.eye(4)[:2] > 0)
    """,
    "losses": """
        F.l1_loss(x, y); F.mse_loss(x, y); F.mse_loss(x, y, reduction="none"); F.smooth_l1_loss(x, y, beta=0.5)
        F.huber_loss(x, y); F.cross_entropy(x, i); F.cross_entropy(x, i, p[0], reduction="sum")
        F.cross_entropy(x, i, ignore_index=1); F.cross_entropy(x, i, label_smoothing=0.1)
        F.cross_entropy(x, y.softmax(1)); F.cross_entropy(seq[:, :, :4], k[:2]); F.nll_loss(x, i)
        F.nll_loss(x, i, reduction="none"); F.nll_loss(v, i[0]); F.binary_cross_entropy(u, m.float())
        F.binary_cross_entropy_with_logits(x, u, pos_weight=p[0]); F.kl_div(x, u, reduction="batchmean")
        F.poisson_nll_loss(x, p); F.hinge_embedding_loss(x, y.sign()); F.soft_margin_loss(x, y.sign())
        F.margin_ranking_loss(x, y, y.sign()); F.cosine_embedding_loss(x, y, v[:3].sign())
        F.triplet_margin_loss(x, y, p); F.multilabel_soft_margin_loss(x, m.float()); F.multi_margin_loss(x, i)
        F.cross_entropy(img, img.argmax(1)); F.nll_loss(x, i, p[0])
        F.ctc_loss(seq.permute(2, 0, 1).log_softmax(2), k[:2, :3] + 1, i[:2] + 6, i[::2] + 1)
    """,
}


def split(lines):
    return [text.strip() for line in lines.strip().splitlines() for text in line.split(";")]


def expressions(family):
    return split(FAMILIES[family])


def make_inputs():
    torch.manual_seed(0)
    shapes = {
        "x": (3, 4),
        "y": (3, 4),
        "v": (4,),
        "s": (),
        "seq": (2, 4, 8),
        "img": (2, 4, 6, 6),
        "vol": (1, 2, 4, 4, 4),
    }
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {
        "p": torch.rand(3, 4) + 0.5,
        "u": torch.rand(3, 4) * 0.9 + 0.05,
        "m": torch.rand(3, 4) > 0.5,
        "k": torch.randint(0, 3, (3, 4)),
        "j": torch.randint(-9, 9, (3, 4)),
        "i": torch.tensor([2, 0, 1]),
    }


def assign(tensor, index, value):
    result = tensor.clone()
    result[index] = value
    return result


class Cases(nn.Module):
    def __init__(self, texts):
        super().__init__()
        self.layers = nn.ModuleList()
        self.code = {text: self._compile(text) for text in texts}
        for tensor in self.state_dict().values():
            if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():  # Ones and zeros hide mistakes.
                tensor.uniform_(0.5, 1.5)

    def _compile(self, text):
        tree = ast.parse(text, mode="eval")
        if text.startswith(("nn.", "train(")):
            layer = eval(ast.unparse(tree.body.func), {"nn": nn, "train": lambda layer: layer})
            self.layers.append(layer.train(text.startswith("train")))
            tree.body.func = ast.parse(f"layers[{len(self.layers) - 1}]", mode="eval").body
        return ast.unparse(tree)

    def forward(self, **inputs):
        names = inputs | {
            "torch": torch,
            "F": nn.functional,
            "poptorch": poptorch,
            "assign": assign,
            "layers": self.layers,
        }
        return {text: tree_leaves(eval(code, names)) for text, code in self.code.items()}


def narrowed(tensor):
    return tensor.to({torch.int64: torch.int32, torch.float64: torch.float32}.get(tensor.dtype, tensor.dtype))


def assert_matches_torch(model, inputs, results):
    with torch.no_grad():
        expected = copy.deepcopy(model)(**inputs)
    for text, tensors in expected.items():
        wanted = [narrowed(tensor) for tensor in tensors]
        torch.testing.assert_close(
            results[text], wanted, rtol=1e-4, atol=1e-5, equal_nan=True, msg=f"{text}: {{}}".format
        )
