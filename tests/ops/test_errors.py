"""Bad input gets the documented error, which names the argument, and the next call works."""

import math

import pytest
import torch

import pe_kernels as pe
from pe_kernels.core.spec import LEARNED, NONE
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from tests.support import ops

SINUSOID, ROPE = pe.Sinusoidal(8), pe.Rotary(8, layout="half")
AXIAL = pe.Axial(pe.Sinusoidal(4), pe.Sinusoidal(4))
X, WEIGHT, IDS = torch.ones(2, 3, 8), torch.ones(5, 8), torch.ones(2, 3, dtype=torch.int64)
Q, QKV = torch.ones(2, 4, 3, 8), torch.ones(2, 3, 64)
HUGE = torch.ones(1).expand(2**40)  # which no machine could copy
HOOKED = pe.Rotary(8, layout="half")
HOOKED.register_forward_hook(lambda *_: None)
NAMES = {**globals(), "nan": math.nan, "inf": math.inf, "LEARNED": LEARNED}


def add(x=X, spec=SINUSOID._spec, **options):
    return ops.call(AddArgs(x, spec=spec, **options))


def lookup(ids=IDS, **options):
    return ops.call(EmbedArgs(ids, WEIGHT, **options))


def sums(grad=X, ids=IDS, num_rows=5, **options):
    return ops.call(EmbedBackwardArgs(ids, grad, num_rows=num_rows, **options))


def rope(spec=ROPE._spec, **options):
    return ops.call(ops.rope_args(X, spec, **options))


def norm(q=Q, k=None, encoding=ROPE, *weights, seq_dim=2, **options):
    return pe.norm_rotate(q, k, encoding, *weights, seq_dim=seq_dim, **options)


def split(qkv=QKV, encoding=ROPE, *weights, heads=(4, 2), **options):
    return pe.split_qkv(qkv, encoding, *weights, heads=heads, **options)


def norm_backward(k=None, q_grad=X, spec=NONE, **options):
    return ops.call(ops.backward_args(ops.rope_args(X, spec, k=k, norm=True), q_grad, **options))


NAMES |= {each.__name__: each for each in (add, lookup, sums, rope, norm, split, norm_backward)}

WRONG_TYPE = """
split(None)                                           | qkv must be a tensor, got None
split([QKV, 1])                                       | qkv must be a tensor, got int
split(heads=4.0)                                      | heads must be an int, got float
split(grouped=1)                                      | grouped must be a bool, got int
split(QKV, SINUSOID)                                  | encoding must be
split(QKV.long())                                     | the dtype of qkv
split([QKV, QKV.half()])                              | the dtype of qkv[1]
norm([Q, Q], Q)                                       | k must be a list if q is one
norm([Q, Q], Q, HOOKED)                               | k must be a list if q is one
norm(Q, [Q, Q], HOOKED)                               | k must be a tensor, got list
norm(Q, [Q, Q])                                       | k must be a tensor or None, got list
norm([Q, Q], [Q, None])                               | k[1] must be a tensor
norm(Q, None, ROPE, [X[0, 0]])                        | q_weight must be a tensor or None, got list
pe.Sinusoidal(8.0)                                    | dim must be an int, got float
pe.Sinusoidal(True)                                   | dim must be an int, got bool
pe.Sinusoidal(8, base="1")                            | base must be a real number, got str
pe.Sinusoidal(8, cos_first=1)                         | cos_first must be a bool, got int
pe.Sinusoidal(8, layout=None)                         | layout must be one of
pe.Sinusoidal(2, frequencies=1.0)                     | frequencies must be a sequence
pe.Sinusoidal(2, frequencies=[1j])                    | frequencies must be a real number
pe.Rotary(8)                                          | 'layout'
pe.Rotary(8, layout="half", start=0.0)                | start must be an int
pe.Rotary(2, layout="half", axes=[0.5])               | axes must be an int
pe.Axial(SINUSOID, ROPE)                              | got Sinusoidal, Rotary
pe.Axial(AXIAL)                                       | got Axial
pe.Learned(4, 8, dtype=torch.int64)                   | dtype must be one of
pe.Normalized(None)                                   | length must be a real number
pe.Embedding(5, 8, "rope")                            | encoding must be a Sinusoidal
pe.Embedding(5, 8, None, scale=X)                     | scale must be a real number, got Tensor
pe.Embedding.from_pretrained([[1.0]], None)           | weight must be a tensor
pe.Encoded(WEIGHT, None)                              | lookup must be a module
pe.Encoded(torch.nn.Embedding(5, 8), "rope")          | encoding must be a Sinusoidal
pe.Rotary(8, layout="half", seq_dim=1.0)              | seq_dim must be an int, got float
pe.positions.grid(torch.tensor(2.0))                  | sizes must be an int, got Tensor
add(scales=X[0, 0, 0].half())                         | the dtype of scales must be one of float32
pe.embed([1], WEIGHT, None)                           | ids must be a tensor, got list
pe.embed(IDS.float(), WEIGHT, None)                   | the dtype of ids must be one of int64, int32
pe.embed(IDS, WEIGHT.long(), None)                    | the dtype of weight
pe.embed(IDS, WEIGHT, pe.ALiBi(2))                    | got ALiBi
pe.embed(IDS, WEIGHT, None, sparse="yes")             | sparse must be a bool
pe.embed(IDS, WEIGHT, None, padding_idx=1.0)          | padding_idx must be an int
SINUSOID(None)                                        | x must be a tensor
SINUSOID(X.to(torch.complex64))                       | got torch.complex64
SINUSOID(X.to_sparse())                               | x must be a dense tensor
SINUSOID(X, positions=[0, 1, 2])                      | positions must be a tensor
SINUSOID(X, positions=IDS.bool())                     | the dtype of positions
SINUSOID(X, offset=1.5)                               | offset must be an int, got float
SINUSOID(X, offset=torch.tensor(1.0))                 | the dtype of offset
SINUSOID(X, seq_dim=True)                             | seq_dim must be an int
SINUSOID.table(3)                                     | positions must be a tensor
SINUSOID.table(IDS, dtype=torch.int32)                | dtype must be one of
ROPE(X, X.half())                                     | the dtype of k must be one of float32
ROPE(X, 3)                                            | k must be a tensor
AXIAL(X, X)                                           | k is for an Axial of Rotary
pe.Axial(ROPE)(X, scale=2.0)                          | scale is for an Axial of Sinusoidal
pe.Axial(ROPE).table(IDS)                             | table is for an Axial of Sinusoidal
pe.Learned(4, 8)(X, positions=IDS.float())            | the dtype of positions
pe.backend_for("cpu")                                 | tensor must be a tensor
add(spec=LEARNED)                                     | table must be a tensor
add(x=IDS)                                            | the dtype of x
sums(ids=X[..., 0])                                   | the dtype of ids
sums(dtype=torch.int64)                               | dtype must be one of
pe.embed(IDS, WEIGHT, None, dropout=True)             | dropout must be a real number, got bool
pe.Embedding(5, 8, None, dropout=torch.nn.Dropout())  | dropout must be a real number, got Dropout
pe.Axial(ROPE)(X, dropout=0.1)                        | dropout is for an Axial of Sinusoidal
add(dropout=0.5, seed=X[0, 0, 0])                     | the dtype of seed must be one of int64
norm(None)                                            | q must be a tensor, got NoneType
norm(Q.long())                                        | the dtype of q
norm(Q, ROPE)                                         | k must be a tensor or None, got Rotary
norm(Q, Q.half())                                     | the dtype of k must be one of float32
norm(Q, None, SINUSOID)                               | a RotaryTable or None, got Sinusoidal
norm(Q, None, AXIAL)                                  | got an Axial of Sinusoidal
norm(Q, None, ROPE, torch.nn.RMSNorm(8))              | q_weight must be a tensor or None, got RMS
norm(Q, Q, ROPE, None, WEIGHT[0].long())              | the dtype of k_weight
norm(weight_offset=True)                              | weight_offset must be a real number
norm(across_heads=1)                                  | across_heads must be a bool
norm_backward(q_grad=X.half())                        | the dtype of q_grad
"""

WRONG_VALUE = """
pe.Sinusoidal(0)                                      | dim must be in [1, 65536], got 0
pe.Sinusoidal(10**12)                                 | dim must be in [1, 65536]
pe.Sinusoidal(8, base=0)                              | base must be positive
pe.Sinusoidal(8, base=10**400)                        | base must fit a float64
pe.Sinusoidal(4096, base=1e-320)                      | base must give finite frequencies
pe.Sinusoidal(8, gain=nan)                            | gain must be finite, got nan
pe.Sinusoidal(8, layout="neox")                       | ('interleaved', 'half'), got 'neox'
pe.Sinusoidal(3, shift=1)                             | shift must be below dim // 2 = 1
pe.Sinusoidal(7, frequencies=[1, 2])                  | frequencies must have 3 or 4 entries
pe.Sinusoidal(2, frequencies=[inf])                   | frequencies must be finite
pe.Sinusoidal(2, frequencies=X)                       | frequencies must have one dim
pe.Sinusoidal(2, frequencies=torch.ones(1).requires_grad_()) | requires a gradient
pe.Rotary(29, layout="half")                          | dim must be even
pe.Rotary(8, layout="half", start=-4)                 | at most -dim = -8, got -4
pe.Rotary(4, layout="half", axes=[0])                 | axes must have 2 entries
pe.Rotary(4, layout="half", axes=[0, -1])             | axes must be in [0, 15], got -1
pe.Axial()                                            | at least one encoding
pe.Axial(*[ROPE] * 17, axes=[0] * 17)                 | must be in [1, 16], got 17
pe.Axial(ROPE, axes=[0, 1])                           | axes must have 1 entries
pe.Axial(pe.Rotary(2, layout="half", start=0))        | neither start nor axes
pe.Learned(0, 8)                                      | num_positions must be in [1,
pe.Normalized(-1)                                     | length must be positive
pe.Embedding(5, 6, SINUSOID)                          | must have 8 channels, got 6
pe.Embedding(5, 6, pe.Learned(4, 8))                  | must have 8 channels, got 6
pe.Embedding(5, 8, None, padding_idx=5)               | padding_idx must be in [-5, 4], got 5
pe.embed(IDS, X, None)                                | weight must have shape (rows, channels)
pe.embed(IDS, WEIGHT[0, 0], None)                     | weight must have shape (rows, channels)
pe.embed(IDS, WEIGHT[:, :1].expand(5, 70000), None)   | at most 65536 channels
pe.embed(IDS.to("meta"), WEIGHT, None)                | ids must be on cpu
pe.embed(IDS[0, 0], WEIGHT, SINUSOID)                 | ids must have a sequence dim
pe.embed(IDS, WEIGHT, SINUSOID, seq_dim=2)            | seq_dim must be in [0, 1] or [-2, -1]
pe.embed(IDS, WEIGHT, None, positions=IDS)            | positions must be None without an encoding
pe.embed(IDS, WEIGHT, None, padding_idx=-6)           | padding_idx must be in [-5, 4]
SINUSOID(X[0, 0])                                     | x must have a sequence and channels
SINUSOID(X[..., :6])                                  | x must have 8 channels, got 6
SINUSOID(X[None])                                     | seq_dim must be given
SINUSOID(X, seq_dim=-1)                               | seq_dim must be in [0, 1] or [-3, -2]
SINUSOID(X, positions=torch.ones(3, 3))               | (3,) or (1, 3) or (2, 3), got (3, 3)
SINUSOID(X, positions=torch.ones(2, 1))               | got (2, 1)
SINUSOID(X, positions=torch.tensor(1))                | got ()
SINUSOID(X, positions=IDS, seq_dim=0, offset=IDS[:, 0]) | offset must have shape () or (3,)
SINUSOID(X, positions=IDS.to("meta"))                 | positions must be on cpu
ROPE(X, positions=IDS[:, 0])                          | channels) input, pass seq_dim=0
norm(X, seq_dim=None, positions=IDS[:, 0])            | channels) input, pass seq_dim=0
ROPE(Q[None], Q[None, :, :, :2], seq_dim=3)           | (1, 2, 4, 3, 8), got (1, 2, 4, 2, 8)
norm(Q[None], seq_dim=3, across_heads=True)           | across_heads=True needs q with four dims
pe.RotaryTable(*X[..., :4], layout="half", start=0)(X) | dim=4 rotates that many channels, and dim=8
pe.RotaryTable(*X[..., :2], layout="half", start=4)(X) | dim=2 rotates that many channels, and dim=4
pe.LearnedRotary(HUGE, layout="half")                 | dim must be in [1, 65536]
pe.LearnedRotary(HUGE[:4].expand(17, 2**36, 4), layout="half") | got 17
pe.Rotary(8, layout="half", frequencies=HUGE)         | frequencies must have 4 entries
pe.Rotary(8, layout="half", axes=HUGE)                | axes must have 4 entries
pe.Axial(ROPE, axes=range(2**40))                     | axes must have 1 entries
norm([HUGE[None]] * 2, seq_dim=0)                     | channels of each stream must be in [0,
split(HUGE.expand(2, 2, 3, -1), seq_dim=1)            | channels of each head of qkv
SINUSOID(X, offset=2**63)                             | offset must be in
SINUSOID(X, offset=IDS[:, :1])                        | offset must have shape () or (2,)
ROPE(torch.ones(3, 10))                               | pass start=
pe.Rotary(8, layout="half", start=2)(X)               | at least 10 channels
ROPE(X, X[:1])                                        | k must have the rank, batch, length
ROPE(X, X[:, :2])                                     | k must have the rank, batch, length
ROPE(X, X[None])                                      | k must have the rank, batch, length
ROPE(X, X[:, :2], positions=IDS, seq_dim=0)           | k must have the rank, batch, length
AXIAL(X)                                              | positions must be given
AXIAL(X, positions=IDS)                               | (3, 2) or (1, 3, 2) or (2, 3, 2)
AXIAL.table(IDS)                                      | positions must have shape (..., 2)
pe.Learned(4, 6)(X)                                   | the input's 8 channels
pe.use_backend("gpu").__enter__()                     | got 'gpu'
add(spec="")                                          | spec must describe an encoding
add(spec="none 1")                                    | spec must describe an encoding
add(spec="rotary")                                    | spec must describe an encoding
add(spec="none later=1")                              | spec must describe an encoding
add(spec=ROPE._spec)                                  | spec must be an encoding that is added
rope(spec=NONE)                                       | spec must be a rotation
rope(q_weight=WEIGHT[0])                              | norm must be True with a weight
add(table=WEIGHT)                                     | table must be None
add(spec=LEARNED, table=WEIGHT[:0])                   | at least one row
rope(norm=True, inverse=True)                         | inverse must be False
add(backend="gpu")                                    | backend must be one of
lookup(IDS[0, 0], offsets=IDS)                        | offset must be an int
sums(ids=IDS.T)                                       | grad must have the shape of ids
sums(grad=X[0, 0, 0], ids=IDS[0, 0])                  | grad must have the shape of ids
sums(num_rows=-1)                                     | num_rows must be in [0,
sums(padding_idx=5)                                   | padding_idx must be in [-5, 4]
sums(ids=IDS.to("meta"))                              | ids must be on cpu
pe.embed(IDS, WEIGHT, None, dropout=1.5)              | dropout must be in [0, 1], got 1.5
pe.Embedding(5, 8, None, dropout=nan)                 | dropout must be in [0, 1], got nan
pe.Sinusoidal(8).eval()(X, dropout=-0.1)              | dropout must be in [0, 1], got -0.1
add(dropout=0.5)                                      | seed must be given with dropout
add(dropout=0.5, seed=IDS)                            | seed must have shape (), got (2, 3)
add(seed=IDS[0, 0], token_numbers=IDS.T)              | token_numbers must have shape (2, 3)
sums(seed=IDS[0, 0], token_numbers=IDS[0])            | token_numbers must have shape (2, 3)
sums(spec=SINUSOID._spec)                             | spec must be a rotation or none
sums(positions=IDS)                                   | positions must be None without an encoding
sums(offsets=IDS[0])                                  | offset must have shape () or (2,)
sums(spec=ROPE._spec, positions=IDS.T)                | positions must have shape
norm(seq_dim=None)                                    | seq_dim must be given for q
norm(Q[0, 0, 0], None, None, seq_dim=None)            | q must have a sequence and channels
norm(Q[..., :6])                                      | q must have 8 channels, got 6
norm(Q, Q[:, :, :2])                                  | k must have the rank, batch, length
pe.Axial(*[SINUSOID] * 17)                            | of encodings must be in [1, 16], got 17
pe.Axial(pe.Sinusoidal(8, seq_dim=1))                 | encodings must have no seq_dim of their own
pe.embed(IDS, WEIGHT, pe.Sinusoidal(8, seq_dim=1))    | encoding must have no seq_dim of its own
pe.Embedding(5, 8, pe.Learned(4, 8, seq_dim=1))       | encoding must have no seq_dim of its own
pe.Encoded(SINUSOID, pe.Normalized(4, seq_dim=1))     | encoding must have no seq_dim of its own
pe.Encoded(torch.nn.Embedding(5, 4), SINUSOID)        | the embedding must have 8 channels, got 4
pe.Rotary(8, layout="half", start=-8)(X, X[..., :4])  | k must have at least 8 channels
add(scales=X[0, 0])                                   | scales must have shape (), got (8,)
norm(Q, Q[..., :4], None)                             | k must have the rank and channels of q
norm(Q, None, ROPE, None, WEIGHT[0])                  | k_weight must be None without k
norm(Q, None, ROPE, WEIGHT)                           | (8,), (4, 8) or (32,), got (5, 8)
norm(Q, Q[:, :2], ROPE, None, torch.ones(32))         | k_weight must have shape (8,), (2, 8) or
norm(Q, None, ROPE, WEIGHT[0, 0])                     | q_weight must have shape
norm(Q, None, ROPE, WEIGHT[0].to("meta"))             | q_weight must be on cpu
norm(X, None, ROPE, WEIGHT[:2], seq_dim=1)            | needs q with four dims and a seq_dim
norm(Q, None, None, WEIGHT[:4], seq_dim=None)         | needs q with four dims and a seq_dim
norm(X, seq_dim=0, across_heads=True)                 | as q[None], with seq_dim=1
norm(Q, None, None, seq_dim=None, across_heads=True)  | across_heads=True needs q with four dims
norm(Q, None, None, positions=IDS)                    | positions must be None without an encoding
norm(Q, None, None, offset=IDS)                       | offset must have shape () or (2,)
norm(positions=IDS.T)                                 | positions must have shape
norm(eps=-1e-6)                                       | must be finite and at least 0, got -1e-06
norm(eps=nan)                                         | eps must be finite
norm(weight_offset=inf)                               | weight_offset must be finite
norm(Q[:, :1].expand(-1, 2049, -1, -1), across_heads=True) | at most 16384 channels under one mean
norm(torch.ones(1, 16385), None, None, seq_dim=0)     | at most 16384 channels under one mean
norm(norm="Layer")                                    | 'rms', 'layer' or None, got 'Layer'
norm(q_bias=X[0, 0, :3])                              | q_bias must have shape (8,)
norm(k_bias=X[0, 0])                                  | k_bias must be None without k
norm(norm=None, q_bias=X[0, 0])                       | q_bias must be None with norm=None
norm(Q, None, None, norm=None)                        | 'rms' or 'layer' without an encoding
norm(Q, Q[:1])                                        | k must have the rank, batch, length
norm([])                                              | q must hold at least one stream
norm([Q, Q], [Q])                                     | each of the 2 streams of q, got 1
norm([Q, Q], None, ROPE, [None] * 3)                  | q_weight must have an entry for each
norm([Q, Q[:, :2]])                                   | (2, 4, 3, 8), in every dim but the sequence
norm([Q, Q], [Q, Q[:1]])                              | k[1] must have the sizes of k[0]
norm([Q, Q], positions=IDS)                           | (6,) or (1, 6) or (2, 6), got (2, 3)
norm([Q, Q], None, pe.RotaryTable(X, X, layout="half")) | cos must cover the 6 tokens
norm([Q, Q], out=Q.clone())                           | (2, 4, 6, 8), got (2, 4, 3, 8)
split(heads=(4, 3))                                   | 4 + 2 * 3 = 10 channels for heads=(4, 3)
split(heads=(2, 1))                                   | 8 channels
split(heads=0)                                        | heads must be
split(heads=(4, 2, 2))                                | or those of q and of k, got (4, 2, 2)
split(heads=(2, 3), grouped=True)                     | equal groups with grouped=True, got (2, 3)
split(QKV[0, 0])                                      | got shape (64,)
split(QKV[None])                                      | seq_dim must be given for qkv of 4 dims
split(seq_dim=-1)                                     | [0, 1] or [-3, -2] for qkv of 3 dims, got -1
split(QKV, ROPE, X[0, 0])                             | q_weight must be None with norm=None
split(across_heads=True)                              | across_heads must be False with norm=None
split(QKV, ROPE, None, WEIGHT[:4], norm="rms")        | shape (8,), (2, 8) or (16,)
split(positions=IDS[:, :2])                           | got (2, 2)
split(QKV[None], pe.RotaryTable(Q, Q, layout='half'), seq_dim=2) | got (2, 4, 3, 8)
norm(Q, None, HOOKED, k_bias=X[0, 0])                 | k_bias must be None without k
split([QKV, QKV[..., :32]])                           | qkv[1] must have the sizes of qkv[0]
norm_backward(q_grad=X[:1])                           | q_grad must have the shape of q
norm_backward(k=X)                                    | and k_grad exactly when k is
norm_backward(k=X, k_grad=X)                          | output_mask must ask for a gradient
norm_backward(wanted=["q", "q_weight"])               | output_mask must ask for a gradient
norm_backward(spec=LEARNED)                           | spec must be a rotation
"""

CASES = [
    pytest.param(error, *(part.strip() for part in line.split("|")), id=line.split("|")[0].strip())
    for error, table in ((TypeError, WRONG_TYPE), (ValueError, WRONG_VALUE))
    for line in table.strip().splitlines()
]


@pytest.mark.parametrize(("error", "code", "message"), CASES)
def test_bad_arguments(error, code, message):
    with pytest.raises(error) as raised:
        eval(code, NAMES)
    assert message in str(raised.value)
    assert SINUSOID(X)[0, 0, :2].tolist() == [1, 2]


@pytest.fixture
def host(any_device):
    if any_device.type != "cpu" or pe.backend_for(X) == "triton":
        pytest.skip("a device-side assert there: see tests/backends/gpu")


@pytest.mark.parametrize("bad", [5, -1, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("encoding", [None, SINUSOID, ROPE], ids=["none", "sinusoid", "rotary"])
@pytest.mark.parametrize("shape", [(2, 3), (6, 4000)])
def test_an_id_out_of_range(host, bad, encoding, shape):
    ids = torch.ones(shape, dtype=torch.int64)
    ids[-1, -1] = bad
    with pytest.raises(IndexError, match=rf"ids must be in \[0, 5\), got {bad}"):
        pe.embed(ids, WEIGHT, encoding)
    with pytest.raises(IndexError, match=rf"ids must be in \[0, 5\), got {bad}"):
        sums(torch.ones(*shape, 8), ids)
    assert pe.embed(IDS, WEIGHT, None).eq(1).all()


@pytest.mark.parametrize(("offset", "bad"), [(2, 4), (-1, -1), (2**40, 2**40 + 2)])
def test_a_learned_position_out_of_range(host, offset, bad):
    for given in (offset, torch.tensor([0, offset])):
        with pytest.raises(IndexError, match=rf"positions must be in \[0, 4\), got {bad}"):
            pe.Learned(4, 8)(X, offset=given)


def test_a_weight_without_rows():
    with pytest.raises(IndexError, match="ids must be empty"):
        pe.embed(IDS, WEIGHT[:0], None)


def test_a_position_plus_an_offset_wraps_like_an_int64(device):
    x, last = torch.ones(2, 8, device=device), 2**63 - 1
    wrapped = ROPE(x, positions=torch.tensor([last, -last - 1], device=device))
    assert torch.equal(ROPE(x, offset=last), wrapped)
